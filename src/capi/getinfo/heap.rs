//! The parts of a `struct fi_info` live on C's heap: programs free and replace them themselves.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

/// Remembers whether any allocation failed. A failed one gives NULL, which can be freed.
#[derive(Default)]
pub(super) struct Heap {
    pub has_failed: bool,
}

impl Heap {
    /// The copy is followed by a zero, which ends a string whose length left its terminator out.
    pub fn bytes<T>(&mut self, bytes: Option<&[u8]>) -> *mut T {
        let Some(bytes) = bytes else { return null_mut() };
        let copy = self.zeroed(bytes.len() + 1);
        if !copy.is_null() {
            // SAFETY: the block is new and large enough.
            unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        copy.cast()
    }

    /// # Safety
    /// `text` is NULL or a C string.
    pub unsafe fn string(&mut self, text: *const c_char) -> *mut c_char {
        // SAFETY: the caller's promise.
        self.bytes((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes()))
    }

    /// Allocates first, so that a failure never strands the parts that `fill` allocates. Zeros follow
    /// the value, for the fields that `FABRIC_1.10` adds and those that a later back end may read.
    pub fn structure<T>(
        &mut self,
        value: Option<T>,
        fill: impl FnOnce(&mut Self, &mut T),
    ) -> *mut T {
        let Some(mut value) = value else { return null_mut() };
        let copy = self.zeroed(size_of::<T>() + size_of::<[usize; 8]>()).cast::<T>();
        if !copy.is_null() {
            fill(self, &mut value);
            // SAFETY: the block is new, large enough, and aligned for any C structure.
            unsafe { copy.write(value) };
        }
        copy
    }

    fn zeroed(&mut self, size: usize) -> *mut u8 {
        // SAFETY: `calloc` has no preconditions.
        let block = unsafe { libc::calloc(1, size) };
        self.has_failed |= block.is_null();
        block.cast()
    }
}

/// # Safety
/// `block` is NULL or came from `malloc`, and is not used again.
pub(super) unsafe fn free<T>(block: *mut T) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(block.cast()) }
}
