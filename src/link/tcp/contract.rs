//! The link as `LinkSet` sees it.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::time::{Duration, Instant};

use super::lane::{Input, RECEIPT_FROM};
use super::wire::Wire;
use super::{JOINER, LISTENER, OUTBOUND_RAIL, Tcp, lane_id, lender, linger, sockets};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::{Fill, Header, LaneError, LaneId, Shard, Sink, Source, Urgency};
use crate::link::caps::{Bounds, Cost, Costs, LinkCaps, LinkFlags};
use crate::link::choice::Listens;
use crate::link::contract::{Connected, Event, Link, Opening};
use crate::link::deadlines::Deadline;
use crate::link::pace::Pace;

/// Reads in a row from one socket after which it is read directly, without asking epoll.
const BUSY_AFTER: u32 = 3;
/// And after which it leaves the watchlist, whose bookkeeping delays each arrival.
const UNLISTED_AFTER: u32 = 64;
/// Polls between looks at the other sockets, whatever they find.
const MOST_POLLS_UNLOOKED: u32 = 64;
/// On an idle connection, the round trip of a rendezvous costs more than it saves below this.
const LONE_EAGER_LIMIT: usize = 1 << 20;
/// A longer round trip outlasts a short head, and hides the copy for resending.
const FAR: Duration = Duration::from_micros(250);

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
            _ if identity.shard() > 0 => None,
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
                if is_usual || bound.ip().is_unspecified() {
                    link.listen_on_rails(&choice.rails);
                }
            }
            (socket, _) => link.reserved = socket,
        }
        Ok(Some(link))
    }

    fn connect(&mut self, to: &Address, shard: Shard) -> Option<Connected> {
        Some(self.attempt(to.ip()?, shard))
    }

    fn close(mut self, deadline: Instant, unfinished: &[LaneId]) {
        self.finish_resuming(deadline);
        drop((self.listeners, self.share));
        let known = self.lanes.into_iter().filter(|(_, lane)| lane.known);
        let wires = known.flat_map(|(index, lane)| {
            lane.say_goodbye();
            let is_pulling = unfinished.contains(&lane_id(index));
            lane.rails.part().chain([lane.wire]).map(move |wire| (wire, is_pulling))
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
        if self.streak < BUSY_AFTER || !self.reads.take_turn() {
            return false;
        }
        if self.streak >= UNLISTED_AFTER
            && !self.unlisted
            && !self.lanes[self.latest].rails.has_inbound()
        {
            self.unlist();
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

    /// With no time limit and no other route a check only tidies up, which is worth no wake-up.
    fn deadline(&self) -> Deadline {
        let is_urgent = self.keepalive_seconds > 0 || self.is_check_urgent;
        if is_urgent { self.next_check.min(self.next_round) } else { self.next_round }
    }

    fn meet_deadline(&mut self, sink: &mut impl Sink) {
        if self.next_check.take_if_due() {
            self.check_health(sink);
        }
        if self.next_round.take_if_due() {
            self.tend_outages(sink);
        }
    }

    /// A poll that has found something returns at once, unless every poll does.
    #[inline(always)]
    fn needs_events(&self, worked: bool, pace: &Pace) -> bool {
        pace.every(MOST_POLLS_UNLOOKED)
            || (!worked && (self.streak < BUSY_AFTER || self.reads.is_look_due()))
    }

    fn on_event(&mut self, event: Event, sink: &mut impl Sink) -> bool {
        match event.role {
            LISTENER => return self.accept(sink),
            JOINER => self.serve_joiner(event.index, sink),
            OUTBOUND_RAIL => self.serve_outbound_rails(event.index),
            _ => _ = self.serve(event.index, event.is_writable, sink),
        }
        false
    }

    /// Another shard may have one in its hands, which no descriptor shows.
    fn look_for_callers(&mut self, sink: &mut impl Sink) {
        if self.share.is_some() {
            self.accept(sink);
        }
    }

    fn describe(&self) -> (&'static str, Option<IpAddr>) {
        (Self::CAPS.name, self.identity.address.ip().map(|own| own.ip()))
    }

    #[inline(always)]
    fn send(&mut self, index: usize, header: &Header, payload: &[u8], urgency: Urgency) -> bool {
        self.send_whole(index, &Header { ..*header }, payload, urgency)
    }

    fn has_eager_room(&mut self, index: usize, len: usize) -> bool {
        len < LONE_EAGER_LIMIT || self.lanes[index].wire.socket.least_round_trip() > FAR
    }

    fn takes_head(&mut self, index: usize, len: usize) -> bool {
        self.has_eager_room(index, len) && self.lanes[index].wire.lock().takes_at_once(len)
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
        if self.lanes[index].owes_receipt(RECEIPT_FROM) {
            self.lanes[index].write_receipt();
        }
        self.stripe(index, header, source, offset, len)
    }

    #[inline(never)]
    fn flush(&mut self, index: usize, urgency: Urgency) {
        let is_left = self.lanes[index].push(urgency, self.polls);
        self.note_push(index, is_left);
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if lane.open && lane.input == Input::Flowing && !lane.is_suspended {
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
        let taken = |wire: &Wire| {
            wire.lock().bytes_sent.saturating_sub(wire.socket.unacknowledged() as u64)
        };
        self.lanes[index].senders().map(taken).sum()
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

    /// The peer has made another lane, so it is not going to resume this one.
    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        self.drain(index, sink);
        if self.broken.contains(&index) && self.lanes[index].has_ended() {
            self.give_up(index, sink);
        }
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if let Err(stop) = lane.resume(lane_id(index), sink) {
            return self.stop(index, stop, sink);
        }
        if std::mem::replace(&mut lane.input, Input::Flowing) == Input::Stranded
            && !lane.is_suspended
        {
            self.watch_again(index);
        }
        self.lanes[index].wire.watch_input(true);
        self.read(index, sink);
    }
}
