//! The memory that an endpoint gives to unexpected messages, and what it does as that runs out.
//!
//! Past half of it, senders are asked to keep their payloads. Past all of it, a message stays in its
//! link, with all that is behind it, until there is room or a receive for it. Nothing is dropped.

use super::{Envelope, Place, RxQueue, UnexpectedMsg, bounce};
use crate::config::alert::alert;
use crate::limits::PEER_OVERFLOW;
use crate::link::api::{Checked, Header, NoRoom};
use crate::proto::conn::ConnId;
use crate::proto::conn::credit::RECORD_PAYLOAD;
use crate::proto::engine::{Core, Engine, Settings};
use crate::proto::matching::Pattern;
use crate::proto::wire::kind;
use crate::sys::clock::{self, SECOND};
use crate::sys::memory;

/// An unexpected message, with its entries in a list and an index.
const RECORD_SIZE: usize = size_of::<UnexpectedMsg>() + 48;
/// Growth between checks that the process can have more memory.
const STEP: usize = 1 << 20;
/// What is left for the program and the rest of the library, and for each link's own buffer.
const RESERVE: usize = 16 << 20;
const RESERVE_FOR_A_PEER: usize = 96 << 10;
/// How far the limit may be passed to reach the frames that our own operations are waiting for.
const ALLOWANCE_FOR_ANSWERS: usize = 2 * PEER_OVERFLOW;
/// Less than this is not worth giving back to the system.
const WORTH_RETURNING: usize = 16 << 20;
/// A program that needs the memory again in every round keeps it.
const RETURN_PERIOD: u64 = 2 * SECOND;
const MOST_FOR_HEADS: usize = 8 << 20;

#[inline(always)]
pub fn cost_of(bounce_len: usize) -> usize {
    RECORD_SIZE + bounce::size_for(bounce_len)
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Review {
    #[default]
    None,
    /// Memory has come free.
    Room,
    /// Any held message may now have a receive, or stand before an answer.
    Receives,
}

#[derive(Default)]
pub struct Budget {
    used: usize,
    /// The part of it whose senders have gone.
    orphaned: usize,
    /// Between these two, a message comes and goes with no more ado.
    low_mark: usize,
    high_mark: usize,
    /// The process was seen to have this much memory to give.
    available: usize,
    peak: usize,
    /// When all was last given back.
    returned_at: Option<u64>,
    /// Whether either list has a connection.
    is_tight: bool,
    held: Vec<ConnId>,
    rationed: Vec<ConnId>,
    review: Review,
    /// What a peek is looking for among the held messages.
    sought: Option<(Place, Pattern)>,
    has_alerted: bool,
}

impl RxQueue {
    /// Whether a peer is waiting for this endpoint's program to receive.
    #[inline(always)]
    pub fn is_tight(&self) -> bool {
        self.budget.is_tight
    }

    /// Whether a frame of that connection is waiting for room.
    pub fn holds(&self, conn: ConnId) -> bool {
        self.budget.held.contains(&conn)
    }

    pub fn has_work(&self) -> bool {
        self.budget.review != Review::None
    }
}

impl Budget {
    #[cfg(any(test, fuzzing))]
    pub fn is_unused(&self) -> bool {
        self.used == 0 && self.orphaned == 0 && self.held.is_empty()
    }

    /// A connection has ended, and left messages of this cost.
    pub fn note_departure(&mut self, conn: ConnId, cost: usize, settings: &Settings) {
        self.held.retain(|&held| held != conn);
        self.rationed.retain(|&rationed| rationed != conn);
        self.orphaned += cost;
        self.set_marks(settings);
    }

    fn set_marks(&mut self, settings: &Settings) {
        self.is_tight = !self.held.is_empty() || !self.rationed.is_empty();
        self.available = self.available.min(self.used + 2 * STEP);
        self.high_mark = match self.orphaned > settings.orphan_limit {
            true => 0,
            false => self.available.min(settings.unexpected_limit / 2),
        };
        // Letting a held sender go on for one message at a time would cost more than the message.
        let drop = if self.is_tight { (self.used / 8).min(STEP) } else { 4 * STEP };
        let is_last_drop_awaited = self.is_tight || self.peak >= WORTH_RETURNING;
        self.low_mark = self.used.saturating_sub(drop).max(is_last_drop_awaited.into());
    }
}

impl Core {
    /// Charges for a message that is about to be kept.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        conn: ConnId,
        envelope: &Envelope,
        bounce_len: usize,
    ) -> Checked {
        let cost = cost_of(bounce_len);
        if self.rx.budget.used + cost > self.rx.budget.high_mark {
            self.find_room(conn, envelope, bounce_len)?;
        }
        self.rx.budget.used += cost;
        self.conns[conn].rx.cost += cost;
        Ok(())
    }

    /// A head can be asked for again, so it must not take the room of messages that cannot.
    pub(super) fn has_room_for_head(&self, len: usize) -> bool {
        self.rx.budget.used + cost_of(len) <= MOST_FOR_HEADS.min(self.settings.unexpected_limit / 8)
    }

    pub fn awaits_answer(&self, conn: ConnId) -> bool {
        !self.conns[conn].tx.is_at_rest() || self.rndv.uses(conn)
    }

    #[cold]
    fn find_room(&mut self, conn: ConnId, envelope: &Envelope, bounce_len: usize) -> Checked {
        let extra = if self.awaits_answer(conn) { ALLOWANCE_FOR_ANSWERS } else { 0 };
        let (budget, settings) = (&mut self.rx.budget, &self.settings);
        let wanted = budget.used + cost_of(bounce_len);
        // A third stays free for the program and for new peers. The lists grow by doubling.
        let margin = STEP
            + RESERVE
            + budget.used / 2
            + self.conns.len() * RESERVE_FOR_A_PEER
            + self.stats.unexpected() * 2 * RECORD_SIZE;
        let shortage = if budget.orphaned > settings.orphan_limit.saturating_add(extra) {
            Some("FI_ORPHAN_LIMIT")
        } else if wanted > settings.unexpected_limit.saturating_add(extra) {
            Some("FI_UNEXPECTED_LIMIT")
        } else if wanted <= budget.available {
            None
        } else if memory::is_available(wanted - budget.used + margin) {
            budget.available = wanted + STEP;
            None
        } else {
            Some("the memory that this process may have")
        };
        let is_sought = |&mut (place, pattern): &mut (Place, Pattern)| {
            place == envelope.place() && pattern.accepts(envelope.label())
        };
        let shortage =
            shortage.filter(|_| budget.sought.take_if(is_sought).is_none() && budget.used > 0);
        let connection = &mut self.conns[conn];
        if let Some(limit) = shortage {
            budget.held.push(conn);
            if !std::mem::replace(&mut budget.has_alerted, true) {
                let (size, peer) = (budget.used >> 10, self.peers[connection.peer()].address());
                alert(format_args!(
                    "{size} KiB of messages that no receive has matched fill {limit}: \
                     {peer} and other senders wait until some are received"
                ));
            }
        } else if wanted > settings.unexpected_limit / 2
            && bounce_len > RECORD_PAYLOAD
            && !std::mem::replace(&mut connection.rx.is_rationed, true)
        {
            budget.rationed.push(conn);
            self.conns.reply(conn, ration_frame(true));
        }
        budget.peak = budget.peak.max(wanted);
        budget.set_marks(settings);
        shortage.map_or(Ok(()), |_| Err(NoRoom))
    }

    /// For an unexpected message that is no longer kept. `conn` is its sender's, if that is still open.
    #[inline(always)]
    pub(super) fn release(&mut self, conn: Option<ConnId>, bounce_len: usize) {
        let cost = cost_of(bounce_len);
        match conn {
            Some(conn) => self.conns[conn].rx.cost -= cost,
            None => self.rx.budget.orphaned -= cost,
        }
        self.refund(cost);
    }

    /// The endpoint's part of `release`.
    #[inline(always)]
    pub(super) fn refund(&mut self, cost: usize) {
        self.rx.budget.used -= cost;
        if self.rx.budget.used < self.rx.budget.low_mark {
            self.plan_review(Review::Room);
        }
    }

    /// After a receive has been posted, or something has begun to wait for an answer.
    #[inline]
    pub fn offer_to_held(&mut self) {
        if !self.rx.budget.held.is_empty() {
            self.plan_review(Review::Receives);
        }
    }

    #[cold]
    fn plan_review(&mut self, review: Review) {
        self.rx.budget.review = self.rx.budget.review.max(review);
        self.needs_attention = true;
    }

    fn return_memory(&mut self) {
        let budget = &mut self.rx.budget;
        if budget.peak >= WORTH_RETURNING
            && (budget.used == 0 || budget.peak / 4 >= budget.used.max(WORTH_RETURNING))
            && budget.returned_at.is_none_or(|then| clock::coarse() - then > RETURN_PERIOD)
        {
            budget.peak = budget.used;
            budget.returned_at = (budget.used == 0).then(clock::coarse);
            for place in self.rx.places() {
                self.rx.match_queues(place).unexpected.release_memory();
            }
            memory::trim_heap();
        }
    }
}

fn ration_frame(is_rationed: bool) -> Header {
    Header { kind: kind::RATION, tag: is_rationed.into(), ..Header::default() }
}

impl Engine {
    /// Lets senders go on, as far as room or receives allow.
    pub fn review_budget(&mut self) {
        let review = self.core.rx.budget.review;
        if review == Review::None {
            return;
        }
        // One that is refused again goes to the back.
        for _ in 0..self.core.rx.budget.held.len() {
            let held = &mut self.core.rx.budget.held;
            let Some(conn) = (!held.is_empty()).then(|| held.remove(0)) else { break };
            self.transport.resume(self.core.conns[conn].lane(), &mut self.core);
            if review == Review::Room && self.core.rx.budget.held.last() == Some(&conn) {
                break;
            }
        }
        let core = &mut self.core;
        core.rx.budget.review = Review::None;
        if core.rx.budget.used <= core.settings.unexpected_limit / 4 {
            for conn in std::mem::take(&mut core.rx.budget.rationed) {
                core.conns[conn].rx.is_rationed = false;
                core.conns.reply(conn, ration_frame(false));
            }
        }
        core.return_memory();
        core.rx.budget.set_marks(&core.settings);
    }

    /// Takes in a held message that a peek is looking for, although there is no room.
    pub(super) fn seek_held(&mut self, place: Place, pattern: Pattern) {
        if !self.core.rx.budget.held.is_empty() {
            self.core.rx.budget.sought = Some((place, pattern));
            self.core.rx.budget.review = Review::Receives;
            self.review_budget();
            self.core.rx.budget.sought = None;
        }
    }
}
