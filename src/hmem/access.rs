//! One transfer's access to device memory, and the choice of path for each of its pieces.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::direct::{Direct, Through};
use super::driver::{Copying, Direction, OwnCopies, Place};
use super::failure::Outcome;
use super::ipc::{self, Description};
use super::lines::Lines;
use super::memory::DeviceMemory;
use super::pipeline::Pipeline;
use super::policy::Setting;
use super::scope::Scope;
use super::staging::Patience;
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

enum Path {
    Own(Arc<dyn OwnCopies>),
    Direct(Through),
    Lines,
    Staged,
}

pub(super) struct Access {
    /// First, so that its copies end before the memory is let go.
    pipeline: Option<Pipeline>,
    direct: Direct,
    lines: Lines,
    own_copies: Option<Arc<dyn OwnCopies>>,
    /// Bytes written since all had landed.
    written: usize,
    is_for_peer: bool,
}

impl Access {
    pub fn new(memory: &Arc<DeviceMemory>, scope: &Arc<Scope>, is_for_peer: bool) -> Self {
        let own_copies = scope.own_copies();
        if own_copies.is_none() {
            memory.order_for(scope);
        }
        let direct = Direct::new(memory.clone(), scope.clone());
        let lines = Lines::default();
        Self { pipeline: None, direct, lines, own_copies, written: 0, is_for_peer }
    }

    pub fn memory(&self) -> &Arc<DeviceMemory> {
        &self.direct.memory
    }

    fn may_call(&self) -> bool {
        self.direct.scope.permits(self.memory().driver.vendor().api())
    }

    /// Fails if the settings leave no path at all to an address.
    pub fn check(&self, address: usize) -> Outcome<()> {
        if self.own_copies.is_none() && !self.may_call() {
            self.direct.open(self.direct.under_ban(), address)?;
        }
        Ok(())
    }

    /// For a piece of a transfer that `is_small`, so far as can be told.
    fn path(&self, address: usize, is_read: bool, is_small: bool) -> Outcome<Path> {
        let Direct { memory, scope, .. } = &self.direct;
        let is_staging = self.pipeline.as_ref().is_some_and(|it| it.is_in_the_way(address));
        if scope.requires_p2p() {
            return Err(scope.refusal("copies through the host", Setting::P2p));
        }
        Ok(match &self.own_copies {
            Some(own) => Path::Own(own.clone()),
            None if !self.may_call() && !is_read => Path::Lines,
            // NCCL flushes by such a read, which must follow the data through the card.
            None if is_read
                && is_small
                && self.is_for_peer
                && scope.has_lent_to_card()
                && memory.window(scope).is_some() =>
            {
                Path::Direct(Through::Card)
            }
            None if !self.may_call() => Path::Direct(self.direct.under_ban()),
            None if is_small
                && !is_staging
                && memory.driver.caps().mapped_copy
                && memory.mapping(scope, address, false).is_ok() =>
            {
                Path::Direct(Through::Either)
            }
            None => Path::Staged,
        })
    }

    /// How many bytes of `whole`, from `address`, can be read with no wait for the device. Asking
    /// starts to fetch them.
    pub fn ready(&mut self, whole: &Range<usize>, address: usize) -> Outcome<usize> {
        let all = whole.end - address;
        if !matches!(self.path(address, true, whole.len() <= MAPPED_READ_LIMIT)?, Path::Staged) {
            return Ok(all);
        }
        match self.pipeline().and_then(|(pipeline, scope)| pipeline.ready(scope, whole, address)) {
            Err(banned) if banned.error == Error::PERM => Ok(all),
            ready => ready,
        }
    }

    /// Copies one piece of the range `whole`. What is written may land as late as `land`.
    pub fn copy(&mut self, whole: &Range<usize>, address: usize, mut piece: Piece) -> Outcome<()> {
        let path = match &piece {
            Piece::Read(_) => self.path(address, true, whole.len() <= MAPPED_READ_LIMIT)?,
            // A small message often arrives in a large buffer, so only what has come can tell.
            Piece::Write(data) => {
                self.written += data.len();
                self.path(address, false, self.written <= MAPPED_WRITE_LIMIT)?
            }
        };
        if !matches!(path, Path::Lines) {
            self.lines.flush(|address, bytes| self.direct.write(address, bytes))?;
        }
        let through = match (path, &mut piece) {
            (Path::Own(own), piece) => {
                let _shield = crate::sys::cancel::shield();
                let place = Place { address, ..self.memory().place };
                return match piece {
                    Piece::Read(out) => own.read(place, out),
                    Piece::Write(data) => own.write(place, *data),
                };
            }
            (Path::Direct(through), _) => through,
            (Path::Lines, Piece::Write(data)) => {
                self.leave_pipeline()?;
                return self.lines.add(address, *data, |at, bytes| self.direct.write(at, bytes));
            }
            // A ban may come at any moment, even half-way through this piece.
            (_, Piece::Read(out)) => {
                match self.pipeline().and_then(|(it, scope)| it.read(scope, whole, address, out)) {
                    Err(banned) if banned.error == Error::PERM => self.direct.under_ban(),
                    other => return other,
                }
            }
            (_, Piece::Write(data)) => match self.pipeline() {
                Ok((pipeline, scope)) => {
                    let outcome = pipeline.write(scope, address, *data);
                    return self.survive_ban(outcome, ());
                }
                Err(banned) if banned.error == Error::PERM => self.direct.under_ban(),
                Err(failure) => return Err(failure),
            },
        };
        self.leave_pipeline()?;
        self.direct.copy(through, address, piece)
    }

    /// With the scope that its copies run under.
    fn pipeline(&mut self) -> Outcome<(&mut Pipeline, &Scope)> {
        let Direct { memory, scope, .. } = &self.direct;
        let staging = memory.prepared(scope)?.staging;
        Ok((self.pipeline.get_or_insert_with(|| Pipeline::new(staging)), scope))
    }

    /// Before a copy by another path, which must not overtake the device's.
    fn leave_pipeline(&mut self) -> Outcome<()> {
        let Some(pipeline) = &mut self.pipeline else { return Ok(()) };
        pipeline.drop_fetched()?;
        match pipeline.land(&self.direct.scope, Patience::Waits) {
            Err(banned) if banned.error == Error::PERM => {
                pipeline.hand_over(|address, bytes| self.direct.write(address, bytes))
            }
            landed => landed.map(drop),
        }
    }

    /// What a ban keeps the device from writing goes by the other paths.
    fn survive_ban<T>(&mut self, staged: Outcome<T>, otherwise: T) -> Outcome<T> {
        match staged {
            Err(banned) if banned.error == Error::PERM => self.leave_pipeline().map(|()| otherwise),
            other => other,
        }
    }

    /// See `Pipeline::is_congested`.
    pub fn is_congested(&mut self) -> Outcome<bool> {
        let staged = self.pipeline.as_mut().map(|it| it.is_congested(&self.direct.scope));
        self.survive_ban(staged.unwrap_or(Ok(false)), false)
    }

    /// Whether everything written has landed. After a failure nothing is in flight.
    pub fn land(&mut self, patience: Patience) -> Outcome<bool> {
        let has_landed = self.try_land(patience);
        if !matches!(has_landed, Ok(false)) {
            self.written = 0;
        }
        if has_landed.is_err() || patience == Patience::Waits {
            self.pipeline = None;
        }
        has_landed
    }

    fn try_land(&mut self, patience: Patience) -> Outcome<bool> {
        self.lines.flush(|address, bytes| self.direct.write(address, bytes))?;
        let staged = self.pipeline.as_mut().map(|it| it.land(&self.direct.scope, patience));
        let has_landed = self.survive_ban(staged.unwrap_or(Ok(true)), true)?;
        self.direct.flush().map(|()| has_landed)
    }

    fn allows_peer_copy(&self) -> bool {
        self.own_copies.is_none() && self.direct.scope.permits(Setting::P2p) && self.may_call()
    }

    /// What a local peer needs to reach a range of this memory, if it may.
    pub fn describe(&self, range: Range<usize>) -> Option<Description> {
        let Direct { memory, scope, .. } = &self.direct;
        self.allows_peer_copy().then(|| ipc::describe(memory, scope, range))?
    }

    /// Starts a copy between `ours` and the start of a local peer's memory. False if that cannot be
    /// done from device to device, so that the data has to travel through the host.
    pub fn copy_peer(&mut self, ours: Range<usize>, way: Way, peer: &Description) -> Outcome<bool> {
        if !self.allows_peer_copy() || ours.len() > peer.len() {
            return Ok(false);
        }
        let Some(theirs) = ipc::open(self.memory(), &self.direct.scope, peer) else {
            return Ok(false);
        };
        let (to, from) = match way {
            Way::FromPeer => (ours.start, theirs.address),
            Way::ToPeer => (theirs.address, ours.start),
        };
        let copying = Copying { direction: Direction::BetweenDevices, to, from, len: ours.len() };
        let (pipeline, scope) = self.pipeline()?;
        match pipeline.copy(scope, copying, theirs) {
            Err(banned) if banned.error == Error::PERM => Ok(false),
            other => other.map(|()| true),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    FromPeer,
    ToPeer,
}
