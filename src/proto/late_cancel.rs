//! Cancelling an operation that can no longer be stopped.
//!
//! It may still succeed. If it fails instead, or has failed unread, its error is `FI_ECANCELED`:
//! Mercury ignores any other error of an operation that it has cancelled, and waits for ever.
#![forbid(unsafe_code)]

use super::engine::Core;
use super::request::CANCELLED;
use super::rndv::Landing;
use super::rx::Receive;
use super::triggered::DEFERRED_PORT;
use super::wire::Queue;

impl Core {
    pub fn cancel_late(&mut self, context: usize) {
        let general = self.outbound.iter_mut().map(|(_, operation)| &mut operation.notice);
        let mut notices = general.chain(self.briefs.iter_mut().map(|(_, brief)| &mut brief.notice));
        if let Some(notice) =
            notices.find(|notice| notice.context == context && notice.port < DEFERRED_PORT)
        {
            notice.flags |= CANCELLED;
            return;
        }
        for (_, transfer) in &mut self.transfers {
            if let Landing::Receive(envelope, Receive { receipt, .. }) = &transfer.landing
                && receipt.context == context
                && !receipt.is_deferred
                && envelope.place().queue != Queue::Internal
            {
                transfer.is_cancelled = true;
                return;
            }
        }
        let receiving = self.receive_ports.iter().map(|receive| &receive.port);
        let mut queues = receiving.chain(&self.transmit_ports).flat_map(|port| &port.queue);
        queues.any(|queue| queue.cancel_failure(context));
    }
}
