//! The fuzz target for frames: a peer that says anything, to an engine that has work under way.

use std::sync::{Arc, LazyLock};

use hashbrown::HashMap;

use super::node::{Memory, Node, address_of, bare_peer, new_domain};
use crate::abi::*;
use crate::link::api::{Alarm, Header, Sink};
use crate::link::framing;
use crate::link::sim::{Copies, Medium, Network, Weather};
use crate::object::atomic::{Kind, Operation};
use crate::object::buffer::Buffers;
use crate::object::domain::Domain;
use crate::proto::request::{Queue, RecvRequest, RemoteSegment, RemoteSegments, TxRequest, Work};

const SIZES: [usize; 8] = [32, 100, 4096, 4097, 8192, 8193, 16 << 10, 20_000];
const HUGE: [u64; 8] =
    [1 << 20, (1 << 20) + 1, u32::MAX as u64, 1 << 32, (1 << 63) - 1, 1 << 63, !7, !0];

/// Opening one reads settings, which takes longer than most inputs do.
static DOMAIN: LazyLock<Arc<Domain>> = LazyLock::new(new_domain);

/// The input, followed by zeros.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// One byte stands for a small number, or for one at which the engine behaves differently.
    fn number(&mut self) -> u64 {
        match usize::from(self.byte()) {
            small @ 0..128 => small as u64,
            size @ 128..224 => SIZES[size % 8] as u64,
            huge => HUGE[huge % 8],
        }
    }

    fn size(&mut self) -> usize {
        self.number().min(20_000) as usize
    }

    fn frame(&mut self) -> Vec<u8> {
        let (kind, flags, shape) = (self.byte() % 21, self.byte(), self.byte());
        // The top bit of an id marks a small access.
        let id = u32::from(shape >> 4 & 3) | u32::from(shape >> 7) << 31;
        let context = u16::from(shape == 255);
        let mut header =
            Header { kind, flags, context, id, tag: self.number(), data: self.number() };
        if shape & 64 != 0 {
            header.tag |= u64::from(u16::from_le_bytes([self.byte(), self.byte()])) << 32;
        }
        let mut payload: Vec<u8> =
            (0..shape & 15).flat_map(|_| self.number().to_le_bytes()).collect();
        payload.resize(payload.len() + self.size(), flags);
        [&framing::encode(&header, payload.len())[..], &payload].concat()
    }
}

struct Program {
    node: Node,
    /// Freed as each operation ends, so that the sanitizer sees any later use. The flag marks a
    /// multi-receive buffer.
    lent: HashMap<usize, (Memory, bool)>,
    last_context: usize,
}

impl Program {
    fn anything(&mut self, queue: Queue, flags: u64) -> RecvRequest {
        self.last_context += 1;
        let context = self.last_context;
        RecvRequest { ctx: 0, queue, from: FI_ADDR_UNSPEC, tag: 0, ignore: !0, context, flags }
    }

    fn post(&mut self, script: &mut Script) {
        let (choice, len) = (script.byte(), script.size());
        let queue = if choice & 8 == 0 { Queue::Untagged } else { Queue::Tagged };
        let (wanted, pieces) = (self.anything(queue, 0), usize::from(choice >> 4 & 1) + 1);
        let (context, node, mut memory) = (wanted.context, &mut self.node, Memory(vec![0; len]));
        let flags =
            [0, FI_TRANSMIT_COMPLETE, FI_MATCH_COMPLETE, FI_FENCE][usize::from(choice >> 6)];
        let request = TxRequest { ctx: 0, to: 1, context, flags, data: 0 };
        let (local, mut remote) = (memory.lend(pieces), RemoteSegments::default());
        remote.push(RemoteSegment { address: 0, len, key: 0 }).unwrap();
        let posted = match choice & 7 {
            0 => node.send(request, (queue, 0), &mut memory, pieces),
            1 => node.access(request, Work::Write { data: local.into(), remote }, &mut memory),
            2 => node.access(request, Work::Read { into: local, remote }, &mut memory),
            3 => {
                let operation = Operation::new(Kind::Fetch, FI_UINT8, FI_ATOMIC_READ).unwrap();
                let (operand, compare) = (Buffers::default(), Buffers::default());
                let work = Work::Atomic { operation, operand, compare, result: local, remote };
                node.access(request, work, &mut memory)
            }
            4 => {
                node.engine.receive(&RecvRequest { flags: FI_MULTI_RECV, ..wanted }, memory.lend(1))
            }
            5 => {
                let flags = if choice & 32 == 0 { FI_CLAIM } else { FI_DISCARD };
                node.engine.peek(&RecvRequest { flags, ..wanted })
            }
            _ => {
                let from = if choice & 32 == 0 { FI_ADDR_UNSPEC } else { 1 };
                node.receive(RecvRequest { from, ..wanted }, &mut memory, pieces);
                Ok(())
            }
        };
        if posted.is_ok() {
            self.lent.insert(context, (memory, choice & 7 == 4));
        }
    }

    fn receive_claimed(&mut self, len: usize) -> bool {
        let Some(context) = self.node.engine.core.rx.first_claim() else { return false };
        let (wanted, mut memory) = (self.anything(Queue::Tagged, 0), Memory(vec![0; len]));
        let wanted = RecvRequest { context, ..wanted };
        self.node.engine.receive_claimed(&wanted, memory.lend(1)).unwrap();
        self.lent.insert(context, (memory, false));
        true
    }

    fn read_queue(&mut self) {
        while let Some((entry, _)) = self.node.next_entry() {
            // A peer's write with data has an entry with no context.
            if entry.context != 0 {
                let (_, is_multi) = self.lent.get(&entry.context).expect("it ends only once");
                if !is_multi || entry.flags & FI_MULTI_RECV != 0 {
                    self.lent.remove(&entry.context);
                }
            }
        }
    }

    /// Once the peer has gone, nothing but receives is left, and they can be cancelled.
    fn wind_down(&mut self) {
        while self.node.engine.progress() {}
        self.read_queue();
        while self.receive_claimed(0) {}
        for context in self.lent.keys().copied().collect::<Vec<_>>() {
            self.node.engine.cancel(context);
        }
        let core = &mut self.node.engine.core;
        for key in core.rx.unexpected_msgs().map(|(key, _)| key).collect::<Vec<_>>() {
            core.deliver(key, None);
        }
        self.read_queue();
        assert!(self.lent.is_empty(), "an operation never ended");
        self.node.assert_empty();
    }
}

pub fn frames(bytes: &[u8]) {
    let mut script = Script(bytes);
    let mode = script.byte();
    let network = Network::new(move |_, _| match mode & 9 {
        0 => Medium::Stream,
        8 => Medium::Rdma,
        _ => Medium::Local,
    });
    let fair = Weather { copies: Copies::Pretended, ..Weather::FAIR };
    network.set_weather(fair);
    let caps = if mode & 2 == 0 { 0 } else { FI_SOURCE | FI_RMA_EVENT };
    let mut node = Node::start_in(DOMAIN.clone(), 0, 2, caps);
    if mode & 4 != 0 {
        node.engine.core.settings.unexpected_limit = 10_000;
    }
    let mut regions = [FI_REMOTE_READ | FI_REMOTE_WRITE, FI_REMOTE_READ].map(|rights| {
        let (key, mut memory) = (u64::from(rights == FI_REMOTE_READ), Memory(vec![0; 9000]));
        Some((node.register(key, memory.lend(key as usize + 1), rights), memory))
    });
    let mut program = Program { node, lent: HashMap::new(), last_context: 0 };
    let mut peer = bare_peer(1);
    let mut lane = peer.call(&address_of(0)).unwrap();
    while !script.0.is_empty() {
        let action = script.byte();
        match action % 16 {
            0..7 => peer.send_raw(lane, &script.frame()),
            7 => {
                let len = usize::from(script.byte()).min(script.0.len());
                peer.send_raw(lane, script.0.split_off(..len).unwrap());
            }
            8..12 => program.post(&mut script),
            12 => network.set_weather(Weather {
                read_size: script.size() + 1,
                capacity: if action & 16 == 0 { fair.capacity } else { 0 },
                reads_in_place: action & 32 == 0,
                copies: if action & 64 == 0 { Copies::Pretended } else { Copies::Refused },
                registrations: if action & 128 == 0 { usize::MAX } else { 1 },
                ..fair
            }),
            13 if action & 16 == 0 => program.node.engine.cancel(script.size()),
            13 => drop(program.receive_claimed(script.size())),
            14 if action & 16 == 0 => program.node.engine.core.alarm(Alarm::Silence),
            14 => drop(regions[0].take().inspect(|(region, _)| region.close())),
            _ => {
                if action & 16 != 0 {
                    network.kill(peer, action & 32 != 0);
                    peer = bare_peer(1);
                }
                lane = peer.call(&address_of(0)).unwrap();
            }
        }
        program.node.engine.progress();
        program.read_queue();
    }
    network.set_weather(fair);
    network.disconnect(&address_of(0), |len| len);
    drop(peer);
    program.wind_down();
    regions.into_iter().flatten().for_each(|(region, _)| region.close());
}
