//! The endpoints that this one has dealt with, by address and by `fi_addr_t`.
//!
//! Messages are matched by peer, not by `fi_addr_t`, so a sender may be inserted into the address
//! vector after its message has come. Nothing but four bytes exists for an address until it is used.
//! Each shard of a scalable endpoint is a peer to connect to, and its first stands for them all.

use std::ops::{Index, IndexMut};
use std::time::Instant;

use hashbrown::HashMap;
use slab::Slab;

use super::ConnId;
use super::routes::{RecentRoutes, Route};
use crate::abi::{FI_ADDR_NOTAVAIL, FI_ADDR_UNSPEC, FI_SOURCE};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::{LaneError, Shard};
use crate::object::Held;
use crate::object::av::AddressVector;
use crate::proto::matching::ANY_SOURCE;
use crate::proto::sharding::Sharding;
use crate::stats::Way;

pub type PeerId = u32;
const NO_PEER: PeerId = PeerId::MAX;
const FEW_PEERS: usize = 64;

pub struct Peer {
    pub(super) shard: Shard,
    /// The first shard of its endpoint, which alone says whether that is lost or routed, and its names.
    pub(super) first: PeerId,
    /// In a first shard: the others that have been dealt with.
    further: Vec<PeerId>,
    /// The one connection that carries our requests, which keeps them in order.
    pub(super) conn: Option<ConnId>,
    /// It vanished without closing, and has not been heard from since.
    pub(super) is_lost: bool,
    /// A connection to one of its shards has broken, while another was left to tell more.
    pub(super) is_suspect: bool,
    /// Two sides that connect to each other at the same moment have two.
    pub(super) conns: Vec<ConnId>,
    pub(super) address: Address,
    /// The address that it states, until the program has chosen between that and `address`.
    alias: Option<Address>,
    /// The program has used its `fi_addr_t`, and has not removed it.
    pub(super) is_routed: bool,
    /// That of its latest connection. With none, a refusal may mean that it is yet to start.
    pub(super) incarnation: Option<u64>,
    /// Since when connects have failed.
    pub(super) absent_since: Option<Instant>,
    /// What the next operation fails with: a loss, or a failed connect that an inject was waiting for.
    pub(super) unreported: Option<Box<LaneError>>,
    /// The program's bytes on its connections that have ended, by `Way`.
    pub(super) ended_bytes: [u64; 2],
    /// What `FI_SOURCE` reports, and the generation of the address vector that said so.
    source: Option<(u64, u64)>,
}

impl Peer {
    fn new(address: Address, shard: Shard, first: PeerId) -> Self {
        Self {
            shard,
            first,
            further: Vec::new(),
            conn: None,
            is_lost: false,
            is_suspect: false,
            conns: Vec::new(),
            address,
            alias: None,
            is_routed: false,
            incarnation: None,
            absent_since: None,
            unreported: None,
            ended_bytes: [0; 2],
            source: None,
        }
    }

    pub fn shard(&self) -> Shard {
        self.shard
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The connection that its next request takes, unless that must fail or make one.
    #[inline(always)]
    pub fn ready_conn(&self) -> Option<ConnId> {
        self.conn.filter(|_| self.unreported.is_none())
    }

    pub fn conn(&self) -> Option<ConnId> {
        self.conn
    }

    pub fn conns(&self) -> &[ConnId] {
        &self.conns
    }

    pub fn ended_bytes(&self, way: Way) -> u64 {
        self.ended_bytes[way as usize]
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }
}

#[derive(Default)]
pub struct Peers {
    /// Cleared by whatever changes a route or a peer.
    recent: RecentRoutes,
    routes: Vec<PeerId>,
    peers: Slab<Peer>,
    /// The bits of a `fi_addr_t` that name a receive context.
    context_mask: u64,
    /// Those that are ignored in finding the peer: the same, or all on a connected endpoint.
    ignored_bits: u64,
    sharding: Sharding,
    by_address: HashMap<Address, PeerId>,
    by_alias: HashMap<Address, Vec<PeerId>>,
    vector: Option<Held<AddressVector>>,
    kept_last_time: usize,
}

impl Peers {
    pub fn vector(&self) -> Option<&Held<AddressVector>> {
        self.vector.as_ref()
    }

    pub fn set_vector(&mut self, vector: Option<Held<AddressVector>>, sharding: Sharding) {
        let bits = vector.as_ref().map_or(0, |vector| vector.rx_ctx_bits());
        self.context_mask = !u64::MAX.unbounded_shr(bits);
        self.ignored_bits = self.context_mask;
        self.routes.clear();
        self.recent.clear();
        (self.vector, self.sharding) = (vector, sharding);
    }

    /// Has every address name the peer given to `connect`.
    pub fn ignore_addresses(&mut self) {
        self.ignored_bits = u64::MAX;
        self.recent.clear();
    }

    pub fn connect(&mut self, id: PeerId) {
        self.routes = vec![id];
        self.recent.clear();
    }

    /// The receive context that an address names.
    #[inline(always)]
    pub fn context_of(&self, fi_addr: u64) -> u16 {
        match fi_addr & self.context_mask {
            0 => 0,
            bits => (bits >> self.context_mask.trailing_zeros()).min(u16::MAX.into()) as u16,
        }
    }

    /// The peer at an address that has been used before.
    #[inline(always)]
    pub fn known(&self, fi_addr: u64) -> Option<(PeerId, &Peer)> {
        let id = *self.routes.get((fi_addr & !self.ignored_bits) as usize)?;
        Some((id, self.peers.get(id as usize)?))
    }

    /// The route of an address that has been used before, unless its peer is lost or has failed.
    #[inline(always)]
    pub fn route(&mut self, fi_addr: u64) -> Option<Route> {
        self.recent_route(fi_addr).or_else(|| self.find_route(fi_addr))
    }

    /// `route`, if that has found it lately.
    #[inline(always)]
    pub fn recent_route(&self, fi_addr: u64) -> Option<Route> {
        self.recent.get(fi_addr)
    }

    #[inline(never)]
    fn find_route(&mut self, fi_addr: u64) -> Option<Route> {
        let context = self.context_of(fi_addr);
        let (peer, conn) = match self.known(fi_addr) {
            Some((id, peer)) if !peer.is_lost => {
                match self.find_shard(id, self.sharding.shard_of(context)).map(|it| &self[it]) {
                    Some(target) if target.unreported.is_some() => return None,
                    target => (id, target.and_then(Peer::conn)),
                }
            }
            _ if fi_addr == FI_ADDR_UNSPEC => (ANY_SOURCE, None),
            _ => return None,
        };
        let route = Route { peer, conn: conn.unwrap_or(ConnId::NONE), context };
        self.recent.insert(fi_addr, route);
        Some(route)
    }

    #[inline(always)]
    pub fn resolve(&mut self, fi_addr: u64) -> Result<PeerId> {
        match self.known(fi_addr) {
            Some((id, _)) => Ok(id),
            None => self.add_route(fi_addr & !self.context_mask),
        }
    }

    /// `resolve`, to the shard that has the receive context.
    #[inline(always)]
    pub fn resolve_target(&mut self, fi_addr: u64) -> Result<PeerId> {
        let first = self.resolve(fi_addr)?;
        Ok(match self.context_of(fi_addr) {
            0 => first,
            context => self.shard_of(first, self.sharding.shard_of(context)),
        })
    }

    #[cold]
    fn add_route(&mut self, index: u64) -> Result<PeerId> {
        let missing = if self.ignored_bits == u64::MAX { Error::NOTCONN } else { Error::NOAV };
        let vector = self.vector.as_ref().ok_or(missing)?;
        let address = vector.address(index).ok_or(Error::INVAL)?;
        let is_shared = vector.shared().is_some();
        self.adopt_alias(&address);
        let (id, index) = (self.at(&address), index as usize);
        self.peers[id as usize].is_routed = true;
        // Another process could give the index to someone else, and no watcher would hear of it.
        if is_shared {
            return Ok(id);
        }
        if index >= self.routes.len() {
            self.routes.resize(index + 1, NO_PEER);
        }
        self.routes[index] = id;
        Ok(id)
    }

    pub fn remove_route(&mut self, fi_addr: u64) {
        if let Some(route) = self.routes.get_mut(fi_addr as usize) {
            let peer = self.peers.get_mut(std::mem::replace(route, NO_PEER) as usize);
            peer.into_iter().for_each(|peer| peer.is_routed = false);
            self.recent.clear();
        }
    }

    pub fn find(&self, address: &Address) -> Option<PeerId> {
        self.by_address.get(address).copied()
    }

    /// `at`, for a caller that the program may know by `alias` instead.
    pub fn at_either(&mut self, address: &Address, alias: Option<Address>) -> PeerId {
        let id = self.at(address);
        let peer = &mut self.peers[id as usize];
        if let Some(alias) = alias.filter(|it| peer.alias.as_ref() != Some(it)) {
            self.by_alias.entry(peer.alias.insert(alias).clone()).or_default().push(id);
        }
        id
    }

    /// Has the one caller that states `address` go by it, if no other peer does.
    fn adopt_alias(&mut self, address: &Address) {
        let is_claimant = |&&id: &&PeerId| {
            let peer = &self.peers[id as usize];
            peer.alias.as_ref() == Some(address) && !peer.is_routed
        };
        let mut claimants = self.by_alias.get(address).into_iter().flatten().filter(is_claimant);
        let (Some(&id), None) = (claimants.next(), claimants.next()) else { return };
        let is_in_use = |it: PeerId| self[it].is_routed || self.all_conns(it).next().is_some();
        if self.find(address).is_some_and(is_in_use) {
            return;
        }
        let peer = &mut self.peers[id as usize];
        self.by_address.remove(&std::mem::replace(&mut peer.address, address.clone()));
        self.by_address.insert(address.clone(), id);
        (peer.alias, peer.source) = (None, None);
        for further in peer.further.clone() {
            self[further].address = address.clone();
        }
    }

    /// The peer with this address, which is added if it is new.
    pub fn at(&mut self, address: &Address) -> PeerId {
        *self.by_address.entry(address.clone()).or_insert_with(|| {
            let id = self.peers.vacant_key() as PeerId;
            self.peers.insert(Peer::new(address.clone(), 0, id));
            id
        })
    }

    /// A first shard and its further ones.
    pub(super) fn shards(&self, first: PeerId) -> impl Iterator<Item = PeerId> {
        [first].into_iter().chain(self[first].further.iter().copied())
    }

    /// The connections to all of them.
    pub(super) fn all_conns(&self, first: PeerId) -> impl Iterator<Item = ConnId> {
        self.shards(first).flat_map(|id| self[id].conns.iter().copied())
    }

    fn find_shard(&self, first: PeerId, shard: Shard) -> Option<PeerId> {
        self.shards(first).find(|&id| self[id].shard == shard)
    }

    /// It is added if it is new.
    #[inline(never)]
    pub(super) fn shard_of(&mut self, first: PeerId, shard: Shard) -> PeerId {
        self.find_shard(first, shard).unwrap_or_else(|| {
            let id =
                self.peers.insert(Peer::new(self[first].address.clone(), shard, first)) as PeerId;
            self[first].further.push(id);
            id
        })
    }

    /// `FI_ADDR_NOTAVAIL` without `FI_SOURCE`, or for a sender that is not in the address vector.
    #[inline(always)]
    pub fn source(&mut self, id: PeerId, caps: u64) -> u64 {
        if caps & FI_SOURCE == 0 { FI_ADDR_NOTAVAIL } else { self.look_up_source(id) }
    }

    #[inline(never)]
    fn look_up_source(&mut self, id: PeerId) -> u64 {
        let Some(vector) = &self.vector else { return FI_ADDR_NOTAVAIL };
        let (peer, generation) = (&mut self.peers[id as usize], vector.generation());
        if let Some((source, _)) = peer.source.filter(|&(_, seen)| seen == generation) {
            return source;
        }
        let source = vector.source(&peer.address);
        let alias = peer.alias.clone().filter(|it| source.is_none() && vector.source(it).is_some());
        peer.source = Some((source.unwrap_or(FI_ADDR_NOTAVAIL), generation));
        let Some(alias) = alias else { return source.unwrap_or(FI_ADDR_NOTAVAIL) };
        self.adopt_alias(&alias);
        self.look_up_source(id)
    }

    /// Whether there are enough peers to pay for a search for the unused ones. Counting
    /// references instead would cost every message something.
    pub fn is_due_for_sweep(&self) -> bool {
        self.peers.len() > 2 * self.kept_last_time + FEW_PEERS + self.routes.len() / FEW_PEERS
    }

    /// Forgets each peer that has no route and no connection and is not among `in_use`.
    pub fn sweep(&mut self, in_use: impl Iterator<Item = PeerId>) {
        let mut keep = vec![false; self.peers.capacity()];
        for id in in_use.chain(self.routes.iter().copied()) {
            if let Some(keep) = keep.get_mut(id as usize) {
                *keep = true;
            }
        }
        for (_, peer) in &self.peers {
            keep[peer.first as usize] |=
                !peer.conns.is_empty() || (self[peer.first].is_routed && peer.unreported.is_some());
        }
        self.peers.retain(|_, peer| keep[peer.first as usize]);
        self.by_address.retain(|_, id| self.peers.contains(*id as usize));
        self.by_alias.retain(|alias, ids| {
            let states_it = |peer: &Peer| peer.alias.as_ref() == Some(alias);
            ids.retain(|&id| self.peers.get(id as usize).is_some_and(states_it));
            !ids.is_empty()
        });
        self.kept_last_time = self.peers.len();
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, id: PeerId) -> &Peer {
        &self.peers[id as usize]
    }
}

impl IndexMut<PeerId> for Peers {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        self.recent.clear();
        &mut self.peers[id as usize]
    }
}
