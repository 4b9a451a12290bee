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

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid output.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64
}
