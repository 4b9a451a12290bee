//! Wait sets, which 1.x programs use.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::blocking::{Pause, weft_wait};
use super::handle::{Handle, input, status, table};
use super::object::{check_flags, close_unused, invalid, object, open};
use super::unsupported::fid_ops;
use super::wait::{describe, wait_kind};
use crate::abi::*;
use crate::object::fabric::Fabric;
use crate::object::wait::{WaitKind, WaitSet};

object!(Arc<WaitSet>, fid_wait, fi_ops { control: Some(control), ..fid_ops(close) });

static OPS: fi_ops_wait = fi_ops_wait { size: size_of::<fi_ops_wait>(), wait: Some(weft_wait) };

pub unsafe extern "C" fn fi_wait_open(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    set: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(set, || {
            let (fabric, attr) = (Handle::<Arc<Fabric>>::get(fabric)?, input(attr)?);
            check_flags(fabric.provider(), "fi_wait_open", attr.flags, 0)?;
            let kind = wait_kind(fabric.provider(), attr.wait_obj, null_mut())?;
            if let WaitKind::None = kind {
                return Err(invalid!(fabric.provider(), Fabric, "a wait set needs a wait object"));
            }
            let fid = Handle::<Arc<WaitSet>>::fid(FI_CLASS_WAIT, null_mut());
            let set = Arc::new(WaitSet::new(fabric, kind)?);
            Ok(Handle::publish(fid_wait { fid, ops: table(&OPS) }, set))
        })
    }
}

/// One step of `fi_wait`.
pub unsafe extern "C" fn wait(pause: &mut Pause, set: *mut fid_wait, milliseconds: c_int) -> c_int {
    pause.step(milliseconds, |waiting| {
        // SAFETY: the program passes an open handle.
        unsafe { Handle::<Arc<WaitSet>>::get(set) }?.block(waiting).map_ok(|()| 0)
    }) as c_int
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let set = Handle::<Arc<WaitSet>>::get(fid)?;
        describe(set.kind(), || set.fd(), command, argument)
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: the program passes an open handle.
    unsafe { close_unused(fid, |set: &WaitSet| (set.fabric().provider(), "wait set")) }
}
