//! An IP endpoint as a program names it in text, before any name is looked up.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Family {
    #[default]
    Either,
    V4,
    V6,
}

impl Family {
    /// The family that the scheme of a string address stands for.
    pub fn of_scheme(scheme: &str) -> Option<Self> {
        match &*scheme.to_ascii_lowercase() {
            "fi_sockaddr" | "fi_sockaddr_ip" => Some(Self::Either),
            "fi_sockaddr_in" => Some(Self::V4),
            "fi_sockaddr_in6" => Some(Self::V6),
            _ => None,
        }
    }

    pub fn admits(self, address: &SocketAddr) -> bool {
        self != if address.is_ipv4() { Self::V6 } else { Self::V4 }
    }

    /// Its wildcard addresses, IPv4 first.
    pub fn wildcards(self, port: u16) -> impl Iterator<Item = SocketAddr> {
        let both = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()];
        both.into_iter().map(move |ip| (ip, port).into()).filter(move |any| self.admits(any))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpName<'a> {
    pub family: Family,
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
}

impl<'a> IpName<'a> {
    /// The node may be a string address, whose own service comes first.
    pub fn new(node: Option<&'a str>, service: Option<&'a str>) -> Result<Self> {
        match node.filter(|node| node.contains("://") || Family::of_scheme(node).is_some()) {
            Some(text) => {
                Self::parse(text).map(|name| Self { service: name.service.or(service), ..name })
            }
            None => Ok(Self { family: Family::Either, node, service }),
        }
    }

    /// Reads `format[://[node][:[service]][/field]...[?query]]`. No field or key means anything.
    pub fn parse(text: &'a str) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").unwrap_or((text, ""));
        let family = Family::of_scheme(scheme).ok_or(Error::INVAL)?;
        let place = rest.split(['/', '?']).next().unwrap_or_default();
        let (node, service) = match place.strip_prefix('[').map(|rest| rest.split_once(']')) {
            Some(Some((node, ""))) => (node, ""),
            Some(Some((node, rest))) => (node, rest.strip_prefix(':').ok_or(Error::INVAL)?),
            Some(None) => return Err(Error::INVAL),
            None => place.split_once(':').unwrap_or((place, "")),
        };
        // An IPv6 address without brackets could end in a port or not.
        if service.contains(':') {
            return Err(Error::INVAL);
        }
        let given = |part: &'a str| Some(part).filter(|part| !part.is_empty());
        Ok(Self { family, node: given(node), service: given(service) })
    }

    /// The address, if both parts are numbers. An absent part is a wildcard.
    pub fn numeric(&self) -> Option<SocketAddr> {
        let port = self.service.map_or(Ok(0), str::parse).ok()?;
        let address = match self.node {
            None => self.family.wildcards(port).next()?,
            Some(node) if node.contains(':') => format!("[{node}]:{port}").parse().ok()?,
            Some(node) => (node.parse::<Ipv4Addr>().ok()?, port).into(),
        };
        self.family.admits(&address).then_some(address)
    }
}
