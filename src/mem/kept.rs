//! The process's open regions of host memory, each registered with a card on first need.
//!
//! They are found by address: a receive does not keep its descriptor, and a program need not pass
//! one. Unless the program has promised otherwise, it may put other pages under an open region. So
//! the pages are watched, and a region whose pages have changed is treated like other memory
//! from then on. It cannot be kept anew, since `madvise` is reported before it has taken effect.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::ReentrantMutex;

use super::lasting::{Lasting, Protection, Serial};
use super::monitor::{self, Gate, Guarded, Monitor, Watch};
use super::{Backing, Grant, Registration, Sge, Usage, cache};
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::sys::fork::PerProcess;
use crate::sys::span::Span;
use crate::sys::{cancel, mappings, rlimit, thread};

/// Each may split a mapping in three, and a process gets 65,530.
const MOST_KEPT: usize = 4096;
/// A region may be a vast reservation, which pinning would fill.
const MOST_UNTOUCHED: usize = 256 << 20;
/// Regions below an address that are searched for one that holds it.
const MOST_SEARCHED: usize = 64;

/// Which of a domain's regions stay registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeping {
    Never,
    Watched,
    /// Kept even if it cannot be watched. Programs in such a mode do free memory before they close
    /// its region, and the next buffer at that address must not get the old pages.
    Promised,
    /// The program leaves their pages alone.
    Always,
}

impl Keeping {
    fn is_watched(self) -> bool {
        matches!(self, Self::Watched | Self::Promised)
    }
}

/// A region's start, and its age.
type Key = (usize, Serial);

struct Entry {
    domain: Serial,
    memory: Grant,
    keeping: Keeping,
    registrations: Vec<Lasting>,
    /// For peers' native accesses, by card. No transfer of ours holds one, so it can end at once.
    windows: Vec<(Serial, Box<dyn Registration>)>,
}

impl Entry {
    fn pages(&self) -> Range<usize> {
        monitor::pages_of(self.memory.span())
    }

    fn pinned(&self) -> usize {
        (self.registrations.len() + self.windows.len()) * self.pages().len()
    }
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<Key, Entry>,
    /// It bounds how far below an address its region can start.
    longest: usize,
    /// Those that have registrations, and are watched if they need it.
    kept: BTreeSet<Key>,
    pinned: usize,
    /// While any is kept.
    monitor: Option<Result<Arc<Monitor>>>,
}

/// Every use starts by ending the registrations that have gone stale.
fn with_table<R>(use_it: impl FnOnce(&mut Table) -> R) -> R {
    static TABLE: PerProcess<ReentrantMutex<RefCell<Table>>> = PerProcess::new();
    let (_shield, table) = (cancel::shield(), TABLE.get().lock());
    let Ok(mut table) = table.try_borrow_mut() else { thread::refuse_reentry() };
    table.apply_changes();
    let result = use_it(&mut table);
    if table.kept.is_empty() {
        table.monitor.take_if(|it| it.is_ok());
    }
    result
}

impl Table {
    /// Those that may reach an address in `range`, from the highest.
    fn near(&self, range: &Range<usize>) -> impl Iterator<Item = (&Key, &Entry)> + use<'_> {
        let lowest = range.start.saturating_sub(self.longest);
        self.entries.range((lowest, Serial::FIRST)..(range.end, Serial::FIRST)).rev()
    }

    /// Out of line, for its list is large and the program's stack may be small.
    #[inline(never)]
    fn apply_changes(&mut self) {
        for change in monitor::take_changes(Watch::Regions) {
            let is_hit =
                |(_, it): &(&Key, &Entry)| it.keeping.is_watched() && it.pages().end > change.start;
            for key in self.near(&change).filter(is_hit).map(|it| *it.0).collect::<Vec<_>>() {
                self.give_up(key, "its pages have changed");
            }
        }
    }

    fn give_up(&mut self, key: Key, why: &str) {
        log!(Info, Core, Mr, "the region at {:#x} does not stay registered: {why}", key.0);
        self.release(key);
        self.entries.entry(key).and_modify(|entry| entry.keeping = Keeping::Never);
    }

    fn release(&mut self, key: Key) {
        let Some(entry) = self.entries.get_mut(&key).filter(|_| self.kept.remove(&key)) else {
            return;
        };
        self.pinned -= entry.pinned();
        entry.registrations.clear();
        entry.windows.clear();
        let (true, Some(Ok(monitor))) = (entry.keeping.is_watched(), &self.monitor) else { return };
        let events = monitor.events(Watch::Regions);
        let pages = monitor::pages_to_watch(entry.memory.span());
        let mut rest = pages.clone();
        let others = self.kept.range(..(rest.end, Serial::FIRST)).map(|key| &self.entries[key]);
        for other in others.filter(|it| it.keeping.is_watched()).map(Entry::pages) {
            if rest.start < other.start {
                events.unwatch(&(rest.start..other.start));
            }
            rest.start = rest.start.max(other.end);
        }
        if !rest.is_empty() {
            events.unwatch(&rest);
        }
        cache::rejoin(&pages);
    }

    /// Makes sure that a registration made from now on is the region's for as long as it is kept.
    fn prepare(&mut self, key: Key) -> Result<(), String> {
        let entry = &self.entries[&key];
        if !mappings::lacks_at_most(&entry.pages(), MOST_UNTOUCHED) {
            return Err("much of it has never been touched".into());
        }
        let pages = monitor::pages_to_watch(entry.memory.span());
        if entry.keeping == Keeping::Always || pages.is_empty() {
            self.kept.insert(key);
            return Ok(());
        }
        let monitor = self.monitor.get_or_insert_with(Monitor::get).clone();
        let watched = monitor.and_then(|it| cache::hand_over(&pages, it.events(Watch::Regions)));
        if entry.keeping == Keeping::Promised {
            let keeping = if watched.is_ok() { Keeping::Promised } else { Keeping::Always };
            self.entries.entry(key).and_modify(|entry| entry.keeping = keeping);
            self.kept.insert(key);
            return Ok(());
        }
        watched.map_err(|error| format!("userfaultfd cannot watch it: {error}"))?;
        self.kept.insert(key);
        let anonymous = mappings::anonymous_over(&pages);
        anonymous.map(drop).or(Err("it is not private anonymous memory".into()))
    }

    /// Has `register` add one registration to a region, if that may be.
    fn add(&mut self, key: Key, register: impl FnOnce(&mut Entry) -> Result<()>) -> Option<&Entry> {
        let len = self.entries.get(&key).filter(|it| it.keeping != Keeping::Never)?.pages().len();
        // The rest of the limit is for queues, and for transfers of other memory.
        if self.pinned.saturating_add(len) > rlimit::locked_memory() / 2
            || (self.kept.len() >= MOST_KEPT && !self.kept.contains(&key))
        {
            return None;
        }
        let prepared = if self.kept.contains(&key) { Ok(()) } else { self.prepare(key) };
        let entry = self.entries.get_mut(&key)?;
        let refusal = |error| format!("the card refuses the whole of it: {error}");
        if let Err(why) = prepared.and_then(|()| register(entry).map_err(refusal)) {
            self.give_up(key, &why);
            return None;
        }
        self.pinned += len;
        self.entries.get(&key)
    }

    fn find(&mut self, card: &dyn Protection, part: Grant) -> Option<Box<dyn Registration>> {
        let Span { start, len } = part.span();
        let holds = |(_, it): &(&Key, &Entry)| {
            let whole = it.memory.span();
            it.domain == card.domain()
                && it.keeping != Keeping::Never
                && len <= (whole.start + whole.len).saturating_sub(start)
        };
        let first_byte = start..start.saturating_add(1);
        let holders = || self.near(&first_byte).take(MOST_SEARCHED).filter(holds);
        let known = |it: &Entry| it.registrations.iter().find_map(|it| it.part(card, part));
        let (&key, _) = holders().next()?;
        // The thread that has the address now may not be the one that is waiting to give it up.
        if matches!(&self.monitor, Some(Ok(it)) if it.events(Watch::Regions).is_changing()) {
            return None;
        }
        // The monitor may have let such a thread go on since this call began.
        self.apply_changes();
        let holders = self.near(&first_byte).take(MOST_SEARCHED).filter(holds);
        let found = holders.map(|it| it.1).find_map(known);
        found.or_else(|| {
            known(self.add(key, |entry| {
                entry.registrations.push(Lasting::new(card, entry.memory, part, Backing::Host)?);
                Ok(())
            })?)
        })
    }
}

/// One segment of an open region. In a forked child it has no entry, and does nothing.
pub struct Kept(Key);

impl Kept {
    /// `memory` is granted for every usage. `None` for what could never be registered whole.
    pub fn list(domain: Serial, memory: Grant, keeping: Keeping) -> Option<Self> {
        let Span { start, len } = memory.span();
        if keeping == Keeping::Never
            || start == 0
            || start.saturating_add(len) > isize::MAX as usize
        {
            return None;
        }
        let (key, registrations, windows) = ((start, Serial::default()), Vec::new(), Vec::new());
        let entry = Entry { domain, memory, keeping, registrations, windows };
        with_table(|table| {
            table.longest = table.longest.max(entry.pages().len());
            table.entries.insert(key, entry);
        });
        Some(Self(key))
    }

    /// The segment as a peer's card names it. `usage` is the same at every call.
    pub fn window(&self, card: &dyn Protection, usage: Usage) -> Option<Sge> {
        let known = |entry: &Entry| {
            entry.windows.iter().find(|it| it.0 == card.id()).map(|it| it.1.remote())
        };
        let open = |entry: &mut Entry| {
            entry.windows.push((card.id(), card.open_window(entry.memory.only(usage))?));
            Ok(())
        };
        with_table(|table| {
            known(table.entries.get(&self.0)?).or_else(|| known(table.add(self.0, open)?))
        })
    }

    /// Returns once no peer's card can reach it. It is not kept again.
    pub fn close(&self) {
        with_table(|table| {
            table.release(self.0);
            table.entries.remove(&self.0);
        });
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.close();
    }
}

/// The registration for a transfer, if its memory lies in a region that is kept.
pub fn find(card: &dyn Protection, part: Grant) -> Option<Box<dyn Registration>> {
    with_table(|table| table.find(card, part))
}

/// Returns once no stale window lies behind a new gate, which its peer may then be told of.
pub fn guard(gate: Arc<dyn Gate>) -> Guarded {
    let guarded = Guarded::new(gate);
    with_table(|_| guarded)
}

/// For what cannot do without locked memory: if it finds none, regions and buffers give theirs back.
pub fn make_room<T>(mut make: impl FnMut() -> Result<T>) -> Result<T> {
    let release_all = |table: &mut Table| {
        let had_any = table.pinned > 0;
        while let Some(&key) = table.kept.first() {
            table.release(key);
        }
        had_any
    };
    match cache::make_room(&mut make) {
        Err(Error::NOMEM) if with_table(release_all) => make(),
        made => made,
    }
}
