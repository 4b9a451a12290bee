//! Hands each frame and event from the transport to the code for it.
#![forbid(unsafe_code)]

use super::engine::Core;
use super::rma::short::SHORT_RMA;
use super::wire::{flag, kind};
use crate::error::Result;
use crate::link::api::{
    Alarm, Checked, Header, Identity, LaneError, LaneId, Origin, Run, Sink, Violation,
};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

impl Core {
    #[inline(never)]
    fn on_other_frame(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        match header.kind {
            kind::READ | kind::WRITE | kind::ATOMIC
                if self.succession.is_empty()
                    && self.try_serve(lane, header, payload).is_some() => {}
            kind::ACK | kind::RESULT if header.id & SHORT_RMA != 0 => self
                .on_short_rma_answer(lane, header, payload)
                .or_else(|refusal| self.excuse(lane, header).ok_or(refusal))?,
            _ => self
                .on_general_frame(lane, header, payload)
                .or_else(|refusal| self.excuse(lane, header).ok_or(refusal))?,
        }
        let connection = &mut self.connections[lane];
        connection.was_heard = true;
        connection.check_debts()
    }

    /// Our operations have failed already when a peer has hung up, so its answers find none.
    #[cold]
    fn excuse(&self, lane: LaneId, header: &Header) -> Option<()> {
        let is_answer = match header.kind {
            kind::DATA => header.flags & flag::RESULT != 0,
            other => [kind::ACK, kind::RESULT, kind::CTS, kind::SPLIT, kind::RMA_COPY_DONE]
                .contains(&other),
        };
        (is_answer && self.connections[lane].has_hung_up).then_some(())
    }

    #[inline(never)]
    fn on_general_frame(
        &mut self,
        lane: LaneId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        if kind::starts_request(header.kind) {
            self.check_turn(lane)?;
        }
        match header.kind {
            kind::DATA => self.on_stream(lane, header, payload)?,
            kind::RTS => self.on_rts(lane, header, payload)?,
            kind::CTS => self.on_cts(lane, header)?,
            kind::SPLIT => self.on_split(lane, header, payload)?,
            kind::SPLIT_DONE => self.on_split_done(lane, header)?,
            kind::ABORT => self.on_abort(lane, header)?,
            kind::RMA_COPY => self.on_rma_copy(lane, header, payload)?,
            kind::RMA_COPY_DONE => self.on_rma_copy_done(lane, header)?,
            kind::ACK => self.on_ack(lane, header)?,
            kind::WRITE => self.on_write(lane, header, payload)?,
            kind::READ => self.on_read(lane, header, payload)?,
            kind::ATOMIC => self.on_atomic(lane, header, payload)?,
            kind::RDMA_WRITE | kind::RDMA_READ => self.on_rdma_request(lane, header, payload)?,
            kind::RESULT => self.on_result(lane, header.id, payload.len(), |into, at| {
                into.write_at(at, payload).map(|()| payload.len())
            })?,
            kind::CREDIT => self.connections[lane].credit.regain(header.data as usize),
            kind::RATION => self.connections[lane].credit.set_rationed(header.tag != 0),
            kind::LEAVE => self.on_leave(lane, header)?,
            kind::SWITCH => self.on_switch(lane),
            kind::PING => self.on_ping(lane, header),
            kind::PONG => self.on_pong(lane, header),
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
        match header.kind {
            _ if self.match_one(lane, header, payload).is_some() => Ok(()),
            // Copies, so that the fast path's header never has to exist in memory.
            kind::EAGER => self.on_message(lane, &{ *header }, payload),
            _ => self.on_other_frame(lane, &{ *header }, payload),
        }
    }

    fn stream_in_place(
        &mut self,
        lane: LaneId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        self.on_stream_in_place(lane, header, limit, |memory| read(memory))
            .or_else(|refusal| self.excuse(lane, header).map(|()| false).ok_or(refusal))
    }

    fn hung_up(&mut self, lane: LaneId, fault: &LaneError) {
        self.on_hung_up(lane, fault);
    }

    fn closed(&mut self, lane: LaneId, fault: LaneError) {
        self.on_closed(lane, &fault);
    }

    fn moved(&mut self, from: LaneId, to: LaneId) {
        self.on_moved(from, to);
    }

    fn rdma_ended(&mut self, lane: LaneId, ticket: u32, outcome: Result<()>) {
        self.on_rdma_ended(lane, ticket, outcome);
    }

    fn tick(&mut self) {
        self.clock.tick();
    }

    fn alarm(&mut self, alarm: Alarm) {
        match alarm {
            Alarm::Silence => self.look_for_silent_peers(),
            Alarm::Retry => (self.retries.is_due, self.needs_attention) = (true, true),
        }
    }
}
