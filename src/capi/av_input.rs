//! The forms in which a program names the peers that it inserts.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::slice;

use super::object::invalid;
use super::text::text;
use crate::abi::{FI_ADDR_STR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6};
use crate::address::{Address, SOCKADDR_IN_SIZE, SOCKADDR_IN6_SIZE};
use crate::config::log::log;
use crate::engine::domain::Domain;
use crate::error::{Error, Result};
use crate::info::shm_site;
use crate::provider::Provider;
use crate::sys;

/// Walks the program's array of addresses, which need not be aligned.
pub struct AddressReader {
    next: *const u8,
    /// For text: the manual asks for an array of pointers, but programs pack the strings themselves.
    is_pointer_array: Option<bool>,
}

impl AddressReader {
    pub fn new(addresses: *const c_void) -> Self {
        Self { next: addresses.cast(), is_pointer_array: None }
    }

    /// The next address, if it can be a peer's.
    ///
    /// # Safety
    /// As for `read`.
    pub unsafe fn next(&mut self, domain: &Domain) -> Result<Address> {
        // SAFETY: the caller's promise.
        let address = unsafe { self.read(domain) }.map_err(|_| {
            invalid!(domain.provider(), Av, "an address is not in the domain's format")
        })?;
        as_peer(domain, address)
    }

    /// Steps over the next address even if it is malformed.
    ///
    /// # Safety
    /// The array holds another address of the domain's format.
    pub unsafe fn read(&mut self, domain: &Domain) -> Result<Address> {
        // SAFETY: the caller's promise.
        unsafe {
            let size = match domain.addr_format() {
                FI_ADDR_STR => return Address::parse(&self.read_text().ok_or(Error::INVAL)?),
                FI_SOCKADDR_IN => SOCKADDR_IN_SIZE,
                FI_SOCKADDR_IN6 => SOCKADDR_IN6_SIZE,
                _ => Address::sockaddr_size(self.next.cast::<[u8; 2]>().read()).unwrap_or(
                    if prefers_ipv6(domain) { SOCKADDR_IN6_SIZE } else { SOCKADDR_IN_SIZE },
                ),
            };
            let bytes = slice::from_raw_parts(self.next, size);
            self.next = self.next.add(size);
            if Address::sockaddr_size([bytes[0], bytes[1]]) != Some(size) {
                return Err(Error::INVAL);
            }
            Address::from_bytes(bytes)
        }
    }

    unsafe fn read_text<'a>(&mut self) -> Option<Cow<'a, str>> {
        let start = self.next.cast::<c_char>();
        // SAFETY: the caller's promise of a string, or of a pointer to one.
        unsafe {
            if *self.is_pointer_array.get_or_insert_with(|| holds_pointer(start)) {
                self.next = self.next.add(size_of::<usize>());
                return text(start.cast::<*const c_char>().read());
            }
            self.next = self.next.add(libc::strlen(start) + 1);
            text(start)
        }
    }
}

/// Whether `start` holds the address of mapped memory. Eight bytes of text never do.
unsafe fn holds_pointer(start: *const c_char) -> bool {
    if !start.cast::<usize>().is_aligned() {
        return false;
    }
    // SAFETY: an aligned word lies in one page, so it is readable if its first byte is.
    let (word, page_size) =
        unsafe { (start.cast::<usize>().read_volatile(), libc::sysconf(libc::_SC_PAGESIZE)) };
    let page = word & !(page_size as usize - 1);
    // SAFETY: the call touches no memory but its one-byte answer.
    unsafe { libc::mincore(page as *mut c_void, 1, &mut 0) == 0 }
}

fn prefers_ipv6(domain: &Domain) -> bool {
    let source = domain.source().and_then(Address::ip);
    domain.addr_format() == FI_SOCKADDR_IN6 || source.is_some_and(|source| source.is_ipv6())
}

fn as_peer(domain: &Domain, address: Address) -> Result<Address> {
    let is_peer = match address.ip() {
        Some(_) if domain.provider() == Provider::Shm => false,
        Some(socket) => socket.port() != 0 && !socket.ip().is_unspecified(),
        None => domain.provider() == Provider::Shm,
    };
    if !is_peer {
        log!(Warn, domain.provider(), Av, "no peer can have the address {address}");
        return Err(Error::ADDRNOTAVAIL);
    }
    Ok(address)
}

/// The peer that a node and a service name, as `fi_getinfo` would understand them.
pub fn resolve(domain: &Domain, node: Option<&str>, service: Option<&str>) -> Result<Address> {
    let address = match node.filter(|node| node.contains("://")) {
        Some(_) if service.is_some() => Err("a whole address takes no service".into()),
        Some(whole) => Address::parse(whole).map_err(|error| error.to_string()),
        None if domain.provider() == Provider::Shm => {
            shm_site::address(node, service).map_err(|error| error.to_string())
        }
        None => resolve_ip(domain, node, service).map(Address::Ip),
    };
    let address = address.map_err(|cause| {
        let (node, service) = (node.unwrap_or_default(), service.unwrap_or_default());
        log!(Warn, domain.provider(), Av, "cannot resolve {node:?}, service {service:?}: {cause}");
        Error::ADDRNOTAVAIL
    })?;
    as_peer(domain, address)
}

fn resolve_ip(
    domain: &Domain,
    node: Option<&str>,
    service: Option<&str>,
) -> std::result::Result<SocketAddr, String> {
    let found = sys::resolve::resolve(node, service, false).map_err(|error| error.to_string())?;
    let preferred = found.iter().find(|socket| socket.is_ipv6() == prefers_ipv6(domain));
    let takes_either = !matches!(domain.addr_format(), FI_SOCKADDR_IN | FI_SOCKADDR_IN6);
    let chosen = preferred.or(found.first().filter(|_| takes_either));
    chosen.copied().ok_or_else(|| "it has no address of the domain's family".into())
}

/// The node or service `steps` after `name`: the next IP addresses, or else a higher final number.
pub fn successor(name: &str, steps: usize) -> Result<String> {
    if steps == 0 {
        return Ok(name.into());
    }
    let next = match name.parse() {
        Ok(IpAddr::V4(ip)) => u32::try_from(u128::from(ip.to_bits()) + steps as u128)
            .ok()
            .map(|bits| Ipv4Addr::from_bits(bits).to_string()),
        Ok(IpAddr::V6(ip)) => ip
            .to_bits()
            .checked_add(steps as u128)
            .map(|bits| Ipv6Addr::from_bits(bits).to_string()),
        Err(_) => {
            let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let digits = name.len() - stem.len();
            let number = name[stem.len()..].parse().ok().and_then(|first| steps.checked_add(first));
            number.map(|number| format!("{stem}{number:0digits$}"))
        }
    };
    next.ok_or(Error::INVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_step_through_addresses_and_numbered_names() {
        for (name, steps, next) in [
            ("10.1.1.255", 1, Some("10.1.2.0")),
            ("fd00::ffff", 2, Some("fd00::1:1")),
            ("node009", 1, Some("node010")),
            ("host9", 1, Some("host10")),
            ("5000", 3, Some("5003")),
            ("host", 0, Some("host")),
            ("host", 1, None),
            ("255.255.255.255", 1, None),
        ] {
            assert_eq!(successor(name, steps).ok().as_deref(), next, "{name} + {steps}");
        }
    }
}
