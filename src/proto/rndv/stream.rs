//! Bytes that come as `DATA` frames.

use std::sync::Arc;

use super::device::Inflow;
use super::{Awaits, Destination, RndvOp};
use crate::abi::FI_REMOTE_WRITE;
use crate::error::{Error, Result};
use crate::hmem::Scope;
use crate::link::api::{Checked, Header, Violation};
use crate::object::buffer::BuffersMut;
use crate::object::region::Regions;
use crate::proto::conn::ConnId;
use crate::proto::engine::Core;
use crate::proto::rx::Following;
use crate::proto::wire::{RemoteSegment, flag, head_of, kind, outcome_of};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

/// The domain's regions, and the GPU settings of the endpoint that reaches them.
pub(super) type Reach<'a> = (&'a Regions, &'a Arc<Scope>);

impl RndvOp {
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
                let RemoteSegment { key, address, len } = segment;
                let write = |_: &_, memory| use_it(&memory, 0);
                regions.access(key, address, len, FI_REMOTE_WRITE, (scope, visit), write)
            }),
            _ => None,
        }
    }

    pub(super) fn land(&mut self, regions: Reach, mut bytes: SharedBytes<'_>) {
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
    /// What a `DATA` or `ABORT` frame is for, unless that is a read.
    fn stream_target(&mut self, conn: ConnId, header: &Header) -> Checked<Following> {
        if header.flags & flag::MULTI_FRAGMENT != 0 {
            let following = self.conns[conn].rx.following();
            return following.ok_or(Violation("a stream that is out of place"));
        }
        self.rndv.awaiting(conn, header.id, Awaits::Stream)?;
        Ok(Following::RndvOp(header.id))
    }

    /// Lets `land` add up to `most` bytes to a transfer, and ends the transfer with its last.
    pub(super) fn advance<R>(
        &mut self,
        key: u32,
        most: usize,
        land: impl FnOnce(&mut RndvOp, Reach) -> R,
    ) -> Checked<R> {
        let rndv = &mut self.rndv.ops[key as usize];
        if most > rndv.len - rndv.received {
            return Err(Violation("more bytes than it announced"));
        }
        let result = land(rndv, (self.domain.regions(), &self.scope));
        if (1..=rndv.received).contains(&head_of(&rndv.header)) {
            self.conns[rndv.conn].rx.stop_following(Following::RndvOp(key));
        }
        self.end_if_whole(key);
        Ok(result)
    }

    pub(super) fn end_if_whole(&mut self, key: u32) {
        let rndv = &self.rndv.ops[key as usize];
        if rndv.received + rndv.copied < rndv.len {
            return;
        }
        let protocol = match rndv.header.kind {
            _ if rndv.outcome.is_err() => None,
            _ if rndv.ticket.is_some() => Some(Protocol::RndvCma),
            // An eager message was counted at its first frame.
            kind::RTS if rndv.header.flags & flag::MULTI_FRAGMENT != 0 => None,
            kind::RTS => Some(Protocol::RndvStream),
            _ => Some(Protocol::RmaAm),
        };
        if let Some(protocol) = protocol {
            self.conns[rndv.conn].counts.add(protocol, Way::Received, rndv.len);
        }
        if rndv.ticket.is_some() {
            self.stats.copied_directly += 1;
            self.stats.copies_split += u64::from(rndv.received > 0);
            self.conns[rndv.conn].rx.was_computing = rndv.received == 0;
        }
        self.end_once_landed(key);
    }

    pub fn on_stream(&mut self, conn: ConnId, header: &Header, bytes: SharedBytes<'_>) -> Checked {
        if header.flags & flag::RESULT != 0 {
            let land = |into: &BuffersMut, at| into.write_at(at, bytes).map(|()| bytes.len());
            self.on_result(conn, header.id, bytes.len(), land)?;
            self.watch_inflow(Inflow::Read(header.id));
            return Ok(());
        }
        match self.stream_target(conn, header)? {
            Following::UnexpectedMsg(key) => self.fill_unexpected(conn, key, bytes),
            Following::RndvOp(key) => {
                self.advance(key, bytes.len(), |rndv, regions| rndv.land(regions, bytes))?;
                self.watch_inflow(Inflow::Rndv(key));
                Ok(())
            }
        }
    }

    /// See `Sink::stream_in_place`.
    pub fn on_stream_in_place(
        &mut self,
        conn: ConnId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        self.conns[conn].note_heard();
        let read_into = |memory: &BuffersMut, at: usize| {
            memory.host_iovecs_mut(at, limit).map(|memory| read(&memory))
        };
        if header.flags & flag::RESULT != 0 {
            let mut landed = None;
            self.on_result(conn, header.id, limit, |into, at| {
                landed = read_into(into, at);
                Ok(landed.unwrap_or(0))
            })?;
            return Ok(landed.is_some());
        }
        let Following::RndvOp(key) = self.stream_target(conn, header)? else { return Ok(false) };
        self.advance(key, limit, |rndv, regions| {
            let landed = rndv.with_memory(regions, read_into).and_then(Result::ok).flatten();
            rndv.received += landed.unwrap_or(0);
            landed.is_some()
        })
    }

    pub fn on_abort(&mut self, conn: ConnId, header: &Header) -> Checked {
        let error = outcome_of(header).err().ok_or(Violation("an abort with no error"))?;
        let cause = match error {
            Error::CONNRESET => "it closed its endpoint or exited in the middle of the message",
            _ => "it could not read its own buffer",
        };
        let detail = self.blame(conn, error, cause);
        match self.stream_target(conn, header)? {
            Following::RndvOp(key) => self.end_rndv(key, Err(detail)),
            Following::UnexpectedMsg(key) => self.abort_unexpected(conn, key, &detail),
        }
        Ok(())
    }
}
