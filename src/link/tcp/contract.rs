//! The link as `LinkSet` sees it.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::time::Instant;

use super::input::MOST_FINAL_READS;
use super::lane::Input;
use super::{HEALTH_PERIOD, LISTENER, Tcp, lane_id, lender, linger, sockets};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::{Fill, Header, LaneError, LaneId, Sink, Source, Urgency};
use crate::link::caps::{Bounds, Cost, Costs, LinkCaps, LinkFlags};
use crate::link::choice::Listens;
use crate::link::contract::{Connected, Event, Link, Opening};
use crate::link::deadlines::Deadline;
use crate::link::pace::Pace;

/// Reads in a row from one socket after which it is read directly, without asking epoll.
const BUSY_AFTER: u32 = 3;
/// And after which it leaves the watchlist, whose bookkeeping delays each arrival.
const UNLISTED_AFTER: u32 = 64;
/// Polls between looks at the other sockets, while one is read directly.
const BUSY_SOCKET_POLLS: u32 = 16;
/// On an idle connection, the round trip of a rendezvous costs more than lending saves up to here.
const LONE_EAGER_LIMIT: usize = 512 << 10;

/// Measured by ping-pong of 64 KiB to 1 MiB, on two cores of a virtual Ice Lake Xeon with an MTU of
/// 1500 and no real network. Eager was the quicker throughout, so the bound decides.
const COSTS: Costs = Costs {
    eager: Some(Cost { fixed_ns: 5650, ps_per_byte: 336 }),
    rndv_stream: Some(Cost { fixed_ns: 31_700, ps_per_byte: 367 }),
    ..Costs::NONE
};

impl Link for Tcp {
    const CAPS: &'static LinkCaps = &LinkCaps::new(
        "tcp",
        LinkFlags::COALESCES.union(LinkFlags::OPENS_LATE),
        COSTS,
        Bounds::RECEIVER_MEMORY,
    );

    #[inline(never)]
    fn open(Opening { wanted, identity, choice, watchlist }: Opening<'_>) -> Result<Option<Self>> {
        if !choice.tcp {
            return Ok(None);
        }
        let mut bound = wanted.ip().ok_or(Error::INVAL)?;
        let socket = match choice.listens {
            Listens::ToAnyone => Some(sockets::listen(&mut bound)?),
            Listens::ForAnswer => Some(sockets::reserve(&mut bound)?),
            Listens::Never => None,
        };
        identity.address = Address::Ip(bound).named_by(choice.interface);
        let mut link = Self::new(bound, identity, choice.secret.clone(), watchlist);
        match (socket, choice.listens) {
            (Some(socket), Listens::ToAnyone) => {
                link.listen_on(socket)?;
                let is_usual = choice.interface.is_some_and(|it| it.ip() == bound.ip());
                link.listen_at_fallback(choice.fallback.filter(|_| is_usual));
            }
            (socket, _) => link.reserved = socket,
        }
        Ok(Some(link))
    }

    fn connect(&mut self, to: &Address) -> Option<Connected> {
        Some(self.attempt(to.ip()?))
    }

    fn close(self, deadline: Instant, unfinished: &[LaneId]) {
        drop(self.listeners);
        let known = self.lanes.into_iter().filter(|(_, lane)| lane.known);
        let wires = known.map(|(index, lane)| {
            lane.say_goodbye();
            (lane.wire, unfinished.contains(&lane_id(index)))
        });
        lender::close_idle_pipes();
        linger::close(wires.collect(), deadline);
    }

    /// Whether there has been traffic lately, so that more is likely.
    #[inline(always)]
    fn is_warm(&self) -> bool {
        self.warm_ticks > 0
    }

    /// Sends what was held back and reads the busy socket.
    #[inline(never)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.flush_held();
        if self.streak < BUSY_AFTER {
            return false;
        }
        if self.streak >= UNLISTED_AFTER && !std::mem::replace(&mut self.unlisted, true) {
            self.watchlist.remove(self.lanes[self.latest].wire.socket.raw());
        }
        self.read(self.latest, sink)
    }

    fn tick(&mut self, _is_armed: bool, _sink: &mut impl Sink) {
        self.note_presence();
        self.warm_ticks = self.warm_ticks.saturating_sub(1);
        if !self.is_warm() {
            self.end_streak();
        }
    }

    fn arm(&mut self) -> bool {
        self.last_present = None;
        self.end_streak();
        self.flush_held();
        true
    }

    /// The bytes that no socket has taken yet.
    fn overflow_used(&mut self) -> usize {
        self.held.iter().map(|&index| self.lanes[index].wire.lock().unsent()).sum()
    }

    /// With no time limit a check only tidies up, which is worth no wake-up.
    fn deadline(&self) -> Deadline {
        if self.keepalive_seconds > 0 || self.has_unwatched {
            self.next_check
        } else {
            Deadline::NEVER
        }
    }

    /// The health check of connections whose bytes the other host has yet to acknowledge.
    ///
    /// Keepalive does not run while data is in flight, and the kernel's own timeout for that case
    /// also ends connections to a peer that is merely not reading. So this looks for itself.
    fn meet_deadline(&mut self, sink: &mut impl Sink) {
        if !self.next_check.take_if_due() {
            return;
        }
        self.has_unwatched = false;
        for index in std::mem::take(&mut self.checked) {
            let lane = &mut self.lanes[index];
            let (socket, mut outbox) = (&lane.wire.socket, lane.wire.lock());
            let missed =
                lane.unanswered.take().filter(|_| socket.is_unanswered()).map_or(0, |n| n + 1);
            let is_lost = self.keepalive_seconds > 0 && missed >= self.keepalive_seconds;
            if is_lost {
                let cause = "its host has stopped answering (FI_TCP_KEEPALIVE)";
                outbox.fail(LaneError::new(Error::TIMEDOUT, cause));
            }
            if outbox.fault.is_some() {
                drop(outbox);
                // What has arrived is delivered first. The socket then reads as closed.
                self.exhaust(index, sink);
            } else if missed > 0 || outbox.unsent() + socket.unacknowledged() > 0 {
                lane.unanswered = Some(missed);
                self.checked.push(index);
            } else {
                outbox.owes_sends = false;
                outbox.release_memory();
            }
        }
        if !self.checked.is_empty() {
            self.next_check.set(HEALTH_PERIOD);
        }
    }

    /// A poll that has found something returns at once, unless every poll does.
    #[inline(always)]
    fn needs_events(&self, worked: bool, pace: &Pace) -> bool {
        match worked {
            false => self.streak < BUSY_AFTER || pace.every(BUSY_SOCKET_POLLS),
            true => pace.every(4 * BUSY_SOCKET_POLLS),
        }
    }

    fn on_event(&mut self, event: Event, sink: &mut impl Sink) -> bool {
        if event.role == LISTENER {
            return self.accept(sink);
        }
        self.serve(event.index, event.is_writable, sink);
        false
    }

    fn describe(&self) -> (&'static str, Option<IpAddr>) {
        (Self::CAPS.name, self.identity.address.ip().map(|own| own.ip()))
    }

    #[inline(always)]
    fn send(&mut self, index: usize, header: &Header, payload: &[u8], urgency: Urgency) -> bool {
        self.send_whole(index, &Header { ..*header }, payload, urgency)
    }

    fn has_eager_room(&mut self, _index: usize, len: usize) -> bool {
        len <= LONE_EAGER_LIMIT
    }

    #[inline]
    fn write(&mut self, lane: usize, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        self.lanes[lane].wire.lock().append(header, len, fill)
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.lanes[index].wire.lock().stream(header, source, offset, len)
    }

    #[inline(never)]
    fn flush(&mut self, index: usize, urgency: Urgency) {
        let is_left = self.lanes[index].push(urgency, self.polls);
        self.note_push(index, is_left);
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if lane.open && lane.input == Input::Flowing {
            // The lane is ending for the reason given, whatever this read finds.
            let _ = lane.read(lane_id(index), &mut self.scratch, sink);
        }
        let fault = fault.lacking(lane.frames_not_taken());
        self.remove(index, fault, sink);
    }

    fn overflow_room(&mut self, index: usize) -> usize {
        self.lanes[index].wire.lock().overflow_room()
    }

    fn write_overflow(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        self.lanes[index].wire.lock().append_overflow(header, payload)
    }

    fn insist(&mut self, index: usize) {
        self.lanes[index].wire.lock().owes_sends = true;
    }

    fn taken(&mut self, index: usize) -> u64 {
        let wire = &self.lanes[index].wire;
        wire.lock().bytes_sent.saturating_sub(wire.socket.unacknowledged() as u64)
    }

    /// Has the watchlist report the lane when more can be written.
    fn wait_for_space(&mut self, index: usize) -> bool {
        let wire = &self.lanes[index].wire;
        let outbox = wire.lock();
        if outbox.awaited_event() == libc::POLLOUT {
            wire.watch_output(true);
        }
        true
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        // A live peer could keep it going, but one that has gone has left no more than this.
        for _ in 0..MOST_FINAL_READS {
            if !self.serve(index, false, sink) {
                return;
            }
        }
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if let Err(stop) = lane.resume(lane_id(index), sink) {
            return self.stop(index, stop, sink);
        }
        if std::mem::replace(&mut lane.input, Input::Flowing) == Input::Stranded {
            self.watch_again(index);
        }
        self.lanes[index].wire.watch_input(true);
        self.read(index, sink);
    }
}
