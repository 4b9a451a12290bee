//! Posting, peeking, claiming and cancelling receives.
#![forbid(unsafe_code)]

use super::{ArrivalId, MultiBuffer, Place, Receipt, Receive};
use crate::abi::{FI_ADDR_NOTAVAIL, FI_ADDR_UNSPEC, FI_CLAIM, FI_DISCARD, FI_MULTI_RECV, FI_RECV};
use crate::error::{Error, Result};
use crate::limits::QUEUE_SIZE;
use crate::link::api::Transport;
use crate::object::buffer::BuffersMut;
use crate::object::cq::Completion;
use crate::proto::completion::Problem;
use crate::proto::conn::peers::PeerId;
use crate::proto::engine::{Core, Engine};
use crate::proto::matching::{ANY_SOURCE, Pattern};
use crate::proto::request::{DEFERRED, Queue, Wanted};
use crate::proto::tx::message_flags;

impl Wanted {
    #[inline(always)]
    fn place(&self) -> Place {
        Place { port: self.port, queue: self.queue }
    }
}

impl<T: Transport> Engine<T> {
    #[inline(never)]
    pub fn receive(&mut self, wanted: &Wanted, buffers: BuffersMut) -> Result<()> {
        let (pattern, place, mut receipt) =
            (self.core.pattern(wanted)?, wanted.place(), self.receipt(wanted));
        let port = &self.core.receive_ports[usize::from(place.port)];
        if port.port.is_backlogged()
            || port.inboxes[place.queue as usize].posted.len() >= QUEUE_SIZE
        {
            return Err(self.try_later());
        }
        if wanted.flags & FI_MULTI_RECV != 0 {
            let multi = MultiBuffer {
                used: 0,
                min_free: port.min_multi_recv,
                landing: 0,
                is_retired: false,
            };
            receipt.multi = Some(self.core.multi_buffers.insert(multi) as u32);
            self.receive_many(place, pattern, Receive { receipt, buffers });
        } else if let Some(key) = self.core.find_arrival(place, pattern) {
            self.core.deliver(key, Some(Receive { receipt, buffers }));
        } else {
            self.core.inbox(place).posted.push(pattern, Receive { receipt, buffers });
            self.core.offer_to_held();
        }
        self.follow_up(pattern.source());
        Ok(())
    }

    fn receive_many(&mut self, place: Place, pattern: Pattern, receive: Receive) {
        let key = receive.receipt.multi.map_or(usize::MAX, |key| key as usize);
        let node = self.core.inbox(place).posted.push(pattern, receive);
        while self.core.multi_buffers.get(key).is_some_and(|multi| !multi.is_retired)
            && let Some(arrival) = self.core.find_arrival(place, pattern)
            && let Some(part) =
                self.core.take_from(place, node, self.core.arrival(arrival).envelope.len)
        {
            self.core.deliver(arrival, Some(part));
        }
        self.core.offer_to_held();
    }

    /// Sends what a match has left to send. A receive that names a lost peer is not left waiting
    /// for ever: unless the peer is back, the attempt to reach it fails the receive.
    #[inline]
    fn follow_up(&mut self, source: PeerId) {
        if source != ANY_SOURCE
            && self.core.peers[source].is_lost
            && self.core.peers[source].channel.is_none()
        {
            let _ = self.dial(source);
        }
        if !self.core.connections.scheduled.is_empty() {
            self.pump_scheduled();
        }
    }

    #[inline]
    fn receipt(&self, wanted: &Wanted) -> Receipt {
        let is_reported =
            self.core.receive_ports[usize::from(wanted.port)].port.reports(wanted.flags);
        let is_deferred = wanted.flags & DEFERRED != 0;
        Receipt {
            context: wanted.context,
            is_reported,
            is_deferred,
            multi: None,
            posted_at: self.core.last_tick,
        }
    }

    /// Reports the oldest message that fits. `FI_CLAIM` sets it aside, and `FI_DISCARD` drops it.
    pub fn peek(&mut self, wanted: &Wanted) -> Result<()> {
        let is_claim = wanted.flags & FI_CLAIM != 0;
        if is_claim && (wanted.context == 0 || self.core.claimed.contains_key(&wanted.context)) {
            return Err(Error::INVAL);
        }
        let (pattern, core) = (self.core.pattern(wanted)?, &mut self.core);
        if core.receive_ports[usize::from(wanted.port)].port.is_backlogged() {
            return Err(Error::AGAIN);
        }
        let Some(key) = core.find_arrival(wanted.place(), pattern) else {
            let flags = FI_RECV | message_flags(wanted.queue);
            let miss = Completion {
                context: wanted.context,
                flags,
                tag: wanted.tag,
                source: FI_ADDR_NOTAVAIL,
                ..Completion::default()
            };
            core.receive_ports[usize::from(wanted.port)]
                .port
                .fail(None, Problem::from(Error::NOMSG).entry(miss));
            // For the next peek. MPICH counts on finding only what its last progress has seen.
            self.seek_held(wanted.place(), pattern);
            self.progress();
            return Ok(());
        };
        self.report_message(wanted, key);
        if wanted.flags & FI_DISCARD != 0 {
            self.core.deliver(key, None);
        } else if is_claim {
            self.core.inbox(key.place).unexpected.hide(key.node);
            self.core.claimed.insert(wanted.context, key);
        }
        self.follow_up(ANY_SOURCE);
        Ok(())
    }

    /// A peek's answer is its entry, so selective completion does not suppress it.
    fn report_message(&mut self, wanted: &Wanted, key: ArrivalId) {
        let envelope = self.core.arrival(key).envelope;
        let completion = self.core.describe(&envelope, wanted.context);
        self.core.receive_ports[usize::from(wanted.port)].port.report(completion);
    }

    /// Receives, or with `FI_DISCARD` drops, the message that a peek claimed for this context.
    pub fn receive_claimed(&mut self, wanted: &Wanted, buffers: BuffersMut) -> Result<()> {
        let key = self.core.claimed.remove(&wanted.context).ok_or(Error::INVAL)?;
        if wanted.flags & FI_DISCARD != 0 {
            self.report_message(wanted, key);
            self.core.deliver(key, None);
        } else {
            self.core.deliver(key, Some(Receive { receipt: self.receipt(wanted), buffers }));
        }
        self.follow_up(ANY_SOURCE);
        Ok(())
    }

    /// Ends one operation with this context, if there is one that has not begun.
    pub fn cancel(&mut self, context: usize) {
        for place in self.core.places().filter(|place| place.queue != Queue::Internal) {
            let found = self.core.inbox(place).posted.iter().find(|(_, _, receive)| {
                receive.receipt.context == context && !receive.receipt.is_deferred
            });
            if let Some((node, tag)) = found.map(|(node, pattern, _)| (node, pattern.tag())) {
                return self.core.fail_posted(place, node, tag, Error::CANCELED.into());
            }
        }
        if self.core.cancel_transmit(context) {
            self.follow_up(ANY_SOURCE);
        } else {
            self.core.cancel_late(context);
        }
    }
}

impl Core {
    #[inline]
    pub fn pattern(&mut self, wanted: &Wanted) -> Result<Pattern> {
        let source = if wanted.from == FI_ADDR_UNSPEC {
            ANY_SOURCE
        } else {
            self.peers.resolve(wanted.from)?
        };
        Ok(Pattern::new(wanted.tag, wanted.ignore, source))
    }
}
