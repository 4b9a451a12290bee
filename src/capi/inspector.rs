//! `fi_open("weft-inspector")`: what the tools of this release ask of the library. It is no part of
//! the interface, and `weft-stat` and `fi_info` each declare the structure.

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};

use super::getinfo::external::plugin_for;
use super::handle::{Handle, or_else};
use super::object::{close_freely, object};
use super::text::text;
use super::unsupported::fid_ops;
use crate::abi::{FI_CLASS_UNSPEC, fid};
use crate::backend;
use crate::endpoint::registry;
use crate::error::{Error, Result};
use crate::proto::select;
use crate::sys::{lasting, loader};

/// Each returns text that is never freed, or NULL.
#[repr(C)]
pub struct Calls {
    fid: fid,
    protocols: extern "C" fn() -> *mut c_char,
    describe_other: unsafe extern "C" fn(shift: isize) -> *mut c_char,
    library_of: unsafe extern "C" fn(provider: *const c_char) -> *const c_char,
}

pub struct Inspector;

object!(Inspector, Calls, fid_ops(close_freely::<Inspector>));

pub fn open(context: *mut c_void) -> Result<*mut fid> {
    let fid = Handle::<Inspector>::fid(FI_CLASS_UNSPEC, context);
    Ok(Handle::publish(Calls { fid, protocols, describe_other, library_of }, Inspector).cast())
}

fn give(make: impl FnOnce() -> Option<String>) -> *mut c_char {
    let text = || CString::new(make()?).ok();
    or_else(null_mut(), || text().map(CString::into_raw).ok_or(Error::OTHER))
}

extern "C" fn protocols() -> *mut c_char {
    give(|| Some(select::table()))
}

/// # Safety
/// As for `registry::describe_other`.
unsafe extern "C" fn describe_other(shift: isize) -> *mut c_char {
    let mut text = String::new();
    // SAFETY: the caller's promise.
    give(move || unsafe { registry::describe_other(shift, &mut text) }.ok().map(|()| text))
}

/// The file that serves a provider which `fi_getinfo` has named.
///
/// # Safety
/// `provider` is NULL or a C string.
unsafe extern "C" fn library_of(provider: *const c_char) -> *const c_char {
    or_else(null(), || {
        // SAFETY: the caller's promise.
        let name = unsafe { text(provider) }.ok_or(Error::INVAL)?;
        let backend = backend::loaded().filter(|backend| backend.serves(&name));
        let external = plugin_for(&name).map(|it| it.path()).or(backend.map(|it| it.path.clone()));
        let path = external.or_else(loader::own_path).ok_or(Error::OTHER)?;
        Ok(lasting::c_str(&path.to_string_lossy()).as_ptr())
    })
}
