//! One blocking call, which gives each sleep to its caller and is then made again.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::sleeper::Leading;
use crate::config::audit::warn_once;
use crate::error::{Error, Result};
use crate::sys::fork_gate;
use crate::sys::poll::{EventFd, wait_any};

/// Of a wait that cannot sleep on its descriptors. Each turn polls and arms every source.
const POLLING_PERIOD: Duration = Duration::from_millis(25);

/// A sleep until a descriptor is readable, or for `timeout`.
#[derive(Default)]
pub struct Nap {
    pub awaited: Vec<libc::pollfd>,
    pub timeout: Option<Duration>,
    pub _leading: Option<Leading>,
    /// Keeps open what a follower awaits.
    pub _round: Option<Arc<EventFd>>,
}

impl Nap {
    /// No sleep at all, only a chance for the thread to be cancelled.
    pub fn blink() -> Self {
        Self { timeout: Some(Duration::ZERO), ..Self::default() }
    }
}

/// Dropping it ends the call, at any point.
#[derive(Default)]
pub struct Waiting {
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    first_seen: Option<u64>,
    nap: Option<Nap>,
    /// Why the last sleep failed.
    failure: Option<Error>,
}

impl Waiting {
    #[inline(always)]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, ..Self::default() }
    }

    /// A whole call with no timeout, for a library thread, which nobody cancels. A fork finds it asleep:
    /// see `fork::unpin_with`.
    pub fn run<R>(mut step: impl FnMut(&mut Self) -> Poll<R>) -> R {
        let mut no_forks = fork_gate::enter();
        let mut waiting = Self::new(None);
        loop {
            if let Poll::Ready(outcome) = step(&mut waiting) {
                return outcome;
            }
            let (awaited, timeout) = waiting.nap();
            drop(no_forks);
            let outcome = wait_any(awaited, timeout);
            no_forks = fork_gate::enter();
            waiting.woke(outcome.map(drop));
        }
    }

    /// What `look` gave in the call's first step.
    #[inline(always)]
    pub fn first_seen(&mut self, look: impl FnOnce() -> u64) -> u64 {
        *self.first_seen.get_or_insert_with(look)
    }

    /// After a step that is pending: what to sleep on, and for how long.
    pub fn nap(&mut self) -> (&mut [libc::pollfd], Option<Duration>) {
        let nap = self.nap.get_or_insert_with(Nap::blink);
        (&mut nap.awaited, nap.timeout)
    }

    pub fn woke(&mut self, outcome: Result<()>) {
        let had_descriptors = self.nap.take().is_some_and(|nap| !nap.awaited.is_empty());
        self.failure = outcome.err().filter(|&error| had_descriptors || error == Error::INTR);
    }

    /// For a call that has no way to report a signal handler's interruption.
    pub fn ignore_interruption(&mut self) {
        self.failure.take_if(|error| *error == Error::INTR);
    }

    pub(super) fn was_interrupted(&self) -> bool {
        self.failure == Some(Error::INTR)
    }

    pub(super) fn only_polls(&self) -> bool {
        self.timeout == Some(Duration::ZERO)
    }

    /// The timeout runs from the first `now`.
    pub(super) fn time_left(&mut self, now: Instant) -> Option<Duration> {
        let timeout = self.timeout?;
        Some(self.deadline.get_or_insert(now + timeout).saturating_duration_since(now))
    }

    /// Asks for a short sleep on no descriptor, if the last one failed. The failure may last, as
    /// under a descriptor limit lower than the number awaited.
    pub(super) fn replace_failed_sleep(&mut self) -> bool {
        let Some(error) = self.failure.take() else { return false };
        warn_once(vec![format!(
            "cannot sleep on descriptors, so waits poll instead (see ulimit -n): {error}"
        )]);
        self.ask_for(Nap { timeout: Some(POLLING_PERIOD), ..Nap::default() });
        true
    }

    pub(super) fn ask_for(&mut self, mut nap: Nap) {
        nap.timeout = nap.timeout.into_iter().chain(self.time_left(Instant::now())).min();
        self.nap = Some(nap);
    }
}
