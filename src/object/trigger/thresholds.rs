//! Actions that wait for counters.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::action::Action;
use crate::object::Held;
use crate::object::counter::Counter;

pub struct Condition {
    pub counter: Held<Counter>,
    pub threshold: u64,
}

/// By threshold, then by posting order.
type Waiting = BTreeMap<(u64, u64), Action>;

struct Watch {
    counter: Held<Counter>,
    /// A triggered call counts successes; deferred work, the second, counts errors too.
    waiting: [Waiting; 2],
}

impl Watch {
    fn len(&self) -> usize {
        self.waiting.iter().map(Waiting::len).sum()
    }

    fn take_due(&mut self, ready: &mut VecDeque<Action>) {
        let counts = self.counter.watch(true);
        let reached = [counts.successes, counts.successes.saturating_add(counts.errors)];
        loop {
            let firsts = self.waiting.iter_mut().map(Waiting::first_entry).zip(reached);
            let due =
                firsts.filter_map(|(first, reached)| first.filter(|it| it.key().0 <= reached));
            let Some(next) = due.min_by_key(|entry| *entry.key()) else { return };
            ready.push_back(next.remove());
        }
    }
}

#[derive(Default)]
pub(super) struct Thresholds {
    watches: Vec<Watch>,
    posted: u64,
}

impl Thresholds {
    pub fn len(&self) -> usize {
        self.watches.iter().map(Watch::len).sum()
    }

    /// The counter tells of no change until the next `take_due`.
    pub fn add(&mut self, Condition { counter, threshold }: Condition, action: Action) {
        let is_same = |watch: &Watch| Arc::ptr_eq(watch.counter.arc(), counter.arc());
        let index = self.watches.iter().position(is_same).unwrap_or(self.watches.len());
        if index == self.watches.len() {
            self.watches.push(Watch { counter, waiting: Default::default() });
        }
        self.posted += 1;
        let waiting = &mut self.watches[index].waiting[usize::from(action.origin.is_some())];
        waiting.insert((threshold, self.posted), action);
    }

    pub fn take_due(&mut self, ready: &mut VecDeque<Action>) {
        self.watches.iter_mut().for_each(|watch| watch.take_due(ready));
        self.release_idle_counters();
    }

    pub fn withdraw(&mut self, mut choose: impl FnMut(&Action) -> bool, taken: &mut Vec<Action>) {
        for waiting in self.watches.iter_mut().flat_map(|watch| &mut watch.waiting) {
            let chosen = waiting.iter().filter(|(_, action)| choose(action)).map(|(&key, _)| key);
            taken.extend(chosen.collect::<Vec<_>>().iter().filter_map(|key| waiting.remove(key)));
        }
        self.release_idle_counters();
    }

    fn release_idle_counters(&mut self) {
        for idle in self.watches.extract_if(.., |watch| watch.len() == 0) {
            idle.counter.watch(false);
        }
    }
}
