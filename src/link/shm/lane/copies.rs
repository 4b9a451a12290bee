//! Direct copies from the peer's memory, and how a lane's end waits for a device's copies into it.

use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use super::Lane;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::link::api::PeerMemory;
use crate::link::shm::gate;
use crate::sys::clock;
use crate::sys::span::{self, LocalMut, Span};

impl Lane {
    pub fn can_copy_directly(&self) -> bool {
        self.pid.is_some()
    }

    /// The pid, unless the peer has died and it may now be another process's. No pid comes round
    /// again within one tick of the clock.
    pub(super) fn live_pid(&mut self) -> Result<i32> {
        let now = clock::coarse();
        if now != self.seen_alive_at && self.socket.has_hung_up() {
            self.pid = None;
        }
        self.seen_alive_at = now;
        self.pid.ok_or(Error::CONNRESET)
    }

    /// A refusal holds for every later copy, unlike a bad address.
    pub(super) fn note_refusal(&mut self, outcome: Result<()>) -> Result<()> {
        if let Err(error @ (Error::PERM | Error::NOSYS | Error::ACCES)) = outcome {
            static HAS_WARNED: AtomicBool = AtomicBool::new(false);
            if !HAS_WARNED.swap(true, Relaxed) {
                let what = "cross-process copy is refused";
                let remedy = "under Yama, FI_SHM_ALLOW_PTRACE=1 allows it";
                log!(Warn, Core, EpData, "{what} ({error}): using shared buffers; {remedy}");
            }
            self.pid = None;
        }
        outcome
    }

    /// See `LinkSet::while_attached`.
    pub fn while_attached<R>(&self, copy: impl FnOnce() -> R) -> Option<R> {
        let writing = &self.directions.outgoing().control.0.writing;
        writing.store(1, SeqCst);
        let result = (!self.was_dropped()).then(copy);
        // A peer that left meanwhile waits only so long.
        let result = result.filter(|_| !self.was_dropped());
        writing.store(self.holds.min(1), Release);
        result
    }

    /// See `LinkSet::hold_peer`.
    pub fn hold_peer(&mut self, is_held: bool) {
        self.holds = if is_held { self.holds + 1 } else { self.holds.saturating_sub(1) };
        self.directions.outgoing().control.0.writing.store(self.holds.min(1), SeqCst);
    }

    /// Asked after a copy from the peer's memory: if it has left, the bytes may not be its message.
    fn was_dropped(&self) -> bool {
        fence(SeqCst);
        self.directions.incoming().control.0.dropped.load(Relaxed) != 0
    }
}

impl PeerMemory for Lane {
    fn read(&mut self, from: &[Span], to: &LocalMut<'_>) -> Result<()> {
        let outcome = span::read_process(self.live_pid()?, from, to);
        self.note_refusal(outcome)?;
        if self.was_dropped() { Err(Error::CONNRESET) } else { Ok(()) }
    }

    fn is_polling(&self) -> bool {
        self.remote.as_ref().is_some_and(|remote| remote.home.is_polling())
    }
}

impl Drop for Lane {
    /// Afterwards the program may free its buffers, so the peer must be done with them.
    fn drop(&mut self) {
        self.directions.outgoing().control.0.dropped.store(1, SeqCst);
        // Pairs with `was_dropped`. On aarch64 the program's later stores could otherwise come first.
        fence(SeqCst);
        self.hide_regions();
        let writing = &self.directions.incoming().control.0.writing;
        gate::await_copy(&self.socket, || writing.load(SeqCst) == 1);
    }
}
