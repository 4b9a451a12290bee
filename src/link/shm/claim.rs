//! Which side carries out a read or a write: its target, or its initiator while the target is away.
//!
//! Claimable frames are claimed in order, so one word tells it all. The consumer owns that word's
//! cache line until the producer has a reason to look.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::sys::sync::AtomicU64;

/// Beside a frame's number: who has claimed all up to that frame.
const BY_CONSUMER: u64 = 1 << 32;
const BY_PRODUCER: u64 = 1 << 33;
/// The producer is at work on the frames after that.
const BUSY: u64 = 1 << 34;

#[derive(Debug, PartialEq, Eq)]
pub enum Turn {
    Serve,
    Forgo,
    /// Going on would let later frames overtake the producer's copy.
    Wait,
}

#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct Claims(AtomicU64);

/// What `Claims::end` needs.
#[derive(Clone, Copy, Default)]
pub struct Claim {
    before: u64,
    last: u32,
}

impl Claims {
    /// The consumer has come to this claimable frame. It may ask again about one that it serves.
    #[inline(always)]
    pub fn turn(&self, frame: u32) -> Turn {
        let word = self.0.load(Acquire);
        let is_done = word & BY_PRODUCER != 0;
        if word & BUSY != 0 {
            return Turn::Wait;
        }
        if is_done && word as u32 != frame {
            return Turn::Forgo;
        }
        match self.0.compare_exchange(word, BY_CONSUMER | u64::from(frame), AcqRel, Acquire) {
            Ok(_) if is_done => Turn::Forgo,
            Ok(_) => Turn::Serve,
            Err(_) => Turn::Wait,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.0.load(Acquire) & BUSY != 0
    }

    /// The last frame that the producer has done, until the consumer has passed it.
    pub fn done_up_to(&self) -> Option<u32> {
        let word = self.0.load(Acquire);
        (word & BY_PRODUCER != 0).then_some(word as u32)
    }

    /// For the producer, which has `written` so many frames.
    pub fn begin(&self, first: u32, last: u32, written: u32) -> Option<Claim> {
        let before = self.0.load(Acquire);
        let is_begun = before & BY_CONSUMER != 0
            && (before as u32).wrapping_sub(first) < written.wrapping_sub(first);
        (!is_begun && self.0.compare_exchange(before, before | BUSY, AcqRel, Acquire).is_ok())
            .then_some(Claim { before, last })
    }

    pub fn end(&self, Claim { before, last }: Claim, is_done: bool) {
        self.0.store(if is_done { BY_PRODUCER | u64::from(last) } else { before }, Release);
    }

    /// The producer has gone, and what it had begun is the consumer's again.
    pub fn reclaim(&self) {
        self.0.fetch_and(!BUSY, AcqRel);
    }
}
