//! A lock that costs no atomic instruction while only one thread wants it.
//!
//! An atomic read-modify-write waits for every earlier store, and on the shm path those are cache
//! misses. So a thread that keeps taking the mutex becomes the lock's owner, and from then on only
//! marks its seat. Any other thread turns it out, and pays for both with `membarrier`.
//!
//! A thread that was turned out may still write its seat once more, at any later time. So a seat
//! changes hands only after its thread has come for the mutex, and there are several.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicUsize, compiler_fence};

use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;

use super::{barrier, thread};

/// Who may want a lock at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nobody.
    Serial(OneAtATime),
    /// Any thread, but probably just one.
    Biased,
    /// Several threads.
    Shared,
}

/// The program's promise to make one call at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OneAtATime(());

impl OneAtATime {
    /// # Safety
    /// No two threads use a lock that is made with this at once, before its `end_serial_use`.
    pub unsafe fn promised() -> Self {
        Self(())
    }
}

// These are no thread's identity, and like one they are even.
const NOBODY: usize = 0;
const SERIAL: usize = 2;
const VACANT: usize = 4;
/// Added to a seat.
const INSIDE: usize = 1;

const SEATS: usize = 4;
/// In `Gate::way_in`, in place of a seat.
const BY_MUTEX: u8 = 0;
/// Turns in a row that make a thread the owner: more than setting an object up takes. It doubles
/// with each owner, until the turns cost far more than the barrier that ends them.
const FIRST_PRICE: u16 = 128;
const HIGHEST_PRICE: u16 = 4096;

thread_local! {
    /// The gate whose mutex this thread may hold although `holder` does not say so.
    static IN_TRANSIT: Cell<*const Gate> = const { Cell::new(std::ptr::null()) };
}

#[repr(C)]
struct Gate {
    /// A thread, `SERIAL` or `NOBODY`.
    owner: AtomicUsize,
    /// `VACANT`, or a thread, which alone writes it.
    seats: [AtomicUsize; SEATS],
    /// The thread that holds the mutex.
    holder: AtomicUsize,
    mutex: RawMutex,
    /// How the holder of a guard that is not `is_unopposed` came in.
    way_in: AtomicU8,
    // The mutex guards the rest.
    owners_seat: AtomicU8,
    may_be_owned: bool,
    turns: AtomicU16,
    price: AtomicU16,
    claimant: AtomicUsize,
}

impl Gate {
    #[inline(always)]
    fn enter_by(&self, seat: usize) -> bool {
        let occupant = self.seats[seat].load(Relaxed);
        if occupant != thread::identity() {
            unlikely();
            if occupant != SERIAL {
                return false;
            }
        }
        self.seats[seat].store(occupant + INSIDE, Relaxed);
        // The barrier in `turn_owner_out` makes this a real fence when it matters.
        compiler_fence(SeqCst);
        if self.owner.load(Acquire) != occupant {
            unlikely();
            self.leave_by(seat);
            return false;
        }
        true
    }

    /// Reads the seat again, so that the caller need not keep a register for it.
    #[inline(always)]
    fn leave_by(&self, seat: usize) {
        self.seats[seat].store(self.seats[seat].load(Relaxed) - INSIDE, Release);
    }

    #[cold]
    fn enter_slowly(&self) {
        if !self.try_enter_slowly() {
            if self.is_held_here() {
                thread::refuse_reentry();
            }
            self.in_transit(|| {
                self.mutex.lock();
                self.begin_turn();
            });
        }
    }

    #[cold]
    fn try_enter_slowly(&self) -> bool {
        if let Some(seat) = (1..SEATS).find(|&seat| self.enter_by(seat)) {
            self.way_in.store(seat as u8, Relaxed);
            return true;
        }
        !self.is_held_here()
            && self.in_transit(|| self.mutex.try_lock().then(|| self.begin_turn()).is_some())
    }

    /// Changes the mutex and `holder`, between which a signal handler could otherwise wait for ever.
    #[inline(always)]
    fn in_transit<R>(&self, change: impl FnOnce() -> R) -> R {
        let outer = IN_TRANSIT.replace(self);
        compiler_fence(SeqCst);
        let result = change();
        compiler_fence(SeqCst);
        IN_TRANSIT.set(outer);
        result
    }

    /// Once every seat has been tried: only being inside keeps an owner out.
    fn is_held_here(&self) -> bool {
        let (me, owner) = (thread::identity(), self.owner.load(Relaxed));
        owner == me
            || owner == SERIAL
            || self.holder.load(Relaxed) == me
            || std::ptr::eq(IN_TRANSIT.get(), self)
    }

    fn begin_turn(&self) {
        self.holder.store(thread::identity(), Relaxed);
        if self.owner.load(Relaxed) != NOBODY {
            self.turn_owner_out();
        }
        self.way_in.store(BY_MUTEX, Relaxed);
    }

    #[cold]
    fn turn_owner_out(&self) {
        self.owner.store(NOBODY, SeqCst);
        barrier::fence_every_thread();
        while self.seats[usize::from(self.owners_seat.load(Relaxed))].load(Acquire) & INSIDE != 0 {
            std::thread::yield_now();
        }
    }

    /// # Safety
    /// This thread came in slowly, and has not left.
    #[cold]
    unsafe fn leave_slowly(&self) {
        match self.way_in.load(Relaxed) {
            BY_MUTEX => {
                if self.may_be_owned {
                    self.count_turn();
                }
                self.in_transit(|| {
                    self.holder.store(NOBODY, Relaxed);
                    // SAFETY: the caller's promise.
                    unsafe { self.mutex.unlock() };
                });
            }
            seat => self.leave_by(seat.into()),
        }
    }

    fn count_turn(&self) {
        let (me, price) = (thread::identity(), self.price.load(Relaxed));
        if self.claimant.load(Relaxed) != me {
            self.claimant.store(me, Relaxed);
            self.turns.store(0, Relaxed);
        }
        let turns = self.turns.load(Relaxed) + 1;
        self.turns.store(if turns < price { turns } else { 0 }, Relaxed);
        if turns == 1
            && let Some(seat) = self.seat_of(me)
        {
            self.seats[seat].store(VACANT, Relaxed);
        }
        if turns == price
            && barrier::is_offered()
            && let Some(seat) = self.seat_of(VACANT)
        {
            self.price.store(HIGHEST_PRICE.min(2 * price), Relaxed);
            self.owners_seat.store(seat as u8, Relaxed);
            self.seats[seat].store(me, Relaxed);
            self.owner.store(me, Relaxed);
        }
    }

    fn seat_of(&self, occupant: usize) -> Option<usize> {
        self.seats.iter().position(|seat| seat.load(Relaxed) == occupant)
    }
}

/// Marks a branch as rare.
#[cold]
#[inline(always)]
pub fn unlikely() {}

pub struct Lock<T> {
    gate: Gate,
    value: UnsafeCell<T>,
}

// SAFETY: a guard is the only way to the value, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// It came in by the first seat, and not slowly.
    is_unopposed: bool,
    /// Seats and the mutex belong to one thread.
    _stays: PhantomData<*mut T>,
}

impl<T> Lock<T> {
    pub fn new(value: T, sharing: Sharing) -> Self {
        let (owner, first_seat) =
            if let Sharing::Serial(_) = sharing { (SERIAL, SERIAL) } else { (NOBODY, VACANT) };
        let gate = Gate {
            owner: owner.into(),
            seats: std::array::from_fn(|seat| if seat == 0 { first_seat } else { VACANT }.into()),
            holder: NOBODY.into(),
            mutex: RawMutex::INIT,
            way_in: BY_MUTEX.into(),
            owners_seat: 0.into(),
            may_be_owned: sharing != Sharing::Shared && barrier::is_offered(),
            turns: 0.into(),
            price: FIRST_PRICE.into(),
            claimant: NOBODY.into(),
        };
        Self { gate, value: UnsafeCell::new(value) }
    }

    pub fn is_serial(&self) -> bool {
        self.gate.seats[0].load(Relaxed) & !INSIDE == SERIAL
    }

    /// Makes a `Serial` lock a real one, in a call that the program's promise still covers.
    pub fn end_serial_use(&self) {
        if self.gate.seats[0].compare_exchange(SERIAL, VACANT, Relaxed, Relaxed).is_ok() {
            self.gate.owner.store(NOBODY, Relaxed);
        }
    }

    /// See `thread::refuse_reentry` for a thread that holds it already.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_unopposed().unwrap_or_else(|| {
            self.gate.enter_slowly();
            self.guard(false)
        })
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.lock_unopposed().or_else(|| self.gate.try_enter_slowly().then(|| self.guard(false)))
    }

    /// `lock`, if that needs no call. The caller's code then has none to keep its values across.
    #[inline(always)]
    pub fn lock_unopposed(&self) -> Option<Guard<'_, T>> {
        self.gate.enter_by(0).then(|| self.guard(true))
    }

    #[inline(always)]
    fn guard(&self, is_unopposed: bool) -> Guard<'_, T> {
        Guard { lock: self, is_unopposed, _stays: PhantomData }
    }
}

/// A plain mutex, except that it refuses re-entry.
impl<T: Default> Default for Lock<T> {
    fn default() -> Self {
        Self::new(T::default(), Sharing::Shared)
    }
}

impl<T> Guard<'_, T> {
    /// Whether the lock is one that no other thread has been using.
    #[inline(always)]
    pub fn is_unopposed(&self) -> bool {
        self.is_unopposed
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_unopposed() {
            self.lock.gate.leave_by(0);
        } else {
            // SAFETY: that is how such a guard is made, and it stays on its thread.
            unsafe { self.lock.gate.leave_slowly() };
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
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    fn take_turns(lock: &Lock<u64>, turns: u16) {
        (0..turns).for_each(|_| *lock.lock() += 1);
    }

    #[test]
    fn no_update_is_lost_while_threads_keep_turning_each_other_out() {
        const THREADS: u64 = 6;
        const ROUNDS: u64 = 20;
        let total = Lock::new(0u64, Sharing::Biased);
        let count = || {
            for _ in 0..ROUNDS {
                take_turns(&total, 3 * HIGHEST_PRICE);
                std::thread::sleep(std::time::Duration::from_millis(3));
            }
        };
        std::thread::scope(|threads| (0..THREADS).for_each(|_| drop(threads.spawn(count))));
        assert_eq!(*total.lock(), THREADS * ROUNDS * 3 * u64::from(HIGHEST_PRICE));
    }

    #[test]
    fn an_owner_gets_the_lock_back_after_each_visit() {
        let lock = Lock::new(0, Sharing::Biased);
        for _ in 0..3 * SEATS {
            take_turns(&lock, HIGHEST_PRICE);
            assert_eq!(lock.lock().is_unopposed(), barrier::is_offered());
            std::thread::scope(|threads| drop(threads.spawn(|| take_turns(&lock, 1))));
            assert!(!lock.lock().is_unopposed());
        }
    }

    #[test]
    fn a_thread_that_takes_over_needs_no_mutex() {
        let lock = Lock::new(0, Sharing::Biased);
        take_turns(&lock, HIGHEST_PRICE);
        let take_over = || {
            take_turns(&lock, HIGHEST_PRICE);
            let _held = lock.lock();
            assert_eq!(lock.gate.mutex.is_locked(), !barrier::is_offered());
        };
        std::thread::scope(|threads| drop(threads.spawn(take_over)));
    }

    #[test]
    fn a_handler_between_the_mutex_and_its_holder_is_refused() {
        let lock = Lock::<u64>::default();
        lock.gate.in_transit(|| {
            lock.gate.mutex.lock();
            assert!(catch_unwind(AssertUnwindSafe(|| drop(lock.lock()))).is_err());
        });
    }

    #[test]
    fn no_thread_gets_a_second_guard() {
        // SAFETY: only this thread uses it.
        let serial = Sharing::Serial(unsafe { OneAtATime::promised() });
        for sharing in [serial, Sharing::Biased, Sharing::Shared] {
            let lock = Lock::new((), sharing);
            for _ in 0..2 * FIRST_PRICE {
                let _held = lock.lock();
                assert!(lock.try_lock().is_none());
                assert!(catch_unwind(AssertUnwindSafe(|| drop(lock.lock()))).is_err());
            }
        }
    }
}
