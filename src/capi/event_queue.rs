//! Event queues.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::Arc;

use super::blocking::{Pause, weft_eq_sread};
use super::error_entry::{Detail, REJECTED, strerror};
use super::handle::{Handle, array, counted, input, table};
use super::object::{check_flags, close_unused, copy_out, object, open};
use super::unsupported::fid_ops;
use super::wait::{self, ensure_may_block, wait_kind};
use crate::abi::*;
use crate::error::{Error, Result};
use crate::object::event_queue::{Event, EventFailure, EventQueue};
use crate::object::fabric::Fabric;
use crate::object::wait::Waitable;

type Queue = Handle<Arc<EventQueue>>;

object!(Arc<EventQueue>, fid_eq, fi_ops { control: Some(wait::control), ..fid_ops(close) });

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: Some(read),
    readerr: Some(read_failure),
    write: Some(write),
    sread: Some(weft_eq_sread),
    strerror: Some(strerror),
};

pub unsafe extern "C" fn fi_eq_open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    queue: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(queue, || {
            let (fabric, attr) = (Handle::<Arc<Fabric>>::get(fabric)?, input(attr)?);
            check_flags(fabric.provider(), "fi_eq_open", attr.flags, FI_WRITE | FI_AFFINITY)?;
            let kind = wait_kind(fabric.provider(), attr.wait_obj, attr.wait_set)?;
            let queue = EventQueue::open(fabric, attr.size, kind)?;
            let fid = Queue::fid(FI_CLASS_EQ, context);
            Ok(Handle::publish(fid_eq { fid, ops: table(&OPS) }, queue))
        })
    }
}

/// Whether `flags` asks for a peek, the only thing that it may ask for.
fn is_peek(queue: &EventQueue, flags: u64) -> Result<bool> {
    check_flags(queue.fabric().provider(), "reading an event queue", flags, FI_PEEK)?;
    Ok(flags != 0)
}

/// What stores an event in the program's buffer. Only connection data may be cut short.
unsafe fn deliverer(
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
) -> Result<impl Fn(&Event) -> Result<usize>> {
    if buffer.is_null() && len > 0 {
        return Err(Error::INVAL);
    }
    Ok(move |event: &Event| {
        let needed = match event.kind {
            FI_CONNREQ | FI_CONNECTED => event.bytes.len().min(size_of::<fi_eq_cm_entry>()),
            _ => event.bytes.len(),
        };
        if len < needed {
            return Err(Error::TOOSMALL);
        }
        // SAFETY: the caller passes the program's outputs.
        unsafe {
            if !kind.is_null() {
                kind.write(event.kind);
            }
            Ok(copy_out(&event.bytes, buffer, len))
        }
    })
}

unsafe extern "C" fn read(
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: the program passes an open handle, and valid outputs or NULL.
    counted(|| unsafe {
        let queue = Queue::get(queue)?;
        queue.read(is_peek(queue, flags)?, deliverer(kind, buffer, len)?)
    })
}

/// One step of `fi_eq_sread`.
pub unsafe extern "C" fn read_blocking(
    pause: &mut Pause,
    queue: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    len: usize,
    milliseconds: c_int,
    flags: u64,
) -> isize {
    pause.step(milliseconds, |waiting| {
        // SAFETY: the program passes an open handle, and valid outputs or NULL.
        let (queue, deliver) = unsafe { (Queue::get(queue)?, deliverer(kind, buffer, len)?) };
        ensure_may_block(queue.fabric().provider(), "fi_eq_sread", queue.wait())?;
        queue.read_blocking(is_peek(queue, flags)?, waiting, deliver)
    })
}

unsafe extern "C" fn read_failure(
    queue: *mut fid_eq,
    entry: *mut fi_eq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: the program passes an open handle, and an entry as long as its API version says.
    counted(|| unsafe {
        let queue = Queue::get(queue)?;
        let api_version = queue.fabric().api_version();
        if entry.is_null() {
            return Err(Error::INVAL);
        }
        let peek = is_peek(queue, flags)?;
        queue.read_failure(peek, |EventFailure { subject, failure, refusal }| {
            let refusal = refusal.as_deref();
            (*entry).fid = subject.fid as *mut fid;
            (*entry).context = subject.context as *mut c_void;
            (*entry).data = subject.data;
            (*entry).err = failure.error.code();
            let has_data = refusal.is_some_and(|data| !data.is_empty());
            (*entry).prov_errno = if has_data { REJECTED } else { failure.error.code() };
            let (data, size) = (&raw mut (*entry).err_data, &raw mut (*entry).err_data_size);
            let detail = refusal.map_or(Detail::Text(&failure.cause), Detail::Bytes);
            detail.write(queue.error_data(), api_version, data, size);
        })?;
        let old_size = offset_of!(fi_eq_err_entry, err_data_size);
        Ok(if api_version < version(1, 5) { old_size } else { size_of::<fi_eq_err_entry>() })
    })
}

unsafe extern "C" fn write(
    queue: *mut fid_eq,
    kind: u32,
    entry: *const c_void,
    len: usize,
    flags: u64,
) -> isize {
    counted(|| {
        // SAFETY: the program passes an open handle, and `len` bytes or NULL.
        let (queue, bytes) = unsafe { (Queue::get(queue)?, array(entry.cast::<u8>(), len)?) };
        check_flags(queue.fabric().provider(), "fi_eq_write", flags, 0)?;
        queue.write(kind, bytes).map(|()| len)
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: the program passes an open handle.
    unsafe { close_unused(fid, |queue: &EventQueue| (queue.fabric().provider(), "event queue")) }
}
