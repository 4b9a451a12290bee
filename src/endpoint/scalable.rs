//! Closing one context of a scalable endpoint while the others go on.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use super::Endpoint;
use super::binding::Bound;
use crate::error::{Error, Result};
use crate::link::api::{LaneError, LaneId, Transport};
use crate::link::{self, LinkSet};
use crate::object::progress::{Progress, Side};
use crate::proto::completion::{Completer, TxCompletionInfo};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{Queue, SILENT, Work};
use crate::proto::rndv::Destination;
use crate::proto::rx::Place;
use crate::proto::triggered::DEFERRED_CTX;
use crate::proto::tx::{Stage, TxOp};

impl TxOp {
    /// Whether an operation that has begun may yet read or write the program's memory.
    fn uses_memory(&self) -> bool {
        self.stage != Stage::Awaiting
            || match &self.work {
                Work::Message { .. } => self.is_held_back(),
                Work::Write { .. } => self.is_rdma_write(),
                Work::Read { .. } => true,
                Work::Atomic { result, .. } => result.len() > 0,
            }
    }
}

impl Completer {
    fn uses(&self, object: &Bound) -> bool {
        match object {
            Bound::Completions(queue) => self.queue.iter().any(|own| Arc::ptr_eq(own.arc(), queue)),
            Bound::Counter(counter) => {
                self.counters.iter().flatten().any(|own| Arc::ptr_eq(own.arc(), counter))
            }
            _ => false,
        }
    }
}

impl Core {
    fn uses(&self, object: &Bound) -> bool {
        let receivers = self.rx_contexts.iter().map(|receive| &receive.completer);
        self.tx_contexts.iter().chain(receivers).any(|ctx| ctx.uses(object))
    }

    fn is_from(&self, tx_info: TxCompletionInfo, ctx: u16) -> bool {
        tx_info.ctx == ctx
            || (tx_info.ctx == DEFERRED_CTX
                && self.deferred[tx_info.context].side == Side::Transmit(ctx))
    }
}

impl Engine<LinkSet> {
    /// A transfer cannot be stopped half-way, and the program is about to have its memory back.
    fn break_off(&mut self, lane: LaneId) {
        let fault =
            LaneError::new(Error::CANCELED, "a context was closed in the middle of a transfer");
        self.transport.abort(lane, fault, &mut self.core);
    }

    pub(super) fn abandon_landings(&mut self, ctx: u16) {
        while let Some(lane) = self.core.rndv_ops.iter().find_map(|(_, rndv)| {
            matches!(&rndv.landing, Destination::Receive(envelope, _) if envelope.place().ctx == ctx)
                .then_some(rndv.lane)
        }) {
            self.break_off(lane);
        }
    }

    fn abandon_transmits(&mut self, ctx: u16) {
        let core = &mut self.core;
        let mut busy = Vec::new();
        for (_, short) in core.short_rmas.iter_mut().filter(|(_, short)| short.tx_info.ctx == ctx) {
            short.tx_info.flags |= SILENT;
            busy.extend((short.result.len() > 0).then_some(short.lane));
        }
        let own = core.tx_ops.iter().filter(|(_, operation)| core.is_from(operation.tx_info, ctx));
        for id in own.map(|(id, _)| id).collect::<Vec<_>>() {
            let operation = &mut core.tx_ops[id];
            operation.tx_info.flags |= SILENT;
            if operation.stage == Stage::Queued {
                core.connections[operation.lane].requests.retain(|&queued| queued != id as u32);
                core.end_tx_op(id as u32, Err(Error::CANCELED.into()));
            } else if operation.uses_memory() {
                busy.push(operation.lane);
            }
        }
        for lane in busy {
            if self.core.connections.get_mut(lane).is_some() {
                self.break_off(lane);
            }
        }
    }

    /// Gives back what the context was bound to.
    fn close_side(&mut self, side: Side) -> Completer {
        if let Side::Transmit(_) = side {
            self.deliver_owed_frames(Instant::now() + link::linger_time());
        }
        let closed = std::mem::take(self.core.completer(side));
        match side {
            Side::Transmit(ctx) => self.abandon_transmits(ctx),
            Side::Receive(ctx) => {
                let is_own = |place: Place| place.ctx == ctx && place.queue != Queue::Internal;
                self.core.fail_receives(is_own, None, &Error::CANCELED.into());
                self.abandon_landings(ctx);
            }
        }
        closed
    }
}

impl Endpoint {
    /// Drops the context's unfinished operations with no entry, and lets go of its queue and
    /// counters. Its unexpected messages stay, as it may be opened again.
    pub fn close_side(self: &Arc<Self>, side: Side) -> Result<()> {
        // A forked child stops here.
        self.configure(|_| Ok(()))?;
        self.domain.triggers().forget_side(&**self, side);
        let closed = self.configure(|engine| Ok(engine.close_side(side)))?;
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let core = &state.engine.as_ref().ok_or(Error::OPBADSTATE)?.core;
        let unused: Vec<_> = state
            .bound
            .extract_if(.., |object| closed.uses(object) && !core.uses(object))
            .collect();
        state.review_sleep();
        drop(guard);
        let own: Arc<dyn Progress> = self.clone();
        unused.into_iter().for_each(|object| object.detach(&own));
        Ok(())
    }
}
