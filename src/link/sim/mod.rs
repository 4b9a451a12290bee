//! A link made of byte queues, for the simulation and the fuzzer. It frames as tcp does, and each
//! lane's `Medium` may add direct copies or a card.

mod card;
mod lane;
mod network;
mod passive;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use slab::Slab;

use self::lane::Lane;
use self::network::{Cable, Pipe};
pub use self::network::{Copies, Medium, Network, Weather};
use super::api::{
    FRAME_LIMIT, Fill, Header, Identity, LaneError, LaneId, NoRoom, PeerMemory, Shard, Sink,
    Source, Urgency,
};
use super::caps::{Bounds, Costs, LinkCaps, LinkFlags, LinkKind};
use super::contract::{Connected, Event, Link, Opening};
use super::passive::PassiveTarget;
use super::rdma::Rdma;
use crate::address::Address;
use crate::error::{Error, Result};

const fn caps(flags: LinkFlags, eager: usize, rma_am: usize) -> LinkCaps {
    LinkCaps::new("sim", flags, Costs::NONE, Bounds { whole: 0, eager, rma_am })
}

const LOCAL: LinkFlags = LinkFlags::SAME_HOST.union(LinkFlags::DURABLE_OVERFLOW);
/// By `Medium`, which is a lane's index modulo their number. The simulation's transfers are short.
const MEDIA: &[LinkCaps; 3] = &[
    caps(LinkFlags::COALESCES.union(LinkFlags::OPENS_LATE), 256 << 10, usize::MAX),
    caps(LOCAL.union(LinkFlags::CMA), 12 << 10, usize::MAX),
    caps(LinkFlags::RDMA, 12 << 10, 12 << 10),
];

pub struct Sim {
    network: Arc<Network>,
    identity: Identity,
    lanes: Slab<Lane>,
    /// How many of the network's cables it has looked at for callers.
    cables_seen: usize,
}

impl Sim {
    /// On this thread's network, if it has one.
    pub fn listen(address: Address) -> Option<Self> {
        let network = Network::current()?;
        let identity = Identity { address, incarnation: network.endpoints.lock().len() as u64 + 1 };
        network.endpoints.lock().push((identity.clone(), true));
        Some(Self { network, identity, lanes: Slab::new(), cables_seen: 0 })
    }

    fn lane(&self, index: usize) -> &Lane {
        &self.lanes[index / MEDIA.len()]
    }

    fn lane_mut(&mut self, index: usize) -> &mut Lane {
        &mut self.lanes[index / MEDIA.len()]
    }

    fn add(&mut self, cable: Arc<Cable>, side: usize) -> LaneId {
        let index = self.lanes.vacant_key() * MEDIA.len() + cable.medium as usize;
        let id = LaneId::new(LinkKind::Sim, index);
        self.lanes.insert(Lane::new(id, self.network.clone(), cable, side));
        id
    }

    fn accept(&mut self) -> Option<LaneId> {
        loop {
            let cable = self.network.cables.lock().get(self.cables_seen)?.clone();
            self.cables_seen += 1;
            if cable.ends[1] == self.identity {
                return Some(self.add(cable, 1));
            }
        }
    }

    fn serve(&mut self, key: usize, sink: &mut impl Sink) -> bool {
        let Some(lane) = self.lanes.get_mut(key) else { return false };
        lane.serve(sink).unwrap_or_else(|fault| {
            self.remove(key, fault, sink);
            true
        })
    }

    fn remove(&mut self, key: usize, fault: LaneError, sink: &mut impl Sink) {
        let id = self.lanes.remove(key).id;
        sink.closed(id, fault);
    }

    /// Sends bytes that need not be a frame.
    pub fn send_raw(&mut self, lane: LaneId, bytes: &[u8]) {
        self.lane(lane.index()).outgoing().bytes.extend_from_slice(bytes);
        self.flush(lane.index(), Urgency::Now);
    }

    /// Returns its lane to `to`.
    pub fn call(&mut self, to: &Address) -> Connected {
        let medium = (self.network.medium_between)(&self.identity.address, to);
        let is_it = |(it, listens): &&(Identity, bool)| *listens && it.address == *to;
        let peer = self.network.endpoints.lock().iter().find(is_it).map(|it| it.0.clone());
        let refusal = peer.is_none().then(|| LaneError::new(Error::CONNREFUSED, "nobody listens"));
        if let Some(refusal) = refusal.clone().filter(|_| medium == Medium::Local) {
            return Err(refusal);
        }
        let peer = peer.unwrap_or(Identity { address: to.clone(), incarnation: 0 });
        let pipes = [Pipe::default(), Pipe { end: refusal, ..Pipe::default() }].map(Mutex::new);
        let cable = Arc::new(Cable { ends: [self.identity.clone(), peer], pipes, medium });
        self.network.cables.lock().push(cable.clone());
        Ok(self.add(cable, 0))
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        while self.accept().is_some() {}
        self.network.endpoints.lock()[self.identity.incarnation as usize - 1].1 = false;
    }
}

impl Link for Sim {
    const CAPS: &'static LinkCaps = &MEDIA[0];

    /// It replaces the random incarnation, on which a history would depend.
    fn open(Opening { identity, choice, .. }: Opening<'_>) -> Result<Option<Self>> {
        Ok(Self::listen(identity.address.clone()).inspect(|link| {
            *identity = link.identity.clone();
            let directory = choice.directory.clone().map(|it| (identity.incarnation, it));
            link.network.directories.lock().extend(directory);
        }))
    }

    fn connect(&mut self, to: &Address, _: Shard) -> Option<Connected> {
        Some(self.call(to))
    }

    fn close(self, _deadline: Instant, _unfinished: &[LaneId]) {}

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let before = self.cables_seen;
        self.look_for_callers(sink);
        let has_accepted = self.cables_seen != before;
        (0..self.lanes.capacity()).filter(|&key| self.serve(key, sink)).count() > 0 || has_accepted
    }

    fn on_event(&mut self, _event: Event, _sink: &mut impl Sink) -> bool {
        unreachable!("it has no descriptors")
    }

    fn look_for_callers(&mut self, sink: &mut impl Sink) {
        while let Some(id) = self.accept() {
            self.lane(id.index()).cable.pipes.iter().for_each(|it| it.lock().is_answered = true);
            self.serve(id.index() / MEDIA.len(), sink);
        }
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        while self.lane_mut(index).deliver(usize::MAX, sink) == Ok(true) {}
        self.remove(index / MEDIA.len(), fault, sink);
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = self.lane_mut(index);
        match lane.parser.resume(|header, payload| passive::deliver(sink, lane.id, header, payload))
        {
            Ok(()) => lane.incoming().is_held = false,
            Err(NoRoom) => {}
            Err(violation) => self.abort(index, violation.into(), sink),
        }
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        while self.serve(index / MEDIA.len(), sink) {}
    }

    fn write(&mut self, lane: usize, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        assert!(len <= FRAME_LIMIT);
        self.lane(lane).append(header, len, fill)
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        let len = len.min(self.network.weather().piece_size);
        let written = self.lane(index).append(header, len, |to| source.read_at(offset, to))?;
        Ok(if written { len } else { 0 })
    }

    fn flush(&mut self, index: usize, _urgency: Urgency) {
        let mut pipe = self.lane(index).outgoing();
        if pipe.end.is_none() {
            pipe.pushed = pipe.bytes.len();
        }
    }

    fn flags(index: usize) -> LinkFlags {
        MEDIA[index % MEDIA.len()].flags
    }

    fn caps(&mut self, index: usize) -> &'static LinkCaps {
        &MEDIA[index % MEDIA.len()]
    }

    fn takes_head(&mut self, index: usize, _len: usize) -> bool {
        self.lane(index).cable.medium != Medium::Local
    }

    fn rdma(&self, index: usize) -> Option<&dyn Rdma> {
        let lane = self.lane(index);
        (lane.cable.medium == Medium::Rdma && lane.is_open).then_some(self)
    }

    fn peer_memory(&mut self, index: usize) -> Option<&mut dyn PeerMemory> {
        let lane = self.lane_mut(index);
        (lane.cable.medium == Medium::Local).then_some(lane)
    }

    fn while_attached<R>(&mut self, index: usize, copy: impl FnOnce() -> R) -> Option<R> {
        let lane = self.lane(index);
        (lane.cable.medium == Medium::Local && !lane.incoming().has_writer_left).then(copy)
    }

    fn passive_target(&mut self, index: usize) -> Option<&mut dyn PassiveTarget> {
        let lane = self.lane_mut(index);
        (lane.cable.medium == Medium::Local).then_some(lane)
    }
}
