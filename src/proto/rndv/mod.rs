//! Inbound bytes that take more than one frame, and have somewhere to go.
#![forbid(unsafe_code)]

mod cma;
pub mod ipc;
pub mod rdma;

use std::sync::Arc;

use super::completion::{Outcome, Problem};
use super::conn::Following;
use super::engine::Core;
use super::rx::{Envelope, Receive};
use super::wire::{Location, RemoteSegments, flag, kind, outcome_frame, outcome_of};
use crate::abi::FI_REMOTE_WRITE;
use crate::error::{Error, Result};
use crate::hmem::{Scope, Visit};
use crate::link::api::{ChannelId, Checked, Header, Violation};
use crate::object::buffer::BuffersMut;
use crate::object::region::Regions;
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

/// The domain's regions, and the GPU settings of the endpoint that reaches them.
type Reach<'a> = (&'a Regions, &'a Arc<Scope>);

pub enum Landing {
    Receive(Envelope, Receive),
    /// Checked anew for each piece, so that closing a region ends the write.
    Regions(RemoteSegments, Visit),
    Nowhere,
}

impl Landing {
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
    SendersShare,
    /// None: the network card is moving it.
    Card,
}

pub struct Transfer {
    pub channel: ChannelId,
    /// The header of the request.
    pub header: Header,
    pub landing: Landing,
    pub len: usize,
    pub received: usize,
    /// After an error the rest of the bytes are dropped.
    pub outcome: Result<()>,
    /// `fi_cancel` came too late to stop it.
    pub is_cancelled: bool,
    pub awaits: Awaits,
    pub location: Location,
}

impl Transfer {
    pub fn new(channel: ChannelId, header: Header, landing: Landing, len: usize) -> Self {
        Self {
            channel,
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
            Landing::Receive(_, receive) if self.received < receive.buffers.len() => {
                Some(Ok(use_it(&receive.buffers, self.received)))
            }
            Landing::Regions(segments, visit) => segments.at(self.received).map(|segment| {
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
    /// Has the bytes that follow the peer's latest request go to `transfer`.
    pub fn follow(&mut self, transfer: Transfer) {
        let connection = &mut self.connections[transfer.channel];
        connection.following = Some(Following::Transfer(self.transfers.insert(transfer) as u32));
    }

    fn count_inbound(&mut self, key: u32, protocol: Protocol) {
        let Transfer { channel, len, .. } = self.transfers[key as usize];
        self.connections[channel].counts.add(protocol, Way::Received, len);
    }

    pub fn transfer_awaiting(
        &mut self,
        channel: ChannelId,
        key: u32,
        awaits: Awaits,
    ) -> Checked<&mut Transfer> {
        let transfer = self.transfers.get_mut(key as usize);
        let transfer =
            transfer.filter(|transfer| transfer.channel == channel && transfer.awaits == awaits);
        transfer.ok_or(Violation("bytes that we did not ask for"))
    }

    /// What a `STREAM` or `ABORT` frame is for, unless that is a read.
    fn stream_target(&mut self, channel: ChannelId, header: &Header) -> Checked<Following> {
        if header.flags & flag::FOLLOWS != 0 {
            return self.connections[channel]
                .following
                .ok_or(Violation("a stream that is out of place"));
        }
        self.transfer_awaiting(channel, header.id, Awaits::Stream)?;
        Ok(Following::Transfer(header.id))
    }

    /// Lets `land` add up to `most` bytes to a transfer, and ends the transfer with its last.
    fn advance<R>(
        &mut self,
        key: u32,
        most: usize,
        land: impl FnOnce(&mut Transfer, Reach) -> R,
    ) -> Checked<R> {
        let transfer = &mut self.transfers[key as usize];
        if most > transfer.len - transfer.received {
            return Err(Violation("more bytes than it announced"));
        }
        let result = land(transfer, (self.domain.regions(), &self.scope));
        if transfer.received == transfer.len {
            match (transfer.outcome, transfer.header.kind, transfer.header.flags & flag::FOLLOWS) {
                (Ok(()), kind::ANNOUNCE, 0) => self.count_inbound(key, Protocol::RndvStream),
                // An eager message was counted at its first frame.
                (Err(_), ..) | (_, kind::ANNOUNCE, _) => {}
                _ => self.count_inbound(key, Protocol::RmaAm),
            }
            self.end_transfer(key, Ok(()));
        }
        Ok(result)
    }

    pub fn on_stream(
        &mut self,
        channel: ChannelId,
        header: &Header,
        bytes: SharedBytes<'_>,
    ) -> Checked {
        if header.flags & flag::RESULT != 0 {
            return self.on_result(channel, header.id, bytes.len(), |into, at| {
                into.write_at(at, bytes).map(|()| bytes.len())
            });
        }
        match self.stream_target(channel, header)? {
            Following::Arrival(key) => self.fill_arrival(channel, key, bytes),
            Following::Transfer(key) => {
                self.advance(key, bytes.len(), |transfer, regions| transfer.land(regions, bytes))
            }
        }
    }

    /// See `Sink::stream_in_place`.
    pub fn on_stream_in_place(
        &mut self,
        channel: ChannelId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        self.connections[channel].was_heard = true;
        let read_into = |memory: &BuffersMut, at: usize| {
            memory.host_iovecs_mut(at, limit).map(|memory| read(&memory))
        };
        if header.flags & flag::RESULT != 0 {
            let mut landed = None;
            self.on_result(channel, header.id, limit, |into, at| {
                landed = read_into(into, at);
                Ok(landed.unwrap_or(0))
            })?;
            return Ok(landed.is_some());
        }
        let Following::Transfer(key) = self.stream_target(channel, header)? else {
            return Ok(false);
        };
        self.advance(key, limit, |transfer, regions| {
            let landed = transfer.with_memory(regions, read_into).and_then(Result::ok).flatten();
            transfer.received += landed.unwrap_or(0);
            landed.is_some()
        })
    }

    pub fn on_abort(&mut self, channel: ChannelId, header: &Header) -> Checked {
        let error = outcome_of(header).err().ok_or(Violation("an abort with no error"))?;
        let cause = match error {
            Error::CONNRESET => "it closed its endpoint or exited in the middle of the message",
            _ => "it could not read its own buffer",
        };
        let problem = self.blame(channel, error, cause);
        match self.stream_target(channel, header)? {
            Following::Transfer(key) => self.end_transfer(key, Err(problem)),
            Following::Arrival(key) => {
                self.connections[channel].following = None;
                let request = self.arrival(key).envelope.header;
                self.acknowledge(channel, &request, Err(error));
                self.lose_arrival(key, &problem);
            }
        }
        Ok(())
    }

    /// Reports a transfer here and, while its channel is open, to its sender.
    pub fn end_transfer(&mut self, key: u32, outcome: Outcome) {
        let Transfer { channel, header, landing, outcome: landed, is_cancelled, .. } =
            self.transfers.remove(key as usize);
        let outcome = outcome.and(match &landing {
            Landing::Receive(_, Receive { buffers, .. }) => {
                landed.and(buffers.settle()).map_err(|error| Problem::in_memory(error, buffers))
            }
            Landing::Regions(_, visit) => landed.and(visit.settle()).map_err(Problem::from),
            Landing::Nowhere => landed.map_err(Problem::from),
        });
        let answer = outcome.as_ref().map_err(|problem| problem.error).copied();
        if let Some(connection) = self.connections.get_mut(channel) {
            connection.following.take_if(|following| *following == Following::Transfer(key));
            match &landing {
                Landing::Regions(segments, _) => {
                    self.connections.reply(channel, outcome_frame(kind::ACK, 0, header.id, answer));
                    if answer.is_ok() {
                        self.note_remote_write(channel, &header, segments);
                    }
                }
                _ => self.acknowledge(channel, &header, answer),
            }
        }
        if let Landing::Receive(envelope, Receive { receipt, buffers }) = landing {
            let outcome = outcome.map_err(|problem| {
                if is_cancelled { Problem { error: Error::CANCELED, ..problem } } else { problem }
            });
            self.end_receive(&envelope, receipt, (buffers.start(), buffers.len()), outcome);
        }
    }
}
