//! A card: registrations, whose keys it checks as a real one does, and jobs that take several polls.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::lane::{Lane, copy};
use super::{Network, Sim};
use crate::error::Error;
use crate::link::api::{Checked, LaneId, Sink, Violation};
use crate::link::rdma::{Direction, INTERRUPTED, Job, Rdma, Registrar};
use crate::mem::{Backing, Grant, Lease, Registration, Sge, Usage, sge_at};
use crate::sys::span::Span;

#[derive(Default)]
pub struct Keys {
    /// With the incarnation that each belongs to.
    pub grants: BTreeMap<u32, (u64, Grant)>,
    last: u32,
}

impl Keys {
    fn check(&self, owner: u64, piece: Sge, usage: Usage) -> Option<Span> {
        let &(own, grant) = self.grants.get(&piece.key)?;
        let (whole, start) = (grant.span(), piece.address as usize);
        let fits = piece.len <= whole.len.checked_sub(start.checked_sub(whole.start)?)?;
        (fits && own == owner && grant.usage() == usage).then_some(Span { start, len: piece.len })
    }
}

struct Registered(Arc<Network>, Sge);

impl Registration for Registered {
    fn local(&self) -> Sge {
        self.1
    }

    fn remote(&self) -> Sge {
        self.1
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.0.keys.lock().grants.remove(&self.1.key);
    }
}

pub struct Transfer {
    ticket: u32,
    /// With the bytes moved so far. `None` once it is revoked.
    job: Mutex<Option<(Job, usize)>>,
}

impl Lease for Transfer {
    fn revoke(&self) {
        self.job.lock().take();
    }
}

impl Registrar for Sim {
    fn register(&self, memory: Grant, _backing: Backing<'_>) -> Option<Box<dyn Registration>> {
        let (mut keys, own) = (self.network.keys.lock(), self.identity.incarnation);
        let held = keys.grants.values().filter(|it| it.0 == own).count();
        if held >= self.network.weather().registrations {
            return None;
        }
        keys.last += 1;
        let (key, Span { start, len }) = (keys.last, memory.span());
        keys.grants.insert(key, (own, memory));
        Some(Box::new(Registered(self.network.clone(), Sge { address: start as u64, len, key })))
    }
}

impl Rdma for Sim {
    fn start(&self, lane: LaneId, job: Job) -> Arc<dyn Lease> {
        let transfer = Arc::new(Transfer { ticket: job.ticket, job: Mutex::new(Some((job, 0))) });
        self.lane(lane.index()).transfers.lock().push_back(transfer.clone());
        transfer
    }
}

impl Lane {
    /// Moves a piece of the oldest job, and returns whether there was one that could go on.
    pub fn run_card(&mut self, sink: &mut impl Sink) -> Checked<bool> {
        let Some(transfer) = self.transfers.get_mut().front().cloned() else { return Ok(false) };
        if self.is_cut() {
            return Ok(false);
        }
        let mut outcome = Err(Error::NOKEY);
        if let Some((job, moved)) = &mut *transfer.job.lock() {
            let is_interrupted = self.network.weather().interrupts_jobs;
            let local = sge_at(job.local.iter().map(|part| part.local()), *moved);
            if let Some(local) = local.filter(|_| !is_interrupted) {
                let remote = sge_at(job.remote.iter().copied(), *moved).expect("it is as long");
                *moved += self.move_piece(job.direction, local, remote)?;
                return Ok(true);
            }
            outcome = if is_interrupted { Err(INTERRUPTED) } else { Ok(()) };
        }
        transfer.revoke();
        self.transfers.get_mut().pop_front();
        sink.rdma_ended(self.id, transfer.ticket, outcome);
        Ok(true)
    }

    fn move_piece(&self, direction: Direction, local: Sge, remote: Sge) -> Checked<usize> {
        let len = self.network.weather().read_size.min(local.len).min(remote.len);
        let (ours, theirs) = match direction {
            Direction::FromPeer => (Usage::WeWrite, Usage::PeerReads),
            Direction::ToPeer => (Usage::WeRead, Usage::PeerWrites),
        };
        let (keys, own) = (self.network.keys.lock(), self.cable.ends[self.side].incarnation);
        let local = keys.check(own, Sge { len, ..local }, ours).expect("the job holds it");
        let remote = keys.check(self.peer().incarnation, Sge { len, ..remote }, theirs);
        let remote = remote.ok_or(Violation("a key that its card refuses"))?;
        let (from, to) = if ours == Usage::WeRead { (local, remote) } else { (remote, local) };
        // SAFETY: each is within a grant for this use.
        Ok(unsafe { copy(&[from], &[to]) })
    }
}
