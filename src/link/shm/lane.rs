//! One peer over shared memory: two rings, and a socket that tells of its sleep and its death.
#![deny(unsafe_code)]

mod copies;
mod overflow;
#[expect(unsafe_code, reason = "it writes where the peer says")]
mod passive;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::fence;

use self::passive::Passive;
use super::claim::Turn;
use super::handshake::{Memory, Remote};
use super::layout::Lanes;
use super::pool::Chunks;
use super::ring::{Consumer, Payload, Producer, Ring, Waiting};
use super::spill::{Reader, Writer};
use super::stores::Stores;
use super::wake::Attention;
use crate::error::{Error, Result};
use crate::link::api::{Checked, Fill, Header, LaneError, LaneId, Sink, Source, Violation};
use crate::sys::socket::{Shutdown, Socket};

/// Frames taken from one ring in one go, so that a flood does not starve the others.
const FRAMES_PER_POLL: u32 = 256;

pub enum Polled {
    Empty,
    /// The first frame after a pause. The slot behind it is a cache miss away, and is left for the
    /// next poll: the program may have a reply to send.
    Lone,
    /// There are frames for `drain`.
    Flowing,
}

pub struct Lane {
    directions: Lanes,
    producer: Producer,
    consumer: Consumer,
    pub stores: Stores,
    pub borrowed: Chunks,
    /// The last poll found a frame, or the next frame is for `drain` for another reason.
    is_flowing: bool,
    /// See `Consumer::lines_to_poll`.
    polled_lines: u8,
    /// Ticks since the last frame, while the ring is in the hot list.
    pub quiet_ticks: Option<u8>,
    /// Whether the engine has been told who the peer is.
    pub introduced: bool,
    pub remote: Option<Remote>,
    /// Found where it could not be reported, or while frames were waiting for room.
    pub fault: Option<LaneError>,
    /// Nothing is delivered until `LinkSet::resume`.
    pub is_held: bool,
    /// Our descriptors are on their way, so what we write reaches the peer even if we end first.
    pub has_passed_memory: bool,
    spills: Option<(Writer, Reader)>,
    /// The pool may keep it after the lane has ended.
    pub socket: Arc<Socket>,
    /// Set while direct copies work.
    pid: Option<i32>,
    passive: Box<Passive>,
    /// The last frame that has met the peer's claim.
    claimed_frame: Option<u32>,
    /// Copies into the peer's memory that a device has yet to finish.
    holds: u32,
    /// See `Doorbell::needs_waking`.
    last_nap: u32,
    seen_alive_at: u64,
}

impl Lane {
    pub fn new(
        socket: Socket,
        (memory, has_passed_memory): (Memory, bool),
        pid: Option<i32>,
        remote: Option<Remote>,
    ) -> Self {
        let mut producer = Producer::default();
        if !has_passed_memory {
            producer.pause();
        }
        Self {
            directions: Lanes::new(memory.pair, remote.is_none()),
            spills: memory.spills,
            is_held: false,
            has_passed_memory,
            producer,
            consumer: Consumer::default(),
            stores: Stores::default(),
            borrowed: Chunks::default(),
            is_flowing: true,
            polled_lines: 0,
            quiet_ticks: None,
            introduced: false,
            remote,
            fault: None,
            socket: Arc::new(socket),
            pid,
            passive: Box::default(),
            claimed_frame: None,
            holds: 0,
            last_nap: 0,
            seen_alive_at: 0,
        }
    }

    /// Writes and announces a frame that fits one slot, if one is known to be free.
    #[inline(always)]
    pub fn send_inline(&mut self, header: &Header, payload: &[u8]) -> bool {
        let written = self.producer.write_inline(&self.directions.outgoing().ring, header, payload);
        if written {
            self.notify();
        }
        written
    }

    #[inline(always)]
    pub fn write(&mut self, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        self.try_reopen();
        self.producer.write(&self.directions.outgoing().ring, header, len, fill)
    }

    /// Writes and announces any frame whose payload is ready. False if the ring is full.
    #[inline(never)]
    pub fn send(&mut self, header: &Header, payload: &[u8]) -> bool {
        self.try_reopen();
        let fill = |to: &mut [u8]| {
            self.stores.copy(to, payload);
            Ok(())
        };
        let ring = &self.directions.outgoing().ring;
        let written = self.producer.write(ring, header, payload.len(), fill) == Ok(true);
        if written {
            self.notify();
        }
        written
    }

    pub fn write_piece(
        &mut self,
        header: &Header,
        len: usize,
        source: &impl Source,
        offset: usize,
    ) -> Result<bool> {
        let fill = |to: &mut [u8]| self.stores.fill(to, source, offset);
        self.producer.write(&self.directions.outgoing().ring, header, len, fill)
    }

    pub fn has_slots(&mut self, count: u32) -> bool {
        self.try_reopen();
        self.producer.has_slots(&self.directions.outgoing().ring, count)
    }

    pub fn write_pooled(&mut self, header: &Header, len: usize, chunk: usize) -> u32 {
        self.producer.write_pooled(&self.directions.outgoing().ring, header, len, chunk)
    }

    pub fn is_consumed(&self, frame: u32) -> bool {
        self.producer.is_consumed(&self.directions.outgoing().ring, frame)
    }

    /// Makes sure that the peer will notice what has been written.
    #[inline(always)]
    pub fn notify(&mut self) {
        if !self.directions.outgoing().signals.is_polled() {
            self.announce();
        }
    }

    fn find_remote(&mut self) {
        if self.remote.is_none() {
            // A peer that has not answered by now looks for frames after it does.
            fence(SeqCst);
            self.read_answer();
        }
    }

    #[cold]
    fn announce(&mut self) {
        self.find_remote();
        let Some(Remote { home, bell_bit, .. }) = &self.remote else { return };
        if self.directions.outgoing().signals.announce(&home.bell, *bell_bit, &mut self.last_nap) {
            self.wake_peer();
        }
    }

    fn wake_peer(&self) {
        // If this fails the peer has wake-ups waiting already, or is gone.
        let _ = self.socket.send(&[0]);
    }

    fn read_answer(&mut self) {
        if self.remote.is_none() && self.fault.is_none() {
            match Remote::read(&self.socket) {
                Ok(None) => {}
                Ok(Some((remote, _))) => {
                    self.remote = Some(remote);
                    // A send may have read it, and then only the peer's first frame has it introduced.
                    self.say_attached();
                }
                Err(fault) => {
                    // The peer then hangs up, which has the fault reported. Ending our own input would
                    // look as if it had, while it may still read what we have lent it.
                    self.socket.shutdown(Shutdown::Write);
                    self.fault = Some(fault);
                }
            }
        }
    }

    /// Reads the socket, and returns the fault if the lane has ended.
    pub fn check_socket(&mut self) -> Option<LaneError> {
        self.read_answer();
        if self.remote.is_none() {
            return self.fault.take();
        }
        let orderly = &self.directions.incoming().control.0.orderly;
        match self.socket.receive(&mut [0]) {
            Ok(1) | Err(Error::AGAIN) => None,
            _ => Some(LaneError::hang_up(orderly.load(Acquire) != 0)),
        }
    }

    /// Tells the sink who the peer is, once that is known. No frame may be taken before.
    #[cold]
    pub fn introduce(&mut self, id: LaneId, sink: &mut impl Sink) -> bool {
        self.read_answer();
        if let Some(remote) = self.remote.as_ref().filter(|_| !self.introduced) {
            self.introduced = true;
            sink.opened(id, &remote.identity);
            self.say_attached();
        }
        self.introduced
    }

    /// A peer that could not pass its descriptors writes nothing until it sees this.
    fn say_attached(&mut self) {
        self.directions.outgoing().control.0.attached.store(1, Release);
        self.return_space();
    }

    #[inline(always)]
    fn check_introduced(&mut self, id: LaneId, sink: &mut impl Sink) -> Checked {
        if !self.introduced && !self.introduce(id, sink) {
            return Err(Violation("a frame before its greeting"));
        }
        Ok(())
    }

    #[inline(always)]
    fn publish_taken(&self) {
        self.directions.incoming().taken.0.store(self.consumer.taken(), Release);
    }

    #[inline(always)]
    pub fn has_frame(&self) -> bool {
        self.consumer.has_frame(self.incoming())
    }

    /// Whether a frame was written since the last `end_burst`.
    #[inline(always)]
    pub fn has_sent(&self) -> bool {
        self.producer.is_in_burst()
    }

    #[inline(always)]
    pub fn end_burst(&mut self) {
        self.producer.end_burst(&self.directions.outgoing().ring);
        // In an exchange, the frame that is waiting by now is the only one.
        self.pause();
    }

    #[inline(always)]
    fn pause(&mut self) {
        if std::mem::replace(&mut self.is_flowing, !self.introduced) {
            self.return_owed_space();
        }
    }

    #[inline(always)]
    pub fn poll(&mut self) -> Polled {
        if self.polled_lines > 0 && !self.is_flowing {
            self.consumer.poll_payload(self.incoming(), self.polled_lines);
        }
        if !self.has_frame() {
            self.pause();
            return Polled::Empty;
        }
        if std::mem::replace(&mut self.is_flowing, true) { Polled::Flowing } else { Polled::Lone }
    }

    /// Whether the last poll found the ring empty, and it has had a frame since the last tick.
    #[inline(always)]
    pub fn is_paused(&self) -> bool {
        !self.is_flowing && self.quiet_ticks == Some(0)
    }

    #[inline(always)]
    pub fn incoming(&self) -> &Ring {
        &self.directions.incoming().ring
    }

    #[inline(always)]
    pub fn consumer(&self) -> Consumer {
        self.consumer
    }

    /// A copy of `consumer` has taken a frame that `poll` would have called lone.
    #[inline(always)]
    pub fn note_lone_frame(&mut self, consumer: Consumer) {
        (self.consumer, self.is_flowing) = (consumer, true);
        self.publish_taken();
        self.expect_alike();
    }

    /// After a lone frame. The next is likely to be as long.
    #[inline(always)]
    pub fn expect_alike(&mut self) {
        self.polled_lines = self.consumer.lines_to_poll(self.incoming());
    }

    #[inline(always)]
    pub fn polled_lines(&self) -> u8 {
        self.polled_lines
    }

    #[inline(always)]
    pub fn next_slot(&self) -> *const u8 {
        self.producer.next_slot(&self.directions.outgoing().ring)
    }

    #[inline(always)]
    pub fn expect_reply(&mut self) -> Option<NonZeroUsize> {
        self.producer.expect_reply(&self.directions.outgoing().ring)
    }

    /// After `has_frame`. Only a chunk is returned at once, since its owner may have no other.
    /// Returning takes a fence, so after a lone frame any other space waits for the next poll.
    #[inline(never)]
    pub fn deliver_next(&mut self, id: LaneId, sink: &mut impl Sink) -> Checked {
        let before = self.consumer;
        let (header, payload) = self.consumer.take(&self.directions.incoming().ring)?;
        let (payload, borrowed) = match payload {
            Payload::Here(payload) => (payload, false),
            Payload::Pooled { chunk, len } => {
                let may_be_long = matches!(header.kind, Header::DATA | Header::EAGER);
                let home = self.remote.as_ref().filter(|_| may_be_long);
                let payload = home.and_then(|remote| remote.home.chunks(chunk, len));
                (payload.ok_or(Violation("a payload outside its pool"))?, true)
            }
        };
        if borrowed && header.kind == Header::DATA {
            self.consumer.read_next(self.incoming());
        }
        let claims = &self.directions.incoming().claims.0;
        match if header.is_claimable() { claims.turn(before.taken()) } else { Turn::Serve } {
            Turn::Serve => {
                sink.frame(id, &header, payload).inspect_err(|_| self.consumer = before)?
            }
            Turn::Forgo => self.forgo(id, &{ header }, sink),
            Turn::Wait => (self.consumer, self.claimed_frame) = (before, Some(before.taken())),
        }
        self.publish_taken();
        if borrowed {
            self.return_space();
        }
        Ok(())
    }

    #[inline(always)]
    fn return_owed_space(&mut self) {
        if self.consumer.owes_space() {
            self.return_space();
        }
    }

    /// After `has_frame`: delivers frames, and stops soon after `FRAMES_PER_POLL`.
    #[inline(always)]
    pub fn drain(&mut self, id: LaneId, sink: &mut impl Sink) -> Checked {
        self.check_introduced(id, sink)?;
        self.return_owed_space();
        self.polled_lines = 0;
        let start = self.consumer.taken();
        loop {
            let before = self.consumer.taken();
            sink.take_run(id, &mut Waiting(&mut self.consumer, &self.directions.incoming().ring));
            if self.consumer.taken() == before {
                self.deliver_next(id, sink)?;
            }
            self.return_owed_space();
            let ring = &self.directions.incoming().ring;
            if !self.consumer.has_frame(ring)
                || self.consumer.taken().wrapping_sub(start) >= FRAMES_PER_POLL
                || self.consumer.taken() == before
            {
                self.publish_taken();
                return Ok(());
            }
            self.consumer.read_ahead(ring);
        }
    }

    #[cold]
    fn return_space(&mut self) {
        self.consumer.return_space(&self.directions.incoming().ring);
        if self.directions.incoming().signals.take_space_request()
            && let Some(remote) = &self.remote
            && remote.home.bell.needs_waking(&mut self.last_nap)
        {
            self.wake_peer();
        }
    }

    /// Asks to be woken when the peer returns space. False if it has just done so.
    pub fn wait_for_space(&mut self) -> bool {
        self.directions.outgoing().signals.ask_for_space();
        !self.try_reopen() && !self.producer.refresh(&self.directions.outgoing().ring)
    }

    pub fn set_attention(&self, attention: Attention) {
        self.directions.incoming().signals.set_attention(attention);
    }

    /// The peer has gone, perhaps in the middle of one of its own writes.
    pub fn reclaim(&self) {
        self.directions.incoming().claims.0.reclaim();
    }

    pub fn say_goodbye(&self) {
        self.directions.outgoing().control.0.orderly.store(1, Release);
    }
}
