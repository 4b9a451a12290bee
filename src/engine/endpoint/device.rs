//! Transfers that go from device to device between local peers.
//!
//! The side that has the data, or wants it, describes its memory and the other side copies. A
//! message does so in its announcement. A write or a read is first offered in a `DIRECT` frame,
//! and starts again in the usual way if the target declines.
#![forbid(unsafe_code)]

use super::connection::{Connection, Reply};
use super::outbound::Stage;
use super::port::Counted;
use super::protocol::{Location, RemoteSegments, flag, kind, outcome_frame, outcome_of};
use super::request::Work;
use super::state::{Core, Engine};
use super::transfer::Landing;
use crate::abi::{FI_INJECT, FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::engine::buffer::Buffers;
use crate::error::{Error, Result};
use crate::hmem::{Description, Visit, Way};
use crate::link::transport::{ChannelId, Checked, Header, LinkKind, Transport, Violation};

/// Above this, a copy between devices is worth the round trip that arranging it costs.
const THROUGH_HOST_LIMIT: usize = 16 << 10;
/// The outcome of an offer that the target does not take up.
const DECLINED: Error = Error::AGAIN;

/// A peer's offer of a write or a read.
pub struct Offer {
    header: Header,
    target: RemoteSegments,
    theirs: Description,
}

/// Whether the peer should be asked to copy to or from these buffers itself.
#[inline]
pub fn prefers_peer_copy(channel: ChannelId, buffers: &Buffers) -> bool {
    buffers.device().is_some_and(|device| {
        channel.link() == LinkKind::Shm
            && (buffers.len() > THROUGH_HOST_LIMIT || device.scope().requires_p2p())
    })
}

fn describe(channel: ChannelId, buffers: &Buffers) -> Option<Description> {
    let (device, buffer) = buffers.on_one_device().filter(|_| channel.link() == LinkKind::Shm)?;
    device.describe(buffer)
}

/// Where a local receiver can copy a message in device memory from.
pub fn location(channel: ChannelId, data: &Buffers) -> Option<Location> {
    describe(channel, data).map(Box::new).map(Location::Device)
}

/// False if the data has to cross the host. Only a local peer may name memory, and only while it
/// is there: once it has closed, its program may use the buffer for anything.
fn copy_peer(
    (transport, channel): (&mut impl Transport, ChannelId),
    ours: &Buffers,
    way: Way,
    theirs: &Description,
) -> Result<bool> {
    let Some((device, ours)) = ours.on_one_device() else { return Ok(false) };
    transport.while_attached(channel, || device.copy_peer(ours, way, theirs)).unwrap_or(Ok(false))
}

/// Whether a write or a read should first be offered.
#[inline]
pub fn is_worth_offering(channel: ChannelId, work: &Work, flags: u64) -> bool {
    matches!(work, Work::Write { data: buffers, remote } | Work::Read { into: buffers, remote }
        if prefers_peer_copy(channel, buffers) && remote.as_slice().len() == 1 && flags & FI_INJECT == 0)
}

/// Writes the offer, and says whether the channel had room; `None` if there is none to make. The
/// operation stays first in its queue, so that nothing overtakes it if it is declined.
#[cold]
pub fn offer(
    (transport, connection): (&mut impl Transport, &mut Connection),
    channel: ChannelId,
    header: &Header,
    work: &Work,
) -> Option<bool> {
    let (buffers, remote, way) = match work {
        // It would overtake a read that the target is still streaming.
        _ if connection.streamed_reads > 0 => return None,
        Work::Write { data, remote } => (data, remote, 0),
        Work::Read { into, remote } => (into, remote, flag::RESULT),
        _ => return None,
    };
    let payload = [&remote.encode()[..], &describe(channel, buffers)?.encode()].concat();
    let header =
        Header { kind: kind::DIRECT, flags: header.flags & flag::HAS_DATA | way, ..*header };
    let fill = |to: &mut [u8]| {
        to.copy_from_slice(&payload);
        Ok(())
    };
    let is_written = transport.write(channel, &header, payload.len(), fill) == Ok(true);
    if is_written {
        connection.traffic.note(payload.len());
        connection.under_way += 1;
        connection.streamed_reads += usize::from(work.is_streamed_read());
    }
    Some(is_written)
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub fn fetch_from_device(&mut self, channel: ChannelId, key: u32, from: &Description) {
        let transfer = &mut self.core.transfers[key as usize];
        let Landing::Receive(_, receive) = &transfer.landing else { return self.core.pull(key) };
        let into = receive.buffers.slice(0, transfer.len);
        match copy_peer((&mut self.transport, channel), &into, Way::FromPeer, from) {
            Ok(false) => return self.core.pull(key),
            copied => transfer.outcome = copied.map(drop),
        }
        self.core.stats.copied_directly += 1;
        self.core.end_transfer(key, Ok(()));
    }

    /// Does the copy that a peer offers, or declines: the usual way then reports any refusal.
    #[cold]
    pub fn take_offer(&mut self, channel: ChannelId, Offer { header, target, theirs }: &Offer) {
        let (core, is_read) = (&mut self.core, header.flags & flag::RESULT != 0);
        let (rights, way) =
            if is_read { (FI_REMOTE_READ, Way::ToPeer) } else { (FI_REMOTE_WRITE, Way::FromPeer) };
        let copy = |_: &_, ours| copy_peer((&mut self.transport, channel), &ours, way, theirs);
        let (at, via) = (target.as_slice()[0], (&core.scope, &Visit::default()));
        let outcome =
            match core.domain.regions().access(at.key, at.address, at.len, rights, via, copy) {
                Ok(Ok(false)) | Err(_) => Err(DECLINED),
                Ok(copied) => copied.map(drop),
            };
        match outcome {
            Ok(()) if is_read => {
                core.receive_ports[usize::from(header.context)].port.count(Counted::Read, at.len);
            }
            Ok(()) => core.note_remote_write(channel, header, target),
            Err(_) => {}
        }
        core.connections.reply(channel, outcome_frame(kind::DIRECT_DONE, 0, header.id, outcome));
    }
}

impl Core {
    pub fn on_direct(&mut self, channel: ChannelId, header: &Header, payload: &[u8]) -> Checked {
        self.check_context(header)?;
        let (target, rest) = RemoteSegments::decode(header, payload)?;
        let theirs = Description::decode(rest).filter(|_| target.as_slice().len() == 1);
        let offer = Offer {
            header: *header,
            target,
            theirs: theirs.ok_or(Violation("a malformed offer"))?,
        };
        self.connections.schedule(channel).replies.push_back(Reply::Direct(Box::new(offer)));
        Ok(())
    }

    pub fn on_direct_done(&mut self, channel: ChannelId, header: &Header) -> Checked {
        let (connection, id) = (self.connections.schedule(channel), header.id);
        let first = connection.requests.front().filter(|&&first| first == id);
        let operation = first.map(|_| &mut self.outbound[id as usize]);
        let operation = operation.filter(|operation| operation.stage == Stage::Offered);
        let operation = operation.ok_or(Violation("an answer to nothing that we offered"))?;
        let outcome = outcome_of(header);
        if outcome == Err(DECLINED) {
            operation.stage = Stage::Queued;
            operation.header.flags &= !flag::OFFER;
            connection.under_way -= 1;
            connection.streamed_reads -= usize::from(operation.work.is_streamed_read());
            return Ok(());
        }
        connection.requests.pop_front();
        let is_read = matches!(operation.work, Work::Read { .. });
        *(if is_read { &mut self.stats.reads } else { &mut self.stats.writes }) += 1;
        let outcome = outcome.map_err(|error| self.blame(channel, error, "its device copy failed"));
        self.end_outbound(id, outcome);
        Ok(())
    }
}
