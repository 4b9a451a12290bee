//! Copies of bytes that the engine must keep for a while, in buffers that it reuses.

use std::ops::{Deref, DerefMut};

use crate::sys::bytes::SharedBytes;

const INLINE: usize = 32;
/// Buffers come in this many sizes between two powers of two. Those up to 256 KiB are reused.
const SIZES_IN_OCTAVE: usize = 8;
const CLASSES: usize = 18 * SIZES_IN_OCTAVE;
/// What an endpoint keeps allocated for reuse.
const SPARE_BYTES: usize = 4 << 20;

pub enum BounceBuffer {
    Inline([u8; INLINE], u8),
    Pooled(Box<[u8]>, usize),
}

impl Deref for BounceBuffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(bytes, len) => &bytes[..usize::from(*len)],
            Self::Pooled(bytes, len) => &bytes[..*len],
        }
    }
}

impl DerefMut for BounceBuffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Inline(bytes, len) => &mut bytes[..usize::from(*len)],
            Self::Pooled(bytes, len) => &mut bytes[..*len],
        }
    }
}

/// The memory that a bounce buffer of `len` bytes takes beside itself.
#[inline(always)]
pub fn size_for(len: usize) -> usize {
    if len <= INLINE { 0 } else { class_of(len).1 }
}

/// The number and the size of the smallest buffer that holds `len` bytes.
#[inline(always)]
fn class_of(len: usize) -> (usize, usize) {
    let octave = (len - 1).ilog2() as usize;
    let shift = octave - SIZES_IN_OCTAVE.ilog2() as usize;
    let steps = ((len - 1) >> shift) + 1;
    (octave * SIZES_IN_OCTAVE + steps - 1 - SIZES_IN_OCTAVE, steps << shift)
}

#[derive(Default)]
pub struct BouncePool {
    /// By class, as far as any has been given back.
    spare: Vec<Vec<Box<[u8]>>>,
    spare_bytes: usize,
}

impl BouncePool {
    /// Room for `len` bytes, holding whatever it held before.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> BounceBuffer {
        if len <= INLINE {
            BounceBuffer::Inline([0; INLINE], len as u8)
        } else {
            BounceBuffer::Pooled(self.take_buffer(len), len)
        }
    }

    fn take_buffer(&mut self, len: usize) -> Box<[u8]> {
        let (class, size) = class_of(len);
        let spare = self.spare.get_mut(class).and_then(Vec::pop);
        self.spare_bytes -= spare.as_ref().map_or(0, |bytes| bytes.len());
        spare.unwrap_or_else(|| vec![0; size].into())
    }

    #[inline]
    pub fn copy(&mut self, bytes: SharedBytes<'_>) -> BounceBuffer {
        let mut bounce = self.take(bytes.len());
        bytes.copy_to(&mut bounce);
        bounce
    }

    #[inline]
    pub fn give_back(&mut self, bounce: BounceBuffer) {
        if let BounceBuffer::Pooled(bytes, _) = bounce
            && self.spare_bytes + bytes.len() <= SPARE_BYTES
            && let class @ ..CLASSES = class_of(bytes.len()).0
        {
            if class >= self.spare.len() {
                self.spare.resize_with(class + 1, Vec::new);
            }
            self.spare_bytes += bytes.len();
            self.spare[class].push(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_wastes_at_most_an_eighth_and_keeps_its_class() {
        for len in INLINE + 1..300_000 {
            let (class, size) = class_of(len);
            assert!(len <= size && size <= len + len / 8, "{len}");
            assert_eq!(class_of(size), (class, size));
            assert_eq!(class_of(size + 1).0, class + 1);
        }
    }
}
