//! Which mappings are watched for the cache.
//!
//! Each is watched whole. Watching a part would split it, and `mremap` refuses a range that spans two.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use crate::config::log::{Core, log};
use crate::error::Result;
use crate::mem::monitor::{Monitor, Watch};
use crate::sys::clock::{self, SECOND};
use crate::sys::mappings;
use crate::sys::userfault::{Probed, Userfault};

/// A watched mapping joins no later neighbour, and a process gets 65,530.
const MOST_MAPPINGS: usize = 8192;
const MOST_REFUSALS: usize = 64;
/// How long a refusal, or a count of mappings, is believed. Both need `/proc/self/maps`, which is slow.
const MEMORY: u64 = SECOND;

pub struct Watcher {
    monitor: Arc<Monitor>,
    /// Pages whose buffers are not cached, and since when.
    refusals: VecDeque<(Range<usize>, u64)>,
    /// How many more may be watched before they are counted again.
    spare_mappings: usize,
    next_count: u64,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

impl Watcher {
    pub fn new() -> Result<Self> {
        let monitor = Monitor::get().inspect_err(|error| {
            log!(Info, Core, Mr, "buffers are registered for each transfer: userfaultfd: {error}");
        })?;
        Ok(Self { monitor, refusals: VecDeque::new(), spare_mappings: 0, next_count: 0 })
    }

    fn events(&self) -> &Userfault {
        self.monitor.events(Watch::Buffers)
    }

    /// The kernel reports an unmapping only once another thread may have the address, and `shmat` not
    /// at all. So it is asked before each use of an entry.
    pub fn probe(&self, runs: &[Range<usize>]) -> Probed {
        let mut answers = runs.iter().map(|run| self.events().probe(run));
        answers.find(|&it| it != Probed::Watched).unwrap_or(Probed::Watched)
    }

    pub fn refuses(&mut self, pages: &Range<usize>) -> bool {
        let now = clock::now();
        self.refusals.retain(|it| now < it.1 + MEMORY);
        self.refusals.iter().any(|it| !overlap(&it.0, pages).is_empty())
    }

    pub fn refuse(&mut self, pages: Range<usize>, why: &str) {
        log!(Info, Core, Mr, "memory at {:#x} is registered for each transfer: {why}", pages.start);
        self.refusals.truncate(MOST_REFUSALS - 1);
        self.refusals.push_front((pages, clock::now()));
    }

    /// Gives `pages` as runs that each lie in one mapping, and adds those that it starts on to `new`.
    pub fn watch(
        &mut self,
        pages: &Range<usize>,
        new: &mut Vec<Range<usize>>,
    ) -> Option<Vec<Range<usize>>> {
        let holders = match self.events().probe(pages) {
            Probed::Watched => vec![pages.clone()],
            Probed::Changing => return None,
            Probed::Unwatched if !self.has_spare_mappings() => return None,
            Probed::Unwatched => mappings::anonymous_over(pages)
                .map_err(|other| self.refuse(other, "it is not private anonymous memory"))
                .ok()?,
        };
        let mut runs = Vec::new();
        for mapping in holders {
            let run = overlap(&mapping, pages);
            if self.events().probe(&run) != Probed::Watched {
                self.spare_mappings = self.spare_mappings.saturating_sub(1);
                new.push(mapping.clone());
            }
            // Even if it is watched, for that may be by another userfaultfd.
            if let Err(error) = self.events().watch(&mapping) {
                self.refuse(run, &format!("userfaultfd cannot watch it: {error}"));
                return None;
            }
            runs.push(run);
        }
        let have_joined = runs.len() > 1 && self.events().probe(pages) == Probed::Watched;
        Some(if have_joined { vec![pages.clone()] } else { runs })
    }

    fn has_spare_mappings(&mut self) -> bool {
        if self.spare_mappings == 0 && clock::now() >= self.next_count {
            self.spare_mappings = MOST_MAPPINGS - mappings::all().take(MOST_MAPPINGS).count();
            self.next_count = clock::now() + MEMORY;
        }
        self.spare_mappings > 0
    }

    /// Lets go of those that reach into `range`, wherever they have grown or moved to, and gives them.
    pub fn unwatch(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let within = mappings::all().take_while(|it| it.pages.start < range.end);
        let within = within.filter(|it| it.is_anonymous && it.pages.end > range.start);
        let mut ours: Vec<_> = within.map(|it| it.pages).collect();
        ours.retain(|it| self.events().probe(it) != Probed::Unwatched && self.events().unwatch(it));
        ours
    }
}
