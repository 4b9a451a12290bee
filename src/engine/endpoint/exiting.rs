//! Injects that are still queued when the process exits without closing their endpoint.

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

/// The memory of an endpoint's queued injects, which an exiting thread reads without the lock.
#[derive(Default)]
pub struct Copies {
    size: Arc<AtomicUsize>,
    /// The endpoint, until it first has any.
    pub unregistered: Option<Weak<Endpoint>>,
}

impl Copies {
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    #[cold]
    pub fn add(&mut self, size: usize) {
        self.size.store(self.size() + size, Relaxed);
        if let Some(endpoint) = self.unregistered.take() {
            let mut endpoints = ENDPOINTS.get().lock();
            if endpoints.len() == endpoints.capacity() {
                endpoints.retain(|(known, _)| known.strong_count() > 0);
            }
            endpoints.push((endpoint, self.size.clone()));
        }
    }

    #[cold]
    pub fn remove(&mut self, size: usize) {
        self.size.store(self.size() - size, Relaxed);
    }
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

pub fn flush_all() {
    let endpoints = ENDPOINTS.existing().and_then(Mutex::try_lock);
    for entry in endpoints.iter().flat_map(|all| all.iter()) {
        flush(entry);
    }
}
