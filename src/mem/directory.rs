//! A domain's regions, listed where a local peer can look them up by CMA.
//!
//! It is private memory, so only a process that can read all of ours learns any key from it.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use parking_lot::Mutex;
use slab::Slab;
use zerocopy::{FromBytes, IntoBytes};

use super::Lease;
use super::bounds::offset_in;

const BUCKETS: usize = 256;
/// A peer that claims more in one bucket is not believed.
const LONGEST_BUCKET: u64 = 1 << 16;

/// One piece of host memory that peers may reach with no help.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Entry {
    pub key: u64,
    /// What a peer calls the first byte.
    pub base: u64,
    pub start: u64,
    pub len: u64,
    pub rights: u64,
}

impl Entry {
    /// Where an access starts in the owner's memory, if it is within the bounds and rights.
    pub fn admit(&self, address: u64, len: usize, rights: u64) -> Option<usize> {
        let offset = offset_in(self.base, self.len as usize, address, len)?;
        (self.rights & rights == rights).then(|| (self.start as usize).wrapping_add(offset))
    }
}

/// Where a bucket's entries lie. `version` is odd while they change.
#[derive(Default)]
#[repr(C)]
struct Head {
    version: AtomicU64,
    start: AtomicU64,
    count: AtomicU64,
}

struct State {
    buckets: Vec<Vec<Entry>>,
    visitors: Slab<Arc<dyn Lease>>,
}

pub struct Directory {
    heads: Box<[Head]>,
    state: Mutex<State>,
}

/// While it lasts, a peer is told whenever an entry goes.
pub struct Visitor(Arc<Directory>, usize);

impl Drop for Visitor {
    fn drop(&mut self) {
        // Under the lock, so that a region that closes meanwhile waits too.
        let mut state = self.0.state.lock();
        state.visitors.remove(self.1).revoke();
    }
}

/// Keys may be counts or addresses, so all their bits must matter.
fn bucket_of(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

impl Default for Directory {
    fn default() -> Self {
        let state = State { buckets: vec![Vec::new(); BUCKETS], visitors: Slab::new() };
        Self { heads: (0..BUCKETS).map(|_| Head::default()).collect(), state: Mutex::new(state) }
    }
}

impl Directory {
    /// What `look_up` needs.
    pub fn address(&self) -> usize {
        self.heads.as_ptr().expose_provenance()
    }

    pub fn admit(self: &Arc<Self>, lease: Arc<dyn Lease>) -> Visitor {
        Visitor(self.clone(), self.state.lock().visitors.insert(lease))
    }

    fn change<R>(&self, state: &mut State, key: u64, edit: impl FnOnce(&mut Vec<Entry>) -> R) -> R {
        let (head, entries) = (&self.heads[bucket_of(key)], &mut state.buckets[bucket_of(key)]);
        let version = head.version.load(Relaxed);
        head.version.store(version + 1, Relaxed);
        fence(Release);
        let result = edit(entries);
        head.start.store(entries.as_ptr().expose_provenance() as u64, Relaxed);
        head.count.store(entries.len() as u64, Relaxed);
        head.version.store(version + 2, Release);
        result
    }

    /// With no memory to spare it lists nothing, and the owner serves that region as usual.
    pub fn insert(&self, entry: Entry) {
        self.change(&mut self.state.lock(), entry.key, |entries| {
            if entries.try_reserve(1).is_ok() {
                entries.push(entry);
            }
        });
    }

    /// Returns once no peer is using the entry, nor ever will.
    pub fn remove(&self, key: u64) {
        let mut state = self.state.lock();
        let removed = self.change(&mut state, key, |entries| {
            entries.iter().position(|it| it.key == key).map(|place| entries.swap_remove(place))
        });
        if removed.is_some() {
            // A peer announces itself and then looks. One of us must see the other.
            fence(SeqCst);
            state.visitors.iter().for_each(|(_, visitor)| visitor.revoke());
        }
    }
}

/// Finds a key in another process's directory. `read` copies from that process.
pub fn look_up(
    directory: usize,
    key: u64,
    mut read: impl FnMut(usize, &mut [u8]) -> Option<()>,
) -> Option<Entry> {
    let head = directory.wrapping_add(bucket_of(key) * size_of::<Head>());
    let (mut before, mut after) = ([0u64; 3], [0u64; 3]);
    read(head, before.as_mut_bytes())?;
    let [version, start, count] = before;
    if version % 2 != 0 || !(1..=LONGEST_BUCKET).contains(&count) {
        return None;
    }
    let mut entries = vec![Entry::default(); count as usize];
    read(start as usize, entries.as_mut_bytes())?;
    read(head, after.as_mut_bytes())?;
    entries.into_iter().find(|entry| entry.key == key && before == after)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::span::{self, LocalMut, Span};

    fn entry(key: u64) -> Entry {
        Entry { key, base: 100, start: 5000, len: 10, rights: 1 }
    }

    fn read(start: usize, to: &mut [u8]) -> Option<()> {
        let from = Span { start, len: to.len() };
        span::read_process(std::process::id() as i32, &[from], &LocalMut::of(to)).ok()
    }

    #[test]
    fn a_peer_finds_exactly_the_listed_keys() {
        let directory = Directory::default();
        (0..3000).for_each(|key| directory.insert(entry(key << 12)));
        (0..3000).step_by(3).for_each(|key| directory.remove(key << 12));
        for key in 0..3000 {
            let found = look_up(directory.address(), key << 12, read);
            assert_eq!(found, (key % 3 != 0).then(|| entry(key << 12)));
        }
    }

    #[test]
    fn an_entry_that_goes_during_the_search_is_not_found() {
        let (directory, mut reads) = (Directory::default(), 0);
        directory.insert(entry(7));
        let found = look_up(directory.address(), 7, |start, to| {
            reads += 1;
            (reads == 3).then(|| directory.remove(7));
            read(start, to)
        });
        assert_eq!(found, None);
    }

    #[test]
    fn an_access_keeps_to_the_bounds_and_rights() {
        let admit = |address, len, rights| entry(0).admit(address, len, rights);
        assert_eq!([admit(100, 10, 1), admit(109, 1, 1)], [Some(5000), Some(5009)]);
        for refused in [admit(99, 1, 1), admit(101, 10, 1), admit(111, 0, 1), admit(100, 1, 2)] {
            assert_eq!(refused, None);
        }
    }
}
