//! Copying between a GPU and the host with an RDMA device, over a connection to itself. It takes no
//! call into the GPU's driver and no mapping, so it works under any ban but that on peer-to-peer.
#![forbid(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::card::{self, Card, Operation, Port, Purpose, QueuePair, Side, Sizes};
use super::manager::{Event, Id, Manager, Step};
use super::slots::{SLOT_SIZE, Slot, Slots};
use super::{Outcome, devices, lease, shortage};
use crate::error::{Error, Failure};
use crate::link::api::LaneError;
use crate::mem::nic_copy::{GpuAccess, Mapping, NicCopy};
use crate::mem::{Backing, Grant, Registration, Serial, Sge};
use crate::sys::bytes::SharedBytes;
use crate::sys::fork::PerProcess;
use crate::sys::random;

const SIZES: Sizes = Sizes {
    receives: 1,
    receives_per_pair: 1,
    receiving_pairs: 2,
    work_per_pair: 2,
    work: 8,
    reads: 1,
    piece: SLOT_SIZE,
    registrations: usize::MAX,
};
/// Whole lines of 128 bytes, which is what a kernel that watches the memory needs.
const PIECE: usize = SLOT_SIZE / 128 * 128;
const IDLE: &str = "no transfer is under way";
const PATIENCE: Duration = Duration::from_secs(30);
/// The kernel modules that let a card register GPU memory by its address.
const PEER_MEMORY_MODULES: [&str; 2] = ["/sys/module/nvidia_peermem", "/sys/module/nv_peer_mem"];

/// Two queue pairs that are connected to each other. Requests go on the first.
struct Connection {
    pairs: [Box<dyn QueuePair>; 2],
    _ids: [Id; 2],
}

struct Loopback {
    /// Made for the first copy, and again after a failure.
    connection: Option<Connection>,
    card: Box<dyn Card>,
    _slots: Slots,
    /// Every copy goes through it. `None` during a transfer.
    buffer: Option<Slot>,
    address: SocketAddr,
    requests: u64,
}

type Shared = &'static Mutex<Loopback>;

/// The process has one for each device that it has needed, under every name that it has gone by.
fn loopback(card: Option<IpAddr>) -> Outcome<Shared> {
    type Named = (Option<IpAddr>, Port, Shared);
    static LOOPBACKS: PerProcess<Mutex<Vec<Named>>> = PerProcess::new();
    let mut made = LOOPBACKS.get().lock();
    if let Some(&(_, _, known)) = made.iter().find(|it| it.0 == card) {
        return Ok(known);
    }
    let mut usable = devices::usable_interfaces()?;
    let place = usable.iter().position(|(interface, _)| Some(interface.address.ip()) == card);
    let (interface, port) = usable.swap_remove(place.unwrap_or(0));
    let loopback = match made.iter().find(|it| it.1 == port) {
        Some(&(_, _, known)) => known,
        None => Box::leak(Box::new(Mutex::new(Loopback::new(interface.address, &port)?))),
    };
    made.push((card, port, loopback));
    Ok(loopback)
}

pub struct LoopbackCopy;

impl NicCopy for LoopbackCopy {
    fn gpu_access(&self, card: Option<IpAddr>) -> GpuAccess {
        loopback(card).map_or(GpuAccess::default(), |loopback| GpuAccess {
            dmabuf: loopback.lock().card.takes_dmabuf(),
            peer_memory: PEER_MEMORY_MODULES.iter().any(|module| Path::new(module).exists()),
        })
    }

    fn map(
        &self,
        card: Option<IpAddr>,
        memory: Grant,
        backing: Backing<'_>,
    ) -> Result<Box<dyn Mapping>, Failure> {
        let registered = loopback(card)?.lock().card.register(memory, backing);
        let registration =
            registered.map_err(|error| shortage("the RDMA device cannot register it", error))?;
        Ok(Box::new(Window { registration, card }))
    }
}

impl From<LaneError> for Failure {
    fn from(fault: LaneError) -> Self {
        Self::new(fault.error, fault.cause)
    }
}

fn too_slow() -> LaneError {
    LaneError::new(Error::TIMEDOUT, "the RDMA device does not answer itself")
}

impl Loopback {
    fn new(address: SocketAddr, port: &Port) -> Outcome<Self> {
        let _manager = devices::open()?;
        let (card, mut slots) =
            (card::open(port, Serial::default(), SIZES)?, Slots::new(SLOT_SIZE));
        let grown = slots.grow(&*card, 1);
        let buffer = grown.map_err(|error| shortage("cannot register a buffer", error))?.pop();
        Ok(Self { connection: None, card, _slots: slots, buffer, address, requests: 0 })
    }

    fn connect(&self) -> Outcome<Connection> {
        let failed = |error| LaneError::os("cannot connect the RDMA device to itself", error);
        let (manager, deadline) = (Manager::new()?, Instant::now() + PATIENCE);
        let new_pair = || self.card.create_pair(Purpose::Frames).map_err(failed);
        let (pairs, reads) = ([new_pair()?, new_pair()?], self.card.sizes().reads);
        let [listener, caller] = [0, 1].map(|owner| manager.new_id(owner).map_err(failed));
        let (listener, caller) = (listener?, caller?);
        // Whoever is accepted can reach GPU memory, so no other caller may be.
        let password: [u8; 16] = random::bytes().map_err(failed)?;
        let (_, to) = listener.bind(self.address).map_err(failed)?;
        listener.listen().map_err(failed)?;
        caller.resolve_address(self.address, to).map_err(failed)?;
        let mut answerer = None;
        while Instant::now() < deadline {
            match manager.next_event() {
                Some(Event::Request { id, data, .. }) if data.starts_with(&password) => {
                    let id = answerer.insert(id);
                    id.make_ready(&*pairs[1], None).and_then(|()| id.accept(&*pairs[1], reads))
                }
                Some(Event::Step(_, Step::AddressResolved)) => caller.resolve_route(),
                Some(Event::Step(_, Step::RouteResolved)) => {
                    caller.connect(&*pairs[0], reads, &password)
                }
                Some(Event::Step(_, Step::Accepted)) => {
                    caller.establish(&*pairs[0]).map_err(failed)?;
                    let answerer = answerer.ok_or_else(|| failed(Error::PROTO))?;
                    return Ok(Connection { pairs, _ids: [caller, answerer] });
                }
                Some(Event::Step(_, Step::Rejected(..))) => Err(Error::CONNREFUSED),
                Some(Event::Step(_, Step::Failed(fault) | Step::Unanswered(fault))) => {
                    return Err(fault);
                }
                _ => {
                    std::thread::sleep(lease::PAUSE);
                    Ok(())
                }
            }
            .map_err(failed)?;
        }
        Err(too_slow())
    }

    fn bytes(&mut self) -> &mut [u8] {
        self.buffer.as_mut().expect(IDLE).bytes()
    }

    /// Fills the buffer from `remote`, after writing it there if `writes`. A read does not overtake
    /// a write, so its first byte coming back shows that all of a write has landed.
    fn transfer(&mut self, remote: Sge, writes: bool) -> Outcome<()> {
        let buffer = self.buffer.take().expect(IDLE).post();
        let outcome = self.run(Sge { len: remote.len, ..buffer.piece() }, remote, writes);
        self.buffer = Some(buffer.take_back());
        outcome
    }

    fn run(&mut self, local: Sge, remote: Sge, writes: bool) -> Outcome<()> {
        // A failure drops the connection, which ends whatever is under way.
        let connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        let pair = &connection.pairs[0];
        let refused = |error| LaneError::os("the RDMA device refused a request", error);
        self.requests += 1;
        if writes {
            pair.post(self.requests, Operation::Write { local, remote }, false).map_err(refused)?;
        }
        let local = Sge { len: if writes { 1 } else { local.len }, ..local };
        pair.post(self.requests, Operation::Read { local, remote }, true).map_err(refused)?;
        let (deadline, mut completions) = (Instant::now() + PATIENCE, Vec::new());
        while Instant::now() < deadline {
            self.card.poll(Side::Send, &mut completions);
            if let Some(ended) = completions.drain(..).find(|it| it.id == self.requests) {
                ended.fault.map_or(Ok(()), |fault| Err(*fault))?;
                self.connection = Some(connection);
                return Ok(());
            }
        }
        Err(too_slow())
    }
}

/// GPU memory that the card has registered.
struct Window {
    registration: Box<dyn Registration>,
    card: Option<IpAddr>,
}

impl Window {
    fn piece(&self, address: usize, place: usize, len: usize) -> Sge {
        Sge { address: (address + place * PIECE) as u64, len, ..self.registration.remote() }
    }
}

impl Mapping for Window {
    fn read(&self, address: usize, out: &mut [u8]) -> Result<(), Failure> {
        out.chunks_mut(PIECE).enumerate().try_for_each(|(place, out)| {
            let mut loopback = loopback(self.card)?.lock();
            loopback.transfer(self.piece(address, place, out.len()), false)?;
            out.copy_from_slice(&loopback.bytes()[..out.len()]);
            Ok(())
        })
    }

    fn write(&self, address: usize, data: SharedBytes<'_>) -> Result<(), Failure> {
        (0..data.len().div_ceil(PIECE)).try_for_each(|place| {
            let (_, rest) = data.split_at(place * PIECE);
            let (data, _) = rest.split_at(rest.len().min(PIECE));
            let mut loopback = loopback(self.card)?.lock();
            data.copy_plainly(&mut loopback.bytes()[..data.len()]);
            Ok(loopback.transfer(self.piece(address, place, data.len()), true)?)
        })
    }
}
