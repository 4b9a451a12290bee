//! A lane's count of frames, and those that must be sent again after a break.
//!
//! Whatever carries a frame keeps it until the peer's host has it. A carrier that is given up hands
//! those back, so an unbroken lane copies none but the few bytes that it sent inline.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

/// The counts leave out the frames that make and choose a carrier.
#[derive(Default)]
pub struct Replay {
    pub sent: u64,
    pub received: u64,
    /// The last of `sent`, which no carrier has.
    unsent: VecDeque<Vec<u8>>,
}

impl Replay {
    /// `frames` are the last that a carrier was given, oldest first.
    pub fn take_back(&mut self, frames: impl DoubleEndedIterator<Item = Vec<u8>>) {
        frames.rev().for_each(|frame| self.unsent.push_front(frame));
    }

    /// Drops what the peer has. Returns how many it lacks, if they are all here.
    pub fn rewind(&mut self, received: u64) -> Option<usize> {
        let lacking = usize::try_from(self.sent.checked_sub(received)?).ok()?;
        self.unsent.drain(..self.unsent.len().checked_sub(lacking)?);
        Some(lacking)
    }

    /// Offers the frames in turn, and returns whether all have been taken.
    pub fn flush(&mut self, mut send: impl FnMut(&[u8]) -> bool) -> bool {
        while self.unsent.pop_front_if(|frame| send(frame)).is_some() {}
        self.unsent.is_empty()
    }
}
