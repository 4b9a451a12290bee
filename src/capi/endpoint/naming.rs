//! `fi_getname` and `fi_setname`.

use std::ffi::{c_int, c_void};

use super::{Context, connected};
use crate::abi::*;
use crate::address::Address;
use crate::capi::handle::{Handle, array, status};
use crate::capi::object::{copy_out, in_out, invalid};
use crate::capi::unsupported::{takes1, takes2, takes3, takes4, takes5};
use crate::error::{Error, Result};
use crate::object::domain::Domain;
use crate::provider::Provider;

pub static OPS: fi_ops_cm = fi_ops_cm {
    setname: Some(set_name),
    getname: Some(get_name),
    getpeer: Some(connected::get_peer),
    connect: Some(connected::connect),
    accept: Some(connected::accept),
    shutdown: Some(connected::shut_down),
    join: Some(super::collective::fi_join),
    ..NO_OPS
};

pub const NO_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(takes3),
    getname: Some(takes3),
    getpeer: Some(takes3),
    connect: Some(takes4),
    listen: Some(takes1),
    accept: Some(takes3),
    reject: Some(takes4),
    shutdown: Some(takes2),
    join: Some(takes5),
};

/// Checks the kind of an address to listen at.
pub fn check_kind(domain: &Domain, address: Address) -> Result<Address> {
    let provider = domain.provider();
    if address.ip().is_none() != (provider == Provider::Shm) {
        return Err(invalid!(provider, EpCtrl, "{address} is no address of this provider"));
    }
    Ok(address)
}

/// Copies out as much of an address as fits, and its whole length.
///
/// # Safety
/// `len` is NULL or valid, and `buffer` is NULL or valid for writes of `*len` bytes.
pub unsafe fn copy_address_out(
    domain: &Domain,
    address: &Address,
    buffer: *mut c_void,
    len: *mut usize,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { copy_name_out(&domain.address_bytes(address), buffer, len) }
}

/// # Safety
/// As for `copy_address_out`.
pub unsafe fn copy_name_out(bytes: &[u8], buffer: *mut c_void, len: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise.
    let copied = unsafe { copy_out(bytes, buffer, std::mem::replace(in_out(len)?, bytes.len())) };
    if copied < bytes.len() { Err(Error::TOOSMALL) } else { Ok(()) }
}

unsafe extern "C" fn get_name(fid: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        let endpoint = &Handle::<Context>::get(fid)?.endpoint;
        copy_address_out(endpoint.domain(), &endpoint.address()?, buffer, len)
    })
}

unsafe extern "C" fn set_name(fid: *mut fid, name: *mut c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle and `len` bytes.
        let (own, name) = unsafe { (Handle::<Context>::get(fid)?, array(name.cast::<u8>(), len)?) };
        let (first, further) = (&own.shards()[0], &own.shards()[1..]);
        first.set_address(&check_kind(first.domain(), Address::from_bytes(name)?)?)?;
        further.iter().try_for_each(|shard| shard.follow(first))
    })
}
