//! Registered buffers, each with room for one frame.

use std::ptr;
use std::sync::Arc;

use super::card::Card;
use crate::error::Result;
use crate::link::api::FRAME_LIMIT;
use crate::link::framing::PREFIX_SIZE;
use crate::mem::{Backing, Grant, Registration, Sge, Usage};
use crate::sys::memory;
use crate::sys::span::Span;

pub const SLOT_SIZE: usize = (PREFIX_SIZE + FRAME_LIMIT).next_multiple_of(64);
/// The payload of a **wide** slot, for an endpoint that may lock plenty of memory.
pub const WIDE_PAYLOAD: usize = 16 << 10;
pub const WIDE_SLOT_SIZE: usize = (PREFIX_SIZE + WIDE_PAYLOAD).next_multiple_of(64);

struct Pages(Span);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer registered.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.0.start), self.0.len) };
    }
}

/// A slot that the card does not have. There is one such value, or one `Posted`, for each slot.
pub struct Slot {
    piece: Sge,
    _pages: Arc<Pages>,
}

impl Slot {
    pub fn bytes(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.piece.address as usize);
        // SAFETY: the slot lies in the pages, and only this value reaches it.
        unsafe { std::slice::from_raw_parts_mut(start, self.piece.len) }
    }

    pub fn post(self) -> Posted {
        Posted(self)
    }
}

/// A slot that the card may be using. Only this has a `Sge`, and it has no bytes.
pub struct Posted(Slot);

impl Posted {
    pub fn piece(&self) -> Sge {
        self.0.piece
    }

    /// Only for a send, whose bytes the card does not change.
    pub fn sent(&mut self) -> &[u8] {
        self.0.bytes()
    }

    /// Once its request has completed, or its pair has been halted.
    pub fn take_back(self) -> Slot {
        self.0
    }
}

/// The registrations behind slots, which are added a block at a time.
pub struct Slots {
    pub size: usize,
    blocks: Vec<(Box<dyn Registration>, Arc<Pages>)>,
    pub count: usize,
}

impl Slots {
    pub fn new(size: usize) -> Self {
        Self { size, blocks: Vec::new(), count: 0 }
    }

    pub fn grow(&mut self, card: &dyn Card, count: usize) -> Result<Vec<Slot>> {
        let len = count * self.size;
        // Before Linux 5.12, a fork could leave the card with the child's copy of an inherited page.
        let start = memory::map(len, None)?.as_ptr().expose_provenance();
        let pages = Arc::new(Pages(Span { start, len }));
        // SAFETY: the pages outlast the registration, and the card writes only to posted slots.
        let grant = unsafe { Grant::new(pages.0, Usage::WeWrite) };
        let registration = card.register(grant, Backing::Host)?;
        let block = registration.local();
        self.blocks.push((registration, pages.clone()));
        self.count += count;
        let slot = |place| {
            let address = (pages.0.start + place * self.size) as u64;
            Slot { piece: Sge { address, len: self.size, ..block }, _pages: pages.clone() }
        };
        Ok((0..count).map(slot).collect())
    }
}
