//! What every link does. `LinkSet` passes the engine's calls on to this.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::api::{
    Fill, Header, Identity, LaneError, LaneId, PeerMemory, Shard, Sink, Source, Urgency, copy_of,
};
use super::caps::{LinkCaps, LinkFlags};
use super::choice::LinkChoice;
use super::deadlines::Deadline;
use super::pace::Pace;
use super::passive::PassiveTarget;
use super::rdma::Rdma;
use crate::address::Address;
use crate::error::Result;
use crate::sys::watchlist::Watchlist;

pub type Connected = Result<LaneId, LaneError>;

pub struct Opening<'a> {
    /// The address that the program asked for. It may be a wildcard.
    pub wanted: &'a Address,
    pub identity: &'a mut Identity,
    pub choice: &'a mut LinkChoice,
    pub watchlist: &'a Arc<Watchlist>,
}

/// A descriptor that is ready, as `LaneId::token` named it. The index may be stale by now.
pub struct Event {
    pub role: u8,
    pub index: usize,
    pub is_writable: bool,
}

/// A method with an `index` is that of `LinkSet`, for the lane at that index.
pub trait Link: Sized {
    const CAPS: &'static LinkCaps;

    /// Starts listening, if the endpoint is to have this link. The least preferred opens first,
    /// and may give the endpoint its port. A large one is kept out of line, for small stacks.
    fn open(opening: Opening<'_>) -> Result<Option<Self>>;

    /// `None` for a kind of address that it never reaches.
    fn connect(&mut self, to: &Address, shard: Shard) -> Option<Connected>;

    /// See `LinkSet::close`.
    fn close(self, deadline: Instant, unfinished: &[LaneId]);

    /// Whether to `poll` it. If not, all its work shows as an `Event`.
    #[inline(always)]
    fn is_warm(&self) -> bool {
        true
    }

    /// Delivers what has arrived, and returns whether anything happened.
    fn poll(&mut self, sink: &mut impl Sink) -> bool;

    /// Returns whether more callers may be waiting than it has accepted.
    fn on_event(&mut self, event: Event, sink: &mut impl Sink) -> bool;

    fn write(&mut self, index: usize, header: &Header, len: usize, fill: impl Fill)
    -> Result<bool>;

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize>;

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink);

    fn resume(&mut self, index: usize, sink: &mut impl Sink);

    /// Has the next input raise an `Event`, before a sleep. False if there is some already.
    fn arm(&mut self) -> bool {
        true
    }

    fn disarm(&self) {}

    /// After `poll`: whether its input depends on a look at the watchlist now.
    fn needs_events(&self, _worked: bool, _pace: &Pace) -> bool {
        false
    }

    /// Accepts the callers that raise no `Event`.
    fn look_for_callers(&mut self, _sink: &mut impl Sink) {}

    /// Whether it has given up lanes before they opened, for another link to take over.
    fn has_fallbacks(&self) -> bool {
        false
    }

    /// The coarse clock has moved on.
    fn tick(&mut self, _is_armed: bool, _sink: &mut impl Sink) {}

    /// When `meet_deadline` has something to do, even if the endpoint sleeps.
    fn deadline(&self) -> Deadline {
        Deadline::NEVER
    }

    fn meet_deadline(&mut self, _sink: &mut impl Sink) {}

    /// Its name, and the address of its interface.
    fn describe(&self) -> (&'static str, Option<IpAddr>) {
        (Self::CAPS.name, None)
    }

    /// They never change, so a link whose lanes differ tells them apart by their indexes.
    #[inline(always)]
    fn flags(_index: usize) -> LinkFlags {
        Self::CAPS.flags
    }

    fn caps(&mut self, _index: usize) -> &'static LinkCaps {
        Self::CAPS
    }

    /// The header is copied for a call, so that on an inline path it can stay in registers.
    #[inline(always)]
    fn send(&mut self, index: usize, header: &Header, payload: &[u8], urgency: Urgency) -> bool {
        write_and_flush(self, index, &Header { ..*header }, payload, urgency)
    }

    #[inline(always)]
    fn try_send_inline(&mut self, _index: usize, _header: &Header, _payload: &[u8]) -> bool {
        false
    }

    fn send_long(&mut self, _index: usize, _header: &Header, _payload: &[u8]) -> bool {
        false
    }

    #[inline(always)]
    fn prepare_to_send(&mut self) {}

    /// Needless for a link that sends each frame as it is written.
    fn flush(&mut self, _index: usize, _urgency: Urgency) {}

    /// Needless for one whose lanes share a queue, which keeps the order of arrival.
    fn exhaust(&mut self, _index: usize, _sink: &mut impl Sink) {}

    /// Has room on a full lane end a sleep. False if there is some already.
    fn wait_for_space(&mut self, _index: usize) -> bool {
        true
    }

    fn has_eager_room(&mut self, _index: usize, _len: usize) -> bool {
        false
    }

    fn takes_head(&mut self, _index: usize, _len: usize) -> bool {
        false
    }

    fn overflow_room(&mut self, _index: usize) -> usize {
        0
    }

    /// The memory that the overflow of all its lanes takes.
    fn overflow_used(&mut self) -> usize {
        0
    }

    fn write_overflow(&mut self, _index: usize, _header: &Header, _payload: &[u8]) -> bool {
        false
    }

    fn insist(&mut self, _index: usize) {}

    fn taken(&mut self, _index: usize) -> u64 {
        0
    }

    fn rdma(&self, _index: usize) -> Option<&dyn Rdma> {
        None
    }

    fn peer_memory(&mut self, _index: usize) -> Option<&mut dyn PeerMemory> {
        None
    }

    fn while_attached<R>(&mut self, _index: usize, _copy: impl FnOnce() -> R) -> Option<R> {
        None
    }

    fn hold_peer(&mut self, _index: usize, _is_held: bool) {}

    fn passive_target(&mut self, _index: usize) -> Option<&mut dyn PassiveTarget> {
        None
    }

    fn hide_regions(&mut self) {}
}

#[inline(never)]
fn write_and_flush(
    link: &mut impl Link,
    index: usize,
    header: &Header,
    payload: &[u8],
    urgency: Urgency,
) -> bool {
    let written = link.write(index, header, payload.len(), copy_of(payload)) == Ok(true);
    if written {
        link.flush(index, urgency);
    }
    written
}
