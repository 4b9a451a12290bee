//! The one place that turns C handles into Rust objects, and Rust results into C codes.

use std::ffi::c_void;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::abi::{fi_ops, fid};
use crate::error::{Error, Result};
use crate::sys::{cancel, fork};

/// What a kind of `fid_*` handle holds.
///
/// # Safety
/// `C` must be `repr(C)` and start with a `fid`. `ops()` must be a static that no other
/// implementation returns: its address is what tells a handle of this kind from any other.
pub unsafe trait Object: Sized {
    /// The structure that C sees.
    type C;
    /// It has no lock or changing state of its own.
    const SURVIVES_FORKS: bool = false;
    fn ops() -> &'static fi_ops;
}

/// One allocation with the C structure first, so that a `fid` pointer points at all of it.
#[repr(C)]
pub struct Handle<T: Object> {
    c: T::C,
    /// Those of `fork`, when it was opened.
    epoch: u32,
    generation: u32,
    object: T,
}

impl<T: Object> Handle<T> {
    /// The `fid` that starts a `T::C`.
    pub fn fid(class: u32, context: *mut c_void) -> fid {
        fid { fclass: class as usize, context, ops: table(T::ops()) }
    }

    /// Hands the object to C, until `close`.
    pub fn publish(c: T::C, object: T) -> *mut T::C {
        let (epoch, generation) = (fork::epoch(), fork::generation());
        Box::into_raw(Box::new(Self { c, epoch, generation, object })).cast()
    }

    /// The object behind a handle; `FI_EINVAL` for NULL or another kind of object, and
    /// `FI_EOPBADSTATE` for one that a fork may have caught in another thread's hands.
    ///
    /// # Safety
    /// `handle` is NULL or points to a `fid` that stays open for `'a`.
    #[inline(always)]
    pub unsafe fn get<'a, P>(handle: *const P) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let own = unsafe { Self::get_even_if_inherited(handle) }?;
        if !T::SURVIVES_FORKS && own.epoch != fork::epoch() {
            return Err(inherited());
        }
        Ok(own)
    }

    /// `get`, for a caller that looks for a fork itself before it takes any lock.
    ///
    /// # Safety
    /// As for `get`.
    #[inline(always)]
    pub unsafe fn get_even_if_inherited<'a, P>(handle: *const P) -> Result<&'a Self> {
        let fid = handle.cast::<fid>();
        // SAFETY: the caller promises a live `fid`, and only a `Handle<T>` has this table.
        unsafe {
            if fid.is_null() || !std::ptr::eq((*fid).ops, T::ops()) {
                return Err(Error::INVAL);
            }
            Ok(&*handle.cast::<Self>())
        }
    }

    /// Frees the handle, unless `release` refuses (with `FI_EBUSY`, say). In a forked child,
    /// an inherited object that cannot be freed is left as it is, and that is no error.
    ///
    /// # Safety
    /// As for `get`, and nobody uses the handle after a successful close.
    pub unsafe fn close(handle: *mut fid, release: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        let _shield = cancel::shield();
        // SAFETY: the caller's promise; `publish` made the box.
        unsafe {
            let own = match Self::get(handle) {
                Err(Error::OPBADSTATE) => return Ok(()),
                own => own?,
            };
            match release(own) {
                Ok(()) => drop(Box::from_raw(handle.cast::<Self>())),
                // An inherited endpoint never lets go of what it is bound to.
                Err(Error::BUSY) if own.generation != fork::generation() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn c(&self) -> &T::C {
        &self.c
    }
}

#[cold]
#[inline(never)]
fn inherited() -> Error {
    Error::OPBADSTATE
}

impl<T: Object> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.object
    }
}

/// An operation table as C declares it. Nothing writes through the pointer.
pub const fn table<T>(ops: &'static T) -> *mut T {
    std::ptr::from_ref(ops).cast_mut()
}

/// Runs an entry point that returns `ssize_t`. A panic becomes `FI_EOTHER`.
#[inline(always)]
pub fn counted(body: impl FnOnce() -> Result<usize>) -> isize {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::OTHER)) {
        Ok(count) => count as isize,
        Err(error) => -error.code() as isize,
    }
}

/// Runs an entry point that returns zero or a negative code as `ssize_t`.
#[inline(always)]
pub fn posted(body: impl FnOnce() -> Result<()>) -> isize {
    counted(|| body().map(|()| 0))
}

/// Runs an entry point that returns zero or a negative code as `int`.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result<()>) -> i32 {
    posted(body) as i32
}

/// Runs an entry point that has no way to report an error.
#[inline(always)]
pub fn or_else<R>(fallback: R, body: impl FnOnce() -> Result<R>) -> R {
    catch_unwind(AssertUnwindSafe(body)).ok().and_then(Result::ok).unwrap_or(fallback)
}

/// A required input.
///
/// # Safety
/// `pointer` is NULL or valid for reads for `'a`.
#[inline(always)]
pub unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or(Error::INVAL)
}

/// A required output, which may be uninitialised.
///
/// # Safety
/// `pointer` is NULL or valid for writes for `'a`.
#[inline(always)]
pub unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the caller's promise; `MaybeUninit<T>` has the layout of `T`.
    unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() }.ok_or(Error::INVAL)
}

/// An input array, which may be NULL when it is empty.
///
/// # Safety
/// `pointer` is NULL or valid for reads of `count` items for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    match (count, pointer.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(Error::INVAL),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, count) }),
    }
}
