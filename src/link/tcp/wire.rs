//! The sending half of a connection, which its endpoint shares with the flusher thread.
#![forbid(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::framing::{self, PREFIX_SIZE};
use super::handshake::{Handshake, Role, Secret};
use super::lender::Lender;
use crate::error::{Error, Result};
use crate::link::greeting::GREETING_SIZE;
use crate::link::transport::{Fault, Header, Identity, Source};
use crate::sys::poll::{self, Epoll};
use crate::sys::random;
use crate::sys::socket::Socket;

/// Unsent bytes beyond which no more frames are taken.
const BACKLOG_LIMIT: usize = 256 << 10;
/// One system call's worth of a stream. What the socket does not take of it is copied aside.
const STREAM_PIECE: usize = 512 << 10;
/// Below this, a copy is cheaper than lending the pages.
const LEND_FROM: usize = 128 << 10;
/// A piece of memory that the kernel cannot read.
const COPIED_PIECE: usize = 128 << 10;
/// What an idle connection may keep allocated.
const IDLE_CAPACITY: usize = 4 << 10;

pub struct Wire {
    pub socket: Socket,
    epoll: Arc<Epoll>,
    token: u64,
    state: Mutex<State>,
}

pub struct State {
    pub handshake: Handshake,
    greetings: Vec<u8>,
    frames: Vec<u8>,
    frames_sent: usize,
    /// The socket took less than it was given, and has not been writable since.
    blocked: bool,
    has_lent: bool,
    /// Once set, nothing more is sent.
    pub fault: Option<Fault>,
    /// Counts attempts to send, so that the flusher can tell a wire that has been left alone.
    pub attempts: u64,
    pub flusher_watching: bool,
}

pub struct Outbox<'a> {
    wire: &'a Wire,
    state: MutexGuard<'a, State>,
}

impl Wire {
    pub fn new(
        socket: Socket,
        role: Role,
        (identity, secret): (&Identity, &Secret),
        (epoll, token): (&Arc<Epoll>, u64),
    ) -> Result<Self> {
        let mut greetings = Vec::new();
        let handshake =
            Handshake::start(role, identity, secret.clone(), random::bytes()?, &mut greetings);
        let state = State {
            handshake,
            greetings,
            frames: Vec::new(),
            frames_sent: 0,
            blocked: false,
            has_lent: false,
            fault: None,
            attempts: 0,
            flusher_watching: false,
        };
        epoll.add(socket.raw(), token)?;
        Ok(Self { socket, epoll: epoll.clone(), token, state: Mutex::new(state) })
    }

    #[inline]
    pub fn lock(&self) -> Outbox<'_> {
        Outbox { wire: self, state: self.state.lock() }
    }

    /// Whether the endpoint's epoll set reports this socket while it is writable.
    pub fn watch_output(&self, wanted: bool) {
        // It fails only while the socket is out of the set, and then the endpoint is not asleep.
        let _ = self.epoll.watch_output(self.socket.raw(), self.token, wanted);
    }
}

impl Deref for Outbox<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Outbox<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Outbox<'_> {
    #[inline]
    pub fn unsent(&self) -> usize {
        self.greetings.len() + self.frames.len() - self.frames_sent
    }

    /// The poll event that sending is waiting for.
    pub fn awaited_event(&self) -> i16 {
        let may_send = !self.greetings.is_empty() || self.handshake.lets_frames_leave();
        if may_send { libc::POLLOUT } else { libc::POLLIN }
    }

    #[inline]
    fn is_full(&mut self) -> bool {
        if self.frames.len() >= BACKLOG_LIMIT {
            self.flush();
        }
        self.frames.len() >= BACKLOG_LIMIT || self.fault.is_some()
    }

    /// False if too much is waiting already.
    #[inline]
    pub fn append(
        &mut self,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        if self.is_full() {
            return Ok(false);
        }
        let frames = &mut self.state.frames;
        let start = frames.len();
        frames.extend_from_slice(&framing::encode(header, len));
        frames.resize(start + PREFIX_SIZE + len, 0);
        fill(&mut frames[start + PREFIX_SIZE..]).inspect_err(|_| frames.truncate(start))?;
        Ok(true)
    }

    /// Adds a frame with no payload, however much is waiting.
    pub fn append_last(&mut self, header: &Header) {
        self.frames.extend_from_slice(&framing::encode(header, 0));
    }

    /// Sends the next piece of a stream from where it lies, with whatever was waiting before it.
    /// Nothing of `source` is kept, so a region can be closed at any time.
    pub fn stream(
        &mut self,
        (header, lender): (&Header, &mut Lender),
        source: &impl Source,
        offset: usize,
        left: usize,
    ) -> Result<usize> {
        let is_clear = |own: &Self| {
            !own.blocked
                && own.greetings.is_empty()
                && own.handshake.lets_frames_leave()
                && own.fault.is_none()
        };
        if !is_clear(self) {
            self.flush();
            if !is_clear(self) {
                return Ok(0);
            }
        }
        let len = left.min(STREAM_PIECE);
        // On the wire the flag says that the pages were in fact lent.
        let copied = &Header { flags: header.flags & !Header::STEADY, ..*header };
        let Some(memory) = source.host_iovecs(offset, len) else {
            let len = len.min(COPIED_PIECE);
            let taken = self.append(copied, len, |to| source.read_at(offset, to))?;
            self.flush();
            return Ok(if taken { len } else { 0 });
        };
        if header.flags & Header::STEADY != 0
            && len >= LEND_FROM
            && let Some(lent) = lender.lend(&memory)
        {
            return Ok(self.send_lent(header, lender, lent, lent < left));
        }
        self.frames.extend_from_slice(&framing::encode(copied, len));
        let waiting = self.unsent();
        let outcome = self.wire.socket.send_gathered(&self.frames[self.frames_sent..], &memory);
        let sent = self.account(outcome, waiting + len);
        if self.fault.is_some() {
            return Ok(0);
        }
        self.consume_frames(sent.min(waiting));
        let (payload_sent, end) = (sent.saturating_sub(waiting), self.frames.len());
        self.frames.resize(end + len - payload_sent, 0);
        source.read_at(offset + payload_sent, &mut self.frames[end..])?;
        Ok(len)
    }

    /// Sends the `len` bytes that are in the lender's pipe, and copies aside what does not fit.
    ///
    /// A short segment costs about as much as a full one. So the prefix waits for the pages, and
    /// their tail for the next piece, without which the receiver could do nothing anyway.
    fn send_lent(&mut self, header: &Header, lender: &mut Lender, len: usize, more: bool) -> usize {
        self.has_lent = true;
        self.frames.extend_from_slice(&framing::encode(header, len));
        self.send_frames(Socket::send_more);
        let socket = &self.wire.socket;
        let sent = match self.unsent() {
            0 if self.fault.is_none() => self.account(lender.send_to(socket, len, more), len),
            _ => 0,
        };
        let end = self.frames.len();
        self.frames.resize(end + len - sent, 0);
        if let Err(error) = lender.take_back(&mut self.frames[end..]) {
            self.fail(Fault::os("cannot send", error));
        }
        if self.fault.is_none() {
            return len;
        }
        // Left waiting, they would keep the flusher spinning on a socket that has ended.
        self.frames.clear();
        0
    }

    /// Before the program gets its buffers back. The kernel may still hold their pages, and the
    /// reset tells the peer not to trust what it reads from them.
    pub fn recall_pages(&self) {
        if self.has_lent {
            self.wire.socket.reset();
        }
    }

    /// Sends as much as the socket takes.
    pub fn flush(&mut self) {
        self.attempts += 1;
        // Waiting until a good part of the socket's buffer is free keeps the pieces large.
        if self.fault.is_some()
            || (self.blocked && !poll::is_ready(self.wire.socket.raw(), libc::POLLOUT))
        {
            return;
        }
        self.blocked = false;
        if !self.greetings.is_empty() {
            let sent = self.account(self.wire.socket.send(&self.greetings), self.greetings.len());
            let sent = sent.min(self.greetings.len());
            self.greetings.drain(..sent);
        }
        if !self.blocked && self.unsent() > 0 && self.handshake.lets_frames_leave() {
            self.send_frames(Socket::send);
        }
    }

    #[inline(always)]
    fn send_frames(&mut self, send: impl FnOnce(&Socket, &[u8]) -> Result<usize>) {
        let outcome = send(&self.wire.socket, &self.frames[self.frames_sent..]);
        let sent = self.account(outcome, self.unsent());
        self.consume_frames(sent);
    }

    fn account(&mut self, outcome: Result<usize>, offered: usize) -> usize {
        self.attempts += 1;
        let sent = match outcome {
            Ok(sent) => sent,
            Err(Error::AGAIN) => 0,
            Err(error) => {
                self.fail(self.explain(error));
                0
            }
        };
        self.blocked = sent < offered;
        sent
    }

    fn consume_frames(&mut self, len: usize) {
        self.frames_sent += len;
        if self.frames_sent == self.frames.len() {
            self.frames.clear();
            self.frames_sent = 0;
        }
    }

    pub fn release_memory(&mut self) {
        self.frames.shrink_to(IDLE_CAPACITY);
    }

    /// Stops all sending. The socket then reads as closed, once what has arrived is read.
    pub fn fail(&mut self, fault: Fault) {
        self.wire.socket.shutdown(libc::SHUT_RDWR);
        self.fault.get_or_insert(fault);
        (self.greetings, self.frames, self.frames_sent) = (Vec::new(), Vec::new(), 0);
    }

    /// The fault that a socket error stands for. The end of input counts as a reset.
    pub fn explain(&self, error: Error) -> Fault {
        let greeted = self.handshake.peer().is_some();
        match error.code() {
            libc::ECONNRESET | libc::EPIPE if greeted => Fault::hang_up(false),
            libc::ECONNRESET | libc::EPIPE => Fault::new(
                Error::CONNRESET,
                "it hung up during the handshake (it ended, or is stock libfabric; both ends must run Weft)",
            ),
            libc::ETIMEDOUT => unreachable_host(),
            _ if greeted => Fault::os("the connection failed", error),
            _ => Fault::os("cannot connect", error),
        }
    }

    /// Reads what there is of the peer's greetings, and nothing beyond them.
    pub fn read_greetings(&mut self) -> std::result::Result<(), Fault> {
        while self.handshake.missing() > 0 {
            let mut bytes = [0; GREETING_SIZE];
            let state = &mut *self.state;
            match self.wire.socket.receive(&mut bytes[..state.handshake.missing()]) {
                Err(Error::AGAIN) => return Ok(()),
                Ok(len @ 1..) => state.handshake.receive(&bytes[..len], &mut state.greetings)?,
                ended => {
                    let error = ended.err().unwrap_or(Error::CONNRESET);
                    return Err(self.fault.clone().unwrap_or_else(|| self.explain(error)));
                }
            }
        }
        Ok(())
    }

    /// Moves waiting bytes along for an endpoint that is not being called.
    pub fn flush_unattended(&mut self) {
        if self.handshake.role() == Role::Caller && !self.handshake.lets_frames_leave() {
            match self.read_greetings() {
                Err(fault) => self.fail(fault),
                // The endpoint may be asleep, waiting for the bytes that were just read.
                Ok(()) if self.handshake.lets_frames_leave() => self.wire.watch_output(true),
                Ok(()) => {}
            }
        }
        self.flush();
    }
}

pub fn unreachable_host() -> Fault {
    Fault::new(Error::TIMEDOUT, "its host has stopped answering (FI_TCP_KEEPALIVE)")
}
