//! Passive endpoints, which turn calls into connection requests on an event queue.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::job_secret;
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::limits::CONNECTION_BACKLOG;
use crate::link::{CmKind, CmListener, CmMessage, CmSocket, Secret};
use crate::object::Held;
use crate::object::event_queue::{Event, EventQueue};
use crate::object::fabric::Fabric;
use crate::object::progress::Progress;
use crate::provider::Provider;
use crate::sys::fork;
use crate::sys::poll::EventFd;
use crate::sys::watchlist::Watchlist;

/// A caller that waits to be accepted or rejected.
pub struct ConnectionRequest {
    pub own_address: Address,
    pub peer_address: Address,
    pub(super) call: CmSocket,
    /// Counts it against the backlog.
    _place: Arc<()>,
}

impl ConnectionRequest {
    pub fn socket(&self) -> RawFd {
        self.call.socket().raw()
    }

    pub fn reject(mut self, data: &[u8]) {
        // A caller that has gone needs no answer.
        let _ = self.call.say(&CmMessage::new(CmKind::Reject, data));
    }
}

/// Makes the event for a request and its data.
pub type Announcer = Box<dyn Fn(ConnectionRequest, &[u8]) -> Result<Event> + Send>;

#[derive(Default)]
struct State {
    listener: Option<CmListener>,
    events: Option<Held<EventQueue>>,
    /// Present once it listens.
    announce: Option<Announcer>,
    backlog: usize,
    places: Arc<()>,
}

pub struct Passive {
    state: Mutex<State>,
    watchlist: Arc<Watchlist>,
    secret: Secret,
    /// See `Address::named_by`.
    interface: Option<SocketAddr>,
    opened_in: u32,
    fabric: Held<Fabric>,
}

impl Passive {
    pub fn new(
        fabric: &Arc<Fabric>,
        auth_key: &[u8],
        interface: Option<SocketAddr>,
    ) -> Result<Self> {
        Ok(Self {
            state: Mutex::new(State { backlog: CONNECTION_BACKLOG, ..State::default() }),
            watchlist: Watchlist::long()?,
            secret: job_secret(auth_key)?,
            interface,
            opened_in: fork::generation(),
            fabric: Held::new(fabric),
        })
    }

    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        (self.opened_in == fork::generation()).then(|| self.state.lock()).ok_or(Error::OPBADSTATE)
    }

    fn before_listening(&self) -> Result<MutexGuard<'_, State>> {
        Some(self.state()?).filter(|state| state.announce.is_none()).ok_or(Error::OPBADSTATE)
    }

    pub fn address(&self) -> Result<Address> {
        let state = self.state()?;
        let listener = state.listener.as_ref().ok_or(Error::ADDRNOTAVAIL)?;
        Ok(listener.address().clone().named_by(self.interface))
    }

    pub fn set_address(&self, wanted: &Address) -> Result<()> {
        let mut state = self.before_listening()?;
        if state.listener.as_ref().is_none_or(|listener| listener.address() != wanted) {
            let address = wanted.ip().ok_or(Error::INVAL)?;
            let listener = CmListener::new(address, self.secret.clone(), &self.watchlist);
            state.listener = Some(listener.inspect_err(|error| {
                log!(Warn, self.fabric.provider(), EpCtrl, "cannot listen at {wanted}: {error}")
            })?);
        }
        Ok(())
    }

    /// Frees its address for an active endpoint to take.
    pub fn give_up_address(&self) -> Result<Option<Address>> {
        Ok(self.before_listening()?.listener.take().map(|listener| listener.address().clone()))
    }

    pub fn set_backlog(&self, backlog: usize) -> Result<()> {
        self.state()?.backlog = backlog;
        Ok(())
    }

    pub fn bind(self: &Arc<Self>, queue: &Arc<EventQueue>) -> Result<()> {
        if self.before_listening()?.events.is_some() {
            log!(Warn, self.fabric.provider(), EpCtrl, "the endpoint already has an event queue");
            return Err(Error::INVAL);
        }
        queue.attach(self.clone())?;
        self.state()?.events = Some(Held::new(queue));
        Ok(())
    }

    pub fn listen(&self, announce: Announcer) -> Result<()> {
        let mut state = self.before_listening()?;
        state.events.as_ref().ok_or(Error::NOEQ)?;
        let Some(listener) = &state.listener else {
            log!(Warn, self.fabric.provider(), EpCtrl, "give a src_addr, or call fi_setname");
            return Err(Error::ADDRNOTAVAIL);
        };
        listener.open()?;
        state.announce = Some(announce);
        Ok(())
    }

    /// Returns the events about `fid` that the program had not read.
    pub fn close(self: &Arc<Self>, fid: usize) -> Vec<Event> {
        let Ok(events) = self.state().map(|mut state| state.events.take()) else {
            // The parent's endpoint lives on.
            std::mem::forget(self.clone());
            return Vec::new();
        };
        let Some(events) = events else { return Vec::new() };
        events.detach(&(self.clone() as Arc<dyn Progress>));
        events.withdraw(fid)
    }
}

impl Progress for Passive {
    fn progress(&self) {
        let Ok(mut state) = self.state() else { return };
        let State { listener, events, announce, backlog, places } = &mut *state;
        let (Some(listener), Some(events), Some(announce)) = (listener, events, announce) else {
            return;
        };
        for (mut call, data) in listener.take_requests() {
            // It fails only for a caller that has gone.
            let (Ok(own_address), Ok(peer_address)) = (call.own_address(), call.peer_address())
            else {
                continue;
            };
            let provider = self.fabric.provider();
            let stated = call.stated_address().filter(|_| provider == Provider::Verbs);
            let peer_address = stated.cloned().unwrap_or(peer_address);
            if Arc::strong_count(places) > *backlog {
                log!(Warn, provider, EpCtrl, "refused {peer_address}: the backlog is full");
                let _ = call.say(&CmMessage::new(CmKind::Busy, &[]));
                continue;
            }
            let _place = places.clone();
            match announce(ConnectionRequest { own_address, peer_address, call, _place }, &data) {
                Ok(event) => events.push(event),
                Err(error) => log!(Warn, provider, EpCtrl, "cannot report a request: {error}"),
            }
        }
    }

    fn arm(&self, _: &Arc<EventFd>) -> bool {
        true
    }

    fn watchlist(&self) -> &Arc<Watchlist> {
        &self.watchlist
    }
}
