//! Memory shared with another process: a sealed `memfd`, which leaves no file behind.

use std::ffi::CStr;
use std::mem::{MaybeUninit, size_of};
use std::ops::Deref;
use std::ptr::{self, NonNull};

use super::fd::{Fd, check};
use super::fork;
use crate::error::{Error, Result};

/// A type that can live in memory which another process may write at any time.
///
/// # Safety
/// Any bytes are a valid value, and every field is an atomic or inside an `UnsafeCell`.
pub unsafe trait Plain {}

pub struct Mapping<T: Plain> {
    start: NonNull<T>,
    generation: u32,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl<T: Plain> Send for Mapping<T> {}

impl<T: Plain> Mapping<T> {
    /// Zeroed memory, and the descriptor by which a peer can map it.
    pub fn create(name: &CStr) -> Result<(Self, Fd)> {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: `name` is a C string, and the descriptor is new.
        let fd = unsafe { Fd::open(|| libc::memfd_create(name.as_ptr(), flags)) }?;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: the calls take only integers.
        unsafe {
            check(libc::ftruncate(fd.raw(), size_of::<T>() as _))?;
            check(libc::fcntl(fd.raw(), libc::F_ADD_SEALS, seals))?;
        }
        Ok((Self::attach(&fd)?, fd))
    }

    /// Refuses memory of the wrong size, or that could shrink: touching that would raise SIGBUS.
    pub fn attach(fd: &Fd) -> Result<Self> {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: `fstat` fills `status` when it succeeds.
        let (seals, size) = unsafe {
            let seals = check(libc::fcntl(fd.raw(), libc::F_GET_SEALS))?;
            check(libc::fstat(fd.raw(), status.as_mut_ptr()))?;
            (seals, status.assume_init().st_size)
        };
        if seals & libc::F_SEAL_SHRINK == 0 || size as usize != size_of::<T>() {
            return Err(Error::PROTO);
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping disturbs no existing memory.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), size_of::<T>(), access, libc::MAP_SHARED, fd.raw(), 0)
        };
        if start == libc::MAP_FAILED {
            return Err(Error::last_os_error());
        }
        // SAFETY: the range is this mapping. A child must not keep its parent's rings alive.
        unsafe { libc::madvise(start, size_of::<T>(), libc::MADV_DONTFORK) };
        Ok(Self {
            start: NonNull::new(start.cast()).ok_or(Error::NOMEM)?,
            generation: fork::generation(),
        })
    }
}

impl<T: Plain> Deref for Mapping<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, as large as `T`, and `Plain` allows any content.
        unsafe { self.start.as_ref() }
    }
}

impl<T: Plain> Drop for Mapping<T> {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // SAFETY: this value owns the mapping, and every reference to it has ended.
            unsafe { libc::munmap(self.start.as_ptr().cast(), size_of::<T>()) };
        }
    }
}
