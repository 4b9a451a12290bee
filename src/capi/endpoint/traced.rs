//! The operation tables of `FI_HOOK=trace`, which record each call and pass it on. An endpoint
//! without the hook never has them, and so pays nothing.

use std::ffi::c_void;

use super::{atomic, message, rma, tagged};
use crate::abi::*;
use crate::capi::handle::{array, or_else, table};
use crate::error::Error;
use crate::limits::IOV_LIMIT;
use crate::stats::trace::{self, Event, Phase};

pub fn apply(endpoint: &mut fid_ep) {
    if trace::is_on() {
        (endpoint.msg, endpoint.tagged) = (table(&message::TRACED), table(&tagged::TRACED));
        (endpoint.rma, endpoint.atomic) = (table(&rma::TRACED), table(&atomic::TRACED));
    }
}

/// What the trace says of an argument.
pub trait Argument: Sized {
    /// # Safety
    /// It is valid as the call's manual says.
    unsafe fn note(self, _name: &'static str, _event: &mut Event, _flags: u64) {}

    /// Itself, if it is the call's flags.
    fn as_flags(&self, _name: &str) -> u64 {
        0
    }
}

impl Argument for *const c_void {}
impl Argument for *mut *mut c_void {}
impl Argument for *const iovec {}
impl Argument for *const fi_ioc {}
impl Argument for *mut fi_ioc {}

impl Argument for *mut c_void {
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

/// The kind that a call and its completion share. `has` looks for a flag in a completion, or for a
/// word in the name of a call.
pub fn kind_of(has: impl Fn(u64, &str) -> bool) -> &'static str {
    let kinds = [(FI_ATOMIC, "atomic"), (FI_RECV, "recv"), (FI_READ, "read"), (FI_RMA, "write")];
    kinds.into_iter().find(|&(flag, word)| has(flag, word)).map_or("send", |(_, word)| word)
}

/// A program repeats a call that gave `FI_EAGAIN`, so that one is left out.
fn record(mut event: Event, call: &str, status: isize) {
    let kind = kind_of(|_, word| call.contains(word));
    if status == 0 {
        event.record(kind, Phase::Begin);
    } else if status != -Error::AGAIN.code() as isize {
        event.add("refused", Error::from_code(-status as i32));
        event.record(kind, Phase::Instant);
    }
}

/// Makes a call and records it. `pass_on` gives `None` if the endpoint has no such call.
#[inline(always)]
pub fn run(
    call: &'static str,
    describe: impl FnOnce(&mut Event),
    pass_on: impl FnOnce() -> Option<isize>,
) -> isize {
    let event = or_else(None, || {
        let mut event = Event::now(call);
        describe(&mut event);
        Ok(Some(event))
    });
    let status = pass_on().unwrap_or(-Error::NOSYS.code() as isize);
    or_else(None, || Ok(event.map(|event| record(event, call, status))));
    status
}
