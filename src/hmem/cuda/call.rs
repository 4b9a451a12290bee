//! Calls into `libcuda` that return errors where `cudarc` would panic.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};

use crate::error::Error;
use crate::hmem::driver::Context;
use crate::hmem::failure::{Failure, Outcome};
use crate::sys::cancel::{self, Shield};
use crate::sys::once::Once;

/// Every call that this process has made through the library.
pub static CALLS: AtomicU64 = AtomicU64::new(0);

/// The driver's own result. It expands to an unsafe call, and the library must have been found.
macro_rules! attempt {
    ($function:ident($($argument:expr),*)) => {{
        static IS_PRESENT: $crate::sys::once::Once<bool> = $crate::sys::once::Once::new();
        let name = stringify!($function);
        $crate::hmem::cuda::call::begin(name, &IS_PRESENT)
            .map(|_shield| cudarc::driver::sys::$function($($argument),*))
    }};
}

/// The same, for a call that has to succeed.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::hmem::cuda::call::attempt!($function($($argument),*))
            .and_then(|result| $crate::hmem::cuda::call::check(stringify!($function), result))
    };
}
pub(super) use {attempt, call};

pub fn has_symbol(name: &str) -> bool {
    // SAFETY: the library was found, and the symbol is only looked up.
    unsafe { sys::culib().get::<*const c_void>(name.as_bytes()).is_ok() }
}

pub fn begin(name: &str, is_present: &Once<bool>) -> Outcome<Shield> {
    if !is_present.get_or_init(|| has_symbol(name)) {
        return Err(Failure::new(Error::NOSYS, format!("the CUDA driver has no {name}")));
    }
    CALLS.fetch_add(1, Ordering::Relaxed);
    Ok(cancel::shield())
}

pub fn check(name: &str, result: CUresult) -> Outcome<()> {
    let error = match result {
        CUresult::CUDA_SUCCESS => return Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::NOMEM,
        CUresult::CUDA_ERROR_INVALID_VALUE => Error::INVAL,
        CUresult::CUDA_ERROR_NOT_SUPPORTED => Error::OPNOTSUPP,
        _ => Error::IO,
    };
    // By number: a newer driver may return one that the bindings have no name for.
    Err(Failure::new(error, format!("{name} failed with CUDA error {}", result as u32)))
}

/// Makes a context current until it is dropped, and leaves the thread as the program had it.
pub struct Current {
    capture_mode: Option<CUstreamCaptureMode>,
}

impl Current {
    pub fn push(context: Context) -> Outcome<Self> {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the driver gave out the handle, and `mode` is valid for the call.
        let relaxed = unsafe {
            call!(cuCtxPushCurrent_v2(context.handle as _))?;
            // Otherwise a poll here would spoil a graph that any other thread is capturing.
            call!(cuThreadExchangeStreamCaptureMode(&mut mode))
        };
        Ok(Self { capture_mode: relaxed.ok().map(|()| mode) })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: both outputs are valid. These fail only when the driver is shutting down.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                _ = call!(cuThreadExchangeStreamCaptureMode(mode));
            }
            _ = call!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut()));
        }
    }
}
