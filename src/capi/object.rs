//! Steps that opening, checking and closing any object have in common.

use std::ffi::c_int;
use std::sync::Arc;

use super::handle::{Handle, Object, output, status};
use crate::abi::fid;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::object::Holdable;
use crate::provider::Provider;
use crate::sys::cancel;

/// Ties the Rust type `$object` to the C structure `$c` and to a static `fi_ops` of its own.
macro_rules! object {
    ($object:ty, $c:ty, $ops:expr $(, $more:item)?) => {
        // SAFETY: every `fid_*` structure starts with a `fid`, and the static is this impl's alone.
        unsafe impl $crate::capi::handle::Object for $object {
            type C = $c;
            $($more)?

            #[inline(always)]
            fn ops() -> &'static $crate::abi::fi_ops {
                static OPS: $crate::abi::fi_ops = $ops;
                &OPS
            }
        }
    };
}
pub(crate) use object;

/// Runs an entry point that opens an object and stores its handle in `result`.
///
/// # Safety
/// `result` is NULL or valid for writes.
pub unsafe fn open<C>(result: *mut *mut C, make: impl FnOnce() -> Result<*mut C>) -> c_int {
    status(|| {
        let _shield = cancel::shield();
        // SAFETY: the caller's promise.
        unsafe { output(result) }?.write(make()?);
        Ok(())
    })
}

/// Closes an object unless another depends on it. `describe` gives its provider and name.
///
/// # Safety
/// As for `Handle::close`.
pub unsafe fn close_unused<T: Holdable>(
    handle: *mut fid,
    describe: impl FnOnce(&T) -> (Provider, &'static str),
) -> c_int
where
    Arc<T>: Object,
{
    let release = |object: &Arc<T>| {
        let (provider, name) = describe(object);
        ensure_unused(provider, name, object.users().count())
    };
    // SAFETY: the caller's promise.
    status(|| unsafe { Handle::close(handle, release) })
}

/// The `close` slot of an object that nothing can depend on.
pub unsafe extern "C" fn close_freely<T: Object>(handle: *mut fid) -> c_int {
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::<T>::close(handle, |_| Ok(())) })
}

pub fn ensure_unused(provider: Provider, name: &str, users: usize) -> Result<()> {
    if users > 0 {
        log!(Warn, provider, Core, "cannot close the {name}: {users} open object(s) depend on it");
        return Err(Error::BUSY);
    }
    Ok(())
}

/// `FI_EBADFLAGS` for any flag outside `allowed`.
pub fn check_flags(provider: Provider, call: &str, flags: u64, allowed: u64) -> Result<()> {
    if flags & !allowed != 0 {
        log!(Warn, provider, Core, "{call} does not take the flags {:#x}", flags & !allowed);
        return Err(Error::BADFLAGS);
    }
    Ok(())
}

/// Logs why an argument is refused, and gives `FI_EINVAL`.
macro_rules! invalid {
    ($provider:expr, $subsystem:ident, $($format:tt)+) => {{
        $crate::config::log::log!(Warn, $provider, $subsystem, $($format)+);
        $crate::error::Error::INVAL
    }};
}
pub(crate) use invalid;

/// A required argument that is both read and written.
///
/// # Safety
/// `pointer` is NULL or valid for reads and writes for `'a`.
pub unsafe fn in_out<'a, T>(pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_mut() }.ok_or(Error::INVAL)
}

/// Replaces the room that the program has with what is needed; `FI_ETOOSMALL` if that is more.
pub fn need_room(room: &mut usize, needed: usize) -> Result<()> {
    if std::mem::replace(room, needed) < needed { Err(Error::TOOSMALL) } else { Ok(()) }
}

/// What a C function that returns zero or a code has said.
pub fn outcome(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::from_code(code)) }
}

/// Copies as much of `bytes` as fits, and returns how much that is.
///
/// # Safety
/// `buffer` is NULL or valid for writes of `capacity` bytes.
pub unsafe fn copy_out<T>(bytes: &[u8], buffer: *mut T, capacity: usize) -> usize {
    if buffer.is_null() {
        return 0;
    }
    let len = bytes.len().min(capacity);
    // SAFETY: the caller's promise. The program may pass one buffer as both input and output.
    unsafe { std::ptr::copy(bytes.as_ptr(), buffer.cast::<u8>(), len) };
    len
}

/// As `copy_out`, with a terminator, which the length includes.
///
/// # Safety
/// As for `copy_out`.
pub unsafe fn copy_text_out<T>(text: &[u8], buffer: *mut T, capacity: usize) -> usize {
    if buffer.is_null() || capacity == 0 {
        return 0;
    }
    // SAFETY: the caller's promise, and `len` is below `capacity`.
    unsafe {
        let len = copy_out(text, buffer, capacity - 1);
        buffer.cast::<u8>().add(len).write(0);
        len + 1
    }
}
