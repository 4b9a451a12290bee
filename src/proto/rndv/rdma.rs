//! Large transfers by RDMA. The side that asks gives the keys of its buffer; the
//! other side checks the request and moves the bytes. Whatever cannot be registered is streamed.

use super::mover::{Moved, register, stripe_for};
use super::{Awaits, Destination, RndvOp};
use crate::abi::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::error::Result;
use crate::hmem::Visit;
use crate::limits::ONE_SIDED_IN_FLIGHT;
use crate::link::api::{Checked, Header, LaneId, Violation};
use crate::link::rdma::{Direction, INTERRUPTED, Job, Rdma, Stripe};
use crate::mem::{Mover, Registrations, Sge};
use crate::object::buffer::{BuffersMut, Lent};
use crate::object::region::Region;
use crate::proto::conn::ConnId;
use crate::proto::engine::Core;
use crate::proto::wire::{Location, RemoteSegment, RemoteSegments, kind};
use crate::stats::Protocol;
use crate::sys::bytes::SharedBytes;

const TRANSFERS_PER_AUDIT: usize = 1024;

/// `shift` picks the half of each key: see `expose`.
fn as_pieces(theirs: &RemoteSegments, shift: u32) -> Vec<Sge> {
    let piece = |it: &RemoteSegment| Sge {
        address: it.address,
        len: it.len,
        key: (it.key >> shift) as u32,
    };
    theirs.as_slice().iter().map(piece).collect()
}

fn job(ticket: u32, direction: Direction, local: Registrations, theirs: &RemoteSegments) -> Job {
    Job { ticket, direction, local, remote: as_pieces(theirs, 0), stripe: None, is_revocable: true }
}

fn stripe(
    rdma: &dyn Rdma,
    lane: LaneId,
    into: Lent<'_>,
    theirs: &RemoteSegments,
) -> Option<Stripe> {
    let (card, remote) = (stripe_for(rdma, lane, into)?, as_pieces(theirs, u32::BITS));
    let is_exposed = remote.iter().all(|piece| piece.key != 0);
    Some(Stripe { local: is_exposed.then(|| register(card, into, Mover::We))??, remote })
}

impl Core {
    /// Starts on a matched message or a checked RMA request whose buffer the peer has exposed.
    #[inline(never)]
    pub(super) fn start_rdma(&self, rdma: &dyn Rdma, key: u32, theirs: &RemoteSegments) -> Moved {
        let rndv = &self.rndv.ops[key as usize];
        let has_started = match &rndv.landing {
            Destination::Receive(_, receive) => {
                let into = receive.buffers.slice(0, rndv.len);
                let lane = self.conns[rndv.conn].lane();
                let start = |local| {
                    let stripe = stripe(rdma, lane, Lent::ToWrite(&into), theirs);
                    let job = job(key, Direction::FromPeer, local, theirs);
                    rdma.start(lane, Job { stripe, is_revocable: false, ..job })
                };
                Ok(register(rdma, Lent::ToWrite(&into), Mover::We).map(start).is_some())
            }
            Destination::Regions(ours, _) => {
                let is_read = rndv.header.kind == kind::RDMA_READ;
                let direction = if is_read { Direction::ToPeer } else { Direction::FromPeer };
                let job = job(key, direction, Registrations::new(), theirs);
                self.lend_regions(rdma, job, (ours.as_slice(), theirs), &[])
            }
            Destination::Serving(_) | Destination::Nowhere => Ok(false),
        };
        match has_started {
            Ok(true) => Moved::Started(Awaits::Card),
            Ok(false) => Moved::Refused,
            Err(error) => Moved::Failed(error),
        }
    }

    /// Registers each segment and starts the job inside all their accesses, so that no region can close
    /// before it has the lease. False if some memory cannot be registered.
    fn lend_regions(
        &self,
        rdma: &dyn Rdma,
        mut job: Job,
        (segments, theirs): (&[RemoteSegment], &RemoteSegments),
        regions: &[&Region],
    ) -> Result<bool> {
        let lane = self.conns[self.rndv.ops[job.ticket as usize].conn].lane();
        let Some((first, rest)) = segments.split_first() else {
            let lease = rdma.start(lane, job);
            regions.iter().for_each(|region| region.lend(&lease));
            return Ok(true);
        };
        let is_write = job.direction == Direction::FromPeer;
        let lend = |region: &Region, memory: BuffersMut| {
            let memory = if is_write { Lent::ToWrite(&memory) } else { Lent::ToRead(&memory) };
            let Some(registered) = register(rdma, memory, Mover::We) else { return Ok(false) };
            job.local.extend(registered);
            if is_write && first.len == theirs.len() {
                job.stripe = stripe(rdma, lane, memory, theirs);
            }
            self.lend_regions(rdma, job, (rest, theirs), &[regions, &[region]].concat())
        };
        let rights = if is_write { FI_REMOTE_WRITE } else { FI_REMOTE_READ };
        let via = (&self.scope, &Visit::default());
        self.domain.regions().access(first.key, first.address, first.len, rights, via, lend)?
    }

    pub fn on_rdma_request(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.rx.check_context(header)?;
        self.audit_rdma_requests(conn)?;
        let (segments, remote_buffer) = RemoteSegments::decode(header, payload)?;
        let (remote_buffer, len) = (RemoteSegments::decode_all(remote_buffer)?, segments.len());
        if len == 0 || remote_buffer.len() != len {
            return Err(Violation("an RDMA request whose buffer does not fill its segments"));
        }
        let rights = if header.kind == kind::RDMA_READ { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        if let Err(error) = self.access(conn, &segments, rights, |_, _| Ok(())) {
            self.answer(conn, header, Err(error));
            return Ok(());
        }
        let landing = Destination::Regions(segments, Visit::default());
        let location = Location::Registered(Box::new(remote_buffer));
        self.queue_rndv(RndvOp { location, ..RndvOp::new(conn, *header, landing, len) });
        Ok(())
    }

    /// A request holds a transfer until its bytes have moved, so a peer that asks beyond its limit
    /// and sends none would make us grow. They are counted only now and then.
    pub fn audit_rdma_requests(&self, conn: ConnId) -> Checked {
        let is_own = |(_, rndv): &(usize, &RndvOp)| {
            rndv.conn == conn && matches!(rndv.landing, Destination::Regions(..))
        };
        if self.rndv.ops.len() > ONE_SIDED_IN_FLIGHT
            && self.rndv.ops.len().is_multiple_of(TRANSFERS_PER_AUDIT)
            && self.rndv.ops.iter().filter(is_own).count() > ONE_SIDED_IN_FLIGHT
        {
            return Err(Violation("more RDMA requests than it may have under way"));
        }
        Ok(())
    }

    pub fn on_rdma_ended(&mut self, conn: ConnId, key: u32, outcome: Result<()>) {
        let RndvOp { header, len, .. } = self.rndv.ops[key as usize];
        self.conns[conn].note_heard();
        let protocol =
            if header.kind == kind::RTS { Protocol::RndvRead } else { Protocol::RmaRdma };
        if outcome.is_ok() {
            self.stats.rdma_transfers += 1;
            self.stats.rdma_bytes += len as u64;
        }
        let moved = match outcome {
            Ok(()) => Moved::Done(protocol),
            Err(INTERRUPTED) => Moved::Refused,
            Err(error) => Moved::Failed(error),
        };
        self.note_moved(key, moved);
    }
}
