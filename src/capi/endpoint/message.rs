//! `fi_msg`: untagged messages.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::call::Call;
use super::context::Context;
use super::datagram;
use super::entry::data_calls;
use super::memory::Memory;
use crate::abi::*;
use crate::capi::handle::{Handle, Object, input, posted};
use crate::error::Result;
use crate::proto::request::Queue;

pub static OPS: fi_ops_msg = ops::<Context>();

/// A kind of endpoint that carries untagged messages.
pub trait Messaging: Object {
    /// # Safety
    /// As for `Context::send`.
    unsafe fn send_message(&self, call: Call, memory: Memory) -> Result<()>;

    /// # Safety
    /// As for `Context::receive`.
    unsafe fn receive_message(
        &self,
        from: fi_addr_t,
        context: *mut c_void,
        flags: Option<u64>,
        memory: Memory,
    ) -> Result<()>;
}

impl Messaging for Context {
    #[inline(always)]
    unsafe fn send_message(&self, call: Call, memory: Memory) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send(call, Queue::Untagged, 0, memory) }
    }

    #[inline(always)]
    unsafe fn receive_message(
        &self,
        from: fi_addr_t,
        context: *mut c_void,
        flags: Option<u64>,
        memory: Memory,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.receive((Queue::Untagged, 0, 0), from, context, flags, memory) }
    }
}

/// # Safety
/// `ep` is NULL or an open handle.
#[inline(always)]
unsafe fn on<T: Messaging>(ep: *mut fid_ep, call: impl FnOnce(&T) -> Result<()>) -> isize {
    // SAFETY: the caller's promise.
    posted(|| call(unsafe { Handle::<T>::get(ep) }?))
}

pub const fn ops<T: Messaging>() -> fi_ops_msg {
    fi_ops_msg {
        size: size_of::<fi_ops_msg>(),
        recv: Some(recv::<T>),
        recvv: Some(recvv::<T>),
        recvmsg: Some(recvmsg::<T>),
        send: Some(send::<T>),
        sendv: Some(sendv::<T>),
        sendmsg: Some(sendmsg::<T>),
        inject: Some(inject::<T>),
        senddata: Some(senddata::<T>),
        injectdata: Some(injectdata::<T>),
    }
}

data_calls! {
    static TRACED: fi_ops_msg = OPS or datagram::MESSAGE_OPS;

    "fi_recv" fn recv<T: Messaging>(own: &T, buf: *mut c_void, len: usize, desc: *mut c_void,
        src_addr: fi_addr_t, context: *mut c_void) {
        own.receive_message(src_addr, context, None, Memory::single(buf, len, desc))
    }

    "fi_recvv" fn recvv<T: Messaging>(own: &T, iov: *const iovec, desc: *mut *mut c_void,
        count: usize, src_addr: fi_addr_t, context: *mut c_void) {
        own.receive_message(src_addr, context, None, Memory::vector(iov, desc, count))
    }

    "fi_recvmsg" fn recvmsg<T: Messaging>(own: &T, msg: *const fi_msg, flags: u64) {
        let msg = input(msg)?;
        let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
        own.receive_message(msg.addr, msg.context, Some(flags), memory)
    }

    "fi_send" fn send<T: Messaging>(own: &T, buf: *const c_void, len: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, context: *mut c_void) {
        own.send_message(Call::plain(dest_addr, context), Memory::single(buf, len, desc))
    }

    "fi_sendv" fn sendv<T: Messaging>(own: &T, iov: *const iovec, desc: *mut *mut c_void,
        count: usize, dest_addr: fi_addr_t, context: *mut c_void) {
        own.send_message(Call::plain(dest_addr, context), Memory::vector(iov, desc, count))
    }

    "fi_sendmsg" fn sendmsg<T: Messaging>(own: &T, msg: *const fi_msg, flags: u64) {
        let msg = input(msg)?;
        let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
        own.send_message(Call::given(msg.addr, msg.context, msg.data, flags), memory)
    }

    "fi_inject" fn inject<T: Messaging>(own: &T, buf: *const c_void, len: usize,
        dest_addr: fi_addr_t) {
        own.send_message(Call::inject(dest_addr, None), Memory::single(buf, len, null_mut()))
    }

    "fi_senddata" fn senddata<T: Messaging>(own: &T, buf: *const c_void, len: usize,
        desc: *mut c_void, data: u64, dest_addr: fi_addr_t, context: *mut c_void) {
        own.send_message(Call::with_data(dest_addr, context, data), Memory::single(buf, len, desc))
    }

    "fi_injectdata" fn injectdata<T: Messaging>(own: &T, buf: *const c_void, len: usize, data: u64,
        dest_addr: fi_addr_t) {
        own.send_message(Call::inject(dest_addr, Some(data)), Memory::single(buf, len, null_mut()))
    }
}
