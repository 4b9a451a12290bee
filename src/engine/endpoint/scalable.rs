//! Closing one context of a scalable endpoint while the others go on.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use super::Endpoint;
use super::binding::{Bound, Side};
use super::outbound::{Outbound, Stage};
use super::port::Port;
use super::request::{SILENT, Work};
use super::state::{Core, Engine};
use super::transfer::Landing;
use crate::engine::progress::Progress;
use crate::error::{Error, Result};
use crate::link::transport::{ChannelId, Fault, Transport};
use crate::link::{self, Links};

impl Outbound {
    /// Whether an operation that has begun may yet read or write the program's memory.
    fn uses_memory(&self) -> bool {
        self.stage == Stage::Streaming
            || match &self.work {
                Work::Message { .. } => self.is_held_back(),
                Work::Write { .. } => false,
                Work::Read { .. } => true,
                Work::Atomic { result, .. } => result.len() > 0,
            }
    }
}

impl Core {
    fn is_using(&self, object: &Bound) -> bool {
        let receivers = self.receive_ports.iter().map(|receive| &receive.port);
        let mut ports = self.transmit_ports.iter().chain(receivers);
        match object {
            Bound::Completions(queue) => {
                ports.any(|port| port.queue.iter().any(|own| Arc::ptr_eq(own.arc(), queue)))
            }
            Bound::Counter(counter) => ports
                .flat_map(|port| port.counters.iter().flatten())
                .any(|own| Arc::ptr_eq(own.arc(), counter)),
            _ => true,
        }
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

    fn close_transmit_port(&mut self, port: u16) {
        self.deliver_owed_frames(Instant::now() + link::linger_time());
        self.core.transmit_ports[usize::from(port)] = Port::default();
        let own = self.core.outbound.iter().filter(|(_, operation)| operation.notice.port == port);
        for id in own.map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(operation) = self.core.outbound.get_mut(id) else { continue };
            operation.notice.flags |= SILENT;
            let channel = operation.channel;
            if operation.stage == Stage::Queued {
                self.core.connections[channel].requests.retain(|&queued| queued != id as u32);
                self.core.withdraw(id as u32);
            } else if operation.uses_memory() {
                self.break_off(channel);
            }
        }
    }

    fn close_receive_port(&mut self, port: u16) {
        self.core.receive_ports[usize::from(port)].port = Port::default();
        self.core.fail_receives(|place, _| place.port == port, &Error::CANCELED.into());
        self.abandon_landings(port);
    }
}

impl Endpoint {
    /// Drops the context's unfinished operations with no entry, and lets go of its queue and
    /// counters. Its unexpected messages stay, as it may be opened again.
    pub fn close_side(self: &Arc<Self>, side: Side) -> Result<()> {
        self.configure(|engine| {
            match side {
                Side::Transmit(port) => engine.close_transmit_port(port),
                Side::Receive(port) => engine.close_receive_port(port),
            }
            Ok(())
        })?;
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let core = &state.engine.as_ref().ok_or(Error::OPBADSTATE)?.core;
        let unused: Vec<_> = state.bound.extract_if(.., |object| !core.is_using(object)).collect();
        state.review_sleep();
        drop(guard);
        let own: Arc<dyn Progress> = self.clone();
        unused.into_iter().for_each(|object| object.detach(&own));
        Ok(())
    }
}
