//! What a link with a network card adds to `LinkSet`: moving bytes with no copy.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::api::LaneId;
use super::native::NativeRma;
use crate::error::Error;
use crate::mem::{Backing, Grant, Lease, Protection, Registration, Registrations, Sge};

/// The end of a job that a break has cut short, on a lane that goes on.
pub const INTERRUPTED: Error = Error::AGAIN;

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
    pub local: Registrations,
    pub remote: Vec<Sge>,
    /// Only for one from the peer.
    pub stripe: Option<Stripe>,
    /// A region holds its lease, so closing that waits for whatever the card has begun.
    pub is_revocable: bool,
}

/// The same memory, as the two sides' second cards name it.
pub struct Stripe {
    pub local: Registrations,
    pub remote: Vec<Sge>,
}

/// A card, as far as memory goes.
pub trait Registrar {
    /// `None` if the card cannot have the memory now; a stream then carries it.
    fn register(&self, memory: Grant, backing: Backing<'_>) -> Option<Box<dyn Registration>>;

    /// Where regions stay registered, on a card that can keep them.
    fn protection(&self) -> Option<Arc<dyn Protection>> {
        None
    }
}

pub trait Rdma: Registrar {
    /// A second card, if that reaches the peer's too. Asking may bring one about for later transfers.
    fn stripe(&self, _lane: LaneId) -> Option<&dyn Registrar> {
        None
    }

    fn native(&self) -> Option<&dyn NativeRma> {
        None
    }

    /// The job ends with `Sink::rdma_ended` or with its lane. Its lease lasts until then. One that
    /// ends with `INTERRUPTED` is to be streamed.
    fn start(&self, lane: LaneId, job: Job) -> Arc<dyn Lease>;
}
