//! Monotonic time in nanoseconds, read without a system call.

pub const MICROSECOND: u64 = 1_000;
pub const SECOND: u64 = 1_000_000_000;

#[inline]
pub fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// Several times cheaper than `now`, and moves only with the kernel's tick: every 1 to 10 ms.
#[inline]
pub fn coarse() -> u64 {
    read(libc::CLOCK_MONOTONIC_COARSE)
}

/// A count for comparing short spans on one core, read once all earlier stores have left it.
pub fn after_stores() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has these instructions.
    unsafe {
        use std::arch::x86_64::{_mm_lfence, _mm_mfence, _rdtsc};
        _mm_mfence();
        _mm_lfence();
        _rdtsc()
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        now()
    }
}

#[cfg(any(test, fuzzing))]
thread_local! {
    /// While it is set, this thread's `now` moves only by being read, and `coarse` stands still.
    pub static SIMULATED: std::cell::Cell<Option<u64>> = const { std::cell::Cell::new(None) };
}

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    #[cfg(any(test, fuzzing))]
    if let Some(time) = SIMULATED.get() {
        SIMULATED.set(Some(time + 25 * MICROSECOND));
        return if clock == libc::CLOCK_MONOTONIC { time } else { SECOND };
    }
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid output.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}
