//! The commonest small send, receive and match, in as few instructions as they can take.
//!
//! Each function does nothing, and says so, in a case that the general code must take.
//! They do no more than that code would. `scripts/suites/fast-path` holds them to a budget.
#![forbid(unsafe_code)]

use super::completion::Counted;
use super::conn::Connection;
use super::conn::peers::PeerId;
use super::conn::routes::Route;
use super::engine::{Core, Engine};
use super::matching::{Label, Pattern, Posted};
use super::request::{Queue, RecvRequest, SILENT, TxRequest};
use super::rx::{Contents, Place, PlainReceive, Receive, UnexpectedMsg, budget};
use super::tx::message_flags;
use super::tx::post::ARRIVAL_LEVELS;
use super::wire::{SMALL, flag, kind};
use crate::abi::{
    FI_FENCE, FI_INJECT, FI_MATCH_COMPLETE, FI_MULTI_RECV, FI_RECV, FI_REMOTE_CQ_DATA, FI_SEND,
    FI_SOURCE_ERR, FI_TRIGGER,
};
use crate::limits::{INJECT_SIZE, QUEUE_SIZE};
use crate::link::api::{Header, INLINE_SIZE, LaneId, Run, Transport};
use crate::object::buffer::ContiguousMut;
use crate::object::cq::{Completion, CompletionQueue};
use crate::stats::{Count, Protocol, Way};
use crate::sys::bytes::SharedBytes;

impl<T: Transport> Engine<T> {
    /// A small message that needs no answer, on a connection with nothing waiting.
    #[inline(always)]
    pub fn try_send(&mut self, request: TxRequest, queue: Queue, tag: u64, bytes: &[u8]) -> bool {
        let route = self.core.peers.route(request.to);
        let send = |transport: &mut T, lane, header| {
            transport.send(lane, header, bytes, request.urgency())
        };
        self.send_by(route, request, (queue, tag, bytes.len()), send)
    }

    /// The commonest case of `try_send`, which calls nothing on its way.
    #[inline(always)]
    pub fn try_send_inline(
        &mut self,
        request: TxRequest,
        queue: Queue,
        tag: u64,
        bytes: &[u8],
    ) -> bool {
        self.transport.prepare_to_send();
        bytes.len() <= INLINE_SIZE
            && self.send_by(
                self.core.peers.recent_route(request.to),
                request,
                (queue, tag, bytes.len()),
                #[inline(always)]
                |transport, lane, header| transport.try_send_inline(lane, header, bytes),
            )
    }

    #[inline(always)]
    fn send_by(
        &mut self,
        route: Option<Route>,
        request: TxRequest,
        (queue, tag, len): (Queue, u64, usize),
        send: impl FnOnce(&mut T, LaneId, Header) -> bool,
    ) -> bool {
        let (core, inject) = (&mut self.core, request.flags & FI_INJECT != 0);
        let Some(Route { lane, context, .. }) = route else { return false };
        let (Some(connection), Some(ctx)) =
            (core.connections.get_mut(lane), core.tx_contexts.get(usize::from(request.ctx)))
        else {
            return false;
        };
        if len > if inject { INJECT_SIZE } else { SMALL }
            || request.flags & (FI_FENCE | FI_TRIGGER | FI_MATCH_COMPLETE | ARRIVAL_LEVELS) != 0
            || connection.is_tentative
            || !connection.is_clear()
            || !connection.credit.allows_payload(len, inject)
            || (request.flags & SILENT == 0 && ctx.is_backlogged())
        {
            return false;
        }
        let mut header = request.header(kind::EAGER, context, tag);
        header.flags |= queue as u8;
        if !send(&mut self.transport, lane, header) {
            return false;
        }
        connection.credit.spend(len);
        connection.traffic.note_fast_send(len);
        ctx.succeed(request.tx_info(), (FI_SEND | message_flags(queue), Counted::Message), len);
        true
    }

    /// A receive for one message.
    #[inline(always)]
    pub fn try_receive(&mut self, recv: RecvRequest, memory: ContiguousMut<'static>) -> bool {
        let route = self.core.peers.route(recv.from);
        self.receive_from::<false>(route, recv, memory)
    }

    /// The commonest case of `try_receive`, which calls nothing on its way.
    #[inline(always)]
    pub fn try_receive_inline(
        &mut self,
        recv: RecvRequest,
        memory: ContiguousMut<'static>,
    ) -> bool {
        self.receive_from::<true>(self.core.peers.recent_route(recv.from), recv, memory)
    }

    #[inline(always)]
    fn receive_from<const CALLS_NOTHING: bool>(
        &mut self,
        route: Option<Route>,
        recv: RecvRequest,
        memory: ContiguousMut<'static>,
    ) -> bool {
        let Some(Route { peer: source, .. }) = route else { return false };
        let Some(receive) = self.core.rx_contexts.get_mut(usize::from(recv.ctx)) else {
            return false;
        };
        let match_queues = &mut receive.queues[recv.queue as usize];
        if (CALLS_NOTHING
            && !(match_queues.unexpected.is_empty() && match_queues.posted.has_room()))
            || recv.flags & (FI_MULTI_RECV | FI_TRIGGER) != 0
            || match_queues.posted.len() >= QUEUE_SIZE
            || receive.completer.is_backlogged()
            || self.core.budget.is_tight()
        {
            return false;
        }
        let (context, is_reported) = (recv.context, receive.completer.reports(recv.flags));
        let posted_at = self.core.clock.stamp();
        // Each branch builds its own values. Shared ones would go through the stack, and reading
        // them back in wider pieces stalls for longer than the rest of the call takes.
        if !match_queues.unexpected.is_empty() {
            return self.core.take_waiting(
                Place { ctx: recv.ctx, queue: recv.queue },
                Pattern::new(recv.tag, recv.ignore, source),
                PlainReceive { context, is_reported, posted_at, memory },
            );
        }
        match_queues.posted.push_plain(
            Pattern::new(recv.tag, recv.ignore, source),
            PlainReceive { context, is_reported, posted_at, memory },
        );
        true
    }
}

impl Core {
    /// `try_receive` when messages are waiting: one that matches must be whole and need no answer.
    #[inline(never)]
    fn take_waiting(&mut self, place: Place, pattern: Pattern, plain: PlainReceive) -> bool {
        let Some(key) = self.find_unexpected(place, pattern) else {
            self.match_queues(place).posted.push_plain(pattern, plain);
            return true;
        };
        let match_queues =
            &mut self.rx_contexts[usize::from(place.ctx)].queues[place.queue as usize];
        let UnexpectedMsg { envelope, sender, contents: Contents::Whole, bounce, .. } =
            match_queues.unexpected.get(key.node)
        else {
            return false;
        };
        let Some(connection) = self.connections.during(*sender) else { return false };
        if envelope.len > plain.memory.len()
            || envelope.header.flags & flag::ACK_MATCH != 0
            || !connection.credit.note_matches_unless_due(envelope.len)
        {
            return false;
        }
        let cost = budget::cost_of(envelope.len);
        connection.unexpected -= cost;
        plain.memory.write(bounce[..].into());
        let UnexpectedMsg { envelope, bounce, .. } = match_queues.unexpected.remove(key.node);
        self.stats.remove_unexpected(envelope.len);
        self.refund(cost);
        self.bounces.give_back(bounce);
        let memory = (plain.memory.start(), plain.memory.len());
        self.end_receive(&envelope, Receive::from(plain).rx_info, memory, Ok(()));
        true
    }

    /// `None` unless the frame is a whole message that needs no answer, and a plain receive waits.
    #[inline(always)]
    fn path_for(&mut self, lane: LaneId, header: &Header) -> Option<Path<'_>> {
        if header.kind != kind::EAGER
            || header.flags & !(Queue::Tagged as u8 | flag::HAS_DATA) != 0
            || self.settings.caps & FI_SOURCE_ERR != 0
        {
            return None;
        }
        let connection = self.connections.get_mut(lane).filter(|it| !it.is_behind)?;
        let receive = self.rx_contexts.get_mut(usize::from(header.context))?;
        let is_tagged = header.flags & Queue::Tagged as u8 != 0;
        let queue = if is_tagged { Queue::Tagged } else { Queue::Untagged };
        let posted = &mut receive.queues[queue as usize].posted;
        if receive.completer.counters[Counted::Message as usize].is_some() || !posted.has_plain() {
            return None;
        }
        let data_flag = if header.flags & flag::HAS_DATA != 0 { FI_REMOTE_CQ_DATA } else { 0 };
        let sender = Sender {
            flags: FI_RECV | message_flags(queue) | data_flag,
            peer: connection.peer,
            source: self.peers.source(connection.peer, self.settings.caps),
        };
        Some(Path { connection, posted, completions: receive.completer.queue.as_ref()?, sender })
    }

    /// Takes a message, if it fits the receive that is next in line.
    #[inline(always)]
    pub fn match_one(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Option<()> {
        let Path { connection, posted, completions, sender } = self.path_for(lane, header)?;
        let fits = |plain: &PlainReceive| payload.len() <= plain.memory.len();
        let plain = posted.take_first(Label { tag: header.tag, source: sender.peer }, fits)?;
        if let Some(completion) = sender.land(header, payload, &plain) {
            completions.push(completion);
        }
        if let Some(bytes) = connection.note_matches(1, payload.len()) {
            self.return_credit(lane, bytes);
        }
        Some(())
    }

    /// `match_one` for as many messages of one kind as it can. Their path is looked up once.
    #[inline(always)]
    pub fn match_run<R: Run>(&mut self, lane: LaneId, run: &mut R) {
        let first = run.next_header();
        let Some(Path { connection, posted, completions, sender }) = self.path_for(lane, &first)
        else {
            return;
        };
        let (mut batch, mut matched) = (completions.batch(), 0);
        let waiting = posted.len();
        // Another thread would wait for the queue as long as this one waits for the frame.
        if R::WAITS && !batch.is_unopposed() {
            return;
        }
        posted.with_line(
            #[inline(always)]
            |line| {
                batch.with_room(
                    #[inline(always)]
                    |room| {
                        run.take_while(
                            #[inline(always)]
                            |header, payload| {
                                if header.class() != first.class() || room.is_empty() {
                                    return false;
                                }
                                let label = Label { tag: header.tag, source: sender.peer };
                                let fits = |it: &PlainReceive| payload.len() <= it.memory.len();
                                let Some(plain) = line.take(label, fits) else { return false };
                                if let Some(completion) = sender.land(header, payload, plain) {
                                    room.push(completion);
                                }
                                matched += payload.len();
                                true
                            },
                        )
                    },
                )
            },
        );
        batch.finish();
        let messages = waiting - posted.len();
        if messages > 0
            && let Some(bytes) = connection.note_matches(messages, matched)
        {
            self.return_credit(lane, bytes);
        }
    }
}

/// What the messages of one kind from one lane pass through.
struct Path<'a> {
    connection: &'a mut Connection,
    posted: &'a mut Posted<Receive, PlainReceive>,
    completions: &'a CompletionQueue,
    sender: Sender,
}

/// What their labels and entries have in common.
#[derive(Clone, Copy)]
struct Sender {
    flags: u64,
    peer: PeerId,
    source: u64,
}

impl Sender {
    /// Returns the receive's entry, if it has one.
    #[inline(always)]
    fn land(
        self,
        header: &Header,
        payload: SharedBytes<'_>,
        plain: &PlainReceive,
    ) -> Option<Completion> {
        plain.memory.write(payload);
        plain.is_reported.then_some(Completion {
            context: plain.context,
            flags: self.flags,
            len: payload.len(),
            buf: plain.memory.start(),
            data: header.data,
            tag: header.tag,
            source: self.source,
        })
    }
}

impl Connection {
    /// Returns the credit that is now due.
    #[inline(always)]
    fn note_matches(&mut self, messages: usize, matched: usize) -> Option<usize> {
        let count = Count { operations: messages as u64, bytes: matched as u64 };
        self.counts.add_many(Protocol::Eager, Way::Received, count);
        self.was_heard = true;
        self.credit.note_matches(matched)
    }
}
