//! Reads, writes and atomics, where they differ from messages.

pub mod copy;
pub mod short;
mod target;
