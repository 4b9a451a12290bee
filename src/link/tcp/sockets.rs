//! Making the link's sockets: which addresses they take, and their options.
#![forbid(unsafe_code)]

use std::net::SocketAddr;

use super::{congestion, fallback};
use crate::address::Address;
use crate::config::settings;
use crate::error::{Error, Result};
use crate::link::Outcome;
use crate::link::api::LaneError;
use crate::sys::interfaces;
use crate::sys::socket::Socket;

fn new_socket(address: SocketAddr) -> Result<Socket> {
    let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    Socket::new(family, libc::SOCK_STREAM).inspect(congestion::assume_short_path)
}

pub fn tune(socket: &Socket, keepalive_seconds: usize) -> Result<()> {
    socket.set_option(libc::IPPROTO_TCP, libc::TCP_NODELAY, 1)?;
    if keepalive_seconds > 0 {
        // Probes start after half the time and fill the other half. The kernel caps each figure.
        let half = (keepalive_seconds / 2).clamp(1, 32_767) as i32;
        let probes = half.min(5);
        socket.set_option(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1)?;
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, half)?;
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, half / probes)?;
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPCNT, probes)?;
    }
    Ok(())
}

/// Linux often leaves the acknowledgement of several segments to the read that takes them, which then
/// returns microseconds later. It does not while the input is below the socket's low-water mark, but
/// nor does `poll` report such input.
pub fn acknowledge_on_arrival(socket: &Socket, is_wanted: bool) {
    // A higher mark would acknowledge each packet of a long stream, which slows it.
    report_input_from(socket, if is_wanted { 48 << 10 } else { 1 });
}

pub fn report_input_from(socket: &Socket, bytes: i32) {
    // It fails for no open socket.
    let _ = socket.set_option(libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes);
}

/// Has the kernel keep a caller until its first bytes have come, for up to a minute.
pub fn accept_only_with_data(listener: &Socket) {
    // Without it, a caller may wait a little longer for its shard.
    let _ = listener.set_option(libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, 60);
}

fn bound_to(address: SocketAddr) -> Result<Socket> {
    let socket = new_socket(address)?;
    // A restarted process gets its address back at once. With port 0 the option would let the
    // kernel give two sockets one port.
    socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, (address.port() != 0).into())?;
    socket.bind(&Address::Ip(address).to_bytes()).map(|()| socket)
}

/// A listening socket. Port 0 becomes one in the configured range.
pub fn listen(address: &mut SocketAddr) -> Result<Socket> {
    let (low, high) = (settings::TCP_PORT_LOW_RANGE.get(), settings::TCP_PORT_HIGH_RANGE.get());
    let last_port = usize::from(u16::MAX);
    let ports = match (usize::from(address.port()), low, high) {
        (0, 1.., 0) => low..=last_port,
        (0, _, 1..) => low.max(1)..=high.min(last_port),
        (port, ..) => port..=port,
    };
    for port in ports {
        address.set_port(port as u16);
        match bound_to(*address).and_then(|socket| socket.listen().map(|()| socket)) {
            Err(Error::ADDRINUSE) => {}
            Err(error) => return Err(error),
            Ok(socket) => {
                // Its connections inherit the option, and so leave the port free for a successor.
                socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
                address.set_port(socket.own_address()?.port());
                return Ok(socket);
            }
        }
    }
    Err(Error::ADDRINUSE)
}

/// The socket from which a connected endpoint will call. The port range is only for listeners.
pub fn reserve(address: &mut SocketAddr) -> Result<Socket> {
    let socket = bound_to(*address)?;
    address.set_port(socket.own_address()?.port());
    Ok(socket)
}

/// Whether packets from `own` could lead to `to` and back.
fn can_reach(own: SocketAddr, to: SocketAddr) -> bool {
    let is_link_local = |it| matches!(it, SocketAddr::V6(it) if it.ip().is_unicast_link_local());
    own.is_ipv4() == to.is_ipv4()
        && (!own.ip().is_loopback() || to.ip().is_loopback())
        && (own.ip().is_unspecified() || is_link_local(own) == is_link_local(to))
}

/// Whether `to` is on the network of another address of this host, and so may not reach `own`.
fn is_for_another_card(own: SocketAddr, to: SocketAddr) -> bool {
    if interfaces::source_for(to).is_ok_and(|usual| usual == own.ip()) {
        return false;
    }
    let mut beside = interfaces::list().unwrap_or_default();
    beside.retain(|interface| interface.is_on_link(to.ip()) && !interface.is_loopback);
    !beside.is_empty() && !beside.iter().any(|interface| interface.is_on_link(own.ip()))
}

/// Whether the kernel would call `to` from elsewhere, and `own` was only a guess at the best card.
fn is_off_the_guess(own: SocketAddr, to: SocketAddr) -> bool {
    crate::link::fallback::of(own).is_some()
        && interfaces::source_for(to).is_ok_and(|usual| usual != own.ip())
}

/// A socket that is connecting from the endpoint's own address, so that routing rules pick its card.
/// With it, the address that it is calling, which may be the peer's fallback.
pub fn attempt(own: SocketAddr, endpoint: SocketAddr) -> Outcome<(Socket, SocketAddr)> {
    let (to, retries) = fallback::route(endpoint);
    let socket = calling_socket(own, to, retries).map_err(LaneError::connecting)?;
    let socket =
        connect_from(Some(socket), to).inspect_err(|fault| fallback::note_failure(to, fault))?;
    Ok((socket, to))
}

/// A socket that is connecting to exactly this address.
pub fn call(own: SocketAddr, to: SocketAddr) -> Outcome<Socket> {
    connect_from(Some(calling_socket(own, to, None).map_err(LaneError::connecting)?), to)
}

/// Has the kernel end a connection whose other host does not answer for that long. 0 undoes it.
pub fn set_time_limit(socket: &Socket, seconds: usize) -> Result<()> {
    socket.set_option(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 0)?;
    socket.set_option(libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, 1000 * seconds as i32)?;
    tune(socket, seconds)
}

fn calling_socket(mut own: SocketAddr, to: SocketAddr, retries: Option<i32>) -> Result<Socket> {
    let socket = new_socket(to)?;
    if let Some(retries) = retries {
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_SYNCNT, retries)?;
    }
    if can_reach(own, to)
        && !own.ip().is_unspecified()
        && !is_off_the_guess(own, to)
        && !is_for_another_card(own, to)
    {
        own.set_port(0);
        // Without it each socket takes a port for itself. It is only an economy.
        let _ = socket.set_option(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
        socket.bind(&Address::Ip(own).to_bytes())?;
    }
    Ok(socket)
}

/// Connects `socket`, or a new one if there is none or it is bound where `to` is out of reach.
pub fn connect_from(socket: Option<Socket>, to: SocketAddr) -> Outcome<Socket> {
    let connect = || {
        let suits = |socket: &Socket| socket.own_address().is_ok_and(|own| can_reach(own, to));
        let socket = socket.filter(suits).map_or_else(|| new_socket(to), Ok)?;
        socket.connect(&Address::Ip(to).to_bytes())?;
        // Where nobody listens, the kernel may give the caller that very port, and join it to itself.
        if socket.own_address()? == to {
            socket.reset();
            return Err(Error::CONNREFUSED);
        }
        // This host's own refusal is known at once.
        socket.take_error().map(|()| socket)
    };
    connect().map_err(LaneError::connecting)
}
