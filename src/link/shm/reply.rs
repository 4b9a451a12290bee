//! Staying in a poll for a reply, when `ReplySpin` allows it.
//!
//! The sink is offered the reply before it has come, so that its look-ups are done by then.
#![forbid(unsafe_code)]

use super::Shm;
use super::lane::{Lane, Polled};
use super::ring::{Consumer, Ring};
use crate::link::api::{Header, LaneId, Run, Sink, Spun};
use crate::link::caps::LinkKind;
use crate::sys::bytes::SharedBytes;
use crate::sys::cache;

/// Looks at the awaited ring between looks at the others, and how many of those make one spin.
/// It lasts a few microseconds.
const LOOKS: usize = 32;
const ROUNDS: usize = 96;
/// As long, with a pause before each.
const PAUSED_LOOKS: usize = 128;

/// The next frame of one ring, as a run.
struct Awaited<'a> {
    shm: &'a Shm,
    ring: &'a Ring,
    consumer: Consumer,
    /// Where an answer to it would go.
    answer: *const u8,
    polled_lines: u8,
}

impl Run for Awaited<'_> {
    const WAITS: bool = true;

    #[inline(always)]
    fn next_header(&self) -> Header {
        self.consumer.last_header(self.ring)
    }

    #[inline(always)]
    fn take_while(&mut self, take: impl FnMut(&Header, SharedBytes<'_>) -> bool) {
        let Self { shm, ring, consumer, answer, polled_lines } = self;
        let mut rounds = ROUNDS;
        if *polled_lines > 0 {
            // Its writer needs several lines at once, and must be left them for a moment.
            for _ in (0..PAUSED_LOOKS).take_while(|_| !shm.has_input()) {
                std::hint::spin_loop();
                consumer.poll_payload(ring, *polled_lines);
            }
            rounds = 0;
        }
        // With no pause instruction: one takes as long as staying saves.
        while !(0..LOOKS).any(|_| consumer.has_frame(ring)) {
            if rounds == 0 {
                return;
            }
            // The input may be this very frame.
            rounds = if shm.has_input() { 0 } else { rounds - 1 };
        }
        cache::prefetch_for_writing(*answer);
        consumer.offer(ring, take);
    }
}

impl Shm {
    #[inline(always)]
    pub fn expects_reply(&self) -> bool {
        self.spin.is_due()
    }

    /// After `expects_reply`: waits a moment for it.
    #[inline(always)]
    pub fn spin_for_reply(&mut self, sink: &mut impl Sink) -> Spun {
        let index = self.last_heard;
        let Some(lane) = self.lanes.get(index).filter(|it| it.is_paused()) else {
            return Spun::Nothing;
        };
        if self.any_hot(Lane::has_sent) {
            return Spun::Nothing;
        }
        let before = lane.consumer();
        let mut awaited = Awaited {
            shm: self,
            ring: lane.incoming(),
            consumer: before,
            answer: lane.next_slot(),
            polled_lines: lane.polled_lines(),
        };
        sink.take_run(LaneId::new(LinkKind::Shm, index), &mut awaited);
        let after = awaited.consumer;
        if after.taken() == before.taken() {
            return self.spin_for_any_frame(sink);
        }
        let lane = &mut self.lanes[index];
        lane.expect_reply();
        lane.note_lone_frame(after);
        self.spin.note_spin(true);
        Spun::Run
    }

    /// For a reply that the sink cannot prepare for, such as an access or its answer.
    #[inline(never)]
    fn spin_for_any_frame(&mut self, sink: &mut impl Sink) -> Spun {
        let (index, lane) = (self.last_heard, &self.lanes[self.last_heard]);
        let has_come = sink.is_worth_awaiting(&lane.consumer().last_header(lane.incoming())) && {
            for _ in (0..PAUSED_LOOKS).take_while(|_| !self.has_input()) {
                // A peer that has asked for the slot's line can then write before we take it back.
                std::hint::spin_loop();
            }
            matches!(self.lanes[index].poll(), Polled::Lone)
        };
        if has_come {
            self.deliver_lone(index, sink);
        }
        self.spin.note_spin(has_come);
        if has_come { Spun::Frame } else { Spun::Nothing }
    }
}
