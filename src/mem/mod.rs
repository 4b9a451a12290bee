//! Memory as a network card knows it: what links, regions and device memory have in common.

pub mod bounds;
pub mod cache;
pub mod directory;
mod grant;
pub mod kept;
mod lasting;
pub mod monitor;
pub mod nic_copy;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;

pub use self::grant::{Grant, Mover};
pub use self::lasting::{Lasting, Protection, Serial};

/// Registered memory, as one card or the other names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    pub address: u64,
    pub len: usize,
    pub key: u32,
}

/// The rest of the piece that holds byte `offset` of them all.
pub fn sge_at(pieces: impl IntoIterator<Item = Sge>, mut offset: usize) -> Option<Sge> {
    pieces.into_iter().find_map(|piece| {
        if offset >= piece.len {
            offset -= piece.len;
            return None;
        }
        let address = piece.address.wrapping_add(offset as u64);
        Some(Sge { address, len: piece.len - offset, ..piece })
    })
}

/// Who will do what to registered memory. The card refuses everything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    WeRead,
    WeWrite,
    PeerReads,
    PeerWrites,
    PeerReadsAndWrites,
}

/// What lies behind an address.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only a card reads the fields"))]
pub enum Backing<'a> {
    Host,
    /// A GPU's memory, which starts at this offset in the descriptor.
    Dmabuf(BorrowedFd<'a>, usize),
    /// A GPU's memory, which the kernel finds by its address if it has a module for that.
    PeerMemory,
}

/// Dropping it ends all access by the card, which must happen before the memory is given back.
pub trait Registration: Send + Sync {
    fn local(&self) -> Sge;
    fn remote(&self) -> Sge;
}

/// Registrations, seen as one run of bytes.
pub type Registrations = Vec<Box<dyn Registration>>;

/// A hold that a card or a peer has on our memory.
pub trait Lease: Send + Sync {
    /// Returns once it is done with the memory. Any thread may call it, with no lock held.
    fn revoke(&self);
}
