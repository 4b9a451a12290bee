//! Memory registration.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::Arc;

use super::handle::{Handle, array, input, output, status};
use super::hmem_memory;
use super::object::{check_flags, ensure_unused, in_out, invalid, need_room, object, open};
use super::unsupported::fid_ops;
use crate::abi::*;
use crate::error::{Error, Result};
use crate::hmem::Registered;
use crate::limits::IOV_LIMIT;
use crate::object::buffer::Buffers;
use crate::object::counter::Counter;
use crate::object::domain::Domain;
use crate::object::event_queue::{Event, Subject};
use crate::object::region::{Region, Registration};
use crate::object::{Held, Holdable};

type RegionHandle = Handle<Arc<Region>>;

const FLAGS: u64 = FI_RMA_EVENT | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY;
const KEY_SIZE: usize = size_of::<u64>();

object!(Arc<Region>, fid_mr, fi_ops { bind: Some(bind), control: Some(control), ..fid_ops(close) });

pub static OPS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register_buffer),
    regv: Some(register_vector),
    regattr: Some(register_attributes),
};

unsafe extern "C" fn register_buffer(
    domain: *mut fid,
    buffer: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    region: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let segment = iovec { iov_base: buffer.cast_mut(), iov_len: len };
    // SAFETY: the same contract.
    unsafe { register_vector(domain, &segment, 1, access, offset, key, flags, region, context) }
}

unsafe extern "C" fn register_vector(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    region: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let rest = fi_mr_attr::default();
    let attr = fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..rest };
    // SAFETY: the same contract.
    unsafe { register_attributes(domain, &attr, flags, region) }
}

unsafe extern "C" fn register_attributes(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    result: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let domain = Handle::<Arc<Domain>>::get(domain)?;
            let allowed = FLAGS | if domain.caps() & FI_HMEM != 0 { FI_MR_DMABUF } else { 0 };
            check_flags(domain.provider(), "memory registration", flags, allowed)?;
            let attr = attributes(attr, domain)?;
            let region = Region::open(domain, registration(domain, &attr, flags)?)?;
            let fid = RegionHandle::fid(FI_CLASS_MR, attr.context);
            let mem_desc = Arc::as_ptr(&region).cast_mut().cast();
            let handle = Handle::publish(fid_mr { fid, mem_desc, key: region.key() }, region);
            if let Some(queue) = domain.registration_queue() {
                // Another thread may read the event before this call returns.
                result.write(handle);
                let subject =
                    Subject { fid: handle as usize, context: attr.context as usize, data: 0 };
                queue.push(Event::control(FI_MR_COMPLETE, subject));
            }
            Ok(handle)
        })
    }
}

/// The fields that a program of this API version has, and zeros for the rest.
unsafe fn attributes(attr: *const fi_mr_attr, domain: &Domain) -> Result<fi_mr_attr> {
    // Headers that have FI_HMEM have `iface` too, whatever version the program asks for.
    let least = if domain.caps() & FI_HMEM != 0 { version(1, 10) } else { 0 };
    let api_version = domain.api_version().max(least);
    let first_missing = [
        (version(1, 5), offset_of!(fi_mr_attr, auth_key_size)),
        (version(1, 10), offset_of!(fi_mr_attr, iface)),
        (version(2, 0), offset_of!(fi_mr_attr, hmem_data)),
    ];
    let missing = first_missing.into_iter().find(|&(since, _)| api_version < since);
    let len = missing.map_or(size_of::<fi_mr_attr>(), |(_, offset)| offset);
    let mut whole = fi_mr_attr::default();
    if attr.is_null() {
        return Err(Error::INVAL);
    }
    // SAFETY: the program's structure has `len` bytes, and ours at least as many.
    unsafe { attr.cast::<u8>().copy_to_nonoverlapping((&raw mut whole).cast(), len) };
    Ok(whole)
}

unsafe fn registration(domain: &Domain, attr: &fi_mr_attr, flags: u64) -> Result<Registration> {
    let provider = domain.provider();
    if attr.iov_count > IOV_LIMIT {
        return Err(invalid!(provider, Mr, "a region has at most {IOV_LIMIT} segments"));
    }
    // SAFETY: the caller passes the program's attributes, and it lends the memory until `close`.
    unsafe {
        if attr.auth_key_size > 0
            && (attr.auth_key_size != domain.auth_key().len()
                || array(attr.auth_key, attr.auth_key_size)? != domain.auth_key())
        {
            return Err(invalid!(provider, Mr, "a region's auth_key must be its domain's"));
        }
        let segments = hmem_memory::segments(domain, attr, flags)?;
        if let Some(segment) = segments.iter().find(|segment| !is_memory(segment)) {
            let (start, len) = (segment.iov_base, segment.iov_len);
            return Err(invalid!(provider, Mr, "{len} bytes at {start:p} are not memory"));
        }
        let parent = (!attr.base_mr.is_null()).then(|| RegionHandle::get(attr.base_mr));
        let (parent, memory) = (parent.transpose()?, Buffers::from_iovecs(&segments)?);
        let device = match parent {
            // A part is of the same kind as the whole, whatever its own attributes say.
            Some(parent) => parent.device().map(Registered::part),
            None => hmem_memory::register(domain, attr, flags, &memory)?,
        };
        Ok(Registration {
            // The program lends it for writing wherever `rights` lets a peer write.
            memory: memory.into_mut(),
            device,
            rights: attr.access,
            requested_key: attr.requested_key,
            parent: parent.map(|parent| Held::new(parent)),
        })
    }
}

/// NULL starts a segment only if it is empty or the whole address space.
fn is_memory(segment: &iovec) -> bool {
    match segment.iov_base.addr() {
        0 => segment.iov_len == 0 || segment.iov_len >= isize::MAX as usize,
        start => start.checked_add(segment.iov_len).is_some(),
    }
}

unsafe extern "C" fn bind(fid: *mut fid, target: *mut fid, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the program passes open handles or NULL.
        let (region, class, counter) = unsafe {
            (RegionHandle::get(fid)?, input(target)?.fclass, Handle::<Arc<Counter>>::get(target))
        };
        let provider = region.domain().provider();
        match (counter, class as u32) {
            (Ok(counter), _) if std::ptr::eq(counter.domain(), region.domain()) => {
                check_flags(provider, "fi_mr_bind", flags, FI_REMOTE_WRITE)?;
                if flags == 0 { Ok(()) } else { region.bind(counter) }
            }
            (Ok(_), _) => Err(invalid!(provider, Mr, "the counter is another domain's")),
            // Every endpoint of the domain reaches the region already.
            (_, FI_CLASS_EP | FI_CLASS_SEP | FI_CLASS_RX_CTX | FI_CLASS_TX_CTX) => {
                check_flags(provider, "fi_mr_bind", flags, 0)
            }
            _ => Err(invalid!(provider, Mr, "a region binds only to a counter or an endpoint")),
        }
    })
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let region = RegionHandle::get(fid)?;
        match command {
            // A region is enabled from the start, and lets go of pages that go stale.
            FI_ENABLE => Ok(()),
            FI_REFRESH => {
                let flags = *input(argument.cast::<u64>())?;
                check_flags(region.domain().provider(), "fi_mr_refresh", flags, 0)
            }
            FI_GET_RAW_MR => raw_key(region, input(argument.cast())?),
            _ => Err(Error::NOSYS),
        }
    })
}

unsafe fn raw_key(region: &Region, attr: &fi_mr_raw_attr) -> Result<()> {
    check_flags(region.domain().provider(), "fi_mr_raw_attr", attr.flags, 0)?;
    // SAFETY: the caller passes the program's outputs.
    unsafe {
        need_room(in_out(attr.key_size)?, KEY_SIZE)?;
        output(attr.base_addr)?.write(region.base());
        output(attr.raw_key.cast())?.write(region.key().to_le_bytes());
    }
    Ok(())
}

/// `fi_mr_map_raw`. A raw key is the key's bytes, so mapping one takes no resource.
pub unsafe fn map_raw_key(domain: &Domain, map: &fi_mr_map_raw) -> Result<()> {
    check_flags(domain.provider(), "fi_mr_map_raw", map.flags, 0)?;
    if map.key_size != KEY_SIZE {
        return Err(invalid!(domain.provider(), Mr, "a raw key has {KEY_SIZE} bytes"));
    }
    // SAFETY: the caller passes the program's key and output.
    unsafe { output(map.key)?.write(u64::from_le_bytes(*input(map.raw_key.cast())?)) };
    Ok(())
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |region: &Arc<Region>| {
        ensure_unused(region.domain().provider(), "memory region", region.users().count())?;
        region.close();
        if let Some(queue) = region.domain().registration_queue() {
            queue.withdraw(fid.addr());
        }
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
