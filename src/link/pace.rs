//! When a polling endpoint spends a system call: on its sockets, or on letting others run.
#![forbid(unsafe_code)]

use crate::sys::clock;

/// Empty polls between looks at quiet sockets: more than a round trip over shm takes.
const QUIET_SOCKET_POLLS: u32 = 512;
/// Fruitful polls between looks at the clock.
const CLOCK_POLLS: u32 = 16;
/// Empty polls between yields, normally and once a yield has shown that others want the core.
const YIELD_POLLS: u32 = 2048;
const CROWDED_YIELD_POLLS: u32 = 128;
/// A yield that takes longer than this has run another task.
const CROWDED_YIELD: u64 = 3 * clock::MICROSECOND;

#[derive(Default)]
pub struct Pace {
    polls: u32,
    empty_polls: u32,
    last_tick: u64,
    crowded: bool,
}

impl Pace {
    /// Counts a poll, and returns whether the coarse clock has moved on.
    #[inline(always)]
    pub fn count(&mut self, worked: bool) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.empty_polls = if worked { 0 } else { self.empty_polls.wrapping_add(1) };
        // An empty poll has time to spare, and may be the program's only call for a long while.
        if worked && !self.polls.is_multiple_of(CLOCK_POLLS) {
            return false;
        }
        let now = clock::coarse();
        std::mem::replace(&mut self.last_tick, now) != now
    }

    #[inline(always)]
    pub fn note_work(&mut self) {
        self.empty_polls = 0;
    }

    #[inline(always)]
    pub fn every(&self, polls: u32) -> bool {
        self.polls.is_multiple_of(polls)
    }

    #[inline(always)]
    fn has_idled_for(&self, polls: u32) -> bool {
        self.empty_polls & (polls - 1) == polls - 1
    }

    #[inline(always)]
    pub fn should_look_at_quiet_sockets(&self) -> bool {
        self.has_idled_for(QUIET_SOCKET_POLLS) || (self.crowded && self.should_yield())
    }

    #[inline(always)]
    pub fn should_yield(&self) -> bool {
        self.has_idled_for(if self.crowded { CROWDED_YIELD_POLLS } else { YIELD_POLLS })
    }

    pub fn set_crowded(&mut self, crowded: bool) {
        self.crowded = crowded;
    }
}

/// Lets another task have the core, and returns whether one wanted it. Hold no lock meanwhile.
#[cold]
pub fn yield_core() -> bool {
    let start = clock::now();
    std::thread::yield_now();
    clock::now() - start > CROWDED_YIELD
}
