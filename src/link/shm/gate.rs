//! How a region's owner ends a peer's direct access to it.
//!
//! The peer's system call takes its remote `iovec` from the gate, which both have mapped. Emptying
//! that disarms even a peer that was stopped between its check and its call.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use super::layout::Lanes;
use crate::mem::Lease;
use crate::sys::fork;
use crate::sys::socket::Socket;
use crate::sys::span::{SharedSpan, Span};

/// How long we wait for a copy to or from our memory that the peer has begun.
const COPY_PATIENCE: Duration = Duration::from_secs(10);

/// It takes many bits, so that a peer which scribbles on its memory does not make us wait.
const INSIDE: u64 = 0x6761_7465 << u32::BITS;

/// Returns once the peer is not copying, has gone or has had long enough.
pub fn await_copy(socket: &Socket, is_copying: impl Fn() -> bool) {
    let deadline = Instant::now() + COPY_PATIENCE;
    while is_copying() && !socket.has_hung_up() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// One direction's way into the consumer's regions.
#[repr(C)]
pub struct Gate {
    /// The address of the consumer's `Directory`, or 0.
    pub directory: AtomicUsize,
    /// Odd from the producer's first look-up until the next revocation, which ends what it has found.
    pub epoch: AtomicU64,
    /// A count, with `INSIDE` above it during a passage.
    passages: AtomicU64,
    span: SharedSpan,
    /// The operations and bytes that the producer has written, and those that it has read.
    pub tally: [[AtomicU64; 2]; 2],
}

impl Gate {
    /// Comes before a look-up, and gives the epoch for which its answer holds.
    pub fn announce(&self) -> u64 {
        self.epoch.fetch_or(1, SeqCst) | 1
    }

    /// Runs `copy` with the span to name, unless the epoch has ended.
    pub fn pass<R>(
        &self,
        epoch: u64,
        span: Span,
        copy: impl FnOnce(&SharedSpan) -> R,
    ) -> Option<R> {
        let count = u64::from((self.passages.load(Relaxed) as u32).wrapping_add(1));
        self.passages.store(INSIDE | count, SeqCst);
        self.span.set(span);
        let result = (self.epoch.load(SeqCst) == epoch).then(|| copy(&self.span));
        self.passages.store(count, Release);
        result
    }
}

/// The consumer's side, for any thread that closes a region.
pub struct Keeper {
    lanes: Lanes,
    socket: Arc<Socket>,
    generation: u32,
    /// A passage that has been waited for, and can copy nothing more.
    disarmed: AtomicU64,
}

impl Keeper {
    pub fn new(lanes: Lanes, socket: Arc<Socket>) -> Self {
        Self { lanes, socket, generation: fork::generation(), disarmed: AtomicU64::new(0) }
    }
}

impl Lease for Keeper {
    fn revoke(&self) {
        // A forked child has neither the mapping nor the memory that the peer reaches.
        if self.generation != fork::generation() {
            return;
        }
        let gate = &self.lanes.incoming().gate.0;
        if gate.epoch.load(SeqCst) % 2 == 1 {
            gate.epoch.fetch_add(1, SeqCst);
        }
        let passage = gate.passages.load(SeqCst);
        if passage >> u32::BITS == INSIDE >> u32::BITS && passage != self.disarmed.load(Relaxed) {
            gate.span.clear();
            await_copy(&self.socket, || gate.passages.load(SeqCst) == passage);
            self.disarmed.store(passage, Relaxed);
        }
    }
}
