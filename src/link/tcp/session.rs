//! What outlasts a lane's sockets: the key that lets another join it, and the routes to its peer.
#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use super::resume::Outage;
use super::{Tcp, listen};
use crate::address::Address;
use crate::config::alert::alert_once;
use crate::config::settings;
use crate::link::api::{Header, Shard};
use crate::link::fallback;
use crate::link::framing::ROUTES;
use crate::link::handshake::Role;
use crate::link::resuming::{self, Name};
use crate::sys::clock::{self, SECOND};
use crate::sys::interfaces::{Interface, source_for};

/// An entry of a `ROUTES` frame: whether it is a rail, and a socket address.
const ENTRY_SIZE: usize = 32;
const MOST_ROUTES: usize = 16;
/// The longest waits before a rail is tried again: if it has worked before, and if not.
const RETRY_PROVEN: u64 = 2 * SECOND;
const RETRY_UNPROVEN: u64 = 64 * SECOND;
/// For which a route that keeps stalling is left alone. It doubles each time.
const FIRST_SHUNNING: u64 = 60 * SECOND;

/// This endpoint's side of the routes.
#[derive(Clone)]
pub struct Paths {
    can_resume: bool,
    pub max_rails: usize,
    pub streams: usize,
    /// See `LinkChoice::rails`.
    rails: Vec<Interface>,
    /// The payload of our `ROUTES` frame. Empty if there is only one.
    list: Vec<u8>,
}

/// An address at which the peer listens.
pub struct Route {
    pub to: SocketAddr,
    pub is_rail: bool,
    /// The peer has been seen there, so a refusal is its own.
    pub is_trusted: bool,
    /// We have called it there.
    pub is_proven: bool,
    pub retry_at: u64,
    failures: u32,
    /// Times that it has stalled with no failed call since.
    stalls: u32,
    shunned_until: u64,
}

pub struct Session {
    pub name: Name,
    pub key: Arc<[u8]>,
    /// The peer's.
    pub shard: Shard,
    /// The side that made the lane. It chooses the socket to resume on.
    pub leads: bool,
    /// How many times it has chosen one.
    pub epoch: u32,
    pub can_resume: bool,
    pub outage: Option<Outage>,
    pub routes: Vec<Route>,
    /// The peer's end of the main socket. None behind address translation.
    pub main: Option<IpAddr>,
    /// When to look again for rails that could be added.
    pub next_look: u64,
}

impl Paths {
    pub fn configured() -> Self {
        Self {
            can_resume: settings::TCP_RESUME.get(),
            max_rails: settings::MAX_RAILS.get(),
            streams: settings::TCP_STREAMS.get(),
            rails: Vec::new(),
            list: Vec::new(),
        }
    }

    /// Our address on a rail that leads to `to`, and is not among `used`.
    pub fn source(&self, to: SocketAddr, used: &[IpAddr]) -> Option<SocketAddr> {
        let usual = source_for(to).ok().filter(|&usual| usual != to.ip())?;
        let mut free = self.rails.iter().filter(|at| !used.contains(&at.address.ip()));
        let routed = free.clone().find(|at| at.address.ip() == usual);
        routed.or_else(|| free.find(|at| at.is_on_link(to.ip()))).map(|at| at.address)
    }
}

impl Route {
    fn new(to: SocketAddr) -> Self {
        Self {
            to,
            is_rail: true,
            is_trusted: false,
            is_proven: false,
            retry_at: 0,
            failures: 0,
            stalls: 0,
            shunned_until: 0,
        }
    }

    pub fn note_success(&mut self) {
        (self.is_trusted, self.is_proven, self.failures) = (true, true, 0);
    }

    pub fn note_failure(&mut self) {
        let longest = if self.is_trusted { RETRY_PROVEN } else { RETRY_UNPROVEN };
        self.retry_at = clock::coarse() + longest.min(SECOND << self.failures.min(8));
        (self.failures, self.stalls) = (self.failures.saturating_add(1), 0);
    }

    /// A network that takes every call and stalls again is losing its large packets.
    pub fn note_stall(&mut self) {
        self.stalls += 1;
        if self.stalls > 1 {
            self.shunned_until = clock::coarse() + (FIRST_SHUNNING << (self.stalls - 2).min(6));
            alert_once(
                "a network keeps stalling although it takes connections, so it is avoided; check its MTU",
            );
        }
    }

    pub fn is_shunned(&self) -> bool {
        self.shunned_until > clock::coarse()
    }

    /// Whether it is a rail that may be called now.
    pub fn is_due(&self) -> bool {
        self.is_rail && self.retry_at <= clock::coarse() && !self.is_shunned()
    }
}

impl Session {
    pub fn has_other_route(&self) -> bool {
        self.routes.len() > 1
    }

    /// Takes the peer's `ROUTES` frame.
    pub fn learn(&mut self, list: &[u8]) {
        for entry in list.chunks_exact(ENTRY_SIZE).filter(|_| self.main.is_some()) {
            let Some(to) = Address::from_bytes(&entry[1..]).ok().and_then(|it| it.ip()) else {
                continue;
            };
            let is_new = self.routes.iter().all(|it| it.to != to);
            if is_new && self.routes.len() < MOST_ROUTES {
                self.routes.push(Route::new(to));
            }
            if let Some(route) = self.routes.iter_mut().find(|it| it.to == to) {
                route.is_rail = entry[0] != 0;
                route.is_trusted |= self.main == Some(to.ip());
            }
        }
        self.next_look = 0;
    }

    /// The route that the main socket takes.
    pub fn main_route(&self) -> Option<usize> {
        self.main.map_or(Some(0), |ip| self.routes.iter().position(|it| it.to.ip() == ip))
    }
}

impl Tcp {
    /// Listens on the other rails too, at the same port. One where that fails is not offered.
    pub(super) fn listen_on_rails(&mut self, rails: &[Interface]) {
        let Some(own) = self.identity.address.ip() else { return };
        let spare =
            fallback::of(self.bound).map(|(spare, _)| SocketAddr::from((spare, own.port())));
        let mut routes = vec![(own, true)];
        for rail in rails.iter().take(self.paths.max_rails).skip(1) {
            let mut at = rail.address;
            at.set_port(own.port());
            if self.is_wildcard()
                || Some(at) == spare
                || listen(&mut at).and_then(|listener| self.listen_on(listener)).is_ok()
            {
                routes.push((at, true));
            }
        }
        routes.extend(spare.filter(|&it| !routes.contains(&(it, true))).map(|it| (it, false)));
        self.paths.rails = rails.to_vec();
        for &(at, is_rail) in routes.iter().filter(|_| routes.len() > 1) {
            let end = self.paths.list.len() + ENTRY_SIZE;
            self.paths.list.push(is_rail.into());
            self.paths.list.extend_from_slice(&Address::Ip(at).to_bytes());
            self.paths.list.resize(end, 0);
        }
    }

    /// For a lane that has just opened.
    #[cold]
    pub(super) fn start_session(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        let mut outbox = lane.wire.lock();
        let (Some(key), Some(peer)) = (outbox.handshake.key(), outbox.handshake.peer()) else {
            return;
        };
        let Some(seen) = lane.remote_end.filter(|_| !self.listeners.is_empty()) else { return };
        let leads = outbox.handshake.role() == Role::Caller;
        let main = (!lane.is_translated).then(|| seen.ip().to_canonical());
        let stated = peer.address.clone().in_scope_of(seen).ip().filter(|_| main.is_some());
        let first = if leads { Some(seen) } else { stated }.map(|to| Route {
            is_trusted: leads || main == Some(to.ip()),
            is_proven: leads,
            ..Route::new(to)
        });
        let (name, shard) = (resuming::name_of(&key), peer.shard());
        // On one host, every route is the same.
        let is_local = lane.wire.socket.own_address().is_ok_and(|own| own.ip() == seen.ip());
        if !self.paths.list.is_empty() && !is_local {
            outbox.append_own(&Header { kind: ROUTES, ..Header::default() }, &self.paths.list);
        }
        let (routes, can_resume) = (Vec::from_iter(first), self.paths.can_resume);
        let (epoch, outage, next_look) = (0, None, 0);
        let session =
            Session { name, key, shard, leads, epoch, can_resume, outage, routes, main, next_look };
        lane.session = Some(Box::new(session));
    }

    pub(super) fn keeps_for_replay(&self) -> bool {
        self.paths.can_resume && !self.listeners.is_empty()
    }
}
