//! The one connection of an `FI_EP_MSG` endpoint, and which channel carries it.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::Connection;
use crate::address::Address;
use crate::link::api::{ChannelId, Fault, Identity};
use crate::link::{Call, Statement};
use crate::object::event_queue::{Event, EventQueue, Subject};
use crate::proto::completion::Problem;
use crate::proto::engine::Core;

pub enum Stage {
    Idle,
    Calling,
    /// The channel that the answer promises has not opened yet.
    Accepted(Statement),
    /// We will accept with this data once a verbs channel has opened, or tcp has to serve. A caller
    /// that heard sooner could have its next request reported ahead of this connection.
    Choosing(Vec<u8>),
    Connected,
    /// With what receives posted from now on are told.
    Ended(Problem),
}

pub struct Line {
    pub stage: Stage,
    pub call: Option<Call>,
    pub channel: Option<ChannelId>,
    /// Of the peer, once the channel has opened.
    pub incarnation: Option<u64>,
    /// Why the channel closed.
    pub fault: Option<Fault>,
    pub peer: Option<Address>,
    pub subject: Subject,
    pub events: Option<Arc<EventQueue>>,
}

impl Line {
    pub fn has_events(&self) -> bool {
        self.events.is_some()
    }

    pub fn report(&self, kind: u32, data: &[u8]) {
        let event = Event::connection(kind, self.subject.fid, 0, data);
        self.events.as_ref().inspect(|events| events.push(event));
    }
}

impl Core {
    /// Whether this endpoint may have the channel. A connected one has only its line.
    pub fn admits(&mut self, channel: ChannelId, peer: &Identity) -> bool {
        let Some(line) = &mut self.line else { return true };
        if matches!(line.stage, Stage::Calling | Stage::Accepted(_)) {
            line.channel.get_or_insert(channel);
        }
        let is_line = line.channel == Some(channel) && line.fault.is_none();
        if is_line {
            line.incarnation = Some(peer.incarnation);
        }
        is_line
    }

    pub fn note_end_of_line(&mut self, channel: ChannelId, fault: &Fault) {
        if let Some(line) = self.line.as_mut().filter(|line| line.channel == Some(channel)) {
            line.fault.get_or_insert_with(|| fault.clone());
            self.peers.remove_route(0);
        }
    }

    pub fn line(&mut self) -> &mut Line {
        self.line.as_mut().expect("only a connected endpoint gets here")
    }

    pub fn take_line(&mut self, channel: ChannelId) {
        let line = self.line();
        line.channel = Some(channel);
        let address = line.peer.clone().expect("a call has a peer");
        let peer = self.peers.at(&address);
        self.add_connection(channel, Connection::new(peer, false));
    }
}

/// No event may name an endpoint that has been closed.
impl Drop for Line {
    fn drop(&mut self) {
        if let Some(events) = &self.events {
            events.withdraw(self.subject.fid);
        }
    }
}
