//! The contract between the engine and whatever carries its frames.
#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::time::Duration;

use super::rdma::Rdma;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::limits::ATOMIC_SIZE;
use crate::sys::span::{Local, Span, copy_bytes};

/// The largest payload that arrives in one piece: a compare-and-swap with its remote segments.
pub const FRAME_LIMIT: usize = 2 * ATOMIC_SIZE + 128;

/// The largest payload that shares a cache line with its header on shm.
pub const TINY: usize = 32;

/// The start of every frame. Links read only `kind`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Header {
    pub kind: u8,
    pub flags: u8,
    /// The receive context that the frame is for.
    pub context: u16,
    pub id: u32,
    pub tag: u64,
    pub data: u64,
}

impl Header {
    /// `kind`, `flags` and `context` as one word, to compare them at once.
    #[inline(always)]
    pub fn class(&self) -> u32 {
        u32::from(self.kind) | u32::from(self.flags) << 8 | u32::from(self.context) << 16
    }

    /// The one kind whose payload a link may cut anywhere, repeating the header for each piece.
    pub const STREAM: u8 = 1;
    /// A flag of a stream: its sender leaves the bytes alone until the receiver says it has them all.
    pub const STEADY: u8 = 1 << 7;
    /// Kinds from here up belong to the links.
    pub const RESERVED: u8 = 0xf0;
}

/// One two-way connection of one link. Small, so that it can index a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Shm,
    Tcp,
    Verbs,
}

impl LinkKind {
    pub const ALL: [Self; 3] = [Self::Shm, Self::Tcp, Self::Verbs];

    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
        }
    }
}

impl ChannelId {
    /// No channel has this id.
    pub const NONE: Self = Self(u32::MAX);
    const LINK_BITS: u32 = 2;

    #[inline(always)]
    pub fn new(link: LinkKind, index: usize) -> Self {
        Self((index as u32) << Self::LINK_BITS | link as u32)
    }

    #[inline(always)]
    pub fn link(self) -> LinkKind {
        match self.0 & ((1 << Self::LINK_BITS) - 1) {
            0 => LinkKind::Shm,
            1 => LinkKind::Tcp,
            _ => LinkKind::Verbs,
        }
    }

    /// Its place among its own link's channels.
    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 >> Self::LINK_BITS) as usize
    }

    /// Its place among all channels.
    #[inline(always)]
    pub fn slot(self) -> usize {
        self.0 as usize
    }
}

/// An endpoint, and which of the endpoints that have had its address it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub address: Address,
    pub incarnation: u64,
}

/// Why a channel ended or could not be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub error: Error,
    pub cause: Cow<'static, str>,
    /// The peer closed its endpoint, and all that it sent has arrived.
    pub orderly: bool,
}

impl Fault {
    pub fn new(error: Error, cause: impl Into<Cow<'static, str>>) -> Self {
        Self { error, cause: cause.into(), orderly: false }
    }

    /// A failed system call, with what it was for.
    pub fn os(doing: &str, error: Error) -> Self {
        Self::new(error, format!("{doing}: {error}"))
    }

    pub fn hang_up(orderly: bool) -> Self {
        let cause = if orderly {
            "it closed its endpoint"
        } else {
            "it ended without closing its endpoint"
        };
        Self { orderly, ..Self::new(Error::CONNRESET, cause) }
    }
}

/// Something that a correct peer never sends. It costs the peer its channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

pub type Checked<T = ()> = std::result::Result<T, Violation>;

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::new(Error::PROTO, format!("it broke the protocol: {}", violation.0))
    }
}

/// Takes what arrives. It never calls back into the transport.
pub trait Sink {
    /// The handshake is done, whichever side dialled. No frame comes before this.
    fn opened(&mut self, channel: ChannelId, peer: &Identity);

    /// May take any number of frames from the start of `run`, faster than `frame` would.
    fn take_run(&mut self, _channel: ChannelId, _run: &mut impl Run) {}

    /// A peer may still be writing `payload`: read nothing in it twice.
    fn frame(&mut self, channel: ChannelId, header: &Header, payload: &[u8]) -> Checked;

    /// Lets `read` put up to `limit` bytes of a stream straight where they belong; it returns how
    /// many it put. False if they have no such place, and must come through `frame`.
    fn stream_in_place(
        &mut self,
        channel: ChannelId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&Local<'_>) -> usize,
    ) -> Checked<bool>;

    /// Everything that could be delivered has been, and the id is free for reuse.
    fn closed(&mut self, channel: ChannelId, fault: Fault);

    /// A channel that was dialled, and has taken no frame, goes on as another.
    fn moved(&mut self, from: ChannelId, to: ChannelId);

    /// A job of `Rdma::start` has ended, and the card is done with its memory.
    fn rdma_ended(&mut self, channel: ChannelId, ticket: u32, outcome: Result<()>);

    /// The time given to `Transport::set_alarm` has passed.
    fn alarm(&mut self);
}

/// Whole frames of one channel, in order.
pub trait Run {
    /// The first has yet to arrive, and may not: `take_while` waits a few microseconds for it.
    const WAITS: bool = false;

    /// A hint: a peer may change it before `take_while` reads it again.
    fn next_header(&self) -> Header;

    /// Offers frames in turn, and stops at the latest before the first that `take` refuses.
    fn take_while(&mut self, take: impl FnMut(&Header, &[u8]) -> bool);
}

/// The bytes of an outgoing stream.
pub trait Source {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> Result<()>;
    fn host_iovecs(&self, offset: usize, len: usize) -> Option<Local<'_>>;

    /// Those bytes, if they are in one piece of host memory.
    fn host_bytes(&self, _offset: usize, _len: usize) -> Option<&[u8]> {
        None
    }
}

/// When written frames must leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Now,
    /// Now, unless they are part of a burst.
    Soon,
    /// The program has said that more is coming.
    Later,
}

/// Reliable, ordered channels. A channel stays valid until `Sink::closed`.
pub trait Transport {
    /// `FI_EAGAIN` asks for another try after some progress.
    fn connect(&mut self, to: &Address) -> std::result::Result<ChannelId, Fault>;

    /// Whether a channel that was just dialled is sure to reach an endpoint that takes its frames.
    fn is_accepted(&self, channel: ChannelId) -> bool;

    /// Delivers what has arrived, and returns whether anything happened.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Accepts waiting connections now, in case one makes dialling needless.
    fn look_for_callers(&mut self, sink: &mut impl Sink);

    /// Ends a channel, after delivering what has already arrived on it.
    fn abort(&mut self, channel: ChannelId, fault: Fault, sink: &mut impl Sink);

    fn set_alarm(&mut self, delay: Duration) -> Result<()>;

    /// Takes a whole frame of up to `FRAME_LIMIT` bytes, or returns false because it is full.
    fn write(
        &mut self,
        channel: ChannelId,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool>;

    /// Takes some of `len` bytes from `offset`, and returns how many: none when it is full.
    fn write_stream(
        &mut self,
        channel: ChannelId,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize>;

    /// Follows every run of writes. From then on they arrive with no further call.
    fn push(&mut self, channel: ChannelId, urgency: Urgency);

    /// `write` and `push` in one, for a payload that is ready. False if the channel is full.
    fn send(
        &mut self,
        channel: ChannelId,
        header: Header,
        payload: &[u8],
        urgency: Urgency,
    ) -> bool {
        write_and_push(self, channel, &header, payload, urgency)
    }

    /// `send` for a `TINY` payload, if this link can do that in a few instructions just now.
    fn send_tiny(&mut self, _channel: ChannelId, _header: Header, _payload: &[u8]) -> bool {
        false
    }

    /// A hint that `send_tiny` is about to be called.
    fn prepare_to_send(&mut self) {}

    /// The largest message that is cheaper to send unasked than to announce first.
    fn eager_limit(&mut self, channel: ChannelId) -> usize;

    /// Whether a longer message is cheaper too, and would leave the receiver no more dependent on
    /// the sender's next call than an announced one.
    fn streams_at_once(&mut self, _channel: ChannelId, _len: usize) -> bool {
        false
    }

    /// The card behind an open channel.
    fn rdma(&self, _channel: ChannelId) -> Option<&dyn Rdma> {
        None
    }

    /// The peer's memory, while this process can copy to and from it.
    fn peer_memory(&mut self, channel: ChannelId) -> Option<&mut impl PeerMemory>;

    /// Runs `copy`, which uses memory that a local peer named, and has that peer's closing wait for
    /// it. `None` if the peer is not local, or has left and so may have reused the memory.
    fn while_attached<R>(&mut self, _channel: ChannelId, _copy: impl FnOnce() -> R) -> Option<R> {
        None
    }

    /// False if the peer has taken the offer up. It works after direct copies have stopped working.
    fn retract_offer(&mut self, channel: ChannelId, ticket: u64) -> bool;
}

#[inline(never)]
pub fn write_and_push(
    transport: &mut (impl Transport + ?Sized),
    channel: ChannelId,
    header: &Header,
    payload: &[u8],
    urgency: Urgency,
) -> bool {
    let written = transport.write(channel, header, payload.len(), copy_of(payload)) == Ok(true);
    if written {
        transport.push(channel, urgency);
    }
    written
}

/// What fills a frame with bytes that are ready.
#[inline(always)]
pub fn copy_of(payload: &[u8]) -> impl FnOnce(&mut [u8]) -> Result<()> {
    #[inline(always)]
    move |to| {
        copy_bytes(to, payload);
        Ok(())
    }
}

/// Direct copies between two processes, and the means to share one between both.
///
/// The receiver offers part of a copy and does the rest. Then it retracts the offer, which fails
/// only if the sender has taken it up; so the copy never waits for a sender that is not running.
pub trait PeerMemory {
    fn read(&mut self, from: &[Span], to: &Local<'_>) -> Result<()>;

    fn write_to(&mut self, from: &Local<'_>, to: &[Span]) -> Result<()>;

    /// Returns the ticket that names the offer.
    fn offer(&mut self) -> u64;

    /// Takes up the peer's offer and does the copy; `None` if the offer is gone.
    fn write_offered(&mut self, ticket: u64, from: &Local<'_>, to: &[Span]) -> Option<Result<()>>;
}
