//! One connection as its endpoint sees it: its handshake, its sends and its reads.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use super::burst::Burst;
use super::origin;
use super::wire::Wire;
use crate::error::Error;
use crate::link::api::{
    Header, Identity, LaneError, LaneId, NoRoom, Rejection, Sink, Urgency, copy_of,
};
use crate::link::framing::{GOODBYE, PREFIX_SIZE, Parser};
use crate::link::handshake::Role;
use crate::sys::clock;

pub const SCRATCH_SIZE: usize = 64 << 10;
/// A second read costs more than copying from scratch, so a lone message is taken in one. In a run
/// of streams a short read finds the next, whose payload then takes no detour.
const READ_AFTER_STREAM: usize = 9 << 10;
/// Less of a stream than this is read together with whatever follows it.
const IN_PLACE_FROM: usize = 2 << 10;
const READS_PER_POLL: usize = 16;
/// What sending gets once the peer has closed in order.
const END_OF_INPUT: Error = Error::from_code(libc::EPIPE);

/// Why reading has stopped.
pub enum Stop {
    /// A frame met `NoRoom`.
    Paused,
    Ended(LaneError),
}

impl From<Rejection> for Stop {
    fn from(rejection: Rejection) -> Self {
        if rejection == NoRoom { Self::Paused } else { Self::Ended(rejection.into()) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Flowing,
    /// It is not read until `LinkSet::resume`.
    Paused,
    /// And the peer has hung up, so the socket is out of the watchlist.
    Stranded,
}

pub struct Lane {
    pub wire: Arc<Wire>,
    parser: Parser,
    bytes_read: u64,
    burst: Burst,
    /// The engine knows of it: we connected, or the handshake is done.
    pub known: bool,
    pub open: bool,
    pub input: Input,
    /// Something between the two sockets may acknowledge bytes that it then loses.
    is_translated: bool,
    /// The link's count of absences at the last long read.
    pub absences: u32,
    /// It is in the list of lanes with unsent bytes.
    pub held: bool,
    /// Health checks in a row that the other host left unanswered, while it is being checked.
    pub unanswered: Option<usize>,
    pub made_at: u64,
    /// Kept, because the kernel no longer tells it once the connection has been reset.
    pub remote_end: Option<SocketAddr>,
}

/// Whether a read of `len` bytes ends a piece in the sender's own pages, and the sender has hung
/// up: its program may have reused them. Dropping the bytes leaves the receive to fail with the
/// lane, and the frames behind it to be delivered.
#[inline]
fn is_stale(wire: &Wire, (header, left): (Header, usize), len: usize) -> bool {
    header.flags & Header::STEADY != 0 && len >= left && wire.socket.has_hung_up()
}

impl Lane {
    pub fn new(wire: Wire, known: bool, remote_end: Option<SocketAddr>) -> Self {
        Self {
            remote_end,
            wire: Arc::new(wire),
            parser: Parser::default(),
            bytes_read: 0,
            burst: Burst::default(),
            known,
            open: false,
            input: Input::Flowing,
            is_translated: false,
            absences: 0,
            held: false,
            unanswered: None,
            made_at: clock::coarse(),
        }
    }

    /// See `Burst::push`.
    #[inline]
    pub fn push(&mut self, urgency: Urgency, poll_number: u64) -> bool {
        self.burst.push(&self.wire, self.wire.lock(), urgency, poll_number)
    }

    /// Adds a frame and pushes it. `None` if too much is waiting already.
    #[inline(always)]
    pub fn send(&mut self, frame: (&Header, &[u8]), urgency: Urgency, polls: u64) -> Option<bool> {
        let ((header, payload), mut outbox) = (frame, self.wire.lock());
        let is_added = outbox.append(header, payload.len(), copy_of(payload)) == Ok(true);
        is_added.then(|| self.burst.push(&self.wire, outbox, urgency, polls))
    }

    /// Goes on with the handshake, and tells the sink when it is done.
    pub fn shake_hands(&mut self, id: LaneId, sink: &mut impl Sink) -> Result<(), LaneError> {
        let mut outbox = self.wire.lock();
        outbox.read_hellos()?;
        outbox.flush();
        let Some(hello) = outbox.handshake.hello() else { return Ok(()) };
        (self.open, self.known) = (true, true);
        let Some(seen) = self.remote_end else {
            sink.opened(id, &hello.identity);
            return Ok(());
        };
        self.is_translated = origin::is_translated(hello, seen);
        let address = hello.identity.address.clone().in_scope_of(seen);
        let peer = Identity { address, ..hello.identity };
        if outbox.handshake.role() == Role::Answerer
            && let Some(origin) = origin::origin(hello, seen)
        {
            sink.identify(id, &peer, origin);
        }
        sink.opened(id, &peer);
        Ok(())
    }

    /// See `LaneError::missing`. Without a goodbye it counts on the peer's host: a process that leaves
    /// input unread resets the connection.
    pub fn frames_not_taken(&self) -> u64 {
        let outbox = self.wire.lock();
        if let Some(goodbye) = self.parser.goodbye() {
            let written = outbox.bytes_sent + (outbox.dropped + outbox.unsent()) as u64;
            return written.saturating_sub(goodbye.data).div_ceil(PREFIX_SIZE as u64);
        }
        if self.is_translated || outbox.was_reset {
            return u64::MAX;
        }
        let bytes = outbox.dropped + outbox.unsent() + self.wire.socket.unacknowledged();
        // Our own end-of-stream mark counts as a byte.
        bytes.saturating_sub(outbox.fault.is_some().into()).div_ceil(PREFIX_SIZE) as u64
    }

    pub fn say_goodbye(&self) {
        let mut outbox = self.wire.lock();
        let data = outbox.hello_bytes + self.bytes_read - self.parser.kept() as u64;
        outbox.append_last(&Header { kind: GOODBYE, data, ..Header::default() });
        outbox.is_parting = true;
    }

    pub fn resume(&mut self, id: LaneId, sink: &mut impl Sink) -> Result<(), Stop> {
        Ok(self.parser.resume(|header, payload| sink.frame(id, header, payload.into()))?)
    }

    /// Delivers what has arrived, and returns how many bytes had.
    #[inline(always)]
    pub fn read(
        &mut self,
        id: LaneId,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<usize, Stop> {
        let (mut room, mut total) = (SCRATCH_SIZE, 0);
        for _ in 0..READS_PER_POLL {
            let (mut outcome, mut wanted) = (Ok(0), 0);
            let in_place = match self.parser.stream() {
                Some((header, left)) if left >= IN_PLACE_FROM => {
                    sink.stream_in_place(id, &header, left, |memory| {
                        wanted = memory.spans().iter().map(|span| span.len).sum();
                        outcome = self.wire.socket.receive_scattered(memory);
                        let len = outcome.unwrap_or(0);
                        if is_stale(&self.wire, (header, left), len) { 0 } else { len }
                    })?
                }
                _ => false,
            };
            if in_place {
                self.parser.skip_stream(outcome.unwrap_or(0));
                self.bytes_read += outcome.unwrap_or(0) as u64;
                room = READ_AFTER_STREAM;
            } else {
                let kept = self.parser.restore(scratch);
                wanted = room.min(scratch.len() - kept);
                outcome = self.wire.socket.receive(&mut scratch[kept..kept + wanted]);
                if let Ok(len @ 1..) = outcome {
                    self.bytes_read += len as u64;
                    let stream = self.parser.stream();
                    let mut skips_first = stream.is_some_and(|it| is_stale(&self.wire, it, len));
                    self.parser.parse(&scratch[..kept + len], |header, payload| {
                        if std::mem::take(&mut skips_first) {
                            Ok(())
                        } else {
                            sink.frame(id, header, payload.into())
                        }
                    })?;
                }
                let is_ending = self.parser.stream().is_some_and(|(_, left)| left < IN_PLACE_FROM);
                room = if is_ending { READ_AFTER_STREAM } else { SCRATCH_SIZE };
            }
            match outcome {
                Err(Error::AGAIN) => break,
                Ok(0) => return Err(Stop::Ended(self.explain_end(END_OF_INPUT))),
                Err(error) => return Err(Stop::Ended(self.explain_end(error))),
                Ok(len) if len < wanted => return Ok(total + len),
                Ok(len) => total += len,
            }
        }
        Ok(total)
    }

    #[cold]
    fn explain_end(&self, error: Error) -> LaneError {
        if self.parser.goodbye().is_some() {
            return LaneError::hang_up(true).lacking(self.frames_not_taken());
        }
        let mut outbox = self.wire.lock();
        let explained = outbox.explain(error);
        let fault = outbox.fault.clone().unwrap_or(explained);
        drop(outbox);
        fault.lacking(self.frames_not_taken())
    }
}
