//! Copies with no driver call: the processor's through a mapping, or an RDMA device's.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::access::Piece;
use super::driver::Mapping;
use super::failure::{Failure, Outcome};
use super::memory::DeviceMemory;
use super::scope::Scope;
use crate::error::Error;

pub struct Direct {
    pub memory: Arc<DeviceMemory>,
    pub scope: Arc<Scope>,
    /// The last byte written through a mapping since `flush`.
    unflushed: Option<(Arc<dyn Mapping>, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Through {
    /// The processor's mapping, and else the card.
    Either,
    Card,
}

impl Direct {
    pub fn new(memory: Arc<DeviceMemory>, scope: Arc<Scope>) -> Self {
        Self { memory, scope, unflushed: None }
    }

    /// The way to the memory at an address, where it ends, and whether it is the processor's.
    pub fn open(
        &self,
        through: Through,
        address: usize,
    ) -> Outcome<(Arc<dyn Mapping>, usize, bool)> {
        let by_card = || self.memory.window(&self.scope).map(|it| (it, usize::MAX, false));
        let no_card = || Failure::new(Error::PERM, "the RDMA device cannot reach the memory");
        match through {
            Through::Card => by_card().ok_or_else(no_card),
            Through::Either => match self.memory.mapping(&self.scope, address, true) {
                Ok((mapping, end)) => Ok((mapping, end, true)),
                Err(unmapped) => by_card().ok_or(unmapped),
            },
        }
        .map_err(|unreached| match self.scope.enter(self.memory.driver.vendor()) {
            Err(banned) => banned.and(&unreached),
            Ok(_) => unreached,
        })
    }

    pub fn copy(&mut self, through: Through, mut address: usize, mut rest: Piece) -> Outcome<()> {
        while rest.len() > 0 {
            let (mapping, end, is_posted) = self.open(through, address)?;
            let (len, piece) = (rest.len().min(end - address), rest);
            let (piece, later) = piece.split_at(len);
            match piece {
                Piece::Read(out) => mapping.read(address, out)?,
                Piece::Write(data) => {
                    mapping.write(address, data)?;
                    self.unflushed = is_posted.then(|| (mapping, address + len - 1));
                }
            }
            (address, rest) = (address + len, later);
        }
        Ok(())
    }

    /// The path of a ban. A kernel may be watching the memory, and GDRCopy promises it no order.
    pub fn under_ban(&self) -> Through {
        let needs_order = self.scope.keeps_order(self.memory.driver.vendor());
        if needs_order { Through::Card } else { Through::Either }
    }

    pub fn write(&mut self, address: usize, bytes: &[u8]) -> Outcome<()> {
        self.copy(self.under_ban(), address, Piece::Write(bytes.into()))
    }

    /// On PCIe a read does not overtake the writes before it.
    pub fn flush(&mut self) -> Outcome<()> {
        self.unflushed.take().map_or(Ok(()), |(mapping, last)| mapping.read(last, &mut [0]))
    }
}
