//! Accepting transmit operations.
#![forbid(unsafe_code)]

use super::inject::{copy_payload, cost_of_copy};
use super::{Stage, TxOp};
use crate::abi::{
    FI_DELIVERY_COMPLETE, FI_FENCE, FI_INJECT, FI_MATCH_COMPLETE, FI_MORE, FI_REMOTE_CQ_DATA,
    FI_TRANSMIT_COMPLETE,
};
use crate::config::alert::alert;
use crate::error::{Error, Result};
use crate::limits::{INJECT_SIZE, ONE_SIDED_IN_FLIGHT, QUEUE_SIZE};
use crate::link::api::{Header, LaneId, Transport, Urgency};
use crate::link::caps::LinkFlags;
use crate::proto::completion::{Completer, ErrorDetail, TxCompletionInfo};
use crate::proto::conn::peers::{Peer, PeerId};
use crate::proto::engine::Engine;
use crate::proto::request::{SILENT, TxRequest, Work};
use crate::proto::select::{self, Memory};
use crate::proto::wire::{SMALL, flag, kind};
use crate::stats::Protocol;

pub const ARRIVAL_LEVELS: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
/// What a send that waits for its receive counts against `FI_UNEXPECTED_LIMIT` at the sender, and
/// how many may wait however low that is.
const HELD_BACK_COST: usize = 2 << 10;
const FEWEST_HELD_BACK: usize = 1 << 16;
/// A sender that never polls must still hear that its lane was accepted. It looks this often.
const TENTATIVE_RUN: usize = 16;

impl TxRequest {
    #[inline(always)]
    pub fn tx_info(&self) -> TxCompletionInfo {
        TxCompletionInfo { ctx: self.ctx, context: self.context, flags: self.flags }
    }

    #[inline(always)]
    pub fn header(&self, kind: u8, context: u16, tag: u64) -> Header {
        let flags = if self.flags & FI_REMOTE_CQ_DATA != 0 { flag::HAS_DATA } else { 0 };
        Header { kind, flags, context, id: 0, tag, data: self.data }
    }

    #[inline(always)]
    pub fn urgency(&self) -> Urgency {
        if self.flags & FI_MORE != 0 { Urgency::Later } else { Urgency::Soon }
    }
}

impl<T: Transport> Engine<T> {
    /// Accepts any transmit operation. Once it has, the operation ends exactly once.
    #[inline(always)]
    pub fn transmit(&mut self, request: &TxRequest, work: Work) -> Result<()> {
        self.accept(request, work, false)
    }

    /// With `is_late`, an inject may wait in the queue as a copy.
    #[inline(never)]
    pub fn accept(&mut self, request: &TxRequest, work: Work, is_late: bool) -> Result<()> {
        let inject = request.flags & FI_INJECT != 0 && !matches!(work, Work::Read { .. });
        if inject && work.len() > INJECT_SIZE {
            return Err(Error::MSGSIZE);
        }
        if std::mem::take(&mut self.core.owes_poll) {
            self.poll_now();
        }
        let peer = self.core.peers.resolve(request.to)?;
        let ctx = self.core.tx_contexts.get(usize::from(request.ctx));
        let is_backlogged =
            request.flags & SILENT == 0 && ctx.is_some_and(Completer::is_backlogged);
        if is_backlogged || self.core.tx_ops.len() >= QUEUE_SIZE {
            return Err(self.try_later());
        }
        let lane = match self.lane_to(peer) {
            Ok(lane) => lane,
            Err(detail) if request.flags & SILENT != 0 => return Err(detail.error),
            Err(detail) => {
                self.core.report_failure(request.tx_info(), &work, detail);
                return Ok(());
            }
        };
        // A lane that has not opened may be made again.
        let needs_copy = inject && (is_late || self.core.connections[lane].incarnation.is_none());
        let copy = match needs_copy.then(|| copy_payload(&work)).transpose() {
            Ok(copy) => copy,
            Err(error) => {
                self.core.report_failure(request.tx_info(), &work, error.into());
                return Ok(());
            }
        };
        let Some(mut header) = self.plan(lane, request, &work) else {
            return Err(self.try_later());
        };
        let id = self.core.tx_ops.vacant_key() as u32;
        header.id = id;
        let (tx_info, connection) = (request.tx_info(), &self.core.connections[lane]);
        self.core.owes_poll =
            connection.is_tentative && connection.under_way % TENTATIVE_RUN == TENTATIVE_RUN - 1;
        // With nothing in its way, the first frame leaves before any bookkeeping.
        let is_next = connection.requests.is_empty()
            && !connection.is_parked
            && (!connection.is_tentative || connection.replies.is_empty())
            && copy.is_none()
            && !lane.has(LinkFlags::RDMA)
            && !self.must_wait(lane, tx_info, &work);
        let parts = (&mut self.transport, &mut self.core.connections[lane], &mut self.core.stats);
        let started =
            if is_next { Self::start(parts, lane, &header, (&work, None)) } else { Ok(None) };
        let stage = started.unwrap_or(None).unwrap_or(Stage::Queued);
        if matches!(stage, Stage::Awaiting | Stage::Offered) {
            self.transport.flush(lane, request.urgency());
        }
        copy.iter().for_each(|copy| self.core.copies.add(cost_of_copy(copy)));
        let operation = TxOp::new(lane, tx_info, header, stage, (work, copy));
        let expects_answer = operation.expects_answer();
        self.core.tx_ops.insert(operation);
        self.core.enlist(id);
        if expects_answer {
            self.core.offer_to_held();
        }
        match (started, stage) {
            (Err(error), _) => self.core.end_tx_op(id, Err(error.into())),
            (_, Stage::Awaiting) if expects_answer => {}
            (_, Stage::Awaiting) => self.core.end_tx_op(id, Ok(())),
            _ => {
                self.core.connections[lane].requests.push_back(id);
                if !self.core.connections[lane].is_parked {
                    self.progress_now(lane, request.urgency());
                }
                // The program may reuse an inject's buffer and never call again.
                let connection = &mut self.core.connections[lane];
                if inject
                    && !is_late
                    && connection.requests.pop_back_if(|last| *last == id).is_some()
                {
                    let work = self.core.withdraw(id).work;
                    return self.inject_late(lane, request, work);
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn poll_now(&mut self) {
        self.progress();
    }

    /// It fails once if earlier sends to the peer may have been lost and nothing has said so.
    #[inline]
    fn lane_to(&mut self, id: PeerId) -> std::result::Result<LaneId, ErrorDetail> {
        match &self.core.peers[id] {
            Peer { lane: Some(lane), unreported: None, .. } => Ok(*lane),
            _ => self.find_lane(id),
        }
    }

    #[cold]
    fn find_lane(&mut self, id: PeerId) -> std::result::Result<LaneId, ErrorDetail> {
        let unreported = self.core.peers[id].unreported.take();
        match unreported {
            Some(fault) => Err(self.core.explain(id, &fault)),
            None => self.connect_to(id),
        }
    }

    #[cold]
    fn may_hold_back_more(&mut self) -> bool {
        let (count, core) = (self.core.tx_ops.len(), &mut self.core);
        let may = count < core.settings.unexpected_limit / HELD_BACK_COST;
        if !may && !std::mem::replace(&mut core.has_alerted_of_sends, true) {
            alert(format_args!(
                "{count} sends are waiting for their receives, and more must wait to be posted \
                 (FI_UNEXPECTED_LIMIT)"
            ));
        }
        may
    }

    /// Chooses an operation's first frame and charges it to the connection. `None` if a limit is
    /// in the way.
    #[inline]
    fn plan(&mut self, lane: LaneId, request: &TxRequest, work: &Work) -> Option<Header> {
        let (connection, len) = (&mut self.core.connections[lane], work.len());
        let context = self.core.peers.context_of(request.to);
        let (kind, tag) = match work {
            Work::Message { queue, tag, data } => {
                let inject = request.flags & FI_INJECT != 0;
                let caps = self.transport.caps(lane);
                let eager = match select::for_message(caps, Memory::of(data), len) {
                    _ if inject => true,
                    Protocol::Eager | Protocol::EagerMulti => true,
                    // A receiver can fetch a rendezvous while the sender computes, so a longer
                    // message is eager only if nothing is queued before it and the link agrees.
                    Protocol::RndvCma | Protocol::RndvStream => {
                        connection.is_clear()
                            && connection.streams.is_empty()
                            && request.flags & FI_FENCE == 0
                            && connection.credit.can_spare(len)
                            && self.transport.has_eager_room(lane, len)
                    }
                    _ => false,
                } && connection.credit.allows_payload(len, inject);
                if !eager
                    && self.core.tx_ops.len() >= FEWEST_HELD_BACK
                    && !self.may_hold_back_more()
                {
                    return None;
                }
                let connection = &mut self.core.connections[lane];
                connection.credit.spend(if eager { len } else { 0 });
                let whole = eager && len <= SMALL;
                let mut header =
                    request.header(if whole { kind::EAGER } else { kind::RTS }, context, *tag);
                header.flags |=
                    *queue as u8 | if eager && !whole { flag::MULTI_FRAGMENT } else { 0 };
                if !eager || request.flags & FI_MATCH_COMPLETE != 0 {
                    header.flags |= flag::ACK_MATCH;
                } else if request.flags & ARRIVAL_LEVELS != 0 || connection.is_tentative {
                    header.flags |= flag::ACK_ARRIVAL;
                }
                return Some(header);
            }
            Work::Write { remote, .. } => (kind::WRITE, remote.as_slice().len() as u64),
            Work::Read { remote, .. } => (kind::READ, remote.as_slice().len() as u64),
            Work::Atomic { remote, operation, .. } => {
                (kind::ATOMIC, remote.as_slice().len() as u64 | u64::from(operation.encode()) << 32)
            }
        };
        if connection.one_sided >= ONE_SIDED_IN_FLIGHT {
            return None;
        }
        connection.one_sided += 1;
        let mut header = request.header(kind, context, tag);
        if kind == kind::WRITE && len > SMALL {
            header.flags |= flag::MULTI_FRAGMENT;
        }
        if let Some((buffers, remote)) = work.as_rma()
            && let caps = self.transport.caps(lane)
            && let Protocol::RmaCma | Protocol::RmaIpc =
                select::for_rma(caps, Memory::of(buffers), len)
            && remote.as_slice().len() == 1
            && request.flags & FI_INJECT == 0
        {
            header.flags |= flag::OFFER;
        }
        Some(header)
    }
}
