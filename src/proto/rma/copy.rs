//! Large writes and reads between local peers, in one copy.
//!
//! The initiator describes its memory in a `RMA_COPY` frame, and the target checks the access and
//! does the copy. If the target declines, the operation starts again in the usual way.
#![forbid(unsafe_code)]

use crate::abi::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::error::{Error, Result};
use crate::hmem::Visit;
use crate::link::api::{Checked, Header, LaneId, Transport, Violation};
use crate::object::buffer::{Buffers, BuffersMut, Lent};
use crate::proto::conn::{Connection, Reply};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::rndv::ipc;
use crate::proto::tx::Stage;
use crate::proto::wire::{Location, RemoteSegments, Rts, flag, kind, outcome_frame, outcome_of};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

/// The outcome of an offer that the target does not take up.
const DECLINED: Error = Error::AGAIN;

/// A peer's offer of a write or a read.
pub struct Offer {
    header: Header,
    target: RemoteSegments,
    theirs: Location,
}

/// Writes the offer, and says whether the lane had room; `None` if there is none to make. The
/// operation stays first in its queue, so that nothing overtakes it if it is declined.
#[inline(never)]
pub fn offer(
    (transport, connection): (&mut impl Transport, &mut Connection),
    lane: LaneId,
    header: &Header,
    work: &Work,
) -> Option<bool> {
    // It would overtake a read that the target is still streaming.
    let (buffers, remote) = work.as_rma().filter(|_| connection.streamed_reads == 0)?;
    let way = if matches!(work, Work::Read { .. }) { flag::RESULT } else { 0 };
    let rts = Rts { len: buffers.len(), location: locate(transport, lane, buffers)? };
    let (target, ours) = (remote.encode(), rts.encode());
    let len = target.len() + ours.len();
    let header =
        Header { kind: kind::RMA_COPY, flags: header.flags & flag::HAS_DATA | way, ..*header };
    let fill = |to: &mut [u8]| {
        to[..target.len()].copy_from_slice(&target);
        to[target.len()..].copy_from_slice(&ours);
        Ok(())
    };
    let is_written = transport.write(lane, &header, len, fill) == Ok(true);
    if is_written {
        connection.traffic.note(len);
        connection.under_way += 1;
        connection.streamed_reads += usize::from(work.is_streamed_read());
    }
    Some(is_written)
}

/// False if the data has to go the usual way.
fn copy_peer(
    (transport, lane): (&mut impl Transport, LaneId),
    ours: Lent<'_>,
    theirs: &Location,
) -> Result<bool> {
    match theirs {
        Location::Device(theirs) => ipc::copy_peer((transport, lane), ours, theirs),
        Location::Host(theirs) => {
            let copied = transport.peer_memory(lane).and_then(|peer| match ours {
                Lent::ToRead(from) => {
                    Some(peer.write_to(&from.host_iovecs(0, from.len())?, theirs))
                }
                Lent::ToWrite(to) => Some(peer.read(theirs, &to.host_iovecs_mut(0, to.len())?)),
            });
            Ok(copied == Some(Ok(())))
        }
        _ => Ok(false),
    }
}

/// Where a local peer can copy all of `buffers` from, or to.
pub fn locate(transport: &mut impl Transport, lane: LaneId, buffers: &Buffers) -> Option<Location> {
    match buffers.host_iovecs(0, buffers.len()) {
        Some(memory) => transport
            .peer_memory(lane)
            .map(|_| Location::Host(memory.spans().iter().copied().collect())),
        None => ipc::location(lane, buffers),
    }
}

impl<T: Transport> Engine<T> {
    /// Does the copy that a peer offers, or declines: the usual way then reports any refusal.
    pub fn take_offer(&mut self, lane: LaneId, Offer { header, target, theirs }: &Offer) {
        let (core, is_read) = (&mut self.core, header.flags & flag::RESULT != 0);
        let rights = if is_read { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        let copy = |_: &_, ours: BuffersMut| {
            let ours = if is_read { Lent::ToRead(&ours) } else { Lent::ToWrite(&ours) };
            copy_peer((&mut self.transport, lane), ours, theirs)
        };
        let (at, via) = (target.as_slice()[0], (&core.scope, &Visit::default()));
        let outcome =
            match core.domain.regions().access(at.key, at.address, at.len, rights, via, copy) {
                Ok(Ok(false)) | Err(_) => Err(DECLINED),
                Ok(copied) => copied.map(drop),
            };
        let is_device = matches!(theirs, Location::Device(_));
        let protocol = if is_device { Protocol::RmaIpc } else { Protocol::RmaCma };
        match outcome {
            Ok(()) if is_read => core.note_remote_read(lane, header, protocol, at.len),
            Ok(()) => {
                core.connections[lane].counts.add(protocol, Way::Received, at.len);
                core.note_remote_write(lane, header, target);
            }
            Err(_) => {}
        }
        core.connections.reply(lane, outcome_frame(kind::RMA_COPY_DONE, 0, header.id, outcome));
    }
}

impl Core {
    pub fn on_rma_copy(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.check_context(header)?;
        let (target, rest) = RemoteSegments::decode(header, payload)?;
        let Rts { len, location: theirs } = Rts::decode(rest)?;
        if target.as_slice().len() != 1 || target.len() != len {
            return Err(Violation("a malformed offer"));
        }
        let offer = Offer { header: *header, target, theirs };
        self.connections.schedule(lane).replies.push_back(Reply::RmaCopy(Box::new(offer)));
        Ok(())
    }

    pub fn on_rma_copy_done(&mut self, lane: LaneId, header: &Header) -> Checked {
        let (connection, id) = (self.connections.schedule(lane), header.id);
        let first = connection.requests.front().filter(|&&first| first == id);
        let operation = first.map(|_| &mut self.tx_ops[id as usize]);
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
        let outcome = outcome.map_err(|error| self.blame(lane, error, "its device copy failed"));
        self.end_tx_op(id, outcome);
        Ok(())
    }
}
