//! The sending half of a connection, which its endpoint shares with the flusher thread.
//!
//! A send completes when its frame is taken, and only the kernel can deliver it once the process
//! has ended. So a frame is taken only while the socket is known to have room for it.
#![forbid(unsafe_code)]

mod stream;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

pub use self::stream::{Portion, peek_at_receipt};
use super::congestion;
use super::replay::Replay;
use crate::error::{Error, Result};
use crate::limits::PEER_OVERFLOW;
use crate::link::api::{Ending, Fill, Header, LaneError};
use crate::link::framing::{self, PREFIX_SIZE};
use crate::link::handshake::{Handshake, Role};
use crate::link::hello::HELLO_SIZE;
use crate::sys::poll;
use crate::sys::socket::{Shutdown, Socket};
use crate::sys::watchlist::Watchlist;

/// Unsent bytes beyond which no more frames are taken before the handshake is done.
const BACKLOG_LIMIT: usize = 256 << 10;
/// What the kernel may charge for a send, beyond its bytes.
const SEND_COST: usize = 1 << 10;
/// The room assumed where the kernel does not say.
const UNKNOWN_ROOM: usize = 64 << 10;
/// Frames that have been sent stay until there are this many bytes, and are then copied together.
const BATCH: usize = 1 << 10;
/// What an idle connection may keep allocated.
const IDLE_CAPACITY: usize = 4 << 10;
/// The errors by which a network ends a connection.
const BREAKS: [i32; 6] = [
    libc::ECONNRESET,
    libc::ECONNABORTED,
    libc::ETIMEDOUT,
    libc::EHOSTUNREACH,
    libc::EHOSTDOWN,
    libc::ENETUNREACH,
];

pub struct Wire {
    pub socket: Socket,
    watchlist: Arc<Watchlist>,
    token: AtomicU64,
    /// The event for which the watchlist reports input.
    input: AtomicI32,
    state: Mutex<State>,
}

pub struct State {
    pub handshake: Box<Handshake>,
    hellos: Vec<u8>,
    frames: Vec<u8>,
    frames_sent: usize,
    /// Those that `replay` has. It gets them after the socket, so that the copy delays no message.
    frames_noted: usize,
    pub replay: Replay,
    /// It carries only the payloads of streams, whose prefixes take the lane's main wire.
    pub is_rail: bool,
    /// The socket had no room, and has not been writable since.
    blocked: bool,
    /// Bytes that the socket is known to have room for.
    room: usize,
    /// See `Socket::packet_size`. It is renewed with `room`.
    packet: usize,
    /// All that it has taken.
    pub bytes_sent: u64,
    /// Some of the waiting frames went beyond its room, and their sends are complete.
    pub has_overflow: bool,
    /// The peer's host may lack completed sends that the kernel alone would not deliver.
    pub owes_sends: bool,
    pub has_lent: bool,
    /// The bytes that were waiting when it failed.
    pub dropped: usize,
    pub was_reset: bool,
    /// What ended it, if that may have been the network and not the peer.
    pub broken_by: Option<Error>,
    /// Its lane is waiting to be resumed, which an exit would put an end to.
    pub is_stuck: bool,
    /// The endpoint has closed.
    pub is_parting: bool,
    /// Once set, nothing more is sent.
    pub fault: Option<LaneError>,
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
        (handshake, hellos): (Handshake, Vec<u8>),
        watchlist: &Arc<Watchlist>,
        token: u64,
    ) -> Result<Self> {
        let state = State {
            handshake: Box::new(handshake),
            hellos,
            frames: Vec::new(),
            frames_sent: 0,
            frames_noted: 0,
            replay: Replay::default(),
            is_rail: false,
            blocked: false,
            room: 0,
            packet: 1,
            bytes_sent: 0,
            has_overflow: false,
            owes_sends: false,
            has_lent: false,
            dropped: 0,
            was_reset: false,
            broken_by: None,
            is_stuck: false,
            is_parting: false,
            fault: None,
            attempts: 0,
            flusher_watching: false,
        };
        watchlist.add(socket.raw(), token)?;
        let (watchlist, input) = (watchlist.clone(), libc::EPOLLIN.into());
        Ok(Self { socket, watchlist, token: token.into(), input, state: Mutex::new(state) })
    }

    #[inline]
    pub fn lock(&self) -> Outbox<'_> {
        Outbox { wire: self, state: self.state.lock() }
    }

    /// `lock`, for a thread that may hold the lock itself: one that exits in a signal handler.
    pub fn try_lock(&self) -> Option<Outbox<'_>> {
        let start = std::time::Instant::now();
        // Parking would allocate.
        while start.elapsed() < Duration::from_millis(100) {
            match self.state.try_lock() {
                Some(state) => return Some(Outbox { wire: self, state }),
                None => std::thread::sleep(Duration::from_micros(50)),
            }
        }
        None
    }

    /// Whether the endpoint's watchlist reports this socket while it is writable.
    pub fn watch_output(&self, wanted: bool) {
        let events = self.input.load(Relaxed) | if wanted { libc::EPOLLOUT } else { 0 };
        // It fails only while the socket is out of the set, and then the endpoint is not asleep.
        let _ = self.watchlist.watch(self.socket.raw(), self.token.load(Relaxed), events);
    }

    /// Whether it reports input, or else only the peer's end.
    pub fn watch_input(&self, wanted: bool) {
        self.watch_for(if wanted { libc::EPOLLIN } else { libc::EPOLLRDHUP });
    }

    /// A reset is reported whatever the events are.
    pub fn watch_for(&self, events: i32) {
        self.input.store(events, Relaxed);
        self.watch_output(false);
    }

    /// Has its events go to another owner.
    pub fn rename(&self, token: u64) {
        self.token.store(token, Relaxed);
        self.watch_output(false);
    }

    /// Ends it so that the peer cannot take that for the end of this process, or trust lent pages.
    pub fn retire(&self) {
        self.watchlist.remove(self.socket.raw());
        self.socket.reset();
        let mut outbox = self.lock();
        outbox.stop(LaneError::new(Error::CONNRESET, "the connection broke"));
        (outbox.was_reset, outbox.owes_sends) = (true, false);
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
        self.hellos.len() + self.frames.len() - self.frames_sent
    }

    /// All the bytes that the lane has taken.
    pub fn written(&self) -> u64 {
        self.replay.end() + (self.frames.len() - self.frames_noted) as u64
    }

    /// The last bytes of a closed endpoint that need no waiting for: its goodbye.
    pub fn expendable(&self) -> usize {
        if self.is_parting && !self.is_rail { PREFIX_SIZE } else { 0 }
    }

    /// The poll event that sending is waiting for.
    pub fn awaited_event(&self) -> i16 {
        let may_send = !self.hellos.is_empty() || self.handshake.lets_frames_leave();
        if may_send { libc::POLLOUT } else { libc::POLLIN }
    }

    #[inline]
    fn has_room(&self, len: usize) -> bool {
        !self.blocked && self.unsent() + len + SEND_COST <= self.room
    }

    #[inline]
    fn is_full(&mut self, len: usize) -> bool {
        !self.has_room(len) && !self.find_room(len)
    }

    #[cold]
    fn find_room(&mut self, len: usize) -> bool {
        // Until the peer has answered, each send waits for an answer of its own.
        if self.handshake.peer().is_none() {
            return self.fault.is_none() && self.frames.len() < BACKLOG_LIMIT;
        }
        self.flush();
        if self.blocked || self.fault.is_some() {
            return false;
        }
        // A writable socket must take something, or a sleeper would be woken in vain.
        let (free, used) = self.measure_room();
        let is_writable = free >= used / 2;
        self.blocked = !is_writable && !self.has_room(len);
        !self.blocked
    }

    /// Returns how much of the socket's buffer is free, and how much in use.
    fn measure_room(&mut self) -> (usize, usize) {
        let (size, used) = self.wire.socket.send_buffer().unwrap_or((UNKNOWN_ROOM, 0));
        // Frames that a stopped wire took would be lost.
        let free = if self.fault.is_some() { 0 } else { size.saturating_sub(used) };
        (self.room, self.packet) = (free - free / 8, self.wire.socket.packet_size());
        (free, used)
    }

    /// False if too much is waiting already.
    #[inline]
    pub fn append(&mut self, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        if self.is_full(len) {
            return Ok(false);
        }
        let frames = &mut self.state.frames;
        let start = frames.len();
        frames.extend_from_slice(&framing::encode(header, len));
        frames.resize(start + PREFIX_SIZE + len, 0);
        fill(&mut frames[start + PREFIX_SIZE..]).inspect_err(|_| frames.truncate(start))?;
        Ok(true)
    }

    /// `append`, for a payload that is ready.
    #[inline(always)]
    pub fn append_whole(&mut self, header: &Header, payload: &[u8]) -> bool {
        let has_room = !self.is_full(payload.len());
        if has_room {
            self.add_frame(header, payload);
        }
        has_room
    }

    #[inline(always)]
    fn add_frame(&mut self, header: &Header, payload: &[u8]) {
        self.frames.extend_from_slice(&framing::encode(header, payload.len()));
        self.frames.extend_from_slice(payload);
    }

    pub fn overflow_room(&self) -> usize {
        if self.fault.is_some() { 0 } else { PEER_OVERFLOW.saturating_sub(self.frames.len()) }
    }

    /// See `LinkSet::write_overflow`.
    pub fn append_overflow(&mut self, header: &Header, payload: &[u8]) -> bool {
        let len = PREFIX_SIZE + payload.len();
        if self.overflow_room() < len || self.frames.try_reserve(len).is_err() {
            return false;
        }
        self.add_frame(header, payload);
        (self.has_overflow, self.owes_sends) = (true, true);
        true
    }

    /// Adds one of the link's own frames, however much is waiting.
    pub fn append_own(&mut self, header: &Header, payload: &[u8]) {
        if self.fault.is_none() {
            self.add_frame(header, payload);
        }
    }

    /// Adds bytes that come before any frame.
    pub fn greet(&mut self, bytes: &[u8]) {
        self.hellos.extend_from_slice(bytes);
    }

    /// Takes over from another wire, starting with what the peer did not get on that.
    pub fn take_over(&mut self, replay: Replay, missed: Vec<u8>) {
        let is_any = !missed.is_empty();
        (self.has_overflow, self.owes_sends) = (is_any, is_any);
        (self.replay, self.frames_noted, self.frames) = (replay, missed.len(), missed);
    }

    #[inline]
    fn note_frames(&mut self) {
        let state = &mut *self.state;
        state.replay.add(&state.frames[state.frames_noted..]);
        state.frames_noted = state.frames.len();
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
        if !self.hellos.is_empty() {
            let sent = self.account(self.wire.socket.send(&self.hellos), self.hellos.len());
            let sent = sent.min(self.hellos.len());
            self.hellos.drain(..sent);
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
                let fault = self.explain(error);
                self.fail(fault);
                0
            }
        };
        self.blocked = sent < offered;
        self.room = self.room.saturating_sub(sent + SEND_COST);
        self.bytes_sent += sent as u64;
        sent
    }

    fn consume_frames(&mut self, len: usize) {
        self.frames_sent += len;
        if self.frames_sent == self.frames.len() && (self.frames_sent >= BATCH || self.has_overflow)
        {
            self.note_frames();
            self.frames.clear();
            (self.frames_sent, self.frames_noted) = (0, 0);
            if std::mem::take(&mut self.has_overflow) && !self.is_parting {
                self.release_memory();
            }
        }
    }

    pub fn release_memory(&mut self) {
        self.frames.shrink_to(IDLE_CAPACITY);
        self.replay.release_memory();
    }

    /// Stops all sending. The socket then reads as closed, once what has arrived is read.
    pub fn fail(&mut self, fault: LaneError) {
        self.wire.socket.shutdown(Shutdown::Both);
        self.stop(fault);
    }

    /// `fail`, for a socket that is about to be closed.
    pub fn stop(&mut self, fault: LaneError) {
        self.dropped += self.unsent();
        self.fault.get_or_insert(fault);
        self.note_frames();
        (self.room, self.frames_noted) = (0, 0);
        (self.hellos, self.frames, self.frames_sent) = (Vec::new(), Vec::new(), 0);
    }

    /// For a socket that has hung up with input left: `broken_by`, which reading has yet to find out.
    pub fn find_break(&mut self) -> Option<Error> {
        if let Err(error) = self.wire.socket.take_error() {
            let fault = self.explain(error);
            self.stop(fault);
        }
        self.broken_by
    }

    /// The fault that a socket error stands for. The end of input counts as a reset.
    pub fn explain(&mut self, error: Error) -> LaneError {
        self.was_reset |= !matches!(error.code(), libc::EPIPE | libc::ETIMEDOUT);
        self.broken_by = self.broken_by.or(Some(error).filter(|it| BREAKS.contains(&it.code())));
        let greeted = self.handshake.peer().is_some();
        let ending = if self.bytes_sent == 0 { Ending::Unreached } else { Ending::Broken };
        match error.code() {
            libc::ECONNRESET | libc::EPIPE if greeted => LaneError::hang_up(false),
            libc::ECONNRESET | libc::EPIPE => LaneError::new(
                Error::CONNRESET,
                "it hung up during the handshake (it ended, or is stock libfabric; both ends must run Weft)",
            ),
            libc::ETIMEDOUT => LaneError::new(error, "its host has stopped answering").with(ending),
            _ if greeted => LaneError::os("the connection failed", error),
            _ => LaneError::os("cannot connect", error).with(ending),
        }
    }

    /// Reads what there is of the peer's hellos, and nothing beyond them.
    pub fn read_hellos(&mut self) -> Result<(), LaneError> {
        while self.handshake.missing() > 0 {
            let mut bytes = [0; HELLO_SIZE];
            let state = &mut *self.state;
            match self.wire.socket.receive(&mut bytes[..state.handshake.missing()]) {
                Err(Error::AGAIN) => return Ok(()),
                Ok(len @ 1..) => {
                    state.handshake.receive(&bytes[..len], &mut state.hellos)?;
                    if state.handshake.missing() == 0 {
                        congestion::review_path(&self.wire.socket);
                    }
                }
                ended => {
                    let error = ended.err().unwrap_or(Error::CONNRESET);
                    return Err(self.fault.clone().unwrap_or_else(|| self.explain(error)));
                }
            }
        }
        Ok(())
    }

    /// Starts again with another handshake, whose first hello has been read.
    pub fn restart(&mut self, handshake: Handshake, hello: &[u8]) -> Result<(), LaneError> {
        let state = &mut *self.state;
        *state.handshake = handshake;
        state.handshake.receive(hello, &mut state.hellos)
    }

    /// Moves waiting bytes along for an endpoint that is not being called.
    pub fn flush_unattended(&mut self) {
        if self.handshake.role() == Role::Caller && !self.handshake.lets_frames_leave() {
            match self.read_hellos() {
                Err(fault) => self.fail(fault),
                // The endpoint may be asleep, waiting for the bytes that were just read.
                Ok(()) if self.handshake.lets_frames_leave() => self.wire.watch_output(true),
                Ok(()) => {}
            }
        }
        self.flush();
    }
}
