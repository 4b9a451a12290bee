//! Endpoints, queues, counters and regions: everything that providers have in common.
mod address_table;
pub mod atomic;
pub mod av;
pub mod buffer;
pub mod collective;
pub mod counter;
pub mod cq;
pub mod datagram;
pub mod domain;
pub mod endpoint;
pub mod error_data;
pub mod event_queue;
pub mod fabric;
mod fifo;
mod held;
mod lockless;
mod matching;
mod named_memory;
pub mod poll_set;
pub mod progress;
mod progress_thread;
pub mod region;
mod roaming_counters;
mod roster;
mod shared_table;
#[cfg(any(test, fuzzing))]
pub mod simulation;
mod sleeper;
pub mod trigger;
pub mod wait;
pub mod waiting;
mod worker;

pub use held::{Held, Holdable};

crate::sys::exit::at_exit!(endpoint::flush_all);
