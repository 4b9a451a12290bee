//! What a trigger does when its time comes.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use crate::engine::Held;
use crate::engine::counter::Counter;
use crate::engine::endpoint::{Endpoint, Postponed};
use crate::error::Error;

pub enum Deed {
    Transfer(Arc<Endpoint>, Box<Postponed>),
    Add(Held<Counter>, u64),
    Set(Held<Counter>, u64),
}

/// The addresses by which the program cancels deferred work.
#[derive(Clone, Copy)]
pub struct Origin {
    pub work: usize,
    pub triggering_counter: usize,
}

pub struct Action {
    pub deed: Deed,
    /// `None` for a call with `FI_TRIGGER`.
    pub origin: Option<Origin>,
}

impl Action {
    pub(super) fn endpoint(&self) -> Option<&Arc<Endpoint>> {
        match &self.deed {
            Deed::Transfer(endpoint, _) => Some(endpoint),
            Deed::Add(..) | Deed::Set(..) => None,
        }
    }

    pub(super) fn is_on(&self, endpoint: &Endpoint) -> bool {
        self.endpoint().is_some_and(|own| std::ptr::eq(&**own, endpoint))
    }

    pub(super) fn is_triggered_call(&self, endpoint: &Endpoint, context: usize) -> bool {
        matches!(&self.deed, Deed::Transfer(_, call) if call.context() == context)
            && self.origin.is_none()
            && self.is_on(endpoint)
    }

    /// Returns false if the endpoint has no room for it yet.
    fn start(&self) -> bool {
        match &self.deed {
            Deed::Transfer(endpoint, call) => {
                return endpoint.post(|engine| engine.start_postponed(call)) != Err(Error::AGAIN);
            }
            Deed::Add(counter, value) => {
                counter.change(|counts| counts.successes = counts.successes.wrapping_add(*value));
            }
            Deed::Set(counter, value) => counter.change(|counts| counts.successes = *value),
        }
        true
    }

    pub(super) fn fail(self, error: Error) {
        if let Deed::Transfer(endpoint, call) = self.deed {
            // An endpoint that has closed has nobody to tell.
            let _ = endpoint.post(|engine| {
                engine.core.fail_postponed(&call, error);
                Ok(())
            });
        }
    }
}

/// Leaves in the queue each action that its endpoint refuses, and those behind it on that endpoint.
pub(super) fn start_in_order(ready: &mut VecDeque<Action>) {
    let mut refusing = Vec::new();
    ready.retain(|action| {
        let endpoint = action.endpoint().map(Arc::as_ptr);
        if refusing.contains(&endpoint) {
            return true;
        }
        let is_refused = !action.start();
        refusing.extend(is_refused.then_some(endpoint));
        is_refused
    });
}
