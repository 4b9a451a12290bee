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

// Extensions: options of a domain or an endpoint, each a `bool`.
type HmemOption = i32;
pub const FI_OPT_HMEM_DEV_REG_COPY: HmemOption = -FI_PROV_SPECIFIC_WEFT;
pub const FI_OPT_HMEM_DMABUF: HmemOption = -FI_PROV_SPECIFIC_WEFT + 1;
pub const FI_OPT_CUDA_SYNC_MEMOPS: HmemOption = -FI_PROV_SPECIFIC_WEFT + 2;
pub const FI_OPT_ROCR_API_PERMITTED: HmemOption = -FI_PROV_SPECIFIC_WEFT + 3;
pub const FI_OPT_ROCR_DMABUF: HmemOption = -FI_PROV_SPECIFIC_WEFT + 4;

// An extension: a `bool` of an endpoint that says whether XPU triggers may fire out of order.
type TriggerOption = i32;
pub const FI_OPT_XPU_TRIGGER_ANY_ORDER: TriggerOption = -FI_PROV_SPECIFIC_WEFT + 0x10;

/// An extension: the class of the handle from `fi_open("hmem")`.
pub const FI_CLASS_HMEM: u32 = 0x3ef << 16;

/// An extension: a process-wide choice about device memory.
pub type fi_hmem_setting = u32;
pub const FI_HMEM_SETTING_API_PERMITTED: fi_hmem_setting = 0;
pub const FI_HMEM_SETTING_USE_P2P: fi_hmem_setting = 1;
pub const FI_HMEM_SETTING_USE_DEV_REG_COPY: fi_hmem_setting = 2;
pub const FI_HMEM_SETTING_USE_DMABUF: fi_hmem_setting = 3;
pub const FI_HMEM_SETTING_SYNC_MEMOPS: fi_hmem_setting = 4;

/// An extension: who chose the value in force.
pub type fi_hmem_origin = u32;
pub const FI_HMEM_ORIGIN_DEFAULT: fi_hmem_origin = 0;
pub const FI_HMEM_ORIGIN_PROGRAM: fi_hmem_origin = 1;
pub const FI_HMEM_ORIGIN_ADMIN: fi_hmem_origin = 2;

/// An extension: what one kind of device memory can do on this machine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_hmem_caps {
    /// The caller sets this to the size of its structure, and no more than that is written.
    pub size: usize,
    pub device_count: c_int,
    /// A network device can reach the memory directly.
    pub p2p: bool,
    /// Another process on this host can map the memory.
    pub ipc: bool,
    pub dmabuf: bool,
    /// The processor can copy through a mapping, with no call to the device's API.
    pub mapped_copy: bool,
    pub async_copy: bool,
    /// Allocations from the device's virtual memory API can be used.
    pub virtual_memory: bool,
    pub managed_memory: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_ops_hmem {
    pub size: usize,
    pub set_attr: Option<
        unsafe extern "C" fn(
            hmem: *mut fid_hmem,
            iface: fi_hmem_iface,
            setting: fi_hmem_setting,
            value: c_int,
        ) -> c_int,
    >,
    pub get_attr: Option<
        unsafe extern "C" fn(
            hmem: *mut fid_hmem,
            iface: fi_hmem_iface,
            setting: fi_hmem_setting,
            value: *mut c_int,
            origin: *mut fi_hmem_origin,
        ) -> c_int,
    >,
    pub query: Option<
        unsafe extern "C" fn(
            hmem: *mut fid_hmem,
            iface: fi_hmem_iface,
            caps: *mut fi_hmem_caps,
        ) -> c_int,
    >,
}

/// An extension: the handle from `fi_open("hmem")`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_hmem {
    pub fid: fid,
    pub ops: *mut fi_ops_hmem,
}

// An extension: the `fi_control` command of an endpoint that takes a `fi_join_hint`.
type JoinCommand = i32;
pub const FI_JOIN_HINTED: JoinCommand = -FI_PROV_SPECIFIC_WEFT + 0x102;

/// The arguments of `fi_join_collective_hinted`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_join_hint {
    pub addr: fi_collective_addr,
    pub flags: u64,
    /// `FI_BARRIER_SET` and its kin: those wanted on the way in, those enabled on the way out.
    pub collectives: *mut u64,
    pub mc: *mut *mut fid_mc,
    pub context: *mut c_void,
}

zeroed_default!(fi_hmem_caps, fi_fid_export, fid_mem_monitor, fid_logging);
