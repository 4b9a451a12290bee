//! What the simulation has asked for, and the judge of each completion.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use super::node::Memory;
use crate::abi::{FI_ADDR_NOTAVAIL, FI_ADDR_UNSPEC, FI_CLAIM, FI_DISCARD, FI_MULTI_RECV, FI_RECV};
use crate::error::Error;
use crate::object::cq::Completion;
use crate::object::region::Region;
use crate::proto::request::{Queue, RecvRequest};
use crate::proto::wire::LONG_HEAD_SIZE;

/// The only node that is ever cut off or killed. Nothing between the others may fail.
pub const VICTIM: usize = 2;
pub const LARGEST: usize = LONG_HEAD_SIZE + 80_000;
const OFFSETS: usize = 4096;

static POISON: [u8; LARGEST] = [0xdd; LARGEST];
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; LARGEST + OFFSETS];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// The bytes that operation `serial` moves.
pub fn contents(serial: usize, len: usize) -> &'static [u8] {
    &NOISE[serial % OFFSETS..][..len]
}

pub struct Message {
    pub from: usize,
    pub to: usize,
    pub queue: Queue,
    pub tag: u64,
    pub len: usize,
    /// Its sender was told that it has been matched, or will be unless the lane fails.
    pub completes_on_match: bool,
    pub sent: Option<Result<(), Error>>,
    /// The receive or the peek that matched it.
    pub taken_by: Option<usize>,
}

/// The target's side of an RMA or atomic operation.
pub struct Remote {
    /// `None` once it has been closed.
    pub region: Option<(Arc<Region>, Memory)>,
    pub region_after: Vec<u8>,
    pub local_after: Vec<u8>,
    pub refusal: Option<Error>,
}

pub enum Kind {
    Send,
    Receive { wanted: RecvRequest, claimed: Option<usize> },
    Peek(RecvRequest),
    OneSided(Remote),
}

pub struct Operation {
    pub node: usize,
    pub peer: Option<usize>,
    pub kind: Kind,
    pub memory: Memory,
    pub is_cancelled: bool,
}

#[derive(Default)]
pub struct Ledger {
    /// By context, which is a serial number.
    pub open: BTreeMap<usize, Operation>,
    pub messages: BTreeMap<usize, Message>,
    /// The node, the peek and the message of each claim that is yet to be received.
    pub claims: Vec<(usize, RecvRequest, usize)>,
    pub has_had_trouble: bool,
    /// How often each kind of end was seen.
    pub ends: BTreeMap<String, usize>,
    returned: Vec<Memory>,
}

impl Ledger {
    /// The engine must neither read nor write it from now on: either shows as wrong bytes.
    pub fn take_back(&mut self, mut memory: Memory) {
        let len = memory.0.len();
        memory.0.copy_from_slice(&POISON[..len]);
        self.returned.push(memory);
    }

    pub fn close_region(&mut self, serial: usize) {
        if let Some(Operation { kind: Kind::OneSided(remote), .. }) = self.open.get_mut(&serial)
            && let Some((region, memory)) = remote.region.take()
        {
            region.close();
            self.take_back(memory);
        }
    }

    pub fn retire(&mut self, serial: usize) {
        self.close_region(serial);
        let operation = self.open.remove(&serial).unwrap();
        self.take_back(operation.memory);
    }

    fn is_troubled(&self, node: usize, peer: Option<usize>) -> bool {
        self.has_had_trouble && (node == VICTIM || peer == Some(VICTIM))
    }

    pub fn judge(&mut self, node: usize, entry: Completion, error: Option<Error>) {
        let serial = entry.context;
        let operation = self.open.get(&serial).expect("an operation ends only once");
        assert_eq!(operation.node, node);
        let message = Some(entry.data as usize).filter(|&message| message != 0);
        let peer = message.map(|message| self.messages[&message].from).or(operation.peer);
        let is_justified = match (error, &operation.kind) {
            (Some(Error::CANCELED), _) => operation.is_cancelled,
            (Some(Error::CONNRESET | Error::CONNREFUSED), _) => self.is_troubled(node, peer),
            // A restarted target has none of its old regions.
            (Some(Error::NOKEY), Kind::OneSided(remote)) if remote.region.is_none() => true,
            (Some(Error::NOKEY), Kind::OneSided(_)) if self.is_troubled(node, peer) => true,
            (_, Kind::OneSided(remote)) => remote.refusal == error,
            (None, _) | (Some(Error::TRUNC), Kind::Receive { .. }) => true,
            (Some(Error::NOMSG), Kind::Peek(_)) => true,
            _ => false,
        };
        assert!(is_justified, "operation {serial} of node {node} ended with {error:?}");
        let mut is_last = true;
        let name = match &operation.kind {
            Kind::Send => {
                self.messages.get_mut(&serial).unwrap().sent = Some(error.map_or(Ok(()), Err));
                "send"
            }
            Kind::OneSided(remote) => {
                if error.is_none() {
                    assert!(operation.memory.0 == remote.local_after, "{serial} got wrong bytes");
                    let region = remote.region.as_ref().map(|(_, memory)| &memory.0);
                    assert!(region.is_none_or(|bytes| *bytes == remote.region_after));
                }
                "one-sided"
            }
            &Kind::Peek(wanted) => {
                if let Some(message) = message {
                    assert_eq!(entry.len, self.fitting(node, &wanted, &entry).len);
                    if wanted.flags & (FI_CLAIM | FI_DISCARD) != 0 {
                        self.note_match(message, serial);
                    }
                    self.claims
                        .extend((wanted.flags == FI_CLAIM).then_some((node, wanted, message)));
                }
                "peek"
            }
            &Kind::Receive { wanted, claimed } => {
                is_last = wanted.flags & FI_MULTI_RECV == 0 || entry.flags & FI_MULTI_RECV != 0;
                if error.is_none() && entry.flags & FI_RECV != 0 || error == Some(Error::TRUNC) {
                    let (len, memory) =
                        (self.fitting(node, &wanted, &entry).len, &operation.memory.0);
                    assert_eq!(entry.len, len.min(memory.len()));
                    assert_eq!(error.is_some(), len > memory.len());
                    let start = entry.buf.saturating_sub(memory.as_ptr().addr());
                    let expected = contents(entry.data as usize, entry.len);
                    assert!(memory[start..][..entry.len] == *expected, "{serial} got wrong bytes");
                }
                match claimed {
                    Some(_) => assert_eq!(claimed, message),
                    None => message.into_iter().for_each(|it| self.note_match(it, serial)),
                }
                "receive"
            }
        };
        *self.ends.entry(format!("{name} {error:?}")).or_default() += 1;
        if is_last {
            self.retire(serial);
        }
    }

    /// The message that an entry describes, which must be one that the receive accepts.
    fn fitting(&self, node: usize, wanted: &RecvRequest, entry: &Completion) -> &Message {
        let message = &self.messages[&(entry.data as usize)];
        assert_eq!((message.to, message.queue, message.tag), (node, wanted.queue, entry.tag));
        assert_eq!(message.tag & !wanted.ignore, wanted.tag & !wanted.ignore);
        assert!([FI_ADDR_UNSPEC, message.from as u64].contains(&wanted.from));
        assert!([FI_ADDR_NOTAVAIL, message.from as u64].contains(&entry.source));
        message
    }

    fn note_match(&mut self, message: usize, by: usize) {
        let earlier = self.messages.get_mut(&message).unwrap().taken_by.replace(by);
        assert_eq!(earlier, None, "message {message} was matched twice");
    }

    /// For when nothing moves any more.
    pub fn audit(&self) {
        assert!(self.open.is_empty(), "never ended: {:?}", self.open.keys());
        let is_untouched = |memory: &Memory| memory.0 == POISON[..memory.0.len()];
        assert!(self.returned.iter().all(is_untouched), "memory was written after its use");
        let mut latest = BTreeMap::new();
        for (serial, message) in &self.messages {
            let is_sure = !self.is_troubled(message.from, Some(message.to));
            match message.sent {
                Some(Ok(())) if is_sure || (message.completes_on_match && message.to != VICTIM) => {
                    assert!(message.taken_by.is_some(), "message {serial} was lost");
                }
                // After a late cancel, a lost lane is reported this way too.
                Some(Err(Error::CANCELED)) if is_sure => assert_eq!(message.taken_by, None),
                _ => {}
            }
            if let Some(by) = message.taken_by.filter(|_| is_sure) {
                let alike = (message.from, message.to, message.queue as u8, message.tag);
                assert!(latest.insert(alike, by) <= Some(by), "message {serial} overtook another");
            }
        }
    }
}
