//! Running a lane's jobs, and its **stripe**: a joiner between the two sides' second cards, which
//! stays beside the lane and only reads. Frames never take it, so they keep their order.

use std::sync::Arc;

use super::joining::JOINER_PATIENCE;
use super::{Lane, Link};
use crate::error::Error;
use crate::link::api::LaneError;
use crate::link::rdma::{INTERRUPTED, Job};
use crate::link::verbs::jobs::By;
use crate::link::verbs::lease::JobLease;
use crate::sys::clock;

impl Lane {
    fn is_working_stripe(&self) -> bool {
        !self.is_halted && self.joins.is_some_and(|join| join.is_proven)
    }
}

impl Link {
    /// Whether a lane has a stripe. If it could have, this starts on one for later transfers.
    pub fn wish_for_stripe(&mut self, index: usize) -> bool {
        let (lane, now) = (&self.lanes[index], clock::now());
        if let Some(stripe) = lane.stripe {
            let greeted_at = self.lanes[stripe].joins.and_then(|join| join.greeted_at);
            let is_working = self.lanes[stripe].is_working_stripe();
            if !is_working && greeted_at.is_some_and(|at| now > at + JOINER_PATIENCE) {
                self.fail(
                    stripe,
                    LaneError::new(Error::TIMEDOUT, "it never finished its handshake"),
                );
            }
            return is_working;
        }
        let session = self.lanes[index].session.as_mut();
        if let Some(way) = session.and_then(|session| session.call_for_stripe(now)) {
            // The session says when to try again.
            let _ = self.call_by(index, 1, way, true);
        }
        false
    }

    pub(super) fn dismiss_stripe(&mut self, index: usize) {
        self.lanes[index].stripe.inspect(|&stripe| self.dismiss(stripe));
    }

    pub fn start_job(&mut self, index: usize, job: Job, lease: Arc<JobLease>) {
        match self.lanes[index].is_at_home() {
            true => self.lanes[index].jobs.add(job, lease),
            false => self.ended_jobs.push((index, job.ticket, Err(INTERRUPTED))),
        }
        self.set_to_work(index);
    }

    /// See `Jobs::release`.
    pub fn release(&mut self, index: usize, lease: &JobLease) -> bool {
        self.lanes.get_mut(index).is_none_or(|lane| lane.jobs.release(lease))
    }

    /// Posts what there is room for, and returns whether jobs are left.
    pub(super) fn run_jobs(&mut self, index: usize) -> bool {
        while self.post_piece(index, By::OwnPair) | self.post_piece(index, By::Stripe) {}
        let jobs = &mut self.lanes[index].jobs;
        let ended = std::iter::from_fn(|| jobs.pop_ended());
        self.ended_jobs.extend(ended.map(|(ticket, outcome)| (index, ticket, outcome)));
        !jobs.is_empty()
    }

    fn post_piece(&mut self, index: usize, by: By) -> bool {
        let carrier = match by {
            By::OwnPair => Some(index),
            By::Stripe => self.lanes[index].stripe.filter(|&it| self.lanes[it].is_working_stripe()),
        };
        let Some(carrier) = carrier else { return false };
        let Lane { sender, rail, .. } = &self.lanes[carrier];
        let Some((sender, queues)) = sender.as_ref().zip(self.rails[*rail].queues.as_mut()) else {
            return false;
        };
        if !sender.has_room_for_piece(queues) {
            return false;
        }
        let Some(piece) = self.lanes[index].jobs.next_piece(by, queues.sizes.piece) else {
            return false;
        };
        self.lanes[carrier].sender.as_mut().expect("it has room").post_piece(queues, piece);
        self.check_carrier(carrier);
        true
    }

    /// A piece that a lane's pair was given has completed.
    pub(super) fn complete_job_piece(&mut self, carrier: usize) {
        match self.lanes[carrier].joins {
            Some(join) => self.lanes[join.lane].jobs.complete(By::Stripe),
            None => self.lanes[carrier].jobs.complete(By::OwnPair),
        }
    }
}
