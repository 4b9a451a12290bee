//! Inbound bytes that take more than one frame, and have somewhere to go.
//!
//! Every mover ends in `Core::note_moved`, and falls back from there to a stream.
#![forbid(unsafe_code)]

mod copy;
mod device;
pub mod mover;
mod rdma;
mod stream;

use std::collections::VecDeque;

use slab::Slab;

use self::device::Inflow;
use self::mover::Moved;
use super::completion::Outcome;
use super::conn::ConnId;
use super::engine::{Core, Engine};
use super::rma::device::Serving;
use super::rx::{Envelope, Following, Receive};
use super::ticket::{Ticket, Tickets};
use super::tx::queue::Reply;
use super::wire::{Location, Queue, RemoteSegments, flag, head_of, kind};
use crate::error::{Error, Failure, Result};
use crate::hmem::Visit;
use crate::link::api::{Checked, Header, Violation};
use crate::stats::{Protocol, Way};

enum Destination {
    Receive(Envelope, Receive),
    /// Checked anew for each piece, so that closing a region ends the write.
    Regions(RemoteSegments, Visit),
    /// A short read or an atomic on a device, for which no bytes come.
    Serving(Box<Serving>),
    Nowhere,
}

/// Which frames may name a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaits {
    /// None: it is the one that follows, or is yet to be started.
    Nothing,
    Stream,
    /// None: the network card is moving it.
    Card,
    /// None: a device is copying it by IPC.
    PeerCopy,
    /// Likewise, and into the memory of a peer that is held meanwhile.
    CopyIntoPeer,
    /// None: all of it has come, and a device is copying the last bytes.
    Landing,
}

struct RndvOp {
    conn: ConnId,
    /// The header of the request.
    header: Header,
    landing: Destination,
    len: usize,
    received: usize,
    /// The last bytes of a pipeline, which its stream need not bring.
    copied: usize,
    /// Only a pipeline has one.
    ticket: Option<Ticket>,
    /// After an error the rest of the bytes are dropped.
    outcome: Result<()>,
    /// `fi_cancel` came too late to stop it.
    is_cancelled: bool,
    /// A request of its peer waits until it has landed.
    is_followed: bool,
    awaits: Awaits,
    location: Location,
}

impl RndvOp {
    #[inline(always)]
    fn new(conn: ConnId, header: Header, landing: Destination, len: usize) -> Self {
        Self {
            conn,
            header,
            landing,
            len,
            received: 0,
            copied: 0,
            ticket: None,
            outcome: Ok(()),
            is_cancelled: false,
            is_followed: false,
            awaits: Awaits::Nothing,
            location: Location::Unsaid,
        }
    }

    /// With no receive, the message is dropped.
    #[inline(always)]
    fn message(conn: ConnId, envelope: Envelope, receive: Option<Receive>, len: usize) -> Self {
        let landing = receive.map_or(Destination::Nowhere, |it| Destination::Receive(envelope, it));
        Self::new(conn, envelope.header, landing, len)
    }
}

#[derive(Default)]
pub struct RndvTable {
    ops: Slab<RndvOp>,
    /// Those that wait for a device, oldest first.
    on_device: Vec<u32>,
    /// The streams that have brought more than their devices can take. Some may have ended.
    congested: Vec<Inflow>,
    /// Oldest first. Some may have ended.
    pipelines: VecDeque<(u32, Ticket)>,
    /// Those of their streams, late ones too: a sender of those is about to go on to the next.
    pieces: u64,
    tickets: Tickets,
}

impl RndvTable {
    #[inline(always)]
    pub fn has_pipelines(&self) -> bool {
        !self.pipelines.is_empty()
    }

    pub fn note_piece(&mut self) {
        self.pieces += 1;
    }

    pub fn holds(&self, key: u32, ticket: Ticket) -> bool {
        self.ops.get(key as usize).is_some_and(|rndv| rndv.ticket == Some(ticket))
    }

    /// The messages that are landing in receives.
    pub fn receives(&self) -> impl Iterator<Item = (ConnId, &Envelope)> {
        self.ops.iter().filter_map(|(_, rndv)| match &rndv.landing {
            Destination::Receive(envelope, _) => Some((rndv.conn, envelope)),
            _ => None,
        })
    }

    pub fn uses(&self, conn: ConnId) -> bool {
        self.ops.iter().any(|(_, rndv)| rndv.conn == conn)
    }

    /// Has a receive that can no longer be stopped count as cancelled if it fails.
    pub fn cancel_late(&mut self, context: usize) -> bool {
        let found = self.ops.iter_mut().find(|(_, rndv)| {
            matches!(&rndv.landing, Destination::Receive(envelope, receive)
                if receive.has_context(context) && envelope.place().queue != Queue::Internal)
        });
        found.map(|(_, rndv)| rndv.is_cancelled = true).is_some()
    }

    fn awaiting(&mut self, conn: ConnId, key: u32, awaits: Awaits) -> Checked<&mut RndvOp> {
        let rndv = self.ops.get_mut(key as usize);
        let rndv = rndv.filter(|rndv| rndv.conn == conn && rndv.awaits == awaits);
        rndv.ok_or(Violation("bytes that we did not ask for"))
    }

    #[cfg(any(test, fuzzing))]
    pub fn is_unused(&self) -> bool {
        self.ops.is_empty()
    }
}

impl Engine {
    /// Gets the bytes, in the way that their location allows.
    pub fn move_rndv(&mut self, key: u32) {
        let rndv = &self.core.rndv.ops[key as usize];
        let moved = match &rndv.location {
            _ if rndv.len == 0 => return self.core.end_rndv(key, Ok(())),
            Location::Unsaid => Moved::Refused,
            Location::Host(_) | Location::Device(_) => self.copy_rndv(key),
            Location::Registered(theirs) => {
                (self.transport.rdma(self.core.conns[rndv.conn].lane()))
                    .map_or(Moved::Refused, |rdma| self.core.start_rdma(rdma, key, theirs))
            }
        };
        self.core.note_moved(key, moved);
    }
}

impl Core {
    /// For a matched message whose bytes are at its sender.
    pub fn start_rndv(
        &mut self,
        conn: ConnId,
        envelope: Envelope,
        receive: Option<Receive>,
        location: Location,
    ) {
        let len = receive.as_ref().map_or(0, |receive| receive.buffers.len().min(envelope.len));
        let mut rndv = RndvOp { location, ..RndvOp::message(conn, envelope, receive, len) };
        if head_of(&rndv.header) > 0 {
            // It was dropped. Some byte must be asked for, so that the answer comes after it.
            (rndv.len, rndv.location) = (len.max(1), Location::Unsaid);
            rndv.header.flags &= !flag::HEAD;
        }
        self.queue_rndv(rndv);
        self.offer_to_held();
    }

    /// A `Sink` cannot call the transport, so `move_rndv` runs in the connection's next turn.
    #[inline(always)]
    fn queue_rndv(&mut self, rndv: RndvOp) {
        let queue = &mut self.conns.schedule(rndv.conn).tx;
        queue.owe(Reply::Rendezvous(self.rndv.ops.insert(rndv) as u32));
    }

    /// For a matched message whose bytes, or head, follow its `RTS`. Those in `first` have come already.
    pub fn follow_message(
        &mut self,
        conn: ConnId,
        envelope: Envelope,
        receive: Option<Receive>,
        first: &[u8],
    ) {
        let head = head_of(&envelope.header);
        let room = receive.as_ref().map_or(0, |receive| receive.buffers.len());
        // All that follows is taken, so that the answer comes after it.
        let len = if head > 0 { room.clamp(head, envelope.len) } else { envelope.len };
        let mut rndv = RndvOp::message(conn, envelope, receive, len);
        rndv.land((self.domain.regions(), &self.scope), first.into());
        if head == 0 {
            return self.follow(rndv);
        }
        let key = self.rndv.ops.insert(rndv) as u32;
        if first.len() < head {
            self.conns[conn].rx.follow(Following::RndvOp(key));
        }
        if len > head {
            self.note_moved(key, Moved::Refused);
            self.offer_to_held();
        } else {
            self.end_if_whole(key);
        }
    }

    pub fn drop_following(&mut self, conn: ConnId, len: usize) {
        let dropped = RndvOp::new(conn, Header::default(), Destination::Nowhere, len);
        self.follow(RndvOp { outcome: Err(Error::CANCELED), ..dropped });
    }

    /// For a write whose bytes follow. They are dropped unless it is `allowed`.
    pub fn follow_write(
        &mut self,
        conn: ConnId,
        header: Header,
        to: RemoteSegments,
        allowed: Result<()>,
    ) {
        let (len, landing) = (to.len(), Destination::Regions(to, Visit::default()));
        self.follow(RndvOp { outcome: allowed, ..RndvOp::new(conn, header, landing, len) });
    }

    fn follow(&mut self, rndv: RndvOp) {
        let connection = &mut self.conns[rndv.conn];
        connection.rx.follow(Following::RndvOp(self.rndv.ops.insert(rndv) as u32));
    }

    #[inline(always)]
    fn note_moved(&mut self, key: u32, moved: Moved) {
        let rndv = &mut self.rndv.ops[key as usize];
        let RndvOp { conn, header, len, .. } = *rndv;
        let is_read = header.kind == kind::RDMA_READ;
        match moved {
            Moved::Started(Awaits::PeerCopy) => self.await_device(key, Awaits::PeerCopy),
            Moved::Started(awaits) => rndv.awaits = awaits,
            Moved::Failed(error) => {
                rndv.outcome = Err(error);
                self.end_rndv(key, Ok(()));
            }
            Moved::Done(protocol) if is_read => {
                self.rndv.ops.remove(key as usize);
                self.note_remote_read(conn, header.context, protocol, len);
                self.answer(conn, &header, Ok(()));
            }
            Moved::Done(protocol) => {
                let is_copy = matches!(protocol, Protocol::RndvCma | Protocol::RndvIpc);
                self.stats.copied_directly += u64::from(is_copy);
                self.conns[conn].counts.add(protocol, Way::Received, len);
                self.end_rndv(key, Ok(()));
            }
            Moved::Refused if is_read => {
                if let Destination::Regions(from, _) = self.rndv.ops.remove(key as usize).landing {
                    self.stream_result(conn, &header, from);
                }
            }
            Moved::Refused => {
                rndv.awaits = Awaits::Stream;
                self.stats.pulled += 1;
                self.ask_for_stream(key);
            }
        }
    }

    fn ask_for_stream(&mut self, key: u32) {
        let RndvOp { conn, header: request @ Header { id, .. }, len, ticket, .. } =
            self.rndv.ops[key as usize];
        let (tag, data) = (u64::from(key) | Ticket::encode(ticket), len as u64);
        let flags = if head_of(&request) > 0 { flag::HEAD } else { 0 };
        self.conns.reply(conn, Header { kind: kind::CTS, flags, id, tag, data, context: 0 });
    }

    /// The initiator has done the rest of the write that this piece belongs to.
    pub fn forgo_write(&mut self, conn: ConnId, piece: &Header) {
        if let Some(following @ Following::RndvOp(key)) = self.conns[conn].rx.following()
            && let RndvOp { header, landing: Destination::Regions(_, visit), .. } =
                &self.rndv.ops[key as usize]
            && (piece.kind, piece.id) == (kind::DATA, header.id)
        {
            // The initiator reaches no device, and so this has nothing to report.
            let _ = visit.settle();
            self.conns[conn].rx.stop_following(following);
            self.rndv.ops.remove(key as usize);
        }
    }

    /// Fails every transfer of a connection that has ended.
    pub fn fail_rndvs(&mut self, conn: ConnId, detail: &Failure) {
        let own = self.rndv.ops.iter().filter(|(_, rndv)| rndv.conn == conn);
        for key in own.map(|(key, _)| key as u32).collect::<Vec<_>>() {
            self.rndv.on_device.retain(|&other| other != key);
            self.end_rndv(key, Err(detail.clone()));
        }
    }

    /// Reports a transfer here and, while its connection is open, to its sender.
    fn end_rndv(&mut self, key: u32, outcome: Outcome) {
        let RndvOp { conn, header, landing, outcome: landed, is_cancelled, .. } =
            self.rndv.ops.remove(key as usize);
        if let Destination::Serving(serving) = landing {
            // If its connection has ended, nobody is left to answer.
            return outcome.map_or((), |()| self.end_serving(conn, &header, *serving));
        }
        let outcome = outcome.and(match &landing {
            Destination::Receive(_, Receive { buffers, .. }) => {
                landed.and(buffers.settle()).map_err(|error| Failure::in_memory(error, buffers))
            }
            Destination::Regions(_, visit) => landed.and(visit.settle()).map_err(Failure::from),
            _ => landed.map_err(Failure::from),
        });
        let answer = outcome.as_ref().map_err(|detail| detail.error).copied();
        if let Some(connection) = self.conns.get_mut(conn) {
            connection.rx.stop_following(Following::RndvOp(key));
            match &landing {
                // Only the end of its connection brings an offer here.
                Destination::Regions(..) if header.kind == kind::RMA_COPY => {}
                Destination::Regions(segments, _) => {
                    self.answer(conn, &header, answer);
                    if answer.is_ok() {
                        self.note_remote_write(conn, &header, segments);
                    }
                }
                _ => self.acknowledge(conn, &header, answer),
            }
        }
        if let Destination::Receive(envelope, Receive { rx_info, buffers }) = landing {
            let outcome = outcome.map_err(|detail| detail.cancelled_if(is_cancelled));
            self.end_receive(&envelope, rx_info, (buffers.start(), buffers.len()), outcome);
        }
    }
}
