//! Puts one request to every offer.

use std::cell::LazyCell;

use super::names::Selection;
use super::offer::{Domains, Offer, offers};
use super::{Info, Refusal, Request, Site, ip_sites, matching, shm_site, verbs_sites};
use crate::abi::{FI_EP_MSG, FI_EP_RDM, FI_PROTO_RXM, FI_PROTO_SOCK_TCP, FI_PROTO_XNET};
use crate::provider::Provider;
use crate::sys::nic::Nic;

#[derive(Default)]
pub struct Findings {
    pub answers: Vec<Info>,
    pub refusals: Vec<(Provider, Refusal)>,
}

pub fn search(
    request: &Request,
    selection: &Selection,
    is_asked: impl Fn(Provider) -> bool,
) -> Findings {
    // Names are resolved, and interfaces listed, once and only if some offer gets that far.
    let interfaces = LazyCell::new(|| ip_sites::sites(request));
    let devices = LazyCell::new(|| verbs_sites::sites(request));
    let mut findings = Findings::default();
    for &(name, ref offer) in
        named_offers(request, selection).iter().filter(|(_, it)| is_asked(it.provider))
    {
        let answers = selection.admits(name).and_then(|()| {
            let answer = answer(name, offer, request)?;
            let sites = match offer.domains {
                Domains::EveryInterface | Domains::BestInterface => interfaces.clone()?,
                Domains::EveryDevice => devices.clone()?,
                Domains::Host => vec![shm_site::site(request)?],
            };
            Ok(place(&answer, offer.domains, hinted_sites(sites, &request.hints)?))
        });
        match answers {
            Ok(answers) => findings.answers.extend(answers),
            Err(refusal) => findings.refusals.push((offer.provider, refusal)),
        }
    }
    findings.refusals.dedup();
    findings
}

/// An `Info` is large. This and the other steps keep theirs out of the frames under the resolver.
#[inline(never)]
fn answer(name: &str, offer: &Offer, request: &Request) -> Result<Box<Info>, Refusal> {
    let answer = matching::answer(&offer.best_for(request)?, request)?;
    Ok(Box::new(Info { prov_name: Some(name.into()), ..answer }))
}

/// Each offer under its provider's name and, where that is asked for, its layered name too.
#[inline(never)]
fn named_offers(request: &Request, selection: &Selection) -> Vec<(&'static str, Offer)> {
    let wants_layer = selection.asks_for("ofi_rxm") || request.hints.ep.protocol == FI_PROTO_RXM;
    let mut named = Vec::new();
    for mut offer in offers() {
        // libfabric has this second name for the protocol of connected endpoints over tcp.
        let endpoint = &mut offer.best.ep;
        if (endpoint.r#type, endpoint.protocol, request.hints.ep.protocol)
            == (FI_EP_MSG, FI_PROTO_XNET, FI_PROTO_SOCK_TCP)
        {
            endpoint.protocol = FI_PROTO_SOCK_TCP;
        }
        named.push((offer.provider.name(), offer.clone()));
        let is_layered = wants_layer && offer.best.ep.r#type == FI_EP_RDM;
        if let Some(name) = offer.provider.layered_name().filter(|_| is_layered) {
            offer.best.ep.protocol = FI_PROTO_RXM;
            named.push((name, offer));
        }
    }
    named
}

fn hinted_sites(sites: Vec<Site>, hints: &Info) -> Result<Vec<Site>, Refusal> {
    let sites = named(sites, "fabric_attr.name", &hints.fabric_name, |site| &site.fabric)?;
    named(sites, "domain_attr.name", &hints.domain_name, |site| &site.domain)
}

fn named(
    sites: Vec<Site>,
    field: &str,
    asked: &Option<String>,
    name: fn(&Site) -> &str,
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
fn place(answer: &Info, domains: Domains, sites: Vec<Site>) -> Vec<Info> {
    let is_single = domains == Domains::BestInterface;
    let at = |site: Site| Info {
        // MPICH spreads ranks over every card that it is told of, connected to each other or not.
        nic: if is_single { Nic::read("net", &site.domain, site.is_up) } else { site.nic },
        addr_format: site.addr_format,
        src_addr: site.src_addr,
        dest_addr: site.dest_addr,
        fabric_name: Some(site.fabric),
        domain_name: Some(site.domain),
        ..answer.clone()
    };
    sites.into_iter().take(if is_single { 1 } else { usize::MAX }).map(at).collect()
}
