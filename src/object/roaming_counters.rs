//! Counters that drive every endpoint of a domain. Any of them may be the one that a write to a
//! counter's region arrives at, or that sets off the deferred work which a counter counts.
#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};

use super::counter::Counter;
use super::progress::Progress;
use crate::error::Result;

#[derive(Default)]
pub struct RoamingCounters {
    counters: Vec<Weak<Counter>>,
    endpoints: Vec<Arc<dyn Progress>>,
}

impl RoamingCounters {
    pub fn add_counter(&mut self, counter: &Arc<Counter>) -> Result<()> {
        let added = Arc::downgrade(counter);
        if self.counters.iter().any(|known| known.ptr_eq(&added)) {
            return Ok(());
        }
        self.counters.retain(|known| known.strong_count() > 0);
        self.counters.push(added);
        self.endpoints.iter().try_for_each(|endpoint| counter.attach(Arc::clone(endpoint)))
    }

    pub fn add_endpoint(&mut self, endpoint: &Arc<dyn Progress>) -> Result<()> {
        self.endpoints.push(Arc::clone(endpoint));
        self.open_counters().try_for_each(|counter| counter.attach(Arc::clone(endpoint)))
    }

    pub fn remove_endpoint(&mut self, endpoint: &Arc<dyn Progress>) {
        self.endpoints.retain(|known| !Arc::ptr_eq(known, endpoint));
        self.open_counters().for_each(|counter| counter.detach(endpoint));
    }

    fn open_counters(&self) -> impl Iterator<Item = Arc<Counter>> {
        self.counters.iter().filter_map(Weak::upgrade)
    }
}
