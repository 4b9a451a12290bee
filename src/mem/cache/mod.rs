//! The registration cache: buffers outside any kept region, as MPI's are, stay registered for a while.
//!
//! An entry has exactly the bytes of one transfer, all of which were lent when it was made. So no
//! `madvise` can have been under way on them, and its key reaches nothing else. A thread ends entries
//! whose pages have changed or whose time is up, as the program may make no call for hours.
#![forbid(unsafe_code)]

mod watcher;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::ReentrantMutex;

use self::watcher::Watcher;
use super::lasting::{Lasting, Protection, Serial};
use super::monitor::{self, Watch};
use super::{Grant, Registration, Usage};
use crate::config::settings::{MR_CACHE_MAX_COUNT, MR_CACHE_MAX_SIZE, VERBS_KEEP_REGIONS};
use crate::error::{Error, Result};
use crate::sys::clock::{self, SECOND};
use crate::sys::fork::{self, PerProcess};
use crate::sys::span::Span;
use crate::sys::userfault::{Probed, Userfault};
use crate::sys::{cancel, fork_gate, mappings, memory, rlimit, thread};

/// How long an entry lasts without being renewed. Registering again that seldom costs little.
const LIFE: u64 = 4 * SECOND;
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(1);
const SHORTEST_SWEEP_PAUSE: Duration = Duration::from_millis(10);
const DEFAULT_BYTES: usize = 4 << 30;
const MOST_OTHER_REGISTRATIONS: usize = 16384;
/// Entries below an address that are searched for one that holds it.
const MOST_SEARCHED: usize = 64;

#[derive(Clone, Copy)]
pub struct Limits {
    count: usize,
    bytes: usize,
}

impl Limits {
    pub fn from_settings() -> Self {
        let keeps_nothing = VERBS_KEEP_REGIONS.get() == 0;
        let count = if keeps_nothing { 0 } else { MR_CACHE_MAX_COUNT.get() };
        let bytes = MR_CACHE_MAX_SIZE.get();
        Self { count, bytes: if bytes == 0 { DEFAULT_BYTES } else { bytes } }
    }

    /// For a card that has this many registrations. Unfinished transfers keep those that the cache has
    /// dropped, and must not use up the card's.
    #[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only a card counts them"))]
    pub fn beside(self, registrations: usize) -> Self {
        let is_crowded = registrations.saturating_sub(self.count) > MOST_OTHER_REGISTRATIONS;
        Self { count: if is_crowded { 0 } else { self.count }, ..self }
    }
}

/// A buffer's start, and its age.
type Key = (usize, Serial);

struct Entry {
    buffer: Span,
    /// Its watched pages, a run for each mapping.
    runs: Vec<Range<usize>>,
    registration: Lasting,
    /// A peer has had its key. From then on only sending all of it renews it, since the program may
    /// have put any part that it does not send to another use.
    is_exposed: bool,
    /// By the coarse clock, which cannot order the uses.
    renewed_at: u64,
    used_at: u64,
}

impl Entry {
    fn pages(&self) -> Range<usize> {
        monitor::pages_of(self.buffer)
    }

    /// A peer never gets a key to bytes that were not sent.
    fn serves(&self, card: Serial, part: Grant) -> bool {
        self.registration.card() == card
            && holds(self.buffer, part.span())
            && (part.usage() != Usage::PeerReads || self.is_exposed || self.buffer == part.span())
    }

    fn lend(&mut self, card: &dyn Protection, part: Grant) -> Option<Box<dyn Registration>> {
        let exposes_all = part.usage() == Usage::PeerReads && self.buffer == part.span();
        self.used_at = clock::now();
        self.is_exposed |= exposes_all;
        if exposes_all || !self.is_exposed {
            self.renewed_at = clock::coarse();
        }
        self.registration.part(card, part)
    }
}

fn holds(whole: Span, part: Span) -> bool {
    whole.start <= part.start && part.start + part.len <= whole.start + whole.len
}

#[derive(Default)]
struct Cache {
    entries: BTreeMap<Key, Entry>,
    /// It bounds how far below an address its entry can start.
    longest: usize,
    pinned: usize,
    /// From a miss until the sweeper ends, if pages can be watched.
    watcher: Option<Result<Watcher>>,
    /// Counts the times that mappings were let go, which spoils a registration that is under way.
    unwatchings: u64,
    has_sweeper: bool,
    missed_at: u64,
}

enum Lookup {
    Hit(Box<dyn Registration>),
    /// It is watched, in these runs, and is to be registered.
    Miss {
        runs: Vec<Range<usize>>,
        unwatchings: u64,
        limits: Limits,
    },
}

static CACHE: PerProcess<ReentrantMutex<RefCell<Cache>>> = PerProcess::new();

/// Whether the last card has closed since the latest miss.
static IS_WINDING_UP: AtomicBool = AtomicBool::new(false);

/// `None` in a signal handler that has interrupted another use.
fn with_cache<R>(use_it: impl FnOnce(&mut Cache) -> R) -> Option<R> {
    let (_shield, cache) = (cancel::shield(), CACHE.get().lock());
    cache.try_borrow_mut().ok().map(|mut cache| use_it(&mut cache))
}

impl Cache {
    /// Those that may reach an address in `range`, from the highest.
    fn near(&self, range: &Range<usize>) -> impl Iterator<Item = (&Key, &Entry)> + use<'_> {
        let lowest = range.start.saturating_sub(self.longest);
        self.entries.range((lowest, Serial::FIRST)..(range.end, Serial::FIRST)).rev()
    }

    fn remove(&mut self, key: Key) {
        self.pinned -= self.entries.remove(&key).map_or(0, |entry| entry.pages().len());
    }

    /// Returns whether there were any.
    fn remove_among(&mut self, range: &Range<usize>, is_chosen: impl Fn(&Entry) -> bool) -> bool {
        let chosen =
            self.near(range).filter(|it| it.1.pages().end > range.start && is_chosen(it.1));
        let keys: Vec<_> = chosen.map(|it| *it.0).collect();
        keys.iter().for_each(|&key| self.remove(key));
        !keys.is_empty()
    }

    /// Out of line, for its list is large and the program's stack may be small.
    #[inline(never)]
    fn apply_changes(&mut self) {
        for change in monitor::take_changes(Watch::Buffers) {
            self.remove_among(&change, |_| true);
        }
    }

    fn look_up(&mut self, card: &dyn Protection, part: Grant) -> Option<Lookup> {
        let (start, id) = (part.span().start, card.id());
        let near = self.near(&(start..start + 1)).take(MOST_SEARCHED);
        let found = { near }.find(|it| it.1.serves(id, part));
        if let (Some((&key, entry)), Some(Ok(watcher))) = (found, &self.watcher) {
            match watcher.probe(&entry.runs) {
                Probed::Changing => return None,
                Probed::Unwatched => self.remove(key),
                // Every change that has begun is in the log by now.
                Probed::Watched => self.apply_changes(),
            }
            if let Some(entry) = self.entries.get_mut(&key) {
                return entry.lend(card, part).map(Lookup::Hit);
            }
        }
        self.prepare(card.cache_limits(), part.span())
    }

    fn prepare(&mut self, mut limits: Limits, buffer: Span) -> Option<Lookup> {
        // Regions may have half, and queues a quarter.
        limits.bytes = limits.bytes.min(rlimit::locked_memory() / 4);
        let pages = monitor::pages_to_watch(buffer);
        if limits.count == 0 || pages.is_empty() || monitor::pages_of(buffer).len() > limits.bytes {
            return None;
        }
        let watcher = self.watcher.get_or_insert_with(Watcher::new).as_mut().ok()?;
        if watcher.refuses(&pages) {
            return None;
        }
        self.has_sweeper = self.has_sweeper || thread::spawn("weft-sweeper", sweep).is_ok();
        if !self.has_sweeper {
            self.watcher = None;
            return None;
        }
        self.missed_at = clock::coarse();
        IS_WINDING_UP.store(false, SeqCst);
        fork::unpin_with(unpin_all);
        let mut newly_watched = Vec::new();
        let runs = watcher.watch(&pages, &mut newly_watched);
        self.apply_changes();
        // Entries there are of pages that went with no event.
        for mapping in newly_watched {
            self.remove_among(&mapping, |_| true);
        }
        Some(Lookup::Miss { runs: runs?, unwatchings: self.unwatchings, limits })
    }

    fn insert(&mut self, entry: Entry, limits: Limits) {
        let (pages, card) = (entry.pages(), entry.registration.card());
        self.remove_among(&pages, |it| {
            it.registration.card() == card
                && holds(entry.buffer, it.buffer)
                && (entry.is_exposed || !it.is_exposed)
        });
        while (self.entries.len() >= limits.count || self.pinned + pages.len() > limits.bytes)
            && let Some((&key, _)) = self.entries.iter().min_by_key(|it| it.1.used_at)
        {
            self.remove(key);
        }
        self.pinned += pages.len();
        self.longest = self.longest.max(pages.len());
        self.entries.insert((entry.buffer.start, Serial::default()), entry);
    }

    /// Lets go of the whole of each mapping that reaches into `range`, and returns whether there were any.
    fn unwatch(&mut self, range: &Range<usize>) -> bool {
        let Some(Ok(watcher)) = &self.watcher else { return false };
        let released = watcher.unwatch(range);
        for mapping in &released {
            self.unwatchings += 1;
            self.remove_among(mapping, |_| true);
        }
        !released.is_empty()
    }

    /// False once nothing is left to do. The program then has its mappings back as they were.
    fn sweep(&mut self, now: u64) -> bool {
        self.apply_changes();
        self.remove_among(&EVERYWHERE, |it| now >= it.renewed_at + LIFE);
        // The program may grow or move a mapping during a pass, and the list of them may be unreadable.
        if self.entries.is_empty()
            && (now >= self.missed_at + LIFE || IS_WINDING_UP.load(SeqCst))
            && (0..2).any(|_| !self.unwatch(&EVERYWHERE))
            && mappings::all().next().is_some()
        {
            (self.has_sweeper, self.longest, self.watcher) = (false, 0, None);
            self.unwatchings += 1;
        }
        self.has_sweeper
    }
}

const EVERYWHERE: Range<usize> = 0..usize::MAX;

/// The monitor cannot do this, because ending a registration frees.
fn sweep() {
    let _bystander = fork::Bystander::new();
    loop {
        monitor::await_changes(LONGEST_SWEEP_PAUSE);
        // A child must not inherit a lock of rdma-core's.
        let no_forks = fork_gate::enter();
        if with_cache(|cache| cache.sweep(clock::coarse())) != Some(true) {
            return;
        }
        drop(no_forks);
        std::thread::sleep(SHORTEST_SWEEP_PAUSE);
    }
}

/// Whether the settings and the kernel allow a cache. It starts no thread.
pub fn is_possible() -> bool {
    Limits::from_settings().count > 0 && Userfault::open().is_ok()
}

/// A registration of host memory that later transfers may share. `None` if it needs one of its own,
/// as it always does for a peer to write: that key must end with its transfer.
pub fn find(card: &dyn Protection, buffer: Grant) -> Option<Box<dyn Registration>> {
    let span @ Span { start, len } = buffer.span();
    if card.cache_limits().count == 0
        || matches!(buffer.usage(), Usage::PeerWrites | Usage::PeerReadsAndWrites)
        || start == 0
        || start.saturating_add(len) > isize::MAX as usize
    {
        return None;
    }
    let (runs, unwatchings, limits) = match with_cache(|cache| cache.look_up(card, buffer))?? {
        Lookup::Hit(registration) => return Some(registration),
        Lookup::Miss { runs, unwatchings, limits } => (runs, unwatchings, limits),
    };
    // Other threads' transfers need not wait for this.
    let registered = Lasting::of_buffer(card, buffer);
    // The program may fork once its transfer has ended. A kernel that can watch needs no such help.
    if card.hides_from_children() {
        memory::let_children_inherit(&monitor::pages_of(span));
    }
    with_cache(|cache| {
        let registration = registered.inspect_err(|error| {
            if let Some(Ok(watcher)) = &mut cache.watcher {
                watcher.refuse(monitor::pages_of(span), &format!("the card refuses it: {error}"));
            }
        });
        let (registration, is_exposed) = (registration.ok()?, false);
        let mut entry =
            Entry { buffer: span, runs, registration, is_exposed, renewed_at: 0, used_at: 0 };
        let lent = entry.lend(card, buffer);
        if cache.unwatchings == unwatchings && cache.has_sweeper && !fork::is_under_way() {
            cache.insert(entry, limits);
        }
        lent
    })?
}

/// Ends a card's entries. Transfers that are under way keep their registrations.
#[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only a card closes"))]
pub fn forget(card: Serial) {
    with_cache(|cache| cache.remove_among(&EVERYWHERE, |it| it.registration.card() == card));
}

/// Has the sweeper end now if it has no entry. The caller may be in the middle of using the cache.
pub(super) fn wind_up() {
    if CACHE.existing().is_some() {
        IS_WINDING_UP.store(true, SeqCst);
        monitor::stir();
    }
}

/// Before a fork. The program may have freed a cached buffer, and the heap's lists may run through it.
fn unpin_all() {
    if CACHE.existing().is_some() {
        with_cache(|cache| cache.remove_among(&EVERYWHERE, |_| true));
    }
}

/// If `make` finds no locked memory, the cache gives all of its own back.
pub fn make_room<T>(mut make: impl FnMut() -> Result<T>) -> Result<T> {
    let empty = |cache: &mut Cache| cache.remove_among(&EVERYWHERE, |_| true);
    match make() {
        Err(Error::NOMEM) if with_cache(empty) == Some(true) => make(),
        made => made,
    }
}

/// Has `events` watch a region's pages, which the cache gives up if it has them.
pub(super) fn hand_over(pages: &Range<usize>, events: &Userfault) -> Result<()> {
    let again = |cache: &mut Cache| {
        cache.unwatch(pages);
        events.watch(pages)
    };
    match events.watch(pages) {
        Err(Error::BUSY) => with_cache(again).unwrap_or(Err(Error::BUSY)),
        watched => watched,
    }
}

/// For pages that a region has stopped watching: lets them be one mapping with their neighbours again.
pub(super) fn rejoin(pages: &Range<usize>) {
    let page = rustix::param::page_size();
    let around = pages.start.saturating_sub(page)..pages.end + page;
    let sides = [around.start..pages.start, pages.end..around.end];
    with_cache(|cache| {
        let Some(Ok(watcher)) = &cache.watcher else { return };
        if sides.chunks(1).any(|side| watcher.probe(side) != Probed::Unwatched) {
            cache.unwatch(&around);
        }
    });
}
