//! The library's own threads, and a cheap identity for any thread.

use std::thread::{Builder, JoinHandle};

use super::signals;
use crate::error::{Error, Result};

/// Starts a thread with every signal blocked, so that the program's handlers never run on it.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let _inherited = signals::block_all();
    // With an explicit size, std does not call `getenv` for one.
    let thread = Builder::new().name(name.into()).stack_size(1 << 20).spawn(body);
    // A limit on threads or memory gives `EAGAIN`, on which a program would retry for ever.
    thread.or(Err(Error::NOMEM))
}

/// Fails the call of a thread that wants a lock which it holds: waiting would never end. It comes
/// from a callback or a signal handler, or from the exit handlers that one of those has set off.
#[cold]
pub fn refuse_reentry() -> ! {
    // Unlike `panic!`, this prints nothing. The entry point returns `FI_EOTHER`.
    std::panic::resume_unwind(Box::new(()))
}

/// The kernel's number for this thread.
pub fn id() -> i32 {
    // SAFETY: the call has no precondition.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

/// An even address that no other live thread has. Thread-local storage would cost a call.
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
