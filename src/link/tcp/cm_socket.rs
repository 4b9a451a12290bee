//! The socket on which a connection is asked for and answered.
//!
//! After the usual handshake each side says one thing. The socket then becomes the connection, so
//! only the passive endpoint's port need be reachable, or is closed in favour of a faster link.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::origin;
use super::sockets::tune;
use crate::address::Address;
use crate::config::settings;
use crate::error::{Error, Result};
use crate::limits::CONNECTION_DATA_SIZE;
use crate::link::api::{Identity, LaneError, Violation};
use crate::link::handshake::{Handshake, Role, Secret};
use crate::link::hello::HELLO_SIZE;
use crate::sys::socket::Socket;
use crate::sys::watchlist::Watchlist;

const MAGIC: &[u8; 4] = b"CALL";
const CM_MESSAGE_SIZE: usize = size_of::<Wire>();

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    magic: [u8; 4],
    word: U16,
    len: U16,
    incarnation: U64,
    data: [u8; CONNECTION_DATA_SIZE],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmKind {
    Request = 1,
    /// The connection goes on over this socket.
    AcceptHere = 2,
    /// The accepting endpoint has connected to the caller over another link.
    AcceptElsewhere = 3,
    Reject = 4,
    /// The backlog is full.
    Busy = 5,
}

/// The one thing that a side says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmMessage {
    pub word: CmKind,
    /// Of the accepting endpoint.
    pub incarnation: u64,
    pub data: Vec<u8>,
}

impl CmMessage {
    /// Data that does not fit is cut off, as `fi_cm` prescribes.
    pub fn new(word: CmKind, data: &[u8]) -> Self {
        Self { word, incarnation: 0, data: data[..data.len().min(CONNECTION_DATA_SIZE)].to_vec() }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let (word, len) = (U16::new(self.word as u16), U16::new(self.data.len() as u16));
        let mut wire =
            Wire { magic: *MAGIC, word, len, incarnation: self.incarnation.into(), data: [0; _] };
        wire.data[..self.data.len()].copy_from_slice(&self.data);
        wire.as_bytes().to_vec()
    }

    /// `None` while `bytes` is the start of one.
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<Self>, LaneError> {
        if bytes.iter().zip(MAGIC).any(|(byte, magic)| byte != magic) {
            return Err(LaneError::new(Error::PROTO, "it is an unconnected endpoint"));
        }
        let Ok((wire, _)) = Wire::read_from_prefix(bytes) else { return Ok(None) };
        use CmKind::*;
        let words = [Request, AcceptHere, AcceptElsewhere, Reject, Busy];
        let word = words.into_iter().find(|&word| wire.word == word as u16);
        let data = wire.data.get(..wire.len.into());
        let (word, data) = word.zip(data).ok_or(Violation("a malformed connection message"))?;
        Ok(Some(Self { word, incarnation: wire.incarnation.get(), data: data.to_vec() }))
    }
}

/// A descriptor's membership of a watchlist.
struct Watch {
    watchlist: Arc<Watchlist>,
    fd: RawFd,
    token: u64,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watchlist.remove(self.fd);
    }
}

pub struct CmSocket {
    /// Dropped before the socket.
    watch: Option<Watch>,
    socket: Socket,
    handshake: Handshake,
    output: Vec<u8>,
    /// Our message, until the handshake lets it leave.
    unsaid: Vec<u8>,
    input: Vec<u8>,
}

impl CmSocket {
    pub fn new(socket: Socket, role: Role, identity: &Identity, secret: &Secret) -> Result<Self> {
        tune(&socket, settings::TCP_KEEPALIVE.get())?;
        let (handshake, output) =
            Handshake::start(role, origin::hello(identity, 0, &socket)?, secret);
        Ok(Self { watch: None, socket, handshake, output, unsaid: Vec::new(), input: Vec::new() })
    }

    /// Has `watchlist` report `token` whenever `hear` has work.
    pub fn watch(&mut self, watchlist: &Arc<Watchlist>, token: u64) -> Result<()> {
        watchlist.add(self.socket.raw(), token)?;
        self.watch = Some(Watch { watchlist: watchlist.clone(), fd: self.socket.raw(), token });
        Ok(())
    }

    pub fn unwatch(&mut self) {
        self.watch = None;
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub fn own_address(&self) -> Result<Address> {
        self.socket.own_address().map(Address::Ip)
    }

    pub fn peer_address(&self) -> Result<Address> {
        self.socket.peer_address().map(Address::Ip)
    }

    /// The address that the peer gave as its own, which differs behind address translation.
    pub fn stated_address(&self) -> Option<&Address> {
        self.handshake.peer().map(|identity| &identity.address)
    }

    /// On an established socket it has left when this returns: it is far smaller than any buffer.
    pub fn say(&mut self, message: &CmMessage) -> Result<(), LaneError> {
        self.unsaid = message.encode();
        self.flush()
    }

    fn flush(&mut self) -> Result<(), LaneError> {
        if self.handshake.lets_frames_leave() {
            self.output.append(&mut self.unsaid);
        }
        if self.output.is_empty() {
            return Ok(());
        }
        match self.socket.send(&self.output) {
            Ok(sent) => drop(self.output.drain(..sent)),
            Err(Error::AGAIN) => {}
            Err(error) => return Err(broken(error)),
        }
        let Some(Watch { watchlist, fd, token }) = &self.watch else { return Ok(()) };
        watchlist.watch_output(*fd, *token, !self.output.is_empty()).map_err(broken)
    }

    /// Moves the exchange on, and gives the peer's message once it is whole. Nothing after that
    /// is read.
    pub fn hear(&mut self) -> Result<Option<CmMessage>, LaneError> {
        loop {
            self.flush()?;
            let mut bytes = [0; HELLO_SIZE + CM_MESSAGE_SIZE];
            let hello = self.handshake.missing();
            let wanted = if hello > 0 { hello } else { CM_MESSAGE_SIZE - self.input.len() };
            match self.socket.receive(&mut bytes[..wanted]) {
                Err(Error::AGAIN) => return Ok(None),
                Err(error) => return Err(broken(error)),
                Ok(0) => return Err(LaneError::new(Error::CONNRESET, "it hung up")),
                Ok(len) if hello > 0 => self.handshake.receive(&bytes[..len], &mut self.output)?,
                Ok(len) => self.input.extend(&bytes[..len]),
            }
            if let Some(message) = CmMessage::decode(&self.input)? {
                self.input.clear();
                return Ok(Some(message));
            }
        }
    }
}

fn broken(error: Error) -> LaneError {
    let error = if error.code() == libc::EPIPE { Error::CONNRESET } else { error };
    LaneError::os("cannot connect", error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_is_read_only_when_it_is_whole_and_well_formed() {
        let message = CmMessage { incarnation: 1 << 40, ..CmMessage::new(CmKind::Reject, b"no") };
        let mut bytes = message.encode();
        for len in 0..bytes.len() {
            assert_eq!(CmMessage::decode(&bytes[..len]), Ok(None));
        }
        assert_eq!(CmMessage::decode(&bytes), Ok(Some(message)));
        bytes[std::mem::offset_of!(Wire, len) + 1] = 1;
        assert!(CmMessage::decode(&bytes).is_err());
        assert!(CmMessage::decode(&bytes.repeat(2)).is_err(), "what follows is not its data");
        assert!(CmMessage::decode(b"CAT").is_err());
    }

    #[test]
    fn the_bytes_on_the_wire_are_fixed() {
        let message = CmMessage { incarnation: 9, ..CmMessage::new(CmKind::Reject, b"no") };
        let start = b"CALL\x04\0\x02\0\x09\0\0\0\0\0\0\0no";
        assert_eq!(message.encode(), [&start[..], &[0; 254]].concat());
    }
}
