//! Accepting connections, also when the process has run out of descriptors.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::api::LaneError;
use super::hello::{HELLO_SIZE, Refusal};
use crate::config::alert::alert;
use crate::config::log::{Core, log};
use crate::error::Error;
use crate::sys::clock::SECOND;
use crate::sys::fork::PerProcess;
use crate::sys::poll::EventFd;
use crate::sys::socket::Socket;

/// Given up for a moment to turn a caller away. Left in the backlog, it would wait for ever and
/// keep the listener readable.
static SPARE_DESCRIPTOR: PerProcess<Mutex<Option<EventFd>>> = PerProcess::new();

/// Connections taken in one go, so that a crowd does not starve the established peers.
pub const ACCEPTS_PER_POLL: usize = 64;
/// Callers that have not finished the handshake: this many are kept for any time, and more for
/// `CALLER_PATIENCE`. On tcp, none that is a second old is kept when descriptors run out.
pub const PATIENT_CALLERS: usize = 64;
pub const CALLER_PATIENCE: u64 = 10 * SECOND;

pub fn keep_spare_descriptor() {
    let mut spare = SPARE_DESCRIPTOR.get().lock();
    if spare.is_none() {
        *spare = EventFd::new().ok();
    }
}

pub fn is_out_of_descriptors(error: Error) -> bool {
    matches!(error.code(), libc::EMFILE | libc::ENFILE)
}

/// Refuses the oldest waiting caller.
pub fn turn_away(listener: &Socket) {
    SPARE_DESCRIPTOR.get().lock().take();
    if let Ok(caller) = listener.accept() {
        report_shortage(&LaneError::os("cannot accept", Error::MFILE));
        refuse(&caller, Refusal::Resources);
    }
    keep_spare_descriptor();
}

/// A caller that has gone cannot be told, and may have left injects. So the first refusal is an alert.
pub fn report_shortage(fault: &LaneError) {
    static IS_REPORTED: AtomicBool = AtomicBool::new(false);
    let text = "refused a peer: out of file descriptors (ulimit -n) or memory";
    if IS_REPORTED.swap(true, Relaxed) {
        log!(Warn, Core, EpCtrl, "{text}: {}", fault.cause);
    } else {
        alert(format_args!("{text}: {}", fault.cause));
    }
}

/// Tells a caller why it is about to be closed.
pub fn refuse(caller: &Socket, refusal: Refusal) {
    // Closing with unread input resets the connection, which could overtake the reason.
    for _ in 0..16 {
        if !matches!(caller.receive(&mut [0; 4 * HELLO_SIZE]), Ok(1..)) {
            break;
        }
    }
    // A caller that has gone needs no reason.
    let _ = caller.send(&refusal.encode());
}
