//! Moving each connection's replies, requests and streams onto its channel.
#![forbid(unsafe_code)]

use super::inject::cost_of_copy;
use super::{Outbound, Stage};
use crate::abi::{
    FI_FENCE, FI_ORDER_ATOMIC_RAR, FI_ORDER_ATOMIC_WAR, FI_ORDER_RAR, FI_ORDER_RMA_RAR,
    FI_ORDER_RMA_WAR, FI_ORDER_SAR, FI_ORDER_WAR, FI_REMOTE_READ,
};
use crate::error::{Error, Result};
use crate::link::api::{ChannelId, Header, Source, Transport, Urgency, copy_of};
use crate::link::caps::LinkFlags;
use crate::object::buffer::{Buffers, BuffersMut};
use crate::proto::completion::Notice;
use crate::proto::conn::{Connection, Reply, StreamSource};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::rma::copy::{locate, offer};
use crate::proto::rx::bounce::Stash;
use crate::proto::wire::{Announcement, Location, Preface, flag, kind, outcome_frame};
use crate::stats::{Protocol, Stats, Traffic, Way};
use crate::sys::span::{Local, copy_bytes};

/// Bytes streamed to one peer in one turn, so that the others and the program get theirs.
const STREAM_BUDGET: usize = 2 << 20;
const ORDERS_AFTER_READ: u64 = FI_ORDER_RAR
    | FI_ORDER_WAR
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_WAR
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_WAR;

/// How an attempt to send one thing went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    Moved,
    /// There is nothing that may leave.
    Idle,
    /// The channel is full.
    Blocked,
}

fn result_frame(id: u32) -> Header {
    Header { kind: kind::RESULT, id, ..Header::default() }
}

#[inline(always)]
fn write_counted(
    (transport, traffic): (&mut impl Transport, &mut Traffic),
    channel: ChannelId,
    header: &Header,
    payload: &[u8],
) -> bool {
    let written = transport.write(channel, header, payload.len(), copy_of(payload)) == Ok(true);
    if written {
        traffic.note(payload.len());
    }
    written
}

/// The length of a payload made of `preface` and `parts`, and what fills it.
#[inline(always)]
fn gather(
    preface: Preface,
    parts: [Option<&Buffers>; 2],
) -> (usize, impl FnOnce(&mut [u8]) -> Result<()>) {
    let len = preface.len() + parts.iter().flatten().map(|part| part.len()).sum::<usize>();
    let fill = move |to: &mut [u8]| {
        copy_bytes(to, &preface);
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

/// `gather`, for an operation that fits in one frame.
pub fn first_frame(work: &Work) -> (usize, impl FnOnce(&mut [u8]) -> Result<()>) {
    let (preface, parts) = whole_frame(work);
    gather(preface, parts)
}

impl Source for Buffers {
    fn read_at(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        self.read_at(offset, to)
    }

    fn host_iovecs(&self, offset: usize, len: usize) -> Option<Local<'_>> {
        self.host_iovecs(offset, len)
    }

    fn host_bytes(&self, offset: usize, len: usize) -> Option<&[u8]> {
        self.host_bytes(offset, len)
    }
}

impl<T: Transport> Engine<T> {
    /// Gives every scheduled connection a turn, and returns whether anything left.
    #[inline(never)]
    pub fn pump_scheduled(&mut self) -> bool {
        let mut moved = false;
        let mut place = 0;
        while let Some(&channel) = self.core.connections.scheduled.get(place) {
            let (has_moved, has_more) = if self.send_lone_reply(channel) {
                (true, false)
            } else {
                self.pump(channel, Urgency::Now)
            };
            moved |= has_moved;
            if has_more {
                place += 1;
            } else {
                self.core.connections[channel].is_scheduled = false;
                self.core.connections.scheduled.swap_remove(place);
            }
        }
        moved
    }

    /// The usual turn, which a peer is timing: one answer and nothing else to send.
    #[inline(always)]
    fn send_lone_reply(&mut self, channel: ChannelId) -> bool {
        let connection = &mut self.core.connections[channel];
        if connection.replies.len() != 1
            || !connection.requests.is_empty()
            || !connection.streams.is_empty()
        {
            return false;
        }
        let (header, payload) = match &connection.replies[0] {
            Reply::Frame(header) => (*header, &[][..]),
            Reply::Result { id, bytes: bytes @ Stash::Inline(..) } => {
                (result_frame(*id), &bytes[..])
            }
            _ => return false,
        };
        let sent = self.transport.send(channel, header, payload, Urgency::Now);
        if sent {
            connection.traffic.note(payload.len());
            connection.replies.pop_front();
        }
        sent
    }

    #[inline]
    pub fn pump_now(&mut self, channel: ChannelId, urgency: Urgency) {
        let (moved, has_more) = self.pump(channel, urgency);
        if !moved {
            // The first frame of the request may have left before this.
            self.transport.push(channel, urgency);
        }
        if has_more {
            self.core.connections.schedule(channel);
        }
    }

    /// Returns whether anything left, and whether the connection needs another turn.
    fn pump(&mut self, channel: ChannelId, urgency: Urgency) -> (bool, bool) {
        let start = self.core.connections[channel].traffic;
        let mut moved = false;
        let has_more = loop {
            let mut step = self.send_reply(channel);
            if step == Step::Idle {
                step = self.send_request(channel);
                // A piece of each in turn, so that neither starves the other.
                if step != Step::Blocked && !self.core.connections[channel].streams.is_empty() {
                    moved |= step == Step::Moved;
                    step = self.send_stream_piece(channel);
                }
            }
            if step != Step::Moved {
                break step == Step::Blocked;
            }
            moved = true;
            let connection = &self.core.connections[channel];
            if connection.requests.is_empty()
                && connection.replies.is_empty()
                && connection.streams.is_empty()
            {
                break false;
            }
            if connection.traffic.bytes_sent - start.bytes_sent >= STREAM_BUDGET as u64 {
                break true;
            }
        };
        if moved {
            self.transport.push(channel, urgency);
        }
        (moved, has_more)
    }

    /// Writes a frame whose payload is ready. False if the channel is full.
    #[inline(always)]
    pub fn write_frame(&mut self, channel: ChannelId, header: &Header, payload: &[u8]) -> bool {
        let traffic = &mut self.core.connections[channel].traffic;
        write_counted((&mut self.transport, traffic), channel, header, payload)
    }

    #[inline(always)]
    fn write_reply(&mut self, channel: ChannelId, header: &Header, payload: &[u8]) -> bool {
        self.write_frame(channel, header, payload) || self.overflow_reply(channel, header, payload)
    }

    #[inline]
    fn send_reply(&mut self, channel: ChannelId) -> Step {
        let Some(reply) = self.core.connections[channel].replies.pop_front() else {
            return Step::Idle;
        };
        let written = match &reply {
            Reply::Frame(header) => self.write_reply(channel, header, &[]),
            Reply::Result { id, bytes } => self.write_reply(channel, &result_frame(*id), bytes),
            Reply::Fetch { transfer } => {
                self.fetch(channel, *transfer);
                true
            }
            Reply::Direct(offer) => {
                self.take_offer(channel, offer);
                true
            }
            Reply::Share { offer, share } => {
                self.copy_share(channel, offer, share);
                true
            }
        };
        if !written {
            self.core.connections[channel].replies.push_front(reply);
            return Step::Blocked;
        }
        if let Reply::Result { bytes, .. } = reply {
            self.core.stashes.give_back(bytes);
        }
        Step::Moved
    }

    /// Whether a request must let earlier ones end first. The target reads a large range bit by
    /// bit, so what came later could otherwise be seen to overtake it.
    #[inline]
    pub fn must_wait(&self, channel: ChannelId, notice: Notice, work: &Work) -> bool {
        let connection = &self.core.connections[channel];
        let order = match work {
            Work::Message { .. } => FI_ORDER_SAR,
            _ if work.is_streamed_read() => 0,
            _ => ORDERS_AFTER_READ,
        };
        (notice.flags & FI_FENCE != 0 && connection.under_way > 0)
            || (connection.streamed_reads > 0 && self.core.settings.order & order != 0)
    }

    #[inline]
    fn send_request(&mut self, channel: ChannelId) -> Step {
        let Some(&id) = self.core.connections[channel].requests.front() else { return Step::Idle };
        if self.core.connections[channel].is_parked
            || (channel.has(LinkFlags::RDMA) && self.waits_for_rdma(channel, id))
        {
            return Step::Idle;
        }
        let operation = &self.core.outbound[id as usize];
        let sent = match operation.stage {
            Stage::Queued if self.must_wait(channel, operation.notice, &operation.work) => {
                return Step::Idle;
            }
            Stage::Queued => match self.start_request(channel, id) {
                Ok(false) if self.divert_to_overflow(channel, id) => {
                    self.start_request(channel, id)
                }
                started => started,
            },
            Stage::Offered => return Step::Idle,
            _ => self.continue_request(channel, id),
        };
        let operation = &mut self.core.outbound[id as usize];
        match sent {
            Ok(false) => return Step::Blocked,
            Ok(true) if matches!(operation.stage, Stage::Streaming | Stage::Offered) => {
                return Step::Moved;
            }
            _ => self.core.connections[channel].requests.pop_front(),
        };
        if let (Err(error), Stage::Streaming) = (sent, operation.stage) {
            // The peer must hear that the rest will not come, and an answer that it owes says so too.
            operation.stage = Stage::Awaiting;
            self.core
                .connections
                .reply(channel, outcome_frame(kind::ABORT, flag::FOLLOWS, 0, Err(error)));
        }
        if operation.stage == Stage::Queued || !operation.expects_answer() {
            self.core.end_outbound(id, sent.map(drop).map_err(Into::into));
        }
        Step::Moved
    }

    /// False if the channel is full.
    fn start_request(&mut self, channel: ChannelId, id: u32) -> Result<bool> {
        if self.core.outbound[id as usize].window().is_some() {
            return Ok(self.start_exposed(channel, id));
        }
        let Core { outbound, connections, stats, copies, .. } = &mut self.core;
        let (operation, connection) = (&mut outbound[id as usize], &mut connections[channel]);
        let stage = Self::start(
            (&mut self.transport, connection, stats),
            channel,
            &operation.header,
            (&operation.work, operation.copy.as_deref()),
        )?;
        if stage.is_some()
            && let Some(copy) = &operation.copy
        {
            // Until the channel has opened, the frame may have to be written again to another.
            if connection.incarnation.is_some() {
                copies.remove(cost_of_copy(copy));
                operation.copy = None;
            } else {
                self.transport.insist(channel);
            }
        }
        operation.stage = stage.unwrap_or(Stage::Queued);
        Ok(stage.is_some())
    }

    /// Writes a request's first frame, and returns its new stage; `None` if the channel is full.
    #[inline(always)]
    pub fn start(
        (transport, connection, stats): (&mut T, &mut Connection, &mut Stats),
        channel: ChannelId,
        header: &Header,
        (work, copy): (&Work, Option<&[u8]>),
    ) -> Result<Option<Stage>> {
        if header.flags & flag::OFFER != 0
            && let Some(is_written) = offer((transport, connection), channel, header, work)
        {
            return Ok(is_written.then_some(Stage::Offered));
        }
        let follows = header.flags & flag::FOLLOWS != 0;
        let (preface, parts) = match work {
            Work::Message { data, .. } if header.kind != kind::MESSAGE => {
                let location = if follows { None } else { locate(transport, channel, data) };
                let location = location.unwrap_or(Location::Unsaid);
                (Announcement { len: data.len(), location }.encode(), [None, None])
            }
            Work::Write { remote, .. } if follows => (remote.encode(), [None, None]),
            _ => whole_frame(work),
        };
        let (len, fill) = gather(preface, parts);
        let is_written = match copy {
            Some(copy) => Self::write_anyhow(transport, channel, header, copy),
            None => transport.write(channel, header, len, fill)?,
        };
        if !is_written {
            return Ok(None);
        }
        match work {
            Work::Message { data, .. } if header.kind == kind::MESSAGE || follows => {
                let protocol = if follows { Protocol::EagerMulti } else { Protocol::Eager };
                connection.counts.add(protocol, Way::Sent, data.len());
            }
            Work::Message { .. } => stats.announced_sends += 1,
            Work::Write { .. } => stats.writes += 1,
            Work::Read { .. } => stats.reads += 1,
            Work::Atomic { .. } => stats.atomics += 1,
        }
        connection.traffic.note(len);
        if channel.has(LinkFlags::COALESCES) {
            // Alone, it would cost a system call and a segment.
            let Connection { credit, traffic, .. } = connection;
            credit.return_early(|frame| write_counted((transport, traffic), channel, frame, &[]));
        }
        connection.under_way += 1;
        connection.streamed_reads += usize::from(work.is_streamed_read());
        Ok(Some(if follows { Stage::Streaming } else { Stage::Awaiting }))
    }

    /// Writes the next piece of the bytes that follow a request. False if the channel is full.
    fn continue_request(&mut self, channel: ChannelId, id: u32) -> Result<bool> {
        let operation = &mut self.core.outbound[id as usize];
        let (Work::Message { data, .. } | Work::Write { data, .. }) = &operation.work else {
            unreachable!("only messages and writes have bytes that follow");
        };
        let header = Header { kind: kind::STREAM, flags: flag::FOLLOWS, ..Header::default() };
        let sent = self.transport.write_stream(
            channel,
            &header,
            data,
            operation.moved,
            data.len() - operation.moved,
        )?;
        if sent > 0 {
            self.core.connections[channel].traffic.note(sent);
            operation.moved += sent;
            if operation.moved == data.len() {
                operation.stage = Stage::Awaiting;
            }
        }
        Ok(sent > 0)
    }

    fn send_stream_piece(&mut self, channel: ChannelId) -> Step {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let connection = &mut core.connections[channel];
        let Some(stream) = connection.streams.front_mut() else { return Step::Idle };
        let left = stream.len - stream.sent;
        let sent = match &stream.from {
            StreamSource::Message(id) => match core.outbound.get(*id as usize) {
                Some(Outbound {
                    channel: own,
                    work: Work::Message { data, .. } | Work::Write { data, .. },
                    ..
                }) if *own == channel && data.len() >= stream.len => {
                    transport.write_stream(channel, &stream.header, data, stream.sent, left)
                }
                // The receiver ended the operation while it was still pulling.
                _ => Err(Error::PROTO),
            },
            StreamSource::Regions(segments, visit) => {
                segments.at(stream.sent).map_or(Err(Error::PROTO), |segment| {
                    let read = |_: &_, memory: BuffersMut| {
                        transport.write_stream(channel, &stream.header, &*memory, 0, segment.len)
                    };
                    core.domain.regions().access(
                        segment.key,
                        segment.address,
                        segment.len,
                        FI_REMOTE_READ,
                        (&core.scope, visit),
                        read,
                    )?
                })
            }
        };
        match sent {
            Ok(0) if left > 0 => return Step::Blocked,
            Ok(sent) => {
                connection.traffic.note(sent);
                stream.sent += sent;
            }
            Err(_) => stream.sent = stream.len,
        }
        if let Some(stream) = connection.streams.pop_front_if(|stream| stream.sent == stream.len) {
            let is_read = matches!(stream.from, StreamSource::Regions(..));
            match sent {
                Ok(_) if is_read => {
                    core.note_remote_read(channel, &stream.header, Protocol::RmaAm, stream.len)
                }
                Ok(_) => {}
                Err(error) => {
                    let kind = if is_read { kind::ACK } else { kind::ABORT };
                    core.connections
                        .reply(channel, outcome_frame(kind, 0, stream.header.id, Err(error)));
                }
            }
        }
        Step::Moved
    }
}
