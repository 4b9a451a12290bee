//! The shared-memory link: finding the lanes that have frames, and ending them.
//!
//! Rings with recent frames are *hot* and polled one by one; the rest ring a doorbell.

mod claim;
mod connect;
mod contract;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gate;
mod handshake;
mod lane;
mod layout;
mod name;
mod pool;
mod reply;
mod reply_spin;
mod ring;
mod spill;
mod stores;
#[cfg(test)]
mod tests;
mod wake;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use arrayvec::ArrayVec;
use hashbrown::HashSet;
use slab::Slab;

use self::connect::{Caller, Unpassed};
use self::lane::{Lane, Polled};
use self::layout::Home;
use self::name::{Listening, SocketName};
use self::pool::Pool;
use self::reply_spin::ReplySpin;
use self::wake::{Attention, BELL_BITS};
use super::api::{Checked, Identity, LaneError, LaneId, NoRoom, Rejection, Sink};
use super::caps::LinkKind;
use super::choice::{LinkChoice, Listens};
use super::deadlines::Deadline;
use super::listener;
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::config::settings;
use crate::error::Result;
use crate::mem::directory::Directory;
use crate::sys::fd::Fd;
use crate::sys::shared::Mapping;
use crate::sys::watchlist::Watchlist;

/// Enough for a full spill of empty frames.
const MOST_FINAL_DRAINS: usize = 1 << 13;
const HOT_RINGS: usize = 16;
/// Quiet ticks until a ring is told to use the doorbell, and until it is no longer polled. A store
/// issued before the first is visible long before the second.
const COOLING_AFTER: u8 = 3;
const COLD_AFTER: u8 = 5;
/// Ticks without sleep after which producers are spared their fence again.
const SLEEPY_TICKS: u8 = 25;

/// The roles of its sockets.
const LISTENER: u8 = 0;
const CALLER: u8 = 1;
const LANE: u8 = 2;

pub struct Shm {
    lanes: Slab<Lane>,
    hot: ArrayVec<usize, HOT_RINGS>,
    /// The address of the slot that the program is expected to fill next.
    reply_slot: Option<NonZeroUsize>,
    /// The lane of the last lone frame, which may have ended since.
    last_heard: usize,
    spin: ReplySpin,
    home: Mapping<Home>,
    /// Boxed, as the links are built on a stack that may be small.
    pool: Box<Pool>,
    /// Above zero while this endpoint is one that sleeps.
    sleepy_ticks: u8,
    next_to_sweep: usize,
    /// Lanes whose spills have entries.
    spilling: Vec<usize>,
    /// Kept for as long as some peer may need it.
    home_fd: Option<Fd>,
    takes_lanes: bool,
    unpassed: Vec<Unpassed>,
    next_passing: Deadline,
    /// Peers that wait for a place in `unpassed`, and are taken to be local until that time.
    probed: HashSet<Address>,
    probed_until: u64,
    listening: Option<Listening>,
    callers: Slab<Caller>,
    identity: Identity,
    directory: Option<PathBuf>,
    direct_copies: bool,
    /// What peers may reach by themselves.
    regions: Option<Arc<Directory>>,
    watchlist: Arc<Watchlist>,
}

#[inline(always)]
fn lane_id(index: usize) -> LaneId {
    LaneId::new(LinkKind::Shm, index)
}

impl Shm {
    /// Opens the link now, if it is chosen. Beside tcp it is optional.
    pub fn start(
        identity: &Identity,
        choice: &mut LinkChoice,
        watchlist: &Arc<Watchlist>,
    ) -> Result<Option<Self>> {
        if !choice.shm {
            return Ok(None);
        }
        if settings::SHM_ALLOW_PTRACE.get() {
            // It fails only where there is no Yama, and so nothing to allow.
            let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
        }
        match Self::new(identity, choice, watchlist) {
            Err(error) if choice.tcp && !listener::is_out_of_descriptors(error) => {
                log!(Warn, Core, EpCtrl, "no shared memory, so local peers use tcp too: {error}");
                choice.shm = false;
                Ok(None)
            }
            shm => shm.map(Some),
        }
    }

    fn new(identity: &Identity, choice: &LinkChoice, watchlist: &Arc<Watchlist>) -> Result<Self> {
        let directory = settings::SHM_DIR.get().map(PathBuf::from);
        let name = SocketName::of(&identity.address, identity.shard(), directory.as_deref())?;
        let direct_copies = !settings::SHM_DISABLE_CMA.get();
        let listening = (choice.listens != Listens::Never).then(|| name.listen()).transpose()?;
        let (home, home_fd) = Mapping::create(c"weft-endpoint")?;
        if let Some(listening) = &listening {
            watchlist.add(listening.socket.raw(), lane_id(0).token(LISTENER))?;
        }
        Ok(Self {
            lanes: Slab::new(),
            hot: ArrayVec::new(),
            reply_slot: None,
            last_heard: 0,
            spin: ReplySpin::default(),
            home,
            pool: Box::default(),
            sleepy_ticks: 0,
            next_to_sweep: 0,
            spilling: Vec::new(),
            home_fd: Some(home_fd),
            takes_lanes: true,
            unpassed: Vec::new(),
            next_passing: Deadline::NEVER,
            probed: HashSet::new(),
            probed_until: 0,
            listening,
            callers: Slab::new(),
            identity: identity.clone(),
            directory,
            direct_copies,
            regions: choice.directory.clone().filter(|_| direct_copies),
            watchlist: watchlist.clone(),
        })
    }

    #[inline(always)]
    pub fn lane(&mut self, index: usize) -> &mut Lane {
        &mut self.lanes[index]
    }

    /// Handles an answer, a wake-up or a hang-up.
    pub fn serve_socket(&mut self, index: usize, sink: &mut impl Sink) {
        let Some(lane) = self.lanes.get_mut(index) else { return };
        let fault = lane.check_socket();
        lane.introduce(lane_id(index), sink);
        match fault {
            Some(fault) => self.finish(index, fault, sink),
            None => self.serve_ring(index, sink),
        }
    }

    /// Delivers all that a peer has left, and ends its lane. What finds no room stays where it is.
    fn finish(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        lane.reclaim();
        let fault = fault.lacking(lane.frames_not_taken());
        let mut outcome = if lane.is_held { Err(NoRoom) } else { Ok(()) };
        // It is bounded, in case the peer has hung up and still writes.
        for _ in 0..MOST_FINAL_DRAINS {
            if outcome.is_err() || !lane.introduced || !lane.has_input() {
                break;
            }
            outcome = lane.drain_both(lane_id(index), sink);
        }
        match outcome {
            Ok(()) => self.remove(index, fault, sink),
            Err(NoRoom) => {
                self.watchlist.remove(lane.socket.raw());
                sink.hung_up(lane_id(index), lane.fault.insert(fault));
                self.hold(index);
            }
            Err(violation) => self.remove(index, violation.into(), sink),
        }
    }

    /// Stops looking at a lane whose next frame has no room.
    fn hold(&mut self, index: usize) {
        self.hot.retain(|hot| *hot != index);
        let lane = &mut self.lanes[index];
        (lane.is_held, lane.quiet_ticks) = (true, None);
        lane.set_attention(Attention::Cold);
    }

    #[cold]
    fn remove(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        self.hot.retain(|hot| *hot != index);
        self.spilling.retain(|&spilling| spilling != index);
        self.unpassed.retain(|unpassed| unpassed.index != index);
        let mut lane = self.lanes.remove(index);
        lane.report_visits(lane_id(index), sink);
        self.pool.recall(&lane);
        self.watchlist.remove(lane.socket.raw());
        if let Some(remote) = lane.remote.as_ref().filter(|_| !fault.is_orderly())
            && let Ok(name) = SocketName::of(
                &remote.identity.address,
                remote.identity.shard(),
                self.directory.as_deref(),
            )
        {
            name.clean_up();
        }
        drop(lane);
        sink.closed(lane_id(index), fault);
    }

    #[inline(always)]
    fn poll_rings(&mut self, sink: &mut impl Sink) -> bool {
        let (mut worked, mut has_sent) = (false, false);
        let mut place = 0;
        while let Some(&index) = self.hot.get(place) {
            place += 1;
            let lane = &mut self.lanes[index];
            if lane.has_sent() {
                lane.end_burst();
                has_sent = true;
            }
            match lane.poll() {
                Polled::Empty => continue,
                Polled::Lone => self.deliver_lone(index, sink),
                Polled::Flowing if lane.awaits_claim() => continue,
                Polled::Flowing => self.drain(index, sink),
            }
            worked = true;
        }
        self.home.note_polling(true);
        if self.home.bell.is_rung() {
            worked |= self.answer_bell(sink);
        }
        if worked {
            self.spin.note_arrival();
        } else if has_sent {
            self.spin.note_send();
        }
        worked
    }

    #[inline(always)]
    fn deliver_lone(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        (self.reply_slot, self.last_heard) = (lane.expect_reply(), index);
        let outcome = lane.deliver_next(lane_id(index), sink);
        lane.expect_alike();
        self.note_delivery(index, outcome, sink);
    }

    #[inline(never)]
    fn drain(&mut self, index: usize, sink: &mut impl Sink) {
        let outcome = self.lanes[index].drain(lane_id(index), sink);
        self.note_delivery(index, outcome, sink);
    }

    #[inline(always)]
    fn note_delivery(&mut self, index: usize, outcome: Checked, sink: &mut impl Sink) {
        if let Err(rejection) = outcome {
            self.note_rejection(index, rejection, sink);
        } else if self.lanes[index].quiet_ticks != Some(0) {
            self.heat(index);
        }
    }

    #[cold]
    fn note_rejection(&mut self, index: usize, rejection: Rejection, sink: &mut impl Sink) {
        match rejection {
            NoRoom => self.hold(index),
            violation => {
                // Frames seem to come before a hello that we could not take.
                let fault = self.lanes[index].fault.take().unwrap_or(violation.into());
                self.remove(index, fault, sink);
            }
        }
    }

    #[inline(never)]
    fn answer_bell(&mut self, sink: &mut impl Sink) -> bool {
        let mut bits = self.home.bell.answer();
        let rung = bits != 0;
        while bits != 0 {
            for index in (bits.trailing_zeros() as usize..self.lanes.capacity()).step_by(BELL_BITS)
            {
                self.serve_ring(index, sink);
            }
            bits &= bits - 1;
        }
        rung
    }

    fn serve_ring(&mut self, index: usize, sink: &mut impl Sink) {
        let is_due = |lane: &Lane| !lane.is_held && lane.has_input();
        if self.lanes.get(index).is_some_and(is_due) {
            let outcome = self.lanes[index].drain_both(lane_id(index), sink);
            self.note_delivery(index, outcome, sink);
            if self.lanes.get(index).is_some_and(is_due) {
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
        let lane = &mut self.lanes[index];
        match lane.quiet_ticks {
            None if self.hot.try_push(index).is_err() => return,
            None | Some(COOLING_AFTER..) => lane.set_attention(attention),
            Some(_) => {}
        }
        lane.quiet_ticks = Some(0);
    }

    fn renew_attention(&self) {
        for lane in self.hot.iter().map(|&index| &self.lanes[index]) {
            if lane.quiet_ticks < Some(COOLING_AFTER) {
                lane.set_attention(self.hot_attention());
            }
        }
    }

    #[inline(always)]
    fn has_input(&self) -> bool {
        self.home.bell.is_rung() || self.any_hot(|lane| lane.has_frame() && !lane.awaits_claim())
    }

    /// A plain loop, because `Iterator::any` stays a call here.
    #[inline(always)]
    fn any_hot(&self, test: impl Fn(&Lane) -> bool) -> bool {
        for &index in &self.hot {
            if test(&self.lanes[index]) {
                return true;
            }
        }
        false
    }
}
