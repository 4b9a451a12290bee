//! The thread that hears when the pages under a kept registration change.
//!
//! A thread that waits for it may be inside `free`, with the allocator's lock. So the monitor never
//! allocates or frees, and nor does anyone who holds its lock. That rules out ending a registration
//! here: the monitor only notes the change, for whoever next uses one. Peers use one with no call,
//! so their gates are shut first. That has to be all of them, because reading which pages have
//! changed lets the thread go on.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use arrayvec::ArrayVec;

use crate::error::{Error, Result};
use crate::sys::fork::{self, PerProcess};
use crate::sys::userfault::Userfault;
use crate::sys::{poll, thread};

/// Beyond this, changes are joined into one that covers them.
const MOST_CHANGES: usize = 32;

type Changes = ArrayVec<Range<usize>, MOST_CHANGES>;

#[derive(Default)]
struct Log {
    changes: Changes,
    gates: Vec<Arc<dyn Gate>>,
}

/// A way by which a peer's card reaches regions.
pub trait Gate: Send + Sync {
    /// For good. It must not allocate or free.
    fn shut(&self);
}

/// A gate that is shut before any change goes on.
pub struct Guarded(Arc<dyn Gate>);

impl Guarded {
    pub(super) fn new(gate: Arc<dyn Gate>) -> Self {
        let mut larger = Vec::new();
        loop {
            let mut log = log();
            if larger.capacity() > log.gates.capacity() {
                larger.append(&mut log.gates);
                std::mem::swap(&mut log.gates, &mut larger);
            }
            let count = log.gates.len();
            if count < log.gates.capacity() {
                log.gates.push(gate.clone());
                return Self(gate);
            }
            drop(log);
            larger = Vec::with_capacity(2 * count + 1);
        }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        log().gates.retain(|gate| !Arc::ptr_eq(gate, &self.0));
    }
}

/// The standard library's lock never allocates.
fn log() -> MutexGuard<'static, Log> {
    static LOG: PerProcess<Mutex<Log>> = PerProcess::new();
    LOG.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every change whose thread has gone on, and that no earlier call has given.
pub(super) fn take_changes() -> Changes {
    log().changes.take()
}

/// Nothing may be watched before this has returned.
pub(super) fn start() -> Result<Arc<Userfault>> {
    let (events, (started, has_started)) = (Arc::new(Userfault::open()?), mpsc::channel());
    let own = events.clone();
    thread::spawn("weft-monitor", move || {
        let _bystander = fork::Bystander::new();
        drop(log());
        // The sender outlives the loop, as dropping it might free.
        let _ = started.send(());
        while note_changes(&own) == Error::AGAIN {}
    })?;
    has_started.recv().map(|()| events).or(Err(Error::NOMEM))
}

/// Waits for changes, notes them, and returns why there are no more.
fn note_changes(events: &Userfault) -> Error {
    let waited = poll::wait_or_nap(&mut [poll::interest(events.raw(), libc::POLLIN)], None);
    if waited == Err(Error::INTR) {
        return Error::AGAIN;
    }
    let mut log = log();
    log.gates.iter().for_each(|gate| gate.shut());
    loop {
        let mut change = match events.next_change() {
            Ok(change) => change,
            Err(error) => return error,
        };
        if let Some(last) = log.changes.pop_at(MOST_CHANGES - 1) {
            change = change.start.min(last.start)..change.end.max(last.end);
        }
        log.changes.push(change);
    }
}
