//! The buffers of one receive queue: the shared one, or a pair's own on a card that has none.
#![forbid(unsafe_code)]

use std::ops::Range;

use super::card::Card;
use super::slots::{Posted, Slot, Slots};
use crate::error::Result;
use crate::mem::Sge;

pub struct Receives {
    slots: Slots,
    /// By the place that their requests name. `None` while a frame is read from it.
    posted: Vec<Option<Posted>>,
}

impl Receives {
    pub fn new(slot_size: usize) -> Self {
        Self { slots: Slots::new(slot_size), posted: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    /// Returns the places of the new buffers, which are yet to be given to the card.
    pub fn grow(&mut self, card: &dyn Card, count: usize) -> Result<Range<usize>> {
        let first = self.len();
        self.posted.extend(self.slots.grow(card, count)?.into_iter().map(|it| Some(it.post())));
        Ok(first..self.len())
    }

    pub fn buffer(&self, place: usize) -> Sge {
        self.posted[place].as_ref().expect("no frame is being read").piece()
    }

    /// The slot of a receive that has completed.
    pub fn take(&mut self, place: usize) -> Slot {
        self.posted[place].take().expect("a receive completes once").take_back()
    }

    pub fn put_back(&mut self, place: usize, slot: Slot) -> Sge {
        self.posted[place].insert(slot.post()).piece()
    }
}
