//! Part of a shared file that takes address space only while it is in use, and needs no descriptor.

use std::ptr::NonNull;

use super::fd::{Fd, check};
use super::memory::{self, mapped};
use super::{fork, shared};
use crate::error::{Error, Result};

/// A multiple of every page size. This much stays mapped, as the means to map the rest.
pub const GRAIN: usize = 64 << 10;

/// Another process may write it at any time, so its bytes are only ever copied.
pub struct Window {
    start: NonNull<u8>,
    len: usize,
    limit: usize,
    generation: u32,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for Window {}

impl Window {
    /// It can grow to cover `limit` bytes from `offset`. Both are multiples of `GRAIN`.
    pub fn new(fd: &Fd, offset: usize, limit: usize) -> Result<Self> {
        if limit < GRAIN || shared::sealed_size(fd)? < offset + limit {
            return Err(Error::PROTO);
        }
        let start = memory::map(GRAIN, Some((fd.raw(), offset)))?;
        Ok(Self { start, len: GRAIN, limit, generation: fork::generation() })
    }

    fn resize(&mut self, len: usize) -> Result<()> {
        // SAFETY: the range is this mapping, and no reference leads into it.
        self.start = mapped(unsafe {
            libc::mremap(self.start.as_ptr().cast(), self.len, len, libc::MREMAP_MAYMOVE)
        })?;
        self.len = len;
        Ok(())
    }

    /// Maps the first `len` bytes. `FI_EOVERFLOW` past its limit.
    pub fn cover(&mut self, len: usize) -> Result<()> {
        match len {
            _ if len <= self.len => Ok(()),
            _ if len > self.limit => Err(Error::OVERFLOW),
            _ => {
                let len = len.next_power_of_two().min(self.limit);
                memory::check_room_to_map(len - self.len).and_then(|()| self.resize(len))
            }
        }
    }

    /// A second mapping of only the `2 * GRAIN` bytes from `offset`, a multiple of `GRAIN`, for a
    /// process that has no room for all before them. With no descriptor, it has to crawl there.
    pub fn excerpt(&self, offset: usize) -> Result<Self> {
        let limit =
            self.limit.checked_sub(offset).filter(|&left| left > 0).ok_or(Error::OVERFLOW)?;
        // SAFETY: with an old length of 0, this maps the same pages again and leaves ours alone.
        let start = mapped(unsafe {
            libc::mremap(self.start.as_ptr().cast(), 0, GRAIN, libc::MREMAP_MAYMOVE)
        })?;
        let mut excerpt = Self { start, len: GRAIN, limit, generation: self.generation };
        for _ in 0..offset / GRAIN {
            excerpt.resize(2 * GRAIN)?;
            // SAFETY: the range is the first half of the new mapping, which then is the second.
            unsafe {
                check(libc::munmap(excerpt.start.as_ptr().cast(), GRAIN))?;
                (excerpt.start, excerpt.len) = (excerpt.start.add(GRAIN), GRAIN);
            }
        }
        excerpt.resize(limit.min(2 * GRAIN)).map(|()| excerpt)
    }

    /// How many bytes are mapped.
    pub fn covered(&self) -> usize {
        self.len
    }

    /// Gives the address space back.
    pub fn shrink(&mut self) {
        if self.len > GRAIN {
            // A failure leaves the mapping as it was.
            let _ = self.resize(GRAIN);
        }
    }

    /// Gives the memory back too. It then reads as zeros in every process.
    pub fn erase(&mut self) {
        // SAFETY: the range is this mapping, and no reference leads into it.
        unsafe { libc::madvise(self.start.as_ptr().cast(), self.len, libc::MADV_REMOVE) };
        self.shrink();
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "the bytes are covered");
        self.start.as_ptr().wrapping_add(offset)
    }

    pub fn write(&mut self, offset: usize, from: &[u8]) {
        // SAFETY: `at` has checked the range, and no slice lies in the mapping.
        unsafe { self.at(offset, from.len()).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
    }

    pub fn read(&self, offset: usize, to: &mut [u8]) {
        // SAFETY: as in `write`.
        unsafe { self.at(offset, to.len()).copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // SAFETY: this value owns the mapping.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
