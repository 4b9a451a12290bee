//! Registered buffers, each with room for one frame.

use std::ptr;

use super::card::Card;
use crate::error::{Error, Result};
use crate::link::framing::PREFIX_SIZE;
use crate::link::grant::Grant;
use crate::link::rdma::{Backing, Piece, Registration, Usage};
use crate::link::transport::FRAME_LIMIT;
use crate::sys::span::Span;

pub const SLOT_SIZE: usize = (PREFIX_SIZE + FRAME_LIMIT).next_multiple_of(64);

struct Pages(Span);

impl Pages {
    fn new(len: usize) -> Result<Self> {
        let (rights, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE);
        // SAFETY: the mapping is new, and so overlaps nothing.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), len, rights, kind | libc::MAP_ANONYMOUS, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(Error::last_os_error());
            }
            // Before Linux 5.12, a fork could leave the card with the child's copy of a page.
            libc::madvise(start, len, libc::MADV_DONTFORK);
            Ok(Self(Span { start: start.expose_provenance(), len }))
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer registered.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.0.start), self.0.len) };
    }
}

/// Slots are added a block at a time, and are named by number.
pub struct Slots {
    blocks: Vec<(Box<dyn Registration>, Pages)>,
    pieces: Vec<Piece>,
}

impl Slots {
    pub fn new() -> Self {
        Self { blocks: Vec::new(), pieces: Vec::new() }
    }

    /// Returns the numbers of the new slots.
    pub fn grow(&mut self, card: &dyn Card, count: usize) -> Result<std::ops::Range<usize>> {
        let pages = Pages::new(count * SLOT_SIZE)?;
        // SAFETY: the pages outlast the registration, and the card writes only to posted slots.
        let grant = unsafe { Grant::new(pages.0, Usage::WeWrite) };
        let registration = card.register(grant, Backing::Host)?;
        let (block, first) = (registration.local(), self.pieces.len());
        self.pieces.extend((0..count).map(|place| Piece {
            address: block.address + (place * SLOT_SIZE) as u64,
            len: SLOT_SIZE,
            ..block
        }));
        self.blocks.push((registration, pages));
        Ok(first..self.pieces.len())
    }

    pub fn count(&self) -> usize {
        self.pieces.len()
    }

    pub fn piece(&self, slot: usize) -> Piece {
        self.pieces[slot]
    }

    /// Only for a slot that is not posted to the card.
    pub fn bytes(&mut self, slot: usize) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.pieces[slot].address as usize);
        // SAFETY: the slot lies in one of our blocks, and `self` is borrowed.
        unsafe { std::slice::from_raw_parts_mut(start, SLOT_SIZE) }
    }
}

/// What `ulimit -l` says, in bytes.
pub fn locked_memory_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid output.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur as usize
}
