//! Posted receives and unexpected messages, and how a receive ends.
#![forbid(unsafe_code)]

mod arrive;
pub mod bounce;
pub mod budget;
mod post;
pub mod shared;

use self::bounce::BounceBuffer;
use super::completion::{Counted, ErrorDetail, Outcome};
use super::conn::Lifetime;
use super::conn::peers::PeerId;
use super::engine::Core;
use super::matching::{Label, NodeId, Pattern, Posted, Unexpected};
use super::tx::message_flags;
use super::wire::{Queue, flag};
use crate::abi::{FI_ADDR_NOTAVAIL, FI_MULTI_RECV, FI_RECV, FI_REMOTE_CQ_DATA, FI_SOURCE_ERR};
use crate::error::Error;
use crate::link::api::Header;
use crate::object::buffer::{BuffersMut, ContiguousMut};
use crate::object::cq::{Completion, CqErrEntry};
use crate::stats::Stamp;

#[derive(Default)]
pub struct MatchQueues {
    pub posted: Posted<Receive, PlainReceive>,
    /// Those that a peek has claimed are hidden.
    pub unexpected: Unexpected<UnexpectedMsg>,
}

/// Which inbox.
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
    pub context: usize,
    pub is_reported: bool,
    /// See `DEFERRED`.
    pub is_deferred: bool,
    /// The key of the `MultiBuffer` that it is, or is part of.
    pub multi: Option<u32>,
    pub posted_at: Stamp,
}

pub struct Receive {
    pub rx_info: RxCompletionInfo,
    pub buffers: BuffersMut,
}

/// A receive for one message, into one piece of host memory.
#[derive(Clone, Copy)]
pub struct PlainReceive {
    pub context: usize,
    pub is_reported: bool,
    pub posted_at: Stamp,
    pub memory: ContiguousMut<'static>,
}

impl From<PlainReceive> for Receive {
    #[inline(always)]
    fn from(PlainReceive { context, is_reported, posted_at, memory }: PlainReceive) -> Self {
        Self {
            rx_info: RxCompletionInfo {
                context,
                is_reported,
                is_deferred: false,
                multi: None,
                posted_at,
            },
            buffers: memory.into(),
        }
    }
}

/// A buffer that takes one message after another.
pub struct MultiBuffer {
    pub used: usize,
    pub min_free: usize,
    /// Messages that have their place in it and have not ended.
    pub landing: usize,
    /// It takes no more, and is released with the last of those.
    pub is_retired: bool,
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
    /// This many bytes have come, and the rest follow.
    Filling(usize),
    /// The bytes are at the sender, and the bounce buffer holds its RTS.
    AtSender,
    /// It was claimed, and then its sender failed.
    Lost(Box<ErrorDetail>),
}

/// A message that no receive has taken.
pub struct UnexpectedMsg {
    pub envelope: Envelope,
    /// The connection that it came on, which it may outlive.
    pub sender: Lifetime,
    pub contents: Contents,
    /// What it cost its sender in credit.
    pub payload: u32,
    pub arrived_at: Stamp,
    pub bounce: BounceBuffer,
}

impl Core {
    #[inline(always)]
    pub fn match_queues(&mut self, place: Place) -> &mut MatchQueues {
        &mut self.rx_contexts[usize::from(place.ctx)].queues[place.queue as usize]
    }

    #[inline(always)]
    fn unexpected(&self, place: Place) -> &Unexpected<UnexpectedMsg> {
        &self.rx_contexts[usize::from(place.ctx)].queues[place.queue as usize].unexpected
    }

    #[inline(always)]
    pub fn unexpected_msg(&self, id: UnexpectedId) -> &UnexpectedMsg {
        self.unexpected(id.place).get(id.node)
    }

    #[inline(always)]
    pub fn unexpected_msg_mut(&mut self, id: UnexpectedId) -> &mut UnexpectedMsg {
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

    /// Takes the receive, or the part of a multi-receive buffer, that a message goes to.
    #[inline(never)]
    pub fn take_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        loop {
            let Some(node) = self.match_queues(envelope.place()).posted.find(envelope.label())
            else {
                self.membership.as_ref()?;
                return self.take_shared_receive(envelope);
            };
            if let Some(receive) = self.take_from(envelope.place(), node, envelope.len) {
                return Some(receive);
            }
        }
    }

    /// `None` if it was a multi-receive buffer with too little left, which is now released.
    pub fn take_from(&mut self, place: Place, node: NodeId, len: usize) -> Option<Receive> {
        let posted =
            &mut self.rx_contexts[usize::from(place.ctx)].queues[place.queue as usize].posted;
        let whole = posted.get(node);
        let Some(key) = whole.rx_info.multi else { return Some(posted.remove(node)) };
        let (multi, rx_info) = (&mut self.multi_buffers[key as usize], whole.rx_info);
        // The next buffer may hold what this one would truncate.
        if multi.used > 0 && len > whole.buffers.len() - multi.used {
            posted.remove(node);
            if self.retire(rx_info) != 0 {
                let release = Completion {
                    context: rx_info.context,
                    flags: FI_MULTI_RECV,
                    ..Completion::default()
                };
                self.rx_contexts[usize::from(place.ctx)].completer.report(release);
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

    pub fn release_if_done(&mut self, key: u32) -> u64 {
        let multi = &self.multi_buffers[key as usize];
        if !multi.is_retired || multi.landing > 0 {
            return 0;
        }
        self.multi_buffers.remove(key as usize);
        FI_MULTI_RECV
    }

    /// The entry that describes a message, for a receive or a peek.
    #[inline(always)]
    pub fn describe(&mut self, envelope: &Envelope, context: usize) -> Completion {
        let header = &envelope.header;
        let has_data = header.flags & flag::HAS_DATA != 0;
        let source = self.peers.source(envelope.peer, self.settings.caps);
        Completion {
            context,
            flags: FI_RECV
                | message_flags(envelope.place().queue)
                | if has_data { FI_REMOTE_CQ_DATA } else { 0 },
            len: envelope.len,
            buf: 0,
            data: header.data,
            tag: header.tag,
            source,
        }
    }

    /// Ends a receive whose memory starts at `buf` and has room for `room` bytes.
    #[inline(always)]
    pub fn end_receive(
        &mut self,
        envelope: &Envelope,
        rx_info: RxCompletionInfo,
        (buf, room): (usize, usize),
        outcome: Outcome,
    ) {
        let place = envelope.place();
        if outcome.is_err()
            || envelope.len > room
            || rx_info.multi.is_some()
            || rx_info.is_deferred
            || place.queue == Queue::Internal
            || self.settings.caps & FI_SOURCE_ERR != 0
        {
            return self.end_unusual_receive(*envelope, rx_info, (buf, room), outcome);
        }
        let completion = Completion { buf, ..self.describe(envelope, rx_info.context) };
        let ctx = &self.rx_contexts[usize::from(place.ctx)].completer;
        if rx_info.is_reported {
            ctx.report(completion);
        }
        ctx.count(Counted::Message, envelope.len);
    }

    #[inline(never)]
    fn end_unusual_receive(
        &mut self,
        envelope: Envelope,
        rx_info: RxCompletionInfo,
        (buf, room): (usize, usize),
        outcome: Outcome,
    ) {
        let (place, overflow) = (envelope.place(), envelope.len.saturating_sub(room));
        if place.queue == Queue::Internal {
            let outcome = outcome.map_err(|detail| detail.error);
            let fitted = match envelope.header {
                // The sender has met this error, and has nothing else to send.
                Header { flags, data, .. } if flags & flag::HAS_DATA != 0 => {
                    Err(Error::from_code(data as i32))
                }
                _ if overflow > 0 => Err(Error::TRUNC),
                _ => Ok(envelope.len),
            };
            return self.report_internal(rx_info.context, outcome.and(fitted));
        }
        let mut completion = Completion {
            buf,
            len: envelope.len - overflow,
            ..self.describe(&envelope, rx_info.context)
        };
        if let Some(key) = rx_info.multi {
            completion.flags |= self.end_landing(key);
            // Empty messages use none of the buffer, so only this bounds their entries.
            self.needs_attention |=
                self.rx_contexts[usize::from(place.ctx)].completer.is_backlogged();
        }
        let (ctx, sender) = (
            &self.rx_contexts[usize::from(place.ctx)].completer,
            &self.peers[envelope.peer].address,
        );
        let failure = match outcome {
            Err(detail) => detail.entry(Completion { len: 0, ..completion }),
            Ok(()) if overflow > 0 => {
                let text = format!(
                    "{sender}: its message of {} bytes met a buffer of {room}",
                    envelope.len
                );
                CqErrEntry {
                    overflow,
                    ..ErrorDetail { error: Error::TRUNC, text }.entry(completion)
                }
            }
            Ok(())
                if self.settings.caps & FI_SOURCE_ERR != 0
                    && completion.source == FI_ADDR_NOTAVAIL =>
            {
                CqErrEntry {
                    sender: Some(sender.clone()),
                    ..ErrorDetail::from(Error::ADDRNOTAVAIL).entry(completion)
                }
            }
            Ok(()) if rx_info.is_deferred => {
                return self.end_deferred(Counted::Message, Ok(completion));
            }
            Ok(()) => {
                if rx_info.is_reported || completion.flags & FI_MULTI_RECV != 0 {
                    ctx.report(completion);
                }
                return ctx.count(Counted::Message, envelope.len);
            }
        };
        self.fail_receive(place.ctx, rx_info.is_deferred, failure);
    }

    /// Ends a posted receive that no message will come for.
    pub fn fail_posted(&mut self, place: Place, node: NodeId, tag: u64, detail: ErrorDetail) {
        let Receive { rx_info, buffers } = self.match_queues(place).posted.remove(node);
        if place.queue == Queue::Internal {
            return self.report_internal(rx_info.context, Err(detail.error));
        }
        let flags = FI_RECV | message_flags(place.queue) | self.retire(rx_info);
        let completion = Completion {
            context: rx_info.context,
            flags,
            buf: buffers.start(),
            tag,
            source: FI_ADDR_NOTAVAIL,
            ..Completion::default()
        };
        self.fail_receive(place.ctx, rx_info.is_deferred, detail.entry(completion));
    }

    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let queues = [Queue::Untagged, Queue::Tagged, Queue::Internal];
        (0..self.rx_contexts.len() as u16)
            .flat_map(move |ctx| queues.map(|queue| Place { ctx, queue }))
    }
}
