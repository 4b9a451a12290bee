//! Getting the bytes of a rendezvous: a direct copy on both cores, or else a stream.
#![forbid(unsafe_code)]

use super::{Awaits, Destination};
use crate::error::{Error, Result};
use crate::link::api::{Checked, Header, LaneId, Transport, Urgency};
use crate::object::buffer::BuffersMut;
use crate::proto::conn::Reply;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::tx::TxOp;
use crate::proto::wire::{Location, Split, kind, outcome_frame, outcome_of};
use crate::stats::Protocol;
use crate::sys::span::{Span, Spans, cut};

/// Below this, a second system call costs more than half of the copy.
const SPLIT_FROM: usize = 24 << 10;
const UNEVEN_FROM: usize = 128 << 10;
const PAGE: usize = 4 << 10;

impl<T: Transport> Engine<T> {
    pub fn move_rndv(&mut self, lane: LaneId, key: u32) {
        let rndv = &mut self.core.rndv_ops[key as usize];
        let (len, request) = (rndv.len, rndv.header.id);
        if len > 0 && matches!(rndv.location, Location::Registered(_)) {
            return self.start_rdma(lane, key);
        }
        let Destination::Receive(_, receive) = &rndv.landing else {
            return self.core.end_rndv(key, Ok(()));
        };
        if len == 0 {
            return self.core.end_rndv(key, Ok(()));
        }
        if let Location::Device(from) = &rndv.location {
            let from = from.clone();
            return self.move_by_ipc(lane, key, &from);
        }
        let (Location::Host(from), into) = (&rndv.location, &receive.buffers) else {
            return self.core.send_cts(key);
        };
        let (from, into) = (from.clone(), into.clone());
        // The sender gets the smaller part of a long copy, or it falls behind a stream of offers.
        let lead = if len < UNEVEN_FROM { 0 } else { len / 128 };
        let own = if len < SPLIT_FROM { len } else { (len / 2 + lead).next_multiple_of(PAGE) };
        let Some(ticket) = self.offer_split(lane, (request, key), &into, own, len - own) else {
            let copied = self.copy_from_peer(lane, &from, &into, 0, len);
            return self.core.end_copy(key, copied);
        };
        let copied = self.copy_from_peer(lane, &from, &into, 0, own);
        if self.transport.retract_offer(lane, ticket) {
            let copied =
                copied.and_then(|()| self.copy_from_peer(lane, &from, &into, own, len - own));
            return self.core.end_copy(key, copied);
        }
        let rndv = &mut self.core.rndv_ops[key as usize];
        (rndv.awaits, rndv.outcome) = (Awaits::SendersPart, copied);
    }

    fn offer_split(
        &mut self,
        lane: LaneId,
        (id, key): (u32, u32),
        into: &BuffersMut,
        offset: usize,
        len: usize,
    ) -> Option<u64> {
        let memory = (len > 0).then(|| into.host_iovecs_mut(offset, len))??;
        let split = Split { offset, len, destination: memory.spans().iter().copied().collect() };
        let ticket = self.transport.peer_memory(lane)?.offer();
        let header =
            Header { kind: kind::SPLIT, id, tag: ticket, data: key.into(), ..Header::default() };
        if !self.write_frame(lane, &header, &split.encode()) {
            self.transport.retract_offer(lane, ticket);
            return None;
        }
        self.transport.flush(lane, Urgency::Now);
        Some(ticket)
    }

    fn copy_from_peer(
        &mut self,
        lane: LaneId,
        from: &[Span],
        into: &BuffersMut,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let (peer, memory) = self
            .transport
            .peer_memory(lane)
            .zip(into.host_iovecs_mut(offset, len))
            .ok_or(Error::OPNOTSUPP)?;
        peer.read(&cut(from, offset, len).collect::<Spans>(), &memory)
    }

    /// Takes up a receiver's offer, if it still stands.
    pub fn copy_split(&mut self, lane: LaneId, offer: &Header, split: &Split) {
        // If the operation has ended, the offer was retracted before that.
        if let Some(TxOp { work: Work::Message { data, .. }, lane: own, .. }) =
            self.core.tx_ops.get(offer.id as usize)
            && *own == lane
            && let Some(memory) = data.host_iovecs(split.offset, split.len)
            && let Some(peer) = self.transport.peer_memory(lane)
            && let Some(copied) = peer.write_offered(offer.tag, &memory, &split.destination)
        {
            let done = outcome_frame(kind::SPLIT_DONE, 0, offer.data as u32, copied);
            self.core.connections[lane].replies.push_front(Reply::Frame(done));
        }
    }
}

impl Core {
    pub fn on_split_done(&mut self, lane: LaneId, header: &Header) -> Checked {
        let rndv = self.rndv_awaiting(lane, header.id, Awaits::SendersPart)?;
        let copied = std::mem::replace(&mut rndv.outcome, Ok(())).and(outcome_of(header));
        self.stats.copies_split += u64::from(copied.is_ok());
        self.end_copy(header.id, copied);
        Ok(())
    }

    /// A direct copy may be refused at any moment, and a stream always works.
    fn end_copy(&mut self, key: u32, copied: Result<()>) {
        if copied.is_err() {
            return self.send_cts(key);
        }
        self.stats.copied_directly += 1;
        self.count_inbound(key, Protocol::RndvCma);
        self.end_rndv(key, Ok(()));
    }

    pub fn send_cts(&mut self, key: u32) {
        let rndv = &mut self.rndv_ops[key as usize];
        rndv.awaits = Awaits::Stream;
        self.stats.pulled += 1;
        let header = Header {
            kind: kind::CTS,
            id: rndv.header.id,
            tag: key.into(),
            data: rndv.len as u64,
            ..Header::default()
        };
        self.connections.reply(rndv.lane, header);
    }
}
