//! How long something has waited, at the cost of copying four bytes when it begins to.

use crate::sys::clock::{self, SECOND};

/// Steps of 17 ms, which wrap after two years.
const SHIFT: u32 = 24;

#[derive(Clone, Copy, Default)]
pub struct Stamp(u32);

impl Stamp {
    pub fn now() -> Self {
        Self((clock::coarse() >> SHIFT) as u32)
    }

    pub fn age_in_seconds(self) -> f64 {
        (u64::from(Self::now().0.wrapping_sub(self.0)) << SHIFT) as f64 / SECOND as f64
    }
}
