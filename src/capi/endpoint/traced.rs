//! The operation tables of `FI_HOOK=trace`, which record each call and pass it on. An endpoint
//! without the hook never has them, and so pays nothing.

use std::ffi::c_void;

use super::{Context, atomic, datagram, message, rma, tagged};
use crate::abi::*;
use crate::capi::handle::{Handle, array, or_else, table};
use crate::error::Error;
use crate::limits::IOV_LIMIT;
use crate::stats::trace::{self, Event, Phase};

type Mut = *mut c_void;
type Ref = *const c_void;
type Descs = *mut *mut c_void;

pub fn apply(endpoint: &mut fid_ep) {
    if trace::is_on() {
        (endpoint.msg, endpoint.tagged) = (table(&MESSAGE), table(&TAGGED));
        (endpoint.rma, endpoint.atomic) = (table(&RMA), table(&ATOMIC));
    }
}

/// What the trace says of an argument.
trait Argument: Sized {
    /// # Safety
    /// It is valid as the call's manual says.
    unsafe fn note(self, _name: &'static str, _event: &mut Event, _flags: u64) {}

    /// Itself, if it is the call's flags.
    fn as_flags(&self, _name: &str) -> u64 {
        0
    }
}

impl Argument for Ref {}
impl Argument for Descs {}
impl Argument for *const iovec {}
impl Argument for *const fi_ioc {}
impl Argument for *mut fi_ioc {}

impl Argument for Mut {
    unsafe fn note(self, name: &'static str, event: &mut Event, _flags: u64) {
        if name == "context" {
            event.context = self.addr();
        }
    }
}

impl Argument for usize {
    unsafe fn note(self, name: &'static str, event: &mut Event, _flags: u64) {
        event.add(name, self);
    }
}

impl Argument for u32 {
    unsafe fn note(self, name: &'static str, event: &mut Event, _flags: u64) {
        event.add(name, self);
    }
}

impl Argument for u64 {
    fn as_flags(&self, name: &str) -> u64 {
        if name == "flags" { *self } else { 0 }
    }

    unsafe fn note(self, name: &'static str, event: &mut Event, _flags: u64) {
        match name {
            "src_addr" | "dest_addr" | "peer" if self == FI_ADDR_UNSPEC => event.add(name, "any"),
            "src_addr" | "dest_addr" | "peer" => event.add(name, self),
            _ => event.add(name, format_args!("{self:#x}")),
        }
    }
}

/// The arguments that a structure holds. `$remote` names its array of remote segments.
macro_rules! in_structure {
    ($type:ty, $size:ident as $unit:literal, [$($field:ident),*] $(, $remote:ident)?) => {
        impl Argument for *const $type {
            unsafe fn note(self, _name: &'static str, event: &mut Event, flags: u64) {
                // SAFETY: the caller's promise. What the call refuses or ignores is not followed.
                unsafe {
                    let Some(msg) = self.as_ref() else { return };
                    let is_unread = msg.iov_count > IOV_LIMIT || flags & (FI_PEEK | FI_DISCARD) != 0;
                    let count = if is_unread { 0 } else { msg.iov_count };
                    let sizes = array(msg.msg_iov, count).unwrap_or_default().iter();
                    event.add($unit, sizes.fold(0, |sum, it| it.$size.saturating_add(sum)));
                    msg.addr.note("peer", event, 0);
                    $(msg.$field.note(stringify!($field), event, 0);)*
                    $(if let Ok([first]) = array(msg.$remote, msg.rma_iov_count.min(1)) {
                        first.addr.note("addr", event, 0);
                        first.key.note("key", event, 0);
                    })?
                }
            }
        }
    };
}

in_structure!(fi_msg, iov_len as "len", [context]);
in_structure!(fi_msg_tagged, iov_len as "len", [tag, ignore, context]);
in_structure!(fi_msg_rma, iov_len as "len", [context], rma_iov);
in_structure!(fi_msg_atomic, count as "count", [datatype, op, context], rma_iov);

/// A program repeats a call that gave `FI_EAGAIN`, so that one is left out.
fn record(mut event: Event, call: &str, status: isize) {
    let kinds = ["atomic", "recv", "read", "write"];
    let kind = kinds.into_iter().find(|kind| call.contains(kind)).unwrap_or("send");
    if status == 0 {
        event.record(kind, Phase::Begin);
    } else if status != -Error::AGAIN.code() as isize {
        event.add("refused", Error::from_code(-status as i32));
        event.record(kind, Phase::Instant);
    }
}

macro_rules! traced {
    (
        $table:ident: $type:ident = $module:ident::OPS $(or $datagram:path)?;
        $($slot:ident $call:literal ($($name:ident: $kind:ty),*);)*
    ) => {
        #[allow(clippy::needless_update, reason = "only some tables have other slots")]
        static $table: $type = {
            #[allow(unused_variables, reason = "only messages have a second table")]
            fn own_table(ep: *mut fid_ep) -> &'static $type {
                // SAFETY: the program passes an open handle.
                $(if unsafe { Handle::<Context>::get(ep) }.is_err() {
                    return &$datagram;
                })?
                &$module::OPS
            }
            $type {
                $($slot: Some({
                    unsafe extern "C" fn call(ep: *mut fid_ep, $($name: $kind),*) -> isize {
                        let event = or_else(None, || {
                            let mut event = Event::now($call);
                            let flags = 0 $(| $name.as_flags(stringify!($name)))*;
                            // SAFETY: the program passes what the call takes.
                            $(unsafe { $name.note(stringify!($name), &mut event, flags) };)*
                            Ok(Some(event))
                        });
                        // SAFETY: likewise.
                        let pass_on = |own: unsafe extern "C" fn(_, $($kind),*) -> _| unsafe {
                            own(ep, $($name),*)
                        };
                        let missing = -Error::NOSYS.code() as isize;
                        let status = own_table(ep).$slot.map_or(missing, pass_on);
                        or_else(None, || Ok(event.map(|event| record(event, $call, status))));
                        status
                    }
                    call
                }),)*
                ..$module::OPS
            }
        };
    };
}

traced! {
    MESSAGE: fi_ops_msg = message::OPS or datagram::MESSAGE_OPS;
    recv "fi_recv" (buf: Mut, len: usize, desc: Mut, src_addr: u64, context: Mut);
    recvv "fi_recvv" (iov: *const iovec, desc: Descs, count: usize, src_addr: u64, context: Mut);
    recvmsg "fi_recvmsg" (msg: *const fi_msg, flags: u64);
    send "fi_send" (buf: Ref, len: usize, desc: Mut, dest_addr: u64, context: Mut);
    sendv "fi_sendv" (iov: *const iovec, desc: Descs, count: usize, dest_addr: u64, context: Mut);
    sendmsg "fi_sendmsg" (msg: *const fi_msg, flags: u64);
    inject "fi_inject" (buf: Ref, len: usize, dest_addr: u64);
    senddata "fi_senddata" (buf: Ref, len: usize, desc: Mut, data: u64, dest_addr: u64,
        context: Mut);
    injectdata "fi_injectdata" (buf: Ref, len: usize, data: u64, dest_addr: u64);
}

traced! {
    TAGGED: fi_ops_tagged = tagged::OPS;
    recv "fi_trecv" (buf: Mut, len: usize, desc: Mut, src_addr: u64, tag: u64, ignore: u64,
        context: Mut);
    recvv "fi_trecvv" (iov: *const iovec, desc: Descs, count: usize, src_addr: u64, tag: u64,
        ignore: u64, context: Mut);
    recvmsg "fi_trecvmsg" (msg: *const fi_msg_tagged, flags: u64);
    send "fi_tsend" (buf: Ref, len: usize, desc: Mut, dest_addr: u64, tag: u64, context: Mut);
    sendv "fi_tsendv" (iov: *const iovec, desc: Descs, count: usize, dest_addr: u64, tag: u64,
        context: Mut);
    sendmsg "fi_tsendmsg" (msg: *const fi_msg_tagged, flags: u64);
    inject "fi_tinject" (buf: Ref, len: usize, dest_addr: u64, tag: u64);
    senddata "fi_tsenddata" (buf: Ref, len: usize, desc: Mut, data: u64, dest_addr: u64, tag: u64,
        context: Mut);
    injectdata "fi_tinjectdata" (buf: Ref, len: usize, data: u64, dest_addr: u64, tag: u64);
}

traced! {
    RMA: fi_ops_rma = rma::OPS;
    read "fi_read" (buf: Mut, len: usize, desc: Mut, src_addr: u64, addr: u64, key: u64,
        context: Mut);
    readv "fi_readv" (iov: *const iovec, desc: Descs, count: usize, src_addr: u64, addr: u64,
        key: u64, context: Mut);
    readmsg "fi_readmsg" (msg: *const fi_msg_rma, flags: u64);
    write "fi_write" (buf: Ref, len: usize, desc: Mut, dest_addr: u64, addr: u64, key: u64,
        context: Mut);
    writev "fi_writev" (iov: *const iovec, desc: Descs, count: usize, dest_addr: u64, addr: u64,
        key: u64, context: Mut);
    writemsg "fi_writemsg" (msg: *const fi_msg_rma, flags: u64);
    inject "fi_inject_write" (buf: Ref, len: usize, dest_addr: u64, addr: u64, key: u64);
    writedata "fi_writedata" (buf: Ref, len: usize, desc: Mut, data: u64, dest_addr: u64, addr: u64,
        key: u64, context: Mut);
    injectdata "fi_inject_writedata" (buf: Ref, len: usize, data: u64, dest_addr: u64, addr: u64,
        key: u64);
}

traced! {
    ATOMIC: fi_ops_atomic = atomic::OPS;
    write "fi_atomic" (buf: Ref, count: usize, desc: Mut, dest_addr: u64, addr: u64, key: u64,
        datatype: u32, op: u32, context: Mut);
    writev "fi_atomicv" (iov: *const fi_ioc, desc: Descs, count: usize, dest_addr: u64, addr: u64,
        key: u64, datatype: u32, op: u32, context: Mut);
    writemsg "fi_atomicmsg" (msg: *const fi_msg_atomic, flags: u64);
    inject "fi_inject_atomic" (buf: Ref, count: usize, dest_addr: u64, addr: u64, key: u64,
        datatype: u32, op: u32);
    readwrite "fi_fetch_atomic" (buf: Ref, count: usize, desc: Mut, result: Mut, result_desc: Mut,
        dest_addr: u64, addr: u64, key: u64, datatype: u32, op: u32, context: Mut);
    readwritev "fi_fetch_atomicv" (iov: *const fi_ioc, desc: Descs, count: usize,
        resultv: *mut fi_ioc, result_desc: Descs, result_count: usize, dest_addr: u64, addr: u64,
        key: u64, datatype: u32, op: u32, context: Mut);
    readwritemsg "fi_fetch_atomicmsg" (msg: *const fi_msg_atomic, resultv: *mut fi_ioc,
        result_desc: Descs, result_count: usize, flags: u64);
    compwrite "fi_compare_atomic" (buf: Ref, count: usize, desc: Mut, compare: Ref,
        compare_desc: Mut, result: Mut, result_desc: Mut, dest_addr: u64, addr: u64, key: u64,
        datatype: u32, op: u32, context: Mut);
    compwritev "fi_compare_atomicv" (iov: *const fi_ioc, desc: Descs, count: usize,
        comparev: *const fi_ioc, compare_desc: Descs, compare_count: usize, resultv: *mut fi_ioc,
        result_desc: Descs, result_count: usize, dest_addr: u64, addr: u64, key: u64, datatype: u32,
        op: u32, context: Mut);
    compwritemsg "fi_compare_atomicmsg" (msg: *const fi_msg_atomic, comparev: *const fi_ioc,
        compare_desc: Descs, compare_count: usize, resultv: *mut fi_ioc, result_desc: Descs,
        result_count: usize, flags: u64);
}
