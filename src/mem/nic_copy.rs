//! Copies between a GPU and the host by a network card. A link provides them, and `hmem` uses them.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::sync::OnceLock;

use super::{Backing, Grant};
use crate::error::Failure;
use crate::sys::bytes::SharedBytes;

/// The ways in which the card can register GPU memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuAccess {
    pub dmabuf: bool,
    pub peer_memory: bool,
}

/// Device memory that the host can copy with no call into the device's driver.
pub trait Mapping: Send + Sync {
    fn read(&self, address: usize, out: &mut [u8]) -> Result<(), Failure>;
    /// Returns when the data has landed.
    fn write(&self, address: usize, data: SharedBytes<'_>) -> Result<(), Failure>;
}

/// A `card` is named by one of its addresses. `None` is the first that the settings allow.
pub trait NicCopy: Sync {
    fn gpu_access(&self, card: Option<IpAddr>) -> GpuAccess;

    /// `memory` is granted for `Usage::PeerReadsAndWrites`.
    fn map(
        &self,
        card: Option<IpAddr>,
        memory: Grant,
        backing: Backing<'_>,
    ) -> Result<Box<dyn Mapping>, Failure>;
}

/// Set while the library is loaded.
pub static PROVIDER: OnceLock<&dyn NicCopy> = OnceLock::new();
