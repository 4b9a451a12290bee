//! A mutex for process-wide state that any library in the process may reach at any time.
//!
//! Race detectors understand `pthread_mutex_t`, and report false races under a bare futex.

use std::cell::UnsafeCell;

use super::fork_gate;

pub struct PthreadMutex<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

// SAFETY: `with` gives the value to one thread at a time.
unsafe impl<T: Send> Sync for PthreadMutex<T> {}

struct Held(*mut libc::pthread_mutex_t);

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: this thread locked the mutex, which is static.
        unsafe { libc::pthread_mutex_unlock(self.0) };
    }
}

impl<T> PthreadMutex<T> {
    pub const fn new(value: T) -> Self {
        let mutex = UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER);
        Self { mutex, value: UnsafeCell::new(value) }
    }

    /// Runs `body` under the lock. `body` must not take the same lock.
    pub fn with<R>(&'static self, body: impl FnOnce(&mut T) -> R) -> R {
        let _no_fork = fork_gate::enter();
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
        let _held = Held(self.mutex.get());
        // SAFETY: the lock is held until `body` returns.
        body(unsafe { &mut *self.value.get() })
    }
}
