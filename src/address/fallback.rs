//! A second IPv4 address for an endpoint, for peers that its fastest interface does not reach.
//!
//! It travels in the padding of the endpoint's `sockaddr_in`, and is no part of who the peer is. So
//! the process keeps it aside, and a name that has lost its padding still means the same peer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::{Address, SOCKADDR_IN_SIZE};
use crate::sys::pthread_mutex::PthreadMutex;

/// Padding that a program left uninitialised must not pass for an address.
const MARK: &[u8; 4] = b"weft";
const MARK_AT: usize = 8;

/// What is known of the way to a host's first address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Untried,
    Works,
    Fails,
}

struct Host {
    fallback: Ipv4Addr,
    ports: BTreeSet<u16>,
    reach: Reach,
}

static HOSTS: PthreadMutex<BTreeMap<IpAddr, Host>> = PthreadMutex::new(BTreeMap::new());

fn is_ipv4(name: &[u8]) -> bool {
    name.len() == SOCKADDR_IN_SIZE && name[..2] == (libc::AF_INET as u16).to_ne_bytes()
}

/// Leaves a name of any other format alone.
pub fn write(name: &mut [u8], fallback: Ipv4Addr) {
    if is_ipv4(name) {
        name[MARK_AT..].copy_from_slice([*MARK, fallback.octets()].as_flattened());
    }
}

pub fn read(name: &[u8]) -> Option<Ipv4Addr> {
    let octets = name.get(MARK_AT..).filter(|_| is_ipv4(name))?.strip_prefix(MARK)?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

/// Keeps the fallback of a name that the program has given, if it has one.
pub fn learn(name: &[u8]) {
    if let Some(fallback) = read(name)
        && let Ok(Address::Ip(endpoint)) = Address::from_bytes(name)
    {
        add(endpoint, fallback);
    }
}

pub fn add(endpoint: SocketAddr, fallback: Ipv4Addr) {
    HOSTS.with(|hosts| {
        let new = || Host { fallback, ports: BTreeSet::new(), reach: Reach::Untried };
        let host = hosts.entry(endpoint.ip()).or_insert_with(new);
        if host.fallback != fallback {
            *host = new();
        }
        host.ports.insert(endpoint.port());
    });
}

pub fn remove(endpoint: SocketAddr) {
    HOSTS.with(|hosts| {
        hosts.get_mut(&endpoint.ip()).map(|host| host.ports.remove(&endpoint.port()))
    });
}

pub fn of(endpoint: SocketAddr) -> Option<(Ipv4Addr, Reach)> {
    HOSTS.with(|hosts| {
        let host =
            hosts.get(&endpoint.ip()).filter(|host| host.ports.contains(&endpoint.port()))?;
        Some((host.fallback, host.reach))
    })
}

/// Records the first outcome of calling a host. Returns its fallback if this was that.
pub fn settle(host: IpAddr, reach: Reach) -> Option<Ipv4Addr> {
    HOSTS.with(|hosts| {
        let host = hosts.get_mut(&host).filter(|host| host.reach == Reach::Untried)?;
        host.reach = reach;
        Some(host.fallback)
    })
}
