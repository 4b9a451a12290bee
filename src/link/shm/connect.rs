//! Making lanes: connecting, accepting, and passing memory that could not go with a hello.
//!
//! The side that connects makes the rings and may write at once, so a first inject never waits for the
//! peer. The peer may still refuse the lane.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::handshake::{self, Memory, Remote};
use super::lane::Lane;
use super::name::SocketName;
use super::wake::BELL_BITS;
use super::{CALLER, LANE, Shm, lane_id};
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::link::api::{Ending, LaneError, Shard, Sink, Violation};
use crate::link::contract::Connected;
use crate::link::hello::{Hello, Refusal, another_user};
use crate::link::listener::{self, ACCEPTS_PER_POLL};
use crate::sys::clock;
use crate::sys::fd::Fd;
use crate::sys::socket::Socket;

/// Each such connect holds a second descriptor.
const MOST_UNPASSED: usize = 32;
const PASSING_PERIOD: Duration = Duration::from_millis(10);
const PROBE_LIFE: u64 = 5 * clock::SECOND;

/// Accepted, and yet to greet us.
pub struct Caller {
    socket: Socket,
    pid: Option<i32>,
    accepted_at: u64,
}

/// A lane whose peer has only the names of our files, and has not opened them yet.
pub struct Unpassed {
    pub index: usize,
    /// The lane's own file, if we connected.
    rings: Option<Fd>,
}

fn has_gone(error: Error) -> bool {
    matches!(error.code(), libc::EPIPE | libc::ECONNRESET)
}

impl Shm {
    fn hello(&self, index: usize) -> Hello {
        Hello::new(&self.identity, (index % BELL_BITS) as u8)
    }

    fn files<'a>(&'a self, rings: Option<&'a Fd>) -> Vec<&'a Fd> {
        self.home_fd.iter().chain(rings).collect()
    }

    /// For the lane that will be added next. Returns whether the descriptors went too.
    fn greet(&self, socket: &Socket, rings: Option<&Fd>) -> Result<bool> {
        handshake::greet(socket, self.hello(self.lanes.vacant_key()), &self.files(rings))
    }

    fn add(&mut self, mut lane: Lane, rings: Option<Fd>) -> Result<usize> {
        let index = self.lanes.vacant_key();
        self.watchlist.add(lane.socket.raw(), lane_id(index).token(LANE))?;
        if !lane.has_passed_memory {
            self.unpassed.push(Unpassed { index, rings });
            self.next_passing.set(PASSING_PERIOD);
        }
        self.regions.iter().for_each(|regions| lane.show_regions(regions));
        self.lanes.insert(lane);
        self.heat(index);
        Ok(index)
    }

    pub fn attempt(&mut self, to: &Address, shard: Shard) -> Connected {
        let name =
            SocketName::of(to, shard, self.directory.as_deref()).map_err(explain_connecting)?;
        self.forget_passed();
        if self.unpassed.iter().filter(|it| it.rings.is_some()).count() >= MOST_UNPASSED {
            return Err(explain_connecting(self.probe(to, &name).err().unwrap_or(Error::AGAIN)));
        }
        let socket = name.attempt().map_err(|error| match error {
            Error::CONNREFUSED if shard > 0 => {
                absent("no endpoint on this host has that address and receive context")
            }
            _ => explain_connecting(error),
        })?;
        let pid =
            socket.own_users_peer().map_err(explain_connecting)?.filter(|_| self.direct_copies);
        let (memory, rings) = Memory::create().map_err(explain_connecting)?;
        match self.greet(&socket, Some(&rings)) {
            // It has turned us away already, and has left its reason.
            Err(error) if has_gone(error) => {
                Err(Remote::read(&socket).err().unwrap_or_else(|| explain_connecting(error)))
            }
            greeted => greeted
                .and_then(|it| self.add(Lane::new(socket, (memory, it), pid, None), Some(rings)))
                .map(lane_id)
                .map_err(explain_connecting),
        }
    }

    /// Fails unless the peer is here, so that one that is not waits for no local ones. Each probe
    /// costs the peer an accept, and a host of ranks that repeated them would do little else.
    fn probe(&mut self, to: &Address, name: &SocketName) -> Result<()> {
        let now = clock::coarse();
        if now >= self.probed_until {
            self.probed.clear();
            self.probed_until = now + PROBE_LIFE;
        }
        if !self.probed.contains(to) {
            name.attempt()?;
            self.probed.insert(to.clone());
        }
        Ok(())
    }

    fn forget_passed(&mut self) {
        self.unpassed.retain(|unpassed| !self.lanes[unpassed.index].peer_has_memory());
        if !self.takes_lanes && self.unpassed.is_empty() {
            self.home_fd = None;
        }
    }

    /// Tries again to pass the descriptors that the peers have not opened by themselves.
    pub(super) fn pass_again(&mut self) {
        if !self.next_passing.take_if_due() {
            return;
        }
        self.forget_passed();
        for Unpassed { index, rings } in &self.unpassed {
            let (hello, files) = (self.hello(*index).encode(), self.files(rings.as_ref()));
            match self.lanes[*index].socket.send_with_fds(&hello, &files) {
                Err(error) if handshake::is_over_allowance(error) => break,
                sent => self.lanes[*index].has_passed_memory = sent.is_ok(),
            }
        }
        self.forget_passed();
        if !self.unpassed.is_empty() {
            self.next_passing.set(PASSING_PERIOD);
        }
    }

    pub fn has_lanes(&self) -> bool {
        !self.lanes.is_empty()
    }

    /// Makes no more lanes, and gives up the descriptors that are needed for that.
    pub fn stop_listening(&mut self) {
        self.listening.take().inspect(|listening| self.watchlist.remove(listening.socket.raw()));
        self.takes_lanes = false;
        self.callers.drain().for_each(|caller| self.watchlist.remove(caller.socket.raw()));
        self.forget_passed();
    }

    /// Returns whether more callers may be waiting.
    pub fn accept(&mut self, sink: &mut impl Sink) -> bool {
        for _ in 0..ACCEPTS_PER_POLL {
            let Some(listening) = &self.listening else { return false };
            let socket = match listening.socket.accept() {
                Ok(socket) => socket,
                Err(error) if listener::is_out_of_descriptors(error) => {
                    if !self.dismiss_silent_callers()
                        && let Some(listening) = &self.listening
                    {
                        listener::turn_away(&listening.socket);
                    }
                    return false;
                }
                Err(_) => return false,
            };
            let Ok(pid) = socket.own_users_peer() else {
                refuse(&socket, &another_user());
                continue;
            };
            let index = self.callers.vacant_key();
            match self.watchlist.add(socket.raw(), lane_id(index).token(CALLER)) {
                Err(error) => refuse(&socket, &LaneError::os("cannot watch its socket", error)),
                Ok(()) => {
                    let pid = pid.filter(|_| self.direct_copies);
                    self.callers.insert(Caller { socket, pid, accepted_at: clock::coarse() });
                    self.serve_caller(index, sink);
                }
            }
        }
        true
    }

    /// Frees the descriptors of callers that have not greeted us within a second, if there are any.
    fn dismiss_silent_callers(&mut self) -> bool {
        let before = self.callers.len();
        self.callers.retain(|_, caller| {
            let is_recent = clock::coarse() - caller.accepted_at <= clock::SECOND;
            if !is_recent {
                self.watchlist.remove(caller.socket.raw());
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
        self.watchlist.remove(socket.raw());
        let mapped = greeted.and_then(|(remote, fds)| {
            let rings = fds.first().ok_or(Violation("a greeting with no rings"))?;
            let memory = Memory::attach(rings, false)
                .map_err(|error| LaneError::os("cannot map its rings", error))?;
            match self.greet(&socket, None) {
                Ok(has_passed) => Ok((remote, (memory, has_passed))),
                // A caller that has gone already may have left messages in its ring.
                Err(error) if has_gone(error) => Ok((remote, (memory, true))),
                Err(error) => Err(LaneError::os("cannot pass it our memory", error)),
            }
        });
        match mapped {
            Err(fault) => {
                refuse(&socket, &fault);
                if fault.error == Error::MFILE {
                    self.dismiss_silent_callers();
                }
            }
            Ok((remote, memory)) => {
                match self.add(Lane::new(socket, memory, pid, Some(remote)), None) {
                    Err(error) => {
                        listener::report_shortage(&LaneError::os("cannot watch it", error))
                    }
                    Ok(index) => self.serve_socket(index, sink),
                }
            }
        }
    }
}

fn absent(cause: &'static str) -> LaneError {
    LaneError::new(Error::CONNREFUSED, cause).with(Ending::Unreached)
}

fn explain_connecting(error: Error) -> LaneError {
    match error {
        Error::CONNREFUSED => absent("no endpoint on this host has that address"),
        Error::ACCES => another_user(),
        _ => LaneError::connecting(error),
    }
}

fn refuse(caller: &Socket, fault: &LaneError) {
    // A caller that leaves without a word was only looking whether this endpoint is alive.
    if fault.error == Error::CONNRESET {
        return;
    }
    let refusal = Refusal::of(fault);
    match refusal {
        Refusal::Resources => listener::report_shortage(fault),
        _ => log!(Warn, Core, EpCtrl, "refused a local peer: {}", fault.cause),
    }
    listener::refuse(caller, refusal);
}
