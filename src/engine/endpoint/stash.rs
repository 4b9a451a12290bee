//! Copies of bytes that the engine must keep for a while, in buffers that it reuses.
#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};

use crate::sys::span::copy_bytes;

const INLINE: usize = 32;
/// Buffers come in powers of two, up to this one.
const CLASSES: usize = 19;
/// What an endpoint keeps allocated for reuse.
const SPARE_BYTES: usize = 4 << 20;

pub enum Stash {
    Inline([u8; INLINE], u8),
    Pooled(Box<[u8]>, usize),
}

impl Deref for Stash {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(bytes, len) => &bytes[..usize::from(*len)],
            Self::Pooled(bytes, len) => &bytes[..*len],
        }
    }
}

impl DerefMut for Stash {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Inline(bytes, len) => &mut bytes[..usize::from(*len)],
            Self::Pooled(bytes, len) => &mut bytes[..*len],
        }
    }
}

#[derive(Default)]
pub struct StashPool {
    spare: [Vec<Box<[u8]>>; CLASSES],
    spare_bytes: usize,
}

impl StashPool {
    /// Room for `len` bytes, holding whatever it held before.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Stash {
        if len <= INLINE {
            Stash::Inline([0; INLINE], len as u8)
        } else {
            Stash::Pooled(self.take_buffer(len), len)
        }
    }

    fn take_buffer(&mut self, len: usize) -> Box<[u8]> {
        let size = len.next_power_of_two();
        let spare = self.spare.get_mut(size.ilog2() as usize).and_then(Vec::pop);
        self.spare_bytes -= spare.as_ref().map_or(0, |bytes| bytes.len());
        spare.unwrap_or_else(|| vec![0; size].into())
    }

    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Stash {
        let mut stash = self.take(bytes.len());
        copy_bytes(&mut stash, bytes);
        stash
    }

    #[inline]
    pub fn give_back(&mut self, stash: Stash) {
        if let Stash::Pooled(bytes, _) = stash
            && self.spare_bytes + bytes.len() <= SPARE_BYTES
            && let Some(class) = self.spare.get_mut(bytes.len().ilog2() as usize)
        {
            self.spare_bytes += bytes.len();
            class.push(bytes);
        }
    }
}
