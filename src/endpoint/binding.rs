//! Binding an endpoint to its address vector, queues and counters.

use std::sync::Arc;

use super::Endpoint;
use super::shared::SharedTransmit;
use crate::error::{Error, Result};
use crate::object::Held;
use crate::object::av::AddressVector;
use crate::object::counter::Counter;
use crate::object::cq::CompletionQueue;
use crate::object::event_queue::EventQueue;
use crate::object::progress::{Progress, Side};
use crate::object::wait::Waitable;
use crate::proto::completion::Counted;
use crate::proto::engine::Core;

/// An object that drives the endpoint when it is read.
pub enum Bound {
    Completions(Arc<CompletionQueue>),
    Counter(Arc<Counter>),
    Events(Held<EventQueue>),
    /// It is only kept open.
    SharedTransmit(Held<SharedTransmit>),
}

impl Bound {
    pub(super) fn detach(self, own: &Arc<dyn Progress>) {
        match self {
            Self::Completions(queue) => queue.detach(own),
            Self::Counter(counter) => counter.detach(own),
            Self::Events(queue) => queue.detach(own),
            Self::SharedTransmit(context) => drop(context),
        }
    }

    pub(super) fn wake_sleepers(&self) {
        match self {
            Self::Completions(queue) => queue.wait().wake(),
            Self::Counter(counter) => counter.wait().wake(),
            Self::Events(queue) => queue.wait().wake(),
            Self::SharedTransmit(_) => {}
        }
    }
}

impl Endpoint {
    pub(super) fn check_domain(&self, other: &crate::object::domain::Domain) -> Result<()> {
        if std::ptr::eq(self.domain(), other) { Ok(()) } else { Err(Error::DOMAIN) }
    }

    fn check_free(&self, is_taken: impl FnOnce(&mut Core) -> bool) -> Result<()> {
        if self.with_core(is_taken)? { Err(Error::INVAL) } else { Ok(()) }
    }

    pub fn bind_vector(self: &Arc<Self>, vector: &Arc<AddressVector>) -> Result<()> {
        self.check_domain(vector.domain())?;
        self.configure(|engine| match engine.core.vector() {
            Some(bound) if Arc::ptr_eq(bound.arc(), vector) => Ok(()),
            Some(_) => Err(Error::INVAL),
            None => {
                engine.core.set_vector(Some(Held::new(vector)));
                Ok(())
            }
        })?;
        vector.watch(Arc::downgrade(self) as _);
        Ok(())
    }

    /// Binds every one of `sides`, or none.
    pub fn bind_queue(
        self: &Arc<Self>,
        sides: &[Side],
        queue: &Arc<CompletionQueue>,
        selective: bool,
    ) -> Result<()> {
        self.check_domain(queue.domain())?;
        self.check_free(|core| sides.iter().any(|&side| core.completer(side).queue().is_some()))?;
        queue.attach(self.clone())?;
        self.state.lock().bound.push(Bound::Completions(queue.clone()));
        self.with_core(|core| {
            for &side in sides {
                core.completer(side).bind_queue(Some(Held::new(queue)), selective);
            }
        })
    }

    /// Has `counter` count those of the `sides`' operations that `flags` name.
    pub fn bind_counter(
        self: &Arc<Self>,
        sides: &[Side],
        counter: &Arc<Counter>,
        flags: u64,
    ) -> Result<()> {
        self.check_domain(counter.domain())?;
        let slots_of = |&side: &Side| {
            let kinds = match side {
                Side::Transmit(_) => Counted::TRANSMIT_FLAGS,
                Side::Receive(_) => Counted::RECEIVE_FLAGS,
            };
            let named = kinds.into_iter().filter(move |(flag, _)| flags & flag != 0);
            named.map(move |(_, kind)| (side, kind))
        };
        let slots = || sides.iter().flat_map(slots_of);
        self.check_free(|core| {
            slots().any(|(side, kind)| core.completer(side).counter(kind).is_some())
        })?;
        counter.attach(self.clone())?;
        self.state.lock().bound.push(Bound::Counter(counter.clone()));
        self.configure(|engine| {
            for (side, kind) in slots() {
                engine.core.completer(side).bind_counter(kind, Held::new(counter));
                if matches!(side, Side::Receive(_)) && kind != Counted::Message {
                    engine.transport.hide_regions();
                }
            }
            Ok(())
        })
    }

    /// Gives the bound event queue, and has reading it drive the endpoint from now on.
    pub fn be_driven_by_events(self: &Arc<Self>) -> Result<Held<EventQueue>> {
        let queue = self.state.lock().bound.iter().find_map(|bound| match bound {
            Bound::Events(queue) => Some(queue.clone()),
            _ => None,
        });
        let queue = queue.ok_or(Error::NOEQ)?;
        queue.attach(self.clone()).map(|()| queue)
    }

    /// An unconnected endpoint's only events are joins, so the queue does not drive it before one.
    pub fn bind_events(self: &Arc<Self>, queue: &Arc<EventQueue>) -> Result<()> {
        self.report_connection_to(queue)?;
        self.state.lock().bound.push(Bound::Events(Held::new(queue)));
        Ok(())
    }

    /// Whether anything would tell the program how the operations of `side` end.
    pub fn is_observed(&self, side: Side) -> Result<bool> {
        self.with_core(|core| core.completer(side).is_bound())
    }

    pub fn min_multi_recv(&self, ctx: u16) -> Result<usize> {
        self.with_core(|core| *core.min_multi_recv(ctx))
    }

    /// It holds for buffers posted from now on.
    pub fn set_min_multi_recv(&self, ctx: u16, size: usize) -> Result<()> {
        self.with_core(|core| *core.min_multi_recv(ctx) = size)
    }

    /// Called with no lock held: a queue holds its own while it drives the endpoint.
    pub(super) fn unbind_all(self: &Arc<Self>) {
        let own: Arc<dyn Progress> = self.clone();
        self.domain.detach(&own);
        let bound = std::mem::take(&mut self.state.lock().bound);
        bound.into_iter().for_each(|object| object.detach(&own));
    }
}
