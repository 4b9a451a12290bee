//! The link's lanes: what arrives on them, and what has left.
#![forbid(unsafe_code)]

mod callers;
mod ending;
mod health;
mod native;
mod tally;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use slab::Slab;

use self::native::{Ended, Native};
use super::card::{Completion, Side};
use super::connect::{Attempt, Listener};
use super::lane_id;
use super::manager::Id;
use super::queues::Queues;
use super::sender::Sender;
use super::slots::Slot;
use crate::config::log::log;
use crate::config::settings;
use crate::error::Result;
use crate::link::api::{Fill, Header, Identity, LaneError, LaneId, NoRoom, Sink, Violation};
use crate::link::framing::{self, GOODBYE, PREFIX_SIZE};
use crate::link::handshake::{Handshake, Secret};
use crate::provider::Provider;
use crate::sys::clock::SECOND;
use crate::sys::fd::Fd;
use crate::sys::poll::Timer;
use crate::sys::watchlist::Watchlist;

/// The kinds of the link's own frames. Each lets the peer send `tag` more of the engine's.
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

#[derive(Default)]
pub struct Lane {
    pub sender: Option<Sender>,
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
        self.sender.as_mut().filter(|_| (self.is_open || is_hello) && self.fault.is_none())
    }
}

pub struct Link {
    pub lanes: Slab<Lane>,
    /// Halted pairs, oldest first, and when each may be destroyed.
    retired: VecDeque<(Sender, u64)>,
    /// Made for the first lane, so that an endpoint with only local peers locks no memory.
    pub queues: Option<Queues>,
    pub by_pair: HashMap<u32, usize>,
    pairs_made: u32,
    pub has_warned_of_copying: bool,
    pub has_new_callers: bool,
    /// Lanes with a job, a hello or a grant that is waiting for room or for a completion.
    busy: Vec<usize>,
    failed: Vec<usize>,
    pub fallbacks: Vec<(LaneId, std::net::SocketAddr)>,
    ended_jobs: Vec<(usize, u32, Result<()>)>,
    ended_accesses: Vec<Ended>,
    sent: Vec<Completion>,
    received: Vec<Completion>,
    keepalive: Option<u64>,
    next_keepalive: u64,
    pub timer: Arc<Timer>,
    /// See `Card::watch_device`.
    pub device_events: Option<Fd>,
    timer_due: Option<u64>,
    pub listener: Listener,
    pub identity: Identity,
    pub secret: Secret,
    pub watchlist: Arc<Watchlist>,
}

impl Link {
    pub fn new(
        listener: Listener,
        identity: &Identity,
        secret: Secret,
        watchlist: &Arc<Watchlist>,
    ) -> Result<Self> {
        let keepalive_seconds = settings::TCP_KEEPALIVE.get();
        Ok(Self {
            lanes: Slab::new(),
            retired: VecDeque::new(),
            queues: None,
            by_pair: HashMap::new(),
            pairs_made: 0,
            has_warned_of_copying: false,
            has_new_callers: false,
            busy: Vec::new(),
            failed: Vec::new(),
            fallbacks: Vec::new(),
            ended_jobs: Vec::new(),
            ended_accesses: Vec::new(),
            sent: Vec::new(),
            received: Vec::new(),
            // The card's own retries take the other half.
            keepalive: (keepalive_seconds > 0).then_some(keepalive_seconds as u64 * SECOND / 2),
            next_keepalive: 0,
            timer: Arc::new(Timer::new()?),
            device_events: None,
            timer_due: None,
            listener,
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
        let (Some(sender), Some(queues)) = (&mut lane.sender, &mut self.queues) else {
            return Ok(false);
        };
        // A short frame needs no slot, and so could overtake a hello that waits for one.
        let has_greeted = lane.is_open && lane.unsent_hello.is_empty();
        if lane.fault.is_some() || !(has_greeted || header.kind == HELLO) {
            return Ok(false);
        }
        if lane.allowance < cost {
            if !lane.has_asked {
                self.ask_for_more(index);
            }
            return Ok(false);
        }
        let written = sender.send(queues, PREFIX_SIZE + len, |bytes| {
            let (prefix, payload) = bytes.split_at_mut(PREFIX_SIZE);
            prefix.copy_from_slice(&framing::encode(header, lane.frames_delivered as usize));
            fill(payload)
        });
        if let Some(fault) = sender.fault.clone() {
            self.fail(index, fault);
            return Ok(false);
        }
        if written == Ok(true) {
            lane.allowance -= cost;
            lane.frames_sent = lane.frames_sent.wrapping_add(cost as u32);
        }
        written
    }

    fn is_grant_due(&self, index: usize) -> bool {
        let lane = &self.lanes[index];
        lane.taken > lane.window / 2 || lane.unsent_grant > 0
    }

    fn grant(&mut self, index: usize) {
        let (lane, Some(queues)) = (&mut self.lanes[index], &mut self.queues) else { return };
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
        let hello = std::mem::take(&mut self.lanes[index].unsent_hello);
        if !hello.is_empty() {
            if let (lane @ Lane { window: 0, .. }, Some(queues)) =
                (&mut self.lanes[index], &mut self.queues)
            {
                lane.window = queues.shares.open();
                queues.back_shares();
            }
            let header =
                Header { kind: HELLO, tag: self.lanes[index].window as u64, ..Header::default() };
            let fill = |to: &mut [u8]| {
                to.copy_from_slice(&hello);
                Ok(())
            };
            if self.write(index, &header, hello.len(), fill) != Ok(true) {
                self.lanes[index].unsent_hello = hello;
                return true;
            }
        }
        if self.is_grant_due(index) {
            self.grant(index);
        }
        let has_more = self.work_on_native(index) || self.is_grant_due(index);
        let lane = &mut self.lanes[index];
        let (Some(sender), Some(queues), None) = (&mut lane.sender, &mut self.queues, &lane.fault)
        else {
            return false;
        };
        sender.run_jobs(queues, |ticket, outcome| self.ended_jobs.push((index, ticket, outcome)));
        let (has_jobs, fault) = (sender.has_jobs(), sender.fault.clone());
        fault.into_iter().for_each(|fault| self.fail(index, fault));
        has_jobs || has_more
    }

    /// Takes the completions of what was sent, and returns whether there were any.
    pub fn reap_sends(&mut self) -> bool {
        let Some(queues) = &self.queues else { return false };
        while queues.work > 0 && queues.card.poll(Side::Send, &mut self.sent) {}
        if self.sent.is_empty() {
            return false;
        }
        let (mut sent, mut refused) = (std::mem::take(&mut self.sent), Vec::new());
        for completion in sent.drain(..) {
            let (id, index) = (completion.id, completion.id as u32 as usize);
            let lane = self.lanes.get_mut(index).filter(|lane| lane.fault.is_none());
            let sender = lane.and_then(|it| it.sender.as_mut()).filter(|it| it.id == id);
            match (sender.zip(self.queues.as_mut()), completion) {
                (Some((sender, queues)), Completion { fault: None, .. }) => sender.complete(queues),
                (Some(_), Completion { fault: Some(fault), .. }) => self.fail(index, *fault),
                (None, other) => {
                    refused.extend(self.complete_access(index, other).then_some(index))
                }
            }
        }
        self.sent = sent;
        refused.into_iter().for_each(|index| self.start_over(index));
        self.work_on_busy();
        true
    }

    fn work_on_busy(&mut self) {
        let mut busy = std::mem::take(&mut self.busy);
        busy.retain(|&index| self.work_on(index));
        self.busy = busy;
    }

    /// Takes a batch of frames, or with `all` every one that has come, and says if there were any.
    fn take_frames(
        &mut self,
        all: bool,
        mut take: impl FnMut(&mut Self, usize, &mut Slot, usize),
    ) -> bool {
        const LASTING: &str = "queues last as long as the link";
        let Some(queues) = &self.queues else { return false };
        // No buffer goes back meanwhile, so this ends.
        while queues.card.poll(Side::Receive, &mut self.received) && all {}
        if self.received.is_empty() {
            return false;
        }
        let mut received = std::mem::take(&mut self.received);
        for Completion { id, pair, len, fault, .. } in received.drain(..) {
            let mut slot = self.queues.as_mut().expect(LASTING).take_receive(id);
            match (self.by_pair.get(&pair), fault) {
                (Some(&index), None) => take(self, index, &mut slot, len),
                (Some(&index), Some(fault)) => self.fail(index, *fault),
                (None, _) => {}
            }
            if let Err(error) = self.queues.as_mut().expect(LASTING).post_receive(id, slot) {
                log!(Warn, Provider::Verbs, EpData, "lost a receive buffer: {error}");
            }
        }
        self.received = received;
        true
    }

    fn receive(&mut self, all: bool, sink: &mut impl Sink) -> bool {
        self.take_frames(all, |link, index, slot, len| {
            if !link.lanes[index].is_ignored
                && let Err(fault) = link.deliver(index, slot, len, sink)
            {
                // A goodbye says more than the hang-up or the failed send that overtook it.
                link.fail(index, fault.clone());
                let lane = &mut link.lanes[index];
                (lane.fault, lane.is_ignored) = (Some(fault), true);
            }
        })
    }

    #[inline]
    fn deliver(
        &mut self,
        index: usize,
        slot: &mut Slot,
        len: usize,
        sink: &mut impl Sink,
    ) -> super::Outcome<()> {
        let frame = slot.bytes().get(..len).and_then(|it| it.split_first_chunk());
        let (prefix, payload) = frame.ok_or(Violation("a frame that is cut short"))?;
        let (header, confirmed) = framing::decode(prefix);
        let lane = &mut self.lanes[index];
        lane.frames_confirmed = confirmed as u32;
        match (header.kind, lane.is_open) {
            (GOODBYE, _) => Err(LaneError::hang_up(true)),
            (HELLO, false) => {
                lane.allowance = header.tag;
                let hello = payload.to_vec();
                let peer = self.shake_hands(index, &hello)?;
                peer.inspect(|peer| sink.opened(lane_id(index), peer));
                Ok(())
            }
            (GRANT, true) => {
                (lane.allowance, lane.has_asked) =
                    (lane.allowance.saturating_add(header.tag), false);
                Ok(())
            }
            (TALLY, true) => Ok(self.on_tally(index, payload, sink)?),
            (SHORT, true) => {
                lane.is_peer_short = true;
                Ok(())
            }
            (CALL..=CLOSED_KEYS, true) => Ok(self.on_native_frame(index, &header, payload)?),
            (_, true) => {
                let outcome = match lane.held.is_empty() {
                    true => sink.frame(lane_id(index), &header, payload[..].into()),
                    false => Err(NoRoom),
                };
                match outcome {
                    Err(NoRoom) if lane.held.len() >= lane.window => {
                        return Err(Violation("more frames than it was granted").into());
                    }
                    Err(NoRoom) => lane.held.push_back((header, payload.to_vec())),
                    taken => taken.map(|()| lane.note_delivery())?,
                }
                if self.is_grant_due(index) {
                    self.set_to_work(index);
                }
                Ok(())
            }
            (_, false) => Err(Violation("a frame before its greeting").into()),
        }
    }

    pub fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let (id, lane) = (lane_id(index), &mut self.lanes[index]);
        let mut violation = None;
        while let Some((header, payload)) = lane.held.front() {
            match sink.frame(id, header, payload[..].into()) {
                Ok(()) => drop(lane.held.pop_front()),
                Err(NoRoom) => break,
                Err(rejection) => {
                    (violation, lane.is_ignored) = (Some(rejection), true);
                    lane.held.clear();
                }
            }
            lane.note_delivery();
        }
        match (lane.is_stranded, violation) {
            (true, _) if lane.held.is_empty() => {
                self.lanes.remove(index).fault.into_iter().for_each(|it| sink.closed(id, it));
            }
            (true, _) => {}
            (false, Some(violation)) => self.fail(index, violation.into()),
            (false, None) => self.set_to_work(index),
        }
    }

    /// Delivers what has happened, and returns whether anything has.
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut worked = self.receive(false, sink) | self.reap_sends() | self.report_accesses(sink);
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
        let Some(queues) = &self.queues else { return true };
        queues.card.arm();
        queues.card.poll(Side::Receive, &mut self.received);
        !self.reap_sends()
            && self.received.is_empty()
            && self.ended_jobs.is_empty()
            && self.ended_accesses.is_empty()
    }
}
