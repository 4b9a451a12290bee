//! Making channels: listening, dialling, and the handshake that opens a connected queue pair.
//!
//! An endpoint that also has tcp goes by its tcp address. So a caller like it first asks there for
//! the verbs address, and at any failure before the channel is open it uses tcp instead.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use super::card::{Opener, Port};
use super::link::{Channel, Link};
use super::manager::{Event, Id, Manager, Step};
use super::queues::Queues;
use super::sender::Sender;
use super::{Outcome, blame_descriptors, shortage};
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::link::api::{Fault, Identity, Violation};
use crate::link::handshake::{Handshake, Role};
use crate::link::hello::{self, GREETING_SIZE, Greeting, PREAMBLE_SIZE, Refusal};
use crate::link::token::Token;
use crate::provider::Provider;
use crate::sys::clock::{self, SECOND};
use crate::sys::random;
use crate::sys::socket::Socket;

/// The owner of the listener's id: no channel.
const NOBODY: usize = usize::MAX;
const EVENTS_PER_POLL: usize = 64;
/// InfiniBand's reason for a rejection where nobody listens.
const NO_SUCH_SERVICE: i32 = 8;
/// A busy listener's kernel rejects the callers that overflow its backlog, so they try again.
const REDIAL_PAUSE: u64 = SECOND / 2;
const MOST_REDIALS: u32 = 2000;
/// The kernel gives up on a silent host within two minutes. It gives a quarter of an hour to one
/// whose kernel has the request, and whose program may be computing for longer still.
const HEARD_AFTER: u64 = 300 * SECOND;

pub struct Listener {
    id: Option<Id>,
    pub address: SocketAddr,
    pub manager: Arc<Manager>,
    port: Port,
    open_card: Opener,
    pub has_one_peer: bool,
}

impl Listener {
    pub fn new(open_card: Opener, manager: &Arc<Manager>, wanted: SocketAddr) -> Result<Self> {
        let id = manager.new_id(NOBODY)?;
        let (port, address) = id.bind(wanted)?;
        Ok(Self {
            id: Some(id),
            address,
            manager: manager.clone(),
            port,
            open_card,
            has_one_peer: false,
        })
    }

    pub fn listen(&self) -> Result<()> {
        self.id.as_ref().map_or(Ok(()), Id::listen)
    }

    pub fn stop(&mut self) {
        self.id = None;
    }
}

/// The question to a peer's tcp port, and as much of the answer as has come.
struct Enquiry {
    socket: Socket,
    is_sent: bool,
    answer: Vec<u8>,
}

impl Enquiry {
    fn advance(&mut self) -> Outcome<Option<Identity>> {
        let mut bytes = [0; GREETING_SIZE];
        let moved = match self.is_sent {
            false => self.socket.send(&Refusal::Enquiry.encode()),
            true => self.socket.receive(&mut bytes),
        };
        match moved {
            Err(Error::AGAIN) => Ok(None),
            Err(_) | Ok(0) => Err(Fault::new(Error::NODEV, "it has no RDMA device")),
            Ok(_) if !std::mem::replace(&mut self.is_sent, true) => Ok(None),
            Ok(len) => {
                self.answer.extend(&bytes[..len]);
                Ok(Greeting::decode(&self.answer)?.map(|greeting| greeting.identity))
            }
        }
    }
}

pub struct Dial {
    /// The verbs address, once there is no enquiry.
    to: SocketAddr,
    enquiry: Option<Enquiry>,
    /// Who gave us the verbs address over tcp. Another fabric may have the same addresses.
    expected: Option<Identity>,
    fallback: Option<SocketAddr>,
    redials: u32,
    paused_until: Option<u64>,
    /// When the latest request left.
    asked_at: u64,
}

impl Dial {
    pub fn fallback(&self) -> Option<SocketAddr> {
        self.fallback
    }

    pub fn forget_fallback(&mut self) {
        (self.fallback, self.expected) = (None, None);
    }

    pub fn expected(&self) -> Option<&Identity> {
        self.expected.as_ref()
    }

    pub fn expect(&mut self, peer: Identity) {
        self.expected = Some(peer);
    }
}

/// Reads the start of a greeting, which is all that a request or a rejection has room for.
fn check_preamble(data: &[u8]) -> Outcome<()> {
    let mut whole = [0; GREETING_SIZE];
    whole.iter_mut().zip(data).take(PREAMBLE_SIZE).for_each(|(to, from)| *to = *from);
    let is_refusal = whole[..PREAMBLE_SIZE] != hello::preamble()[..PREAMBLE_SIZE];
    if is_refusal { Greeting::decode(&whole).map(drop) } else { Ok(()) }
}

impl Link {
    /// With a `socket` that is calling it, `to` is the peer's tcp address.
    pub fn dial(&mut self, to: SocketAddr, socket: Option<Socket>) -> Outcome<usize> {
        let index = self.channels.vacant_key();
        let (mut enquiry, mut id) = (None, None);
        let fallback = socket.as_ref().map(|_| to);
        if let Some(socket) = socket {
            let token = Token::VerbsEnquiry(index).encode();
            let watched = self.watchlist.add(socket.raw(), token);
            let watched =
                watched.and_then(|()| self.watchlist.watch_output(socket.raw(), token, true));
            watched.map_err(Fault::dialling)?;
            enquiry = Some(Enquiry { socket, is_sent: false, answer: Vec::new() });
        } else {
            id = Some(self.resolve(index, to)?);
        }
        let mut channel = Channel::default();
        channel.id = id;
        channel.dial = Some(Dial {
            to,
            enquiry,
            expected: None,
            fallback,
            redials: 0,
            paused_until: None,
            asked_at: 0,
        });
        Ok(self.channels.insert(channel))
    }

    fn resolve(&mut self, index: usize, to: SocketAddr) -> Outcome<Id> {
        self.make_queues()?;
        let mut from = self.listener.address;
        from.set_port(0);
        let id = self.listener.manager.new_id(index);
        let id = id.map_err(|error| Fault::os("cannot connect", error))?;
        id.resolve_address(from, to).map_err(|error| {
            Fault::new(Error::HOSTUNREACH, format!("no RDMA path leads to it: {error}"))
        })?;
        Ok(id)
    }

    fn resolve_or_fail(&mut self, index: usize, to: SocketAddr) {
        match self.resolve(index, to) {
            Ok(id) => self.channels[index].id = Some(id),
            Err(fault) => self.fail(index, fault),
        }
    }

    pub fn serve_enquiry(&mut self, index: usize) {
        let dial = self.channels.get_mut(index).and_then(|channel| channel.dial.as_mut());
        let Some(dial) = dial else { return };
        let Some(enquiry) = &mut dial.enquiry else { return };
        let (answer, socket) = (enquiry.advance(), enquiry.socket.raw());
        let token = Token::VerbsEnquiry(index).encode();
        let watched = self.watchlist.watch_output(socket, token, !enquiry.is_sent);
        let watched = watched.map_err(|error| Fault::os("cannot watch a socket", error));
        let Some(answer) = watched.and(answer).transpose() else { return };
        self.watchlist.remove(socket);
        dial.enquiry = None;
        match answer.map(|peer| (peer.address.ip(), peer.incarnation)) {
            Ok((Some(to), incarnation)) => {
                dial.expect(Identity { address: Address::Ip(dial.to), incarnation });
                dial.to = to;
                self.resolve_or_fail(index, to);
            }
            Ok((None, _)) => self.fail(index, Violation("a verbs address that is not IP").into()),
            Err(fault) => self.fail(index, fault),
        }
    }

    pub fn redial_paused(&mut self, now: u64) {
        let paused = self.channels.iter().filter_map(|(index, channel)| {
            channel.dial.as_ref().and_then(|dial| Some((index, dial.to, dial.paused_until?)))
        });
        for (index, to, until) in paused.collect::<Vec<_>>() {
            if until > now {
                self.look_again_in(until - now);
            } else if let Some(dial) = &mut self.channels[index].dial {
                dial.paused_until = None;
                self.resolve_or_fail(index, to);
            }
        }
    }

    fn make_queues(&mut self) -> Outcome<&mut Queues> {
        let queues = match self.queues.take() {
            Some(queues) => queues,
            None => {
                let Listener { open_card, port, has_one_peer, .. } = &self.listener;
                let queues =
                    Queues::new(*open_card, port, *has_one_peer).map_err(blame_descriptors)?;
                let added =
                    self.watchlist.add(queues.card.event_fd(), Token::VerbsCompletions.encode());
                added.map_err(|error| Fault::os("cannot watch the RDMA device", error))?;
                queues
            }
        };
        Ok(self.queues.insert(queues))
    }

    /// Gives a channel its queue pair, and returns how many RDMA reads it can have under way.
    fn add_pair(&mut self, index: usize) -> Outcome<u8> {
        let queues = self.make_queues()?;
        let pair = queues.card.create_pair();
        let reads = queues.sizes.reads;
        let pair = pair.map_err(|error| shortage("cannot make a queue pair", error))?;
        self.pairs_made = self.pairs_made.wrapping_add(1);
        self.by_pair.insert(pair.number(), index);
        let id = u64::from(self.pairs_made) << 32 | index as u64;
        self.channels[index].sender = Some(Sender::new(pair, id));
        Ok(reads)
    }

    pub fn take_connection_events(&mut self) {
        for _ in 0..EVENTS_PER_POLL {
            match self.listener.manager.next_event() {
                None => return,
                Some(Event::Request { id, data, reads }) => self.answer(id, &data, reads),
                Some(Event::Step(index, step)) => {
                    if self.channels.contains(index)
                        && !self.has_failed(index)
                        && let Err(fault) = self.take_step(index, step)
                    {
                        self.fail(index, fault);
                    }
                }
            }
        }
    }

    fn answer(&mut self, mut id: Id, data: &[u8], their_reads: u8) {
        let index = self.channels.insert(Channel::default());
        id.set_owner(index);
        let accepted = check_preamble(data).and_then(|()| {
            let reads = self.add_pair(index)?.min(their_reads);
            self.start_handshake(index, Role::Answerer)?;
            let sender = self.channels[index].sender.as_ref().expect("it has just been added");
            id.accept(&*sender.pair, reads).map_err(|error| Fault::os("cannot accept", error))
        });
        match accepted {
            Ok(()) => self.channels[index].id = Some(id),
            Err(fault) => {
                log!(Warn, Provider::Verbs, EpCtrl, "refused a caller: {}", fault.cause);
                let refusal = if fault.error == Error::NOMEM {
                    Refusal::LockedMemory
                } else {
                    Refusal::of(&fault)
                };
                id.reject(&refusal.encode()[..PREAMBLE_SIZE]);
                self.disconnect(index);
                self.channels.remove(index);
            }
        }
    }

    fn take_step(&mut self, index: usize, step: Step) -> Outcome<()> {
        let reads = if matches!(step, Step::RouteResolved) { self.add_pair(index)? } else { 0 };
        let channel = &mut self.channels[index];
        let (Some(id), pair) = (&channel.id, channel.sender.as_ref().map(|it| &*it.pair)) else {
            return Ok(());
        };
        let refused = |error| Fault::os("cannot connect", error);
        match (step, pair, &mut channel.dial) {
            (Step::AddressResolved, ..) => id.resolve_route().map_err(refused),
            (Step::RouteResolved, Some(pair), Some(dial)) => {
                dial.asked_at = clock::now();
                id.connect(pair, reads, &hello::preamble()[..PREAMBLE_SIZE]).map_err(refused)
            }
            (Step::Accepted, Some(pair), _) => {
                id.establish(pair).map_err(refused)?;
                self.start_handshake(index, Role::Caller)
            }
            (Step::Rejected(NO_SUCH_SERVICE, _), ..) => Err(Fault::dialling(Error::CONNREFUSED)),
            (Step::Rejected(_, data), ..) if data.iter().any(|&byte| byte != 0) => {
                check_preamble(&data).and(Err(refused(Error::CONNREFUSED)))
            }
            (Step::Rejected(..), _, Some(dial)) if dial.redials < MOST_REDIALS => {
                dial.redials += 1;
                self.redial_later(index);
                Ok(())
            }
            (Step::Unanswered(_), _, Some(dial)) if clock::now() - dial.asked_at > HEARD_AFTER => {
                self.redial_later(index);
                Ok(())
            }
            (Step::Rejected(..), ..) => Err(Fault::hang_up(false)),
            (Step::Failed(fault) | Step::Unanswered(fault), ..) => Err(fault),
            _ => Ok(()),
        }
    }

    fn redial_later(&mut self, index: usize) {
        self.disconnect(index);
        if let Some(dial) = &mut self.channels[index].dial {
            log!(Info, Provider::Verbs, EpCtrl, "{} is busy, so it is called again", dial.to);
            dial.paused_until = Some(clock::now() + REDIAL_PAUSE);
            self.look_again_in(REDIAL_PAUSE);
        }
    }

    fn start_handshake(&mut self, index: usize, role: Role) -> Outcome<()> {
        let nonce = random::bytes().map_err(|error| Fault::os("no random numbers", error))?;
        let (channel, secret) = (&mut self.channels[index], self.secret.clone());
        let output = &mut channel.unsent_greeting;
        channel.handshake = Some(Box::new(Handshake::start(
            role,
            (&self.identity, Default::default()),
            secret,
            nonce,
            output,
        )));
        self.set_to_work(index);
        self.plan_keepalive();
        Ok(())
    }

    /// Takes a greeting, and returns the peer if that has opened the channel.
    #[cold]
    pub fn shake_hands(&mut self, index: usize, greeting: &[u8]) -> Outcome<Option<Identity>> {
        let channel = &mut self.channels[index];
        let handshake = channel.handshake.as_mut().filter(|it| greeting.len() == it.missing());
        let handshake = handshake.ok_or(Violation("a greeting that is out of place"))?;
        let peer = match handshake.receive(greeting, &mut channel.unsent_greeting) {
            Ok(()) => handshake.peer().cloned(),
            Err(fault) if handshake.role() == Role::Caller => return Err(fault),
            // Hanging up could overtake the reason, so that is left to the caller.
            Err(fault) => {
                log!(Warn, Provider::Verbs, EpCtrl, "refused a caller: {}", fault.cause);
                channel.unsent_greeting = Refusal::of(&fault).encode().into();
                channel.handshake = None;
                None
            }
        };
        if let Some(peer) = &peer {
            let expected = channel.dial.as_ref().and_then(Dial::expected);
            if expected.is_some_and(|expected| expected.incarnation != peer.incarnation) {
                return Err(Fault::new(
                    Error::HOSTUNREACH,
                    "another endpoint has its verbs address",
                ));
            }
            (channel.is_open, channel.handshake, channel.dial) = (true, None, None);
        }
        self.set_to_work(index);
        Ok(peer.map(|peer| self.as_seen_from_here(peer)))
    }

    /// A link-local address holds an interface number, and the peer's numbers are not ours.
    fn as_seen_from_here(&self, mut peer: Identity) -> Identity {
        if let (Address::Ip(SocketAddr::V6(theirs)), Address::Ip(SocketAddr::V6(ours))) =
            (&mut peer.address, &self.identity.address)
            && theirs.scope_id() != 0
        {
            theirs.set_scope_id(ours.scope_id());
        }
        peer
    }
}
