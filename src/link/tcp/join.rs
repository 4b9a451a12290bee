//! Adding a socket to a lane: as a rail, or to resume on.
//!
//! Either side may call. Its hello names the lane, and the usual handshake follows with the lane's
//! key as the secret. A prefix of the kind `JOINED` then says that the socket is in use.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::session::Session;
use super::wire::Wire;
use super::{JOINER, Tcp, WARM_TICKS, lane_id, linger, sockets};
use crate::error::Error;
use crate::link::Outcome;
use crate::link::api::{Header, LaneError, Sink, Violation};
use crate::link::framing::{self, PREFIX_SIZE};
use crate::link::handshake::{Handshake, Role};
use crate::link::hello::{Hello, JOIN, Refusal, calling};
use crate::link::listener;
use crate::link::resuming::Name;
use crate::sys::{random, rlimit};

/// `id` is the epoch, and `data` how many of the lane's bytes its sender has.
const JOINED: u8 = Header::RESERVED + 3;
/// For which a joiner's other host may be silent. Its process may take any time.
const TIME_LIMIT_SECONDS: usize = 3;
/// Callers for one lane that have yet to finish.
const MOST_CALLERS: usize = 160;

/// The `whereabouts` of a joiner's hello.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Ticket {
    name: Name,
    epoch: U32,
    leads: u8,
    rail: u8,
    unused: [u8; 10],
}

pub struct Joiner {
    pub wire: Arc<Wire>,
    pub lane: usize,
    /// The number of the rail, or 0 to resume.
    pub rail: u8,
    /// The route that we called by. None if the peer called.
    pub route: Option<usize>,
    /// The caller's.
    epoch: u32,
    /// We lead, and have given up the lane's other sockets for it.
    pub is_chosen: bool,
    heard: Vec<u8>,
}

pub fn joined(epoch: u32, position: u64) -> [u8; PREFIX_SIZE] {
    framing::encode(&Header { kind: JOINED, id: epoch, data: position, ..Header::default() }, 0)
}

fn too_late() -> LaneError {
    LaneError::new(Error::CONNABORTED, "the connection has been resumed meanwhile")
}

impl Joiner {
    /// Returns whether the handshake is done.
    fn shake_hands(&self) -> Outcome<bool> {
        let mut outbox = self.wire.lock();
        outbox.flush();
        outbox.read_hellos()?;
        outbox.flush();
        self.wire.watch_output(outbox.unsent() > 0);
        outbox.fault.clone().map_or(Ok(outbox.handshake.peer().is_some()), Err)
    }

    /// The peer's `JOINED`, and nothing beyond it.
    fn hear(&mut self) -> Outcome<Option<Header>> {
        let mut bytes = [0; PREFIX_SIZE];
        match self.wire.socket.receive(&mut bytes[self.heard.len()..]) {
            Ok(len @ 1..) => self.heard.extend(&bytes[self.heard.len()..][..len]),
            Err(Error::AGAIN) => {}
            ended => return Err(LaneError::connecting(ended.err().unwrap_or(Error::CONNRESET))),
        }
        match self.heard.first_chunk().map(framing::decode) {
            Some((header, _)) if header.kind != JOINED => {
                Err(Violation("a frame before its time").into())
            }
            heard => Ok(heard.map(|(header, _)| header)),
        }
    }
}

impl Tcp {
    pub(super) fn session(&mut self, index: usize) -> Option<&mut Session> {
        self.lanes.get_mut(index)?.session.as_deref_mut()
    }

    fn join_handshake(
        &self,
        role: Role,
        session: &Session,
        rail: u8,
    ) -> Outcome<(Handshake, Vec<u8>)> {
        let (name, epoch, leads) = (session.name, session.epoch.into(), session.leads.into());
        let whereabouts = transmute!(Ticket { name, epoch, leads, rail, unused: [0; 10] });
        let nonce = random::bytes().map_err(LaneError::connecting)?;
        let called = if role == Role::Caller { session.shard } else { self.identity.shard() };
        let hello =
            Hello { nonce, whereabouts, ..Hello::new(&self.identity, JOIN | calling(called)) };
        Ok(Handshake::start(role, hello, &Some(session.key.clone())))
    }

    /// Calls the peer by one of its routes. A failure that shows at once counts as a later one does.
    pub(super) fn dial(&mut self, lane: usize, route: usize, own: SocketAddr, rail: u8) {
        self.warm_ticks = WARM_TICKS;
        if let Err(fault) = self.try_dial(lane, route, own, rail) {
            self.note_failed_call(lane, route, rail, &fault);
        }
    }

    fn try_dial(&mut self, lane: usize, route: usize, own: SocketAddr, rail: u8) -> Outcome<()> {
        let session = self.lanes[lane].session.as_deref().ok_or_else(too_late)?;
        let socket = sockets::call(own, session.routes[route].to)?;
        // A rail must not take the descriptor that another peer is going to need.
        if rail != 0 && !rlimit::is_in_lower_half(socket.raw()) {
            return Err(LaneError::connecting(Error::MFILE));
        }
        sockets::set_time_limit(&socket, TIME_LIMIT_SECONDS).map_err(LaneError::connecting)?;
        let started = self.join_handshake(Role::Caller, session, rail)?;
        let token = lane_id(self.joiners.vacant_key()).token(JOINER);
        let wire =
            Wire::new(socket, started, &self.watchlist, token).map_err(LaneError::connecting)?;
        let (wire, route, epoch) = (Arc::new(wire), Some(route), session.epoch);
        wire.watch_output(true);
        linger::deliver_at_exit(&wire, self.patience);
        self.joiners.insert(Joiner {
            wire,
            lane,
            rail,
            route,
            epoch,
            is_chosen: false,
            heard: vec![],
        });
        Ok(())
    }

    fn lane_of(&self, ticket: &Ticket) -> Option<usize> {
        let is_it = |it: &Session| it.name == ticket.name && it.leads != (ticket.leads != 0);
        let mut lanes = self.lanes.iter();
        lanes.find(|(_, lane)| lane.session.as_deref().is_some_and(is_it)).map(|(index, _)| index)
    }

    /// Turns a caller that was taken for a new lane into a joiner.
    #[cold]
    pub(super) fn admit_joiner(&mut self, index: usize, hello: &Hello, sink: &mut impl Sink) {
        let (wire, ticket) = (self.take_out(index).wire, transmute!(hello.whereabouts));
        if self.lane_of(&ticket).is_none() {
            // The answer that opens its lane may be unread.
            let unopened = self.lanes.iter().filter(|(_, lane)| lane.known && !lane.open);
            for index in unopened.map(|(index, _)| index).collect::<Vec<_>>() {
                self.serve(index, false, sink);
            }
        }
        match self.enlist(wire.clone(), hello, &ticket) {
            Ok(key) => self.serve_joiner(key, sink),
            Err(refusal) => {
                self.watchlist.remove(wire.socket.raw());
                listener::refuse(&wire.socket, refusal);
            }
        }
    }

    fn enlist(
        &mut self,
        wire: Arc<Wire>,
        hello: &Hello,
        ticket: &Ticket,
    ) -> Result<usize, Refusal> {
        let (lane, rail) = (self.lane_of(ticket).ok_or(Refusal::Unknown)?, ticket.rail);
        let session = self.lanes[lane].session.as_deref().filter(|it| it.can_resume || rail != 0);
        let started = self.join_handshake(Role::Answerer, session.ok_or(Refusal::Unknown)?, rail);
        let callers = self.joiners.iter().filter(|(_, it)| it.lane == lane).count();
        if callers >= MOST_CALLERS || (rail != 0 && !rlimit::is_in_lower_half(wire.socket.raw())) {
            return Err(Refusal::Resources);
        }
        sockets::set_time_limit(&wire.socket, TIME_LIMIT_SECONDS).or(Err(Refusal::Resources))?;
        started
            .and_then(|(handshake, _)| wire.lock().restart(handshake, &hello.encode()))
            .map_err(|fault| Refusal::of(&fault))?;
        wire.rename(lane_id(self.joiners.vacant_key()).token(JOINER));
        let (route, epoch, is_chosen) = (None, ticket.epoch.get(), false);
        Ok(self.joiners.insert(Joiner { wire, lane, rail, route, epoch, is_chosen, heard: vec![] }))
    }

    #[cold]
    pub(super) fn serve_joiner(&mut self, key: usize, sink: &mut impl Sink) {
        if !self.joiners.contains(key) {
            return;
        }
        self.warm_ticks = WARM_TICKS;
        if let Err(fault) = self.advance_joiner(key, sink) {
            let Joiner { wire, lane, route, rail, .. } = self.joiners.remove(key);
            wire.retire();
            route.into_iter().for_each(|route| self.note_failed_call(lane, route, rail, &fault));
            self.tend_outage(lane, sink);
        }
    }

    /// It fails only while the joiner is still listed.
    fn advance_joiner(&mut self, key: usize, sink: &mut impl Sink) -> Outcome<()> {
        let joiner = &mut self.joiners[key];
        if !joiner.shake_hands()? {
            return Ok(());
        }
        let session = self.lanes[joiner.lane].session.as_deref_mut().ok_or_else(too_late)?;
        joiner.route.into_iter().for_each(|route| session.routes[route].note_success());
        let is_current = joiner.epoch == session.epoch;
        if joiner.rail != 0 {
            is_current.then_some(()).ok_or_else(too_late)?;
            if joiner.route.is_none() || joiner.hear()?.is_some() {
                let joiner = self.settle(key)?;
                self.add_rail(joiner);
            }
        } else if session.leads && !joiner.is_chosen {
            (is_current && session.can_resume).then_some(()).ok_or_else(too_late)?;
            (session.epoch, joiner.is_chosen) = (session.epoch + 1, true);
            let (wire, lane, epoch) = (joiner.wire.clone(), joiner.lane, session.epoch);
            let position = self.leave_sockets(lane, &wire);
            wire.lock().greet(&joined(epoch, position));
            self.joiners[key].shake_hands()?;
        } else if let Some(header) = joiner.hear()? {
            let is_due =
                if session.leads { header.id == session.epoch } else { header.id > session.epoch };
            (is_due && session.can_resume).then_some(()).ok_or_else(too_late)?;
            let joiner = self.settle(key)?;
            self.resume_on(joiner, &header, sink);
        }
        Ok(())
    }

    /// Gives its socket the options of a lane's, and takes it off the list.
    fn settle(&mut self, key: usize) -> Outcome<Joiner> {
        let socket = &self.joiners[key].wire.socket;
        sockets::set_time_limit(socket, 0)
            .and_then(|()| sockets::tune(socket, self.keepalive_seconds))
            .map_err(LaneError::connecting)?;
        Ok(self.joiners.remove(key))
    }

    pub(super) fn dismiss_joiners(&mut self, is_dismissed: impl Fn(&Joiner) -> bool) {
        self.joiners.retain(|_, joiner| {
            let leaves = is_dismissed(joiner);
            if leaves {
                joiner.wire.retire();
            }
            !leaves
        });
    }
}
