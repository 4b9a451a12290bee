//! An engine with the objects that a program would bind to it, and the memory that it is lent.

use std::sync::Arc;
use std::time::Duration;

use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::sim::Sim;
use crate::link::{LinkChoice, LinkSet};
use crate::object::Held;
use crate::object::av::AddressVector;
use crate::object::buffer::{Buffers, BuffersMut, Contiguous, ContiguousMut};
use crate::object::cq::{Completion, CompletionQueue};
use crate::object::domain::{Domain, DomainSettings};
use crate::object::fabric::Fabric;
use crate::object::progress::Side;
use crate::object::region::{Region, Registration};
use crate::object::wait::WaitKind;
use crate::proto::engine::{Engine, Settings};
use crate::proto::request::{Access, Parts, Queue, RecvRequest, TxRequest, Work};
use crate::provider::Provider;

/// Node `n` has this address, and is `n` in every address vector.
pub fn address_of(node: usize) -> Address {
    Address::Token(node as u64)
}

/// A peer with no engine, for saying what an engine would not.
pub fn bare_peer(node: usize) -> Sim {
    Sim::listen(address_of(node)).expect("this thread has a network")
}

/// Bytes to lend. Whoever lends them keeps this value until the operation has ended.
#[derive(Default)]
pub struct Memory(pub Vec<u8>);

impl Memory {
    /// In up to `pieces` segments.
    pub fn lend(&mut self, pieces: usize) -> BuffersMut {
        let (start, len) = (self.0.as_mut_ptr(), self.0.len());
        let edge = |piece: usize| len * piece / pieces;
        let segment = |piece| libc::iovec {
            iov_base: start.wrapping_add(edge(piece)).cast(),
            iov_len: edge(piece + 1) - edge(piece),
        };
        let segments: Vec<_> = (0..pieces).map(segment).collect();
        // SAFETY: the rule of this type.
        unsafe { Buffers::from_iovecs(&segments).unwrap().into_mut() }
    }

    /// To read, and to write.
    fn lend_whole(&mut self) -> (Contiguous<'_>, ContiguousMut<'static>) {
        // SAFETY: the rule of this type.
        unsafe {
            let whole = Contiguous::new(self.0.as_mut_ptr().cast(), self.0.len()).unwrap();
            (whole, whole.into_mut())
        }
    }
}

pub fn new_domain() -> Arc<Domain> {
    let fabric = Arc::new(Fabric::new(Provider::Hybrid, crate::abi::API_VERSION));
    Arc::new(Domain::new(&fabric, DomainSettings::default()))
}

pub struct Node {
    pub engine: Box<Engine>,
    queue: Arc<CompletionQueue>,
    domain: Arc<Domain>,
}

impl Node {
    /// On this thread's `Network`.
    pub fn start(own: usize, nodes: usize, caps: u64) -> Self {
        Self::start_in(new_domain(), own, nodes, caps)
    }

    pub fn start_in(domain: Arc<Domain>, own: usize, nodes: usize, caps: u64) -> Self {
        let vector = Arc::new(AddressVector::open(&domain, None, 0, 0).unwrap());
        for node in 0..nodes {
            assert_eq!(vector.insert(address_of(node), None), Ok(node as u64));
        }
        let queue = CompletionQueue::open(&domain, 0, WaitKind::None, false).unwrap();
        let settings = Settings {
            caps,
            order: u64::MAX,
            has_rx_cq_data: false,
            tx_contexts: 1,
            rx_contexts: 1,
            sharding: Default::default(),
            peer_timeout: None,
            connect_timeout: Duration::ZERO,
            unexpected_limit: usize::MAX,
            orphan_limit: usize::MAX,
        };
        let directory = Some(domain.regions().directory().clone());
        let choice = LinkChoice { directory, ..LinkChoice::default() };
        let links = LinkSet::open(&address_of(own), choice).unwrap();
        let mut engine = Engine::new(Held::new(&domain), settings, links);
        let core = &mut engine.core;
        core.set_vector(Some(Held::new(&vector)));
        for side in [Side::Transmit(0), Side::Receive(0)] {
            core.completer(side).bind_queue(Some(Held::new(&queue)), false);
        }
        Self { engine, queue, domain }
    }

    pub fn register(&self, key: u64, memory: BuffersMut, rights: u64) -> Arc<Region> {
        let registration =
            Registration { memory, device: None, rights, requested_key: key, parent: None };
        Region::open(&self.domain, registration).unwrap()
    }

    /// Tries the short path first, as the C calls do for one segment.
    pub fn send(
        &mut self,
        request: TxRequest,
        (queue, tag): (Queue, u64),
        memory: &mut Memory,
        pieces: usize,
    ) -> Result<()> {
        if pieces == 1 && self.engine.try_send(request, queue, tag, &memory.0) {
            return Ok(());
        }
        self.engine
            .transmit(&request, Work::Message { queue, tag, data: memory.lend(pieces).into() })
    }

    /// As `send`, for a write, a read or a fetching atomic on `memory`.
    pub fn access(&mut self, request: TxRequest, work: Work, memory: &mut Memory) -> Result<()> {
        let ((whole, result), none) = (memory.lend_whole(), Parts::default());
        let (access, remote, parts) = match &work {
            Work::Write { remote, .. } => (Access::Write, remote, Parts { source: whole, ..none }),
            Work::Read { remote, .. } => (Access::Read, remote, Parts { result, ..none }),
            Work::Atomic { operation, remote, .. } => {
                let source = if operation.has_operand() { whole } else { none.source };
                (Access::Atomic(*operation), remote, Parts { source, result, ..none })
            }
            Work::Message { .. } => unreachable!("a message is no access"),
        };
        match *remote.as_slice() {
            [only] if self.engine.try_access(request, access, only, parts) => Ok(()),
            _ => self.engine.transmit(&request, work),
        }
    }

    pub fn receive(&mut self, wanted: RecvRequest, memory: &mut Memory, pieces: usize) {
        if pieces > 1 || !self.engine.try_receive(wanted, memory.lend_whole().1) {
            self.engine.receive(&wanted, memory.lend(pieces)).unwrap();
        }
    }

    pub fn next_entry(&self) -> Option<(Completion, Option<Error>)> {
        let mut entry = None;
        if self.queue.read(1, |_, completion: &_, _| entry = Some((*completion, None))).is_err() {
            entry = self.queue.read_failure().map(|it| (it.completion, Some(it.error)));
        }
        entry
    }

    /// For when every operation has ended and every message has been taken.
    pub fn assert_empty(&self) {
        let core = &self.engine.core;
        assert!(core.tx.is_unused(), "a transmit operation is left");
        assert!(core.rx.is_unused(), "a receive, a message or its memory is left");
        assert!(core.rndv.is_unused(), "a rendezvous is left");
        assert!(!core.cm.is_aborting() && core.conns.scheduled().is_empty());
        assert!(core.conns.iter().all(|(_, it)| it.tx.is_unused() && !it.rx.expects_bytes()));
    }
}
