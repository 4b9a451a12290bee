//! Lends an endpoint's bulk buffers to whichever channels are streaming.

use slab::Slab;

use super::channel::Channel;
use super::layout::{CHUNK_SIZE, CHUNKS, Home};
use crate::error::Result;
use crate::link::transport::{Header, Source};

/// What a channel's own ring carries at a time. Shorter streams need no chunk, and a stalled peer
/// that holds every chunk only slows the others down.
const RING_PIECE: usize = 8 << 10;

#[derive(Clone, Copy)]
struct Loan {
    channel: usize,
    frame: u32,
}

#[derive(Default)]
pub struct Pool {
    loans: [Option<Loan>; CHUNKS],
    next: usize,
}

impl Pool {
    /// Writes the next piece of a stream to channel `index`, and returns its length.
    pub fn stream(
        &mut self,
        home: &Home,
        (channels, index): (&mut Slab<Channel>, usize),
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        if !channels[index].has_slot() {
            return Ok(0);
        }
        let Some(chunk) = (len > RING_PIECE).then(|| self.free_chunk(channels)).flatten() else {
            // A channel that has chunks out gets one back sooner than small pieces would help.
            if len > RING_PIECE && self.loans.iter().flatten().any(|loan| loan.channel == index) {
                return Ok(0);
            }
            let len = len.min(RING_PIECE);
            let written = channels[index].write(header, len, |to| source.read_at(offset, to))?;
            return Ok(if written { len } else { 0 });
        };
        let len = len.min(CHUNK_SIZE);
        // SAFETY: this pool lends `home`'s chunks, and this one has come back.
        unsafe { home.fill_chunk(chunk, |to| source.read_at(offset, &mut to[..len])) }?;
        let frame = channels[index].write_pooled(header, len, chunk);
        self.loans[chunk] = Some(Loan { channel: index, frame });
        self.next = chunk + 1;
        Ok(len)
    }

    fn free_chunk(&self, channels: &Slab<Channel>) -> Option<usize> {
        (self.next..self.next + CHUNKS).map(|chunk| chunk % CHUNKS).find(|&chunk| {
            self.loans[chunk].is_none_or(|loan| channels[loan.channel].is_consumed(loan.frame))
        })
    }

    /// Takes back what a channel that is ending still has.
    pub fn recall(&mut self, channel: usize) {
        for loan in &mut self.loans {
            loan.take_if(|loan| loan.channel == channel);
        }
    }
}
