//! Reaching the regions of a peer that is not making progress, and letting it reach ours.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use hashbrown::HashMap;

use super::Lane;
use crate::abi::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::error::{Error, Result};
use crate::link::api::{Header, LaneId, Sink};
use crate::link::passive::{PassiveTarget, RegionAt, Unread};
use crate::link::shm::claim::Claim;
use crate::link::shm::gate::Keeper;
use crate::link::shm::ring::Payload;
use crate::mem::directory::{self, Directory, Entry, Visitor};
use crate::sys::span::{self, Local, LocalMut, SharedSpan, Span};

/// Closing a region waits for one piece.
const PIECE: usize = 4 << 20;
const MOST_KNOWN: usize = 256;
/// Closing any region voids what is known of the others.
const MOST_INTERRUPTIONS: usize = 64;

#[derive(Default)]
pub struct Passive {
    /// Present while the peer may reach our regions.
    visitor: Option<Visitor>,
    /// The peer's regions, as they were in `epoch`.
    known: HashMap<u64, Entry>,
    epoch: u64,
    claim: Claim,
    /// As much of `Gate::tally` as the sink has been told.
    reported: [[u64; 2]; 2],
}

impl Lane {
    pub fn show_regions(&mut self, directory: &Arc<Directory>) {
        let keeper = Keeper::new(self.directions.clone(), self.socket.clone());
        self.passive.visitor = Some(directory.admit(Arc::new(keeper)));
        self.directions.incoming().gate.0.directory.store(directory.address(), SeqCst);
    }

    /// Returns once the peer has left them.
    pub fn hide_regions(&mut self) {
        self.directions.incoming().gate.0.directory.store(0, SeqCst);
        self.passive.visitor = None;
    }

    pub fn report_visits(&mut self, id: LaneId, sink: &mut impl Sink) {
        let tallies =
            self.directions.incoming().gate.0.tally.iter().zip(&mut self.passive.reported);
        for ((tally, reported), is_read) in tallies.zip([false, true]) {
            let now @ [operations, bytes] = tally.each_ref().map(|it| it.load(Acquire));
            if self.introduced && operations != reported[0] {
                let before = std::mem::replace(reported, now);
                sink.visited(
                    id,
                    is_read,
                    operations.wrapping_sub(before[0]),
                    bytes.wrapping_sub(before[1]),
                );
            }
        }
    }

    #[cold]
    pub(super) fn forgo(&mut self, id: LaneId, header: &Header, sink: &mut impl Sink) {
        sink.forgo(id, header);
        self.report_visits(id, sink);
    }

    /// Whether the next frame waits for the end of the peer's own copy, of which the peer tells us.
    #[inline(always)]
    pub fn awaits_claim(&self) -> bool {
        self.claimed_frame.is_some_and(|frame| {
            frame == self.consumer.taken() && self.directions.incoming().claims.0.is_busy()
        })
    }

    pub fn shows_us_regions(&self) -> bool {
        self.can_copy_directly() && self.directions.outgoing().gate.0.directory.load(Acquire) != 0
    }

    fn find(&mut self, key: u64) -> Option<Entry> {
        let gate = &self.directions.outgoing().gate.0;
        if gate.epoch.load(Acquire) != self.passive.epoch || self.passive.known.len() > MOST_KNOWN {
            self.passive.known.clear();
        }
        if let Some(&entry) = self.passive.known.get(&key) {
            return Some(entry);
        }
        let epoch = gate.announce();
        let directory = Some(gate.directory.load(SeqCst)).filter(|&it| it != 0)?;
        if std::mem::replace(&mut self.passive.epoch, epoch) != epoch {
            self.passive.known.clear();
        }
        let entry = directory::look_up(directory, key, |start, to| {
            let (pid, from) = (self.live_pid().ok()?, Span { start, len: to.len() });
            self.note_refusal(span::read_process(pid, &[from], &LocalMut::of(to))).ok()
        })?;
        self.passive.known.insert(key, entry);
        Some(entry)
    }

    /// `copy` gets the pid, the offset of a piece, and where that lies. It returns what it moved.
    fn access(
        &mut self,
        RegionAt { key, address }: RegionAt,
        (len, rights): (usize, u64),
        copy: impl Fn(i32, usize, &SharedSpan) -> Result<usize>,
    ) -> Result<()> {
        let (mut done, mut interruptions) = (0, 0);
        while done < len {
            let entry = self.find(key).ok_or(Error::NOKEY)?;
            let start = entry.admit(address, len, rights).ok_or(Error::ACCES)?;
            let piece = Span { start: start.wrapping_add(done), len: PIECE.min(len - done) };
            let (pid, gate) = (self.live_pid()?, &self.directions.outgoing().gate.0);
            match gate.pass(self.passive.epoch, piece, |theirs| copy(pid, done, theirs)) {
                Some(Ok(moved @ 1..)) => done += moved,
                Some(Err(error)) => return self.note_refusal(Err(error)),
                _ if interruptions == MOST_INTERRUPTIONS => return Err(Error::AGAIN),
                _ => interruptions += 1,
            }
        }
        Ok(())
    }
}

impl PassiveTarget for Lane {
    fn taken(&self) -> u32 {
        self.directions.outgoing().taken.0.load(Acquire)
    }

    fn has_frames_to_take(&self) -> bool {
        self.taken() != self.producer.written()
    }

    fn unread(&self) -> Option<Vec<Unread>> {
        let direction = self.directions.outgoing();
        // In this order, because the peer forgets a claim before it says that it has taken the frame.
        let after_claim = direction.claims.0.done_up_to().map(|last| last.wrapping_add(1));
        let first = after_claim.unwrap_or_else(|| self.taken());
        let mut reader = self.producer.reread(first).filter(|_| direction.spill.is_empty())?;
        let mut frames = Vec::new();
        while reader.taken() != self.producer.written() {
            let number = reader.taken();
            let (header, payload) = reader.take(&direction.ring).ok()?;
            let payload = match payload {
                Payload::Here(bytes) if header.is_claimable() && header.kind != Header::DATA => {
                    bytes.to_vec()
                }
                _ => Vec::new(),
            };
            frames.push(Unread { number, header, payload });
        }
        Some(frames)
    }

    fn claim(&mut self, frames: RangeInclusive<u32>) -> bool {
        let claims = &self.directions.outgoing().claims.0;
        let claim = claims.begin(*frames.start(), *frames.end(), self.producer.written());
        claim.map(|claim| self.passive.claim = claim).is_some()
    }

    fn end_claim(&mut self, is_done: bool) {
        self.directions.outgoing().claims.0.end(self.passive.claim, is_done);
        // The peer may have met the claim and stopped looking.
        self.notify();
    }

    fn allows(&mut self, at: RegionAt, len: usize, rights: u64) -> bool {
        self.find(at.key).and_then(|entry| entry.admit(at.address, len, rights)).is_some()
    }

    fn tally(&mut self, is_read: bool, len: usize) {
        let [operations, bytes] = &self.directions.outgoing().gate.0.tally[usize::from(is_read)];
        bytes.fetch_add(len as u64, Relaxed);
        operations.fetch_add(1, Release);
    }

    fn read_region(&mut self, from: RegionAt, to: &LocalMut<'_>) -> Result<()> {
        self.access(from, (to.len(), FI_REMOTE_READ), |pid, done, theirs| {
            span::read_shared(pid, theirs, to, done)
        })
    }

    fn write_region(&mut self, from: &Local<'_>, to: RegionAt) -> Result<()> {
        self.access(to, (from.len(), FI_REMOTE_WRITE), |pid, done, theirs| {
            // SAFETY: a peer in this process lists only memory that it has been lent for such
            // writes, and waits at the gate before it gives that back.
            unsafe { span::write_shared(pid, from, done, theirs) }
        })
    }
}
