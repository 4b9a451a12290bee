//! An owned descriptor that a forked child does not keep.

use std::os::fd::RawFd;

use super::fork::{self, Descriptors};
use crate::error::{Error, Result};

#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    generation: u32,
}

impl Fd {
    /// Owns what `open` returns.
    ///
    /// # Safety
    /// `open` returns a new close-on-exec descriptor that nothing else owns, or -1 with `errno` set.
    pub unsafe fn open(open: impl FnOnce() -> RawFd) -> Result<Self> {
        // SAFETY: the caller's promise.
        fork::with_descriptors(|all| check(open()).map(|raw| unsafe { Self::adopt(raw, all) }))
    }

    /// # Safety
    /// `raw` is open, and nothing else owns it.
    pub(super) unsafe fn adopt(raw: RawFd, descriptors: &mut Descriptors) -> Self {
        descriptors.mark(raw, true);
        Self { raw, generation: fork::generation() }
    }

    /// The number; -1 in a forked child, where it may have come to mean another file.
    #[inline]
    pub fn raw(&self) -> RawFd {
        if self.generation == fork::generation() { self.raw } else { -1 }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.raw() >= 0 {
            fork::with_descriptors(|descriptors| {
                descriptors.mark(self.raw, false);
                // SAFETY: this value owns the descriptor.
                unsafe { libc::close(self.raw) };
            });
        }
    }
}

/// Turns a negative result of libc into `errno`.
#[inline]
pub fn check<T: Default + PartialOrd>(result: T) -> Result<T> {
    if result < T::default() { Err(Error::last_os_error()) } else { Ok(result) }
}
