//! What a trigger does when its time comes.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use crate::error::Error;
use crate::object::Held;
use crate::object::counter::Counter;
use crate::object::progress::Side;

/// An endpoint on which triggers start operations.
pub trait Target: Send + Sync {
    /// Makes progress. Returns whether anything moved, and whether a transmit is under way.
    fn drive(&self) -> (bool, bool);
}

/// An operation that has been posted on a `Target`, and waits for its trigger.
pub trait Pending: Send {
    fn context(&self) -> usize;
    fn side(&self) -> Side;
    /// Returns false if the endpoint has no room for it yet.
    fn start(&self) -> bool;
    fn fail(&self, error: Error);
}

pub enum Deed {
    Transfer(Arc<dyn Target>, Box<dyn Pending>),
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
    pub(super) fn endpoint(&self) -> Option<&Arc<dyn Target>> {
        match &self.deed {
            Deed::Transfer(endpoint, _) => Some(endpoint),
            Deed::Add(..) | Deed::Set(..) => None,
        }
    }

    pub(super) fn is_on(&self, endpoint: &dyn Target) -> bool {
        self.endpoint().is_some_and(|own| std::ptr::addr_eq(&**own, endpoint))
    }

    pub(super) fn is_triggered_call(&self, endpoint: &dyn Target, context: usize) -> bool {
        matches!(&self.deed, Deed::Transfer(_, call) if call.context() == context)
            && self.origin.is_none()
            && self.is_on(endpoint)
    }

    /// Returns false if the endpoint has no room for it yet.
    fn start(&self) -> bool {
        match &self.deed {
            Deed::Transfer(_, call) => return call.start(),
            Deed::Add(counter, value) => {
                counter.change(|counts| counts.successes = counts.successes.wrapping_add(*value));
            }
            Deed::Set(counter, value) => counter.change(|counts| counts.successes = *value),
        }
        true
    }

    pub(super) fn fail(self, error: Error) {
        if let Deed::Transfer(_, call) = self.deed {
            call.fail(error);
        }
    }
}

/// Leaves in the queue each action that its endpoint refuses, and those behind it on that endpoint.
pub(super) fn start_in_order(ready: &mut VecDeque<Action>) {
    let mut refusing = Vec::new();
    ready.retain(|action| {
        let endpoint = action.endpoint().map(|it| Arc::as_ptr(it).addr());
        if refusing.contains(&endpoint) {
            return true;
        }
        let is_refused = !action.start();
        refusing.extend(is_refused.then_some(endpoint));
        is_refused
    });
}
