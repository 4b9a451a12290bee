//! The thread that hears when the pages under a kept registration change.
//!
//! A thread that waits for it may be inside `free`, with the allocator's lock. So the monitor never
//! allocates or frees, and nor does anyone who holds its lock. That rules out ending a registration
//! here: the monitor only notes the change, for whoever next uses one.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use arrayvec::ArrayVec;

use crate::error::{Error, Result};
use crate::sys::fork::{self, PerProcess};
use crate::sys::userfault::Userfault;
use crate::sys::{poll, thread};

/// Beyond this, changes are joined into one that covers them.
const MOST_CHANGES: usize = 64;

pub type Changes = ArrayVec<Range<usize>, MOST_CHANGES>;

#[derive(Default)]
struct Log {
    changes: Changes,
}

/// The standard library's lock never allocates.
fn log() -> MutexGuard<'static, Log> {
    static LOG: PerProcess<Mutex<Log>> = PerProcess::new();
    LOG.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every change whose thread has gone on, and that no earlier call has given.
pub fn take_changes() -> Changes {
    log().changes.take()
}

/// Nothing may be watched before this has returned.
pub fn start() -> Result<Arc<Userfault>> {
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
    // An interrupted wait only makes for an empty round.
    let _ = poll::wait_or_nap(&mut [poll::interest(events.raw(), libc::POLLIN)], None);
    let mut log = log();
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
