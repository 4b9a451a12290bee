//! Getting a channel to a peer. While the peer cannot be reached, its requests wait on a placeholder.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Connection;
use super::peers::PeerId;
use crate::config::alert::alert;
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{ChannelId, Ending, Fault, Identity, Origin, Transport};
use crate::proto::completion::Problem;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::tx::Stage;
use crate::proto::wire::flag;

/// A listener whose backlog is full answers nothing, like a host that is down. It gets the time that
/// the kernel gives a silent host on an open connection.
const SILENT_LISTENER_PATIENCE: Duration = Duration::from_secs(15 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

fn placeholder_of(peer: PeerId) -> ChannelId {
    ChannelId::placeholder(peer as usize)
}

impl<T: Transport> Engine<T> {
    /// Makes the channel that will carry our requests to a peer.
    #[cold]
    pub fn dial(&mut self, peer: PeerId) -> Result<ChannelId, Problem> {
        // If the peer has just dialled us, its channel serves both.
        let address = self.core.peers[peer].address.clone();
        self.transport.look_for_callers(&mut self.core);
        // That may have swept the peer away: one from a shared vector has no route to keep it.
        let peer = self.core.peers.at(&address);
        if let Some(channel) = self.core.peers[peer].channel {
            return Ok(channel);
        }
        let channel = self.core.park(peer);
        match self.connect(channel) {
            Ok(channel) => Ok(channel),
            Err(fault) => {
                let problem = self.core.explain(peer, &fault);
                self.core.on_closed(channel, &fault);
                Err(problem)
            }
        }
    }

    pub fn redial(&mut self, placeholder: ChannelId) {
        self.transport.look_for_callers(&mut self.core);
        if self.core.connections.get_mut(placeholder).is_some()
            && let Err(fault) = self.connect(placeholder)
        {
            self.core.on_closed(placeholder, &fault);
        }
    }

    /// Returns the channel that replaces a placeholder, or the placeholder if it is to try again.
    fn connect(&mut self, placeholder: ChannelId) -> Result<ChannelId, Fault> {
        let peer = self.core.connections[placeholder].peer;
        let address = self.core.peers[peer].address.clone();
        let mut dialled = self.transport.connect(&address);
        while dialled.as_ref().is_err_and(|fault| fault.error == Error::MFILE)
            && self.drop_needless()
        {
            dialled = self.transport.connect(&address);
        }
        match dialled {
            Ok(channel) => {
                self.core.on_moved(placeholder, channel);
                self.core.connections[channel].is_dialled = true;
                Ok(channel)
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
    pub fn add_connection(&mut self, channel: ChannelId, connection: Connection) {
        let peer = &mut self.peers[connection.peer];
        peer.channels.push(channel);
        peer.channel.get_or_insert(channel);
        self.connections.insert(channel, connection);
    }

    /// Adds a channel that the peer made. It takes over what was waiting to reach the peer.
    pub fn add_caller(&mut self, channel: ChannelId, peer: PeerId) {
        if self.connections.get_mut(placeholder_of(peer)).is_some() {
            self.on_moved(placeholder_of(peer), channel);
        } else {
            self.add_connection(channel, Connection::new(peer, false));
        }
    }

    /// Chooses the peer for a caller that is not where it says. Two live endpoints are never one peer.
    pub fn on_identify(&mut self, channel: ChannelId, identity: &Identity, origin: Origin) {
        if self.connections.get_mut(channel).is_some() {
            return;
        }
        let has_life = |peer: PeerId, is_same: bool| {
            let lives =
                self.peers[peer].channels.iter().filter_map(|&it| self.connections[it].incarnation);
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
        self.add_caller(channel, peer);
    }

    fn park(&mut self, peer: PeerId) -> ChannelId {
        let mut connection = Connection::new(peer, true);
        connection.is_parked = true;
        self.add_connection(placeholder_of(peer), connection);
        placeholder_of(peer)
    }

    /// How long until a failed dial is tried again. `None` if it is not.
    pub fn pause_after(&mut self, peer: PeerId, fault: &Fault) -> Option<Duration> {
        if fault.ending != Ending::Unreached || self.line.is_some() {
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
        let to = self.peers[ended.peer].channel.unwrap_or_else(|| {
            let placeholder = self.park(ended.peer);
            self.connections[placeholder].silent_looks = ended.silent_looks;
            self.plan_retry(placeholder, pause);
            placeholder
        });
        self.connections[to].has_refused_inject |= ended.has_refused_inject;
        for id in self.operations_of(ended) {
            let (operation, connection) =
                (&mut self.outbound[id as usize], self.connections.schedule(to));
            (operation.channel, operation.stage, operation.moved) = (to, Stage::Queued, 0);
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

    /// Puts all that waits for a channel which never opened on another.
    pub fn on_moved(&mut self, from: ChannelId, to: ChannelId) {
        let Some(mut connection) = self.connections.remove(from) else { return };
        (connection.is_scheduled, connection.is_parked) = (false, false);
        connection.requests.iter().for_each(|&id| self.outbound[id as usize].channel = to);
        self.retries.cancel(from);
        let peer = &mut self.peers[connection.peer];
        let doomed = self.doomed.iter_mut().map(|(channel, _)| channel);
        for channel in peer.channels.iter_mut().chain(&mut peer.channel).chain(doomed) {
            if *channel == from {
                *channel = to;
            }
        }
        let has_requests = !connection.requests.is_empty();
        self.connections.insert(to, *connection);
        if has_requests {
            self.connections.schedule(to);
        }
    }
}
