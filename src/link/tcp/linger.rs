//! Delivering what was sent when an endpoint closes, or the process exits.
//!
//! A socket that is closed with unread input, or that gets input afterwards, is reset, and loses
//! what the peer's host does not have yet. So it stays open for as long as it can.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::flusher;
use super::wire::{Outbox, Wire};
use crate::config::alert::{alert, alert_once};
use crate::config::log::{Core, log};
use crate::config::{Origin, settings};
use crate::link::linger_time;
use crate::sys::exit::at_exit;
use crate::sys::fork::PerProcess;
use crate::sys::socket::Shutdown;

const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// How long exiting may wait.
#[derive(Clone, Copy, Default)]
pub struct Patience {
    time: Duration,
    /// The user has chosen the time, so it holds even where that loses injects.
    is_binding: bool,
}

impl Patience {
    pub fn configured() -> Self {
        let is_binding = settings::LINGER.get_with_origin().1 != Origin::Default;
        Self { time: linger_time(), is_binding }
    }
}

static WIRES: PerProcess<Mutex<(Vec<Weak<Wire>>, Patience)>> = PerProcess::new();

/// Has the wire's bytes delivered if the process exits first.
pub fn deliver_at_exit(wire: &Arc<Wire>, patience: Patience) {
    let (wires, latest) = &mut *WIRES.get().lock();
    if wires.len() == wires.capacity() {
        wires.retain(|wire| wire.strong_count() > 0);
    }
    wires.push(Arc::downgrade(wire));
    *latest = patience;
}

/// Sends what it can, and returns whether a live peer's host still lacks something.
pub fn advance(wire: &Wire, outbox: &mut Outbox<'_>) -> bool {
    outbox.flush_unattended();
    if outbox.is_parting && outbox.handshake.lets_frames_leave() {
        // A peer that is closing too must be able to finish its own sending.
        wire.socket.discard_input();
        if outbox.unsent() == 0 {
            wire.socket.shutdown(Shutdown::Write);
        }
    }
    let has_dropped_sends = outbox.owes_sends
        && outbox.dropped > 0
        && (outbox.has_overflow || outbox.handshake.peer().is_none());
    if let Some(fault) = outbox.fault.as_ref().filter(|_| has_dropped_sends) {
        alert(format_args!("the last injects to a peer are lost: {}", fault.cause));
        outbox.owes_sends = false;
    }
    if std::mem::take(&mut outbox.is_stuck) {
        alert(format_args!("exiting while a connection is broken, so its last sends may be lost"));
    }
    // The goodbye and the end-of-stream mark need no waiting for.
    let expendable = outbox.expendable() + usize::from(outbox.is_parting);
    outbox.fault.is_none()
        && outbox.unsent() + wire.socket.unacknowledged() > expendable
        && !wire.socket.has_hung_up()
}

/// Calls `is_owed` until it is false, which is returned, or the deadline has passed.
fn wait_while(deadline: Option<Instant>, mut is_owed: impl FnMut() -> bool) -> bool {
    let mut pause = Duration::from_micros(50);
    while is_owed() {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
    true
}

/// After the goodbyes: waits until `deadline`. The flusher takes over the wires that run out of time.
///
/// The kernel may still hold pages of a rendezvous that is under way, and the program is about to
/// have them back. So the wires marked as pulling end with a reset, which tells the peer not to
/// trust what it reads from them.
pub fn close(wires: Vec<(Arc<Wire>, bool)>, deadline: Instant) {
    let mut late: Vec<_> = wires.iter().map(|(wire, _)| wire.clone()).collect();
    wait_while(Some(deadline), || {
        late.retain(|wire| advance(wire, &mut wire.lock()));
        !late.is_empty()
    });
    for (wire, is_pulling) in &wires {
        if *is_pulling && wire.lock().has_lent {
            wire.socket.reset();
            if late.iter().any(|it| Arc::ptr_eq(it, wire)) {
                alert_once(
                    "closed in the middle of a large send that its peer did not take within FI_LINGER, so other sends to it may be lost",
                );
            }
        }
    }
    if late.is_empty() {
        return;
    }
    let count = late.len();
    log!(Warn, Core, EpCtrl, "closed with data that {count} peers did not take within FI_LINGER");
    if let Err(error) = late.into_iter().try_for_each(flusher::adopt) {
        alert(format_args!("sends to {count} peers may be lost, for want of a thread: {error}"));
    }
}

/// It may run in a signal handler, so it waits for no lock and, unless it alerts, allocates nothing.
fn linger_until_exit() -> Option<()> {
    let (wires, patience) = &*WIRES.existing()?.try_lock()?;
    let count = |is_counted: &dyn Fn(&Wire, &mut Outbox<'_>) -> bool| {
        let is_counted =
            |wire: &Arc<Wire>| wire.try_lock().is_some_and(|mut it| is_counted(wire, &mut it));
        wires.iter().filter_map(Weak::upgrade).filter(is_counted).count()
    };
    // The kernel delivers the rest of a closed endpoint's bytes, which have had their time.
    let is_owed = |wire: &Wire, outbox: &mut Outbox<'_>| {
        advance(wire, outbox) && (!outbox.is_parting || outbox.unsent() > outbox.expendable())
    };
    if wait_while(Some(Instant::now() + patience.time), || count(&is_owed) > 0) {
        return None;
    }
    let would_lose = |wire: &Wire, outbox: &mut Outbox<'_>| {
        outbox.is_parting |= is_owed(wire, outbox);
        advance(wire, outbox) && outbox.owes_sends
    };
    let peers = Some(count(&would_lose)).filter(|&peers| peers > 0)?;
    if patience.is_binding {
        alert(format_args!(
            "exiting, and losing sends that {peers} peers did not take within FI_LINGER"
        ));
    } else {
        alert(format_args!(
            "waiting to exit until {peers} peers take their messages; FI_LINGER sets a limit"
        ));
        wait_while(None, || count(&would_lose) > 0);
    }
    None
}

// The endpoints first hand over their injects.
at_exit!(last linger_until_exit);
