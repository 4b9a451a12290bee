//! Ids of allocations. HSA has none, and gives a freed allocation's address to the next.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use parking_lot::Mutex;

use super::call::hsa_amd_register_deallocation_callback;
use crate::sys::fork::PerProcess;

#[derive(Default)]
struct Ids {
    by_start: BTreeMap<usize, u64>,
    last: u64,
}

/// No call into the runtime is made under this lock, as the runtime calls `forget` under its own.
static IDS: PerProcess<Mutex<Ids>> = PerProcess::new();

extern "C" fn forget(start: usize, _: *mut c_void) {
    IDS.get().lock().by_start.remove(&start);
}

/// `None` if the runtime would not tell us of the allocation's end.
pub fn of(start: usize) -> Option<u64> {
    if let Some(&known) = IDS.get().lock().by_start.get(&start) {
        return Some(known);
    }
    // SAFETY: the runtime checks the address, and this library is never unloaded.
    unsafe { hsa_amd_register_deallocation_callback(start, forget, null_mut()) }.ok()?;
    let Ids { by_start, last } = &mut *IDS.get().lock();
    *last += 1;
    Some(*by_start.entry(start).or_insert(*last))
}
