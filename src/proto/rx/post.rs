//! Posting, peeking, claiming and cancelling receives.

use super::{MultiBuffer, Place, Receive, RxCompletionInfo, UnexpectedId};
use crate::abi::{FI_ADDR_UNSPEC, FI_CLAIM, FI_DISCARD, FI_MULTI_RECV};
use crate::error::{Error, Failure, Result};
use crate::limits::QUEUE_SIZE;
use crate::object::buffer::BuffersMut;
use crate::proto::completion::unmatched;
use crate::proto::conn::peers::PeerId;
use crate::proto::engine::{Core, Engine};
use crate::proto::matching::{ANY_SOURCE, Pattern};
use crate::proto::request::{DEFERRED, Queue, RecvRequest};

impl RecvRequest {
    #[inline(always)]
    fn place(&self) -> Place {
        Place { ctx: self.ctx, queue: self.queue }
    }
}

impl Engine {
    #[inline(never)]
    pub fn receive(&mut self, recv: &RecvRequest, buffers: BuffersMut) -> Result<()> {
        let (pattern, place, mut rx_info) =
            (self.core.pattern(recv)?, recv.place(), self.rx_info(recv));
        let ctx = &self.core.rx.contexts[usize::from(place.ctx)];
        if ctx.completer.is_backlogged()
            || ctx.queues[place.queue as usize].posted.len() >= QUEUE_SIZE
        {
            return Err(self.try_later());
        }
        if recv.flags & FI_MULTI_RECV != 0 {
            let min_free = ctx.min_multi_recv;
            let multi = MultiBuffer { used: 0, min_free, landing: 0, is_retired: false };
            rx_info.multi = Some(self.core.rx.multi_buffers.insert(multi) as u32);
            self.receive_many(place, pattern, Receive { rx_info, buffers });
        } else if let Some(key) = self.core.rx.find_unexpected(place, pattern) {
            self.core.deliver(key, Some(Receive { rx_info, buffers }));
        } else {
            self.core.rx.match_queues(place).posted.push(pattern, Receive { rx_info, buffers });
            self.core.offer_to_held();
        }
        self.follow_up(pattern.source());
        Ok(())
    }

    fn receive_many(&mut self, place: Place, pattern: Pattern, receive: Receive) {
        let key = receive.rx_info.multi.map_or(usize::MAX, |key| key as usize);
        let node = self.core.rx.match_queues(place).posted.push(pattern, receive);
        while self.core.rx.multi_buffers.get(key).is_some_and(|multi| !multi.is_retired)
            && let Some(id) = self.core.rx.find_unexpected(place, pattern)
            && let len = self.core.rx.unexpected_msg(id).envelope.len
            && let Some(part) = self.core.rx.take_from(place, node, len)
        {
            self.core.deliver(id, Some(part));
        }
        self.core.offer_to_held();
    }

    /// Sends what a match has left to send. A receive that names a lost peer is not left waiting
    /// for ever: unless the peer is back, the attempt to reach it fails the receive.
    #[inline]
    fn follow_up(&mut self, source: PeerId) {
        if source != ANY_SOURCE
            && self.core.peers[source].is_lost()
            && self.core.peers[source].conn().is_none()
        {
            let _ = self.connect_to(source);
        }
        if !self.core.conns.scheduled().is_empty() {
            self.progress_scheduled();
        }
    }

    #[inline]
    fn rx_info(&self, recv: &RecvRequest) -> RxCompletionInfo {
        RxCompletionInfo {
            context: recv.context,
            is_reported: self.core.rx.contexts[usize::from(recv.ctx)].completer.reports(recv.flags),
            is_deferred: recv.flags & DEFERRED != 0,
            multi: None,
            posted_at: self.core.clock.stamp(),
        }
    }

    /// Reports the oldest message that fits. `FI_CLAIM` sets it aside, and `FI_DISCARD` drops it.
    pub fn peek(&mut self, recv: &RecvRequest) -> Result<()> {
        let is_claim = recv.flags & FI_CLAIM != 0;
        if is_claim && (recv.context == 0 || self.core.rx.claimed.contains_key(&recv.context)) {
            return Err(Error::INVAL);
        }
        let (pattern, core) = (self.core.pattern(recv)?, &mut self.core);
        if core.rx.completer(recv.ctx).is_backlogged() {
            return Err(Error::AGAIN);
        }
        let Some(key) = core.rx.find_unexpected(recv.place(), pattern) else {
            let miss = unmatched(recv.context, recv.queue, recv.tag, 0);
            core.rx.completer(recv.ctx).fail(None, Failure::from(Error::NOMSG).entry(miss));
            // For the next peek. MPICH counts on finding only what its last progress has seen.
            self.seek_held(recv.place(), pattern);
            self.progress();
            return Ok(());
        };
        self.report_message(recv, key);
        if recv.flags & FI_DISCARD != 0 {
            self.core.deliver(key, None);
        } else if is_claim {
            self.core.rx.match_queues(key.place).unexpected.hide(key.node);
            self.core.rx.claimed.insert(recv.context, key);
        }
        self.follow_up(ANY_SOURCE);
        Ok(())
    }

    /// A peek's answer is its entry, so selective completion does not suppress it.
    fn report_message(&mut self, recv: &RecvRequest, key: UnexpectedId) {
        let envelope = self.core.rx.unexpected_msg(key).envelope;
        let completion = self.core.describe(&envelope, recv.context);
        self.core.rx.completer(recv.ctx).report(completion);
    }

    /// Receives, or with `FI_DISCARD` drops, the message that a peek claimed for this context.
    pub fn receive_claimed(&mut self, recv: &RecvRequest, buffers: BuffersMut) -> Result<()> {
        let key = self.core.rx.claimed.remove(&recv.context).ok_or(Error::INVAL)?;
        if recv.flags & FI_DISCARD != 0 {
            self.report_message(recv, key);
            self.core.deliver(key, None);
        } else {
            self.core.deliver(key, Some(Receive { rx_info: self.rx_info(recv), buffers }));
        }
        self.follow_up(ANY_SOURCE);
        Ok(())
    }

    /// Ends one operation with this context, if there is one that has not begun.
    ///
    /// One that has begun may still succeed. If it fails instead, or has failed unread, its error is
    /// `FI_ECANCELED`: Mercury ignores any other of an operation that it has cancelled, and hangs.
    pub fn cancel(&mut self, context: usize) {
        for place in self.core.rx.places().filter(|place| place.queue != Queue::Internal) {
            let posted = &mut self.core.rx.match_queues(place).posted;
            let found = posted.iter().find(|(_, _, receive)| receive.has_context(context));
            if let Some((node, tag)) = found.map(|(node, pattern, _)| (node, pattern.tag())) {
                return self.core.fail_posted(place, node, tag, Error::CANCELED.into());
            }
        }
        if self.core.cancel_transmit(context) {
            self.follow_up(ANY_SOURCE);
        } else if !self.core.tx.cancel_late(context) && !self.core.rndv.cancel_late(context) {
            self.core.completers().flat_map(|it| it.queue()).any(|it| it.cancel_failure(context));
        }
    }
}

impl Core {
    #[inline]
    pub(super) fn pattern(&mut self, recv: &RecvRequest) -> Result<Pattern> {
        let source =
            if recv.from == FI_ADDR_UNSPEC { ANY_SOURCE } else { self.peers.resolve(recv.from)? };
        Ok(Pattern::new(recv.tag, recv.ignore, source))
    }
}
