//! The frames that a connection has sent.
//!
//! Stores limit the rate of small sends, so the fast path only adds to the two totals. What else is
//! known of its sends is worked out from the frames that the general code has noted.

use crate::stats::Count;

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    all: Count,
    general: Count,
    /// The count of all frames after the last general one.
    after_general: u64,
    /// See `unanswered`. It lacks the fast sends since the last general frame.
    unanswered: u64,
}

impl Traffic {
    /// An eager message that completed as it left.
    #[inline(always)]
    pub fn note_fast_send(&mut self, len: usize) {
        self.all += Count::one(len);
    }

    /// Any other frame.
    #[inline(always)]
    pub fn note(&mut self, len: usize) {
        self.unanswered = self.unanswered();
        self.all += Count::one(len);
        self.general += Count::one(len);
        self.after_general = self.frames();
    }

    /// A send has completed with no answer.
    pub fn note_unanswered(&mut self) {
        self.unanswered = self.frames();
    }

    /// The count of frames after the last send that completed with no answer.
    #[inline(always)]
    pub fn unanswered(&self) -> u64 {
        if self.frames() == self.after_general { self.unanswered } else { self.frames() }
    }

    #[inline(always)]
    pub fn frames(&self) -> u64 {
        self.all.operations
    }

    #[inline(always)]
    pub fn all(&self) -> Count {
        self.all
    }

    pub fn fast_sends(&self) -> Count {
        self.all.since(self.general)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fast_send_stays_unanswered_behind_other_frames() {
        let mut traffic = Traffic::default();
        traffic.note(100);
        assert_eq!(traffic.unanswered(), 0);
        traffic.note_fast_send(8);
        assert_eq!(traffic.unanswered(), 2);
        (0..2).for_each(|_| traffic.note(100));
        let fast = traffic.fast_sends();
        assert_eq!((traffic.unanswered(), fast.operations, fast.bytes), (2, 1, 8));
        traffic.note_unanswered();
        assert_eq!(traffic.unanswered(), 4);
    }
}
