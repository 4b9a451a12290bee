//! Completion counters.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::task::{Poll, ready};

use super::domain::Domain;
use super::held::{Held, Users, holdable};
use super::lockless::Lockless;
use super::sleeper::Sources;
use super::wait::{Observer, Wait, WaitKind, Waitable, drives_progress};
use super::waiting::Waiting;
use crate::error::{Error, Result};
use crate::sys::lock::Lock;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    pub successes: u64,
    pub errors: u64,
}

#[derive(Default)]
struct State {
    counts: Counts,
    /// What each kind of observer last saw.
    seen_by_sleeper: Counts,
    seen_by_poll_set: Counts,
    seen_by_reader: Counts,
    /// An operation waits for it to reach a threshold.
    is_watched: bool,
}

pub struct Counter {
    state: Lock<State>,
    counts_bytes: bool,
    wait: Wait,
    domain: Held<Domain>,
    users: Users,
}

holdable!(Counter);
drives_progress!(Counter);

impl Counter {
    pub fn open(domain: &Arc<Domain>, counts_bytes: bool, kind: WaitKind) -> Result<Arc<Self>> {
        Wait::open(Self {
            state: Lock::new(State::default(), domain.sharing()),
            counts_bytes,
            wait: domain.new_wait(kind),
            domain: Held::new(domain),
            users: Users::default(),
        })
        .map(|opened| domain.enrol(opened))
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Counts one operation that moved `bytes`.
    #[inline]
    pub fn complete(&self, bytes: usize) {
        let step = if self.counts_bytes { bytes as u64 } else { 1 };
        self.update(|state| state.counts.successes = state.counts.successes.wrapping_add(step));
    }

    pub fn fail(&self) {
        self.update(|state| state.counts.errors = state.counts.errors.wrapping_add(1));
    }

    /// A change that the program makes, which is no news to it.
    pub fn change(&self, change: impl FnOnce(&mut Counts)) {
        self.update(|state| {
            change(&mut state.counts);
            state.seen_by_poll_set = state.counts;
        });
    }

    #[inline(always)]
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let is_watched = state.is_watched;
        drop(state);
        self.wait.notify();
        if is_watched {
            self.domain.triggers().raise();
        }
    }

    /// Whether every change after the counts that it returns is raised with the domain's triggers.
    pub fn watch(&self, is_watched: bool) -> Counts {
        let mut state = self.state.lock();
        state.is_watched = is_watched;
        state.counts
    }

    #[inline]
    pub fn read(&self) -> Counts {
        self.wait.progress();
        let mut state = self.state.lock();
        let counts = state.counts;
        let is_unchanged = mem::replace(&mut state.seen_by_reader, counts) == counts;
        drop(state);
        if is_unchanged {
            self.wait.idle();
        }
        counts
    }

    /// Waits for `threshold` successes. Fails with `FI_EAVAIL` if the error count changes first.
    pub fn wait_for(&self, threshold: u64, waiting: &mut Waiting) -> Poll<Result<()>> {
        let errors = waiting.first_seen(|| self.state.lock().counts.errors);
        let mut now = Counts::default();
        waiting.ignore_interruption();
        ready!(self.wait.block(waiting, || {
            now = self.state.lock().counts;
            now.successes >= threshold || now.errors != errors
        }))?;
        Poll::Ready(if now.successes >= threshold { Ok(()) } else { Err(Error::AVAIL) })
    }
}

impl Lockless for Counter {
    fn start_locking(&self) {
        self.state.end_serial_use();
        self.wait.start_locking();
    }
}

impl Waitable for Counter {
    fn wait(&self) -> &Wait {
        &self.wait
    }

    fn has_news(&self, observer: Observer) -> bool {
        let state = &mut *self.state.lock();
        let seen = match observer {
            Observer::Sleeper => &mut state.seen_by_sleeper,
            Observer::PollSet => &mut state.seen_by_poll_set,
        };
        mem::replace(seen, state.counts) != state.counts
    }
}
