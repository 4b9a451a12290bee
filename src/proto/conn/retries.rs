//! Lanes that the engine comes back to later: placeholders to connect, and needless ones to end.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::link::api::{Alarm, LaneId, Transport};
use crate::proto::engine::{Core, Engine};
use crate::sys::clock;

#[derive(Default)]
pub struct Retries {
    planned: Vec<(u64, LaneId)>,
    /// Something may be due, or the alarm needs setting.
    pub is_due: bool,
}

impl Retries {
    pub fn cancel(&mut self, lane: LaneId) {
        self.planned.retain(|&(_, planned)| planned != lane);
    }

    /// Brings forward the ends of needless lanes, if there are more than `most` of them.
    pub fn hasten_leaving(&mut self, most: usize) {
        let is_real = |lane: &LaneId| !lane.is_placeholder();
        if self.planned.iter().filter(|(_, lane)| is_real(lane)).count() > most {
            let now = clock::now();
            self.planned.iter_mut().filter(|(_, it)| is_real(it)).for_each(|(due, _)| *due = now);
        }
    }
}

impl Core {
    pub fn plan_retry(&mut self, lane: LaneId, delay: Duration) {
        self.retries.cancel(lane);
        self.retries.planned.push((clock::now() + delay.as_nanos() as u64, lane));
        (self.retries.is_due, self.needs_attention) = (true, true);
    }
}

impl<T: Transport> Engine<T> {
    pub fn run_retries(&mut self) {
        if !self.core.retries.is_due {
            return;
        }
        let now = clock::now();
        // One at a time, because each may end other lanes, whose ids are then reused.
        while let Some(place) = self.core.retries.planned.iter().position(|&(due, _)| due < now) {
            match self.core.retries.planned.swap_remove(place).1 {
                lane if lane.is_placeholder() => self.reconnect(lane),
                lane => self.go_on_leaving(lane),
            }
        }
        self.core.retries.is_due = false;
        if let Some(due) = self.core.retries.planned.iter().map(|&(due, _)| due).min() {
            self.transport.set_alarm(Alarm::Retry, Duration::from_nanos(due.saturating_sub(now)));
        }
    }
}
