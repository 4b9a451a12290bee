//! What a peer that is still running does to an endpoint that has given it up, or has just met it.

use super::layout::{CHUNK_SIZE, CHUNKS};
use super::*;
use crate::address::Address;
use crate::error::Error;
use crate::link::api::{Header, Source};
use crate::link::contract::Link;
use crate::link::recorder::Recorder;
use crate::sys::random;
use crate::sys::span::Local;

struct Filled(u8);

impl Source for Filled {
    fn read_at(&self, _offset: usize, to: &mut [u8]) -> Result<()> {
        to.fill(self.0);
        Ok(())
    }

    fn host_iovecs(&self, _offset: usize, _len: usize) -> Option<Local<'_>> {
        None
    }
}

/// An endpoint and two peers, which are its lanes 0 and 1.
fn star() -> (Shm, [Shm; 2]) {
    let [mut centre, first, second] = [(); 3].map(|()| {
        let address = Address::Token(u64::from_ne_bytes(random::bytes().unwrap()));
        let watchlist = Watchlist::long().unwrap();
        Shm::new(&Identity { address, incarnation: 1 }, &LinkChoice::default(), &watchlist).unwrap()
    });
    let peers = [first, second].map(|mut peer| {
        peer.attempt(&centre.identity.address, 0).unwrap();
        centre.accept(&mut Recorder::default());
        peer
    });
    (centre, peers)
}

fn give_up(centre: &mut Shm, index: usize) {
    centre.abort(index, LaneError::new(Error::TIMEDOUT, "silent"), &mut Recorder::default());
}

/// Offers a long stream, whose bytes tell the lanes apart, and returns how much is taken.
fn stream(centre: &mut Shm, index: usize) -> usize {
    let header = Header { kind: Header::DATA, ..Header::default() };
    centre.write_stream(index, &header, &Filled(index as u8 + 1), 0, 1 << 20).unwrap()
}

#[test]
fn it_never_reads_bytes_that_were_meant_for_another() {
    let (mut centre, [mut slow, mut other]) = star();
    assert_eq!(stream(&mut centre, 0), CHUNK_SIZE);
    give_up(&mut centre, 0);
    // More than once round the pool.
    for _ in 0..2 * CHUNKS {
        assert_eq!(stream(&mut centre, 1), CHUNK_SIZE);
        other.serve_socket(0, &mut Recorder::default());
    }
    assert_eq!(centre.pool.abandoned(), 1);

    let mut received = Recorder::default();
    slow.serve_socket(0, &mut received);
    assert!(received.0 == [1; CHUNK_SIZE] && slow.lanes.is_empty());
    centre.tick(false, &mut Recorder::default());
    assert_eq!(centre.pool.abandoned(), 0, "the chunk has come back");
}

#[test]
fn it_leaves_half_of_the_pool_to_the_others() {
    let (mut centre, _peers) = star();
    let chunks_taken =
        |index| (0..CHUNKS).filter(|_| stream(&mut centre, index) == CHUNK_SIZE).count();
    assert_eq!([0, 1].map(chunks_taken), [CHUNKS / 2, CHUNKS / 4]);
}

#[test]
fn it_does_not_use_up_the_wake_up_of_another() {
    let (mut centre, mut peers) = star();
    assert!(centre.arm());
    give_up(&mut centre, 0);
    for peer in &mut peers {
        assert!(centre.watchlist.ready().is_empty());
        assert!(peer.lane(0).send_inline(&Header::default(), &[]));
    }
    assert!(!centre.watchlist.ready().is_empty());
}

#[test]
fn a_caller_whose_send_reads_the_answer_says_that_it_has_the_memory() {
    let (mut centre, [mut peer, _]) = star();
    centre.lane(0).has_passed_memory = false;
    // A sleeper has to be woken, for which a sender looks for its answer.
    assert!(centre.arm() && !centre.lane(0).peer_has_memory());
    assert!(peer.lane(0).send_inline(&Header::default(), &[]));
    assert!(centre.lane(0).peer_has_memory());
}
