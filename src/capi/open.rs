//! `fi_open`: objects that belong to the process rather than to a provider.

use std::ffi::{c_char, c_int, c_void};

use super::handle::{output, status};
use super::text::text;
use crate::abi::{fid, version};
use crate::capi::getinfo::NEWEST_API;
use crate::error::{Error, Result};

type Opener = fn(context: *mut c_void) -> Result<*mut fid>;

/// There is no "mr_cache": the library keeps no registration cache for a monitor to inform.
const OBJECTS: &[(&str, Opener)] = &[
    ("logging", super::log::open),
    ("hmem", super::hmem::open),
    ("weft-inspector", super::inspector::open),
];

pub unsafe extern "C" fn fi_open(
    api_version: u32,
    name: *const c_char,
    _attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    handle: *mut *mut fid,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let (name, handle) = unsafe { (text(name).ok_or(Error::INVAL)?, output(handle)?) };
        let object = OBJECTS.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        let (_, open) = object.filter(|_| api_version <= NEWEST_API).ok_or(Error::NOSYS)?;
        if api_version < version(1, 13) || attr_len != 0 {
            return Err(Error::INVAL);
        }
        if flags != 0 {
            return Err(Error::BADFLAGS);
        }
        crate::config::refresh();
        handle.write(open(context)?);
        Ok(())
    })
}
