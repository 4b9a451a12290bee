//! The GPU options that domains and endpoints share, and a domain's own copy functions.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;

use super::domain_option::OptionValue;
use super::handle::{Handle, input, status};
use super::object::{check_flags, invalid, need_room};
use super::text::text;
use crate::abi::*;
use crate::config::log::Source;
use crate::error::{Error, Result};
use crate::hmem::{Failure, Outcome, OwnCopies, Place, Scope, Setting};
use crate::object::domain::Domain;
use crate::sys::bytes::SharedBytes;

pub fn setting_of(option: c_int) -> Option<Setting> {
    Some(match option {
        FI_OPT_CUDA_API_PERMITTED => Setting::ApiPermitted,
        FI_OPT_FI_HMEM_P2P => Setting::P2p,
        FI_OPT_HMEM_DEV_REG_COPY => Setting::MappedCopy,
        FI_OPT_HMEM_DMABUF => Setting::Dmabuf,
        FI_OPT_CUDA_SYNC_MEMOPS => Setting::SyncMemops,
        FI_OPT_ROCR_API_PERMITTED => Setting::RocrApiPermitted,
        FI_OPT_ROCR_DMABUF => Setting::RocrDmabuf,
        _ => return None,
    })
}

fn size_of_option(setting: Setting) -> usize {
    if setting == Setting::P2p { size_of::<c_int>() } else { size_of::<bool>() }
}

/// # Safety
/// The option's value is NULL or has room for its length, or for the option's type without one.
pub unsafe fn get(scope: &Scope, setting: Setting, option: OptionValue<&mut usize>) -> Result<()> {
    let size = size_of_option(setting);
    option.len.map_or(Ok(()), |len| need_room(len, size))?;
    if option.value.is_null() {
        return Err(Error::INVAL);
    }
    // SAFETY: the caller's promise.
    unsafe {
        match setting {
            Setting::P2p => option.value.cast::<c_int>().write_unaligned(scope.get(setting)),
            _ => option.value.cast::<bool>().write(scope.get(setting) != 0),
        }
    }
    Ok(())
}

/// The value that the program passes.
///
/// # Safety
/// As for `get`.
pub unsafe fn read(source: Source, setting: Setting, option: &OptionValue<usize>) -> Result<i32> {
    let size = size_of_option(setting);
    if option.value.is_null() || option.len.is_some_and(|len| len != size) {
        return Err(invalid!(source, Domain, "option {} takes {size} bytes", option.name));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe {
        match setting {
            Setting::P2p => option.value.cast::<c_int>().read_unaligned(),
            _ => (option.value.cast::<u8>().read() != 0).into(),
        }
    })
}

/// Sets it on a domain or one of its endpoints.
///
/// # Safety
/// As for `get`.
pub unsafe fn set(
    scope: &Scope,
    domain: &Domain,
    has_local_link: impl FnOnce() -> bool,
    setting: Setting,
    option: OptionValue<usize>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let value = unsafe { read(domain.provider().into(), setting, &option)? };
    // Asked only if it matters: it takes an endpoint's lock, which a ban must not wait for.
    let is_local = || setting != Setting::P2p || has_local_link();
    scope.set(setting, value, (domain.caps() & FI_HMEM != 0).then(is_local))
}

/// `fi_set_ops` on a domain.
pub unsafe extern "C" fn set_domain_ops(
    domain: *mut fid,
    name: *const c_char,
    flags: u64,
    ops: *mut c_void,
    _context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes an open handle, and the structure that the name stands for.
    status(|| unsafe {
        let domain: &Arc<Domain> = Handle::get(domain)?;
        if text(name).ok_or(Error::INVAL)? != "hmem_override_ops" {
            return Err(Error::NOSYS);
        }
        check_flags(domain.provider(), "fi_set_ops", flags, 0)?;
        let is_whole = *input(ops.cast::<usize>())? >= size_of::<fi_hmem_override_ops>();
        let ops = is_whole.then(|| *ops.cast::<fi_hmem_override_ops>());
        let ops = ops.filter(|it| it.copy_from_hmem_iov.is_some() && it.copy_to_hmem_iov.is_some());
        let incomplete = || invalid!(domain.provider(), Domain, "set every field of the override");
        domain.scope().set_own_copies(Arc::new(ops.ok_or_else(incomplete)?));
        Ok(())
    })
}

impl OwnCopies for fi_hmem_override_ops {
    fn read(&self, from: Place, out: &mut [u8]) -> Outcome<()> {
        let (to, len) = (out.as_mut_ptr().cast(), out.len());
        // SAFETY: the program's function, on memory that it registered and on ours.
        let copied = self.copy_from_hmem_iov.map(|copy| unsafe {
            copy(to, len, from.iface, from.device, &segment(from, len), 1, 0)
        });
        check_copied("copy_from_hmem_iov", copied, len)
    }

    fn write(&self, to: Place, data: SharedBytes<'_>) -> Outcome<()> {
        let (from, len) = (data.as_ptr().cast(), data.len());
        // SAFETY: as above.
        let copied = self
            .copy_to_hmem_iov
            .map(|copy| unsafe { copy(to.iface, to.device, &segment(to, len), 1, 0, from, len) });
        check_copied("copy_to_hmem_iov", copied, len)
    }
}

fn segment(place: Place, len: usize) -> iovec {
    iovec { iov_base: place.address as *mut c_void, iov_len: len }
}

fn check_copied(function: &str, copied: Option<ssize_t>, len: usize) -> Outcome<()> {
    let copied = copied.unwrap_or_default();
    if copied == len as ssize_t {
        return Ok(());
    }
    let error = if copied < 0 { Error::from_code(copied as i32) } else { Error::IO };
    Err(Failure::new(error, format!("the program's {function} returned {copied} for {len} bytes")))
}
