//! A UDP socket: plain datagrams, or ones with a header that carries remote completion data.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;

use crate::address::Address;
use crate::config::launcher::{self, Milestone};
use crate::error::{Error, Result};
use crate::limits::{DATAGRAM_HEADER_SIZE, DATAGRAM_SIZE};
use crate::sys::socket::Socket;
use crate::sys::span::{Local, LocalMut};

/// A header is these bytes, then whether there is data, then the data in network order.
const MAGIC: &[u8; 7] = b"weft-u1";
/// The kernel grants no more than `net.core.rmem_max`.
const RECEIVE_BUFFER: i32 = 4 << 20;

pub struct Udp {
    socket: Socket,
    address: Address,
    header_size: usize,
}

pub struct Arrival {
    /// As it was sent, which may be more than was kept.
    pub len: usize,
    pub sender: Address,
    pub data: Option<u64>,
}

impl Udp {
    pub fn open(wanted: &Address, has_header: bool) -> Result<Self> {
        let is_v4 = wanted.ip().ok_or(Error::INVAL)?.is_ipv4();
        let socket =
            Socket::new(if is_v4 { libc::AF_INET } else { libc::AF_INET6 }, libc::SOCK_DGRAM)?;
        socket.set_option(libc::SOL_SOCKET, libc::SO_RCVBUF, RECEIVE_BUFFER)?;
        socket.bind(&wanted.to_bytes())?;
        let address = Address::Ip(socket.own_address()?);
        Ok(Self { socket, address, header_size: if has_header { DATAGRAM_HEADER_SIZE } else { 0 } })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn fd(&self) -> RawFd {
        self.socket.raw()
    }

    pub fn has_header(&self) -> bool {
        self.header_size > 0
    }

    pub fn largest_message(&self) -> usize {
        DATAGRAM_SIZE - self.header_size
    }

    /// `data` travels only in a header.
    pub fn send(&self, to: &Address, payload: &Local<'_>, data: Option<u64>) -> Result<()> {
        launcher::note(Milestone::Sent);
        let mut header = [u8::from(data.is_some()); DATAGRAM_HEADER_SIZE];
        header[..MAGIC.len()].copy_from_slice(MAGIC);
        header[MAGIC.len() + 1..].copy_from_slice(&data.unwrap_or(0).to_be_bytes());
        match self.socket.send_to(&to.to_bytes(), &header[..self.header_size], payload) {
            Err(error) if error.code() == libc::ENOBUFS => Err(Error::AGAIN),
            sent => sent.map(drop),
        }
    }

    /// Takes one datagram. `None` if there is none, or it lacks the header that it should have.
    pub fn receive(&self, into: &LocalMut<'_>) -> Option<Arrival> {
        let mut header = [0; DATAGRAM_HEADER_SIZE];
        let (len, sender) = self.socket.receive_from(&mut header[..self.header_size], into).ok()?;
        if self.has_header() && !header.starts_with(MAGIC) {
            return None;
        }
        let data = header.last_chunk().filter(|_| header[MAGIC.len()] != 0);
        Some(Arrival {
            len: len.checked_sub(self.header_size)?,
            sender: Address::from_bytes(&sender).ok()?,
            data: data.copied().map(u64::from_be_bytes),
        })
    }
}
