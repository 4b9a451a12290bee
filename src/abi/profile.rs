//! `rdma/fi_profile.h`: profiling variables and events.

use std::ffi::{c_char, c_int, c_void};

use super::*;

type Variable = u32;
pub const FI_VAR_UNEXP_MSG_CNT: Variable = 0;
pub const FI_VAR_UNEXP_MSG_QUEUE: Variable = 1;
pub const FI_VAR_MSG_QUEUE_CNT: Variable = 2;
pub const FI_VAR_CONNECTION_CNT: Variable = 3;
pub const FI_VAR_CONN_REQUEST: Variable = 4;
pub const FI_VAR_CONN_ACCEPT: Variable = 5;
pub const FI_VAR_CONN_REJECT: Variable = 6;
pub const FI_VAR_OFI_MEM: Variable = 7;

type ProfileEvent = u32;
pub const FI_EVENT_UNEXP_MSG_RECVD: ProfileEvent = 0;
pub const FI_EVENT_UNEXP_MSG_MATCHED: ProfileEvent = 1;

pub type fi_profile_type = u32;
pub const fi_primitive_type: fi_profile_type = 0;
pub const fi_defined_type: fi_profile_type = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub union fi_profile_desc_datatype {
    pub primitive: fi_datatype,
    pub defined: fi_type,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_profile_desc {
    pub id: u32,
    pub datatype_sel: fi_profile_type,
    pub datatype: fi_profile_desc_datatype,
    pub flags: u64,
    pub size: usize,
    pub name: *const c_char,
    pub desc: *const c_char,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_profile_ops {
    pub size: usize,
    pub reset: Option<unsafe extern "C" fn(profile: *mut fid_profile, flags: u64)>,
    pub query_vars: Option<
        unsafe extern "C" fn(
            profile: *mut fid_profile,
            varlist: *mut fi_profile_desc,
            count: *mut usize,
        ) -> ssize_t,
    >,
    pub query_events: Option<
        unsafe extern "C" fn(
            profile: *mut fid_profile,
            eventlist: *mut fi_profile_desc,
            count: *mut usize,
        ) -> ssize_t,
    >,
    pub read_var: Option<
        unsafe extern "C" fn(
            profile: *mut fid_profile,
            var_id: u32,
            data: *mut c_void,
            size: *mut usize,
        ) -> ssize_t,
    >,
    pub reg_callback: Option<
        unsafe extern "C" fn(
            profile: *mut fid_profile,
            event_id: u32,
            callback: Option<
                unsafe extern "C" fn(
                    profile: *mut fid_profile,
                    event: *mut fi_profile_desc,
                    param: *mut c_void,
                    size: usize,
                    context: *mut c_void,
                ) -> c_int,
            >,
            context: *mut c_void,
        ) -> c_int,
    >,
    pub start_reads: Option<unsafe extern "C" fn(profile: *mut fid_profile, flags: u64)>,
    pub end_reads: Option<unsafe extern "C" fn(profile: *mut fid_profile, flags: u64)>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct fid_profile {
    pub fid: fid,
    pub ops: *mut fi_profile_ops,
}

zeroed_default!(fi_profile_desc, fid_profile);
