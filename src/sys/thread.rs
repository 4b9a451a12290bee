//! The library's own threads, and a cheap identity for any thread.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};

use crate::error::Result;

/// Starts a thread with every signal blocked, so that the program's handlers never run on it.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` fills `all`, and `pthread_sigmask` fills `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    // With an explicit size, std does not call `getenv` for one.
    let thread = Builder::new().name(name.into()).stack_size(1 << 20).spawn(body);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    Ok(thread?)
}

/// Fails the call of a thread that wants a lock which it holds: waiting would never end. It comes
/// from a callback or a signal handler, or from the exit handlers that one of those has set off.
#[cold]
pub fn refuse_reentry() -> ! {
    // Unlike `panic!`, this prints nothing. The entry point returns `FI_EOTHER`.
    std::panic::resume_unwind(Box::new(()))
}

/// An address that no other live thread has. Thread-local storage costs a call in a shared library.
#[inline(always)]
pub fn identity() -> usize {
    let pointer: usize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the ABI keeps the thread pointer in the first word of the `fs` segment.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: reading the thread pointer register has no side effect.
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        // SAFETY: the call has no precondition.
        pointer = unsafe { libc::pthread_self() } as usize;
    }
    pointer
}
