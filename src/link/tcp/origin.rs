//! Who a peer is, seen from here. Behind address translation, several may state one address.
#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};

use crate::address::Address;
use crate::error::Result;
use crate::link::api::{Identity, Origin, Shard};
use crate::link::hello::{Hello, calling};
use crate::sys::socket::Socket;
use crate::sys::{interfaces, random};

/// A fresh hello, which also gives the address of our end of `socket`.
pub fn hello(identity: &Identity, called: Shard, socket: &Socket) -> Result<Hello> {
    let own_end = Address::Ip(socket.own_address()?).to_bytes();
    let mut hello = Hello { nonce: random::bytes()?, ..Hello::new(identity, calling(called)) };
    hello.whereabouts[..own_end.len()].copy_from_slice(&own_end);
    Ok(hello)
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

/// `None` for a caller that is where it says.
pub fn origin(hello: &Hello, seen: SocketAddr) -> Option<Origin> {
    let stated = hello.identity.address.clone().in_scope_of(seen).ip()?;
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
