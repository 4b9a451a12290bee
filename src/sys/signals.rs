//! Keeping the program's signal handlers off a thread for a while.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// The thread takes no signal while this lives.
pub struct Blocked(libc::sigset_t, PhantomData<*mut ()>);

pub fn block_all() -> Blocked {
    let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: zeros are a valid set, and both live through the calls.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        Blocked(before.assume_init(), PhantomData)
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set lives through the call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
    }
}
