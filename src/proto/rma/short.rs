//! Small reads, writes and atomics on one piece of host memory at each end, from post to answer.
//!
//! The frames are those of the general code, which takes every case that is refused here. Such an
//! operation is one round trip of two cache lines, so bookkeeping would be most of its time.
#![forbid(unsafe_code)]

use crate::abi::{
    FI_ATOMIC, FI_FENCE, FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA, FI_TRIGGER, FI_WRITE,
};
use crate::limits::{ONE_SIDED_IN_FLIGHT, ORDERED_READ_SIZE};
use crate::link::api::{Checked, Header, LaneId, Transport, Violation};
use crate::object::atomic::{Kind, Operation};
use crate::object::buffer::{Contiguous, ContiguousMut};
use crate::object::cq::Completion;
use crate::proto::completion::{Counted, Outcome, TxCompletionInfo};
use crate::proto::conn::Reply;
use crate::proto::conn::routes::Route;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{SILENT, TxRequest};
use crate::proto::wire::{RemoteSegment, SEGMENT_SIZE, flag, kind, outcome_frame, outcome_of};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::copy_bytes;

/// Marks the id of a `ShortRma`.
pub const SHORT_RMA: u32 = 1 << 31;

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
    Atomic(Operation),
}

/// The local memory of an access. Each part is as long as the remote segment, or empty if unused.
#[derive(Clone, Copy, Default)]
pub struct Parts<'a> {
    pub source: Contiguous<'a>,
    pub compare: Contiguous<'a>,
    pub result: ContiguousMut<'static>,
}

/// An access whose frame has left.
pub struct ShortRma {
    pub lane: LaneId,
    pub tx_info: TxCompletionInfo,
    class: (u64, Counted),
    len: usize,
    pub result: ContiguousMut<'static>,
}

impl<T: Transport> Engine<T> {
    /// Returns false, having done nothing, unless the access can leave now.
    #[inline(always)]
    pub fn try_access(
        &mut self,
        request: TxRequest,
        access: Access,
        remote: RemoteSegment,
        parts: Parts<'_>,
    ) -> bool {
        let core = &mut self.core;
        let Some(Route { lane, context, .. }) = core.peers.route(request.to) else {
            return false;
        };
        let (Some(connection), Some(ctx)) =
            (core.connections.get_mut(lane), core.tx_contexts.get(usize::from(request.ctx)))
        else {
            return false;
        };
        if remote.len > ORDERED_READ_SIZE
            || request.flags & (FI_FENCE | FI_TRIGGER) != 0
            || connection.is_tentative
            || core.budget.is_tight()
            || !connection.is_clear()
            || connection.one_sided >= ONE_SIDED_IN_FLIGHT
            || (request.flags & SILENT == 0 && ctx.is_backlogged())
        {
            return false;
        }
        let (kind, code, class, count) = match access {
            Access::Read => {
                (kind::READ, 0, (FI_RMA | FI_READ, Counted::Read), &mut core.stats.reads)
            }
            Access::Write => {
                (kind::WRITE, 0, (FI_RMA | FI_WRITE, Counted::Write), &mut core.stats.writes)
            }
            Access::Atomic(operation) => (
                kind::ATOMIC,
                operation.encode(),
                classify_atomic(operation),
                &mut core.stats.atomics,
            ),
        };
        let mut header = request.header(kind, context, 1 | u64::from(code) << 32);
        header.id = core.short_rmas.vacant_key() as u32 | SHORT_RMA;
        let len = SEGMENT_SIZE + parts.source.len() + parts.compare.len();
        let written = self.transport.write(
            lane,
            &header,
            len,
            #[inline(always)]
            |to| {
                let (segment, values) = to.split_at_mut(SEGMENT_SIZE);
                remote.encode_into(segment);
                copy_bytes(values, parts.source.bytes());
                copy_bytes(&mut values[parts.source.len()..], parts.compare.bytes());
                Ok(())
            },
        );
        if written != Ok(true) {
            return false;
        }
        self.transport.flush(lane, request.urgency());
        *count += 1;
        connection.traffic.note(len);
        connection.one_sided += 1;
        connection.under_way += 1;
        core.short_rmas.insert(ShortRma {
            lane,
            tx_info: request.tx_info(),
            class,
            len: remote.len,
            result: parts.result,
        });
        true
    }
}

/// The flags of an atomic operation's completion, and the counter that counts it.
#[inline(always)]
pub fn classify_atomic(operation: Operation) -> (u64, Counted) {
    match operation.kind() {
        Kind::Write => (FI_ATOMIC | FI_WRITE, Counted::Write),
        Kind::Fetch | Kind::Compare => (FI_ATOMIC | FI_READ, Counted::Read),
    }
}

impl Core {
    /// Serves a `READ`, `WRITE` or `ATOMIC` frame. `None` if it has done nothing.
    #[inline(always)]
    pub fn try_serve(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Option<()> {
        let (RemoteSegment { address, len, key }, values) = RemoteSegment::decode(payload)?;
        let ctx = &self.rx_contexts.get(usize::from(header.context))?.completer;
        if header.tag as u32 != 1
            || len > ORDERED_READ_SIZE
            || header.flags & (flag::HAS_DATA | flag::MULTI_FRAGMENT) != 0
        {
            return None;
        }
        let (regions, bounces) = (self.domain.regions(), &mut self.bounces);
        let (counted, result) = match header.kind {
            kind::READ => {
                let connections = &mut self.connections;
                regions.access_contiguous(
                    key,
                    address,
                    len,
                    FI_REMOTE_READ,
                    #[inline(always)]
                    |memory| {
                        // Filled in its place: moving bytes that were just copied stalls.
                        let connection = connections.schedule(lane);
                        connection.counts.add(Protocol::RmaAm, Way::Sent, len);
                        let replies = &mut connection.replies;
                        replies
                            .push_back(Reply::Result { id: header.id, bytes: bounces.take(len) });
                        if let Some(Reply::Result { bytes, .. }) = replies.back_mut() {
                            memory.read(bytes);
                        }
                    },
                )?;
                ctx.count(Counted::Read, len);
                return Some(());
            }
            kind::WRITE if values.len() == len => {
                regions.access_contiguous(key, address, len, FI_REMOTE_WRITE, |memory| {
                    memory.write(values)
                })?;
                (Counted::Write, None)
            }
            kind::ATOMIC => {
                let operation = Operation::decode((header.tag >> 32) as u16).ok()?;
                let (operand, compare) = split_values(operation, len, values)?;
                let fetches = operation.kind() != Kind::Write;
                let previous = regions.access_contiguous(
                    key,
                    address,
                    len,
                    atomic_rights(operation),
                    |memory| {
                        let mut previous = bounces.take(if fetches { len } else { 0 });
                        memory.apply_atomic(operation, operand, compare, &mut previous);
                        previous
                    },
                )?;
                (
                    if operation.has_operand() { Counted::Write } else { Counted::Read },
                    fetches.then_some(previous),
                )
            }
            _ => return None,
        };
        ctx.count(counted, len);
        let connection = self.connections.schedule(lane);
        connection.counts.add(Protocol::RmaAm, Way::Received, len);
        connection.replies.push_back(match result {
            Some(bytes) => Reply::Result { id: header.id, bytes },
            None => Reply::Frame(outcome_frame(kind::ACK, 0, header.id, Ok(()))),
        });
        Some(())
    }

    /// An `ACK` or a `RESULT` for a `ShortRma`.
    #[inline(always)]
    pub fn on_short_rma_answer(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        let key = (header.id & !SHORT_RMA) as usize;
        let short = self.short_rmas.get(key).filter(|short| short.lane == lane);
        let short = short.ok_or(Violation("an answer to nothing that we asked"))?;
        match outcome_of(header) {
            Err(error) => self.end_short_rma(key, Err(self.refusal(lane, error))),
            Ok(()) if payload.len() == short.result.len() => {
                short.result.write(payload);
                self.end_short_rma(key, Ok(()));
            }
            Ok(()) => return Err(Violation("an answer of the wrong size")),
        }
        Ok(())
    }

    #[inline(always)]
    pub fn end_short_rma(&mut self, key: usize, outcome: Outcome) {
        let ShortRma { lane, tx_info, class: (flags, counted), len, .. } =
            self.short_rmas.remove(key);
        let ctx = &self.tx_contexts[usize::from(tx_info.ctx)];
        let has_succeeded = outcome.is_ok();
        match outcome {
            Ok(()) => ctx.succeed(tx_info, (flags, counted), len),
            Err(detail) => ctx.fail(
                Some(counted),
                tx_info.amend(detail).entry(Completion {
                    context: tx_info.context,
                    flags,
                    ..Completion::default()
                }),
            ),
        }
        if let Some(connection) = self.connections.get_mut(lane) {
            if has_succeeded {
                let way = if flags == FI_RMA | FI_READ { Way::Received } else { Way::Sent };
                connection.counts.add(Protocol::RmaAm, way, len);
            }
            connection.one_sided -= 1;
            connection.under_way -= 1;
            // A fenced request may have been waiting for this one.
            if !connection.requests.is_empty() {
                self.connections.schedule(lane);
            }
        }
    }
}

/// The operands and the values to compare, if `values` is right for `len` bytes of target.
#[inline(always)]
pub fn split_values(
    operation: Operation,
    len: usize,
    values: SharedBytes<'_>,
) -> Option<(SharedBytes<'_>, SharedBytes<'_>)> {
    let (operand, compare) =
        values.split_at_checked(if operation.has_operand() { len } else { 0 })?;
    let is_whole = compare.len() == if operation.kind() == Kind::Compare { len } else { 0 };
    // Every element size is a power of two.
    (is_whole && len & (operation.element_size() - 1) == 0).then_some((operand, compare))
}

#[inline(always)]
pub fn atomic_rights(operation: Operation) -> u64 {
    let read = if operation.kind() == Kind::Write { 0 } else { FI_REMOTE_READ };
    read | if operation.has_operand() { FI_REMOTE_WRITE } else { 0 }
}
