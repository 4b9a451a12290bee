//! Getting a lane to a peer. While the peer cannot be reached, its requests wait on a connection with none.

use std::time::{Duration, Instant};

use super::peers::PeerId;
use super::{ConnId, Connection, Lifetime};
use crate::config::alert::alert;
use crate::config::log::log;
use crate::error::{Error, Failure};
use crate::link::api::{Ending, Identity, LaneError, LaneId, Origin, Shard};
use crate::proto::engine::{Core, Engine};

/// A listener whose backlog is full answers nothing, like a host that is down. It gets the time that
/// the kernel gives a silent host on an open connection.
const SILENT_LISTENER_PATIENCE: Duration = Duration::from_secs(15 * 60);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

impl Engine {
    /// The connection for a request. It fails once if earlier sends to the peer may have been lost
    /// and nothing has said so.
    #[inline]
    pub fn conn_to(&mut self, peer: PeerId) -> Result<ConnId, Failure> {
        self.core.peers[peer].ready_conn().map_or_else(|| self.report_or_connect(peer), Ok)
    }

    #[cold]
    fn report_or_connect(&mut self, peer: PeerId) -> Result<ConnId, Failure> {
        match self.core.peers[peer].unreported.take() {
            Some(fault) => Err(self.core.explain(peer, &fault)),
            None => self.connect_to(peer),
        }
    }

    /// Makes the connection that will carry our requests to a peer.
    #[cold]
    pub fn connect_to(&mut self, peer: PeerId) -> Result<ConnId, Failure> {
        // If the peer has just connected to us, its lane serves both.
        let (address, shard) = (self.core.peers[peer].address.clone(), self.core.peers[peer].shard);
        self.transport.look_for_callers(&mut self.core);
        // That may have swept the peer away: one from a shared vector has no route to keep it.
        let first = self.core.peers.at(&address);
        let peer = self.core.peers.shard_of(first, shard);
        if let Some(conn) = self.core.peers[peer].conn {
            return Ok(conn);
        }
        let conn = self.core.park(peer);
        let own = self.core.conns.lifetime(conn);
        if let Err(fault) = self.connect(conn) {
            let detail = self.core.explain(peer, &fault);
            self.core.on_closed(conn, &fault);
            return Err(detail);
        }
        let text = || format!("{address}: it called, and its connection ended at once");
        self.core.conns.live(own).ok_or_else(|| Failure::new(Error::CONNRESET, text()))
    }

    pub(super) fn reconnect(&mut self, conn: ConnId) {
        let own = self.core.conns.lifetime(conn);
        self.transport.look_for_callers(&mut self.core);
        if self.core.awaits_lane(own)
            && let Err(fault) = self.connect(conn)
        {
            self.core.on_closed(conn, &fault);
        }
    }

    /// Gives a connection its lane, or plans another try.
    fn connect(&mut self, conn: ConnId) -> Result<(), LaneError> {
        let (peer, own) = (self.core.conns[conn].peer, self.core.conns.lifetime(conn));
        let (address, shard) = (self.core.peers[peer].address.clone(), self.core.peers[peer].shard);
        let mut made = self.transport.connect(&address, shard);
        while made.as_ref().is_err_and(|fault| fault.error == Error::MFILE) && self.drop_needless()
        {
            // Ending one lane may deliver the hello of another, from this very peer.
            if !self.core.awaits_lane(own) {
                return Ok(());
            }
            made = self.transport.connect(&address, shard);
        }
        match made {
            Ok(lane) => {
                self.core.on_moved(conn, lane);
                self.core.conns[conn].is_initiator = true;
            }
            Err(fault) => {
                let pause = self.core.pause_after(peer, &fault).ok_or(fault)?;
                self.core.plan_retry(conn, pause);
            }
        }
        Ok(())
    }
}

impl Core {
    fn awaits_lane(&self, own: Lifetime) -> bool {
        self.conns.live(own).is_some_and(|conn| !self.conns[conn].has_lane())
    }

    fn add_connection(&mut self, peer: PeerId) -> ConnId {
        let conn = self.conns.insert(Box::default());
        (self.conns[conn].peer, self.conns[conn].source) = (peer, self.peers[peer].first);
        let peer = &mut self.peers[peer];
        peer.conns.push(conn);
        peer.conn.get_or_insert(conn);
        conn
    }

    /// Takes a lane that the peer made. It goes to what was waiting to reach the peer, if anything.
    pub(super) fn add_caller(&mut self, lane: LaneId, first: PeerId, shard: Shard) -> ConnId {
        let peer = self.peers.shard_of(first, shard);
        let waiting = self.peers[peer].conns.iter().copied().find(|&it| !self.conns[it].has_lane());
        let conn = waiting.unwrap_or_else(|| self.add_connection(peer));
        self.on_moved(conn, lane);
        conn
    }

    /// Chooses the peer for a caller that is not where it says. Two live endpoints are never one peer.
    pub fn on_identify(&mut self, lane: LaneId, identity: &Identity, origin: Origin) {
        if self.conns.on(lane) != ConnId::NONE {
            return;
        }
        let has_life = |peer: PeerId, is_same: bool| {
            let lives = self.peers.all_conns(peer).filter_map(|it| self.conns[it].incarnation);
            let own = Identity::life(identity.incarnation);
            lives.into_iter().any(|other| (Identity::life(other) == own) == is_same)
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
        self.add_caller(lane, peer, identity.shard());
    }

    fn park(&mut self, peer: PeerId) -> ConnId {
        let conn = self.add_connection(peer);
        let connection = &mut self.conns[conn];
        (connection.is_tentative, connection.is_parked) = (true, true);
        conn
    }

    /// How long until a failed connect is tried again. `None` if it is not.
    pub(super) fn pause_after(&mut self, peer: PeerId, fault: &LaneError) -> Option<Duration> {
        if fault.ending != Ending::Unreached || self.cm.msg_conn.is_some() {
            return None;
        }
        let shards = || self.peers.shards(self.peers[peer].first);
        let was_heard = shards().any(|it| self.peers[it].incarnation.is_some());
        let peer = &mut self.peers[peer];
        // Tries in silence would go on for minutes, and look like a hang.
        if fault.error == Error::TIMEDOUT
            && !std::mem::replace(&mut self.cm.has_alerted_silence, true)
        {
            alert(format_args!("{} does not answer; still trying", peer.address));
        }
        let absence = peer.absent_since.get_or_insert_with(Instant::now).elapsed();
        let patience = match fault.error {
            Error::AGAIN => Duration::MAX,
            Error::TIMEDOUT => SILENT_LISTENER_PATIENCE,
            _ if was_heard => Duration::ZERO,
            _ => self.settings.connect_timeout,
        };
        let pause = (absence / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        log!(Debug, self.domain.provider(), EpCtrl, "{}: {}", peer.address, fault.cause);
        (absence < patience).then_some(pause)
    }

    /// Starts over with the operations of a connection that has ended, none of which reached the peer.
    pub(super) fn carry_over(&mut self, ended: &Connection, pause: Duration) {
        let to = self.peers[ended.peer].conn.unwrap_or_else(|| {
            let waiting = self.park(ended.peer);
            self.conns[waiting].silent_looks = ended.silent_looks;
            self.plan_retry(waiting, pause);
            waiting
        });
        self.tx.requeue(&ended.tx, to, &mut self.conns);
    }

    /// Puts a connection, none of whose frames has left, on `lane`.
    pub fn on_moved(&mut self, conn: ConnId, lane: LaneId) {
        self.conns.set_lane(conn, lane);
        self.cm.retries.cancel(conn);
        self.conns[conn].is_parked = false;
        if self.conns[conn].tx.queued() > 0 {
            self.conns.schedule(conn);
        }
    }
}
