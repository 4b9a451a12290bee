//! `err_data` and its text, for both kinds of queue.
//!
//! `err_data` is a C string that names the cause, and `prov_errno` repeats `err`. The exception is
//! `FI_SOURCE_ERR`, where it is the sender's address and `prov_errno` is zero, and a
//! refused connection, where it is the peer's data.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use super::object::{copy_out, copy_text_out};
use super::strerror::describe;
use crate::abi::{FI_PROV_SPECIFIC_WEFT, version};
use crate::limits::ERROR_TEXT_SIZE;
use crate::object::error_data::ErrorData;

/// The `prov_errno` of a rejection whose `err_data` is the peer's data.
pub const REJECTED: c_int = FI_PROV_SPECIFIC_WEFT as c_int;

#[derive(Clone, Copy)]
pub enum Detail<'a> {
    Text(&'a str),
    Bytes(&'a [u8]),
}

impl Detail<'_> {
    unsafe fn copy_out(self, buffer: *mut c_void, capacity: usize) -> usize {
        // SAFETY: the caller passes room for `capacity` bytes.
        unsafe {
            match self {
                Self::Text(text) => copy_text_out(text.as_bytes(), buffer, capacity),
                Self::Bytes(bytes) => copy_out(bytes, buffer, capacity),
            }
        }
    }

    /// Fills an entry's `err_data` and `err_data_size`. Entries before API 1.5 lack the second.
    pub unsafe fn write(
        self,
        own: &ErrorData,
        api_version: u32,
        data: *mut *mut c_void,
        size: *mut usize,
    ) {
        let has_size = api_version >= version(1, 5);
        // SAFETY: the caller passes fields of the program's entry, and it sized its own buffer.
        unsafe {
            // An entry that is used again still points at our buffer, with the last error's size.
            if has_size && *size > 0 && !(*data).is_null() && !own.is_at((*data).cast()) {
                // For `strerror`, which is not told the size.
                (*data).cast::<u8>().write(0);
                return size.write(self.copy_out(*data, (*size).min(ERROR_TEXT_SIZE)));
            }
            let (pointer, len) = match self {
                Self::Text("") | Self::Bytes([]) => (null_mut(), 0),
                _ => {
                    let mut bytes = [0; ERROR_TEXT_SIZE];
                    let len = self.copy_out(bytes.as_mut_ptr().cast(), bytes.len());
                    (own.store(&bytes[..len]).cast(), len)
                }
            };
            data.write(pointer);
            if has_size {
                size.write(len);
            }
        }
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
pub unsafe extern "C" fn strerror<Queue>(
    _: *mut Queue,
    prov_errno: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    // SAFETY: the program passes what an error entry gave it, and room for `len` bytes or NULL.
    unsafe {
        let text = match (prov_errno, data.cast::<c_char>().as_ref()) {
            (0, Some(_)) => c"The sender is not in the address vector",
            (REJECTED, _) => c"The peer rejected the connection",
            (_, Some(&first)) if first != 0 => CStr::from_ptr(data.cast()),
            _ => describe(prov_errno),
        };
        if copy_text_out(text.to_bytes(), buffer, len) > 0 { buffer } else { text.as_ptr() }
    }
}
