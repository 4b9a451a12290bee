//! Posted receives and unexpected messages.
#![forbid(unsafe_code)]

mod arrive;
pub mod bounce;
mod budget;
mod ending;
mod fast_path;
pub mod notices;
mod post;
pub mod shared;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use slab::Slab;

use self::bounce::BounceBuffer;
use self::budget::Budget;
use self::shared::SharedRx;
use super::completion::Completer;
use super::conn::Lifetime;
use super::conn::peers::PeerId;
use super::engine::Core;
use super::matching::{Label, NodeId, Pattern, Posted, Unexpected};
use super::wire::Queue;
use crate::abi::FI_MULTI_RECV;
use crate::error::Failure;
use crate::link::api::{Checked, Header, Violation};
use crate::object::buffer::{BuffersMut, ContiguousMut};
use crate::object::cq::Completion;
use crate::stats::Stamp;

const DEFAULT_MIN_MULTI_RECV: usize = 64;

#[derive(Default)]
struct MatchQueues {
    posted: Posted<Receive, PlainReceive>,
    /// Those that a peek has claimed are hidden.
    unexpected: Unexpected<UnexpectedMsg>,
}

struct RxContext {
    completer: Completer,
    queues: [MatchQueues; Queue::COUNT],
    min_multi_recv: usize,
    /// If not, it is another shard's.
    is_own: bool,
}

/// Which `MatchQueues`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub ctx: u16,
    pub queue: Queue,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UnexpectedId {
    pub place: Place,
    pub node: NodeId,
}

/// Who hears of a receive's end.
#[derive(Clone, Copy)]
pub struct RxCompletionInfo {
    context: usize,
    is_reported: bool,
    /// See `DEFERRED`.
    is_deferred: bool,
    /// The key of the `MultiBuffer` that it is, or is part of.
    multi: Option<u32>,
    posted_at: Stamp,
}

pub struct Receive {
    pub rx_info: RxCompletionInfo,
    pub buffers: BuffersMut,
}

impl Receive {
    /// Whether `fi_cancel` of that context means this one.
    pub fn has_context(&self, context: usize) -> bool {
        self.rx_info.context == context && !self.rx_info.is_deferred
    }

    pub fn posted_at(&self) -> Stamp {
        self.rx_info.posted_at
    }
}

/// A receive for one message, into one piece of host memory.
#[derive(Clone, Copy)]
struct PlainReceive {
    context: usize,
    is_reported: bool,
    posted_at: Stamp,
    memory: ContiguousMut<'static>,
}

impl From<PlainReceive> for Receive {
    #[inline(always)]
    fn from(PlainReceive { context, is_reported, posted_at, memory }: PlainReceive) -> Self {
        let (is_deferred, multi) = (false, None);
        let rx_info = RxCompletionInfo { context, is_reported, is_deferred, multi, posted_at };
        Self { rx_info, buffers: memory.into() }
    }
}

/// A buffer that takes one message after another.
struct MultiBuffer {
    used: usize,
    min_free: usize,
    /// Messages that have their place in it and have not ended.
    landing: usize,
    /// It takes no more, and is released with the last of those.
    is_retired: bool,
}

/// All that is known of a message but its bytes.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub header: Header,
    pub len: usize,
    pub peer: PeerId,
}

impl Envelope {
    #[inline(always)]
    pub fn place(&self) -> Place {
        Place { ctx: self.header.context, queue: Queue::of(self.header.flags) }
    }

    #[inline(always)]
    pub fn label(&self) -> Label {
        Label { tag: self.header.tag, source: self.peer }
    }
}

pub enum Contents {
    Whole,
    /// This many bytes have come, and the rest follow. Past a head, they are at the sender.
    Filling(usize),
    /// The bytes are at the sender, and the bounce buffer holds its RTS.
    AtSender,
    /// It was claimed, and then its sender failed.
    Lost(Box<Failure>),
}

/// A message that no receive has taken.
pub struct UnexpectedMsg {
    pub envelope: Envelope,
    /// The connection that it came on, which it may outlive.
    sender: Lifetime,
    pub contents: Contents,
    /// What it cost its sender in credit.
    payload: u32,
    pub arrived_at: Stamp,
    bounce: BounceBuffer,
}

/// Where the bytes that follow the peer's latest request go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Following {
    UnexpectedMsg(UnexpectedId),
    RndvOp(u32),
}

/// What a connection has brought, or is bringing.
#[derive(Default)]
pub struct RecvState {
    following: Option<Following>,
    /// What its unexpected messages cost, and those of them whose bytes are at the peer.
    cost: usize,
    /// A fixed order keeps the simulation repeatable. The keys are our own.
    at_sender: HashSet<UnexpectedId, foldhash::fast::FixedState>,
    /// The peer has been told that we are short of memory.
    is_rationed: bool,
    /// The peer made no progress during its last rendezvous.
    pub was_computing: bool,
}

impl RecvState {
    pub fn following(&self) -> Option<Following> {
        self.following
    }

    pub fn follow(&mut self, target: Following) {
        self.following = Some(target);
    }

    pub fn stop_following(&mut self, target: Following) {
        self.following.take_if(|following| *following == target);
    }

    /// Whether part of a message that has been announced is yet to come.
    pub fn expects_bytes(&self) -> bool {
        self.following.is_some() || !self.at_sender.is_empty()
    }
}

pub struct RxQueue {
    contexts: Box<[RxContext]>,
    /// Unexpected messages that a peek has set aside, by the context that will come for them.
    claimed: HashMap<usize, UnexpectedId>,
    multi_buffers: Slab<MultiBuffer>,
    notices: VecDeque<notices::Notice>,
    budget: Budget,
    membership: Option<Arc<dyn SharedRx>>,
}

impl RxQueue {
    pub fn new(contexts: usize, is_own: impl Fn(u16) -> bool) -> Self {
        let context = |ctx| {
            let (completer, queues) = Default::default();
            RxContext {
                completer,
                queues,
                min_multi_recv: DEFAULT_MIN_MULTI_RECV,
                is_own: is_own(ctx as u16),
            }
        };
        let (claimed, multi_buffers, budget, membership) = Default::default();
        let contexts = (0..contexts).map(context).collect();
        Self { notices: Default::default(), contexts, claimed, multi_buffers, budget, membership }
    }

    #[inline(always)]
    pub fn check_context(&self, header: &Header) -> Checked {
        let refusal = Violation(
            "it named a receive context that this endpoint does not have, or FI_SEP_SHARDS differs",
        );
        self.try_completer(header.context).map(drop).ok_or(refusal)
    }

    #[inline(always)]
    pub fn try_completer(&self, ctx: u16) -> Option<&Completer> {
        Some(&self.contexts.get(usize::from(ctx)).filter(|it| it.is_own)?.completer)
    }

    #[inline(always)]
    pub fn completer(&mut self, ctx: u16) -> &mut Completer {
        &mut self.contexts[usize::from(ctx)].completer
    }

    pub fn completers(&self) -> impl Iterator<Item = &Completer> {
        self.contexts.iter().map(|context| &context.completer)
    }

    /// Lets go of every queue and counter.
    pub fn silence(&mut self) {
        self.contexts.iter_mut().for_each(|context| context.completer = Completer::default());
    }

    fn all_queues(&self) -> impl Iterator<Item = (Place, &MatchQueues)> {
        self.places().zip(self.contexts.iter().flat_map(|context| &context.queues))
    }

    pub fn receives_posted(&self, ctx: Option<u16>) -> usize {
        let chosen = self.all_queues().filter(|(place, _)| ctx.is_none_or(|it| it == place.ctx));
        chosen.map(|(_, queues)| queues.posted.len()).sum()
    }

    pub fn posted_sources(&self) -> impl Iterator<Item = PeerId> {
        self.all_queues().flat_map(|(_, queues)| queues.posted.patterns().map(Pattern::source))
    }

    /// What `look` makes of each posted receive.
    pub fn map_posted<R>(
        &self,
        look: impl Fn(Queue, &Pattern, &Receive) -> R + Copy,
    ) -> impl Iterator<Item = R> {
        self.all_queues().flat_map(move |(place, queues)| {
            queues.posted.map(move |pattern, receive| look(place.queue, pattern, receive))
        })
    }

    #[inline(always)]
    fn match_queues(&mut self, place: Place) -> &mut MatchQueues {
        &mut self.contexts[usize::from(place.ctx)].queues[place.queue as usize]
    }

    #[inline(always)]
    fn unexpected(&self, place: Place) -> &Unexpected<UnexpectedMsg> {
        &self.contexts[usize::from(place.ctx)].queues[place.queue as usize].unexpected
    }

    #[inline(always)]
    pub fn unexpected_msg(&self, id: UnexpectedId) -> &UnexpectedMsg {
        self.unexpected(id.place).get(id.node)
    }

    #[inline(always)]
    fn unexpected_msg_mut(&mut self, id: UnexpectedId) -> &mut UnexpectedMsg {
        self.match_queues(id.place).unexpected.get_mut(id.node)
    }

    pub fn is_claimed(&self, id: UnexpectedId) -> bool {
        self.unexpected(id.place).is_hidden(id.node)
    }

    pub fn unexpected_msgs(&self) -> impl Iterator<Item = (UnexpectedId, &UnexpectedMsg)> {
        self.places().flat_map(|place| {
            let own = self.unexpected(place).iter();
            own.map(move |(node, unexpected_msg)| (UnexpectedId { place, node }, unexpected_msg))
        })
    }

    /// The oldest unclaimed message that `pattern` accepts.
    #[inline(always)]
    pub fn find_unexpected(&mut self, place: Place, pattern: Pattern) -> Option<UnexpectedId> {
        self.match_queues(place).unexpected.find(pattern).map(|node| UnexpectedId { place, node })
    }

    /// `None` if it was a multi-receive buffer with too little left, which is now released.
    fn take_from(&mut self, place: Place, node: NodeId, len: usize) -> Option<Receive> {
        let posted = &mut self.contexts[usize::from(place.ctx)].queues[place.queue as usize].posted;
        let whole = posted.get(node);
        let Some(key) = whole.rx_info.multi else { return Some(posted.remove(node)) };
        let (multi, rx_info) = (&mut self.multi_buffers[key as usize], whole.rx_info);
        // The next buffer may hold what this one would truncate.
        if multi.used > 0 && len > whole.buffers.len() - multi.used {
            posted.remove(node);
            if self.retire(rx_info) != 0 {
                let (context, flags) = (rx_info.context, FI_MULTI_RECV);
                let release = Completion { context, flags, ..Completion::default() };
                self.completer(place.ctx).report(release);
            }
            return None;
        }
        // At least a byte is named, so that an empty message too says where it would be.
        let buffers = whole.buffers.slice(multi.used, len.max(1));
        multi.used += len.min(buffers.len());
        multi.landing += 1;
        if whole.buffers.len() - multi.used < multi.min_free.max(1) {
            multi.is_retired = true;
            posted.remove(node);
        }
        Some(Receive { rx_info, buffers })
    }

    /// For a receive that is no longer posted: `FI_MULTI_RECV` if that releases a buffer.
    fn retire(&mut self, rx_info: RxCompletionInfo) -> u64 {
        let Some(key) = rx_info.multi else { return 0 };
        self.multi_buffers[key as usize].is_retired = true;
        self.release_if_done(key)
    }

    fn release_if_done(&mut self, key: u32) -> u64 {
        let multi = &self.multi_buffers[key as usize];
        if !multi.is_retired || multi.landing > 0 {
            return 0;
        }
        self.multi_buffers.remove(key as usize);
        FI_MULTI_RECV
    }

    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let queues = [Queue::Untagged, Queue::Tagged, Queue::Internal];
        (0..self.contexts.len() as u16)
            .flat_map(move |ctx| queues.map(|queue| Place { ctx, queue }))
    }

    #[cfg(any(test, fuzzing))]
    pub fn first_claim(&self) -> Option<usize> {
        self.claimed.keys().min().copied()
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_unused(&self) -> bool {
        let lens = [self.unexpected_msgs().count(), self.receives_posted(None), self.claimed.len()];
        lens == [0; 3] && self.multi_buffers.is_empty() && self.budget.is_unused()
    }
}

impl Core {
    pub fn min_multi_recv(&mut self, ctx: u16) -> &mut usize {
        &mut self.rx.contexts[usize::from(ctx)].min_multi_recv
    }

    /// Takes the receive, or the part of a multi-receive buffer, that a message goes to.
    #[inline(never)]
    fn take_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        loop {
            let Some(node) = self.rx.match_queues(envelope.place()).posted.find(envelope.label())
            else {
                self.rx.membership.as_ref()?;
                return self.take_shared_receive(envelope);
            };
            if let Some(receive) = self.rx.take_from(envelope.place(), node, envelope.len) {
                return Some(receive);
            }
        }
    }
}
