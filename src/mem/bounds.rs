//! The one check of a remote access against the bounds of a region.
#![forbid(unsafe_code)]

/// Where `len` bytes at `address` start in `size` bytes at `base`, if they are all inside.
#[inline(always)]
pub fn offset_in(base: u64, size: usize, address: u64, len: usize) -> Option<usize> {
    let offset = usize::try_from(address.checked_sub(base)?).ok()?;
    (len <= size.checked_sub(offset)?).then_some(offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_hold_at_the_edges_of_the_address_space() {
        assert_eq!(offset_in(100, 10, 100, 10), Some(0));
        assert_eq!(offset_in(100, 10, 110, 0), Some(10));
        assert_eq!(offset_in(100, 10, 99, 1), None);
        assert_eq!(offset_in(100, 10, 101, 10), None);
        assert_eq!(offset_in(100, 10, 101, usize::MAX), None);
        assert_eq!(offset_in(100, 10, u64::MAX, 2), None);
        assert_eq!(offset_in(0, usize::MAX, 4096, 8), Some(4096));
        assert_eq!(offset_in(0, usize::MAX, u64::MAX - 3, 8), None);
    }
}
