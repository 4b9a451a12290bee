//! Asking whether the process can have more memory, and giving freed memory back.

use std::ptr;

use crate::error::{Error, Result};

/// Whether `len` more bytes fit `ulimit -v`, `ulimit -d` and the system's commit limit just now.
pub fn is_available(len: usize) -> bool {
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping disturbs no existing memory, and nothing has seen it when it ends.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, access, kind, -1, 0);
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
