//! Bounds what one peer can leave unmatched at another. Both sides keep running totals.
//!
//! Credit is spent when a send is accepted, not when it leaves, so nothing in a send queue ever
//! waits for it and RMA is never stuck behind unmatched messages.
#![forbid(unsafe_code)]

use super::protocol::kind;
use crate::limits::{INJECT_SIZE, UNMATCHED_BYTES, UNMATCHED_INJECTS, UNMATCHED_MESSAGES};
use crate::link::transport::{Checked, Header, Violation};

/// An inject cannot wait at the sender, so it may go beyond `UNMATCHED_BYTES`.
const INJECTED_BYTES: u64 = (UNMATCHED_BYTES + UNMATCHED_INJECTS * INJECT_SIZE) as u64;
const RETURN_MESSAGES: u64 = UNMATCHED_MESSAGES as u64 / 16;
const RETURN_BYTES: u64 = UNMATCHED_BYTES as u64 / 8;
/// Worth returning beside a frame that is leaving anyway.
const EARLY_RETURN_BYTES: u64 = RETURN_BYTES / 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub messages: u64,
    pub bytes: u64,
}

impl Amount {
    /// One message.
    #[inline(always)]
    pub fn of(bytes: usize) -> Self {
        Self { messages: 1, bytes: bytes as u64 }
    }

    #[inline(always)]
    pub fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes as u64;
    }

    /// The frame that gives it back.
    pub fn frame(self) -> Header {
        Header { kind: kind::CREDIT, tag: self.messages, data: self.bytes, ..Header::default() }
    }

    fn subtract(&mut self, bytes: usize) {
        self.messages = self.messages.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes as u64);
    }
}

#[derive(Default)]
pub struct Credit {
    /// Sent, and not known to be matched.
    spent: Amount,
    /// Matched here, and not yet reported to the sender.
    owed: Amount,
    /// Unmatched here.
    held: Amount,
}

impl Credit {
    #[inline(always)]
    pub fn allows_header(&self) -> bool {
        self.spent.messages < UNMATCHED_MESSAGES as u64
    }

    /// Whether a message may take its payload with it.
    #[inline(always)]
    pub fn allows_payload(&self, len: usize, inject: bool) -> bool {
        let limit = if inject { INJECTED_BYTES } else { UNMATCHED_BYTES as u64 };
        self.spent.bytes + len as u64 <= limit || len == 0
    }

    /// Whether a message that could as well wait here would leave half for those that should not.
    pub fn can_spare(&self, len: usize) -> bool {
        self.spent.bytes + len as u64 <= UNMATCHED_BYTES as u64 / 2
    }

    #[inline(always)]
    pub fn spend(&mut self, payload: usize) {
        self.spent.add(payload);
    }

    /// For a send that was cancelled before it left.
    pub fn refund(&mut self, payload: usize) {
        self.spent.subtract(payload);
    }

    pub fn regain(&mut self, amount: Amount) {
        self.spent.messages = self.spent.messages.saturating_sub(amount.messages);
        self.spent.bytes = self.spent.bytes.saturating_sub(amount.bytes);
    }

    /// Notes a message that found no receive.
    pub fn hold(&mut self, payload: usize) -> Checked {
        self.held.add(payload);
        if self.held.messages > UNMATCHED_MESSAGES as u64 || self.held.bytes > INJECTED_BYTES {
            return Err(Violation("more unmatched messages than it had credit for"));
        }
        Ok(())
    }

    pub fn release(&mut self, payload: usize) {
        self.held.subtract(payload);
    }

    pub fn holds_messages(&self) -> bool {
        self.held.messages > 0
    }

    /// Notes matches, and returns what to give back once that is worth a frame.
    #[inline(always)]
    pub fn note_matches(&mut self, matched: Amount) -> Option<Amount> {
        let is_due = self.is_due_after(matched);
        self.owed.messages += matched.messages;
        self.owed.bytes += matched.bytes;
        is_due.then(|| std::mem::take(&mut self.owed))
    }

    /// Gives back what is not yet due, if there is enough of it and `write` takes it.
    #[inline(always)]
    pub fn return_early(&mut self, write: impl FnOnce(&Header) -> bool) {
        if self.owed.bytes >= EARLY_RETURN_BYTES && write(&self.owed.frame()) {
            self.owed = Amount::default();
        }
    }

    #[inline(always)]
    pub fn is_due_after(&self, matched: Amount) -> bool {
        self.owed.messages + matched.messages >= RETURN_MESSAGES
            || self.owed.bytes + matched.bytes >= RETURN_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_that_leaves_early_is_returned_once_and_never_falls_due() {
        let (mut credit, mut returned) = (Credit::default(), Amount::default());
        for round in 0..100 {
            assert_eq!(credit.note_matches(Amount::of(64 << 10)), None);
            credit.return_early(|frame| {
                let has_room = round % 2 == 1;
                if has_room {
                    returned.messages += frame.tag;
                    returned.bytes += frame.data;
                }
                has_room
            });
        }
        assert_eq!(returned, Amount { messages: 100, bytes: 100 * (64 << 10) });
    }
}
