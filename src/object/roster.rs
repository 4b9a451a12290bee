//! A domain's endpoints, so that reading one queue or counter serves those that nobody else does.
//!
//! Driving another thread's endpoint would turn that thread out of its lock. So each queue signs
//! for its own endpoints now and then. The others drive one only if their own thread signed last,
//! or if the signature has run out.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashbrown::HashMap;

use super::progress::Progress;
use crate::sys::lock::Lock;
use crate::sys::poll::{EventFd, Wakers};
use crate::sys::watchlist::Watchlist;
use crate::sys::{clock, fork, thread};

/// How long a sleeper relies on other threads before it looks at their endpoints again.
pub const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// How long a signature lasts, in nanoseconds. A poller's spans several ticks of the coarse clock.
const POLLERS_TERM: u64 = 25 * clock::SECOND / 1000;
const SLEEPERS_TERM: u64 = 2 * LOOK_AGAIN.as_nanos() as u64;
/// Linux allows only so many paths from one socket through nested epoll sets.
const MOST_LOANS: usize = 8;

/// Who looks after one endpoint.
#[derive(Default)]
pub struct Signature {
    thread: AtomicUsize,
    until: AtomicU64,
    /// The program watches it through the descriptor of one of its own queues.
    has_descriptor: AtomicBool,
    /// Each `Loan` has a reference.
    loans: Arc<()>,
}

impl Signature {
    pub fn sign_as_poller(&self, now: u64) {
        self.sign(now + POLLERS_TERM);
    }

    pub fn sign_as_sleeper(&self, now: u64, has_descriptor: bool) {
        self.sign(now + SLEEPERS_TERM);
        if has_descriptor {
            self.has_descriptor.store(true, Relaxed);
        }
    }

    fn sign(&self, until: u64) {
        self.thread.store(thread::identity(), Relaxed);
        self.until.store(until, Relaxed);
    }

    fn is_open_to_this_thread(&self, now: u64) -> bool {
        self.thread.load(Relaxed) == thread::identity() || self.until.load(Relaxed) <= now
    }

    /// One that was polled in this tick needs no help.
    fn wants_a_poll(&self, now: u64) -> bool {
        self.is_open_to_this_thread(now) && self.until.load(Relaxed) != now + POLLERS_TERM
    }
}

/// The watchlist of an endpoint that a sleeper has armed for want of anyone else.
pub struct Loan {
    pub watchlist: Weak<Watchlist>,
    _counted: Option<Arc<()>>,
}

#[derive(Default)]
pub struct Loans {
    pub taken: Vec<Loan>,
    /// Some endpoint was left out for now: see `LOOK_AGAIN`.
    pub is_partial: bool,
}

struct Member {
    endpoint: Arc<dyn Progress>,
    signature: Arc<Signature>,
    generation: u32,
}

#[derive(Default)]
struct State {
    /// By the endpoint's address, from its first binding.
    signatures: HashMap<usize, Weak<Signature>>,
    /// The enabled endpoints.
    members: Vec<Member>,
    next_visit: usize,
    /// Of the threads that may be asleep, and know nothing of a later member.
    wakers: Wakers,
}

impl State {
    fn signature(&mut self, endpoint: &Arc<dyn Progress>) -> Arc<Signature> {
        let known = self.signatures.entry(key(endpoint)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let signature = Arc::default();
            *known = Arc::downgrade(&signature);
            signature
        })
    }
}

fn key(endpoint: &Arc<dyn Progress>) -> usize {
    Arc::as_ptr(endpoint).addr()
}

/// Endpoints are driven under its lock, so no caller may hold an endpoint's.
#[derive(Default)]
pub struct Roster {
    state: Lock<State>,
    len: AtomicUsize,
    /// The coarse time of the last `sweep`.
    swept_at: AtomicU64,
    /// The thread that has found an endpoint to serve since then, or 0.
    visitor: AtomicUsize,
}

impl Roster {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    pub fn signature(&self, endpoint: &Arc<dyn Progress>) -> Arc<Signature> {
        self.state.lock().signature(endpoint)
    }

    pub fn add(&self, endpoint: &Arc<dyn Progress>) {
        let mut state = self.state.lock();
        let signature = state.signature(endpoint);
        signature.sign_as_poller(clock::coarse());
        let (endpoint, generation) = (Arc::clone(endpoint), fork::generation());
        state.members.push(Member { endpoint, signature, generation });
        self.len.store(state.members.len(), Relaxed);
        state.wakers.wake_all();
    }

    /// Returns once no thread is driving `endpoint` from here.
    pub fn remove(&self, endpoint: &Arc<dyn Progress>) {
        let mut state = self.state.lock();
        state.signatures.remove(&key(endpoint));
        state.members.retain(|member| !Arc::ptr_eq(&member.endpoint, endpoint));
        self.len.store(state.members.len(), Relaxed);
    }

    /// Drives every endpoint that wants it, at most once for each tick.
    pub fn sweep(&self, now: u64) {
        if self.swept_at.load(Relaxed) >= now {
            return;
        }
        let Some(state) = self.state.try_lock() else { return };
        self.swept_at.store(now, Relaxed);
        let unserved = state.members.iter().filter(|member| member.signature.wants_a_poll(now));
        let count = unserved.inspect(|member| member.endpoint.progress()).count();
        self.visitor.store(if count > 0 { thread::identity() } else { 0 }, Relaxed);
    }

    /// Between sweeps: drives the next endpoint that wants it.
    pub fn visit(&self, now: u64) {
        if self.visitor.load(Relaxed) != thread::identity() {
            return;
        }
        let Some(mut state) = self.state.try_lock() else { return };
        let len = state.members.len();
        let mut places = (0..len).map(|step| (state.next_visit + step) % len);
        match places.find(|&place| state.members[place].signature.wants_a_poll(now)) {
            Some(place) => {
                state.next_visit = place + 1;
                state.members[place].endpoint.progress();
            }
            None => self.visitor.store(0, Relaxed),
        }
    }

    /// As `Progress::arm`, for the endpoints that are not the sleeper's own and that nobody serves.
    pub fn arm(
        &self,
        waker: &Arc<EventFd>,
        is_for_descriptor: bool,
        is_own: impl Fn(&Watchlist) -> bool,
        loans: &mut Loans,
    ) -> bool {
        let (mut state, now) = (self.state.lock(), clock::coarse());
        state.wakers.add(waker);
        let mut may_sleep = true;
        for Member { endpoint, signature, generation } in &state.members {
            let watchlist = endpoint.watchlist();
            let is_watched = signature.has_descriptor.load(Relaxed)
                || Arc::strong_count(&signature.loans) > MOST_LOANS;
            if *generation != fork::generation()
                || is_own(watchlist)
                || is_for_descriptor && is_watched
            {
                continue;
            }
            if !signature.is_open_to_this_thread(now) || endpoint.is_stalled() {
                loans.is_partial = true;
                continue;
            }
            self.visitor.store(thread::identity(), Relaxed);
            endpoint.progress();
            may_sleep &= endpoint.arm(waker);
            let _counted = is_for_descriptor.then(|| Arc::clone(&signature.loans));
            loans.taken.push(Loan { watchlist: Arc::downgrade(watchlist), _counted });
        }
        may_sleep
    }
}
