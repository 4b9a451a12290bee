//! An engine whose receives are posted on a shared receive context.
#![forbid(unsafe_code)]

use std::any::Any;

use super::{Envelope, Receive};
use crate::address::Address;
use crate::proto::completion::ErrorDetail;
use crate::proto::conn::peers::PeerId;
use crate::proto::engine::Core;
use crate::proto::wire::Queue;

/// Marks the key of a multi-receive buffer that is the shared context's.
pub const SHARED_BUFFER: u32 = 1 << 31;

pub trait SharedRx: Any + Send + Sync {
    /// Takes the context's receive for a new message, which `core` is otherwise about to keep.
    fn take_receive(&self, core: &mut Core, envelope: &Envelope) -> Option<Receive>;

    /// Runs `work` on the engine that holds the context's receives.
    fn in_pool(&self, work: &mut dyn FnMut(&mut Core));
}

impl Core {
    #[inline(never)]
    pub fn take_shared_receive(&mut self, envelope: &Envelope) -> Option<Receive> {
        let shared = self.membership.clone().filter(|_| envelope.place().queue != Queue::Internal);
        shared?.take_receive(self, envelope)
    }

    /// Each engine numbers peers itself. Without a vector, no receive names one.
    pub fn own_id_for(&mut self, address: &Address) -> Option<PeerId> {
        self.peers.vector()?;
        self.sweep_peers();
        Some(self.peers.at(address))
    }

    /// A message has ended in a multi-receive buffer: `FI_MULTI_RECV` if that releases it.
    #[inline]
    pub fn end_landing(&mut self, key: u32) -> u64 {
        if key & SHARED_BUFFER != 0 {
            let mut flags = 0;
            if let Some(shared) = &self.membership {
                shared.in_pool(&mut |pool| flags = pool.end_landing(key & !SHARED_BUFFER));
            }
            return flags;
        }
        self.multi_buffers[key as usize].landing -= 1;
        self.release_if_done(key)
    }

    pub fn fail_shared_receives_from(&self, lost: PeerId, detail: &ErrorDetail) {
        let Some(shared) = &self.membership else { return };
        shared.in_pool(&mut |pool| {
            if let Some(lost) = pool.own_id_for(&self.peers[lost].address) {
                pool.fail_receives(|_| true, Some(lost), detail);
            }
        });
    }
}
