//! Single histories that random ones seldom or never reach.

use std::sync::Arc;

use super::node::{Memory, Node, address_of, bare_peer};
use crate::abi::{FI_ADDR_UNSPEC, FI_MULTI_RECV, FI_REMOTE_READ};
use crate::limits::{COMPLETION_BACKLOG, ONE_SIDED_IN_FLIGHT, ORDERED_READ_SIZE};
use crate::link::api::{Alarm, Header, Sink};
use crate::link::framing;
use crate::link::sim::{Medium, Network, Weather};
use crate::proto::request::{Queue, RecvRequest, RemoteSegment, TxRequest};

const TO_NODE_0: TxRequest = TxRequest { ctx: 0, to: 0, context: 1, flags: 0, data: 0 };

fn untagged(from: u64, flags: u64) -> RecvRequest {
    RecvRequest { ctx: 0, queue: Queue::Untagged, from, tag: 0, ignore: 0, context: 2, flags }
}

fn two_nodes() -> (Arc<Network>, [Node; 2]) {
    let network = Network::new(|_, _| Medium::Stream);
    let nodes = [0, 1].map(|own| Node::start(own, 2, 0));
    (network, nodes)
}

#[test]
fn a_peer_with_no_route_can_be_dialled_while_others_are_swept() {
    let (_network, [mut node, _other]) = two_nodes();
    for idle in 2..200 {
        node.engine.core.peers.at(&address_of(idle));
    }
    let peer = node.engine.core.peers.at(&address_of(1));
    bare_peer(2).call(&address_of(0)).unwrap();
    let conn = node.engine.connect_to(peer).ok().unwrap();
    assert_eq!(*node.engine.core.address_of(conn), address_of(1));
}

#[test]
fn a_peer_whose_bytes_are_landing_in_place_is_not_silent() {
    let (network, [mut receiver, mut sender]) = two_nodes();
    let [mut sent, mut received] = [1, 0].map(|byte| Memory(vec![byte; 100_000]));
    receiver.receive(untagged(1, 0), &mut received, 1);
    sender.send(TO_NODE_0, (Queue::Untagged, 0), &mut sent, 1).unwrap();
    network.set_weather(Weather { read_size: 1000, ..Weather::FAIR });
    for _ in 0..20 {
        receiver.engine.progress();
        receiver.engine.core.alarm(Alarm::Silence);
        assert!(!receiver.engine.core.cm.is_aborting());
    }
}

/// Empty messages never use up a multi-receive buffer.
#[test]
fn a_sender_cannot_grow_a_full_queue_through_a_multi_receive_buffer() {
    let (_network, [mut receiver, mut sender]) = two_nodes();
    let mut memory = Memory(vec![0; 1000]);
    receiver.receive(untagged(FI_ADDR_UNSPEC, FI_MULTI_RECV), &mut memory, 1);
    let ctx = receiver.engine.core.rx.completer(0);
    (0..COMPLETION_BACKLOG).for_each(|_| ctx.report(Default::default()));
    let unexpected_msgs = [(); 2].map(|()| {
        sender.send(TO_NODE_0, (Queue::Untagged, 0), &mut Memory::default(), 1).unwrap();
        receiver.engine.progress()
    });
    assert_eq!(unexpected_msgs, [true, false]);
}

#[test]
fn a_peer_that_reads_and_takes_no_answers_is_dropped_soon_after_its_limit() {
    const READ: u8 = 10;
    let (network, [mut target, _]) = two_nodes();
    let mut memory = Memory(vec![0; ORDERED_READ_SIZE]);
    let region = target.register(0, memory.lend(1), FI_REMOTE_READ);
    network.set_weather(Weather { capacity: 0, ..Weather::FAIR });
    let mut reader = bare_peer(2);
    let lane = reader.call(&address_of(0)).unwrap();
    let segment = RemoteSegment { address: 0, len: ORDERED_READ_SIZE, key: 0 }.encode();
    let prefix =
        framing::encode(&Header { kind: READ, tag: 1, ..Header::default() }, segment.len());
    let is_connected = [ONE_SIDED_IN_FLIGHT; 2].map(|reads| {
        reader.send_raw(lane, &[&prefix[..], &segment].concat().repeat(reads));
        target.engine.progress();
        target.engine.core.conns.len() == 1
    });
    assert_eq!(is_connected, [true, false]);
    region.close();
}

#[test]
fn a_peer_has_one_line_that_keeps_the_bytes_of_an_ended_connection() {
    let (_network, [mut node, mut peer]) = two_nodes();
    let mut sent = Memory(vec![0; 8]);
    peer.send(TO_NODE_0, (Queue::Untagged, 0), &mut sent, 1).unwrap();
    let mut second = bare_peer(1);
    second.call(&address_of(0)).unwrap();
    let mut look = || {
        while node.engine.progress() {}
        let mut text = String::new();
        node.engine.core.inspect(&mut text).unwrap();
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with("peers")).collect();
        assert!(matches!(lines[..], [only] if only.contains("received_bytes=8\t")), "{text}");
        node.engine.core.conns.len()
    };
    assert_eq!(look(), 2);
    drop(peer);
    assert_eq!(look(), 1);
}
