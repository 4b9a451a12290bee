//! The target's side of reads, writes and atomics. It keeps no state of its own.
#![forbid(unsafe_code)]

pub mod copy;
pub mod device;
mod fast_path;
mod keys;
mod target;
