//! Checks the operands of an atomic call, in any of its forms, and posts it.

use std::ffi::c_void;

use arrayvec::ArrayVec;

use super::call::Call;
use super::context::Context;
use super::memory::Memory;
use crate::abi::*;
use crate::capi::handle::array;
use crate::capi::object::invalid;
use crate::error::{Error, Result};
use crate::limits::{ATOMIC_SIZE, IOV_LIMIT};
use crate::object::atomic::{Kind, Operation};
use crate::object::buffer::{Buffers, Contiguous};
use crate::proto::request::{Access, Parts, RemoteSegment, RemoteSegments, Work};

/// Local elements as a call describes them.
#[derive(Clone, Copy)]
pub enum Values {
    Absent,
    One(*const c_void, usize, *mut c_void),
    Many(*const fi_ioc, *mut *mut c_void, usize),
}

#[derive(Clone, Copy)]
pub enum Remote<'a> {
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
pub unsafe fn atomic(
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
                if own.try_access(call, Access::Atomic(operation), remote, parts)? =>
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
unsafe fn single_pieces<'a>(
    own: &'a Context,
    operation: Operation,
    [operand, compare, result]: [Values; 3],
    segments: Remote<'_>,
) -> Option<(RemoteSegment, Parts<'a>)> {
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
    let (source, compare) = (piece(operand)?, piece(compare)?);
    // SAFETY: the program lends the result to be written, until the operation has ended.
    let parts = Parts { source, compare, result: unsafe { piece(result)?.into_mut() } };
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
    let (operand, compare, mut result) = unsafe {
        (
            buffers(own, operation, operand)?,
            buffers(own, operation, compare)?,
            buffers(own, operation, result)?.into_mut(),
        )
    };
    let len = if operation.has_operand() { operand.len() } else { result.len() };
    let mut remote = RemoteSegments::default();
    // The target and the result may have room to spare.
    if result.len() > len {
        result = result.slice(0, len);
    }
    match segments {
        Remote::At(address, key) => remote.push(RemoteSegment { address, len, key })?,
        Remote::List(list) => list.iter().try_for_each(|ioc| {
            let len = bytes_of(operation, ioc.count)?.min(len - remote.len());
            remote.push(RemoteSegment { address: ioc.addr, len, key: ioc.key })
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
pub unsafe fn atomic_message(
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
        let remote = Remote::List(array(msg.rma_iov, msg.rma_iov_count)?);
        atomic(own, (kind, msg.datatype, msg.op), call, values, remote)
    }
}
