//! Injects that are still queued when the process exits without closing their endpoint.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Endpoint;
use crate::sys::fork::PerProcess;

/// Those that have ever queued one.
static ENDPOINTS: PerProcess<Mutex<Vec<Weak<Endpoint>>>> = PerProcess::new();

pub fn flush_at_exit(endpoint: Weak<Endpoint>) {
    let mut endpoints = ENDPOINTS.get().lock();
    endpoints.retain(|known| known.strong_count() > 0);
    endpoints.push(endpoint);
}

fn flush(endpoint: Arc<Endpoint>) {
    // The lock may be this thread's own, if it exits in a signal handler.
    for _ in 0..1000 {
        match endpoint.state.try_lock() {
            Some(mut state) => return state.engine.iter_mut().for_each(|it| it.flush_injects()),
            None => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
    }
}

pub fn flush_all() {
    let endpoints = ENDPOINTS.existing().and_then(Mutex::try_lock);
    endpoints.iter().flat_map(|all| all.iter()).filter_map(Weak::upgrade).for_each(flush);
}
