//! Completion queues.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::task::Poll;

use super::domain::Domain;
use super::error_data::ErrorData;
use super::fifo::{Fifo, Room};
use super::held::{Held, Users, holdable};
use super::lockless::Lockless;
use super::sleeper::Sources;
use super::wait::{Observer, Wait, WaitKind, Waitable, drives_progress};
use super::waiting::Waiting;
use crate::abi::FI_EOVERRUN;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::limits::COMPLETION_BACKLOG;
use crate::sys::clock;
use crate::sys::lock::{Guard, Lock};

/// Marks the place of a failure among the successes. The API leaves the top flags to providers.
const FAILED: u64 = 1 << 63;

/// An empty queue keeps room for this many entries, and no more.
const KEPT_CAPACITY: usize = 4096;
/// So that a program with one large burst after another does not fault the memory in each time.
const TIME_BETWEEN_SHRINKS: u64 = clock::SECOND;

/// Most of so many entries have left the store buffer by the time that they are read.
const LONG_BATCH: usize = 8;

/// Takes an entry's place among those read, the entry, and whether it may have just been written.
pub trait Deliver: FnMut(usize, &Completion, bool) {}
impl<F: FnMut(usize, &Completion, bool)> Deliver for F {}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completion {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
    pub tag: u64,
    pub source: u64,
}

pub struct CqErrEntry {
    pub completion: Completion,
    /// Bytes that did not fit the receive buffer.
    pub overflow: usize,
    pub error: Error,
    /// Names the peer and the cause. If empty, which allocates nothing, `error` speaks for itself.
    pub text: String,
    /// For `FI_SOURCE_ERR`: takes the place of `text` as the entry's `err_data`.
    pub sender: Option<Address>,
}

#[derive(Default)]
struct Entries {
    completions: Fifo<Completion>,
    /// One for each entry of `completions` that is marked `FAILED`.
    failures: VecDeque<CqErrEntry>,
    /// Entries were dropped for want of memory, and the program has yet to be told.
    has_overrun: bool,
}

impl Entries {
    /// How many of the first `most` come before a failure; `FI_EAVAIL` if one is first.
    #[cold]
    fn successes_within(&self, most: usize) -> Result<usize> {
        let is_failure = |completion: &Completion| completion.flags & FAILED != 0;
        match self.completions.iter().take(most + 1).position(is_failure) {
            Some(0) => Err(Error::AVAIL),
            place => Ok(place.unwrap_or(most)),
        }
    }
}

pub struct CompletionQueue {
    entries: Lock<Entries>,
    /// The number of entries, for looking without the lock.
    len: AtomicUsize,
    /// `usual_limit`, or less while memory is short.
    backlog_limit: AtomicUsize,
    usual_limit: usize,
    /// Whether `tidy` has work, once the queue is empty.
    is_untidy: AtomicBool,
    next_shrink: AtomicU64,
    wait: Wait,
    has_threshold: bool,
    /// Counts calls of `signal`, each of which releases every blocked reader.
    signals: AtomicU64,
    /// A signal that no reader has seen yet.
    is_signalled: AtomicBool,
    error_data: ErrorData,
    domain: Held<Domain>,
    users: Users,
}

#[must_use]
pub struct Batch<'a> {
    queue: &'a CompletionQueue,
    entries: Guard<'a, Entries>,
}

impl Batch<'_> {
    /// See `Guard::is_unopposed`.
    #[inline(always)]
    pub fn is_unopposed(&self) -> bool {
        self.entries.is_unopposed()
    }

    #[inline(always)]
    fn make_room(&mut self) {
        if !self.entries.completions.has_room() {
            self.queue.grow(&mut self.entries);
        }
    }

    /// As `Fifo::with_room`, with room for at least one.
    #[inline(always)]
    pub fn with_room<R>(&mut self, fill: impl FnOnce(&mut Room<'_, Completion>) -> R) -> R {
        self.make_room();
        self.entries.completions.with_room(fill)
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion) {
        self.make_room();
        self.entries.completions.push(completion);
    }

    #[inline(always)]
    pub fn finish(self) {
        self.queue.len.store(self.entries.completions.len(), Ordering::Relaxed);
        drop(self.entries);
        self.queue.wait.notify();
    }
}

holdable!(CompletionQueue);
drives_progress!(CompletionQueue);

impl CompletionQueue {
    /// The queue grows as it is used, so `size` only ever raises the limit on unread entries.
    pub fn open(
        domain: &Arc<Domain>,
        size: usize,
        kind: WaitKind,
        has_threshold: bool,
    ) -> Result<Arc<Self>> {
        let mut entries = Entries::default();
        if !entries.completions.grow() {
            return Err(Error::NOMEM);
        }
        let usual_limit = size.max(COMPLETION_BACKLOG);
        Wait::open(Self {
            entries: Lock::new(entries, domain.sharing()),
            len: AtomicUsize::new(0),
            backlog_limit: AtomicUsize::new(usual_limit),
            usual_limit,
            is_untidy: AtomicBool::new(false),
            next_shrink: AtomicU64::new(0),
            wait: domain.new_wait(kind),
            has_threshold,
            signals: AtomicU64::new(0),
            is_signalled: AtomicBool::new(false),
            error_data: ErrorData::new(),
            domain: Held::new(domain),
            users: Users::default(),
        })
        .map(|opened| domain.enrol(opened))
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn error_data(&self) -> &ErrorData {
        &self.error_data
    }

    /// Whether so much is unread that endpoints should refuse new work.
    #[inline(always)]
    pub fn is_backlogged(&self) -> bool {
        self.len.load(Ordering::Relaxed) >= self.backlog_limit.load(Ordering::Relaxed)
    }

    /// Always leaves room for one entry: as a last resort, that of the newest.
    #[cold]
    fn grow(&self, entries: &mut Entries) {
        let is_ample = entries.completions.grow();
        let capacity = entries.completions.capacity();
        let limit = if is_ample { usize::MAX } else { capacity / 4 * 3 };
        self.backlog_limit.store(limit.min(self.usual_limit), Ordering::Relaxed);
        if !entries.completions.has_room() {
            entries.has_overrun = true;
            if entries.completions.take_newest().is_some_and(|it| it.flags & FAILED != 0) {
                entries.failures.pop_back();
            }
        }
        if !is_ample || capacity > KEPT_CAPACITY {
            self.is_untidy.store(true, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    fn found_empty(&self) {
        if self.is_untidy.load(Ordering::Relaxed) {
            self.tidy();
        }
    }

    /// Gives back what a burst took, and reports an overrun behind the entries that were kept.
    #[cold]
    fn tidy(&self) {
        let (mut entries, now) = (self.entries.lock(), clock::coarse());
        let is_due = entries.has_overrun || now >= self.next_shrink.load(Ordering::Relaxed);
        if !is_due || !entries.completions.is_empty() {
            return;
        }
        self.next_shrink.store(now + TIME_BETWEEN_SHRINKS, Ordering::Relaxed);
        entries.completions.shrink();
        entries.failures = VecDeque::new();
        self.backlog_limit.store(self.usual_limit, Ordering::Relaxed);
        self.is_untidy.store(false, Ordering::Relaxed);
        if std::mem::take(&mut entries.has_overrun) {
            drop(entries);
            let (completion, error) = (Completion::default(), Error::from_code(FI_EOVERRUN));
            let text = String::new();
            self.push_failure(CqErrEntry { completion, overflow: 0, error, text, sender: None });
        }
    }

    /// Locks the queue for several entries.
    #[inline(always)]
    pub fn batch(&self) -> Batch<'_> {
        Batch { queue: self, entries: self.entries.lock() }
    }

    #[inline(always)]
    pub fn push(&self, completion: Completion) {
        let mut batch = self.batch();
        batch.push(completion);
        batch.finish();
    }

    pub fn push_failure(&self, failure: CqErrEntry) {
        let mut batch = self.batch();
        if batch.entries.failures.try_reserve(1).is_ok() {
            batch.push(Completion { flags: FAILED, ..Completion::default() });
            batch.entries.failures.push_back(failure);
        } else {
            batch.entries.has_overrun = true;
            self.is_untidy.store(true, Ordering::Relaxed);
        }
        batch.finish();
    }

    /// Hands up to `count` successes to `deliver`, each with its place in the answer. Fails with
    /// `FI_EAGAIN` if the queue is empty, and `FI_EAVAIL` if a failure is next.
    #[inline(always)]
    pub fn read(&self, count: usize, deliver: impl Deliver) -> Result<usize> {
        // A count of zero, which asks for progress alone, wraps to the largest.
        if self.len.load(Ordering::Relaxed) <= count.wrapping_sub(1) {
            self.wait.progress();
            if self.len.load(Ordering::Relaxed) == 0 {
                self.found_empty();
                self.wait.idle();
                return Err(Error::AGAIN);
            }
        }
        self.take(count, 1, deliver)
    }

    /// As `read`, but first waits for `threshold` entries, a failure, a signal or the timeout.
    pub fn read_blocking(
        &self,
        count: usize,
        threshold: usize,
        waiting: &mut Waiting,
        mut deliver: impl Deliver,
    ) -> Poll<Result<usize>> {
        let wanted = if self.has_threshold { threshold.min(count).max(1) } else { 1 };
        let signals = waiting.first_seen(|| self.signals.load(Ordering::Relaxed));
        let mut answer = Err(Error::AGAIN);
        let outcome = self.wait.block(waiting, || {
            if self.len.load(Ordering::Relaxed) == 0 {
                self.found_empty();
            }
            answer = self.take(count, wanted, &mut deliver);
            answer != Err(Error::AGAIN)
                || self.take_signal()
                || self.signals.load(Ordering::Relaxed) != signals
        });
        outcome.map(|outcome| match (outcome, answer) {
            (Ok(()) | Err(Error::TIMEDOUT | Error::INTR), Err(Error::AGAIN)) => {
                self.take(count, 1, deliver)
            }
            _ => outcome.and(answer),
        })
    }

    /// Takes nothing while fewer than `wanted` entries wait, unless one is a failure.
    #[inline(always)]
    fn take(&self, count: usize, wanted: usize, mut deliver: impl Deliver) -> Result<usize> {
        let mut entries = self.entries.lock();
        if wanted == 1
            && count > 0
            && entries.failures.is_empty()
            && let Some(only) = entries.completions.take_only()
        {
            deliver(0, only, true);
            self.len.store(0, Ordering::Relaxed);
            return Ok(1);
        }
        if entries.completions.len() < wanted && entries.failures.is_empty() {
            return Err(Error::AGAIN);
        }
        let mut taken = count.min(entries.completions.len());
        if !entries.failures.is_empty() {
            taken = entries.successes_within(taken)?;
        }
        let all = entries.completions[..taken].iter().enumerate();
        if taken < LONG_BATCH {
            all.for_each(|(place, completion)| deliver(place, completion, true));
        } else {
            all.for_each(|(place, completion)| deliver(place, completion, false));
        }
        entries.completions.advance(taken);
        self.len.store(entries.completions.len(), Ordering::Relaxed);
        Ok(taken)
    }

    /// The next entry, if it is a failure.
    pub fn read_failure(&self) -> Option<CqErrEntry> {
        let mut entries = self.entries.lock();
        if entries.completions.first()?.flags & FAILED == 0 {
            return None;
        }
        entries.completions.advance(1);
        self.len.store(entries.completions.len(), Ordering::Relaxed);
        entries.failures.pop_front()
    }

    /// Turns an unread failure into a cancellation, unless it reports a message or a peek's answer.
    pub fn cancel_failure(&self, context: usize) -> bool {
        const KEPT: [Error; 4] = [Error::TRUNC, Error::ADDRNOTAVAIL, Error::NOMSG, Error::CANCELED];
        let mut entries = self.entries.lock();
        let mut failures = entries.failures.iter_mut();
        let found =
            failures.find(|it| it.completion.context == context && !KEPT.contains(&it.error));
        found.map(|failure| failure.error = Error::CANCELED).is_some()
    }

    /// Releases every blocked reader, or else the next. Any thread may call it, under any model.
    pub fn signal(&self) {
        self.is_signalled.store(true, Ordering::SeqCst);
        self.signals.fetch_add(1, Ordering::SeqCst);
        self.wait.wake();
    }

    fn take_signal(&self) -> bool {
        self.is_signalled.load(Ordering::SeqCst) && self.is_signalled.swap(false, Ordering::SeqCst)
    }
}

impl Lockless for CompletionQueue {
    fn start_locking(&self) {
        self.entries.end_serial_use();
        self.wait.start_locking();
    }
}

impl Waitable for CompletionQueue {
    fn wait(&self) -> &Wait {
        &self.wait
    }

    fn has_news(&self, observer: Observer) -> bool {
        self.found_empty();
        let has_entries = !self.entries.lock().completions.is_empty();
        has_entries || matches!(observer, Observer::Sleeper) && self.take_signal()
    }
}
