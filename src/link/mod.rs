//! Links move frames to a peer, reliably and in order. `transport` is the contract.

mod greeting;
mod links;
mod listener;
pub mod pace;
mod shm;
mod tcp;
mod token;
pub mod transport;

use std::time::Duration;

pub use self::links::{LinkChoice, Links};
use crate::config::settings;

/// How long closing or exiting waits for peers to take what was sent.
pub fn linger_time() -> Duration {
    Duration::from_millis(settings::LINGER.get().min(u32::MAX as usize) as u64)
}
