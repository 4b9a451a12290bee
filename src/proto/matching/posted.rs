//! Receives that are waiting for a message.

use super::index::Index;
use super::list::{List, NodeId};
use super::{Label, Pattern, SHORT_LIST, Shape};
use crate::object::fifo::Fifo;

/// `P` is the plain kind of receive, small and cheap to move, and `T` is any kind.
pub struct Posted<T, P> {
    /// The newest receives, for as long as messages take them in order.
    fresh: Fifo<(Pattern, P)>,
    list: List<Pattern, T>,
    index: Index,
    /// The shapes in the index, each with its number of entries.
    shapes: Vec<(Shape, usize)>,
}

impl<T, P> Default for Posted<T, P> {
    fn default() -> Self {
        Self {
            fresh: Fifo::default(),
            list: List::default(),
            index: Index::default(),
            shapes: Vec::new(),
        }
    }
}

impl<T, P: Copy + Into<T>> Posted<T, P> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.list.len() + self.fresh.len()
    }

    #[inline(always)]
    pub fn push_plain(&mut self, pattern: Pattern, receive: P) {
        self.fresh.push((pattern, receive));
    }

    /// Whether `push_plain` would allocate nothing.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.fresh.has_room()
    }

    #[inline(always)]
    pub fn has_plain(&self) -> bool {
        !self.fresh.is_empty()
    }

    #[inline(always)]
    fn line(&self) -> Line<'_, T, P> {
        Line { older: Some(&self.list).filter(|list| list.len() > 0), rest: &self.fresh }
    }

    /// See `Line::take`.
    #[inline(always)]
    pub fn take_first(&mut self, label: Label, suits: impl FnOnce(&P) -> bool) -> Option<P> {
        let receive = *self.line().take(label, suits)?;
        self.fresh.advance(1);
        Some(receive)
    }

    /// Lets `take` take plain receives from the front of the line.
    #[inline(always)]
    pub fn with_line<R>(&mut self, take: impl FnOnce(&mut Line<'_, T, P>) -> R) -> R {
        let mut line = self.line();
        let result = take(&mut line);
        self.fresh.advance(self.fresh.len() - line.rest.len());
        result
    }

    /// Gives every receive a node.
    #[inline(always)]
    fn settle(&mut self) {
        if self.has_plain() {
            self.move_line_to_list();
        }
    }

    #[inline(never)]
    fn move_line_to_list(&mut self) {
        for &(pattern, receive) in self.fresh.iter() {
            self.list.push(pattern, receive.into());
        }
        self.fresh.advance(self.fresh.len());
    }

    pub fn push(&mut self, pattern: Pattern, receive: T) -> NodeId {
        self.settle();
        self.list.push(pattern, receive)
    }

    #[inline(always)]
    pub fn get(&self, id: NodeId) -> &T {
        self.list.node(id).value()
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        let listed = self.list.iter().map(|(_, node)| &node.key);
        listed.chain(self.fresh.iter().map(|(pattern, _)| pattern))
    }

    /// What `look` makes of each receive, oldest first.
    pub fn map<R>(&self, look: impl Fn(&Pattern, &T) -> R + Copy) -> impl Iterator<Item = R> {
        let older = self.list.iter().map(move |(_, node)| look(&node.key, node.value()));
        older.chain(self.fresh.iter().map(move |(pattern, plain)| look(pattern, &(*plain).into())))
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (NodeId, &Pattern, &T)> {
        self.settle();
        self.list.iter().map(|(id, node)| (id, &node.key, node.value()))
    }

    /// The oldest receive that accepts `label`.
    #[inline(always)]
    pub fn find(&mut self, label: Label) -> Option<NodeId> {
        self.settle();
        let (id, oldest) = self.list.oldest()?;
        if oldest.key.accepts(label) { Some(id) } else { self.search(label) }
    }

    #[inline(never)]
    fn search(&mut self, label: Label) -> Option<NodeId> {
        if self.list.len() <= SHORT_LIST {
            return self.list.iter().find(|(_, node)| node.key.accepts(label)).map(|(id, _)| id);
        }
        let pattern_of = |id| self.list.node(id).key;
        for (id, node) in self.list.since(self.index.covers_up_to) {
            self.index.add(id, pattern_of);
            match self.shapes.iter_mut().find(|(shape, _)| *shape == node.key.shape()) {
                Some((_, count)) => *count += 1,
                None => self.shapes.push((node.key.shape(), 1)),
            }
        }
        self.index.covers_up_to = self.list.next_order();
        let pattern_of = |id| self.list.fetch(id).key;
        let found = self
            .shapes
            .iter()
            .filter_map(|(shape, _)| self.index.find(shape.pattern_for(label), pattern_of));
        found.min_by_key(|&id| self.list.node(id).order)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: NodeId) -> T {
        if self.list.node(id).order < self.index.covers_up_to {
            self.remove_from_index(id);
        }
        self.list.unlink(id);
        self.list.free(id)
    }

    #[inline(never)]
    fn remove_from_index(&mut self, id: NodeId) {
        let pattern = self.list.node(id).key;
        self.index.remove(id, pattern);
        if let Some(place) = self.shapes.iter().position(|(shape, _)| *shape == pattern.shape()) {
            self.shapes[place].1 -= 1;
            if self.shapes[place].1 == 0 {
                self.shapes.swap_remove(place);
            }
        }
    }
}

/// The plain receives that have no node yet.
pub struct Line<'a, T, P> {
    older: Option<&'a List<Pattern, T>>,
    rest: &'a [(Pattern, P)],
}

impl<'a, T, P> Line<'a, T, P> {
    /// Takes the first, if it is the oldest receive that accepts `label`, and it `suits`.
    #[inline(always)]
    pub fn take(&mut self, label: Label, suits: impl FnOnce(&P) -> bool) -> Option<&'a P> {
        let ((pattern, receive), rest) = self.rest.split_first()?;
        if !pattern.accepts(label)
            || !suits(receive)
            || self.older.is_some_and(|older| may_accept(older, label))
        {
            return None;
        }
        self.rest = rest;
        Some(receive)
    }
}

/// Inlined, because a call in the caller's loop would push its values out of the registers.
#[inline(always)]
fn may_accept<T>(list: &List<Pattern, T>, label: Label) -> bool {
    list.len() > SHORT_LIST || list.iter().any(|(_, node)| node.key.accepts(label))
}
