//! Injects that are still queued when the process exits without closing their endpoint.
#![expect(unsafe_code, reason = "`at_exit!` names a link section")]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Endpoint;
use crate::config::alert::alert;
use crate::sys::fork::{self, PerProcess};

type Entry = (Weak<Endpoint>, Arc<AtomicUsize>);

/// Those that have ever queued one.
static ENDPOINTS: PerProcess<Mutex<Vec<Entry>>> = PerProcess::new();

/// For an endpoint that has queued its first.
pub fn register(endpoint: Weak<Endpoint>, size: Arc<AtomicUsize>) {
    let mut endpoints = ENDPOINTS.get().lock();
    if endpoints.len() == endpoints.capacity() {
        endpoints.retain(|(known, _)| known.strong_count() > 0);
    }
    endpoints.push((endpoint, size));
}

fn flush((endpoint, size): &Entry) -> Option<()> {
    let endpoint = endpoint.upgrade()?;
    // A domain with no locks may be in use by any other thread.
    let may_enter = !endpoint.state.is_serial() || fork::is_only_thread();
    // The lock may be this thread's own, if it exits in a signal handler.
    for _ in 0..1000 {
        if size.load(Relaxed) == 0 {
            return None;
        }
        if may_enter && let Some(mut state) = endpoint.state.try_lock() {
            return state.engine.as_mut().map(|engine| engine.flush_injects());
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    alert(format_args!("exiting while an endpoint is in use: its latest injects may be lost"));
    None
}

fn flush_all() {
    let endpoints = ENDPOINTS.existing().and_then(Mutex::try_lock);
    for entry in endpoints.iter().flat_map(|all| all.iter()) {
        flush(entry);
    }
}

crate::sys::exit::at_exit!(flush_all);
