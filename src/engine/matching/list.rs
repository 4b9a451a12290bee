//! Entries in order of arrival, any of which can be removed at once.

use slab::Slab;

pub type NodeId = u32;
const NONE: NodeId = NodeId::MAX;

pub struct Node<K, T> {
    pub key: K,
    /// Rises with every push.
    pub order: u64,
    previous: NodeId,
    next: NodeId,
    pub value: T,
}

pub struct List<K, T> {
    nodes: Slab<Node<K, T>>,
    head: NodeId,
    tail: NodeId,
    next_order: u64,
}

impl<K, T> Default for List<K, T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), head: NONE, tail: NONE, next_order: 0 }
    }
}

impl<K, T> List<K, T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn next_order(&self) -> u64 {
        self.next_order
    }

    #[inline(always)]
    pub fn node(&self, id: NodeId) -> &Node<K, T> {
        &self.nodes[id as usize]
    }

    #[inline(always)]
    pub fn oldest(&self) -> Option<(NodeId, &Node<K, T>)> {
        self.entry(self.head)
    }

    #[inline(always)]
    fn entry(&self, id: NodeId) -> Option<(NodeId, &Node<K, T>)> {
        Some((id, self.nodes.get(id as usize)?))
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, value: T) -> NodeId {
        let id = self.nodes.vacant_key() as NodeId;
        self.nodes.insert(Node {
            key,
            order: self.next_order,
            previous: self.tail,
            next: NONE,
            value,
        });
        self.next_order += 1;
        match self.nodes.get_mut(self.tail as usize) {
            Some(last) => last.next = id,
            None => self.head = id,
        }
        self.tail = id;
        id
    }

    #[inline(always)]
    pub fn remove(&mut self, id: NodeId) -> T {
        let Node { previous, next, value, .. } = self.nodes.remove(id as usize);
        match self.nodes.get_mut(previous as usize) {
            Some(node) => node.next = next,
            None => self.head = next,
        }
        match self.nodes.get_mut(next as usize) {
            Some(node) => node.previous = previous,
            None => self.tail = previous,
        }
        value
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node<K, T>)> {
        std::iter::successors(self.oldest(), |(_, node)| self.entry(node.next))
    }

    /// The entries whose order is `order` or later, oldest first, at a cost of their number.
    pub fn since(&self, order: u64) -> impl Iterator<Item = (NodeId, &Node<K, T>)> {
        let backwards =
            std::iter::successors(self.entry(self.tail), |(_, node)| self.entry(node.previous));
        let first = backwards.take_while(|(_, node)| node.order >= order).last();
        std::iter::successors(first, |(_, node)| self.entry(node.next))
    }
}
