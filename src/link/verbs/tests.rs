//! Resuming, on a card that only records: every place at which a carrier can be cut.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::card::{
    Attributes, Card, Completion, Counterpart, NUMBER_MASK, Operation, Purpose, QueuePair, Side,
    Sizes,
};
use super::detour::Detour;
use super::initiator::Initiator;
use super::jobs::{By, Jobs};
use super::lease::JobLease;
use super::queues::Queues;
use super::replay::Replay;
use super::sender::Sender;
use super::session::{self, Session, Way};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::{Identity, LaneError, copy_of};
use crate::link::native::{Access, Local};
use crate::link::rdma::{Direction, Job, Stripe};
use crate::link::resuming::{BRIEF_PATIENCE, PATIENCE};
use crate::mem::{Backing, Grant, Protection, Registration, Serial, Sge, cache};
use crate::sys::clock::SECOND;
use crate::sys::fd::Fd;
use crate::sys::poll::{self, Timer};
use crate::sys::socket::Socket;
use crate::sys::watchlist::Watchlist;

const PACKET: usize = 1024;

struct Paper;

impl Registration for Sge {
    fn local(&self) -> Sge {
        *self
    }

    fn remote(&self) -> Sge {
        *self
    }
}

impl Protection for Paper {
    fn id(&self) -> Serial {
        Serial::FIRST
    }

    fn domain(&self) -> Serial {
        Serial::FIRST
    }

    fn cache_limits(&self) -> cache::Limits {
        cache::Limits::from_settings()
    }

    fn keep(&self, _: Grant, _: Backing<'_>) -> Result<Box<dyn Registration>> {
        Err(Error::OPNOTSUPP)
    }

    fn open_window(&self, _: Grant) -> Result<Box<dyn Registration>> {
        Err(Error::OPNOTSUPP)
    }
}

impl Card for Paper {
    fn sizes(&self) -> Sizes {
        Sizes {
            receives: 1,
            receives_per_pair: 0,
            receiving_pairs: 0,
            work_per_pair: 8,
            work: 64,
            reads: 1,
            piece: 4096,
            registrations: 8,
        }
    }

    fn register(&self, memory: Grant, _: Backing<'_>) -> Result<Box<dyn Registration>> {
        Ok(Box::new(Sge { address: memory.span().start as u64, len: memory.span().len, key: 0 }))
    }

    fn protection(&self) -> Arc<dyn Protection> {
        Arc::new(Paper)
    }

    fn takes_dmabuf(&self) -> bool {
        false
    }

    fn create_pair(&self, _: Purpose) -> Result<Box<dyn QueuePair>> {
        Ok(Box::new(Wire::default()))
    }

    fn post_receive(&self, _: u64, _: Sge) -> Result<()> {
        Ok(())
    }

    fn poll(&self, _: Side, _: &mut Vec<Completion>) -> bool {
        false
    }

    fn arm(&self) {}

    fn take_events(&self) {}

    fn event_fd(&self) -> RawFd {
        -1
    }

    fn watch_device(&self, _: Arc<Timer>) -> Result<Fd> {
        Err(Error::OPNOTSUPP)
    }

    fn check_device(&self) -> Result<(), LaneError> {
        Ok(())
    }
}

/// Its bytes, and whether it is signalled.
type Sent = (Vec<u8>, bool);

/// The sends that have yet to arrive.
#[derive(Clone, Default)]
struct Wire(Arc<Mutex<VecDeque<Sent>>>);

impl QueuePair for Wire {
    fn number(&self) -> u32 {
        0
    }

    fn inline_limit(&self) -> usize {
        64
    }

    fn make_ready(&self, _: Attributes<'_>, _: Option<Counterpart>) -> Result<()> {
        Ok(())
    }

    fn post(&self, _: u64, operation: Operation<'_>, signalled: bool) -> Result<()> {
        let bytes = match operation {
            Operation::Inline(bytes) => bytes,
            // SAFETY: it is a slot, which stays posted until its completion.
            Operation::Send(Sge { address, len, .. }) => unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address as usize), len)
            },
            _ => &[],
        };
        self.0.lock().push_back((bytes.into(), signalled));
        Ok(())
    }

    fn post_receive(&self, _: u64, _: Sge) -> Result<()> {
        Ok(())
    }

    fn refuse_access(&self) {}

    fn next_packet(&self) -> Option<(u32, usize)> {
        Some((0, PACKET))
    }

    fn halt(&self) {}
}

fn queues() -> Queues {
    Queues::on(Box::new(Paper), false, super::slots::SLOT_SIZE).unwrap()
}

enum Carrier {
    /// With the completions that have yet to be taken.
    Pair(Sender, Wire, usize),
    Sockets(Box<[Detour; 2]>, VecDeque<Vec<u8>>),
}

fn sockets() -> Carrier {
    let socket = || Socket::new(libc::AF_INET, libc::SOCK_STREAM).unwrap();
    let (listener, near) = (socket(), socket());
    listener.bind(&Address::Ip(([127, 0, 0, 1], 0).into()).to_bytes()).unwrap();
    listener.listen().unwrap();
    near.connect(&Address::Ip(listener.own_address().unwrap()).to_bytes()).unwrap();
    near.set_option(libc::IPPROTO_TCP, libc::TCP_NODELAY, 1).unwrap();
    poll::wait_readable(listener.raw(), None).unwrap();
    let ends = [near, listener.accept().unwrap()];
    let ends = ends.map(|end| Detour::new(end, &[], &Watchlist::short(), 0).unwrap());
    Carrier::Sockets(Box::new(ends), VecDeque::new())
}

fn pair() -> Carrier {
    let wire = Wire::default();
    Carrier::Pair(Sender::new(Box::new(wire.clone()), 1), wire, 0)
}

impl Carrier {
    fn send(&mut self, queues: &mut Queues, frame: &[u8]) -> bool {
        match self {
            Self::Pair(sender, ..) => sender.send(queues, frame.len(), copy_of(frame)).unwrap(),
            Self::Sockets(ends, _) => ends[0].send(frame.len(), copy_of(frame)).unwrap(),
        }
    }

    /// The next frame to arrive. The sender hears of all but the last `lag`.
    fn deliver(&mut self, queues: &mut Queues, lag: usize) -> Vec<u8> {
        match self {
            Self::Pair(sender, wire, completions) => {
                let (frame, is_signalled) = wire.0.lock().pop_front().unwrap();
                *completions += usize::from(is_signalled);
                while *completions > lag || (*completions > 0 && wire.0.lock().is_empty()) {
                    sender.complete(queues);
                    *completions -= 1;
                }
                frame
            }
            Self::Sockets(ends, arrived) => {
                while arrived.is_empty() {
                    ends[0].flush();
                    arrived.extend(ends[1].receive().into_iter().flatten());
                }
                // A receipt would cover frames that have been read here, and not yet taken.
                if arrived.len() == 1 && lag == 0 {
                    ends[1].flush();
                    ends[0].receive();
                }
                arrived.pop_front().unwrap()
            }
        }
    }

    fn salvage(self, queues: &mut Queues) -> Vec<Vec<u8>> {
        match self {
            Self::Pair(mut sender, ..) => {
                sender.pair.halt();
                let frames = sender.salvage();
                sender.destroy(queues);
                frames
            }
            Self::Sockets(mut ends, _) => ends[0].salvage(),
        }
    }
}

/// A carrier, and how many frames arrive before it is cut.
type Stint = (fn() -> Carrier, usize);

fn run(queues: &mut Queues, frames: &[Vec<u8>], stints: &[Stint], lag: usize) {
    let (mut replay, mut arrived) = (Replay::default(), Vec::new());
    for &(make, cut_after) in stints {
        let mut carrier = make();
        replay.rewind(arrived.len() as u64).unwrap();
        let end = frames.len().min(arrived.len() + cut_after);
        loop {
            while replay.flush(|frame| carrier.send(queues, frame))
                && let Some(frame) = frames.get(replay.sent as usize)
                && carrier.send(queues, frame)
            {
                replay.sent += 1;
            }
            if arrived.len() == end {
                break;
            }
            arrived.push(carrier.deliver(queues, lag));
        }
        replay.take_back(carrier.salvage(queues).into_iter());
    }
    assert!(arrived == frames);
    assert_eq!(replay.rewind(frames.len() as u64), Some(0));
}

#[test]
fn each_frame_arrives_once_wherever_one_carrier_is_cut_and_then_the_next() {
    let lens = [1, 64, 65, 900, 3, 3, 3, 3, 3, 3, 3, 3, 3, 200].into_iter().cycle();
    let frames: Vec<_> = (0..36).zip(lens).map(|(place, len)| vec![place; len]).collect();
    let (queues, all) = (&mut queues(), frames.len());
    let slots = queues.free_slots.len();
    for (first, lag) in (0..=all).flat_map(|first| [(first, 0), (first, 2)]) {
        for second in 0..=all - first {
            run(queues, &frames, &[(pair, first), (pair, second), (pair, all)], lag);
        }
        run(queues, &frames, &[(pair, first), (sockets, 1), (pair, all)], lag);
        run(queues, &frames, &[(sockets, first), (pair, all)], lag);
    }
    assert_eq!((queues.work, queues.free_slots.len()), (0, slots));
}

#[test]
fn a_count_that_is_beyond_or_before_what_is_kept_is_refused() {
    let mut replay = Replay::default();
    replay.sent = 5;
    replay.take_back([vec![4], vec![5]].into_iter());
    assert_eq!([6, 2, 4].map(|count| replay.rewind(count)), [None, None, Some(1)]);
}

#[test]
fn a_write_has_landed_only_if_its_last_packet_has() {
    let (queues, first) = (&mut queues(), NUMBER_MASK - 2);
    let mut initiator = Initiator::new(Box::new(Wire::default()), 1, first);
    use Direction::{FromPeer, ToPeer};
    // The third is cut into two pieces.
    for (direction, len) in [(ToPeer, PACKET + 1), (ToPeer, 1), (ToPeer, 5000), (FromPeer, 2000)] {
        let remote = Sge { address: 0, len, key: 0 };
        let local = Local::Registered(vec![Box::new(remote)]);
        assert!(initiator.add(queues, Access { ticket: 0, key: 0, direction, local, remote }));
    }
    assert_eq!(initiator.landed(None), Some(0));
    initiator.post(queues).unwrap();
    initiator.complete(queues);
    let landed = |taken: u32| initiator.landed(Some((first + taken) & NUMBER_MASK));
    let counts: Vec<_> = (2..=10).map(|taken| landed(taken).unwrap()).collect();
    assert_eq!(counts, [0, 1, 1, 1, 1, 2, 3, 3, 3]);
    assert_eq!([landed(1), landed(11), initiator.landed(None)], [None; 3]);
}

#[test]
fn a_job_goes_whole_unless_it_is_striped_or_a_region_may_wait_for_it() {
    const MIB: usize = 1 << 20;
    let pieces = |is_revocable, is_striped: bool, longest| {
        let (mut jobs, all) = (Jobs::default(), Sge { address: 0, len: 32 * MIB, key: 0 });
        let stripe = is_striped.then(|| Stripe { local: vec![Box::new(all)], remote: vec![all] });
        let (direction, remote) = (Direction::FromPeer, vec![all]);
        let job =
            Job { ticket: 0, direction, local: vec![Box::new(all)], remote, stripe, is_revocable };
        jobs.add(job, JobLease::new(Weak::new(), 0));
        std::iter::from_fn(|| jobs.next_piece(By::OwnPair, longest)).count()
    };
    assert_eq!([1024, 8].map(|longest| pieces(false, false, longest * MIB)), [1, 4]);
    assert_eq!([pieces(true, false, 8 * MIB), pieces(false, true, 8 * MIB)], [32, 32]);
}

fn identity(incarnation: u64) -> Identity {
    Identity { address: Address::Token(0), incarnation }
}

fn broken_session() -> Session {
    let own = ["10.0.0.1:1", "10.1.0.1:1"].map(|it| it.parse().unwrap());
    let (theirs, tcp) = ("10.0.0.2:2".parse().unwrap(), "10.2.0.2:3".parse().unwrap());
    let ways = session::ways(&own, &session::offer([theirs].into_iter(), true), Some(tcp)).unwrap();
    assert_eq!(ways, [Way::Card(0, theirs), Way::Card(1, theirs), Way::Tcp(tcp)]);
    let mut session = Session::new([0].into(), &identity(1), true, ways);
    session.note_break(LaneError::new(Error::TIMEDOUT, "silence"), 0);
    session
}

/// Looks as often as it is told to, and returns when and why it gives up.
fn wait(session: &mut Session, is_calling: bool) -> (u64, Error) {
    let mut now = 0;
    loop {
        match session.judge(is_calling, PATIENCE, now) {
            Ok(delay) => now += delay.unwrap(),
            Err(fault) => return (now, fault.error),
        }
    }
}

#[test]
fn silence_is_waited_out_but_not_a_hang_up_or_a_refusal() {
    assert_eq!(wait(&mut broken_session(), true), (PATIENCE, Error::TIMEDOUT));
    let mut session = broken_session();
    session.note_hang_up();
    assert_eq!(wait(&mut session, true), (BRIEF_PATIENCE, Error::CONNRESET));
    for (is_calling, time) in [(false, 0), (true, SECOND)] {
        let mut session = broken_session();
        session.note_failed_call(0, true, 0);
        session.note_listener();
        assert_eq!([0, 1, 2].map(|route| session.due(route)), [None, Some(0), Some(0)]);
        assert_eq!(wait(&mut session, is_calling), (time, Error::CONNRESET));
    }
}

#[test]
fn only_the_other_end_may_join() {
    let session = broken_session();
    assert_eq!(
        [false, true].map(|leads| session.is_called_by(&session.name, leads)),
        [true, false]
    );
    let check = |incarnation| session.check_joiner(&identity(incarnation)).map_err(|it| it.error);
    assert_eq!([1, 2].map(check), [Ok(()), Err(Error::KEYREJECTED)]);
}

#[test]
fn choices_that_go_unanswered_end_the_lane() {
    let mut session = broken_session();
    for delivered in 0..100 {
        session.note_choice(0).unwrap();
        session.note_resumption(delivered, 0, 0);
    }
    let choose = |_: &u32| {
        session.note_break(LaneError::hang_up(false), 0);
        session.note_life();
        session.note_choice(0).is_ok()
    };
    assert_eq!((0..100).take_while(choose).count(), 32);
}

#[test]
fn our_own_absence_does_not_count() {
    let mut session = broken_session();
    session.note_hang_up();
    assert!(session.judge(true, PATIENCE, 2 * PATIENCE).is_ok());
}

#[test]
fn a_route_that_delivers_nothing_is_avoided_and_at_last_the_lane_given_up() {
    let mut session = broken_session();
    let mut resume = |delivered| {
        let goes_on = session.note_resumption(delivered, 1, 0);
        session.note_break(LaneError::hang_up(false), 0);
        goes_on.then(|| session.due(0) > session.due(2))
    };
    assert!((1..100).all(|delivered| resume(delivered) == Some(false)));
    assert_eq!([99; 3].map(&mut resume), [Some(false), Some(false), Some(true)]);
    assert!((0..100).any(|_| resume(99).is_none()));
}
