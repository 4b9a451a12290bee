//! Which kind of store carries a long payload to a peer.
//!
//! They differ up to threefold, and the order depends on the processor and on whether the two cores
//! share a cache. A virtual machine cannot see that, and the scheduler may change it, so the kind in
//! use is timed against another now and then.
#![forbid(unsafe_code)]

use crate::error::Result;
use crate::link::api::Source;
use crate::sys::clock;
use crate::sys::copier::{self, Copier};

/// Below this, the usual kind is as good at any distance.
const CHOSEN_FROM: usize = 3 << 10;
const COPIES_PER_TRIAL: u8 = 128;

pub struct Stores {
    chosen: Copier,
    /// They take turns at a trial.
    rivals: [Copier; 2],
    /// The first rival has won the last trial.
    is_in_doubt: bool,
    until_trial: u8,
}

impl Default for Stores {
    fn default() -> Self {
        Self::starting_with(Copier::usual())
    }
}

impl Stores {
    fn starting_with(chosen: Copier) -> Self {
        let rivals = [Copier::Bypassing, Copier::Vectors];
        let rivals = rivals.map(|rival| if rival == chosen { Copier::String } else { rival });
        Self { chosen, rivals, is_in_doubt: false, until_trial: 0 }
    }

    pub fn fill(&mut self, to: &mut [u8], source: &impl Source, offset: usize) -> Result<()> {
        match source.host_bytes(offset, to.len()) {
            Some(from) => self.copy(to, from),
            None => source.read_at(offset, to)?,
        }
        Ok(())
    }

    #[inline(always)]
    pub fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        if from.len() < CHOSEN_FROM {
            copier::copy(to, from.into())
        } else {
            self.copy_long(to, from)
        }
    }

    #[inline(never)]
    fn copy_long(&mut self, to: &mut [u8], from: &[u8]) {
        if !Copier::has_choice() {
            return copier::copy(to, from.into());
        }
        if self.until_trial == 0 {
            return self.hold_trial(to, from);
        }
        self.until_trial -= 1;
        self.chosen.copy(to, from.into());
    }

    #[cold]
    fn hold_trial(&mut self, to: &mut [u8], from: &[u8]) {
        let half = (from.len() / 2).next_multiple_of(64);
        let (to, from) = (to.split_at_mut(half), from.split_at(half));
        let start = clock::after_stores();
        self.rivals[0].copy(to.0, from.0.into());
        let middle = clock::after_stores();
        self.chosen.copy(to.1, from.1.into());
        self.judge(clock::after_stores().wrapping_sub(middle), middle.wrapping_sub(start));
    }

    /// One trial may have been interrupted, so it takes two in a row to change the kind.
    fn judge(&mut self, chosen_time: u64, rival_time: u64) {
        let rival_won = score(self.rivals[0], rival_time) < score(self.chosen, chosen_time);
        if rival_won && self.is_in_doubt {
            std::mem::swap(&mut self.chosen, &mut self.rivals[0]);
        }
        self.is_in_doubt = rival_won && !self.is_in_doubt;
        if !self.is_in_doubt {
            self.rivals.reverse();
        }
        self.until_trial = if self.is_in_doubt { 2 } else { COPIES_PER_TRIAL };
    }
}

/// A trial is short and sees only the sender's cost, so the usual kind gets the benefit of the doubt.
fn score(kind: Copier, time: u64) -> u64 {
    if kind == Copier::usual() { time } else { time.saturating_add(time / 2) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::copier::Copier::{Bypassing, String, Vectors};

    const KINDS: [Copier; 3] = [Vectors, String, Bypassing];

    #[test]
    fn the_kind_changes_after_two_trials_in_a_row() {
        let mut stores = Stores::starting_with(Vectors);
        let kinds = [true, false, true, true, true, false, false].map(|rival_won| {
            stores.judge(400, if rival_won { 100 } else { 900 });
            stores.chosen
        });
        assert_eq!(kinds, [Vectors, Vectors, Vectors, String, String, String, String]);
    }

    #[test]
    fn the_quickest_kind_is_found_from_any_start_and_kept() {
        for (start, best) in KINDS.into_iter().flat_map(|start| KINDS.map(|best| (start, best))) {
            let mut stores = Stores::starting_with(start);
            for trial in 0..10 {
                stores.judge(400, if stores.rivals[0] == best { 100 } else { 900 });
                assert!(trial < 2 || stores.chosen == best, "{start:?} to {best:?}");
            }
        }
    }

    #[test]
    fn the_usual_kind_gives_way_only_to_one_half_again_as_quick() {
        for (rival_time, stays) in [(201, true), (199, false)] {
            let mut stores = Stores::default();
            (0..2).for_each(|_| stores.judge(300, rival_time));
            assert_eq!(stores.chosen == Copier::usual(), stays);
        }
    }

    #[test]
    fn a_trial_and_every_kind_copy_every_byte() {
        let from: Vec<u8> = (0..CHOSEN_FROM + 77).map(|place| (place % 251) as u8).collect();
        for (kind, until_trial) in KINDS.into_iter().flat_map(|kind| [(kind, 0), (kind, 1)]) {
            let mut to = vec![0xff; from.len()];
            Stores { until_trial, ..Stores::starting_with(kind) }.copy(&mut to, &from);
            assert_eq!(to, from);
        }
    }
}
