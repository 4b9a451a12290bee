//! Decides whether a message takes its payload along, by how much of ours the peer has not matched.
//!
//! Credit is spent when a send is accepted, not when it leaves, so nothing in a send queue ever
//! waits for it. It only chooses the protocol: `budget` is what bounds the receiver's memory.

use crate::limits::UNMATCHED_BYTES;
use crate::link::api::Header;
use crate::proto::wire::kind;

const RETURN_BYTES: usize = UNMATCHED_BYTES / 8;
/// Worth returning beside a frame that is leaving anyway.
const EARLY_RETURN_BYTES: usize = RETURN_BYTES / 8;
/// A payload that needs no credit, so that a program may send a million before any is received.
const SMALL_PAYLOAD: usize = 1 << 10;
/// A payload that costs the receiver no more than an RTS's record would.
pub const RECORD_PAYLOAD: usize = 128;

/// The frame that gives credit back.
pub fn frame(bytes: usize) -> Header {
    Header { kind: kind::CREDIT, data: bytes as u64, ..Header::default() }
}

pub struct Credit {
    /// Sent, and not known to be matched.
    spent: usize,
    window: usize,
    /// The largest payload that travels whatever has been spent.
    free: usize,
    /// Matched here, and not yet reported to the sender.
    owed: usize,
}

impl Default for Credit {
    fn default() -> Self {
        Self { spent: 0, window: UNMATCHED_BYTES, free: SMALL_PAYLOAD, owed: 0 }
    }
}

impl Credit {
    /// Whether a message may take its payload with it. An inject cannot leave it behind.
    #[inline(always)]
    pub fn allows_payload(&self, len: usize, inject: bool) -> bool {
        inject || len <= RECORD_PAYLOAD || len <= self.free || self.spent + len <= self.window
    }

    /// Whether a message that could as well wait here would leave half for those that should not.
    pub fn can_spare(&self, len: usize) -> bool {
        self.spent + len <= self.window / 2
    }

    #[inline(always)]
    pub fn spend(&mut self, payload: usize) {
        self.spent += payload;
    }

    /// For a match, or a send that was cancelled before it left.
    pub fn regain(&mut self, payload: usize) {
        self.spent = self.spent.saturating_sub(payload);
    }

    /// Whether the peer is short of memory.
    pub fn set_rationed(&mut self, is_rationed: bool) {
        (self.window, self.free) =
            if is_rationed { (0, 0) } else { (UNMATCHED_BYTES, SMALL_PAYLOAD) };
    }

    /// Notes matched bytes, and returns what to give back once that is worth a frame.
    #[inline(always)]
    pub fn note_matches(&mut self, matched: usize) -> Option<usize> {
        self.owed += matched;
        (self.owed >= RETURN_BYTES).then(|| std::mem::take(&mut self.owed))
    }

    /// Gives back what is not yet due, if there is enough of it and `write` takes it.
    #[inline(always)]
    pub fn return_early(&mut self, write: impl FnOnce(&Header) -> bool) {
        if self.owed >= EARLY_RETURN_BYTES && write(&frame(self.owed)) {
            self.owed = 0;
        }
    }

    #[inline(always)]
    pub fn note_matches_unless_due(&mut self, matched: usize) -> bool {
        let is_early = self.owed + matched < RETURN_BYTES;
        if is_early {
            self.owed += matched;
        }
        is_early
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_that_leaves_early_is_returned_once_and_never_falls_due() {
        let (mut credit, mut returned) = (Credit::default(), 0);
        for round in 0..100 {
            assert_eq!(credit.note_matches(64 << 10), None);
            credit.return_early(|frame| {
                let has_room = round % 2 == 1;
                if has_room {
                    returned += frame.data;
                }
                has_room
            });
        }
        assert_eq!(returned, 100 * (64 << 10));
    }
}
