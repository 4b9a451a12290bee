//! The send queue of the queue pair on which a lane's native reads and writes leave.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::card::{NUMBER_MASK, Operation, QueuePair};
use super::queues::{Queues, SHORT_PIECE};
use super::slots::{Posted, SLOT_SIZE, Slot};
use crate::error::Result;
use crate::link::api::Source;
use crate::link::native::{Access, Local};
use crate::link::rdma::Direction;
use crate::mem::{Registrations, Sge};

/// One work request. Each is signalled.
pub struct Piece {
    pub ticket: u32,
    key: u64,
    pub direction: Direction,
    /// Its place in its access.
    pub offset: usize,
    pub local: Sge,
    remote: Sge,
    pub slot: Option<Posted>,
    /// The last piece of an access has them, if only none.
    pub registrations: Option<Registrations>,
}

/// The pair is destroyed before the memory of its pieces is let go.
pub struct Initiator {
    pub pair: Box<dyn QueuePair>,
    /// Its requests' id, which no earlier pair has had.
    pub id: u64,
    /// Writes, and then reads: a card may let a write overtake a read.
    pieces: VecDeque<Piece>,
    /// Those at the front that the card has.
    posted: usize,
    slots: usize,
    /// A region that it is reading has closed.
    has_lost_read: bool,
    /// The number of the oldest piece's first packet, and the most bytes that one holds.
    packets: Option<(u32, usize)>,
}

impl Initiator {
    pub fn new(pair: Box<dyn QueuePair>, id: u64, first_packet: u32) -> Self {
        let packets = pair.next_packet().map(|(_, size)| (first_packet, size));
        let (pieces, posted, slots, has_lost_read) = Default::default();
        Self { pair, id, pieces, posted, slots, has_lost_read, packets }
    }

    pub fn is_idle(&self) -> bool {
        self.pieces.is_empty()
    }

    pub fn has_unposted(&self) -> bool {
        self.posted < self.pieces.len()
    }

    pub fn is_ready(&self, queues: &Queues, direction: Direction) -> bool {
        let is_reading = self.pieces.back().is_some_and(|it| it.direction == Direction::FromPeer);
        !self.has_unposted()
            && queues.has_room(self.posted)
            && !(is_reading && direction == Direction::ToPeer)
    }

    /// The region of the oldest access, and whether all that are left are reads.
    pub fn oldest(&self) -> Option<(u64, bool)> {
        self.pieces.front().map(|it| (it.key, it.direction == Direction::FromPeer))
    }

    pub fn note_closed(&mut self, key: u64) {
        let reads_it = |piece: &Piece| piece.key == key && piece.direction == Direction::FromPeer;
        self.has_lost_read |= self.pieces.iter().any(reads_it);
    }

    /// Soft-RoCE ignores the refusal of a read that has begun, so that is not waited for.
    pub fn must_start_over(&self) -> bool {
        self.has_lost_read && self.oldest().is_some_and(|(_, are_reads)| are_reads)
    }

    /// False, having done nothing, if it needs slots that cannot be had.
    pub fn add(&mut self, queues: &mut Queues, access: Access<'_>) -> bool {
        let Access { ticket, key, direction, local, remote } = access;
        let (parts, registrations) = match local {
            Local::Registered(all) => (all.iter().map(|it| (it.local(), None)).collect(), all),
            Local::Copied(source) => {
                let source = (direction == Direction::ToPeer).then_some(source);
                let Some(parts) = self.take_slots(queues, remote.len, source) else { return false };
                (parts, Registrations::new())
            }
        };
        self.has_lost_read &= !self.is_idle();
        let (mut offset, most) = (0, SHORT_PIECE.min(queues.sizes.piece));
        for (whole, mut slot) in parts {
            for start in (0..whole.len).step_by(most) {
                let len = most.min(whole.len - start);
                let [local, remote] = [(whole, start), (remote, offset)].map(|(it, skipped)| Sge {
                    address: it.address.wrapping_add(skipped as u64),
                    len,
                    ..it
                });
                let (slot, registrations) = (slot.take(), None);
                let piece =
                    Piece { ticket, key, direction, offset, local, remote, slot, registrations };
                self.pieces.push_back(piece);
                offset += len;
            }
        }
        self.pieces.back_mut().expect("an access has bytes").registrations = Some(registrations);
        true
    }

    fn take_slots(
        &mut self,
        queues: &mut Queues,
        len: usize,
        source: Option<&dyn Source>,
    ) -> Option<Vec<(Sge, Option<Posted>)>> {
        let (size, mut slots) = (SLOT_SIZE.min(queues.sizes.piece), Vec::<Slot>::new());
        let is_whole = (0..len).step_by(size).all(|offset| {
            let Some(mut slot) = queues.take_slot(self.slots + slots.len()) else { return false };
            let bytes = &mut slot.bytes()[..size.min(len - offset)];
            let is_filled = source.is_none_or(|source| source.read_at(offset, bytes).is_ok());
            slots.push(slot);
            is_filled
        });
        if !is_whole {
            queues.free_slots.extend(slots);
            return None;
        }
        self.slots += slots.len();
        let part = |(slot, offset): (Posted, usize)| {
            (Sge { len: size.min(len - offset), ..slot.piece() }, Some(slot))
        };
        Some(slots.into_iter().map(Slot::post).zip((0..len).step_by(size)).map(part).collect())
    }

    /// Posts what there is room for.
    pub fn post(&mut self, queues: &mut Queues) -> Result<()> {
        while let Some(&Piece { direction, local, remote, .. }) = self.pieces.get(self.posted)
            && queues.has_room(self.posted)
        {
            self.pair.post(self.id, Operation::moving(direction, local, remote), true)?;
            self.posted += 1;
            queues.work += 1;
        }
        Ok(())
    }

    /// Gives the piece of a successful completion. They come in the order of their requests.
    pub fn complete(&mut self, queues: &mut Queues) -> Option<Piece> {
        self.posted = self.posted.checked_sub(1)?;
        queues.work -= 1;
        let piece = self.pieces.pop_front()?;
        self.slots -= usize::from(piece.slot.is_some());
        if let Some((number, size)) = &mut self.packets {
            *number = number.wrapping_add(piece.local.len.div_ceil(*size) as u32);
        }
        Some(piece)
    }

    /// After a break: how many of the pieces are writes that have landed, given the packet that
    /// the target's card expected next. `None` if there is no telling.
    pub fn landed(&self, next_packet: Option<u32>) -> Option<usize> {
        let posted = self.pieces.iter().take(self.posted);
        let writes = posted.clone().take_while(|it| it.direction == Direction::ToPeer).count();
        if writes == 0 {
            return Some(0);
        }
        let (first, size) = self.packets?;
        let taken = (next_packet?.wrapping_sub(first) & NUMBER_MASK) as usize;
        let ends = posted.scan(0, |end, piece| {
            *end += piece.local.len.div_ceil(size);
            Some(*end)
        });
        (taken <= ends.clone().last()?)
            .then(|| ends.take(writes).filter(|&end| end <= taken).count())
    }

    /// Whether it has a write that the program may already count as done.
    pub fn has_copied_write(&self) -> bool {
        self.pieces.iter().any(|it| it.direction == Direction::ToPeer && it.slot.is_some())
    }

    /// For a link that is closing, and drops what is unfinished.
    pub fn drop_unposted(&mut self) {
        // The registrations of an access that has begun must stay.
        let registrations = self.pieces.drain(self.posted..).find_map(|it| it.registrations);
        if let Some(last) = self.pieces.back_mut().filter(|last| last.registrations.is_none()) {
            last.registrations = registrations;
        }
    }

    /// Gives back its slots, and returns how many of its completions may yet be in the queue.
    pub fn destroy(self, queues: &mut Queues) -> usize {
        drop(self.pair);
        let slots = self.pieces.into_iter().filter_map(|piece| piece.slot);
        queues.free_slots.extend(slots.map(Posted::take_back));
        self.posted
    }
}
