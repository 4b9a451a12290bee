//! Which network interfaces can serve a request, best first.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::ranking::{rails, rank};
use super::{End, Info, Refusal, Request, Site, aliases};
use crate::abi::names::ADDRESS_FORMATS;
use crate::abi::*;
use crate::address::{Address, Family, IpName};
use crate::config::alert::alert_once;
use crate::config::setting::Setting;
use crate::config::value::NameFilter;
use crate::link::fallback;
use crate::sys::interfaces::{self, Interface, listing};
use crate::sys::nic;
use crate::sys::resolve::resolve;

/// `choice` is the variable that lists the interfaces to use.
pub(super) fn sites(
    request: &Request,
    choice: &Setting<Option<String>>,
) -> Result<Vec<Site>, Refusal> {
    let ends = Ends::of(request)?;
    let is_named = request.hints.domain_name.is_some() || request.hints.fabric_name.is_some();
    let (host, default_routes) = this_host(choice)?;
    let mut sites = host.sites(&ends, is_named)?;
    if !ends.destinations.is_empty() {
        return Ok(sites);
    }
    if ends.is_source_given {
        sites.iter_mut().for_each(|site| keep_wildcard(site, &ends.sources));
    } else if !is_named && host.chosen.names().is_empty() {
        sites.iter_mut().take(1).for_each(|best| add_fallback(best, &host, &default_routes));
    }
    Ok(sites)
}

/// Nobody has chosen the fastest interface, so some peers may be out of its reach.
fn add_fallback(site: &mut Site, host: &Host, default_routes: &[String]) {
    let routed = default_routes.iter().find_map(|device| {
        host.interfaces.iter().find(|at| at.device() == device && at.address.is_ipv4())
    });
    if let Some(at) = routed.filter(|at| at.has_carrier && at.name != site.domain)
        && let IpAddr::V4(spare) = at.address.ip()
    {
        fallback::write(&mut site.src_addr, spare);
    }
}

/// A server that asks for every address gets that. The site still names one interface.
fn keep_wildcard(site: &mut Site, sources: &[SocketAddr]) {
    let is_it =
        |any: &&SocketAddr| any.ip().is_unspecified() && format_of(**any) == site.addr_format;
    if let Some(&any) = sources.iter().find(is_it) {
        site.src_addr = Address::Ip(any).to_bytes().to_vec();
    }
}

/// Where peers reach a domain: at its source or, if that is a wildcard, at its interface.
pub fn domain_address(info: &Info) -> crate::error::Result<Option<Address>> {
    let source = info.source()?;
    let Some(any) = source.as_ref().and_then(Address::ip).filter(|at| at.ip().is_unspecified())
    else {
        return Ok(source);
    };
    let is = |name: &Option<String>, own: &str| name.as_deref() == Some(own);
    let choice = aliases::interface_setting(info.prov_name.as_deref().unwrap_or_default());
    let best = this_host(choice).ok().and_then(|(host, _)| {
        let candidates = host.any(&[any]).ok()?.into_iter();
        let best = candidates.min_by_key(|(at, _)| {
            (!is(&info.domain_name, &at.name), !is(&info.fabric_name, &at.subnet()))
        });
        best.map(|(_, address)| Address::Ip(address))
    });
    Ok(best.or(source))
}

/// See `LinkChoice::rails`.
pub fn domain_rails(info: &Info) -> Option<Vec<Interface>> {
    let own = domain_address(info).ok()??.ip().filter(|own| !own.ip().is_loopback())?;
    let choice = aliases::interface_setting(info.prov_name.as_deref().unwrap_or_default());
    let (host, default_routes) = this_host(choice).ok()?;
    let is_chosen = |at: &&Interface| host.chosen.admits_by(|name| at.goes_by(name));
    let chosen: Vec<_> = host.interfaces.iter().filter(is_chosen).collect();
    Some(rails(own.ip(), &chosen, &default_routes, nic::speed_of))
}

/// With the devices that hold a default route.
fn this_host(choice: &Setting<Option<String>>) -> Result<(Host<'static>, Vec<String>), Refusal> {
    let mut interfaces = interfaces::list()
        .map_err(|error| Refusal(format!("cannot list the network interfaces: {error}")))?;
    let mut default_routes = Vec::new();
    if interfaces.iter().any(|interface| !interface.is_loopback) {
        default_routes = interfaces::default_routes();
        rank(&mut interfaces, &default_routes, nic::speed_of);
    }
    let (chosen, variable) = (NameFilter::new(choice.get().as_deref()), choice.variable);
    Ok((Host { interfaces, chosen, variable, source_for: &interfaces::source_for }, default_routes))
}

/// The addresses that each end may have. A wildcard source gives only a family and a port.
pub(super) struct Ends {
    pub sources: Vec<SocketAddr>,
    pub destinations: Vec<SocketAddr>,
    /// Whether the sources are the program's, not the wildcards that stand for no choice.
    pub is_source_given: bool,
}

impl Ends {
    pub fn of(request: &Request) -> Result<Self, Refusal> {
        let format = request.hints.addr_format;
        let refusal = |offered| Refusal::value("addr_format", &ADDRESS_FORMATS, format, offered);
        let is_open = matches!(format, FI_FORMAT_UNSPEC | FI_SOCKADDR | FI_SOCKADDR_IP);
        if !is_open && !matches!(format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6) {
            return Err(refusal(FI_SOCKADDR_IP));
        }
        let in_format = |mut addresses: Vec<SocketAddr>| {
            let first = addresses.first().map(|&address| format_of(address));
            addresses.retain(|&address| is_open || format_of(address) == format);
            first
                .filter(|_| addresses.is_empty())
                .map_or(Ok(addresses), |other| Err(refusal(other)))
        };
        let (family, mut sources) = end(request, End::Source)?;
        let (other_family, destinations) = end(request, End::Destination)?;
        let is_source_given = !sources.is_empty();
        if !is_source_given {
            sources.extend(family.wildcards(0).filter(|any| other_family.admits(any)));
        }
        let (sources, destinations) = (in_format(sources)?, in_format(destinations)?);
        Ok(Self { sources, destinations, is_source_given })
    }
}

/// A string address may give a family and nothing else.
fn end(request: &Request, end: End) -> Result<(Family, Vec<SocketAddr>), Refusal> {
    let not_ip = |what: &str| Refusal(format!("{what} is not an IPv4 or IPv6 address"));
    let (bytes, field) = match end {
        End::Source => (&request.hints.src_addr, "src_addr"),
        End::Destination => (&request.hints.dest_addr, "dest_addr"),
    };
    let text = bytes.split(|&byte| byte == 0).next().and_then(|text| str::from_utf8(text).ok());
    let name = if request.named_end() == Some(end) {
        let node = request.node.as_deref();
        IpName::new(node, request.service.as_deref())
            .map_err(|_| not_ip(node.unwrap_or_default()))?
    } else if let Some(name) = text.and_then(|text| IpName::parse(text).ok()) {
        name
    } else if bytes.is_empty() {
        IpName::default()
    } else {
        let address = Address::from_bytes(bytes).ok().and_then(|address| address.ip());
        return Ok((Family::Either, vec![address.ok_or_else(|| not_ip(field))?]));
    };
    if name.node.is_none() && name.service.is_none() {
        return Ok((name.family, vec![]));
    }
    let found = resolve(name, request.flags & FI_NUMERICHOST != 0).map_err(|error| {
        let (node, service) = (name.node.unwrap_or_default(), name.service.unwrap_or_default());
        Refusal(format!("cannot resolve node {node:?}, service {service:?}: {error}"))
    })?;
    Ok(match (name.node, end, found.first()) {
        (None, End::Source, Some(at)) => (name.family, name.family.wildcards(at.port()).collect()),
        _ => (name.family, found),
    })
}

fn format_of(address: SocketAddr) -> u32 {
    if address.is_ipv4() { FI_SOCKADDR_IN } else { FI_SOCKADDR_IN6 }
}

pub(super) struct Host<'a> {
    /// Best first.
    pub interfaces: Vec<Interface>,
    pub chosen: NameFilter,
    /// The one that `chosen` comes from.
    pub variable: &'static str,
    pub source_for: &'a dyn Fn(SocketAddr) -> io::Result<IpAddr>,
}

impl Host<'_> {
    /// `is_domain_named` says that the hints will pick an interface, routed or not.
    pub fn sites(&self, ends: &Ends, is_domain_named: bool) -> Result<Vec<Site>, Refusal> {
        let is_source_open = ends.sources.iter().any(|source| source.ip().is_unspecified());
        let candidates =
            if is_source_open { self.any(&ends.sources) } else { self.owners(&ends.sources) }?;
        if ends.destinations.is_empty() {
            return Ok(candidates.into_iter().map(|(at, source)| site(at, source, None)).collect());
        }
        let follows_route = is_source_open && !is_domain_named && self.chosen.names().is_empty();
        let (mut sites, mut fault) = (Vec::new(), String::new());
        for &destination in &ends.destinations {
            let routed = (self.source_for)(destination);
            let is_local = self.owner(destination.ip()).is_some();
            let mut usable: Vec<_> = candidates.iter().collect();
            usable.retain(|(at, source)| {
                let is_routed = routed.as_ref().is_ok_and(|&routed| routed == source.ip());
                let could_reach = routed.is_ok() && (is_local || !at.is_loopback);
                source.is_ipv4() == destination.is_ipv4()
                    && (is_routed || could_reach && !follows_route)
            });
            usable.sort_by_key(|(_, source)| routed.as_ref().ok() != Some(&source.ip()));
            sites.extend(usable.iter().map(|&&(at, source)| site(at, source, Some(destination))));
            fault = match routed {
                Ok(_) => {
                    let names = listing(candidates.iter().map(|&(at, _)| at));
                    format!("{} cannot be reached from {names}", destination.ip())
                }
                Err(error) => format!("no route to {}: {error}", destination.ip()),
            };
        }
        if sites.is_empty() { Err(Refusal(fault)) } else { Ok(sites) }
    }

    /// Every chosen interface, with the port of the wildcard of its family.
    fn any(&self, wildcards: &[SocketAddr]) -> Result<Vec<(&Interface, SocketAddr)>, Refusal> {
        let mut chosen: Vec<_> = self.interfaces.iter().collect();
        chosen.retain(|at| self.chosen.admits_by(|name| at.goes_by(name)));
        if chosen.is_empty() && !self.chosen.names().is_empty() {
            let refusal =
                self.missing(format!("{}={} leaves no interface", self.variable, self.chosen));
            alert_once(&refusal.0);
            return Err(refusal);
        }
        chosen.sort_by_key(|at| self.chosen.names().iter().position(|name| at.goes_by(name)));
        let with_port = |at: &Interface| {
            let wildcard = wildcards.iter().find(|any| any.is_ipv4() == at.address.is_ipv4())?;
            let mut address = at.address;
            address.set_port(wildcard.port());
            Some(address)
        };
        let found: Vec<_> =
            chosen.into_iter().filter_map(|at| Some((at, with_port(at)?))).collect();
        if found.is_empty() {
            return Err(self.missing("no usable interface has an address of this format".into()));
        }
        Ok(found)
    }

    /// An address that the program gives outright is its own choice of interface.
    fn owners(&self, sources: &[SocketAddr]) -> Result<Vec<(&Interface, SocketAddr)>, Refusal> {
        let owned = sources.iter().filter_map(|&source| Some((self.owner(source.ip())?, source)));
        match (owned.collect::<Vec<_>>(), sources) {
            (found, [first, ..]) if found.is_empty() => {
                Err(self.missing(format!("no interface has the source address {}", first.ip())))
            }
            (found, _) => Ok(found),
        }
    }

    fn owner(&self, ip: IpAddr) -> Option<&Interface> {
        // All of 127/8 is local, and host names often resolve to 127.0.1.1.
        let ip = if ip.is_ipv4() && ip.is_loopback() { Ipv4Addr::LOCALHOST.into() } else { ip };
        self.interfaces.iter().find(|interface| interface.address.ip() == ip)
    }

    fn missing(&self, what: String) -> Refusal {
        Refusal(format!("{what}; those that are up: {}", listing(self.interfaces.iter())))
    }
}

fn site(interface: &Interface, source: SocketAddr, destination: Option<SocketAddr>) -> Site {
    let bytes = |address| Address::Ip(address).to_bytes().to_vec();
    Site {
        fabric: interface.subnet(),
        domain: interface.name.clone(),
        addr_format: format_of(source),
        src_addr: bytes(source),
        dest_addr: destination.map(bytes).unwrap_or_default(),
        is_up: interface.has_carrier,
        nic: None,
    }
}
