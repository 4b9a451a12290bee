//! Poll sets, which 1.x programs use.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::handle::{Handle, counted, input, status, table};
use super::object::{check_flags, ensure_unused, object, open};
use super::unsupported::fid_ops;
use super::wait::waitable;
use crate::abi::*;
use crate::error::Error;
use crate::object::domain::Domain;
use crate::object::poll_set::PollSet;

object!(PollSet, fid_poll, fid_ops(close));

static OPS: fi_ops_poll = fi_ops_poll {
    size: size_of::<fi_ops_poll>(),
    poll: Some(poll),
    poll_add: Some(add),
    poll_del: Some(remove),
};

pub unsafe extern "C" fn fi_poll_open(
    domain: *mut fid_domain,
    attr: *mut fi_poll_attr,
    set: *mut *mut fid_poll,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(set, || {
            let domain = Handle::<Arc<Domain>>::get(domain)?;
            check_flags(domain.provider(), "fi_poll_open", input(attr)?.flags, 0)?;
            let fid = Handle::<PollSet>::fid(FI_CLASS_POLL, null_mut());
            Ok(Handle::publish(fid_poll { fid, ops: table(&OPS) }, PollSet::new(domain)))
        })
    }
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, count: c_int) -> c_int {
    // SAFETY: the program passes an open handle, and room for `count` contexts or NULL.
    counted(|| unsafe {
        let count = usize::try_from(count).ok().filter(|&count| count == 0 || !contexts.is_null());
        let report = |place, context| contexts.add(place).write(context as *mut c_void);
        Ok(Handle::<PollSet>::get(set)?.poll(count.ok_or(Error::INVAL)?, report))
    }) as c_int
}

unsafe extern "C" fn add(set: *mut fid_poll, member: *mut fid, flags: u64) -> c_int {
    // SAFETY: the program passes open handles or NULL.
    status(|| unsafe {
        let set = Handle::<PollSet>::get(set)?;
        check_flags(set.domain().provider(), "fi_poll_add", flags, 0)?;
        set.add(&waitable(member)?, (*member).context as usize);
        Ok(())
    })
}

unsafe extern "C" fn remove(set: *mut fid_poll, member: *mut fid, flags: u64) -> c_int {
    // SAFETY: the program passes open handles or NULL.
    status(|| unsafe {
        let set = Handle::<PollSet>::get(set)?;
        check_flags(set.domain().provider(), "fi_poll_del", flags, 0)?;
        set.remove(&waitable(member)?)
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |set: &PollSet| ensure_unused(set.domain().provider(), "poll set", set.len());
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
