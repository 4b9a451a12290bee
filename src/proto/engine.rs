//! All that an endpoint remembers, and the loop that drives it.
//!
//! `Core` does no I/O: it takes frames and leaves work in each connection's queues. `Engine` adds
//! the transport and empties those queues.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;

use super::collective::Collectives;
use super::completion::{Completer, InternalCompletions, RxContext};
use super::conn::Connections;
use super::conn::msg::MsgConn;
use super::conn::peers::Peers;
use super::conn::retries::Retries;
use super::conn::succession::Succession;
use super::rma::short::ShortRma;
use super::rndv::RndvOp;
use super::rx::bounce::BouncePool;
use super::rx::budget::{Budget, Review};
use super::rx::shared::SharedRx;
use super::rx::{MultiBuffer, UnexpectedId};
use super::triggered::DeferredCompletion;
use super::tx::TxOp;
use super::tx::inject::Copies;
use crate::error::Error;
use crate::hmem::Scope;
use crate::link::api::{Alarm, LaneError, LaneId, Transport};
use crate::object::Held;
use crate::object::domain::Domain;
use crate::stats::{Clock, Stats};

/// What an endpoint was opened to do.
#[derive(Clone, Copy)]
pub struct Settings {
    pub caps: u64,
    /// The `FI_ORDER_*` bits that the program relies on.
    pub order: u64,
    pub tx_contexts: usize,
    pub rx_contexts: usize,
    /// How long a peer that owes an answer may stay silent.
    pub peer_timeout: Option<Duration>,
    /// How long a peer that was never heard from may refuse connections.
    pub connect_timeout: Duration,
    /// The memory that unexpected messages may take, and those of them whose senders have gone.
    pub unexpected_limit: usize,
    pub orphan_limit: usize,
}

pub struct Core {
    pub connections: Connections,
    pub peers: Peers,
    pub tx_contexts: Box<[Completer]>,
    pub rx_contexts: Box<[RxContext]>,
    pub settings: Settings,
    /// `Engine::attend` has work: ending `aborting` lanes, setting the alarm, a retry, a review of
    /// the budget, a full queue, or a collective's next step.
    pub needs_attention: bool,
    /// Only a connected endpoint has one.
    pub msg_conn: Option<Box<MsgConn>>,
    pub membership: Option<Arc<dyn SharedRx>>,
    pub budget: Budget,
    pub retries: Retries,
    pub succession: Succession,
    pub has_alerted_loss: bool,
    pub has_alerted_silence: bool,
    pub tx_ops: Slab<TxOp>,
    pub copies: Copies,
    pub has_alerted_of_sends: bool,
    /// The next transmit makes progress first.
    pub owes_poll: bool,
    pub short_rmas: Slab<ShortRma>,
    pub rndv_ops: Slab<RndvOp>,
    /// Unexpected messages that a peek has set aside, by the context that will come for them.
    pub claimed: HashMap<usize, UnexpectedId>,
    pub multi_buffers: Slab<MultiBuffer>,
    pub bounces: BouncePool,
    pub internal: InternalCompletions,
    /// Made by the first join.
    pub collectives: Option<Box<Collectives>>,
    pub deferred: Slab<DeferredCompletion>,
    pub aborting: Vec<(LaneId, LaneError)>,
    pub alarm_is_due: bool,
    pub stats: Stats,
    pub clock: Clock,
    pub scope: Arc<Scope>,
    pub domain: Held<Domain>,
}

impl Core {
    /// Whether only input can give it something to do.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        !self.needs_attention && self.connections.scheduled.is_empty()
    }

    pub fn is_backlogged(&self) -> bool {
        self.rx_contexts.iter().any(|receive| receive.completer.is_backlogged())
    }
}

pub struct Engine<T> {
    pub core: Core,
    pub transport: T,
}

impl<T: Transport> Engine<T> {
    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "a small stack has no room for copies")]
    pub fn new(domain: Held<Domain>, settings: Settings, transport: Box<T>) -> Box<Self> {
        let place = Box::new_uninit();
        let core = Core {
            connections: Connections::default(),
            peers: Peers::default(),
            tx_contexts: (0..settings.tx_contexts).map(|_| Completer::default()).collect(),
            rx_contexts: (0..settings.rx_contexts).map(|_| RxContext::default()).collect(),
            settings,
            needs_attention: false,
            msg_conn: None,
            membership: None,
            budget: Budget::default(),
            retries: Retries::default(),
            succession: Succession::default(),
            has_alerted_loss: false,
            has_alerted_silence: false,
            tx_ops: Slab::new(),
            copies: Copies::default(),
            has_alerted_of_sends: false,
            owes_poll: false,
            short_rmas: Slab::new(),
            rndv_ops: Slab::new(),
            claimed: HashMap::new(),
            multi_buffers: Slab::new(),
            bounces: BouncePool::default(),
            internal: InternalCompletions::new(),
            collectives: None,
            deferred: Slab::new(),
            aborting: Vec::new(),
            alarm_is_due: false,
            stats: Stats::default(),
            clock: Clock::new(),
            scope: Scope::of_endpoint(domain.scope()),
            domain,
        };
        let mut engine = Box::write(place, Self { core, transport: *transport });
        engine.set_alarm();
        engine
    }

    /// Takes what has arrived and sends what is waiting. Returns whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        if self.core.needs_attention && !self.attend() {
            return false;
        }
        let mut worked = self.transport.poll(&mut self.core);
        if !self.core.connections.scheduled.is_empty() {
            worked |= self.progress_scheduled();
        }
        worked
    }

    /// Returns false while peers' writes have filled a completion queue: their frames then wait.
    #[cold]
    pub fn attend(&mut self) -> bool {
        while let Some((lane, fault)) = self.core.aborting.pop() {
            self.transport.abort(lane, fault, &mut self.core);
        }
        if std::mem::take(&mut self.core.alarm_is_due) {
            self.set_alarm();
        }
        self.run_retries();
        if !self.core.is_backlogged() {
            self.review_succession();
            self.review_budget();
        }
        let must_retry = self.advance_collectives();
        let is_backlogged = self.core.is_backlogged();
        self.core.needs_attention = is_backlogged || must_retry || self.has_more_to_attend();
        !is_backlogged
    }

    /// Attending makes progress, which may leave more to do.
    pub fn has_more_to_attend(&self) -> bool {
        self.core.alarm_is_due
            || !self.core.aborting.is_empty()
            || self.core.retries.is_due
            || self.core.succession.is_due
            || self.core.budget.review != Review::None
    }

    fn set_alarm(&mut self) {
        if let Some(period) = self.core.silence_period() {
            self.transport.set_alarm(Alarm::Silence, period);
        }
    }

    pub fn transmits_under_way(&self) -> usize {
        self.core.tx_ops.len() + self.core.short_rmas.len()
    }

    pub fn receives_posted(&self, ctx: u16) -> usize {
        self.core.rx_contexts[usize::from(ctx)]
            .queues
            .iter()
            .map(|match_queues| match_queues.posted.len())
            .sum()
    }

    /// Refuses an operation for now. The progress helps programs that retry without making any.
    #[cold]
    pub fn try_later(&mut self) -> Error {
        self.core.stats.retries += 1;
        self.progress();
        Error::AGAIN
    }
}
