//! A rendezvous between local peers.
//!
//! Two copies through shared memory, one by each core, are quicker than the kernel's one, but need
//! the sender to be making progress. So the receiver asks for a stream, and for as long as none of it
//! comes, copies from the other end by CMA. It stays until the two meet, so neither side waits for
//! another call by the other.

use std::ops::Range;

use super::mover::{Moved, copy_range};
use super::{Awaits, Destination};
use crate::object::buffer::Lent;
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::wire::Location;
use crate::stats::Protocol;
use crate::sys::clock::{self, MICROSECOND};

/// Below this, the round trip of asking costs more than a stream saves.
const STREAMED_FROM: usize = 16 << 10;
/// A sender that is polling sends its first piece within this time, and each longer one within that.
const PATIENCE: u64 = 5 * MICROSECOND;
const PATIENCE_IN_FLOW: u64 = 25 * MICROSECOND;
/// It may be slower while it has other frames to take or to send.
const PATIENCE_WHILE_BUSY: u64 = 100 * MICROSECOND;
/// Copies start short, in case the sender is about to come, and double while it does not.
const COPIES: Range<usize> = 64 << 10..1 << 20;

impl Engine {
    pub(super) fn copy_rndv(&mut self, key: u32) -> Moved {
        let rndv = &self.core.rndv.ops[key as usize];
        let (conn, len) = (rndv.conn, rndv.len);
        let may_stream = len >= STREAMED_FROM
            && matches!(rndv.location, Location::Host(_))
            && matches!(&rndv.landing, Destination::Receive(_, it) if it.buffers.device().is_none())
            && self.transport.peer_memory(self.core.conns[conn].lane()).is_some();
        if may_stream && (len > COPIES.end || !self.is_still_computing(conn)) {
            self.core.start_pipeline(key);
            return Moved::Started(Awaits::Stream);
        }
        let moved = self.copy_part(key, 0..len);
        self.core.conns[conn].rx.was_computing = self.is_still_computing(conn);
        moved
    }

    /// Whether a sender is likely to stream nothing, so that asking would only lose time.
    fn is_still_computing(&mut self, conn: ConnId) -> bool {
        let connection = &self.core.conns[conn];
        connection.rx.was_computing
            && self.transport.peer_memory(connection.lane()).is_some_and(|it| !it.is_polling())
    }

    fn copy_part(&mut self, key: u32, range: Range<usize>) -> Moved {
        let rndv = &self.core.rndv.ops[key as usize];
        let Destination::Receive(_, receive) = &rndv.landing else { return Moved::Refused };
        let (lane, into) = (self.core.conns[rndv.conn].lane(), Lent::ToWrite(&receive.buffers));
        copy_range(&mut self.transport, lane, into, &rndv.location, range, Protocol::RndvCma)
    }

    /// Ends the pipelines that have been started, but not those that start meanwhile.
    #[inline(always)]
    pub fn finish_pipelines(&mut self) {
        if self.core.rndv.has_pipelines() {
            self.run_pipelines();
        }
    }

    #[inline(never)]
    fn run_pipelines(&mut self) {
        let newest = self.core.rndv.tickets.last();
        let (mut piece, mut streamed) = (COPIES.start, self.core.rndv.pieces);
        let mut heard_at = clock::now();
        let (mut worked_at, mut patience) = (heard_at, PATIENCE);
        while let Some(&(key, ticket)) = self.core.rndv.pipelines.front()
            && ticket.is_up_to(newest)
        {
            if !self.core.rndv.holds(key, ticket) {
                self.core.rndv.pipelines.pop_front();
                continue;
            }
            let may_poll = !self.core.is_stalled() && !self.core.is_congested();
            let has_worked =
                (may_poll && self.transport.poll(&mut self.core)) | self.progress_scheduled();
            let now = clock::now();
            if std::mem::replace(&mut streamed, self.core.rndv.pieces) != streamed {
                (piece, heard_at, worked_at, patience) = (COPIES.start, now, now, PATIENCE_IN_FLOW);
            } else if has_worked && now - heard_at < PATIENCE_WHILE_BUSY {
                worked_at = now;
            } else if now - worked_at >= patience && self.core.rndv.holds(key, ticket) {
                self.copy_from_the_end(key, piece);
                (piece, heard_at) = (COPIES.end.min(2 * piece), 0);
            }
        }
        self.progress_scheduled();
    }

    fn copy_from_the_end(&mut self, key: u32, most: usize) {
        let rndv = &self.core.rndv.ops[key as usize];
        let end = rndv.len - rndv.copied;
        let start = end.saturating_sub(most).max(rndv.received);
        if self.copy_part(key, start..end) == Moved::Refused {
            // The stream has been asked for, and brings it all.
            self.core.rndv.pipelines.pop_front();
        } else {
            self.core.rndv.ops[key as usize].copied += end - start;
            self.core.end_if_whole(key);
        }
    }
}

impl Core {
    fn start_pipeline(&mut self, key: u32) {
        let ticket = self.rndv.tickets.next();
        self.rndv.ops[key as usize].ticket = Some(ticket);
        self.rndv.pipelines.push_back((key, ticket));
        self.needs_attention = true;
        self.ask_for_stream(key);
    }
}
