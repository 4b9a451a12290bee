//! The Rust half of the calls that block. `cancellation.c` has their entry points, and sleeps.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::task::Poll;
use std::time::Duration;

use super::handle::counted;
use crate::abi::*;
use crate::error::{Error, Result};
use crate::object::waiting::Waiting;

/// What passes between two steps of one call. It starts as zeros.
#[repr(C)]
pub struct Pause {
    /// Not NULL after a step that asks for a sleep and then another step.
    waiting: *mut Waiting,
    fds: *mut libc::pollfd,
    count: libc::nfds_t,
    /// Negative for no limit.
    time: libc::timespec,
    /// The `errno` of the sleep, or 0.
    error: c_int,
}

unsafe extern "C" {
    pub fn weft_cq_sread(
        queue: *mut fid_cq,
        entries: *mut c_void,
        count: usize,
        threshold: *const c_void,
        milliseconds: c_int,
    ) -> isize;
    pub fn weft_cq_sreadfrom(
        queue: *mut fid_cq,
        entries: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
        threshold: *const c_void,
        milliseconds: c_int,
    ) -> isize;
    pub fn weft_eq_sread(
        queue: *mut fid_eq,
        kind: *mut u32,
        buffer: *mut c_void,
        len: usize,
        milliseconds: c_int,
        flags: u64,
    ) -> isize;
    pub fn weft_cntr_wait(counter: *mut fid_cntr, threshold: u64, milliseconds: c_int) -> c_int;
    pub fn weft_wait(set: *mut fid_wait, milliseconds: c_int) -> c_int;
}

impl Pause {
    /// Runs one step of a call. A negative number of `milliseconds` means no limit.
    #[inline(always)]
    pub fn step(
        &mut self,
        milliseconds: c_int,
        body: impl FnOnce(&mut Waiting) -> Poll<Result<usize>>,
    ) -> isize {
        counted(|| {
            let timeout = u64::try_from(milliseconds).ok().map(Duration::from_millis);
            let mut waiting = self.resume().unwrap_or_else(|| Waiting::new(timeout));
            let Poll::Ready(outcome) = body(&mut waiting) else {
                self.suspend(waiting);
                return Err(Error::AGAIN);
            };
            outcome
        })
    }

    fn resume(&mut self) -> Option<Waiting> {
        let waiting = std::mem::replace(&mut self.waiting, null_mut());
        // SAFETY: `suspend` made the box, and this has taken the only pointer to it.
        let mut waiting = (!waiting.is_null()).then(|| *unsafe { Box::from_raw(waiting) })?;
        waiting.woke(if self.error == 0 { Ok(()) } else { Err(Error::from_code(self.error)) });
        Some(waiting)
    }

    fn suspend(&mut self, mut waiting: Waiting) {
        let (fds, timeout) = waiting.nap();
        (self.fds, self.count) = (fds.as_mut_ptr(), fds.len() as _);
        self.time.tv_sec = timeout.map_or(-1, |time| time.as_secs() as _);
        self.time.tv_nsec = timeout.unwrap_or_default().subsec_nanos().into();
        self.waiting = Box::into_raw(Box::new(waiting));
    }
}

/// The cleanup handler of a cancelled sleep.
///
/// # Safety
/// `waiting` is that of a `Pause` that is never used again.
pub unsafe extern "C" fn abandon(waiting: *mut Waiting) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(waiting) });
}
