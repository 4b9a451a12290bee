//! `fi_msg`: untagged messages.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::call::Call;
use super::context::Context;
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

unsafe extern "C" fn recv<T: Messaging>(
    ep: *mut fid_ep,
    buf: *mut c_void,
    len: usize,
    desc: *mut c_void,
    from: fi_addr_t,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| own.receive_message(from, context, None, Memory::single(buf, len, desc)))
    }
}

unsafe extern "C" fn recvv<T: Messaging>(
    ep: *mut fid_ep,
    iov: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    from: fi_addr_t,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            own.receive_message(from, context, None, Memory::vector(iov, desc, count))
        })
    }
}

unsafe extern "C" fn recvmsg<T: Messaging>(
    ep: *mut fid_ep,
    msg: *const fi_msg,
    flags: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            let msg = input(msg)?;
            let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
            own.receive_message(msg.addr, msg.context, Some(flags), memory)
        })
    }
}

unsafe extern "C" fn send<T: Messaging>(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    desc: *mut c_void,
    to: fi_addr_t,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            own.send_message(Call::plain(to, context), Memory::single(buf, len, desc))
        })
    }
}

unsafe extern "C" fn sendv<T: Messaging>(
    ep: *mut fid_ep,
    iov: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            own.send_message(Call::plain(to, context), Memory::vector(iov, desc, count))
        })
    }
}

unsafe extern "C" fn sendmsg<T: Messaging>(
    ep: *mut fid_ep,
    msg: *const fi_msg,
    flags: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            let msg = input(msg)?;
            let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
            own.send_message(Call::given(msg.addr, msg.context, msg.data, flags), memory)
        })
    }
}

unsafe extern "C" fn inject<T: Messaging>(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    to: fi_addr_t,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            own.send_message(Call::inject(to, None), Memory::single(buf, len, null_mut()))
        })
    }
}

unsafe extern "C" fn senddata<T: Messaging>(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    to: fi_addr_t,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            own.send_message(Call::with_data(to, context, data), Memory::single(buf, len, desc))
        })
    }
}

unsafe extern "C" fn injectdata<T: Messaging>(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on::<T>(ep, |own| {
            own.send_message(Call::inject(to, Some(data)), Memory::single(buf, len, null_mut()))
        })
    }
}
