//! The objects of a domain with one call at a time, which take no locks until it has a connected
//! endpoint. An event queue drives such an endpoint, and is no part of the domain's promise.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

pub trait Lockless: Send + Sync {
    /// See `Lock::end_serial_use`.
    fn start_locking(&self);
}

#[derive(Default)]
pub struct LocklessObjects(Vec<Weak<dyn Lockless>>);

impl LocklessObjects {
    pub fn add(&mut self, object: &Arc<impl Lockless + 'static>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|known| known.strong_count() > 0);
        }
        self.0.push(Arc::downgrade(object) as _);
    }

    pub fn start_locking(self) {
        self.0.iter().filter_map(Weak::upgrade).for_each(|object| object.start_locking());
    }
}
