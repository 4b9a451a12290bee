//! Putting `fi_getinfo` and `fi_fabric` to an external provider.

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};

use super::copy::{OwnedInfo, free_list};
use super::heap::{Heap, free};
use super::layout::{Abi, Grown, read};
use super::spell;
use crate::abi::*;
use crate::capi::object::outcome;
use crate::capi::text::{c_string, text};
use crate::config::launcher::{self, Milestone};
use crate::error::{Error, Result};
use crate::info::names::{Selection, has_part};
use crate::info::{Refusal, Request};
use crate::plugin::{self, Plugin};
use crate::provider::{self, core_of, is_layer};
use crate::sys::{interfaces, nic};

/// The plugin's answers, with the fields that are the library's to fill in.
///
/// # Safety
/// `hints` is NULL or valid, with the sizes of `abi`.
#[inline(never)]
pub(super) unsafe fn ask(
    plugin: &Plugin,
    request: &Request,
    selection: &Selection,
    hints: *const fi_info,
    abi: Abi,
) -> Result<Vec<OwnedInfo>, Refusal> {
    if !is_layer(&plugin.name) {
        selection.admits(&plugin.name)?;
    } else if !selection.may_want_layer(&plugin.name) {
        return Err(Refusal("this layer is not wanted".into()));
    }
    if request.flags & super::OFFLOAD_ONLY != 0 && !plugin.is_offload() {
        return Err(Refusal("only offload providers are wanted".into()));
    }
    if request.version > plugin.api_version {
        let (asked, offered) = (spell(request.version), spell(plugin.api_version));
        return Err(Refusal::differs("API version", asked, offered));
    }
    // SAFETY: the caller's promise.
    let answers = unsafe { call(plugin, request, hints, abi) };
    let answers = answers.map_err(|error| Refusal(format!("its getinfo returned {error:?}")))?;
    let mut reason = Refusal("its getinfo returned nothing".into());
    let mut is_kept = |answer: &OwnedInfo| {
        // SAFETY: the answer is ours and whole.
        let verdict = complete(unsafe { &mut *answer.as_ptr() }, plugin, request, selection);
        verdict.map_err(|why| reason = why).is_ok()
    };
    let answers: Vec<_> = answers.into_iter().filter(|answer| is_kept(answer)).collect();
    if answers.is_empty() { Err(reason) } else { Ok(answers) }
}

/// The program and the plugin may be of different ages, so each gets its own copies.
///
/// # Safety
/// As for `ask`.
unsafe fn call(
    plugin: &Plugin,
    request: &Request,
    hints: *const fi_info,
    abi: Abi,
) -> Result<Vec<OwnedInfo>> {
    let [node, service] = [&request.node, &request.service].map(|it| it.as_deref().map(c_string));
    let pointer = |text: &Option<CString>| text.as_ref().map_or(null(), |text| text.as_ptr());
    let (node, service) = (pointer(&node), pointer(&service));
    // SAFETY: the caller's promise, and the plugin's contract: its list is ours to free.
    unsafe {
        let hints = (!hints.is_null()).then(|| OwnedInfo::copy(hints, abi)).transpose()?;
        let hints = hints.as_ref().map_or(null_mut(), OwnedInfo::as_ptr);
        let mut list = null_mut();
        outcome((plugin.getinfo)(request.version, node, service, request.flags, hints, &mut list))?;
        let next = |&entry: &*mut fi_info| (!entry.is_null()).then(|| (*entry).next);
        let entries = std::iter::successors(Some(list), next).filter(|entry| !entry.is_null());
        let plugin_abi = Abi::of_api(plugin.api_version);
        let answers = entries.map(|entry| OwnedInfo::copy(entry, plugin_abi.min(abi))).collect();
        free_list(list, plugin_abi);
        answers
    }
}

fn complete(
    answer: &mut fi_info,
    plugin: &Plugin,
    request: &Request,
    selection: &Selection,
) -> Result<(), Refusal> {
    // SAFETY: `answer` is a whole copy whose parts came from `malloc`.
    unsafe {
        let fabric = answer.fabric_attr.as_mut().ok_or(Refusal("it gave no fabric_attr".into()))?;
        let name = match text(fabric.prov_name) {
            Some(beneath) if is_layer(&plugin.name) => format!("{beneath};{}", plugin.name),
            _ => plugin.name.clone(),
        };
        selection.admits(&name)?;
        if is_built_in(&name) {
            return Err(Refusal(format!("{name} would only repeat a built-in provider")));
        }
        free(fabric.prov_name);
        fabric.prov_name = Heap::default().bytes(Some(name.as_bytes()));
        fabric.prov_version = plugin.version;
        fabric.api_version = request.version;
        if answer.caps & FI_HMEM != 0 && !plugin::may_use_device_memory() {
            if request.hints.caps & FI_HMEM != 0 {
                let why = "caps: FI_HMEM is withheld, as the process bans CUDA calls";
                return Err(Refusal(why.into()));
            }
            answer.caps &= !FI_HMEM;
            answer.tx_attr.as_mut().into_iter().for_each(|tx| tx.caps &= !FI_HMEM);
            answer.rx_attr.as_mut().into_iter().for_each(|rx| rx.caps &= !FI_HMEM);
        }
    }
    Ok(())
}

/// Our providers have reliable endpoints of their own, so the layers that add those are not put on them.
fn is_built_in(name: &str) -> bool {
    let is_served = has_part(name, "ofi_rxm") || has_part(name, "ofi_rxd");
    is_served && provider::named(core_of(name)).is_some() && !plugin::replaces(name)
}

/// Whether an answer is for a card that bypasses the kernel. Some such providers also run on sockets.
pub(super) fn drives_fast_card(answer: &OwnedInfo) -> bool {
    const FOR_CARDS: [&str; 8] = ["cxi", "efa", "gni", "lpp", "opx", "psm2", "psm3", "verbs"];
    /// They answer on any host.
    const FOR_ANY_NETWORK: [&str; 2] = ["mlx", "ucx"];
    // SAFETY: the answer is ours and whole.
    let (info, has_nic) = unsafe {
        (read(answer.as_ptr(), Abi::NEWEST).unwrap_or_default(), !(*answer.as_ptr()).nic.is_null())
    };
    let core = core_of(info.prov_name.as_deref().unwrap_or_default());
    let is_interface =
        |name: &String| interfaces::list().iter().flatten().any(|it| it.name == *name);
    match core {
        "usnic" => true,
        _ if FOR_ANY_NETWORK.contains(&core) => nic::has_rdma_device(),
        // psm3 gives a further answer that stands for whichever of its devices it likes.
        "psm3" if info.fabric_name.as_deref() == Some("psm3") => nic::has_rdma_device(),
        _ if info.domain_name.as_ref().is_some_and(is_interface) => false,
        _ => FOR_CARDS.contains(&core) || has_nic && info.caps & FI_REMOTE_COMM != 0,
    }
}

/// Opens the fabric if `attr` names an external provider, and otherwise returns `None`.
///
/// # Safety
/// `attr` is valid, with the size that it has in `abi`.
pub unsafe fn open_fabric(
    attr: *const fi_fabric_attr,
    abi: Abi,
    context: *mut c_void,
) -> Option<Result<*mut fid_fabric>> {
    // SAFETY: the caller's promise, and the plugin's contract.
    unsafe {
        let mut attr = fi_fabric_attr::widen(attr, abi)?;
        let name = text(attr.prov_name)?;
        plugin::load();
        let top = name.rsplit(';').next().filter(|_| !is_built_in(&name))?;
        let plugin = plugin::all().into_iter().find(|it| it.name.eq_ignore_ascii_case(top))?;
        let mut fabric = null_mut();
        Some(outcome((plugin.fabric)(&mut attr, &mut fabric, context)).and_then(|()| {
            let opened = fabric.as_mut().ok_or(Error::OTHER)?;
            if plugin.api_version >= version(1, 5) {
                opened.api_version = attr.api_version;
            }
            crate::capi::hmem_external::watch(opened);
            launcher::note(Milestone::External);
            Ok(fabric)
        }))
    }
}
