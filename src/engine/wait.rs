//! What queues and counters share: the endpoints that they drive, and a way to wait for them.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fabric::Fabric;
use super::held::{Held, Holdable, Users, holdable};
use super::progress::Progress;
use super::sleeper::{Idle, Sleeper, Sources};
use crate::error::{Error, Result};
use crate::sys::lock::{Lock, Sharing};
use crate::sys::poll::EventFd;

/// The wait object that the program asked for.
#[derive(Clone)]
pub enum WaitKind {
    None,
    Unspecified,
    Fd,
    PollFd,
    Yield,
    Set(Held<WaitSet>),
}

impl WaitKind {
    fn idle(&self) -> Idle {
        match self {
            Self::Yield => Idle::Yield,
            Self::Set(set) => set.kind.idle(),
            _ => Idle::Sleep,
        }
    }
}

/// Who asks for news. A counter tells each of a change once.
#[derive(Clone, Copy)]
pub enum Observer {
    Sleeper,
    PollSet,
}

/// A queue or a counter.
pub trait Waitable: Holdable + Send + Sync {
    fn wait(&self) -> &Wait;

    /// Whether the program has something to read. Takes the lock under which that changes.
    fn has_news(&self, observer: Observer) -> bool;

    fn try_wait(&self) -> Result<()> {
        let wait = self.wait();
        match &wait.kind {
            WaitKind::None | WaitKind::Yield => Err(Error::INVAL),
            WaitKind::Set(set) => set.try_wait(),
            _ => wait.sleeper.try_wait(wait, || self.has_news(Observer::Sleeper)),
        }
    }
}

pub struct Wait {
    sources: Lock<Vec<Arc<dyn Progress>>>,
    /// A wait set's members all have the set's.
    sleeper: Arc<Sleeper>,
    kind: WaitKind,
}

impl Wait {
    pub fn new(kind: WaitKind, sharing: Sharing) -> Self {
        let sleeper = match &kind {
            WaitKind::Set(set) => Arc::clone(&set.sleeper),
            _ => Arc::default(),
        };
        Self { sources: Lock::new(Vec::new(), sharing), sleeper, kind }
    }

    /// Finishes a new queue or counter: makes its descriptor, or enters it in its wait set.
    pub fn open<T: Waitable + 'static>(object: T) -> Result<Arc<T>> {
        let object = Arc::new(object);
        match &object.wait().kind {
            WaitKind::Fd | WaitKind::PollFd => drop(object.wait().fd()?),
            WaitKind::Set(set) => set.add(Arc::<T>::downgrade(&object)),
            _ => {}
        }
        Ok(object)
    }

    pub fn start_locking(&self) {
        self.sources.end_serial_use();
    }

    pub fn kind(&self) -> &WaitKind {
        &self.kind
    }

    pub fn fd(&self) -> Result<RawFd> {
        self.sleeper.fd()
    }

    /// See `Sleeper::prepare`.
    pub fn prepare(&self) -> Result<()> {
        self.sleeper.prepare()
    }

    /// Drives `source` from now on. Sources are driven under a lock that this takes, so the caller
    /// must not hold the lock of any source.
    pub fn attach(&self, source: Arc<dyn Progress>) -> Result<()> {
        let mut sources = self.sources.lock();
        if sources.iter().any(|known| Arc::ptr_eq(known, &source)) {
            return Ok(());
        }
        self.sleeper.watch(source.wait_fd())?;
        sources.push(source);
        drop(sources);
        // A thread that is asleep has not armed the newcomer.
        self.notify();
        Ok(())
    }

    /// Returns once no thread is driving `source` from here. The rule of `attach` applies.
    pub fn detach(&self, source: &Arc<dyn Progress>) {
        let mut sources = self.sources.lock();
        if let Some(index) = sources.iter().position(|known| Arc::ptr_eq(known, source)) {
            sources.remove(index);
            self.sleeper.unwatch(source.wait_fd());
        }
    }

    /// See `Sleeper::notify`.
    #[inline(always)]
    pub fn notify(&self) {
        self.sleeper.notify();
    }

    /// See `Sleeper::wake`.
    pub fn wake(&self) {
        self.sleeper.wake();
    }

    /// Whether the program may block on this object itself.
    pub fn may_block(&self) -> bool {
        !matches!(self.kind, WaitKind::None | WaitKind::Set(_))
    }

    /// See `Sleeper::block`.
    pub fn block(&self, timeout: Option<Duration>, is_done: impl FnMut() -> bool) -> Result<()> {
        match &self.kind {
            // A leader sleeps for everyone, so it must arm the whole set.
            WaitKind::Set(set) => self.sleeper.block(&**set, self.kind.idle(), timeout, is_done),
            _ => self.sleeper.block(self, self.kind.idle(), timeout, is_done),
        }
    }

    /// As `block`, for a call that has no way to report a signal handler's interruption.
    pub fn block_through_signals(
        &self,
        mut timeout: Option<Duration>,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<()> {
        loop {
            let start = timeout.filter(|timeout| !timeout.is_zero()).map(|_| Instant::now());
            match self.block(timeout, &mut is_done) {
                Err(Error::INTR) => {}
                outcome => return outcome,
            }
            timeout = timeout.zip(start).map(|(left, start)| left.saturating_sub(start.elapsed()));
        }
    }
}

impl Sources for Wait {
    /// Leaves the work to another thread that is at it already.
    #[inline(always)]
    fn progress(&self) {
        if let Some(sources) = self.sources.try_lock() {
            sources.iter().for_each(|source| source.progress());
        }
    }

    fn arm(&self, waker: &Arc<EventFd>, stalled: &mut Vec<RawFd>) -> bool {
        self.sources.lock().iter().all(|source| {
            let is_stalled = source.is_stalled();
            stalled.extend(is_stalled.then(|| source.wait_fd()));
            is_stalled || source.arm(waker)
        })
    }
}

/// Gives a `Waitable` the methods by which an endpoint has it drive progress.
macro_rules! drives_progress {
    ($object:ty) => {
        impl $object {
            /// See `Wait::attach`.
            pub fn attach(
                &self,
                source: Arc<dyn $crate::engine::progress::Progress>,
            ) -> Result<()> {
                self.wait.attach(source)
            }

            /// See `Wait::detach`.
            pub fn detach(&self, source: &Arc<dyn $crate::engine::progress::Progress>) {
                self.wait.detach(source);
            }
        }
    };
}
pub(crate) use drives_progress;

/// One wait object for several queues and counters.
pub struct WaitSet {
    fabric: Held<Fabric>,
    kind: WaitKind,
    sleeper: Arc<Sleeper>,
    members: Mutex<Vec<Weak<dyn Waitable>>>,
    users: Users,
}

holdable!(WaitSet);

impl WaitSet {
    pub fn new(fabric: &Arc<Fabric>, kind: WaitKind) -> Result<Self> {
        let sleeper = Arc::<Sleeper>::default();
        if kind.idle() == Idle::Sleep {
            sleeper.fd()?;
        }
        let (members, users) = Default::default();
        Ok(Self { fabric: Held::new(fabric), kind, sleeper, members, users })
    }

    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    pub fn kind(&self) -> &WaitKind {
        &self.kind
    }

    pub fn fd(&self) -> Result<RawFd> {
        self.sleeper.fd()
    }

    /// Returns once a member has news. See `Sleeper::block`.
    pub fn block(&self, timeout: Option<Duration>) -> Result<()> {
        self.sleeper.block(self, self.kind.idle(), timeout, || self.has_news())
    }

    pub fn try_wait(&self) -> Result<()> {
        match self.kind.idle() {
            Idle::Sleep => self.sleeper.try_wait(self, || self.has_news()),
            Idle::Yield => Err(Error::INVAL),
        }
    }

    fn add(&self, member: Weak<dyn Waitable>) {
        let mut members = self.members.lock();
        members.retain(|member| member.strong_count() > 0);
        members.push(member);
    }

    /// Visits every member, and says whether `visit` held for any.
    fn any(&self, mut visit: impl FnMut(&dyn Waitable) -> bool) -> bool {
        let members = self.members.lock();
        members.iter().filter_map(Weak::upgrade).filter(|member| visit(&**member)).count() > 0
    }

    fn has_news(&self) -> bool {
        self.any(|member| member.has_news(Observer::Sleeper))
    }
}

impl Sources for WaitSet {
    fn progress(&self) {
        let members = self.members.lock();
        members.iter().filter_map(Weak::upgrade).for_each(|member| member.wait().progress());
    }

    fn arm(&self, waker: &Arc<EventFd>, stalled: &mut Vec<RawFd>) -> bool {
        !self.any(|member| !member.wait().arm(waker, stalled))
    }
}
