//! Hands each frame and event from the transport to the code for it.
#![forbid(unsafe_code)]

use super::engine::Core;
use super::rma::short::BRIEF;
use super::wire::{flag, kind};
use crate::error::Result;
use crate::link::api::{
    Alarm, ChannelId, Checked, Fault, Header, Identity, Origin, Run, Sink, Violation,
};
use crate::stats::Stamp;
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

impl Core {
    #[inline(never)]
    fn on_other_frame(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        match header.kind {
            kind::READ | kind::WRITE | kind::ATOMIC
                if self.succession.is_empty()
                    && self.serve_at_once(channel, header, payload).is_some() => {}
            kind::ACK | kind::RESULT if header.id & BRIEF != 0 => self
                .on_brief_answer(channel, header, payload)
                .or_else(|refusal| self.excuse(channel, header).ok_or(refusal))?,
            _ => self
                .on_general_frame(channel, header, payload)
                .or_else(|refusal| self.excuse(channel, header).ok_or(refusal))?,
        }
        let connection = &mut self.connections[channel];
        connection.was_heard = true;
        connection.check_debts()
    }

    /// Our operations have failed already when a peer has hung up, so its answers find none.
    #[cold]
    fn excuse(&self, channel: ChannelId, header: &Header) -> Option<()> {
        let is_answer = match header.kind {
            kind::STREAM => header.flags & flag::RESULT != 0,
            other => [kind::ACK, kind::RESULT, kind::PULL, kind::SHARE, kind::DIRECT_DONE]
                .contains(&other),
        };
        (is_answer && self.connections[channel].has_hung_up).then_some(())
    }

    #[inline(never)]
    fn on_general_frame(
        &mut self,
        channel: ChannelId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        if kind::starts_request(header.kind) {
            self.check_turn(channel)?;
        }
        match header.kind {
            kind::STREAM => self.on_stream(channel, header, payload)?,
            kind::ANNOUNCE => self.on_announce(channel, header, payload)?,
            kind::PULL => self.on_pull(channel, header)?,
            kind::SHARE => self.on_share(channel, header, payload)?,
            kind::SHARED => self.on_shared(channel, header)?,
            kind::ABORT => self.on_abort(channel, header)?,
            kind::DIRECT => self.on_direct(channel, header, payload)?,
            kind::DIRECT_DONE => self.on_direct_done(channel, header)?,
            kind::ACK => self.on_ack(channel, header)?,
            kind::WRITE => self.on_write(channel, header, payload)?,
            kind::READ => self.on_read(channel, header, payload)?,
            kind::ATOMIC => self.on_atomic(channel, header, payload)?,
            kind::RDMA_WRITE | kind::RDMA_READ => self.on_rdma_request(channel, header, payload)?,
            kind::RESULT => self.on_result(channel, header.id, payload.len(), |into, at| {
                into.write_at(at, payload).map(|()| payload.len())
            })?,
            kind::CREDIT => self.connections[channel].credit.regain(header.data as usize),
            kind::RATION => self.connections[channel].credit.set_rationed(header.tag != 0),
            kind::LEAVE => self.on_leave(channel, header)?,
            kind::SWITCH => self.on_switch(channel),
            kind::PING => self.on_ping(channel, header),
            kind::PONG => self.on_pong(channel, header),
            _ => return Err(Violation("an unknown kind of frame")),
        }
        Ok(())
    }
}

impl Sink for Core {
    fn identify(&mut self, channel: ChannelId, peer: &Identity, origin: Origin) {
        self.on_identify(channel, peer, origin);
    }

    fn opened(&mut self, channel: ChannelId, peer: &Identity) {
        self.on_opened(channel, peer);
    }

    #[inline(always)]
    fn take_run(&mut self, channel: ChannelId, run: &mut impl Run) {
        self.match_run(channel, run);
    }

    #[inline(always)]
    fn frame(&mut self, channel: ChannelId, header: &Header, payload: SharedBytes<'_>) -> Checked {
        match header.kind {
            _ if self.match_one(channel, header, payload).is_some() => Ok(()),
            // Copies, so that the fast path's header never has to exist in memory.
            kind::MESSAGE => self.on_message(channel, &{ *header }, payload),
            _ => self.on_other_frame(channel, &{ *header }, payload),
        }
    }

    fn stream_in_place(
        &mut self,
        channel: ChannelId,
        header: &Header,
        limit: usize,
        read: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        self.on_stream_in_place(channel, header, limit, |memory| read(memory))
            .or_else(|refusal| self.excuse(channel, header).map(|()| false).ok_or(refusal))
    }

    fn hung_up(&mut self, channel: ChannelId, fault: &Fault) {
        self.on_hung_up(channel, fault);
    }

    fn closed(&mut self, channel: ChannelId, fault: Fault) {
        self.on_closed(channel, &fault);
    }

    fn moved(&mut self, from: ChannelId, to: ChannelId) {
        self.on_moved(from, to);
    }

    fn rdma_ended(&mut self, channel: ChannelId, ticket: u32, outcome: Result<()>) {
        self.on_rdma_ended(channel, ticket, outcome);
    }

    fn tick(&mut self) {
        self.last_tick = Stamp::now();
    }

    fn alarm(&mut self, alarm: Alarm) {
        match alarm {
            Alarm::Silence => self.look_for_silent_peers(),
            Alarm::Retry => (self.retries.is_due, self.needs_attention) = (true, true),
        }
    }
}
