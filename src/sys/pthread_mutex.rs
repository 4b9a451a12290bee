//! A mutex for process-wide state that any library in the process may reach at any time.
//!
//! Race detectors understand `pthread_mutex_t`, and report false races under a bare futex.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{fork_gate, thread};

pub struct PthreadMutex<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    /// Race detectors take plain loads and stores of it for a race.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: `with` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for PthreadMutex<T> {}

struct Held<'a>(*mut libc::pthread_mutex_t, &'a AtomicUsize);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.1.swap(0, Relaxed);
        // SAFETY: this thread locked the mutex, which is static.
        unsafe { libc::pthread_mutex_unlock(self.0) };
    }
}

impl<T> PthreadMutex<T> {
    pub const fn new(value: T) -> Self {
        let mutex = UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER);
        Self { mutex, holder: AtomicUsize::new(0), value: UnsafeCell::new(value) }
    }

    /// Runs `body` under the lock. See `thread::refuse_reentry` for a thread that holds it already.
    pub fn with<R>(&'static self, body: impl FnOnce(&mut T) -> R) -> R {
        let _no_fork = fork_gate::enter();
        let me = thread::identity();
        if self.holder.compare_exchange(me, me, Relaxed, Relaxed).is_ok() {
            thread::refuse_reentry();
        }
        // SAFETY: the mutex is initialised, and being static it never moves.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
        // SAFETY: the lock is held.
        unsafe { self.while_held(body) }
    }

    /// As `with`, but gives up rather than wait.
    pub fn try_with<R>(&'static self, body: impl FnOnce(&mut T) -> R) -> Option<R> {
        let _no_fork = fork_gate::enter();
        // SAFETY: as in `with`.
        unsafe {
            (libc::pthread_mutex_trylock(self.mutex.get()) == 0).then(|| self.while_held(body))
        }
    }

    /// # Safety
    /// This thread has just locked the mutex.
    unsafe fn while_held<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        self.holder.swap(thread::identity(), Relaxed);
        let _held = Held(self.mutex.get(), &self.holder);
        // SAFETY: the lock is held until `body` returns.
        body(unsafe { &mut *self.value.get() })
    }
}
