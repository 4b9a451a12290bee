//! Calls into `libcuda`. `cudarc` gives their types, but its own loader would prefer a stub, and
//! panics at a missing symbol.

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};

use crate::error::Error;
use crate::hmem::driver::Context;
use crate::hmem::failure::{Failure, Outcome};

/// One of `cudarc`'s functions, and the C function that it stands for.
pub trait Declared {
    type InC;

    /// # Safety
    /// The address is that function's.
    unsafe fn at(self, address: usize) -> Self::InC;
}

macro_rules! declare {
    ($(($($argument:ident),*))*) => {$(
        impl<$($argument),*> Declared for unsafe fn($($argument),*) -> CUresult {
            type InC = unsafe extern "C" fn($($argument),*) -> CUresult;

            unsafe fn at(self, address: usize) -> Self::InC {
                let function = std::ptr::with_exposed_provenance::<()>(address);
                // SAFETY: the caller's promise.
                unsafe { std::mem::transmute::<*const (), Self::InC>(function) }
            }
        }
    )*};
}
declare!((A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E));

macro_rules! inferred {
    ($argument:expr) => {
        _
    };
}

/// The driver's own result. It expands to an unsafe call.
macro_rules! attempt {
    ($function:ident($($argument:expr),*)) => {{
        use $crate::hmem::cuda::call::Declared;
        static FOUND: $crate::sys::once::Once<Option<usize>> = $crate::sys::once::Once::new();
        let declared: unsafe fn($($crate::hmem::cuda::call::inferred!($argument)),*) -> _ = cudarc::driver::sys::$function;
        $crate::hmem::library::of($crate::hmem::Vendor::Cuda)
            .begin(stringify!($function), &FOUND)
            .map(|(address, _shield)| declared.at(address)($($argument),*))
    }};
}

/// The same, for a call that has to succeed.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::hmem::cuda::call::attempt!($function($($argument),*))
            .and_then(|result| $crate::hmem::cuda::call::check(stringify!($function), result))
    };
}
pub(super) use {attempt, call, inferred};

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

/// Until it is dropped, a call here does not spoil a graph that any other thread is capturing.
pub struct Relaxed(Option<CUstreamCaptureMode>);

impl Relaxed {
    pub fn new() -> Self {
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is valid for the call.
        Self(unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }.ok().map(|()| mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.0 {
            // SAFETY: likewise. This fails only when the driver is shutting down.
            _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(mode)) };
        }
    }
}

/// Makes a context current until it is dropped, and leaves the thread as the program had it.
pub struct Current {
    _relaxed: Relaxed,
}

impl Current {
    pub fn push(context: Context) -> Outcome<Self> {
        // SAFETY: the driver gave out the handle.
        unsafe { call!(cuCtxPushCurrent_v2(context.handle as _))? };
        Ok(Self { _relaxed: Relaxed::new() })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the output is valid. This fails only when the driver is shutting down.
        _ = unsafe { call!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) };
    }
}
