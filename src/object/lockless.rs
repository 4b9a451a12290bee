//! The objects of a domain with one call at a time, which take no locks until it has a connected
//! endpoint. An event queue drives such an endpoint, and is no part of the domain's promise.
#![forbid(unsafe_code)]

pub trait Lockless: Send + Sync {
    /// See `Lock::end_serial_use`.
    fn start_locking(&self);
}
