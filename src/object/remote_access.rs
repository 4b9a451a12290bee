//! A peer's short read or atomic on device memory, which goes on from one progress call to the next.
//!
//! An atomic fetches, changes and writes back, so a domain does one at a time. The one whose turn it
//! is may belong to an endpoint that nobody polls. Whoever waits behind it therefore moves it on.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::atomic::Operation;
use super::buffer::BuffersMut;
use super::region::{Regions, RemoteSegment};
use crate::error::{Error, Result};
use crate::hmem::{Scope, Visit};
use crate::limits::IOV_LIMIT;

/// An atomic's values. Those that it does not use are empty.
pub struct Update {
    pub operation: Operation,
    pub operand: Vec<u8>,
    pub compare: Vec<u8>,
}

struct State {
    parts: ArrayVec<RemoteSegment, IOV_LIMIT>,
    rights: u64,
    update: Option<Update>,
    scope: Arc<Scope>,
    visit: Visit,
    /// How many parts have been served, though the last may still be landing.
    served: usize,
    /// What the memory held. Empty for an atomic that fetches nothing.
    found: Vec<u8>,
    outcome: Option<Result<()>>,
}

impl State {
    /// Serves the part that starts at `place` among them all, unless its bytes are still on the way.
    fn serve(&self, memory: &BuffersMut, place: usize, found: &mut [u8]) -> Result<bool> {
        if !memory.is_at_hand()? {
            return Ok(false);
        }
        let range = place..place + memory.len();
        let found = found.get_mut(range.clone()).unwrap_or_default();
        let Some(Update { operation, operand, compare }) = &self.update else {
            return memory.read_at(0, found).map(|()| true);
        };
        let [operand, compare] =
            [operand, compare].map(|values| values.get(range.clone()).unwrap_or_default().into());
        memory.apply_atomic(*operation, operand, compare, found).map(|()| true)
    }

    /// Returns whether it has ended.
    fn advance(&mut self, regions: &Regions) -> bool {
        if self.outcome.is_none() {
            match self.try_advance(regions) {
                Ok(false) => {}
                ended => self.end(ended.map(drop)),
            }
        }
        self.outcome.is_some()
    }

    fn try_advance(&mut self, regions: &Regions) -> Result<bool> {
        while self.visit.has_landed()? {
            let Some(&RemoteSegment { key, address, len }) = self.parts.get(self.served) else {
                return Ok(true);
            };
            let place = self.parts[..self.served].iter().map(|part| part.len).sum();
            let mut found = std::mem::take(&mut self.found);
            let serve = |_: &_, memory| self.serve(&memory, place, &mut found);
            let via = (&self.scope, &self.visit);
            let is_served = regions.access(key, address, len, self.rights, via, serve);
            self.found = found;
            if !is_served?? {
                break;
            }
            self.served += 1;
        }
        Ok(false)
    }

    /// No copy is in flight afterwards.
    fn end(&mut self, outcome: Result<()>) {
        self.outcome.get_or_insert(outcome.and(self.visit.settle()));
    }
}

/// A domain's atomics on device memory, oldest first.
#[derive(Default)]
pub struct Turns(Mutex<VecDeque<Arc<Mutex<State>>>>);

pub struct RemoteAccess {
    state: Arc<Mutex<State>>,
    takes_turn: bool,
}

impl RemoteAccess {
    /// With no `update` it is a read. It keeps `fetches` bytes of what it finds: all or none.
    pub fn new(
        (regions, scope): (&Regions, &Arc<Scope>),
        parts: &[RemoteSegment],
        (rights, fetches): (u64, usize),
        update: Option<Update>,
    ) -> Self {
        let takes_turn = update.is_some();
        let state = Arc::new(Mutex::new(State {
            parts: parts.iter().copied().collect(),
            rights,
            update,
            scope: scope.clone(),
            visit: Visit::default(),
            served: 0,
            found: vec![0; fetches],
            outcome: None,
        }));
        if takes_turn {
            regions.turns().0.lock().push_back(state.clone());
        }
        Self { state, takes_turn }
    }

    /// Does what needs no wait for a device, and returns whether it has ended.
    pub fn advance(&self, regions: &Regions) -> bool {
        if !self.takes_turn {
            return self.state.lock().advance(regions);
        }
        // A thread that has the lock is doing the same.
        if let Some(mut turns) = regions.turns().0.try_lock() {
            while turns.pop_front_if(|first| first.lock().advance(regions)).is_some() {}
        }
        self.state.try_lock().is_some_and(|state| state.outcome.is_some())
    }

    /// Waits for its end, and gives what it fetched.
    pub fn finish(self, regions: &Regions) -> Result<Vec<u8>> {
        while !self.advance(regions) {
            std::thread::yield_now();
        }
        let mut state = self.state.lock();
        state.outcome.expect("it has ended").map(|()| std::mem::take(&mut state.found))
    }
}

impl Drop for RemoteAccess {
    /// Its endpoint may be closing, after which no other may do the rest.
    fn drop(&mut self) {
        self.state.lock().end(Err(Error::CANCELED));
    }
}
