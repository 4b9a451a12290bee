//! The two kinds of shared segment: one for each endpoint, and one for each lane.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::claim::Claims;
use super::gate::Gate;
use super::ring::{Padded, Ring};
use super::spill::Cursors;
use super::wake::{Doorbell, Signals};
use crate::sys::bytes::SharedBytes;
use crate::sys::shared::{Mapping, Plain};

pub const CHUNKS: usize = 32;
pub const CHUNK_SIZE: usize = 32 << 10;
/// A long stream takes up to this many chunks for a frame, as each costs a wait for a cache line.
pub const LONGEST_RUN: usize = 4;

/// What an endpoint shares with all its peers.
#[repr(C)]
pub struct Home {
    pub bell: Doorbell,
    /// Its owner has polled since it last wrote a frame.
    is_polling: Padded<AtomicU32>,
    /// Its outgoing bulk data, whichever peer that is for.
    pool: Padded<UnsafeCell<[u8; CHUNKS * CHUNK_SIZE]>>,
}

// SAFETY: atomics and cells of bytes.
unsafe impl Plain for Home {}

impl Home {
    #[inline(always)]
    pub fn note_polling(&self, is_polling: bool) {
        self.is_polling.0.store(is_polling.into(), Relaxed);
    }

    pub fn is_polling(&self) -> bool {
        self.is_polling.0.load(Relaxed) != 0
    }

    /// Bytes from the start of a chunk on, which their owner has lent to us.
    pub fn chunks(&self, first: usize, len: usize) -> Option<SharedBytes<'_>> {
        let start = Some(first).filter(|&it| it < CHUNKS)? * CHUNK_SIZE;
        (len <= LONGEST_RUN.min(CHUNKS - first) * CHUNK_SIZE).then(|| {
            // SAFETY: the range is in the cell, and its owner does not borrow what it has lent.
            unsafe { SharedBytes::new(self.pool.0.get().cast::<u8>().add(start), len) }
        })
    }

    /// # Safety
    /// This is the caller's own segment, and none of the chunks is on loan.
    pub unsafe fn fill_chunks<R>(
        &self,
        first: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        assert!(first * CHUNK_SIZE + len <= CHUNKS * CHUNK_SIZE);
        let start = self.pool.0.get().cast::<u8>().wrapping_add(first * CHUNK_SIZE);
        // SAFETY: the range is in the cell, and the caller promises the rest.
        fill(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }
}

/// One direction of a lane.
#[repr(C)]
pub struct Direction {
    pub signals: Signals,
    pub control: Padded<Control>,
    /// The frames that the consumer has taken. The producer reads it only if the consumer seems absent.
    pub taken: Padded<AtomicU32>,
    pub claims: Padded<Claims>,
    pub gate: Padded<Gate>,
    pub spill: Cursors,
    pub ring: Ring,
}

#[repr(C)]
pub struct Control {
    /// Set while the producer may be writing into the consumer's memory.
    pub writing: AtomicU32,
    /// The producer has dropped the lane, so what it announced may have been freed.
    pub dropped: AtomicU32,
    /// It did so by closing its endpoint.
    pub orderly: AtomicU32,
    /// The producer has mapped all of its peer's memory.
    pub attached: AtomicU32,
}

/// The direction from the side that connected, and the direction back.
#[repr(C)]
pub struct Pair([Direction; 2]);

// SAFETY: atomics and cells of integers.
unsafe impl Plain for Pair {}

/// A mapped pair as one side sees it. Working out which direction is which would cost every message.
#[derive(Clone)]
pub struct Lanes {
    outgoing: NonNull<Direction>,
    incoming: NonNull<Direction>,
    _pair: Arc<Mapping<Pair>>,
}

// SAFETY: the pointers lead into the mapping, which moves with them.
unsafe impl Send for Lanes {}
// SAFETY: as for the mapping.
unsafe impl Sync for Lanes {}

impl Lanes {
    pub fn new(pair: Mapping<Pair>, attempt: bool) -> Self {
        let [outgoing, incoming] =
            [!attempt, attempt].map(|back| NonNull::from(&pair.0[usize::from(back)]));
        Self { outgoing, incoming, _pair: Arc::new(pair) }
    }

    #[inline(always)]
    pub fn outgoing(&self) -> &Direction {
        // SAFETY: the mapping lives as long as `self`.
        unsafe { self.outgoing.as_ref() }
    }

    #[inline(always)]
    pub fn incoming(&self) -> &Direction {
        // SAFETY: the mapping lives as long as `self`.
        unsafe { self.incoming.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_lies_in_the_pool_and_is_no_longer_than_a_run() {
        let (home, _) = Mapping::<Home>::create(c"weft-test").unwrap();
        let longest = LONGEST_RUN * CHUNK_SIZE;
        for (first, most) in [(0, longest), (CHUNKS - 1, CHUNK_SIZE)] {
            assert_eq!(home.chunks(first, most).map(|it| it.len()), Some(most));
            assert!(home.chunks(first, most + 1).is_none());
        }
        assert!(home.chunks(CHUNKS, 0).is_none());
    }
}
