//! A rendezvous between local peers: one copy, which both cores share if it is long.

use std::ops::Range;

use super::mover::{Moved, copy_range};
use super::{Awaits, Destination};
use crate::link::LinkSet;
use crate::link::api::{Checked, Header, Urgency};
use crate::object::buffer::Lent;
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::wire::{Location, Split, kind, outcome_frame, outcome_of};
use crate::stats::Protocol;

/// Below this, a second system call costs more than half of the copy.
const SPLIT_FROM: usize = 24 << 10;
const UNEVEN_FROM: usize = 128 << 10;
const PAGE: usize = 4 << 10;

impl Engine {
    pub(super) fn copy_rndv(&mut self, key: u32) -> Moved {
        let rndv = &mut self.core.rndv.ops[key as usize];
        let Destination::Receive(_, receive) = &rndv.landing else { return Moved::Refused };
        let (connection, transport) = (&mut self.core.conns[rndv.conn], &mut self.transport);
        let (lane, len, into) = (connection.lane(), rndv.len, &receive.buffers);
        let copy = |transport: &mut LinkSet, range: Range<usize>| {
            copy_range(
                transport,
                lane,
                Lent::ToWrite(into),
                &rndv.location,
                range,
                Protocol::RndvCma,
            )
        };
        // The sender gets the smaller part of a long copy, or it falls behind a stream of offers.
        let lead = if len < UNEVEN_FROM { 0 } else { len / 128 };
        let own = (len / 2 + lead).next_multiple_of(PAGE);
        if len >= SPLIT_FROM
            && matches!(rndv.location, Location::Host(_))
            && let Some(memory) = into.host_iovecs_mut(own, len - own)
            && let Some(ticket) = transport.peer_memory(lane).map(|peer| peer.offer())
        {
            let destination = memory.spans().iter().copied().collect();
            let split = Split { offset: own, len: len - own, destination }.encode();
            let (id, data) = (rndv.header.id, key.into());
            let header = Header { kind: kind::SPLIT, id, tag: ticket, data, ..Header::default() };
            if connection.out.write_frame(transport, &header, &split) {
                transport.flush(lane, Urgency::Now);
                let ours = copy(transport, 0..own);
                return match transport.retract_offer(lane, ticket) {
                    true => ours.and(|| copy(transport, own..len)),
                    false => {
                        rndv.is_own_part_refused = ours == Moved::Refused;
                        Moved::Started(Awaits::SendersPart)
                    }
                };
            }
            transport.retract_offer(lane, ticket);
        }
        copy(transport, 0..len)
    }

    /// Takes up a receiver's offer, if it still stands, and gives the frame that says so.
    pub fn copy_split(&mut self, conn: ConnId, offer: &Header, split: &Split) -> Option<Header> {
        // If the operation has ended, the offer was retracted before that.
        let memory = self.core.tx.payload(conn, offer.id)?.host_iovecs(split.offset, split.len)?;
        let peer = self.transport.peer_memory(self.core.conns[conn].lane())?;
        let copied = peer.write_offered(offer.tag, &memory, &split.destination)?;
        Some(outcome_frame(kind::SPLIT_DONE, 0, offer.data as u32, copied))
    }
}

impl Core {
    pub fn on_split_done(&mut self, conn: ConnId, header: &Header) -> Checked {
        let rndv = self.rndv.awaiting(conn, header.id, Awaits::SendersPart)?;
        let is_whole = !rndv.is_own_part_refused && outcome_of(header).is_ok();
        self.stats.copies_split += u64::from(is_whole);
        let moved = if is_whole { Moved::Done(Protocol::RndvCma) } else { Moved::Refused };
        self.note_moved(header.id, moved);
        Ok(())
    }
}
