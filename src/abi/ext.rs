//! `rdma/fi_ext.h`: importing objects, and extensions.

use std::ffi::{c_char, c_int, c_void};

use super::*;

pub const FI_PROV_SPECIFIC_EFA: i32 = 0xefa << 16;
pub const FI_PROV_SPECIFIC_TCP: i32 = 0x7cb << 16;
pub const FI_LOG_PROV_FILTERED: u64 = 1u64 << 0;

type EfaOption = i32;
pub const FI_OPT_EFA_RNR_RETRY: EfaOption = -251265024;
pub const FI_OPT_EFA_EMULATED_READ: EfaOption = -251265023;
pub const FI_OPT_EFA_EMULATED_WRITE: EfaOption = -251265022;
pub const FI_OPT_EFA_EMULATED_ATOMICS: EfaOption = -251265021;
pub const FI_OPT_EFA_USE_DEVICE_RDMA: EfaOption = -251265020;
pub const FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES: EfaOption = -251265019;
pub const FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: EfaOption = -251265018;
pub const FI_OPT_EFA_HOMOGENEOUS_PEERS: EfaOption = -251265017;
pub const FI_OPT_EFA_USE_UNSOLICITED_WRITE_RECV: EfaOption = -251265016;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_fid_export {
    pub fid: *mut *mut fid,
    pub flags: u64,
    pub context: *mut c_void,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_ops_mem_monitor {
    pub size: usize,
    pub start: Option<unsafe extern "C" fn(monitor: *mut fid_mem_monitor) -> c_int>,
    pub stop: Option<unsafe extern "C" fn(monitor: *mut fid_mem_monitor)>,
    pub subscribe: Option<
        unsafe extern "C" fn(
            monitor: *mut fid_mem_monitor,
            addr: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    pub unsubscribe: Option<
        unsafe extern "C" fn(monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize),
    >,
    pub valid: Option<
        unsafe extern "C" fn(
            monitor: *mut fid_mem_monitor,
            addr: *const c_void,
            len: usize,
        ) -> bool,
    >,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_mem_monitor {
    pub fid: fid,
    pub export_ops: *mut fi_ops_mem_monitor,
    pub import_ops: *mut fi_ops_mem_notify,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_ops_mem_notify {
    pub size: usize,
    pub notify: Option<
        unsafe extern "C" fn(monitor: *mut fid_mem_monitor, addr: *const c_void, len: usize),
    >,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_ops_log {
    pub size: usize,
    pub enabled: Option<
        unsafe extern "C" fn(
            prov: *const fi_provider,
            level: fi_log_level,
            subsys: fi_log_subsys,
            flags: u64,
        ) -> c_int,
    >,
    pub ready: Option<
        unsafe extern "C" fn(
            prov: *const fi_provider,
            level: fi_log_level,
            subsys: fi_log_subsys,
            flags: u64,
            showtime: *mut u64,
        ) -> c_int,
    >,
    pub log: Option<
        unsafe extern "C" fn(
            prov: *const fi_provider,
            level: fi_log_level,
            subsys: fi_log_subsys,
            func: *const c_char,
            line: c_int,
            msg: *const c_char,
        ),
    >,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_logging {
    pub fid: fid,
    pub ops: *mut fi_ops_log,
}

zeroed_default!(fi_fid_export, fid_mem_monitor, fid_logging);
