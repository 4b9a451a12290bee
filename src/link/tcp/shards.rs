//! One port for all the shards of a scalable endpoint. Any of them may be the only one that is being
//! driven, so each accepts, and hands a caller to the shard that its hello names.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::session::Paths;
use super::{LISTENER, Tcp, lane_id, sockets};
use crate::error::{Error, Result};
use crate::limits::SHARDS;
use crate::link::api::{LaneError, Shard, Sink};
use crate::link::hello::{self, PREAMBLE_SIZE, Refusal};
use crate::link::listener;
use crate::sys::poll::EventFd;
use crate::sys::socket::Socket;

struct Inbox {
    /// Nothing has been read from them.
    callers: Mutex<Vec<Socket>>,
    bell: EventFd,
}

type Inboxes = [Weak<Inbox>; SHARDS];

pub struct SharedPort {
    pub bound: SocketAddr,
    listeners: Vec<Arc<Socket>>,
    paths: Paths,
    /// Locked from an accept to its hand-over, so that a shard which looks for callers misses none.
    inboxes: Mutex<Inboxes>,
}

/// One shard's part in that.
pub struct Share {
    port: Arc<SharedPort>,
    inbox: Arc<Inbox>,
}

/// The shard that a caller's unread hello names. `FI_EAGAIN` if it has not got so far yet.
fn called(caller: &Socket) -> Result<Option<Shard>> {
    let mut start = [0; PREAMBLE_SIZE + 1];
    let len = caller.peek(&mut start)?;
    let is_unsaid =
        len < start.len() && hello::may_start_hello(&start[..len]) && !caller.has_hung_up();
    // Bytes that stay unread must not keep waking the endpoint.
    sockets::report_input_from(caller, if is_unsaid { start.len() as i32 } else { 1 });
    if is_unsaid { Err(Error::AGAIN) } else { Ok(hello::called(&start[..len])) }
}

fn hand_over(caller: Socket, to: Option<&Weak<Inbox>>) {
    let Some(inbox) = to.and_then(Weak::upgrade) else {
        return listener::refuse(&caller, Refusal::Context);
    };
    inbox.callers.lock().push(caller);
    inbox.bell.signal();
}

impl Tcp {
    /// For the first shard.
    pub fn share_port(&mut self) -> Result<Arc<SharedPort>> {
        if let Some(share) = &self.share {
            return Ok(share.port.clone());
        }
        self.listeners.iter().for_each(|listener| sockets::accept_only_with_data(listener));
        let port = Arc::new(SharedPort {
            bound: self.bound,
            listeners: self.listeners.clone(),
            paths: self.paths.clone(),
            inboxes: Mutex::new([const { Weak::new() }; SHARDS]),
        });
        self.open_inbox(&port).map(|()| port)
    }

    /// For any other.
    pub fn take_calls_from(&mut self, port: &Arc<SharedPort>) -> Result<()> {
        self.paths = port.paths.clone();
        self.open_inbox(port)?;
        port.listeners.iter().try_for_each(|listener| self.listen_on(listener.clone()))
    }

    fn open_inbox(&mut self, port: &Arc<SharedPort>) -> Result<()> {
        let inbox = Arc::new(Inbox { callers: Mutex::default(), bell: EventFd::new()? });
        self.watchlist.add(inbox.bell.raw(), lane_id(0).token(LISTENER))?;
        port.inboxes.lock()[usize::from(self.identity.shard())] = Arc::downgrade(&inbox);
        self.share = Some(Share { port: port.clone(), inbox });
        Ok(())
    }

    /// Accepts one. `None` if it was another shard's.
    pub(super) fn next_caller(&self, listener: &Socket) -> Result<Option<Socket>> {
        let Some(share) = &self.share else { return listener.accept().map(Some) };
        let inboxes = share.port.inboxes.lock();
        let caller = listener.accept()?;
        match called(&caller) {
            Ok(Some(shard)) if shard != self.identity.shard() => {
                hand_over(caller, inboxes.get(usize::from(shard)));
                Ok(None)
            }
            _ => Ok(Some(caller)),
        }
    }

    pub(super) fn empty_inbox(&mut self, sink: &mut impl Sink) {
        let Some(share) = self.share.as_ref().filter(|it| it.inbox.bell.clear()) else { return };
        let callers = std::mem::take(&mut *share.inbox.callers.lock());
        for caller in callers {
            if let Err(error) = self.answer(caller, sink) {
                listener::report_shortage(&LaneError::os("cannot accept", error));
            }
        }
    }

    /// For a caller that was taken before it spoke, or by an endpoint with one shard. False while it
    /// has named no shard, or if it is another shard's.
    pub(super) fn keep_caller(&mut self, index: usize) -> bool {
        let lane = &mut self.lanes[index];
        let called = called(&lane.wire.socket);
        lane.is_kept = called != Err(Error::AGAIN);
        let Some(shard) = called.ok().flatten().filter(|&it| it != self.identity.shard()) else {
            return lane.is_kept;
        };
        let wire = self.take_out(index).wire;
        self.watchlist.remove(wire.socket.raw());
        let inboxes = self.share.as_ref().map(|share| share.port.inboxes.lock());
        match wire.socket.duplicate() {
            Ok(caller) => {
                hand_over(caller, inboxes.as_ref().and_then(|it| it.get(usize::from(shard))))
            }
            Err(_) => listener::refuse(&wire.socket, Refusal::Resources),
        }
        false
    }
}
