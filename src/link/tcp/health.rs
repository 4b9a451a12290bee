//! The check, once a second, of lanes whose bytes the other host has yet to acknowledge.
//!
//! Keepalive does not run while data is in flight, and the kernel's own timeout for that case also
//! ends connections to a peer that is merely not reading. So this looks for itself.
#![forbid(unsafe_code)]

use super::Tcp;
use super::lane::{Input, RECEIPT_FROM};
use super::resume::Cause;
use super::wire::Wire;
use crate::error::Error;
use crate::link::api::{LaneError, Sink, Urgency};
use crate::link::contract::Link;
use crate::sys::poll;

/// Checks in a row without an answer, after which another route is tried.
const STALLED_AFTER: usize = 2;

impl Tcp {
    pub(super) fn check_health(&mut self, sink: &mut impl Sink) {
        self.is_check_urgent = false;
        // See `sockets::acknowledge_on_arrival`.
        self.end_streak();
        for index in std::mem::take(&mut self.checked) {
            self.check_lane(index, sink);
        }
    }

    fn check_lane(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        let is_unanswered = lane.senders().any(|wire| wire.socket.is_unanswered());
        let missed = lane.unanswered.take().filter(|_| is_unanswered).map_or(0, |n| n + 1);
        let silence = |cause| LaneError::new(Error::TIMEDOUT, cause);
        if self.keepalive_seconds > 0 && missed >= self.keepalive_seconds {
            let fault = silence("its host has stopped answering (FI_TCP_KEEPALIVE)");
            lane.wire.lock().fail(fault.clone());
            self.begin_outage(index, Cause::Timeout, fault);
            self.give_up(index, sink);
        }
        let Some(lane) = self.lanes.get_mut(index) else { return };
        if lane.wire.lock().fault.is_some() {
            // What has arrived is delivered first. The socket then reads as closed.
            return self.drain(index, sink);
        }
        let session = lane.session.as_deref();
        let outage = session.and_then(|it| it.outage.as_ref()).map(|it| it.cause);
        let can_move = lane.can_resume() && session.is_some_and(|it| it.has_other_route());
        // An exited peer's host drops what it has yet to send at the first byte from us.
        if lane.owes_receipt(RECEIPT_FROM)
            && lane.input == Input::Flowing
            && !poll::is_ready(lane.next_socket().raw(), libc::POLLIN)
        {
            lane.write_receipt();
            self.flush(index, Urgency::Now);
        }
        match outage {
            None if missed >= STALLED_AFTER && can_move => {
                self.lanes[index].blame_routes();
                self.begin_outage(index, Cause::Stall, silence("its host has stopped answering"));
            }
            None if missed == 0 && can_move => self.return_to_rail(index),
            Some(Cause::Stall) if missed == 0 => _ = self.end_outage(index),
            _ => {}
        }
        let lane = &self.lanes[index];
        let is_waiting = |wire: &Wire| wire.lock().unsent() + wire.socket.unacknowledged() > 0;
        if missed == 0 && !lane.senders().any(is_waiting) {
            for mut outbox in lane.senders().map(Wire::lock) {
                outbox.owes_sends = false;
                outbox.release_memory();
            }
            return;
        }
        if lane.unanswered.is_none() {
            self.start_checking(index);
        }
        self.lanes[index].unanswered = Some(missed);
    }
}
