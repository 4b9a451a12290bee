//! A link made of byte queues. It frames as tcp does, and can copy directly as shm does.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;

use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::{
    Alarm, Checked, FRAME_LIMIT, Header, Identity, LaneError, LaneId, NoRoom, PeerMemory, Sink,
    Source, Transport, Urgency,
};
use crate::link::caps::{LinkCaps, LinkKind};
use crate::link::framing::{self, Parser};
use crate::sys::span::{Local, LocalMut, Span, cut};

/// How every link behaves for now. The link itself makes no random choice.
#[derive(Clone, Copy)]
pub struct Weather {
    /// Bytes that a poll takes from a lane, and that one piece of a stream holds.
    pub read_size: usize,
    pub piece_size: usize,
    /// Unread bytes at which a lane is full.
    pub capacity: usize,
    pub reads_in_place: bool,
    pub copies: Copies,
}

impl Weather {
    pub const FAIR: Self = Self {
        read_size: 1 << 20,
        piece_size: 1 << 20,
        capacity: 1 << 20,
        reads_in_place: true,
        copies: Copies::Made,
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copies {
    Made,
    Refused,
    /// They succeed and touch nothing, for a peer that may name any address.
    Pretended,
}

/// One direction of a lane.
#[derive(Default)]
struct Pipe {
    bytes: Vec<u8>,
    read: usize,
    /// Only bytes that were pushed ever arrive.
    pushed: usize,
    /// What its reader is told after the last byte. No more bytes are added.
    end: Option<LaneError>,
    is_answered: bool,
    has_writer_left: bool,
    offer: u64,
}

struct Cable {
    /// The caller first.
    ends: [Identity; 2],
    pipes: [RefCell<Pipe>; 2],
    kind: LinkKind,
}

type Interlude = Box<dyn Fn(&Address)>;
type Routing = Box<dyn Fn(&Address, &Address) -> LinkKind>;

pub struct Network {
    pub weather: Cell<Weather>,
    /// Lets the endpoint at an address run while a peer is copying from it.
    pub meanwhile: RefCell<Interlude>,
    kind_between: Routing,
    listeners: RefCell<Vec<Identity>>,
    cables: RefCell<Vec<Rc<Cable>>>,
    incarnations: Cell<u64>,
}

impl Network {
    pub fn new(kind_between: impl Fn(&Address, &Address) -> LinkKind + 'static) -> Rc<Self> {
        Rc::new(Self {
            weather: Cell::new(Weather::FAIR),
            meanwhile: RefCell::new(Box::new(|_| ())),
            kind_between: Box::new(kind_between),
            listeners: RefCell::default(),
            cables: RefCell::default(),
            incarnations: Cell::new(0),
        })
    }

    /// Ends every lane of an address. `kept` says how many of the bytes in flight still arrive.
    pub fn disconnect(&self, address: &Address, mut kept: impl FnMut(usize) -> usize) {
        let cables = self.cables.borrow();
        let own = cables.iter().filter(|cable| cable.ends.iter().any(|it| it.address == *address));
        for mut pipe in own.flat_map(|cable| &cable.pipes).map(RefCell::borrow_mut) {
            pipe.pushed = pipe.read + kept(pipe.pushed - pipe.read);
            pipe.end.get_or_insert(LaneError::hang_up(false));
        }
    }
}

struct Lane {
    network: Rc<Network>,
    cable: Rc<Cable>,
    side: usize,
    parser: Parser,
    is_open: bool,
    is_held: bool,
    last_ticket: u64,
}

impl Lane {
    fn outgoing(&self) -> &RefCell<Pipe> {
        &self.cable.pipes[self.side]
    }

    fn incoming(&self) -> &RefCell<Pipe> {
        &self.cable.pipes[1 - self.side]
    }

    fn peer(&self) -> &Identity {
        &self.cable.ends[1 - self.side]
    }

    /// Delivers up to `most` bytes, and returns whether anything happened.
    fn deliver(&mut self, id: LaneId, most: usize, sink: &mut impl Sink) -> Checked<bool> {
        let opens = !self.is_open && self.outgoing().borrow().is_answered;
        if opens {
            self.is_open = true;
            sink.opened(id, self.peer());
        }
        let mut pipe = self.cable.pipes[1 - self.side].borrow_mut();
        let arrived = &pipe.bytes[pipe.read..pipe.pushed.min(pipe.read.saturating_add(most))];
        if arrived.is_empty() || self.is_held {
            return Ok(opens);
        }
        let mut taken = 0;
        if let Some((header, left)) = self.parser.stream()
            && self.network.weather.get().reads_in_place
            && sink.stream_in_place(id, &header, left, |memory| {
                let from = Span { start: arrived.as_ptr().expose_provenance(), len: arrived.len() };
                // SAFETY: the spans are a slice and a `LocalMut`.
                taken = unsafe { copy(&[from], memory.spans()) };
                taken
            })?
        {
            assert!(taken > 0, "a socket would read as closed");
            self.parser.skip_stream(taken);
        } else {
            taken = arrived.len();
            let mut bytes = vec![0; framing::PREFIX_SIZE + FRAME_LIMIT];
            let kept = self.parser.restore(&mut bytes);
            bytes.truncate(kept);
            bytes.extend_from_slice(arrived);
            match self
                .parser
                .parse(&bytes, |header, payload| sink.frame(id, header, payload.into()))
            {
                Err(NoRoom) => self.is_held = true,
                parsed => parsed?,
            }
        }
        pipe.read += taken;
        Ok(true)
    }

    /// # Safety
    /// The spans that the peer has named are valid, unless copies are only pretended.
    unsafe fn copy_across(&self, from: &[Span], to: &[Span]) -> Result<()> {
        match self.network.weather.get().copies {
            _ if self.incoming().borrow().has_writer_left => Err(Error::CONNRESET),
            Copies::Refused => Err(Error::PERM),
            Copies::Pretended => Ok(()),
            Copies::Made => {
                let len: usize = to.iter().map(|span| span.len).sum();
                // SAFETY: the caller's promise.
                assert_eq!(unsafe { copy(from, to) }, len);
                Ok(())
            }
        }
    }
}

/// Copies as much as both sides have, and returns how much that is.
///
/// # Safety
/// The spans are valid memory of this process.
unsafe fn copy(from: &[Span], to: &[Span]) -> usize {
    let mut done = 0;
    for source in from {
        let mut start = std::ptr::with_exposed_provenance::<u8>(source.start);
        for piece in cut(to, done, source.len) {
            // SAFETY: the caller's promise.
            unsafe { start.copy_to(std::ptr::with_exposed_provenance_mut(piece.start), piece.len) };
            (start, done) = (start.wrapping_add(piece.len), done + piece.len);
        }
    }
    done
}

impl PeerMemory for Lane {
    fn read(&mut self, from: &[Span], to: &LocalMut<'_>) -> Result<()> {
        self.network.meanwhile.borrow()(&self.peer().address);
        // SAFETY: a simulated peer keeps all its memory allocated.
        unsafe { self.copy_across(from, to.spans()) }
    }

    fn write_to(&mut self, from: &Local<'_>, to: &[Span]) -> Result<()> {
        // SAFETY: as for `read`.
        unsafe { self.copy_across(from.spans(), to) }
    }

    fn offer(&mut self) -> u64 {
        self.last_ticket += 1;
        self.incoming().borrow_mut().offer = self.last_ticket;
        self.last_ticket
    }

    fn write_offered(&mut self, ticket: u64, from: &Local<'_>, to: &[Span]) -> Option<Result<()>> {
        // SAFETY: as for `read`.
        take_offer(self.outgoing(), ticket).then(|| unsafe { self.copy_across(from.spans(), to) })
    }
}

fn take_offer(pipe: &RefCell<Pipe>, ticket: u64) -> bool {
    let stands = pipe.borrow().offer == ticket;
    if stands {
        pipe.borrow_mut().offer = 0;
    }
    stands
}

pub struct FakeLink {
    network: Rc<Network>,
    identity: Identity,
    lanes: Slab<Lane>,
    /// How many of the network's cables it has looked at for callers.
    cables_seen: usize,
    /// Its remote peers are not told when it goes, as when a host loses power.
    pub vanishes: bool,
}

impl FakeLink {
    pub fn listen(network: &Rc<Network>, address: Address) -> Self {
        network.incarnations.update(|count| count + 1);
        let identity = Identity { address, incarnation: network.incarnations.get() };
        network.listeners.borrow_mut().push(identity.clone());
        let (network, lanes) = (network.clone(), Slab::new());
        Self { network, identity, lanes, cables_seen: 0, vanishes: false }
    }

    fn add(&mut self, cable: Rc<Cable>, side: usize) -> LaneId {
        let (network, kind, parser) = (self.network.clone(), cable.kind, Parser::default());
        let lane =
            Lane { network, cable, side, parser, is_open: false, is_held: false, last_ticket: 0 };
        LaneId::new(kind, self.lanes.insert(lane))
    }

    fn accept(&mut self) -> Option<LaneId> {
        loop {
            let cable = self.network.cables.borrow().get(self.cables_seen)?.clone();
            self.cables_seen += 1;
            if cable.ends[1] == self.identity {
                return Some(self.add(cable, 1));
            }
        }
    }

    fn leave(&mut self, index: usize) {
        let lane = self.lanes.remove(index);
        let mut pipe = lane.outgoing().borrow_mut();
        pipe.has_writer_left = true;
        if !self.vanishes || lane.cable.kind == LinkKind::Shm {
            pipe.end.get_or_insert(LaneError::hang_up(false));
        }
    }

    fn serve(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        let Some(lane) = self.lanes.get_mut(index) else { return false };
        let id = LaneId::new(lane.cable.kind, index);
        let delivered = lane.deliver(id, self.network.weather.get().read_size, sink);
        let pipe = lane.incoming().borrow();
        let fault = match (delivered, &pipe.end) {
            (Err(violation), _) => violation.into(),
            (Ok(worked), Some(fault)) if lane.is_held => {
                sink.hung_up(id, fault);
                return worked;
            }
            (_, Some(fault)) if pipe.read == pipe.pushed => fault.clone(),
            (Ok(worked), _) => return worked,
        };
        drop(pipe);
        self.leave(index);
        sink.closed(id, fault);
        true
    }

    /// Adds bytes that need not be a frame.
    pub fn write_raw(&mut self, lane: LaneId, bytes: &[u8]) {
        self.lanes[lane.index()].outgoing().borrow_mut().bytes.extend_from_slice(bytes);
    }

    fn append(
        &mut self,
        lane: LaneId,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        let pipe = self.lanes[lane.index()].outgoing().borrow();
        if pipe.bytes.len() - pipe.read >= self.network.weather.get().capacity {
            return Ok(false);
        }
        drop(pipe);
        let mut payload = vec![0; len];
        fill(&mut payload)?;
        self.write_raw(lane, &framing::encode(header, len));
        self.write_raw(lane, &payload);
        Ok(true)
    }
}

impl Drop for FakeLink {
    fn drop(&mut self) {
        while self.accept().is_some() {}
        let indexes: Vec<usize> = self.lanes.iter().map(|(index, _)| index).collect();
        indexes.into_iter().for_each(|index| self.leave(index));
        self.network.listeners.borrow_mut().retain(|listener| *listener != self.identity);
    }
}

impl Transport for FakeLink {
    fn connect(&mut self, to: &Address) -> std::result::Result<LaneId, LaneError> {
        let kind = (self.network.kind_between)(&self.identity.address, to);
        let peer = self.network.listeners.borrow().iter().find(|it| it.address == *to).cloned();
        let refusal = peer.is_none().then(|| LaneError::new(Error::CONNREFUSED, "nobody listens"));
        if let Some(refusal) = refusal.clone().filter(|_| kind == LinkKind::Shm) {
            return Err(refusal);
        }
        let peer = peer.unwrap_or(Identity { address: to.clone(), incarnation: 0 });
        let pipes = [Pipe::default(), Pipe { end: refusal, ..Pipe::default() }].map(RefCell::new);
        let cable = Rc::new(Cable { ends: [self.identity.clone(), peer], pipes, kind });
        self.network.cables.borrow_mut().push(cable.clone());
        Ok(self.add(cable, 0))
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let before = self.cables_seen;
        self.look_for_callers(sink);
        let has_accepted = self.cables_seen != before;
        (0..self.lanes.capacity()).filter(|&index| self.serve(index, sink)).count() > 0
            || has_accepted
    }

    fn look_for_callers(&mut self, sink: &mut impl Sink) {
        while let Some(id) = self.accept() {
            for pipe in &self.lanes[id.index()].cable.pipes {
                pipe.borrow_mut().is_answered = true;
            }
            self.serve(id.index(), sink);
        }
    }

    fn abort(&mut self, lane: LaneId, fault: LaneError, sink: &mut impl Sink) {
        if lane.link() == LinkKind::Unconnected {
            return sink.closed(lane, fault);
        }
        while self.lanes[lane.index()].deliver(lane, usize::MAX, sink) == Ok(true) {}
        self.leave(lane.index());
        sink.closed(lane, fault);
    }

    fn resume(&mut self, id: LaneId, sink: &mut impl Sink) {
        let lane = &mut self.lanes[id.index()];
        match lane.parser.resume(|header, payload| sink.frame(id, header, payload.into())) {
            Ok(()) => lane.is_held = false,
            Err(NoRoom) => {}
            Err(violation) => self.abort(id, violation.into(), sink),
        }
    }

    fn exhaust(&mut self, lane: LaneId, sink: &mut impl Sink) {
        while self.serve(lane.index(), sink) {}
    }

    /// Whoever drives the engine says when the time has passed.
    fn set_alarm(&mut self, _alarm: Alarm, _delay: Duration) {}

    fn write(
        &mut self,
        lane: LaneId,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        assert!(len <= FRAME_LIMIT);
        self.append(lane, header, len, fill)
    }

    fn write_stream(
        &mut self,
        lane: LaneId,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        let len = len.min(self.network.weather.get().piece_size);
        let written = self.append(lane, header, len, |to| source.read_at(offset, to))?;
        Ok(if written { len } else { 0 })
    }

    fn flush(&mut self, lane: LaneId, _urgency: Urgency) {
        let mut pipe = self.lanes[lane.index()].outgoing().borrow_mut();
        if pipe.end.is_none() {
            pipe.pushed = pipe.bytes.len();
        }
    }

    fn caps(&mut self, lane: LaneId) -> &'static LinkCaps {
        // The simulation's transfers are all short.
        const LOCAL: LinkCaps = LinkCaps {
            eager_limit: 12 << 10,
            rma_am_limit: (64 << 10) - 1,
            ..*LinkKind::Shm.caps()
        };
        if lane.link() == LinkKind::Shm { &LOCAL } else { LinkKind::Tcp.caps() }
    }

    fn peer_memory(&mut self, lane: LaneId) -> Option<&mut dyn PeerMemory> {
        (lane.link() == LinkKind::Shm).then(|| &mut self.lanes[lane.index()] as _)
    }

    fn while_attached<R>(&mut self, lane: LaneId, copy: impl FnOnce() -> R) -> Option<R> {
        let has_left = self.lanes[lane.index()].incoming().borrow().has_writer_left;
        (lane.link() == LinkKind::Shm && !has_left).then(copy)
    }

    fn retract_offer(&mut self, lane: LaneId, ticket: u64) -> bool {
        take_offer(self.lanes[lane.index()].incoming(), ticket)
    }
}
