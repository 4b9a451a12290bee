//! One connection as its endpoint sees it: its handshake, its sends and its reads.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::burst::Burst;
use super::framing::Parser;
use super::wire::Wire;
use crate::address::Address;
use crate::error::Error;
use crate::link::transport::{ChannelId, Fault, Header, Identity, Sink, Urgency, copy_of};
use crate::sys::clock;
use crate::sys::poll;

pub const SCRATCH_SIZE: usize = 64 << 10;
/// A second read costs more than copying from scratch, so a lone message is taken in one. In a run
/// of streams a short read finds the next, whose payload then takes no detour.
const READ_AFTER_STREAM: usize = 9 << 10;
/// Less of a stream than this is read together with whatever follows it.
const IN_PLACE_FROM: usize = 2 << 10;
const READS_PER_POLL: usize = 16;

pub struct Channel {
    pub wire: Arc<Wire>,
    parser: Parser,
    burst: Burst,
    /// The engine knows of it: we dialled, or the handshake is done.
    pub known: bool,
    pub open: bool,
    /// It is in the list of channels with unsent bytes.
    pub held: bool,
    /// Health checks in a row that the other host left unanswered, while it is being checked.
    pub unanswered: Option<usize>,
    pub made_at: u64,
}

/// Whether a read of `len` bytes ends a piece in the sender's own pages, and the sender has hung
/// up: its program may have reused them. Dropping the bytes leaves the receive to fail with the
/// channel, and the frames behind it to be delivered.
#[inline]
fn is_stale(wire: &Wire, (header, left): (Header, usize), len: usize) -> bool {
    header.flags & Header::STEADY != 0
        && len >= left
        && poll::is_ready(wire.socket.raw(), libc::POLLRDHUP)
}

impl Channel {
    pub fn new(wire: Wire, known: bool) -> Self {
        Self {
            wire: Arc::new(wire),
            parser: Parser::default(),
            burst: Burst::default(),
            known,
            open: false,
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
    pub fn shake_hands(&mut self, id: ChannelId, sink: &mut impl Sink) -> Result<(), Fault> {
        let mut outbox = self.wire.lock();
        outbox.read_greetings()?;
        outbox.flush();
        if let Some(peer) = outbox.handshake.peer() {
            (self.open, self.known) = (true, true);
            sink.opened(id, &self.as_seen_from_here(peer));
        }
        Ok(())
    }

    /// A link-local address holds an interface number, and the peer's numbers are not ours.
    fn as_seen_from_here(&self, peer: &Identity) -> Identity {
        use std::net::SocketAddr::V6;
        let mut peer = peer.clone();
        if let Address::Ip(V6(address)) = &mut peer.address
            && address.scope_id() != 0
            && let Some(Address::Ip(V6(seen))) = self.remote_end()
        {
            address.set_scope_id(seen.scope_id());
        }
        peer
    }

    pub fn remote_end(&self) -> Option<Address> {
        Address::from_bytes(&self.wire.socket.peer_name().ok()?).ok()
    }

    /// Delivers what has arrived, and returns whether anything had.
    #[inline(always)]
    pub fn read(
        &mut self,
        id: ChannelId,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<bool, Fault> {
        let mut room = SCRATCH_SIZE;
        for round in 0..READS_PER_POLL {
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
                room = READ_AFTER_STREAM;
            } else {
                let kept = self.parser.restore(scratch);
                wanted = room.min(scratch.len() - kept);
                outcome = self.wire.socket.receive(&mut scratch[kept..kept + wanted]);
                if let Ok(len @ 1..) = outcome {
                    let mut skips_first = self
                        .parser
                        .stream()
                        .is_some_and(|stream| is_stale(&self.wire, stream, len));
                    self.parser.parse(&scratch[..kept + len], |header, payload| {
                        if std::mem::take(&mut skips_first) {
                            Ok(())
                        } else {
                            sink.frame(id, header, payload)
                        }
                    })?;
                }
                let is_ending = self.parser.stream().is_some_and(|(_, left)| left < IN_PLACE_FROM);
                room = if is_ending { READ_AFTER_STREAM } else { SCRATCH_SIZE };
            }
            match outcome {
                Err(Error::AGAIN) => return Ok(round > 0),
                Ok(0) => return Err(self.explain_end(Error::CONNRESET)),
                Err(error) => return Err(self.explain_end(error)),
                Ok(len) if len < wanted => break,
                Ok(_) => {}
            }
        }
        Ok(true)
    }

    #[cold]
    fn explain_end(&self, error: Error) -> Fault {
        if self.parser.said_goodbye() {
            return Fault::hang_up(true);
        }
        let outbox = self.wire.lock();
        outbox.fault.clone().unwrap_or_else(|| outbox.explain(error))
    }
}
