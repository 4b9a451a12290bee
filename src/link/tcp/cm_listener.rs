//! The listening socket of a passive endpoint, and the callers that have not yet made a request.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use slab::Slab;

use super::cm_socket::{CmKind, CmMessage, CmSocket};
use super::{CALLER_PATIENCE, PATIENT_CALLERS, listen};
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::link::api::{Identity, LaneError, Violation};
use crate::link::handshake::{Role, Secret};
use crate::link::hello::Refusal;
use crate::link::listener::{self, ACCEPTS_PER_POLL};
use crate::sys::clock::{self, SECOND};
use crate::sys::socket::Socket;
use crate::sys::watchlist::Watchlist;
use crate::sys::{poll, random};

/// Every other token is a caller's key.
const LISTENER: u64 = u64::MAX;

pub struct CmListener {
    listener: Socket,
    identity: Identity,
    secret: Secret,
    /// With the time at which each came.
    callers: Slab<(CmSocket, u64)>,
    watchlist: Arc<Watchlist>,
}

impl CmListener {
    /// Takes the address. Callers wait until `open`.
    pub fn new(mut at: SocketAddr, secret: Secret, watchlist: &Arc<Watchlist>) -> Result<Self> {
        listener::keep_spare_descriptor();
        let (listener, address) = (listen(&mut at)?, Address::Ip(at));
        let identity = Identity { address, incarnation: u64::from_ne_bytes(random::bytes()?) };
        Ok(Self { listener, identity, secret, callers: Slab::new(), watchlist: watchlist.clone() })
    }

    pub fn address(&self) -> &Address {
        &self.identity.address
    }

    pub fn open(&self) -> Result<()> {
        self.watchlist.add(self.listener.raw(), LISTENER)
    }

    /// The calls whose requests are now whole, each with its data.
    pub fn take_requests(&mut self) -> Vec<(CmSocket, Vec<u8>)> {
        let mut keys = Vec::new();
        for (token, _) in self.watchlist.ready() {
            match token {
                LISTENER => self.accept(&mut keys),
                key => keys.push(key as usize),
            }
        }
        keys.into_iter().filter_map(|key| self.serve(key)).collect()
    }

    fn accept(&mut self, keys: &mut Vec<usize>) {
        if self.callers.len() > PATIENT_CALLERS {
            self.dismiss_older_than(CALLER_PATIENCE);
        }
        for _ in 0..ACCEPTS_PER_POLL {
            match self.listener.accept().and_then(|socket| self.add(socket)) {
                Ok(key) => keys.push(key),
                Err(error) => {
                    if listener::is_out_of_descriptors(error)
                        && poll::is_ready(self.listener.raw(), libc::POLLIN)
                        && !self.dismiss_older_than(SECOND)
                    {
                        listener::turn_away(&self.listener);
                    }
                    return;
                }
            }
        }
    }

    fn add(&mut self, socket: Socket) -> Result<usize> {
        let mut call = CmSocket::new(socket, Role::Answerer, &self.identity, &self.secret)?;
        call.watch(&self.watchlist, self.callers.vacant_key() as u64)?;
        Ok(self.callers.insert((call, clock::coarse())))
    }

    /// Returns whether there were any.
    fn dismiss_older_than(&mut self, age: u64) -> bool {
        let before = self.callers.len();
        self.callers.retain(|_, (_, came_at)| clock::coarse() - *came_at <= age);
        self.callers.len() < before
    }

    fn serve(&mut self, key: usize) -> Option<(CmSocket, Vec<u8>)> {
        let heard = self.callers.get_mut(key)?.0.hear().transpose()?;
        let (mut call, _) = self.callers.remove(key);
        call.unwatch();
        let fault: LaneError = match heard {
            Ok(CmMessage { word: CmKind::Request, data, .. }) => return Some((call, data)),
            Ok(_) => Violation("an answer where a request belongs").into(),
            Err(fault) => fault,
        };
        // A caller that leaves without a word is a health check, or changed its mind.
        if fault.error != Error::CONNRESET {
            let caller = call.peer_address().map_or("a caller".into(), |from| from.to_string());
            log!(Warn, Core, EpCtrl, "refused {caller}: {}", fault.cause);
            listener::refuse(call.socket(), Refusal::of(&fault));
        }
        None
    }
}
