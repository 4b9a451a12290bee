//! Transmit and receive contexts: where the end of each operation is reported.
//!
//! An ordinary endpoint has one context of each kind, a scalable one several.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::engine::Core;
use super::request::{CANCELLED, SILENT};
use super::wire::Queue;
use crate::abi::{
    FI_ADDR_NOTAVAIL, FI_COMPLETION, FI_MSG, FI_READ, FI_RECV, FI_REMOTE_READ, FI_REMOTE_WRITE,
    FI_SEND, FI_TAGGED, FI_WRITE,
};
use crate::error::{Error, Failure, Result};
use crate::object::Held;
use crate::object::buffer::Buffers;
use crate::object::counter::Counter;
use crate::object::cq::{Completion, CompletionQueue, CqErrEntry};
use crate::object::progress::Side;

/// Stands for no transmit context: the operation is the library's own.
pub const INTERNAL_CTX: u16 = u16::MAX;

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
pub struct TxCompletionInfo {
    pub ctx: u16,
    pub context: usize,
    /// The operation's flags.
    pub flags: u64,
}

impl TxCompletionInfo {
    pub fn amend(self, detail: Failure) -> Failure {
        detail.cancelled_if(self.flags & CANCELLED != 0)
    }
}

#[inline(always)]
pub fn message_flags(queue: Queue) -> u64 {
    if queue == Queue::Untagged { FI_MSG } else { FI_TAGGED }
}

/// The entry of a receive or a peek, before any message is known.
pub fn unmatched(context: usize, queue: Queue, tag: u64, buf: usize) -> Completion {
    let flags = FI_RECV | message_flags(queue);
    Completion { context, flags, buf, tag, source: FI_ADDR_NOTAVAIL, ..Completion::default() }
}

/// The queue and the counters of one context.
#[derive(Default)]
pub struct Completer {
    queue: Option<Held<CompletionQueue>>,
    /// `FI_COMPLETION`, unless the queue was bound for selective completion.
    implied_flags: u64,
    counters: [Option<Held<Counter>>; 3],
}

impl Completer {
    pub fn bind_queue(&mut self, queue: Option<Held<CompletionQueue>>, is_selective: bool) {
        (self.queue, self.implied_flags) = (queue, if is_selective { 0 } else { FI_COMPLETION });
    }

    pub fn bind_counter(&mut self, counted: Counted, counter: Held<Counter>) {
        self.counters[counted as usize] = Some(counter);
    }

    #[inline(always)]
    pub fn queue(&self) -> Option<&Held<CompletionQueue>> {
        self.queue.as_ref()
    }

    #[inline(always)]
    pub fn counter(&self, counted: Counted) -> Option<&Held<Counter>> {
        self.counters[counted as usize].as_ref()
    }

    pub fn counters(&self) -> impl Iterator<Item = &Held<Counter>> {
        self.counters.iter().flatten()
    }

    /// Whether anything would tell the program how its operations end.
    pub fn is_bound(&self) -> bool {
        self.queue.is_some() || self.counters().next().is_some()
    }

    /// Whether an operation with these flags has an entry when it succeeds.
    #[inline(always)]
    pub fn reports(&self, flags: u64) -> bool {
        flags & SILENT == 0 && (flags | self.implied_flags) & FI_COMPLETION != 0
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
    pub fn succeed(&self, tx_info: TxCompletionInfo, (flags, counted): (u64, Counted), len: usize) {
        if self.reports(tx_info.flags) {
            let context = tx_info.context;
            self.report(Completion { context, flags, len, ..Completion::default() });
        }
        self.count(counted, len);
    }

    /// A failure has an entry whatever the operation's flags say.
    #[cold]
    pub fn fail(&self, counted: Option<Counted>, failure: CqErrEntry) {
        if let Some(queue) = &self.queue {
            queue.push_failure(failure);
        }
        if let Some(counter) = counted.and_then(|counted| self.counter(counted)) {
            counter.fail();
        }
    }
}

impl Failure {
    /// A failure to copy to or from the program's memory.
    #[cold]
    pub fn in_memory(error: Error, memory: &Buffers) -> Self {
        Self { error, cause: memory.cause() }
    }

    /// Any failure of a cancelled operation is its cancellation.
    pub fn cancelled_if(self, is_cancelled: bool) -> Self {
        if is_cancelled { Self { error: Error::CANCELED, ..self } } else { self }
    }

    pub fn entry(self, completion: Completion) -> CqErrEntry {
        CqErrEntry { completion, overflow: 0, error: self.error, text: self.cause, sender: None }
    }
}

/// For an entry with no text, which allocates nothing.
impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, cause: String::new() }
    }
}

pub type Outcome = Result<(), Failure>;

impl Core {
    pub fn completer(&mut self, side: Side) -> &mut Completer {
        match side {
            Side::Transmit(ctx) => self.tx.completer(ctx),
            Side::Receive(ctx) => self.rx.completer(ctx),
        }
    }

    pub fn completers(&self) -> impl Iterator<Item = &Completer> {
        self.rx.completers().chain(self.tx.completers())
    }

    /// Lets go of every queue and counter, so that nothing more is reported.
    pub fn silence_completers(&mut self) {
        self.tx.silence();
        self.rx.silence();
        self.deferred.silence();
    }

    #[inline(never)]
    pub(super) fn report_internal(&mut self, context: usize, outcome: Result<usize>) {
        self.internal.push_back((context, outcome));
        self.needs_attention = true;
    }
}
