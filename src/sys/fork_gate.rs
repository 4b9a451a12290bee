//! Holds `fork` off while another thread is inside a `PthreadMutex` or a `Once`, which would
//! otherwise stay locked in the child for ever. Our own threads work inside it too.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;

/// A holder may be waiting for the forking thread, as an external provider's start-up could.
const PATIENCE_SECONDS: libc::time_t = 2;
/// `PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP`: busy threads must not starve a fork.
const PREFER_WRITER: i32 = 2;

struct Gate(UnsafeCell<libc::pthread_rwlock_t>);

// SAFETY: only the pthread calls touch it.
unsafe impl Sync for Gate {}

static GATE: Gate = Gate(UnsafeCell::new(libc::PTHREAD_RWLOCK_INITIALIZER));

thread_local! {
    /// Whether this thread holds the gate, in either way.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    /// Whether it took the gate for the fork that is under way.
    static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C" {
    fn pthread_rwlock_timedwrlock(lock: *mut libc::pthread_rwlock_t, until: &libc::timespec)
    -> i32;
}

/// No other thread forks while this lives.
pub struct Inside {
    is_outermost: bool,
}

pub fn enter() -> Inside {
    let is_outermost = !IS_INSIDE.replace(true);
    if is_outermost {
        // SAFETY: the lock is initialised and static.
        unsafe { libc::pthread_rwlock_rdlock(GATE.0.get()) };
    }
    Inside { is_outermost }
}

impl Drop for Inside {
    fn drop(&mut self) {
        // A fork from inside leaves the child with a new gate that it does not hold.
        if self.is_outermost && IS_INSIDE.replace(false) {
            // SAFETY: this thread holds the lock.
            unsafe { libc::pthread_rwlock_unlock(GATE.0.get()) };
        }
    }
}

/// Whether this thread was interrupted, or called back, inside the gate.
pub fn is_inside() -> bool {
    IS_INSIDE.get()
}

/// Before a fork.
pub(super) fn close() {
    if IS_INSIDE.get() {
        return;
    }
    // SAFETY: `time` takes NULL, and the lock is initialised and static.
    let is_held = unsafe {
        let tv_sec = libc::time(std::ptr::null_mut()) + PATIENCE_SECONDS;
        pthread_rwlock_timedwrlock(GATE.0.get(), &libc::timespec { tv_sec, tv_nsec: 0 }) == 0
    };
    IS_INSIDE.set(is_held);
    IS_FORKING.set(is_held);
}

/// In the parent, after it.
pub(super) fn reopen() {
    drop(Inside { is_outermost: IS_FORKING.replace(false) });
}

/// At load, and in a child.
pub(super) fn reset() {
    IS_INSIDE.set(false);
    IS_FORKING.set(false);
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the library is being loaded or the process has one thread, so nobody uses the lock.
    unsafe {
        libc::pthread_rwlockattr_init(attributes.as_mut_ptr());
        libc::pthread_rwlockattr_setkind_np(attributes.as_mut_ptr(), PREFER_WRITER);
        libc::pthread_rwlock_init(GATE.0.get(), attributes.as_ptr());
    }
}
