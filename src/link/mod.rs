//! Links move frames to a peer, reliably and in order. `api` is what the engine sees of them,
//! and `contract` what each must do.

pub mod api;
pub mod caps;
mod choice;
mod contract;
mod deadlines;
pub mod fallback;
pub mod framing;
mod handshake;
mod hello;
mod list;
mod listener;
pub mod native;
pub mod pace;
pub mod passive;
pub mod rdma;
#[cfg(test)]
mod recorder;
mod resuming;
mod set;
mod shm;
#[cfg(any(test, fuzzing))]
pub mod sim;
mod tcp;
pub mod udp;
pub mod verbs;

use std::time::Duration;

pub use self::choice::{LinkChoice, Listens};
pub use self::handshake::Secret;
pub use self::set::LinkSet;
pub use self::tcp::{CmKind, CmListener, CmMessage, CmSocket};
#[cfg(any(test, fuzzing))]
pub use self::{shm::fuzz::ring as fuzz_ring, tcp::fuzz::handshake as fuzz_handshake};
use crate::config::settings;
use crate::provider::Provider;

type Outcome<T> = Result<T, api::LaneError>;

/// Whether a provider's endpoints reach local peers through shared memory, unless told not to.
pub fn offers_shm(provider: Provider) -> bool {
    matches!(provider, Provider::Hybrid | Provider::Shm)
        || (provider == Provider::Tcp && settings::TCP_SHM.get())
}

/// How long closing or exiting waits for peers to take what was sent.
pub fn linger_time() -> Duration {
    Duration::from_millis(settings::LINGER.get().min(u32::MAX as usize) as u64)
}
