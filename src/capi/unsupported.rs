//! Fillers for operation slots, none of which may be NULL.

use std::ffi::{c_int, c_void};

use crate::abi::{fi_ops, fid};
use crate::error::Error;

/// Defines functions that answer `FI_ENOSYS`. The slot decides their argument and return types.
macro_rules! fillers {
    ($($name:ident($($argument:ident),*);)*) => {$(
        pub unsafe extern "C" fn $name<$($argument,)* R: From<i16>>($(_: $argument),*) -> R {
            R::from(-Error::NOSYS.code() as i16)
        }
    )*};
}

fillers! {
    takes1(A);
    takes2(A, B);
    takes3(A, B, C);
    takes4(A, B, C, D);
    takes5(A, B, C, D, E);
    takes6(A, B, C, D, E, F);
}

/// The table of an object that can only be closed. Override slots with `..fid_ops(close)`.
pub const fn fid_ops(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close),
        bind: Some(takes3),
        control: Some(takes3),
        ops_open: Some(takes5),
        tostr: Some(takes3),
        ops_set: Some(takes5),
    }
}

/// A table with the slot that libfabric's next headers add at its end. Their inline functions call
/// it without looking at the table's size.
#[repr(C)]
pub struct Longer<T> {
    known: T,
    next: unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_void) -> c_int,
}

impl<T> Longer<T> {
    pub const fn new(known: T) -> Self {
        Self { known, next: takes3 }
    }

    /// As C declares it. Nothing writes through the pointer.
    pub const fn table(&'static self) -> *mut T {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}
