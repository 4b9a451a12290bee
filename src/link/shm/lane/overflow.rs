//! When a lane's ring is closed to its producer, and what goes through its spill instead.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::{FRAMES_PER_POLL, Lane};
use crate::link::api::{Checked, Header, LaneId, Sink};

impl Lane {
    /// Opens a paused ring again, if the peer has our memory and has read the spill.
    #[inline(always)]
    pub fn try_reopen(&mut self) -> bool {
        self.producer.is_paused() && self.reopen()
    }

    #[cold]
    fn reopen(&mut self) -> bool {
        let may_write = self.peer_has_memory() && self.try_clear_spill();
        if may_write {
            self.producer.resume(&self.directions.outgoing().ring);
        }
        may_write
    }

    /// It leaves the ring paused, so that whoever is waiting for room still sees that come.
    pub fn try_clear_spill(&mut self) -> bool {
        let cursors = &self.directions.outgoing().spill;
        self.spills.as_mut().is_none_or(|(writer, _)| writer.try_clear(cursors))
    }

    /// Whether what we write reaches the peer even if we end first.
    pub fn peer_has_memory(&self) -> bool {
        self.has_passed_memory || self.directions.incoming().control.0.attached.load(Acquire) != 0
    }

    pub fn spilled(&self) -> usize {
        self.spills.as_ref().map_or(0, |(writer, _)| writer.len())
    }

    pub fn spill_room(&mut self) -> usize {
        let can_write = self.peer_has_memory();
        self.spills.as_mut().filter(|_| can_write).map_or(0, |(writer, _)| writer.room())
    }

    pub fn spill(&mut self, header: &Header, payload: &[u8]) -> bool {
        let can_write = self.peer_has_memory();
        let Some((writer, _)) = self.spills.as_mut().filter(|_| can_write) else { return false };
        if !writer.append(&self.directions.outgoing().spill, header, payload) {
            return false;
        }
        self.producer.pause();
        // Even a consumer that polls the ring looks at the spill only when the doorbell rings.
        self.find_remote();
        if let Some(remote) = &self.remote {
            remote.home.bell.ring(remote.bell_bit);
            if remote.home.bell.needs_waking(&mut self.last_nap) {
                self.wake_peer();
            }
        }
        true
    }

    /// See `LinkSet::taken`.
    pub fn taken_by_peer(&self) -> u64 {
        let direction = self.directions.outgoing();
        direction.spill.read().wrapping_add(direction.ring.frames_returned().into())
    }

    /// See `LaneError::missing`.
    pub fn frames_not_taken(&self) -> u64 {
        let direction = self.directions.outgoing();
        let in_ring = self.producer.written().wrapping_sub(direction.taken.0.load(Relaxed));
        if direction.spill.is_empty() { in_ring.into() } else { u64::MAX }
    }

    /// Whether the ring or the spill has a frame that can be taken.
    pub fn has_input(&self) -> bool {
        (self.has_frame() || self.end_of_spill().is_some()) && !self.awaits_claim()
    }

    fn end_of_spill(&self) -> Option<u64> {
        self.spills.as_ref()?.1.end(&self.directions.incoming().spill)
    }

    /// Delivers some of what the ring and the spill hold.
    pub fn drain_both(&mut self, id: LaneId, sink: &mut impl Sink) -> Checked {
        let end = self.end_of_spill();
        if self.has_frame() {
            self.drain(id, sink)?;
        }
        let Some(end) = end.filter(|_| !self.has_frame()) else { return Ok(()) };
        self.check_introduced(id, sink)?;
        let Some((_, reader)) = &mut self.spills else { return Ok(()) };
        let deliver = |header: &Header, payload: &[u8]| sink.frame(id, header, payload.into());
        let taken = reader.take((&self.directions.incoming().spill, end), FRAMES_PER_POLL, deliver);
        self.return_space();
        taken
    }
}
