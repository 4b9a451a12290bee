//! The side of a ring that writes. It asks for each cache line before it needs it, where it can
//! tell that the consumer will not take the line back first.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{
    Consumer, DATA, GAPPED_PAYLOAD, LINE, LONE_GAP, Place, Position, READ_AHEAD, Ring, SLOTS, Slot,
};
use crate::error::Result;
use crate::link::api::{FRAME_LIMIT, Header, INLINE_SIZE, words_of};
use crate::sys::cache;
use crate::sys::span::copy_bytes;

/// The slots ahead whose lines each frame of a burst asks for. A distant line takes as long as a dozen
/// frames, and a consumer that has caught up keeps taking the near ones back.
const WRITE_AHEAD: [u32; 4] = [1, 2, 4, 16];
/// The shortest burst that `end_burst` follows, and the most slots and bytes that it takes.
const PREPARED_BURSTS: RangeInclusive<u32> = 8..=64;
const PREPARED_BURST_BYTES: u32 = 8 << 10;
/// The longest payloads whose lines are worth asking for, in a burst or as a reply.
const PREPARED_PAYLOAD: u32 = 2 << 10;
/// What a burst asks for beyond its next payload, since a short one is written sooner than a line comes.
const BYTES_AHEAD: u32 = 4 * LINE;

/// Stores that wait for a slot's line hold up all later ones, so a frame takes as few as it can.
impl Slot {
    /// Once the consumer has returned the slot.
    #[inline(always)]
    fn set_header(&self, header: &Header, len: usize) {
        // SAFETY: the slot is the producer's until it is published, and a `Header` is three words.
        unsafe { self.header.get().cast::<[u64; 3]>().write(words_of(header)) };
        self.len.store(len as u32, Release);
    }

    #[inline(always)]
    fn publish(&self, stamp: u32) {
        // Pairs with the load in `Ring::has_frame_at`.
        self.stamp.store(stamp, Release);
    }
}

impl Ring {
    fn returned(&self) -> Position {
        let word = self.returned.0.load(Acquire);
        Position { slots: word as u32, bytes: (word >> 32) as u32 }
    }

    /// How many frames the consumer has returned the space of. It wraps.
    pub fn frames_returned(&self) -> u32 {
        self.returned().slots
    }

    fn prepare_bytes(&self, from: u32, len: u32) {
        for line in 0..len.div_ceil(LINE) {
            cache::prefetch_for_writing(self.data_at(from.wrapping_add(line * LINE)));
        }
    }
}

#[derive(Default)]
pub struct Producer {
    next: Position,
    /// The consumer's position when we last looked. A false one can only garble its own input.
    returned: Position,
    /// `next` when the program last polled.
    burst_start: Position,
    /// `next` at the last `expect_reply`.
    replied_up_to: Position,
    /// Behind the last payload.
    gap: u32,
    is_paused: bool,
}

impl Producer {
    #[inline(always)]
    pub fn is_in_burst(&self) -> bool {
        self.next.slots != self.burst_start.slots
    }

    /// The program has turned from sending to polling.
    #[inline(always)]
    pub fn end_burst(&mut self, ring: &Ring) {
        let start = std::mem::replace(&mut self.burst_start, self.next);
        let frames = self.next.slots.wrapping_sub(start.slots);
        let bytes = self.next.bytes.wrapping_sub(start.bytes);
        if frames >= *PREPARED_BURSTS.start() || bytes > 0 {
            self.prepare_burst(ring, frames, bytes);
        }
    }

    /// Uses the wait to take the lines for another such burst, except those that the consumer is
    /// about to look at.
    #[inline(never)]
    fn prepare_burst(&mut self, ring: &Ring, frames: u32, bytes: u32) {
        let is_long = frames >= *PREPARED_BURSTS.start();
        if is_long || self.free_bytes() / 2 < bytes {
            self.refresh(ring);
        }
        if !is_long {
            return;
        }
        ring.prepare_bytes(self.next.bytes, bytes.min(self.free_bytes()).min(PREPARED_BURST_BYTES));
        for ahead in READ_AHEAD + 1..frames.min(self.free_slots()).min(*PREPARED_BURSTS.end()) {
            cache::prefetch_for_writing(ring.slot(self.next.slots.wrapping_add(ahead)));
        }
    }

    /// A lone frame has come the other way. If the one before was answered, this one may be too:
    /// taking the slot's line from the polling consumer now overlaps that with making the answer.
    /// Returns that slot's address.
    #[inline(always)]
    pub fn expect_reply(&mut self, ring: &Ring) -> Option<NonZeroUsize> {
        let before = std::mem::replace(&mut self.replied_up_to, self.next);
        if before.slots == self.next.slots {
            return None;
        }
        let slot = ring.slot(self.next.slots);
        cache::prefetch_for_writing(slot);
        let last_reply = self.next.bytes.wrapping_sub(before.bytes);
        if let len @ 1..=PREPARED_PAYLOAD = last_reply.wrapping_sub(self.gap) {
            ring.prepare_bytes(self.next.bytes, len);
        }
        Some(NonNull::from(slot).addr())
    }

    #[inline(always)]
    pub fn next_slot(&self, ring: &Ring) -> *const u8 {
        std::ptr::from_ref(ring.slot(self.next.slots)).cast()
    }

    /// How many frames have been written. It wraps.
    pub fn written(&self) -> u32 {
        self.next.slots
    }

    /// What reads our own frames from number `first`, if that can still be in the ring.
    pub fn reread(&self, first: u32) -> Option<Consumer> {
        (self.next.slots.wrapping_sub(first) <= SLOTS).then(|| Consumer::at(first))
    }

    /// Has the ring count as full until `resume`.
    pub fn pause(&mut self) {
        (self.is_paused, self.returned.slots) = (true, self.next.slots.wrapping_sub(SLOTS));
    }

    pub fn resume(&mut self, ring: &Ring) {
        (self.is_paused, self.returned) = (false, ring.returned());
    }

    #[inline(always)]
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Looks at the consumer's position, and returns whether it has moved.
    #[inline(never)]
    pub fn refresh(&mut self, ring: &Ring) -> bool {
        if self.is_paused {
            return false;
        }
        let returned = ring.returned();
        std::mem::replace(&mut self.returned, returned) != returned
    }

    #[inline(always)]
    pub fn has_slot(&mut self, ring: &Ring) -> bool {
        self.has_slots(ring, 1)
    }

    #[inline(always)]
    pub fn has_slots(&mut self, ring: &Ring, count: u32) -> bool {
        self.free_slots() >= count || (self.refresh(ring) && self.free_slots() >= count)
    }

    #[inline(always)]
    fn free_slots(&self) -> u32 {
        SLOTS.saturating_sub(self.next.slots.wrapping_sub(self.returned.slots))
    }

    fn free_bytes(&self) -> u32 {
        DATA.saturating_sub(self.next.bytes.wrapping_sub(self.returned.bytes))
    }

    /// `write` for a payload that fits a slot, without looking whether more slots have come back.
    #[inline(always)]
    pub fn write_inline(&mut self, ring: &Ring, header: &Header, payload: &[u8]) -> bool {
        if payload.len() > INLINE_SIZE || self.free_slots() == 0 {
            return false;
        }
        let slot = ring.slot(self.next.slots);
        let stamp = self.advance(ring);
        slot.set_header(header, payload.len());
        // SAFETY: the consumer has returned this slot.
        copy_bytes(unsafe { &mut *slot.inline.get() }, payload);
        slot.publish(stamp);
        true
    }

    /// False if the ring is full.
    #[inline(always)]
    pub fn write(
        &mut self,
        ring: &Ring,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        if !self.has_slot(ring) {
            return Ok(false);
        }
        let slot = ring.slot(self.next.slots);
        if len <= INLINE_SIZE {
            // SAFETY: the consumer has returned this slot.
            fill(unsafe { &mut (&mut *slot.inline.get())[..len] })?;
        } else {
            let Some((at, end)) = self.find_room(ring, len) else { return Ok(false) };
            if self.is_in_burst() && len <= PREPARED_PAYLOAD as usize {
                ring.prepare_bytes(end, len as u32 + BYTES_AHEAD);
            }
            // SAFETY: `find_room` gives returned bytes that do not wrap, and the slot is returned too.
            unsafe {
                fill(std::slice::from_raw_parts_mut(ring.data_at(at), len))?;
                slot.inline.get().cast::<Place>().write(Place { in_pool: 0, at });
            }
            self.gap = if self.is_in_burst() || len > GAPPED_PAYLOAD { 0 } else { LONE_GAP };
            self.next.bytes = end.wrapping_add(self.gap);
        }
        slot.set_header(header, len);
        slot.publish(self.advance(ring));
        Ok(true)
    }

    #[inline(always)]
    fn find_room(&mut self, ring: &Ring, len: usize) -> Option<(u32, u32)> {
        assert!(len <= FRAME_LIMIT);
        let len = (len as u32).next_multiple_of(LINE);
        let until_wrap = DATA - self.next.bytes % DATA;
        let at = self.next.bytes.wrapping_add(if len > until_wrap { until_wrap } else { 0 });
        let end = at.wrapping_add(len);
        let is_free = |own: &Self| end.wrapping_sub(own.returned.bytes) <= DATA;
        (is_free(self) || (self.refresh(ring) && is_free(self))).then_some((at, end))
    }

    /// After `has_slot`: a frame whose payload is in a chunk of the pool. Returns its number.
    pub fn write_pooled(&mut self, ring: &Ring, header: &Header, len: usize, chunk: usize) -> u32 {
        assert!(len > INLINE_SIZE);
        let (number, slot) = (self.next.slots, ring.slot(self.next.slots));
        // SAFETY: the consumer has returned this slot.
        unsafe { slot.inline.get().cast::<Place>().write(Place { in_pool: 1, at: chunk as u32 }) };
        slot.set_header(header, len);
        slot.publish(self.advance(ring));
        number
    }

    /// It does not `refresh`, which would hide the news from a producer that waits for space.
    pub fn is_consumed(&self, ring: &Ring, number: u32) -> bool {
        let unreturned = self.next.slots.wrapping_sub(ring.returned().slots);
        self.next.slots.wrapping_sub(number) > unreturned
    }

    /// Moves past the next slot, and returns its stamp.
    #[inline(always)]
    fn advance(&mut self, ring: &Ring) -> u32 {
        // For a lone frame the request would only delay that for its own line.
        if self.is_in_burst() {
            for ahead in WRITE_AHEAD {
                cache::prefetch_for_writing(ring.slot(self.next.slots.wrapping_add(ahead)));
            }
        }
        self.next.slots = self.next.slots.wrapping_add(1);
        self.next.slots
    }
}
