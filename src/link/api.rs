//! The contract between the engine and whatever carries its frames.
#![forbid(unsafe_code)]

use std::borrow::Cow;

use super::caps::{LinkFlags, LinkKind};
use super::native::Report;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::limits::ATOMIC_SIZE;
use crate::sys::bytes::SharedBytes;
use crate::sys::span::{Local, LocalMut, Span, copy_bytes};

/// The largest payload that every link takes in one piece: a compare-and-swap with its remote segments.
pub const FRAME_LIMIT: usize = 2 * ATOMIC_SIZE + 128;

/// The largest payload that shares a cache line with its header on shm.
pub const INLINE_SIZE: usize = 32;

/// The start of every frame. Links read only what its constants name.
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

    #[inline(always)]
    pub fn is_claimable(&self) -> bool {
        self.flags & Self::CLAIMABLE == Self::CLAIMABLE
    }

    /// The one kind whose payload a link may cut anywhere, repeating the header for each piece.
    pub const DATA: u8 = 1;
    /// The one kind that `LinkSet::send_long` takes.
    pub const EAGER: u8 = 2;
    /// A flag of a stream: its sender leaves the bytes alone until the receiver says it has them all.
    pub const STEADY: u8 = 1 << 7;
    /// Beside that flag: its sender has other transfers under way.
    pub const BACKLOG: u8 = 1;
    /// Flags of a frame that its writer may take back: see `PassiveTarget`.
    pub const CLAIMABLE: u8 = 3;
    /// Kinds from here up belong to the links.
    pub const RESERVED: u8 = 0xf0;
}

/// A header as it lies in memory, to be stored in three pieces rather than six.
#[inline(always)]
pub fn words_of(header: &Header) -> [u64; 3] {
    let ([c0, c1], [i0, i1, i2, i3]) = (header.context.to_ne_bytes(), header.id.to_ne_bytes());
    let first = u64::from_ne_bytes([header.kind, header.flags, c0, c1, i0, i1, i2, i3]);
    [first, header.tag, header.data]
}

/// One two-way connection of one link. Small, so that it can index a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId(u32);

impl LaneId {
    /// No lane has this id. It has no flags, takes no frames, and any call on it is harmless.
    pub const NONE: Self = Self(u32::MAX);
    /// They leave a value over for no link.
    const LINK_BITS: u32 = LinkKind::ALL.len().ilog2() + 1;

    #[inline(always)]
    pub fn new(link: LinkKind, index: usize) -> Self {
        Self((index as u32) << Self::LINK_BITS | link as u32)
    }

    #[inline(always)]
    pub fn link(self) -> LinkKind {
        LinkKind::decode(self.link_code())
    }

    #[inline(always)]
    pub(super) fn link_code(self) -> u32 {
        self.0 & ((1 << Self::LINK_BITS) - 1)
    }

    #[inline(always)]
    pub fn has(self, flag: LinkFlags) -> bool {
        self.link().flags(self.index()).contains(flag)
    }

    /// Its place among its own link's lanes.
    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 >> Self::LINK_BITS) as usize
    }

    /// Its place among all lanes.
    #[inline(always)]
    pub fn slot(self) -> usize {
        self.0 as usize
    }

    /// Names a descriptor in the watchlist. `role` and the index are for its link to interpret.
    pub(super) const fn token(self, role: u8) -> u64 {
        (self.0 as u64) << u8::BITS | role as u64
    }

    pub(super) fn of_token(token: u64) -> (Self, u8) {
        (Self((token >> u8::BITS) as u32), token as u8)
    }
}

/// An endpoint, and which of the endpoints that have had its address it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub address: Address,
    /// Its top byte is the shard. The rest is random, and the same in all of an endpoint's shards.
    pub incarnation: u64,
}

/// One engine of a scalable endpoint, with links of its own. Any other endpoint is shard 0.
pub type Shard = u8;
const SHARD_SHIFT: u32 = u64::BITS - Shard::BITS;

impl Identity {
    pub fn shard(&self) -> Shard {
        (self.incarnation >> SHARD_SHIFT) as Shard
    }

    /// The part of an incarnation that an endpoint's shards have in common.
    pub fn life(incarnation: u64) -> u64 {
        incarnation & u64::MAX >> Shard::BITS
    }

    /// The incarnation of another shard of the same endpoint.
    pub fn incarnation_of(&self, shard: Shard) -> u64 {
        Self::life(self.incarnation) | u64::from(shard) << SHARD_SHIFT
    }
}

/// The names of a caller whose connection does not come from the address that it states.
pub struct Origin {
    /// Where it comes from, with the port that it states.
    pub translated: Address,
    /// Where it comes from exactly, if several callers may have one translated address.
    pub exact: Option<Address>,
    /// The stated address, unless that means another endpoint here.
    pub stated: Option<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Broken,
    /// The lane reached no endpoint, and none of its frames left.
    Unreached,
    /// The peer closed its endpoint, and all that it sent has arrived.
    Orderly,
}

/// Why a lane ended or could not be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LaneError {
    pub error: Error,
    pub cause: Cow<'static, str>,
    pub ending: Ending,
    /// At most this many of the last frames that were written did not reach the peer.
    pub missing: u64,
}

impl LaneError {
    pub fn new(error: Error, cause: impl Into<Cow<'static, str>>) -> Self {
        Self { error, cause: cause.into(), ending: Ending::Broken, missing: u64::MAX }
    }

    /// A failed system call, with what it was for.
    pub fn os(doing: &str, error: Error) -> Self {
        Self::new(error, format!("{doing}: {error}"))
    }

    pub fn hang_up(orderly: bool) -> Self {
        match orderly {
            true => Self::new(Error::CONNRESET, "it closed its endpoint").with(Ending::Orderly),
            false => Self::new(Error::CONNRESET, "it ended without closing its endpoint"),
        }
    }

    /// A failure to connect. For some causes, a later try may succeed.
    pub fn connecting(error: Error) -> Self {
        use libc::{EAGAIN, ECONNREFUSED, EHOSTUNREACH, ENETUNREACH, ETIMEDOUT};
        let ending = match error.code() {
            ECONNREFUSED | EHOSTUNREACH | ENETUNREACH | ETIMEDOUT | EAGAIN => Ending::Unreached,
            _ => Ending::Broken,
        };
        Self::os("cannot connect", error).with(ending)
    }

    pub fn with(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }

    pub fn lacking(self, missing: u64) -> Self {
        Self { missing, ..self }
    }

    pub fn is_orderly(&self) -> bool {
        self.ending == Ending::Orderly
    }
}

/// Why a frame was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// Something that a correct peer never sends. It costs the peer its lane.
    Violation(&'static str),
    /// The link keeps the frame, and delivers nothing on its lane until `LinkSet::resume`.
    NoRoom,
}

pub use Rejection::{NoRoom, Violation};

pub type Checked<T = ()> = Result<T, Rejection>;

impl From<Rejection> for LaneError {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Violation(what) => Self::new(Error::PROTO, format!("it broke the protocol: {what}")),
            NoRoom => Self::new(Error::NOMEM, "there is no room for its messages"),
        }
    }
}

/// What the engine may ask to be told the time for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// A look for silent peers.
    Silence,
    /// Another try at making or ending a connection.
    Retry,
}

/// Takes what arrives. It never calls back into the transport.
pub trait Sink {
    /// The handshake is done, whichever side connected. No frame comes before this.
    fn opened(&mut self, lane: LaneId, peer: &Identity);

    /// Comes just before `opened`, for a caller that is not where it says.
    fn identify(&mut self, _lane: LaneId, _peer: &Identity, _origin: Origin) {}

    /// May take any number of frames from the start of `run`, faster than `frame` would.
    fn take_run(&mut self, _lane: LaneId, _run: &mut impl Run) {}

    fn frame(&mut self, lane: LaneId, header: &Header, payload: SharedBytes<'_>) -> Checked;

    /// Lets `read` put up to `limit` bytes of a stream straight where they belong; it returns how
    /// many it put. False if they have no such place, and must come through `frame`.
    fn stream_in_place(
        &mut self,
        _lane: LaneId,
        _header: &Header,
        _limit: usize,
        _read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        Ok(false)
    }

    /// Gives bytes of a `STEADY` stream again, from `offset`. False if the stream has been given up.
    fn reread(&mut self, _lane: LaneId, _header: &Header, _offset: usize, _to: &mut [u8]) -> bool {
        false
    }

    /// The peer has gone while a frame waits for room. `closed` follows the last of its frames.
    fn hung_up(&mut self, _lane: LaneId, _fault: &LaneError) {}

    /// Everything that could be delivered has been, and the id is free for reuse.
    fn closed(&mut self, lane: LaneId, fault: LaneError);

    /// A lane that we made, and has taken no frame, goes on as another.
    fn moved(&mut self, _from: LaneId, _to: LaneId) {}

    /// A job of `Rdma::start` has ended, and the card is done with its memory.
    fn rdma_ended(&mut self, _lane: LaneId, _ticket: u32, _outcome: Result<()>) {}

    /// News of the accesses of `NativeRma::start_access`.
    fn native(&mut self, _lane: LaneId, _report: Report<'_>) {}

    /// The coarse clock has moved on.
    fn tick(&mut self) {}

    /// Whether another frame like this one is worth a spin, although `take_run` would not take it.
    fn is_worth_awaiting(&self, _last: &Header) -> bool {
        false
    }

    /// Many polls in a row have found nothing.
    fn idle(&mut self) {}

    /// Comes in place of a claimable frame that its writer has carried out.
    fn forgo(&mut self, _lane: LaneId, _header: &Header) {}

    /// What the peer or its card has read or written by itself since the last such call.
    fn visited(&mut self, _lane: LaneId, _is_read: bool, _operations: u64, _bytes: u64) {}

    /// The time given to `LinkSet::set_alarm` has passed.
    fn alarm(&mut self, _alarm: Alarm) {}
}

/// What a spin for a reply has delivered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spun {
    Nothing,
    /// By `Sink::take_run`.
    Run,
    Frame,
}

/// Whole frames of one lane, in order.
pub trait Run {
    /// The first has yet to arrive, and may not: `take_while` waits a few microseconds for it.
    const WAITS: bool = false;

    /// A hint: a peer may change it before `take_while` reads it again.
    fn next_header(&self) -> Header;

    /// Offers frames in turn, and stops at the latest before the first that `take` refuses.
    fn take_while(&mut self, take: impl FnMut(&Header, SharedBytes<'_>) -> bool);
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

/// Writes a frame's payload into the place that the link has found for it.
pub trait Fill: FnOnce(&mut [u8]) -> Result<()> {}

impl<F: FnOnce(&mut [u8]) -> Result<()>> Fill for F {}

/// What fills a frame with bytes that are ready.
#[inline(always)]
pub fn copy_of(payload: &[u8]) -> impl Fill {
    #[inline(always)]
    move |to| {
        copy_bytes(to, payload);
        Ok(())
    }
}

/// Direct copies from another process.
pub trait PeerMemory {
    fn read(&mut self, from: &[Span], to: &LocalMut<'_>) -> Result<()>;

    /// A hint: whether it has polled since it last wrote a frame.
    fn is_polling(&self) -> bool;
}
