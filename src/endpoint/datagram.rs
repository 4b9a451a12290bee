//! An unreliable endpoint. A send ends at once, and a datagram waits in the kernel for a receive.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::abi::*;
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Failure, Result};
use crate::limits::QUEUE_SIZE;
use crate::link::udp::{Arrival, Udp};
use crate::object::av::AddressVector;
use crate::object::buffer::{Buffers, BuffersMut};
use crate::object::counter::Counter;
use crate::object::cq::{Completion, CompletionQueue, CqErrEntry};
use crate::object::domain::Domain;
use crate::object::held::{Held, Users, holdable};
use crate::object::progress::Progress;
use crate::object::wait::Waitable;
use crate::proto::completion::{Completer, Counted, unmatched};
use crate::proto::request::{Queue, TxRequest};
use crate::sys::fork;
use crate::sys::poll::EventFd;
use crate::sys::watchlist::Watchlist;

/// Datagrams that one progress call takes, so that a flood cannot keep the caller for ever.
const BATCH: usize = 64;

pub struct Receive {
    pub context: usize,
    pub flags: u64,
    pub buffers: BuffersMut,
}

#[derive(Default)]
struct Posted {
    receives: VecDeque<Receive>,
    /// Of the threads that went to sleep when there was no receive, and so ignore the socket.
    wakers: Vec<Arc<EventFd>>,
}

/// The receives of one endpoint, or of all that share a receive context.
pub struct ReceiveQueue {
    posted: Mutex<Posted>,
    /// The endpoints that have been enabled. The first that is still open reports cancellations.
    members: Mutex<Vec<Weak<Datagram>>>,
    domain: Held<Domain>,
    users: Users,
}

holdable!(ReceiveQueue);

impl ReceiveQueue {
    pub fn new(domain: &Arc<Domain>) -> Arc<Self> {
        let (posted, members, users) = Default::default();
        Arc::new(Self { posted, members, domain: Held::new(domain), users })
    }

    pub fn len(&self) -> usize {
        self.posted.lock().receives.len()
    }

    pub fn post(&self, receive: Receive) -> Result<()> {
        let mut posted = self.posted.lock();
        if posted.receives.len() >= QUEUE_SIZE {
            return Err(Error::AGAIN);
        }
        posted.receives.push_back(receive);
        posted.wakers.drain(..).for_each(|waker| waker.signal());
        Ok(())
    }

    pub fn cancel(&self, context: usize) {
        let mut posted = self.posted.lock();
        let index = posted.receives.iter().position(|receive| receive.context == context);
        let cancelled = index.and_then(|index| posted.receives.remove(index));
        drop(posted);
        let endpoint = self.members.lock().iter().find_map(Weak::upgrade);
        if let Some((receive, endpoint)) = cancelled.zip(endpoint) {
            let failure = Failure::from(Error::CANCELED).entry(receive.completion());
            endpoint.state.lock().receive.fail(Some(Counted::Message), failure);
        }
    }
}

impl Receive {
    fn completion(&self) -> Completion {
        unmatched(self.context, Queue::Untagged, 0, self.buffers.start())
    }
}

struct State {
    link: Udp,
    vector: Option<Held<AddressVector>>,
    transmit: Completer,
    receive: Completer,
    receives: Held<ReceiveQueue>,
    is_enabled: bool,
    /// Whether the socket is in the watchlist. With no receive posted, it would wake sleepers in vain.
    is_watched: bool,
}

pub struct Datagram {
    state: Mutex<State>,
    watchlist: Arc<Watchlist>,
    caps: u64,
    opened_in: u32,
    domain: Held<Domain>,
}

fn listen(domain: &Domain, address: &Address, has_header: bool) -> Result<Udp> {
    Udp::open(address, has_header).inspect_err(|error| {
        log!(Warn, domain.provider(), EpCtrl, "cannot listen at {address}: {error}");
    })
}

impl Datagram {
    pub fn open(
        domain: &Arc<Domain>,
        address: &Address,
        caps: u64,
        has_header: bool,
    ) -> Result<Arc<Self>> {
        let state = State {
            link: listen(domain, address, has_header)?,
            vector: None,
            transmit: Completer::default(),
            receive: Completer::default(),
            receives: Held::new(&ReceiveQueue::new(domain)),
            is_enabled: false,
            is_watched: false,
        };
        let (state, opened_in) = (Mutex::new(state), fork::generation());
        let watchlist = Watchlist::long()?;
        Ok(Arc::new(Self { state, watchlist, caps, opened_in, domain: Held::new(domain) }))
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// Runs `body` if the endpoint is, or is not, enabled. In a forked child it is neither.
    fn when<R>(&self, is_enabled: bool, body: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        let state = (self.opened_in == fork::generation()).then(|| self.state.lock());
        body(&mut *state.filter(|state| state.is_enabled == is_enabled).ok_or(Error::OPBADSTATE)?)
    }

    fn bind(&self, domain: &Domain, change: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        let is_own = std::ptr::eq(domain, self.domain());
        if is_own { self.when(false, change) } else { Err(Error::DOMAIN) }
    }

    pub fn address(&self) -> Address {
        self.state.lock().link.address().clone()
    }

    pub fn largest_message(&self) -> usize {
        self.state.lock().link.largest_message()
    }

    pub fn set_address(&self, address: &Address) -> Result<()> {
        self.when(false, |state| {
            if state.link.address() != address {
                state.link = listen(&self.domain, address, state.link.has_header())?;
            }
            Ok(())
        })
    }

    pub fn bind_vector(&self, vector: &Arc<AddressVector>) -> Result<()> {
        self.bind(vector.domain(), |state| {
            if state.vector.is_some() {
                return Err(Error::INVAL);
            }
            state.vector = Some(Held::new(vector));
            Ok(())
        })
    }

    pub fn bind_receives(&self, receives: &Arc<ReceiveQueue>) -> Result<()> {
        self.bind(&receives.domain, |state| {
            state.receives = Held::new(receives);
            Ok(())
        })
    }

    pub fn bind_queue(&self, queue: &Arc<CompletionQueue>, flags: u64) -> Result<()> {
        self.bind(queue.domain(), |state| {
            let is_selective = flags & FI_SELECTIVE_COMPLETION != 0;
            state.check_free(flags, |port| port.queue().is_some())?;
            state.ports(flags).for_each(|it| it.bind_queue(Some(Held::new(queue)), is_selective));
            Ok(())
        })
    }

    pub fn bind_counter(&self, counter: &Arc<Counter>, flags: u64) -> Result<()> {
        self.bind(counter.domain(), |state| {
            state.check_free(flags, |port| port.counter(Counted::Message).is_some())?;
            state.ports(flags).for_each(|it| it.bind_counter(Counted::Message, Held::new(counter)));
            Ok(())
        })
    }

    /// The objects that drive the endpoint. Only the receive side has anything to drive, but
    /// programs wait for a message by reading either.
    fn drivers(&self) -> Vec<Arc<dyn Waitable>> {
        let state = self.state.lock();
        let ports = [&state.transmit, &state.receive];
        let queues = ports.iter().flat_map(|port| port.queue()).map(|it| it.arc().clone() as _);
        let counters = ports.iter().flat_map(|port| port.counters());
        queues.chain(counters.map(|it| it.arc().clone() as _)).collect()
    }

    pub fn enable(self: &Arc<Self>) -> Result<()> {
        if self.when(true, |_| Ok(())).is_ok() {
            return Ok(());
        }
        self.when(false, |state| {
            state.vector.as_ref().ok_or(Error::NOAV)?;
            let used = match self.caps & (FI_SEND | FI_RECV) {
                0 => FI_SEND | FI_RECV,
                named => named,
            };
            let is_unobserved = |port: &mut Completer| !port.is_bound();
            if state.ports(used).any(is_unobserved) { Err(Error::NOCQ) } else { Ok(()) }
        })?;
        // No lock is held here: a queue holds its own while it drives the endpoint.
        let drivers = self.drivers();
        drivers.iter().try_for_each(|driver| driver.wait().attach(self.clone()))?;
        let receives = self.when(false, |state| {
            state.is_enabled = true;
            Ok(state.receives.clone())
        })?;
        let mut members = receives.members.lock();
        members.retain(|member| member.strong_count() > 0);
        members.push(Arc::downgrade(self));
        drop(members);
        // Whoever fell asleep since the endpoint was attached found nothing to arm.
        drivers.iter().for_each(|driver| driver.wait().wake());
        self.domain.attach(self.clone())
    }

    pub fn close(self: &Arc<Self>) {
        if self.opened_in != fork::generation() {
            return std::mem::forget(self.clone());
        }
        let (own, drivers): (Arc<dyn Progress>, _) = (self.clone(), self.drivers());
        self.domain.detach(&own);
        drivers.iter().for_each(|driver| driver.wait().detach(&own));
    }

    pub fn send(&self, request: &TxRequest, payload: &Buffers) -> Result<()> {
        let provider = self.domain.provider();
        self.when(true, |State { link, vector, transmit, .. }| {
            let len = payload.len();
            let data = (request.flags & FI_REMOTE_CQ_DATA != 0).then_some(request.data);
            if data.is_some() && !link.has_header() {
                let advice = "remote data needs a cq_data_size in fi_getinfo's hints";
                log!(Warn, provider, EpData, "{advice}");
                return Err(Error::OPNOTSUPP);
            }
            if len > link.largest_message() {
                return Err(Error::MSGSIZE);
            }
            let to = vector.as_ref().and_then(|it| it.address(request.to)).ok_or(Error::INVAL)?;
            if transmit.reports(request.flags) && transmit.is_backlogged() {
                return Err(Error::AGAIN);
            }
            let memory = payload.host_iovecs(0, len).ok_or(Error::INVAL)?;
            link.send(&to, &memory, data).inspect_err(|&error| {
                if error != Error::AGAIN {
                    log!(Warn, provider, EpData, "cannot send to {to}: {error}");
                }
            })?;
            transmit.succeed(request.tx_info(), (FI_MSG | FI_SEND, Counted::Message), len);
            Ok(())
        })
    }

    pub fn receives(&self) -> Result<Arc<ReceiveQueue>> {
        self.when(true, |state| Ok(state.receives.arc().clone()))
    }
}

impl State {
    fn check_free(&mut self, flags: u64, is_taken: impl Fn(&Completer) -> bool) -> Result<()> {
        if flags & (FI_SEND | FI_RECV) == 0 {
            return Err(Error::BADFLAGS);
        }
        if self.ports(flags).any(|port| is_taken(port)) { Err(Error::INVAL) } else { Ok(()) }
    }

    fn ports(&mut self, flags: u64) -> impl Iterator<Item = &mut Completer> {
        let sides = [(FI_SEND, &mut self.transmit), (FI_RECV, &mut self.receive)];
        sides.into_iter().filter_map(move |(side, port)| (flags & side != 0).then_some(port))
    }

    /// Moves one datagram into the oldest receive. `None` if either is missing.
    fn receive_one(&self, caps: u64) -> Option<()> {
        let receives = &mut self.receives.posted.lock().receives;
        let buffers = &receives.front().filter(|_| !self.receive.is_backlogged())?.buffers;
        let arrival = self.link.receive(&buffers.host_iovecs_mut(0, buffers.len())?)?;
        self.end_receive(&receives.pop_front()?, arrival, caps);
        Some(())
    }

    fn end_receive(&self, receive: &Receive, Arrival { len, sender, data }: Arrival, caps: u64) {
        let (mut completion, overflow) =
            (receive.completion(), len.saturating_sub(receive.buffers.len()));
        completion.len = len - overflow;
        if let Some(data) = data {
            (completion.flags, completion.data) = (completion.flags | FI_REMOTE_CQ_DATA, data);
        }
        let vector = self.vector.as_ref().filter(|_| caps & FI_SOURCE != 0);
        let source = vector.and_then(|vector| vector.source(&sender));
        completion.source = source.unwrap_or(FI_ADDR_NOTAVAIL);
        let failure = if overflow > 0 {
            let text = format!("{sender}: its datagram of {len} bytes met a smaller buffer");
            CqErrEntry { overflow, ..Failure::new(Error::TRUNC, text).entry(completion) }
        } else if source.is_none() && caps & FI_SOURCE_ERR != 0 {
            let entry = Failure::from(Error::ADDRNOTAVAIL).entry(completion);
            CqErrEntry { sender: Some(sender), ..entry }
        } else {
            if self.receive.reports(receive.flags) {
                self.receive.report(completion);
            }
            return self.receive.count(Counted::Message, len);
        };
        self.receive.fail(Some(Counted::Message), failure);
    }
}

impl Progress for Datagram {
    fn progress(&self) {
        let _ =
            self.when(true, |state| Ok((0..BATCH).try_for_each(|_| state.receive_one(self.caps))));
    }

    fn arm(&self, waker: &Arc<EventFd>) -> bool {
        let armed = self.when(true, |state| {
            let mut posted = state.receives.posted.lock();
            let is_wanted = !posted.receives.is_empty();
            if !is_wanted && !posted.wakers.iter().any(|known| Arc::ptr_eq(known, waker)) {
                posted.wakers.push(waker.clone());
            }
            match (state.is_watched, is_wanted) {
                (false, true) => self.watchlist.add(state.link.fd(), 0)?,
                (true, false) => self.watchlist.remove(state.link.fd()),
                _ => {}
            }
            state.is_watched = is_wanted;
            Ok(())
        });
        matches!(armed, Ok(()) | Err(Error::OPBADSTATE))
    }

    fn is_stalled(&self) -> bool {
        self.when(true, |state| Ok(state.receive.is_backlogged())) == Ok(true)
    }

    fn watchlist(&self) -> &Arc<Watchlist> {
        &self.watchlist
    }
}
