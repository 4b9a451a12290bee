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
/// A burst's frames leave when another might not fit their packet, or the oldest has waited this long.
const BURST_BYTES: usize = 52 << 10;
const BURST_DELAY: u64 = 100 * MICROSECOND;

#[derive(Default)]
pub struct Burst {
    poll_number: u64,
    sends: u32,
    last_send: u64,
    last_flush: u64,
}

impl Burst {
    /// Whether a send that starts now follows the last closely.
    #[inline(always)]
    fn goes_on(&mut self, poll_number: u64) -> bool {
        // A send that follows a poll is often awaited, and need not wait for the clock.
        std::mem::replace(&mut self.poll_number, poll_number) == poll_number && {
            let now = clock::now();
            now - std::mem::replace(&mut self.last_send, now) < BURST_GAP
        }
    }

    fn portion(&mut self, poll_number: u64) -> Portion {
        if !self.goes_on(poll_number) {
            self.sends = 0;
        }
        match self.sends {
            0 => Portion::Lone,
            BURST_PRELUDE.. => Portion::Packets(BURST_BYTES),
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
            self.sends = if self.goes_on(poll_number) { self.sends.saturating_add(1) } else { 1 };
        }
        if outbox.unsent() == 0 {
            return false;
        }
        if urgency != Urgency::Now {
            let is_bursting =
                self.sends > BURST_PRELUDE && self.last_send - self.last_flush < BURST_DELAY;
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

    #[test]
    fn only_the_third_and_later_sends_with_no_poll_between_are_cut_at_packets() {
        let mut burst = Burst::default();
        let portions = [1, 1, 1, 1, 2].map(|poll_number| {
            clock::SIMULATED.set(Some(0));
            let portion = burst.portion(poll_number);
            burst.sends += 1;
            portion
        });
        let packets = Portion::Packets(BURST_BYTES);
        assert_eq!(portions, [Portion::Lone, Portion::All, packets, packets, Portion::Lone]);
    }
}
