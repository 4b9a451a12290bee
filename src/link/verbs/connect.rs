//! Making lanes: listening, connecting, and the handshake that opens a connected queue pair.
//!
//! An endpoint that also has tcp goes by its tcp address. So a caller like it first asks there for
//! the verbs address, and at any failure before the lane is open it uses tcp instead.
#![forbid(unsafe_code)]

use std::net::SocketAddr;

use super::card::Purpose;
use super::link::{Lane, Link, strip_mark};
use super::manager::{Event, Id, Step};
use super::queues::Queues;
use super::rails::NOBODY;
use super::sender::Sender;
use super::{COMPLETIONS, DEVICE, ENQUIRY, Outcome, blame_descriptors, lane_id, shortage};
use crate::address::Address;
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Identity, LaneError, Shard, Violation};
use crate::link::handshake::{self, Handshake, Role};
use crate::link::hello::{self, HELLO_SIZE, Hello, PREAMBLE_SIZE, Refusal};
use crate::link::listener::CALLER_PATIENCE;
use crate::mem::kept;
use crate::provider::Provider;
use crate::sys::clock::{self, SECOND};
use crate::sys::random;
use crate::sys::socket::Socket;

const EVENTS_PER_POLL: usize = 64;
/// InfiniBand's reason for a rejection where nobody listens.
const NO_SUCH_SERVICE: i32 = 8;
/// A busy listener's kernel rejects the callers that overflow its backlog, so they try again.
const RETRY_PAUSE: u64 = SECOND / 2;
const MOST_RETRIES: u32 = 2000;
/// Requests that went unanswered and are made again. Each pause is up to twice the one before.
const MOST_TIMEOUTS: u32 = 3;
const FIRST_TIMEOUT_PAUSE: u64 = SECOND / 4;
/// The kernel gives up on a silent host within two minutes. It gives a quarter of an hour to one
/// whose kernel has the request, and whose program may be computing for longer still.
pub const HEARD_AFTER: u64 = 300 * SECOND;

/// The question to a peer's tcp port, and as much of the answer as has come.
struct Enquiry {
    socket: Socket,
    shard: Shard,
    is_sent: bool,
    answer: Vec<u8>,
}

impl Enquiry {
    fn advance(&mut self) -> Outcome<Option<Identity>> {
        let mut bytes = [0; HELLO_SIZE];
        let moved = match self.is_sent {
            false => self.socket.send(&Refusal::Enquiry.encode_for(self.shard)),
            true => self.socket.receive(&mut bytes),
        };
        match moved {
            Err(Error::AGAIN) => Ok(None),
            Err(_) | Ok(0) => Err(LaneError::new(Error::NODEV, "it has no RDMA device")),
            Ok(_) if !std::mem::replace(&mut self.is_sent, true) => Ok(None),
            Ok(len) => {
                self.answer.extend(&bytes[..len]);
                Ok(Hello::decode(&self.answer)?.map(|hello| hello.identity))
            }
        }
    }
}

pub struct Attempt {
    /// The verbs address, once there is no enquiry.
    to: SocketAddr,
    enquiry: Option<Enquiry>,
    /// Who gave us the verbs address over tcp. Another fabric may have the same addresses.
    pub expected: Option<Identity>,
    pub fallback: Option<(SocketAddr, Shard)>,
    retries: u32,
    timeouts: u32,
    paused_until: Option<u64>,
    /// When the latest request left.
    pub asked_at: u64,
}

impl Attempt {
    fn new(to: SocketAddr) -> Self {
        let (enquiry, expected, fallback, paused_until) = Default::default();
        let (retries, timeouts, asked_at) = Default::default();
        Self { to, enquiry, expected, fallback, retries, timeouts, paused_until, asked_at }
    }
}

/// Reads the start of a hello, which is all that a request or a rejection has room for.
fn check_preamble(data: &[u8]) -> Outcome<()> {
    let mut whole = [0; HELLO_SIZE];
    whole.iter_mut().zip(data).take(PREAMBLE_SIZE).for_each(|(to, from)| *to = *from);
    let is_refusal = whole[..PREAMBLE_SIZE] != hello::preamble()[..PREAMBLE_SIZE];
    if is_refusal { Hello::decode(&whole).map(drop) } else { Ok(()) }
}

impl Link {
    /// With a `socket` that is calling it, `to` is the peer's tcp address.
    pub fn attempt(
        &mut self,
        to: SocketAddr,
        socket: Option<(Socket, Shard)>,
        expected: Option<Identity>,
    ) -> Outcome<usize> {
        let index = self.lanes.vacant_key();
        let (mut lane, mut enquiry) = (Lane::default(), None);
        let fallback = socket.as_ref().map(|&(_, shard)| (to, shard));
        if let Some((socket, shard)) = socket {
            let (fd, token) = (socket.raw(), lane_id(index).token(ENQUIRY));
            self.watchlist.add(fd, token).map_err(LaneError::connecting)?;
            self.watchlist.watch_output(fd, token, true).map_err(LaneError::connecting)?;
            enquiry = Some(Enquiry { socket, shard, is_sent: false, answer: Vec::new() });
        } else {
            lane.id = Some(self.resolve(index, 0, to)?);
        }
        lane.attempt = Some(Attempt { enquiry, expected, fallback, ..Attempt::new(to) });
        Ok(self.lanes.insert(lane))
    }

    /// For a joiner, whose lane decides when to try again.
    pub fn attempt_once(&mut self, rail: usize, to: SocketAddr) -> Outcome<usize> {
        let id = Some(self.resolve(self.lanes.vacant_key(), rail, to)?);
        let mut lane = Lane::default();
        let attempt =
            Attempt { retries: MOST_RETRIES, timeouts: MOST_TIMEOUTS, ..Attempt::new(to) };
        (lane.id, lane.rail, lane.attempt) = (id, rail, Some(attempt));
        Ok(self.lanes.insert(lane))
    }

    fn resolve(&mut self, index: usize, rail: usize, to: SocketAddr) -> Outcome<Id> {
        self.make_queues(rail)?;
        let mut from = self.rails[rail].address;
        from.set_port(0);
        let id = self.rails.manager.new_id(index);
        let id = id.and_then(|id| id.set_traffic_class(self.rails.traffic_class).map(|()| id));
        let id = id.map_err(|error| LaneError::os("cannot connect", error))?;
        id.resolve_address(from, to).map_err(|error| {
            LaneError::new(Error::HOSTUNREACH, format!("no RDMA path leads to it: {error}"))
        })?;
        Ok(id)
    }

    fn resolve_or_fail(&mut self, index: usize, to: SocketAddr) {
        match self.resolve(index, self.lanes[index].rail, to) {
            Ok(id) => self.lanes[index].id = Some(id),
            Err(fault) => self.fail(index, fault),
        }
    }

    pub fn serve_enquiry(&mut self, index: usize) {
        let attempt = self.lanes.get_mut(index).and_then(|lane| lane.attempt.as_mut());
        let Some(attempt) = attempt else { return };
        let Some(enquiry) = &mut attempt.enquiry else { return };
        let (answer, socket) = (enquiry.advance(), enquiry.socket.raw());
        let token = lane_id(index).token(ENQUIRY);
        let watched = self.watchlist.watch_output(socket, token, !enquiry.is_sent);
        let watched = watched.map_err(|error| LaneError::os("cannot watch a socket", error));
        let Some(answer) = watched.and(answer).transpose() else { return };
        self.watchlist.remove(socket);
        attempt.enquiry = None;
        match answer.map(|peer| (peer.address.ip(), peer.incarnation)) {
            Ok((Some(to), incarnation)) => {
                attempt.expected = Some(Identity { address: Address::Ip(attempt.to), incarnation });
                attempt.to = to;
                self.resolve_or_fail(index, to);
            }
            Ok((None, _)) => self.fail(index, Violation("a verbs address that is not IP").into()),
            Err(fault) => self.fail(index, fault),
        }
    }

    pub fn retry_paused(&mut self, now: u64) {
        let paused = self.lanes.iter().filter_map(|(index, lane)| {
            let attempt = lane.attempt.as_ref()?;
            Some((index, attempt.to, attempt.paused_until?))
        });
        for (index, to, until) in paused.collect::<Vec<_>>() {
            if until > now {
                self.look_again_in(until - now);
            } else if let Some(attempt) = &mut self.lanes[index].attempt {
                attempt.paused_until = None;
                self.resolve_or_fail(index, to);
            }
        }
    }

    fn make_queues(&mut self, place: usize) -> Outcome<&mut Queues> {
        let (domain, has_one_peer, slot_size) =
            (self.rails.domain, self.rails.has_one_peer, self.rails.slot_size());
        let rail = &mut self.rails[place];
        if let Some(ref mut queues) = rail.queues {
            return queues.card.check_device().map(|()| queues);
        }
        let queues =
            Queues::new(&rail.port, domain, has_one_peer, slot_size).map_err(blame_descriptors)?;
        let failed = |error| LaneError::os("cannot watch the RDMA device", error);
        let events = queues.card.watch_device(self.timer.clone()).map_err(failed)?;
        self.watchlist.add(events.raw(), lane_id(place).token(DEVICE)).map_err(failed)?;
        let added = self.watchlist.add(queues.card.event_fd(), lane_id(place).token(COMPLETIONS));
        added.inspect_err(|_| self.watchlist.remove(events.raw())).map_err(failed)?;
        rail.device_events = Some(events);
        Ok(rail.queues.insert(queues))
    }

    /// Gives a lane its queue pair, and returns how many RDMA reads it can have under way.
    fn add_pair(&mut self, index: usize) -> Outcome<u8> {
        let rail = self.lanes[index].rail;
        let queues = self.make_queues(rail)?;
        let pair = kept::make_room(|| queues.card.create_pair(Purpose::Frames));
        let reads = queues.sizes.reads;
        let pair = pair.map_err(|error| shortage("cannot make a queue pair", error))?;
        let receives = queues.receives_for_pair()?;
        self.rails[rail].by_pair.insert(pair.number(), index);
        let id = self.new_request_id(index);
        self.lanes[index].sender.insert(Sender::new(pair, id)).receives = receives;
        Ok(reads)
    }

    pub fn take_connection_events(&mut self) {
        for _ in 0..EVENTS_PER_POLL {
            match self.rails.manager.next_event() {
                None => return,
                Some(Event::Request { id, listener, data, reads }) => {
                    self.answer(id, NOBODY - listener, &data, reads);
                }
                Some(Event::Step(index, Step::HungUp))
                    if self.lanes.get(index).is_some_and(|lane| lane.is_open) =>
                {
                    self.note_hang_up(index);
                }
                Some(Event::Step(index, step)) => {
                    if self.lanes.contains(index)
                        && !self.has_failed(index)
                        && let Err(fault) = self.take_step(index, step)
                    {
                        if fault.error == Error::CONNRESET && self.may_be_dismissed(index) {
                            self.retry_later(index, "has stopped waiting", RETRY_PAUSE);
                        } else {
                            self.note_break(index, fault);
                        }
                    }
                }
            }
        }
    }

    /// Whether our call is so old that a listener with many may have hung up on it.
    fn may_be_dismissed(&self, index: usize) -> bool {
        let lane = &self.lanes[index];
        let is_old = |it: &Attempt| clock::now() - it.asked_at > CALLER_PATIENCE;
        lane.joins.is_none() && lane.sender.is_some() && lane.attempt.as_ref().is_some_and(is_old)
    }

    /// Checks a request that has come to a rail. Only a joiner may come to any but the first.
    fn admit(&mut self, index: usize, rail: usize, request: &[u8]) -> Outcome<()> {
        if let Some(request) = strip_mark(request) {
            return self.admit_joiner(index, Some(rail), request);
        }
        check_preamble(request)?;
        handshake::check_voucher(&self.secret, request.get(PREAMBLE_SIZE..).unwrap_or_default())?;
        if rail == 0 { Ok(()) } else { Err(Violation("a call to a spare card").into()) }
    }

    fn answer(&mut self, mut id: Id, rail: usize, data: &[u8], their_reads: u8) {
        // It calls again, and finds nobody.
        if self.is_closing && strip_mark(data).is_none() {
            return id.reject(&[]);
        }
        let index = self.lanes.insert(Lane::default());
        self.lanes[index].rail = rail;
        id.set_owner(index);
        if self.has_other_routes() {
            id.shorten_timeout();
        }
        let accepted = self.admit(index, rail, data).and_then(|()| {
            let reads = self.add_pair(index)?.min(their_reads);
            self.start_handshake(index, Role::Answerer)?;
            let sender = self.lanes[index].sender.as_ref().expect("it has just been added");
            id.make_ready(&*sender.pair, None)
                .and_then(|()| sender.post_receives())
                .and_then(|()| id.accept(&*sender.pair, reads))
                .map_err(|error| LaneError::os("cannot accept", error))
        });
        match accepted {
            Ok(()) => {
                let lane = &mut self.lanes[index];
                (lane.id, lane.caller_heard_at) = (Some(id), Some(clock::now()));
                self.has_new_callers = true;
            }
            Err(fault) => {
                let refusal = match fault.error {
                    // A joiner would take any other reason for our death.
                    _ if self.detach(index).is_some() => Refusal::Resources,
                    _ if fault == hello::unknown_lane() => Refusal::Unknown,
                    Error::NOMEM => Refusal::LockedMemory,
                    _ => Refusal::of(&fault),
                };
                if refusal != Refusal::Unknown {
                    log!(Warn, Provider::Verbs, EpCtrl, "refused a caller: {}", fault.cause);
                }
                id.reject(&refusal.encode()[..PREAMBLE_SIZE]);
                self.disconnect(index);
                self.lanes.remove(index);
            }
        }
    }

    fn take_step(&mut self, index: usize, step: Step) -> Outcome<()> {
        let reads = if matches!(step, Step::RouteResolved) { self.add_pair(index)? } else { 0 };
        let join = self.lanes[index].joins.map(|join| self.request_to_join(join));
        let (is_hasty, lane) = (self.has_other_routes(), &mut self.lanes[index]);
        let (Some(id), pair) = (&lane.id, lane.sender.as_ref().map(|it| &*it.pair)) else {
            return Ok(());
        };
        let refused = |error| LaneError::os("cannot connect", error);
        match (step, pair, &mut lane.attempt) {
            (Step::AddressResolved, ..) => id.resolve_route().map_err(refused),
            (Step::RouteResolved, Some(pair), Some(attempt)) => {
                attempt.asked_at = clock::now();
                let voucher = handshake::voucher(&self.secret, random::bytes().map_err(refused)?);
                let request = [&hello::preamble()[..PREAMBLE_SIZE], &voucher].concat();
                if is_hasty {
                    id.shorten_timeout();
                }
                id.connect(pair, reads, &join.unwrap_or(request)).map_err(refused)
            }
            (Step::Accepted, Some(pair), _) => {
                id.establish(pair).map_err(refused)?;
                lane.sender.iter().try_for_each(Sender::post_receives).map_err(refused)?;
                self.start_handshake(index, Role::Caller)
            }
            (Step::Rejected(NO_SUCH_SERVICE, _), ..) => {
                Err(LaneError::connecting(Error::CONNREFUSED))
            }
            (Step::Rejected(_, data), ..) if data.iter().any(|&byte| byte != 0) => {
                check_preamble(&data).and(Err(refused(Error::CONNREFUSED)))
            }
            (Step::Rejected(..), _, Some(attempt)) if attempt.retries < MOST_RETRIES => {
                attempt.retries += 1;
                self.retry_later(index, "is busy", RETRY_PAUSE);
                Ok(())
            }
            (Step::Unanswered(_), _, Some(attempt))
                if clock::now() - attempt.asked_at > HEARD_AFTER =>
            {
                self.retry_later(index, "is busy", RETRY_PAUSE);
                Ok(())
            }
            (step @ (Step::Unresolved(_) | Step::Unanswered(_)), _, Some(attempt))
                if attempt.timeouts < MOST_TIMEOUTS =>
            {
                // Ranks that timed out together must not come back together.
                let share = u64::from(random::bytes::<1>().map_or(0, |[byte]| byte));
                let pause = (FIRST_TIMEOUT_PAUSE << attempt.timeouts) * (256 + share) / 512;
                // The kernel has repeated an unanswered request for a minute already.
                let is_long = matches!(step, Step::Unanswered(_));
                attempt.timeouts += if is_long { MOST_TIMEOUTS } else { 1 };
                self.retry_later(index, "has not answered", pause);
                Ok(())
            }
            (Step::Rejected(..) | Step::HungUp, ..) => Err(LaneError::hang_up(false)),
            (Step::Failed(fault) | Step::Unanswered(fault) | Step::Unresolved(fault), ..) => {
                Err(fault)
            }
            _ => Ok(()),
        }
    }

    fn retry_later(&mut self, index: usize, why: &str, pause: u64) {
        self.disconnect(index);
        if let Some(attempt) = &mut self.lanes[index].attempt {
            log!(Info, Provider::Verbs, EpCtrl, "{} {why}, so it is called again", attempt.to);
            attempt.paused_until = Some(clock::now() + pause);
            self.look_again_in(pause);
        }
    }

    pub fn start_handshake(&mut self, index: usize, role: Role) -> Outcome<()> {
        let nonce = random::bytes().map_err(|error| LaneError::os("no random numbers", error))?;
        let own = Hello { nonce, ..Hello::new(&self.identity, 0) };
        let joined = self.lanes[index].joins.as_mut().map(|join| {
            join.greeted_at = Some(clock::now());
            join.lane
        });
        let key = joined.and_then(|lane| Some(self.lanes[lane].session.as_ref()?.key.clone()));
        let (handshake, output) = Handshake::start(role, own, &key.or(self.secret.clone()));
        self.lanes[index].handshake = Some(Box::new(handshake));
        self.lanes[index].unsent_hello.extend(output);
        self.set_to_work(index);
        self.plan_keepalive();
        Ok(())
    }

    /// Takes a hello, and returns the peer if that has opened the lane.
    #[cold]
    pub fn shake_hands(&mut self, index: usize, frame: &[u8]) -> Outcome<Option<Identity>> {
        // Once the lane is open, a hang-up that is waiting here would fail its operations.
        if self.may_be_dismissed(index) {
            self.take_connection_events();
            if self.lanes[index].sender.is_none() {
                return Ok(None);
            }
        }
        let lane = &mut self.lanes[index];
        let handshake = lane.handshake.as_mut().zip(frame.split_at_checked(HELLO_SIZE));
        let (handshake, (hello, offer)) =
            handshake.ok_or(Violation("a greeting that is out of place"))?;
        let peer = match handshake.receive(hello, &mut lane.unsent_hello) {
            Ok(()) => handshake.peer().cloned(),
            Err(fault) if handshake.role() == Role::Caller => return Err(fault),
            // Hanging up could overtake the reason, so that is left to the caller.
            Err(fault) => {
                log!(Warn, Provider::Verbs, EpCtrl, "refused a caller: {}", fault.cause);
                lane.unsent_hello = Refusal::of(&fault).encode().into();
                lane.handshake = None;
                None
            }
        };
        lane.caller_heard_at =
            lane.caller_heard_at.filter(|_| peer.is_none()).map(|_| clock::now());
        if let Some(join) = lane.joins {
            if let Some(peer) = &peer {
                self.session(join.lane).check_joiner(peer)?;
                let lane = &mut self.lanes[index];
                lane.joins.iter_mut().for_each(|join| join.is_proven = true);
                self.has_proven_joiners = true;
                (lane.handshake, lane.attempt) = (None, None);
            }
            self.set_to_work(index);
            return Ok(None);
        }
        if let Some(peer) = &peer {
            let expected = lane.attempt.as_ref().and_then(|attempt| attempt.expected.as_ref());
            if expected.is_some_and(|expected| expected.incarnation != peer.incarnation) {
                let cause = "another endpoint has its verbs address";
                return Err(LaneError::new(Error::HOSTUNREACH, cause));
            }
            (lane.is_open, lane.attempt) = (true, None);
            let handshake = lane.handshake.take();
            self.lanes[index].session = handshake.and_then(|it| self.start_session(&it, offer));
        }
        self.set_to_work(index);
        Ok(match (peer, self.identity.address.ip()) {
            (Some(peer), Some(ours)) => {
                Some(Identity { address: peer.address.in_scope_of(ours), ..peer })
            }
            (peer, _) => peer,
        })
    }
}
