//! The order of a host's network interfaces, from the best for a job's traffic to the worst.

use std::cmp::Reverse;
use std::net::IpAddr;

use crate::sys::interfaces::Interface;

/// In Mb/s, for a card that states none, as virtual ones do.
const ASSUMED_SPEED: usize = 1000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Card,
    /// A container's own end of a link: that of its default route, and any faster one.
    VirtualCard,
    /// One of the next three kinds that holds a default route.
    Routed,
    Bridge,
    ContainerLink,
    Tunnel,
    Loopback,
    /// Its scope number means something else on every other host.
    LinkLocal,
    NoCarrier,
}

fn class(interface: &Interface, is_routed: bool, beats_routed_veth: bool) -> Class {
    let is = |drivers: &[&str], prefixes: &[&str]| {
        drivers.contains(&&*interface.driver)
            || prefixes.iter().any(|prefix| interface.name.starts_with(prefix))
    };
    let unless_routed = |class| if is_routed { Class::Routed } else { class };
    if !interface.has_carrier {
        Class::NoCarrier
    } else if matches!(interface.address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        Class::LinkLocal
    } else if interface.is_loopback {
        Class::Loopback
    } else if is(&["bridge", "openvswitch"], &["docker", "br-", "virbr", "cni", "podman"]) {
        unless_routed(Class::Bridge)
    } else if interface.is_point_to_point
        || is(&["tun", "vxlan", "geneve"], &["tun", "tap", "wg", "flannel"])
    {
        unless_routed(Class::Tunnel)
    } else if is(&["dummy"], &["veth", "cali", "kube-", "cilium", "lxc"]) {
        unless_routed(Class::ContainerLink)
    } else if is(&["veth"], &[]) {
        if is_routed || beats_routed_veth { Class::VirtualCard } else { Class::ContainerLink }
    } else if is(&["cdc_ether", "rndis_host"], &[]) {
        // The USB link to a service processor.
        unless_routed(Class::Tunnel)
    } else {
        Class::Card
    }
}

/// The interface that has `own`, and those that can share its traffic: as good a kind of device, and
/// within a factor of two in speed. They start after it, so that ranks on different cards spread out.
pub(super) fn rails(
    own: IpAddr,
    ranked: &[&Interface],
    default_routes: &[String],
    speed_of: impl Fn(&str) -> Option<usize>,
) -> Vec<Interface> {
    let Some(place) = ranked.iter().position(|it| it.address.ip() == own) else { return vec![] };
    let speed = |it: &Interface| speed_of(it.device()).unwrap_or(ASSUMED_SPEED);
    // Inside a container, each end of a link is a card.
    let class = |it: &Interface| class(it, default_routes.iter().any(|at| at == it.device()), true);
    let first = ranked[place];
    let mut found = vec![first.clone()];
    for &other in ranked[place + 1..].iter().chain(&ranked[..place]) {
        if (class(other) <= Class::VirtualCard || class(other) == class(first))
            && class(other) < Class::Loopback
            && other.address.is_ipv4() == own.is_ipv4()
            && speed(other).max(speed(first)) <= 2 * speed(other).min(speed(first))
            && found.iter().all(|it| it.device() != other.device())
        {
            found.push(other.clone());
        }
    }
    if found.len() > 1 { found } else { vec![] }
}

/// `speed_of` gives what a device states, in Mb/s. `default_routes` are devices, the best first.
pub(super) fn rank(
    interfaces: &mut [Interface],
    default_routes: &[String],
    speed_of: impl Fn(&str) -> Option<usize>,
) {
    let route = |it: &Interface| default_routes.iter().position(|name| name == it.device());
    let speed = |it: &Interface| speed_of(it.device()).unwrap_or(ASSUMED_SPEED);
    let routed_veths = interfaces.iter().filter(|it| it.driver == "veth" && route(it).is_some());
    let to_beat = routed_veths.map(speed).max().unwrap_or(usize::MAX);
    interfaces.sort_by_cached_key(|it| {
        let (route, speed) = (route(it), speed(it));
        let class = class(it, route.is_some(), speed > to_beat);
        (class, Reverse(speed), route.unwrap_or(usize::MAX), it.address.is_ipv6())
    });
}
