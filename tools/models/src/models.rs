//! Each model is run in every order, and with every stale read, that loom can make.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread::{JoinHandle, spawn, yield_now};

use crate::link::api::{FRAME_LIMIT, Header, Run};
use crate::ring::{Consumer, Payload, Producer, Ring, Waiting};
use crate::sys::bytes::SharedBytes;
use crate::wake::{Attention, Doorbell, Signals};

/// Loom runs its threads in turn on one real thread, so they can share an `Rc`.
#[derive(Default)]
struct Lane {
    ring: Ring,
    signals: Signals,
    /// For each line of payload, a cell that makes loom report a race on it.
    lines: RefCell<HashMap<usize, UnsafeCell<()>>>,
}

impl Lane {
    fn with(attention: Attention) -> Rc<Self> {
        let lane = Rc::<Self>::default();
        lane.signals.set_attention(attention);
        lane
    }

    fn touch(&self, bytes: &[u8]) {
        for line in bytes.chunks(64) {
            self.lines.borrow_mut().entry(line.as_ptr().addr()).or_default().with_mut(drop);
        }
    }

    fn write(&self, producer: &mut Producer, number: u8, len: usize) -> bool {
        let fill = |to: &mut [u8]| {
            self.touch(to);
            to.fill(number);
            Ok(())
        };
        producer.write(&self.ring, &[number.into(); 3], len, fill) == Ok(true)
    }

    fn check(
        &self,
        (header, SharedBytes(payload)): (Header, SharedBytes<'_>),
        number: u8,
        len: usize,
    ) {
        self.touch(payload);
        assert_eq!((header, payload), ([number.into(); 3], &vec![number; len][..]));
    }

    fn await_frame(&self, consumer: &Consumer) {
        while !consumer.has_frame(&self.ring) {
            yield_now();
        }
    }
}

/// For models too long to try every order: those with up to three forced switches.
fn bounded(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

fn stream(lane: &Rc<Lane>, lens: &'static [usize]) -> JoinHandle<()> {
    let lane = lane.clone();
    spawn(move || {
        let mut producer = Producer::default();
        for (&len, number) in lens.iter().zip(1..) {
            while !lane.write(&mut producer, number, len) {
                yield_now();
            }
        }
    })
}

fn arrive_intact(lens: &'static [usize]) {
    bounded(move || {
        let (lane, mut consumer) = (Rc::<Lane>::default(), Consumer::default());
        let producer = stream(&lane, lens);
        for (&len, number) in lens.iter().zip(1..) {
            lane.await_frame(&consumer);
            let Ok((header, Payload::Here(payload))) = consumer.take(&lane.ring) else { panic!() };
            lane.check((header, payload), number, len);
            if consumer.owes_space() {
                consumer.return_space(&lane.ring);
            }
        }
        producer.join().unwrap();
    });
}

#[test]
fn slots_are_reused_only_after_they_are_returned() {
    arrive_intact(&[8, 0, 32, 1, 2, 3]);
}

#[test]
fn the_byte_ring_wraps_without_a_race() {
    arrive_intact(&[FRAME_LIMIT, FRAME_LIMIT, FRAME_LIMIT, 33]);
}

#[test]
fn a_run_takes_only_published_frames() {
    bounded(|| {
        let (lane, mut consumer) = (Rc::<Lane>::default(), Consumer::default());
        let (producer, mut taken) = (stream(&lane, &[8; 5]), 0);
        while taken < 5 {
            lane.await_frame(&consumer);
            let mut run = Waiting(&mut consumer, &lane.ring);
            assert_eq!(run.next_header(), [i64::from(taken) + 1; 3]);
            run.take_while(|&header, payload| {
                taken += 1;
                lane.check((header, payload), taken, 8);
                true
            });
            if consumer.owes_space() {
                consumer.return_space(&lane.ring);
            }
        }
        producer.join().unwrap();
    });
}

#[test]
fn a_chunk_is_filled_again_only_after_it_was_read() {
    loom::model(|| {
        let (lane, chunk) = (Rc::<Lane>::default(), Rc::new(UnsafeCell::new(())));
        let (theirs, lent) = (lane.clone(), chunk.clone());
        let consumer = spawn(move || {
            let mut consumer = Consumer::default();
            theirs.await_frame(&consumer);
            let frame = consumer.take(&theirs.ring);
            assert!(matches!(frame, Ok(([1, 1, 1], Payload::Pooled { chunk: 3, len: 1000 }))));
            lent.with(drop);
            consumer.return_space(&theirs.ring);
        });
        let mut producer = Producer::default();
        chunk.with_mut(drop);
        let frame = producer.write_pooled(&lane.ring, &[1; 3], 1000, 3);
        while !producer.is_consumed(&lane.ring, frame) {
            yield_now();
        }
        chunk.with_mut(drop);
        consumer.join().unwrap();
    });
}

/// Writes a frame, follows it as `Channel::notify` does, and returns whether it woke the consumer.
fn announce(lane: &Rc<Lane>, bell: &Rc<Doorbell>, bit: usize) -> JoinHandle<bool> {
    let (lane, bell) = (lane.clone(), bell.clone());
    spawn(move || {
        assert!(lane.write(&mut Producer::default(), 1, 0));
        !lane.signals.is_polled() && lane.signals.announce(&bell, bit, &mut 0)
    })
}

/// As `Shm::fall_asleep`: whether the consumer goes on to sleep. It looks only at hot rings.
fn falls_asleep(bell: &Doorbell, hot: Option<(&Lane, &Consumer)>) -> bool {
    bell.fall_asleep();
    !bell.is_rung() && !hot.is_some_and(|(lane, consumer)| consumer.has_frame(&lane.ring))
}

fn a_sleeper_is_woken(attention: Attention) {
    loom::model(move || {
        let (lane, bell, consumer) = (Lane::with(attention), Rc::default(), Consumer::default());
        let producer = announce(&lane, &bell, 0);
        if attention == Attention::Polled {
            lane.signals.set_attention(Attention::Watched);
        }
        let hot = (attention != Attention::Cold).then_some((&*lane, &consumer));
        let sleeps = falls_asleep(&bell, hot);
        assert!(producer.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

#[test]
fn a_frame_on_a_watched_ring_wakes_a_sleeper() {
    a_sleeper_is_woken(Attention::Watched);
}

#[test]
fn a_frame_on_a_cold_ring_wakes_a_sleeper() {
    a_sleeper_is_woken(Attention::Cold);
}

/// Loom has no time, so here the library's grace period is missing. That loom finds the loss shows
/// both that the period is needed and that these models can fail.
#[test]
#[should_panic = "a wake-up was lost"]
fn withdrawing_polled_needs_a_grace_period() {
    a_sleeper_is_woken(Attention::Polled);
}

#[test]
fn one_producer_wakes_each_of_two_sleeps() {
    loom::model(|| {
        let (lane, bell) = (Lane::with(Attention::Watched), Rc::<Doorbell>::default());
        let mut consumer = Consumer::default();
        assert!(falls_asleep(&bell, Some((&lane, &consumer))));
        let (theirs, their_bell) = (lane.clone(), bell.clone());
        let mut producer = Producer::default();
        let mut last_nap = 0;
        assert!(lane.write(&mut producer, 1, 0) && lane.signals.announce(&bell, 0, &mut last_nap));
        let second = spawn(move || {
            theirs.write(&mut producer, 2, 0)
                && theirs.signals.announce(&their_bell, 0, &mut last_nap)
        });
        bell.get_up();
        consumer.take(&lane.ring).unwrap();
        let sleeps = falls_asleep(&bell, Some((&lane, &consumer)));
        assert!(second.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

/// The first producer may be stopped before it sends its wake-up, or its channel may be gone.
#[test]
fn no_producer_leaves_the_waking_to_another() {
    loom::model(|| {
        let bell = Rc::<Doorbell>::default();
        assert!(falls_asleep(&bell, None));
        let producers = [0, 1].map(|bit| announce(&Lane::with(Attention::Watched), &bell, bit));
        assert_eq!(producers.map(|producer| producer.join().unwrap()), [true; 2]);
    });
}

#[test]
fn whoever_answers_the_bell_sees_the_frames_that_rang_it() {
    loom::model(|| {
        let (lanes, bell) = ([(); 2].map(|()| Lane::with(Attention::Cold)), Rc::default());
        let producers = [0, 1].map(|bit| announce(&lanes[bit], &bell, bit));
        let answered = bell.answer();
        for (bit, lane) in lanes.iter().enumerate() {
            assert!(answered >> bit & 1 == 0 || Consumer::default().has_frame(&lane.ring));
        }
        assert_eq!(producers.map(|producer| producer.join().unwrap()), [false; 2]);
        assert_eq!(answered ^ bell.answer(), 0b11);
    });
}

#[test]
fn a_ring_that_cools_loses_no_frame() {
    loom::model(|| {
        let (lane, bell) = (Lane::with(Attention::Watched), Rc::<Doorbell>::default());
        let producer = announce(&lane, &bell, 0);
        lane.signals.set_attention(Attention::Cold);
        let is_seen = Consumer::default().has_frame(&lane.ring);
        producer.join().unwrap();
        assert!(is_seen || bell.is_rung(), "a frame was left unannounced");
    });
}

#[test]
fn returned_space_wakes_a_producer_that_waits_for_it() {
    loom::model(|| {
        let (lane, bell) = (Rc::<Lane>::default(), Rc::<Doorbell>::default());
        let mut producer = Producer::default();
        while lane.write(&mut producer, 1, 0) {}
        let (theirs, producers_bell) = (lane.clone(), bell.clone());
        let consumer = spawn(move || {
            let mut consumer = Consumer::default();
            consumer.take(&theirs.ring).unwrap();
            consumer.return_space(&theirs.ring);
            theirs.signals.take_space_request() && producers_bell.needs_waking(&mut 0)
        });
        bell.fall_asleep();
        lane.signals.ask_for_space();
        let sleeps = !producer.refresh(&lane.ring);
        assert!(consumer.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}
