//! Groups, and their collective operations, which travel on the endpoint's internal queue.
//!
//! A group has one tag and runs one operation at a time, so its messages match by order alone.

mod address_set;
mod rewrite;
mod run;
mod schedule;
mod workspace;

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use sha2::{Digest, Sha256};
use slab::Slab;

pub use self::address_set::AddressSet;
use self::run::{Flight, Run};
pub use self::schedule::Pattern;
use self::schedule::{Buffer, Shape};
use self::workspace::Workspace;
use super::engine::Engine;
use super::request::TxRequest;
use crate::abi::{FI_INJECT, FI_JOIN_COMPLETE};
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::limits::{INJECT_SIZE, MAX_MESSAGE_SIZE, QUEUE_SIZE};
use crate::object::Held;
use crate::object::atomic::{Datatype, Operator};
use crate::object::av::AddressVector;
use crate::object::buffer::{Buffers, BuffersMut};
use crate::object::event_queue::{Event, EventQueue, Subject};
use crate::sys::random;

/// Above every index of an address vector, so that a group cannot be taken for a peer.
const FIRST_GROUP_ADDRESS: u64 = 1 << 32;

pub struct Membership {
    /// By rank.
    addresses: Vec<u64>,
    /// `None` for an endpoint that joins a set it is not in.
    rank: Option<usize>,
    /// The same at every member, whatever their vectors hold: the tag under which they join.
    fingerprint: u64,
}

impl Membership {
    /// Fails with the first of `addresses` that is no longer in the vector.
    pub fn new(addresses: &[u64], vector: &AddressVector, own: &Address) -> Result<Self, u64> {
        let (mut digest, mut rank) = (Sha256::new(), None);
        for (place, &fi_addr) in addresses.iter().enumerate() {
            let mut address = vector.address(fi_addr).ok_or(fi_addr)?;
            rank = rank.or((address == *own).then_some(place));
            // Each host numbers its own interfaces.
            if let Address::Ip(std::net::SocketAddr::V6(socket)) = &mut address {
                socket.set_scope_id(0);
            }
            digest.update(address.to_bytes());
        }
        let fingerprint =
            digest.finalize().into_iter().fold(0, |all, byte| all << 8 | u64::from(byte));
        Ok(Self { addresses: addresses.into(), rank, fingerprint })
    }

    pub fn rank_of(&self, fi_addr: u64) -> Option<usize> {
        self.addresses.iter().position(|&member| member == fi_addr)
    }
}

#[derive(Clone)]
pub struct Group {
    pub membership: Arc<Membership>,
    /// `FI_BARRIER_SET` and its kin.
    pub enabled: u64,
    /// `None` until the join has succeeded.
    tag: Option<u64>,
}

/// What a call does, apart from its buffers.
#[derive(Clone, Copy)]
pub struct Task {
    pub pattern: Pattern,
    pub datatype: Datatype,
    /// Used only by the patterns that reduce.
    pub operator: Operator,
    pub count: usize,
}

impl Task {
    fn shape(&self, membership: &Membership) -> Result<Shape> {
        let (members, element) = (membership.addresses.len(), self.datatype.size());
        let rank = membership.rank.ok_or(Error::INVAL)?;
        // A schedule's scratch space is at most twice the blocks of all members.
        let most = MAX_MESSAGE_SIZE / 2 / members;
        let block = self.count.checked_mul(element).filter(|&block| block <= most);
        Ok(Shape { rank, members, block: block.ok_or(Error::MSGSIZE)?, element })
    }

    /// The bytes that this member reads from its input and writes to its output.
    pub fn sizes(&self, membership: &Membership) -> Result<(usize, usize)> {
        Ok(self.shape(membership)?.sizes(self.pattern))
    }
}

/// Who hears of a run's end.
enum Ending {
    Completion(TxRequest),
    Joined { group: u64, queue: Held<EventQueue>, subject: Subject },
}

/// An endpoint's collective state.
#[derive(Default)]
pub struct Collectives {
    groups: HashMap<u64, Group>,
    joins: u64,
    /// By tag. Only the first of each has started.
    lanes: HashMap<u64, VecDeque<Run>>,
    unfinished: usize,
    /// Sends and receives under way, by their context.
    flights: Slab<Flight>,
    /// Lanes that may be able to move.
    runnable: Vec<u64>,
    bounce: Vec<u8>,
}

impl Collectives {
    fn enqueue(&mut self, tag: u64, run: Run) {
        let lane = self.lanes.entry(tag).or_default();
        if lane.is_empty() {
            self.runnable.push(tag);
        }
        lane.push_back(run);
        self.unfinished += 1;
    }
}

impl Engine {
    fn collectives(&mut self) -> &mut Collectives {
        self.core.collectives.get_or_insert_default()
    }

    /// Adds a group that has yet to be joined, and returns its address.
    pub fn add_group(&mut self, membership: Membership, enabled: u64) -> u64 {
        let all = self.collectives();
        let address = FIRST_GROUP_ADDRESS + all.joins;
        all.joins += 1;
        all.groups.insert(address, Group { membership: Arc::new(membership), enabled, tag: None });
        address
    }

    /// Its operations still end as they would have; an unfinished join is not reported.
    pub fn remove_group(&mut self, address: u64) {
        self.collectives().groups.remove(&address);
    }

    pub fn group(&mut self, address: u64) -> Result<Group> {
        let provider = self.core.domain.provider();
        self.collectives().groups.get(&address).cloned().ok_or_else(|| {
            log!(Warn, provider, EpData, "{address:#x} is not a group that this endpoint joined");
            Error::INVAL
        })
    }

    /// The members add up a random number each, and the sum is the group's tag.
    pub fn join(&mut self, group: u64, queue: Held<EventQueue>, subject: Subject) -> Result<()> {
        let membership = self.group(group)?.membership;
        if membership.rank.is_none() {
            queue.push(Event::control(FI_JOIN_COMPLETE, subject));
            return Ok(());
        }
        let ending = Ending::Joined { group, queue, subject };
        let workspace = Workspace::of_word(random::bytes()?)?;
        let (datatype, operator) = (Datatype::Uint64, Operator::Sum);
        let task = Task { pattern: Pattern::AllReduce, datatype, operator, count: 1 };
        let (tag, shape) = (membership.fingerprint, task.shape(&membership)?);
        self.collectives().enqueue(tag, Run::new(task, shape, membership, workspace, ending));
        self.advance_collectives();
        Ok(())
    }

    /// Accepts an operation on `group`. The buffers have the lengths that `Task::sizes` gives.
    pub fn start_collective(
        &mut self,
        request: TxRequest,
        group: Group,
        task: Task,
        (input, output): (Buffers, BuffersMut),
    ) -> Result<()> {
        let (shape, tag) = (task.shape(&group.membership)?, group.tag.ok_or(Error::OPBADSTATE)?);
        let is_backlogged = self.core.tx.completer(request.ctx).is_backlogged();
        if is_backlogged || self.collectives().unfinished >= QUEUE_SIZE {
            return Err(self.try_later());
        }
        let mut workspace = Workspace::new(input, output);
        if request.flags & FI_INJECT != 0 {
            let is_broadcaster = task.pattern == Pattern::Broadcast(shape.rank);
            let source = if is_broadcaster { Buffer::Output } else { Buffer::Input };
            if workspace.len(source) > INJECT_SIZE {
                return Err(Error::MSGSIZE);
            }
            workspace.make_private(source)?;
        }
        let run = Run::new(task, shape, group.membership, workspace, Ending::Completion(request));
        self.collectives().enqueue(tag, run);
        self.advance_collectives();
        Ok(())
    }
}
