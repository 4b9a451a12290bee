//! A domain's operations that wait: for a counter to reach a threshold, or for a variable.
//!
//! Counters change under an endpoint's lock, so they only raise a flag here. Operations start
//! later, with no endpoint locked: at the end of any progress call, or on the watcher thread.

mod action;
mod thresholds;
mod variables;
mod watcher;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

pub use self::action::{Action, Deed, Origin, Pending, Target};
pub use self::thresholds::Condition;
use self::thresholds::Thresholds;
pub use self::variables::Pool;
use self::variables::Signals;
use self::watcher::Watcher;
use super::progress::Side;
use crate::error::{Error, Result};
use crate::limits::QUEUE_SIZE;
use crate::sys::poll::{EventFd, Wakers};

#[derive(Default)]
struct Queues {
    thresholds: Thresholds,
    signals: Signals,
    /// Their conditions are met. Between calls, only those that an endpoint refused for now.
    ready: VecDeque<Action>,
    watcher: Watcher,
}

/// What the watcher thread shares with the domain.
#[derive(Default)]
struct Shared {
    /// Comes before the lock of any endpoint or counter.
    queues: Mutex<Queues>,
    /// Changes whenever what the watcher should look at does.
    revision: AtomicU64,
    has_work: AtomicBool,
    /// Of the threads that may be asleep on an endpoint of the domain.
    wakers: Mutex<Wakers>,
}

#[derive(Default)]
pub struct Triggers(Arc<Shared>);

impl Shared {
    /// Starts whatever is due, and whatever that makes due.
    fn run(&self, queues: &mut Queues) {
        loop {
            self.has_work.store(false, SeqCst);
            queues.thresholds.take_due(&mut queues.ready);
            let first_signalled = queues.ready.len();
            queues.signals.take_due(&mut queues.ready);
            let was_signalled = queues.ready.len() > first_signalled;
            queues.ready.range(first_signalled..).for_each(|action| queues.watcher.escort(action));
            let waiting = queues.ready.len();
            action::start_in_order(&mut queues.ready);
            if was_signalled {
                self.revision.fetch_add(1, SeqCst);
            }
            if queues.ready.len() == waiting || !self.has_work.load(SeqCst) {
                break;
            }
        }
        // A program that polls looks at the variables too: the watcher may share its only core.
        if !queues.ready.is_empty() || !queues.signals.is_empty() {
            self.has_work.store(true, SeqCst);
        }
    }
}

impl Triggers {
    /// Tells that a counter which an operation waits for has changed. Any lock may be held.
    #[cold]
    pub fn raise(&self) {
        self.0.has_work.store(true, SeqCst);
        self.0.wakers.lock().wake_all();
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.0.has_work.load(Relaxed)
    }

    /// Starts what is due, unless another thread is at it. No endpoint may be locked.
    #[cold]
    pub fn poll(&self) {
        if let Some(mut queues) = self.0.queues.try_lock() {
            self.0.run(&mut queues);
        }
    }

    /// Starts what is due. No endpoint may be locked.
    pub fn run(&self) {
        if self.0.has_work.load(SeqCst) {
            self.0.run(&mut self.0.queues.lock());
        }
    }

    /// As `run`, and has `waker` signalled when more may be due.
    pub fn arm(&self, waker: &Arc<EventFd>) {
        self.0.wakers.lock().add(waker);
        self.run();
    }

    pub fn defer(&self, condition: Condition, action: Action) -> Result<()> {
        let mut queues = self.0.queues.lock();
        let is_full = queues.thresholds.len() + queues.ready.len() >= QUEUE_SIZE;
        if !is_full {
            queues.thresholds.add(condition, action);
        }
        self.0.run(&mut queues);
        if is_full { Err(Error::AGAIN) } else { Ok(()) }
    }

    /// Returns the address of a 64-bit variable, and the value there that starts the action.
    pub fn await_signal(&self, pool: &'static Pool, action: Action) -> Result<(usize, u64)> {
        let mut queues = self.0.queues.lock();
        queues.watcher.start(&self.0)?;
        let signal = queues.signals.add(pool, action);
        self.0.revision.fetch_add(1, SeqCst);
        self.0.has_work.store(true, SeqCst);
        signal
    }

    /// Takes out up to `most` of the actions that have not started.
    fn withdraw(&self, most: usize, is_chosen: impl Fn(&Action) -> bool) -> Vec<Action> {
        let mut queues = self.0.queues.lock();
        let mut left = most;
        let mut choose = |action: &Action| {
            let is_taken = left > 0 && is_chosen(action);
            left -= usize::from(is_taken);
            is_taken
        };
        let (mut taken, kept): (Vec<_>, Vec<_>) = queues.ready.drain(..).partition(&mut choose);
        queues.ready = kept.into();
        queues.thresholds.withdraw(&mut choose, &mut taken);
        queues.signals.withdraw(&mut choose, &mut taken);
        self.0.revision.fetch_add(1, SeqCst);
        taken
    }

    /// `fi_cancel`. Returns whether there was such an operation.
    pub fn cancel(&self, endpoint: &dyn Target, context: usize) -> bool {
        let mut taken = self.withdraw(1, |action| action.is_triggered_call(endpoint, context));
        taken.pop().map(|action| action.fail(Error::CANCELED)).is_some()
    }

    /// Drops the chosen deferred work, and returns how much that was.
    pub fn cancel_work(&self, is_chosen: impl Fn(Origin) -> bool) -> usize {
        self.withdraw(usize::MAX, |action| action.origin.is_some_and(&is_chosen)).len()
    }

    /// Drops everything that would use one context of an endpoint.
    pub fn forget_side(&self, endpoint: &dyn Target, side: Side) {
        self.withdraw(usize::MAX, |action| {
            action.is_on(endpoint)
                && matches!(&action.deed, Deed::Transfer(_, call) if call.side() == side)
        });
    }

    /// Drops everything that would use an endpoint.
    pub fn forget(&self, endpoint: &dyn Target) {
        self.withdraw(usize::MAX, |action| action.is_on(endpoint));
        self.0.queues.lock().watcher.dismiss(endpoint);
    }
}

impl Drop for Triggers {
    fn drop(&mut self) {
        watcher::stop(&self.0);
    }
}
