//! Transmit operations that have been accepted and have not ended, and how each ends.
#![forbid(unsafe_code)]

mod answers;
mod device;
mod ending;
mod fast_path;
mod first_frame;
mod inject;
mod native;
mod passive;
mod post;
mod progress;
pub mod queue;
pub mod short;

use slab::Slab;

use self::device::OnDevice;
use self::first_frame::RemoteAccess;
use self::inject::Copies;
use self::queue::SendQueue;
use self::short::{ShortRma, classify_atomic};
use super::completion::{Completer, Counted, Outcome, TxCompletionInfo, message_flags};
use super::conn::{ConnId, Connection, Conns};
use super::engine::Core;
use super::request::Work;
use super::ticket::{Ticket, Tickets};
use super::triggered::DEFERRED_CTX;
use super::wire::{flag, head_of, kind};
use crate::abi::{FI_READ, FI_RMA, FI_SEND, FI_WRITE};
use crate::error::Failure;
use crate::link::api::Header;
use crate::object::buffer::Buffers;
use crate::object::cq::Completion;
use crate::stats::{Protocol, Way};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Queued,
    /// It waits, first in its queue, for the peer to copy or decline. So nothing overtakes it.
    Offered,
    /// Its first frame has left, and `moved` of the bytes that follow it.
    Streaming,
    /// It waits for the peer. A read has got `moved` bytes.
    Awaiting,
    /// Its result has come, and a device is copying it.
    Landing,
    /// Our card has it, and the peer hears nothing.
    Native,
}

struct TxOp {
    conn: ConnId,
    tx_info: TxCompletionInfo,
    /// The header of its first frame.
    header: Header,
    /// It becomes a stream if the kernel, the driver, the card or the peer refuses another.
    protocol: Protocol,
    stage: Stage,
    moved: usize,
    remote_access: RemoteAccess,
    work: Work,
    /// The payload of an inject, whose buffer is the program's again.
    copy: Option<Box<[u8]>>,
    /// The peer has asked for its bytes as a stream.
    has_cts: bool,
    /// That of a streamed read, or of the receiver's pipeline.
    ticket: Option<Ticket>,
    /// The connection's count of frames when it was accepted.
    follows: u64,
    /// Its neighbours among the connection's operations.
    older: Option<u32>,
    newer: Option<u32>,
}

impl TxOp {
    /// The bytes that leave unasked. A message spends that much of its connection's credit.
    fn eager_bytes(&self) -> usize {
        if self.is_held_back() { head_of(&self.header) } else { self.work.len() }
    }

    /// The bytes of a message or a write on that connection.
    #[inline(always)]
    fn payload(&self, conn: ConnId) -> Option<&Buffers> {
        match &self.work {
            Work::Message { data, .. } | Work::Write { data, .. } if self.conn == conn => {
                Some(data)
            }
            _ => None,
        }
    }

    fn expects_answer(&self) -> bool {
        !matches!(self.work, Work::Message { .. })
            || self.header.flags & (flag::ACK_ARRIVAL | flag::ACK_MATCH) != 0
    }

    /// A message whose bytes wait here until the receiver wants them.
    fn is_held_back(&self) -> bool {
        self.header.kind == kind::RTS && self.header.flags & flag::MULTI_FRAGMENT == 0
    }

    #[inline]
    fn is_rdma_write(&self) -> bool {
        self.header.kind == kind::RDMA_WRITE
    }

    #[inline]
    fn holds_up_frames(&self) -> bool {
        self.is_rdma_write() || self.stage == Stage::Native
    }

    fn state(&self) -> &'static str {
        match self.stage {
            Stage::Queued => "queued",
            Stage::Streaming => "leaving",
            Stage::Landing => "awaiting a device",
            Stage::Native => "awaiting the card",
            Stage::Awaiting if self.is_held_back() && !self.has_cts => "awaiting a receive",
            Stage::Offered | Stage::Awaiting => "awaiting an answer",
        }
    }
}

impl SendQueue {
    #[inline(always)]
    fn note_start(&mut self, operation: &TxOp) {
        self.under_way += 1;
        self.streamed_reads += usize::from(operation.work.is_streamed_read());
        self.rdma_writes += usize::from(operation.holds_up_frames());
    }

    #[inline(always)]
    fn note_end(&mut self, operation: &TxOp) {
        self.under_way -= 1;
        self.streamed_reads -= usize::from(operation.work.is_streamed_read());
        self.rdma_writes -= usize::from(operation.holds_up_frames());
    }
}

/// The flags of an operation's completion, and the counter that counts it.
fn classify(work: &Work) -> (u64, Counted) {
    match work {
        Work::Message { queue, .. } => (FI_SEND | message_flags(*queue), Counted::Message),
        Work::Write { .. } => (FI_RMA | FI_WRITE, Counted::Write),
        Work::Read { .. } => (FI_RMA | FI_READ, Counted::Read),
        Work::Atomic { operation, .. } => classify_atomic(*operation),
    }
}

fn buffers_of(work: &Work) -> impl Iterator<Item = &Buffers> {
    let all = match work {
        Work::Message { data, .. } | Work::Write { data, .. } => [Some(data), None, None],
        Work::Read { into, .. } => [Some(&**into), None, None],
        Work::Atomic { operand, compare, result, .. } => [operand, compare, result].map(Some),
    };
    all.into_iter().flatten()
}

#[derive(Default)]
pub struct TxTable {
    ops: Slab<TxOp>,
    short_rmas: Slab<ShortRma>,
    contexts: Box<[Completer]>,
    copies: Copies,
    on_device: OnDevice,
    /// The next transmit makes progress first.
    owes_poll: bool,
    has_alerted_of_sends: bool,
    tickets: Tickets,
    /// Some of `ops` may be reads or writes for a local peer.
    has_local_rma: bool,
    looks_for_targets: bool,
}

impl TxTable {
    pub fn new(contexts: usize) -> Self {
        Self { contexts: (0..contexts).map(|_| Completer::default()).collect(), ..Self::default() }
    }

    #[inline(always)]
    pub fn may_have_rma(&self) -> bool {
        self.has_local_rma || !self.short_rmas.is_empty()
    }

    #[inline(always)]
    pub fn looks_for_targets(&self) -> bool {
        self.looks_for_targets
    }

    /// The ticket of a read is ours and that of a message its receiver's, so the two may be equal.
    pub fn holds(&self, conn: ConnId, id: u32, ticket: Ticket, is_read: bool) -> bool {
        self.ops.get(id as usize).is_some_and(|it| {
            (it.conn, it.ticket) == (conn, Some(ticket))
                && matches!(it.work, Work::Read { .. }) == is_read
        })
    }

    pub fn len(&self) -> usize {
        self.ops.len() + self.short_rmas.len()
    }

    pub fn completers(&self) -> &[Completer] {
        &self.contexts
    }

    pub fn completer(&mut self, ctx: u16) -> &mut Completer {
        &mut self.contexts[usize::from(ctx)]
    }

    /// Each operation, with how far it has come.
    pub fn describe(&self) -> impl Iterator<Item = (ConnId, &Work, &'static str)> {
        self.ops.iter().map(|(_, operation)| (operation.conn, &operation.work, operation.state()))
    }

    /// The bytes of the message or write that a peer's frame names, unless that has ended.
    pub fn payload(&self, conn: ConnId, id: u32) -> Option<&Buffers> {
        self.ops.get(id as usize)?.payload(conn)
    }

    /// Makes an operation the newest of its connection.
    #[inline(always)]
    fn enlist(&mut self, id: u32, connection: &mut Connection) {
        let operation = &mut self.ops[id as usize];
        let older = connection.tx.newest.replace(id);
        (operation.older, operation.newer, operation.follows) =
            (older, None, connection.out.traffic().frames());
        if let Some(older) = older {
            self.ops[older as usize].newer = Some(id);
        }
    }

    /// Oldest first.
    fn operations_of(&self, queue: &SendQueue) -> Vec<u32> {
        let older = |&id: &u32| self.ops[id as usize].older;
        let mut all: Vec<_> = std::iter::successors(queue.newest, older).collect();
        all.reverse();
        all
    }

    /// Takes an operation off the books, unreported. One that is queued must be out of its queue.
    #[inline(always)]
    fn withdraw(&mut self, id: u32, conns: &mut Conns) -> TxOp {
        let operation = self.ops.remove(id as usize);
        operation.copy.iter().for_each(|copy| self.copies.remove(copy));
        let Some(connection) = conns.get_mut(operation.conn) else { return operation };
        if let Some(older) = operation.older {
            self.ops[older as usize].newer = operation.newer;
        }
        match operation.newer {
            Some(newer) => self.ops[newer as usize].older = operation.older,
            None => connection.tx.newest = operation.older,
        }
        match &operation.work {
            Work::Message { .. } if operation.stage == Stage::Queued => {
                connection.credit.regain(operation.eager_bytes());
            }
            Work::Message { .. } if !operation.expects_answer() => connection.out.note_unanswered(),
            Work::Message { .. } => {}
            _ => connection.tx.one_sided -= 1,
        }
        if operation.stage != Stage::Queued {
            connection.tx.note_end(&operation);
        }
        // A request may have been waiting for this one.
        if !connection.tx.requests.is_empty() {
            conns.schedule(operation.conn);
        }
        operation
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_unused(&self) -> bool {
        self.len() == 0 && self.copies.size() == 0
    }
}

impl Core {
    #[inline(always)]
    fn report_success(&mut self, tx_info: TxCompletionInfo, class: (u64, Counted), len: usize) {
        let Some(ctx) = self.tx.contexts.get(usize::from(tx_info.ctx)) else {
            return self.report_unbound(tx_info, class, len);
        };
        ctx.succeed(tx_info, class, len);
    }

    #[cold]
    pub fn report_failure(&mut self, tx_info: TxCompletionInfo, work: &Work, mut detail: Failure) {
        let (flags, counted) = classify(work);
        // What a peer says of a failure here is only its echo.
        if let Some(cause) = buffers_of(work).map(Buffers::cause).find(|it| !it.is_empty()) {
            detail.cause = cause;
        }
        let tag = if let Work::Message { tag, .. } = work { *tag } else { 0 };
        let entry = Completion { context: tx_info.context, flags, tag, ..Completion::default() };
        let failure = tx_info.amend(detail).entry(entry);
        match self.tx.contexts.get(usize::from(tx_info.ctx)) {
            Some(ctx) => ctx.fail(Some(counted), failure),
            None if tx_info.ctx == DEFERRED_CTX => self.end_deferred(counted, Err(failure)),
            None => self.report_internal(tx_info.context, Err(failure.error)),
        }
    }

    /// The success of an operation that belongs to no transmit context.
    #[inline(never)]
    fn report_unbound(&mut self, tx_info: TxCompletionInfo, class: (u64, Counted), len: usize) {
        let (flags, counted) = class;
        if tx_info.ctx != DEFERRED_CTX {
            return self.report_internal(tx_info.context, Ok(len));
        }
        let entry = Completion { context: tx_info.context, flags, len, ..Completion::default() };
        self.end_deferred(counted, Ok(entry));
    }

    fn end_tx_op(&mut self, id: u32, outcome: Outcome) {
        let operation = &mut self.tx.ops[id as usize];
        // An eager message was counted as it left.
        if outcome.is_ok()
            && !matches!(operation.protocol, Protocol::Eager | Protocol::EagerMulti)
            && let Some(connection) = self.conns.get_mut(operation.conn)
        {
            let is_read = matches!(operation.work, Work::Read { .. });
            let way = if is_read { Way::Received } else { Way::Sent };
            connection.counts.add(operation.protocol, way, operation.work.len());
        }
        // Before the program can hear that the buffer is its own again.
        if operation.remote_buffer().is_some() {
            operation.remote_access = RemoteAccess::Hidden;
        }
        if let (Err(_), Work::Read { into, .. }) = (&outcome, &operation.work) {
            // It has failed already.
            let _ = into.settle();
        }
        let TxOp { tx_info, work, .. } = &self.tx.ops[id as usize];
        match outcome {
            Ok(()) => self.report_success(*tx_info, classify(work), work.len()),
            Err(detail) => self.report_failure(*tx_info, &work.clone(), detail),
        }
        self.tx.withdraw(id, &mut self.conns);
    }
}
