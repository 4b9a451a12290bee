//! A ring of frames with one producer and one consumer, in memory that both have mapped.
//!
//! A slot is one cache line, and holds its own sequence stamp, the header and a small payload: a
//! small message is one line transfer. Larger payloads go in a byte ring beside the slots, so a
//! stamp's place never holds payload that could pass for a stamp.

mod consumer;
mod producer;

pub use self::consumer::{Consumer, Payload, Waiting};
pub use self::producer::Producer;
use crate::link::api::{FRAME_LIMIT, Header, INLINE_SIZE};
use crate::sys::sync::{AtomicU32, AtomicU64, UnsafeCell};

/// The models need a ring that wraps after a few frames.
const SLOTS: u32 = if cfg!(loom) { 4 } else { 256 };
const DATA: u32 = if cfg!(loom) { 512 } else { 32 << 10 };
const LINE: u32 = 64;
/// Left free after a short, lone payload. Reading one makes the processor fetch the lines behind it, which
/// would take them from a producer that is about to write there.
const LONE_GAP: u32 = if cfg!(loom) { 0 } else { 7 * LINE };
/// The longest such payload. Polling the lines of a longer one costs its producer more than it saves.
const GAPPED_PAYLOAD: usize = 512;
/// Slots ahead whose lines are asked for, so that a stream of frames overlaps its cache misses.
/// More would take lines that the producer is about to write, and slow it until the consumer has caught up.
const READ_AHEAD: u32 = 3;
/// Space is handed back in batches, to keep that cache line still.
const RETURN_SLOTS: u32 = if cfg!(loom) { 2 } else { SLOTS / 4 };
const RETURN_DATA: u32 = if cfg!(loom) { DATA / 4 } else { 7 << 10 };
const _: () = assert!(
    cfg!(loom) || (RETURN_DATA + LONE_GAP) as usize + 3 * FRAME_LIMIT <= DATA as usize,
    "a drained ring must have room for a lone frame that is not yet returned, two gaps and a frame"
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
    inline: UnsafeCell<[u8; INLINE_SIZE]>,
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

impl Ring {
    #[inline(always)]
    fn slot(&self, number: u32) -> &Slot {
        &self.slots[(number % SLOTS) as usize]
    }

    fn data_at(&self, position: u32) -> *mut u8 {
        self.data.get().cast::<u8>().wrapping_add((position % DATA) as usize)
    }
}
