//! Sends what an endpoint has accepted but not sent, when the program has stopped calling it.
//!
//! One thread serves the process. It starts when bytes are first left waiting, and sleeps for good
//! when none have been for a while. It never takes an endpoint's lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::framing::PREFIX_SIZE;
use super::wire::{Outbox, Wire};
use crate::error::Result;
use crate::sys::fork::PerProcess;
use crate::sys::poll::{self, EventFd};
use crate::sys::thread;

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
    every_wire: Mutex<Vec<Weak<Wire>>>,
    linger_ms: AtomicU64,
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
        FLUSHER.get().add(wire)?;
        outbox.flusher_watching = true;
    }
    Ok(())
}

/// Has the wire's bytes delivered, for up to `linger`, if the process exits without closing it.
pub fn deliver_at_exit(wire: &Arc<Wire>, linger: Duration) {
    let flusher = FLUSHER.get();
    flusher.linger_ms.store(linger.as_millis() as u64, Relaxed);
    let mut wires = flusher.every_wire.lock();
    if wires.len() == wires.capacity() {
        wires.retain(|wire| wire.strong_count() > 0);
    }
    wires.push(Arc::downgrade(wire));
}

impl Flusher {
    #[cold]
    fn add(&'static self, wire: &Arc<Wire>) -> Result<()> {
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
        self.newly_watched.lock().push(Arc::downgrade(wire));
        waker.signal();
        Ok(())
    }

    fn run(&self, waker: &EventFd) {
        let (mut watched, mut awaited) = (Vec::<Watched>::new(), Vec::new());
        loop {
            awaited.clear();
            watched.retain_mut(|watched| watched.visit(&mut awaited));
            let fresh = std::mem::take(&mut *self.newly_watched.lock());
            watched.extend(fresh.into_iter().filter_map(|wire| {
                let attempts_seen = wire.upgrade()?.lock().attempts;
                Some(Watched { wire, attempts_seen, idle_ticks: 0 })
            }));
            let timeout = match watched.len() {
                0 => None,
                all if all == awaited.len() => Some(BLOCKED_TICK),
                _ => Some(TICK),
            };
            awaited.push(poll::interest(waker.raw(), libc::POLLIN));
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

/// Whether the endpoint is closing, or is still open in a process that is exiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    Close,
    Exit,
}

/// Waits until the peers' hosts have all that was written, and returns the wires that ran out of
/// time. Closing sooner could reset a connection and lose those bytes.
pub fn linger(mut wires: Vec<Arc<Wire>>, deadline: Instant, parting: Parting) -> Vec<Arc<Wire>> {
    // The goodbye and the end-of-stream mark need no waiting for.
    let expendable = if parting == Parting::Close { PREFIX_SIZE + 1 } else { 0 };
    let mut pause = Duration::from_micros(50);
    loop {
        wires.retain(|wire| {
            let mut outbox = wire.lock();
            outbox.flush_unattended();
            if parting == Parting::Close && outbox.handshake.lets_frames_leave() {
                // A peer that is closing too must be able to finish its own sending.
                let mut discarded = [0; 16 << 10];
                for _ in 0..256 {
                    if !matches!(wire.socket.receive(&mut discarded), Ok(1..)) {
                        break;
                    }
                }
                if outbox.unsent() == 0 {
                    wire.socket.shutdown(libc::SHUT_WR);
                }
            }
            let is_alive =
                outbox.fault.is_none() && !poll::is_ready(wire.socket.raw(), libc::POLLRDHUP);
            is_alive && outbox.unsent() + wire.socket.unacknowledged() > expendable
        });
        if wires.is_empty() || Instant::now() >= deadline {
            return wires;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(2));
    }
}

extern "C" fn linger_at_exit() {
    let _ = std::panic::catch_unwind(|| {
        let Some(flusher) = FLUSHER.existing() else { return };
        let wires = flusher.every_wire.lock().iter().filter_map(Weak::upgrade).collect();
        let patience = Duration::from_millis(flusher.linger_ms.load(Relaxed));
        linger(wires, Instant::now() + patience, Parting::Exit);
    });
}

// A destructor runs after the program's own exit handlers, which may still send.
#[used]
#[unsafe(link_section = ".fini_array")]
static LINGER_AT_EXIT: extern "C" fn() = linger_at_exit;
