//! `fi_tagged`: tagged messages.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::call::Call;
use super::memory::Memory;
use super::post::on_message;
use crate::abi::*;
use crate::capi::handle::input;
use crate::proto::request::Queue;

pub static OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

unsafe extern "C" fn recv(
    ep: *mut fid_ep,
    buf: *mut c_void,
    len: usize,
    desc: *mut c_void,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.receive(
                (Queue::Tagged, tag, ignore),
                from,
                context,
                None,
                Memory::single(buf, len, desc),
            )
        })
    }
}

unsafe extern "C" fn recvv(
    ep: *mut fid_ep,
    iov: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    from: fi_addr_t,
    tag: u64,
    ignore: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.receive(
                (Queue::Tagged, tag, ignore),
                from,
                context,
                None,
                Memory::vector(iov, desc, count),
            )
        })
    }
}

unsafe extern "C" fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            let msg = input(msg)?;
            let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
            own.receive(
                (Queue::Tagged, msg.tag, msg.ignore),
                msg.addr,
                msg.context,
                Some(flags),
                memory,
            )
        })
    }
}

unsafe extern "C" fn send(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    desc: *mut c_void,
    to: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.send(Call::plain(to, context), Queue::Tagged, tag, Memory::single(buf, len, desc))
        })
    }
}

unsafe extern "C" fn sendv(
    ep: *mut fid_ep,
    iov: *const iovec,
    desc: *mut *mut c_void,
    count: usize,
    to: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.send(Call::plain(to, context), Queue::Tagged, tag, Memory::vector(iov, desc, count))
        })
    }
}

unsafe extern "C" fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            let msg = input(msg)?;
            let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
            own.send(
                Call::given(msg.addr, msg.context, msg.data, flags),
                Queue::Tagged,
                msg.tag,
                memory,
            )
        })
    }
}

unsafe extern "C" fn inject(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    to: fi_addr_t,
    tag: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.send(
                Call::inject(to, None),
                Queue::Tagged,
                tag,
                Memory::single(buf, len, null_mut()),
            )
        })
    }
}

unsafe extern "C" fn senddata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    desc: *mut c_void,
    data: u64,
    to: fi_addr_t,
    tag: u64,
    context: *mut c_void,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.send(
                Call::with_data(to, context, data),
                Queue::Tagged,
                tag,
                Memory::single(buf, len, desc),
            )
        })
    }
}

unsafe extern "C" fn injectdata(
    ep: *mut fid_ep,
    buf: *const c_void,
    len: usize,
    data: u64,
    to: fi_addr_t,
    tag: u64,
) -> ssize_t {
    // SAFETY: the program passes an open handle, and lends the memory until the operation ends.
    unsafe {
        on_message(ep, |own| {
            own.send(
                Call::inject(to, Some(data)),
                Queue::Tagged,
                tag,
                Memory::single(buf, len, null_mut()),
            )
        })
    }
}
