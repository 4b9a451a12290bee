//! Accepting connections, also when the process has run out of descriptors.
#![forbid(unsafe_code)]

use parking_lot::Mutex;

use super::greeting::{GREETING_SIZE, Refusal};
use crate::config::log::{Core, log};
use crate::error::Error;
use crate::sys::fork::PerProcess;
use crate::sys::poll::EventFd;
use crate::sys::socket::Socket;

/// Given up for a moment to turn a caller away. Left in the backlog, it would wait for ever and
/// keep the listener readable.
static SPARE_DESCRIPTOR: PerProcess<Mutex<Option<EventFd>>> = PerProcess::new();

/// Connections taken in one go, so that a crowd does not starve the established peers.
pub const ACCEPTS_PER_POLL: usize = 64;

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
        log!(Warn, Core, EpCtrl, "refused a peer: out of file descriptors (ulimit -n)");
        refuse(&caller, Refusal::Resources);
    }
    keep_spare_descriptor();
}

/// Tells a caller why it is about to be closed.
pub fn refuse(caller: &Socket, refusal: Refusal) {
    // Closing with unread input resets the connection, which could overtake the reason.
    let _ = caller.receive(&mut [0; 64 * GREETING_SIZE]);
    // A caller that has gone needs no reason.
    let _ = caller.send(&refusal.encode());
}
