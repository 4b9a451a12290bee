//! Native RMA: reads and writes that the initiator's card does, with no call by their target.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::api::{LaneId, Source};
use super::rdma::Direction;
use crate::mem::bounds::offset_in;
use crate::mem::{Lease, Registrations, Sge};

/// A peer's region, as its card has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// What the program calls the first byte.
    pub base: u64,
    pub memory: Sge,
    pub may_read: bool,
    pub may_write: bool,
}

impl Window {
    /// The memory of an access, if it is within the bounds and the rights.
    pub fn admit(self, address: u64, len: usize, direction: Direction) -> Option<Sge> {
        let offset = offset_in(self.base, self.memory.len, address, len)? as u64;
        let is_allowed =
            if direction == Direction::ToPeer { self.may_write } else { self.may_read };
        is_allowed.then(|| Sge {
            address: self.memory.address.wrapping_add(offset),
            len,
            ..self.memory
        })
    }
}

/// What a target says of a region's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Window(Window),
    /// Its processor serves that region.
    Refused,
    /// No such region is open, though one may be later.
    Unknown,
}

pub enum Lookup {
    /// The caller must now ask the peer.
    Unasked,
    Awaited,
    /// After `Answer::Unknown` too, the caller must ask.
    Answered(Answer),
}

pub enum Local<'a> {
    Registered(Registrations),
    /// Through the link's own buffers. A write's bytes are taken at once.
    Copied(&'a dyn Source),
}

pub struct Access<'a> {
    /// What a `Report` will call it.
    pub ticket: u32,
    /// The region's own.
    pub key: u64,
    pub direction: Direction,
    pub local: Local<'a>,
    pub remote: Sge,
}

pub enum Report<'a> {
    /// Part of a copied read.
    Bytes {
        ticket: u32,
        offset: usize,
        bytes: &'a [u8],
    },
    Done(u32),
    /// The peer's card has turned the oldest access away. Each that is not done may be repeated, and
    /// the engine must ask again for that one's key.
    Refused,
}

pub trait NativeRma {
    fn look_up(&self, lane: LaneId, key: u64) -> Lookup;

    /// `None` if the lane is full. Revoking the lease has the peer forget the answer.
    fn answer(&self, lane: LaneId, key: u64, answer: Answer) -> Option<Arc<dyn Lease>>;

    /// Whether an access would leave at once and overtake no other, nor any frame but the `latest`.
    fn is_ready(&self, lane: LaneId, direction: Direction, latest: u64) -> bool;

    /// False if the link has no buffers for it. It ends with a report or with its lane.
    fn start_access(&self, lane: LaneId, access: Access<'_>) -> bool;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_admits_only_what_its_region_would() {
        let memory = Sge { address: 5000, len: 10, key: 7 };
        let window = Window { base: 100, memory, may_read: true, may_write: false };
        let read = |address, len| window.admit(address, len, Direction::FromPeer);
        assert_eq!(read(102, 8), Some(Sge { address: 5002, len: 8, key: 7 }));
        assert_eq!([read(99, 1), read(102, 9), read(111, 1), read(u64::MAX, 2)], [None; 4]);
        assert_eq!(window.admit(100, 1, Direction::ToPeer), None);
    }
}
