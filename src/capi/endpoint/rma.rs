//! `fi_rma`: reads and writes of a peer's memory.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::call::Call;
use super::context::Context;
use super::memory::Memory;
use super::post::on;
use crate::abi::*;
use crate::capi::handle::{array, input};
use crate::capi::object::invalid;
use crate::error::Result;
use crate::proto::request::{Access, Parts, RemoteSegment, RemoteSegments, Work};

pub static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

#[derive(Clone, Copy)]
enum Remote<'a> {
    /// An address and a key: as long as the local memory.
    At(u64, u64),
    List(&'a [fi_rma_iov]),
}

/// `direction` is `FI_READ` or `FI_WRITE`.
///
/// # Safety
/// As for `Context::buffers`.
#[inline(never)]
unsafe fn transfer(
    own: &Context,
    direction: u64,
    call: Call,
    memory: Memory,
    segments: Remote<'_>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    if let Some(local) = unsafe { own.contiguous(memory) } {
        let remote = match segments {
            Remote::At(address, key) => Some(RemoteSegment { address, len: local.len(), key }),
            Remote::List([only]) if only.len == local.len() => {
                Some(RemoteSegment { address: only.addr, len: only.len, key: only.key })
            }
            Remote::List(_) => None,
        };
        let (access, parts) = match direction {
            FI_READ => {
                // SAFETY: the program lends a read's memory to be written, until the read has ended.
                let result = unsafe { local.into_mut() };
                (Access::Read, Parts { result, ..Parts::default() })
            }
            _ => (Access::Write, Parts { source: local, ..Parts::default() }),
        };
        if let Some(remote) = remote
            && own.try_access(call, access, remote, parts)?
        {
            return Ok(());
        }
    }
    // SAFETY: the caller's promise.
    unsafe { transfer_any(own, direction, call, memory, segments) }
}

/// # Safety
/// As for `Context::buffers`.
#[inline(never)]
unsafe fn transfer_any(
    own: &Context,
    direction: u64,
    call: Call,
    memory: Memory,
    segments: Remote<'_>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (mut local, mut remote) = (unsafe { own.buffers(memory) }?, RemoteSegments::default());
    match segments {
        Remote::At(address, key) => {
            remote.push(RemoteSegment { address, len: local.len(), key })?
        }
        Remote::List(list) => list.iter().try_for_each(|iov| {
            // Programs describe a peer's whole buffer, and move part of it.
            let len = iov.len.min(local.len() - remote.len());
            remote.push(RemoteSegment { address: iov.addr, len, key: iov.key })
        })?,
    }
    if remote.len() < local.len() && direction == FI_READ {
        local = local.slice(0, remote.len());
    } else if remote.len() < local.len() {
        return Err(invalid!(
            own.provider(),
            EpData,
            "{} local bytes do not fit in {} remote ones",
            local.len(),
            remote.len()
        ));
    }
    // SAFETY: the program passes the context that its flags need, and a read's memory to be written.
    unsafe {
        own.transmit(
            call,
            if direction == FI_READ {
                Work::Read { into: local.into_mut(), remote }
            } else {
                Work::Write { data: local, remote }
            },
        )
    }
}

unsafe extern "C" fn read(
    ep: *mut fid_ep,
    buf: *mut c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_READ,
                Call::plain(peer, context),
                Memory::single(buf, len, desc),
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn readv(
    ep: *mut fid_ep,
    iov: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_READ,
                Call::plain(peer, context),
                Memory::vector(iov, desc, count),
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let msg = input(msg)?;
            let call = Call::given(msg.addr, msg.context, msg.data, flags);
            let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
            transfer(
                own,
                FI_READ,
                call,
                memory,
                Remote::List(array(msg.rma_iov, msg.rma_iov_count)?),
            )
        })
    }
}

unsafe extern "C" fn write(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    desc: *mut c_void,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_WRITE,
                Call::plain(peer, context),
                Memory::single(buf, len, desc),
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn writev(
    ep: *mut fid_ep,
    iov: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_WRITE,
                Call::plain(peer, context),
                Memory::vector(iov, desc, count),
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            let msg = input(msg)?;
            let call = Call::given(msg.addr, msg.context, msg.data, flags);
            let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
            transfer(
                own,
                FI_WRITE,
                call,
                memory,
                Remote::List(array(msg.rma_iov, msg.rma_iov_count)?),
            )
        })
    }
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_WRITE,
                Call::inject(peer, None),
                Memory::single(buf, len, null_mut()),
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn writedata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_WRITE,
                Call::with_data(peer, context, data),
                Memory::single(buf, len, desc),
                Remote::At(address, key),
            )
        })
    }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    data: u64,
    peer: fi_addr_t,
    address: u64,
    key: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on(ep, |own| {
            transfer(
                own,
                FI_WRITE,
                Call::inject(peer, Some(data)),
                Memory::single(buf, len, null_mut()),
                Remote::At(address, key),
            )
        })
    }
}
