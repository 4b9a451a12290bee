//! A member's own copy or reduction. With device memory it goes on from one call to the next.
#![forbid(unsafe_code)]

use super::Task;
use crate::error::Result;
use crate::hmem::FETCH_UNIT;
use crate::object::buffer::{Buffers, BuffersMut};

/// It goes through host memory in pieces of this size, which a device fetches whole. It is a whole
/// number of elements of any datatype, and two fit a core's own cache.
const PIECE: usize = FETCH_UNIT;

pub struct Rewrite {
    from: Buffers,
    /// What a reduction combines with those bytes.
    operands: Option<(Buffers, Task)>,
    to: BuffersMut,
    done: usize,
}

impl Rewrite {
    pub fn new(from: Buffers, operands: Option<(Buffers, Task)>, to: BuffersMut) -> Self {
        Self { from, operands, to, done: 0 }
    }

    /// Does what needs no wait for a device, and returns whether all of it has landed.
    pub fn advance(&mut self, bounce: &mut Vec<u8>) -> Result<bool> {
        bounce.resize(2 * PIECE, 0);
        let (piece, spare) = bounce.split_at_mut(PIECE);
        while let (at, len @ 1..) = (self.done, PIECE.min(self.from.len() - self.done)) {
            let has = |memory: &Buffers| memory.ready(at..at + len).map(|ready| ready > 0);
            let has_operands = self.operands.as_ref().map_or(Ok(true), |it| has(&it.0))?;
            if !has(&self.from)? || !has_operands || self.to.is_congested() {
                return Ok(false);
            }
            let (piece, spare) = (&mut piece[..len], &mut spare[..len]);
            self.from.read_at(at, piece)?;
            if let Some((operands, task)) = &self.operands {
                operands.read_at(at, spare)?;
                task.datatype.reduce(task.operator, piece, spare);
            }
            self.to.write_at(at, piece[..].into())?;
            self.done += len;
        }
        self.to.has_landed()
    }
}
