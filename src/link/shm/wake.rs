//! How a producer gets a consumer's attention, at no cost while the consumer is polling its ring.
//!
//! Each side stores, fences, and then loads what the other stores, so one of them always sees the
//! other. The exception is `POLLED`, which spares the producer the fence: a consumer that
//! withdraws it must keep looking at the ring until any store already issued has become visible.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use super::ring::Padded;
use crate::sys::sync::{AtomicU32, AtomicU64, fence};

/// Bits in a doorbell. Lanes share them, so there is no limit on lanes.
pub const BELL_BITS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attention {
    /// The consumer does not look at the ring until the doorbell rings.
    Cold = 0,
    /// It looks at the ring whenever it is awake.
    Watched = 1,
    /// It looks at the ring and never sleeps.
    Polled = 2,
}

/// One for each endpoint.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct Doorbell {
    rung: Padded<AtomicU64>,
    /// Odd while the owner sleeps, and different for each sleep. Only the owner writes it.
    nap: Padded<AtomicU32>,
}

impl Doorbell {
    pub fn ring(&self, bit: usize) {
        self.rung.0.fetch_or(1 << (bit % BELL_BITS), SeqCst);
        fence(SeqCst);
    }

    #[inline(always)]
    pub fn is_rung(&self) -> bool {
        self.rung.0.load(Relaxed) != 0
    }

    pub fn answer(&self) -> u64 {
        self.rung.0.swap(0, Acquire)
    }

    /// The owner must then look once more at the bell and at every ring that is not cold.
    pub fn fall_asleep(&self) {
        self.nap.0.store((self.nap.0.load(Relaxed) | 1).wrapping_add(2), Relaxed);
        fence(SeqCst);
    }

    pub fn get_up(&self) {
        self.nap.0.store(self.nap.0.load(Relaxed) & !1, Relaxed);
    }

    /// After a fence: whether the owner is in a sleep that this caller has not yet woken it from.
    /// Nobody leaves that to another peer, which may be stopped or may have lost its lane.
    pub fn needs_waking(&self, last_nap: &mut u32) -> bool {
        let nap = self.nap.0.load(Relaxed);
        nap & 1 != 0 && std::mem::replace(last_nap, nap) != nap
    }
}

/// One for each ring.
#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct Signals {
    attention: Padded<AtomicU32>,
    wants_space: Padded<AtomicU32>,
}

impl Signals {
    /// After lowering its attention, the consumer must look at the ring once more.
    pub fn set_attention(&self, attention: Attention) {
        self.attention.0.store(attention as u32, Relaxed);
        fence(SeqCst);
    }

    /// After a write: whether the producer need do nothing more.
    #[inline(always)]
    pub fn is_polled(&self) -> bool {
        compiler_fence(SeqCst);
        self.attention.0.load(Relaxed) == Attention::Polled as u32
    }

    /// After a write to a ring that is not polled. Returns whether to wake the consumer.
    pub fn announce(&self, bell: &Doorbell, bit: usize, last_nap: &mut u32) -> bool {
        fence(SeqCst);
        if self.attention.0.load(Relaxed) == Attention::Cold as u32 {
            bell.ring(bit);
        }
        bell.needs_waking(last_nap)
    }

    /// The producer, already asleep to its doorbell, must then look once more for space.
    pub fn ask_for_space(&self) {
        self.wants_space.0.store(1, Release);
        fence(SeqCst);
    }

    /// After returning space: whether the producer has asked for it.
    pub fn take_space_request(&self) -> bool {
        fence(SeqCst);
        self.wants_space.0.load(Relaxed) != 0 && self.wants_space.0.swap(0, Acquire) != 0
    }
}
