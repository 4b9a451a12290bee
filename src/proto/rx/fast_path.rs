//! The commonest small receive and match, in as few instructions as they can take.
//!
//! Each function does nothing, and says so, in a case that the general code must take.
//! They do no more than that code would. `scripts/suites/fast-path` holds them to a budget.

use super::{Contents, Place, PlainReceive, Receive, UnexpectedMsg, budget};
use crate::abi::{FI_MULTI_RECV, FI_RECV, FI_REMOTE_CQ_DATA, FI_SOURCE_ERR, FI_TRIGGER};
use crate::limits::QUEUE_SIZE;
use crate::link::api::{Header, LaneId, Run};
use crate::object::buffer::ContiguousMut;
use crate::object::cq::{Completion, CompletionQueue};
use crate::proto::completion::{Counted, message_flags};
use crate::proto::conn::peers::PeerId;
use crate::proto::conn::routes::Route;
use crate::proto::conn::{ConnId, Connection};
use crate::proto::engine::{Core, Engine};
use crate::proto::matching::{Label, Pattern, Posted};
use crate::proto::request::{Queue, RecvRequest};
use crate::proto::wire::{flag, kind};
use crate::stats::{Count, Protocol, Way};
use crate::sys::bytes::SharedBytes;

impl Engine {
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
        if recv.flags & (FI_MULTI_RECV | FI_TRIGGER) != 0
            || self.core.rx.is_tight()
            || (recv.queue == Queue::Untagged && self.core.has_notices())
        {
            return false;
        }
        let Some(receive) = self.core.rx.contexts.get_mut(usize::from(recv.ctx)) else {
            return false;
        };
        let match_queues = &mut receive.queues[recv.queue as usize];
        if (CALLS_NOTHING
            && !(match_queues.unexpected.is_empty() && match_queues.posted.has_room()))
            || match_queues.posted.len() >= QUEUE_SIZE
            || receive.completer.is_backlogged()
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
        let Some(key) = self.rx.find_unexpected(place, pattern) else {
            self.rx.match_queues(place).posted.push_plain(pattern, plain);
            return true;
        };
        let match_queues =
            &mut self.rx.contexts[usize::from(place.ctx)].queues[place.queue as usize];
        let UnexpectedMsg { envelope, sender, contents: Contents::Whole, bounce, .. } =
            match_queues.unexpected.get(key.node)
        else {
            return false;
        };
        let Some(connection) = self.conns.during(*sender) else { return false };
        if envelope.len > plain.memory.len()
            || envelope.header.flags & flag::ACK_MATCH != 0
            || !connection.credit.note_matches_unless_due(envelope.len)
        {
            return false;
        }
        let cost = budget::cost_of(envelope.len);
        connection.rx.cost -= cost;
        plain.memory.write(bounce[..].into());
        let UnexpectedMsg { envelope, bounce, .. } = match_queues.unexpected.remove(key.node);
        self.stats.remove_unexpected(envelope.len);
        self.refund(cost);
        self.bounces.give_back(bounce);
        let memory = (plain.memory.start(), plain.memory.len());
        self.end_receive(&envelope, Receive::from(plain).rx_info, memory, Ok(()));
        true
    }

    /// `None` unless the `EAGER` frame needs no answer, and a plain receive waits.
    #[inline(always)]
    fn path_for(&mut self, conn: ConnId, header: &Header) -> Option<Path<'_>> {
        if header.flags & !(Queue::Tagged as u8 | flag::HAS_DATA) != 0
            || self.settings.caps & FI_SOURCE_ERR != 0
        {
            return None;
        }
        let connection = self.conns.get_mut(conn).filter(|it| !it.is_behind())?;
        let receive = self.rx.contexts.get_mut(usize::from(header.context))?;
        let is_tagged = header.flags & Queue::Tagged as u8 != 0;
        let queue = if is_tagged { Queue::Tagged } else { Queue::Untagged };
        let posted = &mut receive.queues[queue as usize].posted;
        if receive.completer.counter(Counted::Message).is_some() || !posted.has_plain() {
            return None;
        }
        let data_flag = if header.flags & flag::HAS_DATA != 0 { FI_REMOTE_CQ_DATA } else { 0 };
        let sender = Sender {
            flags: FI_RECV | message_flags(queue) | data_flag,
            peer: connection.source(),
            source: self.peers.source(connection.source(), self.settings.caps),
        };
        Some(Path { connection, posted, completions: receive.completer.queue()?, sender })
    }

    /// Takes an `EAGER` frame, if it fits the receive that is next in line.
    #[inline(always)]
    pub fn match_one(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Option<()> {
        let Path { connection, posted, completions, sender } = self.path_for(conn, header)?;
        let fits = |plain: &PlainReceive| payload.len() <= plain.memory.len();
        let plain = posted.take_first(Label { tag: header.tag, source: sender.peer }, fits)?;
        if let Some(completion) = sender.land(header, payload, &plain) {
            completions.push(completion);
        }
        if let Some(bytes) = connection.note_matches(1, payload.len()) {
            self.return_credit(conn, bytes);
        }
        Some(())
    }

    /// `match_one` for as many messages of one kind as it can. Their path is looked up once.
    #[inline(always)]
    pub fn match_run<R: Run>(&mut self, lane: LaneId, run: &mut R) {
        let first = run.next_header();
        if first.kind != kind::EAGER {
            return;
        }
        let conn = self.conns.on(lane);
        let Some(Path { connection, posted, completions, sender }) = self.path_for(conn, &first)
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
            self.return_credit(conn, bytes);
        }
    }
}

/// What the messages of one kind from one connection pass through.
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
        self.note_heard();
        self.credit.note_matches(matched)
    }
}
