//! Deciding when written frames leave.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::flusher;
use super::wire::{Outbox, Portion, Wire};
use crate::link::api::Urgency;
use crate::sys::clock::{self, MICROSECOND};

/// Sends this close together, with no poll between them, are a burst.
const BURST_GAP: u64 = 10 * MICROSECOND;
/// The first sends of a burst leave at once: a header and its body should not wait.
const BURST_PRELUDE: u32 = 2;
/// But they wait too once this many bursts in a row have had that many sends, with no lone send between.
const HABIT_BURSTS: u8 = 3;
const HABIT_SENDS: u32 = 8;
/// A longer pause ends that. It dwarfs the system calls that would be saved.
const HABIT_PAUSE: u64 = 1000 * MICROSECOND;
/// A burst's frames leave when another might not fit their packet, or the oldest has waited this long.
pub const BURST_BYTES: usize = 52 << 10;
const BURST_DELAY: u64 = 100 * MICROSECOND;

pub struct Burst {
    poll_number: u64,
    sends: u32,
    /// Those of this burst that leave at once.
    prelude: u32,
    long_bursts: u8,
    last_send: u64,
    last_flush: u64,
}

impl Default for Burst {
    fn default() -> Self {
        let (poll_number, sends, long_bursts, last_send, last_flush) = Default::default();
        Self { poll_number, sends, prelude: BURST_PRELUDE, long_bursts, last_send, last_flush }
    }
}

impl Burst {
    /// Starts another burst, unless a send that starts now follows the last closely.
    #[inline(always)]
    fn note_send(&mut self, poll_number: u64) {
        // A send that follows a poll is often awaited, and need not wait for the clock.
        if std::mem::replace(&mut self.poll_number, poll_number) == poll_number
            && let now = clock::now()
            && now - self.last_send < BURST_GAP
        {
            self.last_send = now;
            return;
        }
        if std::mem::take(&mut self.sends) < HABIT_SENDS {
            (self.long_bursts, self.prelude) = (0, BURST_PRELUDE);
        } else {
            self.note_long_burst();
        }
    }

    #[inline(never)]
    fn note_long_burst(&mut self) {
        let now = clock::now();
        let is_recent = now - self.last_send < HABIT_PAUSE;
        self.long_bursts = if is_recent { self.long_bursts.saturating_add(1) } else { 0 };
        self.prelude = if self.long_bursts >= HABIT_BURSTS { 0 } else { BURST_PRELUDE };
        (self.last_send, self.last_flush) = (now, now);
    }

    fn portion(&mut self, poll_number: u64) -> Portion {
        self.note_send(poll_number);
        match self.sends {
            sends if sends >= self.prelude => Portion::Packets,
            0 => Portion::Lone,
            _ => Portion::All,
        }
    }

    /// Has `send` write a piece of an eager message. A short packet costs about as much as a full
    /// one, so in a burst the end of one message leaves with the start of the next.
    pub fn stream<R>(
        &mut self,
        outbox: &mut Outbox<'_>,
        poll_number: u64,
        send: impl FnOnce(&mut Outbox<'_>, Portion) -> R,
    ) -> R {
        let before = outbox.bytes_sent;
        let result = send(outbox, self.portion(poll_number));
        self.last_send = clock::now();
        if outbox.bytes_sent != before {
            self.last_flush = self.last_send;
        }
        result
    }

    /// Sends what is waiting, or holds it back for more to join it. Returns whether any is left.
    #[inline(always)]
    pub fn push(
        &mut self,
        wire: &Arc<Wire>,
        mut outbox: Outbox<'_>,
        urgency: Urgency,
        poll_number: u64,
    ) -> bool {
        if urgency != Urgency::Now {
            self.note_send(poll_number);
            self.sends = self.sends.saturating_add(1);
        }
        if outbox.unsent() == 0 {
            return false;
        }
        if urgency != Urgency::Now {
            let is_bursting =
                self.sends > self.prelude && self.last_send - self.last_flush < BURST_DELAY;
            if (is_bursting || urgency == Urgency::Later)
                && outbox.unsent() < BURST_BYTES
                && flusher::watch(wire, &mut outbox).is_ok()
            {
                return true;
            }
        }
        outbox.flush();
        if urgency != Urgency::Now {
            self.last_flush = clock::now();
            self.last_send = self.last_flush;
        }
        // With no thread to be had, the rest leaves at the program's next call.
        outbox.unsent() > 0 && {
            let _ = flusher::watch(wire, &mut outbox);
            true
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of each burst's sends leave at once.
    fn preludes<const N: usize>(bursts: [u32; N]) -> [usize; N] {
        let (mut burst, mut poll_number) = (Burst::default(), 0);
        bursts.map(|sends| {
            poll_number += 1;
            let portions = (0..sends).map(|_| {
                clock::SIMULATED.set(Some(0));
                let portion = burst.portion(poll_number);
                burst.sends += 1;
                portion
            });
            portions.filter(|&it| it != Portion::Packets).count()
        })
    }

    #[test]
    fn the_first_sends_leave_at_once_unless_long_bursts_are_a_habit() {
        assert_eq!(preludes([1, 2, 3, 7, 7, 7, 7]), [1, 2, 2, 2, 2, 2, 2]);
        assert_eq!(preludes([8, 8, 1, 8, 8, 1]), [2, 2, 1, 2, 2, 1]);
        assert_eq!(preludes([8, 8, 8, 8, 1, 1]), [2, 2, 2, 0, 0, 1]);
    }

    #[test]
    fn a_pause_ends_the_habit_with_or_without_a_poll() {
        let polled = [(1, HABIT_PAUSE - 1, 0), (1, HABIT_PAUSE, BURST_PRELUDE)];
        let unpolled = [(0, HABIT_PAUSE / 2, 0), (0, HABIT_PAUSE, BURST_PRELUDE)];
        for (polls, pause, expected) in polled.into_iter().chain(unpolled) {
            let mut burst =
                Burst { sends: HABIT_SENDS, long_bursts: HABIT_BURSTS, ..Burst::default() };
            clock::SIMULATED.set(Some(pause));
            burst.note_send(polls);
            assert_eq!(burst.prelude, expected);
        }
    }
}
