//! The process's cache of mapped device memory. A mapping is slow to make, and takes space on the
//! bus that network cards need too. So each is made when first used, shared, and within a budget.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::driver::{Driver, Mapping};
use super::failure::Outcome;
use crate::sys::fork::PerProcess;

/// Memory is mapped in aligned parts of this size, which is also the least that a virtual-memory
/// allocation has.
pub const PART: usize = 2 << 20;
const MOST_BYTES: usize = 64 << 20;
const MOST_PARTS: usize = 128;
/// While the cache is full, most misses are staged: mapping for each would cost far more.
const MISSES_PER_EVICTION: u32 = 64;

struct Entry {
    allocation: u64,
    range: Range<usize>,
    /// A refusal is kept too, so that it is not asked for with each message.
    mapping: Outcome<Arc<dyn Mapping>>,
}

#[derive(Default)]
struct Cache {
    /// The most recently used is last.
    entries: Vec<Entry>,
    misses: u32,
}

static CACHE: PerProcess<Mutex<Cache>> = PerProcess::new();

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

impl Cache {
    fn has_room(&self, len: usize) -> bool {
        let bytes: usize = self.entries.iter().map(|entry| entry.range.len()).sum();
        self.entries.len() < MOST_PARTS && bytes + len <= MOST_BYTES
    }
}

/// The mapping of one part of an allocation. `None` if there is no room, and it is not `needed`.
pub fn get(
    driver: &dyn Driver,
    allocation: u64,
    range: Range<usize>,
    is_needed: bool,
) -> Option<Outcome<Arc<dyn Mapping>>> {
    let mut cache = CACHE.get().lock();
    let serves = |it: &Entry| {
        it.allocation == allocation && it.range.start <= range.start && range.end <= it.range.end
    };
    if let Some(place) = cache.entries.iter().rposition(serves) {
        let entry = cache.entries.remove(place);
        if entry.mapping.is_ok() || !is_needed {
            let mapping = entry.mapping.clone();
            cache.entries.push(entry);
            return Some(mapping);
        }
    }
    // Those were of memory that has been freed.
    cache.entries.retain(|it| it.allocation == allocation || !overlap(&it.range, &range));
    if !is_needed && !cache.has_room(range.len()) {
        cache.misses = (cache.misses + 1) % MISSES_PER_EVICTION;
        if cache.misses != 0 {
            return None;
        }
    }
    while !cache.has_room(range.len()) {
        cache.entries.remove(0);
    }
    let mapping = driver.map(range.clone()).map(Arc::from);
    cache.entries.push(Entry { allocation, range, mapping: mapping.clone() });
    Some(mapping)
}

/// Unmaps the chosen parts, each as soon as no copy is using it.
pub fn forget(is_chosen: impl Fn(u64, &Range<usize>) -> bool) {
    CACHE.get().lock().entries.retain(|it| !is_chosen(it.allocation, &it.range));
}
