//! What queues and counters share: the endpoints that they drive, and a way to wait for them.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::Poll;

use super::fabric::Fabric;
use super::held::{Held, Holdable, Users, holdable};
use super::progress::Progress;
use super::roster::{Roster, Signature};
use super::sleeper::{Arming, Idle, Sleeper, Sources};
use super::waiting::Waiting;
use crate::error::{Error, Result};
use crate::sys::clock;
use crate::sys::lock::{Lock, Sharing};

/// Fruitless polls for each visit to an endpoint that nobody serves.
const POLLS_FOR_A_VISIT: u8 = 32;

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

#[derive(Default)]
struct Attached {
    sources: Vec<Arc<dyn Progress>>,
    /// One for each source, if there is a roster.
    signatures: Vec<Arc<Signature>>,
    /// Each time that it wraps, even a queue that is never empty turns to the roster.
    polls: u8,
}

pub struct Wait {
    attached: Lock<Attached>,
    /// The number of sources, for looking without the lock.
    len: AtomicUsize,
    /// `None` for an object that serves no endpoint but its own.
    roster: Option<Arc<Roster>>,
    /// The coarse time at which it last signed for its sources.
    signed_at: AtomicU64,
    idle_polls: AtomicU8,
    /// A wait set's members all have the set's.
    sleeper: Arc<Sleeper>,
    kind: WaitKind,
}

impl Wait {
    pub fn new(kind: WaitKind, sharing: Sharing, roster: Option<Arc<Roster>>) -> Self {
        let sleeper = match &kind {
            WaitKind::Set(set) => Arc::clone(&set.sleeper),
            _ => Arc::default(),
        };
        let (len, signed_at, idle_polls) = Default::default();
        let attached = Lock::new(Attached::default(), sharing);
        Self { attached, len, roster, signed_at, idle_polls, sleeper, kind }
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
        self.attached.end_serial_use();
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
        let signature = self.roster.as_ref().map(|roster| roster.signature(&source));
        let mut attached = self.attached.lock();
        if attached.sources.iter().any(|known| Arc::ptr_eq(known, &source)) {
            return Ok(());
        }
        self.sleeper.watch(source.watchlist())?;
        attached.sources.push(source);
        attached.signatures.extend(signature);
        self.len.store(attached.sources.len(), Relaxed);
        drop(attached);
        // A thread that is asleep has not armed the newcomer.
        self.notify();
        Ok(())
    }

    /// Returns once no thread is driving `source` from here. The rule of `attach` applies.
    pub fn detach(&self, source: &Arc<dyn Progress>) {
        let mut attached = self.attached.lock();
        if let Some(index) = attached.sources.iter().position(|known| Arc::ptr_eq(known, source)) {
            attached.sources.remove(index);
            if self.roster.is_some() {
                attached.signatures.remove(index);
            }
            self.len.store(attached.sources.len(), Relaxed);
            self.sleeper.unwatch(source.watchlist());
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
    pub fn block(&self, waiting: &mut Waiting, is_done: impl FnMut() -> bool) -> Poll<Result<()>> {
        match &self.kind {
            // A leader sleeps for everyone, so it must arm the whole set.
            WaitKind::Set(set) => self.sleeper.block(&**set, self.kind.idle(), waiting, is_done),
            _ => self.sleeper.block(self, self.kind.idle(), waiting, is_done),
        }
    }

    /// Once for each tick: signs for its own endpoints, and serves those that nobody signs for.
    #[cold]
    fn turn_to_roster(&self, now: u64) {
        let Some(roster) = &self.roster else { return };
        if self.signed_at.load(Relaxed) != now {
            let Some(attached) = self.attached.try_lock() else { return };
            self.signed_at.store(now, Relaxed);
            attached.signatures.iter().for_each(|signature| signature.sign_as_poller(now));
            drop(attached);
            roster.sweep(now);
        }
    }

    #[cold]
    fn turn_to_roster_now(&self) {
        if self.roster.as_ref().is_some_and(|roster| roster.len() > 0) {
            self.turn_to_roster(clock::coarse());
        }
    }

    #[inline(never)]
    fn serve_others(&self, roster: &Roster) {
        let (now, polls) = (clock::coarse(), self.idle_polls.load(Relaxed).wrapping_add(1));
        self.idle_polls.store(polls, Relaxed);
        if self.signed_at.load(Relaxed) != now {
            self.turn_to_roster(now);
        } else if polls.is_multiple_of(POLLS_FOR_A_VISIT) {
            roster.visit(now);
        }
    }
}

#[inline(never)]
fn drive_each(sources: &[Arc<dyn Progress>]) {
    sources.iter().for_each(|source| source.progress());
}

impl Sources for Wait {
    /// Leaves the work to another thread that is at it already.
    #[inline(always)]
    fn progress(&self) {
        let Some(mut attached) = self.attached.try_lock() else { return };
        match &attached.sources[..] {
            [only] => only.progress(),
            all => drive_each(all),
        }
        attached.polls = attached.polls.wrapping_add(1);
        if attached.polls == 0 {
            drop(attached);
            self.turn_to_roster_now();
        }
    }

    #[inline(always)]
    fn idle(&self) {
        if let Some(roster) = &self.roster
            && roster.len() > self.len.load(Relaxed)
        {
            self.serve_others(roster);
        }
    }

    fn arm(&self, arming: &mut Arming) -> bool {
        let (attached, Arming { waker, is_for_descriptor, stalled, rosters }) =
            (self.attached.lock(), arming);
        if let Some(roster) = &self.roster {
            let now = clock::coarse();
            attached.signatures.iter().for_each(|it| it.sign_as_sleeper(now, *is_for_descriptor));
            if !rosters.iter().any(|known| Arc::ptr_eq(known, roster)) {
                rosters.push(Arc::clone(roster));
            }
        }
        attached.sources.iter().all(|source| {
            let is_stalled = source.is_stalled();
            stalled.extend(is_stalled.then(|| source.watchlist().id()));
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
                source: Arc<dyn $crate::object::progress::Progress>,
            ) -> Result<()> {
                self.wait.attach(source)
            }

            /// See `Wait::detach`.
            pub fn detach(&self, source: &Arc<dyn $crate::object::progress::Progress>) {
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
    members: Lock<Vec<Weak<dyn Waitable>>>,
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
    pub fn block(&self, waiting: &mut Waiting) -> Poll<Result<()>> {
        self.sleeper.block(self, self.kind.idle(), waiting, || self.has_news())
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

    fn idle(&self) {
        let members = self.members.lock();
        members.iter().filter_map(Weak::upgrade).for_each(|member| member.wait().idle());
    }

    fn arm(&self, arming: &mut Arming) -> bool {
        !self.any(|member| !member.wait().arm(arming))
    }
}
