//! Host and service names.

use std::ffi::{CStr, CString};
use std::net::SocketAddr;
use std::{io, ptr, slice};

use crate::address::{Address, IpName};

/// The addresses of a name, IPv4 first. Without a node they are this host's loopback.
pub fn resolve(name: IpName, numeric: bool) -> io::Result<Vec<SocketAddr>> {
    let mut found = look_up(name.node, name.service.or(Some("0")), numeric)?;
    found.retain(|address| name.family.admits(address));
    if found.is_empty() {
        return Err(io::Error::other("it has no address of the family that its format names"));
    }
    // `::ffff:10.0.0.1` is how a dual-stack socket reports an IPv4 peer.
    found.iter_mut().for_each(|address| address.set_ip(address.ip().to_canonical()));
    found.sort_by_key(SocketAddr::is_ipv6);
    found.dedup();
    Ok(found)
}

fn look_up(
    node: Option<&str>,
    service: Option<&str>,
    numeric: bool,
) -> io::Result<Vec<SocketAddr>> {
    // glibc would wrap the number round to some other port.
    if service.and_then(|port| port.parse::<u64>().ok()).is_some_and(|port| port > 65535) {
        return Err(io::Error::other("ports end at 65535"));
    }
    let node = node.map(|node| CString::new(node.trim_matches(['[', ']']))).transpose()?;
    let service = service.map(CString::new).transpose()?;
    let pointer = |text: &Option<CString>| text.as_deref().map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: all zeros is a valid `addrinfo`. The answer is ours until `freeaddrinfo`, and
    // `gai_strerror` returns static text.
    unsafe {
        let mut hints: libc::addrinfo = std::mem::zeroed();
        hints.ai_socktype = libc::SOCK_STREAM;
        hints.ai_flags = if numeric { libc::AI_NUMERICHOST } else { 0 };
        let mut head = ptr::null_mut();
        let code = libc::getaddrinfo(pointer(&node), pointer(&service), &hints, &mut head);
        if code != 0 {
            let reason = CStr::from_ptr(libc::gai_strerror(code));
            return Err(io::Error::other(reason.to_string_lossy()));
        }
        let entries = std::iter::successors(head.as_ref(), |entry| entry.ai_next.as_ref());
        let found = entries.filter_map(|entry| socket_address(entry.ai_addr)).collect();
        libc::freeaddrinfo(head);
        Ok(found)
    }
}

/// # Safety
/// `address` is NULL or points to a whole `sockaddr` of its family.
pub(super) unsafe fn socket_address(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    let bytes = unsafe {
        let size = Address::sockaddr_size(address.as_ref()?.sa_family.to_ne_bytes())?;
        slice::from_raw_parts(address.cast(), size)
    };
    Address::from_bytes(bytes).ok()?.ip()
}
