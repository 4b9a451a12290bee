//! The protocol state of each lane. An answer goes back on the lane of its request.
#![forbid(unsafe_code)]

mod connect;
pub mod credit;
pub mod leaving;
mod liveness;
pub mod msg;
pub mod peers;
pub mod retries;
pub mod routes;
mod simultaneous;
pub mod succession;
pub mod traffic;

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use hashbrown::HashSet;

use self::credit::Credit;
use self::leaving::Leaving;
use self::peers::PeerId;
use self::traffic::Traffic;
use super::rma::copy::Offer;
use super::rx::UnexpectedId;
use super::rx::bounce::BounceBuffer;
use super::wire::{RemoteSegments, Split};
use crate::hmem::Visit;
use crate::limits::{ONE_SIDED_IN_FLIGHT, QUEUE_SIZE};
use crate::link::api::{Checked, Header, LaneId, Violation};
use crate::stats::{self, ByLink, Counts, Protocol, Way};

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
    /// Get the bytes of an inbound transfer that has been matched.
    Rendezvous {
        rndv: u32,
    },
    /// Copy part of our message `id` into the receiver, as its `SPLIT` frame offers.
    Split {
        offer: Header,
        split: Split,
    },
    RmaCopy(Box<Offer>),
}

/// Bytes that the peer has asked for. Replies go ahead of them.
pub struct Stream {
    /// The header of each piece.
    pub header: Header,
    pub from: StreamSource,
    pub sent: usize,
    pub len: usize,
}

pub enum StreamSource {
    Message(u32),
    /// Checked anew for each piece, so that closing a region ends the read.
    Regions(RemoteSegments, Visit),
}

/// Where the bytes that follow the peer's latest request go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Following {
    UnexpectedMsg(UnexpectedId),
    RndvOp(u32),
}

pub struct Connection {
    pub peer: PeerId,
    /// Nothing yet says that the peer will take our frames, so every send waits for an answer.
    pub is_tentative: bool,
    /// No request may leave: the lane is a placeholder, or we have agreed to its end.
    pub is_parked: bool,
    /// Its frames wait for those of an older lane: see `succession`.
    pub is_behind: bool,
    /// A frame has come since the last look for silent peers.
    pub was_heard: bool,
    pub is_scheduled: bool,
    pub credit: Credit,
    pub traffic: Traffic,
    /// It lacks the sends of the fast path, which `all_counts` adds.
    pub counts: Counts,
    /// The count of frames up to which they are known to have arrived.
    pub confirmed: u64,
    /// The newest of its operations in `Core::tx_ops`, each of which leads to the one before.
    pub newest: Option<u32>,
    /// Operations that have not wholly left, in order.
    pub requests: VecDeque<u32>,
    pub replies: VecDeque<Reply>,
    pub streams: VecDeque<Stream>,
    /// Operations that have begun to leave and have not ended.
    pub under_way: usize,
    /// Reads among them that the target answers bit by bit.
    pub streamed_reads: usize,
    /// Writes among them that the target's card fetches.
    pub rdma_writes: usize,
    /// RMA and atomic operations that have been accepted and have not ended.
    pub one_sided: usize,
    pub following: Option<Following>,
    /// This side made the lane.
    pub is_initiator: bool,
    pub has_refused_inject: bool,
    pub incarnation: Option<u64>,
    pub silent_looks: u32,
    /// `Transport::taken` when the lane was last found full, and since when it has had that value.
    pub stall: Option<(u64, u64)>,
    /// What its unexpected messages cost, and those of them whose bytes are at the peer.
    pub unexpected: usize,
    pub at_sender: HashSet<UnexpectedId>,
    /// The peer has been told that we are short of memory.
    pub is_rationed: bool,
    /// The peer has gone, and only its frames are left.
    pub has_hung_up: bool,
    pub leaving: Leaving,
    life: u32,
    audits: u32,
}

impl Connection {
    pub fn new(peer: PeerId, is_tentative: bool) -> Self {
        Self {
            peer,
            is_tentative,
            is_parked: false,
            is_behind: false,
            was_heard: false,
            is_scheduled: false,
            credit: Credit::default(),
            traffic: Traffic::default(),
            counts: Counts::default(),
            confirmed: 0,
            newest: None,
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            streams: VecDeque::new(),
            under_way: 0,
            streamed_reads: 0,
            rdma_writes: 0,
            one_sided: 0,
            following: None,
            is_initiator: false,
            has_refused_inject: false,
            incarnation: None,
            silent_looks: 0,
            stall: None,
            unexpected: 0,
            at_sender: HashSet::new(),
            is_rationed: false,
            has_hung_up: false,
            leaving: Leaving::default(),
            life: 0,
            audits: 0,
        }
    }

    /// Whether a request may leave without regard to earlier ones.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.requests.is_empty() && self.streamed_reads | self.rdma_writes == 0 && !self.is_parked
    }

    pub fn all_counts(&self) -> Counts {
        let mut counts = self.counts;
        counts.add_many(Protocol::Eager, Way::Sent, self.traffic.fast_sends());
        counts
    }

    #[inline(never)]
    pub fn add_to(&self, links: &mut ByLink, lane: LaneId) {
        stats::add_connection(links, lane.link(), self.traffic.all(), &self.all_counts());
    }

    /// Whether none of our operations is using it.
    pub fn is_at_rest(&self) -> bool {
        self.under_way == 0 && self.requests.is_empty()
    }

    /// A peer that asks and never reads must not make us grow.
    #[inline(always)]
    pub fn check_debts(&mut self) -> Checked {
        if self.replies.len() + self.streams.len() > ONE_SIDED_IN_FLIGHT {
            return self.audit_debts();
        }
        Ok(())
    }

    /// Answers that own memory have a lower limit. They are counted only now and then.
    #[cold]
    fn audit_debts(&mut self) -> Checked {
        self.audits = (self.audits + 1) % FRAMES_PER_COUNT;
        let owns_memory =
            |reply: &&Reply| matches!(reply, Reply::Result { .. } | Reply::RmaCopy(_));
        if self.replies.len() + self.streams.len() > MOST_OWED
            || (self.audits == 0
                && self.replies.iter().filter(owns_memory).count() > ONE_SIDED_IN_FLIGHT)
        {
            return Err(Violation("it keeps asking and takes no answers"));
        }
        Ok(())
    }
}

/// Names a connection for good, whereas a lane's id is reused.
#[derive(Clone, Copy, PartialEq)]
pub struct Lifetime {
    lane: LaneId,
    life: u32,
}

#[derive(Default)]
pub struct Connections {
    slots: Vec<Option<(LaneId, Box<Connection>)>>,
    /// Those that may have something to send.
    pub scheduled: Vec<LaneId>,
    len: usize,
    lives: u32,
}

impl Connections {
    pub fn insert(&mut self, lane: LaneId, mut connection: Connection) {
        (self.len, self.lives) = (self.len + 1, self.lives.wrapping_add(1));
        connection.life = self.lives;
        if lane.slot() >= self.slots.len() {
            self.slots.resize_with(lane.slot() + 1, || None);
        }
        self.slots[lane.slot()] = Some((lane, Box::new(connection)));
    }

    pub fn remove(&mut self, lane: LaneId) -> Option<Box<Connection>> {
        self.scheduled.retain(|&scheduled| scheduled != lane);
        Some(self.slots.get_mut(lane.slot())?.take()?.1).inspect(|_| self.len -= 1)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn lifetime(&self, lane: LaneId) -> Lifetime {
        Lifetime { lane, life: self[lane].life }
    }

    /// Its lane, while it lasts.
    #[inline(always)]
    pub fn lane_of(&self, Lifetime { lane, life }: Lifetime) -> Option<LaneId> {
        (self.slots[lane.slot()].as_ref()?.1.life == life).then_some(lane)
    }

    #[inline(always)]
    pub fn during(&mut self, Lifetime { lane, life }: Lifetime) -> Option<&mut Connection> {
        self.get_mut(lane).filter(|connection| connection.life == life)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, lane: LaneId) -> Option<&mut Connection> {
        Some(&mut self.slots.get_mut(lane.slot())?.as_mut()?.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Connection)> {
        self.slots.iter().flatten().map(|(lane, connection)| (*lane, &**connection))
    }

    /// A copy, for a loop that changes the connections.
    pub fn lanes(&self) -> Vec<LaneId> {
        self.iter().map(|(lane, _)| lane).collect()
    }

    /// Has the lane's queues looked at before the present call returns.
    #[inline(always)]
    pub fn schedule(&mut self, lane: LaneId) -> &mut Connection {
        if !std::mem::replace(&mut self[lane].is_scheduled, true) {
            self.scheduled.push(lane);
        }
        &mut self[lane]
    }

    #[inline(never)]
    pub fn reply(&mut self, lane: LaneId, header: Header) {
        self.schedule(lane).replies.push_back(Reply::Frame(header));
    }
}

impl Index<LaneId> for Connections {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, lane: LaneId) -> &Connection {
        &self.slots[lane.slot()].as_ref().expect("an open channel has a connection").1
    }
}

impl IndexMut<LaneId> for Connections {
    #[inline(always)]
    fn index_mut(&mut self, lane: LaneId) -> &mut Connection {
        self.get_mut(lane).expect("an open channel has a connection")
    }
}
