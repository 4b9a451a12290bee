//! What an endpoint's lanes share: the card, its buffers, and room in its completion queue.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::card::{self, Card, Port, Sizes};
use super::receives::Receives;
use super::shares::{FOR_ONE_LANE, POOL, Shares};
use super::slots::{SLOT_SIZE, Slot, Slots, WIDE_SLOT_SIZE};
use super::{Outcome, shortage};
use crate::error::{Error, Result};
use crate::link::api::LaneError;
use crate::mem::{Protection, Serial, kept};
use crate::sys::rlimit;

const WANTED: Sizes = Sizes {
    receives: 4096,
    receives_per_pair: 66,
    receiving_pairs: 2048,
    work_per_pair: 128,
    work: 8192,
    reads: 16,
    piece: usize::MAX,
    registrations: 8192,
};
const FOR_ONE_PEER: Sizes = Sizes { receives: 128, receiving_pairs: 8, work: 512, ..WANTED };
/// For a transfer that cards share, or that the closing of a region may have to wait for.
pub const SHORT_PIECE: usize = 1 << 20;
const FEWEST_RECEIVES: usize = 16;
const FEWEST_PER_PAIR: usize = 8;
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

fn no_buffers(error: Error) -> LaneError {
    shortage("cannot register buffers", error)
}

pub struct Queues {
    pub card: Box<dyn Card>,
    pub protection: Arc<dyn Protection>,
    pub sizes: Sizes,
    pub shares: Shares,
    send_slots: Slots,
    /// Those of the shared queue.
    pub receives: Receives,
    /// The pairs that have their own, and so need room in the completion queue.
    pub receiving_pairs: usize,
    pub free_slots: Vec<Slot>,
    /// Requests that are not known to have ended. Any of them may yet need a completion entry.
    pub work: usize,
    /// After a failure, no block is tried for until the next tick.
    pub may_grow: bool,
}

impl Queues {
    pub fn new(port: &Port, domain: Serial, has_one_peer: bool, slot_size: usize) -> Outcome<Self> {
        let wanted = if has_one_peer { FOR_ONE_PEER } else { WANTED };
        let share = share_of_locked_memory(slot_size);
        let receives_per_pair = (share / 8).clamp(FEWEST_PER_PAIR, wanted.receives_per_pair);
        let sizes = Sizes {
            receives: share.clamp(FEWEST_RECEIVES, wanted.receives),
            receives_per_pair,
            // No more could be given buffers.
            receiving_pairs: (8 * share / receives_per_pair).clamp(1, wanted.receiving_pairs),
            ..wanted
        };
        Self::on(card::open(port, domain, sizes)?, has_one_peer, slot_size)
    }

    pub fn on(card: Box<dyn Card>, has_one_peer: bool, slot_size: usize) -> Outcome<Self> {
        let (sizes, mut send_slots) = (card.sizes(), Slots::new(slot_size));
        let free_slots = kept::make_room(|| send_slots.grow(&*card, SLOTS_PER_BLOCK));
        let mut queues = Self {
            protection: card.protection(),
            card,
            sizes,
            shares: Shares::new(sizes.receives, has_one_peer)
                .with_own_queues(sizes.receives_per_pair),
            send_slots,
            receives: Receives::new(slot_size),
            receiving_pairs: 0,
            free_slots: free_slots.map_err(no_buffers)?,
            work: 0,
            may_grow: true,
        };
        if queues.has_shared_queue() {
            let count = sizes.receives.min(FOR_ONE_LANE);
            kept::make_room(|| queues.add_receives(count)).map_err(no_buffers)?;
        }
        queues.card.arm();
        Ok(queues)
    }

    pub fn has_shared_queue(&self) -> bool {
        self.sizes.receives > 0
    }

    fn add_receives(&mut self, count: usize) -> Result<()> {
        let mut places = self.receives.grow(&*self.card, count)?;
        places.try_for_each(|it| self.card.post_receive(it as u64, self.receives.buffer(it)))
    }

    /// The buffers of a new pair, if it needs its own. `Sender::destroy` gives their room back.
    pub fn receives_for_pair(&mut self) -> Outcome<Option<Receives>> {
        if self.has_shared_queue() {
            return Ok(None);
        }
        let mut own = Receives::new(self.send_slots.size);
        kept::make_room(|| own.grow(&*self.card, self.sizes.receives_per_pair))
            .map_err(no_buffers)?;
        if self.receiving_pairs == self.sizes.receiving_pairs {
            let most = self.receiving_pairs;
            let cause =
                format!("with no shared receive queue, the device serves only {most} peers");
            return Err(LaneError::new(Error::NOMEM, cause));
        }
        self.receiving_pairs += 1;
        Ok(Some(own))
    }

    /// Posts buffers for all that has been promised. Where it cannot, peers' cards may have to try again.
    pub fn back_shares(&mut self) {
        let count = self.receives.len();
        let lacking =
            self.shares.promised().saturating_sub(count).next_multiple_of(SLOTS_PER_BLOCK);
        let more = lacking.min(self.shares.capacity - count);
        if more > 0 && self.add_receives(more).is_err() {
            self.shares.capacity = self.receives.len();
        }
    }

    /// For a lane that comes from another card.
    pub fn take_over_share(&mut self, window: usize) {
        self.shares.promise(window);
        self.back_shares();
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
