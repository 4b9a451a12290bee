//! Three engines under random work and random weather. One seed is one exact history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use parking_lot::Mutex;

use super::ledger::{Kind, LARGEST, Ledger, Message, Operation, Remote, VICTIM, contents};
use super::node::{Memory, Node, address_of};
use crate::abi::*;
use crate::error::{Error, Result};
use crate::limits::{ATOMIC_SIZE, INJECT_SIZE, IOV_LIMIT, UNMATCHED_BYTES};
use crate::link::sim::{Copies, Medium, Network, Weather};
use crate::object::atomic;
use crate::object::buffer::Buffers;
use crate::proto::request::{Queue, RecvRequest, RemoteSegment, RemoteSegments, TxRequest, Work};
use crate::proto::wire::{HEAD_SIZE, LONG_HEAD_SIZE};
use crate::stats::{Protocol, Way};

const NODES: usize = 3;
const STEPS: usize = 500;
const SEEDS: u64 = 150;

/// `None` while the node is dead.
type Nodes = [Mutex<Option<Node>>; NODES];

struct World {
    random: Rng,
    network: Arc<Network>,
    nodes: Arc<Nodes>,
    senders_help: Arc<AtomicBool>,
    ledger: Ledger,
    last_serial: usize,
}

impl World {
    /// The world after the seed's history.
    fn run(seed: u64) -> Self {
        let node_at = |address: &_| (0..NODES).find(|&node| address_of(node) == *address).unwrap();
        let remote = if seed % 3 == 2 { Medium::Rdma } else { Medium::Stream };
        let network = Network::new(move |from, to| {
            let is_local = seed >> (1 + node_at(from) + node_at(to)) & 1 != 0;
            if is_local { Medium::Local } else { remote }
        });
        let (nodes, senders_help) = (Arc::<Nodes>::default(), Arc::<AtomicBool>::default());
        let (others, helps) = (Arc::downgrade(&nodes), senders_help.clone());
        network.meanwhile.get_or_init(|| {
            Box::new(move |sender| {
                if helps.load(Relaxed)
                    && let Some(mut node) = others.upgrade().unwrap()[node_at(sender)].try_lock()
                    && let Some(node) = &mut *node
                {
                    node.engine.progress();
                }
            })
        });
        let (random, ledger) = (Rng::with_seed(seed), Ledger::default());
        let mut world = Self { random, network, nodes, senders_help, ledger, last_serial: 0 };
        (0..NODES).for_each(|node| world.start(node));
        (0..STEPS).for_each(|_| world.step(seed & 1 != 0));
        world
    }

    fn start(&mut self, node: usize) {
        let caps = self.pick(&[0, FI_SOURCE]);
        *self.nodes[node].lock() = Some(Node::start(node, NODES, caps));
    }

    /// Calls into a node that is alive.
    fn on<R>(&self, node: usize, call: impl FnOnce(&mut Node) -> R) -> Option<R> {
        self.nodes[node].lock().as_mut().map(call)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn size(&mut self) -> usize {
        let edge =
            self.pick(&[1, 32, 32, 500, 4096, 8 << 10, 12 << 10, 16 << 10, 60_000, 256 << 10]);
        let random = &mut self.random;
        if edge == 256 << 10 && random.u8(..3) == 0 {
            let head = if random.u8(..4) == 0 { LONG_HEAD_SIZE } else { HEAD_SIZE };
            return head + random.choice([0, 1, 70_000]).unwrap();
        }
        if random.bool() { edge + random.usize(..3) - 1 } else { random.usize(..=edge) }
    }

    fn pieces(&mut self) -> usize {
        self.pick(&[1, 1, 2, IOV_LIMIT])
    }

    fn serial(&mut self) -> usize {
        self.last_serial += 1;
        self.last_serial
    }

    fn add(&mut self, serial: usize, node: usize, peer: Option<usize>, kind: Kind, memory: Memory) {
        let operation = Operation { node, peer, kind, memory, is_cancelled: false };
        self.ledger.open.insert(serial, operation);
    }

    /// Forgets an operation that was not accepted, and returns whether it was.
    fn is_accepted(&mut self, serial: usize, posted: Option<Result<()>>) -> bool {
        if posted != Some(Ok(())) {
            assert!(posted.is_none_or(|refusal| refusal == Err(Error::AGAIN)), "{posted:?}");
            self.ledger.retire(serial);
        }
        posted == Some(Ok(()))
    }

    fn send(&mut self, from: usize, to: usize, len: usize) {
        let (serial, pieces) = (self.serial(), self.pieces());
        let queue = self.pick(&[Queue::Tagged, Queue::Tagged, Queue::Untagged]);
        let tag = if queue == Queue::Tagged { self.random.u64(..4) } else { 0 };
        let inject = if len <= INJECT_SIZE { FI_INJECT } else { 0 };
        let flags = self.pick(&[0, 0, 0, inject, FI_TRANSMIT_COMPLETE, FI_MATCH_COMPLETE])
            | self.pick(&[0, FI_REMOTE_CQ_DATA, FI_MORE])
            | if self.random.u8(..40) == 0 { FI_FENCE } else { 0 };
        let request =
            TxRequest { ctx: 0, to: to as u64, context: serial, flags, data: serial as u64 };
        let mut memory = Memory(contents(serial, len).into());
        let posted = self.on(from, |node| node.send(request, (queue, tag), &mut memory, pieces));
        if flags & FI_INJECT != 0 {
            self.ledger.take_back(std::mem::take(&mut memory));
        }
        self.add(serial, from, Some(to), Kind::Send, memory);
        if self.is_accepted(serial, posted) {
            let (completes_on_match, sent, taken_by) = (flags & FI_MATCH_COMPLETE != 0, None, None);
            let message = Message { from, to, queue, tag, len, completes_on_match, sent, taken_by };
            self.ledger.messages.insert(serial, message);
        }
    }

    fn anything(&mut self, queue: Queue) -> RecvRequest {
        let context = self.serial();
        RecvRequest { ctx: 0, queue, from: FI_ADDR_UNSPEC, tag: 0, ignore: !0, context, flags: 0 }
    }

    fn something(&mut self) -> RecvRequest {
        let from = self.pick(&[FI_ADDR_UNSPEC, FI_ADDR_UNSPEC, 0, 1, 2]);
        if self.random.u8(..3) == 0 {
            return RecvRequest { from, ..self.anything(Queue::Untagged) };
        }
        let (tag, ignore) = (self.random.u64(..4), self.pick(&[0, 0, 1, 3]));
        RecvRequest { from, tag, ignore, ..self.anything(Queue::Tagged) }
    }

    fn receive(&mut self, node: usize, wanted: RecvRequest, len: usize) {
        let pieces = if wanted.flags & FI_MULTI_RECV == 0 { self.pieces() } else { 1 };
        let mut memory = Memory(vec![0; len]);
        if self.on(node, |node| node.receive(wanted, &mut memory, pieces)).is_some() {
            let peer = (wanted.from != FI_ADDR_UNSPEC).then_some(wanted.from as usize);
            self.add(wanted.context, node, peer, Kind::Receive { wanted, claimed: None }, memory);
        }
    }

    fn peek(&mut self, node: usize) {
        let wanted =
            RecvRequest { flags: self.pick(&[0, FI_CLAIM, FI_DISCARD]), ..self.something() };
        if self.on(node, |node| node.engine.peek(&wanted).unwrap()).is_some() {
            self.add(wanted.context, node, None, Kind::Peek(wanted), Memory::default());
        }
    }

    fn receive_claimed(&mut self) {
        let Some((node, wanted, message)) = self.ledger.claims.pop() else { return };
        let mut memory = Memory(vec![0; self.ledger.messages[&message].len]);
        self.on(node, |node| node.engine.receive_claimed(&wanted, memory.lend(2)).unwrap());
        let kind = Kind::Receive { wanted, claimed: Some(message) };
        self.add(wanted.context, node, None, kind, memory);
    }

    /// A write, a read or an exclusive-or, on a region of its own.
    fn one_sided(&mut self, from: usize, to: usize) {
        let (serial, choice) = (self.serial(), self.random.u8(..3));
        let len = if choice == 2 { self.size().min(ATOMIC_SIZE) } else { self.size() };
        let (theirs, ours) = (contents(serial, len), contents(serial + 1, len));
        let refusal = [Error::NOKEY, Error::ACCES].get(self.random.usize(..20)).copied();
        let (mut target, mut memory) = (Memory(theirs.into()), Memory(ours.into()));
        let (lent, key) = (target.lend(self.pieces()), serial as u64);
        let rights = FI_REMOTE_READ | FI_REMOTE_WRITE;
        let region = self.on(to, |node| node.register(key, lent, rights)).zip(Some(target));

        let (mut remote, mut split) = (RemoteSegments::default(), 0);
        if self.random.bool() {
            split = self.random.usize(..=len);
            remote.push(RemoteSegment { address: 0, len: split, key }).unwrap();
        }
        let address = split as u64 + u64::from(refusal == Some(Error::ACCES));
        let key = if refusal == Some(Error::NOKEY) { !key } else { key };
        remote.push(RemoteSegment { address, len: len - split, key }).unwrap();
        let local = memory.lend(self.pieces());
        let (work, region_after, local_after) = match choice {
            0 => (Work::Write { data: local.into(), remote }, ours.into(), ours),
            1 => (Work::Read { into: local, remote }, theirs.into(), theirs),
            _ => {
                let operation =
                    atomic::Operation::new(atomic::Kind::Fetch, FI_UINT8, FI_BXOR).unwrap();
                let (operand, compare, result) = (local.clone().into(), Buffers::default(), local);
                let after = theirs.iter().zip(ours).map(|(old, operand)| old ^ operand).collect();
                (Work::Atomic { operation, operand, compare, result, remote }, after, theirs)
            }
        };
        let request = TxRequest { ctx: 0, to: to as u64, context: serial, flags: 0, data: 0 };
        let posted = self.on(from, |node| node.access(request, work, &mut memory));
        let remote = Remote { region, region_after, local_after: local_after.into(), refusal };
        self.add(serial, from, Some(to), Kind::OneSided(remote), memory);
        self.is_accepted(serial, posted);
    }

    fn cancel(&mut self, serial: usize) {
        let Some(operation) = self.ledger.open.get_mut(&serial) else { return };
        operation.is_cancelled = true;
        let node = operation.node;
        self.on(node, |node| node.engine.cancel(serial));
    }

    fn change_weather(&mut self) {
        let weather = Weather {
            read_size: self.pick(&[1, 27, 300, 5000, 70_000, 70_000, 1 << 20, 1 << 20]),
            piece_size: self.pick(&[700, 8 << 10, 1 << 20]),
            capacity: self.pick(&[0, 1, 20_000, 1 << 20, 1 << 20]),
            reads_in_place: self.random.bool(),
            copies: self.pick(&[Copies::Made, Copies::Made, Copies::Refused]),
            registrations: self.pick(&[0, 2, usize::MAX, usize::MAX]),
            interrupts_jobs: self.random.u8(..6) == 0,
        };
        self.network.set_weather(weather);
        self.senders_help.store(self.random.u8(..4) != 0, Relaxed);
    }

    fn make_trouble(&mut self) {
        self.ledger.has_had_trouble = true;
        if self.on(VICTIM, |_| ()).is_none() {
            return self.start(VICTIM);
        }
        if self.random.bool() {
            return self.network.disconnect(&address_of(VICTIM), |len| self.random.usize(..=len));
        }
        self.network.kill(self.nodes[VICTIM].lock().take(), self.random.bool());
        self.ledger.claims.retain(|claim| claim.0 != VICTIM);
        let own = self.ledger.open.iter().filter(|(_, operation)| operation.node == VICTIM);
        for serial in own.map(|(&serial, _)| serial).collect::<Vec<_>>() {
            self.ledger.retire(serial);
        }
    }

    fn step(&mut self, is_stormy: bool) {
        let (node, peer, len) =
            (self.random.usize(..NODES), self.random.usize(..NODES), self.size());
        let recent = self.last_serial.saturating_sub(self.random.usize(..12));
        match self.random.u16(..1000) {
            0..170 => self.send(node, peer, len),
            170..320 => {
                let (wanted, len) = (self.something(), len.max(self.size()).max(self.size()));
                self.receive(node, wanted, len);
            }
            320..335 => {
                let wanted = RecvRequest { flags: FI_MULTI_RECV, ..self.something() };
                self.receive(node, wanted, LARGEST.min(4 * len));
            }
            335..375 => self.peek(node),
            375..385 => self.receive_claimed(),
            385..465 => self.one_sided(node, peer),
            465..490 => self.cancel(recent),
            490..520 => self.ledger.close_region(recent),
            520..580 => self.change_weather(),
            580..595 if is_stormy => self.make_trouble(),
            // More than the receiver has credit for.
            595 => (0..UNMATCHED_BYTES / 200_000 + 2).for_each(|_| self.send(node, peer, 200_000)),
            // Each read of the clock takes so long that the second look finds its targets absent.
            596..640 => (0..2).for_each(|_| {
                self.on(node, |node| node.engine.look_for_absent_targets());
            }),
            _ => drop(self.on(node, |node| node.engine.progress())),
        }
        self.read_queues();
    }

    fn read_queues(&mut self) {
        for node in 0..NODES {
            while let Some((entry, error)) = self.on(node, |node| node.next_entry()).flatten() {
                self.ledger.judge(node, entry, error);
            }
        }
    }

    fn run_until_still(&mut self) {
        let moves = |own: &Self, node| own.on(node, |node| node.engine.progress()) == Some(true);
        let mut still_rounds = 0;
        while still_rounds < 2 {
            let has_moved = (0..NODES).filter(|&node| moves(self, node)).count() > 0;
            still_rounds = if has_moved { 0 } else { still_rounds + 1 };
            self.read_queues();
        }
    }

    /// Takes every message, and cancels the receives that are left.
    fn wind_down(&mut self) {
        self.network.set_weather(Weather::FAIR);
        if self.ledger.has_had_trouble {
            // As keepalive would find a host that has vanished.
            self.network.disconnect(&address_of(VICTIM), |len| len);
        }
        while !self.ledger.claims.is_empty() {
            self.receive_claimed();
        }
        let mut is_taking = true;
        while std::mem::take(&mut is_taking) {
            self.run_until_still();
            for node in 0..NODES {
                let waiting: Option<Vec<_>> = self.on(node, |node| {
                    let messages = node.engine.core.rx.unexpected_msgs();
                    messages.map(|(_, it)| (it.envelope.place().queue, it.envelope.len)).collect()
                });
                for (queue, len) in waiting.unwrap_or_default() {
                    let wanted = self.anything(queue);
                    self.receive(node, wanted, len);
                    is_taking = true;
                }
            }
            assert!(self.last_serial < 100 * STEPS, "a message cannot be received");
        }
        let receives =
            self.ledger.open.iter().filter(|(_, it)| matches!(it.kind, Kind::Receive { .. }));
        for serial in receives.map(|(&serial, _)| serial).collect::<Vec<_>>() {
            self.cancel(serial);
        }
        self.run_until_still();
    }
}

#[test]
fn a_seed_is_one_exact_history() {
    for seed in 0..6 {
        // Time is simulated only while the world lasts.
        let outcome = |world: World| (world.ledger.ends.clone(), crate::sys::clock::now());
        assert_eq!(outcome(World::run(seed)), outcome(World::run(seed)));
    }
}

/// `WEFT_SIMULATION_SEEDS=FIRST..END` runs other histories.
#[test]
fn every_operation_ends_once_with_the_right_bytes_or_a_justified_error() {
    let chosen = std::env::var("WEFT_SIMULATION_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("seeds are FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let mut seen = BTreeMap::<String, u64>::new();
    for seed in chosen.clone().unwrap_or(0..SEEDS) {
        println!("seed {seed}");
        let mut world = World::run(seed);
        world.wind_down();
        world.ledger.audit();
        let mut count = |what: &str, times| *seen.entry(what.into()).or_default() += times;
        for node in 0..NODES {
            world.on(node, |node| {
                node.assert_empty();
                let stats = &node.engine.core.stats;
                for link in node.engine.core.totals().iter() {
                    count("streamed", link.counts.get(Protocol::EagerMulti, Way::Sent).operations);
                    for (protocol, name) in Protocol::ALL {
                        count(name, link.counts.get(protocol, Way::Received).operations);
                    }
                }
                count("copied", stats.copied_directly);
                count("shared", stats.copies_split);
                count("pulled", stats.pulled);
                count("reconnected", stats.reconnects);
            });
        }
        assert_eq!(world.network.registrations(), 0, "memory is still registered");
        world.ledger.ends.iter().for_each(|(end, &times)| count(end, times as u64));
    }
    println!("{seen:#?}");
    // A simulation that never gets to a path would pass whatever that path did.
    let paths = ["streamed", "copied", "shared", "pulled", "reconnected", "peek None"];
    let protocols = [Protocol::RndvRead, Protocol::RmaRdma, Protocol::RmaCma].map(Protocol::name);
    let expect = |path: &str| {
        assert!(chosen.is_some() || seen.get(path) > Some(&0), "no history has {path}");
    };
    paths.into_iter().chain(protocols).for_each(expect);
    for (name, errors) in [
        ("send", &[Error::CANCELED, Error::CONNRESET, Error::CONNREFUSED][..]),
        ("receive", &[Error::TRUNC, Error::CONNRESET]),
        ("one-sided", &[Error::NOKEY, Error::ACCES, Error::CONNRESET]),
    ] {
        errors.iter().for_each(|error| expect(&format!("{name} {:?}", Some(error))));
    }
}
