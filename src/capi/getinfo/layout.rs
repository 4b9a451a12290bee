//! Reading a `struct fi_info` of any age.
//!
//! The library always allocates today's sizes. But a program may build its own hints, on the
//! stack, with the shorter structures of the headers that it was compiled against.

use std::mem::offset_of;
use std::ptr::NonNull;
use std::slice;

use crate::abi::*;
use crate::capi::text::text;
use crate::error::{Error, Result};
use crate::info::Info;

/// The `N` of the symbol version `FABRIC_1.N`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Abi(pub u8);

impl Abi {
    /// That of this library's headers.
    pub const NEWEST: Self = Self(9);
    /// That of libfabric's next release, which brings `FI_XPU`.
    pub const XPU: Self = Self(10);

    /// The oldest ABI whose headers know this API version.
    pub fn of_api(api_version: u32) -> Self {
        let firsts = [(2, 5, 9), (2, 0, 8), (1, 20, 7), (1, 9, 3), (1, 7, 2), (1, 5, 1)];
        let known =
            firsts.into_iter().find(|&(major, minor, _)| api_version >= version(major, minor));
        Self(known.map_or(0, |(_, _, abi)| abi))
    }
}

pub(super) trait Grown: Copy + Default {
    /// Each ABI that added fields, oldest first, with the offset of the first of them.
    const ADDITIONS: &[(u8, usize)];

    /// A copy in which the fields that `abi` lacks are zero.
    ///
    /// # Safety
    /// `source` is NULL or valid in the size that it has in `abi`.
    unsafe fn widen(source: *const Self, abi: Abi) -> Option<Self> {
        let missing = Self::ADDITIONS.iter().find(|&&(added, _)| abi.0 < added);
        let size = missing.map_or(size_of::<Self>(), |&(_, offset)| offset);
        let mut whole = Self::default();
        (!source.is_null()).then(|| {
            // SAFETY: the caller's promise; any bytes are valid in these structures.
            unsafe { (&raw mut whole).cast::<u8>().copy_from(source.cast(), size) };
            whole
        })
    }
}

macro_rules! grown {
    ($($type:ty { $($abi:literal: $field:ident),* })*) => {$(
        impl Grown for $type {
            const ADDITIONS: &[(u8, usize)] = &[$(($abi, offset_of!($type, $field))),*];
        }
    )*};
}

grown! {
    fi_info { 2: nic }
    fi_tx_attr { 3: tclass }
    fi_rx_attr {}
    fi_ep_attr { 1: auth_key_size }
    fi_domain_attr { 1: cntr_cnt, 3: tclass, 7: max_ep_auth_key, 8: max_group_id, 9: max_cntr_value }
    fi_fabric_attr { 1: api_version }
}

/// The last fields of `ep_attr` and `domain_attr` in `Abi::XPU`: `xpu_ctx` and `max_xpu_ctx_cnt`.
///
/// # Safety
/// `info` is NULL or valid, with the sizes of `abi`.
pub(super) unsafe fn xpu_fields(info: *const fi_info, abi: Abi) -> [Option<NonNull<usize>>; 2] {
    fn after<T>(known: *mut T) -> Option<NonNull<usize>> {
        NonNull::new(known).and(NonNull::new(known.wrapping_add(1).cast()))
    }
    if abi < Abi::XPU {
        return [None; 2];
    }
    // SAFETY: the caller's promise.
    unsafe { info.as_ref() }
        .map_or([None; 2], |info| [after(info.ep_attr), after(info.domain_attr)])
}

/// An address or a key. `FI_AV_AUTH_KEY` is a size that stands for no bytes.
///
/// # Safety
/// `pointer` is NULL or valid for `size` bytes for `'a`.
pub(super) unsafe fn bytes<'a, T>(pointer: *const T, size: usize) -> Option<&'a [u8]> {
    let is_real = !pointer.is_null() && isize::try_from(size).is_ok();
    // SAFETY: the caller's promise.
    is_real.then(|| unsafe { slice::from_raw_parts(pointer.cast(), size) })
}

/// The `struct fi_info` given to a call on a fabric that was opened with this API version.
///
/// # Safety
/// `info` is NULL (which is `FI_EINVAL`) or valid.
pub unsafe fn read_info(info: *const fi_info, api_version: u32) -> Result<Info> {
    // SAFETY: the caller's promise. Headers are never older than the API version used with them.
    unsafe { read(info, Abi::of_api(api_version)) }.ok_or(Error::INVAL)
}

/// # Safety
/// `info` is NULL or valid, with the sizes of `abi`.
pub(super) unsafe fn read(info: *const fi_info, abi: Abi) -> Option<Info> {
    // SAFETY: the caller's promise.
    unsafe {
        let info = fi_info::widen(info, abi)?;
        let ep = fi_ep_attr::widen(info.ep_attr, abi).unwrap_or_default();
        let domain = fi_domain_attr::widen(info.domain_attr, abi).unwrap_or_default();
        let fabric = fi_fabric_attr::widen(info.fabric_attr, abi).unwrap_or_default();
        let owned = |start: *const u8, size| bytes(start, size).unwrap_or_default().to_vec();
        Some(Info {
            caps: info.caps,
            mode: info.mode,
            addr_format: info.addr_format,
            src_addr: owned(info.src_addr.cast(), info.src_addrlen),
            dest_addr: owned(info.dest_addr.cast(), info.dest_addrlen),
            handle: info.handle,
            tx: fi_tx_attr::widen(info.tx_attr, abi).unwrap_or_default(),
            rx: fi_rx_attr::widen(info.rx_attr, abi).unwrap_or_default(),
            ep,
            domain,
            fabric,
            ep_auth_key: owned(ep.auth_key, ep.auth_key_size),
            domain_auth_key: owned(domain.auth_key, domain.auth_key_size),
            domain_name: text(domain.name).map(String::from),
            fabric_name: text(fabric.name).map(String::from),
            prov_name: text(fabric.prov_name).map(String::from),
            nic: None,
        })
    }
}
