//! What an endpoint's lanes share: the card, its buffers, and room in its completion queue.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::card::{self, Card, Port, Sizes};
use super::shares::{FOR_ONE_LANE, POOL, Shares};
use super::slots::{Posted, SLOT_SIZE, Slot, Slots, WIDE_SLOT_SIZE};
use super::{Outcome, shortage};
use crate::error::Result;
use crate::mem::{Protection, Serial, kept};
use crate::sys::rlimit;

const WANTED: Sizes = Sizes {
    receives: 4096,
    work_per_pair: 128,
    work: 8192,
    reads: 16,
    piece: usize::MAX,
    registrations: 8192,
};
const FOR_ONE_PEER: Sizes = Sizes { receives: 128, work: 512, ..WANTED };
/// For a transfer that cards share, or that the closing of a region may have to wait for.
pub const SHORT_PIECE: usize = 1 << 20;
const FEWEST_RECEIVES: usize = 16;
const SLOTS_PER_BLOCK: usize = 32;

/// The slots that receiving may lock, and sending too. Most of a low limit is left for transfers
/// and for the process's other endpoints.
fn share_of_locked_memory(slot_size: usize) -> usize {
    rlimit::locked_memory() / 8 / slot_size
}

/// Under a low limit, more slots are worth more than wider ones. A process may have many connected endpoints.
pub fn slot_size_for(has_one_peer: bool) -> usize {
    let is_wide = !has_one_peer && share_of_locked_memory(WIDE_SLOT_SIZE) >= POOL;
    if is_wide { WIDE_SLOT_SIZE } else { SLOT_SIZE }
}

pub struct Queues {
    pub card: Box<dyn Card>,
    pub protection: Arc<dyn Protection>,
    pub sizes: Sizes,
    pub shares: Shares,
    receive_slots: Slots,
    send_slots: Slots,
    /// By the id of their requests. `None` while a frame is read from it.
    receives: Vec<Option<Posted>>,
    pub free_slots: Vec<Slot>,
    /// Requests that are not known to have ended. Any of them may yet need a completion entry.
    pub work: usize,
    /// After a failure, no block is tried for until the next tick.
    pub may_grow: bool,
}

impl Queues {
    pub fn new(port: &Port, domain: Serial, has_one_peer: bool, slot_size: usize) -> Outcome<Self> {
        let wanted = if has_one_peer { FOR_ONE_PEER } else { WANTED };
        let receives = share_of_locked_memory(slot_size).clamp(FEWEST_RECEIVES, wanted.receives);
        Self::on(card::open(port, domain, Sizes { receives, ..wanted })?, has_one_peer, slot_size)
    }

    pub fn on(card: Box<dyn Card>, has_one_peer: bool, slot_size: usize) -> Outcome<Self> {
        let sizes = card.sizes();
        let (mut receive_slots, mut send_slots) = (Slots::new(slot_size), Slots::new(slot_size));
        let no_buffers = |error| shortage("cannot register buffers", error);
        let grow = |slots: &mut Slots, count| kept::make_room(|| slots.grow(&*card, count));
        let receives =
            grow(&mut receive_slots, sizes.receives.min(FOR_ONE_LANE)).map_err(no_buffers)?;
        let free_slots = grow(&mut send_slots, SLOTS_PER_BLOCK).map_err(no_buffers)?;
        let mut queues = Self {
            protection: card.protection(),
            card,
            sizes,
            shares: Shares::new(sizes.receives, has_one_peer),
            receive_slots,
            send_slots,
            receives: Vec::new(),
            free_slots,
            work: 0,
            may_grow: true,
        };
        queues.add_receives(receives).map_err(no_buffers)?;
        queues.card.arm();
        Ok(queues)
    }

    fn add_receives(&mut self, slots: Vec<Slot>) -> Result<()> {
        slots.into_iter().try_for_each(|slot| {
            self.receives.push(None);
            self.post_receive(self.receives.len() as u64 - 1, slot)
        })
    }

    /// Posts buffers for all that has been promised. Where it cannot, peers' cards may have to try again.
    pub fn back_shares(&mut self) {
        let count = self.receives.len();
        let lacking =
            self.shares.promised().saturating_sub(count).next_multiple_of(SLOTS_PER_BLOCK);
        let more = lacking.min(self.shares.capacity - count);
        if more > 0
            && self
                .receive_slots
                .grow(&*self.card, more)
                .and_then(|it| self.add_receives(it))
                .is_err()
        {
            self.shares.capacity = self.receives.len();
        }
    }

    /// For a lane that comes from another card.
    pub fn take_over_share(&mut self, window: usize) {
        self.shares.promise(window);
        self.back_shares();
    }

    pub fn post_receive(&mut self, id: u64, slot: Slot) -> Result<()> {
        let posted = self.receives[id as usize].insert(slot.post());
        self.card.post_receive(id, posted.piece())
    }

    /// The slot of a receive that has completed.
    pub fn take_receive(&mut self, id: u64) -> Slot {
        self.receives[id as usize].take().expect("a receive completes once").take_back()
    }

    /// Whether a lane that has `held` requests unfinished may post another. It never gets more
    /// than it leaves, so that peers which take nothing cannot starve the rest.
    pub fn has_room(&self, held: usize) -> bool {
        held < self.sizes.work_per_pair && held < self.sizes.work - self.work
    }

    /// Unsignalled requests hold their room until more is sent, so they get only half of it.
    pub fn is_crowded(&self) -> bool {
        self.work >= self.sizes.work / 2
    }

    /// A slot for a lane that has `held`, by the same rule.
    pub fn take_slot(&mut self, held: usize) -> Option<Slot> {
        if self.free_slots.len() <= held && self.may_grow {
            let fits = self.send_slots.count + SLOTS_PER_BLOCK
                <= share_of_locked_memory(self.send_slots.size);
            match fits.then(|| self.send_slots.grow(&*self.card, SLOTS_PER_BLOCK)) {
                Some(Ok(slots)) => self.free_slots.extend(slots),
                _ => self.may_grow = false,
            }
        }
        if self.free_slots.len() > held { self.free_slots.pop() } else { None }
    }
}
