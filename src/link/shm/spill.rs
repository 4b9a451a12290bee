//! Where injects go when a ring is full and its consumer is away: a log in the lane's memory.
//!
//! The producer leaves the ring alone from its first entry until the consumer has read them all, and
//! the consumer reads entries only while the ring is empty. So frames keep their order.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::ring::Padded;
use crate::config::alert::alert;
use crate::error::Error;
use crate::limits::PEER_OVERFLOW;
use crate::link::api::{Checked, FRAME_LIMIT, Header, Violation};
use crate::link::framing::{self, PREFIX_SIZE};
use crate::sys::window::{GRAIN, Window};

/// Running counts of bytes.
#[repr(C)]
pub struct Cursors {
    written: Padded<AtomicU64>,
    /// The count at the start of the log's memory.
    start: AtomicU64,
    read: Padded<AtomicU64>,
}

impl Cursors {
    pub fn read(&self) -> u64 {
        self.read.0.load(Acquire)
    }

    /// Whether the consumer has read everything.
    pub fn is_empty(&self) -> bool {
        self.written.0.load(Acquire) == self.read()
    }
}

pub struct Writer {
    window: Window,
    start: u64,
    /// Bytes since `start`.
    len: usize,
}

impl Writer {
    pub fn new(window: Window) -> Self {
        Self { window, start: 0, len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Room that `append` is sure to have.
    pub fn room(&mut self) -> usize {
        let is_mapped = self.window.cover(self.len + PREFIX_SIZE + FRAME_LIMIT).is_ok();
        if is_mapped { PEER_OVERFLOW - self.len } else { 0 }
    }

    pub fn append(&mut self, cursors: &Cursors, header: &Header, payload: &[u8]) -> bool {
        let end = self.len + PREFIX_SIZE + payload.len();
        if self.window.cover(end).is_err() {
            return false;
        }
        self.window.write(self.len, &framing::encode(header, payload.len()));
        self.window.write(self.len + PREFIX_SIZE, payload);
        self.len = end;
        cursors.written.0.store(self.start + end as u64, Release);
        true
    }

    /// Empties the log if the consumer has read it all, and returns whether it is empty.
    pub fn try_clear(&mut self, cursors: &Cursors) -> bool {
        if self.len > 0 && cursors.read() == self.start + self.len as u64 {
            self.start += std::mem::take(&mut self.len) as u64;
            cursors.start.store(self.start, Relaxed);
            self.window.erase();
        }
        self.len == 0
    }
}

pub struct Reader {
    window: Window,
    read: u64,
    payload: Vec<u8>,
    has_alerted: bool,
}

impl Reader {
    pub fn new(window: Window) -> Self {
        Self { window, read: 0, payload: Vec::new(), has_alerted: false }
    }

    /// The end of the entries. The ring must be found empty after this, and before they are read.
    pub fn end(&self, cursors: &Cursors) -> Option<u64> {
        Some(cursors.written.0.load(Acquire)).filter(|&end| end != self.read)
    }

    /// Offers up to `most` of the entries before `end`.
    pub fn take(
        &mut self,
        (cursors, end): (&Cursors, u64),
        most: u32,
        mut deliver: impl FnMut(&Header, &[u8]) -> Checked,
    ) -> Checked {
        const OUTSIDE: &str = "an entry outside its log";
        let start = cursors.start.load(Relaxed);
        let place = |count: u64| count.wrapping_sub(start) as usize;
        let offset = place(self.read) / GRAIN * GRAIN;
        let excerpt = match self.window.cover(place(end)) {
            Ok(()) => None,
            Err(Error::OVERFLOW) => return Err(Violation(OUTSIDE)),
            Err(_) => match self.window.excerpt(offset) {
                Ok(excerpt) => Some(excerpt),
                Err(Error::OVERFLOW) => return Err(Violation(OUTSIDE)),
                Err(error) => {
                    if !std::mem::replace(&mut self.has_alerted, true) {
                        alert(format_args!(
                            "a peer's messages wait for address space (ulimit -v): {error}"
                        ));
                    }
                    return Ok(());
                }
            },
        };
        let (window, offset) = excerpt.as_ref().map_or((&self.window, 0), |it| (it, offset));
        for _ in 0..most {
            let (at, mut prefix) = (place(self.read), [0; PREFIX_SIZE]);
            let left = place(end).checked_sub(at).and_then(|left| left.checked_sub(PREFIX_SIZE));
            let left = left.ok_or(Violation(OUTSIDE))?;
            if at - offset + PREFIX_SIZE + left.min(FRAME_LIMIT) > window.covered() {
                break;
            }
            window.read(at - offset, &mut prefix);
            let (header, len) = framing::decode(&prefix);
            if len > left.min(FRAME_LIMIT) {
                return Err(Violation(OUTSIDE));
            }
            self.payload.resize(len, 0);
            window.read(at - offset + PREFIX_SIZE, &mut self.payload);
            deliver(&header, &self.payload)?;
            self.read += (PREFIX_SIZE + len) as u64;
            cursors.read.0.store(self.read, Release);
            if self.read == end {
                self.window.shrink();
                self.payload = Vec::new();
                break;
            }
        }
        Ok(())
    }
}
