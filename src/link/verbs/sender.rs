//! One queue pair and its unfinished requests: frames, pieces of RDMA jobs, and any receives of its own.
#![forbid(unsafe_code)]

use std::collections::VecDeque;

use super::card::{Operation, QueuePair};
use super::queues::Queues;
use super::receives::Receives;
use super::slots::{Posted, Slot};
use crate::error::Result;
use crate::link::api::{Fill, LaneError};
use crate::mem::Sge;

const SIGNAL_EVERY: usize = 16;
const PIECES_IN_FLIGHT: usize = 4;
const MOST_INLINE: usize = 256;

enum Holds {
    Nothing,
    /// A frame of this length, which is in `Sender::inlined`.
    Inline(usize),
    Slot(Posted, usize),
    Piece,
}

/// The completion of a signalled request also ends the unsignalled ones before it.
struct Request {
    is_signalled: bool,
    holds: Holds,
}

pub struct Sender {
    pub pair: Box<dyn QueuePair>,
    /// Unless its card has a shared queue. They must outlast the pair.
    pub receives: Option<Receives>,
    /// Its requests' id, which no earlier pair has had.
    pub id: u64,
    /// Why the card refused a request. Nothing more is posted, and the pair must be given up.
    pub fault: Option<LaneError>,
    inline_limit: usize,
    requests: VecDeque<Request>,
    inlined: VecDeque<u8>,
    /// The last of `requests`.
    unsignalled: usize,
    slots: usize,
    pieces: usize,
}

impl Sender {
    pub fn new(pair: Box<dyn QueuePair>, id: u64) -> Self {
        Self {
            inline_limit: pair.inline_limit().min(MOST_INLINE),
            pair,
            receives: None,
            id,
            fault: None,
            requests: VecDeque::new(),
            inlined: VecDeque::new(),
            unsignalled: 0,
            slots: 0,
            pieces: 0,
        }
    }

    /// The lower half of a receive's id is its place.
    fn receive_id(&self, place: usize) -> u64 {
        self.id & !u64::from(u32::MAX) | place as u64
    }

    /// Once the pair is ready.
    pub fn post_receives(&self) -> Result<()> {
        let Some(own) = &self.receives else { return Ok(()) };
        (0..own.len())
            .try_for_each(|it| self.pair.post_receive(self.receive_id(it), own.buffer(it)))
    }

    /// Its buffers and a place among them, unless the receive was that of an earlier pair with its number.
    fn find_receive(&mut self, id: u64) -> Option<(&mut Receives, usize)> {
        let place = id as u32 as usize;
        let is_ours = self.receive_id(place) == id;
        self.receives.as_mut().filter(|_| is_ours).map(|own| (own, place))
    }

    pub fn take_receive(&mut self, id: u64) -> Option<Slot> {
        self.find_receive(id).map(|(own, place)| own.take(place))
    }

    pub fn post_receive(&mut self, id: u64, slot: Slot) -> Result<()> {
        let buffer = self.find_receive(id).map(|(own, place)| own.put_back(place, slot));
        buffer.map_or(Ok(()), |buffer| self.pair.post_receive(id, buffer))
    }

    fn has_room(&self, queues: &Queues) -> bool {
        self.fault.is_none() && queues.has_room(self.requests.len())
    }

    fn post(&mut self, queues: &mut Queues, operation: Operation<'_>, holds: Holds) {
        let is_due = self.unsignalled + 1 >= SIGNAL_EVERY.min(queues.sizes.work_per_pair);
        let is_signalled = !matches!(holds, Holds::Inline(_)) || is_due || queues.is_crowded();
        if let Err(error) = self.pair.post(self.id, operation, is_signalled) {
            self.fault = Some(LaneError::os("our RDMA device refused a request", error));
        }
        queues.work += 1;
        self.unsignalled = if is_signalled { 0 } else { self.unsignalled + 1 };
        self.requests.push_back(Request { is_signalled, holds });
    }

    /// Sends `len` bytes, or returns false because there is no room.
    #[inline]
    pub fn send(&mut self, queues: &mut Queues, len: usize, fill: impl Fill) -> Result<bool> {
        if !self.has_room(queues) {
            return Ok(false);
        }
        if len <= self.inline_limit {
            let bytes = &mut [0; MOST_INLINE][..len];
            fill(bytes)?;
            self.post(queues, Operation::Inline(bytes), Holds::Inline(len));
            self.inlined.extend(&*bytes);
            return Ok(true);
        }
        let Some(mut slot) = queues.take_slot(self.slots) else { return Ok(false) };
        if let Err(error) = fill(&mut slot.bytes()[..len]) {
            queues.free_slots.push(slot);
            return Err(error);
        }
        self.slots += 1;
        let slot = slot.post();
        let piece = Sge { len, ..slot.piece() };
        self.post(queues, Operation::Send(piece), Holds::Slot(slot, len));
        Ok(true)
    }

    /// Has the peer's card, with no help from its program, confirm all that was sent.
    pub fn ask_for_receipt(&mut self, queues: &mut Queues) {
        if self.requests.len() == self.unsignalled && self.has_room(queues) {
            let nothing = Operation::Write { local: Sge::default(), remote: Sge::default() };
            self.post(queues, nothing, Holds::Nothing);
        }
    }

    pub fn has_delivered_all_but(&self, latest: u64) -> bool {
        self.requests.len() as u64 <= latest
    }

    pub fn has_room_for_piece(&self, queues: &Queues) -> bool {
        self.pieces < PIECES_IN_FLIGHT && self.has_room(queues)
    }

    pub fn post_piece(&mut self, queues: &mut Queues, piece: Operation<'_>) {
        self.pieces += 1;
        self.post(queues, piece, Holds::Piece);
    }

    /// Notes a successful completion, and returns whether it is a piece's. They come in the order of
    /// their requests.
    pub fn complete(&mut self, queues: &mut Queues) -> bool {
        while let Some(Request { is_signalled, holds }) = self.requests.pop_front() {
            queues.work -= 1;
            match holds {
                Holds::Nothing => {}
                Holds::Inline(len) => drop(self.inlined.drain(..len)),
                Holds::Slot(slot, _) => {
                    self.slots -= 1;
                    queues.free_slots.push(slot.take_back());
                }
                Holds::Piece => {
                    self.pieces -= 1;
                    return true;
                }
            }
            if is_signalled {
                break;
            }
        }
        false
    }

    /// The frames that the peer of a halted pair may lack, oldest first.
    pub fn salvage(&mut self) -> Vec<Vec<u8>> {
        let mut inlined = self.inlined.iter().copied();
        let copy = |request: &mut Request| match &mut request.holds {
            Holds::Inline(len) => Some(inlined.by_ref().take(*len).collect()),
            Holds::Slot(slot, len) => Some(slot.sent()[..*len].into()),
            Holds::Nothing | Holds::Piece => None,
        };
        self.requests.iter_mut().filter_map(copy).collect()
    }

    /// Destroys a halted pair, and gives back the room and the slots that it held.
    pub fn destroy(mut self, queues: &mut Queues) {
        while !self.requests.is_empty() {
            self.complete(queues);
        }
        queues.receiving_pairs -= usize::from(self.receives.is_some());
    }
}
