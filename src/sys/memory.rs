//! Mapping memory, asking whether the process can have more, and giving freed memory back.

use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};

use crate::error::{Error, Result};

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Maps part of a shared file from an offset, or else private zeros. A forked child gets neither:
/// it must not keep its parent's memory alive.
pub fn map(len: usize, file: Option<(RawFd, usize)>) -> Result<NonNull<u8>> {
    let kind = if file.is_some() { libc::MAP_SHARED } else { ANONYMOUS };
    let (fd, offset) = file.unwrap_or((-1, 0));
    // SAFETY: a new mapping disturbs no existing memory, and the advice covers only that.
    unsafe {
        let start = mapped(libc::mmap(ptr::null_mut(), len, READ_WRITE, kind, fd, offset as _))?;
        libc::madvise(start.as_ptr().cast(), len, libc::MADV_DONTFORK);
        Ok(start)
    }
}

/// Undoes `MADV_DONTFORK`.
pub fn let_children_inherit(pages: &Range<usize>) {
    // SAFETY: the advice changes nothing in this process's memory.
    unsafe {
        libc::madvise(ptr::without_provenance_mut(pages.start), pages.len(), libc::MADV_DOFORK)
    };
}

/// Checks the result of `mmap` or `mremap`.
pub(super) fn mapped(start: *mut libc::c_void) -> Result<NonNull<u8>> {
    if start == libc::MAP_FAILED {
        return Err(Error::last_os_error());
    }
    NonNull::new(start.cast()).ok_or(Error::NOMEM)
}

/// Whether `len` more bytes fit `ulimit -v`, `ulimit -d` and the system's commit limit just now.
pub fn is_available(len: usize) -> bool {
    // SAFETY: a new mapping disturbs no existing memory, and nothing has seen it when it ends.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, READ_WRITE, ANONYMOUS, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, len) == 0
    }
}

/// Refuses a mapping that would leave the heap no room, where a failure ends the process.
pub fn check_room_to_map(len: usize) -> Result<()> {
    const FOR_THE_HEAP: usize = 16 << 20;
    if is_available(len + FOR_THE_HEAP) { Ok(()) } else { Err(Error::NOMEM) }
}

/// Returns the heap's free pages to the system. Unasked, glibc returns only those at its end.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only an integer.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Mapped memory need not be: CUDA and sanitizers reserve vast ranges with no access.
pub fn is_readable(address: usize) -> bool {
    const WORD: usize = size_of::<u64>();
    const NO_SUCH_ACTION: libc::c_long = -1;
    // SAFETY: the kernel reads the set before it refuses the action, and changes nothing.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            NO_SUCH_ACTION,
            address / WORD * WORD,
            0_usize,
            WORD,
        );
    }
    address >= WORD && std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}
