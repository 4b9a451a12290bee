//! Making a further carrier for a lane that is open.
//!
//! A **joiner** is a lane that the engine never hears of. Its caller names the lane and the route,
//! and the two sides shake hands with the lane's key in place of the job secret.

use super::{JOIN, Lane, Link, lane_id};
use crate::error::Error;
use crate::link::api::{Ending, Header, LaneError, Violation};
use crate::link::framing;
use crate::link::handshake::Role;
use crate::link::hello::{self, PREAMBLE_SIZE, Refusal};
use crate::link::resuming::Name;
use crate::link::verbs::detour::Detour;
use crate::link::verbs::session::Way;
use crate::link::verbs::{DETOUR, Outcome};
use crate::sys::clock::{self, SECOND};
use crate::sys::socket::Socket;

/// A joiner that is connected and idle would not notice that its other end has gone.
pub const JOINER_PATIENCE: u64 = 30 * SECOND;

#[derive(Clone, Copy)]
pub struct Join {
    pub lane: usize,
    pub route: usize,
    pub is_ours: bool,
    pub is_stripe: bool,
    /// Since when it has waited for the peer's program, rather than for the network.
    pub greeted_at: Option<u64>,
    pub is_proven: bool,
    /// The leader's word that it is the one.
    pub resume: Option<Header>,
}

impl Join {
    fn new(lane: usize, route: usize, is_ours: bool, is_stripe: bool) -> Self {
        Self { lane, route, is_ours, is_stripe, greeted_at: None, is_proven: false, resume: None }
    }
}

/// What starts the request of a joiner, in place of a hello's preamble.
pub fn strip_mark(request: &[u8]) -> Option<&[u8]> {
    request.strip_prefix(&Refusal::Rejoin.encode()[..PREAMBLE_SIZE])
}

impl Link {
    /// Only the two sides know the name, so a stranger is given no queue pair.
    pub fn request_to_join(&self, join: Join) -> Vec<u8> {
        let session = self.lanes[join.lane].session.as_ref();
        let (name, leads) = session.map(|it| (it.name, it.leads)).unwrap_or_default();
        [
            &Refusal::Rejoin.encode()[..PREAMBLE_SIZE],
            &name,
            &[join.route as u8, join.is_stripe.into(), leads.into()],
        ]
        .concat()
    }

    pub(super) fn call_by(
        &mut self,
        index: usize,
        route: usize,
        way: Way,
        is_stripe: bool,
    ) -> Outcome<()> {
        let join = Join::new(index, route, true, is_stripe);
        let joiner = match way {
            Way::Card(rail, to) => self.attempt_once(rail, to)?,
            Way::Tcp(to) => {
                let opening = Refusal::Rejoin.encode_for(self.session(index).shard);
                let dial = self.dial.as_ref().expect("a route by tcp has it");
                let mut detour = self.new_detour(dial(to)?, &opening)?;
                let prefix = framing::encode(&Header { kind: JOIN, ..Header::default() }, 0);
                detour.append([&prefix[..], &self.request_to_join(join)].concat());
                self.lanes.insert(Lane { detour: Some(detour), ..Lane::default() })
            }
        };
        self.attach(joiner, join);
        if let Way::Tcp(_) = way
            && let Err(fault) = self.start_handshake(joiner, Role::Caller)
        {
            self.fail(joiner, fault);
        }
        Ok(())
    }

    /// For the lane that is added next.
    fn new_detour(&mut self, socket: Socket, opening: &[u8]) -> Outcome<Box<Detour>> {
        let token = lane_id(self.lanes.vacant_key()).token(DETOUR);
        let detour = Detour::new(socket, opening, &self.watchlist, token);
        self.has_detours = true;
        detour.map(Box::new).map_err(LaneError::connecting)
    }

    /// Takes a socket that has come to the endpoint's tcp port, and has asked for this link.
    pub fn take_socket(&mut self, socket: Socket) {
        // Its caller sees the hang-up, and tries again.
        if let Ok(detour) = self.new_detour(socket, &[]) {
            let (detour, caller_heard_at) = (Some(detour), Some(clock::now()));
            self.lanes.insert(Lane { detour, caller_heard_at, ..Lane::default() });
            self.has_new_callers = true;
        }
    }

    /// `rail` is where the request has come, unless that is by tcp.
    pub fn admit_joiner(
        &mut self,
        joiner: usize,
        rail: Option<usize>,
        request: &[u8],
    ) -> Outcome<()> {
        let find = |(name, rest): (&Name, &[u8])| {
            let [route, is_stripe, leads] = rest.first_chunk()?.map(usize::from);
            let is_it = |lane: &Lane| {
                lane.session.as_ref().is_some_and(|it| it.is_called_by(name, leads != 0))
            };
            let (index, lane) =
                self.lanes.iter().find(|(_, it)| is_it(it) && it.fault.is_none())?;
            let by = match lane.session.as_ref()?.routes.get(route)?.way {
                Way::Card(rail, _) => Some(rail),
                Way::Tcp(_) => None,
            };
            // Of two calls for a stripe that cross, the leader's stands.
            let own = lane.stripe.and_then(|stripe| self.lanes[stripe].joins);
            let is_calling = own.is_some_and(|it| it.is_ours && !it.is_proven);
            if is_stripe != 0 && is_calling && lane.session.as_ref()?.leads {
                return None;
            }
            let is_right = by == rail && (is_stripe == 0 || rail == Some(1));
            is_right.then_some(Join::new(index, route, false, is_stripe != 0))
        };
        let join = request.split_first_chunk().and_then(find).ok_or_else(hello::unknown_lane)?;
        self.attach(joiner, join);
        Ok(())
    }

    /// The first frame on a socket.
    pub(super) fn on_join(&mut self, joiner: usize, payload: &[u8]) -> Outcome<()> {
        let lane = &self.lanes[joiner];
        let request = strip_mark(payload).filter(|_| lane.detour.is_some() && lane.joins.is_none());
        let request = request.ok_or(Violation("a request that is out of place"))?;
        if self.admit_joiner(joiner, None, request).is_ok() {
            return self.start_handshake(joiner, Role::Answerer);
        }
        // Hanging up could overtake the reason, so that is left to the caller.
        self.lanes[joiner].unsent_hello = Refusal::Unknown.encode().into();
        self.set_to_work(joiner);
        Ok(())
    }

    fn attach(&mut self, joiner: usize, join: Join) {
        self.lanes[joiner].joins = Some(join);
        if join.is_stripe {
            self.session(join.lane).has_lost_stripe &= join.is_ours;
            self.dismiss_stripe(join.lane);
            self.lanes[join.lane].stripe = Some(joiner);
        } else {
            self.lanes[join.lane].joiners.push(joiner);
        }
    }

    /// Has a joiner's lane forget it.
    pub fn detach(&mut self, joiner: usize) -> Option<Join> {
        let join = self.lanes[joiner].joins.take()?;
        self.lanes[join.lane].joiners.retain(|&other| other != joiner);
        self.lanes[join.lane].stripe.take_if(|stripe| *stripe == joiner);
        self.lanes[joiner].attempt = None;
        Some(join)
    }

    pub(super) fn dismiss(&mut self, joiner: usize) {
        self.fail(joiner, LaneError::hang_up(false));
        self.detach(joiner);
        // With no lane to join, the rest of its handshake would open it as one of its own.
        let lane = &mut self.lanes[joiner];
        (lane.fault, lane.is_ignored) = (Some(LaneError::hang_up(false)), true);
    }

    pub(super) fn dismiss_joiners(&mut self, index: usize) {
        self.lanes[index].joiners.clone().into_iter().for_each(|joiner| self.dismiss(joiner));
    }

    pub(super) fn note_failed_call(&mut self, index: usize, route: usize, fault: &LaneError) {
        // Whatever else listens there now is not the peer either.
        let is_refusal = [Error::PROTO, Error::KEYREJECTED].contains(&fault.error)
            || (fault.error == Error::CONNREFUSED && fault.ending == Ending::Unreached)
            || fault.cause == hello::unknown_lane().cause;
        if let Some(session) = &mut self.lanes[index].session {
            session.note_failed_call(route, is_refusal, clock::now());
            self.look_again_in(0);
        }
    }
}
