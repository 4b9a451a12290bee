//! Endpoint addresses, and their C and wire forms.
#![forbid(unsafe_code)]

mod ip_name;

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};
use std::sync::Arc;

use arrayvec::ArrayVec;
use sha2::{Digest, Sha256};

pub use self::ip_name::{Family, IpName};
use crate::error::{Error, Result};
use crate::limits::ADDRESS_SIZE;

pub const SOCKADDR_IN_SIZE: usize = 16;
pub const SOCKADDR_IN6_SIZE: usize = 28;
const SHM_SCHEME: &str = "fi_shm://";
const TOKEN_DIGITS: usize = 16;
/// The longest shm name that is kept whole.
const NAME_SIZE: usize = ADDRESS_SIZE - SHM_SCHEME.len() - 1;

pub type AddressBytes = ArrayVec<u8, ADDRESS_SIZE>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Address {
    Ip(SocketAddr),
    /// A shm name that the library chose. They all have one length, as both MPIs assume, and
    /// take no heap memory in an address vector.
    Token(u64),
    /// A shm name that the program chose, without its scheme.
    Name(Arc<str>),
}

impl Address {
    /// The shm address `fi_shm://NAME`.
    pub fn shm(name: &str) -> Result<Self> {
        let is_token_digit = |digit: u8| matches!(digit, b'0'..=b'9' | b'a'..=b'f');
        if name.len() == TOKEN_DIGITS && name.bytes().all(is_token_digit) {
            return u64::from_str_radix(name, 16).map(Self::Token).or(Err(Error::INVAL));
        }
        if name.is_empty() || name.contains(char::is_control) {
            return Err(Error::INVAL);
        }
        Ok(Self::Name(if name.len() > NAME_SIZE { shortened(name).into() } else { name.into() }))
    }

    /// Reads a string address in which no name needs looking up. A shm name may have any scheme
    /// that is not another format's, or none.
    pub fn parse(text: &str) -> Result<Self> {
        let (scheme, name) = text.split_once("://").unwrap_or(("", text));
        if Family::of_scheme(scheme).is_some() {
            let socket = IpName::parse(text)?.numeric().ok_or(Error::INVAL)?;
            // By way of the bytes, which drop a scope that means nothing.
            return Self::from_bytes(&Self::Ip(socket).to_bytes());
        }
        let is_foreign = scheme.starts_with("fi_sockaddr") || scheme.starts_with("fi_addr_");
        if is_foreign || !scheme.bytes().all(Self::is_scheme_byte) {
            return Err(Error::INVAL);
        }
        Self::shm(name)
    }

    pub fn is_scheme_byte(byte: u8) -> bool {
        byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte)
    }

    /// The size of the `sockaddr` that starts with these two bytes, if its family is supported.
    pub fn sockaddr_size(family: [u8; 2]) -> Option<usize> {
        match i32::from(u16::from_ne_bytes(family)) {
            libc::AF_INET => Some(SOCKADDR_IN_SIZE),
            libc::AF_INET6 => Some(SOCKADDR_IN6_SIZE),
            _ => None,
        }
    }

    /// Reads a `sockaddr_in`, a `sockaddr_in6` or a string. Bytes after the address are ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        fn field<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N]> {
            let field = bytes.get(at..).and_then(<[u8]>::first_chunk);
            field.copied().ok_or(Error::INVAL)
        }
        let Some(size) = Self::sockaddr_size(field(bytes, 0)?) else {
            let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
            return Self::parse(str::from_utf8(text).or(Err(Error::INVAL))?);
        };
        let bytes = bytes.get(..size).ok_or(Error::INVAL)?;
        let port = u16::from_be_bytes(field(bytes, 2)?);
        if size == SOCKADDR_IN_SIZE {
            let ip = Ipv4Addr::from(field::<4>(bytes, 4)?);
            return Ok(Self::Ip(SocketAddrV4::new(ip, port).into()));
        }
        let ip = Ipv6Addr::from(field::<16>(bytes, 8)?);
        // A scope means something only for a link-local address; elsewhere it would split one peer in two.
        let scope = u32::from_ne_bytes(field(bytes, 24)?);
        let scope = if ip.is_unicast_link_local() { scope } else { 0 };
        Ok(Self::Ip(SocketAddrV6::new(ip, port, 0, scope).into()))
    }

    /// The form that `fi_getname` gives: a `sockaddr`, or a string with its terminator.
    pub fn to_bytes(&self) -> AddressBytes {
        let mut bytes = AddressBytes::new();
        match self {
            Self::Ip(SocketAddr::V4(socket)) => {
                bytes.extend((libc::AF_INET as u16).to_ne_bytes());
                bytes.extend(socket.port().to_be_bytes());
                bytes.extend(socket.ip().octets());
                bytes.extend([0; 8]);
            }
            Self::Ip(SocketAddr::V6(socket)) => {
                bytes.extend((libc::AF_INET6 as u16).to_ne_bytes());
                bytes.extend(socket.port().to_be_bytes());
                bytes.extend([0; 4]);
                bytes.extend(socket.ip().octets());
                bytes.extend(socket.scope_id().to_ne_bytes());
            }
            Self::Token(_) | Self::Name(_) => bytes.extend(self.to_string().bytes().chain([0])),
        }
        bytes
    }

    /// Puts an interface's address in place of a wildcard, as peers must be able to dial a name.
    pub fn named_by(self, interface: Option<SocketAddr>) -> Self {
        match (self.ip(), interface) {
            (Some(any), Some(mut name)) if any.ip().is_unspecified() => {
                name.set_port(any.port());
                Self::Ip(name)
            }
            _ => self,
        }
    }

    /// A link-local address holds an interface number, and a peer's numbers are not ours.
    pub fn in_scope_of(mut self, ours: SocketAddr) -> Self {
        if let (Self::Ip(SocketAddr::V6(theirs)), SocketAddr::V6(ours)) = (&mut self, ours)
            && theirs.scope_id() != 0
        {
            theirs.set_scope_id(ours.scope_id());
        }
        self
    }

    pub fn ip(&self) -> Option<SocketAddr> {
        match self {
            Self::Ip(socket) => Some(*socket),
            Self::Token(_) | Self::Name(_) => None,
        }
    }
}

/// The start of a long name and a digest of all of it, so that every process comes to the same.
fn shortened(name: &str) -> String {
    let digest = Sha256::digest(name);
    let digits: String = digest[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    let room = NAME_SIZE - digits.len() - 1;
    let start = (0..=room).rev().find_map(|end| name.get(..end)).unwrap_or_default();
    format!("{start}~{digits}")
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(SocketAddr::V4(socket)) => write!(f, "fi_sockaddr_in://{socket}"),
            Self::Ip(SocketAddr::V6(socket)) => write!(f, "fi_sockaddr_in6://{socket}"),
            Self::Token(token) => write!(f, "{SHM_SCHEME}{token:0TOKEN_DIGITS$x}"),
            Self::Name(name) => write!(f, "{SHM_SCHEME}{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_both_forms() {
        for text in [
            "fi_sockaddr_in://127.0.0.1:47592",
            "fi_sockaddr_in6://[::1]:9",
            "fi_sockaddr_in6://[fe80::1%3]:9",
            "fi_shm://00000000000000ff",
            "fi_shm://server:7",
        ] {
            let address = Address::parse(text).unwrap();
            assert_eq!(address.to_string(), text);
            assert_eq!(Address::from_bytes(&address.to_bytes()), Ok(address));
        }
    }

    #[test]
    fn a_scope_on_a_global_address_does_not_make_another_peer() {
        let [scoped, plain] =
            ["fi_sockaddr_in6://[2001:db8::1%3]:9", "fi_sockaddr_in6://[2001:db8::1]:9"];
        assert_eq!(Address::parse(scoped).unwrap(), Address::parse(plain).unwrap());
    }

    #[test]
    fn short_and_malformed_addresses_are_refused() {
        let whole = Address::parse("fi_sockaddr_in://127.0.0.1:1").unwrap().to_bytes();
        assert_eq!(Address::from_bytes(&whole[..15]), Err(Error::INVAL));
        for text in [
            "",
            "\x01",
            "a b://x",
            "fi_addr_efa://[::1]:1:2",
            "fi_sockaddr_ib://[::1]:1:2:3",
            "fi_sockaddr_in://[::1]:1",
            "fi_sockaddr_in://127.0.0.1:65536",
            "fi_sockaddr_in6://::1:9",
            "fi_sockaddr_in6://[::1",
            "fi_sockaddr_in6://[::1]9",
        ] {
            assert_eq!(Address::parse(text), Err(Error::INVAL), "{text}");
        }
    }

    #[test]
    fn long_names_stay_apart_and_survive_both_forms() {
        let long = |end| Address::shm(&format!("{}{end}", "é".repeat(100))).unwrap();
        assert_ne!(long(1), long(2));
        assert_eq!(Address::from_bytes(&long(1).to_bytes()), Ok(long(1)));
    }
}
