//! The link's lanes: what they hold, and what leaves on them.
#![forbid(unsafe_code)]

mod callers;
mod ending;
mod health;
mod joining;
mod native;
mod receiving;
mod resume;
mod striping;
mod tally;

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;

use self::joining::Join;
pub use self::joining::strip_mark;
use self::native::{Ended, Native};
use super::card::Side;
use super::connect::Attempt;
use super::detour::Detour;
use super::jobs::Jobs;
use super::lane_id;
use super::manager::Id;
use super::rails::Rails;
use super::replay::Replay;
use super::sender::Sender;
use super::session::Session;
use crate::config::settings;
use crate::error::Result;
use crate::link::api::{Fill, Header, Identity, LaneError, LaneId, Shard, Sink, copy_of};
use crate::link::framing::{self, PREFIX_SIZE};
use crate::link::handshake::{Handshake, Secret};
use crate::link::resuming::Dial;
use crate::sys::clock::SECOND;
use crate::sys::poll::Timer;
use crate::sys::watchlist::Watchlist;

/// The kinds of the link's own frames. Each lets the peer send `tag` more of the engine's. A
/// hello's `data` is the size of its sender's slots.
const HELLO: u8 = Header::RESERVED + 1;
const GRANT: u8 = Header::RESERVED + 2;
/// Those for native reads and writes: making a pair, and what a region's key leads to.
const CALL: u8 = Header::RESERVED + 3;
const ANSWER: u8 = Header::RESERVED + 4;
const KEY: u8 = Header::RESERVED + 5;
const CLOSED_KEYS: u8 = Header::RESERVED + 6;
/// Its sender has run out of its allowance.
const SHORT: u8 = Header::RESERVED + 7;
const TALLY: u8 = Header::RESERVED + 8;
/// Those for a further carrier: the first on a socket, and each side's word that it is the lane's.
const JOIN: u8 = Header::RESERVED + 9;
const RESUME: u8 = Header::RESERVED + 10;

/// Whether a frame belongs to its lane, and not to the carrier that it takes.
#[inline]
fn is_counted(kind: u8) -> bool {
    !matches!(kind, HELLO | JOIN | RESUME)
}

#[derive(Default)]
pub struct Lane {
    /// Its **carrier** is this pair, or else the socket.
    pub sender: Option<Sender>,
    detour: Option<Box<Detour>>,
    /// The card of its pair, or of its last one.
    pub rail: usize,
    /// Its carrier has been stopped.
    is_halted: bool,
    /// From then until another has been given all that the peer lacks.
    is_paused: bool,
    replay: Replay,
    unsent_resume: Option<Header>,
    /// If it is open, and both sides can resume it.
    pub session: Option<Box<Session>>,
    joiners: Vec<usize>,
    stripe: Option<usize>,
    /// If it is a joiner.
    pub joins: Option<Join>,
    /// Earlier carriers, until the peer is known to have left them.
    former: Vec<(Option<Id>, Option<Box<Detour>>)>,
    has_said_goodbye: bool,
    jobs: Jobs,
    /// From the first read or write.
    native: Option<Box<Native>>,
    pub id: Option<Id>,
    /// Until the lane is open, if we are the caller.
    pub attempt: Option<Attempt>,
    /// Until the lane is open, if the peer is.
    pub caller_heard_at: Option<u64>,
    /// From when the queue pair is ready until the lane is open.
    pub handshake: Option<Box<Handshake>>,
    pub unsent_hello: Vec<u8>,
    pub is_open: bool,
    /// Frames that the peer has room for. Without it, the card would repeat all that a busy peer
    /// has not taken a thousand times a second, and hold RDMA up behind it.
    allowance: u64,
    /// The size of the slots that both sides have.
    pub slot_size: usize,
    /// We have said that it ran out, since the last grant.
    has_asked: bool,
    /// The peer's share of our queue, from our first hello.
    window: usize,
    is_peer_short: bool,
    /// Frames taken since our last grant.
    taken: usize,
    unsent_grant: usize,
    /// Counts of the engine's frames. The card gives a frame's length, so in place of that each
    /// prefix has its sender's `frames_delivered`, which here becomes `frames_confirmed`.
    frames_sent: u32,
    frames_delivered: u32,
    frames_confirmed: u32,
    fault: Option<LaneError>,
    /// It has said goodbye or broken the protocol, so nothing more from it counts.
    is_ignored: bool,
    /// Frames that wait for the engine to have room. They earn no grant, which bounds them.
    held: VecDeque<(Header, Vec<u8>)>,
    /// Its connection has ended, and only `held` is left.
    is_stranded: bool,
}

impl Lane {
    fn note_delivery(&mut self) {
        (self.taken, self.frames_delivered) =
            (self.taken + 1, self.frames_delivered.wrapping_add(1));
    }

    #[inline]
    fn owes_native_frames(&self) -> bool {
        self.native.as_ref().is_some_and(|native| native.owes_frames())
    }

    fn has_accesses(&self) -> bool {
        self.native.as_ref().is_some_and(|native| !native.is_idle())
    }

    /// See `LaneError::missing`.
    fn frames_not_taken(&self) -> u64 {
        self.frames_sent.wrapping_sub(self.frames_confirmed).into()
    }

    /// Its sender, while the peer's queue pair is known to be ready to answer.
    fn ready_sender(&mut self) -> Option<&mut Sender> {
        let is_hello = self.attempt.is_some() && self.handshake.is_some();
        self.sender.as_mut().filter(|_| (self.is_open || is_hello) && !self.is_halted)
    }

    /// Whether it runs between the two endpoints' own cards, the only ones that know their keys.
    pub fn is_at_home(&self) -> bool {
        let is_settled = |session: &Session| session.route == 0 && !session.is_broken();
        self.is_open && !self.is_halted && self.session.as_deref().is_none_or(is_settled)
    }

    fn epoch(&self) -> u64 {
        self.session.as_ref().map_or(0, |session| session.epoch.into())
    }

    /// Gives its carrier `len` bytes, or returns false because there is no room.
    #[inline]
    fn carry(&mut self, rails: &mut Rails, len: usize, fill: impl Fill) -> Result<bool> {
        match (&mut self.sender, &mut rails[self.rail].queues, &mut self.detour) {
            (Some(sender), Some(queues), _) => sender.send(queues, len, fill),
            (.., Some(detour)) => detour.send(len, fill),
            _ => Ok(false),
        }
    }
}

pub struct Link {
    pub lanes: Slab<Lane>,
    /// Halted pairs, oldest first, each with its rail and when it may be destroyed.
    retired: VecDeque<(Sender, usize, u64)>,
    pairs_made: u32,
    pub has_warned_of_copying: bool,
    pub has_new_callers: bool,
    pub has_proven_joiners: bool,
    /// It may stay set for a while after the last has gone.
    pub has_detours: bool,
    pub is_closing: bool,
    /// The engine has yet to hear that it must repeat writes which it may have reported as done.
    owes_writes: bool,
    can_resume: bool,
    pub dial: Option<Dial>,
    /// Lanes with a job, a hello or a grant that is waiting for room or for a completion.
    busy: Vec<usize>,
    failed: Vec<usize>,
    pub fallbacks: Vec<(LaneId, (std::net::SocketAddr, Shard))>,
    ended_jobs: Vec<(usize, u32, Result<()>)>,
    ended_accesses: Vec<Ended>,
    keepalive: Option<u64>,
    next_keepalive: u64,
    pub timer: Arc<Timer>,
    timer_due: Option<u64>,
    pub rails: Rails,
    pub identity: Identity,
    pub secret: Secret,
    pub watchlist: Arc<Watchlist>,
}

impl Link {
    pub fn new(
        rails: Rails,
        can_resume: bool,
        identity: &Identity,
        secret: Secret,
        watchlist: &Arc<Watchlist>,
    ) -> Result<Self> {
        let keepalive_seconds = settings::TCP_KEEPALIVE.get();
        Ok(Self {
            lanes: Slab::new(),
            retired: VecDeque::new(),
            pairs_made: 0,
            has_warned_of_copying: false,
            has_new_callers: false,
            has_proven_joiners: false,
            has_detours: false,
            is_closing: false,
            owes_writes: false,
            can_resume,
            dial: None,
            busy: Vec::new(),
            failed: Vec::new(),
            fallbacks: Vec::new(),
            ended_jobs: Vec::new(),
            ended_accesses: Vec::new(),
            // The card's own retries take the other half.
            keepalive: (keepalive_seconds > 0).then_some(keepalive_seconds as u64 * SECOND / 2),
            next_keepalive: 0,
            timer: Arc::new(Timer::new()?),
            timer_due: None,
            rails,
            identity: identity.clone(),
            secret,
            watchlist: watchlist.clone(),
        })
    }

    /// For the requests of a new pair. Its lower half is the lane's index, and its upper is never 0.
    pub fn new_request_id(&mut self, index: usize) -> u64 {
        self.pairs_made = self.pairs_made.checked_add(1).unwrap_or(1);
        u64::from(self.pairs_made) << 32 | index as u64
    }

    /// False if the lane is full, has failed or is not open yet.
    #[inline]
    pub fn write(
        &mut self,
        index: usize,
        header: &Header,
        len: usize,
        fill: impl Fill,
    ) -> Result<bool> {
        let cost = u64::from(header.kind < Header::RESERVED);
        if cost > 0 && self.lanes[index].owes_native_frames() && !self.send_owed(index) {
            return Ok(false);
        }
        let lane = &mut self.lanes[index];
        // A short frame needs no slot, and so could overtake a hello that waits for one.
        let has_greeted = lane.is_open && lane.unsent_hello.is_empty();
        let may_leave = match header.kind {
            HELLO => !lane.is_halted,
            RESUME => has_greeted && !lane.is_halted,
            _ => has_greeted && !lane.is_paused,
        };
        if !may_leave {
            return Ok(false);
        }
        if lane.allowance < cost {
            if !lane.has_asked {
                self.ask_for_more(index);
            }
            return Ok(false);
        }
        let delivered = lane.frames_delivered as usize;
        let written = lane.carry(&mut self.rails, PREFIX_SIZE + len, |bytes| {
            let (prefix, payload) = bytes.split_at_mut(PREFIX_SIZE);
            prefix.copy_from_slice(&framing::encode(header, delivered));
            fill(payload)
        });
        if written == Ok(true) {
            lane.allowance -= cost;
            lane.frames_sent = lane.frames_sent.wrapping_add(cost as u32);
            lane.replay.sent += u64::from(is_counted(header.kind));
        }
        self.check_carrier(index);
        if self.has_failed(index) { Ok(false) } else { written }
    }

    /// Follows whatever may have left a carrier with a fault.
    #[inline]
    fn check_carrier(&mut self, index: usize) {
        let lane = &self.lanes[index];
        let of_detour = || lane.detour.as_ref()?.fault.clone();
        match lane.sender.as_ref().map_or_else(of_detour, |sender| sender.fault.clone()) {
            None => {}
            Some(_) if lane.is_halted => {}
            Some(fault) if fault == LaneError::hang_up(false) => self.note_hang_up(index),
            Some(fault) => self.note_break(index, fault),
        }
    }

    fn is_grant_due(&self, index: usize) -> bool {
        let lane = &self.lanes[index];
        lane.taken > lane.window / 2 || lane.unsent_grant > 0
    }

    fn grant(&mut self, index: usize) {
        let lane = &mut self.lanes[index];
        let Some(queues) = &mut self.rails[lane.rail].queues else { return };
        if lane.unsent_grant == 0 {
            let (taken, is_short) =
                (std::mem::take(&mut lane.taken), std::mem::take(&mut lane.is_peer_short));
            let window = queues.shares.review(lane.window, taken, is_short);
            (lane.unsent_grant, lane.window) = (taken + window - lane.window, window);
            queues.back_shares();
        }
        let grant = Header { kind: GRANT, tag: lane.unsent_grant as u64, ..Header::default() };
        if self.write(index, &grant, 0, |_| Ok(())) == Ok(true) {
            self.lanes[index].unsent_grant = 0;
        }
    }

    #[cold]
    fn ask_for_more(&mut self, index: usize) {
        let short = Header { kind: SHORT, ..Header::default() };
        self.lanes[index].has_asked = self.write(index, &short, 0, |_| Ok(())) == Ok(true);
    }

    /// Starts on a lane's hello, grant or jobs, and keeps at them until they are done.
    pub fn set_to_work(&mut self, index: usize) {
        if self.work_on(index) && !self.busy.contains(&index) {
            self.busy.push(index);
        }
    }

    /// Returns whether work is left.
    fn work_on(&mut self, index: usize) -> bool {
        if self.lanes[index].is_halted {
            return false;
        }
        if !self.lanes[index].unsent_hello.is_empty() && !self.greet(index) {
            return true;
        }
        if self.lanes[index].is_paused {
            let is_waiting = self.catch_up(index);
            if self.lanes[index].is_paused {
                return is_waiting;
            }
        }
        if self.is_grant_due(index) {
            self.grant(index);
        }
        let has_more = self.work_on_native(index) || self.is_grant_due(index);
        let has_jobs = !self.lanes[index].jobs.is_empty() && !self.is_closing;
        (has_jobs && self.run_jobs(index)) || has_more
    }

    /// False if there is no room for the hello.
    #[cold]
    fn greet(&mut self, index: usize) -> bool {
        let (offer, lane) = (self.offer(), &mut self.lanes[index]);
        if let (0, None, None, Some(queues)) =
            (lane.window, &lane.joins, &lane.detour, self.rails.home())
        {
            lane.window = queues.shares.open();
            queues.back_shares();
        }
        let (tag, data) = (lane.window as u64, self.rails.slot_size() as u64);
        let header = Header { kind: HELLO, tag, data, ..Header::default() };
        let frame = [&lane.unsent_hello[..], &offer].concat();
        let is_sent = self.write(index, &header, frame.len(), copy_of(&frame)) == Ok(true);
        if is_sent {
            self.lanes[index].unsent_hello = Vec::new();
        }
        is_sent
    }

    /// Takes the completions of what was sent, and returns whether there were any.
    pub fn reap_sends(&mut self) -> bool {
        let worked =
            (0..self.rails.len()).fold(false, |worked, rail| self.reap_rail(rail) | worked);
        if worked {
            self.work_on_busy();
        }
        worked
    }

    fn reap_rail(&mut self, place: usize) -> bool {
        let rail = &mut self.rails[place];
        let Some(queues) = &rail.queues else { return false };
        while queues.work > 0 && queues.card.poll(Side::Send, &mut rail.sent) {}
        if rail.sent.is_empty() {
            return false;
        }
        let (mut sent, mut refused) = (std::mem::take(&mut rail.sent), Vec::new());
        for completion in sent.drain(..) {
            let (id, rail) = (completion.id, &mut self.rails[place]);
            let is_its = |&index: &usize| {
                let sender = self.lanes.get(index).and_then(|lane| lane.sender.as_ref());
                sender.is_some_and(|sender| sender.id == id)
            };
            // A pair that was made for a joiner has another lane now.
            let first = id as u32 as usize;
            let moved = || rail.by_pair.get(&completion.pair).copied().filter(is_its);
            let Some(index) = Some(first).filter(is_its).or_else(moved) else {
                refused.extend(self.complete_access(first, completion).then_some(first));
                continue;
            };
            let lane = &mut self.lanes[index];
            match (lane.sender.as_mut().zip(rail.queues.as_mut()), completion.fault) {
                _ if lane.is_halted => {}
                (_, Some(fault)) => self.note_break(index, *fault),
                (found, None) => {
                    if found.is_some_and(|(sender, queues)| sender.complete(queues)) {
                        self.complete_job_piece(index);
                    }
                }
            }
        }
        self.rails[place].sent = sent;
        refused.into_iter().for_each(|index| self.start_over(index));
        true
    }

    fn work_on_busy(&mut self) {
        let mut busy = std::mem::take(&mut self.busy);
        busy.retain(|&index| self.work_on(index));
        self.busy = busy;
    }

    /// Delivers what has happened, and returns whether anything has.
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut worked = self.receive(false, sink) | self.reap_sends();
        while std::mem::take(&mut self.has_proven_joiners) {
            self.choose_carriers(sink);
            worked = true;
        }
        worked |= self.report_accesses(sink);
        for (index, ticket, outcome) in self.ended_jobs.drain(..) {
            sink.rdma_ended(lane_id(index), ticket, outcome);
            worked = true;
        }
        if !self.failed.is_empty() {
            self.remove_failed(sink);
            worked = true;
        }
        worked
    }

    /// Has the next completion raise an event. False if `poll` has something to do already.
    pub fn arm(&mut self) -> bool {
        for rail in self.rails.iter_mut() {
            if let Some(queues) = &rail.queues {
                queues.card.arm();
                queues.card.poll(Side::Receive, &mut rail.received);
            }
        }
        !self.reap_sends()
            && self.rails.iter().all(|rail| rail.received.is_empty())
            && !self.has_proven_joiners
            && self.ended_jobs.is_empty()
            && self.ended_accesses.is_empty()
    }
}
