//! Which network interfaces have an RDMA device behind them.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::Outcome;
use super::card::Port;
use super::manager::Manager;
use crate::config::settings::{VERBS_DEVICE_NAME, VERBS_IFACE};
use crate::config::value::NameFilter;
use crate::error::Error;
use crate::link::api::LaneError;
use crate::sys::interfaces::{self, Interface};
use crate::sys::nic;

/// On a machine with no device this is one failed system call, and loads nothing.
pub(super) fn open() -> Outcome<Arc<Manager>> {
    if !cfg!(feature = "verbs") {
        return Err(LaneError::new(Error::NODEV, "this library was built without verbs"));
    }
    if !nic::has_rdma_device() {
        return Err(LaneError::new(Error::NODEV, "this machine has no RDMA device"));
    }
    Manager::new()
}

/// The addresses that rdma_cm can use and that the settings allow, each with its device's port.
/// Those with a carrier come first, then those that the settings name first, then IPv4.
pub fn usable_interfaces() -> Outcome<Vec<(Interface, Port)>> {
    let manager = open()?;
    let [names, devices] =
        [&VERBS_IFACE, &VERBS_DEVICE_NAME].map(|it| NameFilter::new(it.get().as_deref()));
    let all = interfaces::list()
        .map_err(|error| LaneError::os("cannot list interfaces", error.into()))?;
    let with_port = |interface: Interface| {
        let (port, _) = manager.new_id(0).and_then(|id| id.bind(interface.address)).ok()?;
        Some((interface, port))
    };
    let mut found: Vec<_> =
        all.into_iter().filter(|it| !it.is_loopback).filter_map(with_port).collect();
    if found.is_empty() {
        let cause = "no RDMA device has an interface that is up and has an IP address";
        return Err(LaneError::new(Error::NODEV, cause));
    }
    let listing: Vec<_> =
        found.iter().map(|(at, port)| format!("{} on {}", at.name, port.device)).collect();
    // As in libfabric, a name stands for all that start with it, unless it is the whole of one.
    let whole: Vec<_> =
        found.iter().flat_map(|(at, port)| [at.name.clone(), port.device.clone()]).collect();
    let starts =
        |own: &str, name: &str| own.starts_with(name) && !whole.iter().any(|it| it == name);
    let is_interface = |at: &Interface, name: &str| at.goes_by(name) || starts(&at.name, name);
    let is_device = |port: &Port, name: &str| {
        port.device.eq_ignore_ascii_case(name) || starts(&port.device, name)
    };
    found.retain(|(at, port)| {
        names.admits_by(|name| is_interface(at, name))
            && devices.admits_by(|name| is_device(port, name))
    });
    if found.is_empty() {
        let cause =
            format!("FI_VERBS_IFACE and FI_VERBS_DEVICE_NAME leave none of {}", listing.join(", "));
        return Err(LaneError::new(Error::NODEV, cause));
    }
    found.sort_by_cached_key(|(at, port)| {
        let name_place = names.names().iter().position(|name| is_interface(at, name));
        let device_place = devices.names().iter().position(|name| is_device(port, name));
        let is_link_local = matches!(at.address, SocketAddr::V6(it) if it.scope_id() != 0);
        let speed = Reverse(nic::speed_of(at.device()));
        (!at.has_carrier, is_link_local, name_place, device_place, speed, at.address.is_ipv6())
    });
    Ok(found)
}

/// An address on each of up to `most` other devices that are as fast as the best. Neighbours by
/// name often share a PCI switch, so those are paired first.
pub fn spares(own: IpAddr, port: &Port, most: usize) -> Vec<SocketAddr> {
    if most == 0 || !nic::has_several_rdma_devices() {
        return Vec::new();
    }
    let mut usable = usable_interfaces().unwrap_or_default();
    usable.retain(|(at, _)| at.address.is_ipv4() == own.is_ipv4());
    let mut found = fastest(&usable, own);
    found.sort_by_key(|(_, port)| (port.device.len(), port.device.clone()));
    let home = found.iter().position(|(_, it)| it.device == port.device);
    let mut others: Vec<_> = (0..found.len()).filter(|&place| Some(place) != home).collect();
    others.sort_by_key(|place| place ^ home.unwrap_or(0));
    others.into_iter().take(most).map(|place| found[place].0.address).collect()
}

/// Of what `usable_interfaces` gave: each device that is as good as the first, once. The one that has
/// the address `preferred` leads.
pub fn fastest(usable: &[(Interface, Port)], preferred: IpAddr) -> Vec<&(Interface, Port)> {
    let merit = |at: &Interface| (at.has_carrier, nic::speed_of(at.device()));
    let best = usable.first().map(|(at, _)| merit(at));
    let mut found: Vec<_> = usable.iter().filter(|(at, _)| Some(merit(at)) == best).collect();
    found.sort_by_key(|(at, _)| at.address.ip() != preferred);
    let mut seen = hashbrown::HashSet::new();
    found.retain(|(_, port)| seen.insert(&port.device));
    found
}
