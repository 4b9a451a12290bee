//! What a link with a network card adds to `Transport`: moving bytes with no copy.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::api::ChannelId;
use crate::mem::{Backing, Grant, Lease, Piece, Pinned, Registration};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    FromPeer,
    ToPeer,
}

/// A transfer of all of `local`, from or to the start of `remote`, which is at least as long.
pub struct Job {
    /// What `Sink::rdma_ended` will call it.
    pub ticket: u32,
    pub direction: Direction,
    pub local: Pinned,
    pub remote: Vec<Piece>,
}

pub trait Rdma {
    /// `None` if the card cannot have the memory now; a stream then carries it.
    fn pin(&self, memory: Grant, backing: Backing<'_>) -> Option<Box<dyn Registration>>;

    /// The job ends with `Sink::rdma_ended` or with its channel. Its lease lasts until then.
    fn start(&self, channel: ChannelId, job: Job) -> Arc<dyn Lease>;
}
