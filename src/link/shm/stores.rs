//! Which kind of store carries a long payload to a peer.
//!
//! Between cores that share a cache, ordinary stores are about twice as quick as stores that go to
//! memory. Between cores that do not, it is the other way round. A virtual machine cannot see
//! which it has, and the scheduler may change it, so both kinds are timed now and then.
#![forbid(unsafe_code)]

use crate::error::Result;
use crate::link::transport::Source;
use crate::sys::{cache, clock};

/// Below this, ordinary stores are as good at any distance.
const CHOSEN_FROM: usize = 3 << 10;
const COPIES_PER_TRIAL: u8 = 128;

#[derive(Default)]
pub struct Stores {
    go_to_memory: bool,
    /// The last trial favoured the other kind.
    is_in_doubt: bool,
    until_trial: u8,
}

impl Stores {
    pub fn fill(&mut self, to: &mut [u8], source: &impl Source, offset: usize) -> Result<()> {
        match source.host_bytes(offset, to.len()) {
            Some(from) => self.copy(to, from),
            None => source.read_at(offset, to)?,
        }
        Ok(())
    }

    #[inline]
    pub fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        if from.len() < CHOSEN_FROM || !cache::can_bypass() {
            return cache::copy(to, from);
        }
        if self.until_trial == 0 {
            return self.try_both(to, from);
        }
        self.until_trial -= 1;
        if self.go_to_memory { cache::copy_to_memory(to, from) } else { cache::copy(to, from) }
    }

    #[cold]
    fn try_both(&mut self, to: &mut [u8], from: &[u8]) {
        let half = (from.len() / 2).next_multiple_of(64);
        let (to, from) = (to.split_at_mut(half), from.split_at(half));
        let start = clock::after_stores();
        cache::copy_to_memory(to.0, from.0);
        let middle = clock::after_stores();
        cache::copy(to.1, from.1);
        self.judge(clock::after_stores().wrapping_sub(middle), middle.wrapping_sub(start));
    }

    /// One trial may have been interrupted, so it takes two in a row to change the kind.
    fn judge(&mut self, cached: u64, bypassing: u64) {
        let disagrees = (bypassing < cached) != self.go_to_memory;
        self.go_to_memory ^= disagrees && self.is_in_doubt;
        self.is_in_doubt = disagrees && !self.is_in_doubt;
        self.until_trial = if self.is_in_doubt { 2 } else { COPIES_PER_TRIAL };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kind_changes_after_two_trials_in_a_row() {
        let (near, far) = ((100, 400), (900, 400));
        let mut stores = Stores::default();
        let kinds = [far, near, far, far, near, far, near, near].map(|(cached, bypassing)| {
            stores.judge(cached, bypassing);
            stores.go_to_memory
        });
        assert_eq!(kinds, [false, false, false, true, true, true, true, false]);
    }

    #[test]
    fn a_trial_and_both_kinds_copy_every_byte() {
        let from: Vec<u8> = (0..CHOSEN_FROM + 77).map(|place| (place % 251) as u8).collect();
        for (go_to_memory, until_trial) in [(false, 0), (false, 1), (true, 1)] {
            let mut to = vec![0xff; from.len()];
            Stores { go_to_memory, until_trial, is_in_doubt: false }.copy(&mut to, &from);
            assert_eq!(to, from);
        }
    }
}
