//! Large transfers by RDMA. The side that asks registers its buffer for the one operation; the
//! other side checks the request and moves the bytes. Whatever cannot be registered is streamed.
#![forbid(unsafe_code)]

use std::os::fd::AsFd;

use super::{Awaits, Landing, Transfer};
use crate::abi::{
    FI_ORDER_RAW, FI_ORDER_RMA_RAW, FI_ORDER_RMA_WAW, FI_ORDER_WAW, FI_REMOTE_READ, FI_REMOTE_WRITE,
};
use crate::error::Result;
use crate::hmem::{NicAccess, Visit};
use crate::limits::ONE_SIDED_IN_FLIGHT;
use crate::link::api::{ChannelId, Checked, Header, Transport, Violation};
use crate::link::rdma::{Direction, Job, Rdma};
use crate::mem::{Backing, Grant, Mover, Piece, Pinned};
use crate::object::buffer::{BuffersMut, Lent};
use crate::object::region::Region;
use crate::proto::conn::Reply;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::select::{self, Memory};
use crate::proto::tx::{Outbound, Stage};
use crate::proto::wire::{
    Announcement, Location, RemoteSegment, RemoteSegments, flag, kind, outcome_frame,
};
use crate::stats::Protocol;
use crate::sys::bytes::SharedBytes;

const ORDERS_AFTER_WRITE: u64 = FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW;
const TRANSFERS_PER_AUDIT: usize = 1024;

/// Whether a peer's card may reach an operation's buffer.
#[derive(Default)]
pub enum Exposure {
    #[default]
    Undecided,
    Hidden,
    Exposed(Box<Exposed>),
}

pub struct Exposed {
    _pinned: Pinned,
    window: RemoteSegments,
}

impl Outbound {
    /// Its buffer, as the peer's card names it.
    #[inline]
    pub fn window(&self) -> Option<&RemoteSegments> {
        let Exposure::Exposed(exposed) = &self.exposure else { return None };
        Some(&exposed.window)
    }

    #[inline]
    pub fn is_rdma_write(&self) -> bool {
        self.header.kind == kind::RDMA_WRITE
    }
}

fn pin(rdma: &dyn Rdma, memory: Lent<'_>, mover: Mover) -> Option<Pinned> {
    let pin_one = |grant: Grant| match memory.device().and_then(|it| it.nic_access(grant.span())) {
        None => rdma.pin(grant, Backing::Host),
        Some(NicAccess::PeerMemory) => rdma.pin(grant, Backing::PeerMemory),
        Some(NicAccess::Dmabuf { fd, offset }) => rdma
            .pin(grant, Backing::Dmabuf(fd.as_fd(), offset))
            .or_else(|| rdma.pin(grant, Backing::PeerMemory)),
        Some(NicAccess::Never) => None,
    };
    memory.grants(mover).map(pin_one).collect()
}

fn expose(rdma: &dyn Rdma, memory: Lent<'_>) -> Option<Box<Exposed>> {
    let (pinned, mut window) = (pin(rdma, memory, Mover::Peer)?, RemoteSegments::default());
    for Piece { address, len, key } in pinned.iter().map(|part| part.remote()) {
        window.push(RemoteSegment { address, len, key: key.into() }).ok()?;
    }
    Some(Box::new(Exposed { _pinned: pinned, window }))
}

fn job(ticket: u32, direction: Direction, local: Pinned, window: &RemoteSegments) -> Job {
    let piece = |it: &RemoteSegment| Piece { address: it.address, len: it.len, key: it.key as u32 };
    Job { ticket, direction, local, remote: window.as_slice().iter().map(piece).collect() }
}

impl<T: Transport> Engine<T> {
    /// Prepares the request that is to leave next, and returns whether a write is in its way. The
    /// target serves what comes after such a write while its card is still fetching the bytes, so
    /// only RDMA may go ahead, and only if the program has not asked for an order.
    #[inline(never)]
    pub fn waits_for_rdma(&mut self, channel: ChannelId, id: u32) -> bool {
        if self.core.outbound[id as usize].stage != Stage::Queued {
            return false;
        }
        self.consider_rdma(channel, id);
        let kind = self.core.outbound[id as usize].header.kind;
        let may_pass = matches!(kind, kind::RDMA_WRITE | kind::RDMA_READ)
            && self.core.settings.order & ORDERS_AFTER_WRITE == 0;
        self.core.connections[channel].rdma_writes > 0 && !may_pass
    }

    /// Writes the only frame of a request whose buffer is exposed. False if the channel is full.
    #[inline(never)]
    pub fn start_exposed(&mut self, channel: ChannelId, id: u32) -> bool {
        let operation = &self.core.outbound[id as usize];
        let (header, window) = (operation.header, operation.window().cloned().unwrap_or_default());
        let payload = match &operation.work {
            Work::Write { remote, .. } | Work::Read { remote, .. } => {
                remote.encode().into_iter().chain(window.encode()).collect()
            }
            _ => {
                Announcement { len: window.len(), location: Location::Registered(Box::new(window)) }
                    .encode()
            }
        };
        if !self.write_frame(channel, &header, &payload) {
            return false;
        }
        let Core { outbound, connections, stats, .. } = &mut self.core;
        let (operation, connection) = (&mut outbound[id as usize], &mut connections[channel]);
        operation.stage = Stage::Awaiting;
        connection.under_way += 1;
        connection.streamed_reads += usize::from(operation.work.is_streamed_read());
        connection.rdma_writes += usize::from(operation.is_rdma_write());
        *match header.kind {
            kind::RDMA_WRITE => &mut stats.writes,
            kind::RDMA_READ => &mut stats.reads,
            _ => &mut stats.announced_sends,
        } += 1;
        true
    }

    /// Decides whether a request goes by RDMA, and if so changes its kind.
    fn consider_rdma(&mut self, channel: ChannelId, id: u32) {
        let operation = &mut self.core.outbound[id as usize];
        let (memory, kind) = match &operation.work {
            Work::Message { data, .. } if operation.is_held_back() => {
                (Lent::ToRead(data), kind::ANNOUNCE)
            }
            Work::Write { data, .. } => (Lent::ToRead(data), kind::RDMA_WRITE),
            Work::Read { into, .. } => (Lent::ToWrite(into), kind::RDMA_READ),
            _ => return,
        };
        let choose = if kind == kind::ANNOUNCE { select::for_message } else { select::for_rma };
        if matches!(operation.exposure, Exposure::Undecided)
            && let Protocol::RndvRead | Protocol::RmaRdma =
                choose(self.transport.caps(channel), Memory::of(&memory), memory.len())
            && let Some(rdma) = self.transport.rdma(channel)
        {
            operation.exposure = expose(rdma, memory).map_or(Exposure::Hidden, Exposure::Exposed);
            if operation.window().is_some() {
                operation.header.kind = kind;
                operation.header.flags &= !flag::FOLLOWS;
            }
        }
    }

    /// Starts on a matched message or a checked RMA request whose buffer the peer has exposed.
    #[inline(never)]
    pub fn start_rdma(&mut self, channel: ChannelId, key: u32) {
        let (core, rdma) = (&mut self.core, self.transport.rdma(channel));
        let transfer = &core.transfers[key as usize];
        let started = match (rdma, &transfer.location, &transfer.landing) {
            (Some(rdma), Location::Registered(window), Landing::Receive(_, receive)) => {
                let into = receive.buffers.slice(0, transfer.len);
                let local = pin(rdma, Lent::ToWrite(&into), Mover::We);
                let start =
                    |local| rdma.start(channel, job(key, Direction::FromPeer, local, window));
                Ok(local.map(start).is_some())
            }
            (Some(rdma), Location::Registered(window), Landing::Regions(segments, _)) => {
                core.lend_regions(rdma, key, (segments.as_slice(), window), Pinned::new(), &[])
            }
            _ => Ok(false),
        };
        match started {
            Ok(true) => core.transfers[key as usize].awaits = Awaits::Card,
            Ok(false) => core.stream_instead(channel, key),
            Err(error) => core.end_transfer(key, Err(error.into())),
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
        (segments, window): (&[RemoteSegment], &RemoteSegments),
        mut local: Pinned,
        regions: &[&Region],
    ) -> Result<bool> {
        let transfer = &self.transfers[key as usize];
        let (rights, direction) = match transfer.header.kind {
            kind::RDMA_READ => (FI_REMOTE_READ, Direction::ToPeer),
            _ => (FI_REMOTE_WRITE, Direction::FromPeer),
        };
        let Some((first, rest)) = segments.split_first() else {
            let lease = rdma.start(transfer.channel, job(key, direction, local, window));
            regions.iter().for_each(|region| region.lend(&lease));
            return Ok(true);
        };
        let lend = |region: &Region, memory: BuffersMut| {
            let memory = match direction {
                Direction::ToPeer => Lent::ToRead(&memory),
                Direction::FromPeer => Lent::ToWrite(&memory),
            };
            let Some(pinned) = pin(rdma, memory, Mover::We) else { return Ok(false) };
            local.extend(pinned);
            self.lend_regions(rdma, key, (rest, window), local, &[regions, &[region]].concat())
        };
        let via = (&self.scope, &Visit::default());
        self.domain.regions().access(first.key, first.address, first.len, rights, via, lend)?
    }

    fn stream_instead(&mut self, channel: ChannelId, key: u32) {
        if self.transfers[key as usize].header.kind != kind::RDMA_READ {
            return self.pull(key);
        }
        if let Transfer { header, landing: Landing::Regions(segments, _), .. } =
            self.transfers.remove(key as usize)
        {
            self.stream_result(channel, &header, segments);
        }
    }

    pub fn on_rdma_request(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.check_context(header)?;
        self.audit_rdma_requests(channel)?;
        let (segments, window) = RemoteSegments::decode(header, payload)?;
        let (window, len) = (RemoteSegments::decode_all(window)?, segments.len());
        if len == 0 || window.len() != len {
            return Err(Violation("an RDMA request whose buffer does not fill its segments"));
        }
        let rights = if header.kind == kind::RDMA_READ { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        if let Err(error) = self.access(channel, &segments, rights, |_, _| Ok(())) {
            self.answer(channel, header, Err(error));
            return Ok(());
        }
        let transfer = Transfer {
            location: Location::Registered(Box::new(window)),
            ..Transfer::new(channel, *header, Landing::Regions(segments, Visit::default()), len)
        };
        let transfer = self.transfers.insert(transfer) as u32;
        self.connections.schedule(channel).replies.push_back(Reply::Fetch { transfer });
        Ok(())
    }

    /// A request holds a transfer until its bytes have moved, so a peer that asks beyond its limit
    /// and sends none would make us grow. They are counted only now and then.
    fn audit_rdma_requests(&self, channel: ChannelId) -> Checked {
        let is_own = |(_, transfer): &(usize, &Transfer)| {
            transfer.channel == channel && matches!(transfer.landing, Landing::Regions(..))
        };
        if self.transfers.len().is_multiple_of(TRANSFERS_PER_AUDIT)
            && self.transfers.iter().filter(is_own).count() > ONE_SIDED_IN_FLIGHT
        {
            return Err(Violation("more RDMA requests than it may have under way"));
        }
        Ok(())
    }

    pub fn on_rdma_ended(&mut self, channel: ChannelId, key: u32, outcome: Result<()>) {
        let Transfer { header, len, .. } = self.transfers[key as usize];
        self.connections[channel].was_heard = true;
        if outcome.is_ok() {
            self.stats.rdma_transfers += 1;
            self.stats.rdma_bytes += len as u64;
            match header.kind {
                kind::ANNOUNCE => self.count_inbound(key, Protocol::RndvRead),
                kind::RDMA_WRITE => self.count_inbound(key, Protocol::RmaRdma),
                _ => {}
            }
        }
        if outcome.is_err() || header.kind != kind::RDMA_READ {
            return self.end_transfer(key, outcome.map_err(Into::into));
        }
        self.transfers.remove(key as usize);
        self.note_remote_read(channel, &header, Protocol::RmaRdma, len);
        self.connections.reply(channel, outcome_frame(kind::ACK, 0, header.id, Ok(())));
    }
}
