//! Bytes that another process may be writing.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use super::copier;

/// A slice that can only be copied out of. The compiler takes the bytes behind a `&[u8]` to be
/// fixed, so it may read a value again after the value has been checked.
///
/// What is to be checked comes from `split_words`. The other copies are for data.
#[derive(Clone, Copy)]
pub struct SharedBytes<'a> {
    start: NonNull<u8>,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for SharedBytes<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is borrowed for `'a`.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl Default for SharedBytes<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl<'a> SharedBytes<'a> {
    /// # Safety
    /// `start` is not NULL. For `'a` the bytes can be read, and no `&mut` covers them.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        let start = unsafe { NonNull::new_unchecked(start.cast_mut()) };
        Self { start, len, memory: PhantomData }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *const u8 {
        self.start.as_ptr()
    }

    #[inline(always)]
    pub fn get(self, Range { start, end }: Range<usize>) -> Option<Self> {
        // SAFETY: the part lies within the whole.
        (start <= end && end <= self.len)
            .then(|| unsafe { Self::new(self.as_ptr().add(start), end - start) })
    }

    #[inline(always)]
    pub fn split_at_checked(self, place: usize) -> Option<(Self, Self)> {
        self.get(0..place).zip(self.get(place..self.len))
    }

    #[inline(always)]
    pub fn split_at(self, place: usize) -> (Self, Self) {
        self.split_at_checked(place).expect("the place lies within the bytes")
    }

    /// The first `N` little-endian words, each read exactly once, and the rest.
    #[inline(always)]
    pub fn split_words<const N: usize>(self) -> Option<([u64; N], Self)> {
        #[repr(C, packed)]
        struct Unaligned(u64);
        let (words, rest) = self.split_at_checked(N * size_of::<u64>())?;
        // SAFETY: `words` holds `N` of them, and any bytes are one.
        let read = |index| unsafe { words.start.cast::<Unaligned>().add(index).read_volatile() };
        Some((std::array::from_fn(|index| u64::from_le(read(index).0)), rest))
    }

    /// Copies all of it to the start of `to`, with no call for the sizes of a small message.
    #[inline(always)]
    pub fn copy_to(self, to: &mut [u8]) {
        #[inline(always)]
        fn both_ends<const N: usize>(to: &mut [u8], from: SharedBytes<'_>) {
            let last = from.len - N;
            to[..N].copy_from_slice(&from.first::<N>());
            to[last..last + N].copy_from_slice(&from.split_at(last).1.first::<N>());
        }
        let to = &mut to[..self.len];
        // As comparisons, so that a caller who knows a bound has no call compiled in.
        if self.len >= 8 {
            if self.len <= 16 {
                both_ends::<8>(to, self);
            } else if self.len <= 32 {
                both_ends::<16>(to, self);
            } else {
                copier::copy(to, self);
            }
        } else if self.len >= 4 {
            both_ends::<4>(to, self);
        } else if self.len >= 2 {
            both_ends::<2>(to, self);
        } else if self.len == 1 {
            [to[0]] = self.first();
        }
    }

    /// `copy_from_slice`.
    #[inline(always)]
    pub fn copy_plainly(self, to: &mut [u8]) {
        assert!(to.len() == self.len);
        // SAFETY: the constructor's promise, by which `to` lies elsewhere.
        unsafe { self.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr(), self.len) };
    }

    /// The first `N` bytes, which must be there.
    #[inline(always)]
    pub fn first<const N: usize>(self) -> [u8; N] {
        let mut bytes = [0; N];
        self.split_at(N).0.copy_plainly(&mut bytes);
        bytes
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.copy_plainly(&mut bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_read_at_any_alignment_and_only_within_the_bytes() {
        let all: Vec<u8> = (0..18).collect();
        let (_, bytes) = SharedBytes::from(&all[..]).split_at(1);
        let (words, rest) = bytes.split_words().unwrap();
        assert_eq!(words, [0x0807_0605_0403_0201, 0x100f_0e0d_0c0b_0a09]);
        assert_eq!(rest.to_vec(), [17]);
        assert!(bytes.split_words::<3>().is_none() && bytes.get(17..18).is_none());
    }
}
