//! Small reads, writes and atomics on one piece of host memory, from post to answer.
//!
//! The frames are those of the general code, which takes every case that is refused here. Such an
//! operation is one round trip of two cache lines, so bookkeeping would be most of its time.

use crate::abi::{FI_ATOMIC, FI_FENCE, FI_READ, FI_RMA, FI_TRIGGER, FI_WRITE};
use crate::limits::{ONE_SIDED_IN_FLIGHT, ORDERED_READ_SIZE};
use crate::link::api::{Checked, Header, Violation};
use crate::link::caps::LinkFlags;
use crate::object::atomic::{Kind, Operation};
use crate::object::buffer::{Contiguous, ContiguousMut};
use crate::object::cq::Completion;
use crate::proto::completion::{Counted, Outcome, TxCompletionInfo};
use crate::proto::conn::ConnId;
use crate::proto::conn::routes::Route;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{SILENT, TxRequest};
use crate::proto::wire::{RemoteSegment, SEGMENT_SIZE, kind, outcome_of};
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
pub(super) struct ShortRma {
    pub conn: ConnId,
    pub tx_info: TxCompletionInfo,
    class: (u64, Counted),
    len: usize,
    pub result: ContiguousMut<'static>,
}

impl Engine {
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
        let Some(Route { conn, context, .. }) = core.peers.route(request.to) else {
            return false;
        };
        let (Some(connection), Some(ctx)) =
            (core.conns.get_mut(conn), core.tx.contexts.get(usize::from(request.ctx)))
        else {
            return false;
        };
        if remote.len > ORDERED_READ_SIZE
            || request.flags & (FI_FENCE | FI_TRIGGER) != 0
            || connection.is_tentative()
            || connection.lane().has(LinkFlags::RDMA)
            || core.rx.is_tight()
            || !connection.is_clear()
            || connection.tx.is_target_away()
            || (self.transport.is_asleep() && connection.lane().has(LinkFlags::CMA))
            || connection.tx.one_sided >= ONE_SIDED_IN_FLIGHT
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
        let mut header = request.access_header(kind, context, 1 | u64::from(code) << 32);
        header.id = core.tx.short_rmas.vacant_key() as u32 | SHORT_RMA;
        let len = SEGMENT_SIZE + parts.source.len() + parts.compare.len();
        let lane = connection.lane();
        let written = connection.out.write(
            &mut self.transport,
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
        connection.tx.one_sided += 1;
        connection.tx.under_way += 1;
        core.tx.short_rmas.insert(ShortRma {
            conn,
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
pub(super) fn classify_atomic(operation: Operation) -> (u64, Counted) {
    match operation.kind() {
        Kind::Write => (FI_ATOMIC | FI_WRITE, Counted::Write),
        Kind::Fetch | Kind::Compare => (FI_ATOMIC | FI_READ, Counted::Read),
    }
}

impl Core {
    /// An `ACK` or a `RESULT` for a `ShortRma`.
    #[inline(always)]
    pub fn on_short_rma_answer(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        let key = (header.id & !SHORT_RMA) as usize;
        let short = self.tx.short_rmas.get(key).filter(|short| short.conn == conn);
        let short = short.ok_or(Violation("an answer to nothing that we asked"))?;
        match outcome_of(header) {
            Err(error) => self.end_short_rma(key, Protocol::RmaAm, Err(self.refusal(conn, error))),
            Ok(()) if payload.len() == short.result.len() => {
                short.result.write(payload);
                self.end_short_rma(key, Protocol::RmaAm, Ok(()));
            }
            Ok(()) => return Err(Violation("an answer of the wrong size")),
        }
        Ok(())
    }

    pub(super) fn end_short_rmas(
        &mut self,
        is_chosen: impl Fn(&ShortRma) -> bool,
        outcome: Outcome,
    ) {
        let chosen = self.tx.short_rmas.iter().filter(|(_, short)| is_chosen(short));
        for key in chosen.map(|(key, _)| key).collect::<Vec<_>>() {
            self.end_short_rma(key, Protocol::RmaAm, outcome.clone());
        }
    }

    #[inline(always)]
    pub(super) fn end_short_rma(&mut self, key: usize, protocol: Protocol, outcome: Outcome) {
        let ShortRma { conn, tx_info, class: (flags, counted), len, .. } =
            self.tx.short_rmas.remove(key);
        let ctx = &self.tx.contexts[usize::from(tx_info.ctx)];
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
        if let Some(connection) = self.conns.get_mut(conn) {
            if has_succeeded {
                let way = if flags == FI_RMA | FI_READ { Way::Received } else { Way::Sent };
                connection.counts.add(protocol, way, len);
            }
            connection.note_heard();
            connection.tx.one_sided -= 1;
            connection.tx.under_way -= 1;
            // A fenced request may have been waiting for this one.
            if !connection.tx.requests.is_empty() {
                self.conns.schedule(conn);
            }
        }
    }
}
