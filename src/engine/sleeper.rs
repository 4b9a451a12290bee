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
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::config::audit::warn_once;
use crate::error::{Error, Result};
use crate::sys::poll::{Epoll, EventFd, at_most_a_nap, interest, wait_or_nap};

/// About what a sleep and a wake-up cost, so polling first at most doubles the price of a wait.
const POLL_BEFORE_SLEEP: Duration = Duration::from_micros(50);

/// The endpoints behind a wait object.
pub trait Sources {
    fn progress(&self);
    /// As `Progress::arm`, for all but the stalled ones, whose descriptors it adds to `stalled`.
    fn arm(&self, waker: &Arc<EventFd>, stalled: &mut Vec<RawFd>) -> bool;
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
    epoll: Epoll,
    waker: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    /// Both are made on first need: most queues are only ever polled.
    descriptors: Option<Descriptors>,
    leaders_waker: Option<Arc<EventFd>>,
    /// How often each descriptor was added. A wait set may reach one endpoint by several members.
    watched: HashMap<RawFd, usize>,
    has_leader: bool,
    /// Counts the leaders that have woken.
    round: u64,
}

impl State {
    fn descriptors(&mut self) -> Result<&Descriptors> {
        match &mut self.descriptors {
            Some(descriptors) => Ok(descriptors),
            missing @ None => {
                let (epoll, waker) = (Epoll::new()?, Arc::new(EventFd::new()?));
                for fd in self.watched.keys().copied().chain([waker.raw()]) {
                    epoll.add(fd, 0)?;
                }
                Ok(missing.insert(Descriptors { epoll, waker }))
            }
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
    state: Mutex<State>,
    leader_woke: Condvar,
}

impl Sleeper {
    /// After this, `block` cannot fail for want of a descriptor.
    pub fn prepare(&self) -> Result<()> {
        self.state.lock().leaders_waker().map(drop)
    }

    /// The descriptor that is readable when a program that called `try_wait` should wake.
    pub fn fd(&self) -> Result<RawFd> {
        self.prepare()?;
        Ok(self.state.lock().descriptors()?.epoll.raw())
    }

    pub fn watch(&self, fd: RawFd) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(descriptors) = &state.descriptors
            && !state.watched.contains_key(&fd)
        {
            descriptors.epoll.add(fd, 0)?;
        }
        *state.watched.entry(fd).or_default() += 1;
        Ok(())
    }

    pub fn unwatch(&self, fd: RawFd) {
        let mut state = self.state.lock();
        let Some(count) = state.watched.get_mut(&fd) else { return };
        *count -= 1;
        if *count == 0 {
            state.watched.remove(&fd);
            if let Some(descriptors) = &state.descriptors {
                descriptors.epoll.remove(fd);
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
        let state = self.state.lock();
        let armed = self.armed.swap(0, Ordering::Relaxed);
        if let Some(waker) = state.leaders_waker.as_ref().filter(|_| armed & LEADER != 0) {
            waker.signal();
        }
        if let Some(descriptors) = state.descriptors.as_ref().filter(|_| armed & PROGRAM != 0) {
            descriptors.waker.signal();
        }
    }

    /// Drives `sources` until `is_done`. Fails with `FI_ETIMEDOUT`, or `FI_EINTR` for a signal.
    pub fn block(
        &self,
        sources: &impl Sources,
        idle: Idle,
        timeout: Option<Duration>,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<()> {
        sources.progress();
        if is_done() {
            return Ok(());
        }
        if timeout == Some(Duration::ZERO) {
            return Err(Error::TIMEDOUT);
        }
        let mut awake_since = Instant::now();
        let deadline = timeout.map(|timeout| awake_since + timeout);
        loop {
            sources.progress();
            if is_done() {
                break Ok(());
            }
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now >= deadline) {
                break Err(Error::TIMEDOUT);
            }
            if idle == Idle::Yield {
                std::thread::yield_now();
            } else if now - awake_since < POLL_BEFORE_SLEEP {
                spin_loop();
            } else {
                match self.sleep(sources, deadline, &mut is_done) {
                    Ok(false) => awake_since = Instant::now(),
                    done_or_failed => break done_or_failed.map(drop),
                }
            }
        }
    }

    /// `fi_trywait`: fails with `FI_EAGAIN` unless the descriptor will report whatever comes next.
    pub fn try_wait(&self, sources: &impl Sources, has_news: impl FnOnce() -> bool) -> Result<()> {
        sources.progress();
        let waker = self.arm(&self.state.lock().descriptors()?.waker, PROGRAM);
        let mut stalled = Vec::new();
        let may_sleep = !has_news() && sources.arm(&waker, &mut stalled) && stalled.is_empty();
        if may_sleep { Ok(()) } else { Err(Error::AGAIN) }
    }

    /// With the state locked. From here on the waker is either armed or readable.
    fn arm(&self, waker: &Arc<EventFd>, bit: u8) -> Arc<EventFd> {
        waker.clear();
        self.armed.fetch_or(bit, Ordering::Relaxed);
        Arc::clone(waker)
    }

    /// Sleeps once, unless `is_done`, whose answer it returns.
    fn sleep(
        &self,
        sources: &impl Sources,
        deadline: Option<Instant>,
        is_done: impl FnOnce() -> bool,
    ) -> Result<bool> {
        let mut state = self.state.lock();
        if state.has_leader {
            return Ok(self.follow(state, deadline, is_done));
        }
        let waker = self.arm(state.leaders_waker()?, LEADER);
        // Whoever adds a descriptor from here on notifies.
        let awaited = state.watched.keys().copied().chain([waker.raw()]);
        let mut awaited: Vec<_> = awaited.map(|fd| interest(fd, libc::POLLIN)).collect();
        state.has_leader = true;
        drop(state);
        let _leading = Leading(self);
        if is_done() {
            return Ok(true);
        }
        let mut stalled = Vec::new();
        if !sources.arm(&waker, &mut stalled) {
            return Ok(false);
        }
        let mut timeout = deadline.map(|end| end.saturating_duration_since(Instant::now()));
        if !stalled.is_empty() {
            awaited.retain(|it| !stalled.contains(&it.fd));
            timeout = Some(at_most_a_nap(timeout));
        }
        match wait_or_nap(&mut awaited, timeout) {
            Ok(_) => {}
            Err(Error::INTR) => return Err(Error::INTR),
            Err(error) => warn_once(vec![format!(
                "cannot sleep on descriptors, so waits poll instead (see ulimit -n): {error}"
            )]),
        }
        Ok(false)
    }

    fn follow(
        &self,
        mut state: MutexGuard<State>,
        deadline: Option<Instant>,
        is_done: impl FnOnce() -> bool,
    ) -> bool {
        let round = state.round;
        let done = MutexGuard::unlocked(&mut state, is_done);
        if !done && state.round == round {
            match deadline {
                Some(deadline) => drop(self.leader_woke.wait_until(&mut state, deadline)),
                None => self.leader_woke.wait(&mut state),
            }
        }
        done
    }
}

/// Ends a leader's round, however the leader leaves.
struct Leading<'a>(&'a Sleeper);

impl Drop for Leading<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.has_leader = false;
        state.round += 1;
        // The next leader arms again. Until then a producer has nobody to wake.
        self.0.armed.fetch_and(!LEADER, Ordering::Relaxed);
        drop(state);
        self.0.leader_woke.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use super::*;
    use crate::sys::poll::is_ready;

    /// Tells of each thread that is about to sleep.
    struct Watcher(Sender<()>);

    impl Sources for Watcher {
        fn progress(&self) {}

        fn arm(&self, _waker: &Arc<EventFd>, _stalled: &mut Vec<RawFd>) -> bool {
            self.0.send(()).is_ok()
        }
    }

    #[test]
    fn a_thread_that_wants_more_leaves_the_programs_descriptor_readable() {
        let (sleeper, entries, (tell, sleeps)) = (Sleeper::default(), Mutex::new(0), channel());
        let (fd, watcher) = (sleeper.fd().unwrap(), Watcher(tell));
        let add_entry = || {
            *entries.lock() += 1;
            sleeper.notify();
        };
        assert_eq!(sleeper.try_wait(&watcher, || false), Ok(()));
        sleeps.recv().unwrap();
        let is_readable = std::thread::scope(|threads| {
            threads.spawn(|| sleeper.block(&watcher, Idle::Sleep, None, || *entries.lock() == 2));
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
