//! Ending a lane that is not needed, with nothing lost or overtaken.
//!
//! The side that has no use for it asks. The other agrees if it is at rest, and from then on keeps
//! its requests. The first side then says goodbye, having read all that the other sent, or stays
//! because it has used the lane meanwhile. After a goodbye, the kept requests connect anew.

use std::time::Duration;

use super::ConnId;
use crate::address::Address;
use crate::error::Error;
use crate::link::api::{Checked, Ending, Header, LaneError, Urgency, Violation};
use crate::proto::engine::{Core, Engine};
use crate::proto::wire::kind;

/// A program may remove an address after each request, and insert it again for the next.
const GRACE: Duration = Duration::from_millis(100);
/// With more needless lanes than this, none gets that time.
const MOST_IN_GRACE: usize = 16;
/// A peer that goes on refusing is using the lane.
const MOST_REFUSALS: u8 = 8;

const ASK: u64 = 0;
const AGREE: u64 = 1;
const REFUSE: u64 = 2;
const STAY: u64 = 3;
const GOODBYE: u64 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Step {
    #[default]
    None,
    Wanted,
    /// With the connection's `unanswered` at that time.
    Asked(u64),
    Agreed(u64),
}

#[derive(Default)]
pub struct Leaving {
    /// Of our own wish to end the lane.
    step: Step,
    refusals: u8,
    /// One side has said goodbye.
    pub(super) is_done: bool,
}

fn frame(step: u64) -> Header {
    Header { kind: kind::LEAVE, tag: step, ..Header::default() }
}

fn retirement() -> LaneError {
    LaneError::new(Error::CONNABORTED, "the connection was no longer needed").with(Ending::Orderly)
}

impl Core {
    /// After the program has removed an address from the vector.
    pub fn forget_address(&mut self, fi_addr: u64, address: &Address) {
        self.peers.remove_route(fi_addr);
        if let Some(peer) = self.peers.find(address) {
            for conn in self.peers.all_conns(peer).collect::<Vec<_>>() {
                self.plan_leaving(conn, GRACE);
            }
            self.cm.retries.hasten_leaving(MOST_IN_GRACE, &self.conns);
        }
        self.sweep_peers();
    }

    pub(super) fn plan_leaving(&mut self, conn: ConnId, delay: Duration) {
        let has_lane = self.conns[conn].has_lane();
        let leaving = &mut self.conns[conn].leaving;
        if leaving.step == Step::None && has_lane {
            (leaving.step, leaving.refusals) = (Step::Wanted, 0);
            self.plan_retry(conn, delay);
        }
    }

    fn is_needless(&self, conn: ConnId) -> bool {
        let connection = &self.conns[conn];
        let peer = &self.peers[connection.peer];
        !connection.has_hung_up && (!self.peers[peer.first].is_routed || peer.conn != Some(conn))
    }

    pub fn on_leave(&mut self, conn: ConnId, header: &Header) -> Checked {
        let connection = &mut self.conns[conn];
        match (header.tag, connection.leaving.step) {
            (ASK, _) if !connection.is_parked => {
                connection.is_parked = connection.tx.is_at_rest() && self.cm.msg_conn.is_none();
                let answer = if connection.is_parked { AGREE } else { REFUSE };
                self.conns.reply(conn, frame(answer));
            }
            (AGREE, Step::Asked(unanswered)) => {
                connection.leaving.step = Step::Agreed(unanswered);
                self.plan_retry(conn, Duration::ZERO);
            }
            (REFUSE, Step::Asked(_)) => self.ask_again_later(conn),
            (STAY, _) if connection.is_parked => self.conns.schedule(conn).is_parked = false,
            (GOODBYE, _) if connection.is_parked => {
                connection.leaving.is_done = true;
                self.abort_later(conn, retirement());
            }
            _ => return Err(Violation("a step of leaving that is out of place")),
        }
        Ok(())
    }

    fn ask_again_later(&mut self, conn: ConnId) {
        let leaving = &mut self.conns[conn].leaving;
        (leaving.step, leaving.refusals) = (Step::None, leaving.refusals + 1);
        if leaving.refusals < MOST_REFUSALS {
            leaving.step = Step::Wanted;
            self.plan_retry(conn, GRACE);
        }
    }
}

impl Engine {
    pub(super) fn go_on_leaving(&mut self, conn: ConnId) {
        let is_needless = self.core.is_needless(conn);
        let connection = &mut self.core.conns[conn];
        let is_at_rest = connection.tx.is_at_rest() && connection.is_open();
        match connection.leaving.step {
            Step::Wanted if !is_needless => connection.leaving.step = Step::None,
            Step::Wanted if !is_at_rest => self.core.plan_retry(conn, GRACE),
            Step::Wanted => {
                connection.leaving.step = Step::Asked(connection.out.traffic().unanswered());
                self.core.conns.reply(conn, frame(ASK));
            }
            Step::Agreed(unanswered) => {
                let is_unused = is_at_rest && connection.out.traffic().unanswered() == unanswered;
                if is_needless
                    && is_unused
                    && connection.out.write_frame(&mut self.transport, &frame(GOODBYE), &[])
                {
                    self.transport.flush(connection.lane(), Urgency::Now);
                    connection.leaving.is_done = true;
                    return self.abort(conn, retirement());
                }
                self.core.conns.reply(conn, frame(STAY));
                self.core.ask_again_later(conn);
            }
            Step::None | Step::Asked(_) => {}
        }
    }

    /// For want of a descriptor, ends a needless lane whose peer has not answered. The peer takes
    /// that for a failure, and so reports whatever it has lost. False if there is no such lane.
    pub(super) fn drop_needless(&mut self) -> bool {
        let core = &self.core;
        let found = core.conns.iter().find(|&(conn, connection)| {
            connection.leaving.step != Step::None
                && !connection.rx.expects_bytes()
                && !connection.tx.is_streaming()
                && !core.awaits_answer(conn)
                && core.is_needless(conn)
                && !core.rx.holds(conn)
        });
        let Some((conn, _)) = found else { return false };
        self.abort(conn, retirement());
        true
    }
}
