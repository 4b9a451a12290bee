//! Accepting transmit operations.

use super::first_frame::{RemoteAccess, copy_payload};
use super::{Stage, TxOp};
use crate::abi::{
    FI_DELIVERY_COMPLETE, FI_FENCE, FI_INJECT, FI_MATCH_COMPLETE, FI_MORE, FI_REMOTE_CQ_DATA,
    FI_TRANSMIT_COMPLETE,
};
use crate::config::alert::alert;
use crate::error::{Error, Result};
use crate::limits::{INJECT_SIZE, ONE_SIDED_IN_FLIGHT, QUEUE_SIZE};
use crate::link::api::{Header, Urgency};
use crate::link::caps::LinkFlags;
use crate::proto::completion::{Completer, TxCompletionInfo};
use crate::proto::conn::ConnId;
use crate::proto::engine::Engine;
use crate::proto::request::{SILENT, TxRequest, Work};
use crate::proto::select::{self, Memory};
use crate::proto::ticket::Ticket;
use crate::proto::wire::{HEAD_SIZE, LONG_HEAD_SIZE, SMALL, flag, head_of, kind};
use crate::stats::Protocol;

pub(super) const ARRIVAL_LEVELS: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
/// What a send that waits for its receive counts against `FI_UNEXPECTED_LIMIT` at the sender, and
/// how many may wait however low that is.
const HELD_BACK_COST: usize = 2 << 10;
const FEWEST_HELD_BACK: usize = 1 << 16;
/// A sender that never polls must still hear that its lane was accepted. It looks this often.
const TENTATIVE_RUN: usize = 16;
/// The sizes of a head, longest first, each with its flags.
const HEADS: [(usize, u8); 2] =
    [(LONG_HEAD_SIZE, flag::HEAD | flag::LONG_HEAD), (HEAD_SIZE, flag::HEAD)];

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

    /// For RMA and atomics. The initiator may do a plain read or write in its target's place.
    #[inline(always)]
    pub fn access_header(&self, kind: u8, context: u16, tag: u64) -> Header {
        let header = self.header(kind, context, tag);
        let is_plain = kind != kind::ATOMIC && header.flags == 0;
        Header { flags: if is_plain { Header::CLAIMABLE } else { header.flags }, ..header }
    }

    #[inline(always)]
    pub fn urgency(&self) -> Urgency {
        if self.flags & FI_MORE != 0 { Urgency::Later } else { Urgency::Soon }
    }
}

impl Engine {
    /// Accepts any transmit operation. Once it has, the operation ends exactly once.
    #[inline(always)]
    pub fn transmit(&mut self, request: &TxRequest, work: Work) -> Result<()> {
        self.accept(request, work, false)
    }

    /// With `is_late`, an inject may wait in the queue as a copy.
    #[inline(never)]
    pub(super) fn accept(&mut self, request: &TxRequest, work: Work, is_late: bool) -> Result<()> {
        let inject = request.flags & FI_INJECT != 0 && !matches!(work, Work::Read { .. });
        if inject && work.len() > INJECT_SIZE {
            return Err(Error::MSGSIZE);
        }
        if std::mem::take(&mut self.core.tx.owes_poll) {
            self.poll_now();
        }
        let peer = self.core.peers.resolve_target(request.to)?;
        let ctx = self.core.tx.contexts.get(usize::from(request.ctx));
        let is_backlogged =
            request.flags & SILENT == 0 && ctx.is_some_and(Completer::is_backlogged);
        if is_backlogged || self.core.tx.ops.len() >= QUEUE_SIZE {
            return Err(self.try_later());
        }
        let conn = match self.conn_to(peer) {
            Ok(conn) => conn,
            Err(detail) if request.flags & SILENT != 0 => return Err(detail.error),
            Err(detail) => {
                self.core.report_failure(request.tx_info(), &work, detail);
                return Ok(());
            }
        };
        // A lane that has not opened may be made again.
        let needs_copy = inject && (is_late || !self.core.conns[conn].is_open());
        let copy = match needs_copy.then(|| copy_payload(&work)).transpose() {
            Ok(copy) => copy,
            Err(error) => {
                self.core.report_failure(request.tx_info(), &work, error.into());
                return Ok(());
            }
        };
        let Some((mut header, protocol)) = self.plan(conn, request, &work) else {
            return Err(self.try_later());
        };
        let (core, tx_info) = (&mut self.core, request.tx_info());
        let connection = &mut core.conns[conn];
        core.tx.owes_poll = connection.is_tentative()
            && connection.tx.under_way % TENTATIVE_RUN == TENTATIVE_RUN - 1;
        let is_next = connection.tx.requests.is_empty()
            && !connection.is_parked()
            && (!connection.is_tentative() || connection.tx.replies.is_empty())
            && copy.is_none()
            && !connection.tx.is_target_away()
            && !connection.lane().has(LinkFlags::RDMA)
            && !connection.tx.must_wait(core.settings.order, tx_info, &work);
        copy.iter().for_each(|copy| core.tx.copies.add(copy));
        let id = core.tx.ops.vacant_key() as u32;
        header.id = id;
        let operation = core.tx.ops.vacant_entry().insert(TxOp {
            conn,
            tx_info,
            header,
            protocol,
            stage: Stage::Queued,
            moved: 0,
            remote_access: RemoteAccess::Undecided,
            work,
            copy,
            has_cts: false,
            ticket: Ticket::of(&header).filter(|_| header.kind == kind::READ),
            follows: 0,
            older: None,
            newer: None,
        });
        // With nothing in its way, the first frame leaves before the rest of the bookkeeping.
        let started = match is_next && !operation.must_fetch() {
            true => operation.start(&mut self.transport, connection, &mut core.stats),
            false => Ok(false),
        };
        let (stage, expects_answer) = (operation.stage, operation.expects_answer());
        if matches!(stage, Stage::Awaiting | Stage::Offered) {
            self.transport.flush(connection.lane(), request.urgency());
        }
        core.tx.enlist(id, connection);
        if expects_answer {
            core.offer_to_held();
        }
        match (started, stage) {
            (Err(error), _) => self.core.end_tx_op(id, Err(error.into())),
            (_, Stage::Awaiting) if expects_answer => {}
            (_, Stage::Awaiting) => self.core.end_tx_op(id, Ok(())),
            _ => {
                self.core.conns[conn].tx.requests.push_back(id);
                if !self.core.conns[conn].is_parked() {
                    self.progress_now(conn, request.urgency());
                }
                // The program may reuse an inject's buffer and never call again.
                let connection = &mut self.core.conns[conn];
                if inject
                    && !is_late
                    && connection.tx.requests.pop_back_if(|last| *last == id).is_some()
                {
                    let work = self.core.tx.withdraw(id, &mut self.core.conns).work;
                    return self.inject_late(conn, request, work);
                }
                if header.kind == kind::WRITE && connection.lane().has(LinkFlags::CMA) {
                    self.see_write_off(conn, id);
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn poll_now(&mut self) {
        self.progress();
    }

    #[cold]
    fn may_hold_back_more(&mut self) -> bool {
        let (count, core) = (self.core.tx.ops.len(), &mut self.core);
        let may = count < core.settings.unexpected_limit / HELD_BACK_COST;
        if !may && !std::mem::replace(&mut core.tx.has_alerted_of_sends, true) {
            alert(format_args!(
                "{count} sends are waiting for their receives, and more must wait to be posted \
                 (FI_UNEXPECTED_LIMIT)"
            ));
        }
        may
    }

    /// Chooses an operation's first frame and protocol, and charges it to the connection. `None` if
    /// a limit is in the way.
    #[inline]
    fn plan(
        &mut self,
        conn: ConnId,
        request: &TxRequest,
        work: &Work,
    ) -> Option<(Header, Protocol)> {
        let (connection, len) = (&mut self.core.conns[conn], work.len());
        let (context, lane) = (self.core.peers.context_of(request.to), connection.lane());
        let (kind, tag) = match work {
            Work::Message { queue, tag, data } => {
                let inject = request.flags & FI_INJECT != 0;
                let caps = self.transport.caps(lane);
                let protocol = select::for_message(caps, Memory::of(data), len);
                let is_first = connection.is_clear()
                    && connection.tx.streams.is_empty()
                    && request.flags & FI_FENCE == 0;
                let eager = match protocol {
                    _ if inject => true,
                    Protocol::Eager | Protocol::EagerMulti => true,
                    // A receiver can fetch a rendezvous while the sender computes, so a longer
                    // message is eager only if nothing is queued before it and the link agrees.
                    Protocol::RndvCma | Protocol::RndvStream => {
                        is_first
                            && connection.credit.can_spare(len)
                            && self.transport.has_eager_room(lane, len)
                    }
                    _ => false,
                } && connection.credit.allows_payload(len, inject);
                if !eager
                    && self.core.tx.ops.len() >= FEWEST_HELD_BACK
                    && !self.may_hold_back_more()
                {
                    return None;
                }
                let connection = &mut self.core.conns[conn];
                let whole = eager && len <= SMALL;
                let mut header =
                    request.header(if whole { kind::EAGER } else { kind::RTS }, context, *tag);
                header.flags |=
                    *queue as u8 | if eager && !whole { flag::MULTI_FRAGMENT } else { 0 };
                // Other transfers would fill the round trip.
                if !eager
                    && (protocol, Memory::of(data)) == (Protocol::RndvStream, Memory::Host)
                    && is_first
                    && connection.is_open()
                    && connection.tx.is_at_rest()
                    && let Some((_, flags)) = HEADS.into_iter().find(|&(head, _)| {
                        len > head
                            && connection.credit.can_spare(head)
                            && self.transport.takes_head(lane, head)
                    })
                {
                    header.flags |= flags;
                }
                connection.credit.spend(if eager { len } else { head_of(&header) });
                if !eager || request.flags & FI_MATCH_COMPLETE != 0 {
                    header.flags |= flag::ACK_MATCH;
                } else if request.flags & ARRIVAL_LEVELS != 0 || connection.is_tentative() {
                    header.flags |= flag::ACK_ARRIVAL;
                }
                // `TxOp::announce` settles what a message that is not whole takes.
                return Some((header, if whole { Protocol::Eager } else { Protocol::RndvStream }));
            }
            Work::Write { remote, .. } => (kind::WRITE, remote.as_slice().len() as u64),
            Work::Read { remote, .. } => (kind::READ, remote.as_slice().len() as u64),
            Work::Atomic { remote, operation, .. } => {
                (kind::ATOMIC, remote.as_slice().len() as u64 | u64::from(operation.encode()) << 32)
            }
        };
        if connection.tx.one_sided >= ONE_SIDED_IN_FLIGHT {
            return None;
        }
        connection.tx.one_sided += 1;
        let mut header = request.access_header(kind, context, tag);
        if work.is_streamed_read() {
            header.tag |= Ticket::encode(Some(self.core.tx.tickets.next()));
        }
        if lane.has(LinkFlags::CMA) {
            self.note_local_rma();
        }
        if kind == kind::WRITE && len > SMALL {
            header.flags |= flag::MULTI_FRAGMENT;
        }
        if let Some((buffers, remote)) = work.as_rma()
            && let caps = self.transport.caps(lane)
            && select::for_rma(caps, Memory::of(buffers), len) == Protocol::RmaIpc
            && remote.as_slice().len() == 1
            && request.flags & FI_INJECT == 0
        {
            return Some((header, Protocol::RmaIpc));
        }
        Some((header, Protocol::RmaAm))
    }
}
