//! Posted receives and unexpected messages, and how a receive ends.
#![forbid(unsafe_code)]

mod arrive;
pub mod bounce;
pub mod budget;
mod post;
pub mod shared;

use self::bounce::Stash;
use super::completion::{Counted, Outcome, Problem};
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
use crate::object::cq::{Completion, Failure};
use crate::stats::Stamp;

#[derive(Default)]
pub struct Inbox {
    pub posted: Posted<Receive, PlainReceive>,
    /// Those that a peek has claimed are hidden.
    pub unexpected: Unexpected<Arrival>,
}

/// Which inbox.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub port: u16,
    pub queue: Queue,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ArrivalId {
    pub place: Place,
    pub node: NodeId,
}

/// Who hears of a receive's end.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub context: usize,
    pub is_reported: bool,
    /// See `DEFERRED`.
    pub is_deferred: bool,
    /// The key of the `MultiBuffer` that it is, or is part of.
    pub multi: Option<u32>,
    pub posted_at: Stamp,
}

pub struct Receive {
    pub receipt: Receipt,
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
            receipt: Receipt { context, is_reported, is_deferred: false, multi: None, posted_at },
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
        Place { port: self.header.context, queue: Queue::of(self.header.flags) }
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
    /// The bytes are at the sender, and the stash holds its announcement.
    Announced,
    /// It was claimed, and then its sender failed.
    Lost(Box<Problem>),
}

/// A message that no receive has taken.
pub struct Arrival {
    pub envelope: Envelope,
    /// The connection that it came on, which it may outlive.
    pub sender: Lifetime,
    pub contents: Contents,
    /// What it cost its sender in credit.
    pub payload: u32,
    pub arrived_at: Stamp,
    pub stash: Stash,
}

impl Core {
    #[inline(always)]
    pub fn inbox(&mut self, place: Place) -> &mut Inbox {
        &mut self.receive_ports[usize::from(place.port)].inboxes[place.queue as usize]
    }

    #[inline(always)]
    fn unexpected(&self, place: Place) -> &Unexpected<Arrival> {
        &self.receive_ports[usize::from(place.port)].inboxes[place.queue as usize].unexpected
    }

    #[inline(always)]
    pub fn arrival(&self, id: ArrivalId) -> &Arrival {
        self.unexpected(id.place).get(id.node)
    }

    #[inline(always)]
    pub fn arrival_mut(&mut self, id: ArrivalId) -> &mut Arrival {
        self.inbox(id.place).unexpected.get_mut(id.node)
    }

    pub fn is_claimed(&self, id: ArrivalId) -> bool {
        self.unexpected(id.place).is_hidden(id.node)
    }

    pub fn arrivals(&self) -> impl Iterator<Item = (ArrivalId, &Arrival)> {
        self.places().flat_map(|place| {
            let own = self.unexpected(place).iter();
            own.map(move |(node, arrival)| (ArrivalId { place, node }, arrival))
        })
    }

    /// The oldest unclaimed arrival that `pattern` accepts.
    #[inline(always)]
    pub fn find_arrival(&mut self, place: Place, pattern: Pattern) -> Option<ArrivalId> {
        self.inbox(place).unexpected.find(pattern).map(|node| ArrivalId { place, node })
    }

    /// Takes the receive, or the part of a multi-receive buffer, that a message goes to.
    #[inline(never)]
    pub fn take_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        loop {
            let Some(node) = self.inbox(envelope.place()).posted.find(envelope.label()) else {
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
            &mut self.receive_ports[usize::from(place.port)].inboxes[place.queue as usize].posted;
        let whole = posted.get(node);
        let Some(key) = whole.receipt.multi else { return Some(posted.remove(node)) };
        let (multi, receipt) = (&mut self.multi_buffers[key as usize], whole.receipt);
        // The next buffer may hold what this one would truncate.
        if multi.used > 0 && len > whole.buffers.len() - multi.used {
            posted.remove(node);
            if self.retire(receipt) != 0 {
                let release = Completion {
                    context: receipt.context,
                    flags: FI_MULTI_RECV,
                    ..Completion::default()
                };
                self.receive_ports[usize::from(place.port)].port.report(release);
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
        Some(Receive { receipt, buffers })
    }

    /// For a receive that is no longer posted: `FI_MULTI_RECV` if that releases a buffer.
    fn retire(&mut self, receipt: Receipt) -> u64 {
        let Some(key) = receipt.multi else { return 0 };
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
        receipt: Receipt,
        (buf, room): (usize, usize),
        outcome: Outcome,
    ) {
        let place = envelope.place();
        if outcome.is_err()
            || envelope.len > room
            || receipt.multi.is_some()
            || receipt.is_deferred
            || place.queue == Queue::Internal
            || self.settings.caps & FI_SOURCE_ERR != 0
        {
            return self.end_unusual_receive(*envelope, receipt, (buf, room), outcome);
        }
        let completion = Completion { buf, ..self.describe(envelope, receipt.context) };
        let port = &self.receive_ports[usize::from(place.port)].port;
        if receipt.is_reported {
            port.report(completion);
        }
        port.count(Counted::Message, envelope.len);
    }

    #[inline(never)]
    fn end_unusual_receive(
        &mut self,
        envelope: Envelope,
        receipt: Receipt,
        (buf, room): (usize, usize),
        outcome: Outcome,
    ) {
        let (place, overflow) = (envelope.place(), envelope.len.saturating_sub(room));
        if place.queue == Queue::Internal {
            let outcome = outcome.map_err(|problem| problem.error);
            let fitted = match envelope.header {
                // The sender has met this error, and has nothing else to send.
                Header { flags, data, .. } if flags & flag::HAS_DATA != 0 => {
                    Err(Error::from_code(data as i32))
                }
                _ if overflow > 0 => Err(Error::TRUNC),
                _ => Ok(envelope.len),
            };
            return self.report_internal(receipt.context, outcome.and(fitted));
        }
        let mut completion = Completion {
            buf,
            len: envelope.len - overflow,
            ..self.describe(&envelope, receipt.context)
        };
        if let Some(key) = receipt.multi {
            completion.flags |= self.end_landing(key);
            // Empty messages use none of the buffer, so only this bounds their entries.
            self.needs_attention |=
                self.receive_ports[usize::from(place.port)].port.is_backlogged();
        }
        let (port, sender) =
            (&self.receive_ports[usize::from(place.port)].port, &self.peers[envelope.peer].address);
        let failure = match outcome {
            Err(problem) => problem.entry(Completion { len: 0, ..completion }),
            Ok(()) if overflow > 0 => {
                let text = format!(
                    "{sender}: its message of {} bytes met a buffer of {room}",
                    envelope.len
                );
                Failure { overflow, ..Problem { error: Error::TRUNC, text }.entry(completion) }
            }
            Ok(())
                if self.settings.caps & FI_SOURCE_ERR != 0
                    && completion.source == FI_ADDR_NOTAVAIL =>
            {
                Failure {
                    sender: Some(sender.clone()),
                    ..Problem::from(Error::ADDRNOTAVAIL).entry(completion)
                }
            }
            Ok(()) if receipt.is_deferred => {
                return self.end_deferred(Counted::Message, Ok(completion));
            }
            Ok(()) => {
                if receipt.is_reported || completion.flags & FI_MULTI_RECV != 0 {
                    port.report(completion);
                }
                return port.count(Counted::Message, envelope.len);
            }
        };
        self.fail_receive(place.port, receipt.is_deferred, failure);
    }

    /// Ends a posted receive that no message will come for.
    pub fn fail_posted(&mut self, place: Place, node: NodeId, tag: u64, problem: Problem) {
        let Receive { receipt, buffers } = self.inbox(place).posted.remove(node);
        if place.queue == Queue::Internal {
            return self.report_internal(receipt.context, Err(problem.error));
        }
        let flags = FI_RECV | message_flags(place.queue) | self.retire(receipt);
        let completion = Completion {
            context: receipt.context,
            flags,
            buf: buffers.start(),
            tag,
            source: FI_ADDR_NOTAVAIL,
            ..Completion::default()
        };
        self.fail_receive(place.port, receipt.is_deferred, problem.entry(completion));
    }

    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let queues = [Queue::Untagged, Queue::Tagged, Queue::Internal];
        (0..self.receive_ports.len() as u16)
            .flat_map(move |port| queues.map(|queue| Place { port, queue }))
    }
}
