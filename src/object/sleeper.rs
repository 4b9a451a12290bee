//! Putting threads to sleep on one wait object, without losing a wake-up.
//!
//! One thread at a time, the leader, sleeps in the kernel. The others wait for the leader to wake,
//! and then all look again, so no thread can consume a wake-up that was meant for another. A
//! program that sleeps on the descriptor itself, after `fi_trywait`, has a waker of its own.
//!
//! `notify` needs no fence. A sleeper sets `armed` and then takes the object's lock to look at it;
//! a producer changes the object under that lock and then reads `armed`. Whichever takes the lock
//! second sees what the other did.
#![forbid(unsafe_code)]

use std::hint::spin_loop;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::roster::{LOOK_AGAIN, Loan, Loans, Roster};
use super::waiting::{Nap, Waiting};
use crate::error::{Error, Result};
use crate::sys::fork;
use crate::sys::lock::{Guard, Lock};
use crate::sys::poll::{Epoll, EventFd, Timer, at_most_a_nap, interest};
use crate::sys::watchlist::Watchlist;

/// About what a sleep and a wake-up cost, so polling first at most doubles the price of a wait.
const POLL_BEFORE_SLEEP: Duration = Duration::from_micros(50);

/// The endpoints behind a wait object.
pub trait Sources {
    fn progress(&self);
    /// After a `progress` that brought the program nothing: serves the domain's other endpoints.
    fn idle(&self);
    /// As `Progress::arm`.
    fn arm(&self, arming: &mut Arming) -> bool;
}

/// The preparations for one sleep.
pub struct Arming {
    pub waker: Arc<EventFd>,
    /// It is the program that will sleep.
    pub is_for_descriptor: bool,
    /// The watchlists of the sources that were not armed, because they are stalled.
    pub stalled: Vec<usize>,
    /// Of the sources' domains.
    pub rosters: Vec<Arc<Roster>>,
}

impl Arming {
    /// With the sleeper's state locked. From here on the waker is either armed or readable.
    fn begin(armed: &AtomicU8, waker: &Arc<EventFd>, bit: u8) -> Self {
        waker.clear();
        armed.fetch_or(bit, Ordering::Relaxed);
        let (waker, is_for_descriptor) = (Arc::clone(waker), bit == PROGRAM);
        Self { waker, is_for_descriptor, stalled: Vec::new(), rosters: Vec::new() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Idle {
    Sleep,
    Yield,
}

/// Bits of `Sleeper::armed`: whose waker the next change signals.
const LEADER: u8 = 1;
const PROGRAM: u8 = 2;

/// What the program sleeps on.
struct Descriptors {
    epoll: Arc<Epoll>,
    waker: Arc<EventFd>,
    /// In the set until the next `try_wait`.
    loans: Vec<Loan>,
    /// Made for the first loans that are partial.
    timer: Option<Timer>,
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // In a forked child, another thread of the parent may have held a watchlist's lock.
        if self.epoll.raw() >= 0 {
            self.return_loans();
        }
    }
}

impl Descriptors {
    fn return_loans(&mut self) {
        let lent = self.loans.drain(..).filter_map(|loan| loan.watchlist.upgrade());
        lent.for_each(|watchlist| watchlist.leave(&self.epoll));
        // Starting it with no delay stops it, and forgets an expiry.
        self.timer.iter().for_each(|timer| timer.start(Duration::ZERO));
    }

    fn take_loans(&mut self, mut loans: Loans) -> Result<()> {
        for loan in loans.taken {
            match loan.watchlist.upgrade().map_or(Ok(()), |it| it.join(&self.epoll)) {
                Ok(()) => self.loans.push(loan),
                Err(_) => loans.is_partial = true,
            }
        }
        if loans.is_partial {
            let timer = match self.timer.take() {
                Some(timer) => timer,
                None => Timer::new().and_then(|it| self.epoll.add(it.raw(), 0).map(|()| it))?,
            };
            self.timer.insert(timer).start(LOOK_AGAIN);
        }
        Ok(())
    }
}

#[derive(Default)]
struct State {
    /// Both are made on first need: most queues are only ever polled.
    descriptors: Option<Descriptors>,
    leaders_waker: Option<Arc<EventFd>>,
    /// By id, with how often each was added. A wait set may reach one endpoint by several members.
    watched: HashMap<usize, (Arc<Watchlist>, usize)>,
    has_leader: bool,
    /// Signalled when the leader wakes. Its first follower makes it.
    round: Option<Arc<EventFd>>,
    generation: u32,
}

impl State {
    fn descriptors(&mut self) -> Result<&mut Descriptors> {
        match &mut self.descriptors {
            Some(descriptors) => Ok(descriptors),
            missing @ None => {
                let (epoll, waker) = (Arc::new(Epoll::new()?), Arc::new(EventFd::new()?));
                epoll.add(waker.raw(), 0)?;
                let watched = || self.watched.values().map(|(watchlist, _)| watchlist);
                let joined = watched().try_for_each(|watchlist| watchlist.join(&epoll));
                joined.inspect_err(|_| watched().for_each(|watchlist| watchlist.leave(&epoll)))?;
                Ok(missing.insert(Descriptors { epoll, waker, loans: Vec::new(), timer: None }))
            }
        }
    }

    /// With no descriptor to spare, a follower looks again after a while.
    fn follow(&mut self) -> Nap {
        self.round = self.round.take().or_else(|| EventFd::new().ok().map(Arc::new));
        Nap {
            awaited: self.round.iter().map(|round| interest(round.raw(), libc::POLLIN)).collect(),
            timeout: self.round.is_none().then(|| at_most_a_nap(None)),
            _leading: None,
            _round: self.round.clone(),
        }
    }

    fn leaders_waker(&mut self) -> Result<&Arc<EventFd>> {
        match &mut self.leaders_waker {
            Some(waker) => Ok(waker),
            missing @ None => Ok(missing.insert(Arc::new(EventFd::new()?))),
        }
    }
}

#[derive(Default)]
pub struct Sleeper {
    armed: AtomicU8,
    state: Lock<State>,
}

impl Sleeper {
    fn state(&self) -> Guard<'_, State> {
        let (mut state, generation) = (self.state.lock(), fork::generation());
        // A forked child has none of these descriptors.
        if state.generation != generation {
            *state = State { generation, ..State::default() };
        }
        state
    }

    /// After this, `block` does not poll for want of a descriptor.
    pub fn prepare(&self) -> Result<()> {
        self.state().leaders_waker().map(drop)
    }

    /// The descriptor that is readable when a program that called `try_wait` should wake.
    pub fn fd(&self) -> Result<RawFd> {
        self.prepare()?;
        Ok(self.state().descriptors()?.epoll.raw())
    }

    pub fn watch(&self, watchlist: &Arc<Watchlist>) -> Result<()> {
        let mut state = self.state();
        if !state.watched.contains_key(&watchlist.id())
            && let Some(descriptors) = &mut state.descriptors
        {
            // It may be among the loans.
            descriptors.return_loans();
            watchlist.join(&descriptors.epoll)?;
        }
        state.watched.entry(watchlist.id()).or_insert_with(|| (watchlist.clone(), 0)).1 += 1;
        Ok(())
    }

    pub fn unwatch(&self, watchlist: &Watchlist) {
        let mut state = self.state();
        let Some((_, count)) = state.watched.get_mut(&watchlist.id()) else { return };
        *count -= 1;
        if *count == 0 {
            state.watched.remove(&watchlist.id());
            if let Some(descriptors) = &state.descriptors {
                watchlist.leave(&descriptors.epoll);
            }
        }
    }

    /// Wakes sleepers after a change made under a lock that their condition takes too.
    #[inline(always)]
    pub fn notify(&self) {
        if self.armed.load(Ordering::Relaxed) != 0 {
            self.wake();
        }
    }

    /// Wakes sleepers after any change.
    #[cold]
    pub fn wake(&self) {
        let state = self.state();
        let armed = self.armed.swap(0, Ordering::Relaxed);
        if let Some(waker) = state.leaders_waker.as_ref().filter(|_| armed & LEADER != 0) {
            waker.signal();
        }
        if let Some(descriptors) = state.descriptors.as_ref().filter(|_| armed & PROGRAM != 0) {
            descriptors.waker.signal();
        }
    }

    /// Drives `sources` until `is_done`, or until `waiting` has a sleep for the caller. Fails with
    /// `FI_ETIMEDOUT`, or `FI_EINTR` for a signal.
    pub fn block(
        self: &Arc<Self>,
        sources: &impl Sources,
        idle: Idle,
        waiting: &mut Waiting,
        mut is_done: impl FnMut() -> bool,
    ) -> Poll<Result<()>> {
        if waiting.was_interrupted() {
            return Poll::Ready(Err(Error::INTR));
        }
        // It has only just polled and found nothing.
        if waiting.replace_failed_sleep() {
            return Poll::Pending;
        }
        let mut awake_since = None;
        loop {
            sources.progress();
            if is_done() {
                return Poll::Ready(Ok(()));
            }
            sources.idle();
            if waiting.only_polls() {
                return Poll::Ready(Err(Error::TIMEDOUT));
            }
            let now = Instant::now();
            if waiting.time_left(now) == Some(Duration::ZERO) {
                return Poll::Ready(Err(Error::TIMEDOUT));
            }
            if now - *awake_since.get_or_insert(now) >= POLL_BEFORE_SLEEP {
                break;
            }
            if idle == Idle::Yield { std::thread::yield_now() } else { spin_loop() }
        }
        let nap = match idle {
            Idle::Yield => Some(Nap::blink()),
            Idle::Sleep => self.plan_sleep(sources, is_done),
        };
        let Some(nap) = nap else { return Poll::Ready(Ok(())) };
        waiting.ask_for(nap);
        Poll::Pending
    }

    /// `fi_trywait`: fails with `FI_EAGAIN` unless the descriptor will report whatever comes next.
    pub fn try_wait(&self, sources: &impl Sources, has_news: impl FnOnce() -> bool) -> Result<()> {
        sources.progress();
        let mut state = self.state();
        let descriptors = state.descriptors()?;
        descriptors.return_loans();
        let mut arming = Arming::begin(&self.armed, &descriptors.waker, PROGRAM);
        drop(state);
        let loans = if has_news() { None } else { self.arm(sources, &mut arming) };
        let loans = loans.filter(|_| arming.stalled.is_empty()).ok_or(Error::AGAIN)?;
        self.state().descriptors()?.take_loans(loans).or(Err(Error::AGAIN))
    }

    /// Arms the sources, and the endpoints of their domains that nobody serves. `None` if there is
    /// work to do now.
    fn arm(&self, sources: &impl Sources, arming: &mut Arming) -> Option<Loans> {
        let mut loans = Loans::default();
        let is_own = |watchlist: &Watchlist| self.state().watched.contains_key(&watchlist.id());
        let is_armed = sources.arm(arming)
            && arming.rosters.iter().all(|roster| {
                roster.arm(&arming.waker, arming.is_for_descriptor, is_own, &mut loans)
            });
        is_armed.then_some(loans)
    }

    /// `None` if `is_done`.
    fn plan_sleep(
        self: &Arc<Self>,
        sources: &impl Sources,
        is_done: impl FnOnce() -> bool,
    ) -> Option<Nap> {
        let mut state = self.state();
        if state.has_leader {
            let nap = state.follow();
            drop(state);
            return (!is_done()).then_some(nap);
        }
        let Ok(waker) = state.leaders_waker() else {
            // With no descriptor for a waker, it looks again after a while.
            return Some(Nap { timeout: Some(at_most_a_nap(None)), ..Nap::default() });
        };
        let mut arming = Arming::begin(&self.armed, waker, LEADER);
        // Whoever adds a watchlist from here on notifies.
        let mut watched: Vec<_> = state.watched.values().map(|(it, _)| it.clone()).collect();
        state.has_leader = true;
        drop(state);
        let leading = Leading(Arc::clone(self));
        if is_done() {
            return None;
        }
        let Some(loans) = self.arm(sources, &mut arming) else { return Some(Nap::blink()) };
        watched.extend(loans.taken.iter().filter_map(|loan| loan.watchlist.upgrade()));
        let mut timeout = loans.is_partial.then_some(LOOK_AGAIN);
        if !arming.stalled.is_empty() {
            watched.retain(|watchlist| !arming.stalled.contains(&watchlist.id()));
            timeout = Some(at_most_a_nap(timeout));
        }
        let mut awaited = vec![interest(arming.waker.raw(), libc::POLLIN)];
        watched.iter().for_each(|watchlist| watchlist.add_interests(&mut awaited, &arming.waker));
        Some(Nap { awaited, timeout, _leading: Some(leading), _round: None })
    }
}

/// Ends a leader's round, however the leader leaves.
pub struct Leading(Arc<Sleeper>);

impl Drop for Leading {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.has_leader = false;
        // The next leader arms again. Until then a producer has nobody to wake.
        self.0.armed.fetch_and(!LEADER, Ordering::Relaxed);
        let round = state.round.take();
        drop(state);
        round.inspect(|round| round.signal());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use parking_lot::Mutex;

    use super::*;
    use crate::sys::poll::is_ready;

    /// Tells of each thread that is about to sleep.
    struct Watcher(Sender<()>);

    impl Sources for Watcher {
        fn progress(&self) {}

        fn idle(&self) {}

        fn arm(&self, _: &mut Arming) -> bool {
            self.0.send(()).is_ok()
        }
    }

    #[test]
    fn a_thread_that_wants_more_leaves_the_programs_descriptor_readable() {
        let (sleeper, entries, (tell, sleeps)) =
            (Arc::<Sleeper>::default(), Mutex::new(0), channel());
        let (fd, watcher) = (sleeper.fd().unwrap(), Watcher(tell));
        let add_entry = || {
            *entries.lock() += 1;
            sleeper.notify();
        };
        assert_eq!(sleeper.try_wait(&watcher, || false), Ok(()));
        sleeps.recv().unwrap();
        let is_done = || *entries.lock() == 2;
        let step = |waiting: &mut _| sleeper.block(&watcher, Idle::Sleep, waiting, is_done);
        let is_readable = std::thread::scope(|threads| {
            threads.spawn(move || Waiting::run(step));
            sleeps.recv().unwrap();
            add_entry();
            sleeps.recv().unwrap();
            let is_readable = is_ready(fd, libc::POLLIN);
            add_entry();
            is_readable
        });
        assert!(is_readable);
    }
}
