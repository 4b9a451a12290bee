//! Cancelling an operation that can no longer be stopped.
//!
//! It may still succeed. If it fails instead, or has failed unread, its error is `FI_ECANCELED`:
//! Mercury ignores any other error of an operation that it has cancelled, and waits for ever.
#![forbid(unsafe_code)]

use super::engine::Core;
use super::request::CANCELLED;
use super::rndv::Destination;
use super::rx::Receive;
use super::triggered::DEFERRED_CTX;
use super::wire::Queue;

impl Core {
    pub fn cancel_late(&mut self, context: usize) {
        let general = self.tx_ops.iter_mut().map(|(_, operation)| &mut operation.tx_info);
        let mut tx_infos =
            general.chain(self.short_rmas.iter_mut().map(|(_, short)| &mut short.tx_info));
        if let Some(tx_info) =
            tx_infos.find(|tx_info| tx_info.context == context && tx_info.ctx < DEFERRED_CTX)
        {
            tx_info.flags |= CANCELLED;
            return;
        }
        for (_, rndv) in &mut self.rndv_ops {
            if let Destination::Receive(envelope, Receive { rx_info, .. }) = &rndv.landing
                && rx_info.context == context
                && !rx_info.is_deferred
                && envelope.place().queue != Queue::Internal
            {
                rndv.is_cancelled = true;
                return;
            }
        }
        let receiving = self.rx_contexts.iter().map(|receive| &receive.completer);
        let mut queues = receiving.chain(&self.tx_contexts).flat_map(|ctx| &ctx.queue);
        queues.any(|queue| queue.cancel_failure(context));
    }
}
