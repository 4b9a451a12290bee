//! A mutex in shared memory, which a process that dies holding it gives up.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use crate::error::{Error, Result};

/// The place of a mutex. Any bytes may lie in it, since only a `RobustMutex` gives them meaning.
#[repr(transparent)]
pub struct MutexPlace(UnsafeCell<MaybeUninit<libc::pthread_mutex_t>>);

// SAFETY: the value is only ever handed to pthread calls, which are made for concurrent use.
unsafe impl Sync for MutexPlace {}

pub struct RobustMutex<'a>(&'a MutexPlace);

/// Only the thread that locked a robust mutex may unlock it.
pub struct RobustGuard<'a>(&'a MutexPlace, PhantomData<*mut ()>);

impl MutexPlace {
    fn raw(&self) -> *mut libc::pthread_mutex_t {
        self.0.get().cast()
    }

    /// # Safety
    /// Nobody else can reach the memory yet.
    pub unsafe fn prepare(&self) -> Result<()> {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the first call fills `attributes`, and the mutex is not in use yet.
        outcome(unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            let code = libc::pthread_mutex_init(self.raw(), attributes);
            libc::pthread_mutexattr_destroy(attributes);
            code
        })
    }
}

impl<'a> RobustMutex<'a> {
    /// # Safety
    /// `place` was prepared, and every process changes it only through this type: a held mutex
    /// has pointers in it, which glibc follows.
    pub unsafe fn at(place: &'a MutexPlace) -> Self {
        Self(place)
    }

    /// What the mutex guards must be usable after any prefix of a holder's stores.
    pub fn lock(self) -> Result<RobustGuard<'a>> {
        // SAFETY: `prepare` has run, and the memory does not move.
        outcome(unsafe {
            match libc::pthread_mutex_lock(self.0.raw()) {
                libc::EOWNERDEAD => libc::pthread_mutex_consistent(self.0.raw()),
                code => code,
            }
        })?;
        Ok(RobustGuard(self.0, PhantomData))
    }
}

impl Drop for RobustGuard<'_> {
    fn drop(&mut self) {
        // SAFETY: this guard locked it.
        unsafe { libc::pthread_mutex_unlock(self.0.raw()) };
    }
}

fn outcome(code: i32) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Error::from_code(code)) }
}
