//! Injects that cannot leave at once. MPI sends its small messages this way, and must not wait for a
//! receiver that is computing. So once the peer is seen to take nothing, the frame goes to the link's
//! overflow, or waits as a copy behind the requests that are ahead of it.
//!
//! On shm, where the overflow outlives its writer, other sends of that size go there too.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::progress::first_frame;
use super::{Stage, TxOp};
use crate::config::alert::alert;
use crate::error::{Error, Result};
use crate::limits::INJECT_SIZE;
use crate::link::api::{Alarm, Header, LaneId, Transport, Urgency, copy_of};
use crate::link::caps::LinkFlags;
use crate::proto::engine::Engine;
use crate::proto::request::{TxRequest, Work};
use crate::proto::wire::{flag, kind, outcome_frame};
use crate::sys::clock;

/// A peer that is polling makes room well within this time, and its sender is only told to retry.
const STALL: Duration = Duration::from_micros(100);

/// The memory of an endpoint's queued injects, which an exiting thread reads without the lock.
#[derive(Default)]
pub struct Copies {
    size: Arc<AtomicUsize>,
    /// Is given that count when there first are any.
    pub register: Option<Box<dyn FnOnce(Arc<AtomicUsize>) + Send>>,
}

impl Copies {
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    #[cold]
    pub fn add(&mut self, size: usize) {
        self.size.store(self.size() + size, Relaxed);
        if let Some(register) = self.register.take() {
            register(self.size.clone());
        }
    }

    #[cold]
    pub fn remove(&mut self, size: usize) {
        self.size.store(self.size() - size, Relaxed);
    }
}

/// The payload of an inject's only frame.
pub fn copy_payload(work: &Work) -> Result<Box<[u8]>> {
    let (len, fill) = first_frame(work);
    let mut copy = vec![0; len].into_boxed_slice();
    fill(&mut copy).map(|()| copy)
}

/// The memory that a queued copy stands for.
pub fn cost_of_copy(copy: &[u8]) -> usize {
    size_of::<TxOp>() + copy.len()
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub fn inject_late(&mut self, lane: LaneId, request: &TxRequest, work: Work) -> Result<()> {
        self.core.connections[lane].has_refused_inject = true;
        if self.core.connections[lane].is_parked
            || !self.await_stall(lane)
            || !self.has_room_for_copy(lane, first_frame(&work).0)
        {
            return Err(self.try_later());
        }
        self.accept(request, work, true)
    }

    /// Whether the peer of a full lane has taken nothing for long. `None` if it has just moved.
    fn is_stalled(&mut self, lane: LaneId) -> Option<bool> {
        let (taken, now) = (self.transport.taken(lane), clock::now());
        let stall = &mut self.core.connections[lane].stall;
        let since = stall.filter(|&(before, _)| before == taken).map(|(_, since)| since);
        *stall = Some((taken, since.unwrap_or(now)));
        since.map(|since| now - since >= STALL.as_nanos() as u64)
    }

    /// `is_stalled`, for a caller that cannot wait. Until it is, an alarm brings the next look.
    fn check_stall(&mut self, lane: LaneId) -> bool {
        let is_stalled = self.is_stalled(lane) == Some(true);
        if !is_stalled {
            self.transport.set_alarm(Alarm::Retry, STALL);
        }
        is_stalled
    }

    fn has_room_for_copy(&mut self, lane: LaneId, len: usize) -> bool {
        self.transport.overflow_room(lane) >= self.core.copies.size() + size_of::<TxOp>() + len
    }

    /// False as soon as the peer moves.
    fn await_stall(&mut self, lane: LaneId) -> bool {
        let own = self.core.connections.lifetime(lane);
        let mut is_stalled = self.is_stalled(lane).or(Some(false));
        while is_stalled == Some(false) {
            // The peer may be waiting for room too.
            self.progress();
            is_stalled = self.core.connections.lane_of(own).and_then(|it| self.is_stalled(it));
        }
        is_stalled.is_some()
    }

    /// Gives a small send that has found its lane full a copy, if that is to go to the overflow.
    #[cold]
    pub fn divert_to_overflow(&mut self, lane: LaneId, id: u32) -> bool {
        let TxOp { header, work, copy, .. } = &self.core.tx_ops[id as usize];
        let len = work.len();
        if !lane.has(LinkFlags::DURABLE_OVERFLOW)
            || header.kind != kind::EAGER
            || len > INJECT_SIZE
            || copy.is_some()
            || !self.check_stall(lane)
            || !self.has_room_for_copy(lane, len)
        {
            return false;
        }
        let operation = &mut self.core.tx_ops[id as usize];
        operation.copy = copy_payload(&operation.work).ok();
        operation.copy.iter().for_each(|copy| self.core.copies.add(cost_of_copy(copy)));
        operation.copy.is_some()
    }

    /// Puts a reply that has found its lane full in the overflow, if small sends wait behind it.
    #[cold]
    pub fn overflow_reply(&mut self, lane: LaneId, header: &Header, payload: &[u8]) -> bool {
        if self.core.connections[lane].requests.is_empty()
            || (!lane.has(LinkFlags::DURABLE_OVERFLOW) && self.core.copies.size() == 0)
            || !self.check_stall(lane)
        {
            return false;
        }
        let is_written = Self::write_anyhow(&mut self.transport, lane, header, payload);
        if is_written {
            self.core.connections[lane].traffic.note(payload.len());
        }
        is_written
    }

    /// False if neither the lane nor its overflow has room.
    pub fn write_anyhow(transport: &mut T, lane: LaneId, header: &Header, payload: &[u8]) -> bool {
        transport.write(lane, header, payload.len(), copy_of(payload)) == Ok(true)
            || (transport.overflow_room(lane) > payload.len()
                && transport.write_overflow(lane, header, payload))
    }

    /// Whether an inject depends on this endpoint's being called again.
    pub fn holds_inject(&mut self, lane: LaneId) -> bool {
        if self.core.copies.size() == 0 {
            return false;
        }
        let connection = &self.core.connections[lane];
        // Until the peer's host has answered, it may refuse the connection.
        let is_connecting = connection.incarnation.is_none()
            && lane.has(LinkFlags::OPENS_LATE)
            && self.transport.taken(lane) == 0;
        self.core.operations_of(connection).iter().any(|&id| {
            let operation = &self.core.tx_ops[id as usize];
            operation.copy.is_some() && (is_connecting || operation.stage == Stage::Queued)
        })
    }

    /// At a close or an exit, gives up the requests that injects are waiting behind.
    pub fn flush_injects(&mut self) {
        for lane in self.core.connections.lanes() {
            if !self.holds_inject(lane) {
                continue;
            }
            let mut has_left = !self.core.connections[lane].is_parked;
            for id in std::mem::take(&mut self.core.connections[lane].requests) {
                let abort =
                    outcome_frame(kind::ABORT, flag::MULTI_FRAGMENT, 0, Err(Error::CONNRESET));
                let (header, payload) = match &self.core.tx_ops[id as usize] {
                    TxOp { stage: Stage::Streaming, .. } => (&abort, &[][..]),
                    TxOp { copy: Some(copy), header, .. } => (header, &copy[..]),
                    _ => continue,
                };
                has_left =
                    has_left && Self::write_anyhow(&mut self.transport, lane, header, payload);
            }
            self.transport.flush(lane, Urgency::Now);
            if !has_left {
                let peer = &self.core.peers[self.core.connections[lane].peer].address;
                alert(format_args!(
                    "injects for {peer} are lost: it had not taken them at the end"
                ));
            }
        }
    }
}
