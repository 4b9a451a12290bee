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
use crate::link::api::{Ending, Identity, LaneError, LaneId};
use crate::proto::completion::ErrorDetail;
use crate::proto::engine::Core;
use crate::proto::rndv::Destination;
use crate::proto::rx::Place;
use crate::proto::wire::Queue;

/// A peer is declared dead after this many looks in a row, each with a ping, find it silent.
/// Counting looks rather than time means that our own absence never counts against it.
const SILENT_LOOKS: u32 = 4;
/// Lost peers that are named on standard error. A server's clients may die all day.
const NAMED_LOSSES: u64 = 8;

impl Core {
    pub fn explain(&self, peer: PeerId, fault: &LaneError) -> ErrorDetail {
        ErrorDetail {
            error: fault.error,
            text: format!("{}: {}", self.peers[peer].address, fault.cause),
        }
    }

    /// An error that the peer on `lane` has reported.
    #[cold]
    pub fn blame(&self, lane: LaneId, error: Error, cause: &'static str) -> ErrorDetail {
        self.explain(self.connections[lane].peer, &LaneError::new(error, cause))
    }

    pub fn abort_later(&mut self, lane: LaneId, fault: LaneError) {
        if !self.aborting.iter().any(|(aborting, _)| *aborting == lane) {
            self.aborting.push((lane, fault));
        }
        self.needs_attention = true;
    }

    pub fn on_opened(&mut self, lane: LaneId, identity: &Identity) {
        if self.connections.get_mut(lane).is_none() {
            let peer = self.peers.at(&identity.address);
            self.add_caller(lane, peer);
        }
        if !self.admits(lane, identity) {
            return self.abort_later(
                lane,
                LaneError::new(Error::ISCONN, "it called a connected endpoint"),
            );
        }
        launcher::note(Milestone::Sent);
        let connection = &mut self.connections[lane];
        (connection.is_tentative, connection.was_heard) = (false, true);
        connection.incarnation = Some(identity.incarnation);
        let (peer, has_called) = (connection.peer, !connection.is_initiator);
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
        self.find_place(lane);
        // Handshakes do not end in the order of the peer's lives, so a lane to another
        // incarnation is not ended here. The ping ends whichever leads nowhere.
        for older in self.peers[peer].lanes.clone() {
            let is_other = older != lane && !self.connections[older].has_hung_up;
            let Some(incarnation) = self.connections[older].incarnation.filter(|_| is_other) else {
                continue;
            };
            self.probe_both(older, lane);
            // A host that crashed and came back never hung up, and its new call is the better guess.
            if incarnation != identity.incarnation && !self.connections[lane].is_initiator {
                self.peers[peer].lane = Some(lane);
            }
        }
    }

    /// Our operations fail now. What the peer left is still to be delivered.
    pub fn on_hung_up(&mut self, lane: LaneId, fault: &LaneError) {
        let connection = &mut self.connections[lane];
        if std::mem::replace(&mut connection.has_hung_up, true) {
            return;
        }
        connection.requests.clear();
        let (peer, at_sender) = (connection.peer, std::mem::take(&mut connection.at_sender));
        let (detail, connection) = (self.explain(peer, fault), &self.connections[lane]);
        let (operations, loss) = (self.operations_of(connection), self.loss_of(connection, fault));
        self.report_loss(peer, self.connections[lane].incarnation, loss);
        self.stop_using(peer, lane);
        if self.msg_conn.is_some() {
            self.peers.remove_route(0);
        }
        self.fail_operations(lane, operations, true, &detail);
        at_sender.into_iter().for_each(|key| self.lose_unexpected(key, &detail));
    }

    pub fn on_closed(&mut self, lane: LaneId, fault: &LaneError) {
        let Some(connection) = self.connections.remove(lane) else { return };
        let (peer, detail) = (connection.peer, self.explain(connection.peer, fault));
        self.aborting.retain(|(aborting, _)| *aborting != lane);
        self.retries.cancel(lane);
        self.succession.note_end(lane, &mut self.needs_attention);
        self.note_end_of_msg_conn(lane, fault);
        self.peers[peer].lanes.retain(|&other| other != lane);
        self.stop_using(peer, lane);
        self.end_inbound(lane, &connection, &detail);
        let is_real = !lane.is_placeholder();
        if is_real
            && connection.incarnation.is_none()
            && let Some(pause) = self.pause_after(peer, fault)
        {
            return self.carry_over(&connection, pause);
        }
        connection.add_to(&mut self.stats.ended, lane);
        if !connection.leaving.is_done {
            self.fail_connection(lane, &connection, fault, &detail);
        } else if connection.newest.is_some() {
            self.carry_over(&connection, Duration::ZERO);
        }
        self.sweep_peers();
    }

    fn stop_using(&mut self, peer: PeerId, lane: LaneId) {
        let peer = &mut self.peers[peer];
        if peer.lane == Some(lane) {
            let is_usable = |other: &LaneId| !self.connections[*other].has_hung_up;
            peer.lane = peer.lanes.iter().copied().rfind(is_usable);
            peer.lane.into_iter().for_each(|next| self.announce_switch(next));
        }
    }

    /// Whole messages outlive their lane. Whatever else was on its way never comes.
    fn end_inbound(&mut self, lane: LaneId, connection: &Connection, detail: &ErrorDetail) {
        self.budget.note_departure(lane, connection.unexpected, &self.settings);
        let own = self.rndv_ops.iter().filter(|(_, rndv)| rndv.lane == lane);
        for key in own.map(|(key, _)| key as u32).collect::<Vec<_>>() {
            self.end_rndv(key, Err(detail.clone()));
        }
        if let Some(Following::UnexpectedMsg(key)) = connection.following {
            self.lose_unexpected(key, detail);
        }
        connection.at_sender.iter().for_each(|&key| self.lose_unexpected(key, detail));
    }

    fn fail_connection(
        &mut self,
        lane: LaneId,
        connection: &Connection,
        fault: &LaneError,
        detail: &ErrorDetail,
    ) {
        if fault.is_orderly() {
            log!(Info, self.domain.provider(), EpCtrl, "{}", detail.text);
        } else {
            log!(Warn, self.domain.provider(), EpCtrl, "{}", detail.text);
        }
        // An inject is turned away until such a lane opens, and would try again for ever.
        let is_inject_waiting = connection.has_refused_inject && connection.incarnation.is_none();
        let refusal = is_inject_waiting.then(|| Box::new(fault.clone().with(Ending::Unreached)));
        let loss = self.loss_of(connection, fault).filter(|_| !connection.has_hung_up);
        self.report_loss(connection.peer, connection.incarnation, loss);
        let peer = &mut self.peers[connection.peer];
        peer.unreported = peer.unreported.take().or(refusal);
        self.fail_operations(
            lane,
            self.operations_of(connection),
            connection.one_sided > 0,
            detail,
        );
        self.note_loss(connection.peer, fault, detail);
    }

    /// What the next operation must be told, if completed sends may be lost and no later one fails.
    fn loss_of(&self, connection: &Connection, fault: &LaneError) -> Option<Box<LaneError>> {
        let failing = connection.newest.map_or(0, |id| self.tx_ops[id as usize].follows);
        let arrived =
            connection.traffic.frames().saturating_sub(fault.missing).max(connection.confirmed);
        (connection.traffic.unanswered() > arrived.max(failing)).then(|| {
            let cause = format!("{}, and sends that had completed may be lost", fault.cause);
            Box::new(LaneError::new(fault.error, cause))
        })
    }

    /// Leaves a loss for the next operation, unless that would be an answer to the peer's successor.
    fn report_loss(
        &mut self,
        peer: PeerId,
        incarnation: Option<u64>,
        loss: Option<Box<LaneError>>,
    ) {
        let Some(loss) = loss else { return };
        let mut others = self.peers[peer].lanes.iter().map(|&it| &self.connections[it]);
        if others.any(|other| !other.is_initiator && other.incarnation != incarnation) {
            self.alert_loss(peer, &loss);
        } else {
            self.peers[peer].unreported = Some(loss);
        }
    }

    /// Only once, because a server's clients may restart all day.
    fn alert_loss(&mut self, peer: PeerId, loss: &LaneError) {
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
        lane: LaneId,
        ids: Vec<u32>,
        has_short_rmas: bool,
        detail: &ErrorDetail,
    ) {
        ids.into_iter().for_each(|id| self.end_tx_op(id, Err(detail.clone())));
        if has_short_rmas {
            let own = self.short_rmas.iter().filter(|(_, short)| short.lane == lane);
            for key in own.map(|(key, _)| key).collect::<Vec<_>>() {
                self.end_short_rma(key, Err(detail.clone()));
            }
        }
    }

    /// Fails the receives that name a peer which has vanished. They stay posted for one that closed
    /// its endpoint, or has not been heard of and may be yet to start.
    fn note_loss(&mut self, id: PeerId, fault: &LaneError, detail: &ErrorDetail) {
        let peer = &mut self.peers[id];
        if !peer.lanes.is_empty() {
            return;
        }
        let has_vanished =
            !fault.is_orderly() && (fault.error != Error::CONNREFUSED || peer.is_lost);
        if has_vanished {
            if !std::mem::replace(&mut peer.is_lost, true) {
                self.name_lost_peer(detail);
            }
            self.fail_shared_receives_from(id, detail);
        }
        // A group cannot do without a member, however it went.
        let is_affected = |place: Place| has_vanished || place.queue == Queue::Internal;
        self.fail_receives(is_affected, Some(id), detail);
    }

    /// A program that waits on any source gets no error, so its user has to hear.
    fn name_lost_peer(&mut self, detail: &ErrorDetail) {
        self.stats.peers_lost += 1;
        match self.stats.peers_lost {
            // A connected endpoint has an event for it.
            _ if self.msg_conn.is_some() => {}
            ..NAMED_LOSSES => echo(format_args!("lost the peer {}", detail.text)),
            NAMED_LOSSES => echo(format_args!(
                "lost the peer {}; FI_LOG_LEVEL=warn would name any more",
                detail.text
            )),
            _ => {}
        }
    }

    /// Fails the receives that are posted in the chosen places, or only those of them that name `from`.
    pub fn fail_receives(
        &mut self,
        is_chosen: impl Fn(Place) -> bool,
        from: Option<PeerId>,
        detail: &ErrorDetail,
    ) {
        for place in self.places().filter(|&place| is_chosen(place)) {
            let posted = self.match_queues(place).posted.iter();
            let chosen =
                posted.filter(|(_, pattern, _)| from.is_none_or(|it| it == pattern.source()));
            for (node, tag) in
                chosen.map(|(node, pattern, _)| (node, pattern.tag())).collect::<Vec<_>>()
            {
                self.fail_posted(place, node, tag, detail.clone());
            }
        }
    }

    fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        let queues = self.rx_contexts.iter().flat_map(|ctx| &ctx.queues);
        let posted = queues.flat_map(|match_queues| {
            match_queues.posted.patterns().map(|pattern| pattern.source())
        });
        let landing = self.rndv_ops.iter().filter_map(|(_, rndv)| match &rndv.landing {
            Destination::Receive(envelope, _) => Some(envelope.peer),
            _ => None,
        });
        posted.chain(landing)
    }

    pub fn sweep_peers(&mut self) {
        if self.peers.is_due_for_sweep() {
            let senders =
                self.unexpected_msgs().map(|(_, unexpected_msg)| unexpected_msg.envelope.peer);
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
        for lane in self.connections.lanes() {
            let connection = &mut self.connections[lane];
            // A peer that we are not reading cannot be heard.
            let owes = (!connection.is_at_rest() || awaited.contains(&connection.peer))
                && !self.budget.holds(lane);
            let is_silent = !std::mem::take(&mut connection.was_heard) && owes;
            connection.silent_looks = if is_silent { connection.silent_looks + 1 } else { 0 };
            if connection.silent_looks > SILENT_LOOKS {
                self.abort_later(
                    lane,
                    LaneError::new(
                        Error::TIMEDOUT,
                        "it has been silent for longer than FI_PEER_TIMEOUT",
                    ),
                );
            } else if is_silent && !lane.is_placeholder() {
                self.ping(lane, 0);
            }
        }
    }
}
