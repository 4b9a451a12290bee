//! The cards of an endpoint. The first is its own, and the others carry its lanes when that cannot.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use hashbrown::HashMap;

use super::card::{Completion, Port};
use super::manager::{Id, Manager};
use super::queues::{self, Queues};
use crate::error::Result;
use crate::link::api::LaneError;
use crate::mem::Serial;
use crate::sys::fd::Fd;
use crate::sys::watchlist::Watchlist;

/// The owner of an id that no lane has. That of a rail's listener is this, less its place.
pub const NOBODY: usize = usize::MAX;

pub struct Rail {
    listener: Option<Id>,
    pub address: SocketAddr,
    pub port: Port,
    /// Made for the first lane, so that an endpoint with only local peers locks no memory.
    pub queues: Option<Queues>,
    /// See `Card::watch_device`.
    pub device_events: Option<Fd>,
    /// Its device or its queues have broken for good.
    pub fault: Option<LaneError>,
    pub by_pair: HashMap<u32, usize>,
    pub sent: Vec<Completion>,
    pub received: Vec<Completion>,
}

impl Rail {
    pub fn unwatch(&mut self, watchlist: &Watchlist) {
        if let Some((queues, events)) = self.queues.as_ref().zip(self.device_events.take()) {
            watchlist.remove(queues.card.event_fd());
            watchlist.remove(events.raw());
        }
    }
}

pub struct Rails {
    all: Vec<Rail>,
    pub manager: Arc<Manager>,
    pub has_one_peer: bool,
    slot_size: Option<usize>,
    pub traffic_class: Option<u8>,
    pub domain: Serial,
}

impl Rails {
    pub fn new(manager: Arc<Manager>, wanted: SocketAddr) -> Result<Self> {
        let (all, has_one_peer, slot_size, traffic_class, domain) = Default::default();
        let mut rails = Self { all, manager, has_one_peer, slot_size, traffic_class, domain };
        rails.add(wanted).map(|()| rails)
    }

    pub fn add(&mut self, wanted: SocketAddr) -> Result<()> {
        let id = self.manager.new_id(NOBODY - self.all.len())?;
        let (port, address) = id.bind(wanted)?;
        let (queues, device_events, fault, by_pair, sent, received) = Default::default();
        self.all.push(Rail {
            listener: Some(id),
            address,
            port,
            queues,
            device_events,
            fault,
            by_pair,
            sent,
            received,
        });
        Ok(())
    }

    pub fn listen(&self) -> Result<()> {
        let mut ids = self.all.iter().filter_map(|rail| rail.listener.as_ref());
        ids.try_for_each(|id| id.set_traffic_class(self.traffic_class).and_then(|()| id.listen()))
    }

    pub fn stop_listening(&mut self) {
        self.all.iter_mut().for_each(|rail| rail.listener = None);
    }

    /// The same on every card, as a frame may be sent again on another.
    pub fn slot_size(&mut self) -> usize {
        *self.slot_size.get_or_insert_with(|| queues::slot_size_for(self.has_one_peer))
    }

    /// Those of the endpoint's own card, which has all that the engine registers.
    pub fn home(&mut self) -> Option<&mut Queues> {
        self.all[0].queues.as_mut()
    }
}

impl Deref for Rails {
    type Target = [Rail];

    #[inline]
    fn deref(&self) -> &[Rail] {
        &self.all
    }
}

impl DerefMut for Rails {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Rail] {
        &mut self.all
    }
}
