//! One queue pair's send queue: frames, and RDMA jobs a piece at a time.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::card::{Operation, QueuePair};
use super::lease::JobLease;
use super::queues::Queues;
use super::slots::Posted;
use crate::error::{Error, Result};
use crate::link::api::{Fill, LaneError};
use crate::link::rdma::{INTERRUPTED, Job};
use crate::mem::{Sge, sge_at};

const SIGNAL_EVERY: usize = 16;
const PIECES_IN_FLIGHT: usize = 4;
const MOST_INLINE: usize = 256;

enum Holds {
    Nothing,
    /// A frame of this length, which is in `Sender::inlined`.
    Inline(usize),
    Slot(Posted, usize),
    Sge,
}

/// The completion of a signalled request also ends the unsignalled ones before it.
struct Request {
    is_signalled: bool,
    holds: Holds,
}

struct Running {
    job: Job,
    lease: Arc<JobLease>,
    posted: usize,
    in_flight: usize,
}

impl Running {
    /// The next local and remote piece; `None` once there is nothing more to post.
    fn next(&self, most: usize) -> Option<(Sge, Sge)> {
        let local = sge_at(self.job.local.iter().map(|part| part.local()), self.posted)?;
        let remote = sge_at(self.job.remote.iter().copied(), self.posted)?;
        let len = most.min(local.len).min(remote.len);
        (!self.lease.is_revoked()).then_some((Sge { len, ..local }, Sge { len, ..remote }))
    }
}

pub struct Sender {
    pub pair: Box<dyn QueuePair>,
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
    jobs: VecDeque<Running>,
}

impl Sender {
    pub fn new(pair: Box<dyn QueuePair>, id: u64) -> Self {
        Self {
            inline_limit: pair.inline_limit().min(MOST_INLINE),
            pair,
            id,
            fault: None,
            requests: VecDeque::new(),
            inlined: VecDeque::new(),
            unsignalled: 0,
            slots: 0,
            pieces: 0,
            jobs: VecDeque::new(),
        }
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

    pub fn add_job(&mut self, job: Job, lease: Arc<JobLease>) {
        self.jobs.push_back(Running { job, lease, posted: 0, in_flight: 0 });
    }

    pub fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Posts what there is room for, and passes each job that has ended to `ended`.
    pub fn run_jobs(&mut self, queues: &mut Queues, mut ended: impl FnMut(u32, Result<()>)) {
        let most = queues.sizes.piece;
        let mut place = 0;
        while self.pieces < PIECES_IN_FLIGHT
            && self.has_room(queues)
            && let Some(running) = self.jobs.get_mut(place)
        {
            let Some((local, remote)) = running.next(most) else {
                place += 1;
                continue;
            };
            running.posted += local.len;
            running.in_flight += 1;
            self.pieces += 1;
            let operation = Operation::moving(running.job.direction, local, remote);
            self.post(queues, operation, Holds::Sge);
        }
        while let Some(Running { job, posted, .. }) =
            self.jobs.pop_front_if(|running| running.in_flight == 0 && running.next(most).is_none())
        {
            let is_whole = posted == job.local.iter().map(|part| part.local().len).sum();
            ended(job.ticket, if is_whole { Ok(()) } else { Err(Error::NOKEY) });
        }
    }

    /// Lets go of a revoked job's memory, and returns false if the card is still using it.
    pub fn release(&mut self, lease: &JobLease) -> bool {
        let is_it = |running: &&mut Running| std::ptr::eq(&*running.lease, lease);
        let Some(running) = self.jobs.iter_mut().find(is_it) else { return true };
        if running.in_flight == 0 {
            // Nothing posted of a job with no memory would pass for all of it.
            running.posted = usize::MAX;
            running.job.local.clear();
        }
        running.in_flight == 0
    }

    /// Notes a successful completion. They come in the order of their requests.
    pub fn complete(&mut self, queues: &mut Queues) {
        while let Some(Request { is_signalled, holds }) = self.requests.pop_front() {
            queues.work -= 1;
            match holds {
                Holds::Nothing => {}
                Holds::Inline(len) => drop(self.inlined.drain(..len)),
                Holds::Slot(slot, _) => {
                    self.slots -= 1;
                    queues.free_slots.push(slot.take_back());
                }
                Holds::Sge => {
                    self.pieces -= 1;
                    if let Some(running) = self.jobs.iter_mut().find(|it| it.in_flight > 0) {
                        running.in_flight -= 1;
                    }
                }
            }
            if is_signalled {
                return;
            }
        }
    }

    /// Stops the pair, and takes the memory of its jobs away from the card. Returns how those end.
    pub fn halt(&mut self) -> Vec<(u32, Error)> {
        self.pair.halt();
        let error_of =
            |lease: &JobLease| if lease.is_revoked() { Error::NOKEY } else { INTERRUPTED };
        self.jobs.drain(..).map(|running| (running.job.ticket, error_of(&running.lease))).collect()
    }

    /// The frames that the peer of a halted pair may lack, oldest first.
    pub fn salvage(&mut self) -> Vec<Vec<u8>> {
        let mut inlined = self.inlined.iter().copied();
        let copy = |request: &mut Request| match &mut request.holds {
            Holds::Inline(len) => Some(inlined.by_ref().take(*len).collect()),
            Holds::Slot(slot, len) => Some(slot.sent()[..*len].into()),
            Holds::Nothing | Holds::Sge => None,
        };
        self.requests.iter_mut().filter_map(copy).collect()
    }

    /// Destroys a halted pair, and gives back the room and the slots that it held.
    pub fn destroy(mut self, queues: &mut Queues) {
        while !self.requests.is_empty() {
            self.complete(queues);
        }
    }
}
