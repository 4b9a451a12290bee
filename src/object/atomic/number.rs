//! The arithmetic of each datatype, as C defines it.
#![forbid(unsafe_code)]

use std::cmp::Ordering;

use rustc_apfloat::{Float, ieee};

/// A value that is kept in memory as `SIZE` bytes, at any alignment.
pub trait Number: Copy {
    const SIZE: usize;
    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    /// One or zero.
    fn from_truth(truth: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// `None` for a NaN, and for complex numbers that differ.
    fn order(self, other: Self) -> Option<Ordering>;

    fn is_true(self) -> bool {
        self.order(Self::from_truth(false)) != Some(Ordering::Equal)
    }
}

macro_rules! native {
    ($($type:ty),* => $plus:expr, $minus:expr, $times:expr) => {$(
        impl Number for $type {
            const SIZE: usize = size_of::<Self>();

            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(*bytes.first_chunk().expect("a whole element"))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes[..Self::SIZE].copy_from_slice(&self.to_ne_bytes());
            }
            fn from_truth(truth: bool) -> Self {
                truth.into()
            }
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
            fn order(self, other: Self) -> Option<Ordering> {
                self.partial_cmp(&other)
            }
        }
    )*};
}

native!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128
    => Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
native!(f32, f64 => std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

/// A floating-point format that Rust lacks, computed in software and kept in an integer `Word`.
#[derive(Clone, Copy)]
pub struct Soft<F, Word>(F, std::marker::PhantomData<Word>);

pub type Float16 = Soft<ieee::Half, u16>;
pub type BrainFloat16 = Soft<ieee::BFloat, u16>;
pub type Float8E4M3 = Soft<ieee::Float8E4M3FN, u8>;
pub type Float8E5M2 = Soft<ieee::Float8E5M2, u8>;
#[cfg(target_arch = "x86_64")]
pub type LongDouble = Soft<ieee::X87DoubleExtended, u128>;
#[cfg(not(target_arch = "x86_64"))]
pub type LongDouble = Soft<ieee::Quad, u128>;

impl<F, Word> Soft<F, Word> {
    fn new(value: F) -> Self {
        Self(value, std::marker::PhantomData)
    }
}

impl<F: Float, Word: Number + Into<u128> + TryFrom<u128>> Number for Soft<F, Word> {
    const SIZE: usize = Word::SIZE;

    fn load(bytes: &[u8]) -> Self {
        // An x87 value has six bytes of padding, which C leaves undefined.
        Self::new(F::from_bits(Word::load(bytes).into() & (u128::MAX >> (128 - F::BITS))))
    }
    fn store(self, bytes: &mut [u8]) {
        Word::try_from(self.0.to_bits()).ok().expect("the word holds the format").store(bytes);
    }
    fn from_truth(truth: bool) -> Self {
        Self::new(if truth { F::from_u128(1).value } else { F::ZERO })
    }
    fn plus(self, other: Self) -> Self {
        Self::new((self.0 + other.0).value)
    }
    fn minus(self, other: Self) -> Self {
        Self::new((self.0 - other.0).value)
    }
    fn times(self, other: Self) -> Self {
        Self::new((self.0 * other.0).value)
    }
    fn order(self, other: Self) -> Option<Ordering> {
        self.0.partial_cmp(&other.0)
    }
}

#[derive(Clone, Copy)]
pub struct Complex<T> {
    real: T,
    imaginary: T,
}

impl<T: Number> Number for Complex<T> {
    const SIZE: usize = 2 * T::SIZE;

    fn load(bytes: &[u8]) -> Self {
        Self { real: T::load(bytes), imaginary: T::load(&bytes[T::SIZE..]) }
    }
    fn store(self, bytes: &mut [u8]) {
        self.real.store(bytes);
        self.imaginary.store(&mut bytes[T::SIZE..]);
    }
    fn from_truth(truth: bool) -> Self {
        Self { real: T::from_truth(truth), imaginary: T::from_truth(false) }
    }
    fn plus(self, other: Self) -> Self {
        Self { real: self.real.plus(other.real), imaginary: self.imaginary.plus(other.imaginary) }
    }
    fn minus(self, other: Self) -> Self {
        Self { real: self.real.minus(other.real), imaginary: self.imaginary.minus(other.imaginary) }
    }
    fn times(self, other: Self) -> Self {
        Self {
            real: self.real.times(other.real).minus(self.imaginary.times(other.imaginary)),
            imaginary: self.real.times(other.imaginary).plus(self.imaginary.times(other.real)),
        }
    }
    fn order(self, other: Self) -> Option<Ordering> {
        let parts = [self.real.order(other.real), self.imaginary.order(other.imaginary)];
        (parts == [Some(Ordering::Equal); 2]).then_some(Ordering::Equal)
    }
}
