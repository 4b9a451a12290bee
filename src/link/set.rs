//! The links of one endpoint, as the engine sees them.
#![forbid(unsafe_code)]

mod cm;
mod connect;
mod opening;
mod spin;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::api::{
    Alarm, Fill, Header, Identity, LaneError, LaneId, PeerMemory, Sink, Source, Urgency,
};
use super::caps::LinkCaps;
use super::choice::LinkChoice;
use super::contract::{Event, Link};
use super::deadlines::{Deadline, WakeUp};
use super::list::{Links, each_link, on_link};
use super::pace::Pace;
use super::passive::PassiveTarget;
use super::rdma::Rdma;
use crate::address::Address;
use crate::error::Result;
use crate::limits::ENDPOINT_OVERFLOW;
use crate::sys::watchlist::Watchlist;

/// Rounds of accepting before a connect. A call that is missed costs both sides a second descriptor.
const CALLER_ROUNDS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleep {
    Awake,
    /// Somebody may be asleep on the watchlist.
    Asleep,
    /// And a poll has since taken an event that would have woken them.
    Disturbed,
}

struct Served {
    anything: bool,
    /// More may be waiting than were accepted.
    may_have_callers: bool,
}

/// Reliable, ordered lanes. A lane stays valid until `Sink::closed`.
pub struct LinkSet {
    links: Links,
    pub pace: Pace,
    sleep: Sleep,
    watchlist: Arc<Watchlist>,
    /// By `Alarm`.
    alarms: [Deadline; 2],
    wake_up: WakeUp,
    identity: Identity,
    choice: LinkChoice,
}

/// Makes a call of `Link` on a lane's link. `LaneId::NONE` has none, and gives `$otherwise`.
macro_rules! on_lane {
    ($set:ident, $lane:ident.$method:ident($($argument:expr),*), $otherwise:expr) => {
        on_link!(
            $set.as_mut($lane.link_code()),
            link => Link::$method(link, $lane.index(), $($argument),*),
            $otherwise
        )
    };
}

impl LinkSet {
    pub fn address(&self) -> &Address {
        &self.identity.address
    }

    pub fn watchlist(&self) -> &Arc<Watchlist> {
        &self.watchlist
    }

    /// Makes the watchlist readable at the next input, or at space on a `blocked` lane. False if
    /// there is some already.
    pub fn fall_asleep(&mut self, mut blocked: impl Iterator<Item = LaneId>) -> bool {
        self.sleep = Sleep::Asleep;
        each_link!(self.as_mut(), link => if !link.arm() { return false });
        self.wake_up.cover(self.next_deadline(), &self.watchlist).is_ok()
            && blocked.all(|lane| on_lane!(self, lane.wait_for_space(), true))
    }

    fn next_deadline(&self) -> Deadline {
        let mut next = self.alarms[0].min(self.alarms[1]);
        each_link!(self.as_ref(), link => next = next.min(link.deadline()));
        next
    }

    fn meet_deadlines(&mut self, sink: &mut impl Sink) {
        each_link!(self.as_mut(), link => link.meet_deadline(sink));
        for alarm in [Alarm::Silence, Alarm::Retry] {
            if self.alarms[alarm as usize].take_if_due() {
                sink.alarm(alarm);
            }
        }
    }

    #[inline(always)]
    pub fn is_asleep(&self) -> bool {
        self.sleep != Sleep::Awake
    }

    pub fn was_disturbed(&self) -> bool {
        self.sleep == Sleep::Disturbed || !self.wake_up.covers(self.next_deadline())
    }

    #[inline(always)]
    fn note_event(&mut self) {
        if self.is_asleep() {
            self.sleep = Sleep::Disturbed;
        }
    }

    pub fn get_up(&mut self) {
        self.sleep = Sleep::Awake;
        each_link!(self.as_ref(), link => link.disarm());
    }

    /// Handles the descriptors that are ready, and says what was among them.
    #[inline(never)]
    fn serve_sockets(&mut self, sink: &mut impl Sink) -> Served {
        let ready = self.watchlist.ready();
        let mut may_have_callers = ready.is_full();
        for &(token, is_writable) in &ready {
            if token == WakeUp::TOKEN {
                self.wake_up.clear();
                self.meet_deadlines(sink);
            }
            let (lane, role) = LaneId::of_token(token);
            let event = Event { role, index: lane.index(), is_writable };
            may_have_callers |=
                on_link!(self.as_mut(lane.link_code()), link => link.on_event(event, sink), false);
            self.fall_back(sink);
        }
        if !ready.is_empty() {
            self.pace.note_work();
            self.note_event();
        }
        Served { anything: !ready.is_empty(), may_have_callers }
    }

    #[cold]
    fn tick(&mut self, sink: &mut impl Sink) {
        sink.tick();
        let is_armed = self.is_asleep();
        each_link!(self.as_mut(), link => link.tick(is_armed, sink));
        self.meet_deadlines(sink);
    }

    /// Tells the peers that this endpoint is closing, and delivers what it can until `deadline`.
    /// `unfinished` has the lanes on which a peer has sent `CTS`.
    pub fn close(&mut self, deadline: Instant, unfinished: &[LaneId]) {
        self.watchlist.clear();
        each_link!(self.take(), link => link.close(deadline, unfinished));
    }

    /// Delivers what has arrived, and returns whether anything happened.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (mut worked, mut look) = (false, false);
        each_link!(self.as_mut(), link => if link.is_warm() {
            worked |= link.poll(sink);
            look |= link.needs_events(worked, &self.pace);
            if link.has_fallbacks() {
                self.fall_back(sink);
            }
        });
        look |= self.is_asleep();
        if self.pace.count(worked) {
            self.tick(sink);
            look = true;
        }
        if !worked && self.pace.should_look_at_quiet_sockets() {
            sink.idle();
            look = true;
        }
        if look {
            if worked {
                self.note_event();
            }
            worked |= self.serve_sockets(sink).anything;
        }
        worked
    }

    /// Accepts waiting connections now, in case one makes connecting needless.
    pub fn look_for_callers(&mut self, sink: &mut impl Sink) {
        each_link!(self.as_mut(), link => link.look_for_callers(sink));
        self.fall_back(sink);
        for _ in 0..CALLER_ROUNDS {
            if !self.serve_sockets(sink).may_have_callers {
                return;
            }
        }
    }

    /// Ends a lane, after delivering what has already arrived on it.
    pub fn abort(&mut self, lane: LaneId, fault: LaneError, sink: &mut impl Sink) {
        on_lane!(self, lane.abort(fault, sink), sink.closed(lane, fault));
        self.fall_back(sink);
    }

    /// Offers the frame that met `NoRoom` again, and goes on if it is taken.
    pub fn resume(&mut self, lane: LaneId, sink: &mut impl Sink) {
        on_lane!(self, lane.resume(sink), ());
        self.note_event();
    }

    /// Delivers all that has arrived on a lane, and its end if that has come.
    pub fn exhaust(&mut self, lane: LaneId, sink: &mut impl Sink) {
        on_lane!(self, lane.exhaust(sink), ());
        self.note_event();
    }

    /// It holds unless that alarm is set for sooner already.
    pub fn set_alarm(&mut self, alarm: Alarm, delay: Duration) {
        self.alarms[alarm as usize].set(delay);
    }

    /// The bytes that `write_overflow` would take. Zero for a link that has no overflow.
    pub fn overflow_room(&mut self, lane: LaneId) -> usize {
        let (own, mut used) = (on_lane!(self, lane.overflow_room(), 0), 0);
        each_link!(self.as_mut(), link => used += link.overflow_used());
        own.min(ENDPOINT_OVERFLOW.saturating_sub(used))
    }

    /// Takes a frame although the lane is full. Like any other, it needs no call after `flush`.
    pub fn write_overflow(&mut self, lane: LaneId, header: &Header, payload: &[u8]) -> bool {
        on_lane!(self, lane.write_overflow(header, payload), false)
    }

    /// What has been written includes a completed send, which an exit must wait for.
    pub fn insist(&mut self, lane: LaneId) {
        on_lane!(self, lane.insist(), ());
    }

    /// A number that changes while the peer of a full lane is taking frames.
    pub fn taken(&mut self, lane: LaneId) -> u64 {
        on_lane!(self, lane.taken(), 0)
    }

    /// Takes a whole frame of up to `FRAME_LIMIT` bytes, or returns false because it is full.
    #[inline(always)]
    pub fn write(
        &mut self,
        lane: LaneId,
        header: &Header,
        len: usize,
        fill: impl Fill,
    ) -> Result<bool> {
        on_lane!(self, lane.write(header, len, fill), Ok(false))
    }

    /// Takes some of `len` bytes from `offset`, and returns how many: none when it is full.
    pub fn write_stream(
        &mut self,
        lane: LaneId,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        on_lane!(self, lane.write_stream(header, source, offset, len), Ok(0))
    }

    /// Follows every run of writes. From then on they arrive with no further call.
    #[inline(always)]
    pub fn flush(&mut self, lane: LaneId, urgency: Urgency) {
        on_lane!(self, lane.flush(urgency), ());
    }

    /// `write` and `flush` in one, for a payload that is ready. False if the lane is full.
    #[inline(always)]
    pub fn send(&mut self, lane: LaneId, header: Header, payload: &[u8], urgency: Urgency) -> bool {
        on_lane!(self, lane.send(&header, payload, urgency), false)
    }

    /// `send` for a `INLINE_SIZE` payload, if this link can do that in a few instructions just now.
    #[inline(always)]
    pub fn try_send_inline(&mut self, lane: LaneId, header: Header, payload: &[u8]) -> bool {
        on_lane!(self, lane.try_send_inline(&header, payload), false)
    }

    /// `send` for a message of up to `LinkCaps::whole_limit`, if it can leave as one frame just now.
    pub fn send_long(&mut self, lane: LaneId, header: Header, payload: &[u8]) -> bool {
        on_lane!(self, lane.send_long(&header, payload), false)
    }

    /// A hint that `try_send_inline` is about to be called.
    #[inline(always)]
    pub fn prepare_to_send(&mut self) {
        each_link!(self.as_mut(), link => link.prepare_to_send());
    }

    /// The card behind an open lane.
    pub fn rdma(&self, lane: LaneId) -> Option<&dyn Rdma> {
        on_link!(self.as_ref(lane.link_code()), link => link.rdma(lane.index()), None)
    }

    /// They change if the kernel begins to refuse CMA.
    pub fn caps(&mut self, lane: LaneId) -> &'static LinkCaps {
        on_lane!(self, lane.caps(), &LinkCaps::PLAIN)
    }

    /// Whether a message past the eager limit is cheaper sent eagerly just now, and would leave the
    /// receiver no more dependent on the sender's next call than a rendezvous.
    pub fn has_eager_room(&mut self, lane: LaneId, len: usize) -> bool {
        on_lane!(self, lane.has_eager_room(len), false)
    }

    /// Whether the start of a rendezvous should leave unasked: the lane has a round trip to fill, and
    /// room for it now, so that it holds up nothing that follows.
    pub fn takes_head(&mut self, lane: LaneId, len: usize) -> bool {
        on_lane!(self, lane.takes_head(len), false)
    }

    /// Runs `copy`, which uses memory that a local peer named, and has that peer's closing wait for
    /// it. `None` if the peer is not local, or has left and so may have reused the memory.
    pub fn while_attached<R>(&mut self, lane: LaneId, copy: impl FnOnce() -> R) -> Option<R> {
        on_lane!(self, lane.while_attached(copy), None)
    }

    /// Before `while_attached`: has the peer's closing wait for a copy that outlasts that call,
    /// until this is called again with false.
    pub fn hold_peer(&mut self, lane: LaneId, is_held: bool) {
        on_lane!(self, lane.hold_peer(is_held), ());
    }

    /// The peer's regions, while this process can reach them with no help.
    pub fn passive_target(&mut self, lane: LaneId) -> Option<&mut dyn PassiveTarget> {
        on_lane!(self, lane.passive_target(), None)
    }

    /// From now on, every access to our regions comes as a frame.
    pub fn hide_regions(&mut self) {
        self.choice.directory = None;
        each_link!(self.as_mut(), link => link.hide_regions());
    }

    /// The peer's memory, while this process can copy to and from it.
    pub fn peer_memory(&mut self, lane: LaneId) -> Option<&mut dyn PeerMemory> {
        on_lane!(self, lane.peer_memory(), None)
    }
}
