//! Moving each connection's replies, requests and streams onto its lane.
#![forbid(unsafe_code)]

use super::inject::cost_of_copy;
use super::{Stage, TxOp};
use crate::abi::{
    FI_FENCE, FI_ORDER_ATOMIC_RAR, FI_ORDER_ATOMIC_WAR, FI_ORDER_RAR, FI_ORDER_RMA_RAR,
    FI_ORDER_RMA_WAR, FI_ORDER_SAR, FI_ORDER_WAR, FI_REMOTE_READ,
};
use crate::error::{Error, Result};
use crate::link::api::{Header, LaneId, Source, Transport, Urgency, copy_of};
use crate::link::caps::LinkFlags;
use crate::object::buffer::{Buffers, BuffersMut};
use crate::proto::completion::TxCompletionInfo;
use crate::proto::conn::traffic::Traffic;
use crate::proto::conn::{Connection, Reply, StreamSource};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::rma::copy::{locate, offer};
use crate::proto::rx::bounce::BounceBuffer;
use crate::proto::wire::{Location, Preface, Rts, flag, kind, outcome_frame};
use crate::stats::{Protocol, Stats, Way};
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
    /// The lane is full.
    Blocked,
}

fn result_frame(id: u32) -> Header {
    Header { kind: kind::RESULT, id, ..Header::default() }
}

#[inline(always)]
fn write_counted(
    (transport, traffic): (&mut impl Transport, &mut Traffic),
    lane: LaneId,
    header: &Header,
    payload: &[u8],
) -> bool {
    let written = transport.write(lane, header, payload.len(), copy_of(payload)) == Ok(true);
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
    pub fn progress_scheduled(&mut self) -> bool {
        let mut moved = false;
        let mut place = 0;
        while let Some(&lane) = self.core.connections.scheduled.get(place) {
            let (has_moved, has_more) = if self.send_lone_reply(lane) {
                (true, false)
            } else {
                self.progress_lane(lane, Urgency::Now)
            };
            moved |= has_moved;
            if has_more {
                place += 1;
            } else {
                self.core.connections[lane].is_scheduled = false;
                self.core.connections.scheduled.swap_remove(place);
            }
        }
        moved
    }

    /// The usual turn, which a peer is timing: one answer and nothing else to send.
    #[inline(always)]
    fn send_lone_reply(&mut self, lane: LaneId) -> bool {
        let connection = &mut self.core.connections[lane];
        if connection.replies.len() != 1
            || !connection.requests.is_empty()
            || !connection.streams.is_empty()
        {
            return false;
        }
        let (header, payload) = match &connection.replies[0] {
            Reply::Frame(header) => (*header, &[][..]),
            Reply::Result { id, bytes: bytes @ BounceBuffer::Inline(..) } => {
                (result_frame(*id), &bytes[..])
            }
            _ => return false,
        };
        let sent = self.transport.send(lane, header, payload, Urgency::Now);
        if sent {
            connection.traffic.note(payload.len());
            connection.replies.pop_front();
        }
        sent
    }

    #[inline]
    pub fn progress_now(&mut self, lane: LaneId, urgency: Urgency) {
        let (moved, has_more) = self.progress_lane(lane, urgency);
        if !moved {
            // The first frame of the request may have left before this.
            self.transport.flush(lane, urgency);
        }
        if has_more {
            self.core.connections.schedule(lane);
        }
    }

    /// Returns whether anything left, and whether the connection needs another turn.
    fn progress_lane(&mut self, lane: LaneId, urgency: Urgency) -> (bool, bool) {
        let start = self.core.connections[lane].traffic.all();
        let mut moved = false;
        let has_more = loop {
            let mut step = self.send_reply(lane);
            if step == Step::Idle {
                step = self.send_request(lane);
                // A piece of each in turn, so that neither starves the other.
                if step != Step::Blocked && !self.core.connections[lane].streams.is_empty() {
                    moved |= step == Step::Moved;
                    step = self.send_stream_piece(lane);
                }
            }
            if step != Step::Moved {
                break step == Step::Blocked;
            }
            moved = true;
            let connection = &self.core.connections[lane];
            if connection.requests.is_empty()
                && connection.replies.is_empty()
                && connection.streams.is_empty()
            {
                break false;
            }
            if connection.traffic.all().since(start).bytes >= STREAM_BUDGET as u64 {
                break true;
            }
        };
        if moved {
            self.transport.flush(lane, urgency);
        }
        (moved, has_more)
    }

    /// Writes a frame whose payload is ready. False if the lane is full.
    #[inline(always)]
    pub fn write_frame(&mut self, lane: LaneId, header: &Header, payload: &[u8]) -> bool {
        let traffic = &mut self.core.connections[lane].traffic;
        write_counted((&mut self.transport, traffic), lane, header, payload)
    }

    #[inline(always)]
    fn write_reply(&mut self, lane: LaneId, header: &Header, payload: &[u8]) -> bool {
        self.write_frame(lane, header, payload) || self.overflow_reply(lane, header, payload)
    }

    #[inline]
    fn send_reply(&mut self, lane: LaneId) -> Step {
        let Some(reply) = self.core.connections[lane].replies.pop_front() else {
            return Step::Idle;
        };
        let written = match &reply {
            Reply::Frame(header) => self.write_reply(lane, header, &[]),
            Reply::Result { id, bytes } => self.write_reply(lane, &result_frame(*id), bytes),
            Reply::Rendezvous { rndv } => {
                self.move_rndv(lane, *rndv);
                true
            }
            Reply::RmaCopy(offer) => {
                self.take_offer(lane, offer);
                true
            }
            Reply::Split { offer, split } => {
                self.copy_split(lane, offer, split);
                true
            }
        };
        if !written {
            self.core.connections[lane].replies.push_front(reply);
            return Step::Blocked;
        }
        if let Reply::Result { bytes, .. } = reply {
            self.core.bounces.give_back(bytes);
        }
        Step::Moved
    }

    /// Whether a request must let earlier ones end first. The target reads a large range bit by
    /// bit, so what came later could otherwise be seen to overtake it.
    #[inline]
    pub fn must_wait(&self, lane: LaneId, tx_info: TxCompletionInfo, work: &Work) -> bool {
        let connection = &self.core.connections[lane];
        let order = match work {
            Work::Message { .. } => FI_ORDER_SAR,
            _ if work.is_streamed_read() => 0,
            _ => ORDERS_AFTER_READ,
        };
        (tx_info.flags & FI_FENCE != 0 && connection.under_way > 0)
            || (connection.streamed_reads > 0 && self.core.settings.order & order != 0)
    }

    #[inline]
    fn send_request(&mut self, lane: LaneId) -> Step {
        let Some(&id) = self.core.connections[lane].requests.front() else { return Step::Idle };
        if self.core.connections[lane].is_parked
            || (lane.has(LinkFlags::RDMA) && self.waits_for_rdma(lane, id))
        {
            return Step::Idle;
        }
        let operation = &self.core.tx_ops[id as usize];
        let sent = match operation.stage {
            Stage::Queued if self.must_wait(lane, operation.tx_info, &operation.work) => {
                return Step::Idle;
            }
            Stage::Queued => match self.start_request(lane, id) {
                Ok(false) if self.divert_to_overflow(lane, id) => self.start_request(lane, id),
                started => started,
            },
            Stage::Offered => return Step::Idle,
            _ => self.continue_request(lane, id),
        };
        let operation = &mut self.core.tx_ops[id as usize];
        match sent {
            Ok(false) => return Step::Blocked,
            Ok(true) if matches!(operation.stage, Stage::Streaming | Stage::Offered) => {
                return Step::Moved;
            }
            _ => self.core.connections[lane].requests.pop_front(),
        };
        if let (Err(error), Stage::Streaming) = (sent, operation.stage) {
            // The peer must hear that the rest will not come, and an answer that it owes says so too.
            operation.stage = Stage::Awaiting;
            self.core
                .connections
                .reply(lane, outcome_frame(kind::ABORT, flag::MULTI_FRAGMENT, 0, Err(error)));
        }
        if operation.stage == Stage::Queued || !operation.expects_answer() {
            self.core.end_tx_op(id, sent.map(drop).map_err(Into::into));
        }
        Step::Moved
    }

    /// False if the lane is full.
    fn start_request(&mut self, lane: LaneId, id: u32) -> Result<bool> {
        if self.core.tx_ops[id as usize].remote_buffer().is_some() {
            return Ok(self.start_exposed(lane, id));
        }
        let Core { tx_ops, connections, stats, copies, .. } = &mut self.core;
        let (operation, connection) = (&mut tx_ops[id as usize], &mut connections[lane]);
        let stage = Self::start(
            (&mut self.transport, connection, stats),
            lane,
            &operation.header,
            (&operation.work, operation.copy.as_deref()),
        )?;
        if stage.is_some()
            && let Some(copy) = &operation.copy
        {
            // Until the lane has opened, the frame may have to be written again to another.
            if connection.incarnation.is_some() {
                copies.remove(cost_of_copy(copy));
                operation.copy = None;
            } else {
                self.transport.insist(lane);
            }
        }
        operation.stage = stage.unwrap_or(Stage::Queued);
        Ok(stage.is_some())
    }

    /// Writes a request's first frame, and returns its new stage; `None` if the lane is full.
    #[inline(always)]
    pub fn start(
        (transport, connection, stats): (&mut T, &mut Connection, &mut Stats),
        lane: LaneId,
        header: &Header,
        (work, copy): (&Work, Option<&[u8]>),
    ) -> Result<Option<Stage>> {
        if header.flags & flag::OFFER != 0
            && let Some(is_written) = offer((transport, connection), lane, header, work)
        {
            return Ok(is_written.then_some(Stage::Offered));
        }
        let follows = header.flags & flag::MULTI_FRAGMENT != 0;
        let (preface, parts) = match work {
            Work::Message { data, .. } if header.kind != kind::EAGER => {
                let location = if follows { None } else { locate(transport, lane, data) };
                let location = location.unwrap_or(Location::Unsaid);
                (Rts { len: data.len(), location }.encode(), [None, None])
            }
            Work::Write { remote, .. } if follows => (remote.encode(), [None, None]),
            _ => whole_frame(work),
        };
        let (len, fill) = gather(preface, parts);
        let is_written = match copy {
            Some(copy) => Self::write_anyhow(transport, lane, header, copy),
            None => transport.write(lane, header, len, fill)?,
        };
        if !is_written {
            return Ok(None);
        }
        match work {
            Work::Message { data, .. } if header.kind == kind::EAGER || follows => {
                let protocol = if follows { Protocol::EagerMulti } else { Protocol::Eager };
                connection.counts.add(protocol, Way::Sent, data.len());
            }
            Work::Message { .. } => stats.rndv_sends += 1,
            Work::Write { .. } => stats.writes += 1,
            Work::Read { .. } => stats.reads += 1,
            Work::Atomic { .. } => stats.atomics += 1,
        }
        connection.traffic.note(len);
        if lane.has(LinkFlags::COALESCES) {
            // Alone, it would cost a system call and a segment.
            let Connection { credit, traffic, .. } = connection;
            credit.return_early(|frame| write_counted((transport, traffic), lane, frame, &[]));
        }
        connection.under_way += 1;
        connection.streamed_reads += usize::from(work.is_streamed_read());
        Ok(Some(if follows { Stage::Streaming } else { Stage::Awaiting }))
    }

    /// Writes the next piece of the bytes that follow a request. False if the lane is full.
    fn continue_request(&mut self, lane: LaneId, id: u32) -> Result<bool> {
        let operation = &mut self.core.tx_ops[id as usize];
        let (Work::Message { data, .. } | Work::Write { data, .. }) = &operation.work else {
            unreachable!("only messages and writes have bytes that follow");
        };
        let header = Header { kind: kind::DATA, flags: flag::MULTI_FRAGMENT, ..Header::default() };
        let sent = self.transport.write_stream(
            lane,
            &header,
            data,
            operation.moved,
            data.len() - operation.moved,
        )?;
        if sent > 0 {
            self.core.connections[lane].traffic.note(sent);
            operation.moved += sent;
            if operation.moved == data.len() {
                operation.stage = Stage::Awaiting;
            }
        }
        Ok(sent > 0)
    }

    fn send_stream_piece(&mut self, lane: LaneId) -> Step {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let connection = &mut core.connections[lane];
        let Some(stream) = connection.streams.front_mut() else { return Step::Idle };
        let left = stream.len - stream.sent;
        let sent = match &stream.from {
            StreamSource::Message(id) => match core.tx_ops.get(*id as usize) {
                Some(TxOp {
                    lane: own,
                    work: Work::Message { data, .. } | Work::Write { data, .. },
                    ..
                }) if *own == lane && data.len() >= stream.len => {
                    transport.write_stream(lane, &stream.header, data, stream.sent, left)
                }
                // The receiver ended the operation while its bytes were still leaving.
                _ => Err(Error::PROTO),
            },
            StreamSource::Regions(segments, visit) => {
                segments.at(stream.sent).map_or(Err(Error::PROTO), |segment| {
                    let read = |_: &_, memory: BuffersMut| {
                        transport.write_stream(lane, &stream.header, &*memory, 0, segment.len)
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
                    core.note_remote_read(lane, &stream.header, Protocol::RmaAm, stream.len)
                }
                Ok(_) => {}
                Err(error) => {
                    let kind = if is_read { kind::ACK } else { kind::ABORT };
                    core.connections
                        .reply(lane, outcome_frame(kind, 0, stream.header.id, Err(error)));
                }
            }
        }
        Step::Moved
    }
}
