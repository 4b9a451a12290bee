//! Putting threads to sleep on one wait object, without losing a wake-up.
//!
//! One thread at a time, the leader, sleeps in the kernel. The others wait for the leader to wake,
//! and then all look again, so no thread can consume a wake-up that was meant for another.
//!
//! `notify` needs no fence. A sleeper sets `armed` and then takes the object's lock to look at it;
//! a producer changes the object under that lock and then reads `armed`. Whichever takes the lock
//! second sees what the other did.
#![forbid(unsafe_code)]

use std::hint::spin_loop;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{Error, Result};
use crate::sys::poll::{Epoll, EventFd, wait_readable};

/// About what a sleep and a wake-up cost, so polling first at most doubles the price of a wait.
const POLL_BEFORE_SLEEP: Duration = Duration::from_micros(50);

/// The endpoints behind a wait object.
pub trait Sources {
    fn progress(&self);
    /// As `Progress::arm`, for all of them.
    fn arm(&self, waker: &Arc<EventFd>) -> bool;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Idle {
    Sleep,
    Yield,
}

struct Descriptors {
    epoll: Epoll,
    waker: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    /// Made on first need: most queues are only ever polled.
    descriptors: Option<Descriptors>,
    /// How often each descriptor was added. A wait set may reach one endpoint by several members.
    watched: HashMap<RawFd, usize>,
    has_leader: bool,
    /// Counts the leaders that have woken.
    round: u64,
    /// The program sleeps on the descriptor itself, unseen, after `fi_trywait`.
    program_sleeps: bool,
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
}

#[derive(Default)]
pub struct Sleeper {
    armed: AtomicBool,
    state: Mutex<State>,
    leader_woke: Condvar,
}

impl Sleeper {
    /// The descriptor that is readable when a sleeper should wake.
    pub fn fd(&self) -> Result<RawFd> {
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
        if self.armed.load(Ordering::Relaxed) {
            self.wake();
        }
    }

    /// Wakes sleepers after any change.
    #[cold]
    pub fn wake(&self) {
        let state = self.state.lock();
        if let Some(descriptors) = &state.descriptors
            && self.armed.swap(false, Ordering::Relaxed)
        {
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
        let mut has_slept = false;
        let outcome = loop {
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
                has_slept = true;
                match self.sleep(sources, deadline, &mut is_done) {
                    Ok(false) => awake_since = Instant::now(),
                    done_or_failed => break done_or_failed.map(drop),
                }
            }
        };
        // This thread may have drained a wake-up that the program's own `poll` had yet to see.
        if has_slept && self.state.lock().program_sleeps {
            self.wake();
        }
        outcome
    }

    /// `fi_trywait`: fails with `FI_EAGAIN` unless the descriptor will report whatever comes next.
    pub fn try_wait(&self, sources: &impl Sources, has_news: impl FnOnce() -> bool) -> Result<()> {
        sources.progress();
        let waker = {
            let mut state = self.state.lock();
            state.program_sleeps = true;
            if state.has_leader {
                Arc::clone(&state.descriptors()?.waker)
            } else {
                self.arm(&mut state)?
            }
        };
        if has_news() || !sources.arm(&waker) { Err(Error::AGAIN) } else { Ok(()) }
    }

    /// From here on the waker is either armed or readable, until the next call.
    fn arm(&self, state: &mut State) -> Result<Arc<EventFd>> {
        let waker = &state.descriptors()?.waker;
        waker.clear();
        self.armed.store(true, Ordering::Relaxed);
        Ok(Arc::clone(waker))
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
        let fd = state.descriptors()?.epoll.raw();
        let waker = self.arm(&mut state)?;
        state.has_leader = true;
        drop(state);
        let _leading = Leading(self);
        if is_done() {
            return Ok(true);
        }
        if sources.arm(&waker) {
            let timeout = deadline.map(|end| end.saturating_duration_since(Instant::now()));
            wait_readable(fd, timeout)?;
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
        if !state.program_sleeps {
            self.0.armed.store(false, Ordering::Relaxed);
        }
        drop(state);
        self.0.leader_woke.notify_all();
    }
}
