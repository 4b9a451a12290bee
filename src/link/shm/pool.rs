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
        if !channels[index].has_slot() {
            return Ok(0);
        }
        let Some(chunk) = (len > RING_PIECE).then(|| self.free_chunks(channels).next()).flatten()
        else {
            // A channel that has chunks out gets one back sooner than small pieces would help.
            let is_own =
                |loan: &Loan| matches!(*loan, Loan::Open { channel, .. } if channel == index);
            if len > RING_PIECE && self.loans.iter().flatten().any(is_own) {
                return Ok(0);
            }
            let len = len.min(RING_PIECE);
            let written = channels[index].write_piece(header, len, source, offset)?;
            return Ok(if written { len } else { 0 });
        };
        let len = len.min(CHUNK_SIZE);
        let fill = |to: &mut [u8]| channels[index].stores.fill(&mut to[..len], source, offset);
        // SAFETY: this pool lends `home`'s chunks, and this one has come back.
        unsafe { home.fill_chunk(chunk, fill) }?;
        let frame = channels[index].write_pooled(header, len, chunk);
        self.loans[chunk] = Some(Loan::Open { channel: index, frame });
        self.next = chunk + 1;
        Ok(len)
    }

    pub fn room(&self, channels: &mut Slab<Channel>, most: usize) -> usize {
        self.free_chunks(channels).take(most / CHUNK_SIZE).count() * CHUNK_SIZE
    }

    fn free_chunks(&self, channels: &mut Slab<Channel>) -> impl Iterator<Item = usize> {
        (self.next..self.next + CHUNKS).map(|chunk| chunk % CHUNKS).filter(|&chunk| {
            match self.loans[chunk] {
                None => true,
                Some(Loan::Open { channel, frame }) => channels[channel].is_consumed(frame),
                Some(Loan::Abandoned(_)) => false,
            }
        })
    }

    /// Settles the loans of a channel that is ending. Filling an unread chunk again would give a
    /// peer that is only slow another's bytes, as if they were its own message.
    pub fn recall(&mut self, index: usize, ending: &mut Channel) {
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

    pub fn collect_abandoned(&mut self) {
        for loan in &mut self.loans {
            loan.take_if(|loan| {
                matches!(loan, Loan::Abandoned(socket) if poll::is_ready(socket.raw(), libc::POLLRDHUP))
            });
        }
    }
}
