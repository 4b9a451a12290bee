//! One port for all the shards of a scalable endpoint. The first listens, and hands callers on.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::session::Paths;
use super::{LISTENER, Tcp, lane_id};
use crate::error::{Error, Result};
use crate::limits::SHARDS;
use crate::link::api::{LaneError, Sink};
use crate::link::hello::{self, PREAMBLE_SIZE, Refusal};
use crate::link::listener;
use crate::sys::poll::EventFd;
use crate::sys::socket::Socket;

/// What a further shard has in place of a listener.
pub struct Inbox {
    /// Nothing has been read from them.
    callers: Mutex<Vec<Socket>>,
    bell: EventFd,
}

pub struct SharedPort {
    pub bound: SocketAddr,
    paths: Paths,
    inboxes: Mutex<[Weak<Inbox>; SHARDS]>,
}

impl Tcp {
    /// For the first shard.
    pub fn share_port(&mut self) -> Arc<SharedPort> {
        let (bound, paths) = (self.bound, &self.paths);
        let new = || SharedPort {
            bound,
            paths: paths.clone(),
            inboxes: Mutex::new([const { Weak::new() }; SHARDS]),
        };
        self.shared_port.get_or_insert_with(|| Arc::new(new())).clone()
    }

    /// For any other.
    pub fn take_calls_from(&mut self, port: &SharedPort) -> Result<()> {
        let inbox = Arc::new(Inbox { callers: Mutex::default(), bell: EventFd::new()? });
        self.watchlist.add(inbox.bell.raw(), lane_id(0).token(LISTENER))?;
        port.inboxes.lock()[usize::from(self.identity.shard())] = Arc::downgrade(&inbox);
        (self.inbox, self.paths) = (Some(inbox), port.paths.clone());
        Ok(())
    }

    pub(super) fn takes_calls(&self) -> bool {
        !self.listeners.is_empty() || self.inbox.is_some()
    }

    pub(super) fn empty_inbox(&mut self, sink: &mut impl Sink) {
        let Some(inbox) = self.inbox.as_ref().filter(|inbox| inbox.bell.clear()) else { return };
        let callers = std::mem::take(&mut *inbox.callers.lock());
        for socket in callers {
            if let Err(error) = self.answer(socket, sink) {
                listener::report_shortage(&LaneError::os("cannot accept", error));
            }
        }
    }

    /// Looks whom a caller wants, before its hello is read. False while it has not said, or if it has gone to another shard.
    pub(super) fn keep_caller(&mut self, index: usize) -> bool {
        let (lane, mut start) = (&mut self.lanes[index], [0; PREAMBLE_SIZE + 1]);
        let called = match lane.wire.socket.peek(&mut start) {
            Err(Error::AGAIN) => return false,
            peeked => hello::called(&start[..peeked.unwrap_or(0)]),
        };
        lane.is_kept = true;
        let Some(shard) = called.filter(|&it| it != self.identity.shard()) else { return true };
        let wire = self.take_out(index).wire;
        self.watchlist.remove(wire.socket.raw());
        let inbox = |port: &Arc<SharedPort>| port.inboxes.lock()[usize::from(shard)].upgrade();
        match (self.shared_port.as_ref().and_then(inbox), wire.socket.duplicate()) {
            (None, _) => listener::refuse(&wire.socket, Refusal::Context),
            (_, Err(error)) => {
                listener::report_shortage(&LaneError::os("cannot accept", error));
                listener::refuse(&wire.socket, Refusal::Resources);
            }
            (Some(inbox), Ok(socket)) => {
                inbox.callers.lock().push(socket);
                inbox.bell.signal();
            }
        }
        false
    }
}
