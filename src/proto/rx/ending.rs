//! How a receive ends.

use super::{Envelope, Place, Receive, RxCompletionInfo};
use crate::abi::{FI_ADDR_NOTAVAIL, FI_MULTI_RECV, FI_RECV, FI_REMOTE_CQ_DATA, FI_SOURCE_ERR};
use crate::error::{Error, Failure};
use crate::link::api::Header;
use crate::object::cq::{Completion, CqErrEntry};
use crate::proto::completion::{Counted, Outcome, message_flags, unmatched};
use crate::proto::conn::peers::PeerId;
use crate::proto::engine::Core;
use crate::proto::matching::NodeId;
use crate::proto::wire::{Queue, flag};

impl Core {
    /// The entry that describes a message, for a receive or a peek.
    #[inline(always)]
    pub(super) fn describe(&mut self, envelope: &Envelope, context: usize) -> Completion {
        let Header { data, tag, .. } = envelope.header;
        let has_data = envelope.header.flags & flag::HAS_DATA != 0;
        let source = self.peers.source(envelope.peer, self.settings.caps);
        let data_flag = if has_data { FI_REMOTE_CQ_DATA } else { 0 };
        let flags = FI_RECV | message_flags(envelope.place().queue) | data_flag;
        Completion { context, flags, len: envelope.len, buf: 0, data, tag, source }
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
        let ctx = &self.rx.contexts[usize::from(place.ctx)].completer;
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
        let mut completion = self.describe(&envelope, rx_info.context);
        (completion.buf, completion.len) = (buf, envelope.len - overflow);
        if let Some(key) = rx_info.multi {
            completion.flags |= self.end_landing(key);
            // Empty messages use none of the buffer, so only this bounds their entries.
            self.needs_attention |= self.rx.completer(place.ctx).is_backlogged();
        }
        let (ctx, sender) = (self.rx.completer(place.ctx), self.peers[envelope.peer].address());
        let wants_sender = self.settings.caps & FI_SOURCE_ERR != 0;
        let failure = match outcome {
            Err(detail) => detail.entry(Completion { len: 0, ..completion }),
            Ok(()) if overflow > 0 => {
                let len = envelope.len;
                let text = format!("{sender}: its message of {len} bytes met a buffer of {room}");
                CqErrEntry { overflow, ..Failure::new(Error::TRUNC, text).entry(completion) }
            }
            Ok(()) if wants_sender && completion.source == FI_ADDR_NOTAVAIL => {
                let failure = Failure::from(Error::ADDRNOTAVAIL).entry(completion);
                CqErrEntry { sender: Some(sender.clone()), ..failure }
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
    pub(super) fn fail_posted(&mut self, place: Place, node: NodeId, tag: u64, detail: Failure) {
        let Receive { rx_info, buffers } = self.rx.match_queues(place).posted.remove(node);
        if place.queue == Queue::Internal {
            return self.report_internal(rx_info.context, Err(detail.error));
        }
        let mut completion = unmatched(rx_info.context, place.queue, tag, buffers.start());
        completion.flags |= self.rx.retire(rx_info);
        self.fail_receive(place.ctx, rx_info.is_deferred, detail.entry(completion));
    }

    /// Fails the receives that are posted in the chosen places, or only those of them that name `from`.
    pub fn fail_receives(
        &mut self,
        is_chosen: impl Fn(Place) -> bool,
        from: Option<PeerId>,
        detail: &Failure,
    ) {
        for place in self.rx.places().filter(|&place| is_chosen(place)) {
            let posted = self.rx.match_queues(place).posted.iter();
            let chosen =
                posted.filter(|(_, pattern, _)| from.is_none_or(|it| it == pattern.source()));
            let chosen: Vec<_> = chosen.map(|(node, pattern, _)| (node, pattern.tag())).collect();
            for (node, tag) in chosen {
                self.fail_posted(place, node, tag, detail.clone());
            }
        }
    }
}
