//! Operations that a trigger starts, and the way that deferred work reports its end.
#![forbid(unsafe_code)]

use std::sync::Arc;

use slab::Slab;

use super::completion::{Counted, TxCompletionInfo, unmatched};
use super::engine::{Core, Engine};
use super::request::{DEFERRED, RecvRequest, TxRequest, Work};
use crate::abi::{FI_ADDR_UNSPEC, FI_COMPLETION};
use crate::error::{Error, Failure, Result};
use crate::object::Held;
use crate::object::buffer::BuffersMut;
use crate::object::counter::Counter;
use crate::object::cq::{Completion, CqErrEntry};
use crate::object::progress::Side;

/// Stands for no transmit context: the operation's context is the key of a `DeferredCompletion`.
pub const DEFERRED_CTX: u16 = u16::MAX - 1;

#[derive(Clone)]
pub enum Request {
    Transmit(TxRequest, Box<Work>),
    Receive(RecvRequest, BuffersMut),
}

pub struct TriggeredOp {
    pub request: Request,
    /// For deferred work, which the endpoint reports only if it has `FI_COMPLETION`.
    pub deferral: Option<Deferral>,
}

#[derive(Clone)]
pub struct Deferral {
    pub completion_counter: Option<Held<Counter>>,
}

/// Who hears of the end of deferred work that has started.
struct DeferredCompletion {
    side: Side,
    context: usize,
    is_reported: bool,
    counter: Option<Held<Counter>>,
}

#[derive(Default)]
pub struct Deferred(Slab<DeferredCompletion>);

impl Deferred {
    /// The transmit context that an operation was posted on.
    pub fn context_of(&self, tx_info: TxCompletionInfo) -> u16 {
        match (tx_info.ctx == DEFERRED_CTX).then(|| self.0[tx_info.context].side) {
            Some(Side::Transmit(ctx)) => ctx,
            _ => tx_info.ctx,
        }
    }

    pub fn silence(&mut self) {
        self.0.iter_mut().for_each(|(_, deferred)| deferred.counter = None);
    }
}

impl Core {
    /// Refuses now what would be refused for certain later.
    pub fn check_triggered(&mut self, request: &Request) -> Result<()> {
        match request {
            Request::Receive(RecvRequest { from: FI_ADDR_UNSPEC, .. }, _) => Ok(()),
            Request::Receive(recv, _) => self.peers.resolve(recv.from).map(drop),
            Request::Transmit(request, _) => self.peers.resolve(request.to).map(drop),
        }
    }

    /// The request as the engine takes it: for deferred work, one that ends in `end_deferred`.
    fn redirect(&mut self, call: &TriggeredOp) -> Request {
        let mut request = call.request.clone();
        let Some(deferral) = &call.deferral else { return request };
        let (side, context, flags) = match &mut request {
            Request::Transmit(request, _) => {
                let ctx = std::mem::replace(&mut request.ctx, DEFERRED_CTX);
                (Side::Transmit(ctx), &mut request.context, request.flags)
            }
            Request::Receive(recv, _) => {
                recv.flags |= DEFERRED;
                (Side::Receive(recv.ctx), &mut recv.context, recv.flags)
            }
        };
        let is_reported = flags & FI_COMPLETION != 0;
        let counter = deferral.completion_counter.clone();
        let deferred = DeferredCompletion { side, context: *context, is_reported, counter };
        *context = self.deferred.0.insert(deferred);
        request
    }

    /// Ends an operation that never started.
    pub fn fail_triggered(&mut self, call: &TriggeredOp, error: Error) {
        match self.redirect(call) {
            Request::Transmit(request, work) => {
                self.report_failure(request.tx_info(), &work, error.into())
            }
            Request::Receive(recv, buffers) => {
                let completion = unmatched(recv.context, recv.queue, recv.tag, buffers.start());
                let failure = Failure::from(error).entry(completion);
                self.fail_receive(recv.ctx, call.deferral.is_some(), failure);
            }
        }
    }

    pub fn fail_receive(&mut self, ctx: u16, is_deferred: bool, failure: CqErrEntry) {
        if is_deferred {
            self.end_deferred(Counted::Message, Err(failure));
        } else {
            self.completer(Side::Receive(ctx)).fail(Some(Counted::Message), failure);
        }
    }

    /// The entry's context is the key of the operation's `DeferredCompletion`.
    #[cold]
    pub fn end_deferred(&mut self, counted: Counted, outcome: Result<Completion, CqErrEntry>) {
        let entry = *outcome.as_ref().unwrap_or_else(|failure| &failure.completion);
        let DeferredCompletion { side, context, is_reported, counter } =
            self.deferred.0.remove(entry.context);
        let (ctx, completion) = (self.completer(side), Completion { context, ..entry });
        let own_counter = ctx.counter(counted).filter(|own| {
            is_reported && !counter.as_ref().is_some_and(|it| Arc::ptr_eq(it.arc(), own.arc()))
        });
        let counters = own_counter.into_iter().chain(&counter);
        match outcome {
            Ok(_) => {
                if is_reported {
                    ctx.report(completion);
                }
                counters.for_each(|counter| counter.complete(completion.len));
            }
            Err(failure) => {
                ctx.fail(None, CqErrEntry { completion, ..failure });
                counters.for_each(|counter| counter.fail());
            }
        }
    }
}

impl Engine {
    /// Fails only with `FI_EAGAIN`. Any other refusal ends the operation, as its caller is gone.
    pub fn start_triggered(&mut self, call: &TriggeredOp) -> Result<()> {
        let key = self.core.deferred.0.vacant_key();
        let outcome = match self.core.redirect(call) {
            Request::Transmit(request, work) => self.transmit(&request, *work),
            Request::Receive(recv, buffers) => self.receive(&recv, buffers),
        };
        let Err(error) = outcome else { return Ok(()) };
        if call.deferral.is_some() {
            self.core.deferred.0.remove(key);
        }
        if error == Error::AGAIN {
            return outcome;
        }
        self.core.fail_triggered(call, error);
        Ok(())
    }
}
