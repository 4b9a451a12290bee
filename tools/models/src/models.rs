//! Each model is run in every order, and with every stale read, that loom can make.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread::{JoinHandle, spawn, yield_now};

use crate::claim::{Claims, Turn};
use crate::link::api::{FRAME_LIMIT, Header, Run};
use crate::ring::{Consumer, Payload, Producer, Ring, Waiting};
use crate::sys::bytes::SharedBytes;
use crate::wake::{Attention, Doorbell, Signals};

/// Loom runs its threads in turn on one real thread, so they can share an `Rc`.
#[derive(Default)]
struct Direction {
    ring: Ring,
    signals: Signals,
    /// For each line of payload, a cell that makes loom report a race on it.
    lines: RefCell<HashMap<usize, UnsafeCell<()>>>,
}

impl Direction {
    fn with(attention: Attention) -> Rc<Self> {
        let direction = Rc::<Self>::default();
        direction.signals.set_attention(attention);
        direction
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

fn stream(direction: &Rc<Direction>, lens: &'static [usize]) -> JoinHandle<()> {
    let direction = direction.clone();
    spawn(move || {
        let mut producer = Producer::default();
        for (&len, number) in lens.iter().zip(1..) {
            while !direction.write(&mut producer, number, len) {
                yield_now();
            }
        }
    })
}

fn arrive_intact(lens: &'static [usize]) {
    bounded(move || {
        let (direction, mut consumer) = (Rc::<Direction>::default(), Consumer::default());
        let producer = stream(&direction, lens);
        for (&len, number) in lens.iter().zip(1..) {
            direction.await_frame(&consumer);
            let Ok((header, Payload::Here(payload))) = consumer.take(&direction.ring) else {
                panic!()
            };
            direction.check((header, payload), number, len);
            if consumer.owes_space() {
                consumer.return_space(&direction.ring);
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
        let (direction, mut consumer) = (Rc::<Direction>::default(), Consumer::default());
        let (producer, mut taken) = (stream(&direction, &[8; 5]), 0);
        while taken < 5 {
            direction.await_frame(&consumer);
            let mut run = Waiting(&mut consumer, &direction.ring);
            assert_eq!(run.next_header(), [i64::from(taken) + 1; 3]);
            run.take_while(|&header, payload| {
                taken += 1;
                direction.check((header, payload), taken, 8);
                true
            });
            if consumer.owes_space() {
                consumer.return_space(&direction.ring);
            }
        }
        producer.join().unwrap();
    });
}

#[test]
fn a_chunk_is_filled_again_only_after_it_was_read() {
    loom::model(|| {
        let (direction, chunk) = (Rc::<Direction>::default(), Rc::new(UnsafeCell::new(())));
        let (theirs, lent) = (direction.clone(), chunk.clone());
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
        let frame = producer.write_pooled(&direction.ring, &[1; 3], 1000, 3);
        while !producer.is_consumed(&direction.ring, frame) {
            yield_now();
        }
        chunk.with_mut(drop);
        consumer.join().unwrap();
    });
}

/// Writes a frame, follows it as `Lane::notify` does, and returns whether it woke the consumer.
fn announce(direction: &Rc<Direction>, bell: &Rc<Doorbell>, bit: usize) -> JoinHandle<bool> {
    let (direction, bell) = (direction.clone(), bell.clone());
    spawn(move || {
        assert!(direction.write(&mut Producer::default(), 1, 0));
        !direction.signals.is_polled() && direction.signals.announce(&bell, bit, &mut 0)
    })
}

/// As `Shm::fall_asleep`: whether the consumer goes on to sleep. It looks only at hot rings.
fn falls_asleep(bell: &Doorbell, hot: Option<(&Direction, &Consumer)>) -> bool {
    bell.fall_asleep();
    !bell.is_rung() && !hot.is_some_and(|(direction, consumer)| consumer.has_frame(&direction.ring))
}

fn a_sleeper_is_woken(attention: Attention) {
    loom::model(move || {
        let (direction, bell, consumer) =
            (Direction::with(attention), Rc::default(), Consumer::default());
        let producer = announce(&direction, &bell, 0);
        if attention == Attention::Polled {
            direction.signals.set_attention(Attention::Watched);
        }
        let hot = (attention != Attention::Cold).then_some((&*direction, &consumer));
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
        let (direction, bell) = (Direction::with(Attention::Watched), Rc::<Doorbell>::default());
        let mut consumer = Consumer::default();
        assert!(falls_asleep(&bell, Some((&direction, &consumer))));
        let (theirs, their_bell) = (direction.clone(), bell.clone());
        let mut producer = Producer::default();
        let mut last_nap = 0;
        assert!(
            direction.write(&mut producer, 1, 0)
                && direction.signals.announce(&bell, 0, &mut last_nap)
        );
        let second = spawn(move || {
            theirs.write(&mut producer, 2, 0)
                && theirs.signals.announce(&their_bell, 0, &mut last_nap)
        });
        bell.get_up();
        consumer.take(&direction.ring).unwrap();
        let sleeps = falls_asleep(&bell, Some((&direction, &consumer)));
        assert!(second.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

/// The first producer may be stopped before it sends its wake-up, or its lane may be gone.
#[test]
fn no_producer_leaves_the_waking_to_another() {
    loom::model(|| {
        let bell = Rc::<Doorbell>::default();
        assert!(falls_asleep(&bell, None));
        let producers =
            [0, 1].map(|bit| announce(&Direction::with(Attention::Watched), &bell, bit));
        assert_eq!(producers.map(|producer| producer.join().unwrap()), [true; 2]);
    });
}

#[test]
fn whoever_answers_the_bell_sees_the_frames_that_rang_it() {
    loom::model(|| {
        let (directions, bell) =
            ([(); 2].map(|()| Direction::with(Attention::Cold)), Rc::default());
        let producers = [0, 1].map(|bit| announce(&directions[bit], &bell, bit));
        let answered = bell.answer();
        for (bit, direction) in directions.iter().enumerate() {
            assert!(answered >> bit & 1 == 0 || Consumer::default().has_frame(&direction.ring));
        }
        assert_eq!(producers.map(|producer| producer.join().unwrap()), [false; 2]);
        assert_eq!(answered ^ bell.answer(), 0b11);
    });
}

#[test]
fn a_ring_that_cools_loses_no_frame() {
    loom::model(|| {
        let (direction, bell) = (Direction::with(Attention::Watched), Rc::<Doorbell>::default());
        let producer = announce(&direction, &bell, 0);
        direction.signals.set_attention(Attention::Cold);
        let is_seen = Consumer::default().has_frame(&direction.ring);
        producer.join().unwrap();
        assert!(is_seen || bell.is_rung(), "a frame was left unannounced");
    });
}

#[test]
fn returned_space_wakes_a_producer_that_waits_for_it() {
    loom::model(|| {
        let (direction, bell) = (Rc::<Direction>::default(), Rc::<Doorbell>::default());
        let mut producer = Producer::default();
        while direction.write(&mut producer, 1, 0) {}
        let (theirs, producers_bell) = (direction.clone(), bell.clone());
        let consumer = spawn(move || {
            let mut consumer = Consumer::default();
            consumer.take(&theirs.ring).unwrap();
            consumer.return_space(&theirs.ring);
            theirs.signals.take_space_request() && producers_bell.needs_waking(&mut 0)
        });
        bell.fall_asleep();
        direction.signals.ask_for_space();
        let sleeps = !producer.refresh(&direction.ring);
        assert!(consumer.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

/// Two writes to one place. The producer tries to do each, and gives up the second if `fails`.
fn writes_are_done_once_and_in_order(fails: bool) {
    loom::model(move || {
        let shared = Rc::new((Claims::default(), UnsafeCell::new(()), RefCell::new(Vec::new())));
        let write = |(_, place, done): &(Claims, UnsafeCell<()>, RefCell<Vec<u32>>), frame| {
            place.with_mut(drop);
            done.borrow_mut().push(frame);
        };
        let theirs = shared.clone();
        let producer = spawn(move || {
            for frame in 0..2 {
                let Some(claim) = theirs.0.begin(frame, frame, 2) else { return };
                let is_done = frame == 0 || !fails;
                is_done.then(|| write(&theirs, frame));
                theirs.0.end(claim, is_done);
            }
        });
        for frame in 0..2 {
            loop {
                match shared.0.turn(frame) {
                    Turn::Wait => yield_now(),
                    Turn::Serve => break write(&shared, frame),
                    Turn::Forgo => break,
                }
            }
        }
        producer.join().unwrap();
        assert_eq!(*shared.2.borrow(), [0, 1]);
    });
}

#[test]
fn a_claimed_write_is_not_served_or_overtaken() {
    writes_are_done_once_and_in_order(false);
}

#[test]
fn a_write_that_its_claimer_gives_up_is_served() {
    writes_are_done_once_and_in_order(true);
}
