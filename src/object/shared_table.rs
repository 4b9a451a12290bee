//! The table of a named address vector, which the processes of one host hold only once.
//!
//! It has room for every address from the start, but only pages that are used take memory. Stores
//! are ordered so that a process killed half-way through a change leaves at worst a wasted index.

use std::iter::successors;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use sha2::{Digest, Sha256};

use super::domain::Domain;
use super::named_memory::NamedMemory;
use crate::abi::FI_ADDR_NOTAVAIL;
use crate::address::{Address, AddressBytes};
use crate::error::{Error, Result};
use crate::limits::{ADDRESS_SIZE, SHARED_ADDRESSES};
use crate::sys::robust_mutex::{MutexPlace, RobustGuard, RobustMutex};
use crate::sys::shared::Plain;

/// Part of the name, so that libraries with different layouts never meet.
const LAYOUT_VERSION: u32 = 1;
const BUCKETS: usize = 1 << 16;
/// Holds any address but a long name that a program chose.
const HEAD_SIZE: usize = 31;

/// One more than an index, so that zeroed memory is an empty list.
type Link = AtomicU32;

#[repr(C)]
struct Slot {
    /// Insertions not yet removed. Zero means that the index is free.
    uses: AtomicU32,
    next_in_bucket: Link,
    len: AtomicU8,
    head: [AtomicU8; HEAD_SIZE],
}

#[repr(C)]
struct Memory {
    lock: MutexPlace,
    generation: AtomicU64,
    /// No index below this one is free.
    lowest_free: AtomicU32,
    buckets: [Link; BUCKETS],
    /// Each index's `fi_addr_t`. Programs expect such an array at `map_addr`.
    fi_addrs: [AtomicU64; SHARED_ADDRESSES],
    slots: [Slot; SHARED_ADDRESSES],
    tails: [[AtomicU8; ADDRESS_SIZE - HEAD_SIZE]; SHARED_ADDRESSES],
}

// SAFETY: every field is an atomic or a `MutexPlace`, and any bytes are valid for them.
unsafe impl Plain for Memory {}

impl Memory {
    fn slot(&self, index: u32) -> Option<&Slot> {
        self.slots.get(index as usize).filter(|slot| slot.uses.load(Relaxed) > 0)
    }

    fn cells(&self, index: u32) -> impl Iterator<Item = &AtomicU8> {
        self.slots[index as usize].head.iter().chain(&self.tails[index as usize])
    }

    fn bytes(&self, index: u32) -> Option<AddressBytes> {
        let len = self.slot(index)?.len.load(Relaxed).into();
        Some(self.cells(index).take(len).map(|cell| cell.load(Relaxed)).collect())
    }

    fn bucket(&self, bytes: &[u8]) -> &Link {
        // FNV-1a, because every process must compute the same hash.
        let step = |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        &self.buckets[bytes.iter().fold(0x811c_9dc5, step) as usize % BUCKETS]
    }

    /// The index that holds `bytes`, and the link that leads to it.
    fn find(&self, bytes: &[u8]) -> Option<(u32, &Link)> {
        let follow = |link| Some((Link::load(link, Relaxed).checked_sub(1)?, link));
        let next = |&(index, _): &(u32, _)| follow(&self.slots.get(index as usize)?.next_in_bucket);
        let mut chain = successors(follow(self.bucket(bytes)), next).take(SHARED_ADDRESSES);
        chain.find(|&(index, _)| self.bytes(index).is_some_and(|held| held == *bytes))
    }
}

pub struct SharedTable(NamedMemory<Memory>);

// SAFETY: `Memory` is made to be used by many threads at once.
unsafe impl Sync for SharedTable {}

impl SharedTable {
    /// Fails with `FI_ENOENT` if there is no such table and it may not be created.
    pub fn open(domain: &Domain, name: &str, may_create: bool) -> Result<Self> {
        // SAFETY: the call has no precondition.
        let user = unsafe { libc::geteuid() };
        let identity = (LAYOUT_VERSION, user, domain.provider().name(), domain.name(), name);
        let digest = Sha256::digest(format!("{identity:?}"));
        let family = (libc::AF_UNIX as u16).to_ne_bytes();
        let address = [&family[..], format!("\0weft-av-{digest:x}").as_bytes()].concat();
        // SAFETY: `NamedMemory` prepares new memory before it gives it a name.
        let prepare: fn(&Memory) -> Result<()> = |memory| unsafe { memory.lock.prepare() };
        NamedMemory::open(&address, may_create.then_some(prepare)).map(Self)
    }

    fn lock(&self) -> Result<RobustGuard<'_>> {
        // SAFETY: its maker prepared it, and only this user's processes, running this code, share it.
        unsafe { RobustMutex::at(&self.0.lock) }.lock()
    }

    #[inline(always)]
    pub fn generation(&self) -> u64 {
        self.0.generation.load(Acquire)
    }

    pub fn fi_addrs(&self) -> &[AtomicU64] {
        &self.0.fi_addrs
    }

    pub fn get(&self, index: u32) -> Option<Address> {
        let _locked = self.lock().ok()?;
        Address::from_bytes(&self.0.bytes(index)?).ok()
    }

    pub fn find(&self, address: &Address) -> Option<u32> {
        let _locked = self.lock().ok()?;
        self.0.find(&address.to_bytes()).map(|(index, _)| index)
    }

    /// As `AddressTable::insert`.
    pub fn insert(&self, address: &Address) -> Result<u32> {
        let (memory, bytes) = (&*self.0, address.to_bytes());
        let _locked = self.lock()?;
        if let Some((index, _)) = memory.find(&bytes) {
            let uses = &memory.slots[index as usize].uses;
            uses.store(uses.load(Relaxed).checked_add(1).ok_or(Error::NOSPC)?, Relaxed);
            return Ok(index);
        }
        let mut candidates = memory.lowest_free.load(Relaxed)..SHARED_ADDRESSES as u32;
        let index = candidates.find(|&index| memory.slot(index).is_none()).ok_or(Error::NOSPC)?;
        let (slot, bucket) = (&memory.slots[index as usize], memory.bucket(&bytes));
        bytes.iter().zip(memory.cells(index)).for_each(|(&byte, cell)| cell.store(byte, Relaxed));
        slot.len.store(bytes.len() as u8, Relaxed);
        slot.next_in_bucket.store(bucket.load(Relaxed), Relaxed);
        slot.uses.store(1, Release);
        bucket.store(index + 1, Release);
        memory.lowest_free.store(index + 1, Release);
        memory.fi_addrs[index as usize].store(index.into(), Release);
        memory.generation.fetch_add(1, Release);
        Ok(index)
    }

    /// As `AddressTable::remove`.
    pub fn remove(&self, index: u32) -> Result<bool> {
        let memory = &*self.0;
        let _locked = self.lock()?;
        let (slot, bytes) = memory.slot(index).zip(memory.bytes(index)).ok_or(Error::INVAL)?;
        let uses = slot.uses.load(Relaxed) - 1;
        if uses == 0 {
            if let Some((_, link)) = memory.find(&bytes).filter(|&(found, _)| found == index) {
                link.store(slot.next_in_bucket.load(Relaxed), Relaxed);
            }
            memory.lowest_free.fetch_min(index, Release);
            memory.fi_addrs[index as usize].store(FI_ADDR_NOTAVAIL, Release);
        }
        slot.uses.store(uses, Release);
        memory.generation.fetch_add(1, Release);
        Ok(uses == 0)
    }
}
