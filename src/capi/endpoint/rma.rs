//! `fi_rma`: reads and writes of a peer's memory.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::call::Call;
use super::context::Context;
use super::entry::data_calls;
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

data_calls! {
    static TRACED: fi_ops_rma = OPS;

    "fi_read" fn read(own: &Context, buf: *mut c_void, len: usize, desc: *mut c_void,
        src_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) {
        let memory = Memory::single(buf, len, desc);
        transfer(own, FI_READ, Call::plain(src_addr, context), memory, Remote::At(addr, key))
    }

    "fi_readv" fn readv(own: &Context, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        src_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) {
        let memory = Memory::vector(iov, desc, count);
        transfer(own, FI_READ, Call::plain(src_addr, context), memory, Remote::At(addr, key))
    }

    "fi_readmsg" fn readmsg(own: &Context, msg: *const fi_msg_rma, flags: u64) {
        let msg = input(msg)?;
        let call = Call::given(msg.addr, msg.context, msg.data, flags);
        let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
        transfer(own, FI_READ, call, memory, Remote::List(array(msg.rma_iov, msg.rma_iov_count)?))
    }

    "fi_write" fn write(own: &Context, buf: *const c_void, len: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) {
        let memory = Memory::single(buf, len, desc);
        transfer(own, FI_WRITE, Call::plain(dest_addr, context), memory, Remote::At(addr, key))
    }

    "fi_writev" fn writev(own: &Context, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) {
        let memory = Memory::vector(iov, desc, count);
        transfer(own, FI_WRITE, Call::plain(dest_addr, context), memory, Remote::At(addr, key))
    }

    "fi_writemsg" fn writemsg(own: &Context, msg: *const fi_msg_rma, flags: u64) {
        let msg = input(msg)?;
        let call = Call::given(msg.addr, msg.context, msg.data, flags);
        let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
        transfer(own, FI_WRITE, call, memory, Remote::List(array(msg.rma_iov, msg.rma_iov_count)?))
    }

    "fi_inject_write" fn inject(own: &Context, buf: *const c_void, len: usize, dest_addr: fi_addr_t,
        addr: u64, key: u64) {
        let memory = Memory::single(buf, len, null_mut());
        transfer(own, FI_WRITE, Call::inject(dest_addr, None), memory, Remote::At(addr, key))
    }

    "fi_writedata" fn writedata(own: &Context, buf: *const c_void, len: usize, desc: *mut c_void,
        data: u64, dest_addr: fi_addr_t, addr: u64, key: u64, context: *mut c_void) {
        let call = Call::with_data(dest_addr, context, data);
        let memory = Memory::single(buf, len, desc);
        transfer(own, FI_WRITE, call, memory, Remote::At(addr, key))
    }

    "fi_inject_writedata" fn injectdata(own: &Context, buf: *const c_void, len: usize, data: u64,
        dest_addr: fi_addr_t, addr: u64, key: u64) {
        let memory = Memory::single(buf, len, null_mut());
        transfer(own, FI_WRITE, Call::inject(dest_addr, Some(data)), memory, Remote::At(addr, key))
    }
}
