//! Copies through pinned buffers: while the processor works on one, the device works on another.

use std::ops::Range;
use std::ptr::NonNull;

use parking_lot::Mutex;

use super::driver::{Context, Copying, Direction, Driver, Marker, Stream};
use super::failure::Outcome;
use super::scope::{Pass, Scope};
use crate::sys::bytes::SharedBytes;
use crate::sys::fork::PerProcess;

const SLOT_SIZE: usize = 512 << 10;
/// Below this, a copy costs little more than the call that starts it.
const SMALLEST_READ_AHEAD: usize = 64 << 10;
/// Transfers that can be pipelined at once in one context. The rest take turns on a spare lane.
const LANES: usize = 8;

/// What copies need in one context. It is all made at once and never freed, because allocating
/// or freeing pinned memory can wait for a kernel, which a transfer must not do.
pub struct Staging {
    driver: &'static dyn Driver,
    context: Context,
    /// One for each `Direction`.
    streams: [Stream; 3],
    idle: Mutex<Vec<Lane>>,
    spare: Mutex<Lane>,
}

static STAGINGS: PerProcess<Mutex<Vec<&'static Staging>>> = PerProcess::new();

impl Staging {
    pub fn of(
        driver: &'static dyn Driver,
        pass: &Pass,
        context: Context,
    ) -> Outcome<&'static Self> {
        let find = |all: &[&'static Self]| all.iter().copied().find(|it| it.context == context);
        if let Some(staging) = find(&STAGINGS.get().lock()) {
            return Ok(staging);
        }
        // Held across driver calls, so lookups must not need it.
        static MAKING: PerProcess<Mutex<()>> = PerProcess::new();
        let _making = MAKING.get().lock();
        if let Some(staging) = find(&STAGINGS.get().lock()) {
            return Ok(staging);
        }
        let staging = Box::leak(Box::new(Self::new(driver, pass, context)?));
        STAGINGS.get().lock().push(staging);
        Ok(staging)
    }

    fn new(driver: &'static dyn Driver, pass: &Pass, context: Context) -> Outcome<Self> {
        let memory = driver.pinned_memory(pass, context, (LANES + 1) * 2 * SLOT_SIZE)?;
        let slot = |index: usize| -> Outcome<Slot> {
            // SAFETY: there are two slots for each lane and for the spare.
            let bytes = unsafe { memory.add(index * SLOT_SIZE) };
            Ok(Slot { bytes, marker: driver.marker(pass, context)?, is_busy: false, holds: 0..0 })
        };
        let lane = |index: usize| -> Outcome<Lane> {
            Ok(Lane { slots: [slot(2 * index)?, slot(2 * index + 1)?], used: 0 })
        };
        let stream = || driver.stream(pass, context);
        Ok(Self {
            driver,
            context,
            streams: [stream()?, stream()?, stream()?],
            idle: Mutex::new((0..LANES).map(lane).collect::<Outcome<_>>()?),
            spare: Mutex::new(lane(LANES)?),
        })
    }

    /// Starts a copy that `slot` then stands for.
    fn start(&self, scope: &Scope, slot: &mut Slot, copying: Copying) -> Outcome<()> {
        let (pass, stream) = (scope.enter()?, self.streams[copying.direction as usize]);
        // SAFETY: a lane waits for its slots before it reuses them or lets go of its transfer.
        unsafe { self.driver.start(&pass, self.context, copying, stream, slot.marker)? };
        slot.is_busy = true;
        Ok(())
    }

    /// Polls, which a ban allows, where the driver's own wait would be a call under way.
    fn wait(&self, slot: &mut Slot) -> Outcome<()> {
        if std::mem::take(&mut slot.is_busy) {
            while !self.driver.has_reached(self.context, slot.marker)? {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

struct Slot {
    bytes: NonNull<u8>,
    marker: Marker,
    is_busy: bool,
    /// The device addresses that it has fetched, or is fetching.
    holds: Range<usize>,
}

// SAFETY: a slot alone owns its bytes.
unsafe impl Send for Slot {}

/// The first slot is the one that the processor is working on.
struct Lane {
    slots: [Slot; 2],
    /// How much of it writes have filled.
    used: usize,
}

impl Lane {
    fn fetch(&mut self, on: Via, index: usize, range: Range<usize>) -> Outcome<()> {
        let slot = &mut self.slots[index];
        let (to, from, len) = (slot.bytes.as_ptr() as usize, range.start, range.len());
        let copying = Copying { direction: Direction::ToHost, to, from, len };
        on.staging.start(on.scope, slot, copying)?;
        slot.holds = range;
        Ok(())
    }

    /// Reads ahead up to `end`, in pieces of `piece` bytes.
    fn read(
        &mut self,
        on: Via,
        mut address: usize,
        mut out: &mut [u8],
        (end, piece): (usize, usize),
    ) -> Outcome<()> {
        let piece_at = |start: usize| start..end.min(start + piece);
        while !out.is_empty() {
            if self.slots[1].holds.contains(&address) {
                on.staging.wait(&mut self.slots[0])?;
                self.slots.swap(0, 1);
                self.slots[1].holds = 0..0;
            } else if !self.slots[0].holds.contains(&address) {
                self.drain(on.staging)?;
                self.fetch(on, 0, piece_at(address))?;
            }
            let holds = self.slots[0].holds.clone();
            if self.slots[1].holds.is_empty() && holds.end < end {
                self.fetch(on, 1, piece_at(holds.end))?;
            }
            on.staging.wait(&mut self.slots[0])?;
            let (now, later) = out.split_at_mut(out.len().min(holds.end - address));
            // SAFETY: the slot holds this range, and its copy has landed.
            unsafe {
                let from = self.slots[0].bytes.add(address - holds.start);
                from.as_ptr().copy_to_nonoverlapping(now.as_mut_ptr(), now.len());
            }
            (address, out) = (address + now.len(), later);
        }
        Ok(())
    }

    /// Each piece is started at once, so that a later ban finds nothing waiting to be copied.
    fn write(&mut self, on: Via, mut address: usize, mut data: SharedBytes<'_>) -> Outcome<()> {
        if self.slots.iter().any(|slot| !slot.holds.is_empty()) {
            self.drain(on.staging)?;
        }
        while !data.is_empty() {
            if self.used == SLOT_SIZE {
                self.slots.swap(0, 1);
                on.staging.wait(&mut self.slots[0])?;
                self.used = 0;
            }
            let (now, later) = data.split_at(data.len().min(SLOT_SIZE - self.used));
            // SAFETY: this part of the slot is in bounds, and no copy is reading it.
            let from = unsafe {
                let staged = self.slots[0].bytes.add(self.used).as_ptr();
                staged.copy_from_nonoverlapping(now.as_ptr(), now.len());
                staged as usize
            };
            let (direction, to, len) = (Direction::ToDevice, address, now.len());
            on.staging.start(on.scope, &mut self.slots[0], Copying { direction, to, from, len })?;
            (self.used, address, data) = (self.used + len, address + len, later);
        }
        Ok(())
    }

    fn drain(&mut self, staging: &Staging) -> Outcome<()> {
        self.used = 0;
        let [first, second] = self.slots.each_mut().map(|slot| {
            slot.holds = 0..0;
            staging.wait(slot)
        });
        first.and(second)
    }
}

#[derive(Clone, Copy)]
struct Via<'a> {
    staging: &'a Staging,
    scope: &'a Scope,
}

/// One transfer's use of the staging buffers.
pub struct Pipeline {
    staging: &'static Staging,
    lane: Option<Lane>,
}

impl Pipeline {
    pub fn new(staging: &'static Staging) -> Self {
        Self { staging, lane: None }
    }

    /// Runs `body` on this transfer's own lane, or else on the spare, which it leaves idle.
    fn on_lane(
        &mut self,
        scope: &Scope,
        body: impl FnOnce(&mut Lane, Via, bool) -> Outcome<()>,
    ) -> Outcome<()> {
        let on = Via { staging: self.staging, scope };
        if self.lane.is_none() {
            self.lane = self.staging.idle.lock().pop();
        }
        match &mut self.lane {
            Some(lane) => body(lane, on, true),
            None => {
                let mut spare = self.staging.spare.lock();
                body(&mut spare, on, false).and(spare.drain(self.staging))
            }
        }
    }

    /// Reads part of `whole`, and starts on what follows it.
    pub fn read(
        &mut self,
        scope: &Scope,
        whole: &Range<usize>,
        address: usize,
        out: &mut [u8],
    ) -> Outcome<()> {
        let end = address + out.len();
        let piece = (whole.len() / 4).clamp(SMALLEST_READ_AHEAD, SLOT_SIZE);
        self.on_lane(scope, |lane, on, is_own| {
            lane.read(on, address, out, (if is_own { whole.end } else { end }, piece))
        })?;
        if end == whole.end { self.settle() } else { Ok(()) }
    }

    /// The data may land as late as `settle`.
    pub fn write(&mut self, scope: &Scope, address: usize, data: SharedBytes<'_>) -> Outcome<()> {
        self.on_lane(scope, |lane, on, _| lane.write(on, address, data))
    }

    /// Copies within the devices, and waits for it.
    pub fn copy(&mut self, scope: &Scope, to: usize, from: usize, len: usize) -> Outcome<()> {
        self.settle()?;
        let copying = Copying { direction: Direction::BetweenDevices, to, from, len };
        self.on_lane(scope, |lane, on, _| on.staging.start(scope, &mut lane.slots[0], copying))
            .and(self.settle())
    }

    /// Waits for every copy that has been started, and gives the lane back.
    pub fn settle(&mut self) -> Outcome<()> {
        let Some(mut lane) = self.lane.take() else { return Ok(()) };
        let outcome = lane.drain(self.staging);
        self.staging.idle.lock().push(lane);
        outcome
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // A transfer that is dropped unsettled has failed or been abandoned already.
        _ = self.settle();
    }
}
