//! What a connection has to send. Replies go first; requests and streams take turns.

use std::collections::VecDeque;

use super::passive::Presence;
use crate::hmem::Visit;
use crate::limits::{ONE_SIDED_IN_FLIGHT, QUEUE_SIZE};
use crate::link::api::{Checked, Header, Violation};
use crate::proto::rma::copy::Offer;
use crate::proto::rx::bounce::BounceBuffer;
use crate::proto::ticket::Ticket;
use crate::proto::wire::RemoteSegments;

/// More than a peer that keeps to its limits can have us owe it.
const MOST_OWED: usize = QUEUE_SIZE + 16 * ONE_SIDED_IN_FLIGHT;
const FRAMES_PER_COUNT: u32 = 1024;

/// Something short that the peer is waiting for.
pub enum Reply {
    Frame(Header),
    Result {
        id: u32,
        bytes: BounceBuffer,
    },
    /// Get the bytes of this `RndvOp`.
    Rendezvous(u32),
    RmaCopy(Box<Offer>),
    /// Answer this `KEY` frame.
    Key(Header),
}

/// Bytes that the peer has asked for.
pub(super) struct Stream {
    /// The header of each piece.
    pub header: Header,
    pub from: StreamSource,
    pub sent: usize,
    pub len: usize,
    /// No poll has followed the request for it.
    pub is_new: bool,
}

pub(super) enum StreamSource {
    Message(u32),
    /// Checked anew for each piece, so that closing a region ends the read.
    Regions(RemoteSegments, Visit),
}

#[derive(Default)]
pub struct SendQueue {
    pub(super) replies: VecDeque<Reply>,
    /// Operations that have not wholly left, in order.
    pub(super) requests: VecDeque<u32>,
    pub(super) streams: VecDeque<Stream>,
    /// The newest of its operations, each of which leads to the one before.
    pub(super) newest: Option<u32>,
    /// Operations that have begun to leave and have not ended.
    pub(super) under_way: usize,
    /// Reads among them that the target answers bit by bit.
    pub(super) streamed_reads: usize,
    /// Writes among them that the target's card fetches, or else native accesses.
    pub(super) rdma_writes: usize,
    /// The count of frames when requests turned native, until one goes by frames again.
    pub(super) native_from: Option<u64>,
    /// RMA and atomic operations that have been accepted and have not ended.
    pub(super) one_sided: usize,
    /// The count of frames up to which they are known to have arrived.
    pub(super) confirmed: u64,
    pub(super) has_refused_inject: bool,
    /// `LinkSet::taken` when the lane was last found full, and since when it has had that value.
    pub(super) stall: Option<(u64, u64)>,
    pub(super) presence: Presence,
    /// The pieces of our reads that have come. It wraps.
    pub(super) result_pieces: u32,
    audits: u32,
}

impl SendQueue {
    /// The caller has scheduled the connection.
    #[inline(always)]
    pub fn owe(&mut self, reply: Reply) -> &mut Reply {
        self.replies.push_back(reply);
        self.replies.back_mut().expect("it was just added")
    }

    /// Likewise, for a read that is answered bit by bit.
    pub fn owe_stream(&mut self, header: Header, segments: RemoteSegments) {
        let (len, from) = (segments.len(), StreamSource::Regions(segments, Visit::default()));
        self.streams.push_back(Stream { header, from, sent: 0, len, is_new: false });
    }

    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.requests.is_empty() && self.streamed_reads | self.rdma_writes == 0
    }

    #[inline(always)]
    pub(super) fn is_target_away(&self) -> bool {
        matches!(self.presence, Presence::Away(_))
    }

    pub fn note_result(&mut self) {
        self.result_pieces = self.result_pieces.wrapping_add(1);
    }

    /// The peer has fetched the rest of that read by itself.
    pub fn cancel_read(&mut self, ticket: Option<Ticket>) {
        let found = self.streams.iter().position(|stream| {
            matches!(stream.from, StreamSource::Regions(..)) && Ticket::of(&stream.header) == ticket
        });
        found.map(|place| self.streams.remove(place));
    }

    /// Whether none of our operations is using the connection.
    pub fn is_at_rest(&self) -> bool {
        self.under_way == 0 && self.requests.is_empty()
    }

    pub fn is_streaming(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn has_operations(&self) -> bool {
        self.newest.is_some()
    }

    pub fn has_refused_inject(&self) -> bool {
        self.has_refused_inject
    }

    pub fn queued(&self) -> usize {
        self.requests.len()
    }

    pub fn under_way(&self) -> usize {
        self.under_way
    }

    pub fn replies(&self) -> usize {
        self.replies.len()
    }

    #[inline(always)]
    pub fn owed(&self) -> usize {
        self.replies.len() + self.streams.len()
    }

    /// A peer that asks and never reads must not make us grow.
    #[inline(always)]
    pub fn check_debts(&mut self) -> Checked {
        if self.owed() > ONE_SIDED_IN_FLIGHT { self.audit_debts() } else { Ok(()) }
    }

    /// Answers that own memory have a lower limit. They are counted only now and then.
    #[cold]
    fn audit_debts(&mut self) -> Checked {
        self.audits = (self.audits + 1) % FRAMES_PER_COUNT;
        let owns_memory =
            |reply: &&Reply| matches!(reply, Reply::Result { .. } | Reply::RmaCopy(_));
        if self.owed() > MOST_OWED
            || (self.audits == 0
                && self.replies.iter().filter(owns_memory).count() > ONE_SIDED_IN_FLIGHT)
        {
            return Err(Violation("it keeps asking and takes no answers"));
        }
        Ok(())
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_unused(&self) -> bool {
        self.is_clear()
            && self.owed() | self.under_way | self.one_sided == 0
            && self.newest.is_none()
    }
}
