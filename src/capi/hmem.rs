//! `fi_open("hmem")`: a handle on the process-wide GPU settings, which outlive it.

use std::ffi::{c_int, c_void};

use super::handle::{Handle, input, output, status, table};
use super::object::{close_freely, object};
use super::unsupported::fid_ops;
use crate::abi::*;
use crate::error::{Error, Result};
use crate::hmem::{self, Origin, Vendor, process};

struct Settings;

object!(Settings, fid_hmem, fid_ops(close_freely::<Settings>), const SURVIVES_FORKS: bool = true;);

static OPS: fi_ops_hmem = fi_ops_hmem {
    size: size_of::<fi_ops_hmem>(),
    set_attr: Some(set_attr),
    get_attr: Some(get_attr),
    query: Some(query),
};

pub fn open(context: *mut c_void) -> Result<*mut fid> {
    let fid = Handle::<Settings>::fid(FI_CLASS_HMEM, context);
    Ok(Handle::publish(fid_hmem { fid, ops: table(&OPS) }, Settings).cast())
}

/// What every call starts with.
///
/// # Safety
/// `handle` is NULL or an open `fid`.
unsafe fn begin(handle: *mut fid_hmem, iface: fi_hmem_iface) -> Result<Vendor> {
    // SAFETY: the caller's promise.
    unsafe { Handle::<Settings>::get(handle)? };
    crate::config::refresh();
    hmem::check_interface(iface).map_err(|failure| failure.report("use the hmem handle"))
}

unsafe extern "C" fn set_attr(
    handle: *mut fid_hmem,
    iface: fi_hmem_iface,
    setting: fi_hmem_setting,
    value: c_int,
) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let vendor = unsafe { begin(handle, iface)? };
        let outcome = process::set(vendor.setting(setting)?, value);
        super::external::apply_settings();
        outcome
    })
}

unsafe extern "C" fn get_attr(
    handle: *mut fid_hmem,
    iface: fi_hmem_iface,
    setting: fi_hmem_setting,
    value: *mut c_int,
    origin: *mut fi_hmem_origin,
) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let (vendor, value, origin) =
            unsafe { (begin(handle, iface)?, output(value)?, output(origin)) };
        let in_force = process::get(vendor.setting(setting)?);
        value.write(in_force.0);
        if let Ok(origin) = origin {
            origin.write(match in_force.1 {
                Origin::Default => FI_HMEM_ORIGIN_DEFAULT,
                Origin::Program => FI_HMEM_ORIGIN_PROGRAM,
                Origin::Admin => FI_HMEM_ORIGIN_ADMIN,
            });
        }
        Ok(())
    })
}

unsafe extern "C" fn query(
    handle: *mut fid_hmem,
    iface: fi_hmem_iface,
    caps: *mut fi_hmem_caps,
) -> c_int {
    status(|| {
        // SAFETY: the C contract; every version of the structure starts with its size.
        let (vendor, room) = unsafe { (begin(handle, iface)?, *input(caps.cast::<usize>())?) };
        if room <= size_of::<usize>() {
            return Err(Error::INVAL);
        }
        let facts = hmem::caps(vendor);
        let answer = fi_hmem_caps {
            size: room.min(size_of::<fi_hmem_caps>()),
            device_count: facts.devices,
            p2p: facts.p2p,
            ipc: facts.ipc,
            dmabuf: facts.dmabuf,
            mapped_copy: facts.mapped_copy,
            async_copy: facts.async_copy,
            virtual_memory: facts.virtual_memory,
            managed_memory: facts.managed_memory,
        };
        // SAFETY: the caller has room for this much.
        unsafe { caps.cast::<u8>().copy_from((&raw const answer).cast(), answer.size) };
        Ok(())
    })
}
