//! The keys of regions on one lane: those that the peer has answered for, and those that we have.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::link::api::{Checked, FRAME_LIMIT, Header, Violation};
use crate::link::native::{Answer, Lookup, Window};
use crate::mem::{Lease, Sge};
use crate::sys::poll::Timer;

/// Only a program that names regions which are not open gets this far. Then all are asked anew.
const MOST_KNOWN: usize = 1 << 20;

/// The flags of an answer.
const IS_OPEN: u8 = 1;
const MAY_READ: u8 = 1 << 1;
const MAY_WRITE: u8 = 1 << 2;

/// An answer's header, but for its kind, and its payload.
pub fn encode(key: u64, answer: Answer) -> (Header, [u8; 16]) {
    let mut header =
        Header { tag: key, flags: u8::from(answer != Answer::Unknown), ..Header::default() };
    let Answer::Window(Window { base, memory, may_read, may_write }) = answer else {
        return (header, [0; 16]);
    };
    header.flags |= (MAY_READ * u8::from(may_read)) | (MAY_WRITE * u8::from(may_write));
    (header.data, header.id) = (base, memory.key);
    (header, zerocopy::transmute!([memory.address, memory.len as u64].map(u64::to_le_bytes)))
}

fn decode(header: &Header, payload: &[u8]) -> Checked<Answer> {
    let (&[address, len], []) = payload.as_chunks() else {
        return Err(Violation("a malformed key"));
    };
    let [address, len] = [address, len].map(u64::from_le_bytes);
    let memory = Sge { address, len: len as usize, key: header.id };
    let [is_open, may_read, may_write] =
        [IS_OPEN, MAY_READ, MAY_WRITE].map(|it| header.flags & it != 0);
    Ok(match may_read || may_write {
        true => Answer::Window(Window { base: header.data, memory, may_read, may_write }),
        false if is_open => Answer::Refused,
        false => Answer::Unknown,
    })
}

/// What we know of the peer's regions. `None` while it has been asked.
#[derive(Default)]
pub struct Known(HashMap<u64, Option<Answer>>);

impl Known {
    pub fn look_up(&mut self, key: u64) -> Lookup {
        let Some(&known) = self.0.get(&key) else {
            if self.0.len() >= MOST_KNOWN {
                self.0.clear();
            }
            self.await_answer(key);
            return Lookup::Unasked;
        };
        if known == Some(Answer::Unknown) {
            self.await_answer(key);
        }
        known.map_or(Lookup::Awaited, Lookup::Answered)
    }

    pub fn take_answer(&mut self, header: &Header, payload: &[u8]) -> Checked {
        let answer = decode(header, payload)?;
        self.0.entry(header.tag).and_modify(|known| *known = Some(answer));
        Ok(())
    }

    pub fn await_answer(&mut self, key: u64) {
        self.0.insert(key, None);
    }

    pub fn forget(&mut self, key: u64) {
        self.0.remove(&key);
    }
}

/// Regions that have closed since we answered for them. Any thread may add one.
#[derive(Default)]
struct Closed {
    keys: Mutex<Vec<u64>>,
    /// Spares each frame the lock. A frame that must follow a close is ordered by the program.
    has_any: AtomicBool,
}

struct KeyLease {
    key: u64,
    closed: Arc<Closed>,
    alarm: Weak<Timer>,
}

impl Lease for KeyLease {
    fn revoke(&self) {
        let mut keys = self.closed.keys.lock();
        keys.push(self.key);
        if !self.closed.has_any.swap(true, Relaxed) {
            self.alarm.upgrade().inspect(|alarm| alarm.start(Duration::from_nanos(1)));
        }
    }
}

/// What the peer knows of our regions. The card alone would stop a stale key, but at the cost of a
/// queue pair, and programs use one key for region after region.
#[derive(Default)]
pub struct Told {
    leases: HashMap<u64, Arc<KeyLease>>,
    closed: Arc<Closed>,
}

impl Told {
    /// `alarm` starts when there is a notice to send.
    pub fn add(&mut self, key: u64, answer: Answer, alarm: &Arc<Timer>) -> Arc<dyn Lease> {
        let (closed, alarm) = (self.closed.clone(), Arc::downgrade(alarm));
        let lease = Arc::new(KeyLease { key, closed, alarm });
        if answer != Answer::Unknown {
            self.leases.insert(key, lease.clone());
        }
        lease
    }

    #[inline]
    pub fn owes_notice(&self) -> bool {
        self.closed.has_any.load(Relaxed)
    }

    /// The keys of closed regions, as many as fit a frame.
    pub fn notice(&self) -> Vec<u8> {
        let keys = self.closed.keys.lock();
        keys.iter().take(FRAME_LIMIT / size_of::<u64>()).flat_map(|key| key.to_le_bytes()).collect()
    }

    pub fn note_sent(&mut self, notice: &[u8]) {
        let mut keys = self.closed.keys.lock();
        keys.drain(..notice.len() / size_of::<u64>())
            .for_each(|key| drop(self.leases.remove(&key)));
        self.closed.has_any.store(!keys.is_empty(), Relaxed);
    }
}

pub fn keys_in(notice: &[u8]) -> impl Iterator<Item = u64> {
    notice.as_chunks().0.iter().map(|&key| u64::from_le_bytes(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_kept_if_it_was_asked_for_and_names_an_open_region() {
        let memory = Sge { address: 1 << 62, len: 10, key: 7 };
        let window = Answer::Window(Window { base: 3, memory, may_read: false, may_write: true });
        for answer in [window, Answer::Refused, Answer::Unknown] {
            let (mut known, (header, payload)) = (Known::default(), encode(9, answer));
            assert_eq!(known.take_answer(&header, &payload), Ok(()));
            assert!(matches!(known.look_up(9), Lookup::Unasked));
            assert!(known.take_answer(&header, &payload[1..]).is_err());
            assert!(matches!(known.look_up(9), Lookup::Awaited));
            assert_eq!(known.take_answer(&header, &payload), Ok(()));
            assert!(matches!(known.look_up(9), Lookup::Answered(it) if it == answer));
            assert_eq!(matches!(known.look_up(9), Lookup::Awaited), answer == Answer::Unknown);
        }
    }
}
