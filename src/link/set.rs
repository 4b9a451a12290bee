//! The links of one endpoint, behind one `Transport`.
#![forbid(unsafe_code)]

mod cm;
mod opening;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::api::{
    Alarm, Header, Identity, LaneError, LaneId, PeerMemory, Sink, Source, Transport, Urgency,
    write_and_flush,
};
use super::caps::{LinkCaps, LinkKind};
use super::choice::LinkChoice;
use super::contract::Link;
use super::deadlines::{Deadline, WakeUp};
use super::pace::Pace;
use super::rdma::Rdma;
use super::shm::Shm;
use super::tcp::Tcp;
use super::token::Token;
use super::verbs::Verbs;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::limits::ENDPOINT_OVERFLOW;
use crate::sys::watchlist::Watchlist;

/// Polls between looks at the other sockets, while one is read directly.
const BUSY_SOCKET_POLLS: u32 = 16;
/// Rounds of accepting before a connect. A call that is missed costs both sides a second descriptor.
const CALLER_ROUNDS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleep {
    Awake,
    /// Somebody may be asleep on the watchlist.
    Asleep,
    /// And a poll has since taken an event that would have woken them.
    Disturbed,
}

struct Served {
    anything: bool,
    /// More may be waiting than were accepted.
    may_have_callers: bool,
}

pub struct LinkSet {
    shm: Option<Shm>,
    tcp: Option<Tcp>,
    verbs: Option<Verbs>,
    pub pace: Pace,
    sleep: Sleep,
    watchlist: Arc<Watchlist>,
    /// By `Alarm`.
    alarms: [Deadline; 2],
    wake_up: WakeUp,
    identity: Identity,
    choice: LinkChoice,
}

/// Makes a call of `Link` on a lane's link. A placeholder has none, and gives `$otherwise`.
macro_rules! on_link {
    ($links:ident, $lane:ident.$method:ident($($argument:expr),*), $otherwise:expr) => {
        match $lane.link() {
            LinkKind::Shm => $links.shm().$method($lane.index(), $($argument),*),
            LinkKind::Tcp => $links.tcp().$method($lane.index(), $($argument),*),
            LinkKind::Verbs => $links.verbs().$method($lane.index(), $($argument),*),
            LinkKind::Unconnected => $otherwise,
        }
    };
}

impl LinkSet {
    pub fn has_shm(&self) -> bool {
        self.choice.shm
    }

    pub fn address(&self) -> &Address {
        &self.identity.address
    }

    pub fn watchlist(&self) -> &Arc<Watchlist> {
        &self.watchlist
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

    /// Makes the watchlist readable at the next input, or at space on a `blocked` lane. False if
    /// there is some already.
    pub fn fall_asleep(&mut self, mut blocked: impl Iterator<Item = LaneId>) -> bool {
        self.sleep = Sleep::Asleep;
        if let Some(tcp) = &mut self.tcp {
            tcp.fall_asleep();
        }
        self.wake_up.cover(self.next_deadline(), &self.watchlist).is_ok()
            && self.shm.as_mut().is_none_or(Shm::fall_asleep)
            && self.verbs.as_mut().is_none_or(Verbs::fall_asleep)
            && blocked.all(|lane| on_link!(self, lane.wait_for_space(), true))
    }

    fn next_deadline(&self) -> Deadline {
        let links = [self.shm.as_ref().map(Shm::deadline), self.tcp.as_ref().map(Tcp::deadline)];
        links.into_iter().flatten().chain(self.alarms).min().unwrap_or_default()
    }

    fn meet_deadlines(&mut self, sink: &mut impl Sink) {
        self.shm.iter_mut().for_each(Shm::meet_deadline);
        self.tcp.iter_mut().for_each(|tcp| tcp.meet_deadline(sink));
        for alarm in [Alarm::Silence, Alarm::Retry] {
            if self.alarms[alarm as usize].take_if_due() {
                sink.alarm(alarm);
            }
        }
    }

    /// Whether the program is likely to be waiting for a local peer's reply that is about to come.
    #[inline(always)]
    pub fn expects_reply(&self) -> bool {
        self.shm.as_ref().is_some_and(Shm::expects_reply)
    }

    /// After `expects_reply`: waits a moment for it, unless that would keep another link waiting.
    /// True if the sink has taken it.
    #[inline(always)]
    pub fn spin_for_reply(&mut self, sink: &mut impl Sink) -> bool {
        let is_taken = !self.is_asleep()
            && !self.tcp.as_ref().is_some_and(Tcp::is_warm)
            && !self.verbs.as_ref().is_some_and(Verbs::is_warm)
            && self.shm().spin_for_reply(sink);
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
        self.sleep == Sleep::Disturbed || !self.wake_up.covers(self.next_deadline())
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

    /// Handles the descriptors that are ready, and says what was among them.
    #[inline(never)]
    fn serve_sockets(&mut self, sink: &mut impl Sink) -> Served {
        let ready = self.watchlist.ready();
        let mut may_have_callers = ready.is_full();
        for &(token, writable) in &ready {
            match Token::decode(token) {
                Token::ShmListener => may_have_callers |= self.shm().accept(sink),
                Token::ShmCaller(index) => self.shm().serve_caller(index, sink),
                Token::ShmLane(index) => self.shm().serve_socket(index, sink),
                Token::TcpListener => may_have_callers |= self.tcp().accept(sink),
                Token::TcpLane(index) => drop(self.tcp().serve(index, writable, sink)),
                Token::Call => {}
                Token::Alarm => {
                    self.wake_up.clear();
                    self.meet_deadlines(sink);
                }
                token @ (Token::VerbsConnections
                | Token::VerbsCompletions
                | Token::VerbsEnquiry(_)
                | Token::VerbsHealth) => {
                    self.verbs.iter_mut().for_each(|verbs| verbs.serve(token, sink));
                    self.fall_back(sink);
                }
            }
        }
        if !ready.is_empty() {
            self.pace.note_work();
            self.note_event();
        }
        Served { anything: !ready.is_empty(), may_have_callers }
    }

    #[inline(never)]
    fn poll_verbs(&mut self, sink: &mut impl Sink) -> bool {
        let worked = self.verbs().poll(sink);
        if worked {
            self.fall_back(sink);
        }
        worked
    }

    /// Has tcp take over the lanes that verbs could not open.
    fn fall_back(&mut self, sink: &mut impl Sink) {
        for (lane, to) in self.verbs.as_mut().map(Verbs::take_fallbacks).unwrap_or_default() {
            match self.tcp().connect(to) {
                Ok(other) => sink.moved(lane, other),
                Err(fault) => sink.closed(lane, fault),
            }
        }
    }

    #[cold]
    fn tick(&mut self, sink: &mut impl Sink) {
        sink.tick();
        if let Some(shm) = self.shm.as_mut().filter(|_| self.sleep == Sleep::Awake) {
            shm.tick(sink);
        }
        self.meet_deadlines(sink);
        if let Some(tcp) = &mut self.tcp {
            tcp.tick();
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.tick();
        }
    }

    /// Tells the peers that this endpoint is closing, and delivers what it can until `deadline`.
    /// `unfinished` has the lanes on which a peer has sent `CTS`.
    pub fn close(&mut self, deadline: Instant, unfinished: &[LaneId]) {
        self.watchlist.clear();
        if let Some(shm) = self.shm.take() {
            shm.say_goodbye();
        }
        if let Some(tcp) = self.tcp.take() {
            tcp.close(deadline, unfinished);
        }
        if let Some(verbs) = self.verbs.take() {
            verbs.close(deadline);
        }
    }
}

impl Transport for LinkSet {
    fn connect(&mut self, to: &Address) -> std::result::Result<LaneId, LaneError> {
        // Over tcp, a wildcard calls another of its host's addresses from that very address.
        let is_elsewhere = to.ip().map(|it| it.ip()) != self.address().ip().map(|it| it.ip());
        let keeps_name = !(is_elsewhere && self.tcp.as_ref().is_some_and(Tcp::is_wildcard));
        let local = self.shm.as_mut().filter(|_| keeps_name).map(|shm| shm.connect(to));
        match (local, self.tcp.as_mut().zip(to.ip())) {
            (Some(Ok(lane)), _) => Ok(lane),
            (Some(Err(fault)), _) if fault.error == Error::AGAIN => Err(fault),
            _ if self.verbs.is_some() => {
                let enquiry = self.tcp.as_ref().zip(to.ip()).map(|(tcp, to)| tcp.enquire(to));
                self.verbs().connect(to, enquiry.transpose()?)
            }
            (_, Some((tcp, address))) => tcp.connect(address),
            (Some(Err(fault)), None) => Err(fault),
            (None, None) => {
                Err(LaneError::new(Error::HOSTUNREACH, "no link reaches such an address"))
            }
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
        if self.verbs.as_ref().is_some_and(Verbs::is_warm) {
            worked |= self.poll_verbs(sink);
        }
        if self.pace.count(worked) {
            self.tick(sink);
            look = true;
        }
        if look || self.pace.should_look_at_quiet_sockets() {
            if worked {
                self.note_event();
            }
            worked |= self.serve_sockets(sink).anything;
        }
        worked
    }

    fn retract_offer(&mut self, lane: LaneId, ticket: u64) -> bool {
        self.shm().lane(lane.index()).retract_offer(ticket)
    }

    fn look_for_callers(&mut self, sink: &mut impl Sink) {
        if self.verbs.as_ref().is_some_and(Verbs::is_warm) {
            self.poll_verbs(sink);
        }
        for _ in 0..CALLER_ROUNDS {
            if !self.serve_sockets(sink).may_have_callers {
                return;
            }
        }
    }

    fn abort(&mut self, lane: LaneId, fault: LaneError, sink: &mut impl Sink) {
        on_link!(self, lane.abort(fault, sink), sink.closed(lane, fault));
        self.fall_back(sink);
    }

    fn resume(&mut self, lane: LaneId, sink: &mut impl Sink) {
        on_link!(self, lane.resume(sink), ());
        self.note_event();
    }

    fn exhaust(&mut self, lane: LaneId, sink: &mut impl Sink) {
        on_link!(self, lane.exhaust(sink), ());
        self.note_event();
    }

    fn set_alarm(&mut self, alarm: Alarm, delay: Duration) {
        self.alarms[alarm as usize].set(delay);
    }

    fn overflow_room(&mut self, lane: LaneId) -> usize {
        let own = on_link!(self, lane.overflow_room(), 0);
        let used =
            self.shm.as_mut().map_or(0, Shm::spilled) + self.tcp.as_ref().map_or(0, Tcp::backlog);
        own.min(ENDPOINT_OVERFLOW.saturating_sub(used))
    }

    fn write_overflow(&mut self, lane: LaneId, header: &Header, payload: &[u8]) -> bool {
        on_link!(self, lane.write_overflow(header, payload), false)
    }

    fn insist(&mut self, lane: LaneId) {
        on_link!(self, lane.insist(), ());
    }

    fn taken(&mut self, lane: LaneId) -> u64 {
        on_link!(self, lane.taken(), 0)
    }

    #[inline(always)]
    fn write(
        &mut self,
        lane: LaneId,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        on_link!(self, lane.write(header, len, fill), Ok(false))
    }

    fn write_stream(
        &mut self,
        lane: LaneId,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        on_link!(self, lane.write_stream(header, source, offset, len), Ok(0))
    }

    #[inline(always)]
    fn flush(&mut self, lane: LaneId, urgency: Urgency) {
        on_link!(self, lane.flush(urgency), ());
    }

    #[inline(always)]
    fn send(&mut self, lane: LaneId, header: Header, payload: &[u8], urgency: Urgency) -> bool {
        if lane.link() == LinkKind::Shm
            && let Some(shm) = &mut self.shm
        {
            let lane = shm.lane(lane.index());
            return lane.send_inline(&header, payload) || lane.send(&Header { ..header }, payload);
        }
        if lane.link() == LinkKind::Tcp {
            return self.tcp().send(lane.index(), &Header { ..header }, payload, urgency);
        }
        write_and_flush(self, lane, &Header { ..header }, payload, urgency)
    }

    #[inline(always)]
    fn try_send_inline(&mut self, lane: LaneId, header: Header, payload: &[u8]) -> bool {
        match &mut self.shm {
            Some(shm) if lane.link() == LinkKind::Shm => {
                shm.lane(lane.index()).send_inline(&header, payload)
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

    fn rdma(&self, lane: LaneId) -> Option<&dyn Rdma> {
        let verbs = self.verbs.as_ref().filter(|_| lane.link() == LinkKind::Verbs)?;
        verbs.is_open(lane.index()).then_some(verbs)
    }

    fn caps(&mut self, lane: LaneId) -> &'static LinkCaps {
        on_link!(self, lane.caps(), lane.link().caps())
    }

    fn has_eager_room(&mut self, lane: LaneId, len: usize) -> bool {
        on_link!(self, lane.has_eager_room(len), false)
    }

    fn while_attached<R>(&mut self, lane: LaneId, copy: impl FnOnce() -> R) -> Option<R> {
        let shm = self.shm.as_mut().filter(|_| lane.link() == LinkKind::Shm)?;
        shm.lane(lane.index()).while_attached(copy)
    }

    fn peer_memory(&mut self, lane: LaneId) -> Option<&mut impl PeerMemory> {
        let shm = self.shm.as_mut().filter(|_| lane.link() == LinkKind::Shm)?;
        Some(shm.lane(lane.index())).filter(|lane| lane.can_copy_directly())
    }
}
