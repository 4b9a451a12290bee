//! Two lanes to one peer: both sides connected at once, or the peer gave one up during a partition.
//!
//! A ping on the older lane tells which. After a simultaneous connect, one side moves its requests to the
//! other's lane, because tcp spends a packet on each acknowledgement that no reply carries.
//! It then ends its own, which would only hold a descriptor on each side.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::link::api::{Header, LaneId};
use crate::link::caps::LinkFlags;
use crate::proto::engine::Core;
use crate::proto::wire::kind;

/// A lane that is never at rest for a round trip is in no hurry to be left.
const MOST_TRIES: u32 = 64;

impl Core {
    /// Until the answer, no send on `older` counts as delivered without an answer of its own.
    pub fn probe_both(&mut self, older: LaneId, newer: LaneId) {
        self.connections[older].is_tentative |= !older.has(LinkFlags::SAME_HOST);
        self.ping(older, 0);
        self.ping(newer, 0);
    }

    /// `tag` is the lane's count of frames once the ping has left.
    pub fn ping(&mut self, lane: LaneId, id: u32) {
        let connection = &self.connections[lane];
        let tag = connection.traffic.frames() + connection.replies.len() as u64 + 1;
        self.connections.reply(lane, Header { kind: kind::PING, id, tag, ..Header::default() });
    }

    pub fn on_ping(&mut self, lane: LaneId, ping: &Header) {
        let data = self.connections[lane].incarnation.unwrap_or(0);
        self.connections.reply(lane, Header { kind: kind::PONG, data, ..*ping });
    }

    pub fn on_pong(&mut self, lane: LaneId, header: &Header) {
        self.connections[lane].is_tentative = false;
        self.leave_crossed(lane, header);
    }

    /// Once the peer has read all that we sent on `lane`, nothing on the other can overtake it.
    fn leave_crossed(&mut self, lane: LaneId, pong: &Header) {
        let connection = &self.connections[lane];
        let peer = &self.peers[connection.peer];
        let &[first, second] = &peer.lanes[..] else { return };
        let other = if first == lane { second } else { first };
        // The incarnations decide which side moves. They are equal for a lane to ourselves.
        if peer.lane != Some(lane)
            || !connection.is_initiator
            || lane.has(LinkFlags::RDMA)
            || self.connections[other].has_hung_up
            || connection.incarnation <= Some(pong.data)
            || self.connections[other].incarnation != connection.incarnation
        {
            return;
        }
        if connection.is_at_rest() && connection.traffic.frames() == pong.tag {
            self.peers[connection.peer].lane = Some(other);
            self.plan_leaving(lane, Duration::ZERO);
        } else if pong.id < MOST_TRIES {
            self.ping(lane, pong.id + 1);
        }
    }
}
