//! Unpredictable bytes from the kernel.
#![forbid(unsafe_code)]

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::Result;

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    const { assert!(N <= 256, "only reads up to this size are never cut short") };
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(bytes)
}
