//! A lock that costs no atomic instruction while only one thread wants it.
//!
//! An atomic read-modify-write waits for every earlier store, and on the shm path those are cache
//! misses. So a thread that keeps taking the lock becomes its owner and from then on only raises a
//! flag. The first other thread to come ends that for good, and pays for both with `membarrier`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, compiler_fence};
use std::time::Duration;

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;

use super::thread;

/// Who may want a lock at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nobody: the program has promised to make one call at a time. A library thread must never
    /// take such a lock.
    Serial,
    /// Any thread, but probably just one.
    Biased,
    /// Several threads.
    Shared,
}

// Values of `Lock::owner` that are no thread's identity.
const SHARED: usize = 0;
const SERIAL: usize = 1;
const UNCLAIMED: usize = 2;
/// Turns in a row that make a thread the owner: more than setting an object up takes.
const TURNS_TO_CLAIM: u32 = 128;

pub struct Lock<T> {
    owner: AtomicUsize,
    owner_inside: AtomicBool,
    mutex: RawMutex,
    claimant: AtomicUsize,
    turns: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: a guard is the only way to the value, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    holds_mutex: bool,
}

impl<T> Lock<T> {
    pub fn new(value: T, sharing: Sharing) -> Self {
        let owner = match sharing {
            Sharing::Serial => SERIAL,
            Sharing::Biased if *HAS_MEMBARRIER => UNCLAIMED,
            Sharing::Biased | Sharing::Shared => SHARED,
        };
        Self {
            owner: AtomicUsize::new(owner),
            owner_inside: AtomicBool::new(false),
            mutex: RawMutex::INIT,
            claimant: AtomicUsize::new(0),
            turns: AtomicU32::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Makes a `Serial` lock a real one, in a call that the program's promise still covers.
    pub fn end_serial_use(&self) {
        let next = if *HAS_MEMBARRIER { UNCLAIMED } else { SHARED };
        let _ = self.owner.compare_exchange(SERIAL, next, Relaxed, Relaxed);
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let holds_mutex = !self.enter_as_owner();
        if holds_mutex {
            self.lock_mutex();
        }
        Guard { lock: self, holds_mutex }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let holds_mutex = !self.enter_as_owner();
        if holds_mutex && !self.try_lock_mutex() {
            return None;
        }
        Some(Guard { lock: self, holds_mutex })
    }

    /// `lock`, if that needs no mutex. The caller's code then has no call to keep its values across.
    #[inline(always)]
    pub fn lock_unopposed(&self) -> Option<Guard<'_, T>> {
        self.enter_as_owner().then(|| Guard { lock: self, holds_mutex: false })
    }

    #[inline(always)]
    fn enter_as_owner(&self) -> bool {
        let owner = self.owner.load(Relaxed);
        if owner == SERIAL {
            return true;
        }
        if owner != thread::identity() {
            return false;
        }
        self.owner_inside.store(true, Relaxed);
        // The barrier in `settle_ownership` turns this into a real fence when it matters.
        compiler_fence(SeqCst);
        if self.owner.load(Acquire) == owner {
            return true;
        }
        self.owner_inside.store(false, Release);
        false
    }

    #[cold]
    fn lock_mutex(&self) {
        self.mutex.lock();
        self.settle_ownership();
    }

    #[cold]
    fn try_lock_mutex(&self) -> bool {
        let locked = self.mutex.try_lock();
        if locked {
            self.settle_ownership();
        }
        locked
    }

    /// With the mutex held: counts this turn towards a claim, or turns the owner out.
    #[inline]
    fn settle_ownership(&self) {
        match self.owner.load(Relaxed) {
            SHARED => {}
            UNCLAIMED => {
                let me = thread::identity();
                let same = self.claimant.load(Relaxed) == me;
                let turns = if same { self.turns.load(Relaxed) + 1 } else { 1 };
                self.claimant.store(me, Relaxed);
                self.turns.store(turns, Relaxed);
                if turns == TURNS_TO_CLAIM {
                    self.owner.store(me, Relaxed);
                }
            }
            // There is never a second owner: the first may yet write its flag once more.
            _ => {
                self.owner.store(SHARED, SeqCst);
                fence_every_thread();
                while self.owner_inside.load(Acquire) {
                    std::thread::yield_now();
                }
            }
        }
    }
}

static HAS_MEMBARRIER: LazyLock<bool> = LazyLock::new(|| {
    let offered = membarrier(libc::MEMBARRIER_CMD_QUERY);
    offered > 0 && offered & i64::from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0
});

fn membarrier(command: i32) -> i64 {
    // SAFETY: the call takes only integers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}

#[cold]
fn fence_every_thread() {
    membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    if membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0 {
        // A filter installed since the query refuses it. Every core takes a timer interrupt, which
        // drains its stores, well within this time.
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// # Safety
/// The caller has locked it.
#[cold]
unsafe fn unlock(mutex: &RawMutex) {
    // SAFETY: the caller's promise.
    unsafe { mutex.unlock() };
}

impl<T> Guard<'_, T> {
    /// Whether the lock is one that no other thread has been using.
    #[inline(always)]
    pub fn is_unopposed(&self) -> bool {
        !self.holds_mutex
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.holds_mutex {
            // SAFETY: this guard locked it.
            unsafe { unlock(&self.lock.mutex) };
        } else {
            self.lock.owner_inside.store(false, Release);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard is the only one.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard is the only one.
        unsafe { &mut *self.lock.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_when_a_second_thread_turns_the_owner_out() {
        const EACH: u64 = 2000;
        for _ in 0..30 {
            let total = Lock::new(0u64, Sharing::Biased);
            let count = || (0..EACH).for_each(|_| *total.lock() += 1);
            count();
            std::thread::scope(|threads| {
                threads.spawn(count);
                count();
            });
            assert_eq!(*total.lock(), 3 * EACH);
        }
    }
}
