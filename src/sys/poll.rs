//! Waiting for descriptors: epoll, eventfd, timerfd and poll.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrayvec::ArrayVec;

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
        // SAFETY: the call takes only integers, and the descriptor is new.
        unsafe { Fd::open(|| libc::epoll_create1(libc::EPOLL_CLOEXEC)) }.map(Self)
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

    fn control(&self, operation: i32, fd: RawFd, events: i32, token: u64) -> Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        // SAFETY: `event` lives through the call.
        check(unsafe { libc::epoll_ctl(self.raw(), operation, fd, &mut event) }).map(drop)
    }

    /// Members that are ready now. Never blocks.
    pub fn ready(&self) -> Ready {
        let mut events = [MaybeUninit::<libc::epoll_event>::uninit(); EVENTS_PER_CALL];
        // SAFETY: the kernel fills as many events as it returns. The raw call is no cancellation point.
        let filled = unsafe {
            let (buffer, no_mask) = (events.as_mut_ptr(), ptr::null::<libc::sigset_t>());
            let count = libc::syscall(
                libc::SYS_epoll_pwait,
                self.raw(),
                buffer,
                EVENTS_PER_CALL,
                0,
                no_mask,
                0usize,
            );
            std::slice::from_raw_parts(buffer.cast::<libc::epoll_event>(), count.max(0) as usize)
        };
        filled.iter().map(|event| (event.u64, event.events & libc::EPOLLOUT as u32 != 0)).collect()
    }
}

/// Readable from `signal` until `clear`.
pub struct EventFd(Fd);

impl EventFd {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes only integers, and the descriptor is new.
        unsafe { Fd::open(|| libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }.map(Self)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    pub fn signal(&self) {
        // SAFETY: the call takes only integers. It fails only when the count is already huge.
        unsafe { libc::eventfd_write(self.raw(), 1) };
    }

    /// Returns whether it had been signalled.
    pub fn clear(&self) -> bool {
        take_count(&self.0) > 0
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
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the call takes only integers, and the descriptor is new.
        unsafe { Fd::open(|| libc::timerfd_create(libc::CLOCK_MONOTONIC, flags)) }.map(Self)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    /// Expires once, after `delay`.
    pub fn start(&self, delay: Duration) {
        let times =
            libc::itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(delay) };
        // SAFETY: `times` lives through the call, and the old value is not asked for.
        unsafe { libc::timerfd_settime(self.raw(), 0, &times, ptr::null_mut()) };
    }

    pub fn clear(&self) {
        take_count(&self.0);
    }
}

fn take_count(fd: &Fd) -> u64 {
    let mut count = 0;
    // SAFETY: `count` is a valid output. With nothing to read the call fails, harmlessly.
    unsafe { libc::eventfd_read(fd.raw(), &mut count) };
    count
}

fn timespec(time: Duration) -> libc::timespec {
    let tv_sec = time.as_secs().min(i32::MAX as u64) as libc::time_t;
    libc::timespec { tv_sec, tv_nsec: time.subsec_nanos().into() }
}

pub fn interest(fd: RawFd, events: i16) -> libc::pollfd {
    libc::pollfd { fd, events, revents: 0 }
}

/// Whether any became ready in time. `None` waits without limit; a signal gives `FI_EINTR`.
pub fn wait_any(fds: &mut [libc::pollfd], timeout: Option<Duration>) -> Result<bool> {
    let timeout = timeout.map(timespec);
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
