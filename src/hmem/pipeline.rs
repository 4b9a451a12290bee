//! One transfer's copies by the device: while the processor works on one piece, the device works
//! on the next. It waits for the device only where its caller cannot come back later.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use super::driver::{Copying, Direction, Marker};
use super::failure::Outcome;
use super::ipc::Reached;
use super::scope::Scope;
use super::staging::{Flight, Patience, SLOT_SIZE, Slot, Staging};
use crate::sys::bytes::SharedBytes;

/// Below this, a copy costs little more than the call that starts it.
const SMALLEST_READ_AHEAD: usize = 64 << 10;
/// Each piece that is fetched starts at a multiple of this, counted from the first.
pub const FETCH_UNIT: usize = 32 << 10;
/// Copies in flight for one transfer.
const DEPTH: usize = 4;
/// Pieces that may wait on the heap for a slot, before their source is held back.
const MOST_WAITING: usize = 32;

/// Bytes on their way to the device, whose copy has not started.
struct Waiting {
    range: Range<usize>,
    room: Room,
}

enum Room {
    Pinned(Slot),
    Heap(Vec<u8>),
}

impl Waiting {
    fn bytes(&mut self) -> &mut [u8] {
        match &mut self.room {
            Room::Pinned(slot) => &mut slot.bytes()[..self.range.len()],
            Room::Heap(bytes) => {
                // Doubling from an odd size would take up to twice a slot's.
                bytes.reserve_exact(self.range.len().next_power_of_two() - bytes.len());
                bytes.resize(self.range.len(), 0);
                bytes
            }
        }
    }
}

pub struct Pipeline {
    staging: &'static Staging,
    /// Adjacent device addresses that have been fetched, or are being fetched.
    fetched: VecDeque<(Range<usize>, Flight)>,
    /// The last takes more until it is full.
    waiting: VecDeque<Waiting>,
    landing: VecDeque<Flight>,
    peer_copies: VecDeque<(Marker, Reached)>,
}

impl Pipeline {
    pub fn new(staging: &'static Staging) -> Self {
        let (fetched, waiting, landing, peer_copies) = Default::default();
        Self { staging, fetched, waiting, landing, peer_copies }
    }

    /// Whether another path to an address would first have to wait for it.
    pub fn is_in_the_way(&self, address: usize) -> bool {
        !self.peer_copies.is_empty() || self.fetched.iter().any(|it| it.0.contains(&address))
    }

    /// Has the first copy fetch `address`, and the others what follows in `whole`, as far as there
    /// are slots.
    fn fetch(&mut self, scope: &Scope, whole: &Range<usize>, address: usize) -> Outcome<()> {
        while let Some((_, flight)) = self.fetched.pop_front_if(|it| !it.0.contains(&address)) {
            self.staging.end(flight)?;
        }
        let piece = (whole.len() / DEPTH).clamp(SMALLEST_READ_AHEAD, SLOT_SIZE);
        while let start = self.fetched.back().map_or(address, |(range, _)| range.end)
            && start < whole.end
            && self.fetched.len() < DEPTH
            && let range = (start..whole.end.min(start + piece.next_multiple_of(FETCH_UNIT)))
            && let Some(flight) =
                self.staging.fetch(scope, range.clone(), self.fetched.is_empty())?
        {
            self.fetched.push_back((range, flight));
        }
        Ok(())
    }

    /// How many bytes from `address` are at hand.
    pub fn ready(&mut self, scope: &Scope, whole: &Range<usize>, address: usize) -> Outcome<usize> {
        if !self.land(scope, Patience::Looks)? {
            return Ok(0);
        }
        self.fetch(scope, whole, address)?;
        let Some((range, flight)) = self.fetched.front_mut() else { return Ok(0) };
        Ok(if self.staging.has_ended(flight, Patience::Looks)? { range.end - address } else { 0 })
    }

    /// Reads part of `whole`, and starts on what follows it. It waits for what is not `ready`.
    pub fn read(
        &mut self,
        scope: &Scope,
        whole: &Range<usize>,
        mut address: usize,
        mut out: &mut [u8],
    ) -> Outcome<()> {
        self.land(scope, Patience::Waits)?;
        while !out.is_empty() {
            self.fetch(scope, whole, address)?;
            let Some((range, flight)) = self.fetched.front_mut() else {
                std::thread::yield_now();
                continue;
            };
            self.staging.has_ended(flight, Patience::Waits)?;
            let (now, later) = out.split_at_mut(out.len().min(range.end - address));
            now.copy_from_slice(&flight.bytes()[address - range.start..][..now.len()]);
            (address, out) = (address + now.len(), later);
        }
        if address == whole.end { self.drop_fetched() } else { Ok(()) }
    }

    pub fn drop_fetched(&mut self) -> Outcome<()> {
        self.fetched.drain(..).map(|(_, flight)| self.staging.end(flight)).fold(Ok(()), Result::and)
    }

    fn take_slot(&self) -> Option<Slot> {
        (self.landing.len() < DEPTH).then(|| self.staging.take_slot(self.landing.is_empty()))?
    }

    /// Takes all of the data, even if it fails. That may land as late as `land`.
    pub fn write(
        &mut self,
        scope: &Scope,
        mut address: usize,
        mut data: SharedBytes<'_>,
    ) -> Outcome<()> {
        let mut outcome = self.drop_fetched();
        while !data.is_empty() {
            let goes_on =
                |last: &Waiting| last.range.end == address && last.range.len() < SLOT_SIZE;
            if !self.waiting.back().is_some_and(goes_on) {
                outcome = outcome.and_then(|()| self.start_waiting(scope));
                let slot = self.waiting.is_empty().then(|| self.take_slot()).flatten();
                let room = slot.map_or(Room::Heap(Vec::new()), Room::Pinned);
                self.waiting.push_back(Waiting { range: address..address, room });
            }
            let last = self.waiting.back_mut().expect("there is one that goes on");
            let used = last.range.len();
            let (now, later) = data.split_at(data.len().min(SLOT_SIZE - used));
            last.range.end += now.len();
            now.copy_plainly(&mut last.bytes()[used..]);
            (address, data) = (address + now.len(), later);
        }
        outcome
    }

    /// Whether so much is waiting for the device that no more should be written for now.
    pub fn is_congested(&mut self, scope: &Scope) -> Outcome<bool> {
        // Otherwise the last piece would start before it is full.
        if self.waiting.len() >= MOST_WAITING {
            self.start_waiting(scope)?;
        }
        Ok(self.waiting.len() >= MOST_WAITING)
    }

    /// Gives back the slots whose copies have landed.
    fn reap(&mut self, patience: Patience) -> Outcome<()> {
        while let Some(flight) = self.landing.front_mut()
            && self.staging.has_ended(flight, patience)?
        {
            self.landing.pop_front().map_or(Ok(()), |flight| self.staging.end(flight))?;
        }
        Ok(())
    }

    /// Starts as many as there are slots for. One that fails to start is still waiting.
    fn start_waiting(&mut self, scope: &Scope) -> Outcome<()> {
        self.reap(Patience::Looks)?;
        while let Some(mut first) = self.waiting.pop_front() {
            if let Room::Heap(bytes) = &first.room
                && let Some(mut slot) = self.take_slot()
            {
                slot.bytes()[..bytes.len()].copy_from_slice(bytes);
                first.room = Room::Pinned(slot);
            }
            let (staging, range) = (self.staging, first.range.clone());
            let has_started = match &mut first.room {
                Room::Pinned(slot) => {
                    staging.start(scope, slot, Direction::ToDevice, range).map(|()| true)
                }
                Room::Heap(bytes) if self.landing.is_empty() => {
                    let started = staging.start_on_spare(scope, range, Some(bytes));
                    started.map(|flight| flight.map(|it| self.landing.push_back(it)).is_some())
                }
                Room::Heap(_) => Ok(false),
            };
            if !matches!(has_started, Ok(true)) {
                self.waiting.push_front(first);
                return has_started.map(drop);
            }
            if let Room::Pinned(slot) = first.room {
                self.landing.push_back(Flight::Own(slot));
            }
        }
        Ok(())
    }

    /// Passes on, in order, the bytes whose copies have not started, after those that have.
    pub fn hand_over(&mut self, mut write: impl FnMut(usize, &[u8]) -> Outcome<()>) -> Outcome<()> {
        let mut outcome = self.reap(Patience::Waits);
        for mut waiting in self.waiting.drain(..) {
            outcome = outcome.and_then(|()| write(waiting.range.start, waiting.bytes()));
            if let Room::Pinned(slot) = waiting.room {
                self.staging.give_back(slot);
            }
        }
        outcome
    }

    /// Starts a copy within the devices, for which `peer` stays open.
    pub fn copy(&mut self, scope: &Scope, copying: Copying, peer: Reached) -> Outcome<()> {
        self.drop_fetched()?;
        self.peer_copies.push_back((self.staging.start_peer_copy(scope, copying)?, peer));
        Ok(())
    }

    fn reap_peer_copies(&mut self, patience: Patience) -> Outcome<()> {
        while let Some(&(marker, _)) = self.peer_copies.front() {
            let has_ended = self.staging.end_peer_copy(marker, patience);
            if matches!(has_ended, Ok(false)) {
                break;
            }
            self.peer_copies.pop_front();
            has_ended?;
        }
        Ok(())
    }

    /// Starts what is waiting, and returns whether everything written has landed.
    pub fn land(&mut self, scope: &Scope, patience: Patience) -> Outcome<bool> {
        self.reap_peer_copies(patience)?;
        self.start_waiting(scope)?;
        let is_writing = |it: &Self| !it.landing.is_empty() || !it.waiting.is_empty();
        while patience == Patience::Waits && is_writing(self) {
            std::thread::yield_now();
            self.start_waiting(scope)?;
        }
        Ok(!is_writing(self) && self.peer_copies.is_empty())
    }
}

impl Drop for Pipeline {
    /// A transfer that ends with copies left has failed or been abandoned already.
    fn drop(&mut self) {
        _ = self.drop_fetched();
        self.landing.drain(..).for_each(|flight| _ = self.staging.end(flight));
        _ = self.hand_over(|_, _| Ok(()));
        while self.reap_peer_copies(Patience::Waits).is_err() {}
    }
}
