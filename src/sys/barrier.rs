//! A memory fence that one thread runs on behalf of all the others.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const UNKNOWN: u8 = 0;
const OFFERED: u8 = 1;
const MISSING: u8 = 2;
const WITHDRAWN: u8 = 3;

/// Not a `Once`, which a child forked at the wrong moment would wait for.
static SUPPORT: AtomicU8 = AtomicU8::new(UNKNOWN);

pub fn is_offered() -> bool {
    if SUPPORT.load(Relaxed) == UNKNOWN {
        let commands = membarrier(libc::MEMBARRIER_CMD_QUERY).max(0);
        let is_offered = commands & i64::from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0;
        let found = if is_offered { OFFERED } else { MISSING };
        let _ = SUPPORT.compare_exchange(UNKNOWN, found, Relaxed, Relaxed);
    }
    SUPPORT.load(Relaxed) == OFFERED
}

/// Whether the kernel has refused a fence that it had offered, as a later seccomp filter makes it.
pub fn was_withdrawn() -> bool {
    SUPPORT.load(Relaxed) == WITHDRAWN
}

#[cold]
pub fn fence_every_thread() {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0 {
        SUPPORT.store(WITHDRAWN, Relaxed);
        // No architecture promises it, but a core drains its stores within microseconds.
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn membarrier(command: i32) -> i64 {
    // SAFETY: the call takes only integers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}
