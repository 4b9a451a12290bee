//! Atomic operations: which are valid, their wire form, and their effect on the target's memory.

mod arithmetic;
mod memory;
mod number;

pub use arithmetic::{Datatype, Operator};

use crate::error::{Error, Result};

/// The family of calls that an operation came through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Write,
    Fetch,
    Compare,
}

/// A valid combination of call, datatype and operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operation {
    kind: Kind,
    datatype: Datatype,
    operator: Operator,
}

/// The wire form holds the operator, then the datatype, then the kind, each in this many bits.
const FIELD_BITS: u16 = 6;

/// Above C's value of every datatype and operator that there is.
const VALUES: usize = 24;

/// By kind, datatype and operator. Both ends check each operation, so that is one lookup.
static VALID: [[[Option<Operation>; VALUES]; VALUES]; 3] = {
    let (mut all, mut place) = ([[[None; VALUES]; VALUES]; 3], 0);
    while place < 3 * VALUES * VALUES {
        let kind = [Kind::Write, Kind::Fetch, Kind::Compare][place / VALUES / VALUES];
        if let Ok(datatype) = Datatype::new((place / VALUES % VALUES) as u32)
            && let Ok(operator) = Operator::new((place % VALUES) as u32)
            && operator.compares() == matches!(kind, Kind::Compare)
            && (!matches!(operator, Operator::Read) || matches!(kind, Kind::Fetch))
            && datatype.supports(operator)
        {
            let operation = Operation { kind, datatype, operator };
            all[kind as usize][datatype as usize][operator as usize] = Some(operation);
        }
        place += 1;
    }
    all
};

impl Operation {
    /// Takes C's `fi_datatype` and `fi_op`; `FI_EOPNOTSUPP` for a combination that is not valid.
    #[inline(always)]
    pub fn new(kind: Kind, datatype: u32, op: u32) -> Result<Self> {
        Self::look_up([kind as usize, datatype as usize, op as usize]).ok_or(Error::OPNOTSUPP)
    }

    #[inline(always)]
    fn look_up([kind, datatype, op]: [usize; 3]) -> Option<Self> {
        *VALID.get(kind)?.get(datatype)?.get(op)?
    }

    pub fn kind(self) -> Kind {
        self.kind
    }

    #[inline(always)]
    pub fn element_size(self) -> usize {
        self.datatype.size()
    }

    pub fn has_operand(self) -> bool {
        self.operator != Operator::Read
    }

    pub fn encode(self) -> u16 {
        ((self.kind as u16) << FIELD_BITS | self.datatype as u16) << FIELD_BITS
            | self.operator as u16
    }

    /// `FI_EOPNOTSUPP` for anything that `encode` does not give.
    #[inline(always)]
    pub fn decode(code: u16) -> Result<Self> {
        let field =
            |index: u16| usize::from(code >> (index * FIELD_BITS) & ((1 << FIELD_BITS) - 1));
        Self::look_up([field(2), field(1), field(0)]).ok_or(Error::OPNOTSUPP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::*;

    pub fn every_operation() -> impl Iterator<Item = Operation> {
        (0..=u16::MAX).filter_map(|code| Operation::decode(code).ok())
    }

    #[test]
    fn exactly_the_valid_operations_survive_the_wire() {
        // 10 integers, 7 reals and 3 complex types, with their operators summed over the kinds.
        assert_eq!(every_operation().count(), 10 * 32 + 7 * 25 + 3 * 17);
        assert!(every_operation().all(|each| Operation::decode(each.encode()) == Ok(each)));
    }

    #[test]
    fn meaningless_combinations_are_refused() {
        for (kind, datatype, op) in [
            (Kind::Write, FI_UINT64, FI_ATOMIC_READ),
            (Kind::Fetch, FI_UINT64, FI_CSWAP),
            (Kind::Compare, FI_UINT64, FI_SUM),
            (Kind::Write, FI_DOUBLE, FI_BOR),
            (Kind::Write, FI_FLOAT_COMPLEX, FI_MIN),
            (Kind::Write, FI_VOID, FI_SUM),
            (Kind::Write, FI_INT8, FI_NOOP),
        ] {
            assert_eq!(Operation::new(kind, datatype, op), Err(Error::OPNOTSUPP));
        }
    }
}
