//! The shared-memory link: making channels, and finding the ones that have frames.
//!
//! The side that dials makes the rings and may write at once, so a first message never waits for
//! the peer. Rings with recent frames are *hot* and polled one by one; the rest ring a doorbell.

mod channel;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod layout;
mod name;
mod pool;
mod reply;
mod ring;
mod stores;
#[cfg(test)]
mod tests;
mod vigil;
mod wake;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use arrayvec::ArrayVec;
use slab::Slab;

use self::channel::{Channel, Polled, Remote};
use self::layout::Home;
use self::name::{Listening, SocketName};
use self::pool::Pool;
use self::vigil::Vigil;
use self::wake::{Attention, BELL_BITS};
use super::greeting::{Greeting, Refusal, another_user};
use super::listener::{self, ACCEPTS_PER_POLL};
use super::token::Token;
use super::transport::{
    ChannelId, Checked, Fault, Header, Identity, LinkKind, Sink, Source, Violation,
};
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::sys::fd::Fd;
use crate::sys::poll::Epoll;
use crate::sys::shared::Mapping;
use crate::sys::socket::Socket;
use crate::sys::{cache, clock};

const HOT_RINGS: usize = 16;
/// Quiet ticks until a ring is told to use the doorbell, and until it is no longer polled. A store
/// issued before the first is visible long before the second.
const COOLING_AFTER: u8 = 3;
const COLD_AFTER: u8 = 5;
/// The same wait, for an endpoint that is about to sleep for the first time.
const STORE_VISIBLE_WITHIN: u64 = 100 * clock::MICROSECOND;
/// Ticks without sleep after which producers are spared their fence again.
const SLEEPY_TICKS: u8 = 25;

/// Accepted, and yet to greet us.
struct Caller {
    socket: Socket,
    pid: Option<i32>,
    accepted_at: u64,
}

pub struct Shm {
    channels: Slab<Channel>,
    hot: ArrayVec<usize, HOT_RINGS>,
    /// The address of the slot that the program is expected to fill next.
    reply_slot: Option<NonZeroUsize>,
    /// The channel of the last lone frame, which may have ended since.
    last_heard: usize,
    vigil: Vigil,
    home: Mapping<Home>,
    pool: Pool,
    /// Above zero while this endpoint is one that sleeps.
    sleepy_ticks: u8,
    next_to_sweep: usize,
    home_fd: Fd,
    listening: Option<Listening>,
    callers: Slab<Caller>,
    identity: Identity,
    directory: Option<PathBuf>,
    direct_copies: bool,
    epoll: Arc<Epoll>,
}

impl Shm {
    pub fn new(identity: &Identity, listens: bool, epoll: &Arc<Epoll>) -> Result<Self> {
        let directory = settings::SHM_DIR.get().map(PathBuf::from);
        let name = SocketName::of(&identity.address, directory.as_deref())?;
        let listening = listens.then(|| name.listen()).transpose()?;
        let (home, home_fd) = Mapping::create(c"weft-endpoint")?;
        if let Some(listening) = &listening {
            epoll.add(listening.socket.raw(), Token::ShmListener.encode())?;
        }
        Ok(Self {
            channels: Slab::new(),
            hot: ArrayVec::new(),
            reply_slot: None,
            last_heard: 0,
            vigil: Vigil::default(),
            home,
            pool: Pool::default(),
            sleepy_ticks: 0,
            next_to_sweep: 0,
            home_fd,
            listening,
            callers: Slab::new(),
            identity: identity.clone(),
            directory,
            direct_copies: !settings::SHM_DISABLE_CMA.get(),
            epoll: epoll.clone(),
        })
    }

    #[inline(always)]
    pub fn channel(&mut self, index: usize) -> &mut Channel {
        &mut self.channels[index]
    }

    pub fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.pool.stream(&self.home, (&mut self.channels, index), header, source, offset, len)
    }

    /// A peer that shares our cache has taken the line back since `Producer::expect_reply`.
    #[inline(always)]
    pub fn prepare_to_send(&mut self) {
        if let Some(slot) = self.reply_slot {
            self.reply_slot = None;
            cache::prefetch_for_writing(std::ptr::without_provenance::<u8>(slot.get()));
        }
    }

    pub fn streams_at_once(&mut self, index: usize, len: usize) -> bool {
        self.pool.has_room(&mut self.channels, index, len)
    }

    /// The greeting for the channel that will be added next.
    fn greeting(&self) -> Greeting {
        Greeting::new(&self.identity, (self.channels.vacant_key() % BELL_BITS) as u8)
    }

    fn add(&mut self, channel: Channel) -> Result<usize> {
        let index = self.channels.vacant_key();
        self.epoll.add(channel.socket.raw(), Token::ShmChannel(index).encode())?;
        self.channels.insert(channel);
        self.heat(index);
        Ok(index)
    }

    pub fn connect(&mut self, to: &Address) -> std::result::Result<ChannelId, Fault> {
        let name = SocketName::of(to, self.directory.as_deref());
        let socket = name.and_then(|name| name.dial()).map_err(explain_dialling)?;
        let pid = socket.own_users_peer().map_err(explain_dialling)?.filter(|_| self.direct_copies);
        let (pair, pair_fd) = Mapping::create(c"weft-channel").map_err(explain_dialling)?;
        match socket.send_with_fds(&self.greeting().encode(), &[&self.home_fd, &pair_fd]) {
            // It has turned us away already, and has left its reason.
            Err(error) if matches!(error.code(), libc::EPIPE | libc::ECONNRESET) => {
                Err(Remote::read(&socket).err().unwrap_or_else(|| explain_dialling(error)))
            }
            sent => {
                let index = sent.and_then(|_| self.add(Channel::new(socket, pair, pid, None)));
                Ok(ChannelId::new(LinkKind::Shm, index.map_err(explain_dialling)?))
            }
        }
    }

    pub fn stop_listening(&mut self) {
        self.listening.take().inspect(|listening| self.epoll.remove(listening.socket.raw()));
    }

    pub fn accept(&mut self, sink: &mut impl Sink) {
        for _ in 0..ACCEPTS_PER_POLL {
            let Some(listening) = &self.listening else { return };
            let socket = match listening.socket.accept() {
                Ok(socket) => socket,
                Err(error) if listener::is_out_of_descriptors(error) => {
                    if !self.dismiss_silent_callers()
                        && let Some(listening) = &self.listening
                    {
                        listener::turn_away(&listening.socket);
                    }
                    return;
                }
                Err(_) => return,
            };
            let Ok(pid) = socket.own_users_peer() else {
                refuse(&socket, &another_user());
                continue;
            };
            let index = self.callers.vacant_key();
            match self.epoll.add(socket.raw(), Token::ShmCaller(index).encode()) {
                Err(error) => refuse(&socket, &Fault::os("cannot watch its socket", error)),
                Ok(()) => {
                    let pid = pid.filter(|_| self.direct_copies);
                    self.callers.insert(Caller { socket, pid, accepted_at: clock::coarse() });
                    self.serve_caller(index, sink);
                }
            }
        }
    }

    /// Frees the descriptors of callers that have not greeted us within a second, if there are any.
    fn dismiss_silent_callers(&mut self) -> bool {
        let before = self.callers.len();
        self.callers.retain(|_, caller| {
            let is_recent = clock::coarse() - caller.accepted_at <= clock::SECOND;
            if !is_recent {
                self.epoll.remove(caller.socket.raw());
                listener::refuse(&caller.socket, Refusal::Resources);
            }
            is_recent
        });
        self.callers.len() < before
    }

    pub fn serve_caller(&mut self, caller: usize, sink: &mut impl Sink) {
        let Some(Caller { socket, .. }) = self.callers.get(caller) else { return };
        let Some(greeted) = Remote::read(socket).transpose() else { return };
        let Caller { socket, pid, .. } = self.callers.remove(caller);
        self.epoll.remove(socket.raw());
        let mapped = greeted.and_then(|(remote, fds)| {
            let pair = fds.first().ok_or(Violation("a greeting with no rings"))?;
            let pair =
                Mapping::attach(pair).map_err(|error| Fault::os("cannot map its rings", error))?;
            match socket.send_with_fds(&self.greeting().encode(), &[&self.home_fd]) {
                // A caller that has gone already may have left messages in its ring.
                Err(error) if !matches!(error.code(), libc::EPIPE | libc::ECONNRESET) => {
                    Err(Fault::new(Error::MFILE, format!("cannot pass it our memory: {error}")))
                }
                _ => Ok((remote, pair)),
            }
        });
        match mapped {
            Err(fault) => {
                refuse(&socket, &fault);
                if fault.error == Error::MFILE {
                    self.dismiss_silent_callers();
                }
            }
            Ok((remote, pair)) => match self.add(Channel::new(socket, pair, pid, Some(remote))) {
                Err(error) => {
                    log!(Warn, Core, EpCtrl, "cannot watch a local peer's socket: {error}")
                }
                Ok(index) => self.serve_socket(index, sink),
            },
        }
    }

    /// Handles an answer, a wake-up or a hang-up.
    pub fn serve_socket(&mut self, index: usize, sink: &mut impl Sink) {
        let Some(channel) = self.channels.get_mut(index) else { return };
        match channel.check_socket() {
            Some(fault) => self.abort(index, fault, sink),
            None => {
                channel.introduce(ChannelId::new(LinkKind::Shm, index), sink);
                self.serve_ring(index, sink);
            }
        }
    }

    pub fn abort(&mut self, index: usize, mut fault: Fault, sink: &mut impl Sink) {
        let (id, channel) = (ChannelId::new(LinkKind::Shm, index), &mut self.channels[index]);
        if channel.introduce(id, sink)
            && channel.has_frame()
            && let Err(violation) = channel.drain(id, sink)
        {
            fault = violation.into();
        }
        self.remove(index, fault, sink);
    }

    #[cold]
    fn remove(&mut self, index: usize, fault: Fault, sink: &mut impl Sink) {
        self.hot.retain(|hot| *hot != index);
        let channel = self.channels.remove(index);
        self.pool.recall(&channel);
        self.epoll.remove(channel.socket.raw());
        if let Some(remote) = channel.remote.as_ref().filter(|_| !fault.orderly)
            && let Ok(name) = SocketName::of(&remote.identity.address, self.directory.as_deref())
        {
            name.clean_up();
        }
        drop(channel);
        sink.closed(ChannelId::new(LinkKind::Shm, index), fault);
    }

    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let (mut worked, mut has_sent) = (false, false);
        let mut place = 0;
        while let Some(&index) = self.hot.get(place) {
            place += 1;
            let channel = &mut self.channels[index];
            if channel.has_sent() {
                channel.end_burst();
                has_sent = true;
            }
            match channel.poll() {
                Polled::Empty => continue,
                Polled::Lone => {
                    (self.reply_slot, self.last_heard) = (channel.expect_reply(), index);
                    let outcome = channel.deliver_next(ChannelId::new(LinkKind::Shm, index), sink);
                    self.note_delivery(index, outcome, sink);
                }
                Polled::Flowing => self.drain(index, sink),
            }
            worked = true;
        }
        if self.home.bell.is_rung() {
            worked |= self.answer_bell(sink);
        }
        if worked {
            self.vigil.note_arrival();
        } else if has_sent {
            self.vigil.note_send();
        }
        worked
    }

    #[inline(never)]
    fn drain(&mut self, index: usize, sink: &mut impl Sink) {
        let outcome = self.channels[index].drain(ChannelId::new(LinkKind::Shm, index), sink);
        self.note_delivery(index, outcome, sink);
    }

    #[inline(always)]
    fn note_delivery(&mut self, index: usize, outcome: Checked, sink: &mut impl Sink) {
        if let Err(violation) = outcome {
            self.remove(index, violation.into(), sink);
        } else if self.channels[index].quiet_ticks != Some(0) {
            self.heat(index);
        }
    }

    #[inline(never)]
    fn answer_bell(&mut self, sink: &mut impl Sink) -> bool {
        let mut bits = self.home.bell.answer();
        let rung = bits != 0;
        while bits != 0 {
            for index in
                (bits.trailing_zeros() as usize..self.channels.capacity()).step_by(BELL_BITS)
            {
                self.serve_ring(index, sink);
            }
            bits &= bits - 1;
        }
        rung
    }

    fn serve_ring(&mut self, index: usize, sink: &mut impl Sink) {
        if self.channels.get(index).is_some_and(Channel::has_frame) {
            self.drain(index, sink);
            let is_left_waiting =
                |channel: &Channel| channel.quiet_ticks.is_none() && channel.has_frame();
            if self.channels.get(index).is_some_and(is_left_waiting) {
                self.home.bell.ring(index);
            }
        }
    }

    fn hot_attention(&self) -> Attention {
        if self.sleepy_ticks > 0 { Attention::Watched } else { Attention::Polled }
    }

    /// Starts, or goes on, polling a ring, if there is room for it.
    #[inline(never)]
    fn heat(&mut self, index: usize) {
        let attention = self.hot_attention();
        let channel = &mut self.channels[index];
        match channel.quiet_ticks {
            None if self.hot.try_push(index).is_err() => return,
            None | Some(COOLING_AFTER..) => channel.set_attention(attention),
            Some(_) => {}
        }
        channel.quiet_ticks = Some(0);
    }

    fn renew_attention(&self) {
        for channel in self.hot.iter().map(|&index| &self.channels[index]) {
            if channel.quiet_ticks < Some(COOLING_AFTER) {
                channel.set_attention(self.hot_attention());
            }
        }
    }

    /// Called at most once for each tick of the coarse clock, and never while asleep.
    pub fn tick(&mut self, sink: &mut impl Sink) {
        if self.sleepy_ticks > 0 {
            self.sleepy_ticks -= 1;
            if self.sleepy_ticks == 0 {
                self.renew_attention();
            }
        }
        self.pool.collect_abandoned();
        // A program that seldom polls gets all that is waiting, not just the first frame.
        for index in self.hot.clone() {
            self.serve_ring(index, sink);
        }
        let channels = &mut self.channels;
        self.hot.retain(|&mut index| {
            let channel = &mut channels[index];
            let quiet = channel.quiet_ticks.map_or(COLD_AFTER, |quiet| quiet.saturating_add(1));
            if quiet == COOLING_AFTER {
                channel.set_attention(Attention::Cold);
            }
            channel.quiet_ticks = (quiet < COLD_AFTER || channel.has_frame()).then_some(quiet);
            channel.quiet_ticks.is_some()
        });
        // So that no frame depends on the timing argument above, or on a peer ringing the right bit.
        self.next_to_sweep = (self.next_to_sweep + 1) % self.channels.capacity().max(1);
        self.serve_ring(self.next_to_sweep, sink);
    }

    /// Has peers wake us from now on. False if there are frames already.
    pub fn fall_asleep(&mut self) -> bool {
        if std::mem::replace(&mut self.sleepy_ticks, SLEEPY_TICKS) == 0 && !self.hot.is_empty() {
            self.renew_attention();
            let visible_at = clock::now() + STORE_VISIBLE_WITHIN;
            while clock::now() < visible_at {
                std::hint::spin_loop();
            }
        }
        self.home.bell.fall_asleep();
        !self.has_input()
    }

    #[inline(always)]
    fn has_input(&self) -> bool {
        self.home.bell.is_rung() || self.any_hot(Channel::has_frame)
    }

    /// A plain loop, because `Iterator::any` stays a call here.
    #[inline(always)]
    fn any_hot(&self, test: impl Fn(&Channel) -> bool) -> bool {
        for &index in &self.hot {
            if test(&self.channels[index]) {
                return true;
            }
        }
        false
    }

    pub fn get_up(&self) {
        self.home.bell.get_up();
    }

    pub fn say_goodbye(&self) {
        self.channels.iter().for_each(|(_, channel)| channel.say_goodbye());
    }
}

fn explain_dialling(error: Error) -> Fault {
    match error {
        Error::CONNREFUSED => Fault::new(error, "no endpoint on this host has that address"),
        Error::ACCES => another_user(),
        // Too many descriptors are on their way to peers that have not taken them yet.
        _ if error.code() == libc::ETOOMANYREFS => Fault::os("cannot connect", Error::AGAIN),
        _ => Fault::os("cannot connect", error),
    }
}

fn refuse(caller: &Socket, fault: &Fault) {
    // A caller that leaves without a word was only looking whether this endpoint is alive.
    if fault.error != Error::CONNRESET {
        log!(Warn, Core, EpCtrl, "refused a local peer: {}", fault.cause);
        listener::refuse(caller, Refusal::of(fault));
    }
}
