//! Opening an endpoint's links.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{LinkSet, Sleep};
use crate::address::Address;
use crate::error::Result;
use crate::link::api::Identity;
use crate::link::choice::{LinkChoice, Listens};
use crate::link::contract::{Link, Opening};
use crate::link::deadlines::WakeUp;
use crate::link::list::{LinkKind, Links, each_link};
use crate::link::listener;
use crate::link::pace::Pace;
use crate::link::shm::Shm;
use crate::sys::watchlist::Watchlist;
use crate::sys::{interfaces, random};

impl LinkSet {
    /// Starts listening. An IP address with port 0 is given a port.
    pub fn open(wanted: &Address, choice: LinkChoice) -> Result<Box<Self>> {
        listener::keep_spare_descriptor();
        let watchlist =
            if choice.has_many_peers() { Watchlist::long()? } else { Watchlist::short() };
        Self::start(wanted, choice, watchlist)
    }

    #[inline(never)]
    fn start(wanted: &Address, choice: LinkChoice, watchlist: Arc<Watchlist>) -> Result<Box<Self>> {
        let incarnation = u64::from_ne_bytes(random::bytes()?);
        let mut set = Box::new(Self {
            links: Links::default(),
            pace: Pace::default(),
            sleep: Sleep::Awake,
            watchlist,
            alarms: Default::default(),
            wake_up: WakeUp::default(),
            identity: Identity { address: wanted.clone().named_by(choice.interface), incarnation },
            choice,
        });
        for kind in LinkKind::ALL.into_iter().rev() {
            let Self { links, identity, choice, watchlist, .. } = &mut *set;
            links.open(kind, Opening { wanted, identity, choice, watchlist })?;
        }
        if let Links { tcp: Some(tcp), verbs: Some(verbs), .. } = &mut set.links {
            tcp.referral = Some(Identity { address: Address::Ip(verbs.address()), ..set.identity });
            verbs.detour_by(tcp.dialler());
        }
        Ok(set)
    }

    /// Its links and interfaces, for a user to read.
    pub fn describe(&self) -> String {
        let is_shm_to_come = self.choice.shm && self.links.shm.is_none();
        let mut links = Vec::from_iter(is_shm_to_come.then_some((Shm::CAPS.name, None)));
        each_link!(self.as_ref(), link => links.push(link.describe()));
        let (names, own): (Vec<_>, Vec<_>) = links.into_iter().unzip();
        let mut used = interfaces::list().unwrap_or_default();
        used.retain(|at| own.contains(&Some(at.address.ip())));
        format!("links {}, interfaces {}", names.join(" and "), interfaces::listing(used.iter()))
    }

    /// Before there is any lane: listens at another address instead.
    pub fn move_to(&mut self, wanted: &Address) -> Result<()> {
        if wanted != self.address() {
            let mut moved = Self::start(wanted, self.choice.clone(), self.watchlist.clone())?;
            (moved.alarms, moved.wake_up) = (self.alarms, std::mem::take(&mut self.wake_up));
            std::mem::swap(self, &mut moved);
        }
        Ok(())
    }

    /// The address of its RDMA device, if it has one.
    pub fn card(&self) -> Option<std::net::IpAddr> {
        self.links.verbs.as_ref().map(|verbs| verbs.address().ip())
    }

    pub fn has_shm(&self) -> bool {
        self.choice.shm
    }

    /// Before there is any lane: adds or removes the shm link.
    pub fn choose_shm(&mut self, wanted: bool) -> Result<()> {
        self.choice.shm = wanted;
        if !wanted {
            self.links.shm = None;
        }
        if self.choice.listens == Listens::ToAnyone { self.open_shm() } else { Ok(()) }
    }

    pub(super) fn open_shm(&mut self) -> Result<()> {
        if self.links.shm.is_none() {
            self.links.shm = Shm::start(&self.identity, &mut self.choice, &self.watchlist)?;
        }
        Ok(())
    }
}
