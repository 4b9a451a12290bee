//! A ring of frames with one producer and one consumer, in memory that both have mapped.
//!
//! A slot is one cache line, and holds its own sequence stamp, the header and a small payload: a
//! small message is one line transfer. Larger payloads go in a byte ring beside the slots, so a
//! stamp's place never holds payload that could pass for a stamp.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::error::Result;
use crate::link::transport::{Checked, FRAME_LIMIT, Header, Run, TINY, Violation};
use crate::sys::cache;
use crate::sys::span::copy_bytes;
use crate::sys::sync::{AtomicU32, AtomicU64, UnsafeCell};

/// The models need a ring that wraps after a few frames.
const SLOTS: u32 = if cfg!(loom) { 4 } else { 256 };
const DATA: u32 = if cfg!(loom) { 512 } else { 32 << 10 };
const LINE: u32 = 64;
/// Slots ahead whose lines are asked for, so that a stream of frames overlaps its cache misses.
const WRITE_AHEAD: usize = 4;
const READ_AHEAD: u32 = 4;
/// The shortest burst that `prepare_burst` follows, and the most lines that it takes.
const PREPARED_BURSTS: RangeInclusive<u32> = 8..=64;
/// Space is handed back in batches, to keep that cache line still.
const RETURN_SLOTS: u32 = if cfg!(loom) { 2 } else { SLOTS / 4 };
const RETURN_DATA: u32 = DATA / 4;
const _: () = assert!(
    RETURN_DATA as usize + 2 * FRAME_LIMIT <= DATA as usize,
    "a drained ring must have room for the largest frame and the gap before it"
);

/// Keeps a value off its neighbours' cache lines, and off the line that is prefetched with them.
#[cfg_attr(loom, derive(Default))]
#[repr(C, align(128))]
pub struct Padded<T>(pub T);

#[cfg_attr(loom, derive(Default))]
#[repr(C, align(64))]
struct Slot {
    stamp: AtomicU32,
    len: AtomicU32,
    header: UnsafeCell<Header>,
    /// The payload, or its `Place`.
    inline: UnsafeCell<[u8; TINY]>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Place {
    in_pool: u32,
    /// A chunk number, or a running position in the byte ring.
    at: u32,
}

#[cfg_attr(loom, derive(Default))]
#[repr(C)]
pub struct Ring {
    /// A `Position`: how far the consumer has come.
    returned: Padded<AtomicU64>,
    slots: [Slot; SLOTS as usize],
    data: UnsafeCell<[u8; DATA as usize]>,
}

/// Running counts of slots and bytes, which wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    slots: u32,
    bytes: u32,
}

impl Slot {
    /// For the producer, once the consumer has returned the slot. The rest is for the consumer.
    #[inline(always)]
    fn publish(&self, stamp: u32, header: &Header, len: usize) {
        // SAFETY: the slot is the producer's until the stamp is stored.
        unsafe { self.header.get().write(*header) };
        self.len.store(len as u32, Release);
        // Pairs with the load in `Ring::has_frame_at`.
        self.stamp.store(stamp, Release);
    }

    #[inline(always)]
    fn header(&self) -> Header {
        // SAFETY: any three words are a `Header`. A volatile read is made once, so what is
        // checked is what is used.
        unsafe { std::mem::transmute(self.header.get().cast::<[u64; 3]>().read_volatile()) }
    }

    #[inline(always)]
    fn inline(&self, len: usize) -> Option<&[u8]> {
        // SAFETY: the producer leaves a published slot alone. If it does not, we copy wrong bytes for it.
        unsafe { &*self.inline.get() }.get(..len)
    }
}

impl Ring {
    #[inline(always)]
    fn has_frame_at(&self, number: u32) -> bool {
        self.slot(number).stamp.load(Acquire) == number.wrapping_add(1)
    }

    #[inline(always)]
    fn slot(&self, number: u32) -> &Slot {
        &self.slots[(number % SLOTS) as usize]
    }

    fn returned(&self) -> Position {
        let word = self.returned.0.load(Acquire);
        Position { slots: word as u32, bytes: (word >> 32) as u32 }
    }

    fn data_at(&self, position: u32) -> *mut u8 {
        self.data.get().cast::<u8>().wrapping_add((position % DATA) as usize)
    }
}

#[derive(Default)]
pub struct Producer {
    next: Position,
    /// The consumer's position when we last looked. A false one can only garble its own input.
    returned: Position,
    /// `next.slots` when the program last polled.
    burst_start: u32,
    /// `next.slots` at the last `expect_reply`.
    replied_up_to: u32,
}

impl Producer {
    /// The program has turned from sending to polling.
    #[inline(always)]
    pub fn end_burst(&mut self, ring: &Ring) {
        let start = std::mem::replace(&mut self.burst_start, self.next.slots);
        if self.next.slots.wrapping_sub(start) >= *PREPARED_BURSTS.start() {
            self.prepare_burst(ring, self.next.slots.wrapping_sub(start));
        }
    }

    /// Uses the wait to take the lines for another such burst, except those that the consumer is
    /// about to look at.
    #[cold]
    fn prepare_burst(&mut self, ring: &Ring, frames: u32) {
        self.refresh(ring);
        let free = SLOTS.saturating_sub(self.next.slots.wrapping_sub(self.returned.slots));
        for ahead in READ_AHEAD + 1..frames.min(free).min(*PREPARED_BURSTS.end()) {
            cache::prefetch_for_writing(ring.slot(self.next.slots.wrapping_add(ahead)));
        }
    }

    /// A lone frame has come the other way. If the one before was answered, this one may be too:
    /// taking the slot's line from the polling consumer now overlaps that with making the answer.
    /// Returns that slot's address.
    #[inline(always)]
    pub fn expect_reply(&mut self, ring: &Ring) -> Option<NonZeroUsize> {
        if std::mem::replace(&mut self.replied_up_to, self.next.slots) == self.next.slots {
            return None;
        }
        let slot = ring.slot(self.next.slots);
        cache::prefetch_for_writing(slot);
        Some(NonNull::from(slot).addr())
    }

    /// Looks at the consumer's position, and returns whether it has moved.
    #[inline(never)]
    pub fn refresh(&mut self, ring: &Ring) -> bool {
        let returned = ring.returned();
        std::mem::replace(&mut self.returned, returned) != returned
    }

    #[inline(always)]
    pub fn has_slot(&mut self, ring: &Ring) -> bool {
        self.knows_free_slot() || (self.refresh(ring) && self.knows_free_slot())
    }

    #[inline(always)]
    fn knows_free_slot(&self) -> bool {
        self.next.slots.wrapping_sub(self.returned.slots) < SLOTS
    }

    /// `write` for a payload that fits a slot, without looking whether more slots have come back.
    #[inline(always)]
    pub fn write_inline(&mut self, ring: &Ring, header: &Header, payload: &[u8]) -> bool {
        if payload.len() > TINY || !self.knows_free_slot() {
            return false;
        }
        let slot = ring.slot(self.next.slots);
        let stamp = self.advance(slot);
        // SAFETY: the consumer has returned this slot.
        copy_bytes(unsafe { &mut *slot.inline.get() }, payload);
        slot.publish(stamp, header, payload.len());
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
        if len <= TINY {
            // SAFETY: the consumer has returned this slot.
            fill(unsafe { &mut (&mut *slot.inline.get())[..len] })?;
        } else {
            let Some((at, end)) = self.find_room(ring, len) else { return Ok(false) };
            // SAFETY: `find_room` gives returned bytes that do not wrap, and the slot is returned too.
            unsafe {
                fill(std::slice::from_raw_parts_mut(ring.data_at(at), len))?;
                slot.inline.get().cast::<Place>().write(Place { in_pool: 0, at });
            }
            self.next.bytes = end;
        }
        slot.publish(self.advance(slot), header, len);
        Ok(true)
    }

    #[inline(never)]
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
        assert!(len > TINY);
        let (number, slot) = (self.next.slots, ring.slot(self.next.slots));
        // SAFETY: the consumer has returned this slot.
        unsafe { slot.inline.get().cast::<Place>().write(Place { in_pool: 1, at: chunk as u32 }) };
        slot.publish(self.advance(slot), header, len);
        number
    }

    pub fn is_consumed(&mut self, ring: &Ring, number: u32) -> bool {
        let is_known = |own: &Self| {
            own.next.slots.wrapping_sub(number) > own.next.slots.wrapping_sub(own.returned.slots)
        };
        is_known(self) || (self.refresh(ring) && is_known(self))
    }

    /// Moves past the next slot, and returns its stamp.
    #[inline(always)]
    fn advance(&mut self, slot: &Slot) -> u32 {
        // For a lone frame the request would only delay that for its own line.
        if self.next.slots != self.burst_start {
            // All of them each time: a consumer that has caught up keeps taking them back.
            // Wrapping at the end of the ring would cost more than those few lines gain.
            for ahead in 0..WRITE_AHEAD {
                cache::prefetch_for_writing(std::ptr::from_ref(slot).wrapping_add(ahead + 1));
            }
        }
        self.next.slots = self.next.slots.wrapping_add(1);
        self.next.slots
    }
}

pub enum Payload<'a> {
    Here(&'a [u8]),
    Pooled { chunk: usize, len: usize },
}

#[derive(Clone, Copy, Default)]
pub struct Consumer {
    next: Position,
    returned: Position,
}

impl Consumer {
    #[inline(always)]
    pub fn has_frame(&self, ring: &Ring) -> bool {
        ring.has_frame_at(self.next.slots)
    }

    /// How many frames have been taken. It wraps.
    #[inline(always)]
    pub fn taken(&self) -> u32 {
        self.next.slots
    }

    /// After `has_frame`: the next frame. Its payload stays in place until `return_space`.
    #[inline(always)]
    pub fn take<'a>(&mut self, ring: &'a Ring) -> Checked<(Header, Payload<'a>)> {
        let slot = ring.slot(self.next.slots);
        self.next.slots = self.next.slots.wrapping_add(1);
        let len = slot.len.load(Acquire) as usize;
        let header = slot.header();
        if let Some(payload) = slot.inline(len) {
            return Ok((header, Payload::Here(payload)));
        }
        // SAFETY: any bytes are a `Place`, and they are read once.
        let place = unsafe { slot.inline.get().cast::<Place>().read_volatile() };
        if place.in_pool != 0 {
            return Ok((header, Payload::Pooled { chunk: place.at as usize, len }));
        }
        if len > FRAME_LIMIT || (place.at % DATA) as usize + len > DATA as usize {
            return Err(Violation("a payload outside its ring"));
        }
        self.next.bytes = place.at.wrapping_add((len as u32).next_multiple_of(LINE));
        // SAFETY: the range was just checked to lie inside the byte ring.
        Ok((
            header,
            Payload::Here(unsafe { std::slice::from_raw_parts(ring.data_at(place.at), len) }),
        ))
    }

    /// Starts fetching a later slot, during a run of frames that are taken one by one.
    #[inline(always)]
    pub fn read_ahead(&self, ring: &Ring) {
        cache::prefetch(ring.slot(self.next.slots.wrapping_add(READ_AHEAD)));
    }

    #[inline(always)]
    pub fn owes_space(&self) -> bool {
        self.next.slots.wrapping_sub(self.returned.slots) >= RETURN_SLOTS
            || self.next.bytes.wrapping_sub(self.returned.bytes) >= RETURN_DATA
    }

    /// Lets the producer reuse everything that `take` has given out.
    pub fn return_space(&mut self, ring: &Ring) {
        self.returned = self.next;
        let word = u64::from(self.next.slots) | u64::from(self.next.bytes) << 32;
        ring.returned.0.store(word, Release);
    }
}

/// The frames in a ring that has one, while they fit their slots and no space is owed.
pub struct Waiting<'a>(pub &'a mut Consumer, pub &'a Ring);

impl Run for Waiting<'_> {
    #[inline(always)]
    fn next_header(&self) -> Header {
        self.1.slot(self.0.next.slots).header()
    }

    #[inline(always)]
    fn take_while(&mut self, mut take: impl FnMut(&Header, &[u8]) -> bool) {
        let (ring, mut next) = (self.1, self.0.next.slots);
        let end = self.0.returned.slots.wrapping_add(RETURN_SLOTS);
        // Asking for later lines takes them from the producer, which is worth it only in a run.
        (1..READ_AHEAD).for_each(|ahead| cache::prefetch(ring.slot(next.wrapping_add(ahead))));
        loop {
            cache::prefetch(ring.slot(next.wrapping_add(READ_AHEAD)));
            let slot = ring.slot(next);
            let Some(payload) = slot.inline(slot.len.load(Acquire) as usize) else { break };
            if !take(&slot.header(), payload) {
                break;
            }
            next = next.wrapping_add(1);
            if next == end || !ring.has_frame_at(next) {
                break;
            }
        }
        self.0.next.slots = next;
    }
}
