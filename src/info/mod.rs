//! What each provider offers, hint matching, and the reason for each refusal.
#![forbid(unsafe_code)]

mod aliases;
pub mod caps;
mod ip_sites;
mod matching;
pub mod names;
pub mod offer;
mod ranking;
mod refusal;
mod search;
pub mod shm_site;
#[cfg(test)]
mod tests;
mod verbs_sites;

pub use ip_sites::{domain_address, domain_rails};
pub use refusal::Refusal;
pub use search::search;

use crate::abi::*;
use crate::address::Address;
use crate::error::Result;
use crate::sys::nic::Nic;

/// A `struct fi_info` that owns its parts. What C left out is zero. The pointers inside the
/// attribute structures are never followed: names and keys have their own fields.
#[derive(Clone, Default)]
pub struct Info {
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addr: Vec<u8>,
    pub dest_addr: Vec<u8>,
    pub handle: *mut fid,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub fabric: fi_fabric_attr,
    pub ep_auth_key: Vec<u8>,
    pub domain_auth_key: Vec<u8>,
    pub domain_name: Option<String>,
    pub fabric_name: Option<String>,
    pub prov_name: Option<String>,
    /// Only in answers.
    pub nic: Option<Nic>,
}

impl Info {
    /// `None` when the endpoint is to choose its own address.
    pub fn source(&self) -> Result<Option<Address>> {
        optional_address(&self.src_addr)
    }

    /// Programs copy the modes that they could bear into an answer, so the bit alone is no request.
    /// It counts beside the capabilities of NCCL's GIN, which cannot do without it.
    pub fn has_rx_cq_data(&self) -> bool {
        self.mode & FI_RX_CQ_DATA != 0 && self.caps & (FI_HMEM | FI_TAGGED) == FI_HMEM
    }

    pub fn destination(&self) -> Result<Option<Address>> {
        optional_address(&self.dest_addr)
    }
}

fn optional_address(bytes: &[u8]) -> Result<Option<Address>> {
    if bytes.is_empty() || shm_site::is_unnamed(bytes) {
        return Ok(None);
    }
    Address::from_bytes(bytes).map(Some)
}

/// The arguments of `fi_getinfo`.
#[derive(Clone, Default)]
pub struct Request {
    pub version: u32,
    pub node: Option<String>,
    pub service: Option<String>,
    pub flags: u64,
    pub hints: Info,
    /// Without hints, a program is told of every mode that an offer needs.
    pub has_hints: bool,
    /// The program was built on headers in which the bit of `FI_XPU_TRIGGER` is `FI_XPU`.
    pub knows_xpu: bool,
}

impl Request {
    /// GIN names the domain that it has open, and needs the mode in exactly one answer.
    fn insists_on_rx_cq_data(&self) -> bool {
        let Info { domain_name, fabric_name, .. } = &self.hints;
        self.hints.has_rx_cq_data() && domain_name.is_some() && fabric_name.is_some()
    }

    /// Whether `node` and `service` name the local end, the remote end, or neither.
    fn named_end(&self) -> Option<End> {
        let end = if self.flags & FI_SOURCE != 0 { End::Source } else { End::Destination };
        (self.node.is_some() || self.service.is_some()).then_some(end)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Source,
    Destination,
}

/// Where an offer can be used: one domain, with the addresses that the request implies.
#[derive(Clone)]
struct Site {
    fabric: String,
    domain: String,
    addr_format: u32,
    src_addr: Vec<u8>,
    dest_addr: Vec<u8>,
    is_up: bool,
    /// The card, where the domain is one.
    nic: Option<Nic>,
}
