//! What a lane has sent and its peer has not confirmed, kept for sending again after a break.
//!
//! A position counts the bytes of all frames since the lane opened, whichever socket they took.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::limits::PEER_REPLAY;
use crate::link::api::Header;
use crate::link::framing;
use crate::sys::span::Local;

/// Beyond all that sockets can hold. Only a peer that confirms nothing gets this far behind.
const LONGEST: u64 = 4 * PEER_REPLAY as u64;
/// More copies than this are worth a look for receipts, and giving back.
const PILE: usize = 1 << 20;
/// What is copied between looks for a receipt. None can come as soon as the first few are done.
const SLICE: usize = 64 << 10;
const SLICES_UNASKED: usize = 2;

/// Some bytes of a stream, as the engine gave them.
pub struct Piece<'a> {
    pub header: &'a Header,
    pub memory: &'a Local<'a>,
    pub offset: usize,
    pub len: usize,
}

/// A piece of a `STEADY` stream, which the engine can give again and so needs no copy.
struct Steady {
    at: u64,
    header: Header,
    offset: usize,
    len: usize,
}

#[derive(Default)]
pub struct Replay {
    /// If not, it only counts.
    pub is_on: bool,
    /// What the peer is known to have. It is before `start` if bytes have been given up.
    pub confirmed: u64,
    start: u64,
    end: u64,
    /// Everything from `start` to `end` that is not in `steady`.
    copied: VecDeque<u8>,
    steady: VecDeque<Steady>,
    /// Where our latest receipts end. The engine does not count them as frames.
    receipts: [u64; 8],
    /// `end` at the last pile.
    piled_at: u64,
    /// Streams have been copied lately, and are likely to need the memory again.
    has_streams: bool,
}

impl Replay {
    pub fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub fn add(&mut self, bytes: &[u8]) {
        if self.make_room(bytes.len()) {
            self.copied.extend(bytes);
        }
    }

    /// `prefix` is its header as it was sent.
    pub fn add_piece(&mut self, prefix: &Header, piece: Piece<'_>) {
        self.add_piece_until(prefix, piece, || 0);
    }

    /// Likewise. A long copy asks for the peer's latest `receipt` as it goes, and may be spared the rest.
    pub fn add_piece_until(
        &mut self,
        prefix: &Header,
        piece: Piece<'_>,
        mut receipt: impl FnMut() -> u64,
    ) {
        let Piece { header, memory, offset, len } = piece;
        self.add(&framing::encode(prefix, len));
        if header.flags & Header::STEADY != 0 && self.is_on {
            self.steady.push_back(Steady { at: self.end, header: *header, offset, len });
            self.end += len as u64;
            self.forget_before(self.end.saturating_sub(LONGEST));
        } else if self.make_room(len) {
            self.has_streams = true;
            for done in (0..len).step_by(SLICE) {
                if done >= SLICES_UNASKED * SLICE && receipt() >= self.end {
                    return self.confirm(self.end);
                }
                memory.append_to(done, SLICE.min(len - done), &mut self.copied);
            }
        }
    }

    /// Counts `len` bytes, and returns whether to copy them. Keeping less can only make a break
    /// fatal, so it never holds a sender back.
    #[inline]
    fn make_room(&mut self, len: usize) -> bool {
        let fits =
            self.is_on && (self.copied.capacity() - self.copied.len() >= len || self.grow(len));
        self.end += len as u64;
        if !fits {
            self.forget_before(self.end);
        }
        fits
    }

    #[cold]
    fn grow(&mut self, len: usize) -> bool {
        while self.copied.len() + len > PEER_REPLAY && self.start < self.end {
            self.forget_before(self.end.min(self.start + len as u64));
        }
        let wanted = (self.copied.len() + len).next_power_of_two();
        self.copied.try_reserve_exact(wanted - self.copied.len()).is_ok()
    }

    pub fn confirm(&mut self, position: u64) {
        self.confirmed = self.confirmed.max(position.min(self.end));
        self.forget_before(self.confirmed);
        if !self.has_streams && self.copied.len() < PILE / 2 {
            self.copied.shrink_to(PILE);
        }
    }

    /// True once for each pile.
    #[inline(always)]
    pub fn has_piled_up(&mut self) -> bool {
        self.copied.len() > PILE && self.end - self.piled_at > PILE as u64 && {
            self.piled_at = self.end;
            true
        }
    }

    fn forget_before(&mut self, position: u64) {
        let mut copies = position.saturating_sub(self.start) as usize;
        self.start = self.start.max(position);
        while let Some(piece) = self.steady.front_mut().filter(|piece| piece.at < position) {
            let len = piece.len.min((position - piece.at) as usize);
            (piece.at, piece.offset, piece.len) = (position, piece.offset + len, piece.len - len);
            copies -= len;
            self.steady.pop_front_if(|piece| piece.len == 0);
        }
        if copies < self.copied.len() {
            self.copied.drain(..copies);
        } else {
            // It then starts over, in memory that the cache still has.
            self.copied.clear();
        }
    }

    /// All from `position` on, or `None` if some of it is gone. See `Sink::reread`.
    pub fn since(
        &mut self,
        position: u64,
        mut reread: impl FnMut(&Header, usize, &mut [u8]) -> bool,
    ) -> Option<Vec<u8>> {
        (self.start..=self.end).contains(&position).then(|| self.confirm(position))?;
        let (mut bytes, mut copied) = (Vec::new(), &*self.copied.make_contiguous());
        bytes.try_reserve_exact((self.end - position) as usize).ok()?;
        for piece in &self.steady {
            let at = (piece.at - position) as usize;
            bytes.extend_from_slice(copied.split_off(..at - bytes.len())?);
            bytes.resize(at + piece.len, 0);
            reread(&piece.header, piece.offset, &mut bytes[at..]).then_some(())?;
        }
        bytes.extend_from_slice(copied);
        Some(bytes)
    }

    pub fn note_receipt(&mut self, at: u64) {
        self.receipts.rotate_right(1);
        self.receipts[0] = at + 1;
    }

    /// At least this many of our receipts lie at or after `position`.
    pub fn receipts_from(&self, position: u64) -> u64 {
        self.receipts.iter().filter(|&&end| end > position).count() as u64
    }

    pub fn release_memory(&mut self) {
        self.has_streams = false;
        self.copied.shrink_to_fit();
        self.steady.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_gives_again_exactly_what_came_after_any_unconfirmed_position() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(600).collect();
        let (mut replay, mut all) = (Replay { is_on: true, ..Replay::default() }, Vec::new());
        for _ in 0..2000 {
            let (offset, len) = (random.usize(..300), random.usize(1..300));
            let bytes = &memory[offset..offset + len];
            let flags = if random.bool() { Header::STEADY } else { 0 };
            let header = &Header { flags, ..Header::default() };
            if random.bool() {
                replay.add(bytes);
            } else {
                replay.add_piece(header, Piece { header, memory: &Local::of(bytes), offset, len });
                all.extend(framing::encode(header, len));
            }
            all.extend(bytes);
            let reread = |_: &Header, offset, to: &mut [u8]| {
                to.copy_from_slice(&memory[offset..offset + to.len()]);
                true
            };
            if random.u8(..4) == 0 {
                let position = random.u64(replay.confirmed..=replay.end);
                assert_eq!(replay.since(position, reread).unwrap(), all[position as usize..]);
                assert_eq!(replay.since(position.wrapping_sub(1), reread), None);
                assert_eq!(replay.since(replay.end + 1, reread), None);
            }
        }
    }

    #[test]
    fn a_long_copy_stops_only_at_a_receipt_for_all_of_it() {
        let (bytes, header) = (vec![7; 5 * SLICE + 1], &Header::default());
        let (memory, len) = (&Local::of(&bytes), bytes.len());
        let end = (framing::PREFIX_SIZE + len) as u64;
        for (receipt, looks, kept) in [(end - 1, 4, end), (end, 1, 0)] {
            let (mut replay, mut asked) = (Replay { is_on: true, ..Replay::default() }, 0);
            replay.add_piece_until(header, Piece { header, memory, offset: 0, len }, || {
                asked += 1;
                receipt
            });
            assert_eq!((asked, replay.copied.len() as u64), (looks, kept));
            replay.add(b"next");
            assert_eq!(replay.since(end, |_, _, _| false).unwrap(), b"next");
        }
    }

    #[test]
    fn a_peer_that_confirms_nothing_costs_a_bounded_amount() {
        let mut replay = Replay { is_on: true, ..Replay::default() };
        let bytes = vec![7; 3 << 20];
        (0..16).for_each(|_| replay.add(&bytes));
        assert_eq!(replay.copied.capacity(), PEER_REPLAY);
        assert_eq!(replay.since(0, |_, _, _| true), None);
        assert_eq!(replay.since(replay.end - (3 << 20), |_, _, _| true), Some(bytes));
    }
}
