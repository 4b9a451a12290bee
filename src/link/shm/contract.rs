//! The link as `LinkSet` sees it.
#![forbid(unsafe_code)]

use std::time::Instant;

use super::layout::CHUNK_SIZE;
use super::wake::Attention;
use super::{CALLER, COLD_AFTER, COOLING_AFTER, LISTENER, SLEEPY_TICKS, Shm, lane_id};
use crate::address::Address;
use crate::error::Result;
use crate::link::api::{Fill, Header, LaneError, LaneId, PeerMemory, Shard, Sink, Source, Urgency};
use crate::link::caps::{Bounds, Cost, Costs, LinkCaps, LinkFlags};
use crate::link::choice::Listens;
use crate::link::contract::{Connected, Event, Link, Opening};
use crate::link::deadlines::Deadline;
use crate::link::passive::PassiveTarget;
use crate::sys::{cache, clock};

/// How long a producer's store may take to be seen, for an endpoint that is about to sleep.
const STORE_VISIBLE_WITHIN: u64 = 100 * clock::MICROSECOND;

/// Host memory was measured by ping-pong of 9 to 256 KiB, on two cores of a virtual Ice Lake Xeon.
/// Frames were the quicker throughout, so the bound decides.
const COSTS: Costs = Costs {
    eager: Some(Cost { fixed_ns: 2400, ps_per_byte: 143 }),
    rndv_stream: Some(Cost { fixed_ns: 3300, ps_per_byte: 143 }),
    rndv_direct: Some(Cost { fixed_ns: 3800, ps_per_byte: 166 }),
    ..Costs::DEVICE
};

/// CMA needs only one side to be running, and a longer message may find no room for its frames.
const WITHOUT_THE_PEER: Bounds =
    Bounds { whole: CHUNK_SIZE, eager: 20 << 10, ..Bounds::RECEIVER_MEMORY };

impl Link for Shm {
    const CAPS: &'static LinkCaps = &LinkCaps::new(
        "shm",
        LinkFlags::SAME_HOST.union(LinkFlags::DURABLE_OVERFLOW).union(LinkFlags::CMA),
        COSTS,
        WITHOUT_THE_PEER,
    );

    fn open(Opening { identity, choice, watchlist, .. }: Opening<'_>) -> Result<Option<Self>> {
        // A connected endpoint would hold its descriptors for nothing until it connects.
        let is_due = choice.listens == Listens::ToAnyone;
        if is_due { Self::start(identity, choice, watchlist) } else { Ok(None) }
    }

    fn connect(&mut self, to: &Address, shard: Shard) -> Option<Connected> {
        Some(self.attempt(to, shard))
    }

    fn close(self, _deadline: Instant, _unfinished: &[LaneId]) {
        self.lanes.iter().for_each(|(_, lane)| lane.say_goodbye());
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.poll_rings(sink)
    }

    fn on_event(&mut self, Event { role, index, .. }: Event, sink: &mut impl Sink) -> bool {
        match role {
            LISTENER => return self.accept(sink),
            CALLER => self.serve_caller(index, sink),
            _ => self.serve_socket(index, sink),
        }
        false
    }

    fn tick(&mut self, is_armed: bool, sink: &mut impl Sink) {
        if is_armed {
            return;
        }
        if self.sleepy_ticks > 0 {
            self.sleepy_ticks -= 1;
            if self.sleepy_ticks == 0 {
                self.renew_attention();
            }
        }
        self.pool.collect_abandoned();
        self.overflow_used();
        // A program that seldom polls gets all that is waiting, not just the first frame.
        for index in self.hot.clone() {
            self.lanes
                .get_mut(index)
                .into_iter()
                .for_each(|it| it.report_visits(lane_id(index), sink));
            self.serve_ring(index, sink);
        }
        let lanes = &mut self.lanes;
        self.hot.retain(|&mut index| {
            let lane = &mut lanes[index];
            let quiet = lane.quiet_ticks.map_or(COLD_AFTER, |quiet| quiet.saturating_add(1));
            if quiet == COOLING_AFTER {
                lane.set_attention(Attention::Cold);
            }
            lane.quiet_ticks = (quiet < COLD_AFTER || lane.has_frame()).then_some(quiet);
            lane.quiet_ticks.is_some()
        });
        // So that no frame depends on the timing argument above, or on a peer ringing the right bit.
        self.next_to_sweep = (self.next_to_sweep + 1) % self.lanes.capacity().max(1);
        self.serve_ring(self.next_to_sweep, sink);
    }

    fn arm(&mut self) -> bool {
        if std::mem::replace(&mut self.sleepy_ticks, SLEEPY_TICKS) == 0 && !self.hot.is_empty() {
            self.renew_attention();
            let visible_at = clock::now() + STORE_VISIBLE_WITHIN;
            while clock::now() < visible_at {
                std::hint::spin_loop();
            }
        }
        self.home.bell.fall_asleep();
        !self.has_input()
    }

    fn disarm(&self) {
        self.home.bell.get_up();
    }

    /// A peer that shares our cache has taken the line back since `Producer::expect_reply`.
    #[inline(always)]
    fn prepare_to_send(&mut self) {
        if let Some(slot) = self.reply_slot {
            self.reply_slot = None;
            cache::prefetch_for_writing(std::ptr::without_provenance::<u8>(slot.get()));
        }
    }

    /// Spills that have been read give their memory back first.
    fn overflow_used(&mut self) -> usize {
        self.spilling.retain(|&index| !self.lanes[index].try_clear_spill());
        self.spilling.iter().map(|&index| self.lanes[index].spilled()).sum()
    }

    fn deadline(&self) -> Deadline {
        self.next_passing
    }

    fn meet_deadline(&mut self, _sink: &mut impl Sink) {
        self.pass_again();
    }

    fn caps(&mut self, index: usize) -> &'static LinkCaps {
        const WITHOUT_CMA: LinkCaps = Shm::CAPS.without_cma();
        if self.lane(index).can_copy_directly() { Self::CAPS } else { &WITHOUT_CMA }
    }

    #[inline(always)]
    fn send(&mut self, index: usize, header: &Header, payload: &[u8], _urgency: Urgency) -> bool {
        let lane = self.lane(index);
        lane.send_inline(header, payload) || lane.send(&Header { ..*header }, payload)
    }

    #[inline(always)]
    fn try_send_inline(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        self.lane(index).send_inline(header, payload)
    }

    fn send_long(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        self.pool.send(&self.home, (&mut self.lanes, index), header, payload)
    }

    #[inline(always)]
    fn write(&mut self, lane: usize, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        self.home.note_polling(false);
        self.lane(lane).write(header, len, fill)
    }

    #[inline(always)]
    fn flush(&mut self, index: usize, _urgency: Urgency) {
        self.lane(index).notify();
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.pool.stream(&self.home, (&mut self.lanes, index), header, source, offset, len)
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let (id, lane) = (lane_id(index), &mut self.lanes[index]);
        if lane.introduce(id, sink) && !lane.is_held {
            // The lane is ending for the reason given, whatever this finds.
            let _ = lane.drain_both(id, sink);
        }
        let fault = fault.lacking(lane.frames_not_taken());
        self.remove(index, fault, sink);
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        lane.is_held = false;
        match lane.fault.take() {
            Some(fault) => self.finish(index, fault, sink),
            None => self.serve_ring(index, sink),
        }
    }

    fn has_eager_room(&mut self, index: usize, len: usize) -> bool {
        self.pool.has_room(&mut self.lanes, index, len)
    }

    fn write_overflow(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        let is_written = self.lanes[index].spill(header, payload);
        if is_written && !self.spilling.contains(&index) {
            self.spilling.push(index);
        }
        is_written
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        self.serve_socket(index, sink);
    }

    fn wait_for_space(&mut self, index: usize) -> bool {
        self.lane(index).wait_for_space()
    }

    fn overflow_room(&mut self, index: usize) -> usize {
        self.lane(index).spill_room()
    }

    fn taken(&mut self, index: usize) -> u64 {
        self.lane(index).taken_by_peer()
    }

    fn peer_memory(&mut self, index: usize) -> Option<&mut dyn PeerMemory> {
        let lane = self.lane(index);
        if lane.can_copy_directly() { Some(lane) } else { None }
    }

    fn hold_peer(&mut self, index: usize, is_held: bool) {
        self.lane(index).hold_peer(is_held);
    }

    fn while_attached<R>(&mut self, index: usize, copy: impl FnOnce() -> R) -> Option<R> {
        self.lane(index).while_attached(copy)
    }

    fn passive_target(&mut self, index: usize) -> Option<&mut dyn PassiveTarget> {
        let lane = self.lane(index);
        if lane.shows_us_regions() { Some(lane) } else { None }
    }

    fn hide_regions(&mut self) {
        self.regions = None;
        self.lanes.iter_mut().for_each(|(_, lane)| lane.hide_regions());
    }
}
