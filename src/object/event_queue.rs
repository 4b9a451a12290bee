//! Event queues, which report control operations.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use super::error_data::ErrorData;
use super::fabric::Fabric;
use super::held::{Held, Users, holdable};
use super::sleeper::Sources;
use super::wait::{Observer, Wait, WaitKind, Waitable, drives_progress};
use super::waiting::Waiting;
use crate::error::{Error, Failure, Result};
use crate::limits::EVENT_BACKLOG;
use crate::sys::lock::{Lock, Sharing};

/// Whom an event is about: the fields of `fi_eq_entry`.
#[derive(Clone, Copy)]
pub struct Subject {
    pub fid: usize,
    pub context: usize,
    pub data: u64,
}

pub struct Event {
    pub kind: u32,
    /// The entry as the program reads it.
    pub bytes: Vec<u8>,
    /// The program wrote it, so its bytes may be anything.
    is_written: bool,
}

impl Event {
    /// The end of a control operation.
    pub fn control(kind: u32, subject: Subject) -> Self {
        let (fid, context) = (subject.fid.to_ne_bytes(), subject.context.to_ne_bytes());
        let bytes = [&fid[..], &context, &subject.data.to_ne_bytes()].concat();
        Self { kind, bytes, is_written: false }
    }

    /// A `fi_eq_cm_entry`.
    pub fn connection(kind: u32, fid: usize, info: usize, data: &[u8]) -> Self {
        let bytes = [&fid.to_ne_bytes()[..], &info.to_ne_bytes(), data].concat();
        Self { kind, bytes, is_written: false }
    }
}

pub struct EventFailure {
    pub subject: Subject,
    pub failure: Failure,
    /// A refused connection comes with the peer's data.
    pub refusal: Option<Vec<u8>>,
}

type Entry = Result<Event, EventFailure>;

pub struct EventQueue {
    entries: Lock<VecDeque<Entry>>,
    /// Unread entries before the program's own are refused.
    write_limit: usize,
    wait: Wait,
    error_data: ErrorData,
    fabric: Held<Fabric>,
    users: Users,
}

holdable!(EventQueue);
drives_progress!(EventQueue);

impl EventQueue {
    pub fn open(fabric: &Arc<Fabric>, size: usize, kind: WaitKind) -> Result<Arc<Self>> {
        Wait::open(Self {
            entries: Lock::default(),
            write_limit: size.max(EVENT_BACKLOG),
            wait: Wait::new(kind, Sharing::Shared, None),
            error_data: ErrorData::new(),
            fabric: Held::new(fabric),
            users: Users::default(),
        })
    }

    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    pub fn error_data(&self) -> &ErrorData {
        &self.error_data
    }

    pub fn push(&self, event: Event) {
        self.add(Ok(event));
    }

    pub fn push_failure(&self, subject: Subject, failure: Failure) {
        self.add(Err(EventFailure { subject, failure, refusal: None }));
    }

    pub fn push_refusal(&self, subject: Subject, failure: Failure, data: Vec<u8>) {
        self.add(Err(EventFailure { subject, failure, refusal: Some(data) }));
    }

    /// Takes back what has not been read of the library's events about an object that is closing.
    pub fn withdraw(&self, fid: usize) -> Vec<Event> {
        let is_about = |entry: &Entry| match entry {
            Ok(event) => !event.is_written && event.bytes.starts_with(&fid.to_ne_bytes()),
            Err(failure) => failure.subject.fid == fid,
        };
        let mut entries = self.entries.lock();
        let withdrawn: VecDeque<_>;
        (withdrawn, *entries) = entries.drain(..).partition(is_about);
        withdrawn.into_iter().flatten().collect()
    }

    fn add(&self, entry: Entry) {
        self.entries.lock().push_back(entry);
        self.wait.notify();
    }

    /// An event of the program's own.
    pub fn write(&self, kind: u32, bytes: &[u8]) -> Result<()> {
        let (mut entries, mut copy) = (self.entries.lock(), Vec::new());
        if entries.len() >= self.write_limit {
            return Err(Error::AGAIN);
        }
        entries.try_reserve(1).and(copy.try_reserve_exact(bytes.len())).or(Err(Error::NOMEM))?;
        copy.extend_from_slice(bytes);
        entries.push_back(Ok(Event { kind, bytes: copy, is_written: true }));
        drop(entries);
        self.wait.notify();
        Ok(())
    }

    /// Hands the next event to `deliver`. It stays queued if that fails, or for a peek.
    pub fn read<R>(&self, peek: bool, deliver: impl FnOnce(&Event) -> Result<R>) -> Result<R> {
        self.wait.progress();
        self.take(peek, deliver)
    }

    /// As `read`, but first waits for an entry, a signal or the timeout.
    pub fn read_blocking<R>(
        &self,
        peek: bool,
        waiting: &mut Waiting,
        mut deliver: impl FnMut(&Event) -> Result<R>,
    ) -> Poll<Result<R>> {
        let mut answer = Err(Error::AGAIN);
        let outcome = self.wait.block(waiting, || {
            answer = self.take(peek, &mut deliver);
            !matches!(answer, Err(Error::AGAIN))
        });
        outcome.map(|outcome| match outcome {
            Ok(()) | Err(Error::TIMEDOUT | Error::INTR) => answer,
            Err(error) => Err(error),
        })
    }

    fn take<R>(&self, peek: bool, deliver: impl FnOnce(&Event) -> Result<R>) -> Result<R> {
        let mut entries = self.entries.lock();
        let event = entries.front().ok_or(Error::AGAIN)?.as_ref().or(Err(Error::AVAIL))?;
        let answer = deliver(event)?;
        if !peek {
            entries.pop_front();
        }
        Ok(answer)
    }

    /// As `read`, for the next entry if it is a failure.
    pub fn read_failure(&self, peek: bool, deliver: impl FnOnce(&EventFailure)) -> Result<()> {
        let mut entries = self.entries.lock();
        let Some(Err(failure)) = entries.front() else { return Err(Error::AGAIN) };
        deliver(failure);
        if !peek {
            entries.pop_front();
        }
        Ok(())
    }
}

impl Waitable for EventQueue {
    fn wait(&self) -> &Wait {
        &self.wait
    }

    fn has_news(&self, _: Observer) -> bool {
        !self.entries.lock().is_empty()
    }
}
