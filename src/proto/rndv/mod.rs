//! Inbound bytes that take more than one frame, and have somewhere to go.
#![forbid(unsafe_code)]

mod cma;
pub mod ipc;
pub mod rdma;

use std::sync::Arc;

use super::completion::{ErrorDetail, Outcome};
use super::conn::Following;
use super::engine::Core;
use super::rx::{Envelope, Receive};
use super::wire::{Location, RemoteSegments, flag, kind, outcome_frame, outcome_of};
use crate::abi::FI_REMOTE_WRITE;
use crate::error::{Error, Result};
use crate::hmem::{Scope, Visit};
use crate::link::api::{Checked, Header, LaneId, Violation};
use crate::object::buffer::BuffersMut;
use crate::object::region::Regions;
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

/// The domain's regions, and the GPU settings of the endpoint that reaches them.
type Reach<'a> = (&'a Regions, &'a Arc<Scope>);

pub enum Destination {
    Receive(Envelope, Receive),
    /// Checked anew for each piece, so that closing a region ends the write.
    Regions(RemoteSegments, Visit),
    Nowhere,
}

impl Destination {
    pub fn message(envelope: Envelope, receive: Option<Receive>) -> Self {
        receive.map_or(Self::Nowhere, |receive| Self::Receive(envelope, receive))
    }
}

/// Which frames may name a transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaits {
    /// None: it is the one that follows, or is yet to be fetched.
    Nothing,
    Stream,
    SendersPart,
    /// None: the network card is moving it.
    Card,
}

pub struct RndvOp {
    pub lane: LaneId,
    /// The header of the request.
    pub header: Header,
    pub landing: Destination,
    pub len: usize,
    pub received: usize,
    /// After an error the rest of the bytes are dropped.
    pub outcome: Result<()>,
    /// `fi_cancel` came too late to stop it.
    pub is_cancelled: bool,
    pub awaits: Awaits,
    pub location: Location,
}

impl RndvOp {
    pub fn new(lane: LaneId, header: Header, landing: Destination, len: usize) -> Self {
        Self {
            lane,
            header,
            landing,
            len,
            received: 0,
            outcome: Ok(()),
            is_cancelled: false,
            awaits: Awaits::Nothing,
            location: Location::Unsaid,
        }
    }

    /// Calls `use_it` with the memory that the next bytes go to, and their place in it.
    fn with_memory<R>(
        &self,
        (regions, scope): Reach,
        use_it: impl FnOnce(&BuffersMut, usize) -> R,
    ) -> Option<Result<R>> {
        self.outcome.ok()?;
        match &self.landing {
            Destination::Receive(_, receive) if self.received < receive.buffers.len() => {
                Some(Ok(use_it(&receive.buffers, self.received)))
            }
            Destination::Regions(segments, visit) => segments.at(self.received).map(|segment| {
                regions.access(
                    segment.key,
                    segment.address,
                    segment.len,
                    FI_REMOTE_WRITE,
                    (scope, visit),
                    |_, memory| use_it(&memory, 0),
                )
            }),
            _ => None,
        }
    }

    pub fn land(&mut self, regions: Reach, mut bytes: SharedBytes<'_>) {
        while !bytes.is_empty() {
            let write = |memory: &BuffersMut, at: usize| {
                memory.write_at(at, bytes)?;

                Ok(bytes.len().min(memory.len() - at))
            };
            let written = self.with_memory(regions, write).map_or(Ok(bytes.len()), Result::flatten);
            self.outcome = self.outcome.and(written.map(drop));
            let written = written.unwrap_or(bytes.len());
            self.received += written;
            bytes = bytes.split_at(written).1;
        }
    }
}

impl Core {
    /// Has the bytes that follow the peer's latest request go to `rndv`.
    pub fn follow(&mut self, rndv: RndvOp) {
        let connection = &mut self.connections[rndv.lane];
        connection.following = Some(Following::RndvOp(self.rndv_ops.insert(rndv) as u32));
    }

    fn count_inbound(&mut self, key: u32, protocol: Protocol) {
        let RndvOp { lane, len, .. } = self.rndv_ops[key as usize];
        self.connections[lane].counts.add(protocol, Way::Received, len);
    }

    pub fn rndv_awaiting(
        &mut self,
        lane: LaneId,
        key: u32,
        awaits: Awaits,
    ) -> Checked<&mut RndvOp> {
        let rndv = self.rndv_ops.get_mut(key as usize);
        let rndv = rndv.filter(|rndv| rndv.lane == lane && rndv.awaits == awaits);
        rndv.ok_or(Violation("bytes that we did not ask for"))
    }

    /// What a `DATA` or `ABORT` frame is for, unless that is a read.
    fn stream_target(&mut self, lane: LaneId, header: &Header) -> Checked<Following> {
        if header.flags & flag::MULTI_FRAGMENT != 0 {
            return self.connections[lane]
                .following
                .ok_or(Violation("a stream that is out of place"));
        }
        self.rndv_awaiting(lane, header.id, Awaits::Stream)?;
        Ok(Following::RndvOp(header.id))
    }

    /// Lets `land` add up to `most` bytes to a transfer, and ends the transfer with its last.
    fn advance<R>(
        &mut self,
        key: u32,
        most: usize,
        land: impl FnOnce(&mut RndvOp, Reach) -> R,
    ) -> Checked<R> {
        let rndv = &mut self.rndv_ops[key as usize];
        if most > rndv.len - rndv.received {
            return Err(Violation("more bytes than it announced"));
        }
        let result = land(rndv, (self.domain.regions(), &self.scope));
        if rndv.received == rndv.len {
            match (rndv.outcome, rndv.header.kind, rndv.header.flags & flag::MULTI_FRAGMENT) {
                (Ok(()), kind::RTS, 0) => self.count_inbound(key, Protocol::RndvStream),
                // An eager message was counted at its first frame.
                (Err(_), ..) | (_, kind::RTS, _) => {}
                _ => self.count_inbound(key, Protocol::RmaAm),
            }
            self.end_rndv(key, Ok(()));
        }
        Ok(result)
    }

    pub fn on_stream(&mut self, lane: LaneId, header: &Header, bytes: SharedBytes<'_>) -> Checked {
        if header.flags & flag::RESULT != 0 {
            return self.on_result(lane, header.id, bytes.len(), |into, at| {
                into.write_at(at, bytes).map(|()| bytes.len())
            });
        }
        match self.stream_target(lane, header)? {
            Following::UnexpectedMsg(key) => self.fill_unexpected(lane, key, bytes),
            Following::RndvOp(key) => {
                self.advance(key, bytes.len(), |rndv, regions| rndv.land(regions, bytes))
            }
        }
    }

    /// See `Sink::stream_in_place`.
    pub fn on_stream_in_place(
        &mut self,
        lane: LaneId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        self.connections[lane].was_heard = true;
        let read_into = |memory: &BuffersMut, at: usize| {
            memory.host_iovecs_mut(at, limit).map(|memory| read(&memory))
        };
        if header.flags & flag::RESULT != 0 {
            let mut landed = None;
            self.on_result(lane, header.id, limit, |into, at| {
                landed = read_into(into, at);
                Ok(landed.unwrap_or(0))
            })?;
            return Ok(landed.is_some());
        }
        let Following::RndvOp(key) = self.stream_target(lane, header)? else {
            return Ok(false);
        };
        self.advance(key, limit, |rndv, regions| {
            let landed = rndv.with_memory(regions, read_into).and_then(Result::ok).flatten();
            rndv.received += landed.unwrap_or(0);
            landed.is_some()
        })
    }

    pub fn on_abort(&mut self, lane: LaneId, header: &Header) -> Checked {
        let error = outcome_of(header).err().ok_or(Violation("an abort with no error"))?;
        let cause = match error {
            Error::CONNRESET => "it closed its endpoint or exited in the middle of the message",
            _ => "it could not read its own buffer",
        };
        let detail = self.blame(lane, error, cause);
        match self.stream_target(lane, header)? {
            Following::RndvOp(key) => self.end_rndv(key, Err(detail)),
            Following::UnexpectedMsg(key) => {
                self.connections[lane].following = None;
                let request = self.unexpected_msg(key).envelope.header;
                self.acknowledge(lane, &request, Err(error));
                self.lose_unexpected(key, &detail);
            }
        }
        Ok(())
    }

    /// Reports a transfer here and, while its lane is open, to its sender.
    pub fn end_rndv(&mut self, key: u32, outcome: Outcome) {
        let RndvOp { lane, header, landing, outcome: landed, is_cancelled, .. } =
            self.rndv_ops.remove(key as usize);
        let outcome = outcome.and(match &landing {
            Destination::Receive(_, Receive { buffers, .. }) => {
                landed.and(buffers.settle()).map_err(|error| ErrorDetail::in_memory(error, buffers))
            }
            Destination::Regions(_, visit) => landed.and(visit.settle()).map_err(ErrorDetail::from),
            Destination::Nowhere => landed.map_err(ErrorDetail::from),
        });
        let answer = outcome.as_ref().map_err(|detail| detail.error).copied();
        if let Some(connection) = self.connections.get_mut(lane) {
            connection.following.take_if(|following| *following == Following::RndvOp(key));
            match &landing {
                Destination::Regions(segments, _) => {
                    self.connections.reply(lane, outcome_frame(kind::ACK, 0, header.id, answer));
                    if answer.is_ok() {
                        self.note_remote_write(lane, &header, segments);
                    }
                }
                _ => self.acknowledge(lane, &header, answer),
            }
        }
        if let Destination::Receive(envelope, Receive { rx_info, buffers }) = landing {
            let outcome = outcome.map_err(|detail| {
                if is_cancelled { ErrorDetail { error: Error::CANCELED, ..detail } } else { detail }
            });
            self.end_receive(&envelope, rx_info, (buffers.start(), buffers.len()), outcome);
        }
    }
}
