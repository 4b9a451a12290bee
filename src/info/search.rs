//! Puts one request to every offer.

use std::cell::LazyCell;

use hashbrown::HashMap;

use super::names::Selection;
use super::offer::{Domains, Offer, offers};
use super::{Info, Refusal, Request, Site, aliases, ip_sites, matching, shm_site, verbs_sites};
use crate::abi::names::ADDRESS_FORMATS;
use crate::abi::{FI_EP_MSG, FI_PROTO_SOCK_TCP, FI_PROTO_XNET};
use crate::config::settings::ADDR_FORMAT;
use crate::provider::Provider;
use crate::sys::nic::Nic;

#[derive(Default)]
pub struct Findings {
    pub answers: Vec<Info>,
    pub refusals: Vec<(Provider, Refusal)>,
}

/// Only the offers whose names `is_asked` accepts take part.
pub fn search(
    request: &Request,
    selection: &Selection,
    is_asked: impl Fn(&str) -> bool,
) -> Findings {
    // Names are resolved, and interfaces listed, once and only if some offer gets that far.
    let mut interfaces = HashMap::new();
    let devices = LazyCell::new(|| verbs_sites::sites(request));
    let mut findings = Findings::default();
    for offer in named_offers(request, selection).iter().filter(|it| is_asked(it.name)) {
        let answers = selection.admits(offer.name).and_then(|()| {
            let answer = answer(offer, request)?;
            let sites = match offer.domains {
                Domains::EveryInterface | Domains::BestInterface => {
                    let choice = aliases::interface_setting(offer.name);
                    let sites = interfaces.entry(choice.variable);
                    sites.or_insert_with(|| ip_sites::sites(request, choice)).clone()?
                }
                Domains::EveryDevice => devices.clone()?,
                Domains::Host => vec![shm_site::site(request)?],
            };
            let sites = match offer.domains {
                Domains::BestInterface => best_sites(sites, &request.hints)?,
                _ => wanted_sites(sites, &request.hints)?,
            };
            Ok(place(&answer, sites))
        });
        match answers.map_err(|refusal| (offer.provider, refusal)) {
            Ok(answers) => findings.answers.extend(answers),
            Err(refusal) if findings.refusals.contains(&refusal) => {}
            Err(refusal) => findings.refusals.push(refusal),
        }
    }
    if request.insists_on_rx_cq_data() {
        findings.answers.truncate(1);
    }
    findings
}

/// An `Info` is large. This and the other steps keep theirs out of the frames under the resolver.
#[inline(never)]
fn answer(offer: &Offer, request: &Request) -> Result<Box<Info>, Refusal> {
    let mut answer = Box::new(matching::answer(&offer.best_for(request)?, request)?);
    answer.prov_name = Some(offer.name.into());
    aliases::apply_defaults(offer.name, &request.hints, &mut answer);
    Ok(answer)
}

#[inline(never)]
fn named_offers(request: &Request, selection: &Selection) -> Vec<Offer> {
    let mut named = offers();
    // libfabric has this second name for the protocol of connected endpoints over tcp.
    for endpoint in named.iter_mut().map(|offer| &mut offer.best.ep) {
        if (endpoint.r#type, endpoint.protocol, request.hints.ep.protocol)
            == (FI_EP_MSG, FI_PROTO_XNET, FI_PROTO_SOCK_TCP)
        {
            endpoint.protocol = FI_PROTO_SOCK_TCP;
        }
    }
    named.extend(aliases::offers(&named, request, selection));
    named
}

fn wanted_sites(sites: Vec<Site>, hints: &Info) -> Result<Vec<Site>, Refusal> {
    let sites = wanted_sites_anywhere(sites, hints)?;
    named(sites, "domain_attr.name", &hints.domain_name, |site| site.domain.clone())
}

/// Whatever their domain.
fn wanted_sites_anywhere(sites: Vec<Site>, hints: &Info) -> Result<Vec<Site>, Refusal> {
    let format = |site: &Site| ADDRESS_FORMATS.value(site.addr_format).to_string();
    let sites = named(sites, ADDR_FORMAT.variable, &ADDR_FORMAT.get(), format)?;
    named(sites, "fabric_attr.name", &hints.fabric_name, |site| site.fabric.clone())
}

/// The best interface, with each of the host's fastest RDMA devices if it has any.
#[inline(never)]
fn best_sites(sites: Vec<Site>, hints: &Info) -> Result<Vec<Site>, Refusal> {
    let mut refusal = None;
    let interface = wanted_sites(sites.clone(), hints).or_else(|first| {
        // The domain that it names may be a device.
        refusal = Some(first.clone());
        wanted_sites_anywhere(sites, hints).or(Err(first))
    })?;
    let Some(best) = interface.into_iter().next() else { return Ok(Vec::new()) };
    let mut found = verbs_sites::beside(&best);
    match (&hints.domain_name, refusal) {
        (Some(name), Some(refusal)) => {
            found.retain(|site| site.domain.eq_ignore_ascii_case(name));
            return if found.is_empty() { Err(refusal) } else { Ok(found) };
        }
        (Some(_), None) => {
            found.truncate(1);
            found.iter_mut().for_each(|site| site.domain.clone_from(&best.domain));
        }
        (None, _) => {}
    }
    if found.is_empty() {
        found.push(Site { nic: Nic::read("net", &best.domain, best.is_up), ..best });
    }
    Ok(found)
}

fn named(
    sites: Vec<Site>,
    field: &str,
    asked: &Option<String>,
    name: fn(&Site) -> String,
) -> Result<Vec<Site>, Refusal> {
    let Some(asked) = asked else { return Ok(sites) };
    let (kept, others): (Vec<_>, Vec<_>) =
        sites.into_iter().partition(|site| name(site).eq_ignore_ascii_case(asked));
    if !kept.is_empty() {
        return Ok(kept);
    }
    let offered: std::collections::BTreeSet<_> = others.iter().map(name).collect();
    Err(Refusal::differs(field, asked, Vec::from_iter(offered).join(", ")))
}

#[inline(never)]
fn place(answer: &Info, sites: Vec<Site>) -> Vec<Info> {
    let at = |site: Site| Info {
        // MPICH spreads ranks over every card that it is told of, so tcp's interfaces name none.
        nic: site.nic,
        addr_format: site.addr_format,
        src_addr: site.src_addr,
        dest_addr: site.dest_addr,
        fabric_name: Some(site.fabric),
        domain_name: Some(site.domain),
        ..answer.clone()
    };
    sites.into_iter().map(at).collect()
}
