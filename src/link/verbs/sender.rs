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
use crate::link::rdma::Job;
use crate::mem::{Sge, sge_at};

const SIGNAL_EVERY: usize = 16;
const PIECES_IN_FLIGHT: usize = 4;
const MOST_INLINE: usize = 256;

enum Holds {
    Nothing,
    Slot(Posted),
    Sge,
}

/// A signalled request. Its completion also ends the unsignalled ones before it.
struct Signalled {
    ends: usize,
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
    /// Why the card refused a request. Nothing more is posted, and the lane must end.
    pub fault: Option<LaneError>,
    inline_limit: usize,
    signalled: VecDeque<Signalled>,
    unsignalled: usize,
    work: usize,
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
            signalled: VecDeque::new(),
            unsignalled: 0,
            work: 0,
            slots: 0,
            pieces: 0,
            jobs: VecDeque::new(),
        }
    }

    fn has_room(&self, queues: &Queues) -> bool {
        self.fault.is_none() && queues.has_room(self.work)
    }

    /// `holds` is `None` for a request that needs no completion of its own.
    fn post(&mut self, queues: &mut Queues, operation: Operation<'_>, holds: Option<Holds>) {
        let is_due = self.unsignalled + 1 >= SIGNAL_EVERY.min(queues.sizes.work_per_pair);
        let holds = holds.or((is_due || queues.is_crowded()).then_some(Holds::Nothing));
        if let Err(error) = self.pair.post(self.id, operation, holds.is_some()) {
            self.fault = Some(LaneError::os("our RDMA device refused a request", error));
        }
        self.work += 1;
        queues.work += 1;
        self.unsignalled += 1;
        if let Some(holds) = holds {
            self.signalled
                .push_back(Signalled { ends: std::mem::take(&mut self.unsignalled), holds });
        }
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
            self.post(queues, Operation::Inline(bytes), None);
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
        self.post(queues, Operation::Send(piece), Some(Holds::Slot(slot)));
        Ok(true)
    }

    /// Has the peer's card, with no help from its program, confirm all that was sent.
    pub fn ask_for_receipt(&mut self, queues: &mut Queues) {
        if self.signalled.is_empty() && self.has_room(queues) {
            let nothing = Operation::Write { local: Sge::default(), remote: Sge::default() };
            self.post(queues, nothing, Some(Holds::Nothing));
        }
    }

    pub fn has_delivered_all_but(&self, latest: u64) -> bool {
        self.work as u64 <= latest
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
            self.post(queues, operation, Some(Holds::Sge));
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
        let Some(Signalled { ends, holds }) = self.signalled.pop_front() else { return };
        self.work -= ends;
        queues.work -= ends;
        match holds {
            Holds::Nothing => {}
            Holds::Slot(slot) => {
                self.slots -= 1;
                queues.free_slots.push(slot.take_back());
            }
            Holds::Sge => {
                self.pieces -= 1;
                if let Some(running) = self.jobs.iter_mut().find(|running| running.in_flight > 0) {
                    running.in_flight -= 1;
                }
            }
        }
    }

    /// Stops the pair, and takes the memory of its jobs away from the card.
    pub fn halt(&mut self) {
        self.pair.halt();
        self.jobs.clear();
    }

    /// Destroys a halted pair, and gives back the room and the slots that it held.
    pub fn destroy(mut self, queues: &mut Queues) {
        while !self.signalled.is_empty() {
            self.complete(queues);
        }
        queues.work -= self.unsignalled;
    }
}
