//! Connections: their making, their ending, and the state that the other parts keep for each.
#![forbid(unsafe_code)]

mod connect;
pub mod credit;
mod leaving;
mod liveness;
pub mod msg;
pub mod peers;
mod retries;
pub mod routes;
mod simultaneous;
mod succession;
mod table;
pub mod writer;

use self::credit::Credit;
use self::leaving::Leaving;
use self::msg::MsgConn;
use self::peers::PeerId;
use self::retries::Retries;
use self::succession::Succession;
pub use self::table::{ConnId, Conns, Lifetime};
use self::writer::Writer;
use super::engine::Engine;
use super::rx::RecvState;
use super::tx::queue::SendQueue;
use crate::hmem;
use crate::link::api::{Alarm, LaneError, LaneId};
use crate::stats::{self, ByLink, Counts, Protocol, Way};

/// An ordered exchange with a peer. An answer goes back on the connection of its request.
#[derive(Default)]
pub struct Connection {
    pub tx: SendQueue,
    pub rx: RecvState,
    pub credit: Credit,
    pub out: Writer,
    /// It lacks the sends of the fast path, which `all_counts` adds.
    pub counts: Counts,
    peer: PeerId,
    /// See `Peer::first`.
    source: PeerId,
    /// Nothing yet says that the peer will take our frames, so every send waits for an answer.
    is_tentative: bool,
    /// No request may leave: it has no lane yet, or we have agreed to its end.
    is_parked: bool,
    /// Its frames wait for those of an older connection: see `succession`.
    is_behind: bool,
    /// A frame has come since the last look for silent peers.
    was_heard: bool,
    is_scheduled: bool,
    /// This side made the lane.
    is_initiator: bool,
    /// The peer's, once the lane has opened.
    incarnation: Option<u64>,
    silent_looks: u32,
    /// The peer has gone, and only its frames are left.
    has_hung_up: bool,
    leaving: Leaving,
    life: u32,
}

impl Connection {
    #[inline(always)]
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// The peer that receives name.
    #[inline(always)]
    pub fn source(&self) -> PeerId {
        self.source
    }

    /// `LaneId::NONE` while the peer cannot be reached.
    #[inline(always)]
    pub fn lane(&self) -> LaneId {
        self.out.lane()
    }

    fn has_lane(&self) -> bool {
        self.lane() != LaneId::NONE
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.incarnation.is_some()
    }

    #[inline(always)]
    pub fn is_tentative(&self) -> bool {
        self.is_tentative
    }

    #[inline(always)]
    pub fn is_parked(&self) -> bool {
        self.is_parked
    }

    #[inline(always)]
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub fn has_hung_up(&self) -> bool {
        self.has_hung_up
    }

    #[inline(always)]
    pub fn note_heard(&mut self) {
        self.was_heard = true;
    }

    /// Whether a request may leave without regard to earlier ones.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.tx.is_clear() && !self.is_parked
    }

    pub fn all_counts(&self) -> Counts {
        let mut counts = self.counts;
        counts.add_many(Protocol::Eager, Way::Sent, self.out.traffic().fast_sends());
        counts
    }

    #[inline(never)]
    pub fn add_to(&self, links: &mut ByLink) {
        let frames = self.out.traffic().all();
        stats::add_connection(links, self.lane().link(), frames, &self.all_counts());
    }
}

/// The connections that are being made, ended or kept in order.
#[derive(Default)]
pub struct ConnManager {
    /// Only a connected endpoint has one.
    msg_conn: Option<Box<MsgConn>>,
    retries: Retries,
    succession: Succession,
    aborting: Vec<(ConnId, LaneError)>,
    /// The next look for silent peers has no alarm yet.
    alarm_is_due: bool,
    has_alerted_loss: bool,
    has_alerted_silence: bool,
}

impl ConnManager {
    pub fn has_work(&self) -> bool {
        self.alarm_is_due
            || !self.aborting.is_empty()
            || self.retries.is_due
            || self.succession.is_due
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_aborting(&self) -> bool {
        !self.aborting.is_empty()
    }
}

impl Engine {
    /// Ends a connection, after delivering what has already arrived on it.
    pub fn abort(&mut self, conn: ConnId, fault: LaneError) {
        match self.core.conns[conn].lane() {
            LaneId::NONE => self.core.on_closed(conn, &fault),
            lane => {
                // As at a close: either side has its memory back once the lane has ended.
                let has_hmem = self.core.has_hmem();
                has_hmem.then(hmem::await_peer_copies);
                self.transport.abort(lane, fault, &mut self.core);
                has_hmem.then(hmem::await_peer_copies);
            }
        }
    }

    pub fn attend_to_conns(&mut self) {
        while let Some((conn, fault)) = self.core.cm.aborting.pop() {
            self.abort(conn, fault);
        }
        if std::mem::take(&mut self.core.cm.alarm_is_due) {
            self.set_silence_alarm();
        }
        self.run_retries();
    }

    pub fn set_silence_alarm(&mut self) {
        if let Some(period) = self.core.silence_period() {
            self.transport.set_alarm(Alarm::Silence, period);
        }
    }
}
