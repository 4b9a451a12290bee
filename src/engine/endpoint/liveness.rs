//! Peers coming and going. A lost peer fails its own operations and nobody else's.
#![forbid(unsafe_code)]

use std::time::Duration;

use hashbrown::HashSet;

use super::connection::Connection;
use super::inbox::Place;
use super::peers::PeerId;
use super::port::Problem;
use super::protocol::Queue;
use super::state::{Core, Engine};
use super::transfer::Landing;
use crate::config::log::log;
use crate::error::Error;
use crate::link::transport::{ChannelId, Fault, Identity, LinkKind, Transport};

/// A peer is declared dead after this many looks in a row, each with a ping, find it silent.
/// Counting looks rather than time means that our own absence never counts against it.
const SILENT_LOOKS: u32 = 4;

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
        let unreported = self.core.peers[peer].unreported.take();
        match unreported.map_or_else(|| self.transport.connect(&address), |fault| Err(*fault)) {
            Ok(channel) => {
                self.core.add_connection(
                    channel,
                    Connection::new(peer, !self.transport.is_accepted(channel)),
                );
                self.core.connections[channel].is_dialled = true;
                Ok(channel)
            }
            Err(fault) if fault.error == Error::AGAIN => Err(fault.error.into()),
            Err(fault) => {
                let problem = self.core.explain(peer, &fault);
                log!(Warn, self.core.domain.provider(), EpCtrl, "{}", problem.text);
                self.core.note_loss(peer, &fault, &problem);
                Err(problem)
            }
        }
    }
}

impl Core {
    fn explain(&self, peer: PeerId, fault: &Fault) -> Problem {
        Problem {
            error: fault.error,
            text: format!("{}: {}", self.peers[peer].address, fault.cause),
        }
    }

    /// An error that the peer on `channel` has reported.
    #[cold]
    pub fn blame(&self, channel: ChannelId, error: Error, cause: &'static str) -> Problem {
        self.explain(self.connections[channel].peer, &Fault::new(error, cause))
    }

    pub fn add_connection(&mut self, channel: ChannelId, connection: Connection) {
        let peer = &mut self.peers[connection.peer];
        peer.channels.push(channel);
        peer.unreported = None;
        peer.channel.get_or_insert(channel);
        self.connections.insert(channel, connection);
    }

    fn doom(&mut self, channel: ChannelId, fault: Fault) {
        if !self.doomed.iter().any(|(doomed, _)| *doomed == channel) {
            self.doomed.push((channel, fault));
        }
        self.needs_attention = true;
    }

    pub fn on_opened(&mut self, channel: ChannelId, identity: &Identity) {
        if self.connections.get_mut(channel).is_none() {
            let peer = self.peers.at(&identity.address);
            self.add_connection(channel, Connection::new(peer, false));
        }
        if !self.admits(channel, identity) {
            return self.doom(channel, Fault::new(Error::ISCONN, "it called a connected endpoint"));
        }
        let connection = &mut self.connections[channel];
        (connection.is_tentative, connection.was_heard) = (false, true);
        connection.incarnation = Some(identity.incarnation);
        let peer = connection.peer;
        self.stats.reconnects += u64::from(std::mem::take(&mut self.peers[peer].is_lost));
        // Handshakes do not end in the order of the peer's lives, so a channel to another
        // incarnation is not ended here. The ping ends whichever leads nowhere.
        for older in self.peers[peer].channels.clone() {
            let Some(incarnation) =
                self.connections[older].incarnation.filter(|_| older != channel)
            else {
                continue;
            };
            self.probe_both(older, channel);
            // A host that crashed and came back never hung up, and its new call is the better guess.
            if incarnation != identity.incarnation && !self.connections[channel].is_dialled {
                self.peers[peer].channel = Some(channel);
            }
        }
    }

    pub fn on_closed(&mut self, channel: ChannelId, fault: &Fault) {
        let Some(connection) = self.connections.remove(channel) else { return };
        self.doomed.retain(|(doomed, _)| *doomed != channel);
        self.note_end_of_line(channel, fault);
        self.stats.add_connection(channel.link(), connection.traffic);
        let (problem, provider) = (self.explain(connection.peer, fault), self.domain.provider());
        if fault.orderly {
            log!(Info, provider, EpCtrl, "{}", problem.text);
        } else {
            log!(Warn, provider, EpCtrl, "{}", problem.text);
        }

        let peer = &mut self.peers[connection.peer];
        // An inject is turned away until a verbs channel opens, and would try again for ever.
        if connection.incarnation.is_none()
            && channel.link() == LinkKind::Verbs
            && connection.has_refused_inject
        {
            peer.unreported = Some(Box::new(fault.clone()));
        }
        peer.channels.retain(|&other| other != channel);
        if peer.channel == Some(channel) {
            peer.channel = peer.channels.last().copied();
        }
        self.fail_operations(channel, &connection, &problem);
        self.note_loss(connection.peer, fault, &problem);
        self.sweep_peers();
    }

    fn fail_operations(&mut self, channel: ChannelId, connection: &Connection, problem: &Problem) {
        if connection.under_way + connection.requests.len() > 0 {
            let own = self.outbound.iter().filter(|(_, operation)| operation.channel == channel);
            for id in own.map(|(id, _)| id as u32).collect::<Vec<_>>() {
                self.end_outbound(id, Err(problem.clone()));
            }
            let own = self.briefs.iter().filter(|(_, brief)| brief.channel == channel);
            for key in own.map(|(key, _)| key).collect::<Vec<_>>() {
                self.end_brief(key, Err(problem.clone()));
            }
        }
        let own = self.transfers.iter().filter(|(_, transfer)| transfer.channel == channel);
        for key in own.map(|(key, _)| key as u32).collect::<Vec<_>>() {
            self.end_transfer(key, Err(problem.clone()));
        }
        if connection.credit.holds_messages() {
            self.orphan_arrivals(channel, connection.peer, problem);
        }
    }

    /// Fails the receives that name a peer which has vanished. They stay posted for one that closed
    /// its endpoint, or has not been heard of and may be yet to start.
    fn note_loss(&mut self, id: PeerId, fault: &Fault, problem: &Problem) {
        let peer = &mut self.peers[id];
        if !peer.channels.is_empty() {
            return;
        }
        let has_vanished = !fault.orderly && (fault.error != Error::CONNREFUSED || peer.is_lost);
        if has_vanished {
            self.stats.peers_lost += u64::from(!std::mem::replace(&mut peer.is_lost, true));
            self.fail_shared_receives_from(id, problem);
        }
        // A group cannot do without a member, however it went.
        let is_affected = |place: Place| has_vanished || place.queue == Queue::Internal;
        self.fail_receives(|place, source| source == id && is_affected(place), problem);
    }

    /// Fails the posted receives that `is_chosen` picks by their place and the peer that they name.
    pub fn fail_receives(&mut self, is_chosen: impl Fn(Place, PeerId) -> bool, problem: &Problem) {
        for place in self.places() {
            let posted = self.inbox(place).posted.iter();
            let chosen = posted.filter(|(_, pattern, _)| is_chosen(place, pattern.source()));
            for (node, tag) in
                chosen.map(|(node, pattern, _)| (node, pattern.tag())).collect::<Vec<_>>()
            {
                self.fail_posted(place, node, tag, problem.clone());
            }
        }
    }

    fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        let inboxes = self.receive_ports.iter().flat_map(|port| &port.inboxes);
        let posted =
            inboxes.flat_map(|inbox| inbox.posted.patterns().map(|pattern| pattern.source()));
        let landing = self.transfers.iter().filter_map(|(_, transfer)| match &transfer.landing {
            Landing::Receive(envelope, _) => Some(envelope.peer),
            _ => None,
        });
        posted.chain(landing)
    }

    pub fn sweep_peers(&mut self) {
        if self.peers.is_due_for_sweep() {
            let senders = self.arrivals().map(|(_, arrival)| arrival.envelope.peer);
            let in_use: Vec<PeerId> = self.awaited_peers().chain(senders).collect();
            self.peers.sweep(in_use.into_iter());
        }
    }

    pub fn silence_period(&self) -> Option<Duration> {
        self.settings.peer_timeout.map(|timeout| timeout / SILENT_LOOKS)
    }

    pub fn look_for_silent_peers(&mut self) {
        (self.alarm_is_due, self.needs_attention) = (true, true);
        let awaited: HashSet<PeerId> = self.awaited_peers().collect();
        for channel in self.connections.iter().map(|(channel, _)| channel).collect::<Vec<_>>() {
            let connection = &mut self.connections[channel];
            let owes = connection.under_way + connection.requests.len() > 0
                || awaited.contains(&connection.peer);
            let is_silent = !std::mem::take(&mut connection.was_heard) && owes;
            connection.silent_looks = if is_silent { connection.silent_looks + 1 } else { 0 };
            if connection.silent_looks > SILENT_LOOKS {
                self.doom(
                    channel,
                    Fault::new(
                        Error::TIMEDOUT,
                        "it has been silent for longer than FI_PEER_TIMEOUT",
                    ),
                );
            } else if is_silent {
                self.ping(channel, 0);
            }
        }
    }
}
