//! What the simulated endpoints of one thread share: who listens, the bytes in flight, the weather.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::card::Keys;
use crate::address::Address;
use crate::link::api::{Identity, LaneError};
use crate::mem::directory::Directory;
use crate::sys::clock;

/// How every lane behaves for now. The link itself makes no random choice.
#[derive(Clone, Copy)]
pub struct Weather {
    /// Bytes that a poll takes from a lane or moves by RDMA, and that one piece of a stream holds.
    pub read_size: usize,
    pub piece_size: usize,
    /// Unread bytes at which a lane is full.
    pub capacity: usize,
    pub reads_in_place: bool,
    pub copies: Copies,
    /// How many an endpoint may have at once.
    pub registrations: usize,
    /// Lanes keep breaking and being resumed, which cuts their jobs short.
    pub interrupts_jobs: bool,
}

impl Weather {
    pub const FAIR: Self = Self {
        read_size: 1 << 20,
        piece_size: 1 << 20,
        capacity: 1 << 20,
        reads_in_place: true,
        copies: Copies::Made,
        registrations: usize::MAX,
        interrupts_jobs: false,
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Copies {
    Made,
    Refused,
    /// They succeed and touch nothing, for a peer that may name any address.
    Pretended,
}

/// What lies between two endpoints.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Stream,
    Local,
    Rdma,
}

/// One direction of a lane.
#[derive(Default)]
pub struct Pipe {
    pub bytes: Vec<u8>,
    pub read: usize,
    /// Only bytes that were pushed ever arrive.
    pub pushed: usize,
    /// What its reader is told after the last byte. No more bytes are added.
    pub end: Option<LaneError>,
    pub is_answered: bool,
    pub has_writer_left: bool,
    /// Its reader keeps a frame that has found no room.
    pub is_held: bool,
    /// Where the frames begin.
    pub starts: BTreeSet<usize>,
}

pub struct Cable {
    /// The caller first.
    pub ends: [Identity; 2],
    pub pipes: [Mutex<Pipe>; 2],
    pub medium: Medium,
}

type Interlude = Box<dyn Fn(&Address) + Send + Sync>;
type Routing = Box<dyn Fn(&Address, &Address) -> Medium + Send + Sync>;

pub struct Network {
    weather: Mutex<Weather>,
    /// Lets the endpoint at an address run while a peer is copying from it.
    pub meanwhile: OnceLock<Interlude>,
    pub(super) medium_between: Routing,
    /// Every endpoint that there has been, and whether it still listens.
    pub(super) endpoints: Mutex<Vec<(Identity, bool)>>,
    pub(super) cables: Mutex<Vec<Arc<Cable>>>,
    /// By incarnation.
    pub(super) directories: Mutex<BTreeMap<u64, Arc<Directory>>>,
    pub(super) keys: Mutex<Keys>,
    pub(super) hides_ends: Mutex<bool>,
}

thread_local! {
    static CURRENT: RefCell<Weak<Network>> = const { RefCell::new(Weak::new()) };
}

impl Network {
    /// While it lasts, every endpoint that this thread opens is on it, and time is simulated.
    pub fn new(
        between: impl Fn(&Address, &Address) -> Medium + Send + Sync + 'static,
    ) -> Arc<Self> {
        let network = Arc::new(Self {
            weather: Mutex::new(Weather::FAIR),
            meanwhile: OnceLock::new(),
            medium_between: Box::new(between),
            endpoints: Mutex::default(),
            cables: Mutex::default(),
            directories: Mutex::default(),
            keys: Mutex::default(),
            hides_ends: Mutex::default(),
        });
        CURRENT.set(Arc::downgrade(&network));
        clock::SIMULATED.set(Some(clock::SECOND));
        network
    }

    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.with_borrow(Weak::upgrade)
    }

    pub(super) fn weather(&self) -> Weather {
        *self.weather.lock()
    }

    pub fn set_weather(&self, weather: Weather) {
        *self.weather.lock() = weather;
    }

    pub fn registrations(&self) -> usize {
        self.keys.lock().grants.len()
    }

    /// Ends every lane of an address. `kept` says how many of the bytes in flight still arrive.
    pub fn disconnect(&self, address: &Address, mut kept: impl FnMut(usize) -> usize) {
        let cables = self.cables.lock();
        let own = cables.iter().filter(|cable| cable.ends.iter().any(|it| it.address == *address));
        for mut pipe in own.flat_map(|cable| &cable.pipes).map(Mutex::lock) {
            pipe.pushed = pipe.read + kept(pipe.pushed - pipe.read);
            pipe.end.get_or_insert(LaneError::hang_up(false));
        }
    }

    /// If it `vanishes`, its remote peers are not told, as when a host loses power.
    pub fn kill<T>(&self, endpoint: T, vanishes: bool) {
        *self.hides_ends.lock() = vanishes;
        drop(endpoint);
        *self.hides_ends.lock() = false;
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        clock::SIMULATED.set(None);
    }
}
