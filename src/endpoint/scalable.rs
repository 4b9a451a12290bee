//! A scalable endpoint: opening its further shards, and closing one context while the others go on.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use super::Endpoint;
use super::binding::Bound;
use crate::error::{Error, Result};
use crate::link::api::Shard;
use crate::link::{self, LinkSet};
use crate::object::Held;
use crate::object::progress::{Progress, Side};
use crate::proto::completion::Completer;
use crate::proto::engine::{Engine, Settings};
use crate::proto::request::Queue;
use crate::proto::rx::Place;

impl Completer {
    fn uses(&self, object: &Bound) -> bool {
        match object {
            Bound::Completions(queue) => {
                self.queue().is_some_and(|own| Arc::ptr_eq(own.arc(), queue))
            }
            Bound::Counter(counter) => self.counters().any(|own| Arc::ptr_eq(own.arc(), counter)),
            _ => false,
        }
    }
}

impl Engine {
    /// Gives back what the context was bound to.
    fn close_side(&mut self, side: Side) -> Completer {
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
    /// Opens a further shard of this endpoint, with its address and its GPU settings.
    #[inline(never)]
    pub fn open_shard(&self, shard: Shard, settings: Settings) -> Result<Arc<Self>> {
        let first = self.configure(|engine| engine.transport.as_first_shard())?;
        let domain = self.domain.arc();
        let mut engine =
            Engine::new(Held::new(domain), settings, LinkSet::open_shard(&first, shard)?);
        engine.core.share_scope(&self.scope);
        Ok(Self::around(domain, engine))
    }

    /// Has a further shard take the address that the first has been given.
    pub fn follow(&self, first: &Self) -> Result<()> {
        let first = first.configure(|engine| engine.transport.as_first_shard())?;
        self.before_enabling(|links| links.follow(&first))
    }

    /// Its peer may be doing the same, and waiting for any of our shards to read.
    fn deliver_owed_frames(&self, shards: &[Arc<Self>]) {
        let deadline = Instant::now() + link::linger_time();
        while self.post(|engine| Ok(engine.owes_frames())) == Ok(true) && Instant::now() < deadline
        {
            if shards
                .iter()
                .filter(|it| it.post(|engine| Ok(engine.progress())) == Ok(true))
                .count()
                == 0
            {
                std::thread::sleep(Engine::LINGER_PAUSE);
            }
        }
    }

    /// Drops the context's unfinished operations with no entry, and lets go of its queue and
    /// counters. Its unexpected messages stay, as it may be opened again.
    pub fn close_side(self: &Arc<Self>, side: Side, shards: &[Arc<Self>]) -> Result<()> {
        // A forked child stops here.
        self.configure(|_| Ok(()))?;
        self.domain.triggers().forget_side(&**self, side);
        if let Side::Transmit(_) = side {
            self.deliver_owed_frames(shards);
        }
        let closed = self.configure(|engine| Ok(engine.close_side(side)))?;
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let core = &state.engine.as_ref().ok_or(Error::OPBADSTATE)?.core;
        let is_unused = |object: &mut Bound| {
            closed.uses(object) && !core.completers().any(|it| it.uses(object))
        };
        let unused: Vec<_> = state.bound.extract_if(.., is_unused).collect();
        state.review_sleep();
        drop(guard);
        let own: Arc<dyn Progress> = self.clone();
        unused.into_iter().for_each(|object| object.detach(&own));
        Ok(())
    }
}
