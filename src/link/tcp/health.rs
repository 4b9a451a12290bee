//! Watching the connections whose bytes the other host has yet to acknowledge.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::Tcp;
use crate::error::Error;
use crate::link::api::{LaneError, Sink};
use crate::link::contract::Link;

const HEALTH_PERIOD: Duration = Duration::from_secs(1);

impl Tcp {
    #[cold]
    pub(super) fn start_checking(&mut self, index: usize) {
        self.lanes[index].unanswered = Some(0);
        self.next_check.set(HEALTH_PERIOD);
        self.checked.push(index);
    }

    /// Keepalive does not run while data is in flight, and the kernel's own timeout for that case
    /// also ends connections to a peer that is merely not reading. So this looks for itself.
    pub(super) fn check_health(&mut self, sink: &mut impl Sink) {
        if !self.next_check.take_if_due() {
            return;
        }
        self.has_unwatched = false;
        for index in std::mem::take(&mut self.checked) {
            let lane = &mut self.lanes[index];
            let (socket, mut outbox) = (&lane.wire.socket, lane.wire.lock());
            let missed =
                lane.unanswered.take().filter(|_| socket.is_unanswered()).map_or(0, |n| n + 1);
            let is_lost = self.keepalive_seconds > 0 && missed >= self.keepalive_seconds;
            if is_lost {
                let cause = "its host has stopped answering (FI_TCP_KEEPALIVE)";
                outbox.fail(LaneError::new(Error::TIMEDOUT, cause));
            }
            if outbox.fault.is_some() {
                drop(outbox);
                // What has arrived is delivered first. The socket then reads as closed.
                self.exhaust(index, sink);
            } else if missed > 0 || outbox.unsent() + socket.unacknowledged() > 0 {
                lane.unanswered = Some(missed);
                self.checked.push(index);
            } else {
                outbox.owes_sends = false;
                outbox.release_memory();
            }
        }
        if !self.checked.is_empty() {
            self.next_check.set(HEALTH_PERIOD);
        }
    }
}
