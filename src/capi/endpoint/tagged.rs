//! `fi_tagged`: tagged messages.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::call::Call;
use super::context::Context;
use super::entry::data_calls;
use super::memory::Memory;
use super::post::on_message as on;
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

data_calls! {
    static TRACED: fi_ops_tagged = OPS;

    "fi_trecv" fn recv(own: &Context, buf: *mut c_void, len: usize, desc: *mut c_void,
        src_addr: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) {
        let memory = Memory::single(buf, len, desc);
        own.receive((Queue::Tagged, tag, ignore), src_addr, context, None, memory)
    }

    "fi_trecvv" fn recvv(own: &Context, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        src_addr: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) {
        let memory = Memory::vector(iov, desc, count);
        own.receive((Queue::Tagged, tag, ignore), src_addr, context, None, memory)
    }

    "fi_trecvmsg" fn recvmsg(own: &Context, msg: *const fi_msg_tagged, flags: u64) {
        let msg = input(msg)?;
        let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
        let wanted = (Queue::Tagged, msg.tag, msg.ignore);
        own.receive(wanted, msg.addr, msg.context, Some(flags), memory)
    }

    "fi_tsend" fn send(own: &Context, buf: *const c_void, len: usize, desc: *mut c_void,
        dest_addr: fi_addr_t, tag: u64, context: *mut c_void) {
        let memory = Memory::single(buf, len, desc);
        own.send(Call::plain(dest_addr, context), Queue::Tagged, tag, memory)
    }

    "fi_tsendv" fn sendv(own: &Context, iov: *const iovec, desc: *mut *mut c_void, count: usize,
        dest_addr: fi_addr_t, tag: u64, context: *mut c_void) {
        let memory = Memory::vector(iov, desc, count);
        own.send(Call::plain(dest_addr, context), Queue::Tagged, tag, memory)
    }

    "fi_tsendmsg" fn sendmsg(own: &Context, msg: *const fi_msg_tagged, flags: u64) {
        let msg = input(msg)?;
        let memory = Memory::vector(msg.msg_iov, msg.desc, msg.iov_count);
        let call = Call::given(msg.addr, msg.context, msg.data, flags);
        own.send(call, Queue::Tagged, msg.tag, memory)
    }

    "fi_tinject" fn inject(own: &Context, buf: *const c_void, len: usize, dest_addr: fi_addr_t,
        tag: u64) {
        let memory = Memory::single(buf, len, null_mut());
        own.send(Call::inject(dest_addr, None), Queue::Tagged, tag, memory)
    }

    "fi_tsenddata" fn senddata(own: &Context, buf: *const c_void, len: usize, desc: *mut c_void,
        data: u64, dest_addr: fi_addr_t, tag: u64, context: *mut c_void) {
        let memory = Memory::single(buf, len, desc);
        own.send(Call::with_data(dest_addr, context, data), Queue::Tagged, tag, memory)
    }

    "fi_tinjectdata" fn injectdata(own: &Context, buf: *const c_void, len: usize, data: u64,
        dest_addr: fi_addr_t, tag: u64) {
        let memory = Memory::single(buf, len, null_mut());
        own.send(Call::inject(dest_addr, Some(data)), Queue::Tagged, tag, memory)
    }
}
