//! The C interface's types and constants, one module a header. `make headers` turns them into
//! `include/rdma`, so a change here is a change to the released interface.
//!
//! C may put any integer in an enumeration, so each is an integer alias here, followed by its
//! constants. A public alias becomes `enum name` in the header, a private one an unnamed `enum`.

// Names and signatures are C's.
#![allow(non_camel_case_types, non_upper_case_globals, clippy::type_complexity)]

/// All zeros is what a C program starts from, and means "unspecified" in every attribute.
macro_rules! zeroed_default {
    ($($name:ty),+) => {$(
        impl Default for $name {
            fn default() -> Self {
                // SAFETY: the structure holds only integers, booleans and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        }
    )+};
}

mod atomic;
mod cm;
mod collective;
mod domain;
mod endpoint;
mod eq;
mod errno;
mod ext;
mod fabric;
mod fabric_values;
mod log;
pub mod names;
mod peer;
mod profile;
mod prov;
mod rma;
mod tagged;
mod trigger;

pub use libc::{iovec, pollfd, pthread_cond_t, pthread_mutex_t, ssize_t};

pub use atomic::*;
pub use cm::*;
pub use collective::*;
pub use domain::*;
pub use endpoint::*;
pub use eq::*;
pub use errno::*;
pub use ext::*;
pub use fabric::*;
pub use fabric_values::*;
pub use log::*;
pub use peer::*;
pub use profile::*;
pub use prov::*;
pub use rma::*;
pub use tagged::*;
pub use trigger::*;

/// `FI_VERSION` in C.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// The newest API version that this library implements.
pub const API_VERSION: u32 = version(FI_MAJOR_VERSION, FI_MINOR_VERSION);
