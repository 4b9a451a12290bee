//! When the back end is needed. A request that only Weft's providers can answer never loads it.
#![forbid(unsafe_code)]

use super::Choice;
use super::cards::{self, Cards};
use crate::abi::{FI_EP_DGRAM, FI_PROTO_RXD};
use crate::config::settings::{BACKEND, BACKEND_PROVIDERS, TCP_SECRET};
use crate::config::value::NameFilter;
use crate::info::Info;
use crate::info::names::{Selection, has_part};
use crate::plugin::Plugin;
use crate::provider::{self, Provider, core_of, is_layer};

fn handed_over() -> NameFilter {
    NameFilter::new(BACKEND_PROVIDERS.settle().as_deref())
}

/// Whether Weft serves this name even where the back end has it.
pub fn is_ours(name: &str) -> bool {
    let Some((name, provider)) = provider::named(name) else { return false };
    let is_it =
        |listed: &str| [name, core_of(name)].iter().any(|it| it.eq_ignore_ascii_case(listed));
    // Names such as `sockets` only stand in for libfabric's providers, but those know no secret.
    let is_real = core_of(name) == provider.name() || TCP_SECRET.get().is_some();
    provider.is_built() && is_real && !handed_over().selects(is_it)
}

/// Whether a name stands for something that neither Weft nor a plugin has.
pub fn is_lacking(name: &str, plugins: &[Plugin]) -> bool {
    let is_plugin = |part: &str| plugins.iter().any(|it| it.name.eq_ignore_ascii_case(part));
    let is_known = |part: &str| is_plugin(part) || is_ours(part) || has_part("ofi_rxm", part);
    !is_ours(name) && !name.split(';').all(is_known)
}

/// The host's cards whose providers the request could want.
pub fn cards(selection: &Selection) -> Vec<Cards> {
    // Programs name libfabric's verbs with its layer.
    let may_want = |&name: &&str| {
        selection.admits(name).is_ok()
            || name == "verbs" && selection.admits("verbs;ofi_rxm").is_ok()
    };
    if selection.has_name_in_hints() && is_ours(selection.hint) {
        return Vec::new();
    }
    let mut found = cards::find(is_ours(Provider::Verbs.name()));
    found.retain(|cards| cards.providers.iter().any(may_want));
    found
}

pub fn is_needed(selection: &Selection, hints: &Info, cards: &[Cards], plugins: &[Plugin]) -> bool {
    let choice = Choice::of(BACKEND.get());
    let asked = asked_names(selection);
    // Open MPI asks for efa and usnic on every host.
    let is_probe = |name: &str| {
        cards::needs_one(name)
            && choice == Choice::Auto
            && !selection.filter.selects(|it| it == name)
    };
    let wants_rxd = hints.ep.protocol == FI_PROTO_RXD
        || hints.ep.r#type != FI_EP_DGRAM
            && asked.iter().any(|name| name.eq_ignore_ascii_case("udp"));
    let is_wanted = |name: &String| {
        [name.clone(), format!("{name};ofi_rxm")].iter().any(|it| selection.admits(it).is_ok())
    };
    asked.iter().any(|name| is_lacking(name, plugins) && !is_probe(name))
        || wants_rxd && is_lacking("udp;ofi_rxd", plugins)
        || cards.iter().any(|it| it.providers.iter().all(|name| is_lacking(name, plugins)))
        || handed_over().names().iter().any(is_wanted)
        || matches!(choice, Choice::File(_)) && asked.is_empty()
}

/// What the hints name, and what `FI_PROVIDER` does if they leave the choice open.
fn asked_names(selection: &Selection) -> Vec<String> {
    let parts: Vec<_> = selection.hint.split(';').map(str::trim).collect();
    let parts: Vec<_> =
        parts.into_iter().filter(|it| !it.is_empty() && !it.starts_with('^')).collect();
    let mut names = Vec::from_iter((!parts.is_empty()).then(|| parts.join(";")));
    if parts.iter().all(|part| is_layer(part)) && selection.filter.selects(|_| true) {
        names.extend_from_slice(selection.filter.names());
    }
    names
}
