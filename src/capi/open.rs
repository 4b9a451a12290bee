//! `fi_open`: objects that belong to the process rather than to a provider.

use std::ffi::{c_char, c_int, c_void};

use super::handle::{output, status};
use super::object::outcome;
use super::text::text;
use crate::abi::{fid, version};
use crate::backend;
use crate::capi::getinfo::{self, NEWEST_API};
use crate::error::{Error, Result};

type Opener = fn(context: *mut c_void) -> Result<*mut fid>;

const OBJECTS: &[(&str, Opener)] = &[
    ("logging", super::log::open),
    ("hmem", super::hmem::open),
    ("weft-inspector", super::inspector::open),
];

pub unsafe extern "C" fn fi_open(
    api_version: u32,
    name: *const c_char,
    attr: *mut c_void,
    attr_len: usize,
    flags: u64,
    handle: *mut *mut fid,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        unsafe {
            // This library keeps no registration cache for a monitor to inform, but a back end does.
            if text(name).is_some_and(|name| name.eq_ignore_ascii_case("mr_cache")) {
                crate::config::refresh();
                let backend = getinfo::load_for_survey().or(backend::loaded());
                let open = backend.and_then(|backend| backend.open).ok_or(Error::NOSYS)?;
                output(handle)?;
                return outcome(open(api_version, name, attr, attr_len, flags, handle, context));
            }
        }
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
