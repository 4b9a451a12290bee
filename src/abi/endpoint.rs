//! `rdma/fi_endpoint.h`: endpoints, their options and untagged messages.

use std::ffi::{c_int, c_void};

use super::*;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_pep {
    pub fid: fid,
    pub ops: *mut fi_ops_ep,
    pub cm: *mut fi_ops_cm,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_ep {
    pub fid: fid,
    pub ops: *mut fi_ops_ep,
    pub cm: *mut fi_ops_cm,
    pub msg: *mut fi_ops_msg,
    pub rma: *mut fi_ops_rma,
    pub tagged: *mut fi_ops_tagged,
    pub atomic: *mut fi_ops_atomic,
    pub collective: *mut fi_ops_collective,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_stx {
    pub fid: fid,
    pub ops: *mut fi_ops_ep,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_msg {
    pub msg_iov: *const iovec,
    pub desc: *mut *mut c_void,
    pub iov_count: usize,
    pub addr: fi_addr_t,
    pub context: *mut c_void,
    pub data: u64,
}

type OptionLevel = i32;
pub const FI_OPT_ENDPOINT: OptionLevel = 0;
/// An extension: the option covers a domain, its memory regions and its endpoints.
pub const FI_OPT_DOMAIN: OptionLevel = 1;

/// Weft's own options and commands count up from the negative of this, as a provider's do.
pub const FI_PROV_SPECIFIC_WEFT: i32 = 0x3ef << 16;

// Extensions: the `fi_control` commands that carry an option to a domain, with a `fi_opt`.
type OptionCommand = i32;
pub const FI_GET_OPT: OptionCommand = -FI_PROV_SPECIFIC_WEFT + 0x100;
pub const FI_SET_OPT: OptionCommand = -FI_PROV_SPECIFIC_WEFT + 0x101;

/// The arguments of `fi_getopt` or `fi_setopt`. `FI_SET_OPT` writes through neither pointer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_opt {
    pub level: c_int,
    pub optname: c_int,
    pub optval: *mut c_void,
    pub optlen: *mut usize,
}

type OptionName = i32;
pub const FI_OPT_MIN_MULTI_RECV: OptionName = 0;
pub const FI_OPT_CM_DATA_SIZE: OptionName = 1;
pub const FI_OPT_BUFFERED_MIN: OptionName = 2;
pub const FI_OPT_BUFFERED_LIMIT: OptionName = 3;
pub const FI_OPT_SEND_BUF_SIZE: OptionName = 4;
pub const FI_OPT_RECV_BUF_SIZE: OptionName = 5;
pub const FI_OPT_TX_SIZE: OptionName = 6;
pub const FI_OPT_RX_SIZE: OptionName = 7;
pub const FI_OPT_FI_HMEM_P2P: OptionName = 8;
pub const FI_OPT_XPU_TRIGGER: OptionName = 9;
pub const FI_OPT_CUDA_API_PERMITTED: OptionName = 10;
pub const FI_OPT_SHARED_MEMORY_PERMITTED: OptionName = 11;
pub const FI_OPT_MAX_MSG_SIZE: OptionName = 12;
pub const FI_OPT_MAX_TAGGED_SIZE: OptionName = 13;
pub const FI_OPT_MAX_RMA_SIZE: OptionName = 14;
pub const FI_OPT_MAX_ATOMIC_SIZE: OptionName = 15;
pub const FI_OPT_INJECT_MSG_SIZE: OptionName = 16;
pub const FI_OPT_INJECT_TAGGED_SIZE: OptionName = 17;
pub const FI_OPT_INJECT_RMA_SIZE: OptionName = 18;
pub const FI_OPT_INJECT_ATOMIC_SIZE: OptionName = 19;
pub const FI_OPT_FIREWALL_ADDR: OptionName = 20;

type PeerToPeer = i32;
pub const FI_HMEM_P2P_ENABLED: PeerToPeer = 0;
pub const FI_HMEM_P2P_REQUIRED: PeerToPeer = 1;
pub const FI_HMEM_P2P_PREFERRED: PeerToPeer = 2;
pub const FI_HMEM_P2P_DISABLED: PeerToPeer = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_ops_ep {
    pub size: usize,
    pub cancel: Option<unsafe extern "C" fn(fid: *mut fid, context: *mut c_void) -> ssize_t>,
    pub getopt: Option<
        unsafe extern "C" fn(
            fid: *mut fid,
            level: c_int,
            optname: c_int,
            optval: *mut c_void,
            optlen: *mut usize,
        ) -> c_int,
    >,
    pub setopt: Option<
        unsafe extern "C" fn(
            fid: *mut fid,
            level: c_int,
            optname: c_int,
            optval: *const c_void,
            optlen: usize,
        ) -> c_int,
    >,
    pub tx_ctx: Option<
        unsafe extern "C" fn(
            sep: *mut fid_ep,
            index: c_int,
            attr: *mut fi_tx_attr,
            tx_ep: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub rx_ctx: Option<
        unsafe extern "C" fn(
            sep: *mut fid_ep,
            index: c_int,
            attr: *mut fi_rx_attr,
            rx_ep: *mut *mut fid_ep,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub rx_size_left: Option<unsafe extern "C" fn(ep: *mut fid_ep) -> ssize_t>,
    pub tx_size_left: Option<unsafe extern "C" fn(ep: *mut fid_ep) -> ssize_t>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_ops_msg {
    pub size: usize,
    pub recv: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            buf: *mut c_void,
            len: usize,
            desc: *mut c_void,
            src_addr: fi_addr_t,
            context: *mut c_void,
        ) -> ssize_t,
    >,
    pub recvv: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            iov: *const iovec,
            desc: *mut *mut c_void,
            count: usize,
            src_addr: fi_addr_t,
            context: *mut c_void,
        ) -> ssize_t,
    >,
    pub recvmsg:
        Option<unsafe extern "C" fn(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> ssize_t>,
    pub send: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            buf: *const c_void,
            len: usize,
            desc: *mut c_void,
            dest_addr: fi_addr_t,
            context: *mut c_void,
        ) -> ssize_t,
    >,
    pub sendv: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            iov: *const iovec,
            desc: *mut *mut c_void,
            count: usize,
            dest_addr: fi_addr_t,
            context: *mut c_void,
        ) -> ssize_t,
    >,
    pub sendmsg:
        Option<unsafe extern "C" fn(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> ssize_t>,
    pub inject: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            buf: *const c_void,
            len: usize,
            dest_addr: fi_addr_t,
        ) -> ssize_t,
    >,
    pub senddata: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            buf: *const c_void,
            len: usize,
            desc: *mut c_void,
            data: u64,
            dest_addr: fi_addr_t,
            context: *mut c_void,
        ) -> ssize_t,
    >,
    pub injectdata: Option<
        unsafe extern "C" fn(
            ep: *mut fid_ep,
            buf: *const c_void,
            len: usize,
            data: u64,
            dest_addr: fi_addr_t,
        ) -> ssize_t,
    >,
}

zeroed_default!(fid_pep, fid_ep, fid_stx, fi_msg);
