//! The thread that starts XPU triggers, and sees their transfers through, with no call from the
//! program. It exists only while there are some.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::action::{Action, Target};
use super::variables::Signal;
use super::{Queues, Shared};
use crate::error::Result;
use crate::link::pace::{self, Pace};
use crate::object::worker::Worker;
use crate::sys::clock;
use crate::sys::fork_gate;

const MILLISECOND: u64 = 1000 * clock::MICROSECOND;
/// With nothing left it stays this long, so that a loop of triggers does not make a thread each.
const LINGER: u64 = 10 * MILLISECOND;
/// It spins for this long after anything happens, and then naps between looks.
const SPIN: u64 = 50 * MILLISECOND;
/// A nap is this fraction of the time that nothing has happened, which bounds the relative delay.
const NAP_DIVISOR: u64 = 1000;
const LONGEST_NAP: u64 = MILLISECOND;

#[derive(Default)]
pub(super) struct Watcher {
    /// The latest, which may have returned.
    thread: Option<Worker>,
    is_running: bool,
    must_stop: bool,
    /// Endpoints on which a trigger has started a transfer that may not have ended.
    escorted: Vec<Arc<dyn Target>>,
}

impl Watcher {
    pub fn start(&mut self, shared: &Arc<Shared>) -> Result<()> {
        if !self.is_running {
            let shared = Arc::clone(shared);
            let thread = Worker::spawn("weft-trigger", move || watch(&shared))?;
            self.thread.replace(thread).into_iter().for_each(|ended| ended.stop(|| {}));
            self.is_running = true;
        }
        self.thread.iter().for_each(Worker::unpark);
        Ok(())
    }

    pub fn escort(&mut self, action: &Action) {
        if !self.escorted.iter().any(|endpoint| action.is_on(&**endpoint)) {
            self.escorted.extend(action.endpoint().cloned());
        }
    }

    pub fn dismiss(&mut self, endpoint: &dyn Target) {
        self.escorted.retain(|escorted| !std::ptr::addr_eq(&**escorted, endpoint));
    }
}

pub(super) fn stop(shared: &Shared) {
    let mut queues = shared.queues.lock();
    queues.watcher.must_stop = true;
    shared.revision.fetch_add(1, SeqCst);
    let thread = queues.watcher.thread.take();
    drop(queues);
    // A nap is short, so the thread need not be woken.
    thread.into_iter().for_each(|thread| thread.stop(|| {}));
}

/// Drives the escorted endpoints, and returns whether anything moved.
fn drive(queues: &mut Queues) -> bool {
    let mut has_moved = false;
    queues.watcher.escorted.retain(|endpoint| {
        let (moved, is_under_way) = endpoint.drive();
        has_moved |= moved;
        is_under_way || queues.ready.iter().any(|it| it.is_on(&**endpoint))
    });
    has_moved
}

fn watch(shared: &Shared) {
    // A copy, so that spinning takes no lock that the program's calls need.
    let mut awaited = Vec::<Signal>::new();
    let (mut revision, mut is_escorting) = (None, false);
    let (mut pace, mut last_event) = (Pace::default(), clock::coarse());
    loop {
        let is_news =
            awaited.iter().any(Signal::is_given) || revision != Some(shared.revision.load(SeqCst));
        let quiet = if is_news { 0 } else { clock::coarse() - last_event };
        let is_done = awaited.is_empty() && !is_escorting && quiet > LINGER;
        let mut has_moved = is_news;
        if is_news || is_escorting || is_done {
            // See `fork::unpin_with`.
            let _no_forks = fork_gate::enter();
            let mut queues = shared.queues.lock();
            shared.run(&mut queues);
            has_moved |= drive(&mut queues);
            is_escorting = !queues.watcher.escorted.is_empty();
            if revision.replace(shared.revision.load(SeqCst)) != revision {
                awaited.clear();
                awaited.extend(queues.signals.awaited());
            }
            if queues.watcher.must_stop || (is_done && awaited.is_empty() && !is_escorting) {
                queues.watcher.is_running = false;
                return;
            }
        }
        pace.count(has_moved);
        if has_moved {
            last_event = clock::coarse();
        } else if quiet > SPIN {
            std::thread::park_timeout(Duration::from_nanos(LONGEST_NAP.min(quiet / NAP_DIVISOR)));
        } else if pace.should_yield() {
            pace.set_crowded(pace::yield_core());
        }
    }
}
