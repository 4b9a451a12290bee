//! Native reads and writes on a lane.
//!
//! A stale key breaks a queue pair, so they have their own, one for each direction, which is made
//! again with nothing lost. It takes the path of the lane's, and its number travels in a frame.
//! A break ends both, and a `CALL` or `ANSWER` from before it is known by its epoch.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::tally::Tally;
use super::{ANSWER, CALL, CLOSED_KEYS, KEY, Link, lane_id};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::link::api::{Checked, Header, LaneError, Sink, Violation, copy_of};
use crate::link::native::{Access, Answer, Lookup, Report};
use crate::link::rdma::Direction;
use crate::link::verbs::card::{Completion, Counterpart, Purpose, QueuePair, Side};
use crate::link::verbs::initiator::{Initiator, Piece};
use crate::link::verbs::keys::{self, Known, Told};
use crate::link::verbs::{Outcome, shortage};
use crate::mem::monitor::{Gate, Guarded};
use crate::mem::{Lease, kept};
use crate::provider::Provider;
use crate::sys::random;

/// The flag of an `ANSWER` that has no pair to give.
const REFUSAL: u8 = 1;

#[derive(Default)]
enum Outbound {
    #[default]
    None,
    /// With the first packet number, which keeps an earlier pair's packets out.
    Calling(Box<dyn QueuePair>, u32),
    Open(Initiator),
    /// One side cannot make a pair, so frames carry everything.
    Impossible,
}

/// The pair that the peer's accesses come in by.
struct Inbound {
    pair: Box<dyn QueuePair>,
    is_shut: AtomicBool,
}

impl Gate for Inbound {
    fn shut(&self) {
        if !self.is_shut.swap(true, Relaxed) {
            self.pair.refuse_access();
        }
    }
}

#[derive(Default)]
pub struct Native {
    outbound: Outbound,
    inbound: Option<(Guarded, Arc<Inbound>)>,
    /// The packet that it expected next when a break ended it.
    last_expected: Option<u32>,
    known: Known,
    told: Told,
    pub(super) tally: Tally,
    /// A `CALL` and an `ANSWER` that have found no room.
    unsent: [Option<Header>; 2],
}

/// What the sink has yet to hear. `None` is a refusal.
pub type Ended = (usize, Option<Piece>);

impl Native {
    #[inline]
    pub fn owes_frames(&self) -> bool {
        self.told.owes_notice() || self.unsent != [None; 2]
    }

    pub fn initiator(&mut self) -> Option<&mut Initiator> {
        if let Outbound::Open(initiator) = &mut self.outbound { Some(initiator) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        !matches!(&self.outbound, Outbound::Open(initiator) if !initiator.is_idle())
    }

    /// Stops both pairs. Accesses that have finished are still reported.
    pub fn halt(&mut self) {
        self.inbound.iter().for_each(|(_, inbound)| inbound.pair.halt());
        self.initiator().inspect(|initiator| initiator.pair.halt());
    }

    /// After `halt`. The packet that it returns tells the peer which of its writes have landed.
    pub fn close_inbound(&mut self) -> Option<u32> {
        if let Some((_, inbound)) = self.inbound.take() {
            self.last_expected = inbound.pair.next_packet().map(|(number, _)| number);
        }
        self.last_expected
    }
}

fn note_lack(error: Error) {
    let cause = shortage("cannot make a queue pair", error).cause;
    log!(Warn, Provider::Verbs, EpCtrl, "reads and writes need their target's progress: {cause}");
}

impl Link {
    pub(super) fn native(&mut self, index: usize) -> &mut Native {
        self.lanes[index].native.get_or_insert_default()
    }

    fn initiator(&mut self, index: usize) -> Option<&mut Initiator> {
        self.lanes.get_mut(index)?.native.as_mut()?.initiator()
    }

    fn make_pair(&self, purpose: Purpose) -> Result<Box<dyn QueuePair>> {
        self.rails[0].queues.as_ref().ok_or(Error::NOTCONN)?.card.create_pair(purpose)
    }

    fn join(&self, index: usize, pair: &dyn QueuePair, counterpart: Counterpart) -> Result<()> {
        self.lanes[index].id.as_ref().ok_or(Error::NOTCONN)?.make_ready(pair, Some(counterpart))
    }

    fn call(&mut self, index: usize) {
        let made = random::bytes().and_then(|random| {
            Ok((self.make_pair(Purpose::Initiator)?, u32::from_ne_bytes(random)))
        });
        let (tag, native) = (self.lanes[index].epoch(), self.native(index));
        native.outbound = match made.inspect_err(|&error| note_lack(error)) {
            Ok((pair, packet)) => {
                let (id, data) = (pair.number(), packet.into());
                native.unsent[0] = Some(Header { kind: CALL, id, tag, data, ..Header::default() });
                Outbound::Calling(pair, packet)
            }
            Err(_) => Outbound::Impossible,
        };
        self.set_to_work(index);
    }

    fn on_call(&mut self, index: usize, call: &Header) {
        let native = self.native(index);
        (native.inbound, native.last_expected) = (None, None);
        let counterpart = Counterpart { number: call.id, first_packet: call.data as u32 };
        let made = self.make_pair(Purpose::Target);
        let made = made.and_then(|pair| self.join(index, &*pair, counterpart).map(|()| pair));
        let (native, mut answer) =
            (self.native(index), Header { kind: ANSWER, tag: call.tag, ..Header::default() });
        match made.inspect_err(|&error| note_lack(error)) {
            Ok(pair) => {
                answer.id = pair.number();
                let inbound = Arc::new(Inbound { pair, is_shut: false.into() });
                native.inbound = Some((kept::guard(inbound.clone()), inbound));
            }
            Err(_) => answer.flags = REFUSAL,
        }
        native.unsent[1] = Some(answer);
        self.set_to_work(index);
    }

    fn on_answer(&mut self, index: usize, answer: &Header) -> Checked {
        let outbound = &mut self.native(index).outbound;
        if !matches!(outbound, Outbound::Calling(..)) {
            return Err(Violation("an answer to no call"));
        }
        if let Outbound::Calling(pair, first_packet) =
            std::mem::replace(outbound, Outbound::Impossible)
            && answer.flags != REFUSAL
            && let counterpart = (Counterpart { number: answer.id, first_packet })
            && self.join(index, &*pair, counterpart).map_err(note_lack).is_ok()
        {
            let initiator = Initiator::new(pair, self.new_request_id(index), first_packet);
            self.native(index).outbound = Outbound::Open(initiator);
        }
        Ok(())
    }

    #[cold]
    pub(super) fn on_native_frame(
        &mut self,
        index: usize,
        header: &Header,
        payload: &[u8],
    ) -> Checked {
        let lane = &self.lanes[index];
        match header.kind {
            _ if self.has_failed(index) => {}
            CALL | ANSWER if !lane.is_at_home() || header.tag != lane.epoch() => {}
            CALL => self.on_call(index, header),
            ANSWER => self.on_answer(index, header)?,
            KEY => self.native(index).known.take_answer(header, payload)?,
            _ => keys::keys_in(payload).for_each(|key| self.on_closed_key(index, key)),
        }
        Ok(())
    }

    fn on_closed_key(&mut self, index: usize, key: u64) {
        self.native(index).known.forget(key);
        let Some(initiator) = self.initiator(index) else { return };
        initiator.note_closed(key);
        if initiator.must_start_over() {
            self.start_over(index);
        }
    }

    /// Sends what must come before any other frame. False if there is no room for all of it.
    #[cold]
    pub(super) fn send_owed(&mut self, index: usize) -> bool {
        for place in 0..2 {
            if let Some(header) = self.native(index).unsent[place] {
                if self.write(index, &header, 0, |_| Ok(())) != Ok(true) {
                    return false;
                }
                self.native(index).unsent[place] = None;
            }
        }
        while self.native(index).told.owes_notice() {
            let notice = self.native(index).told.notice();
            let header = Header { kind: CLOSED_KEYS, ..Header::default() };
            if self.write(index, &header, notice.len(), copy_of(&notice)) != Ok(true) {
                return false;
            }
            self.native(index).told.note_sent(&notice);
        }
        true
    }

    /// Returns whether work is left.
    pub(super) fn work_on_native(&mut self, index: usize) -> bool {
        if self.lanes[index].native.is_none() || self.lanes[index].is_paused {
            return false;
        }
        let owes_frames = self.native(index).owes_frames() && !self.send_owed(index);
        let initiator = self.lanes[index].native.as_mut().and_then(|it| it.initiator());
        let Some((initiator, queues)) = initiator.zip(self.rails.home()) else {
            return owes_frames;
        };
        let (posted, has_unposted) = (initiator.post(queues), initiator.has_unposted());
        if let Err(error) = posted {
            self.note_break(index, LaneError::os("our RDMA device refused a request", error));
        }
        owes_frames || has_unposted
    }

    pub fn look_up(&mut self, index: usize, key: u64) -> Lookup {
        if matches!(self.native(index).outbound, Outbound::None) {
            self.call(index);
        }
        let native = self.native(index);
        if matches!(native.outbound, Outbound::Impossible) {
            return Lookup::Answered(Answer::Refused);
        }
        match native.known.look_up(key) {
            Lookup::Answered(Answer::Window(_)) if native.initiator().is_none() => Lookup::Awaited,
            found => found,
        }
    }

    pub fn answer_key(&mut self, index: usize, key: u64, answer: Answer) -> Option<Arc<dyn Lease>> {
        let (header, payload) = keys::encode(key, answer);
        let header = Header { kind: KEY, ..header };
        let is_sent = self.send_owed(index)
            && self.write(index, &header, payload.len(), copy_of(&payload)) == Ok(true);
        let alarm = self.timer.clone();
        is_sent.then(|| self.native(index).told.add(key, answer, &alarm))
    }

    pub fn is_ready_for(&mut self, index: usize, direction: Direction, latest: u64) -> bool {
        let (lane, Some(queues)) = (&mut self.lanes[index], self.rails.home()) else {
            return false;
        };
        let is_flowing = !lane.is_paused && lane.is_at_home();
        let Some(sender) = lane.ready_sender().filter(|_| is_flowing) else { return false };
        if !sender.has_delivered_all_but(latest) {
            sender.ask_for_receipt(queues);
            self.check_carrier(index);
            return false;
        }
        // The engine must hear of a refusal before it starts what would be repeated with the rest.
        self.ended_accesses.is_empty()
            && (lane.native.as_mut().and_then(|it| it.initiator()))
                .is_some_and(|initiator| initiator.is_ready(queues, direction))
    }

    pub fn start_access(&mut self, index: usize, access: Access<'_>) -> bool {
        let initiator = self.lanes[index].native.as_mut().and_then(|it| it.initiator());
        let is_added =
            initiator.zip(self.rails.home()).is_some_and(|(it, queues)| it.add(queues, access));
        self.set_to_work(index);
        is_added
    }

    /// Takes a completion that is not of the lane's own pair. True if the accesses must start over.
    pub(super) fn complete_access(&mut self, index: usize, completion: Completion) -> bool {
        let initiator = self.lanes.get_mut(index).and_then(|it| it.native.as_mut()?.initiator());
        let initiator = initiator.filter(|initiator| initiator.id == completion.id);
        let Some(initiator) = initiator else { return false };
        let Some(fault) = completion.fault else {
            self.complete_piece(index);
            return self.initiator(index).is_some_and(|it| it.must_start_over());
        };
        // The rest of its completions say only that they were flushed.
        initiator.id = 0;
        // Only a refusal says which writes have landed, but a read can always be repeated.
        let has_only_reads = initiator.oldest().is_some_and(|it| it.1);
        let may_repeat =
            completion.is_refusal || (has_only_reads && self.lanes[index].session.is_none());
        if !may_repeat {
            self.note_break(index, *fault);
        }
        may_repeat
    }

    fn complete_piece(&mut self, index: usize) {
        let initiator = self.lanes[index].native.as_mut().and_then(|it| it.initiator());
        let piece = initiator.zip(self.rails.home()).and_then(|(it, queues)| it.complete(queues));
        if let Some(last) = piece.as_ref().filter(|piece| piece.registrations.is_some()) {
            self.count_access(index, last.direction, last.offset + last.local.len);
        }
        self.ended_accesses.extend(piece.map(|piece| (index, Some(piece))));
    }

    /// Has the engine repeat the unfinished accesses, and gets another pair for later ones.
    pub(super) fn start_over(&mut self, index: usize) {
        if let Some((key, _)) = self.initiator(index).and_then(|it| it.oldest())
            && self.lanes[index].is_at_home()
        {
            log!(Info, Provider::Verbs, EpData, "key {key:#x} is stale: making another queue pair");
            self.native(index).known.await_answer(key);
            self.hand_back_accesses(index);
            self.call(index);
        }
    }

    fn hand_back_accesses(&mut self, index: usize) {
        if let Some(initiator) = self.initiator(index).filter(|it| !it.is_idle()) {
            self.owes_writes |= initiator.has_copied_write();
            self.ended_accesses.push((index, None));
        }
        self.destroy_initiator(index);
    }

    /// After a break: ends the writes that have landed, and has the engine repeat all the rest.
    ///
    /// A target may have seen a write and changed the bytes since, so none is repeated in doubt.
    pub(super) fn settle_accesses(&mut self, index: usize, packet: Option<u32>) -> Outcome<()> {
        let Some(native) = &mut self.lanes[index].native else { return Ok(()) };
        // A peer answers for no key while it is away from its own card.
        (native.known, native.unsent) = Default::default();
        let cause = "its RDMA device failed, and cannot say which writes had landed";
        let landed = native.initiator().map_or(Some(0), |initiator| initiator.landed(packet));
        for _ in 0..landed.ok_or(LaneError::new(Error::IO, cause))? {
            self.complete_piece(index);
        }
        self.hand_back_accesses(index);
        Ok(())
    }

    pub(super) fn destroy_initiator(&mut self, index: usize) {
        let outbound = self.lanes[index].native.as_mut().map(|it| std::mem::take(&mut it.outbound));
        let home = &mut self.rails[0];
        if let (Some(Outbound::Open(initiator)), Some(queues)) = (outbound, &mut home.queues) {
            let unreaped = initiator.destroy(queues);
            // Their room in the completion queue is free only once their entries have been taken.
            while queues.card.poll(Side::Send, &mut home.sent) {}
            queues.work -= unreaped;
        }
    }

    /// Returns whether there was anything to report.
    pub(super) fn report_accesses(&mut self, sink: &mut impl Sink) -> bool {
        let Some(queues) = self.rails.home().filter(|_| !self.ended_accesses.is_empty()) else {
            return false;
        };
        self.owes_writes &= self.is_closing;
        for (index, piece) in self.ended_accesses.drain(..) {
            let lane = lane_id(index);
            let Some(Piece { ticket, direction, offset, local, slot, registrations, .. }) = piece
            else {
                sink.native(lane, Report::Refused);
                continue;
            };
            if let Some(mut slot) = slot.map(|slot| slot.take_back()) {
                if direction == Direction::FromPeer {
                    sink.native(
                        lane,
                        Report::Bytes { ticket, offset, bytes: &slot.bytes()[..local.len] },
                    );
                }
                queues.free_slots.push(slot);
            }
            if registrations.map(drop).is_some() {
                sink.native(lane, Report::Done(ticket));
            }
        }
        // Something may have been waiting for a slot.
        self.work_on_busy();
        true
    }
}
