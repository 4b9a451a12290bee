//! One connection as its endpoint sees it: its handshake, its sends and its reads.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use super::burst::Burst;
use super::origin;
use super::rails::Rails;
use super::session::Session;
use super::wire::{Outbox, Portion, Wire, peek_at_receipt};
use crate::error::{Error, Result};
use crate::link::api::{
    Header, Identity, LaneError, LaneId, NoRoom, Rejection, Sink, Source, Urgency, Violation,
};
use crate::link::framing::{GOODBYE, PREFIX_SIZE, Parser, RECEIPT};
use crate::link::handshake::Role;
use crate::sys::clock;
use crate::sys::socket::Socket;

pub const SCRATCH_SIZE: usize = 64 << 10;
/// A second read costs more than copying from scratch, so a lone message is taken in one. In a run
/// of streams a short read finds the next, whose payload then takes no detour.
const READ_AFTER_STREAM: usize = 9 << 10;
/// Less of a stream than this is read together with whatever follows it.
const IN_PLACE_FROM: usize = 2 << 10;
const READS_PER_POLL: usize = 16;
/// Bytes taken after which a receipt goes along with the next frame, or at the next health check.
pub const RECEIPT_FROM: u64 = 8 << 10;
/// What sending gets once the peer has closed in order.
const END_OF_INPUT: Error = Error::from_code(libc::EPIPE);

/// Why reading has stopped.
pub enum Stop {
    /// A frame met `NoRoom`.
    Paused,
    Ended(LaneError),
    /// The network may be to blame, by this error.
    Broken(LaneError, Error),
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
    pub parser: Parser,
    /// From all its sockets, hellos aside.
    bytes_read: u64,
    /// `bytes_read` at the last receipt.
    bytes_receipted: u64,
    /// Where a lent piece was cut short, and what was left of it, until it is known whether the
    /// sender lives.
    doubt: Option<(u64, (Header, usize))>,
    /// Nothing is read, and no socket watched, until it is resumed or given up.
    pub is_suspended: bool,
    /// And its sockets have been given up, with what they held.
    pub is_rewound: bool,
    /// None before it opens, and for a connected endpoint.
    pub session: Option<Box<Session>>,
    pub rails: Rails,
    burst: Burst,
    /// The engine knows of it: we connected, or the handshake is done.
    pub known: bool,
    /// Its caller wants this shard.
    pub is_kept: bool,
    pub open: bool,
    pub input: Input,
    /// Something between the two sockets may acknowledge bytes that it then loses.
    pub is_translated: bool,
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
            bytes_receipted: 0,
            doubt: None,
            is_suspended: false,
            is_rewound: false,
            session: None,
            rails: Rails::default(),
            burst: Burst::default(),
            known,
            is_kept: false,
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
        let mut outbox = self.wire.lock();
        if self.owes_receipt(RECEIPT_FROM) && outbox.unsent() > 0 {
            self.bytes_receipted = self.add_receipt(&mut outbox);
        }
        self.look_for_receipts(&mut outbox);
        self.burst.push(&self.wire, outbox, urgency, poll_number) | self.rails.push()
    }

    /// Adds a frame and pushes it. `None` if too much is waiting already.
    #[inline(always)]
    pub fn send(&mut self, frame: (&Header, &[u8]), urgency: Urgency, polls: u64) -> Option<bool> {
        let ((header, payload), mut outbox) = (frame, self.wire.lock());
        let is_added = outbox.append_whole(header, payload);
        if is_added && self.owes_receipt(RECEIPT_FROM) {
            self.bytes_receipted = self.add_receipt(&mut outbox);
        }
        self.look_for_receipts(&mut outbox);
        is_added.then(|| self.burst.push(&self.wire, outbox, urgency, polls))
    }

    /// See `Outbox::stream`.
    pub fn stream(
        &mut self,
        (header, source): (&Header, &impl Source),
        (offset, left): (usize, usize),
        polls: u64,
    ) -> Result<usize> {
        let may_peek = self.open
            && self.parser.kept() == 0
            && self.parser.stream().is_none()
            && !self.is_suspended;
        let send = |outbox: &mut Outbox<'_>, portion| {
            let portion =
                if portion == Portion::Lone && !may_peek { Portion::All } else { portion };
            outbox.stream(header, source, offset, left, portion)
        };
        match header.flags & Header::STEADY {
            0 => self.burst.stream(&mut self.wire.lock(), polls, send),
            _ => send(&mut self.wire.lock(), Portion::All),
        }
    }

    /// How many of the peer's bytes have been delivered.
    pub fn position(&self) -> u64 {
        self.doubt.map_or(self.bytes_read - self.parser.kept() as u64, |(position, _)| position)
    }

    #[inline(always)]
    pub fn owes_receipt(&self, bytes: u64) -> bool {
        self.bytes_read - self.bytes_receipted >= bytes && self.session.is_some()
    }

    #[cold]
    fn add_receipt(&self, outbox: &mut Outbox<'_>) -> u64 {
        if outbox.fault.is_none() {
            let at = outbox.written();
            outbox.replay.note_receipt(at);
            let receipt = Header { kind: RECEIPT, data: self.position(), ..Header::default() };
            outbox.append_own(&receipt, &[]);
        }
        self.bytes_read
    }

    /// A program may send for long without a poll, and its copies must not pile up meanwhile.
    #[inline(always)]
    fn look_for_receipts(&self, outbox: &mut Outbox<'_>) {
        if outbox.replay.has_piled_up() {
            self.peek_at_receipts(outbox);
        }
    }

    #[cold]
    fn peek_at_receipts(&self, outbox: &mut Outbox<'_>) {
        if self.parser.rail() != 0 || self.is_suspended {
            return;
        }
        let bytes = &mut vec![0; self.parser.kept() + SCRATCH_SIZE];
        outbox.note_peek(peek_at_receipt(&self.wire.socket, &self.parser, bytes));
    }

    /// It leaves at the next push.
    pub fn write_receipt(&mut self) {
        self.bytes_receipted = self.add_receipt(&mut self.wire.lock());
    }

    /// Forgets what was read and not delivered, and returns where the peer must go on from.
    pub fn rewind(&mut self) -> u64 {
        let position = self.position();
        self.parser.rewind(self.doubt.take().map(|(_, stream)| stream).or(self.parser.stream()));
        (self.bytes_read, self.bytes_receipted, self.is_rewound) = (position, position, true);
        position
    }

    /// The wires that it sends on.
    pub fn senders(&self) -> impl Iterator<Item = &Wire> {
        [&*self.wire].into_iter().chain(self.rails.outbound())
    }

    pub fn can_resume(&self) -> bool {
        self.session.as_ref().is_some_and(|it| it.can_resume) && self.parser.goodbye().is_none()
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
        let frames_from = |arrived: u64| {
            let frames = outbox.written().saturating_sub(arrived).div_ceil(PREFIX_SIZE as u64);
            frames.saturating_sub(outbox.replay.receipts_from(arrived))
        };
        if let Some(goodbye) = self.parser.goodbye() {
            return frames_from(goodbye.data);
        }
        if self.is_translated || outbox.was_reset || self.rails.used_until > outbox.replay.confirmed
        {
            return u64::MAX;
        }
        let bytes = outbox.dropped + outbox.unsent() + self.wire.socket.unacknowledged();
        // Our own end-of-stream mark counts as a byte.
        let bytes = bytes.saturating_sub(outbox.fault.is_some().into());
        frames_from(outbox.written().saturating_sub(bytes as u64))
    }

    pub fn say_goodbye(&self) {
        let mut outbox = self.wire.lock();
        outbox
            .append_own(&Header { kind: GOODBYE, data: self.position(), ..Header::default() }, &[]);
        outbox.is_parting = true;
    }

    pub fn resume(&mut self, id: LaneId, sink: &mut impl Sink) -> Result<(), Stop> {
        Ok(self.parser.resume(|header, payload| sink.frame(id, header, payload.into()))?)
    }

    /// The sender of a doubtful piece has gone, so it stays dropped.
    pub fn settle_doubt(&mut self, id: LaneId, sink: &mut impl Sink) -> Result<(), Stop> {
        if self.doubt.take().is_some() { self.parse_kept(id, sink) } else { Ok(()) }
    }

    #[inline(never)]
    fn parse_kept(&mut self, id: LaneId, sink: &mut impl Sink) -> Result<(), Stop> {
        Ok(self.parser.parse_kept(|header, payload| sink.frame(id, header, payload.into()))?)
    }

    /// Where the next bytes come from.
    #[inline(always)]
    fn source(&self, rail: u8) -> Result<&Wire, Rejection> {
        if rail == 0 {
            return Ok(&self.wire);
        }
        self.rails.inbound(rail).ok_or(Violation("bytes on a rail that it has not made"))
    }

    pub fn next_socket(&self) -> &Socket {
        &self.source(self.parser.rail()).unwrap_or(&self.wire).socket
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
            let (mut outcome, mut wanted, mut is_dropped) = (Ok(0), 0, false);
            let (stream, rail) = (self.parser.stream(), self.parser.rail());
            let source = self.source(rail)?;
            let in_place = match stream {
                Some((header, left)) if left >= IN_PLACE_FROM => {
                    sink.stream_in_place(id, &header, left, |memory| {
                        wanted = memory.spans().iter().map(|span| span.len).sum();
                        outcome = source.socket.receive_scattered(memory);
                        let len = outcome.unwrap_or(0);
                        is_dropped = is_stale(source, (header, left), len);
                        if is_dropped { 0 } else { len }
                    })?
                }
                _ => false,
            };
            if in_place {
                self.parser.skip_stream(outcome.unwrap_or(0));
                let len = outcome.unwrap_or(0) as u64;
                self.bytes_read += len;
                // A receipt in mid-stream slows it, and the sender of lent pages has no copy to free.
                let is_lent = stream.is_some_and(|(header, _)| header.flags & Header::STEADY != 0);
                self.bytes_receipted += len - len / if is_lent { 16 } else { 4 };
                room = READ_AFTER_STREAM;
            } else if let Some((header, left)) = stream.filter(|_| rail != 0) {
                wanted = left.min(scratch.len());
                outcome = source.socket.receive(&mut scratch[..wanted]);
                if let Ok(len @ 1..) = outcome {
                    is_dropped = is_stale(source, (header, left), len);
                    self.parser.skip_stream(len);
                    self.bytes_read += len as u64;
                    if !is_dropped {
                        sink.frame(id, &header, scratch[..len].into())?;
                    }
                }
            } else {
                let kept = self.parser.restore(scratch);
                wanted = room.min(scratch.len() - kept);
                outcome = self.wire.socket.receive(&mut scratch[kept..kept + wanted]);
                if let Ok(len @ 1..) = outcome {
                    self.bytes_read += len as u64;
                    if let Some((_, left)) = stream.filter(|&it| is_stale(&self.wire, it, len)) {
                        is_dropped = true;
                        self.parser.skip_stream(left);
                        self.parser.keep(&scratch[left..len]);
                    } else {
                        self.parser.parse(&scratch[..kept + len], |header, payload| {
                            sink.frame(id, header, payload.into())
                        })?;
                    }
                }
                let is_ending = self.parser.stream().is_some_and(|(_, left)| left < IN_PLACE_FROM);
                room = if is_ending { READ_AFTER_STREAM } else { SCRATCH_SIZE };
            }
            if is_dropped
                && self.can_resume()
                && let Some(error) = self.source(rail).map(|it| it.lock().find_break())?
            {
                self.doubt = stream.map(|stream| (self.position() - stream.1 as u64, stream));
                return Err(self.explain_end(rail, error));
            }
            if is_dropped || (rail != 0 && self.parser.rail() == 0) {
                self.parse_kept(id, sink)?;
            }
            match outcome {
                Err(Error::AGAIN) => break,
                Ok(0) => return Err(self.explain_end(rail, END_OF_INPUT)),
                Err(error) => return Err(self.explain_end(rail, error)),
                Ok(len) if len < wanted && self.parser.rail() == rail => return Ok(total + len),
                Ok(len) => total += len,
            }
        }
        Ok(total)
    }

    #[cold]
    fn explain_end(&self, rail: u8, error: Error) -> Stop {
        if self.parser.goodbye().is_some() {
            return Stop::Ended(LaneError::hang_up(true).lacking(self.frames_not_taken()));
        }
        let mut outbox = self.source(rail).unwrap_or(&self.wire).lock();
        let explained = outbox.explain(error);
        let (fault, broken_by) = (outbox.fault.clone().unwrap_or(explained), outbox.broken_by);
        drop(outbox);
        let fault = if rail == 0 { fault.lacking(self.frames_not_taken()) } else { fault };
        match broken_by.filter(|_| self.can_resume()) {
            Some(error) => Stop::Broken(fault, error),
            None => Stop::Ended(fault),
        }
    }
}
