//! A domain's registered device memory, by address. Under a ban it is all that is known of a bare
//! pointer.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::memory::DeviceMemory;

#[derive(Default)]
struct Table {
    /// By start, and then by age.
    entries: BTreeMap<(usize, u64), (usize, Weak<DeviceMemory>)>,
    added: u64,
    /// It bounds how far below an address its region can start.
    longest: usize,
}

#[derive(Default)]
pub struct Registry {
    table: Mutex<Table>,
    /// The domain or one of its endpoints has banned driver calls, now or earlier.
    has_met_ban: AtomicBool,
}

/// Takes its memory off the registry when it is dropped.
pub struct Listing(Arc<Registry>, (usize, u64));

impl Drop for Listing {
    fn drop(&mut self) {
        self.0.table.lock().entries.remove(&self.1);
    }
}

impl Registry {
    pub fn add(self: &Arc<Self>, memory: &Arc<DeviceMemory>) -> Listing {
        let mut table = self.table.lock();
        table.added += 1;
        table.longest = table.longest.max(memory.range.len());
        let key = (memory.range.start, table.added);
        table.entries.insert(key, (memory.range.end, Arc::downgrade(memory)));
        Listing(self.clone(), key)
    }

    /// The region that holds a range, or else one that holds its start.
    pub fn find(&self, range: &Range<usize>) -> Option<Arc<DeviceMemory>> {
        let table = self.table.lock();
        let starts = (range.start.saturating_sub(table.longest), 0)..=(range.start, u64::MAX);
        let reaching = |end: usize| {
            let below = table.entries.range(starts.clone()).rev().map(|(_, entry)| entry);
            below.filter(|entry| entry.0 >= end).find_map(|entry| entry.1.upgrade())
        };
        reaching(range.end).or_else(|| reaching(range.start.saturating_add(1)))
    }

    /// Gives what is registered. Whatever is added later sees `has_met_ban`.
    pub fn meet_ban(&self) -> Vec<Arc<DeviceMemory>> {
        self.has_met_ban.store(true, SeqCst);
        self.table.lock().entries.values().filter_map(|entry| entry.1.upgrade()).collect()
    }

    pub fn has_met_ban(&self) -> bool {
        self.has_met_ban.load(SeqCst)
    }
}
