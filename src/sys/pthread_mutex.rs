//! A mutex for process-wide state that any library in the process may reach at any time.
//!
//! Race detectors understand `pthread_mutex_t`, and report false races under a bare futex.

use std::cell::UnsafeCell;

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
        // SAFETY: the mutex is initialised, and being static it never moves.
        unsafe { libc::pthread_mutex_lock(self.mutex.get()) };
        let _held = Held(self.mutex.get());
        // SAFETY: the lock is held until `body` returns.
        body(unsafe { &mut *self.value.get() })
    }
}
