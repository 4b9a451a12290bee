//! The objects that endpoints use: domains, vectors, queues, counters, regions and triggers.
mod address_table;
pub mod atomic;
pub mod av;
pub mod buffer;
pub mod counter;
pub mod cq;
pub mod domain;
pub mod error_data;
pub mod event_queue;
pub mod fabric;
pub mod fifo;
pub mod held;
pub mod lockless;
mod named_memory;
pub mod poll_set;
pub mod progress;
mod progress_thread;
pub mod region;
mod roaming_counters;
mod roster;
mod shared_table;
mod sleeper;
pub mod trigger;
pub mod wait;
pub mod waiting;
mod worker;

pub use held::{Held, Holdable};
