//! The control calls that are diverted, and the record of the objects that the program opened.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::Owner;
use super::policy::{self, Domain};
use super::slot::{Slot, slot};
use crate::abi::*;
use crate::capi::domain_option::{self, OptionValue, Options};
use crate::capi::getinfo::{OwnedInfo, external, read_info};
use crate::capi::handle::status;
use crate::capi::hmem_options;
use crate::capi::object::outcome;
use crate::config::launcher::{self, Milestone};
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::hmem::{self, Setting, Vendor, process};
use crate::sys::pthread_mutex::PthreadMutex;

#[derive(Clone)]
enum Object {
    Fabric(Owner),
    Domain(Arc<Domain>),
    Endpoint(Arc<Domain>),
}

/// By address. What a provider opens for itself is not here.
static OBJECTS: PthreadMutex<BTreeMap<usize, Object>> = PthreadMutex::new(BTreeMap::new());
/// Whether the endpoints of a provider, fabric and type accept the ban on CUDA calls.
static VERDICTS: PthreadMutex<BTreeMap<(String, String, u32), bool>> =
    PthreadMutex::new(BTreeMap::new());

type Opener<Parent, In, Out> =
    unsafe extern "C" fn(*mut Parent, *mut In, *mut *mut Out, *mut c_void) -> c_int;
type FlaggedOpener<Parent, Out> =
    unsafe extern "C" fn(*mut Parent, *mut fi_info, *mut *mut Out, u64, *mut c_void) -> c_int;
type Control = unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int;
type SetOption = unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int;

static CLOSE: Slot<fi_ops, unsafe extern "C" fn(*mut fid) -> c_int> = slot!(fi_ops, close, close);
static CONTROL: Slot<fi_ops, Control> = slot!(fi_ops, control, control);
static DOMAIN: Slot<fi_ops_fabric, Opener<fid_fabric, fi_info, fid_domain>> =
    slot!(fi_ops_fabric, domain, open_domain);
static DOMAIN2: Slot<fi_ops_fabric, FlaggedOpener<fid_fabric, fid_domain>> =
    slot!(fi_ops_fabric, domain2, open_domain2);
static CQ_OPEN: Slot<fi_ops_domain, Opener<fid_domain, fi_cq_attr, fid_cq>> =
    slot!(fi_ops_domain, cq_open, domain_option::with_getopt::<Domain>());
static ENDPOINT: Slot<fi_ops_domain, Opener<fid_domain, fi_info, fid_ep>> =
    slot!(fi_ops_domain, endpoint, domain_option::with_setopt::<Domain>());
static ENDPOINT2: Slot<fi_ops_domain, FlaggedOpener<fid_domain, fid_ep>> =
    slot!(fi_ops_domain, endpoint2, open_endpoint2);
static SCALABLE: Slot<fi_ops_domain, Opener<fid_domain, fi_info, fid_ep>> =
    slot!(fi_ops_domain, scalable_ep, open_scalable);
static SETOPT: Slot<fi_ops_ep, SetOption> = slot!(fi_ops_ep, setopt, setopt);

fn find<T>(handle: *mut T) -> Option<Object> {
    OBJECTS.with(|objects| objects.get(&handle.addr()).cloned())
}

fn domain_at<T>(handle: *mut T) -> Option<Arc<Domain>> {
    if let Some(Object::Domain(domain)) = find(handle) { Some(domain) } else { None }
}

pub fn domains() -> Vec<Arc<Domain>> {
    let of =
        |object: &Object| if let Object::Domain(it) = object { Some(it.clone()) } else { None };
    OBJECTS.with(|objects| objects.values().filter_map(of).collect())
}

/// # Safety
/// `handle` is an open object of an external provider.
unsafe fn add(handle: *mut fid, object: Object) {
    // SAFETY: the caller's promise.
    unsafe { CLOSE.divert((*handle).ops) };
    OBJECTS.with(|objects| objects.insert(handle.expose_provenance(), object));
}

/// # Safety
/// `handle` is an open object, and is not used again.
unsafe fn discard(handle: *mut fid) {
    // SAFETY: the caller's promise. Every table has this slot.
    unsafe { (*(*handle).ops).close.map(|close| close(handle)) };
}

unsafe extern "C" fn close(handle: *mut fid) -> c_int {
    // SAFETY: the C contract.
    let close = || unsafe { outcome(CLOSE.original((*handle).ops)?(handle)) };
    status(|| {
        // First, as another thread may open an object at this address as soon as it is free.
        let object = OBJECTS.with(|objects| objects.remove(&handle.addr()));
        let closed = match &object {
            Some(Object::Endpoint(domain)) => domain.close_endpoint(handle.addr(), close),
            _ => close(),
        };
        if policy::stays_open(closed) {
            OBJECTS.with(|all| all.extend(Some(handle.addr()).zip(object)));
        }
        closed
    })
}

/// # Safety
/// An external provider has just opened `fabric` for the program.
pub unsafe fn watch(fabric: *mut fid_fabric, owner: Owner) {
    // SAFETY: the caller's promise.
    unsafe {
        DOMAIN.divert((*fabric).ops);
        DOMAIN2.divert((*fabric).ops);
        add(fabric.cast(), Object::Fabric(owner));
    }
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe {
        outcome(DOMAIN.original((*fabric).ops)?(fabric, info, domain, context))?;
        add_domain(fabric, info, *domain)
    })
}

unsafe extern "C" fn open_domain2(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe {
        outcome(DOMAIN2.original((*fabric).ops)?(fabric, info, domain, flags, context))?;
        add_domain(fabric, info, *domain)
    })
}

/// # Safety
/// The provider has just opened `handle` on `fabric`, for `info`.
unsafe fn add_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    handle: *mut fid_domain,
) -> Result<()> {
    let Some(Object::Fabric(owner)) = find(fabric) else { return Ok(()) };
    // SAFETY: the caller's promise.
    unsafe {
        let api_version = (*fabric).api_version;
        let described = read_info(info, api_version).and_then(|facts| {
            let copy = (facts.caps & FI_HMEM != 0).then(|| OwnedInfo::for_api(info, api_version));
            Ok(Domain::new(owner, facts.domain_name.unwrap_or_default(), copy.transpose()?))
        });
        let domain = Arc::new(described.inspect_err(|_| discard(handle.cast()))?);
        let ops = (*handle).ops;
        CONTROL.divert((*handle).fid.ops);
        CQ_OPEN.divert(ops);
        ENDPOINT.divert(ops);
        ENDPOINT2.divert(ops);
        SCALABLE.divert(ops);
        add(handle.cast(), Object::Domain(domain.clone()));
        domain.apply_settings();
    }
    Ok(())
}

unsafe extern "C" fn control(handle: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the C contract. Only a domain is taken for one.
    unsafe {
        if domain_at(handle).is_some() {
            let code =
                status(|| domain_option::control::<Domain>(handle.cast(), command, argument));
            let is_theirs = code == -Error::NOSYS.code()
                || code == -Error::NOPROTOOPT.code() && matches!(command, FI_GET_VAL | FI_SET_VAL);
            if !is_theirs {
                return code;
            }
        }
        // Its result may be a positive number.
        CONTROL
            .original((*handle).ops)
            .map_or_else(|error| -error.code(), |it| it(handle, command, argument))
    }
}

impl Options for Domain {
    unsafe fn get(handle: *mut fid_domain, option: OptionValue<&mut usize>) -> Result<()> {
        let (domain, setting) = (domain_at(handle).ok_or(Error::INVAL)?, option.setting(Core)?);
        // SAFETY: the caller passes the program's value.
        unsafe { hmem_options::get(&domain.scope, setting, option) }
    }

    unsafe fn set(handle: *mut fid_domain, option: OptionValue<usize>) -> Result<()> {
        let (domain, setting) = (domain_at(handle).ok_or(Error::INVAL)?, option.setting(Core)?);
        // SAFETY: the caller passes the program's value.
        unsafe { domain.set(handle, setting, hmem_options::read(Core, setting, &option)?) }
    }

    const OPEN_QUEUE: Opener<fid_domain, fi_cq_attr, fid_cq> = open_queue;
    const OPEN_ENDPOINT: Opener<fid_domain, fi_info, fid_ep> = open_endpoint;
}

unsafe extern "C" fn open_queue(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    queue: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe { outcome(CQ_OPEN.original((*domain).ops)?(domain, attr, queue, context)) })
}

unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe {
        outcome(ENDPOINT.original((*domain).ops)?(domain, info, endpoint, context))?;
        add_endpoint(domain, info, endpoint)
    })
}

unsafe extern "C" fn open_endpoint2(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe {
        outcome(ENDPOINT2.original((*domain).ops)?(domain, info, endpoint, flags, context))?;
        add_endpoint(domain, info, endpoint)
    })
}

unsafe extern "C" fn open_scalable(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    status(|| unsafe {
        outcome(SCALABLE.original((*domain).ops)?(domain, info, endpoint, context))?;
        add_endpoint(domain, info, endpoint)
    })
}

/// # Safety
/// The provider has just opened `*place` on `domain`, for `info`.
unsafe fn add_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    place: *mut *mut fid_ep,
) -> Result<()> {
    let Some(domain) = domain_at(domain) else { return Ok(()) };
    // SAFETY: the caller's promise. Every version of the structure has `caps`.
    unsafe {
        let (endpoint, has_hmem) = (*place, !info.is_null() && (*info).caps & FI_HMEM != 0);
        SETOPT.divert((*endpoint).ops);
        if let Err(error) = domain.add_endpoint(endpoint.expose_provenance(), has_hmem) {
            discard(place.replace(null_mut()).cast());
            return Err(error);
        }
        add(endpoint.cast(), Object::Endpoint(domain.clone()));
    }
    let Owner { provider, library, is_backend } = &domain.owner;
    launcher::note(if *is_backend { Milestone::Backend } else { Milestone::External });
    launcher::introduce(|| {
        let kind = if *is_backend { "back end" } else { "plugin" };
        format!("provider {provider} of the {kind} {}, domain {}", library.display(), domain.name)
    });
    Ok(())
}

unsafe extern "C" fn setopt(
    handle: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the C contract; only an endpoint has this table.
    status(|| unsafe {
        let original = SETOPT.original((*handle.cast::<fid_ep>()).ops)?;
        let forward = || outcome(original(handle, level, name, value, len));
        let option = OptionValue { level, name, value: value.cast_mut(), len: Some(len) };
        let ours = policy::position(name).filter(|_| level == FI_OPT_ENDPOINT);
        match (find(handle), ours.zip(hmem_options::setting_of(name))) {
            (Some(Object::Endpoint(domain)), Some((at, setting))) => {
                let value = hmem_options::read(Core, setting, &option)?;
                domain.set_on_endpoint(handle.addr(), (at, value), forward)
            }
            _ => forward(),
        }
    })
}

/// Gives the provider a GPU option.
///
/// # Safety
/// `endpoint` is open.
pub(super) unsafe fn set_option(endpoint: *mut fid_ep, option: c_int, value: i32) -> Result<()> {
    let flag = value != 0;
    let (value, len) = match option {
        FI_OPT_FI_HMEM_P2P => ((&raw const value).cast(), size_of::<c_int>()),
        _ => ((&raw const flag).cast(), size_of::<bool>()),
    };
    // SAFETY: the caller's promise.
    unsafe {
        SETOPT.divert((*endpoint).ops);
        outcome(SETOPT.original((*endpoint).ops)?(
            endpoint.cast(),
            FI_OPT_ENDPOINT,
            option,
            value,
            len,
        ))
    }
}

/// Whether an endpoint that is opened only for this accepts a GPU option.
///
/// # Safety
/// `domain` is open, and was opened for `info`.
pub(super) unsafe fn try_option(
    domain: *mut fid_domain,
    info: &OwnedInfo,
    option: c_int,
    value: i32,
) -> Result<bool> {
    let mut endpoint = null_mut();
    // SAFETY: the caller's promise, and the provider's contract.
    unsafe {
        ENDPOINT.divert((*domain).ops);
        outcome(ENDPOINT.original((*domain).ops)?(
            domain,
            info.as_ptr(),
            &mut endpoint,
            null_mut(),
        ))?;
        let is_accepted = set_option(endpoint, option, value).is_ok();
        discard(endpoint.cast());
        Ok(is_accepted)
    }
}

pub(super) fn is_known_to_accept(provider: &str) -> bool {
    VERDICTS.with(|all| all.iter().any(|(key, &accepts)| key.0 == provider && accepts))
}

/// Whether an answer may keep `FI_HMEM`. Under a ban on CUDA calls, its endpoints must accept that.
pub fn keeps_device_memory(answer: &OwnedInfo) -> bool {
    // libfabric has no option for AMD's ban.
    if process::get(Setting::RocrApiPermitted).0 == 0 && hmem::caps(Vendor::Rocr).devices > 0 {
        return false;
    }
    if process::get(Setting::ApiPermitted).0 != 0 {
        return true;
    }
    let facts = answer.read();
    let [provider, fabric] = [facts.prov_name, facts.fabric_name].map(Option::unwrap_or_default);
    let key = (provider, fabric, facts.ep.r#type);
    VERDICTS.with(|all| all.get(&key).copied()).unwrap_or_else(|| match try_ban(answer) {
        Ok(accepts) => VERDICTS.with(|all| *all.entry(key).or_insert(accepts)),
        Err(error) => {
            log!(Warn, Core, Core, "cannot open {} to try the ban on CUDA calls: {error:?}", key.0);
            false
        }
    })
}

fn try_ban(answer: &OwnedInfo) -> Result<bool> {
    let mut domain = null_mut();
    // SAFETY: the answer is whole, and the provider's contract.
    unsafe {
        let attr = *(*answer.as_ptr()).fabric_attr;
        let (fabric, _) = external::open_unwatched(attr, null_mut()).ok_or(Error::NODEV)??;
        let open = (*(*fabric).ops).domain.ok_or(Error::NOSYS);
        let opened =
            open.and_then(|open| outcome(open(fabric, answer.as_ptr(), &mut domain, null_mut())));
        let verdict = opened.and_then(|()| {
            let verdict = try_option(domain, answer, FI_OPT_CUDA_API_PERMITTED, 0);
            discard(domain.cast());
            verdict
        });
        discard(fabric.cast());
        verdict
    }
}
