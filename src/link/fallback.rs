//! A second IPv4 address for an endpoint, for peers that its fastest interface does not reach.
//!
//! It travels in the padding of the endpoint's `sockaddr_in`, and is no part of who the peer is. So
//! the process keeps it aside, and a name that has lost its padding still means the same peer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::address::{Address, SOCKADDR_IN_SIZE};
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

impl Host {
    fn new(fallback: Ipv4Addr) -> Self {
        Self { fallback, ports: BTreeSet::new(), reach: Reach::Untried }
    }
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

/// Reads a name that the program has given, and keeps its fallback if it has one.
///
/// Hosts may have one private address. The first that is heard of keeps it, and the endpoints of
/// the others go by their fallbacks, or two of them with one port would be one peer.
pub fn learn(name: &[u8]) -> Option<Address> {
    let address = Address::from_bytes(name).ok()?;
    let Some((endpoint, fallback)) = address.ip().zip(read(name)) else { return Some(address) };
    HOSTS.with(|hosts| {
        let host = hosts.entry(endpoint.ip()).or_insert_with(|| Host::new(fallback));
        if host.fallback != fallback {
            host.reach = Reach::Fails;
            return Some(Address::Ip((fallback, endpoint.port()).into()));
        }
        host.ports.insert(endpoint.port());
        Some(address)
    })
}

/// For an endpoint of this process.
pub fn add(endpoint: SocketAddr, fallback: Ipv4Addr) {
    HOSTS.with(|hosts| {
        let host = hosts.entry(endpoint.ip()).or_insert_with(|| Host::new(fallback));
        if host.fallback != fallback {
            *host = Host::new(fallback);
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
