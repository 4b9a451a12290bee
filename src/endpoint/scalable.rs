//! Closing one context of a scalable endpoint while the others go on.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use super::Endpoint;
use super::binding::Bound;
use crate::error::{Error, Result};
use crate::link::api::{ChannelId, Fault, Transport};
use crate::link::{self, Links};
use crate::object::progress::{Progress, Side};
use crate::proto::completion::{Notice, Port};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{Queue, SILENT, Work};
use crate::proto::rndv::Landing;
use crate::proto::rx::Place;
use crate::proto::triggered::DEFERRED_PORT;
use crate::proto::tx::{Outbound, Stage};

impl Outbound {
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

impl Port {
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
        let receivers = self.receive_ports.iter().map(|receive| &receive.port);
        self.transmit_ports.iter().chain(receivers).any(|port| port.uses(object))
    }

    fn is_from(&self, notice: Notice, port: u16) -> bool {
        notice.port == port
            || (notice.port == DEFERRED_PORT
                && self.tallies[notice.context].side == Side::Transmit(port))
    }
}

impl Engine<Links> {
    /// A transfer cannot be stopped half-way, and the program is about to have its memory back.
    fn break_off(&mut self, channel: ChannelId) {
        let fault = Fault::new(Error::CANCELED, "a context was closed in the middle of a transfer");
        self.transport.abort(channel, fault, &mut self.core);
    }

    pub(super) fn abandon_landings(&mut self, port: u16) {
        while let Some(channel) = self.core.transfers.iter().find_map(|(_, transfer)| {
            matches!(&transfer.landing, Landing::Receive(envelope, _) if envelope.place().port == port)
                .then_some(transfer.channel)
        }) {
            self.break_off(channel);
        }
    }

    fn abandon_transmits(&mut self, port: u16) {
        let core = &mut self.core;
        let mut busy = Vec::new();
        for (_, brief) in core.briefs.iter_mut().filter(|(_, brief)| brief.notice.port == port) {
            brief.notice.flags |= SILENT;
            busy.extend((brief.result.len() > 0).then_some(brief.channel));
        }
        let own =
            core.outbound.iter().filter(|(_, operation)| core.is_from(operation.notice, port));
        for id in own.map(|(id, _)| id).collect::<Vec<_>>() {
            let operation = &mut core.outbound[id];
            operation.notice.flags |= SILENT;
            if operation.stage == Stage::Queued {
                core.connections[operation.channel].requests.retain(|&queued| queued != id as u32);
                core.end_outbound(id as u32, Err(Error::CANCELED.into()));
            } else if operation.uses_memory() {
                busy.push(operation.channel);
            }
        }
        for channel in busy {
            if self.core.connections.get_mut(channel).is_some() {
                self.break_off(channel);
            }
        }
    }

    /// Gives back what the context was bound to.
    fn close_side(&mut self, side: Side) -> Port {
        if let Side::Transmit(_) = side {
            self.deliver_owed_frames(Instant::now() + link::linger_time());
        }
        let closed = std::mem::take(self.core.port(side));
        match side {
            Side::Transmit(port) => self.abandon_transmits(port),
            Side::Receive(port) => {
                let is_own = |place: Place| place.port == port && place.queue != Queue::Internal;
                self.core.fail_receives(is_own, None, &Error::CANCELED.into());
                self.abandon_landings(port);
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
