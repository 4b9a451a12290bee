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

impl<T> Unexpected<T> {
    /// Whether no search can find anything.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.len() == 0
    }

    #[inline(always)]
    pub fn get(&self, id: NodeId) -> &T {
        self.list.node(id).value()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: NodeId) -> &mut T {
        self.list.value_mut(id)
    }

    /// Every message, hidden or not, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &T)> {
        self.list.values()
    }

    #[inline(always)]
    pub fn push(&mut self, label: Label, message: T) -> NodeId {
        self.list.push(label, message)
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<NodeId> {
        let (id, oldest) = self.list.oldest()?;
        if pattern.accepts(oldest.key) { Some(id) } else { self.search(pattern) }
    }

    #[inline(never)]
    fn search(&mut self, pattern: Pattern) -> Option<NodeId> {
        if self.list.len() <= SHORT_LIST {
            return self.list.iter().find(|(_, node)| pattern.accepts(node.key)).map(|(id, _)| id);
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
        index.find(pattern, |id| shape.pattern_for(self.list.fetch(id).key))
    }

    /// Frees the tables, if there is no message at all.
    pub fn release_memory(&mut self) {
        if self.is_empty() && self.list.values().next().is_none() {
            *self = Self::default();
        }
    }

    pub fn is_hidden(&self, id: NodeId) -> bool {
        !self.list.node(id).is_linked()
    }

    /// Keeps a message from further searches.
    #[inline]
    pub fn hide(&mut self, id: NodeId) {
        let node = self.list.node(id);
        if !node.is_linked() {
            return;
        }
        for (shape, index) in
            self.indexes.iter_mut().filter(|(_, index)| node.order < index.covers_up_to)
        {
            index.remove(id, shape.pattern_for(node.key));
        }
        self.list.unlink(id);
    }

    #[inline(always)]
    pub fn remove(&mut self, id: NodeId) -> T {
        self.hide(id);
        self.list.free(id)
    }
}
