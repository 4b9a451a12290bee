//! `fi_tostr` and `fi_tostr_r`.

mod report;
mod structures;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

use self::report::Report;
use self::structures::{Structure, show};
use super::handle::or_else;
use super::object::copy_text_out;
use crate::abi::names::*;
use crate::abi::*;
use crate::config::log::{LEVELS, SUBSYSTEMS};
use crate::error::Error;
use crate::sys::pthread_mutex::PthreadMutex;

const BUFFER_SIZE: usize = 8192;
/// `fi_tostr` takes its buffers in turn, so that one `printf` may use several of its answers.
const BUFFER_COUNT: usize = 16;

/// # Safety
/// `data` is NULL or points to a valid value of the type that `datatype` names.
pub unsafe extern "C" fn fi_tostr(data: *const c_void, datatype: fi_type) -> *mut c_char {
    static BUFFERS: PthreadMutex<[[c_char; BUFFER_SIZE]; BUFFER_COUNT]> =
        PthreadMutex::new([[0; BUFFER_SIZE]; BUFFER_COUNT]);
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // No lock is held yet: an object that describes itself may call this function.
    let mut text = vec![0; BUFFER_SIZE];
    // SAFETY: the caller's promise, and the buffer has that size.
    if unsafe { fi_tostr_r(text.as_mut_ptr(), BUFFER_SIZE, data, datatype) }.is_null() {
        return null_mut();
    }
    let keep = |buffers: &mut [[c_char; BUFFER_SIZE]; BUFFER_COUNT]| {
        let buffer = &mut buffers[NEXT.fetch_add(1, Ordering::Relaxed) % BUFFER_COUNT];
        buffer.copy_from_slice(&text);
        buffer.as_mut_ptr()
    };
    or_else(null_mut(), || Ok(BUFFERS.with(keep)))
}

/// # Safety
/// As for `fi_tostr`, and `buffer` is NULL or has room for `size` bytes.
pub unsafe extern "C" fn fi_tostr_r(
    buffer: *mut c_char,
    size: usize,
    data: *const c_void,
    datatype: fi_type,
) -> *mut c_char {
    or_else(null_mut(), || {
        if buffer.is_null() || size == 0 || (data.is_null() && datatype != FI_TYPE_VERSION) {
            return Err(Error::INVAL);
        }
        // SAFETY: the caller's promise.
        unsafe { copy_text_out(describe(data, datatype).as_bytes(), buffer, size) };
        Ok(buffer)
    })
}

/// # Safety
/// `data` points to a valid value of the type that `datatype` names.
unsafe fn describe(data: *const c_void, datatype: fi_type) -> String {
    // SAFETY: the caller's promise. Each arm reads only the type that it is for.
    unsafe {
        let number = || data.cast::<u32>().read_unaligned();
        let value = |names: Names| names.value(number()).to_owned();
        let flags = |names: Names| names.flags(data.cast::<u64>().read_unaligned());
        match datatype {
            FI_TYPE_INFO => structure::<fi_info>(data),
            FI_TYPE_TX_ATTR => structure::<fi_tx_attr>(data),
            FI_TYPE_RX_ATTR => structure::<fi_rx_attr>(data),
            FI_TYPE_EP_ATTR => structure::<fi_ep_attr>(data),
            FI_TYPE_DOMAIN_ATTR => structure::<fi_domain_attr>(data),
            FI_TYPE_FABRIC_ATTR => structure::<fi_fabric_attr>(data),
            FI_TYPE_AV_ATTR => structure::<fi_av_attr>(data),
            FI_TYPE_CQ_ATTR => structure::<fi_cq_attr>(data),
            FI_TYPE_MR_ATTR => structure::<fi_mr_attr>(data),
            FI_TYPE_CNTR_ATTR => structure::<fi_cntr_attr>(data),
            FI_TYPE_CQ_ERR_ENTRY => structure::<fi_cq_err_entry>(data),
            FI_TYPE_FID => handle(&*data.cast()),
            FI_TYPE_CAPS => flags(CAPS),
            FI_TYPE_OP_FLAGS => flags(OP_FLAGS),
            FI_TYPE_MSG_ORDER => flags(ORDERS),
            FI_TYPE_MODE => flags(MODES),
            FI_TYPE_CQ_EVENT_FLAGS => flags(COMPLETION_FLAGS),
            FI_TYPE_MR_MODE => MR_MODES.flags(number().into()),
            FI_TYPE_EP_TYPE => value(EP_TYPES),
            FI_TYPE_ADDR_FORMAT => value(ADDRESS_FORMATS),
            FI_TYPE_THREADING => value(THREADING),
            FI_TYPE_PROGRESS => value(PROGRESS),
            FI_TYPE_PROTOCOL => value(PROTOCOLS),
            FI_TYPE_AV_TYPE => value(AV_TYPES),
            FI_TYPE_ATOMIC_TYPE => value(DATATYPES),
            FI_TYPE_ATOMIC_OP => value(ATOMIC_OPS),
            FI_TYPE_EQ_EVENT => value(EQ_EVENTS),
            FI_TYPE_OP_TYPE => value(OP_TYPES),
            FI_TYPE_COLLECTIVE_OP => value(COLLECTIVE_OPS),
            FI_TYPE_HMEM_IFACE => value(HMEM_IFACES),
            FI_TYPE_CQ_FORMAT => value(CQ_FORMATS),
            FI_TYPE_CQ_WAIT_COND => value(CQ_WAIT_CONDITIONS),
            FI_TYPE_WAIT_OBJ => value(WAIT_OBJECTS),
            FI_TYPE_LOG_LEVEL => word(&LEVELS, number()),
            FI_TYPE_LOG_SUBSYS => word(&SUBSYSTEMS, number()),
            FI_TYPE_VERSION => {
                format!("{FI_MAJOR_VERSION}.{FI_MINOR_VERSION}.{FI_REVISION_VERSION}")
            }
            _ => "Unknown type".into(),
        }
    }
}

/// The log's word for a level or subsystem. Its tables are in the order of the C values.
fn word<T>(table: &[(T, &str)], number: u32) -> String {
    table.get(number as usize).map_or(UNKNOWN, |(_, word)| word).into()
}

/// # Safety
/// `data` points to a valid `T`.
unsafe fn structure<T: Structure>(data: *const c_void) -> String {
    let mut report = Report::default();
    // SAFETY: the caller's promise.
    unsafe { show(&mut report, data.cast::<T>()) };
    report.finish()
}

/// What the object says of itself, or else its address.
///
/// # Safety
/// `handle` starts an open object.
unsafe fn handle(handle: &fid) -> String {
    let mut text = vec![0u8; BUFFER_SIZE];
    // SAFETY: the caller's promise. An older provider's table ends before the slot.
    unsafe {
        if handle.fclass == FI_CLASS_NIC as usize {
            return structure::<fid_nic>(std::ptr::from_ref(handle).cast());
        }
        if !handle.ops.is_null()
            && (*handle.ops).size > std::mem::offset_of!(fi_ops, tostr)
            && let Some(tostr) = (*handle.ops).tostr
            && tostr(handle, text.as_mut_ptr().cast(), text.len()) == 0
            && let Ok(text) = CStr::from_bytes_until_nul(&text)
        {
            return text.to_string_lossy().into();
        }
    }
    format!("fid: {handle:p}\n")
}
