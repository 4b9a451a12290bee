//! One transfer's access to device memory, and the choice of path for each of its pieces.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::driver::{Mapping, OwnCopies, Place};
use super::failure::{Failure, Outcome};
use super::ipc::{self, Description};
use super::memory::DeviceMemory;
use super::policy::Setting;
use super::scope::Scope;
use super::staging::Pipeline;
use crate::error::Error;
use crate::sys::bytes::SharedBytes;

/// The largest transfers that prefer a mapping. The processor writes through one at bus speed,
/// but each read of it waits for a round trip.
const MAPPED_WRITE_LIMIT: usize = 32 << 10;
const MAPPED_READ_LIMIT: usize = 2 << 10;

pub enum Piece<'a> {
    Read(&'a mut [u8]),
    Write(SharedBytes<'a>),
}

impl Piece<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Read(out) => out.len(),
            Self::Write(data) => data.len(),
        }
    }

    pub fn split_at(self, len: usize) -> (Self, Self) {
        match self {
            Self::Read(out) => {
                let (first, rest) = out.split_at_mut(len);
                (Self::Read(first), Self::Read(rest))
            }
            Self::Write(data) => {
                let (first, rest) = data.split_at(len);
                (Self::Write(first), Self::Write(rest))
            }
        }
    }
}

pub(super) struct Access {
    /// First, so that its copies end before the memory is let go.
    pipeline: Option<Pipeline>,
    pub memory: Arc<DeviceMemory>,
    scope: Arc<Scope>,
    own_copies: Option<Arc<dyn OwnCopies>>,
    /// The last byte written through the mapping since `settle`.
    unflushed: Option<usize>,
    /// Bytes written since `settle`.
    written: usize,
}

impl Access {
    pub fn new(memory: &Arc<DeviceMemory>, scope: &Arc<Scope>) -> Self {
        let own_copies = scope.own_copies();
        if own_copies.is_none() {
            memory.order_for(scope);
        }
        let (memory, scope) = (memory.clone(), scope.clone());
        Self { pipeline: None, memory, scope, own_copies, unflushed: None, written: 0 }
    }

    /// Fails if the settings leave no path at all.
    pub fn check(&self) -> Outcome<()> {
        if self.own_copies.is_none()
            && !self.has_mapping()
            && let Err(banned) = self.scope.enter()
        {
            self.mapping().map_err(|unmapped| banned.and(&unmapped))?;
        }
        Ok(())
    }

    fn has_mapping(&self) -> bool {
        self.memory.mapping.is_ok() && self.scope.permits(Setting::MappedCopy)
    }

    /// A way to copy with no driver call: the processor's, or else an RDMA device's.
    fn mapping(&self) -> Outcome<&dyn Mapping> {
        let mapped = match self.scope.permits(Setting::MappedCopy) {
            true => self.memory.mapping.as_deref().map_err(Failure::clone),
            false => Err(self.scope.refusal("mapped copies", Setting::MappedCopy)),
        };
        mapped.or_else(|unmapped| self.memory.window(&self.scope).ok_or(unmapped))
    }

    /// Copies one piece of the range `whole`. What is written may land as late as `settle`.
    pub fn copy(&mut self, whole: &Range<usize>, address: usize, mut piece: Piece) -> Outcome<()> {
        let is_small = match &piece {
            Piece::Read(_) => whole.len() <= MAPPED_READ_LIMIT,
            // A small message often arrives in a large buffer, so only what has come can tell.
            Piece::Write(data) => {
                self.written += data.len();
                self.written <= MAPPED_WRITE_LIMIT
            }
        };
        if self.scope.requires_p2p() {
            return Err(self.scope.refusal("copies through the host", Setting::P2p));
        }
        if let Some(own) = &self.own_copies {
            let _shield = crate::sys::cancel::shield();
            let place = Place { address, ..self.memory.place };
            return match piece {
                Piece::Read(out) => own.read(place, out),
                Piece::Write(data) => own.write(place, data),
            };
        }
        if (is_small || !self.scope.permits(Setting::ApiPermitted)) && self.has_mapping() {
            return self.copy_mapped(address, piece);
        }
        let staged = self.pipeline().and_then(|(pipeline, scope)| match &mut piece {
            Piece::Read(out) => pipeline.read(scope, whole, address, out),
            Piece::Write(data) => pipeline.write(scope, address, *data),
        });
        match staged {
            // Also when the ban came half-way through this piece.
            Err(banned) if banned.error == Error::PERM => {
                self.copy_mapped(address, piece).map_err(|unmapped| banned.and(&unmapped))
            }
            other => other,
        }
    }

    fn copy_mapped(&mut self, address: usize, piece: Piece) -> Outcome<()> {
        self.pipeline.as_mut().map_or(Ok(()), Pipeline::settle)?;
        match piece {
            Piece::Read(out) => self.mapping()?.read(address, out),
            Piece::Write(data) => {
                let is_posted = self.has_mapping();
                self.mapping()?.write(address, data)?;
                if is_posted {
                    self.unflushed = Some(address + data.len() - 1);
                }
                Ok(())
            }
        }
    }

    /// With the scope that its copies run under.
    fn pipeline(&mut self) -> Outcome<(&mut Pipeline, &Scope)> {
        let staging = self.memory.prepared(&self.scope)?.staging;
        Ok((self.pipeline.get_or_insert_with(|| Pipeline::new(staging)), &self.scope))
    }

    /// Returns when everything written has landed.
    pub fn settle(&mut self) -> Outcome<()> {
        self.written = 0;
        self.pipeline.as_mut().map_or(Ok(()), Pipeline::settle)?;
        match (self.unflushed.take(), &self.memory.mapping) {
            // On PCIe a read does not overtake the writes before it.
            (Some(address), Ok(mapping)) => mapping.read(address, &mut [0]),
            _ => Ok(()),
        }
    }

    fn allows_peer_copy(&self) -> bool {
        let permits = |setting| self.scope.permits(setting);
        self.own_copies.is_none() && permits(Setting::P2p) && permits(Setting::ApiPermitted)
    }

    /// What a local peer needs to reach a range of this memory, if it may.
    pub fn describe(&self, range: Range<usize>) -> Option<Description> {
        self.allows_peer_copy().then(|| ipc::describe(&self.memory, &self.scope, range))?
    }

    /// Copies between `ours` and the start of a local peer's memory. False if that cannot be done
    /// from device to device, so that the data has to travel through the host.
    pub fn copy_peer(&mut self, ours: Range<usize>, way: Way, peer: &Description) -> Outcome<bool> {
        if !self.allows_peer_copy() || ours.len() > peer.len() {
            return Ok(false);
        }
        let Some(theirs) = ipc::open(&self.memory, &self.scope, peer) else { return Ok(false) };
        let (to, from) = match way {
            Way::FromPeer => (ours.start, theirs.address),
            Way::ToPeer => (theirs.address, ours.start),
        };
        let (pipeline, scope) = self.pipeline()?;
        match pipeline.copy(scope, to, from, ours.len()) {
            Err(banned) if banned.error == Error::PERM => Ok(false),
            other => other.map(|()| true),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Way {
    FromPeer,
    ToPeer,
}
