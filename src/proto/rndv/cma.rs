//! Getting the bytes of an announced message: a direct copy on both cores, or else a stream.
#![forbid(unsafe_code)]

use super::{Awaits, Landing};
use crate::error::{Error, Result};
use crate::link::api::{ChannelId, Checked, Header, PeerMemory, Transport, Urgency};
use crate::object::buffer::BuffersMut;
use crate::proto::conn::Reply;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::tx::Outbound;
use crate::proto::wire::{Location, Share, kind, outcome_frame, outcome_of};
use crate::stats::Protocol;
use crate::sys::span::{Span, Spans, cut};

/// Below this, a second system call costs more than half of the copy.
const SHARE_FROM: usize = 24 << 10;
const UNEVEN_FROM: usize = 128 << 10;
const PAGE: usize = 4 << 10;

impl<T: Transport> Engine<T> {
    pub fn fetch(&mut self, channel: ChannelId, key: u32) {
        let transfer = &mut self.core.transfers[key as usize];
        let (len, request) = (transfer.len, transfer.header.id);
        if len > 0 && matches!(transfer.location, Location::Registered(_)) {
            return self.start_rdma(channel, key);
        }
        let Landing::Receive(_, receive) = &transfer.landing else {
            return self.core.end_transfer(key, Ok(()));
        };
        if len == 0 {
            return self.core.end_transfer(key, Ok(()));
        }
        if let Location::Device(from) = &transfer.location {
            let from = from.clone();
            return self.fetch_from_device(channel, key, &from);
        }
        let (Location::Host(from), into) = (&transfer.location, &receive.buffers) else {
            return self.core.pull(key);
        };
        let (from, into) = (from.clone(), into.clone());
        // The sender gets the smaller part of a long copy, or it falls behind a stream of offers.
        let lead = if len < UNEVEN_FROM { 0 } else { len / 128 };
        let own = if len < SHARE_FROM { len } else { (len / 2 + lead).next_multiple_of(PAGE) };
        let Some(ticket) = self.offer_share(channel, (request, key), &into, own, len - own) else {
            let copied = self.copy_from_peer(channel, &from, &into, 0, len);
            return self.core.end_copy(key, copied);
        };
        let copied = self.copy_from_peer(channel, &from, &into, 0, own);
        if self.transport.retract_offer(channel, ticket) {
            let copied =
                copied.and_then(|()| self.copy_from_peer(channel, &from, &into, own, len - own));
            return self.core.end_copy(key, copied);
        }
        let transfer = &mut self.core.transfers[key as usize];
        (transfer.awaits, transfer.outcome) = (Awaits::SendersShare, copied);
    }

    fn offer_share(
        &mut self,
        channel: ChannelId,
        (id, key): (u32, u32),
        into: &BuffersMut,
        offset: usize,
        len: usize,
    ) -> Option<u64> {
        let memory = (len > 0).then(|| into.host_iovecs_mut(offset, len))??;
        let share = Share { offset, len, destination: memory.spans().iter().copied().collect() };
        let ticket = self.transport.peer_memory(channel)?.offer();
        let header =
            Header { kind: kind::SHARE, id, tag: ticket, data: key.into(), ..Header::default() };
        if !self.write_frame(channel, &header, &share.encode()) {
            self.transport.retract_offer(channel, ticket);
            return None;
        }
        self.transport.push(channel, Urgency::Now);
        Some(ticket)
    }

    fn copy_from_peer(
        &mut self,
        channel: ChannelId,
        from: &[Span],
        into: &BuffersMut,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let (peer, memory) = self
            .transport
            .peer_memory(channel)
            .zip(into.host_iovecs_mut(offset, len))
            .ok_or(Error::OPNOTSUPP)?;
        peer.read(&cut(from, offset, len).collect::<Spans>(), &memory)
    }

    /// Takes up a receiver's offer, if it still stands.
    pub fn copy_share(&mut self, channel: ChannelId, offer: &Header, share: &Share) {
        // If the operation has ended, the offer was retracted before that.
        if let Some(Outbound { work: Work::Message { data, .. }, channel: own, .. }) =
            self.core.outbound.get(offer.id as usize)
            && *own == channel
            && let Some(memory) = data.host_iovecs(share.offset, share.len)
            && let Some(peer) = self.transport.peer_memory(channel)
            && let Some(copied) = peer.write_offered(offer.tag, &memory, &share.destination)
        {
            let done = outcome_frame(kind::SHARED, 0, offer.data as u32, copied);
            self.core.connections[channel].replies.push_front(Reply::Frame(done));
        }
    }
}

impl Core {
    pub fn on_shared(&mut self, channel: ChannelId, header: &Header) -> Checked {
        let transfer = self.transfer_awaiting(channel, header.id, Awaits::SendersShare)?;
        let copied = std::mem::replace(&mut transfer.outcome, Ok(())).and(outcome_of(header));
        self.stats.copies_shared += u64::from(copied.is_ok());
        self.end_copy(header.id, copied);
        Ok(())
    }

    /// A direct copy may be refused at any moment, and a stream always works.
    fn end_copy(&mut self, key: u32, copied: Result<()>) {
        if copied.is_err() {
            return self.pull(key);
        }
        self.stats.copied_directly += 1;
        self.count_inbound(key, Protocol::RndvCma);
        self.end_transfer(key, Ok(()));
    }

    pub fn pull(&mut self, key: u32) {
        let transfer = &mut self.transfers[key as usize];
        transfer.awaits = Awaits::Stream;
        self.stats.pulled += 1;
        let header = Header {
            kind: kind::PULL,
            id: transfer.header.id,
            tag: key.into(),
            data: transfer.len as u64,
            ..Header::default()
        };
        self.connections.reply(transfer.channel, header);
    }
}
