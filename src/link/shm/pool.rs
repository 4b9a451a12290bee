//! Lends an endpoint's bulk buffers to whichever channels are streaming.

use std::sync::Arc;

use slab::Slab;

use super::channel::Channel;
use super::layout::{CHUNK_SIZE, CHUNKS, Home};
use crate::error::Result;
use crate::link::transport::{Header, Source};
use crate::sys::poll;
use crate::sys::socket::Socket;

/// What a channel's own ring carries at a time. Shorter streams need no chunk, and a stalled peer
/// that holds every chunk only slows the others down.
const RING_PIECE: usize = 8 << 10;
/// A short stream goes in smaller pieces, so that the receiver starts sooner. It is quicker than a
/// direct copy, whose system calls it does without.
const SHORT_STREAM: usize = 128 << 10;
const SHORT_PIECE: usize = 16 << 10;

enum Loan {
    Open {
        channel: usize,
        frame: u32,
    },
    /// We ended the channel, and the peer may read the chunk until it hangs up too.
    Abandoned(Arc<Socket>),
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
        if !channels[index].has_slots(1) {
            return Ok(0);
        }
        if len <= RING_PIECE && channels[index].write_piece(header, len, source, offset)? {
            return Ok(len);
        }
        if !self.can_lend(1, channels, index) {
            // A channel that has chunks out gets one back sooner than small pieces would help.
            let is_written = len > RING_PIECE
                && self.lent_to(index) == 0
                && channels[index].write_piece(header, RING_PIECE, source, offset)?;
            return Ok(if is_written { RING_PIECE } else { 0 });
        }
        let mut in_turn = (self.next..self.next + CHUNKS).map(|chunk| chunk % CHUNKS);
        let chunk = in_turn.find(|&chunk| self.loans[chunk].is_none()).expect("one is free");
        let len = len.min(if offset + len <= SHORT_STREAM { SHORT_PIECE } else { CHUNK_SIZE });
        let fill = |to: &mut [u8]| channels[index].stores.fill(&mut to[..len], source, offset);
        // SAFETY: this pool lends `home`'s chunks, and this one has come back.
        unsafe { home.fill_chunk(chunk, fill) }?;
        let frame = channels[index].write_pooled(header, len, chunk);
        self.loans[chunk] = Some(Loan::Open { channel: index, frame });
        self.next = chunk + 1;
        Ok(len)
    }

    /// Whether a short stream, and a frame before it, would all leave now.
    pub fn has_room(&mut self, channels: &mut Slab<Channel>, index: usize, len: usize) -> bool {
        let pieces = len.div_ceil(SHORT_PIECE);
        len <= SHORT_STREAM
            && channels[index].has_slots(pieces as u32 + 1)
            && self.can_lend(pieces, channels, index)
    }

    /// A channel gets at most half of what the others have left, in case its peer has stalled.
    fn can_lend(&mut self, chunks: usize, channels: &Slab<Channel>, index: usize) -> bool {
        let allows = |pool: &Self| {
            let free = pool.loans.iter().filter(|loan| loan.is_none()).count();
            pool.lent_to(index) + 2 * chunks <= free + 1
        };
        // Asking the peers what they have read costs a cache miss for each.
        allows(self) || {
            self.collect_consumed(channels);
            allows(self)
        }
    }

    fn lent_to(&self, index: usize) -> usize {
        let is_own =
            |loan: &&Loan| matches!(**loan, Loan::Open { channel, .. } if channel == index);
        self.loans.iter().flatten().filter(is_own).count()
    }

    fn collect_consumed(&mut self, channels: &Slab<Channel>) {
        for loan in &mut self.loans {
            loan.take_if(|loan| {
                matches!(*loan, Loan::Open { channel, frame } if channels[channel].is_consumed(frame))
            });
        }
    }

    /// Settles the loans of a channel that is ending. Filling an unread chunk again would give a
    /// peer that is only slow another's bytes, as if they were its own message.
    pub fn recall(&mut self, index: usize, ending: &Channel) {
        for loan in &mut self.loans {
            if let Some(Loan::Open { channel, frame }) = *loan
                && channel == index
            {
                *loan = (!ending.is_consumed(frame)).then(|| {
                    ending.socket.shutdown(libc::SHUT_WR);
                    Loan::Abandoned(ending.socket.clone())
                });
            }
        }
        self.collect_abandoned();
    }

    #[cfg(test)]
    pub fn abandoned(&self) -> usize {
        self.loans.iter().filter(|loan| matches!(loan, Some(Loan::Abandoned(_)))).count()
    }

    pub fn collect_abandoned(&mut self) {
        for loan in &mut self.loans {
            loan.take_if(|loan| {
                matches!(loan, Loan::Abandoned(socket) if poll::is_ready(socket.raw(), libc::POLLRDHUP))
            });
        }
    }
}
