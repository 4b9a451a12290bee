//! A second IPv4 address for an endpoint, for peers that its fastest interface does not reach.
//!
//! It travels in the padding of the endpoint's `sockaddr_in`, and is no part of who the peer is. So
//! the process keeps it aside, and a name that has lost its padding still means the same peer.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::address::{Address, SOCKADDR_IN_SIZE};
use crate::sys::pthread_mutex::PthreadMutex;

/// Padding that a program left uninitialised must not pass for an address.
const MARK: &[u8; 4] = b"weft";
const MARK_AT: usize = 8;

/// What is known of the way to a host's first address.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Reach {
    #[default]
    Untried,
    Works,
    Fails,
}

/// All the hosts that have one first address. Usually there is only one.
#[derive(Default)]
struct Hosts {
    /// The fallback of this host, if it is among them.
    own: Option<Ipv4Addr>,
    by_port: BTreeMap<u16, Ipv4Addr>,
    reach: Reach,
}

static HOSTS: PthreadMutex<BTreeMap<IpAddr, Hosts>> = PthreadMutex::new(BTreeMap::new());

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

/// Notes that a name is this host's, before any peer's can be learnt. Returns its fallback.
pub fn claim(name: &[u8]) -> Option<Ipv4Addr> {
    let (own, fallback) = (Address::from_bytes(name).ok()?.ip()?, read(name)?);
    HOSTS.with(|all| all.entry(own.ip()).or_default().own = Some(fallback));
    Some(fallback)
}

/// Reads a name that the program has given, and keeps its fallback if it has one.
///
/// Hosts may have one private address. An endpoint that could then be taken for one on this host,
/// or for another that is known, goes by its fallback.
pub fn learn(name: &[u8]) -> Option<Address> {
    let address = Address::from_bytes(name).ok()?;
    let Some((endpoint, fallback)) = address.ip().zip(read(name)) else { return Some(address) };
    HOSTS.with(|all| {
        let hosts = all.entry(endpoint.ip()).or_default();
        let differs = |other: Option<&Ipv4Addr>| other.is_some_and(|&other| other != fallback);
        if differs(hosts.own.as_ref()) || differs(hosts.by_port.get(&endpoint.port())) {
            return Some(Address::Ip((fallback, endpoint.port()).into()));
        }
        if differs(hosts.by_port.values().next()) {
            hosts.reach = Reach::Fails;
        }
        hosts.by_port.insert(endpoint.port(), fallback);
        Some(address)
    })
}

/// For an endpoint of this process.
pub fn add(endpoint: SocketAddr, fallback: Ipv4Addr) {
    HOSTS.with(|all| {
        all.entry(endpoint.ip()).or_default().by_port.insert(endpoint.port(), fallback)
    });
}

pub fn remove(endpoint: SocketAddr) {
    HOSTS.with(|all| all.get_mut(&endpoint.ip())?.by_port.remove(&endpoint.port()));
}

pub fn of(endpoint: SocketAddr) -> Option<(Ipv4Addr, Reach)> {
    HOSTS.with(|all| {
        let hosts = all.get(&endpoint.ip())?;
        Some((*hosts.by_port.get(&endpoint.port())?, hosts.reach))
    })
}

/// Records the outcome of calling an address that has a fallback, and returns whether it is the first.
pub fn settle(called: IpAddr, reach: Reach) -> bool {
    HOSTS.with(|all| {
        let is_open = |it: &&mut Hosts| it.reach == Reach::Untried && !it.by_port.is_empty();
        all.get_mut(&called).filter(is_open).map(|hosts| hosts.reach = reach).is_some()
    })
}
