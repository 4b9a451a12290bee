//! Memory shared with another process: a sealed `memfd`, which leaves no file behind.

use std::ffi::{CStr, CString};
use std::mem::{MaybeUninit, size_of};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::ptr::{self, NonNull};

use super::fd::{Fd, check};
use super::{fork, rlimit};
use crate::error::{Error, Result};

/// A type that can live in memory which another process may write at any time.
///
/// # Safety
/// Any bytes are a valid value, and every field is an atomic or inside an `UnsafeCell`.
pub unsafe trait Plain {}

/// Zeroed memory that cannot change its size. It fails with `EFBIG` past `ulimit -f`.
pub fn create_file(name: &CStr, len: usize) -> Result<Fd> {
    rlimit::check_file_size(len)?;
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
    // SAFETY: `name` is a C string, and the descriptor is new.
    let fd = unsafe { Fd::open(|| libc::memfd_create(name.as_ptr(), flags)) }?;
    let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
    // SAFETY: the calls take only integers.
    unsafe {
        check(libc::ftruncate(fd.raw(), len as _))?;
        check(libc::fcntl(fd.raw(), libc::F_ADD_SEALS, seals))?;
    }
    Ok(fd)
}

fn status_of(fd: &Fd) -> Result<libc::stat> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `fstat` fills `status` when it succeeds.
    unsafe { check(libc::fstat(fd.raw(), status.as_mut_ptr())).map(|_| status.assume_init()) }
}

/// The size of a file that cannot shrink.
pub fn sealed_size(fd: &Fd) -> Result<usize> {
    // SAFETY: the call takes only integers.
    let seals = check(unsafe { libc::fcntl(fd.raw(), libc::F_GET_SEALS) })?;
    if seals & libc::F_SEAL_SHRINK == 0 {
        Err(Error::PROTO)
    } else {
        Ok(status_of(fd)?.st_size as usize)
    }
}

/// How another process of this user finds one of our files in `/proc`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct FileName {
    pub number: u64,
    pub inode: u64,
}

impl FileName {
    pub fn of(fd: &Fd) -> Result<Self> {
        Ok(Self { number: fd.raw() as u64, inode: status_of(fd)?.st_ino })
    }

    pub fn open_in(self, pid: i32) -> Result<Fd> {
        let path = format!("/proc/{pid}/fd/{}", self.number);
        // The number may have come to mean a device, for which opening is not harmless.
        if !std::fs::metadata(&path).is_ok_and(|it| it.is_file() && it.ino() == self.inode) {
            return Err(Error::NOENT);
        }
        let (path, flags) =
            (CString::new(path).or(Err(Error::INVAL))?, libc::O_RDWR | libc::O_CLOEXEC);
        // SAFETY: `path` is a C string, and the descriptor is new.
        let fd = unsafe { Fd::open(|| libc::open(path.as_ptr(), flags)) }?;
        if status_of(&fd)?.st_ino == self.inode { Ok(fd) } else { Err(Error::NOENT) }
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
        super::memory::check_room_to_map(size_of::<T>())?;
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
