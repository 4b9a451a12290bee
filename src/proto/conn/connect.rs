//! Getting a lane to a peer. While the peer cannot be reached, its requests wait on a placeholder.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Connection;
use super::peers::PeerId;
use crate::config::alert::alert;
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Ending, Identity, LaneError, LaneId, Origin, Transport};
use crate::proto::completion::ErrorDetail;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::tx::Stage;
use crate::proto::wire::flag;

/// A listener whose backlog is full answers nothing, like a host that is down. It gets the time that
/// the kernel gives a silent host on an open connection.
const SILENT_LISTENER_PATIENCE: Duration = Duration::from_secs(15 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

fn placeholder_of(peer: PeerId) -> LaneId {
    LaneId::placeholder(peer as usize)
}

impl<T: Transport> Engine<T> {
    /// Makes the lane that will carry our requests to a peer.
    #[cold]
    pub fn connect_to(&mut self, peer: PeerId) -> Result<LaneId, ErrorDetail> {
        // If the peer has just connected to us, its lane serves both.
        let address = self.core.peers[peer].address.clone();
        self.transport.look_for_callers(&mut self.core);
        // That may have swept the peer away: one from a shared vector has no route to keep it.
        let peer = self.core.peers.at(&address);
        if let Some(lane) = self.core.peers[peer].lane {
            return Ok(lane);
        }
        let lane = self.core.park(peer);
        match self.connect(lane) {
            Ok(lane) => Ok(lane),
            Err(fault) => {
                let detail = self.core.explain(peer, &fault);
                self.core.on_closed(lane, &fault);
                Err(detail)
            }
        }
    }

    pub fn reconnect(&mut self, placeholder: LaneId) {
        self.transport.look_for_callers(&mut self.core);
        if self.core.connections.get_mut(placeholder).is_some()
            && let Err(fault) = self.connect(placeholder)
        {
            self.core.on_closed(placeholder, &fault);
        }
    }

    /// Returns the lane that replaces a placeholder, or the placeholder if it is to try again.
    fn connect(&mut self, placeholder: LaneId) -> Result<LaneId, LaneError> {
        let peer = self.core.connections[placeholder].peer;
        let address = self.core.peers[peer].address.clone();
        let mut made = self.transport.connect(&address);
        while made.as_ref().is_err_and(|fault| fault.error == Error::MFILE) && self.drop_needless()
        {
            made = self.transport.connect(&address);
        }
        match made {
            Ok(lane) => {
                self.core.on_moved(placeholder, lane);
                self.core.connections[lane].is_initiator = true;
                Ok(lane)
            }
            Err(fault) => {
                let Some(pause) = self.core.pause_after(peer, &fault) else { return Err(fault) };
                self.core.plan_retry(placeholder, pause);
                Ok(placeholder)
            }
        }
    }
}

impl Core {
    pub fn add_connection(&mut self, lane: LaneId, connection: Connection) {
        let peer = &mut self.peers[connection.peer];
        peer.lanes.push(lane);
        peer.lane.get_or_insert(lane);
        self.connections.insert(lane, connection);
    }

    /// Adds a lane that the peer made. It takes over what was waiting to reach the peer.
    pub fn add_caller(&mut self, lane: LaneId, peer: PeerId) {
        if self.connections.get_mut(placeholder_of(peer)).is_some() {
            self.on_moved(placeholder_of(peer), lane);
        } else {
            self.add_connection(lane, Connection::new(peer, false));
        }
    }

    /// Chooses the peer for a caller that is not where it says. Two live endpoints are never one peer.
    pub fn on_identify(&mut self, lane: LaneId, identity: &Identity, origin: Origin) {
        if self.connections.get_mut(lane).is_some() {
            return;
        }
        let has_life = |peer: PeerId, is_same: bool| {
            let lives =
                self.peers[peer].lanes.iter().filter_map(|&it| self.connections[it].incarnation);
            lives.into_iter().any(|life| (life == identity.incarnation) == is_same)
        };
        let translated = self.peers.find(&origin.translated);
        let stated = origin.stated.as_ref().and_then(|address| self.peers.find(address));
        // With nothing in between, another life at one address is a restart.
        let is_free = |&peer: &PeerId| origin.exact.is_none() || !has_life(peer, false);
        let known = [stated, translated].into_iter().flatten().find(|&peer| has_life(peer, true));
        let used = [translated, stated].into_iter().flatten().filter(is_free);
        let peer = known.or(used.into_iter().find(|&peer| self.peers[peer].is_routed));
        let is_taken = translated.is_some_and(|peer| !is_free(&peer));
        let peer = peer.unwrap_or_else(|| {
            let address = origin.exact.filter(|_| is_taken).unwrap_or(origin.translated);
            self.peers.at_either(&address, origin.stated)
        });
        self.add_caller(lane, peer);
    }

    fn park(&mut self, peer: PeerId) -> LaneId {
        let mut connection = Connection::new(peer, true);
        connection.is_parked = true;
        self.add_connection(placeholder_of(peer), connection);
        placeholder_of(peer)
    }

    /// How long until a failed connect is tried again. `None` if it is not.
    pub fn pause_after(&mut self, peer: PeerId, fault: &LaneError) -> Option<Duration> {
        if fault.ending != Ending::Unreached || self.msg_conn.is_some() {
            return None;
        }
        let peer = &mut self.peers[peer];
        // Tries in silence would go on for minutes, and look like a hang.
        if fault.error == Error::TIMEDOUT && !std::mem::replace(&mut self.has_alerted_silence, true)
        {
            let address = &peer.address;
            alert(format_args!("{address} does not answer; still trying"));
        }
        let absence = peer.absent_since.get_or_insert_with(Instant::now).elapsed();
        let patience = match fault.error {
            Error::AGAIN => Duration::MAX,
            Error::TIMEDOUT => SILENT_LISTENER_PATIENCE,
            _ if peer.incarnation.is_some() => Duration::ZERO,
            _ => self.settings.connect_timeout,
        };
        let pause = (absence / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        log!(Debug, self.domain.provider(), EpCtrl, "{}: {}", peer.address, fault.cause);
        (absence < patience).then_some(pause)
    }

    /// Starts over with the operations of a connection that has ended, none of which reached the peer.
    pub fn carry_over(&mut self, ended: &Connection, pause: Duration) {
        let to = self.peers[ended.peer].lane.unwrap_or_else(|| {
            let placeholder = self.park(ended.peer);
            self.connections[placeholder].silent_looks = ended.silent_looks;
            self.plan_retry(placeholder, pause);
            placeholder
        });
        self.connections[to].has_refused_inject |= ended.has_refused_inject;
        for id in self.operations_of(ended) {
            let (operation, connection) =
                (&mut self.tx_ops[id as usize], self.connections.schedule(to));
            (operation.lane, operation.stage, operation.moved) = (to, Stage::Queued, 0);
            if matches!(operation.work, Work::Message { .. }) {
                connection.credit.spend(operation.eager_bytes());
                if !operation.expects_answer() {
                    operation.header.flags |= flag::ACK_ARRIVAL;
                }
            } else {
                connection.one_sided += 1;
            }
            connection.requests.push_back(id);
            self.enlist(id);
        }
    }

    /// Puts all that waits for a lane which never opened on another.
    pub fn on_moved(&mut self, from: LaneId, to: LaneId) {
        let Some(mut connection) = self.connections.remove(from) else { return };
        (connection.is_scheduled, connection.is_parked) = (false, false);
        connection.requests.iter().for_each(|&id| self.tx_ops[id as usize].lane = to);
        self.retries.cancel(from);
        let peer = &mut self.peers[connection.peer];
        let aborting = self.aborting.iter_mut().map(|(lane, _)| lane);
        for lane in peer.lanes.iter_mut().chain(&mut peer.lane).chain(aborting) {
            if *lane == from {
                *lane = to;
            }
        }
        let has_requests = !connection.requests.is_empty();
        self.connections.insert(to, *connection);
        if has_requests {
            self.connections.schedule(to);
        }
    }
}
