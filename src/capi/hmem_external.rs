//! Keeps track of external providers' domains that have `FI_HMEM`, which no ban can reach.
//!
//! A program calls such a provider directly, so two slots of its tables are routed through here.

use std::ffi::{c_int, c_void};
use std::mem::zeroed;

use super::handle::{status, table};
use super::object::outcome;
use super::text::text;
use crate::abi::{FI_HMEM, fi_info, fi_ops, fi_ops_fabric, fid, fid_domain, fid_fabric};
use crate::config::log::{Core, log};
use crate::error::Error;
use crate::plugin;
use crate::sys::pthread_mutex::PthreadMutex;

/// A table with a slot replaced, and the one that it stands in for.
#[repr(C)]
struct Routed<T> {
    table: T,
    original: *mut T,
}

/// The address of each original table, and of its `Routed`, which is never freed.
static TABLES: PthreadMutex<Vec<(usize, usize)>> = PthreadMutex::new(Vec::new());
/// The address and description of each open domain that has not been warned of.
static DOMAINS: PthreadMutex<Vec<(usize, String)>> = PthreadMutex::new(Vec::new());

/// # Safety
/// `original` is a lasting table of type `T`, or an older version of one, that starts with its size.
unsafe fn route<T: 'static>(original: *mut T, edit: impl FnOnce(&mut T)) -> *mut T {
    TABLES.with(|tables| {
        let known = tables.iter().find(|&&(from, to)| [from, to].contains(&(original as usize)));
        if let Some(&(_, routed)) = known {
            return routed as *mut T;
        }
        // SAFETY: a table holds a size and optional functions, for which zeros are valid.
        let routed = Box::leak(Box::new(Routed::<T> { table: unsafe { zeroed() }, original }));
        // SAFETY: the caller's promise; slots that the original lacks stay NULL.
        unsafe {
            let size = original.cast::<usize>().read().min(size_of::<T>());
            (&raw mut routed.table).cast::<u8>().copy_from(original.cast(), size);
        }
        edit(&mut routed.table);
        let routed = table(routed).cast::<T>();
        tables.push((original as usize, routed as usize));
        routed
    })
}

/// # Safety
/// `route` returned `routed`.
unsafe fn original<T>(routed: *mut T) -> *mut T {
    // SAFETY: the caller's promise.
    unsafe { (*routed.cast::<Routed<T>>()).original }
}

/// # Safety
/// An external provider has just opened `fabric`.
pub unsafe fn watch(fabric: &mut fid_fabric) {
    // SAFETY: the provider's contract.
    if unsafe { fabric.ops.as_ref() }.is_some_and(|ops| ops.size > size_of::<usize>()) {
        // SAFETY: as above.
        fabric.ops = unsafe {
            route(fabric.ops, |ops| {
                ops.domain = ops.domain.and(Some(open_domain));
                ops.domain2 = ops.domain2.and(Some(open_domain2));
            })
        };
    }
}

unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract, and only a routed table has this function.
    unsafe {
        let open = (*original((*fabric).ops)).domain;
        opened(open.map(|open| open(fabric, info, domain, context)), info, domain)
    }
}

unsafe extern "C" fn open_domain2(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: as above.
    unsafe {
        let open = (*original::<fi_ops_fabric>((*fabric).ops)).domain2;
        opened(open.map(|open| open(fabric, info, domain, flags, context)), info, domain)
    }
}

/// # Safety
/// If `code` is 0, the provider has opened `*domain` for `info`.
unsafe fn opened(code: Option<c_int>, info: *mut fi_info, domain: *mut *mut fid_domain) -> c_int {
    status(|| {
        outcome(code.ok_or(Error::NOSYS)?)?;
        // SAFETY: the caller's promise.
        unsafe {
            let Some(info) = info.as_ref().filter(|info| info.caps & FI_HMEM != 0) else {
                return Ok(());
            };
            let name = info.domain_attr.as_ref().and_then(|attr| text(attr.name));
            let provider = info.fabric_attr.as_ref().and_then(|attr| text(attr.prov_name));
            let [name, provider] = [name, provider].map(Option::unwrap_or_default);
            let fid = &mut (**domain).fid;
            fid.ops = route::<fi_ops>(fid.ops, |ops| ops.close = Some(close_domain));
            let entry =
                (*domain as usize, format!("domain {name} of the external provider {provider}"));
            DOMAINS.with(|domains| domains.push(entry));
        }
        warn_if_banned();
        Ok(())
    })
}

unsafe extern "C" fn close_domain(domain: *mut fid) -> c_int {
    status(|| {
        // SAFETY: the C contract, and only a routed table has this function.
        outcome(unsafe { (*original((*domain).ops)).close.ok_or(Error::NOSYS)?(domain) })?;
        DOMAINS.with(|domains| {
            // The oldest, as another thread may have opened a domain at this address already.
            let place = domains.iter().position(|(address, _)| *address == domain as usize);
            place.map(|place| domains.remove(place))
        });
        Ok(())
    })
}

/// Names each such domain once, if the process bans CUDA calls.
pub fn warn_if_banned() {
    if DOMAINS.with(|domains| domains.is_empty()) || plugin::may_use_device_memory() {
        return;
    }
    for (_, domain) in DOMAINS.with(std::mem::take) {
        log!(Warn, Core, Domain, "the ban on CUDA calls does not reach {domain}");
    }
}
