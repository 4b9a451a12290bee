//! Serving peers' reads, writes and atomics. Every access goes through `Regions::access`.
#![forbid(unsafe_code)]

use super::short::{atomic_rights, split_values};
use crate::abi::{
    FI_ATOMIC, FI_REMOTE_CQ_DATA, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_RMA, FI_RMA_EVENT,
};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::hmem::Visit;
use crate::limits::{ATOMIC_SIZE, ORDERED_READ_SIZE};
use crate::link::api::{Checked, Header, LaneId, Violation};
use crate::object::atomic::{Kind, Operation};
use crate::object::buffer::BuffersMut;
use crate::object::cq::Completion;
use crate::object::region::name_rights;
use crate::proto::completion::Counted;
use crate::proto::conn::{Reply, Stream, StreamSource};
use crate::proto::engine::Core;
use crate::proto::rndv::{Destination, RndvOp};
use crate::proto::wire::{RemoteSegment, RemoteSegments, flag, kind, outcome_frame};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

impl Core {
    /// Calls `use_it` with each segment's memory and its place among them all. A refused
    /// operation touches none.
    #[inline]
    pub fn access(
        &self,
        lane: LaneId,
        segments: &RemoteSegments,
        rights: u64,
        mut use_it: impl FnMut(&BuffersMut, usize) -> Result<()>,
    ) -> Result<()> {
        let (regions, via) = (self.domain.regions(), (&self.scope, &Visit::default()));
        let refuse = |segment, error| self.log_refusal(lane, segment, rights, error);
        for later in segments.as_slice().iter().skip(1) {
            regions
                .access(later.key, later.address, later.len, rights, via, |_, _| ())
                .inspect_err(|&error| refuse(later, error))?;
        }
        let mut place = 0;
        for segment in segments.as_slice() {
            regions
                .access(segment.key, segment.address, segment.len, rights, via, |_, memory| {
                    use_it(&memory, place)
                })
                .flatten()
                .inspect_err(|&error| refuse(segment, error))?;
            place += segment.len;
        }
        Ok(())
    }

    #[cold]
    fn log_refusal(&self, lane: LaneId, segment: &RemoteSegment, rights: u64, error: Error) {
        let RemoteSegment { address, len, key } = *segment;
        log!(
            Warn,
            self.domain.provider(),
            Mr,
            "refused a remote access from {} to key {key:#x}, address {address:#x}, length {len}, \
             for {}: {error}; {}",
            self.peers[self.connections[lane].peer].address,
            name_rights(rights),
            self.domain.regions().describe(key),
        );
    }

    #[inline]
    pub fn answer(&mut self, lane: LaneId, header: &Header, outcome: Result<()>) {
        self.connections.reply(lane, outcome_frame(kind::ACK, 0, header.id, outcome));
    }

    pub fn on_write(&mut self, lane: LaneId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        self.check_context(header)?;
        let (segments, bytes) = RemoteSegments::decode(header, payload)?;
        if header.flags & flag::MULTI_FRAGMENT != 0 {
            if segments.len() == 0 || self.connections[lane].following.is_some() {
                return Err(Violation("a stream that is out of place"));
            }
            let (outcome, len) =
                (self.access(lane, &segments, FI_REMOTE_WRITE, |_, _| Ok(())), segments.len());
            self.follow(RndvOp {
                outcome,
                ..RndvOp::new(lane, *header, Destination::Regions(segments, Visit::default()), len)
            });
            return Ok(());
        }
        if bytes.len() != segments.len() {
            return Err(Violation("a write whose bytes do not fill its segments"));
        }
        let write = |memory: &BuffersMut, place| {
            memory.write_at(0, bytes.split_at(place).1).and_then(|()| memory.settle())
        };
        let outcome = self.access(lane, &segments, FI_REMOTE_WRITE, write);
        if outcome.is_ok() {
            self.connections[lane].counts.add(Protocol::RmaAm, Way::Received, segments.len());
            self.note_remote_write(lane, header, &segments);
        }
        self.answer(lane, header, outcome);
        Ok(())
    }

    pub fn on_read(&mut self, lane: LaneId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        self.check_context(header)?;
        let (segments, _) = RemoteSegments::decode(header, payload)?;
        let len = segments.len();
        let outcome = if len > ORDERED_READ_SIZE {
            self.access(lane, &segments, FI_REMOTE_READ, |_, _| Ok(()))
                .map(|()| self.stream_result(lane, header, segments))
        } else {
            let mut bytes = self.bounces.take(len);
            self.access(lane, &segments, FI_REMOTE_READ, |memory, place| {
                memory.read_at(0, &mut bytes[place..place + memory.len()])
            })
            .map(|()| {
                self.note_remote_read(lane, header, Protocol::RmaAm, len);
                self.connections
                    .schedule(lane)
                    .replies
                    .push_back(Reply::Result { id: header.id, bytes });
            })
        };
        if outcome.is_err() {
            self.answer(lane, header, outcome);
        }
        Ok(())
    }

    /// Answers a read bit by bit.
    pub fn stream_result(&mut self, lane: LaneId, read: &Header, segments: RemoteSegments) {
        let header = Header { kind: kind::DATA, flags: flag::RESULT, ..*read };
        let (len, from) = (segments.len(), StreamSource::Regions(segments, Visit::default()));
        self.connections.schedule(lane).streams.push_back(Stream { header, from, sent: 0, len });
    }

    pub fn on_atomic(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.check_context(header)?;
        let (segments, values) = RemoteSegments::decode(header, payload)?;
        let operation =
            Operation::decode((header.tag >> 32) as u16).or(Err(Violation("an unknown atomic")))?;
        let is_aligned =
            |segment: &RemoteSegment| segment.len.is_multiple_of(operation.element_size());
        let (operand, compare) = split_values(operation, segments.len(), values)
            .filter(|_| segments.len() <= ATOMIC_SIZE && segments.as_slice().iter().all(is_aligned))
            .ok_or(Violation("an atomic whose values do not fill its segments"))?;
        let (fetches, rights) = (operation.kind() != Kind::Write, atomic_rights(operation));
        let mut previous = self.bounces.take(if fetches { segments.len() } else { 0 });
        let outcome = self.access(lane, &segments, rights, |memory, place| {
            let range = place..place + memory.len();
            let [operand, compare] =
                [operand, compare].map(|values| values.get(range.clone()).unwrap_or_default());
            memory.apply_atomic(
                operation,
                operand,
                compare,
                previous.get_mut(range).unwrap_or_default(),
            )
        });
        if outcome.is_ok() {
            self.connections[lane].counts.add(Protocol::RmaAm, Way::Received, segments.len());
            if operation.has_operand() {
                self.note_remote_write(lane, header, &segments);
            } else {
                self.rx_contexts[usize::from(header.context)]
                    .completer
                    .count(Counted::Read, segments.len());
            }
        }
        if outcome.is_ok() && fetches {
            self.connections
                .schedule(lane)
                .replies
                .push_back(Reply::Result { id: header.id, bytes: previous });
        } else {
            self.answer(lane, header, outcome);
        }
        Ok(())
    }

    pub fn note_remote_read(
        &mut self,
        lane: LaneId,
        header: &Header,
        protocol: Protocol,
        len: usize,
    ) {
        self.connections[lane].counts.add(protocol, Way::Sent, len);
        self.rx_contexts[usize::from(header.context)].completer.count(Counted::Read, len);
    }

    /// Tells this side's program of a write or an atomic, in whichever ways it has asked for.
    #[inline]
    pub fn note_remote_write(&mut self, lane: LaneId, header: &Header, segments: &RemoteSegments) {
        let ctx = &self.rx_contexts[usize::from(header.context)].completer;
        if header.flags & flag::HAS_DATA != 0 {
            let peer = self.connections[lane].peer;
            let source = self.peers.source(peer, self.settings.caps);
            let flags = FI_REMOTE_WRITE
                | FI_REMOTE_CQ_DATA
                | if header.kind == kind::ATOMIC { FI_ATOMIC } else { FI_RMA };
            ctx.report(Completion {
                flags,
                len: segments.len(),
                data: header.data,
                source,
                ..Completion::default()
            });
            self.needs_attention |= ctx.is_backlogged();
        }
        ctx.count(Counted::Write, segments.len());
        if self.settings.caps & FI_RMA_EVENT != 0 {
            for segment in segments.as_slice() {
                let counter = self.domain.regions().access(
                    segment.key,
                    segment.address,
                    0,
                    0,
                    (&self.scope, &Visit::default()),
                    |region, _| region.counter(),
                );
                if let Ok(Some(counter)) = counter {
                    counter.complete(segment.len);
                }
            }
        }
    }
}
