//! `fi_atomic`: atomic operations on a peer's memory.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::context::{Call, Context, Memory, on};
use crate::abi::*;
use crate::capi::handle::{Handle, array, input, output, status};
use crate::capi::object::{check_flags, invalid};
use crate::engine::atomic::{Kind, Operation};
use crate::engine::buffer::{Buffers, Contiguous};
use crate::engine::domain::Domain;
use crate::engine::endpoint::request::{Access, Parts, RemoteSegment, RemoteSegments, Work};
use crate::error::{Error, Result};
use crate::limits::{ATOMIC_SIZE, IOV_LIMIT};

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

/// Local elements as a call describes them.
#[derive(Clone, Copy)]
enum Values {
    Absent,
    One(*const c_void, usize, *mut c_void),
    Many(*const fi_ioc, *mut *mut c_void, usize),
}

#[derive(Clone, Copy)]
enum Remote<'a> {
    /// An address and a key: as many elements as there are locally.
    At(u64, u64),
    List(&'a [fi_rma_ioc]),
}

fn bytes_of(operation: Operation, count: usize) -> Result<usize> {
    count.checked_mul(operation.element_size()).ok_or(Error::MSGSIZE)
}

/// # Safety
/// As for `Context::buffers`.
#[inline(always)]
unsafe fn buffers(own: &Context, operation: Operation, values: Values) -> Result<Buffers> {
    // SAFETY: the caller's promise.
    unsafe {
        match values {
            Values::Absent => Ok(Buffers::default()),
            Values::One(start, count, desc) => {
                own.buffers(Memory::single(start, bytes_of(operation, count)?, desc))
            }
            Values::Many(list, desc, count) => {
                let mut iovecs = ArrayVec::<iovec, IOV_LIMIT>::new();
                for ioc in array(list, count)? {
                    let iovec =
                        iovec { iov_base: ioc.addr, iov_len: bytes_of(operation, ioc.count)? };
                    iovecs.try_push(iovec).or(Err(Error::INVAL))?;
                }
                own.buffers(Memory::vector(iovecs.as_ptr(), desc, count))
            }
        }
    }
}

/// # Safety
/// As for `Context::buffers`.
#[inline]
unsafe fn atomic(
    own: &Context,
    (kind, datatype, op): (Kind, fi_datatype, fi_op),
    call: Call,
    [operand, compare, result]: [Values; 3],
    segments: Remote<'_>,
) -> Result<()> {
    let operation = Operation::new(kind, datatype, op)?;
    let values = [if operation.has_operand() { operand } else { Values::Absent }, compare, result];
    // SAFETY: the caller's promise.
    unsafe {
        match single_pieces(own, operation, values, segments) {
            Some((remote, parts))
                if own.access_at_once(call, Access::Atomic(operation), remote, parts)? =>
            {
                Ok(())
            }
            _ => atomic_any(own, operation, call, values, segments),
        }
    }
}

/// The parts of a valid operation that has one piece of host memory for each.
///
/// # Safety
/// As for `Context::buffers`.
#[inline(always)]
unsafe fn single_pieces(
    own: &Context,
    operation: Operation,
    [operand, compare, result]: [Values; 3],
    segments: Remote<'_>,
) -> Option<(RemoteSegment, Parts)> {
    let mut len = None;
    // SAFETY: the caller's promise.
    let mut piece = |values| unsafe {
        let (start, count, desc) = match values {
            Values::Absent => return Some(Contiguous::default()),
            Values::One(start, count, desc) => (start, count, desc),
            Values::Many(list, desc, 1) => {
                (list.as_ref()?.addr.cast_const(), (*list).count, own.first_descriptor(desc))
            }
            Values::Many(..) => return None,
        };
        let piece =
            own.contiguous(Memory::single(start, bytes_of(operation, count).ok()?, desc))?;
        (*len.get_or_insert(piece.len()) == piece.len()).then_some(piece)
    };
    let parts = Parts { source: piece(operand)?, compare: piece(compare)?, result: piece(result)? };
    let len = len.filter(|&len| len <= ATOMIC_SIZE)?;
    match segments {
        Remote::At(address, key) => Some((RemoteSegment { address, len, key }, parts)),
        Remote::List([only]) if bytes_of(operation, only.count) == Ok(len) => {
            Some((RemoteSegment { address: only.addr, len, key: only.key }, parts))
        }
        Remote::List(_) => None,
    }
}

/// # Safety
/// As for `Context::buffers`.
#[inline(never)]
unsafe fn atomic_any(
    own: &Context,
    operation: Operation,
    call: Call,
    [operand, compare, result]: [Values; 3],
    segments: Remote<'_>,
) -> Result<()> {
    let kind = operation.kind();
    // SAFETY: the caller's promise.
    let (operand, compare, result) = unsafe {
        (
            buffers(own, operation, operand)?,
            buffers(own, operation, compare)?,
            buffers(own, operation, result)?,
        )
    };
    let (len, mut remote) = (
        if operation.has_operand() { operand.len() } else { result.len() },
        RemoteSegments::default(),
    );
    match segments {
        Remote::At(address, key) => remote.push(RemoteSegment { address, len, key })?,
        Remote::List(list) => list.iter().try_for_each(|ioc| {
            remote.push(RemoteSegment {
                address: ioc.addr,
                len: bytes_of(operation, ioc.count)?,
                key: ioc.key,
            })
        })?,
    }
    if len > ATOMIC_SIZE {
        return Err(Error::MSGSIZE);
    }
    if remote.len() != len
        || (kind != Kind::Write && result.len() != len)
        || (kind == Kind::Compare && compare.len() != len)
    {
        return Err(invalid!(
            own.provider(),
            EpData,
            "the parts of an atomic differ in their number of elements"
        ));
    }
    // SAFETY: the program passes the context that its flags need.
    unsafe { own.transmit(call, Work::Atomic { operation, operand, compare, result, remote }) }
}

/// # Safety
/// As for `Context::buffers`.
unsafe fn atomic_message(
    own: &Context,
    kind: Kind,
    msg: &fi_msg_atomic,
    flags: u64,
    [compare, result]: [Values; 2],
) -> Result<()> {
    let call = Call::given(msg.addr, msg.context, msg.data, flags);
    let values = [Values::Many(msg.msg_iov, msg.desc, msg.iov_count), compare, result];
    // SAFETY: the caller's promise.
    unsafe {
        atomic(
            own,
            (kind, msg.datatype, msg.op),
            call,
            values,
            Remote::List(array(msg.rma_iov, msg.rma_iov_count)?),
        )
    }
}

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
