//! Sends what an endpoint has accepted but not sent, when the program has stopped calling it.
//!
//! One thread serves the process. It starts when bytes are first left waiting, and sleeps for good
//! when none have been for a while. It never takes an endpoint's lock.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::linger;
use super::wire::{Outbox, Wire};
use crate::error::Result;
use crate::sys::fork::PerProcess;
use crate::sys::poll::{self, EventFd};
use crate::sys::{fork_gate, thread};

/// Bytes wait between one and two of these.
const TICK: Duration = Duration::from_micros(800);
/// A blocked socket ends the wait itself; this covers an event that its endpoint took first.
const BLOCKED_TICK: Duration = Duration::from_millis(100);
/// A wire stays watched this long after its last use, which spares bursts the cost of a wake-up.
const IDLE_TICKS: u32 = 50;

#[derive(Default)]
struct Flusher {
    newly_watched: Mutex<Vec<Weak<Wire>>>,
    /// Present once the thread runs.
    waker: Mutex<Option<Arc<EventFd>>>,
    /// Those of closed endpoints, which are kept open until their peers have taken everything.
    parting: Mutex<Vec<Arc<Wire>>>,
}

static FLUSHER: PerProcess<Flusher> = PerProcess::new();

struct Watched {
    wire: Weak<Wire>,
    attempts_seen: u64,
    idle_ticks: u32,
}

/// Makes sure that the wire's waiting bytes will leave. It fails if no thread can be had.
#[inline]
pub fn watch(wire: &Arc<Wire>, outbox: &mut Outbox<'_>) -> Result<()> {
    if !outbox.flusher_watching {
        let flusher = FLUSHER.get();
        flusher.hand_over(|| flusher.newly_watched.lock().push(Arc::downgrade(wire)))?;
        outbox.flusher_watching = true;
    }
    Ok(())
}

/// Goes on delivering for an endpoint that has closed. It fails if no thread can be had.
pub fn adopt(wire: Arc<Wire>) -> Result<()> {
    let flusher = FLUSHER.get();
    flusher.hand_over(|| flusher.parting.lock().push(wire))
}

impl Flusher {
    #[cold]
    fn hand_over(&'static self, add: impl FnOnce()) -> Result<()> {
        let mut running = self.waker.lock();
        let waker = match &*running {
            Some(waker) => waker,
            None => {
                let waker = Arc::new(EventFd::new()?);
                let theirs = waker.clone();
                thread::spawn("weft-flusher", move || self.run(&theirs))?;
                running.insert(waker)
            }
        };
        add();
        waker.signal();
        Ok(())
    }

    fn run(&self, waker: &EventFd) {
        let (mut watched, mut awaited) = (Vec::<Watched>::new(), Vec::new());
        loop {
            // See `fork::unpin_with`.
            let no_forks = fork_gate::enter();
            awaited.clear();
            watched.retain_mut(|watched| watched.visit(&mut awaited));
            let fresh = std::mem::take(&mut *self.newly_watched.lock());
            watched.extend(fresh.into_iter().filter_map(|wire| {
                let attempts_seen = wire.upgrade()?.lock().attempts;
                Some(Watched { wire, attempts_seen, idle_ticks: 0 })
            }));
            let mut parting = self.parting.lock();
            parting.retain(|wire| linger::advance(wire, &mut wire.lock()));
            let sending = parting.iter().filter(|wire| wire.lock().unsent() > 0);
            let is_all_blocked = watched.len() == awaited.len();
            awaited.extend(
                sending.map(|wire| poll::interest(wire.socket.raw(), wire.lock().awaited_event())),
            );
            let tended = watched.len() + parting.len();
            drop(parting);
            let timeout = match tended {
                0 => None,
                _ if is_all_blocked => Some(BLOCKED_TICK),
                _ => Some(TICK),
            };
            awaited.push(poll::interest(waker.raw(), libc::POLLIN));
            drop(no_forks);
            if poll::wait_or_nap(&mut awaited, timeout) != Ok(false) {
                waker.clear();
            }
        }
    }
}

impl Watched {
    /// Flushes the wire if nobody has tried since the last visit. Returns whether to come again.
    fn visit(&mut self, awaited: &mut Vec<libc::pollfd>) -> bool {
        let Some(wire) = self.wire.upgrade() else { return false };
        let mut outbox = wire.lock();
        if outbox.attempts != self.attempts_seen {
            self.idle_ticks = 0;
        } else if outbox.unsent() == 0 {
            self.idle_ticks += 1;
        } else {
            self.idle_ticks = 0;
            outbox.flush_unattended();
            if outbox.unsent() > 0 {
                awaited.push(poll::interest(wire.socket.raw(), outbox.awaited_event()));
            }
        }
        self.attempts_seen = outbox.attempts;
        outbox.flusher_watching = self.idle_ticks < IDLE_TICKS;
        outbox.flusher_watching
    }
}
