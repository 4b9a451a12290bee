//! Reads and writes that our card does with no call by their target.
//!
//! They take another queue pair than frames do, so order is kept here: neither kind starts while the
//! other is under way. Whatever the card cannot do, or has refused, goes by frames, and so gets the
//! target's own verdict.

use super::first_frame::{RemoteAccess, copy_payload};
use super::progress::Step;
use super::queue::SendQueue;
use super::{Stage, TxOp};
use crate::abi::{FI_INJECT, FI_ORDER_RAS, FI_ORDER_WAS};
use crate::error::Error;
use crate::link::api::Header;
use crate::link::native::{Access, Answer, Local, Lookup, Report};
use crate::link::rdma::Direction;
use crate::mem::Mover;
use crate::object::buffer::Lent;
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{SILENT, Work};
use crate::proto::rndv::mover::{find_kept, register};
use crate::proto::select::{self, Memory};
use crate::proto::wire::{RemoteSegment, SMALL, flag, kind};
use crate::stats::Protocol;

impl SendQueue {
    pub(super) fn has_native(&self) -> bool {
        self.native_from.is_some() && self.rdma_writes > 0
    }
}

impl TxOp {
    /// Its two ends, if nothing in it needs the target's processor.
    fn as_native(&self) -> Option<(Lent<'_>, Direction, RemoteSegment)> {
        let (local, direction, remote) = match &self.work {
            Work::Write { data, remote } => (Lent::ToRead(data), Direction::ToPeer, remote),
            Work::Read { into, remote } => (Lent::ToWrite(into), Direction::FromPeer, remote),
            _ => return None,
        };
        let &[remote] = remote.as_slice() else { return None };
        let is_plain = self.header.flags & flag::HAS_DATA == 0 && self.header.context == 0;
        let is_fresh = matches!(self.remote_access, RemoteAccess::Undecided) && self.copy.is_none();
        (is_plain && is_fresh && remote.len > 0).then_some((local, direction, remote))
    }
}

impl Core {
    /// Whether the target has yet to answer an access that came before this one.
    fn follows_frames(&self, operation: &TxOp) -> bool {
        let older = |it: &TxOp| it.older.map(|id| &self.tx.ops[id as usize]);
        let queue = &self.conns[operation.conn].tx;
        queue.one_sided > 1
            && !queue.has_native()
            && std::iter::successors(older(operation), |it| older(it))
                .any(|it| !matches!(it.work, Work::Message { .. }))
    }

    /// The question leaves ahead of the access, so the key is known by the time that has ended.
    fn ask_for_key(&mut self, conn: ConnId, id: u32) -> Step {
        if let Some((_, remote)) = self.tx.ops[id as usize].work.as_rma() {
            let RemoteSegment { key: tag, address: data, .. } = remote.as_slice()[0];
            self.conns.reply(conn, Header { kind: kind::KEY, tag, data, ..Header::default() });
        }
        Step::Moved
    }

    pub fn on_native_report(&mut self, conn: ConnId, report: Report<'_>) {
        match report {
            Report::Bytes { ticket, offset, bytes } => {
                if let Work::Read { into, .. } = &self.tx.ops[ticket as usize].work {
                    into.write_at(offset, bytes.into()).expect("it is host memory");
                }
            }
            Report::Done(id) => {
                let operation = &mut self.tx.ops[id as usize];
                operation.protocol = Protocol::RmaRdma;
                let is_read = matches!(operation.work, Work::Read { .. });
                *(if is_read { &mut self.stats.reads } else { &mut self.stats.writes }) += 1;
                if !matches!(operation.remote_access, RemoteAccess::Bounced(_)) {
                    self.stats.rdma_transfers += 1;
                    self.stats.rdma_bytes += operation.work.len() as u64;
                }
                self.conns[conn].note_heard();
                self.end_tx_op(id, Ok(()));
            }
            Report::Refused => self.repeat_by_frames(conn),
        }
    }

    #[cold]
    fn repeat_by_frames(&mut self, conn: ConnId) {
        let mut ids = self.tx.operations_of(&self.conns[conn].tx);
        ids.retain(|&id| self.tx.ops[id as usize].stage == Stage::Native);
        ids.first().map(|&refused| self.ask_for_key(conn, refused));
        for id in ids.into_iter().rev() {
            let operation = &mut self.tx.ops[id as usize];
            if let RemoteAccess::Bounced(copy) = &mut operation.remote_access {
                operation.copy = copy.take();
                operation.copy.iter().for_each(|copy| self.tx.copies.add(copy));
            }
            // Its context has closed, and the program has its buffer back.
            if operation.tx_info.flags & SILENT != 0 && operation.copy.is_none() {
                self.end_tx_op(id, Err(Error::CANCELED.into()));
                continue;
            }
            let queue = &mut self.conns.schedule(conn).tx;
            queue.note_end(operation);
            queue.requests.push_front(id);
            (operation.stage, operation.remote_access) = (Stage::Queued, RemoteAccess::NotNative);
        }
    }
}

impl Engine {
    /// For the request that is to leave next. `None` if it may go by frames now.
    #[inline(never)]
    pub(super) fn try_native(&mut self, conn: ConnId, id: u32) -> Option<Step> {
        let is_queued = self.core.tx.ops[id as usize].stage == Stage::Queued;
        is_queued.then(|| self.start_native(conn, id)).flatten().or_else(|| {
            let queue = &mut self.core.conns[conn].tx;
            let must_wait = queue.has_native();
            queue.native_from.take_if(|_| !must_wait);
            must_wait.then_some(Step::Idle)
        })
    }

    fn start_native(&mut self, conn: ConnId, id: u32) -> Option<Step> {
        let (lane, core) = (self.core.conns[conn].lane(), &mut self.core);
        let operation = &core.tx.ops[id as usize];
        let (local, direction, RemoteSegment { address, len, key }) = operation.as_native()?;
        let memory = Memory::of(&local);
        // A short one loses nothing by frames, so it never waits for the target in order to go here.
        let is_long = select::for_rma(self.transport.caps(lane), memory, len) == Protocol::RmaRdma;
        let rdma = self.transport.rdma(lane).filter(|_| is_long || memory == Memory::Host)?;
        let card = rdma.native()?;
        let remote = match card.look_up(lane, key) {
            Lookup::Unasked => return Some(core.ask_for_key(conn, id)),
            Lookup::Awaited => return is_long.then_some(Step::Blocked),
            Lookup::Answered(Answer::Window(window)) => window.admit(address, len, direction),
            Lookup::Answered(Answer::Refused) => None,
            Lookup::Answered(Answer::Unknown) => {
                core.tx.ops[id as usize].remote_access = RemoteAccess::NotNative;
                return Some(core.ask_for_key(conn, id));
            }
        };
        let Some(remote) = remote else {
            core.tx.ops[id as usize].remote_access = RemoteAccess::NotNative;
            return None;
        };
        if core.follows_frames(operation) {
            return is_long.then_some(Step::Idle);
        }
        let (connection, order) = (&mut core.conns[conn], core.settings.order);
        if connection.tx.must_wait(order, operation.tx_info, &operation.work) {
            return Some(Step::Idle);
        }
        // Replies may pass, or a peer that keeps asking could hold this up for ever.
        let traffic = connection.out.traffic();
        let sends =
            traffic.unanswered().max(*connection.tx.native_from.get_or_insert(traffic.frames()));
        let follows_sends = order & (FI_ORDER_RAS | FI_ORDER_WAS) != 0;
        if !card.is_ready(
            lane,
            direction,
            if follows_sends { traffic.frames() - sends } else { u64::MAX },
        ) {
            return Some(Step::Blocked);
        }
        let registered = match is_long {
            true => Some(register(rdma, local, Mover::We)?),
            false => (len > SMALL).then(|| find_kept(rdma, local)).flatten(),
        };
        let is_inject = operation.tx_info.flags & FI_INJECT != 0 && direction == Direction::ToPeer;
        let copy = is_inject.then(|| copy_payload(&operation.work)).transpose().ok()?;
        let state =
            if registered.is_some() { RemoteAccess::Hidden } else { RemoteAccess::Bounced(copy) };
        let local = registered.map_or(Local::Copied(&*local), Local::Registered);
        if !card.start_access(lane, Access { ticket: id, key, direction, local, remote }) {
            return None;
        }
        let operation = &mut core.tx.ops[id as usize];
        (operation.stage, operation.remote_access) = (Stage::Native, state);
        connection.tx.note_start(operation);
        connection.tx.requests.pop_front();
        Some(Step::Moved)
    }
}
