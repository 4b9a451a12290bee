//! Copies between the devices of local processes, and the cache of what has been opened for them.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::driver::{Allocation, Context, Driver, IpcHandle};
use super::failure::Outcome;
use super::mappings::overlap;
use super::memory::DeviceMemory;
use super::scope::{Pass, Scope};
use super::vendor::Vendor;
use crate::config::log::{Core, log};
use crate::sys::fork::PerProcess;
use crate::sys::once::Once;

/// An open import keeps its memory from returning to the device when its owner frees it.
const CACHE_SIZE: usize = 64;
/// The top byte of an allocation's id says whose driver made its handle.
const VENDOR_SHIFT: u32 = 56;

/// A range of one process's device memory, as another needs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    owner: u64,
    allocation_id: u64,
    /// Both are addresses in the owner.
    allocation: Range<usize>,
    range: Range<usize>,
    handle: IpcHandle,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Wire {
    owner: U64,
    allocation_id: U64,
    allocation: [U64; 2],
    range: [U64; 2],
    handle: IpcHandle,
}

impl Description {
    pub const SIZE: usize = size_of::<Wire>();

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it is of this very process.
    pub fn is_own(&self) -> bool {
        self.owner == this_process()
    }

    fn is_of(&self, vendor: Vendor) -> bool {
        self.allocation_id >> VENDOR_SHIFT == vendor as u64
    }

    pub fn encode(&self) -> [u8; Self::SIZE] {
        let ends = |range: &Range<usize>| [range.start, range.end].map(|at| U64::new(at as u64));
        let (owner, allocation_id) = (self.owner.into(), self.allocation_id.into());
        let (allocation, range) = (ends(&self.allocation), ends(&self.range));
        transmute!(Wire { owner, allocation_id, allocation, range, handle: self.handle })
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let Wire { owner, allocation_id, allocation, range, handle } =
            Wire::read_from_bytes(bytes).ok()?;
        let between = |[start, end]: [U64; 2]| start.get() as usize..end.get() as usize;
        let (owner, allocation_id) = (owner.get(), allocation_id.get());
        let (allocation, range) = (between(allocation), between(range));
        let is_inside = [allocation.start, range.start, range.end, allocation.end].is_sorted();
        is_inside.then_some(Self { owner, allocation_id, allocation, range, handle })
    }

    /// Whether the two are of the same addresses, in whole or in part.
    fn overlaps(&self, other: &Self) -> bool {
        self.owner == other.owner && overlap(&self.allocation, &other.allocation)
    }
}

/// Unlike a process id, it is not shared with a process in another container.
fn this_process() -> u64 {
    static KEY: Once<RandomState> = Once::new();
    KEY.get_or_init(RandomState::new).hash_one(std::process::id())
}

fn or_stream<T>(outcome: Outcome<Option<T>>) -> Option<T> {
    let note = |cause| log!(Info, Core, EpData, "copying through the host, because {cause}");
    outcome.map_err(|failure| note(failure.cause)).ok().flatten()
}

pub fn describe(memory: &DeviceMemory, scope: &Scope, range: Range<usize>) -> Option<Description> {
    or_stream(scope.enter(memory.driver.vendor()).and_then(|pass| {
        // Asked each time: an MPI's registration cache can outlive the allocation.
        let allocation = memory.inspect(&pass)?;
        if !allocation.shareable || range.end > allocation.range.end {
            return Ok(None);
        }
        let vendor = memory.driver.vendor() as u64;
        let allocation_id = (allocation.id % (1 << VENDOR_SHIFT)) | (vendor << VENDOR_SHIFT);
        let handle = export(memory.driver, &pass, allocation_id, &allocation)?;
        let allocation = allocation.range;
        Ok(Some(Description { owner: this_process(), allocation_id, allocation, range, handle }))
    }))
}

/// A handle holds nothing, so those of freed memory only wait to be pushed out.
fn export(driver: &dyn Driver, pass: &Pass, id: u64, of: &Allocation) -> Outcome<IpcHandle> {
    static EXPORTS: PerProcess<Mutex<VecDeque<(u64, IpcHandle)>>> = PerProcess::new();
    if let Some(&(_, handle)) = EXPORTS.get().lock().iter().find(|known| known.0 == id) {
        return Ok(handle);
    }
    let (handle, mut exports) = (driver.export(pass, of)?, EXPORTS.get().lock());
    exports.truncate(CACHE_SIZE - 1);
    exports.push_front((id, handle));
    Ok(handle)
}

struct Import {
    driver: &'static dyn Driver,
    context: Context,
    of: Description,
    address: usize,
}

impl Drop for Import {
    fn drop(&mut self) {
        self.driver.close_import(self.context, self.address);
    }
}

/// The most recently used is last. No driver call is made under this lock.
static IMPORTS: PerProcess<Mutex<Vec<Arc<Import>>>> = PerProcess::new();

/// A peer's range at an address of ours, for as long as this lasts.
pub(super) struct Reached {
    pub address: usize,
    _import: Option<Arc<Import>>,
}

/// Makes a peer's memory reachable for a copy to or from `ours`.
pub(super) fn open(ours: &DeviceMemory, scope: &Scope, peer: &Description) -> Option<Reached> {
    or_stream(ours.prepared(scope).and_then(|prepared| {
        if prepared.allocation.managed || !peer.is_of(ours.driver.vendor()) {
            return Ok(None);
        }
        // A process cannot open its own handle, and has no need to.
        if peer.is_own() {
            let (pass, address) = (scope.enter(ours.driver.vendor())?, peer.range.start);
            let is_reached = ours.driver.reaches(&pass, prepared.allocation.context, address);
            return Ok(is_reached.then_some(Reached { address, _import: None }));
        }
        let import = import(ours, scope, peer)?;
        let address = import.address + (peer.range.start - peer.allocation.start);
        Ok(Some(Reached { address, _import: Some(import) }))
    }))
}

fn import(ours: &DeviceMemory, scope: &Scope, peer: &Description) -> Outcome<Arc<Import>> {
    let (driver, context) = (ours.driver, ours.prepared(scope)?.allocation.context);
    let is_same = |old: &Import| {
        (old.of.allocation_id, &old.of.allocation) == (peer.allocation_id, &peer.allocation)
    };
    let displaced =
        |old: &mut Arc<Import>| old.of.overlaps(peer) && (old.context == context || !is_same(old));
    let mut found: Vec<_> = IMPORTS.get().lock().extract_if(.., displaced).collect();
    // The owner has freed the others, and the driver refuses their addresses until they close.
    found.retain(|old| is_same(old));
    let import = match found.pop() {
        Some(import) => import,
        None => {
            let pass = scope.enter(driver.vendor())?;
            let address = driver.import(&pass, context, &peer.handle, peer.allocation.len())?;
            Arc::new(Import { driver, context, of: peer.clone(), address })
        }
    };
    let _evicted = {
        let mut imports = IMPORTS.get().lock();
        imports.push(import.clone());
        (imports.len() > CACHE_SIZE).then(|| imports.remove(0))
    };
    Ok(import)
}

/// Closes what no copy is using, so that peers get back the memory that they have freed.
pub fn forget_imports() {
    let imports = std::mem::take(&mut *IMPORTS.get().lock());
    drop(imports);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn description(allocation: Range<usize>, range: Range<usize>) -> Description {
        Description { owner: 1, allocation_id: 2, allocation, range, handle: [7; _] }
    }

    #[test]
    fn a_description_is_accepted_only_whole_and_inside_its_allocation() {
        let good = description(100..200, 150..200);
        assert_eq!(Description::decode(&good.encode()), Some(good.clone()));
        assert_eq!(Description::decode(&good.encode()[1..]), None);
        for range in [99..150, 150..201] {
            assert_eq!(Description::decode(&Description { range, ..good.clone() }.encode()), None);
        }
    }

    #[test]
    fn the_bytes_on_the_wire_are_fixed() {
        let words = [1, 2, 3, 6, 4, 5].map(|low| [low, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(description(3..6, 4..5).encode()[..], [words.as_flattened(), &[7; 64]].concat());
    }
}
