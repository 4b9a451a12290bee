//! The frame that starts an operation. `fast_path` and `short` are its inline forms.

use super::{Stage, TxOp};
use crate::error::Result;
use crate::link::LinkSet;
use crate::link::api::{Header, LaneId};
use crate::link::caps::LinkFlags;
use crate::mem::Registrations;
use crate::object::buffer::{Buffers, Lent};
use crate::proto::conn::Connection;
use crate::proto::request::Work;
use crate::proto::rndv::mover::{expose, locate, stripe_for};
use crate::proto::select::{self, Memory};
use crate::proto::wire::{Location, Preface, RemoteSegments, Rts, flag, head_of, kind};
use crate::stats::{Protocol, Stats, Way};
use crate::sys::span::copy_bytes;

/// Whether a peer's card may reach an operation's buffer.
pub enum RemoteAccess {
    Undecided,
    /// Undecided, but it goes by frames.
    NotNative,
    Hidden,
    /// It is native, through the link's buffers. An inject has its payload, in case it is repeated.
    Bounced(Option<Box<[u8]>>),
    Rkeys(Box<(RemoteSegments, Registrations)>),
}

/// The length of a payload made of `preface` and `parts`, and what fills it.
#[inline(always)]
fn gather<'a>(
    preface: &'a Preface,
    parts: [Option<&'a Buffers>; 2],
) -> (usize, impl FnOnce(&mut [u8]) -> Result<()>) {
    let len = preface.len() + parts.iter().flatten().map(|part| part.len()).sum::<usize>();
    let fill = move |to: &mut [u8]| {
        copy_bytes(to, preface);
        let mut at = preface.len();
        for part in parts.iter().flatten() {
            part.read_at(0, &mut to[at..at + part.len()])?;
            at += part.len();
        }
        Ok(())
    };
    (len, fill)
}

/// What the frame holds of an operation that fits in one.
#[inline(always)]
fn whole_frame(work: &Work) -> (Preface, [Option<&Buffers>; 2]) {
    match work {
        Work::Message { data, .. } => (Preface::new(), [Some(data), None]),
        Work::Write { data, remote } => (remote.encode(), [Some(data), None]),
        Work::Read { remote, .. } => (remote.encode(), [None, None]),
        Work::Atomic { operand, compare, remote, .. } => {
            (remote.encode(), [Some(operand), Some(compare)])
        }
    }
}

/// The length of an inject's only frame.
pub fn payload_len(work: &Work) -> usize {
    let (preface, parts) = whole_frame(work);
    gather(&preface, parts).0
}

/// A copy of its payload.
pub fn copy_payload(work: &Work) -> Result<Box<[u8]>> {
    let (preface, parts) = whole_frame(work);
    let (len, fill) = gather(&preface, parts);
    let mut copy = vec![0; len].into_boxed_slice();
    fill(&mut copy).map(|()| copy)
}

impl TxOp {
    /// Its buffer, as the peer's card names it.
    #[inline]
    pub(super) fn remote_buffer(&self) -> Option<&RemoteSegments> {
        let RemoteAccess::Rkeys(exposed) = &self.remote_access else { return None };
        Some(&exposed.0)
    }

    /// Registers its buffer if it is to go by RDMA. That waits until it is next to leave, so that
    /// a long queue pins no memory.
    pub(super) fn consider_rdma(&mut self, transport: &mut LinkSet, lane: LaneId) {
        let (memory, kind, may_stripe) = match &self.work {
            Work::Message { data, .. } if self.is_held_back() => {
                (Lent::ToRead(data), kind::RTS, true)
            }
            Work::Write { data, remote } => {
                (Lent::ToRead(data), kind::RDMA_WRITE, remote.as_slice().len() == 1)
            }
            Work::Read { into, .. } => (Lent::ToWrite(into), kind::RDMA_READ, false),
            _ => return,
        };
        let choose = if kind == kind::RTS { select::for_message } else { select::for_rma };
        if matches!(self.remote_access, RemoteAccess::Undecided | RemoteAccess::NotNative)
            && let protocol @ (Protocol::RndvRead | Protocol::RmaRdma) =
                choose(transport.caps(lane), Memory::of(&memory), memory.len())
            && let Some(rdma) = transport.rdma(lane)
        {
            let second = may_stripe.then(|| stripe_for(rdma, lane, memory));
            let exposed = expose(rdma, second.flatten(), memory).map(Box::new);
            self.remote_access = exposed.map_or(RemoteAccess::Hidden, RemoteAccess::Rkeys);
            if self.remote_buffer().is_some() {
                (self.header.kind, self.protocol) = (kind, protocol);
                self.header.flags &= !flag::MULTI_FRAGMENT;
            }
        }
    }

    /// The frame of an operation whose bytes are not in it, which says where they lie if the peer
    /// can get them itself. This settles the protocol.
    #[inline(never)]
    fn announce(&mut self, transport: &mut LinkSet, connection: &Connection) -> (Header, Preface) {
        let (lane, exposed) = (connection.lane(), self.remote_buffer());
        let Some((buffers, remote)) = self.work.as_rma() else {
            let Work::Message { data, .. } = &self.work else { unreachable!("an atomic is whole") };
            let location = match exposed {
                Some(exposed) => Location::Registered(Box::new(exposed.clone())),
                None if self.is_held_back() => locate(transport, lane, data),
                None => Location::Unsaid,
            };
            self.protocol = match location {
                Location::Unsaid if !self.is_held_back() => Protocol::EagerMulti,
                Location::Unsaid => Protocol::RndvStream,
                Location::Host(_) => Protocol::RndvCma,
                Location::Device(_) => Protocol::RndvIpc,
                Location::Registered(_) => Protocol::RndvRead,
            };
            return (self.header, Rts { len: data.len(), location }.encode());
        };
        let mut preface = remote.encode();
        if let Some(exposed) = exposed {
            preface.extend(exposed.encode());
            return (self.header, preface);
        }
        // A copy would overtake a read that the target is still streaming.
        let may_offer = self.protocol != Protocol::RmaAm && connection.tx.streamed_reads == 0;
        let location = if may_offer { locate(transport, lane, buffers) } else { Location::Unsaid };
        if location == Location::Unsaid {
            self.protocol = Protocol::RmaAm;
            return (self.header, preface);
        }
        preface.extend(Rts { len: buffers.len(), location }.encode());
        let way = if matches!(self.work, Work::Read { .. }) { flag::RESULT } else { 0 };
        let flags = self.header.flags & flag::HAS_DATA | way;
        (Header { kind: kind::RMA_COPY, flags, ..self.header }, preface)
    }

    /// Writes the first frame and moves to the next stage. False if the lane is full.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        transport: &mut LinkSet,
        connection: &mut Connection,
        stats: &mut Stats,
    ) -> Result<bool> {
        let follows = self.header.flags & flag::MULTI_FRAGMENT != 0 || head_of(&self.header) > 0;
        let is_whole = !follows && matches!(self.protocol, Protocol::Eager | Protocol::RmaAm);
        let announced = (!is_whole).then(|| self.announce(transport, connection));
        let whole;
        let (header, preface, parts) = match &announced {
            // A short write whose copy cannot be offered is whole after all.
            Some((header, preface)) if follows || self.protocol != Protocol::RmaAm => {
                (header, preface, [None, None])
            }
            _ => {
                whole = whole_frame(&self.work);
                (&self.header, &whole.0, whole.1)
            }
        };
        let (len, fill) = gather(preface, parts);
        let is_written = match &self.copy {
            Some(copy) => connection.out.write_anyhow(transport, header, copy),
            None => connection.out.write(transport, header, len, fill)?,
        };
        if !is_written {
            return Ok(false);
        }
        self.stage = match header.kind {
            kind::RMA_COPY => Stage::Offered,
            _ if follows => Stage::Streaming,
            _ => Stage::Awaiting,
        };
        match (&self.work, self.protocol) {
            (_, Protocol::Eager | Protocol::EagerMulti) => {
                connection.counts.add(self.protocol, Way::Sent, self.work.len());
            }
            // If it is declined it starts again, so it is counted at its answer.
            (_, Protocol::RmaIpc) => {}
            (Work::Message { .. }, _) => stats.rndv_sends += 1,
            (Work::Write { .. }, _) => stats.writes += 1,
            (Work::Read { .. }, _) => stats.reads += 1,
            (Work::Atomic { .. }, _) => stats.atomics += 1,
        }
        if connection.lane().has(LinkFlags::COALESCES) {
            // Alone, it would cost a system call and a segment.
            let Connection { credit, out, .. } = connection;
            credit.return_early(|frame| out.write_frame(transport, frame, &[]));
        }
        connection.tx.note_start(self);
        Ok(true)
    }
}
