//! Options of a domain, and the three ways to reach them.
//!
//! Our headers use `fi_control`, and anyone's can use `fi_get_val` and `fi_set_val`. But libfabric's
//! own `fi_getopt` and `fi_setopt` take any handle for an endpoint, so on a domain they land in the
//! `cq_open` and `endpoint` slots. Those therefore take five registers and look at what they got.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::Arc;

use super::cq::fi_cq_open;
use super::domain::fi_endpoint2;
use super::handle::{Handle, input, status};
use super::hmem_options;
use crate::abi::*;
use crate::config::log::{Source, log};
use crate::error::{Error, Result};
use crate::hmem::Setting;
use crate::link::offers_shm;
use crate::object::domain::Domain;

/// No object lives below this address, and no standard option has a higher number.
const FIRST_PAGE: usize = 4096;

/// The program's value of an option.
pub struct OptionValue<Len> {
    pub level: c_int,
    pub name: c_int,
    pub value: *mut c_void,
    /// `None` from `fi_get_val` and `fi_set_val`, where the name implies the size.
    pub len: Option<Len>,
}

impl<Len> OptionValue<Len> {
    /// `FI_OPT_ENDPOINT` serves too, as libfabric's own headers know no other level.
    pub fn setting(&self, source: Source) -> Result<Setting> {
        let Self { level, name, .. } = *self;
        let is_level = level == FI_OPT_DOMAIN || level == FI_OPT_ENDPOINT;
        hmem_options::setting_of(name).filter(|_| is_level).ok_or_else(|| {
            log!(Info, source, Domain, "no option {name} at level {level}");
            Error::NOPROTOOPT
        })
    }
}

/// A kind of domain: what its options do, and the calls whose slots they share. Each function takes
/// the program's own arguments, which must be valid as the C interface says.
pub trait Options {
    unsafe fn get(domain: *mut fid_domain, option: OptionValue<&mut usize>) -> Result<()>;
    unsafe fn set(domain: *mut fid_domain, option: OptionValue<usize>) -> Result<()>;
    const OPEN_QUEUE: Slot<fi_cq_attr, fid_cq>;
    const OPEN_ENDPOINT: Slot<fi_info, fid_ep>;
}

impl Options for Domain {
    unsafe fn get(domain: *mut fid_domain, option: OptionValue<&mut usize>) -> Result<()> {
        // SAFETY: the caller passes the program's arguments.
        unsafe {
            let domain: &Arc<Self> = Handle::get(domain)?;
            hmem_options::get(domain.scope(), option.setting(domain.provider().into())?, option)
        }
    }

    unsafe fn set(domain: *mut fid_domain, option: OptionValue<usize>) -> Result<()> {
        // SAFETY: the caller passes the program's arguments.
        unsafe {
            let domain: &Arc<Self> = Handle::get(domain)?;
            let setting = option.setting(domain.provider().into())?;
            let is_local = || offers_shm(domain.provider());
            hmem_options::set(domain.scope(), domain, is_local, setting, option)
        }
    }

    const OPEN_QUEUE: Slot<fi_cq_attr, fid_cq> = fi_cq_open;
    const OPEN_ENDPOINT: Slot<fi_info, fid_ep> = fi_endpoint;
}

unsafe extern "C" fn fi_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { fi_endpoint2(domain, info, endpoint, 0, context) }
}

/// The `fi_control` commands that reach options; `FI_ENOSYS` for any other.
pub unsafe fn control<D: Options>(
    domain: *mut fid_domain,
    command: c_int,
    argument: *mut c_void,
) -> Result<()> {
    // SAFETY: the program passes the argument that the command takes.
    unsafe {
        let (level, name, value, len) = match command {
            FI_GET_VAL | FI_SET_VAL => {
                let variable = input(argument.cast::<fi_fid_var>())?;
                (FI_OPT_DOMAIN, variable.name, variable.val, None)
            }
            FI_GET_OPT | FI_SET_OPT => {
                let option = input(argument.cast::<fi_opt>())?;
                let len = option.optlen.as_mut().ok_or(Error::INVAL)?;
                (option.level, option.optname, option.optval, Some(len))
            }
            _ => return Err(Error::NOSYS),
        };
        match command {
            FI_GET_VAL | FI_GET_OPT => D::get(domain, OptionValue { level, name, value, len }),
            _ => D::set(domain, OptionValue { level, name, value, len: len.copied() }),
        }
    }
}

/// The level and name, if two registers hold those rather than an input and an output pointer.
/// The upper half of a register that holds an `int` is unspecified.
fn as_option(input: usize, output: usize) -> Option<(c_int, c_int)> {
    let (level, name) = (input as c_int, output as c_int);
    let is_level = level == FI_OPT_ENDPOINT || level == FI_OPT_DOMAIN;
    // A provider's options count up from a negative multiple of 2^16, whose top four bits are set.
    let is_providers = name >> 28 == -1 && name & 0xff00 == 0;
    let is_name = (0..FIRST_PAGE as c_int).contains(&name) || is_providers;
    let is_no_pointer = input != 0 && (input < FIRST_PAGE || !input.is_multiple_of(8));
    // The low half of one address in a few thousand looks like a name.
    let is_address =
        input == 0 && output.is_multiple_of(8) && (1..1 << 24).contains(&(output >> 32));
    (is_level && is_name && !is_address || is_no_pointer).then_some((level, name))
}

pub type Slot<In, Out> =
    unsafe extern "C" fn(*mut fid_domain, *mut In, *mut *mut Out, *mut c_void) -> c_int;
type WideSlot<In, Out> =
    unsafe extern "C" fn(*mut fid_domain, *mut In, *mut *mut Out, *mut c_void, usize) -> c_int;

const fn narrow<In, Out>(slot: WideSlot<In, Out>) -> Slot<In, Out> {
    // SAFETY: on x86-64 and AArch64 the fifth argument is a register, used only if it was passed.
    unsafe { transmute(slot) }
}

/// The `cq_open` slot.
pub const fn with_getopt<D: Options>() -> Slot<fi_cq_attr, fid_cq> {
    narrow(cq_open_or_getopt::<D>)
}

/// The `endpoint` slot.
pub const fn with_setopt<D: Options>() -> Slot<fi_info, fid_ep> {
    narrow(endpoint_or_setopt::<D>)
}

unsafe extern "C" fn cq_open_or_getopt<D: Options>(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    queue: *mut *mut fid_cq,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the program passes the arguments of one call or of the other.
    unsafe {
        let Some((level, name)) = as_option(attr.addr(), queue.addr()) else {
            return D::OPEN_QUEUE(domain, attr, queue, value);
        };
        status(|| {
            // Two NULL pointers look like an option too, and then `len` is whatever was lying there.
            let len = (name != 0).then(|| (len as *mut usize).as_mut().ok_or(Error::INVAL));
            let len = len.transpose()?;
            D::get(domain, OptionValue { level, name, value, len })
        })
    }
}

unsafe extern "C" fn endpoint_or_setopt<D: Options>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the program passes the arguments of one call or of the other.
    unsafe {
        let Some((level, name)) = as_option(info.addr(), endpoint.addr()) else {
            return D::OPEN_ENDPOINT(domain, info, endpoint, value);
        };
        status(|| D::set(domain, OptionValue { level, name, value, len: Some(len) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_and_pointers_are_told_apart() {
        let (heap, stack, dirt) = (0x5555_0000_12a0, 0x7ffd_f3a1_4b28, 0xdead_beef << 32);
        assert_eq!(as_option(heap, stack), None);
        assert_eq!(as_option(0, stack), None);
        assert_eq!(as_option(heap, 0), None);
        assert_eq!(as_option(0x5555 << 32, stack), None);
        assert_eq!(as_option(dirt, dirt | 10), Some((0, 10)));
        assert_eq!(as_option(dirt | 1, 100_000), Some((1, 100_000)));
        assert_eq!(as_option(64, 3), Some((64, 3)));
        let ours = FI_OPT_HMEM_DMABUF;
        assert_eq!(as_option(0, ours as u32 as usize), Some((0, ours)));
    }

    #[test]
    fn a_null_input_beside_any_address_is_no_option() {
        assert_eq!(as_option(0, 0x7ffe_f106_0040), None);
        for register in [0xf106_0040, 0xffff_ffff_f106_0040] {
            assert_eq!(as_option(0, register), Some((FI_OPT_ENDPOINT, register as c_int)));
        }
    }
}
