//! Reading a lane: pausing it while the engine has no room, and catching up after an absence.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::lane::{Input, RECEIPT_FROM, Stop};
use super::{Tcp, WARM_TICKS, lane_id};
use crate::error::Error;
use crate::link::api::{LaneError, Sink, Urgency};
use crate::link::contract::Link;
use crate::sys::clock::{self, SECOND};
use crate::sys::poll;

/// A time without a call in which a peer may have closed, lingered and exited.
const ABSENCE: u64 = 2 * SECOND;
/// A read of this much may have found the receive window closed.
const BACKLOG_FROM: usize = 32 << 10;
/// Bytes taken after which a receipt is worth a system call of its own.
const LONE_RECEIPT_FROM: u64 = 512 << 10;
const MOST_FINAL_READS: usize = 256;
const LONGEST_CATCH_UP: Duration = Duration::from_millis(250);

impl Tcp {
    /// Returns whether anything happened.
    ///
    /// A system call spoils the prediction of every return after it, so `poll` ends in this call.
    #[inline(never)]
    pub(super) fn read(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let lane = &mut self.lanes[index];
        if lane.is_suspended {
            return false;
        }
        match lane.read(lane_id(index), &mut self.scratch, sink) {
            Ok(0) if lane.rails.is_watching(lane.parser.rail()) => return false,
            Ok(0) => {}
            Ok(len) => {
                if index != self.latest {
                    self.end_streak();
                    self.latest = index;
                }
                self.streak = self.streak.saturating_add(1);
                self.reads.note_input();
                self.warm_ticks = WARM_TICKS;
                if len >= BACKLOG_FROM {
                    self.catch_up(index, sink);
                }
            }
            Err(stop) => self.stop(index, stop, sink),
        }
        if let Some(lane) = self.lanes.get(index)
            && (lane.owes_receipt(RECEIPT_FROM)
                || lane.parser.receipt.is_some()
                || lane.parser.routes.is_some()
                || !lane.rails.is_watching(lane.parser.rail()))
        {
            self.after_reading(index);
        }
        true
    }

    #[inline(never)]
    fn after_reading(&mut self, index: usize) {
        self.watch_source(index);
        let lane = &mut self.lanes[index];
        if let Some(position) = lane.parser.receipt.take() {
            lane.wire.lock().replay.confirm(position);
        }
        if let Some((list, session)) = lane.parser.routes.take().zip(lane.session.as_mut()) {
            session.learn(&list);
        }
        if lane.owes_receipt(LONE_RECEIPT_FROM) && lane.input == Input::Flowing {
            lane.write_receipt();
            self.flush(index, Urgency::Now);
        } else if lane.unanswered.is_none() {
            self.start_checking(index);
        }
    }

    /// Delivers all that has arrived, and the lane's end if that has come.
    pub(super) fn drain(&mut self, index: usize, sink: &mut impl Sink) {
        // A live peer could keep it going, but one that has gone has left no more than this.
        for _ in 0..MOST_FINAL_READS {
            if !self.serve(index, false, sink) {
                return;
            }
        }
    }

    pub(super) fn note_presence(&mut self) {
        let now = clock::coarse();
        let last = self.last_present.replace(now);
        self.absences += u32::from(last.is_some_and(|last| now - last > ABSENCE));
    }

    /// The kernel of a peer that has exited still sends what was left, but drops it all at the
    /// first byte from us. So after an absence, everything is read before anything is answered.
    #[inline(never)]
    fn catch_up(&mut self, index: usize, sink: &mut impl Sink) {
        self.note_presence();
        if std::mem::replace(&mut self.lanes[index].absences, self.absences) == self.absences {
            return;
        }
        // See `sockets::acknowledge_on_arrival`.
        self.end_streak();
        let lane = &mut self.lanes[index];
        let start = Instant::now();
        let gap = 2 * lane.wire.socket.round_trip() + Duration::from_micros(200);
        while let Some(left) = LONGEST_CATCH_UP.checked_sub(start.elapsed())
            && matches!(
                poll::wait_readable(lane.next_socket().raw(), Some(gap.min(left))),
                Ok(true) | Err(Error::INTR)
            )
        {
            if let Err(stop) = lane.read(lane_id(index), &mut self.scratch, sink) {
                return self.stop(index, stop, sink);
            }
        }
    }

    #[cold]
    pub(super) fn stop(&mut self, index: usize, stop: Stop, sink: &mut impl Sink) {
        match stop {
            Stop::Ended(fault) => self.remove(index, fault, sink),
            Stop::Broken(fault, error) => self.suspend(index, fault, error, sink),
            Stop::Paused if self.lanes[index].input == Input::Flowing => {
                if index == self.latest {
                    self.end_streak();
                }
                self.lanes[index].input = Input::Paused;
                self.lanes[index].wire.watch_input(false);
            }
            Stop::Paused => {}
        }
    }

    /// Handles an event of a paused lane. Its peer's end must not wait for room.
    pub(super) fn serve_paused(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        let socket = &lane.wire.socket;
        if lane.input == Input::Paused && socket.has_hung_up() {
            lane.input = Input::Stranded;
            self.watchlist.remove(socket.raw());
            if !self.note_hang_up(index) {
                sink.hung_up(lane_id(index), &LaneError::hang_up(false));
            }
        }
    }
}
