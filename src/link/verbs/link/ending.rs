//! How lanes end, and the link with them.
//!
//! A lane fails in `fail`, from anywhere, and the engine hears of it only in `remove_failed`.

use super::{Lane, Link, Native, lane_id};
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Header, Identity, LaneError, Sink};
use crate::link::framing::GOODBYE;
use crate::link::verbs::card::Side;
use crate::link::verbs::connect::Attempt;
use crate::link::verbs::sender::Sender;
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
            lane.sender.as_mut().map(Sender::halt);
            lane.native.as_deref_mut().map(Native::halt);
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
        let lane = &mut self.lanes[index];
        if let Some(mut sender) = lane.sender.take() {
            if lane.fault.is_none() {
                sender.halt();
            }
            self.by_pair.remove(&sender.pair.number());
            self.retired.push_back((sender, clock::now() + RETIREMENT));
        }
        if let Some(queues) = self.queues.as_mut().filter(|_| lane.window > 0) {
            queues.shares.close(lane.window);
        }
        *lane = Lane { attempt: lane.attempt.take(), ..Lane::default() };
        self.busy.retain(|&busy| busy != index);
        self.look_again_in(RETIREMENT);
    }

    #[cold]
    pub(super) fn remove_failed(&mut self, sink: &mut impl Sink) {
        // Only these are sure to have no frame left once the queue has been emptied.
        let failed = std::mem::take(&mut self.failed);
        self.receive(true, sink);
        // A peer may close as soon as it sees a write.
        self.reap_sends();
        self.report_accesses(sink);
        for index in failed {
            let lane = &mut self.lanes[index];
            let (fault, was_open) = (lane.fault.clone(), lane.is_open);
            let held = std::mem::take(&mut lane.held);
            let fault =
                fault.expect("a failed channel has its fault").lacking(lane.frames_not_taken());
            self.ended_jobs.retain(|job| job.0 != index);
            self.disconnect(index);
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
        self.receive(true, sink);
        let lane = &mut self.lanes[index];
        lane.is_ignored = true;
        lane.held.clear();
        self.fail(index, fault);
        self.remove_failed(sink);
    }

    pub(super) fn destroy_retired(&mut self, now: u64) {
        // Their room in the completion queue is free only once their entries have been taken.
        self.reap_sends();
        while let Some(&(_, due)) = self.retired.front()
            && (due <= now || self.retired.len() > MOST_RETIRED)
            && let Some(((sender, _), queues)) = self.retired.pop_front().zip(self.queues.as_mut())
        {
            // Some drivers wipe a destroyed pair's entries, whose buffers would never go back.
            while queues.card.poll(Side::Receive, &mut self.received) {}
            // A new pair may get its number.
            let own = self.received.iter_mut().filter(|it| it.pair == sender.pair.number());
            own.for_each(|completion| completion.pair = NO_PAIR);
            sender.destroy(queues);
        }
        self.work_on_busy();
    }

    /// One round of closing: says goodbye on those of `silent` that have room, and drops what
    /// comes, so that a peer which is closing too can finish. Returns the lanes still owed.
    pub fn part(&mut self, silent: &mut Vec<usize>) -> usize {
        self.take_frames(true, |_, _, _, _| {});
        silent.retain(|&index| {
            // A goodbye would overtake them, and end their pair.
            if self.lanes[index].has_accesses() {
                return !self.has_failed(index);
            }
            self.send_tally(index, true);
            let goodbye = Header { kind: GOODBYE, ..Header::default() };
            self.write(index, &goodbye, 0, |_| Ok(())) != Ok(true) && !self.has_failed(index)
        });
        self.count_undelivered().max(silent.len())
    }

    /// Stops listening and posting pieces, and returns the lanes that are owed a goodbye.
    pub fn begin_closing(&mut self) -> Vec<usize> {
        self.listener.stop();
        self.busy.clear();
        let initiators =
            self.lanes.iter_mut().filter_map(|(_, it)| it.native.as_mut()?.initiator());
        initiators.for_each(|initiator| initiator.drop_unposted());
        self.lanes.iter().filter(|(_, it)| it.is_open).map(|(index, _)| index).collect()
    }

    /// Takes all memory from the card now: a lease or the exit handler may keep the link a while.
    pub fn end(&mut self) {
        let events = self.queues.as_ref().map(|queues| queues.card.event_fd());
        let device_events = self.device_events.take();
        let events = events.into_iter().chain(device_events.as_ref().map(|fd| fd.raw()));
        for fd in [self.listener.manager.fd(), self.timer.raw()].into_iter().chain(events) {
            self.watchlist.remove(fd);
        }
        self.lanes.clear();
        self.ended_accesses.clear();
        self.by_pair.clear();
        self.retired.clear();
        self.queues = None;
    }
}
