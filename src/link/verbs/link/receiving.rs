//! Taking frames from the cards and sockets, and handing them to the engine.

use super::{
    CALL, CLOSED_KEYS, GRANT, HELLO, JOIN, Link, RESUME, SHORT, TALLY, is_counted, lane_id,
};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::link::api::{LaneError, NoRoom, Sink, Violation};
use crate::link::framing::{self, GOODBYE};
use crate::link::verbs::Outcome;
use crate::link::verbs::card::{Completion, Side};
use crate::provider::Provider;

const LASTING: &str = "queues last as long as the link";

impl Link {
    /// Takes a batch of frames, or with `all` every one that has come, and says if there were any.
    pub(super) fn receive(&mut self, all: bool, sink: &mut impl Sink) -> bool {
        (0..self.rails.len()).fold(false, |worked, rail| self.receive_on(rail, all, sink) | worked)
    }

    fn receive_on(&mut self, place: usize, all: bool, sink: &mut impl Sink) -> bool {
        let rail = &mut self.rails[place];
        let Some(queues) = &rail.queues else { return false };
        // No buffer goes back meanwhile, so this ends.
        while queues.card.poll(Side::Receive, &mut rail.received) && all {}
        if rail.received.is_empty() {
            return false;
        }
        let is_shared = queues.has_shared_queue();
        let mut received = std::mem::take(&mut rail.received);
        for completion in received.drain(..) {
            let posted = match is_shared {
                true => self.take_shared(place, completion, sink),
                false => self.take_own(place, completion, sink),
            };
            if let Err(error) = posted {
                log!(Warn, Provider::Verbs, EpData, "lost a receive buffer: {error}");
            }
        }
        self.rails[place].received = received;
        true
    }

    /// Delivers a frame from the shared queue, and posts its buffer again.
    #[inline]
    fn take_shared(
        &mut self,
        place: usize,
        completion: Completion,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let (Completion { id, pair, len, fault, .. }, rail) = (completion, &mut self.rails[place]);
        let mut slot = rail.queues.as_mut().expect(LASTING).receives.take(id as usize);
        match (rail.by_pair.get(&pair), fault) {
            (Some(&index), None) => {
                self.take_frame(index, slot.bytes().get(..len).unwrap_or_default(), sink)
            }
            (Some(&index), Some(fault)) => self.note_break(index, *fault),
            (None, _) => {}
        }
        let queues = self.rails[place].queues.as_mut().expect(LASTING);
        queues.card.post_receive(id, queues.receives.put_back(id as usize, slot))
    }

    /// Likewise from a pair's own queue, which goes with the pair.
    fn take_own(
        &mut self,
        place: usize,
        completion: Completion,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let Completion { id, pair, len, fault, .. } = completion;
        let Some(&index) = self.rails[place].by_pair.get(&pair) else { return Ok(()) };
        let slot = self.lanes[index].sender.as_mut().and_then(|it| it.take_receive(id));
        match (slot, fault) {
            (Some(mut slot), None) => {
                self.take_frame(index, slot.bytes().get(..len).unwrap_or_default(), sink);
                let lane = self.lanes.get_mut(index).filter(|lane| !lane.is_halted);
                let sender = lane.and_then(|lane| lane.sender.as_mut());
                return sender.map_or(Ok(()), |sender| sender.post_receive(id, slot));
            }
            // A flushed receive must not overtake the send that has the reason.
            (Some(_), Some(fault)) if fault.error != Error::CONNRESET => {
                self.note_break(index, *fault)
            }
            _ => {}
        }
        Ok(())
    }

    /// Reads a lane's socket once, and returns whether anything had come.
    fn read_detour(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let frames = self.lanes[index].detour.as_mut().and_then(|detour| detour.receive());
        frames.iter().flatten().for_each(|frame| self.take_frame(index, frame, sink));
        frames.is_some()
    }

    /// An honest peer has no more on its way than these reads take.
    pub(super) fn drain_detour(&mut self, index: usize, sink: &mut impl Sink) {
        const MOST_READS: usize = 1024;
        (0..MOST_READS).take_while(|_| self.read_detour(index, sink)).for_each(drop);
    }

    pub fn serve_detour(&mut self, index: usize, sink: &mut impl Sink) {
        if self.lanes.get(index).is_some_and(|lane| lane.detour.is_some()) {
            self.read_detour(index, sink);
            self.lanes[index].detour.iter_mut().for_each(|detour| detour.flush());
            self.check_carrier(index);
            self.set_to_work(index);
        }
    }

    /// Delivers all that has come for a lane.
    pub fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        self.receive(true, sink);
        self.drain_detour(index, sink);
    }

    #[inline]
    fn take_frame(&mut self, index: usize, frame: &[u8], sink: &mut impl Sink) {
        if !self.lanes[index].is_ignored
            && let Err(fault) = self.deliver(index, frame, sink)
        {
            // A goodbye says more than the hang-up or the failed send that overtook it.
            self.fail(index, fault.clone());
            let lane = &mut self.lanes[index];
            (lane.fault, lane.is_ignored) = (Some(fault), true);
        }
    }

    #[inline]
    fn deliver(&mut self, index: usize, frame: &[u8], sink: &mut impl Sink) -> Outcome<()> {
        let (prefix, payload) =
            frame.split_first_chunk().ok_or(Violation("a frame that is cut short"))?;
        let (header, confirmed) = framing::decode(prefix);
        let lane = &mut self.lanes[index];
        lane.frames_confirmed = confirmed as u32;
        lane.replay.received += u64::from(is_counted(header.kind));
        match (header.kind, lane.is_open) {
            (GOODBYE, _) => Err(LaneError::hang_up(true)),
            (HELLO, false) => {
                lane.allowance = header.tag;
                lane.slot_size = self.rails.slot_size().min(header.data as usize);
                let peer = self.shake_hands(index, payload)?;
                peer.inspect(|peer| sink.opened(lane_id(index), peer));
                Ok(())
            }
            (JOIN, false) => self.on_join(index, payload),
            (RESUME, _) => self.on_resume(index, &header),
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
                    true => sink.frame(lane_id(index), &header, payload.into()),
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
}
