//! Messages that are waiting for a receive.

use super::index::Index;
use super::list::{List, NodeId};
use super::{Label, Pattern, SHORT_LIST, Shape};

/// A program with more masks than this in turn pays a pass over the list for each search.
const MOST_INDEXES: usize = 8;

pub struct Unexpected<T> {
    list: List<Label, T>,
    /// One for each shape that has been searched with, the most recently used last.
    indexes: Vec<(Shape, Index)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Vec::new() }
    }
}

impl<T: Copy> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    #[inline]
    pub fn push(&mut self, label: Label, message: T) -> NodeId {
        self.list.push(label, message)
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<T> {
        let (_, oldest) = self.list.oldest()?;
        if pattern.accepts(oldest.key) { Some(oldest.value) } else { self.search(pattern) }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<T> {
        if self.list.len() <= SHORT_LIST {
            return self
                .list
                .iter()
                .find(|(_, node)| pattern.accepts(node.key))
                .map(|(_, node)| node.value);
        }
        let shape = pattern.shape();
        match self.indexes.iter().rposition(|(other, _)| *other == shape) {
            Some(place) => self.indexes[place..].rotate_left(1),
            None => {
                if self.indexes.len() == MOST_INDEXES {
                    self.indexes.remove(0);
                }
                self.indexes.push((shape, Index::default()));
            }
        }
        let (_, index) = self.indexes.last_mut()?;
        let pattern_of = |id| shape.pattern_for(self.list.node(id).key);
        for (id, _) in self.list.since(index.covers_up_to) {
            index.add(id, pattern_of);
        }
        index.covers_up_to = self.list.next_order();
        index.find(pattern, pattern_of).map(|id| self.list.node(id).value)
    }

    #[inline]
    pub fn remove(&mut self, id: NodeId) {
        let node = self.list.node(id);
        for (shape, index) in
            self.indexes.iter_mut().filter(|(_, index)| node.order < index.covers_up_to)
        {
            index.remove(id, shape.pattern_for(node.key));
        }
        self.list.remove(id);
    }
}
