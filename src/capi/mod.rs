//! The C edge: each entry point checks pointers, converts, makes one call and maps the result.

mod exports;
pub mod handle;
pub mod strerror;
mod tostr;
