//! How long something has waited, at the cost of copying four bytes when it begins to.

use crate::sys::clock::{self, SECOND};

/// Steps of 17 ms, which wrap after a year.
const SHIFT: u32 = 24;
/// An absence of about a second.
const LONG_ABSENCE: u32 = 64;

/// A time in steps. Its lowest bit says that the endpoint has gone to sleep since.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Stamp(u32);

impl Stamp {
    fn now() -> Self {
        Self((clock::coarse() >> SHIFT << 1) as u32)
    }

    fn steps_since(self, earlier: Self) -> u32 {
        (self.0 & !1).wrapping_sub(earlier.0 & !1) >> 1
    }
}

/// The time as an endpoint's polls have seen it.
pub struct Clock {
    last_poll: Stamp,
    /// Its latest long absence. What has the first stamp most likely came at the second.
    absence: (Stamp, Stamp),
}

impl Clock {
    pub fn new() -> Self {
        Self { last_poll: Stamp::now(), absence: Default::default() }
    }

    #[inline(always)]
    pub fn stamp(&self) -> Stamp {
        self.last_poll
    }

    pub fn tick(&mut self) {
        let now = Stamp::now();
        if now.steps_since(self.last_poll) > LONG_ABSENCE {
            self.absence = (self.last_poll, now);
        }
        self.last_poll = now;
    }

    /// What was posted before the sleep has been waiting all through it.
    pub fn note_sleep(&mut self) {
        self.last_poll.0 |= 1;
    }

    pub fn age_in_seconds(&self, stamp: Stamp) -> f64 {
        let stamp = if stamp == self.absence.0 { self.absence.1 } else { stamp };
        (u64::from(Stamp::now().steps_since(stamp)) << SHIFT) as f64 / SECOND as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleep_ages_only_what_came_before_it() {
        let mut clock = Clock::new();
        clock.last_poll.0 = clock.last_poll.0.wrapping_sub(2 * 60_000);
        let before = clock.stamp();
        clock.note_sleep();
        let after = clock.stamp();
        clock.tick();
        assert!(clock.age_in_seconds(before) > 1000.0 && clock.age_in_seconds(after) < 500.0);
    }
}
