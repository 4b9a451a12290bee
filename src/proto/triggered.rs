//! Operations that a trigger starts, and the way that deferred work reports its end.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::completion::{Counted, Notice, Problem};
use super::engine::{Core, Engine};
use super::request::{DEFERRED, Transmit, Wanted, Work};
use super::tx::message_flags;
use crate::abi::{FI_ADDR_NOTAVAIL, FI_ADDR_UNSPEC, FI_COMPLETION, FI_RECV};
use crate::error::{Error, Result};
use crate::link::api::Transport;
use crate::object::Held;
use crate::object::buffer::BuffersMut;
use crate::object::counter::Counter;
use crate::object::cq::{Completion, Failure};
use crate::object::progress::Side;

/// Stands for no transmit context: the operation's context is the key of a `Tally`.
pub const DEFERRED_PORT: u16 = u16::MAX - 1;

#[derive(Clone)]
pub enum Request {
    Transmit(Transmit, Box<Work>),
    Receive(Wanted, BuffersMut),
}

pub struct Postponed {
    pub request: Request,
    /// For deferred work, which the endpoint reports only if it has `FI_COMPLETION`.
    pub deferral: Option<Deferral>,
}

#[derive(Clone)]
pub struct Deferral {
    pub completion_counter: Option<Held<Counter>>,
}

/// Who hears of the end of deferred work that has started.
pub struct Tally {
    pub side: Side,
    context: usize,
    is_reported: bool,
    pub counter: Option<Held<Counter>>,
}

impl Core {
    /// Refuses now what would be refused for certain later.
    pub fn check_postponed(&mut self, request: &Request) -> Result<()> {
        match request {
            Request::Receive(Wanted { from: FI_ADDR_UNSPEC, .. }, _) => Ok(()),
            Request::Receive(Wanted { from: peer, .. }, _)
            | Request::Transmit(Transmit { to: peer, .. }, _) => {
                self.peers.resolve(*peer).map(drop)
            }
        }
    }

    /// The request as the engine takes it: for deferred work, one that ends in `end_deferred`.
    fn redirect(&mut self, call: &Postponed) -> Request {
        let mut request = call.request.clone();
        let Some(deferral) = &call.deferral else { return request };
        let (side, context, flags) = match &mut request {
            Request::Transmit(request, _) => {
                let port = std::mem::replace(&mut request.port, DEFERRED_PORT);
                (Side::Transmit(port), &mut request.context, request.flags)
            }
            Request::Receive(wanted, _) => {
                wanted.flags |= DEFERRED;
                (Side::Receive(wanted.port), &mut wanted.context, wanted.flags)
            }
        };
        let (is_reported, counter) =
            (flags & FI_COMPLETION != 0, deferral.completion_counter.clone());
        *context = self.tallies.insert(Tally { side, context: *context, is_reported, counter });
        request
    }

    /// Ends an operation that never started.
    pub fn fail_postponed(&mut self, call: &Postponed, error: Error) {
        match self.redirect(call) {
            Request::Transmit(Transmit { port, context, flags, .. }, work) => {
                self.report_failure(Notice { port, context, flags }, &work, error.into());
            }
            Request::Receive(wanted, buffers) => {
                let failure = Problem::from(error).entry(Completion {
                    context: wanted.context,
                    flags: FI_RECV | message_flags(wanted.queue),
                    buf: buffers.start(),
                    tag: wanted.tag,
                    source: FI_ADDR_NOTAVAIL,
                    ..Completion::default()
                });
                self.fail_receive(wanted.port, call.deferral.is_some(), failure);
            }
        }
    }

    pub fn fail_receive(&mut self, port: u16, is_deferred: bool, failure: Failure) {
        if is_deferred {
            self.end_deferred(Counted::Message, Err(failure));
        } else {
            self.port(Side::Receive(port)).fail(Some(Counted::Message), failure);
        }
    }

    /// The entry's context is the key of the operation's `Tally`.
    #[cold]
    pub fn end_deferred(
        &mut self,
        counted: Counted,
        outcome: std::result::Result<Completion, Failure>,
    ) {
        let entry = *outcome.as_ref().unwrap_or_else(|failure| &failure.completion);
        let Tally { side, context, is_reported, counter } = self.tallies.remove(entry.context);
        let (port, completion) = (self.port(side), Completion { context, ..entry });
        let ports_counter = port.counters[counted as usize].as_ref().filter(|own| {
            is_reported && !counter.as_ref().is_some_and(|it| Arc::ptr_eq(it.arc(), own.arc()))
        });
        let counters = ports_counter.into_iter().chain(&counter);
        match outcome {
            Ok(_) => {
                if is_reported {
                    port.report(completion);
                }
                counters.for_each(|counter| counter.complete(completion.len));
            }
            Err(failure) => {
                port.fail(None, Failure { completion, ..failure });
                counters.for_each(|counter| counter.fail());
            }
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Fails only with `FI_EAGAIN`. Any other refusal ends the operation, as its caller is gone.
    pub fn start_postponed(&mut self, call: &Postponed) -> Result<()> {
        let key = self.core.tallies.vacant_key();
        let outcome = match self.core.redirect(call) {
            Request::Transmit(request, work) => self.transmit(&request, *work),
            Request::Receive(wanted, buffers) => self.receive(&wanted, buffers),
        };
        let Err(error) = outcome else { return Ok(()) };
        if call.deferral.is_some() {
            self.core.tallies.remove(key);
        }
        if error == Error::AGAIN {
            return outcome;
        }
        self.core.fail_postponed(call, error);
        Ok(())
    }
}
