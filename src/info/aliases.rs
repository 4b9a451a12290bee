//! libfabric's provider names that a built-in provider serves: when each is listed, and how it differs.

use super::names::{Selection, has_part};
use super::offer::Offer;
use super::{Info, Request};
use crate::abi::*;
use crate::config::setting::Setting;
use crate::config::settings::{NET_IFACE, SOCKETS_IFACE, TCP_IFACE, UDP_IFACE};
use crate::provider::{ALIASES, core_of};

/// The offers again, under each alias that the request could want. They follow the others, so that
/// a program which takes the first answer is not disturbed.
pub(super) fn offers(own: &[Offer], request: &Request, selection: &Selection) -> Vec<Offer> {
    let listed = ALIASES.into_iter().filter(|(name, _)| is_listed(name, request, selection));
    listed
        .flat_map(|(name, provider)| {
            own.iter().filter(move |it| it.provider == provider).filter_map(|it| rename(it, name))
        })
        .collect()
}

fn protocol(name: &str) -> Option<u32> {
    match name {
        "sockets" => Some(FI_PROTO_SOCK_TCP),
        _ if has_part(name, "ofi_rxm") => Some(FI_PROTO_RXM),
        _ if has_part(name, "ofi_rxd") => Some(FI_PROTO_RXD),
        _ => None,
    }
}

fn is_listed(name: &str, request: &Request, selection: &Selection) -> bool {
    let core = core_of(name);
    let Some((_, layer)) = name.split_once(';') else { return selection.asks_for(core) };
    let wants_layer =
        selection.asks_for(layer) || Some(request.hints.ep.protocol) == protocol(name);
    match core {
        _ if selection.core_only => false,
        // GASNet looks for these in the answer to no name.
        "tcp" | "verbs" => wants_layer || !selection.has_name_in_hints(),
        // It is the only reliable endpoint that goes by `udp`.
        "udp" => wants_layer || selection.asks_for(core),
        _ => wants_layer && selection.asks_for(core),
    }
}

fn rename(offer: &Offer, name: &'static str) -> Option<Offer> {
    // The layers make reliable unconnected endpoints, and no others.
    if name.contains(';') && offer.best.ep.r#type != FI_EP_RDM {
        return None;
    }
    let mut renamed = Offer { name, ..offer.clone() };
    renamed.best.ep.protocol = protocol(name).unwrap_or(offer.best.ep.protocol);
    Some(renamed)
}

/// Puts in what programs expect of a name, where the hints leave the choice open.
pub(super) fn apply_defaults(name: &str, hints: &Info, answer: &mut Info) {
    let (asked, domain) = (&hints.domain, &mut answer.domain);
    match name {
        // Its programs may wait for a remote write without ever calling the library.
        "sockets" if asked.data_progress == FI_PROGRESS_UNSPEC => {
            domain.data_progress = FI_PROGRESS_AUTO;
            if asked.control_progress == FI_PROGRESS_UNSPEC {
                domain.control_progress = FI_PROGRESS_AUTO;
            }
        }
        // GASNet's build for verbs stops unless the answer has them.
        "verbs;ofi_rxm" if domain.mr_mode & (FI_MR_BASIC | FI_MR_SCALABLE) == 0 => {
            domain.mr_mode |= asked.mr_mode & (FI_MR_VIRT_ADDR | FI_MR_PROV_KEY);
        }
        _ => {}
    }
}

/// The variable that chooses interfaces for a name: its own if that is set.
pub(super) fn interface_setting(name: &str) -> &'static Setting<Option<String>> {
    let own = match core_of(name) {
        "sockets" => &SOCKETS_IFACE,
        "net" => &NET_IFACE,
        "udp" => &UDP_IFACE,
        _ => &TCP_IFACE,
    };
    if own.get().is_some() { own } else { &TCP_IFACE }
}
