//! What queues, counters and the progress thread know of an endpoint.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;

use crate::sys::poll::EventFd;

pub trait Progress: Send + Sync {
    /// Does the work that is ready, without blocking.
    fn progress(&self);

    /// Prepares for a sleep. False means that there is work to do now. After true, either
    /// `wait_fd` becomes readable or `waker` is signalled when there is.
    fn arm(&self, waker: &Arc<EventFd>) -> bool;

    /// Whether it takes no input until the program has read a full completion queue. Its descriptor
    /// then stays readable, and nothing announces the end.
    fn is_stalled(&self) -> bool {
        false
    }

    /// The same descriptor for as long as the source is attached.
    fn wait_fd(&self) -> RawFd;
}
