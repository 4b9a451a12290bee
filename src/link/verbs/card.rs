//! What the link needs of libibverbs. Only `ibverbs` is left out of a build without the bindings.
#![forbid(unsafe_code)]
#![cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only a card reads these fields"))]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::sync::Arc;

#[cfg(feature = "verbs")]
pub use super::ibverbs::open;
use crate::error::Result;
use crate::link::api::LaneError;
use crate::link::rdma::Direction;
use crate::mem::{Backing, Grant, Protection, Registration, Sge};
use crate::sys::fd::Fd;
use crate::sys::poll::Timer;

/// One port of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub device: String,
    pub number: u8,
}

/// What the link would like, and then as much of that as the device allows.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Buffers in the shared receive queue. The device's is 0 if it has no such queue.
    pub receives: usize,
    /// Only then: those in each pair's own queue, and how many pairs can have one.
    pub receives_per_pair: usize,
    pub receiving_pairs: usize,
    /// Unfinished work on one queue pair, and on them all.
    pub work_per_pair: usize,
    pub work: usize,
    /// RDMA reads under way on one queue pair.
    pub reads: u8,
    /// Bytes in one RDMA read or write.
    pub piece: usize,
    pub registrations: usize,
}

/// `Inline` is a send whose bytes are copied into the request.
pub enum Operation<'a> {
    Inline(&'a [u8]),
    Send(Sge),
    Read { local: Sge, remote: Sge },
    Write { local: Sge, remote: Sge },
}

impl Operation<'_> {
    pub fn moving(direction: Direction, local: Sge, remote: Sge) -> Self {
        match direction {
            Direction::FromPeer => Self::Read { local, remote },
            Direction::ToPeer => Self::Write { local, remote },
        }
    }
}

/// What a queue pair is for. The last two are the ends of native reads and writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Frames,
    Initiator,
    Target,
}

/// Numbers of packets, and of pairs, have 24 bits.
pub const NUMBER_MASK: u32 = (1 << 24) - 1;

/// The other end of a pair that rdma_cm knows nothing of.
#[derive(Clone, Copy)]
pub struct Counterpart {
    pub number: u32,
    /// In both directions.
    pub first_packet: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Send,
    Receive,
}

pub struct Completion {
    pub id: u64,
    pub pair: u32,
    pub len: usize,
    pub fault: Option<Box<LaneError>>,
    /// The fault is the peer's card's word, which has done all earlier requests and no later one.
    pub is_refusal: bool,
}

/// One endpoint's shared receive queue, if any, and two completion queues, in its domain's protection domain.
pub trait Card: Send {
    fn sizes(&self) -> Sizes;

    /// Fails with `FI_EAGAIN` beyond `Sizes::registrations`.
    fn register(&self, memory: Grant, backing: Backing<'_>) -> Result<Box<dyn Registration>>;

    fn protection(&self) -> Arc<dyn Protection>;

    fn takes_dmabuf(&self) -> bool;

    fn create_pair(&self, purpose: Purpose) -> Result<Box<dyn QueuePair>>;

    /// To the shared queue.
    fn post_receive(&self, id: u64, buffer: Sge) -> Result<()>;

    /// Adds a batch of completions, and returns whether there may be more.
    fn poll(&self, side: Side, completions: &mut Vec<Completion>) -> bool;

    /// Has the next completion on either side make `event_fd` readable, until `take_events`.
    fn arm(&self);
    fn take_events(&self);
    fn event_fd(&self) -> RawFd;

    /// Starts watching the device's own events, and returns a descriptor that is readable at each. The
    /// process's endpoints share them, so one that finds another's queues broken starts their `alarm`.
    fn watch_device(&self, alarm: Arc<Timer>) -> Result<Fd>;

    /// Takes those events, and says if the queues can no longer be used.
    fn check_device(&self) -> Result<(), LaneError>;
}

/// An `ibv_qp_attr` to fill, for code that is built without the bindings too.
pub struct PairAttributes<'a>(*mut c_void, PhantomData<&'a mut ()>);

#[cfg(feature = "verbs")]
impl<'a> From<&'a mut ibverbs_sys::ibv_qp_attr> for PairAttributes<'a> {
    fn from(attributes: &'a mut ibverbs_sys::ibv_qp_attr) -> Self {
        Self(std::ptr::from_mut(attributes).cast(), PhantomData)
    }
}

impl PairAttributes<'_> {
    pub fn as_ptr(&self) -> *mut c_void {
        self.0
    }
}

/// Fills them for the state that is set in them, and returns the mask of what it filled.
pub type Attributes<'a> = &'a dyn Fn(PairAttributes<'_>) -> Result<i32>;

/// A reliable queue pair.
pub trait QueuePair: Send + Sync {
    fn number(&self) -> u32;
    fn inline_limit(&self) -> usize;
    fn make_ready(&self, attributes: Attributes<'_>, other: Option<Counterpart>) -> Result<()>;
    fn post(&self, id: u64, operation: Operation<'_>, signalled: bool) -> Result<()>;
    /// To its own queue, after `make_ready`.
    fn post_receive(&self, id: u64, buffer: Sge) -> Result<()>;
    /// Has the card refuse the peer's reads and writes from now on. It does not allocate.
    fn refuse_access(&self);
    /// The number of the packet that it expects next, and the most bytes that one holds.
    fn next_packet(&self) -> Option<(u32, usize)>;
    /// Ends all its work, unfinished.
    fn halt(&self);
}

#[cfg(not(feature = "verbs"))]
pub fn open(_: &Port, _: crate::mem::Serial, _: Sizes) -> super::Outcome<Box<dyn Card>> {
    unreachable!("`devices::open` refuses first")
}
