//! The C edge: each entry point checks pointers, converts, makes one call and maps the result.

mod exports;
mod getinfo;
pub mod handle;
mod hmem;
mod hmem_external;
mod log;
mod open;
mod params;
pub mod strerror;
mod text;
mod tostr;
mod unsupported;
