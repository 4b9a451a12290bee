//! Sending a stream from where it lies. Nothing of its memory is kept, so a region can close at any time.

use super::Outbox;
use crate::error::{Error, Result};
use crate::link::api::{Header, LaneError, Source};
use crate::link::framing::{self, PREFIX_SIZE, Parser};
use crate::link::tcp::burst::BURST_BYTES;
use crate::link::tcp::lender::Loan;
use crate::link::tcp::replay::Piece;
use crate::sys::socket::Socket;

/// The end of a stream, which waits until the socket has taken the rest.
const STREAM_TAIL: usize = 8 << 10;
/// One system call's worth of a stream. What the socket does not take of it is copied aside.
const STREAM_PIECE: usize = 1 << 20;
/// Below this, a copy is cheaper than lending the pages.
const LEND_FROM: usize = 128 << 10;
/// Lending spares the sender and burdens the receiver, so a lone message gains only from here.
const LEND_ALONE_FROM: usize = 8 << 20;
/// A piece of memory that the kernel cannot read.
const COPIED_PIECE: usize = 128 << 10;
/// Enough for the frames that come before a reply's receipt.
const REPLY_START: usize = 256;

/// How much of a stream leaves at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    All,
    /// All of a lone message, while the input is between frames. So a reply starts with a receipt.
    Lone,
    /// No more than this, as the next piece may take another socket.
    AtMost(usize),
    /// Whole packets. A rest of less than `BURST_BYTES` waits for what is sent next.
    Packets,
}

/// What the last receipt says in as much unread input as fits `bytes`, or 0. The kernel gives an error only once.
pub fn peek_at_receipt(socket: &Socket, parser: &Parser, bytes: &mut [u8]) -> Result<u64> {
    let kept = parser.restore(bytes);
    match socket.peek(&mut bytes[kept..]) {
        Err(Error::AGAIN) => Ok(0),
        len => Ok(parser.last_receipt(&bytes[..kept + len?])),
    }
}

impl Outbox<'_> {
    /// Whether a piece may go by a rail now. If it completes a send, its prefix must be sure to leave.
    pub fn takes_prefix(&mut self, completes_send: bool) -> bool {
        match completes_send {
            true => !self.is_full(0),
            false => self.fault.is_none() && self.frames.len() < 2 * STREAM_PIECE,
        }
    }

    /// Adds the prefix of a piece that a rail has taken.
    pub fn append_for_rail(&mut self, rail: u8, piece: Piece<'_>) {
        self.note_frames();
        self.frames.extend(framing::encode_for_rail(piece.header, piece.len, rail));
        self.frames_noted = self.frames.len();
        self.replay.add_piece(piece.header, piece);
    }

    fn append_prefix(&mut self, header: &Header, len: usize) {
        self.note_frames();
        if !self.is_rail {
            self.frames.extend_from_slice(&framing::encode(header, len));
        }
        self.frames_noted = self.frames.len();
    }

    fn takes_stream(&self) -> bool {
        !self.blocked
            && self.hellos.is_empty()
            && self.handshake.lets_frames_leave()
            && self.fault.is_none()
    }

    pub fn takes_at_once(&mut self, len: usize) -> bool {
        if !self.has_room(len) {
            self.measure_room();
        }
        self.has_room(len)
    }

    /// How much to take of a piece that would complete an eager send: all only if it is sure to leave.
    fn fit_last_piece(&mut self, len: usize) -> Option<usize> {
        if self.has_room(len) {
            return Some(len);
        }
        let (_, used) = self.measure_room();
        // An empty socket begins a packet, and finishes it. A first window allows half a packet.
        let is_one_packet = used == 0 && self.unsent() + PREFIX_SIZE + len <= self.packet;
        let needed = if is_one_packet { len.min(self.packet / 2) } else { len };
        if len > STREAM_TAIL && !self.has_room(needed) {
            return Some(len - STREAM_TAIL);
        }
        (!self.is_full(needed)).then_some(len)
    }

    /// Sends the next piece of a stream, with whatever was waiting before it.
    pub fn stream(
        &mut self,
        header: &Header,
        source: &impl Source,
        offset: usize,
        left: usize,
        portion: Portion,
    ) -> Result<usize> {
        if !self.takes_stream() {
            self.flush();
            if !self.takes_stream() {
                return Ok(0);
            }
        }
        let is_steady = header.flags & Header::STEADY != 0;
        let mut len =
            left.min(if let Portion::AtMost(most) = portion { most } else { STREAM_PIECE });
        // A rendezvous completes only at its answer.
        if len == left && !is_steady {
            let Some(fitting) = self.fit_last_piece(len) else { return Ok(0) };
            len = fitting;
        }
        // On the wire the flag says that the pages were in fact lent.
        let copied = &Header { flags: header.flags & !Header::STEADY, ..*header };
        let Some(memory) = &source.host_iovecs(offset, len) else {
            let len = len.min(COPIED_PIECE);
            let taken = self.append(copied, len, |to| source.read_at(offset, to))?;
            self.flush();
            return Ok(if taken { len } else { 0 });
        };
        if is_steady
            && len >= LEND_FROM
            && (header.flags & Header::BACKLOG != 0 || offset + left >= LEND_ALONE_FROM)
            && let Some(loan) = Loan::of(memory)
        {
            let (len, more) = (loan.len, loan.len < left && portion == Portion::All);
            self.send_lent(header, loan, more);
            self.replay.add_piece(header, Piece { header, memory, offset, len });
            return Ok(len);
        }
        let portion = if len == left { portion } else { Portion::All };
        if !self.send_copied(copied, Piece { header, memory, offset, len }, portion) {
            return Ok(0);
        }
        // The kernel has had less room than it said, and the send completes.
        self.owes_sends |= self.blocked && len == left && !is_steady;
        Ok(len)
    }

    /// Has the kernel copy a piece, and copies aside what it does not take. False if the socket has failed.
    fn send_copied(&mut self, prefix: &Header, piece: Piece<'_>, portion: Portion) -> bool {
        let Piece { memory, len, .. } = piece;
        self.append_prefix(prefix, len);
        let waiting = self.unsent();
        let rest = (portion == Portion::Packets).then(|| (waiting + len) % self.packet);
        let mut sent = 0;
        if let Some(now) = len.checked_sub(rest.filter(|&it| it < BURST_BYTES).unwrap_or(0)) {
            let (first, socket) = (&self.frames[self.frames_sent..], &self.wire.socket);
            sent = self.account(socket.send_to(&[], first, &memory.first(now)), waiting + now);
        }
        if self.fault.is_some() {
            return false;
        }
        let (socket, mut peeked) = (&self.wire.socket, Ok(0));
        let may_be_answered = portion == Portion::Lone && sent == waiting + len;
        self.replay.add_piece_until(prefix, piece, || {
            if may_be_answered && peeked.is_ok() {
                peeked = peek_at_receipt(socket, &Parser::default(), &mut [0; REPLY_START]);
            }
            peeked.unwrap_or(0)
        });
        self.consume_frames(sent.min(waiting));
        let payload_sent = sent.saturating_sub(waiting);
        memory.append_to(payload_sent, len - payload_sent, &mut self.frames);
        self.frames_noted = self.frames.len();
        self.note_peek(peeked);
        true
    }

    /// Takes what `peek_at_receipt` has found.
    pub fn note_peek(&mut self, peeked: Result<u64>) {
        match peeked {
            Ok(0) => {}
            Ok(position) => self.replay.confirm(position),
            Err(error) => {
                let fault = self.explain(error);
                self.fail(fault);
            }
        }
    }

    /// Sends the lent bytes, and copies aside what does not fit. Some may have left even if it fails.
    ///
    /// A short segment costs about as much as a full one. So the prefix waits for the pages, and
    /// their tail for the next piece, without which the receiver could do nothing anyway.
    fn send_lent(&mut self, header: &Header, loan: Loan, more: bool) {
        let len = loan.len;
        self.has_lent = true;
        self.append_prefix(header, len);
        if self.unsent() > 0 {
            self.send_frames(Socket::send_more);
        }
        let socket = &self.wire.socket;
        let sent = match self.unsent() {
            0 if self.fault.is_none() => self.account(loan.send_to(socket, more), len),
            _ => 0,
        };
        let end = self.frames.len();
        self.frames.resize(end + len - sent, 0);
        self.frames_noted = self.frames.len();
        if let Err(error) = loan.end(&mut self.frames[end..]) {
            self.fail(LaneError::os("cannot send", error));
        }
        if self.fault.is_some() {
            // Left waiting, they would keep the flusher spinning on a socket that has ended.
            (self.frames, self.frames_noted) = (Vec::new(), 0);
        }
    }
}
