//! What a caller asks of an endpoint.
#![forbid(unsafe_code)]

pub use super::tx::short::{Access, Parts};
pub use super::wire::{Queue, RemoteSegment, RemoteSegments};
use crate::limits::ORDERED_READ_SIZE;
use crate::object::atomic::Operation;
use crate::object::buffer::{Buffers, BuffersMut};

/// Among an operation's flags: it never has a completion, as with `fi_inject`.
pub const SILENT: u64 = 1 << 62;
/// Among an operation's flags: `fi_cancel` came too late to stop it.
pub const CANCELLED: u64 = 1 << 63;

/// Among a receive's flags: it is deferred work, and its context is the key of a `DeferredCompletion`.
pub const DEFERRED: u64 = 1 << 61;

/// What every transmit operation has.
#[derive(Clone, Copy)]
pub struct TxRequest {
    /// The transmit context that it belongs to, or `INTERNAL_CTX`.
    pub ctx: u16,
    pub to: u64,
    pub context: usize,
    /// The API's operation flags, and `SILENT`.
    pub flags: u64,
    pub data: u64,
}

/// The work of a transmit operation.
#[derive(Clone)]
pub enum Work {
    Message {
        queue: Queue,
        tag: u64,
        data: Buffers,
    },
    Write {
        data: Buffers,
        remote: RemoteSegments,
    },
    Read {
        into: BuffersMut,
        remote: RemoteSegments,
    },
    Atomic {
        operation: Operation,
        operand: Buffers,
        compare: Buffers,
        result: BuffersMut,
        remote: RemoteSegments,
    },
}

impl Work {
    /// A read that the target answers bit by bit.
    #[inline]
    pub fn is_streamed_read(&self) -> bool {
        matches!(self, Self::Read { remote, .. } if remote.len() > ORDERED_READ_SIZE)
    }

    /// The two ends of a write or a read.
    #[inline]
    pub fn as_rma(&self) -> Option<(&Buffers, &RemoteSegments)> {
        match self {
            Self::Write { data, remote } => Some((data, remote)),
            Self::Read { into, remote } => Some((into, remote)),
            _ => None,
        }
    }

    /// The bytes that it moves, or changes at the target.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Message { data, .. } => data.len(),
            Self::Write { remote, .. }
            | Self::Read { remote, .. }
            | Self::Atomic { remote, .. } => remote.len(),
        }
    }
}

/// A receive, without its buffers.
#[derive(Clone, Copy)]
pub struct RecvRequest {
    /// The receive context that it belongs to.
    pub ctx: u16,
    pub queue: Queue,
    /// `FI_ADDR_UNSPEC` takes any sender.
    pub from: u64,
    pub tag: u64,
    pub ignore: u64,
    pub context: usize,
    pub flags: u64,
}
