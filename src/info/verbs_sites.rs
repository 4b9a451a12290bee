//! Which RDMA devices can serve a request. A domain is a device, reached by an interface's address.

use super::ip_sites::{Ends, Host};
use super::{Refusal, Request, Site};
use crate::config::settings::VERBS_IFACE;
use crate::config::value::NameFilter;
use crate::link::verbs::usable_interfaces;
use crate::sys::interfaces;
use crate::sys::nic::Nic;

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
        Some(Site { domain: port.device.clone(), nic, ..site })
    };
    Ok(host.sites(&Ends::of(request)?, is_named)?.into_iter().filter_map(on_device).collect())
}
