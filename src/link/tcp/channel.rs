//! One connection as its endpoint sees it: reading, and deciding when written frames leave.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::flusher;
use super::framing::Parser;
use super::wire::Wire;
use crate::address::Address;
use crate::error::Error;
use crate::link::transport::{ChannelId, Fault, Header, Identity, Sink, Urgency};
use crate::sys::clock::{self, MICROSECOND};
use crate::sys::poll;

pub const SCRATCH_SIZE: usize = 64 << 10;
/// The first read is short, so that little of a large payload takes the detour through scratch.
const FIRST_READ: usize = 9 << 10;
/// Less of a stream than this is read together with whatever follows it.
const IN_PLACE_FROM: usize = 2 << 10;
const READS_PER_POLL: usize = 16;

/// Sends this close together, with no poll between them, are a burst.
const BURST_GAP: u64 = 10 * MICROSECOND;
/// The first sends of a burst leave at once: a header and its body should not wait.
const BURST_PRELUDE: u32 = 2;
/// A burst's frames leave when there are this many bytes, or the oldest has waited this long.
const BURST_BYTES: usize = 32 << 10;
const BURST_DELAY: u64 = 100 * MICROSECOND;

#[derive(Default)]
struct Burst {
    poll_number: u64,
    sends: u32,
    last_send: u64,
    last_flush: u64,
}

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

    /// Sends what is waiting, or holds it back for more to join it. Returns whether any is left.
    #[inline]
    pub fn push(&mut self, urgency: Urgency, poll_number: u64) -> bool {
        let mut outbox = self.wire.lock();
        if outbox.unsent() == 0 {
            return false;
        }
        let burst = &mut self.burst;
        if urgency != Urgency::Now {
            let now = clock::now();
            let continues = burst.poll_number == poll_number && now - burst.last_send < BURST_GAP;
            burst.sends = if continues { burst.sends.saturating_add(1) } else { 1 };
            (burst.poll_number, burst.last_send) = (poll_number, now);
            let is_bursting = burst.sends > BURST_PRELUDE && now - burst.last_flush < BURST_DELAY;
            if (is_bursting || urgency == Urgency::Later)
                && outbox.unsent() < BURST_BYTES
                && flusher::watch(&self.wire, &mut outbox).is_ok()
            {
                return true;
            }
        }
        outbox.flush();
        if urgency != Urgency::Now {
            burst.last_flush = clock::now();
            burst.last_send = burst.last_flush;
        }
        // With no thread to be had, the rest leaves at the program's next call.
        outbox.unsent() > 0 && {
            let _ = flusher::watch(&self.wire, &mut outbox);
            true
        }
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
    #[inline]
    pub fn read(
        &mut self,
        id: ChannelId,
        scratch: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<bool, Fault> {
        let mut room = FIRST_READ;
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
                room = FIRST_READ;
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
                room = SCRATCH_SIZE;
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
