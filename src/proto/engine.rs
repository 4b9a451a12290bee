//! All that an endpoint remembers, and the loop that drives it.
//!
//! `Core` never calls a link: it takes frames and leaves work in each connection's queues. `Engine`
//! adds the transport and empties those queues.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::collective::Collectives;
use super::completion::{Completer, InternalCompletions};
use super::conn::peers::Peers;
use super::conn::{ConnId, ConnManager, Conns};
use super::rndv::RndvTable;
use super::rx::RxQueue;
use super::rx::bounce::BouncePool;
use super::sharding::Sharding;
use super::triggered::Deferred;
use super::tx::TxTable;
use crate::abi::FI_HMEM;
use crate::address::Address;
use crate::error::Error;
use crate::hmem::Scope;
use crate::link::LinkSet;
use crate::link::api::{LaneError, LaneId};
use crate::object::Held;
use crate::object::av::AddressVector;
use crate::object::domain::Domain;
use crate::stats::{Clock, Stats};

/// What an endpoint was opened to do.
#[derive(Clone, Copy)]
pub struct Settings {
    pub caps: u64,
    /// The `FI_ORDER_*` bits that the program relies on.
    pub order: u64,
    /// The mode `FI_RX_CQ_DATA` is in force.
    pub has_rx_cq_data: bool,
    pub tx_contexts: usize,
    pub rx_contexts: usize,
    pub sharding: Sharding,
    /// How long a peer that owes an answer may stay silent.
    pub peer_timeout: Option<Duration>,
    /// How long a peer that was never heard from may refuse connections.
    pub connect_timeout: Duration,
    /// The memory that unexpected messages may take, and those of them whose senders have gone.
    pub unexpected_limit: usize,
    pub orphan_limit: usize,
}

/// Each part keeps its fields to its own folder. A method that needs several parts is in the
/// folder of the one whose state it changes, and calls the others' methods.
pub struct Core {
    pub(super) conns: Conns,
    pub(super) peers: Peers,
    pub(super) cm: ConnManager,
    pub(super) tx: TxTable,
    pub(super) rx: RxQueue,
    pub(super) rndv: RndvTable,
    pub(super) deferred: Deferred,
    /// Made by the first join.
    pub(super) collectives: Option<Box<Collectives>>,
    pub(super) internal: InternalCompletions,
    pub(super) bounces: BouncePool,
    /// Some part has work for `Engine::attend`.
    pub(super) needs_attention: bool,
    pub(super) settings: Settings,
    pub(super) stats: Stats,
    pub(super) clock: Clock,
    pub(super) scope: Arc<Scope>,
    pub(super) domain: Held<Domain>,
}

impl Core {
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    #[inline(always)]
    pub(super) fn has_hmem(&self) -> bool {
        self.domain.caps() & FI_HMEM != 0
    }

    /// The endpoint's GPU settings.
    pub fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    /// Before any use: takes those of the endpoint's first shard.
    pub fn share_scope(&mut self, scope: &Arc<Scope>) {
        self.scope = scope.clone();
    }

    pub fn vector(&self) -> Option<&Held<AddressVector>> {
        self.peers.vector()
    }

    pub fn set_vector(&mut self, vector: Option<Held<AddressVector>>) {
        self.peers.set_vector(vector, self.settings.sharding);
    }

    pub(super) fn address_of(&self, conn: ConnId) -> &Address {
        self.peers[self.conns[conn].peer()].address()
    }

    /// Whether only input can give it something to do.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.needs_attention && self.conns.scheduled().is_empty()
    }

    /// Has a thread that sleeps on the links look again.
    pub fn disturb(&mut self) {
        self.needs_attention = true;
    }

    /// Whether peers' frames are waiting for the program to read a full queue.
    pub fn is_stalled(&self) -> bool {
        self.needs_attention && self.is_backlogged()
    }

    fn is_backlogged(&self) -> bool {
        self.rx.completers().any(Completer::is_backlogged) || self.has_too_many_notices()
    }

    /// Notes that a thread is going to sleep, and gives the lanes on which it waits for space.
    pub fn fall_asleep(&mut self) -> impl Iterator<Item = LaneId> {
        self.clock.note_sleep();
        self.conns.scheduled().iter().map(|&conn| self.conns[conn].lane())
    }
}

pub struct Engine {
    pub core: Core,
    pub transport: LinkSet,
}

impl Engine {
    pub fn new(domain: Held<Domain>, settings: Settings, transport: Box<LinkSet>) -> Box<Self> {
        // The program's stack may be small, so the large parts are made one by one on the heap.
        #[inline(never)]
        fn part<T: Default>() -> Box<T> {
            Box::default()
        }
        #[inline(never)]
        fn rx_queue(contexts: usize, is_own: impl Fn(u16) -> bool) -> Box<RxQueue> {
            Box::new(RxQueue::new(contexts, is_own))
        }
        let rx = rx_queue(settings.rx_contexts, |ctx| {
            settings.sharding.shard_of(ctx) == transport.shard()
        });
        let mut engine = Self::assemble(domain, settings, transport, part(), rx);
        engine.finish_opening();
        engine
    }

    #[inline(never)]
    fn assemble(
        domain: Held<Domain>,
        settings: Settings,
        transport: Box<LinkSet>,
        peers: Box<Peers>,
        rx: Box<RxQueue>,
    ) -> Box<Self> {
        let place = Box::new_uninit();
        let core = Core {
            conns: Conns::default(),
            cm: ConnManager::default(),
            bounces: BouncePool::default(),
            tx: TxTable::new(settings.tx_contexts),
            rndv: RndvTable::default(),
            deferred: Deferred::default(),
            collectives: None,
            internal: InternalCompletions::new(),
            needs_attention: false,
            settings,
            stats: Stats::default(),
            clock: Clock::new(),
            scope: Scope::of_endpoint(domain.scope()),
            domain,
            peers: *peers,
            rx: *rx,
        };
        Box::write(place, Self { core, transport: *transport })
    }

    #[inline(never)]
    fn finish_opening(&mut self) {
        self.core.scope.set_card(self.transport.card());
        self.set_silence_alarm();
    }

    /// Takes what has arrived and sends what is waiting. Returns whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        if self.core.needs_attention && !self.attend() {
            return false;
        }
        let mut worked = self.transport.poll(&mut self.core);
        if !self.core.conns.scheduled().is_empty() {
            worked |= self.progress_scheduled();
            self.finish_pipelines();
        }
        worked
    }

    /// Returns false while peers' writes have filled a completion queue, or a device is far behind
    /// with their bytes. Their frames then wait.
    #[cold]
    fn attend(&mut self) -> bool {
        self.attend_to_conns();
        self.finish_pipelines();
        if self.core.tx.looks_for_targets() {
            self.look_for_absent_targets();
        }
        self.look_at_device_copies();
        self.core.look_at_own_device_copies();
        self.core.deliver_notices();
        let is_congested = self.core.is_congested();
        if is_congested {
            self.progress_scheduled();
        } else if !self.core.is_backlogged() {
            self.review_succession();
            self.review_budget();
        }
        let must_retry = self.advance_collectives();
        let must_pause = is_congested || self.core.is_backlogged();
        self.core.needs_attention =
            must_pause || must_retry || self.core.has_notices() || self.has_more_to_attend();
        !must_pause
    }

    /// Attending makes progress, which may leave more to do.
    fn has_more_to_attend(&self) -> bool {
        let Core { cm, rx, rndv, tx, .. } = &self.core;
        cm.has_work()
            || rx.has_work()
            || rndv.awaits_device()
            || rndv.has_congestion()
            || rndv.has_pipelines()
            || tx.awaits_device()
    }

    /// Does what needs no input. False if that is not all done, or has sent something.
    pub fn settle(&mut self) -> bool {
        self.core.wonder_about_targets();
        (!self.core.needs_attention || self.attend())
            && !self.progress_scheduled()
            && !self.core.tx.take_is_fetching()
            && !self.has_more_to_attend()
    }

    pub fn transmits_under_way(&self) -> usize {
        self.core.tx.len()
    }

    pub fn receives_posted(&self, ctx: u16) -> usize {
        self.core.rx.receives_posted(Some(ctx))
    }

    /// A transfer cannot be stopped half-way, and the program is about to have its memory back.
    fn break_off(&mut self, conn: ConnId) {
        let cause = "a context was closed in the middle of a transfer";
        self.abort(conn, LaneError::new(Error::CANCELED, cause));
    }

    /// Ends whatever is landing in the memory of a receive context.
    pub fn abandon_landings(&mut self, ctx: u16) {
        self.core.settle_landings(None);
        let landing =
            |core: &Core| core.rndv.receives().find(|it| it.1.place().ctx == ctx).map(|it| it.0);
        while let Some(conn) = landing(&self.core) {
            self.break_off(conn);
        }
    }

    /// Ends whatever uses the memory of a transmit context.
    pub fn abandon_transmits(&mut self, ctx: u16) {
        let busy = self.core.abandon_transmits(ctx);
        // An abort may open another connection, under the id of one that has ended.
        for own in busy.into_iter().map(|it| self.core.conns.lifetime(it)).collect::<Vec<_>>() {
            if let Some(conn) = self.core.conns.live(own) {
                self.break_off(conn);
            }
        }
    }

    /// Refuses an operation for now. The progress helps programs that retry without making any.
    #[cold]
    pub fn try_later(&mut self) -> Error {
        self.core.stats.retries += 1;
        self.progress();
        Error::AGAIN
    }
}
