//! Transmit operations that have been accepted and have not ended, and how each ends.
#![forbid(unsafe_code)]

mod closing;
pub mod inject;
pub mod post;
mod progress;

use self::inject::cost_of_copy;
use super::completion::{Counted, ErrorDetail, Outcome, TxCompletionInfo};
use super::conn::{Connection, Reply, Stream, StreamSource};
use super::engine::Core;
use super::request::{SILENT, Work};
use super::rma::short::classify_atomic;
use super::rndv::rdma::RemoteAccess;
use super::triggered::DEFERRED_CTX;
use super::wire::{Queue, Split, flag, kind, outcome_of};
use crate::abi::{FI_MSG, FI_READ, FI_RMA, FI_SEND, FI_TAGGED, FI_WRITE};
use crate::error::Error;
use crate::link::api::{Checked, Header, LaneId, Violation};
use crate::link::caps::LinkFlags;
use crate::object::buffer::{Buffers, BuffersMut};
use crate::object::cq::Completion;
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Queued,
    /// It waits, first in its queue, for the peer to copy between their devices or decline.
    Offered,
    /// Its first frame has left, and `moved` of the bytes that follow it.
    Streaming,
    /// It waits for the peer. A read has got `moved` bytes.
    Awaiting,
}

pub struct TxOp {
    pub lane: LaneId,
    pub tx_info: TxCompletionInfo,
    /// The header of its first frame.
    pub header: Header,
    pub stage: Stage,
    pub moved: usize,
    pub remote_access: RemoteAccess,
    pub work: Work,
    /// The payload of an inject, whose buffer is the program's again.
    pub copy: Option<Box<[u8]>>,
    /// The peer has asked for its bytes as a stream.
    pub has_cts: bool,
    /// The connection's count of frames when it was accepted.
    pub follows: u64,
    /// Its neighbours among the connection's operations.
    older: Option<u32>,
    newer: Option<u32>,
}

impl TxOp {
    /// `Core::enlist` must follow.
    #[inline(always)]
    pub fn new(
        lane: LaneId,
        tx_info: TxCompletionInfo,
        header: Header,
        stage: Stage,
        (work, copy): (Work, Option<Box<[u8]>>),
    ) -> Self {
        let (remote_access, older, newer) = Default::default();
        Self {
            lane,
            tx_info,
            header,
            stage,
            moved: 0,
            remote_access,
            work,
            copy,
            has_cts: false,
            follows: 0,
            older,
            newer,
        }
    }

    /// What a message spends of its connection's credit.
    pub fn eager_bytes(&self) -> usize {
        if self.is_held_back() { 0 } else { self.work.len() }
    }

    pub fn expects_answer(&self) -> bool {
        !matches!(self.work, Work::Message { .. })
            || self.header.flags & (flag::ACK_ARRIVAL | flag::ACK_MATCH) != 0
    }

    /// How an operation that has succeeded was moved. An eager message is counted as it leaves.
    fn protocol(&self) -> Option<Protocol> {
        let by_card = self.remote_buffer().is_some() && !self.has_cts && self.moved == 0;
        let copied = |memory: &Buffers, cma, ipc| if memory.device().is_some() { ipc } else { cma };
        Some(match (&self.work, self.work.as_rma()) {
            (Work::Message { .. }, _) if !self.is_held_back() => return None,
            (Work::Message { .. }, _) if by_card => Protocol::RndvRead,
            (Work::Message { data, .. }, _)
                if !self.has_cts && self.lane.has(LinkFlags::SAME_HOST) =>
            {
                copied(data, Protocol::RndvCma, Protocol::RndvIpc)
            }
            (Work::Message { .. }, _) => Protocol::RndvStream,
            (_, Some((memory, _))) if self.stage == Stage::Offered => {
                copied(memory, Protocol::RmaCma, Protocol::RmaIpc)
            }
            _ if by_card => Protocol::RmaRdma,
            _ => Protocol::RmaAm,
        })
    }

    /// A message whose bytes wait here until the receiver wants them.
    pub fn is_held_back(&self) -> bool {
        self.header.kind == kind::RTS && self.header.flags & flag::MULTI_FRAGMENT == 0
    }
}

#[inline(always)]
pub fn message_flags(queue: Queue) -> u64 {
    if queue == Queue::Untagged { FI_MSG } else { FI_TAGGED }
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

impl Core {
    #[inline(always)]
    pub fn report_success(&mut self, tx_info: TxCompletionInfo, class: (u64, Counted), len: usize) {
        let Some(ctx) = self.tx_contexts.get(usize::from(tx_info.ctx)) else {
            return self.report_unbound(tx_info, class, len);
        };
        ctx.succeed(tx_info, class, len);
    }

    #[cold]
    pub fn report_failure(
        &mut self,
        tx_info: TxCompletionInfo,
        work: &Work,
        mut detail: ErrorDetail,
    ) {
        let (flags, counted) = classify(work);
        // What a peer says of a failure here is only its echo.
        if let Some(cause) = buffers_of(work).map(Buffers::take_cause).find(|it| !it.is_empty()) {
            detail.text = cause;
        }
        let tag = if let Work::Message { tag, .. } = work { *tag } else { 0 };
        let failure = tx_info.amend(detail).entry(Completion {
            context: tx_info.context,
            flags,
            tag,
            ..Completion::default()
        });
        match self.tx_contexts.get(usize::from(tx_info.ctx)) {
            Some(ctx) => ctx.fail(Some(counted), failure),
            None if tx_info.ctx == DEFERRED_CTX => self.end_deferred(counted, Err(failure)),
            None => self.report_internal(tx_info.context, Err(failure.error)),
        }
    }

    /// The success of an operation that belongs to no transmit context.
    #[inline(never)]
    fn report_unbound(
        &mut self,
        tx_info: TxCompletionInfo,
        (flags, counted): (u64, Counted),
        len: usize,
    ) {
        if tx_info.ctx != DEFERRED_CTX {
            return self.report_internal(tx_info.context, Ok(len));
        }
        self.end_deferred(
            counted,
            Ok(Completion { context: tx_info.context, flags, len, ..Completion::default() }),
        );
    }

    #[inline(never)]
    pub fn report_internal(&mut self, context: usize, outcome: crate::error::Result<usize>) {
        self.internal.push_back((context, outcome));
        self.needs_attention = true;
    }

    /// Makes an operation the newest of its connection.
    #[inline(always)]
    pub fn enlist(&mut self, id: u32) {
        let operation = &mut self.tx_ops[id as usize];
        let connection = &mut self.connections[operation.lane];
        let older = connection.newest.replace(id);
        (operation.older, operation.newer, operation.follows) =
            (older, None, connection.traffic.frames());
        if let Some(older) = older {
            self.tx_ops[older as usize].newer = Some(id);
        }
    }

    /// Oldest first.
    pub fn operations_of(&self, connection: &Connection) -> Vec<u32> {
        let older = |&id: &u32| self.tx_ops[id as usize].older;
        let mut all: Vec<_> = std::iter::successors(connection.newest, older).collect();
        all.reverse();
        all
    }

    /// Takes an operation off the books, unreported. One that is queued must be out of its queue.
    #[inline(always)]
    pub fn withdraw(&mut self, id: u32) -> TxOp {
        let operation = self.tx_ops.remove(id as usize);
        operation.copy.iter().for_each(|copy| self.copies.remove(cost_of_copy(copy)));
        if let Some(connection) = self.connections.get_mut(operation.lane) {
            if let Some(older) = operation.older {
                self.tx_ops[older as usize].newer = operation.newer;
            }
            match operation.newer {
                Some(newer) => self.tx_ops[newer as usize].older = operation.older,
                None => connection.newest = operation.older,
            }
            match &operation.work {
                Work::Message { .. } if operation.stage == Stage::Queued => {
                    connection.credit.regain(operation.eager_bytes());
                }
                Work::Message { .. } if !operation.expects_answer() => {
                    connection.traffic.note_unanswered();
                }
                Work::Message { .. } => {}
                _ => connection.one_sided -= 1,
            }
            if operation.stage != Stage::Queued {
                connection.under_way -= 1;
                connection.streamed_reads -= usize::from(operation.work.is_streamed_read());
                connection.rdma_writes -= usize::from(operation.is_rdma_write());
            }
            // A request may have been waiting for this one.
            if !connection.requests.is_empty() {
                self.connections.schedule(operation.lane);
            }
        }
        operation
    }

    pub fn end_tx_op(&mut self, id: u32, outcome: Outcome) {
        let operation = &mut self.tx_ops[id as usize];
        if outcome.is_ok()
            && let Some(protocol) = operation.protocol()
            && let Some(connection) = self.connections.get_mut(operation.lane)
        {
            let is_read = matches!(operation.work, Work::Read { .. });
            let way = if is_read { Way::Received } else { Way::Sent };
            connection.counts.add(protocol, way, operation.work.len());
        }
        // Before the program can hear that the buffer is its own again.
        operation.remote_access = RemoteAccess::Hidden;
        let TxOp { tx_info, work, .. } = &self.tx_ops[id as usize];
        match outcome {
            Ok(()) => self.report_success(*tx_info, classify(work), work.len()),
            Err(detail) => self.report_failure(*tx_info, &work.clone(), detail),
        }
        self.withdraw(id);
    }

    /// The operation that a peer's answer names.
    #[inline]
    pub fn awaiting(&mut self, lane: LaneId, id: u32) -> Checked<&mut TxOp> {
        let operation = self.tx_ops.get_mut(id as usize);
        let awaiting =
            operation.filter(|found| found.lane == lane && found.stage == Stage::Awaiting);
        let operation = awaiting.ok_or(Violation("an answer to nothing that we asked"))?;
        let connection = &mut self.connections[lane];
        connection.confirmed = connection.confirmed.max(operation.follows);
        Ok(operation)
    }

    /// What an `ACK` with an error means.
    #[cold]
    pub fn refusal(&self, lane: LaneId, error: Error) -> ErrorDetail {
        self.blame(lane, error, explain_refusal(error))
    }

    pub fn on_ack(&mut self, lane: LaneId, header: &Header) -> Checked {
        let operation = self.awaiting(lane, header.id)?;
        let outcome = outcome_of(header);
        let is_read = classify(&operation.work).1 == Counted::Read;
        if outcome.is_ok() && is_read && operation.remote_buffer().is_none() {
            return Err(Violation("a read that succeeded with no bytes"));
        }
        let outcome = outcome.map_err(|error| self.refusal(lane, error));
        self.end_tx_op(header.id, outcome);
        Ok(())
    }

    /// A read's or a fetching atomic's bytes: the `len` that `land` puts at the given place.
    #[inline]
    pub fn on_result(
        &mut self,
        lane: LaneId,
        id: u32,
        most: usize,
        land: impl FnOnce(&BuffersMut, usize) -> crate::error::Result<usize>,
    ) -> Checked {
        let operation = self.awaiting(lane, id)?;
        let (Work::Read { into, .. } | Work::Atomic { result: into, .. }) = &operation.work else {
            return Err(Violation("bytes for an operation that reads none"));
        };
        if most > into.len() - operation.moved {
            return Err(Violation("more bytes than we asked for"));
        }
        let landed = land(into, operation.moved);
        operation.moved += landed.unwrap_or(most);
        // A failed copy is remembered in the header, which has left, until the stream has ended.
        if let Err(error) = landed {
            operation.header.data = error.code() as u64;
            operation.header.flags |= flag::RESULT;
        }
        if operation.moved == into.len() {
            let copied = if operation.header.flags & flag::RESULT == 0 {
                Ok(())
            } else {
                outcome_of(&operation.header)
            };
            let outcome = copied.and_then(|()| into.settle()).map_err(ErrorDetail::from);
            self.end_tx_op(id, outcome);
        }
        Ok(())
    }

    pub fn on_cts(&mut self, lane: LaneId, header: &Header) -> Checked {
        let operation = self.awaiting(lane, header.id)?;
        if !(operation.is_held_back() || operation.is_rdma_write())
            || header.data > operation.work.len() as u64
        {
            return Err(Violation("a request for bytes that we did not announce"));
        }
        operation.has_cts = true;
        let stream = Stream {
            header: Header {
                kind: kind::DATA,
                flags: Header::STEADY,
                id: header.tag as u32,
                ..Header::default()
            },
            from: StreamSource::Message(header.id),
            sent: 0,
            len: header.data as usize,
        };
        self.connections.schedule(lane).streams.push_back(stream);
        Ok(())
    }

    pub fn on_split(&mut self, lane: LaneId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        let (operation, split) = (self.awaiting(lane, header.id)?, Split::decode(payload)?);
        if !operation.is_held_back()
            || split.offset.saturating_add(split.len) > operation.work.len()
        {
            return Err(Violation("a request for bytes that we did not announce"));
        }
        self.connections.schedule(lane).replies.push_back(Reply::Split { offer: *header, split });
        Ok(())
    }

    /// Ends a transmit operation that has not begun to leave. Returns whether there was one.
    pub fn cancel_transmit(&mut self, context: usize) -> bool {
        let is_wanted = |operation: &TxOp| {
            let TxCompletionInfo { ctx, context: own, .. } = operation.tx_info;
            let is_inject = operation.tx_info.flags & SILENT != 0;
            own == context && ctx < DEFERRED_CTX && operation.stage == Stage::Queued && !is_inject
        };
        let Some((id, operation)) = self.tx_ops.iter().find(|(_, operation)| is_wanted(operation))
        else {
            return false;
        };
        self.connections[operation.lane].requests.retain(|&queued| queued != id as u32);
        self.end_tx_op(id as u32, Err(Error::CANCELED.into()));
        true
    }
}

fn explain_refusal(error: Error) -> &'static str {
    match error {
        Error::NOKEY => "it has no memory region with that key",
        Error::ACCES => "the access is outside its memory region, or the region does not allow it",
        Error::PERM => "its GPU settings forbid the copy",
        _ => "it could not carry out the operation",
    }
}
