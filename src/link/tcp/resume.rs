//! Going on after a break: a reset, or a route that has stopped answering.
//!
//! Whoever notices calls the peer by every route. The side that leads takes the first socket that
//! joins, and gives up all others. Each side then says how many bytes it has, and gets the rest again.
//! A peer that has died refuses the call, and one that has restarted does not know the lane.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::join::{Joiner, joined};
use super::lane::{Input, Lane};
use super::session::Route;
use super::wire::Wire;
use super::{LANE, Tcp, lane_id};
use crate::config::log::{Core, log};
use crate::error::Error;
use crate::link::api::{Ending, Header, LaneError, Sink, Urgency};
use crate::link::contract::Link;
use crate::link::resuming::{self, BRIEF_PATIENCE, PATIENCE};
use crate::sys::clock::{self, SECOND};

/// After a refusal, for which the other routes may still show that it came from a firewall.
const GRACE: u64 = SECOND / 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// A socket's bytes go unanswered. It may yet recover.
    Stall,
    /// A rail has ended, or this host has ended a socket.
    Cut,
    Reset,
    /// The kernel has given the main socket up, so only another route can help.
    Timeout,
}

pub struct Outage {
    pub cause: Cause,
    fault: LaneError,
    since: u64,
    rounds: u32,
    /// None while the calls of a round are under way.
    next_round: Option<u64>,
    pub refused_at: Option<u64>,
}

impl Cause {
    fn of(error: Error) -> Self {
        match error {
            Error::CONNRESET => Self::Reset,
            Error::CONNABORTED => Self::Cut,
            _ => Self::Timeout,
        }
    }
}

impl Lane {
    /// Whether no more can be expected on its main socket.
    pub fn has_ended(&self) -> bool {
        self.is_suspended || self.wire.socket.has_hung_up()
    }
}

impl Tcp {
    /// The calls start at the next `tend_outages`.
    pub(super) fn begin_outage(&mut self, index: usize, cause: Cause, fault: LaneError) {
        let Some(session) = self.lanes[index].session.as_deref_mut() else { return };
        if session.outage.as_ref().is_some_and(|outage| outage.cause >= cause) {
            return;
        }
        if session.outage.is_none() {
            self.broken.push(index);
        }
        let (since, refused_at) = (clock::now(), None);
        session.outage =
            Some(Outage { cause, fault, since, rounds: 0, next_round: Some(since), refused_at });
        self.next_round.set(Duration::ZERO);
    }

    pub(super) fn end_outage(&mut self, index: usize) -> Option<Outage> {
        self.broken.retain(|&broken| broken != index);
        self.dismiss_joiners(|it| it.lane == index && it.rail == 0);
        self.lanes.get(index)?.wire.lock().is_stuck = false;
        self.session(index)?.outage.take()
    }

    /// Reading has come to a break.
    #[cold]
    pub(super) fn suspend(
        &mut self,
        index: usize,
        fault: LaneError,
        error: Error,
        sink: &mut impl Sink,
    ) {
        let cause =
            if self.lanes[index].parser.rail() == 0 { Cause::of(error) } else { Cause::Cut };
        self.stop_reading(index);
        self.lanes[index].wire.lock().stop(fault.clone());
        self.begin_outage(index, cause, fault);
        self.tend_outage(index, sink);
    }

    /// The main socket has hung up ahead of the reading. Returns whether that may be a break.
    #[cold]
    pub(super) fn note_hang_up(&mut self, index: usize) -> bool {
        let lane = &self.lanes[index];
        let mut outbox = lane.wire.lock();
        let Some(error) = lane.can_resume().then(|| outbox.find_break()).flatten() else {
            return false;
        };
        let fault = outbox.fault.clone().unwrap_or_else(|| outbox.explain(error));
        outbox.is_stuck = true;
        drop(outbox);
        self.begin_outage(index, Cause::of(error), fault);
        true
    }

    fn stop_reading(&mut self, index: usize) {
        self.forget_streak(index);
        let lane = &mut self.lanes[index];
        (lane.is_suspended, lane.wire.lock().is_stuck) = (true, true);
        self.watchlist.remove(lane.wire.socket.raw());
        lane.rails.unwatch(&self.watchlist);
    }

    pub(super) fn note_failed_call(
        &mut self,
        index: usize,
        route: usize,
        rail: u8,
        fault: &LaneError,
    ) {
        let Some(session) = self.session(index) else { return };
        session.routes[route].note_failure();
        let counts =
            session.routes[route].is_trusted || session.routes.iter().all(|it| !it.is_trusted);
        // A peer that lives may refuse a rail, for want of descriptors.
        if let Some(outage) = session.outage.as_mut().filter(|_| rail == 0) {
            // Whatever else listens there now is not the peer either.
            let refusals = [Error::CONNREFUSED, Error::PROTO, Error::KEYREJECTED];
            if counts && refusals.contains(&fault.error) {
                outage.refused_at.get_or_insert(clock::now());
            }
            // It did listen after the reset, so it is the network that has failed since.
            if outage.cause == Cause::Reset
                && fault.error == Error::TIMEDOUT
                && fault.ending == Ending::Broken
            {
                outage.cause = Cause::Cut;
            }
        }
    }

    pub(super) fn tend_outages(&mut self, sink: &mut impl Sink) {
        self.broken.clone().into_iter().for_each(|index| self.tend_outage(index, sink));
    }

    /// Starts a round of calls, or sees what the last has shown.
    pub(super) fn tend_outage(&mut self, index: usize, sink: &mut impl Sink) {
        if !self.broken.contains(&index) {
            return;
        }
        let mut calls =
            self.joiners.iter().map(|(_, it)| it).filter(|it| it.lane == index && it.rail == 0);
        let is_answered = calls.clone().any(|it| it.wire.lock().handshake.peer().is_some());
        let is_calling = calls.any(|it| it.route.is_some() || it.is_chosen);
        let (lane, now) = (&mut self.lanes[index], clock::now());
        let is_ended_by_peer = !lane.is_rewound
            && lane.wire.socket.has_hung_up()
            && lane.wire.lock().broken_by != Some(Error::CONNABORTED);
        // A peer that is closing refuses too, while its last bytes are still coming.
        let is_over = lane.has_ended() || lane.wire.socket.is_unanswered();
        let Some(session) = lane.session.as_deref_mut() else { return };
        let is_proven = session.routes.iter().any(|it| it.is_proven);
        let has_other = session.has_other_route();
        let Some(outage) = &mut session.outage else { return };
        if let Some(at) = outage.refused_at.filter(|_| is_over && !is_answered) {
            return match (at + GRACE).checked_sub(now).filter(|_| is_calling) {
                Some(left) => self.next_round.set(Duration::from_nanos(left)),
                None => self.give_up(index, sink),
            };
        }
        let patience = match outage.cause {
            Cause::Timeout if !has_other => return self.give_up(index, sink),
            Cause::Timeout => 0,
            _ if outage.refused_at.is_some() && session.can_resume => PATIENCE,
            Cause::Stall => u64::MAX,
            Cause::Reset => BRIEF_PATIENCE,
            Cause::Cut if is_ended_by_peer || !session.can_resume => BRIEF_PATIENCE,
            Cause::Cut if self.keepalive_seconds == 0 => PATIENCE,
            Cause::Cut => SECOND.saturating_mul(self.keepalive_seconds as u64),
        };
        match outage.next_round {
            _ if is_calling => {}
            Some(due) if due > now => self.next_round.set(Duration::from_nanos(due - now)),
            Some(_) => {
                (outage.next_round, outage.refused_at) = (None, None);
                // One that passes only small packets would answer as soon as any.
                let is_choosy =
                    outage.rounds == 0 && session.routes.iter().any(|it| !it.is_shunned());
                let is_called =
                    |route: &Route| session.can_resume && !(is_choosy && route.is_shunned());
                let routes = session.routes.iter().enumerate().filter(|(_, it)| is_called(it));
                for route in routes.map(|(place, _)| place).collect::<Vec<_>>() {
                    self.call_to_resume(index, route);
                }
                self.tend_outage(index, sink);
            }
            None if now - outage.since >= patience => self.give_up(index, sink),
            None => {
                // A peer that we cannot call may know nothing of a rail's end.
                if lane.is_suspended && !is_proven && !lane.wire.socket.has_hung_up() {
                    lane.wire.socket.reset();
                }
                let pause = resuming::pause_after(outage.rounds);
                (outage.next_round, outage.rounds) = (Some(now + pause), outage.rounds + 1);
                self.next_round.set(Duration::from_nanos(pause));
            }
        }
    }

    pub(super) fn call_to_resume(&mut self, index: usize, route: usize) {
        let Some(to) = self.session(index).map(|session| session.routes[route].to) else { return };
        self.dial(index, route, self.paths.source(to, &[]).unwrap_or(self.bound), 0);
    }

    /// Ends the lane as one that cannot be resumed: after delivering what has arrived.
    pub(super) fn give_up(&mut self, index: usize, sink: &mut impl Sink) {
        let Some(Outage { cause, fault, .. }) = self.end_outage(index) else { return };
        self.session(index).into_iter().for_each(|session| session.can_resume = false);
        let lane = &mut self.lanes[index];
        if lane.is_rewound {
            return self.remove(index, fault.lacking(u64::MAX), sink);
        }
        // The host of a peer that has gone goes on sending what its rails hold.
        if cause == Cause::Timeout || !lane.wire.socket.has_hung_up() {
            lane.rails.end_input();
        }
        lane.wire.lock().fail(fault.clone());
        if lane.input == Input::Stranded {
            return sink.hung_up(lane_id(index), &fault.lacking(u64::MAX));
        }
        if std::mem::take(&mut lane.is_suspended) {
            self.watch_again(index);
        }
        match self.lanes[index].settle_doubt(lane_id(index), sink) {
            Ok(()) => self.drain(index, sink),
            Err(stop) => self.stop(index, stop, sink),
        }
    }

    /// Gives up all of a lane's sockets for `chosen`. Returns how many of the peer's bytes we have.
    pub(super) fn leave_sockets(&mut self, index: usize, chosen: &Arc<Wire>) -> u64 {
        self.dismiss_joiners(|it| it.lane == index && !Arc::ptr_eq(&it.wire, chosen));
        // The peer has just shown that it lives, so whatever has been waited for starts anew.
        self.broken.retain(|&broken| broken != index);
        self.session(index).into_iter().for_each(|session| session.outage = None);
        self.begin_outage(index, Cause::Cut, LaneError::hang_up(false));
        self.stop_reading(index);
        let lane = &mut self.lanes[index];
        lane.wire.retire();
        lane.rails.retire();
        lane.rewind()
    }

    /// `header` is the peer's `JOINED`.
    pub(super) fn resume_on(&mut self, joiner: Joiner, header: &Header, sink: &mut impl Sink) {
        let Joiner { wire, lane: index, is_chosen, .. } = joiner;
        if !is_chosen {
            let position = self.leave_sockets(index, &wire);
            wire.lock().greet(&joined(header.id, position));
        }
        self.end_outage(index);
        let (lane, id) = (&mut self.lanes[index], lane_id(index));
        let mut replay = std::mem::take(&mut lane.wire.lock().replay);
        let reread = |piece: &Header, offset, to: &mut [u8]| sink.reread(id, piece, offset, to);
        let Some(missed) = replay.since(header.data, reread) else {
            wire.retire();
            return self.remove(index, resuming::no_longer_kept(), sink);
        };
        if let Ok(to) = wire.socket.peer_address() {
            log!(
                Warn,
                Core,
                EpCtrl,
                "resumed a connection by {}, and sends {} bytes again",
                to.ip(),
                missed.len()
            );
            lane.session
                .iter_mut()
                .for_each(|it| it.main = it.main.map(|_| to.ip().to_canonical()));
        }
        lane.session.iter_mut().for_each(|it| (it.epoch, it.next_look) = (header.id, 0));
        wire.lock().take_over(replay, missed);
        wire.rename(id.token(LANE));
        if lane.input != Input::Flowing {
            lane.input = Input::Paused;
            wire.watch_input(false);
        }
        (lane.wire, lane.is_suspended, lane.is_rewound) = (wire, false, false);
        lane.unanswered = lane.unanswered.map(|_| 0);
        // What the engine has been holding back can leave now, and it may be asleep.
        lane.wire.watch_output(true);
        self.flush(index, Urgency::Now);
    }
}
