//! Going on after a break, on the same card, another card or tcp.
//!
//! Whoever notices halts its carrier and calls by every route. The side that leads takes the first
//! joiner that is proven, and says in `RESUME` how many frames it has. The other answers likewise, and
//! both send the rest again. A peer that has died refuses the call, and one that has restarted does
//! not know the lane.
//!
//! Neither side hangs up on a carrier while the other may still count on it. So a hang-up means that
//! the peer has gone, or that its device has.

use super::joining::JOINER_PATIENCE;
use super::{Lane, Link, RESUME, is_counted, lane_id};
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Header, LaneError, Sink, Violation, copy_of};
use crate::link::framing;
use crate::link::handshake::{Handshake, Role};
use crate::link::resuming::{self, PATIENCE};
use crate::link::verbs::connect::HEARD_AFTER;
use crate::link::verbs::rails::NOBODY;
use crate::link::verbs::session::{self, Session, Way};
use crate::link::verbs::{DETOUR, Outcome};
use crate::provider::Provider;
use crate::sys::clock;

/// The flag of a `RESUME` whose `tag` is the next packet that its sender's card expected of our accesses.
const HAS_PACKET: u8 = 1;

impl Link {
    /// What follows our hello. Empty if lanes are not to be resumed.
    pub fn offer(&self) -> Vec<u8> {
        let cards = self.rails.iter().map(|rail| rail.address);
        if self.can_resume { session::offer(cards, self.dial.is_some()) } else { Vec::new() }
    }

    /// Whether a lane may have somewhere else to go, so that a dead path is worth noticing early.
    pub fn has_other_routes(&self) -> bool {
        self.can_resume && (self.rails.len() > 1 || self.dial.is_some())
    }

    pub fn start_session(&self, handshake: &Handshake, offer: &[u8]) -> Option<Box<Session>> {
        let own: Vec<_> = self.rails.iter().map(|rail| rail.address).collect();
        let tcp = handshake.peer()?.address.clone().in_scope_of(self.identity.address.ip()?).ip();
        let ways = session::ways(&own, offer, tcp.filter(|_| self.dial.is_some()));
        let (ways, leads) = (ways.filter(|_| self.can_resume)?, handshake.role() == Role::Caller);
        Some(Box::new(Session::new(handshake.key()?, handshake.peer()?, leads, ways)))
    }

    /// A lane's carrier has failed. That is the lane's end, unless it can be resumed.
    #[cold]
    pub fn note_break(&mut self, index: usize, fault: LaneError) {
        let lane = &mut self.lanes[index];
        let Some(session) = lane.session.as_mut().filter(|_| fault.error != Error::PROTO) else {
            return self.fail(index, fault);
        };
        if !lane.is_halted && lane.fault.is_none() {
            log!(Info, Provider::Verbs, EpCtrl, "a connection broke: {}", fault.cause);
            session.note_break(fault, clock::now());
            self.halt(index);
            self.look_again_in(0);
        }
    }

    /// The peer's host has ended a lane's carrier.
    pub fn note_hang_up(&mut self, index: usize) {
        let (fault, session) = (LaneError::hang_up(false), self.lanes[index].session.as_deref());
        // It may have given up a joiner that we have chosen, and never heard of the choice.
        if !self.lanes[index].former.is_empty() {
            return self.note_break(index, fault);
        }
        if self.is_closing || session.is_none_or(|it| it.routes.len() == 1) {
            return self.fail(index, fault);
        }
        self.note_break(index, fault);
        self.lanes[index].session.iter_mut().for_each(|session| session.note_hang_up());
    }

    /// Stops all that a lane's cards are doing. The engine streams what their jobs have left.
    pub(super) fn halt(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        (lane.is_paused, lane.unsent_resume) = (true, None);
        if !std::mem::replace(&mut lane.is_halted, true) {
            lane.sender.iter().for_each(|sender| sender.pair.halt());
            lane.detour.iter_mut().for_each(|detour| detour.halt());
            lane.native.iter_mut().for_each(|native| native.halt());
            if let Some(join) = lane.joins.filter(|join| join.is_stripe) {
                self.lanes[join.lane].jobs.lose_stripe();
            }
            self.dismiss_stripe(index);
            let ended = self.lanes[index].jobs.interrupt();
            self.ended_jobs.extend(ended.map(|(ticket, error)| (index, ticket, Err(error))));
        }
    }

    /// Makes the calls that are due, and gives up the lanes that have waited long enough.
    pub(super) fn tend_sessions(&mut self, now: u64) {
        let is_restless = |lane: &Lane| {
            lane.session.as_ref().is_some_and(|it| it.is_restless()) || !lane.joiners.is_empty()
        };
        let restless = self.lanes.iter().filter(|(_, it)| is_restless(it) && it.fault.is_none());
        for index in restless.map(|(index, _)| index).collect::<Vec<_>>() {
            if let Err(fault) = self.tend_session(index, now) {
                self.fail(index, fault);
            }
        }
    }

    pub fn session(&mut self, index: usize) -> &mut Session {
        self.lanes[index].session.as_mut().expect("only a lane that has one is resumed")
    }

    fn tend_session(&mut self, index: usize, now: u64) -> Outcome<()> {
        for joiner in self.lanes[index].joiners.clone() {
            self.review_joiner(joiner, now);
        }
        let ways: Vec<_> = self.session(index).routes.iter().map(|route| route.way).collect();
        let fault_of = |link: &Self, way| match way {
            Way::Card(rail, _) => link.rails[rail].fault.clone(),
            Way::Tcp(_) => None,
        };
        if ways.iter().all(|&way| fault_of(self, way).is_some()) {
            return fault_of(self, ways[0]).map_or(Ok(()), Err);
        }
        for (route, way) in ways.into_iter().enumerate() {
            let mut joins = self.lanes[index].joiners.iter().filter_map(|&it| self.lanes[it].joins);
            if joins.any(|it| it.is_ours && it.route == route) || fault_of(self, way).is_some() {
                continue;
            }
            match self.session(index).due(route) {
                Some(due) if due > now => self.look_again_in(due - now),
                Some(_) => (self.call_by(index, route, way, false))
                    .unwrap_or_else(|fault| self.note_failed_call(index, route, &fault)),
                None => {}
            }
        }
        let (is_calling, patience) =
            (!self.lanes[index].joiners.is_empty(), self.keepalive.unwrap_or(PATIENCE));
        let look = self.session(index).judge(is_calling, patience, now)?;
        look.or(is_calling.then_some(JOINER_PATIENCE)).inspect(|&it| self.look_again_in(it));
        Ok(())
    }

    fn review_joiner(&mut self, joiner: usize, now: u64) {
        let lane = &self.lanes[joiner];
        let Some(join) = lane.joins.filter(|_| lane.fault.is_none()) else { return };
        let asked_at = lane.sender.as_ref().and(lane.attempt.as_ref()).map(|it| it.asked_at);
        if asked_at.is_some_and(|at| now.saturating_sub(at) > HEARD_AFTER)
            || (join.is_ours && lane.detour.as_ref().is_some_and(|it| it.has_connected))
        {
            self.session(join.lane).note_listener();
        }
        if join.greeted_at.is_some_and(|at| now.saturating_sub(at) > JOINER_PATIENCE) {
            self.fail(joiner, LaneError::new(Error::TIMEDOUT, "it never finished its handshake"));
        }
    }

    /// Gives each lane the joiner that is ready for it.
    #[cold]
    pub(super) fn choose_carriers(&mut self, sink: &mut impl Sink) {
        let proven = self
            .lanes
            .iter()
            .filter(|(_, it)| it.joins.is_some_and(|it| it.is_proven && !it.is_stripe));
        for joiner in proven.map(|(index, _)| index).collect::<Vec<_>>() {
            let lane = &self.lanes[joiner];
            let Some(join) = lane.joins.filter(|_| lane.fault.is_none()) else { continue };
            let (session, now) = (self.session(join.lane), clock::now());
            session.note_life();
            if session.leads && !session.may_choose(now) {
                self.fail(joiner, LaneError::hang_up(false));
            } else if session.leads || join.resume.is_some() {
                session.note_break(LaneError::hang_up(false), now);
                self.halt(join.lane);
                // Its peer has let go of every frame that the old carrier has acknowledged.
                self.exhaust(join.lane, sink);
                self.reap_sends();
                self.report_accesses(sink);
                self.look_again_in(0);
                if !self.has_failed(join.lane) && !self.has_failed(joiner) {
                    let moved = self.move_lane(join.lane, joiner, join.route);
                    let go_on = |()| join.resume.map_or(Ok(()), |it| self.go_on(join.lane, &it));
                    if let Err(fault) = moved.and_then(go_on) {
                        self.fail(join.lane, fault);
                    }
                    self.set_to_work(join.lane);
                }
            }
        }
    }

    /// Replaces the halted carrier of a lane with that of a joiner.
    fn move_lane(&mut self, index: usize, joiner: usize, route: usize) -> Outcome<()> {
        self.detach(joiner);
        self.dismiss_joiners(index);
        self.busy.retain(|&busy| busy != joiner);
        let Lane { sender, mut detour, mut id, rail, unsent_hello, .. } = self.lanes.remove(joiner);
        let lane = &mut self.lanes[index];
        let mut frames = lane.sender.as_mut().map(|it| it.salvage()).unwrap_or_default();
        frames.extend(lane.detour.iter_mut().flat_map(|it| it.salvage()));
        let kind_of = |frame: &[u8]| frame.first_chunk().map(|it| framing::decode(it).0.kind);
        lane.replay.take_back(frames.into_iter().filter(|it| kind_of(it).is_some_and(is_counted)));
        lane.id.iter_mut().for_each(|id| id.set_owner(NOBODY));
        lane.former.push((lane.id.take(), lane.detour.take()));
        self.retire_sender(index);
        let lane = &mut self.lanes[index];
        if let Some(sender) = &sender {
            self.rails[rail].by_pair.insert(sender.pair.number(), index);
            self.rails[lane.rail].queues.iter_mut().for_each(|it| it.shares.close(lane.window));
            self.rails[rail].queues.iter_mut().for_each(|it| it.take_over_share(lane.window));
            lane.rail = rail;
        }
        id.iter_mut().for_each(|id| id.set_owner(index));
        detour.iter_mut().for_each(|it| it.rename(lane_id(index).token(DETOUR)));
        (lane.sender, lane.detour, lane.id, lane.unsent_hello) = (sender, detour, id, unsent_hello);
        let packet = lane.native.as_mut().and_then(|native| native.close_inbound());
        lane.is_halted = false;
        let session = self.session(index);
        session.route = route;
        if session.leads {
            session.note_choice(clock::now())?;
        }
        let id = session.epoch;
        let lane = &mut self.lanes[index];
        let (flags, tag) = packet.map_or((0, 0), |packet| (HAS_PACKET, packet.into()));
        let data = lane.replay.received;
        lane.unsent_resume = Some(Header { kind: RESUME, flags, id, tag, data, context: 0 });
        Ok(())
    }

    #[cold]
    pub(super) fn on_resume(&mut self, index: usize, header: &Header) -> Outcome<()> {
        let lane = &mut self.lanes[index];
        match (&mut lane.joins, &lane.session) {
            (Some(join), _) if join.is_proven => {
                (join.resume, self.has_proven_joiners) = (Some(*header), true);
                Ok(())
            }
            // It will be said again, if anybody is to hear it.
            _ if lane.is_halted => Ok(()),
            (_, Some(session)) if session.chosen_at.is_some() => {
                let theirs = Header { id: session.epoch, ..*header };
                self.go_on(index, &theirs)?;
                self.set_to_work(index);
                Ok(())
            }
            _ => Err(Violation("a resumption that is out of place").into()),
        }
    }

    /// `theirs` is the peer's `RESUME`.
    fn go_on(&mut self, index: usize, theirs: &Header) -> Outcome<()> {
        let lane = &mut self.lanes[index];
        let lacking = lane.replay.rewind(theirs.data).ok_or_else(resuming::no_longer_kept)?;
        lane.former.clear();
        self.dismiss_joiners(index);
        let session = self.session(index);
        session.epoch = theirs.id;
        if !session.note_resumption(theirs.data, lacking, clock::now()) {
            let cause = "its RDMA connection keeps breaking, and delivers nothing; check the MTU";
            return Err(LaneError::new(Error::TIMEDOUT, cause));
        }
        let by = match session.routes[session.route].way {
            Way::Card(rail, _) => &self.rails[rail].port.device,
            Way::Tcp(_) => "tcp",
        };
        let what = format_args!("resumed a connection by {by}, and sends {lacking} frames again");
        log!(Warn, Provider::Verbs, EpCtrl, "{what}");
        self.look_again_in(0);
        self.settle_accesses(index, (theirs.flags & HAS_PACKET != 0).then_some(theirs.tag as u32))
    }

    /// Sends what must come before any new frame, and returns whether some of it waits for room.
    #[cold]
    pub(super) fn catch_up(&mut self, index: usize) -> bool {
        if let Some(header) = self.lanes[index].unsent_resume {
            if self.write(index, &header, 0, |_| Ok(())) != Ok(true) {
                return !self.lanes[index].is_halted;
            }
            self.lanes[index].unsent_resume = None;
        }
        let lane = &mut self.lanes[index];
        if lane.is_halted || lane.session.as_ref().is_some_and(|it| it.is_broken()) {
            return false;
        }
        let (mut replay, rails) = (std::mem::take(&mut lane.replay), &mut self.rails);
        lane.is_paused = !replay.flush(|it| lane.carry(rails, it.len(), copy_of(it)) == Ok(true));
        lane.replay = replay;
        self.check_carrier(index);
        self.lanes[index].is_paused && !self.lanes[index].is_halted
    }
}
