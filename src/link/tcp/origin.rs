//! Who a peer is, seen from here. Behind address translation, several may state one address.
#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};

use crate::address::Address;
use crate::link::api::{Identity, Origin};
use crate::link::hello::{Hello, Whereabouts};
use crate::sys::interfaces;

pub fn whereabouts(own_end: SocketAddr) -> Whereabouts {
    let (mut bytes, address) = (Whereabouts::default(), Address::Ip(own_end).to_bytes());
    bytes[..address.len()].copy_from_slice(&address);
    bytes
}

/// A socket that listens on `::` shows an IPv4 caller under a mapped address.
fn plain(address: SocketAddr) -> (IpAddr, u16) {
    (address.ip().to_canonical(), address.port())
}

/// Whether a relay or address translation stands between the two sockets.
pub fn is_translated(hello: &Hello, seen: SocketAddr) -> bool {
    let own_end = Address::from_bytes(&hello.whereabouts).ok().and_then(|it| it.ip());
    own_end.map(plain) != Some(plain(seen))
}

/// A link-local address holds an interface number, and the peer's numbers are not ours.
pub fn identity(hello: &Hello, seen: SocketAddr) -> Identity {
    let mut peer = hello.identity.clone();
    if let (Address::Ip(SocketAddr::V6(address)), SocketAddr::V6(seen)) = (&mut peer.address, seen)
        && address.scope_id() != 0
    {
        address.set_scope_id(seen.scope_id());
    }
    peer
}

/// `None` for a caller that is where it says.
pub fn origin(hello: &Hello, seen: SocketAddr) -> Option<Origin> {
    let stated = identity(hello, seen).address.ip()?;
    let is_translated = is_translated(hello, seen);
    let mut exact = seen;
    exact.set_ip(seen.ip().to_canonical());
    if !is_translated && stated.ip() == exact.ip() {
        return None;
    }
    let mut translated = exact;
    translated.set_port(stated.port());
    // From another host, an address on one of this host's own networks means somebody else here.
    let is_ambiguous = match is_translated {
        true => interfaces::list().iter().flatten().any(|it| it.is_on_link(stated.ip())),
        false => stated.ip().is_loopback(),
    };
    Some(Origin {
        translated: Address::Ip(translated),
        exact: is_translated.then_some(Address::Ip(exact)),
        stated: (!is_ambiguous).then_some(Address::Ip(stated)),
    })
}
