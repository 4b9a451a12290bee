//! Two lanes to one peer: both sides connected at once, or the peer gave one up during a partition.
//!
//! A ping on the older lane tells which. After a simultaneous connect, one side moves its requests to the
//! other's lane, because tcp spends a packet on each acknowledgement that no reply carries.
//! It then ends its own, which would only hold a descriptor on each side.

use std::time::Duration;

use super::ConnId;
use crate::link::api::Header;
use crate::link::caps::LinkFlags;
use crate::proto::engine::Core;
use crate::proto::wire::kind;

/// A connection that is never at rest for a round trip is in no hurry to be left.
const MOST_TRIES: u32 = 64;

impl Core {
    /// Until the answer, no send on `older` counts as delivered without an answer of its own.
    pub(super) fn probe_both(&mut self, older: ConnId, newer: ConnId) {
        let connection = &mut self.conns[older];
        connection.is_tentative |= !connection.lane().has(LinkFlags::SAME_HOST);
        self.ping(older, 0);
        self.ping(newer, 0);
    }

    /// `tag` is the connection's count of frames once the ping has left.
    pub(super) fn ping(&mut self, conn: ConnId, id: u32) {
        let connection = &self.conns[conn];
        let tag = connection.out.traffic().frames() + connection.tx.replies() as u64 + 1;
        self.conns.reply(conn, Header { kind: kind::PING, id, tag, ..Header::default() });
    }

    pub fn on_ping(&mut self, conn: ConnId, ping: &Header) {
        let data = self.conns[conn].incarnation.unwrap_or(0);
        self.conns.reply(conn, Header { kind: kind::PONG, data, ..*ping });
    }

    pub fn on_pong(&mut self, conn: ConnId, header: &Header) {
        self.conns[conn].is_tentative = false;
        self.leave_crossed(conn, header);
    }

    /// Once the peer has read all that we sent on `conn`, nothing on the other can overtake it.
    fn leave_crossed(&mut self, conn: ConnId, pong: &Header) {
        let connection = &self.conns[conn];
        let peer = &self.peers[connection.peer];
        let &[first, second] = &peer.conns[..] else { return };
        let other = if first == conn { second } else { first };
        // The incarnations decide which side moves. They are equal for a lane to ourselves.
        if peer.conn != Some(conn)
            || !connection.is_initiator
            || connection.lane().has(LinkFlags::RDMA)
            || self.conns[other].has_hung_up
            || connection.incarnation <= Some(pong.data)
            || self.conns[other].incarnation != connection.incarnation
        {
            return;
        }
        if connection.tx.is_at_rest() && connection.out.traffic().frames() == pong.tag {
            self.peers[connection.peer].conn = Some(other);
            self.plan_leaving(conn, Duration::ZERO);
        } else if pong.id < MOST_TRIES {
            self.ping(conn, pong.id + 1);
        }
    }
}
