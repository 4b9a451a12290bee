//! What queues, counters, triggers and the progress thread know of an endpoint.
#![forbid(unsafe_code)]

use std::sync::Arc;

use crate::sys::poll::EventFd;
use crate::sys::watchlist::Watchlist;

/// One transmit or receive context of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Transmit(u16),
    Receive(u16),
}

pub trait Progress: Send + Sync {
    /// Does the work that is ready, without blocking.
    fn progress(&self);

    /// Prepares for a sleep. False means that there is work to do now. After true, either
    /// a member of its watchlist becomes ready or `waker` is signalled when there is.
    fn arm(&self, waker: &Arc<EventFd>) -> bool;

    /// Whether it takes no input until the program has read a full completion queue. Its watchlist
    /// then stays ready, and nothing announces the end.
    fn is_stalled(&self) -> bool {
        false
    }

    /// The same one for as long as the source is attached.
    fn watchlist(&self) -> &Arc<Watchlist>;
}
