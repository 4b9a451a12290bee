//! Injects that cannot leave at once. MPI sends its small messages this way, and must not wait for a
//! receiver that is computing. So once the peer is seen to take nothing, the frame goes to the link's
//! overflow, or waits as a copy behind the requests that are ahead of it.
//!
//! On shm, where the overflow outlives its writer, other sends of that size go there too.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::first_frame::{copy_payload, payload_len};
use super::{Stage, TxOp};
use crate::config::alert::alert;
use crate::error::{Error, Result};
use crate::limits::INJECT_SIZE;
use crate::link::api::{Alarm, Header, Urgency};
use crate::link::caps::LinkFlags;
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{TxRequest, Work};
use crate::proto::wire::{flag, kind, outcome_frame};
use crate::sys::clock;

/// A peer that is polling makes room well within this time, and its sender is only told to retry.
const STALL: Duration = Duration::from_micros(100);

type Register = Box<dyn FnOnce(Arc<AtomicUsize>) + Send>;

/// The memory of an endpoint's queued injects, which an exiting thread reads without the lock.
#[derive(Default)]
pub struct Copies {
    size: Arc<AtomicUsize>,
    /// Is given that count when there first are any.
    register: Option<Register>,
}

impl Copies {
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    #[cold]
    pub fn add(&mut self, copy: &[u8]) {
        self.size.store(self.size() + cost_of(copy.len()), Relaxed);
        if let Some(register) = self.register.take() {
            register(self.size.clone());
        }
    }

    #[cold]
    pub fn remove(&mut self, copy: &[u8]) {
        self.size.store(self.size() - cost_of(copy.len()), Relaxed);
    }
}

/// The memory that a queued copy stands for.
fn cost_of(len: usize) -> usize {
    size_of::<TxOp>() + len
}

impl Core {
    pub fn on_first_queued_inject(&mut self, register: Register) {
        self.tx.copies.register = Some(register);
    }
}

impl Engine {
    #[cold]
    pub(super) fn inject_late(
        &mut self,
        conn: ConnId,
        request: &TxRequest,
        work: Work,
    ) -> Result<()> {
        self.core.conns[conn].tx.has_refused_inject = true;
        if self.core.conns[conn].is_parked()
            || !self.await_stall(conn)
            || !self.has_room_for_copy(conn, payload_len(&work))
        {
            return Err(self.try_later());
        }
        // What has gone to the overflow cannot be claimed.
        if !matches!(work, Work::Message { .. }) {
            self.look_at_target(conn, 0);
        }
        self.accept(request, work, true)
    }

    /// Whether the peer of a full lane has taken nothing for long. `None` if it has just moved.
    fn is_stalled(&mut self, conn: ConnId) -> Option<bool> {
        let (taken, now) = (self.transport.taken(self.core.conns[conn].lane()), clock::now());
        let stall = &mut self.core.conns[conn].tx.stall;
        let since = stall.filter(|&(before, _)| before == taken).map(|(_, since)| since);
        *stall = Some((taken, since.unwrap_or(now)));
        since.map(|since| now - since >= STALL.as_nanos() as u64)
    }

    /// `is_stalled`, for a caller that cannot wait. Until it is, an alarm brings the next look.
    fn check_stall(&mut self, conn: ConnId) -> bool {
        let is_stalled = self.is_stalled(conn) == Some(true);
        if !is_stalled {
            self.transport.set_alarm(Alarm::Retry, STALL);
        }
        is_stalled
    }

    fn has_room_for_copy(&mut self, conn: ConnId, len: usize) -> bool {
        self.transport.overflow_room(self.core.conns[conn].lane())
            >= self.core.tx.copies.size() + cost_of(len)
    }

    /// False as soon as the peer moves.
    fn await_stall(&mut self, conn: ConnId) -> bool {
        let own = self.core.conns.lifetime(conn);
        let mut is_stalled = self.is_stalled(conn).or(Some(false));
        while is_stalled == Some(false) {
            // The peer may be waiting for room too.
            self.progress();
            is_stalled = self.core.conns.live(own).and_then(|it| self.is_stalled(it));
        }
        is_stalled.is_some()
    }

    /// Stays until a long write to a local peer has left, so that it needs no further call.
    #[inline(never)]
    pub(super) fn see_write_off(&mut self, conn: ConnId, id: u32) {
        let own = self.core.conns.lifetime(conn);
        while self.core.conns.live(own).is_some()
            && self.core.conns[conn].tx.requests.front() == Some(&id)
            && self.core.tx.ops[id as usize].stage == Stage::Streaming
            && self.core.tx.ops[id as usize].payload(conn).is_some_and(|it| it.device().is_none())
        {
            if self.is_stalled(conn) == Some(true) {
                return self.look_at_target(conn, 0);
            }
            self.progress();
        }
    }

    /// Gives a small send that has found its lane full a copy, if that is to go to the overflow.
    #[cold]
    pub(super) fn divert_to_overflow(&mut self, conn: ConnId, id: u32) -> bool {
        let TxOp { header, work, copy, .. } = &self.core.tx.ops[id as usize];
        let len = work.len();
        if !self.core.conns[conn].lane().has(LinkFlags::DURABLE_OVERFLOW)
            || header.kind != kind::EAGER
            || len > INJECT_SIZE
            || copy.is_some()
            || !self.check_stall(conn)
            || !self.has_room_for_copy(conn, len)
        {
            return false;
        }
        let operation = &mut self.core.tx.ops[id as usize];
        operation.copy = copy_payload(&operation.work).ok();
        operation.copy.iter().for_each(|copy| self.core.tx.copies.add(copy));
        operation.copy.is_some()
    }

    /// Puts a reply that has found its lane full in the overflow, if small sends wait behind it.
    #[cold]
    pub(super) fn overflow_reply(&mut self, conn: ConnId, header: &Header, payload: &[u8]) -> bool {
        if self.core.conns[conn].tx.requests.is_empty()
            || (!self.core.conns[conn].lane().has(LinkFlags::DURABLE_OVERFLOW)
                && self.core.tx.copies.size() == 0)
            || !self.check_stall(conn)
        {
            return false;
        }
        self.core.conns[conn].out.write_anyhow(&mut self.transport, header, payload)
    }

    /// Whether an inject depends on this endpoint's being called again.
    pub(super) fn holds_inject(&mut self, conn: ConnId) -> bool {
        if self.core.tx.copies.size() == 0 {
            return false;
        }
        let connection = &self.core.conns[conn];
        // Until the peer's host has answered, it may refuse the connection.
        let is_connecting = !connection.is_open()
            && connection.lane().has(LinkFlags::OPENS_LATE)
            && self.transport.taken(connection.lane()) == 0;
        self.core.tx.operations_of(&connection.tx).iter().any(|&id| {
            let operation = &self.core.tx.ops[id as usize];
            operation.copy.is_some() && (is_connecting || operation.stage == Stage::Queued)
        })
    }

    /// At a close or an exit, gives up the requests that injects are waiting behind.
    pub fn flush_injects(&mut self) {
        let abort = outcome_frame(kind::ABORT, flag::MULTI_FRAGMENT, 0, Err(Error::CONNRESET));
        for conn in self.core.conns.ids() {
            if !self.holds_inject(conn) {
                continue;
            }
            let mut has_left = !self.core.conns[conn].is_parked();
            for id in std::mem::take(&mut self.core.conns[conn].tx.requests) {
                let (header, payload) = match &self.core.tx.ops[id as usize] {
                    TxOp { stage: Stage::Streaming, .. } => (&abort, &[][..]),
                    TxOp { copy: Some(copy), header, .. } => (header, &copy[..]),
                    _ => continue,
                };
                has_left = has_left
                    && self.core.conns[conn].out.write_anyhow(&mut self.transport, header, payload);
            }
            self.transport.flush(self.core.conns[conn].lane(), Urgency::Now);
            if !has_left {
                let peer = self.core.address_of(conn);
                alert(format_args!(
                    "injects for {peer} are lost: it had not taken them at the end"
                ));
            }
        }
    }
}
