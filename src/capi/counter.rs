//! Completion counters.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::blocking::{Pause, weft_cntr_wait};
use super::handle::{Handle, input, or_else, output, status};
use super::object::{check_flags, close_unused, invalid, object, open};
use super::unsupported::{Longer, fid_ops};
use super::wait::{self, wait_kind};
use crate::abi::*;
use crate::object::counter::{Counter, Counts};
use crate::object::domain::Domain;

type CounterHandle = Handle<Arc<Counter>>;

object!(Arc<Counter>, fid_cntr, fi_ops { control: Some(control), ..fid_ops(close) });

static OPS: Longer<fi_ops_cntr> = Longer::new(fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: Some(read),
    readerr: Some(read_errors),
    add: Some(add),
    set: Some(set),
    wait: Some(weft_cntr_wait),
    adderr: Some(add_errors),
    seterr: Some(set_errors),
});

pub unsafe extern "C" fn fi_cntr_open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    counter: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(counter, || {
            let (domain, attr) = (Handle::<Arc<Domain>>::get(domain)?, input(attr)?);
            let provider = domain.provider();
            check_flags(provider, "fi_cntr_open", attr.flags, 0)?;
            if attr.events > FI_CNTR_EVENTS_BYTES {
                return Err(invalid!(provider, Cntr, "there is no kind of event {}", attr.events));
            }
            let kind = wait_kind(provider, attr.wait_obj, attr.wait_set)?;
            let counter = Counter::open(domain, attr.events == FI_CNTR_EVENTS_BYTES, kind)?;
            let fid = CounterHandle::fid(FI_CLASS_CNTR, context);
            Ok(Handle::publish(fid_cntr { fid, ops: OPS.table() }, counter))
        })
    }
}

unsafe extern "C" fn read(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the program passes an open handle.
    or_else(0, || Ok(unsafe { CounterHandle::get(counter) }?.read().successes))
}

unsafe extern "C" fn read_errors(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the program passes an open handle.
    or_else(0, || Ok(unsafe { CounterHandle::get(counter) }?.read().errors))
}

fn apply(counter: &Counter, change: impl FnOnce(&mut Counts)) {
    counter.change(change);
    counter.domain().triggers().run();
}

/// Defines the entry points by which the program changes a count.
macro_rules! changes {
    ($($name:ident($counts:ident, $value:ident) => $change:expr;)*) => {$(
        unsafe extern "C" fn $name(counter: *mut fid_cntr, $value: u64) -> c_int {
            let change = |$counts: &mut Counts| $change;
            // SAFETY: the program passes an open handle.
            status(|| unsafe { CounterHandle::get(counter) }.map(|counter| apply(counter, change)))
        }
    )*};
}

changes! {
    add(counts, value) => counts.successes = counts.successes.wrapping_add(value);
    set(counts, value) => counts.successes = value;
    add_errors(counts, value) => counts.errors = counts.errors.wrapping_add(value);
    set_errors(counts, value) => counts.errors = value;
}

/// One step of `fi_cntr_wait`. It needs no wait object: the API says it does, but programs omit it.
pub unsafe extern "C" fn wait_for(
    pause: &mut Pause,
    counter: *mut fid_cntr,
    threshold: u64,
    milliseconds: c_int,
) -> c_int {
    pause.step(milliseconds, |waiting| {
        // SAFETY: the program passes an open handle.
        unsafe { CounterHandle::get(counter) }?.wait_for(threshold, waiting).map_ok(|()| 0)
    }) as c_int
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    unsafe {
        // The API defines no flag for a counter.
        match command {
            FI_GETOPSFLAG => status(|| output(argument.cast()).map(|flags| _ = flags.write(0u64))),
            FI_SETOPSFLAG => status(|| {
                let provider = CounterHandle::get(fid)?.domain().provider();
                check_flags(provider, "FI_SETOPSFLAG", *input(argument.cast())?, 0)
            }),
            _ => wait::control(fid, command, argument),
        }
    }
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: the program passes an open handle.
    unsafe { close_unused(fid, |counter: &Counter| (counter.domain().provider(), "counter")) }
}
