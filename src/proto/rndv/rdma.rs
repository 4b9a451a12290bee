//! Large transfers by RDMA. The side that asks registers its buffer for the one operation; the
//! other side checks the request and moves the bytes. Whatever cannot be registered is streamed.
#![forbid(unsafe_code)]

use std::os::fd::AsFd;

use super::{Awaits, Destination, RndvOp};
use crate::abi::{
    FI_ORDER_RAW, FI_ORDER_RMA_RAW, FI_ORDER_RMA_WAW, FI_ORDER_WAW, FI_REMOTE_READ, FI_REMOTE_WRITE,
};
use crate::error::Result;
use crate::hmem::{NicAccess, Visit};
use crate::limits::ONE_SIDED_IN_FLIGHT;
use crate::link::api::{Checked, Header, LaneId, Transport, Violation};
use crate::link::rdma::{Direction, Job, Rdma};
use crate::mem::{Backing, Grant, Mover, Registrations, Sge};
use crate::object::buffer::{BuffersMut, Lent};
use crate::object::region::Region;
use crate::proto::conn::Reply;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::select::{self, Memory};
use crate::proto::tx::{Stage, TxOp};
use crate::proto::wire::{Location, RemoteSegment, RemoteSegments, Rts, flag, kind, outcome_frame};
use crate::stats::Protocol;
use crate::sys::bytes::SharedBytes;

const ORDERS_AFTER_WRITE: u64 = FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW;
const TRANSFERS_PER_AUDIT: usize = 1024;

/// Whether a peer's card may reach an operation's buffer.
#[derive(Default)]
pub enum RemoteAccess {
    #[default]
    Undecided,
    Hidden,
    Rkeys(Box<Rkeys>),
}

pub struct Rkeys {
    _registered: Registrations,
    remote_buffer: RemoteSegments,
}

impl TxOp {
    /// Its buffer, as the peer's card names it.
    #[inline]
    pub fn remote_buffer(&self) -> Option<&RemoteSegments> {
        let RemoteAccess::Rkeys(exposed) = &self.remote_access else { return None };
        Some(&exposed.remote_buffer)
    }

    #[inline]
    pub fn is_rdma_write(&self) -> bool {
        self.header.kind == kind::RDMA_WRITE
    }
}

fn register(rdma: &dyn Rdma, memory: Lent<'_>, mover: Mover) -> Option<Registrations> {
    let register_one =
        |grant: Grant| match memory.device().and_then(|it| it.nic_access(grant.span())) {
            None => rdma.register(grant, Backing::Host),
            Some(NicAccess::PeerMemory) => rdma.register(grant, Backing::PeerMemory),
            Some(NicAccess::Dmabuf { fd, offset }) => rdma
                .register(grant, Backing::Dmabuf(fd.as_fd(), offset))
                .or_else(|| rdma.register(grant, Backing::PeerMemory)),
            Some(NicAccess::Never) => None,
        };
    memory.grants(mover).map(register_one).collect()
}

fn expose(rdma: &dyn Rdma, memory: Lent<'_>) -> Option<Box<Rkeys>> {
    let (registered, mut remote_buffer) =
        (register(rdma, memory, Mover::Peer)?, RemoteSegments::default());
    for Sge { address, len, key } in registered.iter().map(|part| part.remote()) {
        remote_buffer.push(RemoteSegment { address, len, key: key.into() }).ok()?;
    }
    Some(Box::new(Rkeys { _registered: registered, remote_buffer }))
}

fn job(
    ticket: u32,
    direction: Direction,
    local: Registrations,
    remote_buffer: &RemoteSegments,
) -> Job {
    let piece = |it: &RemoteSegment| Sge { address: it.address, len: it.len, key: it.key as u32 };
    Job { ticket, direction, local, remote: remote_buffer.as_slice().iter().map(piece).collect() }
}

impl<T: Transport> Engine<T> {
    /// Prepares the request that is to leave next, and returns whether a write is in its way. The
    /// target serves what comes after such a write while its card is still fetching the bytes, so
    /// only RDMA may go ahead, and only if the program has not asked for an order.
    #[inline(never)]
    pub fn waits_for_rdma(&mut self, lane: LaneId, id: u32) -> bool {
        if self.core.tx_ops[id as usize].stage != Stage::Queued {
            return false;
        }
        self.consider_rdma(lane, id);
        let kind = self.core.tx_ops[id as usize].header.kind;
        let may_pass = matches!(kind, kind::RDMA_WRITE | kind::RDMA_READ)
            && self.core.settings.order & ORDERS_AFTER_WRITE == 0;
        self.core.connections[lane].rdma_writes > 0 && !may_pass
    }

    /// Writes the only frame of a request whose buffer is exposed. False if the lane is full.
    #[inline(never)]
    pub fn start_exposed(&mut self, lane: LaneId, id: u32) -> bool {
        let operation = &self.core.tx_ops[id as usize];
        let (header, remote_buffer) =
            (operation.header, operation.remote_buffer().cloned().unwrap_or_default());
        let payload = match &operation.work {
            Work::Write { remote, .. } | Work::Read { remote, .. } => {
                remote.encode().into_iter().chain(remote_buffer.encode()).collect()
            }
            _ => Rts {
                len: remote_buffer.len(),
                location: Location::Registered(Box::new(remote_buffer)),
            }
            .encode(),
        };
        if !self.write_frame(lane, &header, &payload) {
            return false;
        }
        let Core { tx_ops, connections, stats, .. } = &mut self.core;
        let (operation, connection) = (&mut tx_ops[id as usize], &mut connections[lane]);
        operation.stage = Stage::Awaiting;
        connection.under_way += 1;
        connection.streamed_reads += usize::from(operation.work.is_streamed_read());
        connection.rdma_writes += usize::from(operation.is_rdma_write());
        *match header.kind {
            kind::RDMA_WRITE => &mut stats.writes,
            kind::RDMA_READ => &mut stats.reads,
            _ => &mut stats.rndv_sends,
        } += 1;
        true
    }

    /// Decides whether a request goes by RDMA, and if so changes its kind.
    fn consider_rdma(&mut self, lane: LaneId, id: u32) {
        let operation = &mut self.core.tx_ops[id as usize];
        let (memory, kind) = match &operation.work {
            Work::Message { data, .. } if operation.is_held_back() => {
                (Lent::ToRead(data), kind::RTS)
            }
            Work::Write { data, .. } => (Lent::ToRead(data), kind::RDMA_WRITE),
            Work::Read { into, .. } => (Lent::ToWrite(into), kind::RDMA_READ),
            _ => return,
        };
        let choose = if kind == kind::RTS { select::for_message } else { select::for_rma };
        if matches!(operation.remote_access, RemoteAccess::Undecided)
            && let Protocol::RndvRead | Protocol::RmaRdma =
                choose(self.transport.caps(lane), Memory::of(&memory), memory.len())
            && let Some(rdma) = self.transport.rdma(lane)
        {
            operation.remote_access =
                expose(rdma, memory).map_or(RemoteAccess::Hidden, RemoteAccess::Rkeys);
            if operation.remote_buffer().is_some() {
                operation.header.kind = kind;
                operation.header.flags &= !flag::MULTI_FRAGMENT;
            }
        }
    }

    /// Starts on a matched message or a checked RMA request whose buffer the peer has exposed.
    #[inline(never)]
    pub fn start_rdma(&mut self, lane: LaneId, key: u32) {
        let (core, rdma) = (&mut self.core, self.transport.rdma(lane));
        let rndv = &core.rndv_ops[key as usize];
        let started = match (rdma, &rndv.location, &rndv.landing) {
            (Some(rdma), Location::Registered(remote_buffer), Destination::Receive(_, receive)) => {
                let into = receive.buffers.slice(0, rndv.len);
                let local = register(rdma, Lent::ToWrite(&into), Mover::We);
                let start =
                    |local| rdma.start(lane, job(key, Direction::FromPeer, local, remote_buffer));
                Ok(local.map(start).is_some())
            }
            (
                Some(rdma),
                Location::Registered(remote_buffer),
                Destination::Regions(segments, _),
            ) => core.lend_regions(
                rdma,
                key,
                (segments.as_slice(), remote_buffer),
                Registrations::new(),
                &[],
            ),
            _ => Ok(false),
        };
        match started {
            Ok(true) => core.rndv_ops[key as usize].awaits = Awaits::Card,
            Ok(false) => core.stream_instead(lane, key),
            Err(error) => core.end_rndv(key, Err(error.into())),
        }
    }
}

impl Core {
    /// Pins each segment and starts the job inside all their accesses, so that no region can close
    /// before it has the lease. False if some memory cannot be registered.
    fn lend_regions(
        &self,
        rdma: &dyn Rdma,
        key: u32,
        (segments, remote_buffer): (&[RemoteSegment], &RemoteSegments),
        mut local: Registrations,
        regions: &[&Region],
    ) -> Result<bool> {
        let rndv = &self.rndv_ops[key as usize];
        let (rights, direction) = match rndv.header.kind {
            kind::RDMA_READ => (FI_REMOTE_READ, Direction::ToPeer),
            _ => (FI_REMOTE_WRITE, Direction::FromPeer),
        };
        let Some((first, rest)) = segments.split_first() else {
            let lease = rdma.start(rndv.lane, job(key, direction, local, remote_buffer));
            regions.iter().for_each(|region| region.lend(&lease));
            return Ok(true);
        };
        let lend = |region: &Region, memory: BuffersMut| {
            let memory = match direction {
                Direction::ToPeer => Lent::ToRead(&memory),
                Direction::FromPeer => Lent::ToWrite(&memory),
            };
            let Some(registered) = register(rdma, memory, Mover::We) else { return Ok(false) };
            local.extend(registered);
            self.lend_regions(
                rdma,
                key,
                (rest, remote_buffer),
                local,
                &[regions, &[region]].concat(),
            )
        };
        let via = (&self.scope, &Visit::default());
        self.domain.regions().access(first.key, first.address, first.len, rights, via, lend)?
    }

    fn stream_instead(&mut self, lane: LaneId, key: u32) {
        if self.rndv_ops[key as usize].header.kind != kind::RDMA_READ {
            return self.send_cts(key);
        }
        if let RndvOp { header, landing: Destination::Regions(segments, _), .. } =
            self.rndv_ops.remove(key as usize)
        {
            self.stream_result(lane, &header, segments);
        }
    }

    pub fn on_rdma_request(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.check_context(header)?;
        self.audit_rdma_requests(lane)?;
        let (segments, remote_buffer) = RemoteSegments::decode(header, payload)?;
        let (remote_buffer, len) = (RemoteSegments::decode_all(remote_buffer)?, segments.len());
        if len == 0 || remote_buffer.len() != len {
            return Err(Violation("an RDMA request whose buffer does not fill its segments"));
        }
        let rights = if header.kind == kind::RDMA_READ { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        if let Err(error) = self.access(lane, &segments, rights, |_, _| Ok(())) {
            self.answer(lane, header, Err(error));
            return Ok(());
        }
        let rndv = RndvOp {
            location: Location::Registered(Box::new(remote_buffer)),
            ..RndvOp::new(lane, *header, Destination::Regions(segments, Visit::default()), len)
        };
        let rndv = self.rndv_ops.insert(rndv) as u32;
        self.connections.schedule(lane).replies.push_back(Reply::Rendezvous { rndv });
        Ok(())
    }

    /// A request holds a transfer until its bytes have moved, so a peer that asks beyond its limit
    /// and sends none would make us grow. They are counted only now and then.
    fn audit_rdma_requests(&self, lane: LaneId) -> Checked {
        let is_own = |(_, rndv): &(usize, &RndvOp)| {
            rndv.lane == lane && matches!(rndv.landing, Destination::Regions(..))
        };
        if self.rndv_ops.len().is_multiple_of(TRANSFERS_PER_AUDIT)
            && self.rndv_ops.iter().filter(is_own).count() > ONE_SIDED_IN_FLIGHT
        {
            return Err(Violation("more RDMA requests than it may have under way"));
        }
        Ok(())
    }

    pub fn on_rdma_ended(&mut self, lane: LaneId, key: u32, outcome: Result<()>) {
        let RndvOp { header, len, .. } = self.rndv_ops[key as usize];
        self.connections[lane].was_heard = true;
        if outcome.is_ok() {
            self.stats.rdma_transfers += 1;
            self.stats.rdma_bytes += len as u64;
            match header.kind {
                kind::RTS => self.count_inbound(key, Protocol::RndvRead),
                kind::RDMA_WRITE => self.count_inbound(key, Protocol::RmaRdma),
                _ => {}
            }
        }
        if outcome.is_err() || header.kind != kind::RDMA_READ {
            return self.end_rndv(key, outcome.map_err(Into::into));
        }
        self.rndv_ops.remove(key as usize);
        self.note_remote_read(lane, &header, Protocol::RmaRdma, len);
        self.connections.reply(lane, outcome_frame(kind::ACK, 0, header.id, Ok(())));
    }
}
