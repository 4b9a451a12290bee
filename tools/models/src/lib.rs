//! The library's own ring, claim and wake-up code, compiled against loom. `docs/testing.md` says what the
//! models cover. The other modules here stand in for the little that those import.

#[path = "../../../src/link/shm/claim.rs"]
pub mod claim;
#[path = "../../../src/link/shm/ring/mod.rs"]
pub mod ring;
#[path = "../../../src/link/shm/wake.rs"]
pub mod wake;

#[cfg(test)]
mod models;

pub mod error {
    pub type Result<T> = std::result::Result<T, std::convert::Infallible>;
}

pub mod link {
    pub mod api {
        use crate::sys::bytes::SharedBytes;

        pub const FRAME_LIMIT: usize = 192;
        pub const INLINE_SIZE: usize = 32;

        pub type Header = [i64; 3];
        pub fn words_of(header: &Header) -> [u64; 3] {
            header.map(i64::cast_unsigned)
        }
        pub type Checked<T> = Result<T, Violation>;

        #[derive(Debug)]
        pub struct Violation(pub &'static str);

        pub trait Run {
            fn next_header(&self) -> Header;
            fn take_while(&mut self, take: impl FnMut(&Header, SharedBytes<'_>) -> bool);
        }
    }
}

pub mod sys {
    pub mod bytes {
        /// No peer in a model misbehaves, so a slice will do.
        pub struct SharedBytes<'a>(pub &'a [u8]);

        impl SharedBytes<'_> {
            /// # Safety
            /// As for `slice::from_raw_parts`.
            pub unsafe fn new(start: *const u8, len: usize) -> Self {
                // SAFETY: the caller's promise.
                Self(unsafe { std::slice::from_raw_parts(start, len) })
            }

            pub fn get(self, range: std::ops::Range<usize>) -> Option<Self> {
                self.0.get(range).map(Self)
            }
        }
    }

    pub mod cache {
        pub use self::prefetch as prefetch_for_writing;

        pub fn prefetch<T>(_address: *const T) {}
    }

    pub mod span {
        pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
            to[..from.len()].copy_from_slice(from);
        }
    }

    pub mod sync {
        pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

        /// A slot's cells belong to one side at a time, so each `get` counts as a write. Both sides
        /// use the byte ring at once, so the models track that line by line instead.
        #[repr(C, align(64))]
        pub struct UnsafeCell<T> {
            value: std::cell::UnsafeCell<T>,
            uses: loom::cell::UnsafeCell<()>,
        }

        impl<T> UnsafeCell<T> {
            pub fn get(&self) -> *mut T {
                if size_of::<T>() <= 64 {
                    self.uses.with_mut(drop);
                }
                self.value.get()
            }
        }

        impl<T: Copy> Default for UnsafeCell<T> {
            fn default() -> Self {
                // SAFETY: the ring's cells hold only integers, and start as zeroed shared memory.
                Self { value: unsafe { std::mem::zeroed() }, uses: Default::default() }
            }
        }
    }
}
