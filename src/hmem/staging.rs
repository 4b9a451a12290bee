//! What copies need in one context: pinned buffers, streams and markers.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::driver::{Context, Copying, Direction, Driver, Marker, Stream};
use super::failure::Outcome;
use super::scope::{Pass, Scope};
use crate::sys::fork::PerProcess;

pub const SLOT_SIZE: usize = 256 << 10;
const SLOTS: usize = 35;
/// These go only to transfers that have none, so that a few stalled ones cannot hold them all.
const FIRST_SLOTS: usize = 16;

/// It is all made at once and never freed, because allocating or freeing pinned memory can wait
/// for a kernel, which a transfer must not do.
pub struct Staging {
    driver: &'static dyn Driver,
    context: Context,
    /// One for each `Direction`.
    streams: [Stream; 3],
    idle: Mutex<Vec<Slot>>,
    spare: Mutex<Spare>,
    idle_markers: Mutex<Vec<Marker>>,
    /// Of the copies between devices that are in flight.
    busy_markers: Mutex<Vec<Marker>>,
}

/// For transfers that find no slot idle. Those that hold the others may be stalled for good, or
/// their endpoints not polled. So nobody holds this one: whoever sees its copy end frees it.
struct Spare {
    slot: Slot,
    /// Whom its copy is for, and how many bytes it fetches.
    loan: Option<(Report, usize)>,
}

/// How a copy through the spare slot ended, with the bytes that it fetched.
type Report = Arc<OnceLock<Outcome<Vec<u8>>>>;

/// A copy that has started.
pub enum Flight {
    Own(Slot),
    Spare(Report),
}

impl Flight {
    /// What it has fetched, once it has ended well.
    pub fn bytes(&mut self) -> &[u8] {
        match self {
            Self::Own(slot) => slot.bytes(),
            Self::Spare(report) => report.get().and_then(|it| it.as_deref().ok()).unwrap_or(&[]),
        }
    }
}

static STAGINGS: PerProcess<Mutex<Vec<&'static Staging>>> = PerProcess::new();

/// Returns when no copy that has started is still using a peer's memory, which may be our own.
pub fn await_peer_copies() {
    let stagings = STAGINGS.get().lock().clone();
    for staging in stagings {
        let markers = staging.busy_markers.lock().clone();
        // The transfer that owns a copy reports its failure.
        markers.into_iter().for_each(|marker| _ = staging.has_reached(marker, Patience::Waits));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    Looks,
    Waits,
}

impl Staging {
    pub fn of(
        driver: &'static dyn Driver,
        pass: &Pass,
        context: Context,
    ) -> Outcome<&'static Self> {
        let is_it = |it: &&Self| (it.driver.vendor(), it.context) == (driver.vendor(), context);
        let find = || STAGINGS.get().lock().iter().copied().find(is_it);
        if let Some(staging) = find() {
            return Ok(staging);
        }
        // Held across driver calls, so lookups must not need it.
        static MAKING: PerProcess<Mutex<()>> = PerProcess::new();
        let _making = MAKING.get().lock();
        if let Some(staging) = find() {
            return Ok(staging);
        }
        let staging = Box::leak(Box::new(Self::new(driver, pass, context)?));
        STAGINGS.get().lock().push(staging);
        Ok(staging)
    }

    fn new(driver: &'static dyn Driver, pass: &Pass, context: Context) -> Outcome<Self> {
        let memory = driver.pinned_memory(pass, context, (SLOTS + 1) * SLOT_SIZE)?;
        let slot = |index: usize| -> Outcome<Slot> {
            // SAFETY: there is room for the slots and the spare.
            let bytes = unsafe { memory.add(index * SLOT_SIZE) };
            Ok(Slot { bytes, marker: driver.marker(pass, context)?, is_busy: false })
        };
        let stream = || driver.stream(pass, context);
        Ok(Self {
            driver,
            context,
            streams: [stream()?, stream()?, stream()?],
            idle: Mutex::new((0..SLOTS).map(slot).collect::<Outcome<_>>()?),
            spare: Mutex::new(Spare { slot: slot(SLOTS)?, loan: None }),
            idle_markers: Mutex::default(),
            busy_markers: Mutex::default(),
        })
    }

    pub fn take_slot(&self, is_first: bool) -> Option<Slot> {
        let mut idle = self.idle.lock();
        (is_first || idle.len() > FIRST_SLOTS).then(|| idle.pop())?
    }

    pub fn give_back(&self, slot: Slot) {
        assert!(!slot.is_busy);
        self.idle.lock().push(slot);
    }

    /// Whether a copy has ended. A failure ends it too.
    pub fn has_ended(&self, flight: &mut Flight, patience: Patience) -> Outcome<bool> {
        let report = match flight {
            Flight::Own(slot) => return self.is_idle(slot, patience),
            Flight::Spare(report) => report,
        };
        loop {
            if report.get().is_none()
                && let Some(mut spare) = self.spare.try_lock()
            {
                self.try_free(&mut spare);
            }
            match report.get() {
                Some(outcome) => return outcome.as_ref().map(|_| true).map_err(Clone::clone),
                None if patience == Patience::Looks => return Ok(false),
                None => std::thread::yield_now(),
            }
        }
    }

    /// Waits for a copy, and gives back its slot.
    pub fn end(&self, mut flight: Flight) -> Outcome<()> {
        let outcome = self.has_ended(&mut flight, Patience::Waits);
        if let Flight::Own(slot) = flight {
            self.give_back(slot);
        }
        outcome.map(drop)
    }

    fn try_free(&self, Spare { slot, loan }: &mut Spare) -> bool {
        let has_ended = self.is_idle(slot, Patience::Looks);
        if !slot.is_busy
            && let Some((report, len)) = loan.take()
        {
            _ = report.set(has_ended.map(|_| slot.bytes()[..len].to_vec()));
        }
        loan.is_none()
    }

    /// Starts to write `data` to `device` through the spare slot, or with none to fetch that.
    /// `None` while another copy has the slot.
    pub fn start_on_spare(
        &self,
        scope: &Scope,
        device: Range<usize>,
        data: Option<&[u8]>,
    ) -> Outcome<Option<Flight>> {
        let Some(mut spare) = self.spare.try_lock() else { return Ok(None) };
        if !self.try_free(&mut spare) {
            return Ok(None);
        }
        let (direction, fetched) = match data {
            Some(data) => {
                spare.slot.bytes()[..data.len()].copy_from_slice(data);
                (Direction::ToDevice, 0)
            }
            None => (Direction::ToHost, device.len()),
        };
        self.start(scope, &mut spare.slot, direction, device)?;
        let (report, _) = spare.loan.insert((Report::default(), fetched));
        Ok(Some(Flight::Spare(report.clone())))
    }

    /// Starts to fetch `device`, unless no slot is to be had now.
    pub fn fetch(
        &self,
        scope: &Scope,
        device: Range<usize>,
        is_first: bool,
    ) -> Outcome<Option<Flight>> {
        let Some(mut slot) = self.take_slot(is_first) else {
            return if is_first { self.start_on_spare(scope, device, None) } else { Ok(None) };
        };
        match self.start(scope, &mut slot, Direction::ToHost, device) {
            Ok(()) => Ok(Some(Flight::Own(slot))),
            Err(failure) => {
                self.give_back(slot);
                Err(failure)
            }
        }
    }

    /// Starts a copy between the start of an idle slot and `device`.
    pub fn start(
        &self,
        scope: &Scope,
        slot: &mut Slot,
        direction: Direction,
        device: Range<usize>,
    ) -> Outcome<()> {
        assert!(!slot.is_busy && device.len() <= SLOT_SIZE);
        let (host, len) = (slot.bytes.as_ptr() as usize, device.len());
        let (to, from) = match direction {
            Direction::ToHost => (host, device.start),
            _ => (device.start, host),
        };
        self.start_marked(scope, Copying { direction, to, from, len }, slot.marker)?;
        slot.is_busy = true;
        Ok(())
    }

    fn start_marked(&self, scope: &Scope, copying: Copying, marker: Marker) -> Outcome<()> {
        let pass = scope.enter(self.driver.vendor())?;
        let stream = self.streams[copying.direction as usize];
        // SAFETY: a pipeline waits for its copies before it lets go of their memory.
        unsafe { self.driver.start(&pass, self.context, copying, stream, marker) }
    }

    /// Whether the slot's copy has ended. A failure ends it too.
    fn is_idle(&self, slot: &mut Slot, patience: Patience) -> Outcome<bool> {
        let outcome = if slot.is_busy { self.has_reached(slot.marker, patience) } else { Ok(true) };
        slot.is_busy = matches!(outcome, Ok(false));
        outcome
    }

    /// Starts a copy within the devices.
    pub fn start_peer_copy(&self, scope: &Scope, copying: Copying) -> Outcome<Marker> {
        let make = || self.driver.marker(&scope.enter(self.driver.vendor())?, self.context);
        let idle = self.idle_markers.lock().pop();
        let marker = idle.map_or_else(make, Ok)?;
        let outcome = self.start_marked(scope, copying, marker);
        (if outcome.is_ok() { &self.busy_markers } else { &self.idle_markers }).lock().push(marker);
        outcome.map(|()| marker)
    }

    /// Unless this gives `Ok(false)`, the marker is no longer the caller's.
    pub fn end_peer_copy(&self, marker: Marker, patience: Patience) -> Outcome<bool> {
        let outcome = self.has_reached(marker, patience);
        if !matches!(outcome, Ok(false)) {
            self.busy_markers.lock().retain(|&busy| busy != marker);
            self.idle_markers.lock().push(marker);
        }
        outcome
    }

    /// It waits by polling, which a ban allows: the driver's own wait would be a call under way.
    fn has_reached(&self, marker: Marker, patience: Patience) -> Outcome<bool> {
        while !self.driver.has_reached(marker)? {
            if patience == Patience::Looks {
                return Ok(false);
            }
            std::thread::yield_now();
        }
        Ok(true)
    }
}

/// A pinned buffer, and the marker of its one copy.
pub struct Slot {
    bytes: NonNull<u8>,
    marker: Marker,
    is_busy: bool,
}

// SAFETY: a slot alone owns its bytes.
unsafe impl Send for Slot {}

impl Slot {
    pub fn bytes(&mut self) -> &mut [u8] {
        assert!(!self.is_busy);
        // SAFETY: the slot owns this many bytes, and no copy is using them.
        unsafe { std::slice::from_raw_parts_mut(self.bytes.as_ptr(), SLOT_SIZE) }
    }
}
