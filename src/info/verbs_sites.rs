//! Which RDMA devices can serve a request. A domain is a device, reached by an interface's address.

use super::ip_sites::{Ends, Host};
use super::{Refusal, Request, Site};
use crate::address::Address;
use crate::config::settings::VERBS_IFACE;
use crate::config::value::NameFilter;
use crate::link::verbs::{Port, fastest, usable_interfaces};
use crate::sys::interfaces;
use crate::sys::nic::{Nic, gid_prefix};

pub(super) fn sites(request: &Request) -> Result<Vec<Site>, Refusal> {
    let usable = usable_interfaces().map_err(|fault| Refusal(fault.cause.into()))?;
    let host = Host {
        interfaces: usable.iter().map(|(interface, _)| interface.clone()).collect(),
        chosen: NameFilter::EVERYTHING,
        variable: VERBS_IFACE.variable,
        source_for: &interfaces::source_for,
    };
    let is_named = request.hints.domain_name.is_some() || request.hints.fabric_name.is_some();
    let on_device = |site: Site| {
        let (_, port) = usable.iter().find(|(interface, _)| interface.name == site.domain)?;
        let nic = Nic::of_rdma_device(&port.device, &site.domain, site.is_up);
        // NCCL's plugin keeps only the cards of one fabric, and each may have a subnet of its own.
        let is_asked = request.hints.fabric_name.as_ref() == Some(&site.fabric);
        let prefix = gid_prefix(&port.device, port.number).filter(|_| !is_asked);
        let fabric = prefix.map_or(site.fabric, |prefix| format!("IB-{prefix:#x}"));
        Some(Site { domain: port.device.clone(), fabric, nic, ..site })
    };
    Ok(host.sites(&Ends::of(request)?, is_named)?.into_iter().filter_map(on_device).collect())
}

/// `hybrid` at one tcp address, once for each of the fastest RDMA devices. MPI and NCCL spread their
/// ranks over these, and judge a card's distance from a GPU by its `nic`.
pub(super) fn beside(tcp: &Site) -> Vec<Site> {
    let own = Address::from_bytes(&tcp.src_addr).ok().and_then(|own| own.ip());
    let Some(own) = own.filter(|own| !own.ip().is_loopback()) else { return Vec::new() };
    let usable = usable_interfaces().unwrap_or_default();
    let devices = fastest(&usable, own.ip());
    let on_device = |(at, port): &&(interfaces::Interface, _)| {
        let Port { device, .. } = port;
        let domain = if devices.len() > 1 { device } else { &tcp.domain }.clone();
        Site { domain, nic: Nic::of_rdma_device(device, &at.name, at.has_carrier), ..tcp.clone() }
    };
    devices.iter().map(on_device).collect()
}
