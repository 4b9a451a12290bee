//! Carrying out reads and writes for a local peer that is not making progress.
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;

use super::api::Header;
use crate::error::Result;
use crate::sys::span::{Local, LocalMut};

/// A frame that we have written and the peer has not taken.
pub struct Unread {
    pub number: u32,
    pub header: Header,
    /// It may be left out, unless the frame starts a claimable operation.
    pub payload: Vec<u8>,
}

/// A place in one of the peer's regions.
#[derive(Clone, Copy)]
pub struct RegionAt {
    pub key: u64,
    pub address: u64,
}

pub trait PassiveTarget {
    /// A number that changes whenever the peer takes a frame.
    fn taken(&self) -> u32;

    /// Claimed ones too.
    fn has_frames_to_take(&self) -> bool;

    /// Oldest first, from behind the last claim. `None` if they cannot all be told.
    fn unread(&self) -> Option<Vec<Unread>>;

    /// Has the peer wait at the first of these frames, unless it has begun that. No claimable
    /// frame may be unread before them.
    fn claim(&mut self, frames: RangeInclusive<u32>) -> bool;

    /// The peer then gives the claimable ones to `Sink::forgo` if they are done, or else serves them.
    fn end_claim(&mut self, is_done: bool);

    /// False too for a region that only the peer can serve.
    fn allows(&mut self, at: RegionAt, len: usize, rights: u64) -> bool;

    /// Leaves word of an operation that has ended, for the peer's counts.
    fn tally(&mut self, _is_read: bool, _len: usize) {}

    /// These check the access as the peer would. Closing the region stops them.
    fn read_region(&mut self, from: RegionAt, to: &LocalMut<'_>) -> Result<()>;
    fn write_region(&mut self, from: &Local<'_>, to: RegionAt) -> Result<()>;
}
