//! The forms in which a program names the peers that it inserts.

use std::borrow::Cow;
use std::ffi::{c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::slice;

use super::object::invalid;
use super::text::text;
use crate::abi::{FI_ADDR_STR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6};
use crate::address::{Address, Family, IpName, SOCKADDR_IN_SIZE, SOCKADDR_IN6_SIZE};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::info::shm_site;
use crate::link::fallback;
use crate::object::domain::Domain;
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

    /// The next address, if it can be connected to. As with sockets, a wildcard means this host.
    ///
    /// # Safety
    /// As for `read`.
    pub unsafe fn next(&mut self, domain: &Domain) -> Result<Address> {
        // SAFETY: the caller's promise.
        let mut address = unsafe { self.read(domain) }?;
        if let Address::Ip(socket) = &mut address
            && socket.ip().is_unspecified()
        {
            let (four, six) = (Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
            socket.set_ip(if socket.is_ipv4() { four } else { six });
        }
        as_peer(domain, address)
    }

    /// The next address, if a vector can hold it.
    ///
    /// # Safety
    /// As for `read`.
    pub unsafe fn next_entry(&mut self, domain: &Domain) -> Result<Address> {
        // SAFETY: the caller's promise.
        as_peer(domain, unsafe { self.read(domain) }?)
    }

    /// The next address as text, which it need not be a peer's to have.
    ///
    /// # Safety
    /// As for `read`, but a socket address may be of either family.
    pub unsafe fn next_text(&mut self, domain: &Domain) -> Result<String> {
        // SAFETY: the caller's promise.
        unsafe {
            if domain.addr_format() == FI_ADDR_STR {
                return self.read_text().map(String::from).ok_or(Error::INVAL);
            }
            let size = self.own_size().ok_or(Error::INVAL)?;
            Ok(Address::from_bytes(slice::from_raw_parts(self.next, size))?.to_string())
        }
    }

    /// Steps over the next address even if it is malformed.
    ///
    /// # Safety
    /// The array holds another address of the domain's format.
    unsafe fn read(&mut self, domain: &Domain) -> Result<Address> {
        // SAFETY: the caller's promise.
        let address = unsafe {
            match domain.addr_format() {
                FI_ADDR_STR => self.read_text().and_then(|text| from_text(domain, &text)),
                _ => self.read_socket_address(domain),
            }
        };
        address.ok_or_else(|| {
            invalid!(domain.provider(), Av, "an address is not in the domain's format")
        })
    }

    /// The size that the next socket address has by its family.
    unsafe fn own_size(&self) -> Option<usize> {
        // SAFETY: the caller's promise of a socket address.
        Address::sockaddr_size(unsafe { self.next.cast::<[u8; 2]>().read() })
    }

    /// An IPv4 address fits where an IPv6 one would, but not the other way round.
    unsafe fn read_socket_address(&mut self, domain: &Domain) -> Option<Address> {
        // SAFETY: the caller's promise of an address with the room that the format gives it.
        unsafe {
            let (start, size) = (self.next, self.own_size());
            let room = match (domain.addr_format(), size) {
                (FI_SOCKADDR_IN, _) => SOCKADDR_IN_SIZE,
                (FI_SOCKADDR_IN6, _) => SOCKADDR_IN6_SIZE,
                (_, Some(size)) => size,
                _ if prefers_ipv6(domain) => SOCKADDR_IN6_SIZE,
                _ => SOCKADDR_IN_SIZE,
            };
            self.next = start.wrapping_add(room);
            let size = size.filter(|&size| size <= room)?;
            fallback::learn(slice::from_raw_parts(start, size))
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

fn from_text(domain: &Domain, text: &str) -> Option<Address> {
    Address::parse(text).ok().or_else(|| {
        let name = IpName::parse(text).ok().filter(|_| domain.provider() != Provider::Shm)?;
        resolve_ip(domain, name).ok().map(Address::Ip)
    })
}

/// Whether `start` holds the address of mapped memory. Eight bytes of text never do. A shorter name
/// may, so then what it points to must begin with a scheme.
unsafe fn holds_pointer(start: *const c_char) -> bool {
    if !start.cast::<usize>().is_aligned() {
        return false;
    }
    // SAFETY: an aligned word lies in one page, so it is readable if its first byte is.
    let (word, page_size) =
        unsafe { (start.cast::<usize>().read_volatile(), libc::sysconf(libc::_SC_PAGESIZE)) };
    let page = word & !(page_size as usize - 1);
    // SAFETY: the call touches no memory but its one-byte answer.
    if unsafe { libc::mincore(page as *mut c_void, 1, &mut 0) } != 0 {
        return false;
    }
    let bytes = word.to_ne_bytes();
    let mut name = bytes.iter().take_while(|&&byte| byte != 0).peekable();
    if name.peek().is_none() || !name.all(u8::is_ascii_graphic) {
        return true;
    }
    let places = (word..).take_while(|&place| sys::memory::is_readable(place));
    // SAFETY: each byte is readable, and reading stops where a string would have ended.
    let target = places.map(|place| unsafe { (place as *const u8).read_volatile() });
    target.skip_while(|&byte| Address::is_scheme_byte(byte)).take(3).eq(*b"://")
}

fn prefers_ipv6(domain: &Domain) -> bool {
    let source = domain.source().and_then(Address::ip);
    domain.addr_format() == FI_SOCKADDR_IN6 || source.is_some_and(|source| source.is_ipv6())
}

fn as_peer(domain: &Domain, mut address: Address) -> Result<Address> {
    // A link-local name comes with its own host's number for the interface.
    if let (Address::Ip(SocketAddr::V6(peer)), Some(SocketAddr::V6(own))) =
        (&mut address, domain.source().and_then(Address::ip))
        && peer.ip().is_unicast_link_local()
        && own.scope_id() != 0
    {
        peer.set_scope_id(own.scope_id());
    }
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

/// A node and a service, each of which may start a range. A string address is taken apart, so that
/// a range of nodes does not count through its port.
pub fn range_start<'a>(
    domain: &Domain,
    node: Option<&'a str>,
    service: Option<&'a str>,
) -> IpName<'a> {
    let split = IpName::new(node, service).ok().filter(|_| domain.provider() != Provider::Shm);
    split.unwrap_or(IpName { node, service, ..IpName::default() })
}

/// The peer that a node and a service name, as `fi_getinfo` would understand them.
pub fn resolve(domain: &Domain, name: IpName) -> Result<Address> {
    let address = match domain.provider() {
        Provider::Shm => shm_site::address(name.node, name.service).map_err(|it| it.to_string()),
        _ if name.node.is_some_and(|node| node.contains("://")) => {
            Err("it is no IPv4 or IPv6 address".into())
        }
        _ => resolve_ip(domain, name).map(Address::Ip),
    };
    let address = address.map_err(|cause| {
        let (node, service) = (name.node.unwrap_or_default(), name.service.unwrap_or_default());
        log!(Warn, domain.provider(), Av, "cannot resolve {node:?}, service {service:?}: {cause}");
        Error::ADDRNOTAVAIL
    })?;
    as_peer(domain, address)
}

fn resolve_ip(domain: &Domain, name: IpName) -> Result<SocketAddr, String> {
    let found = sys::resolve::resolve(name, false).map_err(|error| error.to_string())?;
    let preferred = found.iter().find(|socket| socket.is_ipv6() == prefers_ipv6(domain));
    // A name that gives a family means it.
    let takes_either = name.family != Family::Either
        || !matches!(domain.addr_format(), FI_SOCKADDR_IN | FI_SOCKADDR_IN6);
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
