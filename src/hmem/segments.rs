//! The device memory of a region, and of an operation. Failures are logged here.
//!
//! Devices and the host share one address space, so an address alone finds its segment.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::access::{Access, Piece, Way};
use super::card::{Dmabuf, NicAccess};
use super::driver::Place;
use super::failure::{Failure, Outcome};
use super::ipc::Description;
use super::memory::DeviceMemory;
use super::scope::Scope;
use super::staging::Patience;
use crate::abi::{FI_HMEM_DEVICE_ONLY, fi_hmem_iface};
use crate::error::{Error, Result};
use crate::limits::IOV_LIMIT;
use crate::mem::{Grant, Protection, Registration};
use crate::sys::span::Span;

fn range_of(span: Span) -> Range<usize> {
    span.start..span.start.saturating_add(span.len)
}

fn holds(memory: &DeviceMemory, buffer: Span) -> bool {
    memory.range.start <= buffer.start && range_of(buffer).end <= memory.range.end
}

type Memories = ArrayVec<Arc<DeviceMemory>, IOV_LIMIT>;

fn find(scope: &Scope, buffer: Span) -> Result<Option<Arc<DeviceMemory>>> {
    DeviceMemory::find(scope, range_of(buffer)).map_err(|why| why.report("use a device buffer"))
}

fn register(
    domain: &Scope,
    place: Place,
    len: usize,
    said: (u64, Option<Dmabuf>),
) -> Result<Option<Arc<DeviceMemory>>> {
    let report =
        |why: Failure| why.report(&format!("register {len} bytes at {:#x}", place.address));
    DeviceMemory::register(domain, place, len, said).map_err(report)
}

/// The segments of a region that the processor cannot address.
pub struct Registered {
    /// Empty if the region covers all memory, so that each access has to ask.
    memories: Memories,
    /// Peers' transfers, which may have copies in flight between two of their pieces.
    visits: Mutex<Vec<Weak<Segments>>>,
}

/// What a peer's transfer keeps from one piece to the next, so that its copies overlap.
#[derive(Default)]
pub struct Visit(RefCell<Option<Arc<Segments>>>);

impl Visit {
    /// Asks about every region that it has been to, and gives whether all answers are true.
    fn all(&self, ask: impl Fn(&Segments) -> Result<bool>) -> Result<bool> {
        let latest = self.0.borrow();
        let visited = std::iter::successors(latest.as_deref(), |it| it.visited_before.as_deref());
        // A failure does not spare the others: their copies must end too.
        visited.map(ask).reduce(|all, one| Ok(all? & one?)).unwrap_or(Ok(true))
    }

    pub fn settle(&self) -> Result<()> {
        let outcome = self.all(|segments| segments.settle().map(|()| true));
        self.0.take();
        outcome.map(drop)
    }

    pub fn has_landed(&self) -> Result<bool> {
        self.all(Segments::has_landed)
    }

    /// See `Segments::is_congested`.
    pub fn is_congested(&self) -> bool {
        self.all(|segments| Ok(!segments.is_congested())) == Ok(false)
    }
}

impl Registered {
    fn of(memories: Memories) -> Self {
        Self { memories, visits: Mutex::default() }
    }

    /// `None` if the processor can use all of it as it is.
    pub fn new(
        domain: &Scope,
        (iface, device): (fi_hmem_iface, u64),
        spans: impl Iterator<Item = (Span, Option<Dmabuf>)>,
        flags: u64,
    ) -> Result<Option<Self>> {
        let mut memories = Memories::new();
        for (span, dmabuf) in spans {
            let place = Place { iface, device, address: span.start };
            memories.extend(register(domain, place, span.len, (flags, dmabuf))?);
        }
        Ok((!memories.is_empty()).then(|| Self::of(memories)))
    }

    /// `new`, for memory of which the program says nothing, or that it is the host's. MPICH and NIXL
    /// say that of device memory too.
    pub fn found(domain: &Scope, spans: &[Span]) -> Result<Option<Self>> {
        if spans.iter().any(|span| span.start == 0 && span.len > 0) {
            return Ok(Some(Self::of(Memories::new())));
        }
        let mut memories = Memories::new();
        for &span in spans {
            if let Some(found) = find(domain, span)? {
                let place = Place { address: span.start, ..found.place };
                memories.extend(register(domain, place, span.len, (FI_HMEM_DEVICE_ONLY, None))?);
            }
        }
        Ok((!memories.is_empty()).then(|| Self::of(memories)))
    }

    pub fn let_cards_keep(&self) {
        self.memories.iter().for_each(|memory| memory.let_cards_keep());
    }

    /// For a region that is a part of this one.
    pub fn part(&self) -> Self {
        Self::of(self.memories.clone())
    }

    /// The memory for a peer's access to `part`, through the endpoint that has this scope. `None`
    /// if that is the host's.
    #[cold]
    pub fn visit(
        &self,
        part: &[Span],
        scope: &Arc<Scope>,
        visit: &Visit,
    ) -> Result<Option<Arc<Segments>>> {
        let is_same = |first: &Arc<DeviceMemory>| match self.memories.first() {
            Some(own) => Arc::ptr_eq(own, first),
            None => part.iter().all(|&span| holds(first, span)),
        };
        let kept = visit.0.borrow().clone();
        if let Some(kept) = kept.filter(|kept| kept.starts_with(is_same)) {
            // It may come from another part of the same region.
            self.note_visit(&kept);
            return Ok(Some(kept));
        }
        // This starts the last copies into the region before.
        visit.has_landed()?;
        let mut memories = self.memories.clone();
        for &span in part.iter().filter(|_| self.memories.is_empty()) {
            memories.extend(find(scope, span)?);
        }
        if memories.is_empty() {
            return Ok(None);
        }
        let visited_before = visit.0.take();
        let segments =
            Arc::new(Segments { visited_before, ..Segments::new(scope, &memories, true) });
        self.note_visit(&segments);
        Ok(Some(visit.0.borrow_mut().insert(segments).clone()))
    }

    fn note_visit(&self, segments: &Arc<Segments>) {
        let mut visits = self.visits.lock();
        visits.retain(|it| it.strong_count() > 0 && it.as_ptr() != Arc::as_ptr(segments));
        visits.push(Arc::downgrade(segments));
    }

    /// Returns when no copy for a peer is in flight. No visit may be under way, or start later.
    pub fn close(&self) {
        let visits = std::mem::take(&mut *self.visits.lock());
        // The transfer fails anyway, for lack of its region.
        visits.iter().filter_map(Weak::upgrade).for_each(|segments| _ = segments.settle());
    }
}

/// The device memory among one operation's buffers.
pub struct Segments {
    scope: Arc<Scope>,
    state: Mutex<State>,
    /// The region that the same `Visit` came from, whose copies may still be in flight.
    visited_before: Option<Arc<Segments>>,
}

struct State {
    accesses: Vec<Access>,
    /// Where an operation's own buffers start, one for each access, as they may share their memory.
    starts: ArrayVec<usize, IOV_LIMIT>,
    /// The messages of a multi-receive buffer share their copies, so any may have lost bytes.
    lost: Option<Error>,
    cause: String,
}

impl State {
    fn place_of(&self, buffer: Span) -> Option<usize> {
        let own = self.starts.iter().position(|&start| start == buffer.start);
        let mut places = own.into_iter().chain(0..self.accesses.len());
        places.find(|&place| holds(self.accesses[place].memory(), buffer))
    }

    fn at(&mut self, buffer: Span) -> Option<&mut Access> {
        self.place_of(buffer).map(|place| &mut self.accesses[place])
    }

    fn note<T>(&mut self, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|failure| {
            let error = failure.report("move device memory");
            (self.lost, self.cause) = (Some(error), failure.cause);
            error
        })
    }
}

impl Segments {
    fn new(scope: &Arc<Scope>, memories: &[Arc<DeviceMemory>], is_for_peer: bool) -> Self {
        let accesses = memories.iter().map(|it| Access::new(it, scope, is_for_peer)).collect();
        let (starts, cause) = Default::default();
        let state = Mutex::new(State { accesses, starts, lost: None, cause });
        Self { scope: scope.clone(), state, visited_before: None }
    }

    /// For an operation that is being posted, from each buffer that may be a device's and its
    /// descriptor's region, if it has one. `None` if they are all the host's.
    pub fn of<'a>(
        scope: &Arc<Scope>,
        buffers: impl Iterator<Item = (Span, Option<&'a Registered>)>,
    ) -> Result<Option<Self>> {
        let (mut memories, mut starts) = (Memories::new(), ArrayVec::<_, IOV_LIMIT>::new());
        for (span, region) in buffers.filter(|(span, _)| span.len > 0) {
            let outside = || Failure::new(Error::INVAL, "it is not inside its descriptor's region");
            let memory = match region.filter(|region| !region.memories.is_empty()) {
                Some(region) => match region.memories.iter().find(|memory| holds(memory, span)) {
                    Some(memory) => Some(memory.clone()),
                    None => return Err(outside().report("use a device buffer")),
                },
                None => find(scope, span)?,
            };
            starts.extend(memory.as_ref().map(|_| span.start));
            memories.extend(memory);
        }
        if memories.is_empty() {
            return Ok(None);
        }
        let mut segments = Self::new(scope, &memories, false);
        segments.state.get_mut().starts.clone_from(&starts);
        let mut starts = starts.into_iter();
        segments.each(|access| starts.next().map_or(Ok(()), |start| access.check(start)))?;
        Ok(Some(segments))
    }

    /// The same memory, reached through another endpoint.
    pub fn under(&self, scope: &Arc<Scope>) -> Self {
        let memories: Vec<_> =
            self.state.lock().accesses.iter().map(|it| it.memory().clone()).collect();
        Self::new(scope, &memories, false)
    }

    /// The same memory, for a transfer whose copies are not to disturb this one's.
    pub fn apart(&self) -> Self {
        self.under(&self.scope)
    }

    fn starts_with(&self, is_it: impl Fn(&Arc<DeviceMemory>) -> bool) -> bool {
        self.state.lock().accesses.first().is_some_and(|first| is_it(first.memory()))
    }

    fn each(&self, step: impl FnMut(&mut Access) -> Outcome<()>) -> Result<()> {
        let mut state = self.state.lock();
        let outcomes: ArrayVec<_, IOV_LIMIT> = state.accesses.iter_mut().map(step).collect();
        state.note(outcomes.into_iter().collect::<Outcome<()>>())?;
        state.lost.map_or(Ok(()), Err)
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Copies the piece at an address in `whole`, or gives it back if that is host memory.
    pub fn copy<'a>(&self, whole: Span, at: usize, piece: Piece<'a>) -> Result<Option<Piece<'a>>> {
        let mut state = self.state.lock();
        let Some(access) = state.at(whole) else { return Ok(Some(piece)) };
        let outcome = access.copy(&range_of(whole), at, piece);
        state.note(outcome).map(|()| None)
    }

    /// How many bytes from an address in `whole` can be read with no wait for a device.
    pub fn ready(&self, whole: Span, at: usize) -> Result<usize> {
        let (mut state, range) = (self.state.lock(), range_of(whole));
        let outcome = state.at(whole).map_or(Ok(range.end - at), |access| access.ready(&range, at));
        state.note(outcome)
    }

    /// Whether these buffers, which fit in one frame, can be read with no wait for a device.
    pub fn are_ready(&self, buffers: &[Span]) -> Result<bool> {
        let (mut state, mut asked) = (self.state.lock(), ArrayVec::<_, IOV_LIMIT>::new());
        let mut are_ready = true;
        for &buffer in buffers.iter().filter(|buffer| buffer.len > 0) {
            // An access fetches one range at a time, so two would push each other out for ever.
            if let Some(place) = state.place_of(buffer).filter(|place| !asked.contains(place)) {
                asked.push(place);
                let outcome = state.accesses[place].ready(&range_of(buffer), buffer.start);
                are_ready &= state.note(outcome)? > 0;
            }
        }
        Ok(are_ready)
    }

    /// Whether so much is waiting for a device that no more should be written for now. A failure
    /// is kept for the end of the transfer.
    pub fn is_congested(&self) -> bool {
        let mut is_congested = false;
        self.each(|access| access.is_congested().map(|it| is_congested |= it)).is_ok()
            && is_congested
    }

    /// Returns when everything written has landed.
    pub fn settle(&self) -> Result<()> {
        self.each(|access| access.land(Patience::Waits).map(drop))
    }

    /// `settle`, with no wait unless a copy has failed.
    pub fn has_landed(&self) -> Result<bool> {
        let mut has_landed = true;
        let looked = self.each(|access| access.land(Patience::Looks).map(|it| has_landed &= it));
        looked.or_else(|_| self.settle()).map(|()| has_landed)
    }

    /// How a network device may register a buffer; `None` if that is host memory.
    pub fn nic_access(&self, buffer: Span) -> Option<NicAccess> {
        let memory = self.state.lock().at(buffer)?.memory().clone();
        let mut access = memory.nic_access(&self.scope);
        if let NicAccess::Dmabuf(Dmabuf { offset, .. }) = &mut access {
            *offset += buffer.start - memory.range.start;
        }
        if !matches!(access, NicAccess::Never) {
            self.scope.note_lent_to_card();
        }
        Some(access)
    }

    /// The registration for a transfer, if its buffer lies in a region that cards keep.
    pub fn kept(&self, card: &dyn Protection, part: Grant) -> Option<Box<dyn Registration>> {
        let memory = self.state.lock().at(part.span())?.memory().clone();
        memory.kept(&self.scope, card, part).inspect(|_| self.scope.note_lent_to_card())
    }

    /// What a local peer needs to reach a buffer, if it may.
    pub fn describe(&self, buffer: Span) -> Option<Description> {
        self.state.lock().at(buffer)?.describe(range_of(buffer))
    }

    /// Starts a copy between a buffer and a local peer's. False if the data has to cross the host.
    pub fn copy_peer(&self, buffer: Span, way: Way, peer: &Description) -> Result<bool> {
        let mut state = self.state.lock();
        let Some(access) = state.at(buffer) else { return Ok(false) };
        let outcome = access.copy_peer(range_of(buffer), way, peer);
        state.note(outcome)
    }

    /// Why the last copy that failed did so.
    pub fn cause(&self) -> String {
        self.state.lock().cause.clone()
    }
}
