//! The C edge: each entry point checks pointers, converts, makes one call and maps the result.

pub mod handle;
