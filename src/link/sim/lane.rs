//! One end of a cable: its frames, and direct copies to and from the other end.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::card::Transfer;
use super::network::{Cable, Copies, Medium, Network, Pipe};
use super::passive;
use crate::error::{Error, Result};
use crate::link::api::{
    Checked, Fill, Header, Identity, LaneError, LaneId, NoRoom, PeerMemory, Sink,
};
use crate::link::framing::{self, Parser};
use crate::sys::span::{LocalMut, Span, cut};

pub struct Lane {
    pub id: LaneId,
    pub network: Arc<Network>,
    pub cable: Arc<Cable>,
    pub side: usize,
    pub parser: Parser,
    pub is_open: bool,
    pub transfers: Mutex<VecDeque<Arc<Transfer>>>,
    pub claimed: RangeInclusive<u32>,
}

impl Lane {
    pub fn new(id: LaneId, network: Arc<Network>, cable: Arc<Cable>, side: usize) -> Self {
        let (parser, transfers, is_open) = Default::default();
        Self { id, network, cable, side, parser, is_open, transfers, claimed: 0..=0 }
    }

    pub fn outgoing(&self) -> MutexGuard<'_, Pipe> {
        self.cable.pipes[self.side].lock()
    }

    pub fn incoming(&self) -> MutexGuard<'_, Pipe> {
        self.cable.pipes[1 - self.side].lock()
    }

    pub fn peer(&self) -> &Identity {
        &self.cable.ends[1 - self.side]
    }

    pub fn is_cut(&self) -> bool {
        let pipe = self.incoming();
        pipe.end.is_some() || pipe.has_writer_left
    }

    /// A card takes no frame until its lane is open.
    pub fn append(&self, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        let mut pipe = self.outgoing();
        let is_full = pipe.bytes.len() - pipe.read >= self.network.weather().capacity;
        if is_full || (self.cable.medium == Medium::Rdma && !self.is_open) {
            return Ok(false);
        }
        let mut payload = vec![0; len];
        fill(&mut payload)?;
        let start = pipe.bytes.len();
        pipe.starts.insert(start);
        pipe.bytes.extend_from_slice(&framing::encode(header, len));
        pipe.bytes.extend_from_slice(&payload);
        Ok(true)
    }

    /// Returns whether anything happened, or why the lane has ended.
    pub fn serve(&mut self, sink: &mut impl Sink) -> Result<bool, LaneError> {
        let worked = self.deliver(self.network.weather().read_size, sink)? | self.run_card(sink)?;
        let pipe = self.incoming();
        match &pipe.end {
            Some(fault) if pipe.is_held => sink.hung_up(self.id, fault),
            Some(fault) if pipe.read == pipe.pushed => return Err(fault.clone()),
            _ => {}
        }
        Ok(worked)
    }

    /// Delivers up to `most` bytes, and returns whether anything happened.
    pub fn deliver(&mut self, most: usize, sink: &mut impl Sink) -> Checked<bool> {
        let (id, opens) = (self.id, !self.is_open && self.outgoing().is_answered);
        if opens {
            self.is_open = true;
            sink.opened(id, self.peer());
        }
        let mut pipe = self.cable.pipes[1 - self.side].lock();
        let arrived = &pipe.bytes[pipe.read..pipe.pushed.min(pipe.read.saturating_add(most))];
        if arrived.is_empty() || pipe.is_held {
            return Ok(opens);
        }
        let mut taken = 0;
        if let Some((header, left)) = self.parser.stream()
            && self.network.weather().reads_in_place
            && sink.stream_in_place(id, &header, left, |memory| {
                let from = Span { start: arrived.as_ptr().expose_provenance(), len: arrived.len() };
                // SAFETY: the spans are a slice and a `LocalMut`.
                taken = unsafe { copy(&[from], memory.spans()) };
                taken
            })?
        {
            assert!(taken > 0, "a socket would read as closed");
            self.parser.skip_stream(taken);
        } else {
            taken = arrived.len();
            let mut bytes = vec![0; self.parser.kept()];
            self.parser.restore(&mut bytes);
            bytes.extend_from_slice(arrived);
            let deliver =
                |header: &Header, payload: &[u8]| passive::deliver(sink, id, header, payload);
            match self.parser.parse(&bytes, deliver) {
                Err(NoRoom) => pipe.is_held = true,
                parsed => parsed?,
            }
        }
        pipe.read += taken;
        Ok(true)
    }

    /// # Safety
    /// The spans that the peer has named are valid, unless copies are only pretended.
    unsafe fn copy_across(&self, from: &[Span], to: &[Span]) -> Result<()> {
        match self.network.weather().copies {
            _ if self.incoming().has_writer_left => Err(Error::CONNRESET),
            Copies::Refused => Err(Error::PERM),
            Copies::Pretended => Ok(()),
            Copies::Made => {
                let len: usize = to.iter().map(|span| span.len).sum();
                // SAFETY: the caller's promise.
                assert_eq!(unsafe { copy(from, to) }, len);
                Ok(())
            }
        }
    }
}

/// Copies as much as both sides have, and returns how much that is.
///
/// # Safety
/// The spans are valid memory of this process.
pub unsafe fn copy(from: &[Span], to: &[Span]) -> usize {
    let mut done = 0;
    for source in from {
        let mut start = std::ptr::with_exposed_provenance::<u8>(source.start);
        for piece in cut(to, done, source.len) {
            // SAFETY: the caller's promise.
            unsafe { start.copy_to(std::ptr::with_exposed_provenance_mut(piece.start), piece.len) };
            (start, done) = (start.wrapping_add(piece.len), done + piece.len);
        }
    }
    done
}

impl PeerMemory for Lane {
    fn read(&mut self, from: &[Span], to: &LocalMut<'_>) -> Result<()> {
        self.network.meanwhile.get().inspect(|run| run(&self.peer().address));
        // SAFETY: a simulated peer keeps all its memory allocated.
        unsafe { self.copy_across(from, to.spans()) }
    }

    /// Either answer must do.
    fn is_polling(&self) -> bool {
        self.incoming().starts.len().is_multiple_of(3)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut pipe = self.outgoing();
        pipe.has_writer_left = true;
        if !*self.network.hides_ends.lock() || self.cable.medium == Medium::Local {
            pipe.end.get_or_insert(LaneError::hang_up(false));
        }
    }
}
