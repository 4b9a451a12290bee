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
use super::driver::Place;
use super::failure::{Failure, Outcome};
use super::ipc::Description;
use super::memory::{DeviceMemory, NicAccess};
use super::scope::Scope;
use crate::abi::fi_hmem_iface;
use crate::error::{Error, Result};
use crate::limits::IOV_LIMIT;
use crate::sys::span::Span;

fn range_of(span: Span) -> Range<usize> {
    span.start..span.start.saturating_add(span.len)
}

fn holds(memory: &DeviceMemory, buffer: Span) -> bool {
    memory.range.start <= buffer.start && range_of(buffer).end <= memory.range.end
}

/// The segments of a region that the processor cannot address.
pub struct Registered {
    memories: ArrayVec<Arc<DeviceMemory>, IOV_LIMIT>,
    /// Peers' transfers, which may have copies in flight between two of their pieces.
    visits: Mutex<Vec<Weak<Segments>>>,
}

/// What a peer's transfer keeps from one piece to the next, so that its copies overlap.
#[derive(Default)]
pub struct Visit(RefCell<Option<Arc<Segments>>>);

impl Visit {
    pub fn settle(&self) -> Result<()> {
        self.0.take().map_or(Ok(()), |segments| segments.settle())
    }
}

impl Registered {
    /// `None` if the processor can use all of it as it is.
    pub fn new(
        domain: &Scope,
        (iface, device): (fi_hmem_iface, u64),
        spans: &[Span],
        flags: u64,
    ) -> Result<Option<Self>> {
        let mut memories = ArrayVec::new();
        for &Span { start: address, len } in spans {
            let memory =
                DeviceMemory::register(domain, Place { iface, device, address }, len, flags);
            let report =
                |why: Failure| why.report(&format!("register {len} bytes at {address:#x}"));
            memories.extend(memory.map_err(report)?.map(Arc::new));
        }
        Ok((!memories.is_empty()).then(|| Self { memories, visits: Mutex::default() }))
    }

    /// For a region that is a part of this one.
    pub fn part(&self) -> Self {
        Self { memories: self.memories.clone(), visits: Mutex::default() }
    }

    /// The memory for a peer's access through the endpoint that has this scope.
    #[cold]
    pub fn visit(&self, scope: &Arc<Scope>, visit: &Visit) -> Result<Arc<Segments>> {
        let kept = visit.0.borrow().clone();
        if let Some(kept) = kept.filter(|kept| kept.starts_with(&self.memories[0])) {
            return Ok(kept);
        }
        visit.settle()?;
        let segments = Arc::new(Segments::new(scope, &self.memories));
        let mut visits = self.visits.lock();
        visits.retain(|visit| visit.strong_count() > 0);
        visits.push(Arc::downgrade(&segments));
        Ok(visit.0.borrow_mut().insert(segments).clone())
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
}

struct State {
    accesses: ArrayVec<Access, IOV_LIMIT>,
    cause: String,
}

impl State {
    fn at(&mut self, buffer: Span) -> Option<&mut Access> {
        self.accesses.iter_mut().find(|access| holds(&access.memory, buffer))
    }

    fn note<T>(&mut self, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|failure| {
            let error = failure.report("move device memory");
            self.cause = failure.cause;
            error
        })
    }
}

impl Segments {
    fn new(scope: &Arc<Scope>, memories: &[Arc<DeviceMemory>]) -> Self {
        let accesses = memories.iter().map(|memory| Access::new(memory, scope)).collect();
        Self { scope: scope.clone(), state: Mutex::new(State { accesses, cause: String::new() }) }
    }

    /// For an operation that is being posted, from each device buffer and its descriptor's region.
    pub fn of<'a>(
        scope: &Arc<Scope>,
        buffers: impl Iterator<Item = (Span, &'a Registered)>,
    ) -> Result<Self> {
        let mut memories = ArrayVec::<_, IOV_LIMIT>::new();
        for (span, region) in buffers.filter(|(span, _)| span.len > 0) {
            let outside = || Failure::new(Error::INVAL, "it is not inside its descriptor's region");
            let memory = region.memories.iter().find(|memory| holds(memory, span));
            memories.push(memory.ok_or_else(|| outside().report("use a device buffer"))?.clone());
        }
        let segments = Self::new(scope, &memories);
        segments.each(|access| access.check())?;
        Ok(segments)
    }

    /// The same memory, reached through another endpoint.
    pub fn under(&self, scope: &Arc<Scope>) -> Self {
        let memories: Vec<_> =
            self.state.lock().accesses.iter().map(|it| it.memory.clone()).collect();
        Self::new(scope, &memories)
    }

    fn starts_with(&self, memory: &Arc<DeviceMemory>) -> bool {
        self.state.lock().accesses.first().is_some_and(|first| Arc::ptr_eq(&first.memory, memory))
    }

    fn each(&self, step: impl FnMut(&mut Access) -> Outcome<()>) -> Result<()> {
        let mut state = self.state.lock();
        let outcomes: ArrayVec<_, IOV_LIMIT> = state.accesses.iter_mut().map(step).collect();
        state.note(outcomes.into_iter().collect())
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

    /// Returns when everything written has landed.
    pub fn settle(&self) -> Result<()> {
        self.each(Access::settle)
    }

    /// How a network device may register a buffer; `None` if that is host memory.
    pub fn nic_access(&self, buffer: Span) -> Option<NicAccess> {
        let memory = self.state.lock().at(buffer)?.memory.clone();
        let mut access = memory.nic_access(&self.scope);
        if let NicAccess::Dmabuf { offset, .. } = &mut access {
            *offset += buffer.start - memory.range.start;
        }
        Some(access)
    }

    /// What a local peer needs to reach a buffer, if it may.
    pub fn describe(&self, buffer: Span) -> Option<Description> {
        self.state.lock().at(buffer)?.describe(range_of(buffer))
    }

    /// Copies between a buffer and a local peer's. False if the data has to cross the host.
    pub fn copy_peer(&self, buffer: Span, way: Way, peer: &Description) -> Result<bool> {
        let mut state = self.state.lock();
        let Some(access) = state.at(buffer) else { return Ok(false) };
        let outcome = access.copy_peer(range_of(buffer), way, peer);
        state.note(outcome)
    }

    /// Why the last copy that failed did so.
    pub fn take_cause(&self) -> String {
        std::mem::take(&mut self.state.lock().cause)
    }
}
