//! A lane's RDMA jobs, a piece at a time.
//!
//! Each rail takes the next piece when it has room for one, and so carries as much as it delivers.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::card::Operation;
use super::lease::JobLease;
use super::queues::SHORT_PIECE;
use crate::error::{Error, Result};
use crate::link::rdma::{INTERRUPTED, Job, Stripe};
use crate::mem::{Sge, sge_at};

/// A striped job is cut into this many pieces, unless they would be shorter than this.
const STRIPED_PIECES: usize = 16;
const SHORTEST_STRIPED: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum By {
    OwnPair,
    Stripe,
}

struct Running {
    job: Job,
    lease: Arc<JobLease>,
    len: usize,
    posted: usize,
    /// Pieces, for each `By`.
    in_flight: [usize; 2],
}

impl Running {
    /// The next local and remote piece; `None` once there is nothing more to post.
    fn next(&self, by: By, most: usize) -> Option<(Sge, Sge)> {
        let (local, remote) = match (by, &self.job.stripe) {
            (By::OwnPair, _) => (&self.job.local, &self.job.remote),
            (By::Stripe, Some(Stripe { local, remote })) => (local, remote),
            (By::Stripe, None) => return None,
        };
        let local = sge_at(local.iter().map(|part| part.local()), self.posted)?;
        let remote = sge_at(remote.iter().copied(), self.posted)?;
        let share = match self.job {
            Job { stripe: Some(_), .. } => {
                (self.len / STRIPED_PIECES).clamp(SHORTEST_STRIPED, SHORT_PIECE)
            }
            Job { is_revocable: true, .. } => SHORT_PIECE,
            _ => most,
        };
        let len = share.min(most).min(local.len).min(remote.len);
        (!self.lease.is_revoked()).then_some((Sge { len, ..local }, Sge { len, ..remote }))
    }

    fn is_idle(&self) -> bool {
        self.in_flight == [0; 2]
    }
}

#[derive(Default)]
pub struct Jobs {
    running: VecDeque<Running>,
    /// How many have come before those.
    ended: usize,
    /// For each `By`, the number of the job of each piece that is under way.
    pieces: [VecDeque<usize>; 2],
}

impl Jobs {
    pub fn add(&mut self, job: Job, lease: Arc<JobLease>) {
        let len = job.local.iter().map(|part| part.local().len).sum();
        self.running.push_back(Running { job, lease, len, posted: 0, in_flight: [0; 2] });
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// It counts as posted.
    pub fn next_piece(&mut self, by: By, most: usize) -> Option<Operation<'static>> {
        self.running.iter_mut().zip(self.ended..).find_map(|(running, number)| {
            let (local, remote) = running.next(by, most)?;
            self.pieces[by as usize].push_back(number);
            running.posted += local.len;
            running.in_flight[by as usize] += 1;
            Some(Operation::moving(running.job.direction, local, remote))
        })
    }

    /// The oldest piece of a rail has completed.
    pub fn complete(&mut self, by: By) {
        if let Some(number) = self.pieces[by as usize].pop_front() {
            self.running[number - self.ended].in_flight[by as usize] -= 1;
        }
    }

    /// Takes the oldest job if it has ended.
    pub fn pop_ended(&mut self) -> Option<(u32, Result<()>)> {
        let has_ended = |it: &mut Running| it.is_idle() && it.next(By::OwnPair, 1).is_none();
        let Running { job, len, posted, .. } = self.running.pop_front_if(has_ended)?;
        self.ended += 1;
        Some((job.ticket, if posted == len { Ok(()) } else { Err(Error::NOKEY) }))
    }

    /// Lets go of a revoked job's memory, and returns false if a card is still using it.
    pub fn release(&mut self, lease: &JobLease) -> bool {
        let is_it = |running: &&mut Running| std::ptr::eq(&*running.lease, lease);
        let Some(running) = self.running.iter_mut().find(is_it) else { return true };
        if running.is_idle() {
            (running.posted, running.job.stripe) = (0, None);
            running.job.local.clear();
        }
        running.is_idle()
    }

    /// Once the stripe has been halted: what it had begun is read again from the start.
    pub fn lose_stripe(&mut self) {
        self.pieces[By::Stripe as usize].clear();
        for running in &mut self.running {
            if std::mem::take(&mut running.in_flight[By::Stripe as usize]) > 0 {
                running.posted = 0;
            }
            running.job.stripe = None;
        }
    }

    /// Once both pairs have been halted: takes the memory away from the cards, and says how each ends.
    pub fn interrupt(&mut self) -> impl Iterator<Item = (u32, Error)> {
        self.pieces = Default::default();
        self.running.drain(..).map(|Running { job, lease, .. }| {
            (job.ticket, if lease.is_revoked() { Error::NOKEY } else { INTERRUPTED })
        })
    }
}
