//! What the shm ring and its wake-up protocol are made of. `tools/models` puts loom's in their place.

pub use std::cell::UnsafeCell;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};
