//! A queue whose items are always one slice. On the fast path, `VecDeque`'s wrapping is a cost.
#![forbid(unsafe_code)]

use std::ops::Deref;

pub struct Fifo<T> {
    items: Vec<T>,
    /// Items before this have been taken.
    head: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), head: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.items.len() - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    /// Whether `push` would allocate nothing.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.items.len() != self.items.capacity()
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        self.items.push(item);
    }

    /// Drops the oldest `count` items.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.items.len() {
            self.items.clear();
            self.head = 0;
        } else if self.head > 2 * self.len() + 32 {
            self.compact();
        }
    }

    /// The items that were dropped since the last time pay for moving the rest.
    #[cold]
    fn compact(&mut self) {
        self.items.drain(..std::mem::take(&mut self.head));
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.items[self.head..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_never_empties_keeps_its_order_and_does_not_grow() {
        let mut fifo = Fifo::default();
        (0..10).for_each(|item| fifo.push(item));
        for item in 10..10_000 {
            fifo.push(item);
            fifo.advance(1);
            assert_eq!((fifo[0], fifo.len()), (item - 9, 10));
        }
        assert!(fifo.items.capacity() <= 128);
    }
}
