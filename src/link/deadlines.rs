//! The times at which an endpoint has something to do, though nothing has arrived.
//!
//! A polling endpoint sees them at the ticks of the clock. Only one that sleeps needs a descriptor.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::api::LaneId;
use crate::error::Result;
use crate::sys::clock;
use crate::sys::poll::Timer;
use crate::sys::watchlist::Watchlist;

/// When something is due, by `clock::now`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(u64);

impl Default for Deadline {
    fn default() -> Self {
        Self::NEVER
    }
}

impl Deadline {
    pub const NEVER: Self = Self(u64::MAX);

    /// It holds unless the deadline is sooner already.
    pub fn set(&mut self, delay: Duration) {
        let delay = delay.as_nanos().try_into().unwrap_or(u64::MAX);
        self.0 = self.0.min(clock::now().saturating_add(delay));
    }

    /// Whether it has come. It then has to be set again.
    pub fn take_if_due(&mut self) -> bool {
        let is_due = *self != Self::NEVER && self.0 <= clock::now();
        if is_due {
            *self = Self::NEVER;
        }
        is_due
    }
}

/// Ends an endpoint's sleep at a deadline.
#[derive(Default)]
pub struct WakeUp {
    timer: Option<Timer>,
    at: Deadline,
}

impl WakeUp {
    pub const TOKEN: u64 = LaneId::NONE.token(0);

    pub fn covers(&self, deadline: Deadline) -> bool {
        self.at <= deadline
    }

    pub fn cover(&mut self, deadline: Deadline, watchlist: &Watchlist) -> Result<()> {
        if self.covers(deadline) {
            return Ok(());
        }
        let timer = match &self.timer {
            Some(timer) => timer,
            None => {
                let timer = Timer::new()?;
                watchlist.add(timer.raw(), Self::TOKEN)?;
                self.timer.insert(timer)
            }
        };
        timer.start(Duration::from_nanos(deadline.0.saturating_sub(clock::now()).max(1)));
        self.at = deadline;
        Ok(())
    }

    /// After the timer has been reported.
    pub fn clear(&mut self) {
        self.timer.as_ref().inspect(|timer| timer.clear());
        self.at = Deadline::NEVER;
    }
}
