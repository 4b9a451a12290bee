//! Turning a call to a passive endpoint into the one channel of a connected endpoint.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use super::Links;
use crate::error::Error;
use crate::link::tcp::{Call, Role, Statement, Word};
use crate::link::token::Token;
use crate::link::transport::{ChannelId, Fault};
use crate::link::verbs::Verbs;
use crate::sys::poll::Epoll;

fn failed(error: Error) -> Fault {
    Fault::os("cannot connect", error)
}

impl Links {
    /// Asks a passive endpoint for a connection. `wait_fd` then reports the call too.
    pub fn call(&mut self, to: SocketAddr, data: &[u8]) -> Result<Call, Fault> {
        if let Some(tcp) = &mut self.tcp {
            tcp.stop_listening();
            // Once a call is accepted, there would be no way back to tcp.
            (tcp.verbs, self.verbs) = (None, None);
        }
        // The socket only arranges a verbs channel, whose ports are not tcp's.
        let has_port = self.verbs.as_mut().map(Verbs::expect_one_peer).is_none();
        let mut call =
            Call::dial(&self.identity, has_port, &self.choice.secret, to).map_err(failed)?;
        call.watch(&self.epoll, Token::Call.encode()).map_err(failed)?;
        call.say(&Statement::new(Word::Request, data))?;
        Ok(call)
    }

    /// Accepts a call. If the channel is on another link, the call comes back, to be kept until
    /// the caller ends it: that is how the caller would hear of our death meanwhile.
    pub fn answer(
        &mut self,
        mut call: Call,
        data: &[u8],
    ) -> Result<(ChannelId, Option<Call>), Fault> {
        call.hear()?;
        let direct = match (&mut self.verbs, call.stated_address()) {
            (Some(verbs), Some(to)) => {
                verbs.expect_one_peer();
                Some(verbs.connect(to, false)?)
            }
            _ => self.dial_back(&call),
        };
        let word = if direct.is_some() { Word::AcceptElsewhere } else { Word::AcceptHere };
        let incarnation = self.identity.incarnation;
        let said = call.say(&Statement { incarnation, ..Statement::new(word, data) });
        let Some(channel) = direct else {
            return said.and_then(|()| self.adopt(call, Role::Caller)).map(|own| (own, None));
        };
        // A caller that has gone ends the channel too, which reports it.
        let is_kept = said.is_ok() && call.watch(&self.epoll, Token::Call.encode()).is_ok();
        Ok((channel, is_kept.then_some(call)))
    }

    /// A channel to the caller on a faster link than its socket, if there is one.
    fn dial_back(&mut self, call: &Call) -> Option<ChannelId> {
        // Behind address translation, the address that it states may be somebody else's here.
        let to = call.peer_address().ok().filter(|seen| Some(seen) == call.stated_address())?;
        self.shm.as_mut()?.connect(&to).ok()
    }

    /// Makes a channel of a call that was accepted on its own socket.
    pub fn continue_call(&mut self, call: Call) -> Result<ChannelId, Fault> {
        self.adopt(call, Role::Answerer)
    }

    /// The accepting side greets first, so that it can send without hearing from the caller again.
    fn adopt(&mut self, call: Call, role: Role) -> Result<ChannelId, Fault> {
        let tcp = self.tcp.as_mut().ok_or(failed(Error::OPNOTSUPP))?;
        tcp.adopt(call.into_socket(), role).map_err(failed)
    }

    /// Takes no more channels, and frees the address.
    pub fn stop_listening(&mut self) {
        if let Some(tcp) = &mut self.tcp {
            tcp.stop_listening();
        }
        if let Some(shm) = &mut self.shm {
            shm.stop_listening();
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.stop_listening();
        }
    }

    /// What keeps `wait_fd` open.
    pub fn epoll(&self) -> Arc<Epoll> {
        self.epoll.clone()
    }
}
