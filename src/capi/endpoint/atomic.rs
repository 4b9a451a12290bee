//! `fi_atomic`: atomic operations on a peer's memory.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::atomic_operands::{Remote, Values, atomic, atomic_message};
use super::call::Call;
use super::context::Context;
use super::post::on;
use crate::abi::*;
use crate::capi::handle::{Handle, input, output, status};
use crate::capi::object::check_flags;
use crate::error::Error;
use crate::limits::ATOMIC_SIZE;
use crate::object::atomic::{Kind, Operation};
use crate::object::domain::Domain;

pub static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(readwrite),
    readwritev: Some(readwritev),
    readwritemsg: Some(readwritemsg),
    compwrite: Some(compwrite),
    compwritev: Some(compwritev),
    compwritemsg: Some(compwritemsg),
    writevalid: Some(writevalid),
    readwritevalid: Some(readwritevalid),
    compwritevalid: Some(compwritevalid),
};

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [Values::One(buf, count, desc), Values::Absent, Values::Absent];
            atomic(
                own,
                (Kind::Write, datatype, op),
                Call::plain(peer, context),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn writev(
    ep: *mut fid_ep,
    iov: *const fi_ioc,
    desc: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [Values::Many(iov, desc, count), Values::Absent, Values::Absent];
            atomic(
                own,
                (Kind::Write, datatype, op),
                Call::plain(peer, context),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            atomic_message(own, Kind::Write, input(msg)?, flags, [Values::Absent, Values::Absent])
        })
    }
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [Values::One(buf, count, null_mut()), Values::Absent, Values::Absent];
            atomic(
                own,
                (Kind::Write, datatype, op),
                Call::inject(peer, None),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn readwrite(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    desc: *mut c_void,
    result: *mut c_void,
    result_desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [
                Values::One(buf, count, desc),
                Values::Absent,
                Values::One(result, count, result_desc),
            ];
            atomic(
                own,
                (Kind::Fetch, datatype, op),
                Call::plain(peer, context),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn readwritev(
    ep: *mut fid_ep,
    iov: *const fi_ioc,
    desc: *mut *mut c_void,
    count: usize,
    resultv: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [
                Values::Many(iov, desc, count),
                Values::Absent,
                Values::Many(resultv, result_desc, result_count),
            ];
            atomic(
                own,
                (Kind::Fetch, datatype, op),
                Call::plain(peer, context),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn readwritemsg(
    ep: *mut fid_ep,
    msg: *const fi_msg_atomic,
    resultv: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            atomic_message(
                own,
                Kind::Fetch,
                input(msg)?,
                flags,
                [Values::Absent, Values::Many(resultv, result_desc, result_count)],
            )
        })
    }
}

unsafe extern "C" fn compwrite(
    ep: *mut fid_ep,
    buf: *const c_void,
    count: usize,
    desc: *mut c_void,
    compare: *const c_void,
    compare_desc: *mut c_void,
    result: *mut c_void,
    result_desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [
                Values::One(buf, count, desc),
                Values::One(compare, count, compare_desc),
                Values::One(result, count, result_desc),
            ];
            atomic(
                own,
                (Kind::Compare, datatype, op),
                Call::plain(peer, context),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn compwritev(
    ep: *mut fid_ep,
    iov: *const fi_ioc,
    desc: *mut *mut c_void,
    count: usize,
    comparev: *const fi_ioc,
    compare_desc: *mut *mut c_void,
    compare_count: usize,
    resultv: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let values = [
                Values::Many(iov, desc, count),
                Values::Many(comparev, compare_desc, compare_count),
                Values::Many(resultv, result_desc, result_count),
            ];
            atomic(
                own,
                (Kind::Compare, datatype, op),
                Call::plain(peer, context),
                values,
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn compwritemsg(
    ep: *mut fid_ep,
    msg: *const fi_msg_atomic,
    comparev: *const fi_ioc,
    compare_desc: *mut *mut c_void,
    compare_count: usize,
    resultv: *mut fi_ioc,
    result_desc: *mut *mut c_void,
    result_count: usize,
    flags: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            atomic_message(
                own,
                Kind::Compare,
                input(msg)?,
                flags,
                [
                    Values::Many(comparev, compare_desc, compare_count),
                    Values::Many(resultv, result_desc, result_count),
                ],
            )
        })
    }
}

/// # Safety
/// `ep` is NULL or an open handle, and `count` is NULL or valid for writes.
unsafe fn valid(
    ep: *mut fid_ep,
    kind: Kind,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        Handle::<Context>::get(ep)?;
        let size = Operation::new(kind, datatype, op)?.element_size();
        output(count)?.write(ATOMIC_SIZE / size);
        Ok(())
    })
}

unsafe extern "C" fn writevalid(
    ep: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe { valid(ep, Kind::Write, datatype, op, count) }
}

unsafe extern "C" fn readwritevalid(
    ep: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe { valid(ep, Kind::Fetch, datatype, op, count) }
}

unsafe extern "C" fn compwritevalid(
    ep: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe { valid(ep, Kind::Compare, datatype, op, count) }
}

pub unsafe extern "C" fn fi_query_atomic(
    domain: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    attr: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        let provider = Handle::<Arc<Domain>>::get(domain)?.provider();
        check_flags(
            provider,
            "fi_query_atomic",
            flags,
            FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC | FI_TAGGED | FI_HMEM,
        )?;
        let kind = match flags & !FI_HMEM {
            0 => Kind::Write,
            FI_FETCH_ATOMIC => Kind::Fetch,
            FI_COMPARE_ATOMIC => Kind::Compare,
            _ if flags & FI_TAGGED != 0 => return Err(Error::OPNOTSUPP),
            _ => return Err(Error::BADFLAGS),
        };
        let size = Operation::new(kind, datatype, op)?.element_size();
        output(attr)?.write(fi_atomic_attr { count: ATOMIC_SIZE / size, size });
        Ok(())
    })
}
