//! How often a polling endpoint reads its busy socket.
//!
//! A read takes the socket's lock. A packet that comes meanwhile is left for the reader, who then
//! runs the protocol and sends the acknowledgement before its read returns.
#![forbid(unsafe_code)]

use crate::sys::clock;

/// Reads in a row that may find nothing before there are pauses between them.
const UNPAUSED: u8 = 2;
const PERIOD_NS: u64 = 700;
/// Reads between looks at the other sockets.
const READS_PER_LOOK: u32 = 16;

#[derive(Default)]
pub struct DirectReads {
    since_input: u8,
    count: u32,
    next_at: u64,
    is_pausing: bool,
}

impl DirectReads {
    /// Whether this poll is to read.
    #[inline(always)]
    pub fn take_turn(&mut self) -> bool {
        if self.since_input < UNPAUSED {
            self.since_input += 1;
        } else if !self.has_paused() {
            return false;
        }
        (self.count, self.is_pausing) = (self.count.wrapping_add(1), false);
        true
    }

    #[inline(never)]
    fn has_paused(&mut self) -> bool {
        let now = clock::now();
        self.is_pausing = now < self.next_at;
        if !self.is_pausing {
            self.next_at = now + PERIOD_NS;
        }
        !self.is_pausing
    }

    #[inline(always)]
    pub fn note_input(&mut self) {
        self.since_input = 0;
    }

    /// After a poll that has found nothing.
    #[inline(always)]
    pub fn is_look_due(&self) -> bool {
        !self.is_pausing && self.count.is_multiple_of(READS_PER_LOOK)
    }
}
