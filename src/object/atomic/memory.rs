//! Updates memory that other threads and processes update too.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use parking_lot::Mutex;
use portable_atomic::AtomicU128;

use super::Operation;
use super::arithmetic::{LARGEST_ELEMENT, Operator};
use super::number::Number;
use crate::sys::bytes::SharedBytes;
use crate::sys::fork::PerProcess;

/// For elements that no instruction covers. They exclude this process's threads only.
static STRIPES: PerProcess<[Mutex<()>; 31]> = PerProcess::new();

/// The first element of `values`, or zeros if the operation does not use them.
#[inline(always)]
fn element<const N: usize>(values: SharedBytes<'_>) -> [u8; N] {
    if values.is_empty() { [0; N] } else { values.first() }
}

/// Defines the update of one aligned element that is as wide as `$word`.
macro_rules! word_update {
    ($($name:ident: $word:ty, $atomic:ty;)*) => {$(
        /// # Safety
        /// `target` is an aligned element that `Operation::apply` may update.
        #[inline(always)]
        unsafe fn $name(operation: Operation, target: *mut u8, operand: SharedBytes<'_>, compare: SharedBytes<'_>, previous: &mut [u8]) {
            // SAFETY: the caller's promise.
            let cell = unsafe { <$atomic>::from_ptr(target.cast()) };
            let word = |values: SharedBytes<'_>| <$word>::from_ne_bytes(values.first());
            let old = match (operation.operator, operation.datatype.is_integer()) {
                (Operator::Sum, true) => cell.fetch_add(word(operand), SeqCst),
                (Operator::Read, _) => cell.load(SeqCst),
                (Operator::Write, _) => cell.swap(word(operand), SeqCst),
                (Operator::SwapEqual, true) => {
                    let swapped = cell.compare_exchange(word(compare), word(operand), SeqCst, SeqCst);
                    swapped.unwrap_or_else(|old| old)
                }
                (operator, _) => {
                    let [operand, compare] = [operand, compare].map(element::<{ size_of::<$word>() }>);
                    let updated = cell.fetch_update(SeqCst, SeqCst, |old| {
                        let mut bytes = old.to_ne_bytes();
                        operation.datatype.update(operator, &mut bytes, &operand, &compare);
                        Some(<$word>::load(&bytes)).filter(|&new| new != old)
                    });
                    updated.unwrap_or_else(|old| old)
                }
            };
            if !previous.is_empty() {
                old.store(previous);
            }
        }
    )*};
}

word_update! {
    update_8: u8, AtomicU8;
    update_16: u16, AtomicU16;
    update_32: u32, AtomicU32;
    update_64: u64, AtomicU64;
    update_128: u128, AtomicU128;
}

/// # Safety
/// `target` is an element that `Operation::apply` may update.
unsafe fn update_locked(
    operation: Operation,
    target: *mut u8,
    operand: SharedBytes<'_>,
    compare: SharedBytes<'_>,
    previous: &mut [u8],
) {
    let size = operation.element_size();
    let mut bytes = [0; LARGEST_ELEMENT];
    let stripes = STRIPES.get();
    let _stripe = stripes[target.addr() % stripes.len()].lock();
    // SAFETY: the caller's promise; everyone who updates this element holds the stripe.
    unsafe { target.copy_to_nonoverlapping(bytes.as_mut_ptr(), size) };
    if !previous.is_empty() {
        previous[..size].copy_from_slice(&bytes[..size]);
    }
    if operation.has_operand() {
        let [operand, compare] = [operand, compare].map(|values| {
            let mut element = [0; LARGEST_ELEMENT];
            values.get(0..size).unwrap_or_default().copy_to(&mut element);
            element
        });
        operation.datatype.update(operation.operator, &mut bytes, &operand, &compare);
        // SAFETY: as above.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), size) };
    }
}

impl Operation {
    /// Updates the whole elements in `len` bytes at `target`, each atomically, and gives their old
    /// values in `previous`. A slice has `len` bytes, or none if the operation does not use it.
    ///
    /// # Safety
    /// `target` is valid for reads of `len` bytes, and for writes unless the operation only
    /// reads. It overlaps none of the slices.
    #[inline]
    pub unsafe fn apply(
        self,
        target: *mut u8,
        len: usize,
        operand: SharedBytes<'_>,
        compare: SharedBytes<'_>,
        previous: &mut [u8],
    ) {
        // SAFETY: the caller's promise, and the alignment is checked.
        unsafe {
            if len == 8 && self.element_size() == 8 && target.addr().is_multiple_of(8) {
                update_64(self, target, operand, compare, previous);
            } else {
                self.apply_each(target, len, operand, compare, previous);
            }
        }
    }

    /// # Safety
    /// As for `apply`.
    #[inline(never)]
    unsafe fn apply_each(
        self,
        target: *mut u8,
        len: usize,
        operand: SharedBytes<'_>,
        compare: SharedBytes<'_>,
        previous: &mut [u8],
    ) {
        let size = self.element_size();
        let update = match size {
            _ if !target.addr().is_multiple_of(size) => update_locked,
            1 => update_8,
            2 => update_16,
            4 => update_32,
            8 => update_64,
            16 => update_128,
            _ => update_locked,
        };
        for at in (0..len / size).map(|index| index * size) {
            let [operand, compare] =
                [operand, compare].map(|all| all.get(at..all.len()).unwrap_or_default());
            let previous = previous.get_mut(at..).unwrap_or_default();
            // SAFETY: the element lies in the caller's range, and `update` suits its alignment.
            unsafe { update(self, target.add(at), operand, compare, previous) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::every_operation;
    use super::super::{Kind, Operation};
    use crate::abi::{FI_DOUBLE, FI_INT128, FI_SUM, FI_UINT64};

    #[test]
    fn instructions_and_locks_agree_with_the_plain_arithmetic() {
        let mut random = fastrand::Rng::with_seed(2);
        for (operation, offset, count) in
            every_operation().flat_map(|each| [(each, 0, 1), (each, 0, 9), (each, 1, 9)])
        {
            let (size, len) = (operation.element_size(), operation.element_size() * count);
            let mut bytes = || (0..len).map(|_| random.u8(..)).collect::<Vec<_>>();
            let (before, operand, mut compare) = (bytes(), bytes(), bytes());
            compare[..size].copy_from_slice(&before[..size]);
            let mut expected = before.clone();
            for at in (0..len).step_by(size) {
                let Operation { datatype, operator, .. } = operation;
                datatype.update(operator, &mut expected[at..], &operand[at..], &compare[at..]);
            }
            let (mut memory, mut previous) = ([0_u128; 20], vec![0; len]);
            // SAFETY: `memory` is longer than `offset + len`.
            let after = unsafe {
                let target = memory.as_mut_ptr().cast::<u8>().add(offset);
                target.copy_from(before.as_ptr(), len);
                operation.apply(target, len, operand[..].into(), compare[..].into(), &mut previous);
                std::slice::from_raw_parts(target, len)
            };
            assert_eq!((after, &previous), (&expected[..], &before), "{operation:?}");
        }
    }

    #[test]
    fn no_update_is_lost_between_threads() {
        const ROUNDS: u32 = 20_000;
        let cases = [
            (FI_UINT64, 1_u64.to_ne_bytes().to_vec(), u64::from(4 * ROUNDS).to_ne_bytes().to_vec()),
            (FI_DOUBLE, 1_f64.to_ne_bytes().to_vec(), f64::from(4 * ROUNDS).to_ne_bytes().to_vec()),
            (FI_INT128, 1_i128.to_ne_bytes().into(), i128::from(4 * ROUNDS).to_ne_bytes().into()),
        ];
        for ((datatype, one, total), offset) in cases.iter().flat_map(|case| [(case, 0), (case, 3)])
        {
            let sum = Operation::new(Kind::Write, *datatype, FI_SUM).unwrap();
            let mut memory = [0_u128; 2];
            let target = memory.as_mut_ptr().expose_provenance() + offset;
            // SAFETY: `memory` outlives the threads, which only update it atomically.
            let add = |_| unsafe {
                sum.apply(target as *mut u8, one.len(), one[..].into(), Default::default(), &mut [])
            };
            std::thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| (0..ROUNDS).for_each(add));
                }
            });
            assert_eq!(&memory.map(u128::to_ne_bytes).concat()[offset..][..one.len()], total);
        }
    }
}
