//! The one connection of an `FI_EP_MSG` endpoint, and which lane carries it.

use std::sync::Arc;

use crate::address::Address;
use crate::error::Failure;
use crate::link::api::{Identity, LaneError, LaneId};
use crate::link::{CmMessage, CmSocket};
use crate::object::event_queue::{Event, EventQueue, Subject};
use crate::proto::engine::Core;

pub enum Stage {
    Idle,
    Calling,
    /// The lane that the answer promises has not opened yet.
    Accepted(CmMessage),
    /// We will accept with this data once a verbs lane has opened, or tcp has to serve. A caller
    /// that heard sooner could have its next request reported ahead of this connection.
    Choosing(Vec<u8>),
    Connected,
    /// With what receives posted from now on are told.
    Ended(Failure),
}

pub struct MsgConn {
    pub stage: Stage,
    pub call: Option<CmSocket>,
    pub lane: Option<LaneId>,
    /// Of the peer, once the lane has opened.
    pub incarnation: Option<u64>,
    /// Why the lane closed.
    pub fault: Option<LaneError>,
    pub peer: Option<Address>,
    pub subject: Subject,
    pub events: Option<Arc<EventQueue>>,
}

impl MsgConn {
    pub fn report(&self, kind: u32, data: &[u8]) {
        let event = Event::connection(kind, self.subject.fid, 0, data);
        self.events.as_ref().inspect(|events| events.push(event));
    }
}

impl Core {
    /// Makes a new endpoint a connected one, whose events are about `subject`.
    pub fn require_connection(&mut self, subject: Subject) {
        self.peers.ignore_addresses();
        let (call, lane, incarnation, fault, peer, events) = Default::default();
        let stage = Stage::Idle;
        let msg_conn = MsgConn { stage, call, lane, incarnation, fault, peer, subject, events };
        self.cm.msg_conn = Some(Box::new(msg_conn));
    }

    #[inline(always)]
    pub fn has_msg_conn(&self) -> bool {
        self.cm.msg_conn.is_some()
    }

    /// Whether this endpoint may have the lane. A connected one has only one.
    pub(super) fn admits(&mut self, lane: LaneId, peer: &Identity) -> bool {
        let Some(msg_conn) = &mut self.cm.msg_conn else { return true };
        if matches!(msg_conn.stage, Stage::Calling | Stage::Accepted(_)) {
            msg_conn.lane.get_or_insert(lane);
        }
        let is_own = msg_conn.lane == Some(lane) && msg_conn.fault.is_none();
        if is_own {
            msg_conn.incarnation = Some(peer.incarnation);
        }
        is_own
    }

    pub(super) fn note_end_of_msg_conn(&mut self, lane: LaneId, fault: &LaneError) {
        if let Some(msg_conn) = self.cm.msg_conn.as_mut().filter(|it| it.lane == Some(lane)) {
            msg_conn.fault.get_or_insert_with(|| fault.clone());
            self.peers.remove_route(0);
        }
    }

    pub fn msg_conn(&mut self) -> &mut MsgConn {
        self.cm.msg_conn.as_mut().expect("only a connected endpoint gets here")
    }

    pub fn adopt_lane(&mut self, lane: LaneId) {
        let msg_conn = self.msg_conn();
        msg_conn.lane = Some(lane);
        let address = msg_conn.peer.clone().expect("a call has a peer");
        let peer = self.peers.at(&address);
        self.add_caller(lane, peer, 0);
    }

    /// Has every address name the peer on `lane`.
    pub fn route_to(&mut self, lane: LaneId) {
        self.peers.connect(self.conns[self.conns.on(lane)].peer);
    }

    /// Ends every connection, for a transport that has been closed.
    pub fn close_all(&mut self, fault: &LaneError) {
        self.complete_sent_injects();
        self.conns.ids().into_iter().for_each(|conn| self.on_closed(conn, fault));
    }
}

/// No event may name an endpoint that has been closed.
impl Drop for MsgConn {
    fn drop(&mut self) {
        if let Some(events) = &self.events {
            events.withdraw(self.subject.fid);
        }
    }
}
