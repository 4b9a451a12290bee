//! How lanes end, and the link with them.
//!
//! A lane fails in `fail`, from anywhere, and the engine hears of it only in `remove_failed`.

use super::{Lane, Link, lane_id};
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Header, Identity, LaneError, Sink};
use crate::link::framing::GOODBYE;
use crate::link::resuming::Closing;
use crate::link::verbs::card::Side;
use crate::link::verbs::connect::Attempt;
use crate::provider::Provider;
use crate::sys::clock::{self, SECOND};

/// A halted pair may still hold a receive buffer, which it gives back a moment later.
pub const RETIREMENT: u64 = SECOND;
const MOST_RETIRED: usize = 32;
/// The numbers of real pairs have 24 bits.
const NO_PAIR: u32 = u32::MAX;

impl Link {
    /// Stops a lane at once. The first reason given is the one that is reported.
    #[cold]
    pub fn fail(&mut self, index: usize, fault: LaneError) {
        let lane = &mut self.lanes[index];
        if lane.fault.is_none() {
            lane.fault = Some(fault);
            self.halt(index);
            self.dismiss_joiners(index);
            self.dismiss_stripe(index);
            self.failed.push(index);
            self.look_again_in(0);
        }
    }

    pub fn has_failed(&self, index: usize) -> bool {
        self.lanes[index].fault.is_some()
    }

    /// Leaves a lane as it was before it had a connection.
    pub fn disconnect(&mut self, index: usize) {
        self.destroy_initiator(index);
        self.halt(index);
        self.ended_jobs.retain(|job| job.0 != index);
        self.retire_sender(index);
        let lane = &mut self.lanes[index];
        if let Some(queues) = self.rails[lane.rail].queues.as_mut().filter(|_| lane.window > 0) {
            queues.shares.close(lane.window);
        }
        let Lane { attempt, joins, rail, .. } = std::mem::take(lane);
        *lane = Lane { attempt, joins, rail, ..Lane::default() };
        self.busy.retain(|&busy| busy != index);
    }

    /// Takes a halted pair from its lane.
    pub(super) fn retire_sender(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        if let Some(sender) = lane.sender.take() {
            self.rails[lane.rail].by_pair.remove(&sender.pair.number());
            self.retired.push_back((sender, lane.rail, clock::now() + RETIREMENT));
            self.look_again_in(RETIREMENT);
        }
    }

    #[cold]
    pub(super) fn remove_failed(&mut self, sink: &mut impl Sink) {
        // Only these are sure to have no frame left once the queue has been emptied.
        let failed = std::mem::take(&mut self.failed);
        self.receive(true, sink);
        failed.iter().for_each(|&index| self.drain_detour(index, sink));
        // A peer may close as soon as it sees a write.
        self.reap_sends();
        self.report_accesses(sink);
        for index in failed {
            let lane = &mut self.lanes[index];
            let (fault, was_open) = (lane.fault.clone(), lane.is_open);
            let held = std::mem::take(&mut lane.held);
            let fault =
                fault.expect("a failed channel has its fault").lacking(lane.frames_not_taken());
            self.disconnect(index);
            if let Some(join) = self.detach(index) {
                self.lanes.remove(index);
                if join.is_stripe && join.is_proven && fault.error != Error::CONNRESET {
                    log!(Warn, Provider::Verbs, EpCtrl, "lost a rail: {}", fault.cause);
                    self.session(join.lane).has_lost_stripe = true;
                } else if join.is_ours && !join.is_stripe {
                    self.note_failed_call(join.lane, join.route, &fault);
                }
                continue;
            }
            let id = lane_id(index);
            if !held.is_empty() {
                sink.hung_up(id, &fault);
                let fault = Some(fault);
                self.lanes[index] = Lane { held, fault, is_stranded: true, ..Lane::default() };
                continue;
            }
            let attempt = self.lanes.remove(index).attempt;
            if let Some(Attempt { expected: Some(Identity { address, .. }), .. }) = &attempt {
                log!(Warn, Provider::Verbs, EpCtrl, "using tcp for {address}: {}", fault.cause);
            }
            match attempt.as_ref().and_then(|attempt| attempt.fallback) {
                Some(address) => self.fallbacks.push((id, address)),
                _ if was_open || attempt.is_some() => sink.closed(id, fault),
                _ if fault.error == Error::CONNRESET => {}
                _ => log!(Warn, Provider::Verbs, EpCtrl, "refused a caller: {}", fault.cause),
            }
        }
        self.destroy_retired(0);
    }

    /// Ends a lane for the engine's own reason, and so with no other link to try.
    pub fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if let Some(attempt) = &mut lane.attempt {
            (attempt.fallback, attempt.expected) = (None, None);
        }
        if lane.is_stranded {
            self.lanes.remove(index);
            return sink.closed(lane_id(index), fault);
        }
        // The engine counts on the lane's end, so nothing may be left waiting for room.
        self.exhaust(index, sink);
        let lane = &mut self.lanes[index];
        lane.is_ignored = true;
        lane.held.clear();
        self.fail(index, fault);
        self.remove_failed(sink);
    }

    pub(super) fn destroy_retired(&mut self, now: u64) {
        // Their room in the completion queue is free only once their entries have been taken.
        self.reap_sends();
        while let Some(&(_, place, due)) = self.retired.front()
            && (due <= now || self.retired.len() > MOST_RETIRED)
            && let rail = &mut self.rails[place]
            && let Some(((sender, ..), queues)) = self.retired.pop_front().zip(rail.queues.as_mut())
        {
            // Some drivers wipe a destroyed pair's entries, whose buffers would never go back.
            while queues.card.poll(Side::Receive, &mut rail.received) {}
            // A new pair may get its number.
            let own = rail.received.iter_mut().filter(|it| it.pair == sender.pair.number());
            own.for_each(|completion| completion.pair = NO_PAIR);
            sender.destroy(queues);
        }
        self.work_on_busy();
    }

    /// One round of closing: resumes what is broken, says goodbye where there is room, and takes
    /// what comes, so that a peer which is closing too can finish. Returns the lanes still owed.
    pub fn part(&mut self) -> usize {
        let sink = &mut Closing::default();
        if self.timer_due.is_some_and(|due| due <= clock::now()) {
            self.check_health();
        }
        let detours = self.lanes.iter().filter(|(_, it)| it.detour.is_some() && !it.is_halted);
        for index in detours.map(|(index, _)| index).collect::<Vec<_>>() {
            self.serve_detour(index, sink);
        }
        self.receive(true, sink);
        self.poll(sink);
        // A goodbye would overtake accesses, and end their pair.
        let is_owed = |lane: &Lane| lane.is_open && !lane.has_said_goodbye && !lane.has_accesses();
        let owed = self.lanes.iter().filter(|(_, lane)| is_owed(lane));
        for index in owed.map(|(index, _)| index).collect::<Vec<_>>() {
            self.send_tally(index, true);
            let goodbye = Header { kind: GOODBYE, ..Header::default() };
            self.lanes[index].has_said_goodbye =
                self.write(index, &goodbye, 0, |_| Ok(())) == Ok(true);
        }
        let undelivered = self.count_undelivered();
        let live = self.lanes.iter().filter(|(_, lane)| lane.is_open && lane.fault.is_none());
        undelivered.max(live.filter(|(_, it)| it.is_paused || !it.has_said_goodbye).count())
    }

    /// From now on no lane opens, and no piece is posted.
    pub fn begin_closing(&mut self) {
        self.is_closing = true;
        // A peer would take a refusal for our death, while its lane may yet need to be resumed.
        if self.lanes.iter().all(|(_, lane)| lane.session.is_none()) {
            self.rails.stop_listening();
        }
        let initiators =
            self.lanes.iter_mut().filter_map(|(_, it)| it.native.as_mut()?.initiator());
        initiators.for_each(|initiator| initiator.drop_unposted());
        let is_needless = |lane: &Lane| {
            let has_hung_up = lane.session.as_ref().is_some_and(|it| it.has_hung_up());
            has_hung_up || (!lane.is_open && lane.joins.is_none())
        };
        let needless = self.lanes.iter().filter(|(_, lane)| is_needless(lane));
        for index in needless.map(|(index, _)| index).collect::<Vec<_>>() {
            if self.lanes[index].joins.is_none() {
                self.lanes[index].attempt = None;
            }
            self.fail(index, LaneError::hang_up(false));
        }
    }

    /// Takes all memory from the card now: a lease or the exit handler may keep the link a while.
    pub fn end(&mut self) {
        self.watchlist.remove(self.rails.manager.fd());
        self.watchlist.remove(self.timer.raw());
        self.rails.stop_listening();
        self.lanes.clear();
        self.ended_accesses.clear();
        self.retired.clear();
        self.owes_writes = false;
        for rail in self.rails.iter_mut() {
            rail.unwatch(&self.watchlist);
            rail.by_pair.clear();
            rail.queues = None;
        }
    }
}
