//! An engine whose receives are posted on a shared receive context.

use std::any::Any;
use std::sync::Arc;

use super::{Envelope, Place, Receive, UnexpectedId};
use crate::address::Address;
use crate::error::Failure;
use crate::proto::conn::peers::PeerId;
use crate::proto::engine::Core;
use crate::proto::request::RecvRequest;
use crate::proto::wire::Queue;

/// Marks the key of a multi-receive buffer that is the shared context's.
const SHARED_BUFFER: u32 = 1 << 31;

pub trait SharedRx: Any + Send + Sync {
    /// Takes the context's receive for a new message, which `core` is otherwise about to keep.
    fn take_receive(&self, core: &mut Core, envelope: &Envelope) -> Option<Receive>;

    fn pool(&self) -> &dyn Pool;
}

pub trait Pool {
    /// Runs `work` on the engine that holds the context's receives.
    fn enter(&self, work: &mut dyn FnMut(&mut Core));
}

impl Core {
    pub fn membership(&self) -> Option<&dyn SharedRx> {
        self.rx.membership.as_deref()
    }

    pub fn set_membership(&mut self, membership: Option<Arc<dyn SharedRx>>) {
        self.rx.membership = membership;
    }

    pub fn has_claimed(&self, context: usize) -> bool {
        self.rx.claimed.contains_key(&context)
    }

    /// The oldest unexpected message that a receive of the shared context accepts.
    pub fn oldest_for(&mut self, recv: &RecvRequest) -> Option<UnexpectedId> {
        let pattern = self.pattern(recv).ok()?;
        self.rx.find_unexpected(Place { ctx: 0, queue: recv.queue }, pattern)
    }

    pub fn has_unexpected(&self) -> bool {
        self.rx.all_queues().any(|(_, queues)| !queues.unexpected.is_empty())
    }

    /// Gives unexpected messages to the shared context's `newest` receive, until that is used up.
    pub fn serve_newest(&mut self, shared: &dyn Pool, newest: &mut Option<RecvRequest>) {
        while let Some(key) = newest.and_then(|recv| self.oldest_for(&recv)) {
            let receive = self.take_from_pool(shared, &self.rx.unexpected_msg(key).envelope);
            if receive.as_ref().is_none_or(|receive| receive.rx_info.multi.is_none()) {
                *newest = None;
            }
            if receive.is_some() {
                self.deliver(key, receive);
            }
        }
    }

    pub fn take_from_pool(&self, shared: &dyn Pool, envelope: &Envelope) -> Option<Receive> {
        let mut receive = None;
        shared.enter(&mut |pool| {
            let peer = pool.own_id_for(self.peers[envelope.peer].address()).unwrap_or_default();
            receive = pool.take_receive(&Envelope { peer, ..*envelope });
        });
        let mut receive = receive?;
        // The copy is this endpoint's work, so its GPU settings are the ones that count.
        if let Some(device) = receive.buffers.device().map(|device| device.under(&self.scope)) {
            receive.buffers = receive.buffers.with_device(Arc::new(device));
        }
        let rx_info = &mut receive.rx_info;
        rx_info.is_reported |= self.rx.contexts[0].completer.reports(0);
        rx_info.multi = rx_info.multi.map(|key| key | SHARED_BUFFER);
        Some(receive)
    }

    #[inline(never)]
    pub(super) fn take_shared_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        let shared =
            self.rx.membership.clone().filter(|_| envelope.place().queue != Queue::Internal);
        shared?.take_receive(self, envelope)
    }

    /// Each engine numbers peers itself. Without a vector, no receive names one.
    fn own_id_for(&mut self, address: &Address) -> Option<PeerId> {
        self.peers.vector()?;
        self.sweep_peers();
        Some(self.peers.at(address))
    }

    /// A message has ended in a multi-receive buffer: `FI_MULTI_RECV` if that releases it.
    #[inline]
    pub(super) fn end_landing(&mut self, key: u32) -> u64 {
        if key & SHARED_BUFFER != 0 {
            let mut flags = 0;
            if let Some(shared) = &self.rx.membership {
                shared.pool().enter(&mut |pool| flags = pool.end_landing(key & !SHARED_BUFFER));
            }
            return flags;
        }
        self.rx.multi_buffers[key as usize].landing -= 1;
        self.rx.release_if_done(key)
    }

    pub fn fail_shared_receives_from(&self, lost: PeerId, detail: &Failure) {
        let Some(shared) = &self.rx.membership else { return };
        shared.pool().enter(&mut |pool| {
            if let Some(lost) = pool.own_id_for(self.peers[lost].address()) {
                pool.fail_receives(|_| true, Some(lost), detail);
            }
        });
    }
}
