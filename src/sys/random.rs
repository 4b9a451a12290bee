//! Unpredictable bytes from the kernel.

use super::fd::check;
use crate::error::Result;

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    const { assert!(N <= 256, "only reads up to this size are never cut short") };
    let mut bytes = [0; N];
    // SAFETY: the kernel writes only the given bytes.
    check(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), N, 0) })?;
    Ok(bytes)
}
