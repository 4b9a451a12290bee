//! Two channels to one peer: both sides dialled at once, or the peer gave one up during a partition.
//!
//! A ping on the older channel tells which. After a crossing, one side moves its requests to the
//! other's channel, because tcp spends a packet on each acknowledgement that no reply carries.
//! It then ends its own, which would only hold a descriptor on each side.
#![forbid(unsafe_code)]

use std::time::Duration;

use crate::link::api::{ChannelId, Header};
use crate::link::caps::LinkFlags;
use crate::proto::engine::Core;
use crate::proto::wire::kind;

/// A channel that is never at rest for a round trip is in no hurry to be left.
const MOST_TRIES: u32 = 64;

impl Core {
    /// Until the answer, no send on `older` counts as delivered without an answer of its own.
    pub fn probe_both(&mut self, older: ChannelId, newer: ChannelId) {
        self.connections[older].is_tentative |= !older.has(LinkFlags::SAME_HOST);
        self.ping(older, 0);
        self.ping(newer, 0);
    }

    /// `tag` is the channel's count of frames once the ping has left.
    pub fn ping(&mut self, channel: ChannelId, id: u32) {
        let connection = &self.connections[channel];
        let tag = connection.traffic.frames_sent + connection.replies.len() as u64 + 1;
        self.connections.reply(channel, Header { kind: kind::PING, id, tag, ..Header::default() });
    }

    pub fn on_ping(&mut self, channel: ChannelId, ping: &Header) {
        let data = self.connections[channel].incarnation.unwrap_or(0);
        self.connections.reply(channel, Header { kind: kind::PONG, data, ..*ping });
    }

    pub fn on_pong(&mut self, channel: ChannelId, header: &Header) {
        self.connections[channel].is_tentative = false;
        self.leave_crossed(channel, header);
    }

    /// Once the peer has read all that we sent on `channel`, nothing on the other can overtake it.
    fn leave_crossed(&mut self, channel: ChannelId, pong: &Header) {
        let connection = &self.connections[channel];
        let peer = &self.peers[connection.peer];
        let &[first, second] = &peer.channels[..] else { return };
        let other = if first == channel { second } else { first };
        // The incarnations decide which side moves. They are equal for a channel to ourselves.
        if peer.channel != Some(channel)
            || !connection.is_dialled
            || channel.has(LinkFlags::RDMA)
            || self.connections[other].has_hung_up
            || connection.incarnation <= Some(pong.data)
            || self.connections[other].incarnation != connection.incarnation
        {
            return;
        }
        if connection.is_at_rest() && connection.traffic.frames_sent == pong.tag {
            self.peers[connection.peer].channel = Some(other);
            self.plan_leaving(channel, Duration::ZERO);
        } else if pong.id < MOST_TRIES {
            self.ping(channel, pong.id + 1);
        }
    }
}
