//! Peers coming and going. A lost peer fails its own operations and nobody else's.
#![forbid(unsafe_code)]

use std::time::Duration;

use hashbrown::HashSet;

use super::peers::PeerId;
use super::{Connection, Following};
use crate::config::alert::{alert, echo};
use crate::config::launcher::{self, Milestone};
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{ChannelId, Ending, Fault, Identity};
use crate::proto::completion::Problem;
use crate::proto::engine::Core;
use crate::proto::rndv::Landing;
use crate::proto::rx::Place;
use crate::proto::wire::Queue;
use crate::stats;

/// A peer is declared dead after this many looks in a row, each with a ping, find it silent.
/// Counting looks rather than time means that our own absence never counts against it.
const SILENT_LOOKS: u32 = 4;
/// Lost peers that are named on standard error. A server's clients may die all day.
const NAMED_LOSSES: u64 = 8;

impl Core {
    pub fn explain(&self, peer: PeerId, fault: &Fault) -> Problem {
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

    pub fn doom(&mut self, channel: ChannelId, fault: Fault) {
        if !self.doomed.iter().any(|(doomed, _)| *doomed == channel) {
            self.doomed.push((channel, fault));
        }
        self.needs_attention = true;
    }

    pub fn on_opened(&mut self, channel: ChannelId, identity: &Identity) {
        if self.connections.get_mut(channel).is_none() {
            let peer = self.peers.at(&identity.address);
            self.add_caller(channel, peer);
        }
        if !self.admits(channel, identity) {
            return self.doom(channel, Fault::new(Error::ISCONN, "it called a connected endpoint"));
        }
        launcher::note(Milestone::Sent);
        let connection = &mut self.connections[channel];
        (connection.is_tentative, connection.was_heard) = (false, true);
        connection.incarnation = Some(identity.incarnation);
        let (peer, has_called) = (connection.peer, !connection.is_dialled);
        let known = &mut self.peers[peer];
        // A successor that calls is owed its answer, and nothing that was sent to the dead.
        let is_successor =
            known.incarnation.replace(identity.incarnation) != Some(identity.incarnation);
        known.unreported.take_if(|fault| fault.ending == Ending::Unreached);
        known.absent_since = None;
        self.stats.reconnects += u64::from(std::mem::take(&mut known.is_lost));
        if let Some(loss) = known.unreported.take_if(|_| is_successor && has_called) {
            self.alert_loss(peer, &loss);
        }
        self.find_place(channel);
        // Handshakes do not end in the order of the peer's lives, so a channel to another
        // incarnation is not ended here. The ping ends whichever leads nowhere.
        for older in self.peers[peer].channels.clone() {
            let is_other = older != channel && !self.connections[older].has_hung_up;
            let Some(incarnation) = self.connections[older].incarnation.filter(|_| is_other) else {
                continue;
            };
            self.probe_both(older, channel);
            // A host that crashed and came back never hung up, and its new call is the better guess.
            if incarnation != identity.incarnation && !self.connections[channel].is_dialled {
                self.peers[peer].channel = Some(channel);
            }
        }
    }

    /// Our operations fail now. What the peer left is still to be delivered.
    pub fn on_hung_up(&mut self, channel: ChannelId, fault: &Fault) {
        let connection = &mut self.connections[channel];
        if std::mem::replace(&mut connection.has_hung_up, true) {
            return;
        }
        connection.requests.clear();
        let (peer, announced) = (connection.peer, std::mem::take(&mut connection.announced));
        let (problem, connection) = (self.explain(peer, fault), &self.connections[channel]);
        let (operations, loss) = (self.operations_of(connection), self.loss_of(connection, fault));
        self.report_loss(peer, self.connections[channel].incarnation, loss);
        self.stop_using(peer, channel);
        if self.line.is_some() {
            self.peers.remove_route(0);
        }
        self.fail_operations(channel, operations, true, &problem);
        announced.into_iter().for_each(|key| self.lose_arrival(key, &problem));
    }

    pub fn on_closed(&mut self, channel: ChannelId, fault: &Fault) {
        let Some(connection) = self.connections.remove(channel) else { return };
        let (peer, problem) = (connection.peer, self.explain(connection.peer, fault));
        self.doomed.retain(|(doomed, _)| *doomed != channel);
        self.retries.cancel(channel);
        self.succession.note_end(channel, &mut self.needs_attention);
        self.note_end_of_line(channel, fault);
        self.peers[peer].channels.retain(|&other| other != channel);
        self.stop_using(peer, channel);
        self.end_inbound(channel, &connection, &problem);
        let is_real = !channel.is_placeholder();
        if is_real
            && connection.incarnation.is_none()
            && let Some(pause) = self.pause_after(peer, fault)
        {
            return self.carry_over(&connection, pause);
        }
        stats::add_connection(
            &mut *self.stats.ended,
            channel.link(),
            connection.traffic,
            &connection.counts,
        );
        if !connection.leaving.is_done {
            self.fail_connection(channel, &connection, fault, &problem);
        } else if connection.newest.is_some() {
            self.carry_over(&connection, Duration::ZERO);
        }
        self.sweep_peers();
    }

    fn stop_using(&mut self, peer: PeerId, channel: ChannelId) {
        let peer = &mut self.peers[peer];
        if peer.channel == Some(channel) {
            let is_usable = |other: &ChannelId| !self.connections[*other].has_hung_up;
            peer.channel = peer.channels.iter().copied().rfind(is_usable);
            peer.channel.into_iter().for_each(|next| self.announce_switch(next));
        }
    }

    /// Whole messages outlive their channel. Whatever else was on its way never comes.
    fn end_inbound(&mut self, channel: ChannelId, connection: &Connection, problem: &Problem) {
        self.budget.note_departure(channel, connection.unexpected, &self.settings);
        let own = self.transfers.iter().filter(|(_, transfer)| transfer.channel == channel);
        for key in own.map(|(key, _)| key as u32).collect::<Vec<_>>() {
            self.end_transfer(key, Err(problem.clone()));
        }
        if let Some(Following::Arrival(key)) = connection.following {
            self.lose_arrival(key, problem);
        }
        connection.announced.iter().for_each(|&key| self.lose_arrival(key, problem));
    }

    fn fail_connection(
        &mut self,
        channel: ChannelId,
        connection: &Connection,
        fault: &Fault,
        problem: &Problem,
    ) {
        if fault.is_orderly() {
            log!(Info, self.domain.provider(), EpCtrl, "{}", problem.text);
        } else {
            log!(Warn, self.domain.provider(), EpCtrl, "{}", problem.text);
        }
        // An inject is turned away until such a channel opens, and would try again for ever.
        let is_inject_waiting = connection.has_refused_inject && connection.incarnation.is_none();
        let refusal = is_inject_waiting.then(|| Box::new(fault.clone().with(Ending::Unreached)));
        let loss = self.loss_of(connection, fault).filter(|_| !connection.has_hung_up);
        self.report_loss(connection.peer, connection.incarnation, loss);
        let peer = &mut self.peers[connection.peer];
        peer.unreported = peer.unreported.take().or(refusal);
        self.fail_operations(
            channel,
            self.operations_of(connection),
            connection.one_sided > 0,
            problem,
        );
        self.note_loss(connection.peer, fault, problem);
    }

    /// What the next operation must be told, if completed sends may be lost and no later one fails.
    fn loss_of(&self, connection: &Connection, fault: &Fault) -> Option<Box<Fault>> {
        let failing = connection.newest.map_or(0, |id| self.outbound[id as usize].follows);
        let arrived =
            connection.traffic.frames_sent.saturating_sub(fault.missing).max(connection.confirmed);
        (connection.unanswered > arrived.max(failing)).then(|| {
            let cause = format!("{}, and sends that had completed may be lost", fault.cause);
            Box::new(Fault::new(fault.error, cause))
        })
    }

    /// Leaves a loss for the next operation, unless that would be an answer to the peer's successor.
    fn report_loss(&mut self, peer: PeerId, incarnation: Option<u64>, loss: Option<Box<Fault>>) {
        let Some(loss) = loss else { return };
        let mut others = self.peers[peer].channels.iter().map(|&it| &self.connections[it]);
        if others.any(|other| !other.is_dialled && other.incarnation != incarnation) {
            self.alert_loss(peer, &loss);
        } else {
            self.peers[peer].unreported = Some(loss);
        }
    }

    /// Only once, because a server's clients may restart all day.
    fn alert_loss(&mut self, peer: PeerId, loss: &Fault) {
        let text = self.explain(peer, loss).text;
        if std::mem::replace(&mut self.has_alerted_loss, true) {
            log!(
                Warn,
                self.domain.provider(),
                EpData,
                "{text}; another process now has its address"
            );
        } else {
            alert(format_args!("{text}; another process now has its address"));
        }
    }

    fn fail_operations(
        &mut self,
        channel: ChannelId,
        ids: Vec<u32>,
        has_briefs: bool,
        problem: &Problem,
    ) {
        ids.into_iter().for_each(|id| self.end_outbound(id, Err(problem.clone())));
        if has_briefs {
            let own = self.briefs.iter().filter(|(_, brief)| brief.channel == channel);
            for key in own.map(|(key, _)| key).collect::<Vec<_>>() {
                self.end_brief(key, Err(problem.clone()));
            }
        }
    }

    /// Fails the receives that name a peer which has vanished. They stay posted for one that closed
    /// its endpoint, or has not been heard of and may be yet to start.
    fn note_loss(&mut self, id: PeerId, fault: &Fault, problem: &Problem) {
        let peer = &mut self.peers[id];
        if !peer.channels.is_empty() {
            return;
        }
        let has_vanished =
            !fault.is_orderly() && (fault.error != Error::CONNREFUSED || peer.is_lost);
        if has_vanished {
            if !std::mem::replace(&mut peer.is_lost, true) {
                self.name_lost_peer(problem);
            }
            self.fail_shared_receives_from(id, problem);
        }
        // A group cannot do without a member, however it went.
        let is_affected = |place: Place| has_vanished || place.queue == Queue::Internal;
        self.fail_receives(is_affected, Some(id), problem);
    }

    /// A program that waits on any source gets no error, so its user has to hear.
    fn name_lost_peer(&mut self, problem: &Problem) {
        self.stats.peers_lost += 1;
        match self.stats.peers_lost {
            // A connected endpoint has an event for it.
            _ if self.line.is_some() => {}
            ..NAMED_LOSSES => echo(format_args!("lost the peer {}", problem.text)),
            NAMED_LOSSES => echo(format_args!(
                "lost the peer {}; FI_LOG_LEVEL=warn would name any more",
                problem.text
            )),
            _ => {}
        }
    }

    /// Fails the receives that are posted in the chosen places, or only those of them that name `from`.
    pub fn fail_receives(
        &mut self,
        is_chosen: impl Fn(Place) -> bool,
        from: Option<PeerId>,
        problem: &Problem,
    ) {
        for place in self.places().filter(|&place| is_chosen(place)) {
            let posted = self.inbox(place).posted.iter();
            let chosen =
                posted.filter(|(_, pattern, _)| from.is_none_or(|it| it == pattern.source()));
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
        for channel in self.connections.channels() {
            let connection = &mut self.connections[channel];
            // A peer that we are not reading cannot be heard.
            let owes = (!connection.is_at_rest() || awaited.contains(&connection.peer))
                && !self.budget.holds(channel);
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
            } else if is_silent && !channel.is_placeholder() {
                self.ping(channel, 0);
            }
        }
    }
}
