//! Finds the oldest entry of a list that has a given pattern.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::Pattern;
use super::list::NodeId;
use crate::sys::cache;

/// An entry's neighbours in the circle of entries with its pattern.
#[derive(Clone, Copy, Default)]
struct Neighbours {
    older: NodeId,
    newer: NodeId,
}

/// Patterns are not stored twice: each method is given the means to get an entry's pattern.
#[derive(Default)]
pub struct Index {
    oldest: HashTable<NodeId>,
    circles: Vec<Neighbours>,
    hasher: RandomState,
    /// Entries of this order or later are not in the index yet.
    pub covers_up_to: u64,
}

impl Index {
    pub fn find(&self, pattern: Pattern, pattern_of: impl Fn(NodeId) -> Pattern) -> Option<NodeId> {
        let is_wanted = |&id: &NodeId| {
            // For `remove`, which nearly always follows.
            cache::prefetch(&self.circles[id as usize]);
            pattern_of(id) == pattern
        };
        self.oldest.find(self.hasher.hash_one(pattern), is_wanted).copied()
    }

    /// Entries must be added oldest first.
    pub fn add(&mut self, id: NodeId, pattern_of: impl Fn(NodeId) -> Pattern) {
        if id as usize >= self.circles.len() {
            self.circles.resize(id as usize + 1, Neighbours::default());
        }
        let (pattern, hasher) = (pattern_of(id), &self.hasher);
        let is_same = |&other: &NodeId| pattern_of(other) == pattern;
        match self
            .oldest
            .entry(hasher.hash_one(pattern), is_same, |&id| hasher.hash_one(pattern_of(id)))
        {
            Entry::Vacant(place) => {
                place.insert(id);
                self.circles[id as usize] = Neighbours { older: id, newer: id };
            }
            Entry::Occupied(place) => {
                let oldest = *place.get();
                let newest = std::mem::replace(&mut self.circles[oldest as usize].older, id);
                self.circles[newest as usize].newer = id;
                self.circles[id as usize] = Neighbours { older: newest, newer: oldest };
            }
        }
    }

    pub fn remove(&mut self, id: NodeId, pattern: Pattern) {
        let Neighbours { older, newer } = self.circles[id as usize];
        self.circles[older as usize].newer = newer;
        self.circles[newer as usize].older = older;
        if let Ok(mut place) =
            self.oldest.find_entry(self.hasher.hash_one(pattern), |&oldest| oldest == id)
        {
            if newer == id {
                place.remove();
            } else {
                *place.get_mut() = newer;
            }
        }
    }
}
