//! Entries in order of arrival, any of which can be removed at once.
//!
//! It has no `Slab`, which moves each entry through the stack: that cost a fifth of a match.

use crate::sys::cache;

pub type NodeId = u32;
const NONE: NodeId = NodeId::MAX;
/// The order of a node that has been unlinked.
const UNLINKED: u64 = u64::MAX;

#[derive(Clone, Copy)]
struct Links {
    previous: NodeId,
    next: NodeId,
}

const NO_LINKS: Links = Links { previous: NONE, next: NONE };

pub struct Node<K, T> {
    pub key: K,
    /// Rises with every push.
    pub order: u64,
    /// `None` once the node is free.
    value: Option<T>,
}

impl<K, T> Node<K, T> {
    #[inline(always)]
    pub fn value(&self) -> &T {
        self.value.as_ref().expect("the node is in use")
    }

    #[inline(always)]
    pub fn is_linked(&self) -> bool {
        self.order != UNLINKED
    }
}

pub struct List<K, T> {
    nodes: Vec<Node<K, T>>,
    /// By node. Apart from them, so that they fill few cache lines.
    links: Vec<Links>,
    /// The first of the free nodes, which are joined by `next`.
    free: NodeId,
    len: usize,
    head: NodeId,
    tail: NodeId,
    /// The nodes on either side of the last one that left the middle, which still point at it. In
    /// a long list they are a cache miss away, so they are fetched now and mended at the next.
    gap: Links,
    next_order: u64,
}

impl<K, T> Default for List<K, T> {
    fn default() -> Self {
        let (nodes, links) = Default::default();
        Self {
            nodes,
            links,
            free: NONE,
            len: 0,
            head: NONE,
            tail: NONE,
            gap: NO_LINKS,
            next_order: 0,
        }
    }
}

impl<K: Copy, T> List<K, T> {
    /// How many nodes are linked.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn next_order(&self) -> u64 {
        self.next_order
    }

    #[inline(always)]
    pub fn node(&self, id: NodeId) -> &Node<K, T> {
        &self.nodes[id as usize]
    }

    #[inline(always)]
    pub fn value_mut(&mut self, id: NodeId) -> &mut T {
        self.nodes[id as usize].value.as_mut().expect("the node is in use")
    }

    /// `node`, which also starts to fetch all of it, so that its cache misses overlap.
    #[inline(always)]
    pub fn fetch(&self, id: NodeId) -> &Node<K, T> {
        cache::prefetch(&self.links[id as usize]);
        let node = self.node(id);
        cache::prefetch_whole(node);
        node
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
    fn after(&self, id: NodeId) -> NodeId {
        if id == self.gap.previous { self.gap.next } else { self.links[id as usize].next }
    }

    #[inline(always)]
    fn before(&self, id: NodeId) -> NodeId {
        if id == self.gap.next { self.gap.previous } else { self.links[id as usize].previous }
    }

    #[inline(always)]
    pub fn push(&mut self, key: K, value: T) -> NodeId {
        if self.free == NONE {
            self.add_free_node(key);
        }
        let (id, links) = (self.free, Links { previous: self.tail, next: NONE });
        self.free = std::mem::replace(&mut self.links[id as usize], links).next;
        let node = &mut self.nodes[id as usize];
        // Knowing that there is nothing to drop lets the compiler build the value in place.
        assert!(node.value.is_none());
        node.value = Some(value);
        (node.key, node.order) = (key, self.next_order);
        self.next_order += 1;
        self.len += 1;
        match self.links.get_mut(self.tail as usize) {
            Some(last) => last.next = id,
            None => self.head = id,
        }
        self.tail = id;
        id
    }

    #[cold]
    fn add_free_node(&mut self, key: K) {
        self.free = self.nodes.len() as NodeId;
        self.nodes.push(Node { key, order: UNLINKED, value: None });
        self.links.push(NO_LINKS);
    }

    /// Takes a linked node out of the order. It keeps its id until it is freed.
    #[inline(always)]
    pub fn unlink(&mut self, id: NodeId) {
        if self.gap.next != NONE {
            let gap = std::mem::replace(&mut self.gap, NO_LINKS);
            self.join(gap);
        }
        self.len -= 1;
        self.nodes[id as usize].order = UNLINKED;
        let links = self.links[id as usize];
        if links.previous == NONE || links.next == NONE {
            return self.join(links);
        }
        self.gap = links;
        for neighbour in [links.previous, links.next] {
            cache::prefetch_for_writing(&self.links[neighbour as usize]);
        }
    }

    #[inline(always)]
    fn join(&mut self, Links { previous, next }: Links) {
        match self.links.get_mut(previous as usize) {
            Some(links) => links.next = next,
            None => self.head = next,
        }
        match self.links.get_mut(next as usize) {
            Some(links) => links.previous = previous,
            None => self.tail = previous,
        }
    }

    /// After `unlink`.
    #[inline(always)]
    pub fn free(&mut self, id: NodeId) -> T {
        self.links[id as usize].next = std::mem::replace(&mut self.free, id);
        self.nodes[id as usize].value.take().expect("the node is in use")
    }

    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node<K, T>)> {
        self.iter_from(self.head)
    }

    #[inline(always)]
    fn iter_from(&self, mut next: NodeId) -> impl Iterator<Item = (NodeId, &Node<K, T>)> {
        std::iter::from_fn(move || self.entry(next).inspect(|_| next = self.after(next)))
    }

    /// Every value, linked or not, in no order.
    pub fn values(&self) -> impl Iterator<Item = (NodeId, &T)> {
        (0..).zip(&self.nodes).filter_map(|(id, node)| Some((id, node.value.as_ref()?)))
    }

    /// The entries whose order is `order` or later, oldest first, at a cost of their number.
    pub fn since(&self, order: u64) -> impl Iterator<Item = (NodeId, &Node<K, T>)> {
        let (mut first, mut earlier) = (NONE, self.tail);
        while self.entry(earlier).is_some_and(|(_, node)| node.order >= order) {
            (first, earlier) = (earlier, self.before(earlier));
        }
        self.iter_from(first)
    }
}
