//! Asking whether the process can have more memory, and giving freed memory back.

use std::ptr;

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

/// Returns the heap's free pages to the system. Unasked, glibc returns only those at its end.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes only an integer.
    unsafe {
        libc::malloc_trim(0);
    }
}
