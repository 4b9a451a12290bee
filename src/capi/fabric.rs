//! `fi_fabric` and the operations of a fabric.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::getinfo::{Abi, external, opened};
use super::handle::{Handle, input, status, table};
use super::object::{ensure_unused, object, open};
use super::text::text;
use super::unsupported::fid_ops;
use super::{domain, event_queue, wait, wait_set};
use crate::abi::*;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::object::Holdable;
use crate::object::fabric::Fabric;
use crate::{config, provider};

object!(Arc<Fabric>, fid_fabric, fid_ops(close), const SURVIVES_FORKS: bool = true;);

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::fi_domain),
    passive_ep: Some(super::endpoint::fi_passive_ep),
    eq_open: Some(event_queue::fi_eq_open),
    wait_open: Some(wait_set::fi_wait_open),
    trywait: Some(wait::fi_trywait),
    domain2: Some(domain::fi_domain2),
};

/// `ABI` is that of the symbol's version: before 1, `fi_fabric_attr` had no `api_version`.
pub unsafe extern "C" fn fi_fabric<const ABI: u8>(
    attr: *mut fi_fabric_attr,
    fabric: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe { open(fabric, || open_fabric(attr, Abi(ABI), context)) }
}

pub unsafe extern "C" fn fi_fabric2(
    info: *mut fi_info,
    fabric: *mut *mut fid_fabric,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(fabric, || {
            if flags != 0 {
                log!(Warn, Core, Fabric, "fi_fabric2 takes no flags");
                return Err(Error::BADFLAGS);
            }
            open_fabric(input(info)?.fabric_attr, Abi::NEWEST, context)
        })
    }
}

unsafe fn open_fabric(
    attr: *const fi_fabric_attr,
    abi: Abi,
    context: *mut c_void,
) -> Result<*mut fid_fabric> {
    if attr.is_null() {
        return Err(Error::INVAL);
    }
    config::refresh();
    // SAFETY: the caller passes the program's attributes, with the size that they have in `abi`.
    let (name, fabric_name, api_version) = unsafe {
        if let Some(external) = external::open_fabric(attr, abi, context) {
            return external;
        }
        let api_version = if abi.0 == 0 { version(1, 4) } else { (*attr).api_version };
        (text((*attr).prov_name).ok_or(Error::INVAL)?, text((*attr).name), api_version)
    };
    let Some((name, provider)) = provider::named(&name) else {
        log!(Warn, Core, Fabric, "there is no provider named {name}");
        return Err(Error::NODEV);
    };
    let fid = Handle::<Arc<Fabric>>::fid(FI_CLASS_FABRIC, context);
    let c = fid_fabric { fid, ops: table(&OPS), api_version };
    let handle = Handle::publish(c, Arc::new(Fabric::new(provider, api_version)));
    opened::add_fabric(handle.cast(), name, fabric_name.map(String::from));
    Ok(handle)
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |own: &Arc<Fabric>| {
        ensure_unused(own.provider(), "fabric", own.users().count())?;
        opened::remove(fid);
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
