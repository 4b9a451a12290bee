//! A mutex in shared memory, which a process that dies holding it gives up.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

use crate::error::{Error, Result};

#[repr(transparent)]
pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: the value is only ever handed to pthread calls, which are made for concurrent use.
unsafe impl Sync for RobustMutex {}

pub struct RobustGuard<'a>(&'a RobustMutex);

impl RobustMutex {
    /// Call it once, before anyone else can see the memory.
    pub fn prepare(&self) -> Result<()> {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call fills `attributes`, and the mutex is not in use yet.
        outcome(unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            let code = libc::pthread_mutex_init(self.0.get(), attributes);
            libc::pthread_mutexattr_destroy(attributes);
            code
        })
    }

    /// What the mutex guards must be usable after any prefix of a holder's stores.
    pub fn lock(&self) -> Result<RobustGuard<'_>> {
        // SAFETY: `prepare` has run, and the memory does not move.
        outcome(unsafe {
            match libc::pthread_mutex_lock(self.0.get()) {
                libc::EOWNERDEAD => libc::pthread_mutex_consistent(self.0.get()),
                code => code,
            }
        })?;
        Ok(RobustGuard(self))
    }
}

impl Drop for RobustGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: this guard locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.0.get()) };
    }
}

fn outcome(code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::from_code(code)) }
}
