//! What a forked child must not share with its parent: descriptors and process-wide state.

use std::cell::UnsafeCell;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use super::{fork_gate, signals};

pub static GENERATION: AtomicU32 = AtomicU32::new(1);
static EPOCH: AtomicU32 = AtomicU32::new(0);
/// During a fork: whether the parent has other threads.
static HAS_THREADS: AtomicBool = AtomicBool::new(false);

/// Never 0, and different in a child from what its parent saw.
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Different in the child of a parent that had other threads. Those may have left any object of
/// an earlier epoch locked, or half changed.
#[inline(always)]
pub fn epoch() -> u32 {
    EPOCH.load(Relaxed)
}

static BYSTANDERS: AtomicU32 = AtomicU32::new(0);

/// Marks a thread that never touches an object which a child inherits, and so does not count.
pub struct Bystander(u32);

impl Bystander {
    pub fn new() -> Self {
        BYSTANDERS.fetch_add(1, AcqRel);
        Self(generation())
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        BYSTANDERS.fetch_sub((self.0 == generation()).into(), AcqRel);
    }
}

/// False where it cannot be told.
pub fn is_only_thread() -> bool {
    let bystanders = BYSTANDERS.load(Acquire);
    // The folder has two links, and one for each thread.
    let links = rustix::fs::stat(c"/proc/self/task").map(|status| status.st_nlink as u32);
    links == Ok(3 + bystanders) && BYSTANDERS.load(Acquire) == bystanders
}

/// Which descriptor numbers are the library's.
pub struct Descriptors(Vec<bool>);

impl Descriptors {
    pub fn mark(&mut self, fd: RawFd, ours: bool) {
        let index = fd as usize;
        if index >= self.0.len() {
            self.0.resize(index + 1, false);
        }
        self.0[index] = ours;
    }
}

/// A pthread mutex, because that kind may be unlocked in the child.
struct Registry(UnsafeCell<libc::pthread_mutex_t>, UnsafeCell<Descriptors>);

// SAFETY: the mutex guards the descriptors.
unsafe impl Sync for Registry {}

static REGISTRY: Registry = Registry(
    UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER),
    UnsafeCell::new(Descriptors(Vec::new())),
);

fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(REGISTRY.0.get()) };
}

fn unlock() {
    // SAFETY: every caller has locked it.
    unsafe { libc::pthread_mutex_unlock(REGISTRY.0.get()) };
}

static UNPIN: OnceLock<fn()> = OnceLock::new();
static UNDER_WAY: AtomicU32 = AtomicU32::new(0);

/// Has `unpin` run before each fork. The kernel copies a pinned page at once and lets other threads go
/// on writing, so the child can have a later write without an earlier one. glibc's `free` takes no lock
/// for a small block, and its lists then break.
pub fn unpin_with(unpin: fn()) {
    UNPIN.get_or_init(|| unpin);
}

/// True from before that call until the child has its memory.
pub fn is_under_way() -> bool {
    UNDER_WAY.load(SeqCst) > 0
}

/// The gate comes before the lock: a thread inside it may yet open a descriptor.
extern "C" fn before_fork() {
    UNDER_WAY.fetch_add(1, SeqCst);
    if let Some(unpin) = UNPIN.get() {
        let _ = std::panic::catch_unwind(unpin);
    }
    fork_gate::close();
    lock();
    HAS_THREADS.store(!is_only_thread(), Relaxed);
}

extern "C" fn enter_parent() {
    unlock();
    fork_gate::reopen();
    UNDER_WAY.fetch_sub(1, SeqCst);
}

/// Copies left open in a child would hide the parent's death from its peers.
extern "C" fn enter_child() {
    GENERATION.fetch_add(1, Relaxed);
    EPOCH.fetch_add(HAS_THREADS.load(Relaxed).into(), Relaxed);
    BYSTANDERS.store(0, Relaxed);
    UNDER_WAY.store(0, SeqCst);
    fork_gate::reset();
    // SAFETY: `lock` ran before the fork, and the child has only this thread.
    let descriptors = unsafe { &mut *REGISTRY.1.get() };
    for (fd, ours) in descriptors.0.iter_mut().enumerate() {
        if std::mem::take(ours) {
            // SAFETY: its `Fd` belongs to an earlier generation, so it will not use the number again.
            unsafe { libc::close(fd as RawFd) };
        }
    }
    unlock();
}

#[ctor::ctor(unsafe)]
fn watch_for_forks() {
    fork_gate::reset();
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(enter_parent), Some(enter_child)) };
}

/// Opens or closes descriptors with forks held off. `change` must not block, panic or drop an `Fd`.
pub fn with_descriptors<R>(change: impl FnOnce(&mut Descriptors) -> R) -> R {
    // A handler that forks, or exits and so closes an endpoint, would wait for this lock.
    let _no_signals = signals::block_all();
    lock();
    // SAFETY: the mutex is held.
    let result = change(unsafe { &mut *REGISTRY.1.get() });
    unlock();
    result
}

/// A lazy static that a forked child makes anew: its parent's threads and lock holders are gone.
pub struct PerProcess<T>(AtomicPtr<Made<T>>);

struct Made<T> {
    generation: u32,
    value: T,
    /// The parent's, which cannot be dropped. A leak checker must still find it.
    _inherited: AtomicPtr<Self>,
}

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The value, if this process has made it.
    pub fn existing(&self) -> Option<&'static T> {
        // SAFETY: a published value is never freed.
        let made = unsafe { self.0.load(Acquire).as_ref() }?;
        (made.generation == generation()).then_some(&made.value)
    }

    pub fn get(&self) -> &'static T {
        loop {
            let inherited = self.0.load(Acquire);
            if let Some(value) = self.existing() {
                return value;
            }
            let (generation, value, _inherited) = (generation(), T::default(), inherited.into());
            let fresh = Box::into_raw(Box::new(Made { generation, value, _inherited }));
            if self.0.compare_exchange(inherited, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: another thread won, so this box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
