//! Serving peers' reads, writes and atomics. Every access goes through `Regions::access`.

use super::fast_path::{atomic_rights, split_values};
use crate::abi::{
    FI_ATOMIC, FI_REMOTE_CQ_DATA, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA, FI_RMA_EVENT,
};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::hmem::Visit;
use crate::limits::{ATOMIC_SIZE, ORDERED_READ_SIZE};
use crate::link::api::{Checked, Header, Violation};
use crate::object::atomic::{Kind, Operation};
use crate::object::buffer::BuffersMut;
use crate::object::cq::Completion;
use crate::object::region::{Region, name_rights};
use crate::proto::completion::Counted;
use crate::proto::conn::ConnId;
use crate::proto::engine::Core;
use crate::proto::rx::bounce::BounceBuffer;
use crate::proto::rx::notices::Notice;
use crate::proto::ticket::Ticket;
use crate::proto::tx::queue::Reply;
use crate::proto::wire::{RemoteSegment, RemoteSegments, flag, kind, outcome_frame};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

impl Core {
    /// Calls `use_it` with each segment's memory and its place among them all. A refused
    /// operation touches none.
    #[inline]
    pub fn access(
        &self,
        conn: ConnId,
        segments: &RemoteSegments,
        rights: u64,
        mut use_it: impl FnMut(&BuffersMut, usize) -> Result<()>,
    ) -> Result<()> {
        let (regions, via) = (self.domain.regions(), (&self.scope, &Visit::default()));
        let refuse = |segment, error| self.log_refusal(conn, segment, rights, error);
        for later in segments.as_slice().iter().skip(1) {
            regions
                .access(later.key, later.address, later.len, rights, via, |_, _| ())
                .inspect_err(|&error| refuse(later, error))?;
        }
        let mut place = 0;
        for segment in segments.as_slice() {
            let RemoteSegment { key, address, len } = *segment;
            let used = regions.access(key, address, len, rights, via, |_, it| use_it(&it, place));
            used.flatten().inspect_err(|&error| refuse(segment, error))?;
            place += segment.len;
        }
        Ok(())
    }

    #[cold]
    fn log_refusal(&self, conn: ConnId, segment: &RemoteSegment, rights: u64, error: Error) {
        let RemoteSegment { address, len, key } = *segment;
        log!(
            Warn,
            self.domain.provider(),
            Mr,
            "refused a remote access from {} to key {key:#x}, address {address:#x}, length {len}, \
             for {}: {error}; {}",
            self.address_of(conn),
            name_rights(rights),
            self.domain.regions().describe(key),
        );
    }

    #[inline]
    pub fn answer(&mut self, conn: ConnId, header: &Header, outcome: Result<()>) {
        self.conns.reply(conn, outcome_frame(kind::ACK, 0, header.id, outcome));
    }

    pub fn on_write(&mut self, conn: ConnId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        self.rx.check_context(header)?;
        let (segments, bytes) = RemoteSegments::decode(header, payload)?;
        if header.flags & flag::MULTI_FRAGMENT != 0 {
            if segments.len() == 0 || self.conns[conn].rx.following().is_some() {
                return Err(Violation("a stream that is out of place"));
            }
            let outcome = self.access(conn, &segments, FI_REMOTE_WRITE, |_, _| Ok(()));
            self.follow_write(conn, *header, segments, outcome);
            return Ok(());
        }
        if bytes.len() != segments.len() {
            return Err(Violation("a write whose bytes do not fill its segments"));
        }
        if self.has_hmem() && !bytes.is_empty() {
            let allowed = self.access(conn, &segments, FI_REMOTE_WRITE, |_, _| Ok(()));
            return self.land_write_on_device(conn, (header, segments), allowed, bytes);
        }
        let write = |memory: &BuffersMut, place| memory.write_at(0, bytes.split_at(place).1);
        let outcome = self.access(conn, &segments, FI_REMOTE_WRITE, write);
        if outcome.is_ok() {
            self.conns[conn].counts.add(Protocol::RmaAm, Way::Received, segments.len());
            self.note_remote_write(conn, header, &segments);
        }
        self.answer(conn, header, outcome);
        Ok(())
    }

    pub fn on_read(&mut self, conn: ConnId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        self.rx.check_context(header)?;
        let (segments, _) = RemoteSegments::decode(header, payload)?;
        let len = segments.len();
        let outcome = if len > ORDERED_READ_SIZE {
            self.access(conn, &segments, FI_REMOTE_READ, |_, _| Ok(()))
                .map(|()| self.stream_result(conn, header, segments))
        } else if self.has_hmem() && self.serve_on_device(conn, (header, &segments), None) {
            Ok(())
        } else {
            let mut bytes = self.bounces.take(len);
            self.access(conn, &segments, FI_REMOTE_READ, |memory, place| {
                memory.read_at(0, &mut bytes[place..place + memory.len()])
            })
            .map(|()| self.answer_read(conn, header, bytes))
        };
        outcome.unwrap_or_else(|error| self.refuse(conn, header, error));
        Ok(())
    }

    #[inline(always)]
    pub(super) fn answer_read(&mut self, conn: ConnId, header: &Header, bytes: BounceBuffer) {
        self.note_remote_read(conn, header.context, Protocol::RmaAm, bytes.len());
        self.conns.schedule(conn).tx.owe(Reply::Result { id: header.id, bytes });
    }

    /// For a read or an atomic.
    pub(super) fn refuse(&mut self, conn: ConnId, header: &Header, error: Error) {
        let ticket = Ticket::of(header).filter(|_| header.kind == kind::READ);
        let refusal = outcome_frame(kind::ACK, 0, header.id, Err(error));
        self.conns.reply(conn, Header { tag: Ticket::encode(ticket), ..refusal });
    }

    /// Answers a read bit by bit.
    pub fn stream_result(&mut self, conn: ConnId, read: &Header, segments: RemoteSegments) {
        let header = Header { kind: kind::DATA, flags: flag::RESULT, ..*read };
        self.conns.schedule(conn).tx.owe_stream(header, segments);
    }

    pub fn on_atomic(&mut self, conn: ConnId, header: &Header, bytes: SharedBytes<'_>) -> Checked {
        self.rx.check_context(header)?;
        let (segments, values) = RemoteSegments::decode(header, bytes)?;
        let operation =
            Operation::decode((header.tag >> 32) as u16).or(Err(Violation("an unknown atomic")))?;
        let is_aligned =
            |segment: &RemoteSegment| segment.len.is_multiple_of(operation.element_size());
        let (operand, compare) = split_values(operation, segments.len(), values)
            .filter(|_| segments.len() <= ATOMIC_SIZE && segments.as_slice().iter().all(is_aligned))
            .ok_or(Violation("an atomic whose values do not fill its segments"))?;
        let atomic = Some((operation, [operand, compare]));
        if self.has_hmem() && self.serve_on_device(conn, (header, &segments), atomic) {
            return Ok(());
        }
        let (fetches, rights) = (operation.kind() != Kind::Write, atomic_rights(operation));
        let mut previous = self.bounces.take(if fetches { segments.len() } else { 0 });
        let outcome = self.access(conn, &segments, rights, |memory, place| {
            let range = place..place + memory.len();
            let [operand, compare] =
                [operand, compare].map(|values| values.get(range.clone()).unwrap_or_default());
            let previous = previous.get_mut(range).unwrap_or_default();
            memory.apply_atomic(operation, operand, compare, previous)
        });
        match outcome {
            Ok(()) => self.answer_atomic(conn, (header, &segments), operation, previous),
            Err(error) => self.refuse(conn, header, error),
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn answer_atomic(
        &mut self,
        conn: ConnId,
        (header, segments): (&Header, &RemoteSegments),
        operation: Operation,
        previous: BounceBuffer,
    ) {
        self.conns[conn].counts.add(Protocol::RmaAm, Way::Received, segments.len());
        if operation.has_operand() {
            self.note_remote_write(conn, header, segments);
        } else {
            self.rx.completer(header.context).count(Counted::Read, segments.len());
        }
        if operation.kind() == Kind::Write {
            self.answer(conn, header, Ok(()));
        } else {
            self.conns.schedule(conn).tx.owe(Reply::Result { id: header.id, bytes: previous });
        }
    }

    pub fn note_remote_read(&mut self, conn: ConnId, ctx: u16, protocol: Protocol, len: usize) {
        self.conns[conn].counts.add(protocol, Way::Sent, len);
        self.rx.completer(ctx).count(Counted::Read, len);
    }

    /// Tells this side's program of a write or an atomic, in whichever ways it has asked for.
    #[inline]
    pub fn note_remote_write(&mut self, conn: ConnId, header: &Header, segments: &RemoteSegments) {
        if header.flags & flag::HAS_DATA != 0 {
            let peer = self.conns[conn].source();
            let source = self.peers.source(peer, self.settings.caps);
            let class = if header.kind == kind::ATOMIC { FI_ATOMIC } else { FI_RMA };
            let flags = FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA | class;
            let (len, data) = (segments.len(), header.data);
            let completion = Completion { flags, len, data, source, ..Completion::default() };
            if self.settings.has_rx_cq_data {
                self.add_notice(Notice { ctx: header.context, peer, completion });
            } else {
                let ctx = self.rx.completer(header.context);
                ctx.report(completion);
                self.needs_attention |= ctx.is_backlogged();
            }
        }
        self.rx.completer(header.context).count(Counted::Write, segments.len());
        if self.settings.caps & FI_RMA_EVENT != 0 {
            for &RemoteSegment { key, address, len } in segments.as_slice() {
                let (regions, scope) = (self.domain.regions(), &self.scope);
                let get = |region: &Region, _| region.counter();
                let counter = regions.access(key, address, 0, 0, (scope, &Visit::default()), get);
                if let Ok(Some(counter)) = counter {
                    counter.complete(len);
                }
            }
        }
    }
}
