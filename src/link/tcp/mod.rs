//! The tcp link: making connections, finding the ones with input, and watching their health.

mod burst;
mod call;
mod channel;
mod door;
mod flusher;
pub mod framing;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod handshake;
mod lender;
#[cfg(test)]
mod tests;
mod wire;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

pub use self::call::{Call, Statement, Word};
use self::channel::{Channel, SCRATCH_SIZE};
pub use self::door::Door;
use self::flusher::Parting;
pub use self::handshake::{Role, Secret};
use self::lender::Lender;
use self::wire::Wire;
use super::greeting::{ENQUIRY, Greeting, Refusal};
use super::listener::{self, ACCEPTS_PER_POLL};
use super::token::Token;
use super::transport::{ChannelId, Fault, Header, Identity, LinkKind, Sink, Source, Urgency};
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::sys::clock::{self, SECOND};
use crate::sys::poll::{self, Epoll, Timer};
use crate::sys::socket::Socket;

/// Reads in a row from one socket after which it is read directly, without asking epoll.
const BUSY_AFTER: u32 = 3;
/// And after which it leaves the epoll set, whose bookkeeping delays each arrival.
const UNLISTED_AFTER: u32 = 64;
/// Ticks after the last traffic for which sockets are looked at in every poll.
const WARM_TICKS: u8 = 3;
const HEALTH_PERIOD: Duration = Duration::from_secs(1);
/// Callers that have not finished the handshake: this many are kept for any time, more for
/// `CALLER_PATIENCE`, and none that is a second old when descriptors run out.
const PATIENT_CALLERS: usize = 64;
const CALLER_PATIENCE: u64 = 10 * SECOND;

pub struct Tcp {
    channels: Slab<Channel>,
    warm_ticks: u8,
    polls: u64,
    /// The channel that had input last, and how many times in a row.
    latest: usize,
    streak: u32,
    unlisted: bool,
    held: Vec<usize>,
    /// Channels whose host may not have acknowledged everything. The timer runs while there are any.
    checked: Vec<usize>,
    health_timer: Timer,
    /// Accepted channels, oldest first, that had not finished the handshake when last seen.
    callers: VecDeque<usize>,
    scratch: Vec<u8>,
    listener: Option<Socket>,
    lender: Lender,
    identity: Identity,
    secret: Secret,
    keepalive_seconds: usize,
    linger: Duration,
    epoll: Arc<Epoll>,
    /// The answer to an enquiry: the endpoint under its verbs address.
    pub verbs: Option<Identity>,
}

fn new_socket(address: SocketAddr) -> Result<Socket> {
    Socket::new(if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, libc::SOCK_STREAM)
}

fn tune(socket: &Socket, keepalive_seconds: usize) -> Result<()> {
    socket.set_option(libc::IPPROTO_TCP, libc::TCP_NODELAY, 1)?;
    if keepalive_seconds > 0 {
        // Probes start after half the time and fill the other half. The kernel caps each figure.
        let half = (keepalive_seconds / 2).clamp(1, 32_767) as i32;
        let probes = half.min(5);
        socket.set_option(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1)?;
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPIDLE, half)?;
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPINTVL, half / probes)?;
        socket.set_option(libc::IPPROTO_TCP, libc::TCP_KEEPCNT, probes)?;
    }
    Ok(())
}

/// A socket that is connecting.
pub fn dial(to: SocketAddr) -> Result<Socket> {
    let socket = new_socket(to)?;
    socket.connect(&Address::Ip(to).to_bytes()).map(|()| socket)
}

/// A listening socket and its address. Port 0 takes any in the configured range.
pub fn listen(wanted: SocketAddr) -> Result<(Socket, Address)> {
    let (low, high) = (settings::TCP_PORT_LOW_RANGE.get(), settings::TCP_PORT_HIGH_RANGE.get());
    let last_port = usize::from(u16::MAX);
    let ports = match (usize::from(wanted.port()), low, high) {
        (0, 1.., 0) => low..=last_port,
        (0, _, 1..) => low.max(1)..=high.min(last_port),
        (port, ..) => port..=port,
    };
    for port in ports {
        let mut address = wanted;
        address.set_port(port as u16);
        let socket = new_socket(address)?;
        // A restarted server gets its address back at once.
        socket.set_option(libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
        match socket.bind(&Address::Ip(address).to_bytes()).and_then(|()| socket.listen()) {
            Err(Error::ADDRINUSE) => {}
            bound => {
                let address = Address::from_bytes(&bound.and_then(|()| socket.own_name())?)?;
                return Ok((socket, address));
            }
        }
    }
    Err(Error::ADDRINUSE)
}

impl Tcp {
    pub fn new(
        listener: Option<Socket>,
        identity: &Identity,
        secret: Secret,
        epoll: &Arc<Epoll>,
    ) -> Result<Self> {
        let health_timer = Timer::new()?;
        if let Some(listener) = &listener {
            epoll.add(listener.raw(), Token::TcpListener.encode())?;
        }
        epoll.add(health_timer.raw(), Token::TcpHealth.encode())?;
        Ok(Self {
            channels: Slab::new(),
            warm_ticks: 0,
            polls: 0,
            latest: 0,
            streak: 0,
            unlisted: false,
            held: Vec::new(),
            checked: Vec::new(),
            health_timer,
            callers: VecDeque::new(),
            scratch: Vec::new(),
            lender: Lender::default(),
            listener,
            identity: identity.clone(),
            secret,
            keepalive_seconds: settings::TCP_KEEPALIVE.get(),
            linger: super::linger_time(),
            epoll: epoll.clone(),
            verbs: None,
        })
    }

    fn add(&mut self, socket: Socket, role: Role) -> Result<usize> {
        tune(&socket, self.keepalive_seconds)?;
        let token = Token::TcpChannel(self.channels.vacant_key()).encode();
        let wire = Wire::new(socket, role, (&self.identity, &self.secret), (&self.epoll, token))?;
        let channel = Channel::new(wire, role == Role::Caller);
        flusher::deliver_at_exit(&channel.wire, self.linger);
        self.scratch.resize(SCRATCH_SIZE, 0);
        Ok(self.channels.insert(channel))
    }

    pub fn connect(&mut self, to: SocketAddr) -> std::result::Result<ChannelId, Fault> {
        let dialled = dial(to).and_then(|socket| self.add(socket, Role::Caller));
        let index = dialled.map_err(|error| Fault::os("cannot connect", error))?;
        self.push(index, Urgency::Now);
        Ok(ChannelId::new(LinkKind::Tcp, index))
    }

    /// Makes a channel of a socket that is connected already, and whose end the sink must hear of.
    pub fn adopt(&mut self, socket: Socket, role: Role) -> Result<ChannelId> {
        let index = self.add(socket, role)?;
        self.channels[index].known = true;
        self.push(index, Urgency::Now);
        Ok(ChannelId::new(LinkKind::Tcp, index))
    }

    pub fn stop_listening(&mut self) {
        if let Some(listener) = self.listener.take() {
            self.epoll.remove(listener.raw());
            // Frees the port now, even if a child that has just been forked has a copy.
            listener.shutdown(libc::SHUT_RD);
        }
    }

    pub fn accept(&mut self, sink: &mut impl Sink) {
        for _ in 0..ACCEPTS_PER_POLL {
            let Some(listener) = &self.listener else { return };
            let fd = listener.raw();
            match listener.accept().and_then(|socket| self.add(socket, Role::Answerer)) {
                Ok(index) => {
                    self.callers.push_back(index);
                    self.serve(index, false, sink);
                    self.dismiss_callers(PATIENT_CALLERS, CALLER_PATIENCE, sink);
                }
                Err(error) if listener::is_out_of_descriptors(error) => {
                    // The kernel reports this before it looks whether anybody is calling.
                    if poll::is_ready(fd, libc::POLLIN)
                        && !self.dismiss_callers(0, SECOND, sink)
                        && let Some(listener) = &self.listener
                    {
                        listener::turn_away(listener);
                    }
                    return;
                }
                Err(_) => return,
            }
        }
    }

    /// Drops the oldest silent callers until `keep` are left, and returns whether it dropped any.
    fn dismiss_callers(&mut self, keep: usize, patience: u64, sink: &mut impl Sink) -> bool {
        self.callers.retain(|&index| !self.channels[index].known);
        let mut dismissed = false;
        while self.callers.len() > keep
            && let Some(&index) = self.callers.front()
            && clock::coarse() - self.channels[index].made_at > patience
        {
            self.remove(
                index,
                Fault::new(Error::TIMEDOUT, "it never finished its handshake"),
                sink,
            );
            dismissed = true;
        }
        dismissed
    }

    #[inline]
    pub fn write(
        &mut self,
        index: usize,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        self.channels[index].wire.lock().append(header, len, fill)
    }

    pub fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.channels[index].wire.lock().stream((header, &mut self.lender), source, offset, len)
    }

    #[inline(never)]
    pub fn push(&mut self, index: usize, urgency: Urgency) {
        let is_left = self.channels[index].push(urgency, self.polls);
        self.note_push(index, is_left);
    }

    /// `write` and `push` in one turn of the channel's lock.
    #[inline(never)]
    pub fn send(
        &mut self,
        index: usize,
        header: &Header,
        payload: &[u8],
        urgency: Urgency,
    ) -> bool {
        let is_left = self.channels[index].send((header, payload), urgency, self.polls);
        is_left.map(|is_left| self.note_push(index, is_left)).is_some()
    }

    #[inline(always)]
    fn note_push(&mut self, index: usize, is_left: bool) {
        self.warm_ticks = WARM_TICKS;
        let channel = &mut self.channels[index];
        if is_left && !std::mem::replace(&mut channel.held, true) {
            self.held.push(index);
        }
        if channel.unanswered.is_none() {
            channel.unanswered = Some(0);
            if self.checked.is_empty() {
                self.health_timer.start(HEALTH_PERIOD);
            }
            self.checked.push(index);
        }
    }

    /// Whether there has been traffic lately, so that more is likely.
    #[inline(always)]
    pub fn is_warm(&self) -> bool {
        self.warm_ticks > 0
    }

    /// Whether `poll` reads the socket that most input comes on.
    pub fn has_busy_socket(&self) -> bool {
        self.streak >= BUSY_AFTER
    }

    /// Sends what was held back and reads the busy socket.
    #[inline(never)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.flush_held();
        if !self.has_busy_socket() {
            return false;
        }
        if self.streak >= UNLISTED_AFTER && !std::mem::replace(&mut self.unlisted, true) {
            self.epoll.remove(self.channels[self.latest].wire.socket.raw());
        }
        self.read(self.latest, sink)
    }

    pub fn flush_held(&mut self) {
        self.polls += 1;
        let channels = &mut self.channels;
        self.held.retain(|&index| {
            let channel = &mut channels[index];
            channel.held = channel.push(Urgency::Now, 0);
            channel.held
        });
    }

    /// Ends the special treatment of the busy socket.
    fn end_streak(&mut self) {
        self.streak = 0;
        if std::mem::take(&mut self.unlisted) {
            let wire = &self.channels[self.latest].wire;
            if let Err(error) =
                self.epoll.add(wire.socket.raw(), Token::TcpChannel(self.latest).encode())
            {
                // Unwatched, it would hang for ever. The next health check removes it.
                wire.lock().fail(Fault::os("cannot watch its socket", error));
                self.push(self.latest, Urgency::Now);
            }
        }
    }

    /// Handles what epoll reported for a channel.
    pub fn serve(&mut self, index: usize, writable: bool, sink: &mut impl Sink) {
        let Some(channel) = self.channels.get_mut(index) else { return };
        if writable {
            channel.wire.watch_output(false);
        }
        if !channel.open {
            if let Err(fault) = channel.shake_hands(ChannelId::new(LinkKind::Tcp, index), sink) {
                return self.remove(index, fault, sink);
            }
            if !channel.open {
                return;
            }
            self.push(index, Urgency::Now);
        }
        self.read(index, sink);
    }

    /// A system call spoils the prediction of every return after it, so `poll` ends in this call.
    #[inline(never)]
    fn read(&mut self, index: usize, sink: &mut impl Sink) -> bool {
        match self.channels[index].read(
            ChannelId::new(LinkKind::Tcp, index),
            &mut self.scratch,
            sink,
        ) {
            Ok(false) => return false,
            Ok(true) => {
                if index != self.latest {
                    self.end_streak();
                    self.latest = index;
                }
                self.streak = self.streak.saturating_add(1);
                self.warm_ticks = WARM_TICKS;
            }
            Err(fault) => self.remove(index, fault, sink),
        }
        true
    }

    pub fn abort(&mut self, index: usize, fault: Fault, sink: &mut impl Sink) {
        let channel = &mut self.channels[index];
        if channel.open {
            // The channel is ending for the reason given, whatever this read finds.
            let _ = channel.read(ChannelId::new(LinkKind::Tcp, index), &mut self.scratch, sink);
        }
        self.remove(index, fault, sink);
    }

    #[cold]
    fn remove(&mut self, index: usize, fault: Fault, sink: &mut impl Sink) {
        if index == self.latest {
            (self.streak, self.unlisted) = (0, false);
        }
        let channel = self.channels.remove(index);
        self.epoll.remove(channel.wire.socket.raw());
        self.held.retain(|&held| held != index);
        self.callers.retain(|&caller| caller != index);
        self.checked.retain(|&checked| checked != index);
        if !channel.known && fault.error == ENQUIRY {
            // Silence says that there is no device, and a caller that has gone needs no answer.
            let answer = self.verbs.as_ref().map(|verbs| Greeting::new(verbs, 0).encode());
            let _ = answer.map(|answer| channel.wire.socket.send(&answer));
        // A caller that leaves without a word is a health check, or changed its mind.
        } else if !channel.known && fault.error != Error::CONNRESET {
            let caller =
                channel.remote_end().map_or("a caller".into(), |address| address.to_string());
            log!(Warn, Core, EpCtrl, "refused {caller}: {}", fault.cause);
            listener::refuse(&channel.wire.socket, Refusal::of(&fault));
        }
        channel.wire.lock().fail(fault.clone());
        channel.wire.lock().recall_pages();
        if channel.known {
            sink.closed(ChannelId::new(LinkKind::Tcp, index), fault);
        }
    }

    /// Keepalive does not run while data is in flight, and the kernel's own timeout for that case
    /// also ends connections to a peer that is merely not reading. So this looks for itself.
    pub fn check_health(&mut self, sink: &mut impl Sink) {
        self.health_timer.clear();
        for index in std::mem::take(&mut self.checked) {
            let channel = &mut self.channels[index];
            let (socket, mut outbox) = (&channel.wire.socket, channel.wire.lock());
            let missed =
                channel.unanswered.take().filter(|_| socket.is_unanswered()).map_or(0, |n| n + 1);
            let is_lost = self.keepalive_seconds > 0 && missed >= self.keepalive_seconds;
            if let Some(fault) =
                outbox.fault.clone().or_else(|| is_lost.then(wire::unreachable_host))
            {
                drop(outbox);
                self.abort(index, fault, sink);
            } else if missed > 0 || outbox.unsent() + socket.unacknowledged() > 0 {
                channel.unanswered = Some(missed);
                self.checked.push(index);
            } else {
                outbox.release_memory();
            }
        }
        if !self.checked.is_empty() {
            self.health_timer.start(HEALTH_PERIOD);
        }
    }

    pub fn tick(&mut self) {
        self.warm_ticks = self.warm_ticks.saturating_sub(1);
        if !self.is_warm() {
            self.end_streak();
        }
    }

    pub fn fall_asleep(&mut self) {
        self.end_streak();
        self.flush_held();
    }

    /// Has the epoll set report the channel when more can be written.
    pub fn wait_for_space(&self, index: usize) {
        let wire = &self.channels[index].wire;
        let outbox = wire.lock();
        if outbox.awaited_event() == libc::POLLOUT {
            wire.watch_output(true);
        }
    }

    /// Says goodbye on every connection, and waits until `deadline` for what is unsent.
    pub fn close(self, deadline: Instant) {
        drop(self.listener);
        let known = self.channels.into_iter().filter(|(_, channel)| channel.known);
        let wires: Vec<_> = known.map(|(_, channel)| channel.wire).collect();
        for wire in &wires {
            wire.lock().append_last(&Header { kind: framing::GOODBYE, ..Header::default() });
        }
        let late = flusher::linger(wires.clone(), deadline, Parting::Close).len();
        wires.iter().for_each(|wire| wire.lock().recall_pages());
        if late > 0 {
            log!(
                Warn,
                Core,
                EpCtrl,
                "closed with data that {late} peers did not take within FI_LINGER"
            );
        }
    }
}
