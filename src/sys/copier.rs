//! Ways to copy bytes whose lines may be in another core's cache.

use super::bytes::SharedBytes;

/// Off x86-64, or without AVX, each is a plain copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copier {
    /// A forward loop. libc may go backwards, which is slower across cores.
    Vectors,
    /// `rep movsb`, which on some processors takes a whole line without first fetching it.
    String,
    /// Stores that go past the caches. They are visible before any later store.
    Bypassing,
}

impl Copier {
    /// Whether they differ on this processor.
    pub fn has_choice() -> bool {
        #[cfg(target_arch = "x86_64")]
        return std::arch::is_x86_feature_detected!("avx");
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// The likely best, for a caller that has not timed them.
    pub fn usual() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
            // Zero until known. With a `Once`, a child forked at the wrong moment would hang.
            static ANSWER: AtomicU8 = AtomicU8::new(0);
            if ANSWER.load(Relaxed) == 0 {
                ANSWER.store(1 + u8::from(has_quick_strings()), Relaxed);
            }
            if ANSWER.load(Relaxed) == 2 {
                return Self::String;
            }
        }
        Self::Vectors
    }

    #[inline]
    pub fn copy(self, to: &mut [u8], from: SharedBytes<'_>) {
        #[cfg(target_arch = "x86_64")]
        if Self::has_choice() {
            return match self {
                // SAFETY: the processor has AVX.
                Self::Vectors => unsafe { copy_with_avx::<false>(to, from) },
                Self::String => copy_string(to, from),
                // SAFETY: as above.
                Self::Bypassing => unsafe { copy_with_avx::<true>(to, from) },
            };
        }
        from.copy_plainly(to);
    }
}

/// `copy_from_slice`, tuned for the sizes of a frame.
#[inline(never)]
pub fn copy(to: &mut [u8], from: SharedBytes<'_>) {
    if (2 << 10..=128 << 10).contains(&from.len()) {
        Copier::usual().copy(to, from);
    } else {
        from.copy_plainly(to);
    }
}

/// Among AMD's, only Zen 5 is known to gain by them. Other makers' claims are taken on trust.
#[cfg(target_arch = "x86_64")]
#[cold]
fn has_quick_strings() -> bool {
    use std::arch::x86_64::__cpuid;
    const ZEN_5: u32 = 0x1a;
    #[allow(unused_unsafe, reason = "the oldest supported Rust needs it")]
    // SAFETY: every x86-64 processor has the instruction.
    let (vendor, version) = unsafe { (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax) };
    let family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    std::arch::is_x86_feature_detected!("ermsb") && (&vendor != b"Auth" || family >= ZEN_5)
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn copy_string(to: &mut [u8], from: SharedBytes<'_>) {
    assert_eq!(to.len(), from.len());
    // SAFETY: it touches just the two slices, forwards since the direction flag is clear. Its
    // stores may pass each other, but no later one.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rcx") from.len() => _,
            inout("rsi") from.as_ptr() => _,
            inout("rdi") to.as_mut_ptr() => _,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn copy_with_avx<const BYPASSES: bool>(to: &mut [u8], from: SharedBytes<'_>) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    // SAFETY: any bytes are a vector.
    let (head, lines, tail) = unsafe { to.align_to_mut::<[__m256i; 2]>() };
    let (before, rest) = from.split_at(head.len());
    let (middle, after) = rest.split_at(size_of_val(lines));
    before.copy_plainly(head);
    after.copy_plainly(tail);
    type Line = [std::cell::UnsafeCell<[u8; 32]>; 2];
    // SAFETY: `middle` is as long as `lines`, and bytes in a cell may change.
    let middle = unsafe { std::slice::from_raw_parts(middle.as_ptr().cast::<Line>(), lines.len()) };
    for (line, bytes) in lines.iter_mut().zip(middle) {
        for (half, bytes) in line.iter_mut().zip(bytes) {
            // SAFETY: both are 32 bytes, `half` is aligned, and the fence comes before any other use.
            unsafe {
                let vector = _mm256_loadu_si256(bytes.get().cast());
                if BYPASSES {
                    _mm256_stream_si256(half, vector);
                } else {
                    // Volatile, or the compiler turns the loop into a call of libc.
                    std::ptr::write_volatile(half, vector);
                }
            }
        }
    }
    if BYPASSES {
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_copier_is_exact_at_every_alignment() {
        let from: Vec<u8> = (0..3000).map(|place| (place % 251 + 1) as u8).collect();
        for (start, len) in (0..64).flat_map(|start| [0, 1, 63, 64, 2900].map(|len| (start, len))) {
            for copier in [Copier::Vectors, Copier::String, Copier::Bypassing] {
                let (mut to, mut wanted) = ([0; 3000], [0; 3000]);
                copier.copy(&mut to[start..start + len], from[3..3 + len].into());
                wanted[start..start + len].copy_from_slice(&from[3..3 + len]);
                assert_eq!(to, wanted);
            }
        }
    }
}
