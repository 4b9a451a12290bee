//! Transmit and receive contexts: where the end of each operation is reported.
//!
//! An ordinary endpoint has one port of each kind, a scalable one several.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::engine::Core;
use super::request::{CANCELLED, SILENT};
use super::rx::Inbox;
use super::wire::Queue;
use crate::abi::{
    FI_COMPLETION, FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND, FI_WRITE,
};
use crate::error::{Error, Result};
use crate::object::Held;
use crate::object::buffer::Buffers;
use crate::object::counter::Counter;
use crate::object::cq::{Completion, CompletionQueue, Failure};
use crate::object::progress::Side;

/// Stands for no transmit context: the operation is the library's own.
pub const INTERNAL_PORT: u16 = u16::MAX;
const DEFAULT_MIN_MULTI_RECV: usize = 64;

/// The context and outcome of each of the library's own operations that has ended.
pub type InternalCompletions = VecDeque<(usize, Result<usize>)>;

/// What a counter counts. The two sides of an endpoint have the same three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counted {
    Message,
    Read,
    Write,
}

impl Counted {
    pub const TRANSMIT_FLAGS: [(u64, Self); 3] =
        [(FI_SEND, Self::Message), (FI_READ, Self::Read), (FI_WRITE, Self::Write)];
    pub const RECEIVE_FLAGS: [(u64, Self); 3] =
        [(FI_RECV, Self::Message), (FI_REMOTE_READ, Self::Read), (FI_REMOTE_WRITE, Self::Write)];
}

/// Who hears of a transmit operation's end.
#[derive(Clone, Copy)]
pub struct Notice {
    pub port: u16,
    pub context: usize,
    /// The operation's flags.
    pub flags: u64,
}

impl Notice {
    /// Any failure of a cancelled operation is its cancellation.
    pub fn amend(self, problem: Problem) -> Problem {
        if self.flags & CANCELLED == 0 {
            problem
        } else {
            Problem { error: Error::CANCELED, ..problem }
        }
    }
}

#[derive(Default)]
pub struct Port {
    pub queue: Option<Held<CompletionQueue>>,
    /// `FI_COMPLETION`, unless the queue was bound for selective completion.
    pub implied_flags: u64,
    pub counters: [Option<Held<Counter>>; 3],
}

impl Port {
    /// Whether an operation with these flags has an entry when it succeeds.
    #[inline(always)]
    pub fn reports(&self, flags: u64) -> bool {
        (flags | self.implied_flags) & (FI_COMPLETION | SILENT) == FI_COMPLETION
    }

    /// Whether the program must read its queue before it adds more to it.
    #[inline(always)]
    pub fn is_backlogged(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.is_backlogged())
    }

    #[inline(always)]
    pub fn report(&self, completion: Completion) {
        if let Some(queue) = &self.queue {
            queue.push(completion);
        }
    }

    #[inline(always)]
    pub fn count(&self, counted: Counted, len: usize) {
        if let Some(counter) = &self.counters[counted as usize] {
            counter.complete(len);
        }
    }

    /// Reports a transmit operation, given the flags of its entry and what counts it.
    #[inline(always)]
    pub fn succeed(&self, notice: Notice, (flags, counted): (u64, Counted), len: usize) {
        if self.reports(notice.flags) {
            self.report(Completion {
                context: notice.context,
                flags,
                len,
                ..Completion::default()
            });
        }
        self.count(counted, len);
    }

    /// A failure has an entry whatever the operation's flags say.
    #[cold]
    pub fn fail(&self, counted: Option<Counted>, failure: Failure) {
        if let Some(queue) = &self.queue {
            queue.push_failure(failure);
        }
        if let Some(counter) = counted.and_then(|counted| self.counters[counted as usize].as_ref())
        {
            counter.fail();
        }
    }
}

pub struct ReceivePort {
    pub port: Port,
    pub inboxes: [Inbox; Queue::COUNT],
    pub min_multi_recv: usize,
}

impl Default for ReceivePort {
    fn default() -> Self {
        Self {
            port: Port::default(),
            inboxes: Default::default(),
            min_multi_recv: DEFAULT_MIN_MULTI_RECV,
        }
    }
}

/// An error and the text of its entry. Empty text allocates nothing.
#[derive(Clone)]
pub struct Problem {
    pub error: Error,
    pub text: String,
}

impl Problem {
    /// A failure to copy to or from the program's memory.
    #[cold]
    pub fn in_memory(error: Error, memory: &Buffers) -> Self {
        Self { error, text: memory.take_cause() }
    }

    pub fn entry(self, completion: Completion) -> Failure {
        Failure { completion, overflow: 0, error: self.error, text: self.text, sender: None }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self { error, text: String::new() }
    }
}

pub type Outcome = std::result::Result<(), Problem>;

impl Core {
    pub fn port(&mut self, side: Side) -> &mut Port {
        match side {
            Side::Transmit(index) => &mut self.transmit_ports[usize::from(index)],
            Side::Receive(index) => &mut self.receive_ports[usize::from(index)].port,
        }
    }

    /// Lets go of every queue and counter, so that nothing more is reported.
    pub fn silence_ports(&mut self) {
        for (_, operation) in &mut self.outbound {
            let port = self.transmit_ports.get(usize::from(operation.notice.port));
            operation.notice.flags |= port.map_or(0, |port| port.implied_flags);
        }
        self.tallies.iter_mut().for_each(|(_, tally)| tally.counter = None);
        self.transmit_ports.fill_with(Port::default);
        self.receive_ports.iter_mut().for_each(|receive| receive.port = Port::default());
    }
}
