//! `FI_RX_CQ_DATA`: the entry of a peer's write takes the context of a posted receive.

use super::{Envelope, Place};
use crate::limits::QUEUE_SIZE;
use crate::link::api::Header;
use crate::object::cq::Completion;
use crate::proto::conn::peers::PeerId;
use crate::proto::engine::Core;
use crate::proto::wire::Queue;

/// An entry that has yet to find its receive.
#[derive(Clone, Copy)]
pub struct Notice {
    pub ctx: u16,
    pub peer: PeerId,
    pub completion: Completion,
}

impl Core {
    #[cold]
    pub fn add_notice(&mut self, notice: Notice) {
        self.rx.notices.push_back(notice);
        self.deliver_notices();
        self.needs_attention |= self.has_notices();
    }

    /// In order, for as long as there are receives.
    pub fn deliver_notices(&mut self) {
        while let Some(&Notice { ctx, peer, mut completion }) = self.rx.notices.front() {
            let place = Place { ctx, queue: Queue::Untagged };
            let header = Header { context: ctx, flags: place.queue as u8, ..Header::default() };
            let Some(receive) = self.take_receive(&Envelope { header, len: 0, peer }) else {
                return;
            };
            self.rx.notices.pop_front();
            completion.context = receive.rx_info.context;
            completion.flags |= receive.rx_info.multi.map_or(0, |key| self.end_landing(key));
            let completer = self.rx.completer(ctx);
            completer.report(completion);
            self.needs_attention |= completer.is_backlogged();
        }
    }

    pub fn has_notices(&self) -> bool {
        !self.rx.notices.is_empty()
    }

    /// Peers' frames then wait for the program to post receives.
    pub fn has_too_many_notices(&self) -> bool {
        self.rx.notices.len() >= QUEUE_SIZE
    }
}
