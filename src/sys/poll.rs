//! Waiting for descriptors: epoll, eventfd, timerfd and poll.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::epoll::{self, Event, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::fd::{Fd, check};
use crate::error::{Error, Result};

const EVENTS_PER_CALL: usize = 64;
/// How often a sleeper looks for something that no descriptor can tell it.
const NAP: Duration = Duration::from_millis(10);

/// Tokens, each with whether its descriptor is writable.
pub type Ready = ArrayVec<(u64, bool), EVENTS_PER_CALL>;

/// A level-triggered set. It is readable itself while a member is ready.
pub struct Epoll(Fd);

impl Epoll {
    pub fn new() -> Result<Self> {
        Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map(Self)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    /// Reports `token` while `fd` is readable or hung up.
    pub fn add(&self, fd: RawFd, token: u64) -> Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, libc::EPOLLIN, token)
    }

    /// Changes the events for which a member is reported.
    pub fn watch(&self, fd: RawFd, token: u64, events: i32) -> Result<()> {
        self.control(libc::EPOLL_CTL_MOD, fd, events, token)
    }

    pub fn remove(&self, fd: RawFd) {
        // The only failure is that it was no member.
        let _ = self.control(libc::EPOLL_CTL_DEL, fd, 0, 0);
    }

    /// On libc, as members are bare numbers, which `rustix` does not take.
    fn control(&self, operation: i32, fd: RawFd, events: i32, token: u64) -> Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        // SAFETY: `event` lives through the call.
        check(unsafe { libc::epoll_ctl(self.raw(), operation, fd, &mut event) }).map(drop)
    }

    /// Members that are ready now. Never blocks.
    pub fn ready(&self) -> Ready {
        let mut events = [MaybeUninit::uninit(); EVENTS_PER_CALL];
        let filled = epoll::wait(&self.0, &mut events, Some(&Timespec::default()));
        let filled = filled.map(|(filled, _)| filled).unwrap_or_default().iter();
        filled.map(|&Event { data, flags }| (data.u64(), flags.contains(EventFlags::OUT))).collect()
    }
}

/// Readable from `signal` until `clear`.
pub struct EventFd(Fd);

impl EventFd {
    pub fn new() -> Result<Self> {
        Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    pub fn signal(&self) {
        // It fails only when the count is already huge.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Returns whether it had been signalled.
    pub fn clear(&self) -> bool {
        take_count(&self.0)
    }
}

/// Of the threads that may be asleep on something as it was.
#[derive(Default)]
pub struct Wakers(Vec<Weak<EventFd>>);

impl Wakers {
    pub fn add(&mut self, waker: &Arc<EventFd>) {
        self.0.retain(|known| known.strong_count() > 0 && known.as_ptr() != &**waker);
        self.0.push(Arc::downgrade(waker));
    }

    /// Each must be added again before its next sleep.
    pub fn wake_all(&mut self) {
        self.0.drain(..).filter_map(|waker| waker.upgrade()).for_each(|waker| waker.signal());
    }
}

/// Readable from each expiry until `clear`.
pub struct Timer(Fd);

impl Timer {
    pub fn new() -> Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Fd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags)).map(Self)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    /// Expires once, after `delay`.
    pub fn start(&self, delay: Duration) {
        let times = Itimerspec { it_interval: Timespec::default(), it_value: timespec(delay) };
        let _ = time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &times);
    }

    pub fn clear(&self) {
        take_count(&self.0);
    }
}

/// Returns whether there was one: reading a count of zero fails.
fn take_count(fd: &Fd) -> bool {
    rustix::io::read(fd, &mut [0; size_of::<u64>()]).is_ok()
}

fn timespec(time: Duration) -> Timespec {
    let tv_sec = time.as_secs().min(i32::MAX as u64) as i64;
    Timespec { tv_sec, tv_nsec: time.subsec_nanos().into() }
}

/// libc's type, which `cancellation.c` sleeps on too.
pub fn interest(fd: RawFd, events: i16) -> libc::pollfd {
    libc::pollfd { fd, events, revents: 0 }
}

/// Whether any became ready in time. `None` waits without limit; a signal gives `FI_EINTR`.
pub fn wait_any(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> Result<bool> {
    let timeout = timeout
        .map(timespec)
        .map(|Timespec { tv_sec, tv_nsec }| libc::timespec { tv_sec, tv_nsec });
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the array and the timeout live through the call.
    let ready = unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, timeout, ptr::null()) };
    Ok(check(ready)? > 0)
}

/// As `wait_any`, for a loop. A failure that may last, as under a descriptor limit lower than the
/// number of `fds`, is returned only after a nap, so that the loop does not spin.
pub fn wait_or_nap(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> Result<bool> {
    wait_any(fds, timeout).inspect_err(|&error| {
        if error != Error::INTR {
            std::thread::sleep(at_most_a_nap(timeout));
        }
    })
}

pub fn at_most_a_nap(timeout: Option<Duration>) -> Duration {
    timeout.unwrap_or(NAP).min(NAP)
}

pub fn wait_readable(fd: RawFd, timeout: Option<Duration>) -> Result<bool> {
    wait_any(&mut [interest(fd, libc::POLLIN)], timeout)
}

/// Whether `fd` has one of `events` now, or has failed or hung up.
pub fn probe(fd: RawFd, events: i16) -> Result<bool> {
    loop {
        // A pending signal interrupts even a call that does not wait.
        match wait_any(&mut [interest(fd, events)], Some(Duration::ZERO)) {
            Err(Error::INTR) => {}
            ready => return ready,
        }
    }
}

/// `probe`, for a caller that loses nothing by trying when it is not known.
pub fn is_ready(fd: RawFd, events: i16) -> bool {
    probe(fd, events).unwrap_or(true)
}
