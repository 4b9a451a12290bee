//! A queue whose items are always one slice. On the fast path, `VecDeque`'s wrapping is a cost.
#![forbid(unsafe_code)]

use std::ops::Deref;

/// Places are made ready this many at a time.
const STEP: usize = 64;

pub struct Fifo<T> {
    /// Those outside `head..tail` are spare places.
    items: Vec<T>,
    head: usize,
    tail: usize,
}

/// The spare places at the end of a queue.
pub struct Room<'a, T>(std::slice::IterMut<'a, T>);

impl<T> Room<'_, T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        *self.0.next().expect("the caller has looked for room") = item;
    }
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), head: 0, tail: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    pub fn capacity(&self) -> usize {
        self.items.capacity()
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Whether `push` would allocate nothing.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.tail < self.items.len()
    }

    /// Makes room, if it can. False if memory has run out: it asks for more while a quarter of
    /// its places are still spare, so that the caller has time to stop its producers.
    #[cold]
    pub fn grow(&mut self) -> bool
    where
        T: Default,
    {
        let capacity = self.capacity();
        let is_ample = self.tail < capacity / 4 * 3
            || self.items.try_reserve_exact(STEP.max(2 * capacity) - self.items.len()).is_ok();
        self.items.resize(self.capacity().min(self.tail + STEP), T::default());
        if !self.has_room() {
            self.compact();
        }
        is_ample
    }

    pub fn take_newest(&mut self) -> Option<T> {
        let newest = *self.last()?;
        self.tail -= 1;
        Some(newest)
    }

    /// Gives back the memory of a queue that is empty.
    pub fn shrink(&mut self) {
        self.items.truncate(STEP);
        self.items.shrink_to_fit();
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        let tail = self.tail;
        match self.items.get_mut(tail) {
            Some(place) => *place = item,
            None => self.items.push(item),
        }
        self.tail = tail + 1;
    }

    /// Lets a loop push items, with its place in a register.
    #[inline(always)]
    pub fn with_room<R>(&mut self, fill: impl FnOnce(&mut Room<'_, T>) -> R) -> R {
        let end = self.items.len();
        let mut room = Room(self.items[self.tail..].iter_mut());
        let result = fill(&mut room);
        self.tail = end - room.0.len();
        result
    }

    /// Empties the queue if it has just one item.
    #[inline(always)]
    pub fn take_only(&mut self) -> Option<&T> {
        let only = self.items.get(self.head).filter(|_| self.head + 1 == self.tail)?;
        (self.head, self.tail) = (0, 0);
        Some(only)
    }

    /// Drops the oldest `count` items.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.tail {
            (self.head, self.tail) = (0, 0);
        } else if self.head > 2 * self.len() + 32 {
            self.compact();
        }
    }

    /// The items that were dropped since the last time pay for moving the rest.
    #[cold]
    fn compact(&mut self) {
        self.items.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.len());
    }
}

impl<T> Deref for Fifo<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.items[self.head..self.tail]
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
            assert!(fifo.has_room() || fifo.grow());
            if item % 3 == 0 {
                fifo.with_room(|room| room.push(item))
            } else {
                fifo.push(item)
            }
            fifo.advance(1);
            assert_eq!((fifo[0], fifo.len()), (item - 9, 10));
        }
        assert!(fifo.items.capacity() <= 128);
    }
}
