//! The commonest small send, receive and match, in as few instructions as they can take.
//!
//! Each function does nothing, and says so, in a case that the general code must take.
//! They do no more than that code would. `scripts/suites/fast-path` holds them to a budget.
#![forbid(unsafe_code)]

use super::credit::Amount;
use super::inbox::{Arrival, Contents, Place, PlainReceive, Receive};
use super::outbound::message_flags;
use super::port::Counted;
use super::protocol::{SMALL, flag, kind};
use super::request::{Queue, SILENT, Transmit, Wanted};
use super::routes::Route;
use super::state::{Core, Engine};
use super::transmit::ARRIVAL_LEVELS;
use crate::abi::{
    FI_FENCE, FI_INJECT, FI_MATCH_COMPLETE, FI_MULTI_RECV, FI_RECV, FI_REMOTE_CQ_DATA, FI_SEND,
    FI_SOURCE_ERR, FI_TRIGGER,
};
use crate::engine::buffer::Contiguous;
use crate::engine::cq::Completion;
use crate::engine::matching::{Label, Pattern};
use crate::limits::{INJECT_SIZE, QUEUE_SIZE};
use crate::link::transport::{ChannelId, Header, Run, TINY, Transport};

impl<T: Transport> Engine<T> {
    /// A small message that needs no answer, on a connection with nothing waiting.
    #[inline(always)]
    pub fn send_at_once(
        &mut self,
        request: Transmit,
        queue: Queue,
        tag: u64,
        bytes: &[u8],
    ) -> bool {
        let route = self.core.peers.route(request.to);
        let send = |transport: &mut T, channel, header| {
            transport.send(channel, header, bytes, request.urgency())
        };
        self.send_by(route, request, (queue, tag, bytes.len()), send)
    }

    /// The commonest case of `send_at_once`, which calls nothing on its way.
    #[inline(always)]
    pub fn send_tiny(&mut self, request: Transmit, queue: Queue, tag: u64, bytes: &[u8]) -> bool {
        self.transport.prepare_to_send();
        bytes.len() <= TINY
            && self.send_by(
                self.core.peers.recent_route(request.to),
                request,
                (queue, tag, bytes.len()),
                #[inline(always)]
                |transport, channel, header| transport.send_tiny(channel, header, bytes),
            )
    }

    #[inline(always)]
    fn send_by(
        &mut self,
        route: Option<Route>,
        request: Transmit,
        (queue, tag, len): (Queue, u64, usize),
        send: impl FnOnce(&mut T, ChannelId, Header) -> bool,
    ) -> bool {
        let (core, inject) = (&mut self.core, request.flags & FI_INJECT != 0);
        let Some(Route { channel, context, .. }) = route else { return false };
        let (Some(connection), Some(port)) =
            (core.connections.get_mut(channel), core.transmit_ports.get(usize::from(request.port)))
        else {
            return false;
        };
        if len > if inject { INJECT_SIZE } else { SMALL }
            || request.flags & (FI_FENCE | FI_TRIGGER | FI_MATCH_COMPLETE | ARRIVAL_LEVELS) != 0
            || connection.is_tentative
            || !connection.is_clear()
            || !connection.credit.allows_header()
            || !connection.credit.allows_payload(len, inject)
            || (request.flags & SILENT == 0 && port.is_backlogged())
        {
            return false;
        }
        let mut header = request.header(kind::MESSAGE, context, tag);
        header.flags |= queue as u8;
        if !send(&mut self.transport, channel, header) {
            return false;
        }
        connection.credit.spend(len);
        connection.traffic.note(len);
        core.stats.small_sends += 1;
        port.succeed(request.notice(), (FI_SEND | message_flags(queue), Counted::Message), len);
        true
    }

    /// A receive for one message.
    #[inline(always)]
    pub fn receive_at_once(&mut self, wanted: Wanted, memory: Contiguous) -> bool {
        let route = self.core.peers.route(wanted.from);
        self.receive_from::<false>(route, wanted, memory)
    }

    /// The commonest case of `receive_at_once`, which calls nothing on its way.
    #[inline(always)]
    pub fn receive_in_line(&mut self, wanted: Wanted, memory: Contiguous) -> bool {
        self.receive_from::<true>(self.core.peers.recent_route(wanted.from), wanted, memory)
    }

    #[inline(always)]
    fn receive_from<const CALLS_NOTHING: bool>(
        &mut self,
        route: Option<Route>,
        wanted: Wanted,
        memory: Contiguous,
    ) -> bool {
        let Some(Route { peer: source, .. }) = route else { return false };
        let Some(receive) = self.core.receive_ports.get_mut(usize::from(wanted.port)) else {
            return false;
        };
        let inbox = &mut receive.inboxes[wanted.queue as usize];
        if wanted.flags & (FI_MULTI_RECV | FI_TRIGGER) != 0
            || inbox.posted.len() >= QUEUE_SIZE
            || receive.port.is_backlogged()
            || (CALLS_NOTHING && !(inbox.unexpected.is_empty() && inbox.posted.has_room()))
        {
            return false;
        }
        let (context, is_reported) = (wanted.context, receive.port.reports(wanted.flags));
        // Each branch builds its own values. Shared ones would go through the stack, and reading
        // them back in wider pieces stalls for longer than the rest of the call takes.
        if !inbox.unexpected.is_empty() {
            return self.core.take_waiting(
                Place { port: wanted.port, queue: wanted.queue },
                Pattern::new(wanted.tag, wanted.ignore, source),
                PlainReceive { context, is_reported, memory },
            );
        }
        inbox.posted.push_plain(
            Pattern::new(wanted.tag, wanted.ignore, source),
            PlainReceive { context, is_reported, memory },
        );
        true
    }
}

impl Core {
    /// `receive_at_once` when messages are waiting: one that matches must be whole and need no answer.
    #[inline(never)]
    fn take_waiting(&mut self, place: Place, pattern: Pattern, plain: PlainReceive) -> bool {
        let Some(key) = self.find_arrival(place, pattern) else {
            self.inbox(place).posted.push_plain(pattern, plain);
            return true;
        };
        let Arrival { envelope, channel: Some(channel), contents: Contents::Whole, stash, .. } =
            self.arrival(key)
        else {
            return false;
        };
        if envelope.len > plain.memory.len()
            || envelope.header.flags & flag::ACK_MATCH != 0
            || self.connections[*channel]
                .credit
                .is_due_after(Amount { messages: 1, bytes: envelope.len as u64 })
        {
            return false;
        }
        plain.memory.write(stash);
        let Arrival { envelope, stash, .. } = self.remove_arrival(key);
        self.stashes.give_back(stash);
        let memory = (plain.memory.start(), plain.memory.len());
        self.end_receive(&envelope, Receive::from(plain).receipt, memory, Ok(()));
        true
    }

    /// Takes whole messages of one kind, for as long as each needs no answer and fits the receive
    /// that is next in line. What they have in common is looked up once.
    #[inline(always)]
    pub fn match_at_once(&mut self, channel: ChannelId, run: &mut impl Run) {
        let first = run.next_header();
        if first.kind != kind::MESSAGE
            || first.flags & !(Queue::Tagged as u8 | flag::HAS_DATA) != 0
            || self.settings.caps & FI_SOURCE_ERR != 0
        {
            return;
        }
        let (Some(connection), Some(receive)) = (
            self.connections.get_mut(channel),
            self.receive_ports.get_mut(usize::from(first.context)),
        ) else {
            return;
        };
        let (Some(completions), None) =
            (&receive.port.queue, &receive.port.counters[Counted::Message as usize])
        else {
            return;
        };
        let queue =
            if first.flags & Queue::Tagged as u8 != 0 { Queue::Tagged } else { Queue::Untagged };
        let data_flag = if first.flags & flag::HAS_DATA != 0 { FI_REMOTE_CQ_DATA } else { 0 };
        let (flags, peer) = (FI_RECV | message_flags(queue) | data_flag, connection.peer);
        let posted = &mut receive.inboxes[queue as usize].posted;
        if !posted.has_plain() {
            return;
        }
        let source = self.peers.source(peer, self.settings.caps);
        let (mut batch, mut matched) = (completions.batch(), Amount::default());
        posted.with_line(
            #[inline(always)]
            |line| {
                batch.with_room(
                    #[inline(always)]
                    |room| {
                        run.take_while(
                            #[inline(always)]
                            |header, payload| {
                                let (tag, len, data) = (header.tag, payload.len(), header.data);
                                if header.class() != first.class() || room.is_empty() {
                                    return false;
                                }
                                let fits = |plain: &PlainReceive| len <= plain.memory.len();
                                let Some(plain) = line.take(Label { tag, source: peer }, fits)
                                else {
                                    return false;
                                };
                                plain.memory.write(payload);
                                if plain.is_reported {
                                    let (context, buf) = (plain.context, plain.memory.start());
                                    room.push(Completion {
                                        context,
                                        flags,
                                        len,
                                        buf,
                                        data,
                                        tag,
                                        source,
                                    });
                                }
                                matched.add(len);
                                true
                            },
                        )
                    },
                )
            },
        );
        batch.finish();
        connection.was_heard = true;
        if let Some(amount) = connection.credit.note_matches(matched) {
            self.return_credit(channel, amount);
        }
    }
}
