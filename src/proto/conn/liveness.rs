//! Peers coming and going. A lost peer fails its own operations and nobody else's.

use std::time::Duration;

use hashbrown::HashSet;

use super::peers::PeerId;
use super::{ConnId, Connection};
use crate::config::alert::{alert, echo};
use crate::config::launcher::{self, Milestone};
use crate::config::log::log;
use crate::error::{Error, Failure};
use crate::link::api::{Ending, Identity, LaneError, LaneId};
use crate::proto::engine::Core;
use crate::proto::rx::Place;
use crate::proto::wire::Queue;
use crate::stats::Way;

/// A peer is declared dead after this many looks in a row, each with a ping, find it silent.
/// Counting looks rather than time means that our own absence never counts against it.
const SILENT_LOOKS: u32 = 4;
/// Lost peers that are named on standard error. A server's clients may die all day.
const NAMED_LOSSES: u64 = 8;

impl Core {
    pub(super) fn explain(&self, peer: PeerId, fault: &LaneError) -> Failure {
        Failure::new(fault.error, format!("{}: {}", self.peers[peer].address, fault.cause))
    }

    /// An error that the peer on `conn` has reported.
    #[cold]
    pub fn blame(&self, conn: ConnId, error: Error, cause: &'static str) -> Failure {
        self.explain(self.conns[conn].peer, &LaneError::new(error, cause))
    }

    pub(super) fn abort_later(&mut self, conn: ConnId, fault: LaneError) {
        if !self.cm.aborting.iter().any(|(aborting, _)| *aborting == conn) {
            self.cm.aborting.push((conn, fault));
        }
        self.needs_attention = true;
    }

    pub fn on_opened(&mut self, lane: LaneId, identity: &Identity) {
        let mut conn = self.conns.on(lane);
        if conn == ConnId::NONE {
            let peer = self.peers.at(&identity.address);
            conn = self.add_caller(lane, peer, identity.shard());
        }
        if !self.admits(lane, identity) {
            let fault = LaneError::new(Error::ISCONN, "it called a connected endpoint");
            return self.abort_later(conn, fault);
        }
        launcher::note(Milestone::Sent);
        let connection = &mut self.conns[conn];
        (connection.is_tentative, connection.was_heard) = (false, true);
        connection.incarnation = Some(identity.incarnation);
        let (peer, has_called) = (connection.peer, !connection.is_initiator);
        let first = &mut self.peers[connection.source];
        self.stats.reconnects += u64::from(std::mem::take(&mut first.is_lost));
        first.is_suspect = false;
        if has_called {
            self.note_successor(self.conns[conn].source, identity);
        }
        let known = &mut self.peers[peer];
        known.unreported.take_if(|fault| fault.ending == Ending::Unreached);
        (known.incarnation, known.absent_since) = (Some(identity.incarnation), None);
        self.find_place(conn);
        // Handshakes do not end in the order of the peer's lives, so a lane to another
        // incarnation is not ended here. The ping ends whichever leads nowhere.
        for older in self.peers[peer].conns.clone() {
            let is_other = older != conn && !self.conns[older].has_hung_up;
            let Some(incarnation) = self.conns[older].incarnation.filter(|_| is_other) else {
                continue;
            };
            self.probe_both(older, conn);
            // A host that crashed and came back never hung up, and its new call is the better guess.
            if incarnation != identity.incarnation && !self.conns[conn].is_initiator {
                self.peers[peer].conn = Some(conn);
            }
        }
    }

    /// A successor that calls is owed its answer, and nothing that was sent to the dead.
    fn note_successor(&mut self, first: PeerId, caller: &Identity) {
        for peer in self.peers.shards(first).collect::<Vec<_>>() {
            let known = &mut self.peers[peer];
            if known.incarnation.map(Identity::life) != Some(Identity::life(caller.incarnation))
                && let Some(loss) = known.unreported.take()
                && loss.ending != Ending::Unreached
            {
                self.alert_loss(peer, &loss);
            }
        }
    }

    /// Our operations fail now. What the peer left is still to be delivered.
    pub fn on_hung_up(&mut self, conn: ConnId, fault: &LaneError) {
        let connection = &mut self.conns[conn];
        if std::mem::replace(&mut connection.has_hung_up, true) {
            return;
        }
        let (peer, incarnation) = (connection.peer, connection.incarnation);
        let (detail, loss) = (self.explain(peer, fault), self.loss_of(&self.conns[conn], fault));
        self.report_loss(peer, incarnation, loss);
        self.stop_using(peer, conn);
        if self.cm.msg_conn.is_some() {
            self.peers.remove_route(0);
        }
        self.fail_transmits(conn, None, &detail);
        self.lose_those_at_sender(conn, &detail);
    }

    pub fn on_closed(&mut self, conn: ConnId, fault: &LaneError) {
        // A write is reported only while its connection exists.
        self.settle_landings(Some(conn));
        let connection = self.conns.remove(conn);
        let (peer, detail) = (connection.peer, self.explain(connection.peer, fault));
        self.cm.aborting.retain(|(aborting, _)| *aborting != conn);
        self.cm.retries.cancel(conn);
        self.cm.succession.note_end(conn, &mut self.needs_attention);
        self.note_end_of_msg_conn(connection.lane(), fault);
        self.peers[peer].conns.retain(|&other| other != conn);
        self.stop_using(peer, conn);
        self.end_inbound(conn, &connection.rx, &detail);
        if connection.has_lane()
            && !connection.is_open()
            && let Some(pause) = self.pause_after(peer, fault)
        {
            return self.carry_over(&connection, pause);
        }
        self.keep_counts(&connection);
        if !connection.leaving.is_done {
            self.fail_connection(conn, &connection, fault, &detail);
        } else if connection.tx.has_operations() {
            self.carry_over(&connection, Duration::ZERO);
        }
        self.sweep_peers();
    }

    #[inline(never)]
    fn keep_counts(&mut self, ended: &Connection) {
        ended.add_to(&mut self.stats.ended);
        let (counts, bytes) = (ended.all_counts(), &mut self.peers[ended.peer].ended_bytes);
        for (way, _) in Way::ALL {
            bytes[way as usize] = bytes[way as usize].wrapping_add(counts.bytes(way));
        }
    }

    fn stop_using(&mut self, peer: PeerId, conn: ConnId) {
        let peer = &mut self.peers[peer];
        if peer.conn == Some(conn) {
            let is_usable = |other: &ConnId| !self.conns[*other].has_hung_up;
            peer.conn = peer.conns.iter().copied().rfind(is_usable);
            peer.conn.into_iter().for_each(|next| self.announce_switch(next));
        }
    }

    fn fail_connection(
        &mut self,
        conn: ConnId,
        connection: &Connection,
        fault: &LaneError,
        detail: &Failure,
    ) {
        if fault.is_orderly() {
            log!(Info, self.domain.provider(), EpCtrl, "{}", detail.cause);
        } else {
            log!(Warn, self.domain.provider(), EpCtrl, "{}", detail.cause);
        }
        // An inject is turned away until such a lane opens, and would try again for ever.
        let is_inject_waiting = connection.tx.has_refused_inject() && !connection.is_open();
        let refusal = is_inject_waiting.then(|| Box::new(fault.clone().with(Ending::Unreached)));
        let loss = self.loss_of(connection, fault).filter(|_| !connection.has_hung_up);
        self.report_loss(connection.peer, connection.incarnation, loss);
        let peer = &mut self.peers[connection.peer];
        peer.unreported = peer.unreported.take().or(refusal);
        self.fail_transmits(conn, Some(&connection.tx), detail);
        self.note_loss(connection.source, fault, detail);
    }

    /// What the next operation must be told, if completed sends may be lost and no later one fails.
    fn loss_of(&self, connection: &Connection, fault: &LaneError) -> Option<Box<LaneError>> {
        let traffic = connection.out.traffic();
        let arrived = traffic.frames().saturating_sub(fault.missing);
        (traffic.unanswered() > arrived.max(self.tx.accounted_for(&connection.tx))).then(|| {
            let cause = format!("{}, and sends that had completed may be lost", fault.cause);
            Box::new(LaneError::new(fault.error, cause))
        })
    }

    /// Leaves a loss for the next operation, unless that would be an answer to the peer's successor.
    fn report_loss(&mut self, peer: PeerId, life: Option<u64>, loss: Option<Box<LaneError>>) {
        let Some(loss) = loss else { return };
        let is_successor = |other: &Connection| {
            other.has_lane()
                && !other.is_initiator
                && other.incarnation.map(Identity::life) != life.map(Identity::life)
        };
        if self.peers.all_conns(self.peers[peer].first).any(|it| is_successor(&self.conns[it])) {
            self.alert_loss(peer, &loss);
        } else {
            self.peers[peer].unreported = Some(loss);
        }
    }

    /// Only once, because a server's clients may restart all day.
    fn alert_loss(&mut self, peer: PeerId, loss: &LaneError) {
        let text = self.explain(peer, loss).cause + "; another process now has its address";
        if std::mem::replace(&mut self.cm.has_alerted_loss, true) {
            log!(Warn, self.domain.provider(), EpData, "{text}");
        } else {
            alert(format_args!("{text}"));
        }
    }

    /// Fails the receives that name a peer which has vanished. They stay posted for one that closed
    /// its endpoint, or has not been heard of and may be yet to start.
    fn note_loss(&mut self, id: PeerId, fault: &LaneError, detail: &Failure) {
        let is_last = self.peers.all_conns(id).next().is_none();
        let peer = &mut self.peers[id];
        let has_vanished = !fault.is_orderly()
            && (fault.error != Error::CONNREFUSED || peer.is_lost || peer.is_suspect);
        peer.is_suspect = has_vanished && !is_last;
        if !is_last {
            return;
        }
        if has_vanished {
            if !std::mem::replace(&mut peer.is_lost, true) {
                self.name_lost_peer(&detail.cause);
            }
            self.fail_shared_receives_from(id, detail);
        }
        // A group cannot do without a member, however it went.
        let is_affected = |place: Place| has_vanished || place.queue == Queue::Internal;
        self.fail_receives(is_affected, Some(id), detail);
    }

    /// A program that waits on any source gets no error, so its user has to hear.
    fn name_lost_peer(&mut self, text: &str) {
        self.stats.peers_lost += 1;
        match self.stats.peers_lost {
            // A connected endpoint has an event for it.
            _ if self.cm.msg_conn.is_some() => {}
            ..NAMED_LOSSES => echo(format_args!("lost the peer {text}")),
            NAMED_LOSSES => {
                echo(format_args!("lost the peer {text}; FI_LOG_LEVEL=warn would name any more"))
            }
            _ => {}
        }
    }

    fn awaited_peers(&self) -> impl Iterator<Item = PeerId> {
        self.rx.posted_sources().chain(self.rndv.receives().map(|(_, envelope)| envelope.peer))
    }

    pub fn sweep_peers(&mut self) {
        if self.peers.is_due_for_sweep() {
            let senders = self.rx.unexpected_msgs().map(|(_, message)| message.envelope.peer);
            let in_use: Vec<PeerId> = self.awaited_peers().chain(senders).collect();
            self.peers.sweep(in_use.into_iter());
        }
    }

    pub(super) fn silence_period(&self) -> Option<Duration> {
        self.settings.peer_timeout.map(|timeout| timeout / SILENT_LOOKS)
    }

    pub fn look_for_silent_peers(&mut self) {
        (self.cm.alarm_is_due, self.needs_attention) = (true, true);
        let awaited: HashSet<PeerId> = self.awaited_peers().collect();
        for conn in self.conns.ids() {
            let connection = &mut self.conns[conn];
            // A peer that we are not reading cannot be heard.
            let owes = (!connection.tx.is_at_rest() || awaited.contains(&connection.source))
                && !self.rx.holds(conn);
            let is_silent = !std::mem::take(&mut connection.was_heard) && owes;
            connection.silent_looks = if is_silent { connection.silent_looks + 1 } else { 0 };
            if connection.silent_looks > SILENT_LOOKS {
                let cause = "it has been silent for longer than FI_PEER_TIMEOUT";
                self.abort_later(conn, LaneError::new(Error::TIMEDOUT, cause));
            } else if is_silent && connection.has_lane() {
                self.ping(conn, 0);
            }
        }
    }
}
