//! Hands each frame and event from the transport to the code for it.
#![forbid(unsafe_code)]

use super::conn::ConnId;
use super::engine::Core;
use super::ticket::Ticket;
use super::tx::queue::Reply;
use super::tx::short::SHORT_RMA;
use super::wire::{flag, kind};
use crate::error::Result;
use crate::link::api::{
    Alarm, Checked, Header, Identity, LaneError, LaneId, Origin, Run, Sink, Violation,
};
use crate::link::caps::LinkFlags;
use crate::link::native::Report;
use crate::stats::{Count, Protocol, Way};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

impl Core {
    #[inline(never)]
    fn on_other_frame(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        if self.rndv.awaits_device()
            && kind::starts_request(header.kind)
            && header.kind != kind::RTS
        {
            self.hold_behind_landings(conn);
        }
        match header.kind {
            kind::READ | kind::WRITE | kind::ATOMIC
                if !self.must_hold(conn) && self.try_serve(conn, header, payload).is_some() => {}
            kind::ACK | kind::RESULT if header.id & SHORT_RMA != 0 => {
                let outcome = self.on_short_rma_answer(conn, header, payload);
                return outcome.or_else(|refusal| self.excuse(conn, header).ok_or(refusal));
            }
            _ => self
                .on_general_frame(conn, header, payload)
                .or_else(|refusal| self.excuse(conn, header).ok_or(refusal))?,
        }
        let connection = &mut self.conns[conn];
        connection.note_heard();
        connection.tx.check_debts()
    }

    /// Our operations have failed already when a peer has hung up, so its answers find none.
    #[cold]
    fn excuse(&self, conn: ConnId, header: &Header) -> Option<()> {
        let is_answer = match header.kind {
            kind::DATA => header.flags & flag::RESULT != 0,
            other => [kind::ACK, kind::RESULT, kind::CTS, kind::RMA_COPY_DONE].contains(&other),
        };
        (is_answer && self.conns[conn].has_hung_up()).then_some(())
    }

    /// Whether a frame is for a stream whose bytes this side has fetched by itself.
    #[inline(always)]
    fn is_late(&mut self, conn: ConnId, header: &Header) -> bool {
        Ticket::of(header).is_some_and(|ticket| {
            if header.kind == kind::ACK || header.flags & flag::RESULT != 0 {
                self.conns[conn].tx.note_result();
                !self.tx.holds(conn, header.id, ticket, true)
            } else {
                self.rndv.note_piece();
                !self.rndv.holds(header.id, ticket)
            }
        })
    }

    #[inline(never)]
    fn on_general_frame(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        if kind::starts_request(header.kind) {
            self.check_turn(conn)?;
        }
        match header.kind {
            kind::DATA | kind::ACK | kind::ABORT if self.is_late(conn, header) => {}
            kind::DATA => self.on_stream(conn, header, payload)?,
            kind::RTS => self.on_rts(conn, header, payload)?,
            kind::CTS => self.on_cts(conn, header)?,
            kind::CANCEL => self.conns[conn].tx.cancel_read(Ticket::of(header)),
            kind::ABORT => self.on_abort(conn, header)?,
            kind::RMA_COPY => self.on_rma_copy(conn, header, payload)?,
            kind::RMA_COPY_DONE => self.on_rma_copy_done(conn, header)?,
            kind::ACK => self.on_ack(conn, header)?,
            kind::WRITE => self.on_write(conn, header, payload)?,
            kind::READ => self.on_read(conn, header, payload)?,
            kind::ATOMIC => self.on_atomic(conn, header, payload)?,
            kind::RDMA_WRITE | kind::RDMA_READ => self.on_rdma_request(conn, header, payload)?,
            kind::KEY => _ = self.conns.schedule(conn).tx.owe(Reply::Key(*header)),
            kind::RESULT => self.on_result(conn, header.id, payload.len(), |into, at| {
                into.write_at(at, payload).map(|()| payload.len())
            })?,
            kind::CREDIT => self.conns[conn].credit.regain(header.data as usize),
            kind::RATION => self.conns[conn].credit.set_rationed(header.tag != 0),
            kind::LEAVE => self.on_leave(conn, header)?,
            kind::SWITCH => self.on_switch(conn),
            kind::PING => self.on_ping(conn, header),
            kind::PONG => self.on_pong(conn, header),
            _ => return Err(Violation("an unknown kind of frame")),
        }
        Ok(())
    }
}

impl Sink for Core {
    fn identify(&mut self, lane: LaneId, peer: &Identity, origin: Origin) {
        self.on_identify(lane, peer, origin);
    }

    fn opened(&mut self, lane: LaneId, peer: &Identity) {
        self.on_opened(lane, peer);
    }

    #[inline(always)]
    fn take_run(&mut self, lane: LaneId, run: &mut impl Run) {
        self.match_run(lane, run);
    }

    #[inline(always)]
    fn frame(&mut self, lane: LaneId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        let conn = self.conns.on(lane);
        match header.kind {
            kind::EAGER if self.match_one(conn, header, payload).is_some() => Ok(()),
            // Copies, so that the fast path's header never has to exist in memory.
            kind::EAGER => self.on_message(conn, &{ *header }, payload),
            _ => self.on_other_frame(conn, &{ *header }, payload),
        }
    }

    fn stream_in_place(
        &mut self,
        lane: LaneId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        let conn = self.conns.on(lane);
        if self.is_late(conn, header) {
            return Ok(false);
        }
        self.on_stream_in_place(conn, header, limit, |memory| read(memory))
            .or_else(|refusal| self.excuse(conn, header).map(|()| false).ok_or(refusal))
    }

    fn reread(&mut self, lane: LaneId, header: &Header, offset: usize, to: &mut [u8]) -> bool {
        let data = self.tx.payload(self.conns.on(lane), header.tag as u32);
        data.is_some_and(|data| offset + to.len() <= data.len() && data.read_at(offset, to).is_ok())
    }

    fn hung_up(&mut self, lane: LaneId, fault: &LaneError) {
        self.on_hung_up(self.conns.on(lane), fault);
    }

    fn closed(&mut self, lane: LaneId, fault: LaneError) {
        match self.conns.on(lane) {
            ConnId::NONE => {}
            conn => self.on_closed(conn, &fault),
        }
    }

    fn moved(&mut self, from: LaneId, to: LaneId) {
        match self.conns.on(from) {
            ConnId::NONE => {}
            conn => self.on_moved(conn, to),
        }
    }

    fn rdma_ended(&mut self, lane: LaneId, ticket: u32, outcome: Result<()>) {
        self.on_rdma_ended(self.conns.on(lane), ticket, outcome);
    }

    fn native(&mut self, lane: LaneId, report: Report<'_>) {
        self.on_native_report(self.conns.on(lane), report);
    }

    fn tick(&mut self) {
        self.clock.tick();
        self.wonder_about_targets();
    }

    fn is_worth_awaiting(&self, last: &Header) -> bool {
        matches!(last.kind, kind::WRITE | kind::READ | kind::ATOMIC | kind::ACK | kind::RESULT)
    }

    fn idle(&mut self) {
        self.wonder_about_targets();
    }

    fn visited(&mut self, lane: LaneId, is_read: bool, operations: u64, bytes: u64) {
        let (conn, way) = (self.conns.on(lane), if is_read { Way::Sent } else { Way::Received });
        let protocol = if lane.has(LinkFlags::RDMA) { Protocol::RmaRdma } else { Protocol::RmaCma };
        self.conns[conn].counts.add_many(protocol, way, Count { operations, bytes });
    }

    fn forgo(&mut self, lane: LaneId, header: &Header) {
        self.forgo_write(self.conns.on(lane), header);
    }

    fn alarm(&mut self, alarm: Alarm) {
        match alarm {
            Alarm::Silence => self.look_for_silent_peers(),
            Alarm::Retry => {
                self.on_retry_alarm();
                self.wonder_about_targets();
            }
        }
    }
}
