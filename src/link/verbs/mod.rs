//! The verbs link: frames as sends into receive queues, and RDMA for what is large.
//! `docs/verbs.md` is the manual.

mod card;
mod connect;
mod detour;
mod devices;
#[cfg(feature = "verbs")]
mod ibverbs;
mod initiator;
mod jobs;
mod keys;
mod lease;
mod library;
mod link;
pub mod loopback;
mod manager;
mod queues;
mod rails;
mod receives;
mod replay;
mod sender;
mod session;
mod shares;
mod slots;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

pub use self::card::Port;
pub use self::devices::{fastest, usable_interfaces};
use self::lease::JobLease;
use self::link::Link;
use self::rails::Rails;
use self::slots::WIDE_PAYLOAD;
use super::Outcome;
use super::api::{
    FRAME_LIMIT, Fill, Header, Identity, LaneError, LaneId, Shard, Sink, Source, copy_of,
};
use super::caps::{Bounds, Cost, Costs, LinkCaps, LinkFlags, LinkKind};
use super::choice::Listens;
use super::contract::{self, Connected, Event, Opening};
use super::framing::PREFIX_SIZE;
use super::native::{Access, Answer, Lookup, NativeRma};
use super::pace::Pace;
use super::rdma::{Direction, Job, Rdma, Registrar};
use super::resuming::Dial;
use crate::address::Address;
use crate::config::log::log;
use crate::config::settings;
use crate::error::{Error, Result};
use crate::mem::{Backing, Grant, Lease, Protection, Registration, cache};
use crate::provider::Provider;
use crate::sys::poll::EventFd;
use crate::sys::socket::Socket;
use crate::sys::{cancel, rlimit};

/// With its prefix, a piece of a stream fills a whole number of packets.
const STREAM_PIECE: usize = (8 << 10) - PREFIX_SIZE;
/// Ticks after the last traffic for which the completion queues are read in every poll.
const WARM_TICKS: u8 = 3;

/// The roles of its descriptors.
const CONNECTIONS: u8 = 0;
const COMPLETIONS: u8 = 1;
const ENQUIRY: u8 = 2;
const HEALTH: u8 = 3;
const DEVICE: u8 = 4;
const DETOUR: u8 = 5;

fn lane_id(index: usize) -> LaneId {
    LaneId::new(LinkKind::Verbs, index)
}

/// A failure to get something from the card, which most often comes of the locked-memory limit.
fn shortage(doing: &str, error: Error) -> LaneError {
    match (error, rlimit::locked_memory()) {
        (Error::NOMEM | Error::PERM, limit @ ..usize::MAX) => {
            let kib = limit >> 10;
            let cause =
                format!("{doing}: the locked-memory limit (ulimit -l) is {kib} KiB; raise it");
            LaneError::new(Error::NOMEM, cause)
        }
        _ => LaneError::os(doing, error),
    }
}

/// rdma-core reports a device that it has no descriptors to look at as missing.
fn blame_descriptors(fault: LaneError) -> LaneError {
    const MOST_NEEDED: usize = 4;
    if fault.error != Error::NODEV {
        return fault;
    }
    let spare: Result<Vec<_>> = (0..MOST_NEEDED).map(|_| EventFd::new()).collect();
    spare.map_or_else(|error| LaneError::os("cannot open the RDMA device", error), |_| fault)
}

/// Takes an address of an RDMA device. Port 0 takes any.
fn bind(wanted: SocketAddr) -> Outcome<Rails> {
    let manager = devices::open().map_err(blame_descriptors)?;
    Rails::new(manager, wanted).map_err(|error| blame_descriptors(LaneError::os("rdma_cm", error)))
}

/// Takes one for an endpoint that goes by a tcp address: on the device that its domain names, or
/// else on one of the fastest. Among those, that interface's own comes first.
fn bind_beside(tcp: SocketAddr, domain: &str) -> Outcome<Rails> {
    if tcp.ip().is_loopback() {
        return Err(LaneError::new(Error::NODEV, "the endpoint is on loopback"));
    }
    let usable = usable_interfaces()?;
    let named = usable.iter().find(|(_, port)| port.device == domain);
    bind(named.unwrap_or(fastest(&usable, tcp.ip())[0]).0.address)
}

/// Adds the cards that are as fast as the endpoint's own. One that cannot be bound is left out.
fn add_spare_cards(rails: &mut Rails) {
    let (own, wanted) = (rails[0].address, settings::MAX_RAILS.get() - 1);
    for address in devices::spares(own.ip(), &rails[0].port, wanted) {
        let _ = rails.add(address);
    }
}

pub struct Verbs {
    /// Locked for the sake of `lease`; the endpoint's own calls never meet each other.
    link: Arc<Mutex<Link>>,
    /// The card of stripes.
    second: SecondCard,
    /// While it is 0, a completion raises an event.
    warm_ticks: Cell<u8>,
    has_cache: bool,
    /// See `Link::has_detours`.
    has_detours: bool,
    /// Lanes that failed before they opened, and whose end the sink has not heard of. Each must
    /// go on over tcp before this link makes another.
    pub fallbacks: Vec<(LaneId, (SocketAddr, Shard))>,
}

impl Verbs {
    /// `pthread_cancel` cannot act in rdma-core meanwhile.
    #[inline]
    fn locked<R>(&self, call: impl FnOnce(&mut Link) -> R) -> R {
        let _shield = cancel::shield();
        call(&mut self.link.lock())
    }

    /// For a call that may end lanes: brings their fallbacks out, so that a look takes no lock.
    #[inline]
    fn ending_lanes<R>(&mut self, call: impl FnOnce(&mut Link) -> R) -> R {
        let _shield = cancel::shield();
        let mut link = self.link.lock();
        let result = call(&mut link);
        self.fallbacks.append(&mut link.fallbacks);
        self.has_detours = link.has_detours;
        result
    }

    /// With an `enquiry`, `to` is the tcp address that this socket is calling.
    pub fn attempt(&mut self, to: SocketAddr, enquiry: Option<(Socket, Shard)>) -> Connected {
        self.locked(|link| link.attempt(to, enquiry, None)).map(lane_id)
    }

    /// Connects to the verbs address that `peer`, who is known by another, has given.
    pub fn connect_to_device(&mut self, to: SocketAddr, peer: Identity) -> Outcome<LaneId> {
        self.locked(|link| link.attempt(to, None, Some(peer))).map(lane_id)
    }

    pub fn address(&self) -> SocketAddr {
        self.locked(|link| link.rails[0].address)
    }

    pub fn has_lanes(&self) -> bool {
        !self.locked(|link| link.lanes.is_empty())
    }

    /// Before there is any lane: says that there will be only one, which needs fewer buffers.
    pub fn expect_one_peer(&mut self) {
        self.locked(|link| link.rails.has_one_peer = true);
    }

    pub fn stop_listening(&mut self) {
        self.locked(|link| link.rails.stop_listening());
    }

    /// Before there is any lane: lets lanes go on over tcp while no card can carry them.
    pub fn detour_by(&mut self, dial: Dial) {
        self.locked(|link| link.dial = Some(dial));
    }

    /// Takes such a connection from a peer.
    pub fn take_socket(&mut self, socket: Socket) {
        self.locked(|link| link.take_socket(socket));
    }
}

/// Estimates, not measured: 80 ps a byte on a 100 Gb/s wire, to which frames add a copy at each end,
/// and RDMA a round trip and, unless they are cached, a registration at each end.
const FRAMES: Option<Cost> = Some(Cost { fixed_ns: 2000, ps_per_byte: 280 });
const RDMA: Option<Cost> = Some(Cost { fixed_ns: 17_000, ps_per_byte: 80 });
const CACHED: Option<Cost> = Some(Cost { fixed_ns: 6000, ps_per_byte: 80 });

const fn caps_with(rndv_direct: Option<Cost>) -> LinkCaps {
    let costs =
        Costs { eager: FRAMES, rndv_direct, rma_am: FRAMES, rma_direct: RDMA, ..Costs::DEVICE };
    LinkCaps::new(
        "verbs",
        LinkFlags::RDMA,
        costs,
        Bounds { whole: WIDE_PAYLOAD, ..Bounds::RECEIVER_MEMORY },
    )
}

impl contract::Link for Verbs {
    const CAPS: &'static LinkCaps = &caps_with(CACHED);

    fn caps(&mut self, _index: usize) -> &'static LinkCaps {
        if self.has_cache { Self::CAPS } else { const { &caps_with(RDMA) } }
    }

    /// Alone, the link gives the endpoint its port. Beside tcp it is optional.
    #[inline(never)]
    fn open(Opening { identity, choice, watchlist, .. }: Opening<'_>) -> Result<Option<Self>> {
        if !choice.verbs {
            return Ok(None);
        }
        let _shield = cancel::shield();
        let mut wanted = identity.address.ip().ok_or(Error::INVAL)?;
        let only_connects = choice.listens == Listens::Never;
        if only_connects {
            wanted.set_port(0);
        }
        let bound = if choice.tcp { bind_beside(wanted, &choice.domain) } else { bind(wanted) };
        let mut rails = match bound {
            Ok(rails) if choice.tcp || only_connects => rails,
            Ok(rails) => {
                identity.address = Address::Ip(rails[0].address);
                rails
            }
            Err(fault) if choice.tcp => {
                log!(Info, Provider::Hybrid, EpCtrl, "remote peers use tcp: {}", fault.cause);
                return Ok(None);
            }
            Err(fault) => return Err(fault.error),
        };
        let asked = choice.dscp.map(|dscp| dscp << 2);
        rails.traffic_class = u8::try_from(settings::VERBS_TOS.get()).ok().or(asked);
        rails.domain = choice.domain_id;
        let can_resume = choice.listens == Listens::ToAnyone && settings::TCP_RESUME.get();
        if can_resume {
            add_spare_cards(&mut rails);
        }
        if !only_connects {
            rails.listen()?;
        }
        let link = Link::new(rails, can_resume, identity, choice.secret.clone(), watchlist)?;
        watchlist.add(link.rails.manager.fd(), lane_id(0).token(CONNECTIONS))?;
        watchlist.add(link.timer.raw(), lane_id(0).token(HEALTH))?;
        let link = Arc::new(Mutex::new(link));
        lease::deliver_at_exit(&link, super::linger_time());
        let (warm_ticks, has_detours, fallbacks) = Default::default();
        let (second, has_cache) = (SecondCard(link.clone()), cache::is_possible());
        Ok(Some(Self { link, second, warm_ticks, has_cache, has_detours, fallbacks }))
    }

    /// Says goodbye on every connection, and waits until `deadline` for what is undelivered.
    fn close(self, deadline: Instant, _unfinished: &[LaneId]) {
        self.locked(Link::begin_closing);
        loop {
            let late = self.locked(Link::part);
            if late == 0 {
                break;
            }
            if Instant::now() >= deadline {
                let what = format_args!("data that {late} peers did not take within FI_LINGER");
                log!(Warn, Provider::Verbs, EpCtrl, "closed with {what}");
                break;
            }
            std::thread::sleep(lease::PAUSE);
        }
        self.locked(|link| link.alert_losses("closed"));
    }

    #[inline(always)]
    fn is_warm(&self) -> bool {
        self.warm_ticks.get() > 0
    }

    #[inline(never)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let worked = self.ending_lanes(|link| link.poll(sink));
        if worked {
            self.warm_ticks.set(WARM_TICKS);
        }
        worked
    }

    #[inline(never)]
    fn on_event(&mut self, event: Event, sink: &mut impl Sink) -> bool {
        self.ending_lanes(|link| {
            match event.role {
                CONNECTIONS => {
                    link.take_connection_events();
                    link.dismiss_callers(sink);
                }
                ENQUIRY => link.serve_enquiry(event.index),
                HEALTH => link.check_health(),
                DEVICE => link.check_device(),
                DETOUR => {
                    link.serve_detour(event.index, sink);
                    link.dismiss_callers(sink);
                }
                _ => link.rails[event.index].queues.iter().for_each(|it| it.card.take_events()),
            }
            link.poll(sink)
        });
        self.warm_ticks.set(WARM_TICKS);
        false
    }

    #[inline(always)]
    fn needs_events(&self, _worked: bool, _pace: &Pace) -> bool {
        self.has_detours
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        self.warm_ticks.set(WARM_TICKS);
        self.ending_lanes(|link| {
            if link.lanes[index].is_open && !link.lanes[index].is_at_home() {
                link.exhaust(index, sink);
            }
        });
    }

    fn look_for_callers(&mut self, sink: &mut impl Sink) {
        if self.is_warm() {
            self.poll(sink);
        }
    }

    #[inline(always)]
    fn has_fallbacks(&self) -> bool {
        !self.fallbacks.is_empty()
    }

    fn tick(&mut self, _is_armed: bool, _sink: &mut impl Sink) {
        if self.is_warm() {
            let is_cooling = self.locked(|link| {
                let queues = link.rails.iter_mut().filter_map(|rail| rail.queues.as_mut());
                queues.for_each(|queues| queues.may_grow = true);
                self.warm_ticks.get() > 1 || link.arm()
            });
            *self.warm_ticks.get_mut() -= u8::from(is_cooling);
        }
    }

    fn arm(&mut self) -> bool {
        let is_quiet = self.locked(Link::arm);
        self.warm_ticks.set(if is_quiet { 0 } else { WARM_TICKS });
        is_quiet
    }

    /// With no tcp to ask over, an endpoint has only one shard.
    fn connect(&mut self, to: &Address, _: Shard) -> Option<Connected> {
        Some(self.attempt(to.ip()?, None))
    }

    fn describe(&self) -> (&'static str, Option<IpAddr>) {
        (Self::CAPS.name, Some(self.address().ip()))
    }

    fn rdma(&self, index: usize) -> Option<&dyn Rdma> {
        self.locked(|link| link.lanes[index].is_at_home()).then_some(self)
    }

    /// Out of line, like all that `LinkSet` calls here, to keep it out of the other links' way.
    #[inline(never)]
    fn write(&mut self, lane: usize, header: &Header, len: usize, fill: impl Fill) -> Result<bool> {
        self.warm_ticks.set(WARM_TICKS);
        self.locked(|link| link.write(lane, header, len, fill))
    }

    fn send_long(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        self.locked(|link| PREFIX_SIZE + payload.len() <= link.lanes[index].slot_size)
            && self.write(index, header, payload.len(), copy_of(payload)) == Ok(true)
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        // The last piece may fill its slot, which saves 16 KiB a frame for its last few bytes.
        let len = if len <= FRAME_LIMIT { len } else { STREAM_PIECE };
        Ok(if self.write(index, header, len, |to| source.read_at(offset, to))? { len } else { 0 })
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        self.ending_lanes(|link| link.abort(index, fault, sink));
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        self.warm_ticks.set(WARM_TICKS);
        self.locked(|link| link.resume(index, sink));
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        self.locked(Link::end);
    }
}

struct SecondCard(Arc<Mutex<Link>>);

impl Registrar for SecondCard {
    fn register(&self, memory: Grant, backing: Backing<'_>) -> Option<Box<dyn Registration>> {
        let _shield = cancel::shield();
        self.0.lock().rails.get(1)?.queues.as_ref()?.card.register(memory, backing).ok()
    }

    fn protection(&self) -> Option<Arc<dyn Protection>> {
        Some(self.0.lock().rails.get(1)?.queues.as_ref()?.protection.clone())
    }
}

impl Registrar for Verbs {
    fn register(&self, memory: Grant, backing: Backing<'_>) -> Option<Box<dyn Registration>> {
        self.locked(|link| {
            let registered = link.rails.home()?.card.register(memory, backing);
            if let Err(error) = registered
                && error != Error::AGAIN
                && !matches!(backing, Backing::Dmabuf(..))
                && !std::mem::replace(&mut link.has_warned_of_copying, true)
            {
                let cause = shortage("cannot register memory", error).cause;
                log!(Warn, Provider::Verbs, Mr, "copying some large transfers: {cause}");
            }
            registered.ok()
        })
    }

    fn protection(&self) -> Option<Arc<dyn Protection>> {
        self.locked(|link| Some(link.rails.home()?.protection.clone()))
    }
}

impl Rdma for Verbs {
    fn native(&self) -> Option<&dyn NativeRma> {
        Some(self)
    }

    fn stripe(&self, lane: LaneId) -> Option<&dyn Registrar> {
        self.locked(|link| link.wish_for_stripe(lane.index())).then_some(&self.second)
    }

    fn start(&self, lane: LaneId, job: Job) -> Arc<dyn Lease> {
        let index = lane.index();
        let lease = JobLease::new(Arc::downgrade(&self.link), index);
        self.locked(|link| {
            link.start_job(index, job, lease.clone());
        });
        lease
    }
}

impl NativeRma for Verbs {
    fn look_up(&self, lane: LaneId, key: u64) -> Lookup {
        self.locked(|link| link.look_up(lane.index(), key))
    }

    fn answer(&self, lane: LaneId, key: u64, answer: Answer) -> Option<Arc<dyn Lease>> {
        self.locked(|link| link.answer_key(lane.index(), key, answer))
    }

    fn is_ready(&self, lane: LaneId, direction: Direction, latest: u64) -> bool {
        self.warm_ticks.set(WARM_TICKS);
        self.locked(|link| link.is_ready_for(lane.index(), direction, latest))
    }

    fn start_access(&self, lane: LaneId, access: Access<'_>) -> bool {
        self.locked(|link| link.start_access(lane.index(), access))
    }
}
