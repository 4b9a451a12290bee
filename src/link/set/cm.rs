//! Turning a call to a passive endpoint into the one lane of a connected endpoint.
//!
//! Where both verbs and tcp could serve, the accepting side first asks the caller for its verbs
//! address, with a request of its own, and accepts only once it knows whether a lane opens there.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::RawFd;

use super::LinkSet;
use crate::address::Address;
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Identity, LaneError, LaneId};
use crate::link::handshake::Role;
use crate::link::shm::Shm;
use crate::link::tcp::{self, CmKind, CmMessage, CmSocket};
use crate::link::verbs::Verbs;
use crate::provider::Provider;

/// No link serves it: the endpoint attends to its call.
const CALL: u64 = LaneId::NONE.token(1);

fn failed(error: Error) -> LaneError {
    LaneError::os("cannot connect", error)
}

impl LinkSet {
    /// Asks a passive endpoint for a connection. The watchlist then reports the call too.
    pub fn call(&mut self, to: SocketAddr, data: &[u8]) -> Result<CmSocket, LaneError> {
        self.open_shm().map_err(failed)?;
        self.links.verbs.iter_mut().for_each(Verbs::expect_one_peer);
        // Without tcp the socket only arranges a verbs lane, whose ports are not tcp's.
        let socket =
            tcp::connect_from(self.links.tcp.as_mut().and_then(|tcp| tcp.reserved.take()), to)?;
        let mut call = CmSocket::new(socket, Role::Caller, &self.identity, &self.choice.secret)
            .map_err(failed)?;
        self.watch(&mut call)?;
        call.say(&CmMessage::new(CmKind::Request, data))?;
        Ok(call)
    }

    /// Has the watchlist report a call.
    pub fn watch(&self, call: &mut CmSocket) -> Result<(), LaneError> {
        call.watch(&self.watchlist, CALL).map_err(failed)
    }

    /// A lane to a caller that is sure to serve better than its socket, if there is one.
    pub fn find_direct(&mut self, call: &mut CmSocket) -> Result<Option<LaneId>, LaneError> {
        call.hear()?;
        self.links.verbs.iter_mut().for_each(Verbs::expect_one_peer);
        match (&mut self.links.verbs, &self.links.tcp, call.stated_address()) {
            (Some(verbs), None, Some(to)) => {
                let refusal =
                    || LaneError::new(Error::HOSTUNREACH, "no link reaches such an address");
                verbs.attempt(to.ip().ok_or_else(refusal)?, None).map(Some)
            }
            _ => Ok(self.connect_back(call)),
        }
    }

    /// Asks a caller for its verbs address. False if this endpoint could not use one.
    pub fn ask_for_device(&mut self, call: &mut CmSocket) -> Result<bool, LaneError> {
        if self.links.verbs.is_some() {
            call.say(&CmMessage::new(CmKind::Request, &[]))?;
        }
        Ok(self.links.verbs.is_some())
    }

    /// The caller's reply to being asked: its verbs address, or nothing.
    pub fn name_device(&self) -> CmMessage {
        let address =
            self.links.verbs.as_ref().map(|verbs| Address::Ip(verbs.address()).to_bytes());
        let message = CmMessage::new(CmKind::Request, &address.unwrap_or_default());
        CmMessage { incarnation: self.identity.incarnation, ..message }
    }

    /// Connects to the device that a caller has named, if it has one. `is_trying_device` tells for how
    /// long the lane may yet open.
    pub fn try_device(&mut self, caller: &Address, reply: &CmMessage) -> Option<LaneId> {
        let to = Address::from_bytes(&reply.data).ok()?.ip()?;
        let peer = Identity { address: caller.clone(), incarnation: reply.incarnation };
        let attempt = self.links.verbs.as_mut()?.connect_to_device(to, peer);
        let warn = |fault: &LaneError| {
            log!(Warn, Provider::Verbs, EpCtrl, "using tcp for {caller}: {}", fault.cause)
        };
        attempt.inspect_err(warn).ok()
    }

    pub fn is_trying_device(&self) -> bool {
        self.links.verbs.as_ref().is_some_and(Verbs::has_lanes)
    }

    /// Tells the caller that its connection is `direct`, or else the call's own socket. If it is
    /// direct the call comes back, to be kept until the caller ends it: that is how the caller
    /// would hear of our death meanwhile.
    pub fn accept(
        &mut self,
        mut call: CmSocket,
        direct: Option<LaneId>,
        data: &[u8],
    ) -> Result<(LaneId, Option<CmSocket>), LaneError> {
        call.unwatch();
        let word = if direct.is_some() { CmKind::AcceptElsewhere } else { CmKind::AcceptHere };
        let incarnation = self.identity.incarnation;
        let said = call.say(&CmMessage { incarnation, ..CmMessage::new(word, data) });
        let Some(lane) = direct else {
            return said.and_then(|()| self.adopt(call, Role::Caller)).map(|own| (own, None));
        };
        // A caller that has gone ends the lane too, which reports it.
        let is_kept = said.is_ok() && self.watch(&mut call).is_ok();
        Ok((lane, is_kept.then_some(call)))
    }

    /// A lane to the caller on a faster link than its socket, if there is one.
    fn connect_back(&mut self, call: &CmSocket) -> Option<LaneId> {
        // Behind address translation, the address that it states may be somebody else's here.
        let to = call.peer_address().ok().filter(|seen| Some(seen) == call.stated_address())?;
        self.open_shm().ok()?;
        self.links.shm.as_mut()?.attempt(&to, 0).ok()
    }

    /// Makes a lane of a call that was accepted on its own socket.
    pub fn continue_call(&mut self, call: CmSocket) -> Result<LaneId, LaneError> {
        self.adopt(call, Role::Answerer)
    }

    /// The accepting side greets first, so that it can send without hearing from the caller again.
    fn adopt(&mut self, call: CmSocket, role: Role) -> Result<LaneId, LaneError> {
        let tcp = self.links.tcp.as_mut().ok_or(failed(Error::OPNOTSUPP))?;
        tcp.adopt(call.into_socket(), role).map_err(failed)
    }

    /// The socket that carries a connected endpoint's traffic, or is going to.
    pub fn socket(&self) -> Option<RawFd> {
        self.links.tcp.as_ref()?.only_socket()
    }

    /// Takes no more lanes, and frees the address.
    pub fn stop_listening(&mut self) {
        if let Some(tcp) = &mut self.links.tcp {
            tcp.reserved = None;
        }
        self.links.shm.iter_mut().for_each(Shm::stop_listening);
        self.links.shm.take_if(|shm| !shm.has_lanes());
        self.links.verbs.iter_mut().for_each(Verbs::stop_listening);
    }
}
