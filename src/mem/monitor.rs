//! The thread that hears when the pages under a kept registration change.
//!
//! A thread that waits for it may be inside `free`, with the allocator's lock. So the monitor never
//! allocates or frees, and nor does anyone who holds its lock. That rules out ending a registration
//! here: the monitor only notes the change, for whoever next uses one. Peers use one with no call,
//! so their gates are shut first. That has to be all of them, because reading which pages have
//! changed lets the thread go on. Cached buffers come and go all the time and lie behind no gate, so
//! they have a userfaultfd of their own.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::time::Duration;

use arrayvec::ArrayVec;

use crate::error::{Error, Result};
use crate::sys::fork::{self, PerProcess};
use crate::sys::last_thread::ExitWatch;
use crate::sys::poll::EventFd;
use crate::sys::span::Span;
use crate::sys::userfault::{Probed, Userfault};
use crate::sys::{host_memory, mappings, poll, signals, thread};

/// Beyond this, changes are joined into one that covers them.
const MOST_CHANGES: usize = 32;

type Changes = ArrayVec<Range<usize>, MOST_CHANGES>;

/// A page has at most one.
#[derive(Clone, Copy)]
pub(super) enum Watch {
    Regions,
    Buffers,
}

#[derive(Default)]
struct Log {
    /// By `Watch`.
    changes: [Changes; 2],
    gates: Vec<Arc<dyn Gate>>,
}

/// The standard library's lock and condition variable never allocate.
#[derive(Default)]
struct Shared {
    log: Mutex<Log>,
    has_changes: Condvar,
    /// By `Watch`. Set before a change is read, and so before its thread goes on.
    is_stirred: [AtomicBool; 2],
}

static SHARED: PerProcess<Shared> = PerProcess::new();

/// A way by which a peer's card reaches regions.
pub trait Gate: Send + Sync {
    /// For good. It must not allocate or free.
    fn shut(&self);
}

/// A gate that is shut before any change goes on.
pub struct Guarded(Arc<dyn Gate>);

impl Guarded {
    pub(super) fn new(gate: Arc<dyn Gate>) -> Self {
        let (_blocked, mut larger) = (signals::block_all(), Vec::new());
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
        let _blocked = signals::block_all();
        log().gates.retain(|gate| !Arc::ptr_eq(gate, &self.0));
    }
}

/// A program's thread blocks signals first: a handler that frees would wait for the monitor, and that for it.
fn log() -> MutexGuard<'static, Log> {
    SHARED.get().log.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Every change whose thread has gone on, and that no earlier call has given.
pub(super) fn take_changes(watch: Watch) -> Changes {
    let is_stirred = &SHARED.get().is_stirred[watch as usize];
    if !is_stirred.load(SeqCst) {
        return Changes::new();
    }
    let _blocked = signals::block_all();
    let mut log = log();
    is_stirred.store(false, SeqCst);
    log.changes[watch as usize].take()
}

/// Returns early if a cached buffer may have changed.
pub(super) fn await_changes(most: Duration) {
    let is_quiet = |log: &mut Log| log.changes[Watch::Buffers as usize].is_empty();
    drop(SHARED.get().has_changes.wait_timeout_while(log(), most, is_quiet));
}

/// Ends `await_changes` early, with a change of no pages.
pub(super) fn stir() {
    let _blocked = signals::block_all();
    let _ = log().changes[Watch::Buffers as usize].try_push(0..0);
    SHARED.get().has_changes.notify_one();
}

struct Descriptors {
    /// By `Watch`.
    events: [Userfault; 2],
    stop: EventFd,
}

/// The thread and its descriptors last as long as this.
pub(super) struct Monitor(Arc<Descriptors>);

#[derive(Default)]
struct Users {
    cards: usize,
    monitor: Weak<Monitor>,
    /// While a card is open, so that the thread does not come and go with each region.
    held: Option<Arc<Monitor>>,
}

static USERS: PerProcess<parking_lot::Mutex<Users>> = PerProcess::new();

/// Held with each protection domain. What watches pages is given back after the last.
pub struct OpenCard(u32);

#[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only a card opens"))]
impl OpenCard {
    pub fn new() -> Self {
        USERS.get().lock().cards += 1;
        Self(fork::generation())
    }
}

impl Drop for OpenCard {
    fn drop(&mut self) {
        if self.0 != fork::generation() {
            return;
        }
        let mut users = USERS.get().lock();
        users.cards -= 1;
        if users.cards == 0 {
            let _held = users.held.take();
            drop(users);
            super::cache::wind_up();
        }
    }
}

impl Monitor {
    /// Starts the thread if none is running.
    pub(super) fn get() -> Result<Arc<Self>> {
        let mut users = USERS.get().lock();
        let monitor = users.monitor.upgrade().map_or_else(|| Self::start().map(Arc::new), Ok)?;
        users.monitor = Arc::downgrade(&monitor);
        users.held = (users.cards > 0).then(|| monitor.clone());
        Ok(monitor)
    }

    pub(super) fn events(&self, watch: Watch) -> &Userfault {
        &self.0.events[watch as usize]
    }

    fn start() -> Result<Self> {
        let events = [Userfault::open()?, Userfault::open()?];
        let descriptors = Arc::new(Descriptors { events, stop: EventFd::new()? });
        let (own, (started, has_started)) = (descriptors.clone(), mpsc::channel());
        let exit_watch = ExitWatch::new();
        thread::spawn("weft-monitor", move || {
            let (_bystander, _exit_watch) = (fork::Bystander::new(), exit_watch);
            drop(log());
            // The sender outlives the loop, as dropping it might free.
            let _ = started.send(());
            while note_changes(&own) {}
        })?;
        has_started.recv().or(Err(Error::NOMEM))?;
        Ok(Self(descriptors))
    }
}

impl Drop for Monitor {
    /// Nobody may be left waiting for the thread, which frees as it ends. Watched pages may have moved.
    fn drop(&mut self) {
        for mapping in mappings::all().filter(|it| it.is_anonymous) {
            for events in &self.0.events {
                if events.probe(&mapping.pages) != Probed::Unwatched {
                    events.unwatch(&mapping.pages);
                }
            }
        }
        self.0.stop.signal();
    }
}

/// Waits for changes and notes them. False if there can be no more.
fn note_changes(Descriptors { events, stop }: &Descriptors) -> bool {
    let fds = [events[0].raw(), events[1].raw(), stop.raw()];
    let mut fds = fds.map(|fd| poll::interest(fd, libc::POLLIN));
    let has_waited = match poll::wait_or_nap(&mut fds, None) {
        Err(Error::INTR) => return true,
        waited => waited == Ok(true),
    };
    if fds[2].revents != 0 && !events.iter().any(Userfault::is_changing) {
        return false;
    }
    let mut log = log();
    let is_due = |watch: &Watch| !has_waited || fds[*watch as usize].revents != 0;
    [Watch::Regions, Watch::Buffers].into_iter().filter(is_due).all(|watch| {
        SHARED.get().is_stirred[watch as usize].store(true, SeqCst);
        match watch {
            Watch::Regions => log.gates.iter().for_each(|gate| gate.shut()),
            Watch::Buffers => SHARED.get().has_changes.notify_one(),
        }
        drain(&events[watch as usize], &mut log.changes[watch as usize]) == Error::AGAIN
    })
}

/// Returns why there are no more.
fn drain(events: &Userfault, changes: &mut Changes) -> Error {
    loop {
        let mut change = match events.next_change() {
            Ok(change) => change,
            Err(error) => return error,
        };
        if let Some(last) = changes.pop_at(MOST_CHANGES - 1) {
            change = change.start.min(last.start)..change.end.max(last.end);
        }
        changes.push(change);
    }
}

pub(super) fn pages_of(Span { start, len }: Span) -> Range<usize> {
    let page = rustix::param::page_size();
    start / page * page..(start + len).next_multiple_of(page)
}

/// A static array may start in the page where the program's own data ends. That is a file's and
/// cannot be watched, but no program survives replacing it.
pub(super) fn pages_to_watch(memory: Span) -> Range<usize> {
    let Range { start, end } = pages_of(memory);
    let after = start + rustix::param::page_size();
    let is_data = host_memory::end_of_data().is_some_and(|it| start < it && it < after);
    (if is_data { after } else { start })..end
}
