//! The one shm domain, and how a node and a service name an endpoint in it.

use super::{End, Refusal, Request, Site};
use crate::abi::names::ADDRESS_FORMATS;
use crate::abi::{FI_ADDR_STR, FI_FORMAT_UNSPEC};
use crate::address::Address;
use crate::error::{Error, Result};

/// As a source address, this asks the endpoint to choose a unique name.
const UNNAMED: &[u8] = b"fi_shm://\0";

pub(super) fn is_unnamed(bytes: &[u8]) -> bool {
    bytes.starts_with(UNNAMED) || Some(bytes) == UNNAMED.strip_suffix(b"\0")
}

/// Whether an endpoint with this source takes a unique name if another has this one. That is what
/// the scheme `fi_shm` asks for, unless the name is one that the library chose.
pub fn is_preference(source: &[u8]) -> bool {
    source.starts_with(b"fi_shm://") && matches!(Address::from_bytes(source), Ok(Address::Name(_)))
}

/// The shm endpoint that a node and a service name.
pub fn address(node: Option<&str>, service: Option<&str>) -> Result<Address> {
    match (node, service) {
        (Some(node), _) if node.contains("://") => Address::parse(node).and_then(only_shm),
        (Some(node), Some(service)) => Address::shm(&format!("{node}:{service}")),
        (node, service) => Address::shm(node.or(service).unwrap_or_default()),
    }
}

fn only_shm(address: Address) -> Result<Address> {
    if address.ip().is_none() { Ok(address) } else { Err(Error::INVAL) }
}

fn end(request: &Request, end: End) -> Result<Option<Address>> {
    let (node, service) = (request.node.as_deref(), request.service.as_deref());
    if request.named_end() != Some(end) {
        let hints = &request.hints;
        let hinted = if end == End::Source { hints.source() } else { hints.destination() };
        return hinted?.map(only_shm).transpose();
    }
    // Every process on the host may give the same host name as its source.
    let names_a_host = |node: &str| !node.contains("://") || is_unnamed(node.as_bytes());
    if end == End::Source && service.is_none() && node.is_some_and(names_a_host) {
        return Ok(None);
    }
    address(node, service).map(Some)
}

/// A name that the program insists on has the scheme `fi_ns`.
fn source_bytes(request: &Request, source: &Address) -> Vec<u8> {
    let given = match request.named_end() {
        Some(End::Source) => request.node.as_deref().unwrap_or_default().as_bytes(),
        _ => &request.hints.src_addr,
    };
    match source {
        Address::Name(name) if !is_preference(given) => format!("fi_ns://{name}\0").into(),
        _ => source.to_bytes().to_vec(),
    }
}

pub(super) fn site(request: &Request) -> Result<Site, Refusal> {
    let asked = request.hints.addr_format;
    if !matches!(asked, FI_FORMAT_UNSPEC | FI_ADDR_STR) {
        return Err(Refusal::value("addr_format", &ADDRESS_FORMATS, asked, FI_ADDR_STR));
    }
    let named = |which, field: &str| {
        end(request, which).map_err(|_| Refusal(format!("the {field} is no shm name")))
    };
    let source = named(End::Source, "source")?;
    let destination = named(End::Destination, "destination")?;
    Ok(Site {
        fabric: "shm".into(),
        domain: "shm".into(),
        addr_format: FI_ADDR_STR,
        src_addr: source.map_or_else(|| UNNAMED.into(), |source| source_bytes(request, &source)),
        dest_addr: destination.map(|address| address.to_bytes().to_vec()).unwrap_or_default(),
        is_up: true,
        nic: None,
    })
}
