//! Deciding when written frames leave.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::flusher;
use super::wire::{Outbox, Wire};
use crate::link::api::Urgency;
use crate::sys::clock::{self, MICROSECOND};

/// Sends this close together, with no poll between them, are a burst.
const BURST_GAP: u64 = 10 * MICROSECOND;
/// The first sends of a burst leave at once: a header and its body should not wait.
const BURST_PRELUDE: u32 = 2;
/// A burst's frames leave when there are this many bytes, or the oldest has waited this long.
const BURST_BYTES: usize = 32 << 10;
const BURST_DELAY: u64 = 100 * MICROSECOND;

#[derive(Default)]
pub struct Burst {
    poll_number: u64,
    sends: u32,
    last_send: u64,
    last_flush: u64,
}

impl Burst {
    /// Sends what is waiting, or holds it back for more to join it. Returns whether any is left.
    #[inline(always)]
    pub fn push(
        &mut self,
        wire: &Arc<Wire>,
        mut outbox: Outbox<'_>,
        urgency: Urgency,
        poll_number: u64,
    ) -> bool {
        if outbox.unsent() == 0 {
            return false;
        }
        if urgency != Urgency::Now {
            // A send that follows a poll is often awaited, and need not wait for the clock.
            let is_unpolled = self.poll_number == poll_number;
            let now = if is_unpolled { clock::now() } else { self.last_send };
            let continues = is_unpolled && now - self.last_send < BURST_GAP;
            self.sends = if continues { self.sends.saturating_add(1) } else { 1 };
            (self.poll_number, self.last_send) = (poll_number, now);
            let is_bursting = self.sends > BURST_PRELUDE && now - self.last_flush < BURST_DELAY;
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
