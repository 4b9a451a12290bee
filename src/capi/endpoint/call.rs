//! The arguments that every transmit call has, whichever form it takes.
#![forbid(unsafe_code)]

use std::ffi::c_void;

use crate::abi::*;

/// Where an operation's flags come from.
#[derive(Clone, Copy)]
pub enum Flags {
    /// The context's defaults, and these.
    Default(u64),
    /// An inject call, with these.
    Inject(u64),
    /// The program's own.
    Given(u64),
}

/// The arguments that every transmit call has.
#[derive(Clone, Copy)]
pub struct Call {
    pub to: fi_addr_t,
    pub context: *mut c_void,
    pub flags: Flags,
    pub data: u64,
}

impl Call {
    #[inline(always)]
    pub fn plain(to: fi_addr_t, context: *mut c_void) -> Self {
        Self { to, context, flags: Flags::Default(0), data: 0 }
    }

    #[inline(always)]
    pub fn with_data(to: fi_addr_t, context: *mut c_void, data: u64) -> Self {
        Self { to, context, flags: Flags::Default(FI_REMOTE_CQ_DATA), data }
    }

    #[inline(always)]
    pub fn inject(to: fi_addr_t, data: Option<u64>) -> Self {
        let flags = Flags::Inject(if data.is_some() { FI_REMOTE_CQ_DATA } else { 0 });
        Self { to, context: std::ptr::null_mut(), flags, data: data.unwrap_or(0) }
    }

    #[inline(always)]
    pub fn given(to: fi_addr_t, context: *mut c_void, data: u64, flags: u64) -> Self {
        let data = if flags & FI_REMOTE_CQ_DATA != 0 { data } else { 0 };
        Self { to, context, flags: Flags::Given(flags), data }
    }
}
