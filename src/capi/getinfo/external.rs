//! Putting `fi_getinfo` and `fi_fabric` to an external provider.

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};

use super::copy::{OwnedInfo, free_list};
use super::heap::{Heap, free};
use super::layout::{Abi, Grown};
use super::spell;
use crate::abi::*;
use crate::backend::need;
use crate::capi::external::{Owner, keeps_device_memory, watch};
use crate::capi::object::outcome;
use crate::capi::text::{c_string, text};
use crate::error::{Error, Result};
use crate::info::names::{Selection, has_part};
use crate::info::{Refusal, Request};
use crate::plugin::{self, GetInfo, Plugin};
use crate::provider::{self, core_of, is_layer};
use crate::sys::{cancel, interfaces, nic};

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
    let own_abi = Abi::of_api(plugin.api_version);
    let asked = Asked { getinfo: plugin.getinfo, version: request.version, abi: own_abi };
    // SAFETY: the caller's promise.
    let answers = unsafe { asked.call(request, hints, abi) };
    let answers = answers.map_err(|error| Refusal(format!("its getinfo returned {error:?}")))?;
    let mut reason = Refusal("its getinfo returned nothing".into());
    let mut is_kept = |answer: &OwnedInfo| {
        // SAFETY: the answer is ours and whole.
        let verdict = complete(unsafe { &mut *answer.as_ptr() }, plugin, request, selection);
        verdict.and_then(|()| apply_ban(answer, request)).map_err(|why| reason = why).is_ok()
    };
    let answers: Vec<_> = answers.into_iter().filter(|answer| is_kept(answer)).collect();
    if answers.is_empty() { Err(reason) } else { Ok(answers) }
}

/// Another library's `getinfo`, the API version to ask it for, and the sizes of its structures.
pub(super) struct Asked {
    pub getinfo: GetInfo,
    pub version: u32,
    pub abi: Abi,
}

impl Asked {
    /// The program and that library may be of different ages, so each gets its own copies.
    ///
    /// # Safety
    /// As for `ask`.
    pub unsafe fn call(
        &self,
        request: &Request,
        hints: *const fi_info,
        abi: Abi,
    ) -> Result<Vec<OwnedInfo>> {
        let [node, service] =
            [&request.node, &request.service].map(|it| it.as_deref().map(c_string));
        let pointer = |text: &Option<CString>| text.as_ref().map_or(null(), |text| text.as_ptr());
        let (node, service) = (pointer(&node), pointer(&service));
        // SAFETY: the caller's promise, and the provider's contract: its list is ours to free.
        unsafe {
            let hints = (!hints.is_null()).then(|| OwnedInfo::copy(hints, abi)).transpose()?;
            let hints = hints.as_ref().map_or(null_mut(), OwnedInfo::as_ptr);
            let mut list = null_mut();
            outcome((self.getinfo)(self.version, node, service, request.flags, hints, &mut list))?;
            let next = |&entry: &*mut fi_info| (!entry.is_null()).then(|| (*entry).next);
            let entries = std::iter::successors(Some(list), next).filter(|entry| !entry.is_null());
            let answers = entries.map(|entry| OwnedInfo::copy(entry, self.abi.min(abi))).collect();
            free_list(list, self.abi);
            answers
        }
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
    }
    Ok(())
}

/// Takes `FI_HMEM` from a provider that would call CUDA under the process's ban.
pub(super) fn apply_ban(answer: &OwnedInfo, request: &Request) -> Result<(), Refusal> {
    // SAFETY: the answer is ours and whole.
    unsafe {
        if (*answer.as_ptr()).caps & FI_HMEM == 0 || keeps_device_memory(answer) {
            return Ok(());
        }
        if request.hints.caps & FI_HMEM != 0 {
            let name = answer.prov_name();
            let why = format!("caps: FI_HMEM is withheld, as {name} refuses the ban on CUDA calls");
            return Err(Refusal(why));
        }
        let answer = &mut *answer.as_ptr();
        answer.caps &= !FI_HMEM;
        answer.tx_attr.as_mut().into_iter().for_each(|tx| tx.caps &= !FI_HMEM);
        answer.rx_attr.as_mut().into_iter().for_each(|rx| rx.caps &= !FI_HMEM);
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
    let (info, has_nic) = (answer.read(), unsafe { !(*answer.as_ptr()).nic.is_null() });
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
    // SAFETY: the caller's promise.
    unsafe {
        let opened = open_unwatched(fi_fabric_attr::widen(attr, abi)?, context)?;
        Some(opened.map(|(fabric, owner)| {
            watch(fabric, owner);
            fabric
        }))
    }
}

/// The plugin that opens the fabrics of this name.
pub fn plugin_for(name: &str) -> Option<Plugin> {
    let top = name.rsplit(';').next().filter(|_| !is_built_in(name))?;
    plugin::all().into_iter().find(|it| it.name.eq_ignore_ascii_case(top))
}

/// `open_fabric`, for a fabric that the GPU settings need not reach.
///
/// # Safety
/// The pointers in `attr` are valid.
pub unsafe fn open_unwatched(
    mut attr: fi_fabric_attr,
    context: *mut c_void,
) -> Option<Result<(*mut fid_fabric, Owner)>> {
    // SAFETY: the caller's promise.
    let provider = unsafe { text(attr.prov_name) }?.into_owned();
    let _shield = cancel::shield();
    plugin::load();
    let plugin = plugin_for(&provider);
    let (open, library) = match &plugin {
        Some(plugin) => (plugin.fabric, plugin.path()),
        None if need::is_ours(&provider) => return None,
        None => {
            let backend = super::backend::load().ok().filter(|it| it.serves(&provider))?;
            attr.api_version = attr.api_version.min(backend.api_version);
            (backend.fabric, backend.path.clone())
        }
    };
    let mut fabric = null_mut();
    // SAFETY: the caller's promise, and the provider's contract.
    unsafe {
        Some(outcome(open(&mut attr, &mut fabric, context)).and_then(|()| {
            let opened = fabric.as_mut().ok_or(Error::OTHER)?;
            if plugin.as_ref().is_some_and(|plugin| plugin.api_version >= version(1, 5)) {
                opened.api_version = attr.api_version;
            }
            Ok((fabric, Owner { provider, library, is_backend: plugin.is_none() }))
        }))
    }
}
