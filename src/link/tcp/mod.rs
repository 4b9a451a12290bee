//! The tcp link: making connections, finding the ones with input, and ending them.

mod burst;
mod closing;
mod cm_listener;
mod cm_socket;
mod congestion;
mod contract;
mod direct_reads;
mod fallback;
mod flusher;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod health;
mod input;
mod join;
mod lane;
mod lender;
mod linger;
mod origin;
mod rails;
mod replay;
mod resume;
mod session;
mod shards;
mod sockets;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

pub use self::cm_listener::CmListener;
pub use self::cm_socket::{CmKind, CmMessage, CmSocket};
use self::direct_reads::DirectReads;
use self::join::Joiner;
use self::lane::{Input, Lane, SCRATCH_SIZE};
use self::linger::Patience;
use self::session::Paths;
use self::shards::Share;
pub use self::shards::SharedPort;
pub use self::sockets::connect_from;
use self::sockets::listen;
use self::wire::Wire;
use super::api::{Header, Identity, LaneError, LaneId, Shard, Sink, Urgency};
use super::caps::LinkKind;
use super::contract::{Connected, Link};
use super::deadlines::Deadline;
use super::handshake::{Handshake, Role, Secret};
use super::hello::{ENQUIRY, Hello, REJOIN, Refusal};
use super::listener::{self, ACCEPTS_PER_POLL, CALLER_PATIENCE, PATIENT_CALLERS};
use super::resuming::Dial;
use crate::config::log::{Core, log};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::sys::clock::{self, SECOND};
use crate::sys::poll;
use crate::sys::socket::Socket;
use crate::sys::watchlist::Watchlist;

/// Ticks after the last traffic for which sockets are looked at in every poll.
const WARM_TICKS: u8 = 3;
const HEALTH_PERIOD: Duration = Duration::from_secs(1);

/// The roles of its sockets.
const LISTENER: u8 = 0;
const LANE: u8 = 1;
const JOINER: u8 = 2;
const OUTBOUND_RAIL: u8 = 3;

pub struct Tcp {
    lanes: Slab<Lane>,
    warm_ticks: u8,
    polls: u64,
    /// The lane that had input last, and how many times in a row.
    latest: usize,
    streak: u32,
    unlisted: bool,
    reads: DirectReads,
    held: Vec<usize>,
    /// Lanes whose host may not have acknowledged everything.
    checked: Vec<usize>,
    next_check: Deadline,
    /// That check may find something to do, and so is worth a wake-up.
    is_check_urgent: bool,
    /// Sockets that are on their way to becoming part of a lane.
    joiners: Slab<Joiner>,
    /// Lanes that have an outage.
    broken: Vec<usize>,
    next_round: Deadline,
    paths: Paths,
    /// When the endpoint was last called, unless it has slept since.
    last_present: Option<u64>,
    absences: u32,
    /// Accepted lanes, oldest first, that had not finished the handshake when last seen.
    callers: VecDeque<usize>,
    scratch: Vec<u8>,
    listeners: Vec<Arc<Socket>>,
    share: Option<Share>,
    /// The socket from which a connected endpoint is going to call.
    pub reserved: Option<Socket>,
    /// The address that calls come from. It may be a wildcard.
    bound: SocketAddr,
    identity: Identity,
    secret: Secret,
    keepalive_seconds: usize,
    patience: Patience,
    watchlist: Arc<Watchlist>,
    /// The answer to an enquiry: the endpoint under its address on a faster link.
    pub referral: Option<Identity>,
    /// Sockets that have asked for that link.
    pub referred: Vec<Socket>,
}

fn lane_id(index: usize) -> LaneId {
    LaneId::new(LinkKind::Tcp, index)
}

impl Tcp {
    fn new(bound: SocketAddr, own: &Identity, secret: Secret, watchlist: &Arc<Watchlist>) -> Self {
        Self {
            lanes: Slab::new(),
            warm_ticks: 0,
            polls: 0,
            latest: 0,
            streak: 0,
            unlisted: false,
            reads: DirectReads::default(),
            held: Vec::new(),
            checked: Vec::new(),
            next_check: Deadline::NEVER,
            is_check_urgent: false,
            joiners: Slab::new(),
            broken: Vec::new(),
            next_round: Deadline::NEVER,
            paths: Paths::configured(),
            last_present: Some(clock::coarse()),
            absences: 0,
            callers: VecDeque::new(),
            scratch: Vec::new(),
            listeners: Vec::new(),
            share: None,
            reserved: None,
            bound,
            identity: own.clone(),
            secret,
            keepalive_seconds: settings::TCP_KEEPALIVE.get(),
            patience: Patience::configured(),
            watchlist: watchlist.clone(),
            referral: None,
            referred: Vec::new(),
        }
    }

    fn listen_on(&mut self, listener: impl Into<Arc<Socket>>) -> Result<()> {
        let listener = listener.into();
        self.watchlist.add(listener.raw(), lane_id(0).token(LISTENER))?;
        self.listeners.push(listener);
        Ok(())
    }

    /// `to` is for a socket that is still connecting.
    fn add(
        &mut self,
        socket: Socket,
        role: Role,
        to: Option<(SocketAddr, Shard)>,
    ) -> Result<usize> {
        sockets::tune(&socket, self.keepalive_seconds)?;
        let called = to.map_or(self.identity.shard(), |(_, shard)| shard);
        let remote_end = to.map(|(to, _)| to).or_else(|| socket.peer_address().ok());
        let token = lane_id(self.lanes.vacant_key()).token(LANE);
        let started =
            Handshake::start(role, origin::hello(&self.identity, called, &socket)?, &self.secret);
        let wire = Wire::new(socket, started, &self.watchlist, token)?;
        wire.lock().replay.is_on = self.keeps_for_replay();
        let lane = Lane::new(wire, role == Role::Caller, remote_end);
        linger::deliver_at_exit(&lane.wire, self.patience);
        self.scratch.resize(SCRATCH_SIZE, 0);
        Ok(self.lanes.insert(lane))
    }

    pub fn attempt(&mut self, to: SocketAddr, shard: Shard) -> Connected {
        let (socket, to) = sockets::attempt(self.bound, to)?;
        let index =
            self.add(socket, Role::Caller, Some((to, shard))).map_err(LaneError::connecting)?;
        self.flush(index, Urgency::Now);
        Ok(lane_id(index))
    }

    /// A socket for asking a peer for its referral.
    pub fn enquire(&self, to: SocketAddr) -> Result<Socket, LaneError> {
        sockets::attempt(self.bound, to).map(|(socket, _)| socket)
    }

    /// Makes sockets as this link would, for another that has lanes to carry on them.
    pub fn dialler(&self) -> Dial {
        let (bound, keepalive_seconds) = (self.bound, self.keepalive_seconds);
        Box::new(move |to| {
            let (socket, _) = sockets::attempt(bound, to)?;
            sockets::tune(&socket, keepalive_seconds).map_err(LaneError::connecting)?;
            Ok(socket)
        })
    }

    pub fn is_wildcard(&self) -> bool {
        self.bound.ip().is_unspecified()
    }

    /// That of a connected endpoint.
    pub fn only_socket(&self) -> Option<RawFd> {
        let connected = self.lanes.iter().map(|(_, lane)| &lane.wire.socket);
        connected.chain(&self.reserved).map(Socket::raw).next()
    }

    /// Makes a lane of a socket that is connected already, and whose end the sink must hear of.
    pub fn adopt(&mut self, socket: Socket, role: Role) -> Result<LaneId> {
        let index = self.add(socket, role, None)?;
        self.lanes[index].known = true;
        self.flush(index, Urgency::Now);
        Ok(lane_id(index))
    }

    /// Returns whether more callers may be waiting.
    fn accept(&mut self, sink: &mut impl Sink) -> bool {
        let busy = (0..self.listeners.len()).filter(|&which| self.accept_from(which, sink)).count();
        self.empty_inbox(sink);
        busy > 0
    }

    fn accept_from(&mut self, which: usize, sink: &mut impl Sink) -> bool {
        for _ in 0..ACCEPTS_PER_POLL {
            let listener = &self.listeners[which];
            let fd = listener.raw();
            match self
                .next_caller(listener)
                .and_then(|own| own.map_or(Ok(()), |it| self.answer(it, sink)))
            {
                Ok(()) => {}
                Err(error) if listener::is_out_of_descriptors(error) => {
                    // The kernel reports this before it looks whether anybody is calling.
                    if poll::is_ready(fd, libc::POLLIN) && !self.dismiss_callers(0, SECOND, sink) {
                        listener::turn_away(&self.listeners[which]);
                    }
                    return false;
                }
                Err(_) => return false,
            }
        }
        true
    }

    fn answer(&mut self, socket: Socket, sink: &mut impl Sink) -> Result<()> {
        let index = self.add(socket, Role::Answerer, None)?;
        self.callers.push_back(index);
        self.serve(index, false, sink);
        self.dismiss_callers(PATIENT_CALLERS, CALLER_PATIENCE, sink);
        Ok(())
    }

    /// Drops the oldest silent callers until `keep` are left, and returns whether it dropped any.
    fn dismiss_callers(&mut self, keep: usize, patience: u64, sink: &mut impl Sink) -> bool {
        self.callers.retain(|&index| !self.lanes[index].known);
        let mut dismissed = false;
        while self.callers.len() > keep
            && let Some(&index) = self.callers.front()
            && clock::coarse() - self.lanes[index].made_at > patience
        {
            // Its hello may have come while this process was computing.
            self.serve(index, false, sink);
            if self.lanes.get(index).is_some_and(|lane| lane.known) {
                self.callers.pop_front();
                continue;
            }
            if self.lanes.contains(index) {
                let fault = LaneError::new(Error::TIMEDOUT, "it never finished its handshake");
                self.remove(index, fault, sink);
            }
            dismissed = true;
        }
        dismissed
    }

    /// `write` and `push` in one turn of the lane's lock.
    #[inline(never)]
    fn send_whole(&mut self, index: usize, header: &Header, body: &[u8], urgency: Urgency) -> bool {
        let is_left = self.lanes[index].send((header, body), urgency, self.polls);
        is_left.map(|is_left| self.note_push(index, is_left)).is_some()
    }

    #[inline(always)]
    fn note_push(&mut self, index: usize, is_left: bool) {
        self.warm_ticks = WARM_TICKS;
        let lane = &mut self.lanes[index];
        if is_left && !std::mem::replace(&mut lane.held, true) {
            self.held.push(index);
        }
        if lane.unanswered.is_none() {
            self.start_checking(index);
        }
    }

    #[cold]
    fn start_checking(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        lane.unanswered = Some(0);
        self.is_check_urgent |= lane.session.as_ref().is_some_and(|it| it.has_other_route());
        self.next_check.set(HEALTH_PERIOD);
        self.checked.push(index);
    }

    #[inline(always)]
    fn flush_held(&mut self) {
        self.polls += 1;
        if !self.held.is_empty() {
            self.push_held();
        }
    }

    #[inline(never)]
    fn push_held(&mut self) {
        let lanes = &mut self.lanes;
        self.held.retain(|&index| {
            let lane = &mut lanes[index];
            lane.held = lane.push(Urgency::Now, 0);
            lane.held
        });
    }

    #[cold]
    fn unlist(&mut self) {
        let Lane { wire, session, .. } = &self.lanes[self.latest];
        self.unlisted = true;
        self.watchlist.remove(wire.socket.raw());
        // The program may be polling the socket of a connected endpoint.
        sockets::acknowledge_on_arrival(&wire.socket, session.is_some());
    }

    /// Ends the special treatment of the busy socket.
    fn end_streak(&mut self) {
        if self.forget_streak(self.latest) {
            self.watch_again(self.latest);
        }
    }

    /// `end_streak`, if it is that lane's. Returns whether its socket is left out of the watchlist.
    fn forget_streak(&mut self, index: usize) -> bool {
        if index != self.latest {
            return false;
        }
        self.streak = 0;
        if self.unlisted {
            sockets::acknowledge_on_arrival(&self.lanes[index].wire.socket, false);
        }
        std::mem::take(&mut self.unlisted)
    }

    /// Puts a socket back in the watchlist.
    fn watch_again(&mut self, index: usize) {
        self.watch(index, self.lanes[index].wire.socket.raw());
    }

    /// Has input on one of a lane's sockets reported.
    fn watch(&mut self, index: usize, fd: RawFd) {
        match self.watchlist.add(fd, lane_id(index).token(LANE)) {
            Err(error) if error.code() != libc::EEXIST => {
                // Unwatched, it would hang for ever. The next health check removes it.
                let lane = &self.lanes[index];
                lane.wire.lock().fail(LaneError::os("cannot watch its socket", error));
                lane.rails.end_input();
                self.is_check_urgent = true;
                self.flush(index, Urgency::Now);
            }
            _ => {}
        }
    }

    /// Handles what the watchlist reported for a lane, and returns whether it has read anything.
    fn serve(&mut self, index: usize, writable: bool, sink: &mut impl Sink) -> bool {
        let Some(lane) = self.lanes.get_mut(index) else { return false };
        if writable {
            lane.wire.watch_output(false);
        }
        if lane.input != Input::Flowing {
            self.serve_paused(index, sink);
            return false;
        }
        if !lane.open {
            if !lane.known && !lane.is_kept && !self.keep_caller(index) {
                return false;
            }
            let lane = &mut self.lanes[index];
            // That a peer can call us says nothing of the way back.
            let called = lane.remote_end.filter(|_| lane.known);
            if let Err(fault) = lane.shake_hands(lane_id(index), sink) {
                let joiner = lane.wire.lock().handshake.joiner().filter(|_| !lane.known).cloned();
                match joiner {
                    Some(hello) => self.admit_joiner(index, &hello, sink),
                    None => self.remove(index, fault, sink),
                }
                return false;
            }
            if !lane.open {
                return false;
            }
            called.into_iter().for_each(fallback::note_success);
            self.start_session(index);
            self.flush(index, Urgency::Now);
        }
        self.read(index, sink) || {
            self.look_past_rail(index);
            false
        }
    }

    fn take_out(&mut self, index: usize) -> Lane {
        self.forget_streak(index);
        let lane = self.lanes.remove(index);
        self.held.retain(|&held| held != index);
        self.callers.retain(|&caller| caller != index);
        self.checked.retain(|&checked| checked != index);
        self.broken.retain(|&broken| broken != index);
        self.dismiss_joiners(|joiner| joiner.lane == index);
        lane
    }

    #[cold]
    fn remove(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let mut lane = self.take_out(index);
        self.watchlist.remove(lane.wire.socket.raw());
        lane.rails.close(&self.watchlist, fault.is_orderly());
        lane.remote_end.into_iter().for_each(|called| fallback::note_failure(called, &fault));
        if !lane.known && fault.error == ENQUIRY {
            // Silence says that there is no device, and a caller that has gone needs no answer.
            let answer = self.referral.as_ref().map(|it| Hello::new(it, 0).encode());
            let _ = answer.map(|answer| lane.wire.socket.send(&answer));
        } else if !lane.known && fault.error == REJOIN && self.referral.is_some() {
            // With no descriptor to spare, it is hung up on and calls again.
            self.referred.extend(lane.wire.socket.duplicate());
        // A caller that leaves without a word is a health check, or changed its mind.
        } else if !lane.known && fault.error != Error::CONNRESET {
            let caller = lane.remote_end.map_or("a caller".into(), |address| address.to_string());
            log!(Warn, Core, EpCtrl, "refused {caller}: {}", fault.cause);
            listener::refuse(&lane.wire.socket, Refusal::of(&fault));
        }
        // A reset tells the peer that its bytes are lost, and not to trust pages that we lent. The
        // kernel sends one by itself if there is unread input.
        let mut outbox = lane.wire.lock();
        let has_dropped_input =
            lane.input != Input::Flowing || lane.parser.rail() != 0 || fault.error == Error::PROTO;
        if lane.open && !fault.is_orderly() && (outbox.has_lent || has_dropped_input) {
            lane.wire.socket.reset();
        }
        outbox.stop(fault.clone());
        if lane.known {
            sink.closed(lane_id(index), fault);
        }
    }
}
