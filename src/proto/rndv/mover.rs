//! Moving bytes between our memory and a peer's with no frame: how one side says where they lie,
//! and how the other reaches a range of them.

use std::ops::Range;
use std::os::fd::AsFd;

use super::Awaits;
use crate::error::Error;
use crate::hmem::{Dmabuf, NicAccess, Way};
use crate::link::LinkSet;
use crate::link::api::LaneId;
use crate::link::caps::LinkFlags;
use crate::link::rdma::{Rdma, Registrar};
use crate::mem::{Backing, Grant, Mover, Registration, Registrations, Sge, cache, kept};
use crate::object::buffer::{Buffers, Lent};
use crate::proto::wire::{Location, RemoteSegment, RemoteSegments};
use crate::stats::Protocol;
use crate::sys::span::{Spans, cut};

/// A segment up to this long costs less to copy than a miss in the registration cache might.
const MOST_COPIED: usize = 16 << 10;
/// A shorter transfer gains less from a second card than its registration there may cost.
const STRIPED_FROM: usize = 256 << 10;

/// What has become of a range, whichever way it was to move.
#[derive(Clone, Copy, PartialEq)]
pub enum Moved {
    Done(Protocol),
    Started(Awaits),
    /// Any mover may say so at any moment, and a stream always works.
    Refused,
    Failed(Error),
}

/// Where a local peer can copy all of `buffers` from, or to.
#[inline(always)]
pub fn locate(transport: &mut LinkSet, lane: LaneId, buffers: &Buffers) -> Location {
    let location = match buffers.host_iovecs(0, buffers.len()) {
        Some(memory) => transport
            .peer_memory(lane)
            .map(|_| Location::Host(memory.spans().iter().copied().collect())),
        None => (buffers.on_one_device().filter(|_| lane.has(LinkFlags::SAME_HOST)))
            .and_then(|(device, buffer)| device.describe(buffer))
            .map(|description| Location::Device(Box::new(description))),
    };
    location.unwrap_or(Location::Unsaid)
}

/// Fetches `range` of what a local peer has located by CMA, or starts a copy either way by IPC.
pub fn copy_range(
    transport: &mut LinkSet,
    lane: LaneId,
    ours: Lent<'_>,
    theirs: &Location,
    range: Range<usize>,
    by_cma: Protocol,
) -> Moved {
    let (start, len) = (range.start, range.len());
    match theirs {
        Location::Host(theirs) => {
            let Lent::ToWrite(to) = ours else { return Moved::Refused };
            let theirs: Spans = cut(theirs, start, len).collect();
            let copied = (transport.peer_memory(lane).zip(to.host_iovecs_mut(start, len)))
                .map(|(peer, to)| peer.read(&theirs, &to));
            if copied == Some(Ok(())) { Moved::Done(by_cma) } else { Moved::Refused }
        }
        // Only while the peer is there: once it has closed, its program may reuse the buffer.
        Location::Device(theirs) if start == 0 => {
            let way = if matches!(ours, Lent::ToRead(_)) { Way::ToPeer } else { Way::FromPeer };
            // Our own endpoints wait for the copy itself as they close.
            let holds = way == Way::ToPeer && !theirs.is_own();
            if holds {
                transport.hold_peer(lane, true);
            }
            // If the peer leaves during the call, the end of the copy will show that.
            let mut started = Ok(false);
            if let Some((device, ours)) = ours.slice(0, len).on_one_device() {
                transport.while_attached(lane, || started = device.copy_peer(ours, way, theirs));
            }
            if holds && started != Ok(true) {
                transport.hold_peer(lane, false);
            }
            match started {
                Ok(true) if holds => Moved::Started(Awaits::CopyIntoPeer),
                Ok(true) => Moved::Started(Awaits::PeerCopy),
                Ok(false) => Moved::Refused,
                Err(error) => Moved::Failed(error),
            }
        }
        _ => Moved::Refused,
    }
}

/// The registration of the region that holds one segment of `memory`.
fn kept(rdma: &dyn Registrar, memory: &Buffers, segment: Grant) -> Option<Box<dyn Registration>> {
    let card = rdma.protection()?;
    match memory.device() {
        Some(device) => device.kept(&*card, segment),
        None => kept::find(&*card, segment),
    }
}

fn cached(rdma: &dyn Registrar, segment: Grant) -> Option<Box<dyn Registration>> {
    cache::find(&*rdma.protection()?, segment)
}

/// `register` for our own card, if that takes no registration for the one transfer.
pub fn find_kept(rdma: &dyn Registrar, memory: Lent<'_>) -> Option<Registrations> {
    let is_worth_caching = |it: Grant| memory.device().is_none() && it.span().len > MOST_COPIED;
    let find =
        |it| kept(rdma, &memory, it).or_else(|| cached(rdma, is_worth_caching(it).then_some(it)?));
    memory.grants(Mover::We).map(find).collect()
}

pub fn register(rdma: &dyn Registrar, memory: Lent<'_>, mover: Mover) -> Option<Registrations> {
    let register_one =
        |grant: Grant| match memory.device().and_then(|it| it.nic_access(grant.span())) {
            None => cached(rdma, grant).or_else(|| rdma.register(grant, Backing::Host)),
            Some(NicAccess::PeerMemory) => rdma.register(grant, Backing::PeerMemory),
            Some(NicAccess::Dmabuf(Dmabuf { fd, offset })) => rdma
                .register(grant, Backing::Dmabuf(fd.as_fd(), offset))
                .or_else(|| rdma.register(grant, Backing::PeerMemory)),
            Some(NicAccess::Never) => None,
        };
    memory.grants(mover).map(|it| kept(rdma, &memory, it).or_else(|| register_one(it))).collect()
}

/// The second card, for memory that is worth it. A GPU may be far from that card, and keeps to its own.
pub fn stripe_for<'a>(
    rdma: &'a dyn Rdma,
    lane: LaneId,
    memory: Lent<'_>,
) -> Option<&'a dyn Registrar> {
    let is_worth_it = memory.len() >= STRIPED_FROM && memory.device().is_none();
    is_worth_it.then(|| rdma.stripe(lane)).flatten()
}

/// Registers memory for a peer's card, and gives its rkeys. The upper half of each is for the `second`
/// card, or 0.
pub fn expose(
    rdma: &dyn Registrar,
    second: Option<&dyn Registrar>,
    memory: Lent<'_>,
) -> Option<(RemoteSegments, Registrations)> {
    let (mut rkeys, mut registered) =
        (RemoteSegments::default(), register(rdma, memory, Mover::Peer)?);
    let striped = second.and_then(|card| register(card, memory, Mover::Peer)).unwrap_or_default();
    for (place, Sge { address, len, key }) in registered.iter().map(|it| it.remote()).enumerate() {
        let upper = striped.get(place).map_or(0, |part| u64::from(part.remote().key) << u32::BITS);
        rkeys.push(RemoteSegment { address, len, key: upper | u64::from(key) }).ok()?;
    }
    registered.extend(striped);
    Some((rkeys, registered))
}
