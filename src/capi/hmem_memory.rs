//! Device memory at the C edge: registering it, and finding it behind descriptors.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::handle::array;
use super::object::invalid;
use crate::abi::*;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::hmem::{self, Dmabuf, Registered, Scope, Segments};
use crate::limits::IOV_LIMIT;
use crate::object::buffer::Buffers;
use crate::object::domain::Domain;
use crate::object::region::Region;
use crate::sys::host_memory;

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

/// Our own descriptor of each segment, as the program may close its.
///
/// # Safety
/// As for `segments`.
unsafe fn dmabufs(domain: &Domain, attr: &fi_mr_attr) -> Result<ArrayVec<Dmabuf, IOV_LIMIT>> {
    let duplicate = |dmabuf: &fi_mr_dmabuf| {
        if dmabuf.fd < 0 {
            return Err(invalid!(domain.provider(), Mr, "{} is no descriptor", dmabuf.fd));
        }
        // SAFETY: the program keeps it open during the call, and the kernel checks it.
        let fd = unsafe { BorrowedFd::borrow_raw(dmabuf.fd) }.try_clone_to_owned()?;
        Ok(Dmabuf { fd: Arc::new(fd), offset: dmabuf.offset as usize })
    };
    // SAFETY: the caller's promise.
    unsafe { array(attr.mr_iov.cast(), attr.iov_count) }?.iter().map(duplicate).collect()
}

/// `None` for host memory.
///
/// # Safety
/// As for `segments`.
pub unsafe fn register(
    domain: &Domain,
    attr: &fi_mr_attr,
    flags: u64,
    memory: &Buffers,
) -> Result<Option<Registered>> {
    let has_hmem = domain.caps() & FI_HMEM != 0;
    if has_hmem && attr.iface == FI_HMEM_SYSTEM && flags & FI_HMEM_HOST_ALLOC == 0 {
        return Registered::found(domain.scope(), memory.spans());
    }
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
    // SAFETY: the caller's promise.
    let dmabufs = (flags & FI_MR_DMABUF != 0).then(|| unsafe { dmabufs(domain, attr) });
    let mut dmabufs = dmabufs.transpose()?.into_iter().flatten();
    let spans = memory.spans().iter().map(|&span| (span, dmabufs.next()));
    Registered::new(domain.scope(), (attr.iface, device), spans, flags)
}

/// Whether a buffer is known, with no call into a driver, to be the host's.
///
/// # Safety
/// `desc` is NULL or the descriptor of an open region.
#[inline(always)]
pub unsafe fn is_surely_host(start: *const c_void, desc: *mut c_void) -> bool {
    // SAFETY: the caller's promise.
    match unsafe { desc.cast::<Region>().as_ref() } {
        Some(region) if region.device().is_none() => true,
        _ => is_heap_or_stack(start),
    }
}

#[cold]
#[inline(never)]
fn is_heap_or_stack(start: *const c_void) -> bool {
    start.is_null() || host_memory::is_heap_or_stack(start.addr())
}

/// Tells `buffers` which of its segments are on a device. `descs` may be empty.
///
/// # Safety
/// Each descriptor is NULL or that of an open region.
#[cold]
pub unsafe fn locate(
    buffers: Buffers,
    descs: &[*mut c_void],
    scope: &Arc<Scope>,
) -> Result<Buffers> {
    let may_be_on_device = buffers.spans().iter().enumerate().filter_map(|(place, &span)| {
        // SAFETY: the caller's promise.
        match descs.get(place).and_then(|desc| unsafe { desc.cast::<Region>().as_ref() }) {
            Some(region) => region.device().map(|device| (span, Some(device))),
            None => Some((span, None)),
        }
    });
    Ok(match Segments::of(scope, may_be_on_device)? {
        Some(segments) => buffers.with_device(Arc::new(segments)),
        None => buffers,
    })
}
