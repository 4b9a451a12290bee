//! The links of one endpoint, behind one `Transport`.
#![forbid(unsafe_code)]

mod calls;

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listener;
use super::pace::Pace;
use super::rdma::{self, Rdma};
use super::shm::Shm;
use super::tcp::{self, Secret, Tcp};
use super::token::Token;
use super::transport::{
    ChannelId, Fault, Header, Identity, LinkKind, PeerMemory, Sink, Source, Transport, Urgency,
    write_and_push,
};
use super::verbs::Verbs;
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::sys::poll::{Epoll, Timer};
use crate::sys::random;

/// Above these sizes a message is announced first. On shm that lets it be copied only once.
const DIRECT_EAGER_LIMIT: usize = 20 << 10;
const STREAMED_EAGER_LIMIT: usize = 256 << 10;
/// On an idle tcp connection, the round trip of a pull costs more than lending saves up to here.
const LONE_TCP_EAGER_LIMIT: usize = 512 << 10;
/// Polls between looks at the other sockets, while one is read directly.
const BUSY_SOCKET_POLLS: u32 = 16;

/// Which links an endpoint has.
#[derive(Clone, Default)]
pub struct LinkChoice {
    pub shm: bool,
    pub tcp: bool,
    /// Beside tcp, only where there is a device.
    pub verbs: bool,
    pub secret: Secret,
    /// It takes no callers, and its address is only a name.
    pub only_dials: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleep {
    Awake,
    /// Somebody may be asleep on `wait_fd`.
    Asleep,
    /// And a poll has since taken an event that would have woken them.
    Disturbed,
}

pub struct Links {
    shm: Option<Shm>,
    tcp: Option<Tcp>,
    verbs: Option<Verbs>,
    pub pace: Pace,
    sleep: Sleep,
    epoll: Arc<Epoll>,
    alarm: Option<Timer>,
    identity: Identity,
    choice: LinkChoice,
}

impl Links {
    /// Starts listening. An IP address with port 0 is given a port.
    pub fn open(wanted: &Address, choice: LinkChoice) -> Result<Self> {
        listener::keep_spare_descriptor();
        Self::listen(wanted, choice, Arc::new(Epoll::new()?))
    }

    fn listen(wanted: &Address, choice: LinkChoice, epoll: Arc<Epoll>) -> Result<Self> {
        let incarnation = u64::from_ne_bytes(random::bytes()?);
        let mut identity = Identity { address: wanted.clone(), incarnation };
        let mut tcp = None;
        if choice.tcp {
            let mut listener = None;
            if !choice.only_dials {
                let (socket, address) = tcp::listen(wanted.ip().ok_or(Error::INVAL)?)?;
                (listener, identity.address) = (Some(socket), address);
            }
            tcp = Some(Tcp::new(listener, &identity, choice.secret.clone(), &epoll)?);
        }
        let verbs = match choice.verbs {
            true => Verbs::open(&mut identity, tcp.as_mut(), &choice, &epoll)?,
            false => None,
        };
        let wants_shm = choice.shm;
        let mut links = Self {
            shm: None,
            tcp,
            verbs,
            pace: Pace::default(),
            sleep: Sleep::Awake,
            epoll,
            alarm: None,
            identity,
            choice,
        };
        links.choose_shm(wants_shm)?;
        Ok(links)
    }

    /// Before there is any channel: listens at another address instead.
    pub fn move_to(&mut self, wanted: &Address) -> Result<()> {
        if wanted != self.address() {
            let moved = Self::listen(wanted, self.choice.clone(), self.epoll.clone())?;
            *self = Self { alarm: self.alarm.take(), ..moved };
        }
        Ok(())
    }

    /// Before there is any channel: adds or removes the shm link.
    pub fn choose_shm(&mut self, wanted: bool) -> Result<()> {
        self.choice.shm = wanted;
        if !wanted {
            self.shm = None;
        } else if self.shm.is_none() {
            match Shm::new(&self.identity, !self.choice.only_dials, &self.epoll) {
                Err(error) if self.tcp.is_some() && !listener::is_out_of_descriptors(error) => {
                    log!(
                        Warn,
                        Core,
                        EpCtrl,
                        "no shared memory, so local peers use tcp too: {error}"
                    );
                }
                shm => self.shm = Some(shm?),
            }
        }
        Ok(())
    }

    pub fn has_shm(&self) -> bool {
        self.shm.is_some()
    }

    pub fn address(&self) -> &Address {
        &self.identity.address
    }

    pub fn wait_fd(&self) -> RawFd {
        self.epoll.raw()
    }

    #[inline(always)]
    fn shm(&mut self) -> &mut Shm {
        self.shm.as_mut().expect("a shm channel has a shm link")
    }

    #[inline(always)]
    fn tcp(&mut self) -> &mut Tcp {
        self.tcp.as_mut().expect("a tcp channel has a tcp link")
    }

    #[inline(always)]
    fn verbs(&mut self) -> &mut Verbs {
        self.verbs.as_mut().expect("a verbs channel has a verbs link")
    }

    /// Makes `wait_fd` readable at the next input, or at space on a `blocked` channel. False if
    /// there is some already.
    pub fn fall_asleep(&mut self, mut blocked: impl Iterator<Item = ChannelId>) -> bool {
        self.sleep = Sleep::Asleep;
        if let Some(tcp) = &mut self.tcp {
            tcp.fall_asleep();
        }
        self.shm.as_mut().is_none_or(Shm::fall_asleep)
            && self.verbs.as_mut().is_none_or(Verbs::fall_asleep)
            && blocked.all(|channel| match channel.link() {
                LinkKind::Shm => self.shm().channel(channel.index()).wait_for_space(),
                LinkKind::Tcp => {
                    self.tcp().wait_for_space(channel.index());
                    true
                }
                // Room comes with a completion, of a send or of the peer's grant.
                LinkKind::Verbs => true,
            })
    }

    /// Whether the program is likely to be waiting for a local peer's reply that is about to come.
    #[inline(always)]
    pub fn expects_reply(&self) -> bool {
        self.shm.as_ref().is_some_and(Shm::expects_reply)
    }

    /// After `expects_reply`: waits a moment for it, unless that would keep another link waiting.
    /// True if the sink has taken it.
    #[inline(always)]
    pub fn stay_for_reply(&mut self, sink: &mut impl Sink) -> bool {
        let is_taken = !self.is_asleep()
            && !self.tcp.as_ref().is_some_and(Tcp::is_warm)
            && !self.verbs.as_ref().is_some_and(Verbs::is_warm)
            && self.shm().stay_for_reply(sink);
        if is_taken {
            self.pace.note_work();
        }
        is_taken
    }

    #[inline(always)]
    pub fn is_asleep(&self) -> bool {
        self.sleep != Sleep::Awake
    }

    pub fn was_disturbed(&self) -> bool {
        self.sleep == Sleep::Disturbed
    }

    #[inline(always)]
    fn note_event(&mut self) {
        if self.is_asleep() {
            self.sleep = Sleep::Disturbed;
        }
    }

    pub fn get_up(&mut self) {
        self.sleep = Sleep::Awake;
        self.shm.as_ref().inspect(|shm| shm.get_up());
    }

    /// Handles every descriptor that is ready, and returns whether one was.
    #[inline(never)]
    fn serve_sockets(&mut self, sink: &mut impl Sink) -> bool {
        let ready = self.epoll.ready();
        for &(token, writable) in &ready {
            match Token::decode(token) {
                Token::ShmListener => self.shm().accept(sink),
                Token::ShmCaller(index) => self.shm().serve_caller(index, sink),
                Token::ShmChannel(index) => self.shm().serve_socket(index, sink),
                Token::TcpListener => self.tcp().accept(sink),
                Token::TcpChannel(index) => self.tcp().serve(index, writable, sink),
                Token::TcpHealth => self.tcp().check_health(sink),
                Token::Call => {}
                Token::Alarm => {
                    self.alarm.as_ref().inspect(|alarm| alarm.clear());
                    sink.alarm();
                }
                token @ (Token::VerbsConnections
                | Token::VerbsCompletions
                | Token::VerbsEnquiry(_)
                | Token::VerbsHealth) => {
                    if let Some(verbs) = &mut self.verbs {
                        verbs.serve(token, self.tcp.as_mut(), sink);
                    }
                }
            }
        }
        if !ready.is_empty() {
            self.pace.note_work();
            self.note_event();
        }
        !ready.is_empty()
    }

    #[cold]
    fn tick(&mut self, sink: &mut impl Sink) {
        if let Some(shm) = self.shm.as_mut().filter(|_| self.sleep == Sleep::Awake) {
            shm.tick(sink);
        }
        if let Some(tcp) = &mut self.tcp {
            tcp.tick();
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.tick();
        }
    }

    /// Tells the peers that this endpoint is closing, and delivers what it can until `deadline`.
    pub fn close(self, deadline: Instant) {
        if let Some(shm) = self.shm {
            shm.say_goodbye();
        }
        if let Some(tcp) = self.tcp {
            tcp.close(deadline);
        }
        if let Some(verbs) = self.verbs {
            verbs.close(deadline);
        }
    }
}

impl Transport for Links {
    fn connect(&mut self, to: &Address) -> std::result::Result<ChannelId, Fault> {
        let local = self.shm.as_mut().map(|shm| shm.connect(to));
        match (local, self.tcp.as_mut().zip(to.ip())) {
            (Some(Ok(channel)), _) => Ok(channel),
            (Some(Err(fault)), _) if fault.error == Error::AGAIN => Err(fault),
            _ if self.verbs.is_some() => {
                let has_tcp = self.tcp.is_some();
                self.verbs().connect(to, has_tcp)
            }
            (_, Some((tcp, address))) => tcp.connect(address),
            (Some(Err(fault)), None) => Err(fault),
            (None, None) => Err(Fault::new(Error::HOSTUNREACH, "no link reaches such an address")),
        }
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut worked = if let Some(shm) = &mut self.shm { shm.poll(sink) } else { false };
        let mut look = self.is_asleep();
        if let Some(tcp) = self.tcp.as_mut().filter(|tcp| tcp.is_warm()) {
            worked |= tcp.poll(sink);
            // A poll that has found something returns at once, unless every poll does.
            look |= match (worked, tcp.has_busy_socket()) {
                (false, false) => true,
                (false, true) => self.pace.every(BUSY_SOCKET_POLLS),
                (true, _) => self.pace.every(4 * BUSY_SOCKET_POLLS),
            };
        }
        if let Some(verbs) = self.verbs.as_mut().filter(|verbs| verbs.is_warm()) {
            worked |= verbs.poll(self.tcp.as_mut(), sink);
        }
        if self.pace.count(worked) {
            self.tick(sink);
            look = true;
        }
        if look || self.pace.should_look_at_quiet_sockets() {
            if worked {
                self.note_event();
            }
            worked |= self.serve_sockets(sink);
        }
        worked
    }

    fn is_accepted(&self, channel: ChannelId) -> bool {
        channel.link() == LinkKind::Shm
    }

    fn retract_offer(&mut self, channel: ChannelId, ticket: u64) -> bool {
        self.shm().channel(channel.index()).retract_offer(ticket)
    }

    fn look_for_callers(&mut self, sink: &mut impl Sink) {
        if let Some(verbs) = self.verbs.as_mut().filter(|verbs| verbs.is_warm()) {
            verbs.poll(self.tcp.as_mut(), sink);
        }
        self.serve_sockets(sink);
    }

    fn abort(&mut self, channel: ChannelId, fault: Fault, sink: &mut impl Sink) {
        match channel.link() {
            LinkKind::Shm => self.shm().abort(channel.index(), fault, sink),
            LinkKind::Tcp => self.tcp().abort(channel.index(), fault, sink),
            LinkKind::Verbs => {
                if let Some(verbs) = &mut self.verbs {
                    verbs.abort(channel.index(), fault, self.tcp.as_mut(), sink);
                }
            }
        }
    }

    fn set_alarm(&mut self, delay: Duration) -> Result<()> {
        let alarm = match &self.alarm {
            Some(alarm) => alarm,
            None => {
                let alarm = Timer::new()?;
                self.epoll.add(alarm.raw(), Token::Alarm.encode())?;
                self.alarm.insert(alarm)
            }
        };
        alarm.start(delay);
        Ok(())
    }

    #[inline(always)]
    fn write(
        &mut self,
        channel: ChannelId,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        match channel.link() {
            LinkKind::Shm => self.shm().channel(channel.index()).write(header, len, fill),
            LinkKind::Tcp => self.tcp().write(channel.index(), header, len, fill),
            LinkKind::Verbs => self.verbs().write(channel.index(), header, len, fill),
        }
    }

    fn write_stream(
        &mut self,
        channel: ChannelId,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        match channel.link() {
            LinkKind::Shm => self.shm().write_stream(channel.index(), header, source, offset, len),
            LinkKind::Tcp => self.tcp().write_stream(channel.index(), header, source, offset, len),
            LinkKind::Verbs => {
                self.verbs().write_stream(channel.index(), header, source, offset, len)
            }
        }
    }

    #[inline(always)]
    fn push(&mut self, channel: ChannelId, urgency: Urgency) {
        match channel.link() {
            LinkKind::Shm => self.shm().channel(channel.index()).notify(),
            LinkKind::Tcp => self.tcp().push(channel.index(), urgency),
            // Each frame went to the card as it was written.
            LinkKind::Verbs => {}
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        channel: ChannelId,
        header: Header,
        payload: &[u8],
        urgency: Urgency,
    ) -> bool {
        if channel.link() == LinkKind::Shm
            && let Some(shm) = &mut self.shm
        {
            let channel = shm.channel(channel.index());
            return channel.send_inline(&header, payload)
                || channel.send(&Header { ..header }, payload);
        }
        if channel.link() == LinkKind::Tcp {
            return self.tcp().send(channel.index(), &Header { ..header }, payload, urgency);
        }
        write_and_push(self, channel, &Header { ..header }, payload, urgency)
    }

    #[inline(always)]
    fn send_tiny(&mut self, channel: ChannelId, header: Header, payload: &[u8]) -> bool {
        match &mut self.shm {
            Some(shm) if channel.link() == LinkKind::Shm => {
                shm.channel(channel.index()).send_inline(&header, payload)
            }
            _ => false,
        }
    }

    #[inline(always)]
    fn prepare_to_send(&mut self) {
        if let Some(shm) = &mut self.shm {
            shm.prepare_to_send();
        }
    }

    fn rdma(&self, channel: ChannelId) -> Option<&dyn Rdma> {
        let verbs = self.verbs.as_ref().filter(|_| channel.link() == LinkKind::Verbs)?;
        verbs.is_open(channel.index()).then_some(verbs)
    }

    fn eager_limit(&mut self, channel: ChannelId) -> usize {
        if channel.link() == LinkKind::Verbs {
            return rdma::LARGEST_COPIED;
        }
        if self.peer_memory(channel).is_some() { DIRECT_EAGER_LIMIT } else { STREAMED_EAGER_LIMIT }
    }

    fn streams_at_once(&mut self, channel: ChannelId, len: usize) -> bool {
        match channel.link() {
            LinkKind::Shm => self.shm().streams_at_once(channel.index(), len),
            LinkKind::Tcp => len <= LONE_TCP_EAGER_LIMIT,
            LinkKind::Verbs => false,
        }
    }

    fn while_attached<R>(&mut self, channel: ChannelId, copy: impl FnOnce() -> R) -> Option<R> {
        let shm = self.shm.as_mut().filter(|_| channel.link() == LinkKind::Shm)?;
        shm.channel(channel.index()).while_attached(copy)
    }

    fn peer_memory(&mut self, channel: ChannelId) -> Option<&mut impl PeerMemory> {
        let shm = self.shm.as_mut().filter(|_| channel.link() == LinkKind::Shm)?;
        Some(shm.channel(channel.index())).filter(|channel| channel.can_copy_directly())
    }
}
