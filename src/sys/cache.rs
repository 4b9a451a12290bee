//! Steering cache lines: hints that start moving one early, and copies that suit shared memory.

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch changes nothing that a program can see, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
pub fn prefetch_whole<T>(value: &T) {
    let start = std::ptr::from_ref(value).cast::<u8>();
    (0..size_of::<T>()).step_by(64).for_each(|offset| prefetch(start.wrapping_add(offset)));
    prefetch(start.wrapping_add(size_of::<T>().saturating_sub(1)));
}

#[inline(always)]
pub fn prefetch_for_writing<T>(address: *const T) {
    // SAFETY: as above. An x86-64 processor that lacks the instruction ignores it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// `copy_from_slice`. For the sizes of a frame libc uses a string instruction or goes backwards,
/// and both are slower than a plain loop when the lines are in another core's cache.
#[inline(never)]
pub fn copy(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if (2 << 10..=32 << 10).contains(&from.len()) && can_bypass() {
        // SAFETY: the processor has AVX.
        return unsafe { copy_with_avx::<false>(to, from) };
    }
    to.copy_from_slice(from);
}

/// Whether `copy_to_memory` differs from a plain copy on this processor.
pub fn can_bypass() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Copies past the caches, so that no line of `to` has to be fetched from the core that read it
/// last. The bytes are visible before any later store.
pub fn copy_to_memory(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if can_bypass() {
        // SAFETY: the processor has AVX.
        return unsafe { copy_with_avx::<true>(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn copy_with_avx<const BYPASSES: bool>(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    // SAFETY: any bytes are a vector.
    let (head, lines, tail) = unsafe { to.align_to_mut::<[__m256i; 2]>() };
    let (before, rest) = from.split_at(head.len());
    let (middle, after) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(before);
    tail.copy_from_slice(after);
    for (line, bytes) in lines.iter_mut().zip(middle.as_chunks::<64>().0) {
        for (half, bytes) in line.iter_mut().zip(bytes.as_chunks::<32>().0) {
            // SAFETY: both are 32 bytes, `half` is aligned, and the fence comes before any other use.
            unsafe {
                let vector = _mm256_loadu_si256(bytes.as_ptr().cast());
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
    fn both_copies_are_exact_at_every_alignment() {
        let from: Vec<u8> = (0..3000).map(|place| (place % 251 + 1) as u8).collect();
        for (start, len) in (0..64).flat_map(|start| [0, 1, 63, 64, 2900].map(|len| (start, len))) {
            for copy in [copy, copy_to_memory] {
                let (mut to, mut wanted) = ([0; 3000], [0; 3000]);
                copy(&mut to[start..start + len], &from[3..3 + len]);
                wanted[start..start + len].copy_from_slice(&from[3..3 + len]);
                assert_eq!(to, wanted);
            }
        }
    }
}
