//! Moving each connection's replies, requests and streams onto its lane.

use super::queue::{Reply, SendQueue, StreamSource};
use super::{Stage, TxTable};
use crate::abi::{
    FI_FENCE, FI_ORDER_ATOMIC_RAR, FI_ORDER_ATOMIC_WAR, FI_ORDER_RAR, FI_ORDER_RAW,
    FI_ORDER_RMA_RAR, FI_ORDER_RMA_RAW, FI_ORDER_RMA_WAR, FI_ORDER_RMA_WAW, FI_ORDER_SAR,
    FI_ORDER_WAR, FI_ORDER_WAW, FI_REMOTE_READ,
};
use crate::error::{Error, Result};
use crate::link::api::{Header, Source, Urgency};
use crate::link::caps::LinkFlags;
use crate::object::buffer::{Buffers, BuffersMut};
use crate::proto::completion::TxCompletionInfo;
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::rx::bounce::BounceBuffer;
use crate::proto::ticket::Ticket;
use crate::proto::wire::{RemoteSegment, flag, kind, outcome_frame};
use crate::stats::Protocol;
use crate::sys::span::Local;

/// Bytes streamed to one peer in one turn, so that the others and the program get theirs.
const STREAM_BUDGET: usize = 2 << 20;
const ORDERS_AFTER_READ: u64 = FI_ORDER_RAR
    | FI_ORDER_WAR
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_WAR
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_WAR;
const ORDERS_AFTER_WRITE: u64 = FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW;

/// How an attempt to send one thing went.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Moved,
    /// There is nothing that may leave.
    Idle,
    /// There is more, after a poll.
    Paused,
    /// The lane is full, or a device is fetching the bytes.
    Blocked,
}

fn result_frame(id: u32) -> Header {
    Header { kind: kind::RESULT, id, ..Header::default() }
}

impl SendQueue {
    /// Whether a request must let earlier ones end first. The target reads a large range bit by
    /// bit, so what came later could otherwise be seen to overtake it.
    #[inline]
    pub(super) fn must_wait(&self, orders: u64, tx_info: TxCompletionInfo, work: &Work) -> bool {
        let order = match work {
            Work::Message { .. } => FI_ORDER_SAR,
            _ if work.is_streamed_read() => 0,
            _ => ORDERS_AFTER_READ,
        };
        (tx_info.flags & FI_FENCE != 0 && self.under_way > 0)
            || (self.streamed_reads > 0 && orders & order != 0)
    }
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

impl Engine {
    /// Gives every scheduled connection a turn, and returns whether anything left.
    #[inline(never)]
    pub fn progress_scheduled(&mut self) -> bool {
        let mut moved = false;
        let mut place = 0;
        while let Some(&conn) = self.core.conns.scheduled().get(place) {
            let (has_moved, has_more) = if self.send_lone_reply(conn) {
                (true, false)
            } else {
                self.progress_conn(conn, Urgency::Now)
            };
            moved |= has_moved;
            if has_more {
                place += 1;
            } else {
                self.core.conns.unschedule(place);
            }
        }
        moved
    }

    /// The usual turn, which a peer is timing: one answer and nothing else to send.
    #[inline(always)]
    fn send_lone_reply(&mut self, conn: ConnId) -> bool {
        let connection = &mut self.core.conns[conn];
        let queue = &connection.tx;
        if queue.replies.len() != 1 || !queue.requests.is_empty() || !queue.streams.is_empty() {
            return false;
        }
        let (header, payload) = match &connection.tx.replies[0] {
            Reply::Frame(header) => (*header, &[][..]),
            Reply::Result { id, bytes: bytes @ BounceBuffer::Inline(..) } => {
                (result_frame(*id), &bytes[..])
            }
            _ => return false,
        };
        let send = |lane| self.transport.send(lane, header, payload, Urgency::Now);
        let sent = connection.out.send_reply(payload.len(), send);
        if sent {
            connection.tx.replies.pop_front();
        }
        sent
    }

    #[inline]
    pub(super) fn progress_now(&mut self, conn: ConnId, urgency: Urgency) {
        let (moved, has_more) = self.progress_conn(conn, urgency);
        if !moved {
            // The first frame of the request may have left before this.
            self.transport.flush(self.core.conns[conn].lane(), urgency);
        }
        if has_more {
            self.core.conns.schedule(conn);
        }
    }

    /// Returns whether anything left, and whether the connection needs another turn.
    fn progress_conn(&mut self, conn: ConnId, urgency: Urgency) -> (bool, bool) {
        let connection = &self.core.conns[conn];
        let (lane, start) = (connection.lane(), connection.out.traffic().written());
        let mut moved = false;
        let has_more = loop {
            let mut step = self.send_reply(conn);
            if step == Step::Idle {
                step = self.send_request(conn);
                // A piece of each in turn, so that neither starves the other.
                if step != Step::Blocked && !self.core.conns[conn].tx.streams.is_empty() {
                    moved |= step == Step::Moved;
                    step = self.send_stream_piece(conn);
                }
            }
            if step != Step::Moved {
                moved |= step == Step::Paused;
                break step != Step::Idle;
            }
            moved = true;
            let connection = &self.core.conns[conn];
            let queue = &connection.tx;
            if queue.requests.is_empty() && queue.replies.is_empty() && queue.streams.is_empty() {
                break false;
            }
            if connection.out.traffic().written() - start >= STREAM_BUDGET as u64 {
                break true;
            }
        };
        if moved {
            self.transport.flush(lane, urgency);
        }
        (moved, has_more)
    }

    #[inline(always)]
    fn write_reply(&mut self, conn: ConnId, header: &Header, payload: &[u8]) -> bool {
        self.core.conns[conn].out.write_frame(&mut self.transport, header, payload)
            || self.overflow_reply(conn, header, payload)
    }

    #[inline]
    fn send_reply(&mut self, conn: ConnId) -> Step {
        let Some(reply) = self.core.conns[conn].tx.replies.pop_front() else {
            return Step::Idle;
        };
        let written = match &reply {
            Reply::Frame(header) => self.write_reply(conn, header, &[]),
            Reply::Result { id, bytes } => self.write_reply(conn, &result_frame(*id), bytes),
            Reply::Rendezvous(key) => {
                self.move_rndv(*key);
                true
            }
            Reply::RmaCopy(offer) => {
                self.take_offer(conn, offer);
                true
            }
            Reply::Key(request) => self.answer_key(conn, request),
        };
        if !written {
            self.core.conns[conn].tx.replies.push_front(reply);
            return Step::Blocked;
        }
        if let Reply::Result { bytes, .. } = reply {
            self.core.bounces.give_back(bytes);
        }
        Step::Moved
    }

    #[inline]
    fn send_request(&mut self, conn: ConnId) -> Step {
        let connection = &self.core.conns[conn];
        let Some(&id) = connection.tx.requests.front() else { return Step::Idle };
        if connection.is_parked() {
            return Step::Idle;
        }
        if connection.lane().has(LinkFlags::RDMA) {
            let native = self.try_native(conn, id);
            if let Some(step) =
                native.or_else(|| self.waits_for_rdma(conn, id).then_some(Step::Idle))
            {
                return step;
            }
        }
        if self.core.conns[conn].tx.is_target_away() && self.finish_alone(conn, id) {
            return Step::Moved;
        }
        let TxTable { ops, on_device, .. } = &mut self.core.tx;
        let (operation, queue) = (&ops[id as usize], &self.core.conns[conn].tx);
        let (order, tx_info) = (self.core.settings.order, operation.tx_info);
        let fetch = || on_device.has_fetched(&operation.work);
        let sent = match operation.stage {
            Stage::Queued if queue.must_wait(order, tx_info, &operation.work) => return Step::Idle,
            Stage::Queued => match operation.must_fetch().then(fetch) {
                Some(Ok(false)) => return Step::Blocked,
                Some(Err(error)) => Err(error),
                _ => match self.start_request(conn, id) {
                    Ok(false) if self.divert_to_overflow(conn, id) => self.start_request(conn, id),
                    started => started,
                },
            },
            Stage::Offered => return Step::Idle,
            _ => self.continue_request(conn, id),
        };
        let operation = &mut self.core.tx.ops[id as usize];
        match sent {
            Ok(false) => return Step::Blocked,
            Ok(true) if matches!(operation.stage, Stage::Streaming | Stage::Offered) => {
                return Step::Moved;
            }
            _ => self.core.conns[conn].tx.requests.pop_front(),
        };
        if let (Err(error), Stage::Streaming) = (sent, operation.stage) {
            // The peer must hear that the rest will not come, and an answer that it owes says so too.
            operation.stage = Stage::Awaiting;
            let abort = outcome_frame(kind::ABORT, flag::MULTI_FRAGMENT, 0, Err(error));
            self.core.conns.reply(conn, abort);
        }
        if operation.stage == Stage::Queued || !operation.expects_answer() {
            self.core.end_tx_op(id, sent.map(drop).map_err(Into::into));
        }
        Step::Moved
    }

    /// Prepares the request that is to leave next, and returns whether a write is in its way. The
    /// target serves what comes after such a write while its card is still fetching the bytes, so
    /// only RDMA may go ahead, and only if the program has not asked for an order.
    #[inline(never)]
    fn waits_for_rdma(&mut self, conn: ConnId, id: u32) -> bool {
        let (operation, connection) = (&mut self.core.tx.ops[id as usize], &self.core.conns[conn]);
        if operation.stage != Stage::Queued {
            return false;
        }
        operation.consider_rdma(&mut self.transport, connection.lane());
        let may_pass = operation.protocol == Protocol::RmaRdma
            && self.core.settings.order & ORDERS_AFTER_WRITE == 0;
        connection.tx.rdma_writes > 0 && !may_pass
    }

    /// False if the lane is full.
    fn start_request(&mut self, conn: ConnId, id: u32) -> Result<bool> {
        let Core { tx, conns, stats, .. } = &mut self.core;
        let (operation, connection) = (&mut tx.ops[id as usize], &mut conns[conn]);
        let has_started = operation.start(&mut self.transport, connection, stats)?;
        if has_started && let Some(copy) = &operation.copy {
            // Until the lane has opened, the frame may have to be written again to another.
            if connection.is_open() {
                tx.copies.remove(copy);
                operation.copy = None;
            } else {
                self.transport.insist(connection.lane());
            }
        }
        Ok(has_started)
    }

    /// Writes the next piece of the bytes that follow a request. False if none can leave.
    fn continue_request(&mut self, conn: ConnId, id: u32) -> Result<bool> {
        let TxTable { ops, on_device, .. } = &mut self.core.tx;
        let operation = &mut ops[id as usize];
        let (Work::Message { data, .. } | Work::Write { data, .. }) = &operation.work else {
            unreachable!("only messages and writes have bytes that follow");
        };
        let is_claimable = operation.header.is_claimable();
        let flags = flag::MULTI_FRAGMENT | if is_claimable { Header::CLAIMABLE } else { 0 };
        let mut header = Header { kind: kind::DATA, flags, id, ..Header::default() };
        if operation.is_held_back() {
            // As in `on_cts`.
            (header.flags, header.tag) = (flags | Header::STEADY, id.into());
        }
        let end = operation.eager_bytes();
        let Some(ready) = on_device.at_hand(data, operation.moved..end)? else {
            return Ok(false);
        };
        let out = &mut self.core.conns[conn].out;
        let sent = out.write_data(&mut self.transport, &header, data, ready)?;
        operation.moved += sent;
        if operation.moved == end {
            operation.stage = Stage::Awaiting;
        }
        Ok(sent > 0)
    }

    fn send_stream_piece(&mut self, conn: ConnId) -> Step {
        let (core, transport) = (&mut self.core, &mut self.transport);
        let connection = &mut core.conns[conn];
        let Some(stream) = connection.tx.streams.front_mut() else { return Step::Idle };
        let ticket = Ticket::of(&stream.header);
        if let (StreamSource::Message(id), Some(ticket)) = (&stream.from, ticket) {
            if !core.tx.holds(conn, *id, ticket, false) {
                // The receiver has copied the rest.
                connection.tx.streams.pop_front();
                return Step::Moved;
            }
            // If we come late, the `ACK` is right behind the `CTS`.
            if std::mem::take(&mut stream.is_new) {
                return Step::Paused;
            }
        }
        if let StreamSource::Message(id) = stream.from
            && core.tx.ops.get(id as usize).is_some_and(|it| it.stage == Stage::Streaming)
        {
            // Its head has yet to leave.
            return Step::Paused;
        }
        let (out, rest) = (&mut connection.out, stream.sent..stream.len);
        let TxTable { ops, on_device, .. } = &mut core.tx;
        let mut write = |data: &Buffers, range| match on_device.at_hand(data, range)? {
            Some(ready) => out.write_data(transport, &stream.header, data, ready),
            None => Ok(0),
        };
        let sent = match &stream.from {
            StreamSource::Message(id) => {
                match ops.get(*id as usize).and_then(|it| it.payload(conn)) {
                    // A device must not fetch beyond a truncation: the end would wait for that.
                    Some(data) if data.len() > stream.len && data.device().is_some() => {
                        write(&data.slice(0, stream.len), rest)
                    }
                    Some(data) if data.len() >= stream.len => write(data, rest),
                    // The receiver ended the operation while its bytes were still leaving.
                    _ => Err(Error::PROTO),
                }
            }
            StreamSource::Regions(segments, visit) => {
                segments.at(stream.sent).map_or(Err(Error::PROTO), |segment| {
                    let RemoteSegment { key, address, len } = segment;
                    let read = |_: &_, memory: BuffersMut| write(&memory, 0..len);
                    let via = (&core.scope, visit);
                    core.domain.regions().access(key, address, len, FI_REMOTE_READ, via, read)?
                })
            }
        };
        match sent {
            Ok(0) if stream.sent < stream.len => return Step::Blocked,
            Ok(sent) => {
                stream.sent += sent;
                if ticket.is_some() && matches!(stream.from, StreamSource::Message(_)) {
                    connection.out.discount(sent);
                }
            }
            Err(_) => stream.sent = stream.len,
        }
        if let Some(stream) = connection.tx.streams.pop_front_if(|it| it.sent == it.len) {
            let is_read = matches!(stream.from, StreamSource::Regions(..));
            match sent {
                Ok(_) if is_read => {
                    core.note_remote_read(conn, stream.header.context, Protocol::RmaAm, stream.len)
                }
                Ok(_) => {}
                Err(error) => {
                    let kind = if is_read { kind::ACK } else { kind::ABORT };
                    let frame = outcome_frame(kind, 0, stream.header.id, Err(error));
                    core.conns.reply(conn, Header { tag: Ticket::encode(ticket), ..frame });
                }
            }
        }
        Step::Moved
    }
}
