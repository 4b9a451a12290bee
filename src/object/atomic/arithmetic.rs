//! Datatypes and operators: which go together, and what they do to plain bytes.
#![forbid(unsafe_code)]

use std::cmp::Ordering::{Equal, Greater, Less};

use super::number::{BrainFloat16, Complex, Float8E4M3, Float8E5M2, Float16, LongDouble, Number};
use crate::abi;
use crate::error::{Error, Result};

/// Bytes in the largest datatype.
pub const LARGEST_ELEMENT: usize = Complex::<LongDouble>::SIZE;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Integer,
    Real,
    Complex,
}

/// An enumeration with C's values, where any other value is `FI_EOPNOTSUPP`.
macro_rules! c_enum {
    ($name:ident { $($variant:ident = $value:ident,)* }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum $name {
            $($variant = abi::$value as u8,)*
        }

        impl $name {
            #[inline(always)]
            pub const fn new(value: u32) -> Result<Self> {
                match value {
                    $(abi::$value => Ok(Self::$variant),)*
                    _ => Err(Error::OPNOTSUPP),
                }
            }
        }
    };
}

macro_rules! datatypes {
    ($($variant:ident = $value:ident: $number:ty, $family:ident;)*) => {
        c_enum!(Datatype { $($variant = $value,)* });

        impl Datatype {
            #[inline(always)]
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => <$number>::SIZE,)*
                }
            }

            #[inline(always)]
            const fn family(self) -> Family {
                match self {
                    $(Self::$variant => Family::$family,)*
                }
            }

            /// Updates one element. `compare` is read only by the operators that compare.
            pub fn update(self, operator: Operator, target: &mut [u8], operand: &[u8], compare: &[u8]) {
                match self {
                    $(Self::$variant => update::<$number>(operator, target, operand, compare),)*
                }
            }

            /// Updates each element of `target` with the one at the same place in `operands`.
            pub fn reduce(self, operator: Operator, target: &mut [u8], operands: &[u8]) {
                match self {
                    $(Self::$variant => reduce::<$number>(operator, target, operands),)*
                }
            }
        }
    };
}

datatypes! {
    Int8 = FI_INT8: i8, Integer;
    Uint8 = FI_UINT8: u8, Integer;
    Int16 = FI_INT16: i16, Integer;
    Uint16 = FI_UINT16: u16, Integer;
    Int32 = FI_INT32: i32, Integer;
    Uint32 = FI_UINT32: u32, Integer;
    Int64 = FI_INT64: i64, Integer;
    Uint64 = FI_UINT64: u64, Integer;
    Float = FI_FLOAT: f32, Real;
    Double = FI_DOUBLE: f64, Real;
    FloatComplex = FI_FLOAT_COMPLEX: Complex<f32>, Complex;
    DoubleComplex = FI_DOUBLE_COMPLEX: Complex<f64>, Complex;
    LongDouble = FI_LONG_DOUBLE: LongDouble, Real;
    LongDoubleComplex = FI_LONG_DOUBLE_COMPLEX: Complex<LongDouble>, Complex;
    Int128 = FI_INT128: i128, Integer;
    Uint128 = FI_UINT128: u128, Integer;
    Float16 = FI_FLOAT16: Float16, Real;
    BrainFloat16 = FI_BFLOAT16: BrainFloat16, Real;
    Float8E4M3 = FI_FLOAT8_E4M3: Float8E4M3, Real;
    Float8E5M2 = FI_FLOAT8_E5M2: Float8E5M2, Real;
}

c_enum!(Operator {
    Min = FI_MIN,
    Max = FI_MAX,
    Sum = FI_SUM,
    Product = FI_PROD,
    LogicalOr = FI_LOR,
    LogicalAnd = FI_LAND,
    BitOr = FI_BOR,
    BitAnd = FI_BAND,
    LogicalXor = FI_LXOR,
    BitXor = FI_BXOR,
    Read = FI_ATOMIC_READ,
    Write = FI_ATOMIC_WRITE,
    SwapEqual = FI_CSWAP,
    SwapUnequal = FI_CSWAP_NE,
    SwapLessEqual = FI_CSWAP_LE,
    SwapLess = FI_CSWAP_LT,
    SwapGreaterEqual = FI_CSWAP_GE,
    SwapGreater = FI_CSWAP_GT,
    SwapMasked = FI_MSWAP,
    Difference = FI_DIFF,
});

impl Datatype {
    #[inline(always)]
    pub const fn is_integer(self) -> bool {
        matches!(self.family(), Family::Integer)
    }

    /// Only integers have bits, and complex numbers have no order.
    #[inline(always)]
    pub const fn supports(self, operator: Operator) -> bool {
        use Operator::*;
        match operator {
            BitOr | BitAnd | BitXor | SwapMasked => self.is_integer(),
            Min | Max | SwapLessEqual | SwapLess | SwapGreaterEqual | SwapGreater => {
                !matches!(self.family(), Family::Complex)
            }
            _ => true,
        }
    }
}

impl Operator {
    #[inline(always)]
    pub const fn compares(self) -> bool {
        Self::SwapEqual as u8 <= self as u8 && self as u8 <= Self::SwapMasked as u8
    }
}

#[inline(always)]
fn update<T: Number>(operator: Operator, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    use Operator::*;
    if operator == Read {
        return;
    }
    let (target, operand) = (&mut target[..T::SIZE], &operand[..T::SIZE]);
    let (old, new) = (T::load(target), T::load(operand));
    let compared = || T::load(compare).order(old);
    let replace = |target: &mut [u8], wanted: bool| {
        if wanted {
            target.copy_from_slice(operand);
        }
    };
    match operator {
        Sum => old.plus(new).store(target),
        Difference => old.minus(new).store(target),
        Product => old.times(new).store(target),
        LogicalOr => T::from_truth(old.is_true() || new.is_true()).store(target),
        LogicalAnd => T::from_truth(old.is_true() && new.is_true()).store(target),
        LogicalXor => T::from_truth(old.is_true() != new.is_true()).store(target),
        BitOr => each_byte(target, |at, old| old | operand[at]),
        BitAnd => each_byte(target, |at, old| old & operand[at]),
        BitXor => each_byte(target, |at, old| old ^ operand[at]),
        SwapMasked => each_byte(target, |at, old| operand[at] & compare[at] | old & !compare[at]),
        Read | Write => replace(target, operator == Write),
        Min => replace(target, new.order(old) == Some(Less)),
        Max => replace(target, new.order(old) == Some(Greater)),
        SwapEqual => replace(target, compared() == Some(Equal)),
        SwapUnequal => replace(target, compared() != Some(Equal)),
        SwapLessEqual => replace(target, matches!(compared(), Some(Less | Equal))),
        SwapLess => replace(target, compared() == Some(Less)),
        SwapGreaterEqual => replace(target, matches!(compared(), Some(Greater | Equal))),
        SwapGreater => replace(target, compared() == Some(Greater)),
    }
}

#[inline(always)]
fn each_byte(target: &mut [u8], new: impl Fn(usize, u8) -> u8) {
    target.iter_mut().enumerate().for_each(|(at, byte)| *byte = new(at, *byte));
}

fn reduce<T: Number>(operator: Operator, target: &mut [u8], operands: &[u8]) {
    let pairs = target.chunks_exact_mut(T::SIZE).zip(operands.chunks_exact(T::SIZE));
    // The commonest reduction has a loop of its own, which the compiler vectorises.
    if operator == Operator::Sum {
        pairs.for_each(|(target, operand)| T::load(target).plus(T::load(operand)).store(target));
    } else {
        pairs.for_each(|(target, operand)| update::<T>(operator, target, operand, &[]));
    }
}

#[cfg(test)]
mod tests {
    use super::Operator::*;
    use super::*;

    fn after<T: Number>(datatype: Datatype, operator: Operator, values: [T; 3]) -> T {
        let [mut target, operand, compare] = values.map(|value| {
            let mut bytes = [0; LARGEST_ELEMENT];
            value.store(&mut bytes);
            bytes
        });
        datatype.update(operator, &mut target, &operand, &compare);
        T::load(&target)
    }

    #[test]
    fn every_operator_follows_its_definition() {
        #[rustfmt::skip]
        let expected = [
            (Min, -3), (Max, 6), (Sum, 3), (Difference, 9), (Product, -18), (LogicalOr, 1),
            (LogicalAnd, 1), (LogicalXor, 0), (BitOr, -1), (BitAnd, 4), (BitXor, -5), (Read, 6),
            (Write, -3), (SwapEqual, 6), (SwapUnequal, -3), (SwapLessEqual, -3), (SwapLess, -3),
            (SwapGreaterEqual, 6), (SwapGreater, 6), (SwapMasked, 5),
        ];
        for (operator, value) in expected {
            assert_eq!(after(Datatype::Int128, operator, [6_i128, -3, 3]), value, "{operator:?}");
        }
        assert_eq!(after(Datatype::Uint8, Sum, [200_u8, 100, 0]), 44);
    }

    #[test]
    fn floats_compare_by_value() {
        assert_eq!(after(Datatype::Double, SwapEqual, [0.0, 5.0, -0.0]), 5.0);
        assert!(after(Datatype::Double, SwapEqual, [f64::NAN, 5.0, f64::NAN]).is_nan());
        assert_eq!(after(Datatype::Double, SwapUnequal, [f64::NAN, 5.0, f64::NAN]), 5.0);
        assert_eq!(after(Datatype::Float, Min, [1.0, f32::NAN, 0.0]), 1.0);
        assert_eq!(after(Datatype::Float, LogicalAnd, [f32::NAN, 2.0, 0.0]), 1.0);
    }

    #[test]
    fn small_floats_round_to_even_and_overflow_as_their_formats_say() {
        assert_eq!(after(Datatype::Float16, Sum, [0x6800_u16, 0x3c00, 0]), 0x6800); // 2048 + 1
        assert_eq!(after(Datatype::Float16, Sum, [0x6801_u16, 0x3c00, 0]), 0x6802); // 2050 + 1
        assert_eq!(after(Datatype::BrainFloat16, Product, [0x4040_u16, 0xc000, 0]), 0xc0c0);
        assert_eq!(after(Datatype::Float8E4M3, Sum, [0x77_u8, 0x68, 0]), 0x7a); // 240 + 64
        assert_eq!(after(Datatype::Float8E4M3, Sum, [0x7e_u8, 0x7e, 0]), 0x7f); // NaN
        assert_eq!(after(Datatype::Float8E5M2, Sum, [0x7b_u8, 0x7b, 0]), 0x7c); // infinity
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn long_double_keeps_64_bits_and_ignores_its_padding() {
        let (one, tiny) = (0x3fff_8000_0000_0000_0000_u128, 0x3fc0_8000_0000_0000_0000);
        assert_eq!(after(Datatype::LongDouble, Sum, [one | 0xdead << 96, tiny, 0]), one + 1);
        assert_eq!(after(Datatype::LongDouble, SwapEqual, [one | 7 << 80, tiny, one]), tiny);
    }

    #[test]
    fn complex_arrays_multiply_element_by_element() {
        let bytes = |parts: [f32; 4]| parts.map(f32::to_ne_bytes).concat();
        let mut target = bytes([1.0, 2.0, 0.0, 1.0]);
        Datatype::FloatComplex.reduce(Product, &mut target, &bytes([3.0, 4.0, 0.0, 1.0]));
        assert_eq!(target, bytes([-5.0, 10.0, -1.0, 0.0]));
    }
}
