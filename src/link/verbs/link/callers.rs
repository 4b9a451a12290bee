//! The limit on callers that have a queue pair and have not finished the handshake.

use super::Link;
use crate::error::Error;
use crate::link::api::{LaneError, Sink};
use crate::link::listener::{CALLER_PATIENCE, PATIENT_CALLERS};
use crate::sys::clock;

impl Link {
    /// After new ones have come, hangs up on those beyond the limit that have been silent longest.
    pub fn dismiss_callers(&mut self, sink: &mut impl Sink) {
        if !std::mem::take(&mut self.has_new_callers) || self.lanes.len() <= PATIENT_CALLERS {
            return;
        }
        // A hello may have come while this process was computing.
        self.receive(true, sink);
        let alive = self.lanes.iter().filter(|(_, lane)| lane.fault.is_none());
        let mut waiting: Vec<_> =
            alive.filter_map(|(index, lane)| Some((lane.caller_heard_at?, index))).collect();
        waiting.sort_unstable();
        waiting.truncate(waiting.len().saturating_sub(PATIENT_CALLERS));
        for (_, index) in waiting.into_iter().filter(|it| clock::now() - it.0 > CALLER_PATIENCE) {
            self.fail(index, LaneError::new(Error::TIMEDOUT, "it never finished its handshake"));
        }
    }
}
