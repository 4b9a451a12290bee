//! The side of a ring that reads. It checks all that it reads, and reads it once.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::{
    DATA, GAPPED_PAYLOAD, LINE, LONE_GAP, Place, Position, READ_AHEAD, RETURN_DATA, RETURN_SLOTS,
    Ring, Slot,
};
use crate::link::api::{Checked, FRAME_LIMIT, Header, INLINE_SIZE, Run, Violation};
use crate::sys::bytes::SharedBytes;
use crate::sys::cache;

/// Once the slot is published.
impl Slot {
    #[inline(always)]
    fn len(&self) -> usize {
        self.len.load(Acquire) as usize
    }

    #[inline(always)]
    fn place(&self) -> Place {
        // SAFETY: any bytes are a `Place`, and they are read once.
        unsafe { self.inline.get().cast::<Place>().read_volatile() }
    }

    #[inline(always)]
    fn header(&self) -> Header {
        // SAFETY: any three words are a `Header`. A volatile read is made once, so what is
        // checked is what is used.
        unsafe { std::mem::transmute(self.header.get().cast::<[u64; 3]>().read_volatile()) }
    }

    #[inline(always)]
    fn inline(&self, len: usize) -> Option<SharedBytes<'_>> {
        // SAFETY: the cell has `INLINE_SIZE` bytes, and only the producer borrows them mutably.
        unsafe { SharedBytes::new(self.inline.get().cast(), INLINE_SIZE) }.get(0..len)
    }
}

impl Ring {
    #[inline(always)]
    fn has_frame_at(&self, number: u32) -> bool {
        self.slot(number).stamp.load(Acquire) == number.wrapping_add(1)
    }

    /// Offers the published slots from `next`, which is one, and returns the first not taken.
    #[inline(always)]
    fn visit<const READS_AHEAD: bool>(
        &self,
        mut next: u32,
        end: u32,
        mut take: impl FnMut(&Slot) -> bool,
    ) -> u32 {
        // Asking for later lines takes them from the producer, which is worth it only in a run
        // of the smallest frames: the producer of any others is the slower side.
        if READS_AHEAD {
            (1..READ_AHEAD).for_each(|ahead| cache::prefetch(self.slot(next.wrapping_add(ahead))));
        }
        loop {
            if READS_AHEAD {
                cache::prefetch(self.slot(next.wrapping_add(READ_AHEAD)));
            }
            if !take(self.slot(next)) {
                return next;
            }
            next = next.wrapping_add(1);
            if next == end || !self.has_frame_at(next) {
                return next;
            }
        }
    }

    /// A published payload and the position after it, unless the producer has lied about its place.
    #[inline(always)]
    fn payload_at(&self, at: u32, len: usize) -> Option<(SharedBytes<'_>, u32)> {
        if len > FRAME_LIMIT || (at % DATA) as usize + len > DATA as usize {
            return None;
        }
        // SAFETY: the range was just checked to lie inside the byte ring.
        let payload = unsafe { SharedBytes::new(self.data_at(at), len) };
        Some((payload, at.wrapping_add((len as u32).next_multiple_of(LINE))))
    }
}

pub enum Payload<'a> {
    Here(SharedBytes<'a>),
    Pooled { chunk: usize, len: usize },
}

#[derive(Clone, Copy, Default)]
pub struct Consumer {
    next: Position,
    returned: Position,
}

impl Consumer {
    pub(super) fn at(slots: u32) -> Self {
        Self { next: Position { slots, bytes: 0 }, returned: Position::default() }
    }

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
        let len = slot.len();
        let header = slot.header();
        if let Some(payload) = slot.inline(len) {
            return Ok((header, Payload::Here(payload)));
        }
        let place = slot.place();
        if place.in_pool != 0 {
            return Ok((header, Payload::Pooled { chunk: place.at as usize, len }));
        }
        let payload;
        (payload, self.next.bytes) =
            ring.payload_at(place.at, len).ok_or(Violation("a payload outside its ring"))?;
        Ok((header, Payload::Here(payload)))
    }

    /// After `has_frame`: passes the next frame, if its payload is in the ring and `take` takes it.
    #[inline(always)]
    pub fn offer(&mut self, ring: &Ring, mut take: impl FnMut(&Header, SharedBytes<'_>) -> bool) {
        let mut after = *self;
        if let Ok((header, Payload::Here(payload))) = after.take(ring)
            && take(&header, payload)
        {
            *self = after;
        }
    }

    /// A guess at the next header. Its slot may have been returned, and hold anything.
    #[inline(always)]
    pub fn last_header(&self, ring: &Ring) -> Header {
        ring.slot(self.next.slots.wrapping_sub(1)).header()
    }

    /// After a lone frame: the lines of its payload, if another like it is worth polling for. Else 0.
    #[inline(always)]
    pub fn lines_to_poll(&self, ring: &Ring) -> u8 {
        let len = ring.slot(self.next.slots.wrapping_sub(1)).len();
        let is_polled = len > INLINE_SIZE && len <= GAPPED_PAYLOAD;
        if is_polled { len.div_ceil(LINE as usize) as u8 } else { 0 }
    }

    /// Asks for those lines beside the next slot, so that the two cache misses overlap.
    #[inline(always)]
    pub fn poll_payload(&self, ring: &Ring, lines: u8) {
        for line in 0..u32::from(lines) {
            cache::prefetch(ring.data_at(self.next.bytes.wrapping_add(LONE_GAP + line * LINE)));
        }
    }

    /// Starts fetching the next slot, before a long copy.
    #[inline(always)]
    pub fn read_next(&self, ring: &Ring) {
        cache::prefetch(ring.slot(self.next.slots));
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

/// The frames in a ring that has one, while their payloads are in it and no space is owed.
pub struct Waiting<'a>(pub &'a mut Consumer, pub &'a Ring);

impl Run for Waiting<'_> {
    #[inline(always)]
    fn next_header(&self) -> Header {
        self.1.slot(self.0.next.slots).header()
    }

    /// A loop for each place of a payload keeps the one for the smallest short.
    #[inline(always)]
    fn take_while(&mut self, mut take: impl FnMut(&Header, SharedBytes<'_>) -> bool) {
        let (ring, Consumer { next, returned }) = (self.1, &mut *self.0);
        let end = returned.slots.wrapping_add(RETURN_SLOTS);
        if ring.slot(next.slots).len() <= INLINE_SIZE {
            next.slots = ring.visit::<true>(
                next.slots,
                end,
                #[inline(always)]
                |slot| slot.inline(slot.len()).is_some_and(|payload| take(&slot.header(), payload)),
            );
            return;
        }
        next.slots = ring.visit::<false>(
            next.slots,
            end,
            #[inline(always)]
            |slot| {
                let (len, place) = (slot.len(), slot.place());
                if len <= INLINE_SIZE || place.in_pool != 0 {
                    return false;
                }
                let Some((payload, after)) = ring.payload_at(place.at, len) else { return false };
                let is_taken = next.bytes.wrapping_sub(returned.bytes) < RETURN_DATA
                    && take(&slot.header(), payload);
                if is_taken {
                    next.bytes = after;
                }
                is_taken
            },
        );
    }
}
