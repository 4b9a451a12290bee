//! Device memory at the C edge: registering it, and finding it behind descriptors.

use std::ffi::c_void;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::handle::array;
use super::object::invalid;
use crate::abi::*;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::hmem::{self, Registered, Scope, Segments};
use crate::limits::IOV_LIMIT;
use crate::object::buffer::Buffers;
use crate::object::domain::Domain;
use crate::object::region::Region;

/// The segments that a registration names, by address even if it gives dmabuf descriptors.
///
/// # Safety
/// `attr` is the program's, with at most `IOV_LIMIT` segments.
pub unsafe fn segments(
    domain: &Domain,
    attr: &fi_mr_attr,
    flags: u64,
) -> Result<ArrayVec<iovec, IOV_LIMIT>> {
    if flags & FI_MR_DMABUF == 0 {
        // SAFETY: the caller's promise.
        return Ok(unsafe { array(attr.mr_iov, attr.iov_count) }?.iter().copied().collect());
    }
    if !attr.base_mr.is_null() {
        return Err(invalid!(domain.provider(), Mr, "a dmabuf region cannot have a base_mr"));
    }
    let segment = |dmabuf: &fi_mr_dmabuf| {
        if dmabuf.base_addr.is_null() {
            log!(Warn, domain.provider(), Mr, "a dmabuf region needs its base_addr");
            return Err(Error::OPNOTSUPP);
        }
        let iov_base = dmabuf.base_addr.wrapping_byte_add(dmabuf.offset as usize);
        Ok(iovec { iov_base, iov_len: dmabuf.len })
    };
    // SAFETY: the caller's promise; the two kinds of segment share the field.
    unsafe { array(attr.mr_iov.cast(), attr.iov_count) }?.iter().map(segment).collect()
}

/// `None` for host memory.
pub fn register(
    domain: &Domain,
    attr: &fi_mr_attr,
    flags: u64,
    memory: &Buffers,
) -> Result<Option<Registered>> {
    let has_hmem = domain.caps() & FI_HMEM != 0;
    // Without FI_HMEM the field may be uninitialised, but device memory must not pass for host's.
    if attr.iface == FI_HMEM_SYSTEM || (!has_hmem && attr.iface > FI_HMEM_SYNAPSEAI) {
        return Ok(None);
    }
    hmem::check_interface(attr.iface).map_err(|why| why.report("register memory"))?;
    if !has_hmem {
        let provider = domain.provider();
        log!(Warn, provider, Mr, "no device memory: the domain was opened without FI_HMEM");
        return Err(Error::NOSYS);
    }
    // SAFETY: the interface says which member the program set.
    let device = unsafe { attr.device.cuda } as u64;
    Registered::new(domain.scope(), (attr.iface, device), memory.spans(), flags)
}

/// # Safety
/// `desc` is NULL, or the descriptor of a region that stays open for `'a`.
#[inline(always)]
unsafe fn device_of<'a>(desc: *mut c_void) -> Option<&'a Registered> {
    // SAFETY: the caller's promise.
    unsafe { desc.cast::<Region>().as_ref() }?.device()
}

/// # Safety
/// Each descriptor is NULL or that of an open region.
#[inline(always)]
pub unsafe fn names_device(descs: &[*mut c_void]) -> bool {
    // SAFETY: the caller's promise.
    descs.iter().any(|&desc| unsafe { device_of(desc) }.is_some())
}

/// Tells `buffers` which of its segments are on a device.
///
/// # Safety
/// As for `names_device`.
#[cold]
pub unsafe fn locate(
    buffers: Buffers,
    descs: &[*mut c_void],
    scope: &Arc<Scope>,
) -> Result<Buffers> {
    let described = buffers.spans().iter().zip(descs);
    // SAFETY: the caller's promise.
    let on_device =
        described.filter_map(|(&span, &desc)| Some((span, unsafe { device_of(desc) }?)));
    let segments = Segments::of(scope, on_device)?;
    Ok(buffers.with_device(Arc::new(segments)))
}
