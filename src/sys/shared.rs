//! Memory shared with another process: a sealed `memfd`, which leaves no file behind.

use std::ffi::CStr;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::fd::Fd;
use super::{fork, memory, rlimit};
use crate::error::{Error, Result};

/// A type that can live in memory which another process may write at any time.
///
/// # Safety
/// Any bytes are a valid value, and every field is an atomic or inside an `UnsafeCell`.
pub unsafe trait Plain {}

/// Zeroed memory that cannot change its size. It fails with `EFBIG` past `ulimit -f`.
pub fn create_file(name: &CStr, len: usize) -> Result<Fd> {
    rlimit::check_file_size(len)?;
    let fd = Fd::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    fs::ftruncate(&fd, len as u64)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// The size of a file that cannot shrink.
pub fn sealed_size(fd: &Fd) -> Result<usize> {
    let is_sealed = fs::fcntl_get_seals(fd)?.contains(SealFlags::SHRINK);
    if is_sealed { Ok(fs::fstat(fd)?.st_size as usize) } else { Err(Error::PROTO) }
}

/// How another process of this user finds one of our files in `/proc`.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct FileName {
    number: U64,
    inode: U64,
}

impl FileName {
    pub fn of(fd: &Fd) -> Result<Self> {
        Ok(Self { number: U64::new(fd.raw() as u64), inode: fs::fstat(fd)?.st_ino.into() })
    }

    pub fn open_in(self, pid: i32) -> Result<Fd> {
        let path = format!("/proc/{pid}/fd/{}", self.number);
        // The number may have come to mean a device, for which opening is not harmless.
        if !std::fs::metadata(&path).is_ok_and(|it| it.is_file() && it.ino() == self.inode.get()) {
            return Err(Error::NOENT);
        }
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        let fd = Fd::open(|| fs::openat(fs::CWD, &path, flags, Mode::empty()))?;
        if fs::fstat(&fd)?.st_ino == self.inode.get() { Ok(fd) } else { Err(Error::NOENT) }
    }
}

/// A forked child has no such memory, and must only drop the value. Every object that owns one
/// refuses calls in a child.
pub struct Mapping<T: Plain> {
    start: NonNull<T>,
    generation: u32,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl<T: Plain> Send for Mapping<T> {}
// SAFETY: `Plain` allows another process to write at any time, and so another thread.
unsafe impl<T: Plain> Sync for Mapping<T> {}

impl<T: Plain> Mapping<T> {
    /// Zeroed memory, and the descriptor by which a peer can map it.
    pub fn create(name: &CStr) -> Result<(Self, Fd)> {
        let fd = create_file(name, size_of::<T>())?;
        Ok((Self::attach(&fd)?, fd))
    }

    /// Refuses memory of the wrong size, or that could shrink: touching that would raise SIGBUS.
    pub fn attach(fd: &Fd) -> Result<Self> {
        if sealed_size(fd)? == size_of::<T>() { Self::attach_start(fd) } else { Err(Error::PROTO) }
    }

    /// `attach`, for a file that may go on after the value.
    pub fn attach_start(fd: &Fd) -> Result<Self> {
        if sealed_size(fd)? < size_of::<T>() {
            return Err(Error::PROTO);
        }
        memory::check_room_to_map(size_of::<T>())?;
        let start = memory::map(size_of::<T>(), Some((fd.raw(), 0)))?.cast();
        Ok(Self { start, generation: fork::generation() })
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
