//! `fi_getinfo`, `fi_dupinfo` and `fi_freeinfo`, in every symbol version.

mod backend;
mod copy;
pub mod external;
mod heap;
mod layout;
mod nic;
pub mod opened;

use std::cell::LazyCell;
use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};

use self::backend::Part;
pub use self::copy::OwnedInfo;
pub use self::layout::{Abi, read_info};
use self::opened::Opened;
use super::handle::{or_else, output, status};
use super::text::text;
use crate::abi::*;
use crate::backend::Backend;
use crate::config::alert::alert_once;
use crate::config::launcher::{self, Milestone};
use crate::config::log::{Core, Source, log};
use crate::config::settings::PROVIDER;
use crate::config::value::NameFilter;
use crate::config::{self, audit};
use crate::error::{Error, Result};
use crate::info::names::{Selection, has_part};
use crate::info::offer::offers;
use crate::info::{self, Info, Refusal, Request};
use crate::link::verbs::usable_interfaces;
use crate::plugin::{self, Plugin};
use crate::provider::{self, PROVIDER_VERSION, Provider};
use crate::sys::cancel;

/// It adds only `FI_XPU` to the API of the headers, and no provider has to offer that.
pub const NEWEST_API: u32 = version(2, 7);

const PUBLIC_FLAGS: u64 = FI_SOURCE | FI_NUMERICHOST | FI_PROV_ATTR_ONLY | FI_RESCAN;
/// Bits 58 to 61 are for external providers that call back to find what to layer themselves on.
const LAYERING_FLAGS: u64 = 0xf << 58;
const CORE_ONLY: u64 = 1 << 59;
const IGNORE_FILTER: u64 = 1 << 60;
const OFFLOAD_ONLY: u64 = 1 << 61;

pub unsafe extern "C" fn fi_getinfo<const ABI: u8>(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    list: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the C contract; the symbol version gives the sizes of the hints.
    status(|| unsafe {
        let list = output(list)?.write(null_mut());
        let mut request = read_request(version, [node, service], flags, hints, Abi(ABI));
        *list = OwnedInfo::into_list(getinfo(&mut request, hints, Abi(ABI))?);
        Ok(())
    })
}

/// Its copies of the hints are large, and leave the stack before the deep calls begin.
///
/// # Safety
/// The pointers are NULL or valid, with the sizes of `abi`.
#[inline(never)]
unsafe fn read_request(
    version: u32,
    names: [*const c_char; 2],
    flags: u64,
    hints: *const fi_info,
    abi: Abi,
) -> Box<Request> {
    // SAFETY: the caller's promise.
    let (names, hints) = unsafe { (names.map(|name| text(name)), layout::read(hints, abi)) };
    let [node, service] = names.map(|name| name.filter(|it| !it.is_empty()).map(String::from));
    let (has_hints, hints) = (hints.is_some(), hints.unwrap_or_default());
    let knows_xpu = abi >= Abi::XPU || version > API_VERSION;
    Box::new(Request { version, node, service, flags, has_hints, hints, knows_xpu })
}

/// # Safety
/// `hints` is NULL or valid, with the sizes of `abi`.
unsafe fn getinfo(
    request: &mut Request,
    hints: *const fi_info,
    abi: Abi,
) -> Result<Vec<OwnedInfo>> {
    let _shield = cancel::shield();
    config::refresh();
    launcher::note(Milestone::Asked);
    check_call(request)?;
    // SAFETY: the caller's promise.
    if unsafe { layout::xpu_fields(hints, abi).iter().flatten().any(|field| field.read() != 0) } {
        log!(Warn, Core, Core, "no match: the hints ask for XPU contexts, and none are offered");
        return Err(Error::NODATA);
    }
    plugin::load();
    let plugins = plugin::all();
    if request.flags & FI_PROV_ATTR_ONLY != 0 {
        return providers(&plugins, load_for_survey())
            .iter()
            .map(|info| OwnedInfo::new(info, abi))
            .collect();
    }
    let filter = NameFilter::new(PROVIDER.settle().as_deref());
    // SAFETY: the caller's promise.
    let (answers, refusals) = unsafe { ask_everyone(request, (hints, abi), &filter, &plugins) }?;
    // By now the back end's names are known.
    audit::report();
    report_unknown_providers(&filter, &plugins);
    // A layer that finds nothing to stand on is one refusal among many, not the program's failure.
    let has_failed = answers.is_empty() && request.flags & LAYERING_FLAGS == 0;
    for (source, Refusal(why)) in refusals {
        if has_failed {
            log!(Warn, source, Core, "no match: {why}");
        } else {
            log!(Info, source, Core, "no match: {why}");
        }
    }
    if has_failed && !filter.names().is_empty() {
        report_empty_choice(request.version, &filter, &plugins);
    }
    if answers.is_empty() {
        return Err(Error::NODATA);
    }
    launcher::note(Milestone::Answered);
    Ok(answers)
}

/// Loads the plugins, and the back end if a request that names no provider would need it.
pub fn load_for_survey() -> Option<&'static Backend> {
    plugin::load();
    Part::of_survey(&NameFilter::new(PROVIDER.get().as_deref()), &plugin::all()).backend()
}

type Refusals<'a> = Vec<(Source<'a>, Refusal)>;

/// # Safety
/// `hints` is NULL or valid, with the sizes of `abi`.
unsafe fn ask_everyone<'a>(
    request: &mut Request,
    (hints, abi): (*const fi_info, Abi),
    filter: &NameFilter,
    plugins: &'a [Plugin],
) -> Result<(Vec<OwnedInfo>, Refusals<'a>)> {
    let opened = Opened::narrow(&mut request.hints);
    let request = &*request;
    let selection = Selection {
        filter: if request.flags & IGNORE_FILTER == 0 { filter } else { &NameFilter::default() },
        hint: request.hints.prov_name.as_deref().unwrap_or_default(),
        core_only: request.flags & CORE_ONLY != 0,
    };
    // A plugin never stands on the back end's providers, nor do they share our open objects.
    let is_for_us = request.flags & LAYERING_FLAGS != 0 || opened.has_narrowed();
    let part =
        if is_for_us { Part::default() } else { Part::of(&selection, &request.hints, plugins) };
    let is_asked = |name: &str| {
        request.flags & OFFLOAD_ONLY == 0 && !plugin::replaces(name) && !part.serves(name)
    };
    let mut found = info::search(request, &selection, is_asked);
    found.answers.retain_mut(|answer| opened.refer(answer));
    let mut refusals: Refusals =
        found.refusals.into_iter().map(|(provider, why)| (provider.into(), why)).collect();
    let mut external = Vec::new();
    for plugin in plugins.iter().filter(|_| !opened.has_narrowed()) {
        // SAFETY: the caller's promise.
        match unsafe { external::ask(plugin, request, &selection, hints, abi) } {
            Ok(more) => external.extend(more),
            Err(why) => refusals.push((plugin.source(), why)),
        }
    }
    // SAFETY: the caller's promise.
    match unsafe { part.ask(request, hints, abi) } {
        Ok(more) => external.extend(more),
        Err(why) => refusals.push((Core, why)),
    }
    // With no RDMA device of ours, `hybrid` is only tcp between hosts.
    let is_slow = LazyCell::new(|| usable_interfaces().is_err());
    if part.check_cards(&external, plugins) && *is_slow {
        found.answers.retain(|answer| !backend::would_displace_card(answer, request, &selection));
        let why = "left out, since this host's card is faster but refuses the hints";
        refusals.push((Provider::Hybrid.into(), Refusal(why.into())));
    }
    let own = found.answers.iter().map(|info| OwnedInfo::new(info, abi));
    let own = own.collect::<Result<Vec<_>>>()?;
    let is_faster =
        |it: &OwnedInfo| part.is_for_card(it) || external::drives_fast_card(it) && *is_slow;
    let (faster, others): (Vec<_>, Vec<_>) = external.into_iter().partition(is_faster);
    Ok((faster.into_iter().chain(own).chain(others).collect(), refusals))
}

/// Programs try hints that fail as a matter of course, so this speaks only if no hints could succeed.
#[inline(never)]
fn report_empty_choice(version: u32, filter: &NameFilter, plugins: &[Plugin]) {
    let mut survey = Box::new(Request { version, ..Default::default() });
    // SAFETY: there are no hints.
    let found = unsafe { ask_everyone(&mut survey, (null(), Abi::NEWEST), filter, plugins) };
    let Some((_, refusals)) = found.ok().filter(|(answers, _)| answers.is_empty()) else { return };
    let left_out = Refusal::left_out(filter);
    let mut reasons: Vec<_> =
        refusals.into_iter().filter(|(_, why)| *why != left_out).map(|(_, why)| why.0).collect();
    let known = known_names(plugins);
    if reasons.is_empty() || !filter.admits_by(|listed| known.iter().any(|it| has_part(it, listed)))
    {
        reasons.insert(0, format!("the providers are {}", known.join(", ")));
    }
    alert_once(&format!("FI_PROVIDER={filter} leaves no provider: {}", reasons.join("; ")));
}

fn check_call(request: &Request) -> Result<()> {
    if request.version > NEWEST_API {
        let (asked, newest) = (spell(request.version), spell(NEWEST_API));
        log!(Warn, Core, Core, "API version: asked {asked}, offered at most {newest}");
        return Err(Error::NOSYS);
    }
    let unknown = request.flags & !(PUBLIC_FLAGS | LAYERING_FLAGS);
    if unknown != 0 {
        log!(Warn, Core, Core, "fi_getinfo does not take the flags {unknown:#x}");
        return Err(Error::BADFLAGS);
    }
    Ok(())
}

fn spell(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// An entry for each provider, holding only its name and version.
#[inline(never)]
fn providers(plugins: &[Plugin], backend: Option<&Backend>) -> Vec<Info> {
    let mut built_in: Vec<Provider> = offers().iter().map(|offer| offer.provider).collect();
    built_in.dedup();
    let is_backends = |name: &str| backend.is_some_and(|backend| backend.serves(name));
    built_in.retain(|it| !plugin::replaces(it.name()) && !is_backends(it.name()));
    let built_in = built_in.into_iter().map(|provider| (provider.name(), PROVIDER_VERSION));
    let external = plugins.iter().map(|plugin| (&*plugin.name, plugin.version));
    let served =
        backend.iter().flat_map(|it| &it.providers).map(|(name, version)| (&**name, *version));
    let served = served.filter(|(name, _)| is_backends(name) && !plugin::replaces(name));
    let entry = |(name, prov_version): (&str, u32)| Info {
        prov_name: Some(name.into()),
        fabric: fi_fabric_attr { prov_version, ..Default::default() },
        ..Default::default()
    };
    built_in.chain(external).chain(served).map(entry).collect()
}

fn known_names(plugins: &[Plugin]) -> Vec<&str> {
    let external = plugins.iter().map(|plugin| &*plugin.name);
    let mut names: Vec<_> = provider::names().map(|(name, _)| name).chain(external).collect();
    for (name, _) in crate::backend::loaded().iter().flat_map(|backend| &backend.providers) {
        if !names.contains(&&**name) && !name.starts_with("ofi_hook") {
            names.push(name);
        }
    }
    names
}

fn report_unknown_providers(filter: &NameFilter, plugins: &[Plugin]) {
    let known = known_names(plugins);
    let mut names = filter.names().to_vec();
    names.retain(|name| !name.split(';').all(|part| known.iter().any(|it| has_part(it, part))));
    audit::warn_once(audit::unknown_words(PROVIDER.variable, &names, &known));
}

pub unsafe extern "C" fn fi_dupinfo<const ABI: u8>(info: *const fi_info) -> *mut fi_info {
    or_else(null_mut(), || {
        if info.is_null() {
            return OwnedInfo::new(&Info::default(), Abi(ABI)).map(OwnedInfo::into_raw);
        }
        // SAFETY: the C contract.
        unsafe { OwnedInfo::duplicate(info, Abi(ABI)) }.map(OwnedInfo::into_raw)
    })
}

pub unsafe extern "C" fn fi_freeinfo<const ABI: u8>(list: *mut fi_info) {
    // SAFETY: the C contract.
    unsafe { copy::free_list(list, Abi(ABI)) }
}
