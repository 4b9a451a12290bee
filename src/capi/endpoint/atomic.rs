//! `fi_atomic`: atomic operations on a peer's memory.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use super::atomic_operands::Values::{Absent, Many, One};
use super::atomic_operands::{Remote, atomic, atomic_message};
use super::call::Call;
use super::context::Context;
use super::entry::data_calls;
use super::post::on;
use crate::abi::*;
use crate::capi::handle::{Handle, input, output, status};
use crate::capi::object::check_flags;
use crate::error::{Error, Result};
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
    writevalid: Some(valid::<0>),
    readwritevalid: Some(valid::<FI_FETCH_ATOMIC>),
    compwritevalid: Some(valid::<FI_COMPARE_ATOMIC>),
};

data_calls! {
    static TRACED: fi_ops_atomic = OPS;

    "fi_atomic" fn write(own: &Context, buf: *const c_void, count: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) {
        let values = [One(buf, count, desc), Absent, Absent];
        let call = Call::plain(dest_addr, context);
        atomic(own, (Kind::Write, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_atomicv" fn writev(own: &Context, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) {
        let values = [Many(iov, desc, count), Absent, Absent];
        let call = Call::plain(dest_addr, context);
        atomic(own, (Kind::Write, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_atomicmsg" fn writemsg(own: &Context, msg: *const fi_msg_atomic, flags: u64) {
        atomic_message(own, Kind::Write, input(msg)?, flags, [Absent, Absent])
    }

    "fi_inject_atomic" fn inject(own: &Context, buf: *const c_void, count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op) {
        let values = [One(buf, count, null_mut()), Absent, Absent];
        let call = Call::inject(dest_addr, None);
        atomic(own, (Kind::Write, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_fetch_atomic" fn readwrite(own: &Context, buf: *const c_void, count: usize,
        desc: *mut c_void, result: *mut c_void, result_desc: *mut c_void, dest_addr: fi_addr_t,
        addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void) {
        let values = [One(buf, count, desc), Absent, One(result, count, result_desc)];
        let call = Call::plain(dest_addr, context);
        atomic(own, (Kind::Fetch, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_fetch_atomicv" fn readwritev(own: &Context, iov: *const fi_ioc, desc: *mut *mut c_void,
        count: usize, resultv: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) {
        let values = [Many(iov, desc, count), Absent, Many(resultv, result_desc, result_count)];
        let call = Call::plain(dest_addr, context);
        atomic(own, (Kind::Fetch, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_fetch_atomicmsg" fn readwritemsg(own: &Context, msg: *const fi_msg_atomic,
        resultv: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize, flags: u64) {
        let result = Many(resultv, result_desc, result_count);
        atomic_message(own, Kind::Fetch, input(msg)?, flags, [Absent, result])
    }

    "fi_compare_atomic" fn compwrite(own: &Context, buf: *const c_void, count: usize,
        desc: *mut c_void, compare: *const c_void, compare_desc: *mut c_void, result: *mut c_void,
        result_desc: *mut c_void, dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype,
        op: fi_op, context: *mut c_void) {
        let compare = One(compare, count, compare_desc);
        let values = [One(buf, count, desc), compare, One(result, count, result_desc)];
        let call = Call::plain(dest_addr, context);
        atomic(own, (Kind::Compare, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_compare_atomicv" fn compwritev(own: &Context, iov: *const fi_ioc, desc: *mut *mut c_void,
        count: usize, comparev: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
        resultv: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: *mut c_void) {
        let compare = Many(comparev, compare_desc, compare_count);
        let values = [Many(iov, desc, count), compare, Many(resultv, result_desc, result_count)];
        let call = Call::plain(dest_addr, context);
        atomic(own, (Kind::Compare, datatype, op), call, values, Remote::At(addr, key))
    }

    "fi_compare_atomicmsg" fn compwritemsg(own: &Context, msg: *const fi_msg_atomic,
        comparev: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
        resultv: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize, flags: u64) {
        let compare = Many(comparev, compare_desc, compare_count);
        let result = Many(resultv, result_desc, result_count);
        atomic_message(own, Kind::Compare, input(msg)?, flags, [compare, result])
    }
}

/// The limits of an operation. `flags` give its kind, as for `fi_query_atomic`.
fn limits(datatype: fi_datatype, op: fi_op, flags: u64) -> Result<fi_atomic_attr> {
    let kind = match flags & !FI_HMEM {
        0 => Kind::Write,
        FI_FETCH_ATOMIC => Kind::Fetch,
        FI_COMPARE_ATOMIC => Kind::Compare,
        _ if flags & FI_TAGGED != 0 => return Err(Error::OPNOTSUPP),
        _ => return Err(Error::BADFLAGS),
    };
    let size = Operation::new(kind, datatype, op)?.element_size();
    Ok(fi_atomic_attr { count: ATOMIC_SIZE / size, size })
}

unsafe extern "C" fn valid<const FLAGS: u64>(
    ep: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        Handle::<Context>::get(ep)?;
        let limits = limits(datatype, op, FLAGS)?;
        output(count)?.write(limits.count);
        Ok(())
    })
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
        let allowed = FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC | FI_TAGGED | FI_HMEM;
        check_flags(provider, "fi_query_atomic", flags, allowed)?;
        let limits = limits(datatype, op, flags)?;
        output(attr)?.write(limits);
        Ok(())
    })
}
