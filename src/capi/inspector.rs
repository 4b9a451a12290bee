//! `fi_open("weft-inspector")`: what the tools of this release ask of the library. It is no part of
//! the interface, and `weft-stat` and `fi_info` each declare the structure.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;

use super::handle::{Handle, or_else};
use super::object::{close_freely, object};
use super::unsupported::fid_ops;
use crate::abi::{FI_CLASS_UNSPEC, fid};
use crate::endpoint::registry;
use crate::error::{Error, Result};
use crate::proto::select;

/// Each returns text that is never freed, or NULL.
#[repr(C)]
pub struct Calls {
    fid: fid,
    protocols: extern "C" fn() -> *mut c_char,
    describe_other: unsafe extern "C" fn(shift: isize) -> *mut c_char,
}

pub struct Inspector;

object!(Inspector, Calls, fid_ops(close_freely::<Inspector>));

pub fn open(context: *mut c_void) -> Result<*mut fid> {
    let fid = Handle::<Inspector>::fid(FI_CLASS_UNSPEC, context);
    Ok(Handle::publish(Calls { fid, protocols, describe_other }, Inspector).cast())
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
