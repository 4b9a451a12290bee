//! An owned descriptor that a forked child does not keep.

use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use super::fork::{self, Descriptors};
use crate::error::{Error, Result};

#[derive(Debug)]
pub struct Fd {
    raw: RawFd,
    generation: u32,
}

impl Fd {
    /// Owns what `open` returns, which must be close-on-exec.
    pub fn open<E: Into<Error>>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self> {
        fork::with_descriptors(|all| open().map(|fd| Self::adopt(fd, all)).map_err(E::into))
    }

    pub(super) fn adopt(fd: OwnedFd, descriptors: &mut Descriptors) -> Self {
        let raw = fd.into_raw_fd();
        descriptors.mark(raw, true);
        Self { raw, generation: fork::generation() }
    }

    /// The number; -1 in a forked child, where it may have come to mean another file.
    #[inline]
    pub fn raw(&self) -> RawFd {
        if self.generation == fork::generation() { self.raw } else { -1 }
    }
}

impl AsFd for Fd {
    /// In a forked child it is no file, and every call fails with `EBADF`.
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self.raw() {
            -1 => rustix::fs::ABS,
            // SAFETY: this value keeps the descriptor open.
            raw => unsafe { BorrowedFd::borrow_raw(raw) },
        }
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
