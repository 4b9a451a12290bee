//! Lends an endpoint's bulk buffers to whichever lanes are streaming.

use std::sync::Arc;

use slab::Slab;

use super::lane::Lane;
use super::layout::{CHUNK_SIZE, CHUNKS, Home, LONGEST_RUN};
use super::stores::Stores;
use crate::error::Result;
use crate::link::api::{Header, Source};
use crate::sys::socket::{Shutdown, Socket};

/// What a lane's own ring carries at a time. Shorter streams need no chunk, and a stalled peer
/// that holds every chunk only slows the others down.
const RING_PIECE: usize = 8 << 10;
/// A stream of up to this many chunks is short. It is quicker than a direct copy, whose system calls
/// it does without.
const SHORT_CHUNKS: usize = 8;
/// The rest are not touched, and so take no memory, until several lanes need them at once.
const USUAL_CHUNKS: usize = CHUNKS / 4 * 3;

/// A set of chunks.
#[derive(Clone, Copy, Default)]
pub struct Chunks(u32);

const _: () = assert!(CHUNKS == u32::BITS as usize);

impl Chunks {
    fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    fn iter(self) -> impl Iterator<Item = usize> {
        let rest = std::iter::successors(Some(self.0), |bits| Some(bits & bits.wrapping_sub(1)));
        rest.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
    }

    /// The first that is not in the set, from `start` and round again.
    fn next_absent(self, start: usize) -> usize {
        (start + self.0.rotate_right(start as u32).trailing_ones() as usize) % CHUNKS
    }

    /// How many from `start` on are not in the set.
    fn absent_from(self, start: usize) -> usize {
        ((self.0 >> start).trailing_zeros() as usize).min(CHUNKS - start)
    }

    fn insert(&mut self, chunk: usize) {
        self.0 |= 1 << chunk;
    }

    fn remove(&mut self, chunk: usize) {
        self.0 &= !(1 << chunk);
    }
}

#[derive(Clone, Copy, Default)]
struct Loan {
    lane: usize,
    frame: u32,
}

#[derive(Default)]
pub struct Pool {
    /// Each is also in the `borrowed` of its lane.
    open: Chunks,
    /// For the open ones.
    loans: [Loan; CHUNKS],
    /// We ended the lane, and the peer may read these until it hangs up too.
    abandoned: Vec<(Chunks, Arc<Socket>)>,
    next: usize,
}

impl Pool {
    /// Writes the next piece of a stream to lane `index`, and returns its length.
    pub fn stream(
        &mut self,
        home: &Home,
        (lanes, index): (&mut Slab<Lane>, usize),
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        if !lanes[index].has_slots(1) {
            return Ok(0);
        }
        if len <= RING_PIECE && lanes[index].write_piece(header, len, source, offset)? {
            return Ok(len);
        }
        // The first piece is short, so that the receiver starts soon.
        let run = if offset == 0 { 1 } else { (offset + len) / (SHORT_CHUNKS * CHUNK_SIZE) };
        let mut run = run.clamp(1, LONGEST_RUN);
        if run > 1 && !self.can_lend(run, lanes, index) && lanes[index].borrowed.len() < run {
            run = 1;
        }
        if !self.can_lend(run, lanes, index) {
            // A lane that has chunks out gets one back sooner than small pieces would help.
            let is_written = len > RING_PIECE
                && lanes[index].borrowed.len() == 0
                && lanes[index].write_piece(header, RING_PIECE, source, offset)?;
            return Ok(if is_written { RING_PIECE } else { 0 });
        }
        let fill = |stores: &mut Stores, to: &mut [u8]| stores.fill(to, source, offset);
        self.lend(home, (lanes, index), header, len.min(run * CHUNK_SIZE), fill)
    }

    /// Writes and announces a frame whose payload fits a chunk. False if there is none to be had.
    pub fn send(
        &mut self,
        home: &Home,
        (lanes, index): (&mut Slab<Lane>, usize),
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let fill = |stores: &mut Stores, to: &mut [u8]| {
            stores.copy(to, payload);
            Ok(())
        };
        let is_written = self.has_room(lanes, index, payload.len())
            && self.lend(home, (lanes, index), header, payload.len(), fill).is_ok();
        if is_written {
            lanes[index].notify();
        }
        is_written
    }

    /// After `can_lend`: writes a frame with up to `len` bytes, and at least a chunk's worth of them.
    #[inline(always)]
    fn lend(
        &mut self,
        home: &Home,
        (lanes, index): (&mut Slab<Lane>, usize),
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut Stores, &mut [u8]) -> Result<()>,
    ) -> Result<usize> {
        if self.next + len.div_ceil(CHUNK_SIZE) > USUAL_CHUNKS {
            self.collect_consumed(lanes);
            self.next = 0;
        }
        let unavailable = self.unavailable();
        let first = unavailable.next_absent(self.next);
        let len = len.min(unavailable.absent_from(first) * CHUNK_SIZE);
        let fill = |to: &mut [u8]| fill(&mut lanes[index].stores, to);
        // SAFETY: this pool lends `home`'s chunks, and these have come back.
        unsafe { home.fill_chunks(first, len, fill) }?;
        let frame = lanes[index].write_pooled(header, len, first);
        self.next = first + len.div_ceil(CHUNK_SIZE);
        for chunk in first..self.next {
            self.loans[chunk] = Loan { lane: index, frame };
            self.open.insert(chunk);
            lanes[index].borrowed.insert(chunk);
        }
        Ok(len)
    }

    /// Whether a short stream, and a frame before it, would all leave now.
    pub fn has_room(&mut self, lanes: &mut Slab<Lane>, index: usize, len: usize) -> bool {
        let chunks = len.div_ceil(CHUNK_SIZE);
        chunks <= SHORT_CHUNKS
            && lanes[index].has_slots(chunks as u32 + 1)
            && self.can_lend(chunks, lanes, index)
    }

    fn unavailable(&self) -> Chunks {
        let abandoned = self.abandoned.iter().fold(0, |all, (chunks, _)| all | chunks.0);
        Chunks(self.open.0 | abandoned)
    }

    /// A lane gets at most half of what the others have left, in case its peer has stalled.
    fn can_lend(&mut self, chunks: usize, lanes: &mut Slab<Lane>, index: usize) -> bool {
        let allows = |pool: &Self, lane: &Lane| {
            lane.borrowed.len() + 2 * chunks <= CHUNKS - pool.unavailable().len() + 1
        };
        // Asking the peers what they have read costs a cache miss for each.
        allows(self, &lanes[index]) || {
            self.collect_consumed(lanes);
            allows(self, &lanes[index])
        }
    }

    fn collect_consumed(&mut self, lanes: &mut Slab<Lane>) {
        for chunk in self.open.iter() {
            let Loan { lane, frame } = self.loans[chunk];
            if lanes[lane].is_consumed(frame) {
                lanes[lane].borrowed.remove(chunk);
                self.open.remove(chunk);
            }
        }
    }

    /// Settles the loans of a lane that is ending. Filling an unread chunk again would give a
    /// peer that is only slow another's bytes, as if they were its own message.
    pub fn recall(&mut self, ending: &Lane) {
        let mut unread = Chunks::default();
        for chunk in ending.borrowed.iter() {
            self.open.remove(chunk);
            if !ending.is_consumed(self.loans[chunk].frame) {
                unread.insert(chunk);
            }
        }
        if unread.len() > 0 {
            ending.socket.shutdown(Shutdown::Write);
            self.abandoned.push((unread, ending.socket.clone()));
        }
        self.collect_abandoned();
    }

    #[cfg(test)]
    pub fn abandoned(&self) -> usize {
        self.abandoned.iter().map(|(chunks, _)| chunks.len()).sum()
    }

    pub fn collect_abandoned(&mut self) {
        self.abandoned.retain(|(_, socket)| !socket.has_hung_up());
    }
}
