//! Endpoints, queues, counters and regions: everything that providers have in common.
mod address_table;
pub mod atomic;
pub mod av;
pub mod buffer;
pub mod counter;
pub mod cq;
pub mod domain;
pub mod endpoint;
pub mod error_data;
pub mod event_queue;
pub mod fabric;
mod held;
mod matching;
pub mod poll_set;
pub mod progress;
mod progress_thread;
pub mod region;
mod sleeper;
pub mod wait;

pub use held::{Held, Holdable};
