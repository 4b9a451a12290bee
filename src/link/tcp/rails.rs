//! Striping streams over more sockets than a lane's main one.
//!
//! Every prefix takes the main socket, and names the rail that has its payload. The receiver reads
//! the pieces in that order while the kernel holds the later ones, so the engine sees one stream.
//! A rail carries bytes one way, from the side that made it.
#![forbid(unsafe_code)]

use std::net::IpAddr;
use std::sync::Arc;

use super::join::{Joiner, joined};
use super::lane::{Input, Lane};
use super::replay::Piece;
use super::resume::Cause;
use super::wire::{Portion, Wire};
use super::{OUTBOUND_RAIL, Tcp, flusher, lane_id, sockets};
use crate::error::{Error, Result};
use crate::link::api::{Header, LaneError, Source};
use crate::sys::clock::{self, SECOND};
use crate::sys::socket::Shutdown;
use crate::sys::watchlist::Watchlist;

/// A shorter stream stays on the main socket.
const STRIPED_FROM: usize = 64 << 10;
/// Smaller pieces cost more system calls, and larger ones need more room at the receiver.
const SMALLEST_PIECE: usize = 128 << 10;
const LARGEST_PIECE: usize = 256 << 10;
/// The receiver sends nothing on a rail, and would not otherwise notice its loss. The sender must
/// then notice too, before it sends on it again.
const KEEPALIVE_SECONDS: usize = 10;
/// Rails that may end with nothing on them, before the lane is resumed to be rid of their other ends.
const MOST_SPENT: usize = 8;

struct Outbound {
    wire: Arc<Wire>,
    number: u8,
    route: usize,
}

#[derive(Default)]
pub struct Rails {
    outbound: Vec<Outbound>,
    inbound: Vec<(u8, Arc<Wire>)>,
    /// The inbound one that is watched for input, in place of the main socket.
    watched: u8,
    /// Whose turn it is among equals. The main socket is the last.
    turn: usize,
    /// The numbers of outbound ones that have ended. The peer may still be reading them.
    spent: Vec<u8>,
    has_unsent: bool,
    /// The position at which the last piece that took one ends.
    pub used_until: u64,
}

impl Rails {
    pub fn inbound(&self, number: u8) -> Option<&Wire> {
        self.inbound.iter().find(|it| it.0 == number).map(|it| &*it.1)
    }

    pub fn outbound(&self) -> impl Iterator<Item = &Wire> {
        self.outbound.iter().map(|rail| &*rail.wire)
    }

    pub fn has_inbound(&self) -> bool {
        !self.inbound.is_empty()
    }

    #[inline(always)]
    pub fn is_watching(&self, number: u8) -> bool {
        self.watched == number
    }

    pub fn unwatch(&mut self, watchlist: &Watchlist) {
        let watched = std::mem::take(&mut self.watched);
        self.inbound(watched).inspect(|wire| watchlist.remove(wire.socket.raw()));
    }

    /// Sends what is waiting, and returns whether any is left.
    #[inline(always)]
    pub fn push(&mut self) -> bool {
        self.has_unsent && self.push_each()
    }

    #[inline(never)]
    fn push_each(&mut self) -> bool {
        self.has_unsent = false;
        for Outbound { wire, .. } in &self.outbound {
            let mut outbox = wire.lock();
            if outbox.unsent() > 0 {
                outbox.flush();
            }
            if outbox.unsent() > 0 {
                // With no thread to be had, the rest leaves at the program's next call.
                let _ = flusher::watch(wire, &mut outbox);
                self.has_unsent = true;
            }
        }
        self.has_unsent
    }

    /// They then read as closed, once what has arrived is read.
    pub fn end_input(&self) {
        self.inbound.iter().for_each(|(_, wire)| wire.socket.shutdown(Shutdown::Both));
    }

    pub fn retire(&mut self) {
        self.outbound().chain(self.inbound.iter().map(|it| &*it.1)).for_each(Wire::retire);
        *self = Self::default();
    }

    /// For a lane that has ended.
    pub fn close(&mut self, watchlist: &Watchlist, is_orderly: bool) {
        self.unwatch(watchlist);
        self.outbound().for_each(|wire| watchlist.remove(wire.socket.raw()));
        if !is_orderly {
            self.retire();
        }
    }

    /// For an endpoint that closes: the wires that may still have something to deliver.
    pub fn part(self) -> impl Iterator<Item = Arc<Wire>> {
        self.outbound
            .into_iter()
            .map(|rail| rail.wire)
            .inspect(|wire| wire.lock().is_parting = true)
    }
}

impl Lane {
    /// Counts a stall against each route whose bytes go unanswered.
    pub fn blame_routes(&mut self) {
        let Some(session) = self.session.as_deref_mut() else { return };
        let rails = self.rails.outbound.iter().map(|it| (Some(it.route), &it.wire));
        let all = rails.chain([(session.main_route(), &self.wire)]);
        let stalled: Vec<_> = all.filter(|it| it.1.socket.is_unanswered()).map(|it| it.0).collect();
        let routes = session.routes.iter_mut().enumerate();
        routes.filter(|it| stalled.contains(&Some(it.0))).for_each(|it| it.1.note_stall());
    }

    /// Gives a piece to the socket that has least waiting, so each gets as much as it delivers.
    fn stripe(
        &mut self,
        header: &Header,
        source: &impl Source,
        offset: usize,
        left: usize,
    ) -> Result<usize> {
        let count = self.rails.outbound.len() + 1;
        let share = (offset + left).div_ceil(count).clamp(SMALLEST_PIECE, LARGEST_PIECE);
        let most = if left < share + STRIPED_FROM { left } else { share };
        let Some(memory) = source.host_iovecs(offset, most) else {
            return self.wire.lock().stream(header, source, offset, left, Portion::All);
        };
        let wire_at =
            |place: usize| self.rails.outbound.get(place).map_or(&self.wire, |it| &it.wire);
        let mut places: Vec<_> = (0..count).map(|step| (self.rails.turn + step) % count).collect();
        places.sort_by_cached_key(|&place| {
            let wire = wire_at(place);
            (wire.lock().unsent() + wire.socket.unacknowledged()) / share
        });
        let completes_send = most == left && header.flags & Header::STEADY == 0;
        for place in places {
            let rail = self.rails.outbound.get(place).map(|rail| rail.number);
            if rail.is_some() && !self.wire.lock().takes_prefix(completes_send) {
                continue;
            }
            let len = wire_at(place).lock().stream(
                header,
                source,
                offset,
                left,
                Portion::AtMost(most),
            )?;
            if len == 0 {
                continue;
            }
            if let Some(rail) = rail {
                let mut outbox = self.wire.lock();
                outbox.append_for_rail(rail, Piece { header, memory: &memory, offset, len });
                outbox.flush();
                (self.rails.used_until, self.rails.has_unsent) = (outbox.written(), true);
            }
            self.rails.turn = place + 1;
            return Ok(len);
        }
        Ok(0)
    }
}

impl Tcp {
    /// See `Link::write_stream`.
    #[inline]
    pub(super) fn stripe(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        left: usize,
    ) -> Result<usize> {
        if offset + left >= STRIPED_FROM
            && let Some(session) = self.lanes[index].session.as_deref_mut()
            && (session.has_other_route() || self.paths.streams > 1)
        {
            if session.outage.is_none() && clock::coarse() >= session.next_look {
                session.next_look = clock::coarse() + SECOND / 2;
                self.look_for_rails(index);
            }
            if !self.lanes[index].rails.outbound.is_empty() {
                return self.lanes[index].stripe(header, source, offset, left);
            }
        }
        self.lanes[index].stream((header, source), (offset, left), self.polls)
    }

    /// Calls for the sockets that the settings allow and the lane lacks.
    #[cold]
    fn look_for_rails(&mut self, index: usize) {
        let lane = &self.lanes[index];
        let Some(session) = lane.session.as_deref() else { return };
        let own_end =
            |wire: &Wire| wire.socket.own_address().ok().map(|own| own.ip().to_canonical());
        let main = session.main_route().filter(|&main| main < session.routes.len());
        if main.is_some_and(|main| !session.routes[main].is_rail) {
            return;
        }
        // By route: the number of each socket, and its own end.
        let mut sockets: Vec<(Option<usize>, u8, Option<IpAddr>)> =
            vec![(main, 0, own_end(&lane.wire))];
        sockets.extend(
            lane.rails.outbound.iter().map(|it| (Some(it.route), it.number, own_end(&it.wire))),
        );
        let joiners = self.joiners.iter().map(|(_, it)| it);
        let calls = joiners.filter(|it| it.lane == index && it.rail != 0 && it.route.is_some());
        sockets.extend(calls.map(|it| (it.route, it.rail, own_end(&it.wire))));
        sockets.extend(lane.rails.spent.iter().map(|&number| (None, number, None)));
        let mut wanted = Vec::new();
        for (place, route) in session.routes.iter().enumerate() {
            if !route.is_due() {
                continue;
            }
            let mut used: Vec<_> = sockets.iter().filter_map(|it| it.2).collect();
            used.sort();
            used.dedup();
            let on_route = || sockets.iter().filter(|it| it.0 == Some(place));
            let own = match on_route().find_map(|it| it.2) {
                Some(ip) if ip == self.bound.ip() => Some(self.bound),
                Some(ip) => Some((ip, 0).into()),
                None if used.len() < self.paths.max_rails => self.paths.source(route.to, &used),
                None => None,
            };
            let Some(own) = own else { continue };
            for _ in on_route().count()..self.paths.streams {
                let number = (1..u8::MAX).find(|&number| sockets.iter().all(|it| it.1 != number));
                sockets.extend(number.map(|number| (Some(place), number, Some(own.ip()))));
                wanted.extend(number.map(|number| (place, own, number)));
            }
        }
        wanted.into_iter().for_each(|(route, own, number)| self.dial(index, route, own, number));
    }

    /// Moves a lane that runs on a slow network back to a rail, if one answers.
    pub(super) fn return_to_rail(&mut self, index: usize) {
        let is_calling = self.joiners.iter().any(|(_, it)| it.lane == index && it.rail == 0);
        let Some(session) = self.session(index).filter(|_| !is_calling) else { return };
        if session.main_route().is_some_and(|main| !session.routes[main].is_rail) {
            // One that we have never seen work is not worth a needless break.
            let due = session.routes.iter().position(|it| it.is_due() && it.is_trusted);
            due.into_iter().for_each(|route| self.call_to_resume(index, route));
        }
    }

    pub(super) fn add_rail(
        &mut self,
        Joiner { wire, lane: index, rail: number, route, .. }: Joiner,
    ) {
        if self.lanes[index].can_resume() {
            // It only makes a loss show sooner.
            let _ = sockets::tune(&wire.socket, KEEPALIVE_SECONDS);
        }
        if let Some(route) = route {
            wire.lock().is_rail = true;
            wire.rename(lane_id(index).token(OUTBOUND_RAIL));
            return self.lanes[index].rails.outbound.push(Outbound { wire, number, route });
        }
        self.watchlist.remove(wire.socket.raw());
        if index == self.latest {
            self.end_streak();
        }
        let lane = &mut self.lanes[index];
        // A caller that gave up on a number before it had our answer uses it again.
        if lane.parser.rail() == number {
            return wire.retire();
        }
        let mut outbox = wire.lock();
        outbox.greet(&joined(0, 0));
        outbox.flush();
        drop(outbox);
        lane.rails.inbound.retain(|it| it.0 != number);
        lane.rails.inbound.push((number, wire));
    }

    /// Nothing comes on them but their end.
    #[cold]
    pub(super) fn serve_outbound_rails(&mut self, index: usize) {
        let Some(lane) = self.lanes.get_mut(index) else { return };
        let has_ended = |it: &mut Outbound| it.wire.socket.receive(&mut [0]) != Err(Error::AGAIN);
        let ended: Vec<_> = lane.rails.outbound.extract_if(.., has_ended).collect();
        let has_lost = |Outbound { wire, .. }: &Outbound| {
            let outbox = wire.lock();
            outbox.fault.is_some() || outbox.unsent() + wire.socket.unacknowledged() > 0
        };
        let is_broken = ended.iter().any(has_lost);
        ended.iter().for_each(|rail| rail.wire.retire());
        lane.rails.spent.extend(ended.iter().map(|rail| rail.number));
        if is_broken
            || (!ended.is_empty() && lane.rails.spent.len() > MOST_SPENT && lane.can_resume())
        {
            self.begin_outage(index, Cause::Cut, LaneError::hang_up(false));
        }
    }

    /// Has the watchlist report input on the socket that is to be read next, and on no other.
    pub(super) fn watch_source(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        let rail = lane.parser.rail();
        if lane.rails.is_watching(rail) || lane.is_suspended {
            return;
        }
        lane.rails.unwatch(&self.watchlist);
        lane.rails.watched = rail;
        let (fd, input) = (lane.next_socket().raw(), lane.input);
        if input != Input::Stranded {
            self.watch(index, fd);
        }
        let wire = &self.lanes[index].wire;
        if rail == 0 { wire.watch_input(input == Input::Flowing) } else { wire.watch_for(0) }
    }

    /// A reset of the main socket is reported even while a rail is awaited.
    pub(super) fn look_past_rail(&mut self, index: usize) {
        let Some(lane) = self.lanes.get(index).filter(|it| it.parser.rail() != 0) else { return };
        if !lane.is_suspended && lane.wire.socket.has_hung_up() {
            self.watchlist.remove(lane.wire.socket.raw());
            self.note_hang_up(index);
        }
    }
}
