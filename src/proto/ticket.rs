//! Naming a stream whose receiver may get the bytes by itself, and end before the stream does.
//!
//! The receiver's id may then pass to another operation, so late frames are known by their ticket.
#![forbid(unsafe_code)]

use std::num::NonZeroU32;

use crate::link::api::Header;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(NonZeroU32);

impl Ticket {
    #[inline(always)]
    pub fn of(header: &Header) -> Option<Self> {
        NonZeroU32::new((header.tag >> u32::BITS) as u32).map(Self)
    }

    /// The part of a header's `tag` that carries it.
    #[inline(always)]
    pub fn encode(ticket: Option<Self>) -> u64 {
        ticket.map_or(0, |it| u64::from(it.0.get()) << u32::BITS)
    }

    /// Whether it was issued no later than `other`. They wrap.
    pub fn is_up_to(self, other: Self) -> bool {
        other.0.get().wrapping_sub(self.0.get()).cast_signed() >= 0
    }
}

#[derive(Default)]
pub struct Tickets(u32);

impl Tickets {
    pub fn next(&mut self) -> Ticket {
        self.0 = self.0.wrapping_add(1).max(1);
        self.last()
    }

    pub fn last(&self) -> Ticket {
        Ticket(NonZeroU32::new(self.0).unwrap_or(NonZeroU32::MAX))
    }
}
