//! Opening an endpoint's links.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{LinkSet, Sleep};
use crate::address::Address;
use crate::error::Result;
use crate::link::api::{Identity, Shard};
use crate::link::choice::{LinkChoice, Listens};
use crate::link::contract::{Link, Opening};
use crate::link::deadlines::WakeUp;
use crate::link::list::{LinkKind, Links, each_link};
use crate::link::listener;
use crate::link::pace::Pace;
use crate::link::shm::Shm;
use crate::link::tcp::{SharedPort, Tcp};
use crate::sys::watchlist::Watchlist;
use crate::sys::{interfaces, random};

/// That of a first shard.
fn new_incarnation() -> Result<u64> {
    random::bytes().map(|bytes| Identity::life(u64::from_ne_bytes(bytes)))
}

/// What the further shards of an endpoint take from its first.
pub struct FirstShard {
    identity: Identity,
    choice: LinkChoice,
    port: Option<Arc<SharedPort>>,
}

impl LinkSet {
    /// Starts listening. An IP address with port 0 is given a port.
    pub fn open(wanted: &Address, choice: LinkChoice) -> Result<Box<Self>> {
        listener::keep_spare_descriptor();
        let watchlist =
            if choice.has_many_peers() { Watchlist::long()? } else { Watchlist::short() };
        Self::start(wanted, new_incarnation()?, choice, watchlist)
    }

    pub fn as_first_shard(&mut self) -> Result<FirstShard> {
        let port = self.links.tcp.as_mut().map(Tcp::share_port).transpose()?;
        Ok(FirstShard { identity: self.identity.clone(), choice: self.choice.clone(), port })
    }

    pub fn open_shard(first: &FirstShard, shard: Shard) -> Result<Box<Self>> {
        Self::start_shard(first, shard, Watchlist::long()?)
    }

    fn start_shard(
        first: &FirstShard,
        shard: Shard,
        watchlist: Arc<Watchlist>,
    ) -> Result<Box<Self>> {
        let FirstShard { identity, choice, port } = first;
        let wanted = port.as_ref().map_or(identity.address.clone(), |it| Address::Ip(it.bound));
        let mut set =
            Self::start(&wanted, identity.incarnation_of(shard), choice.clone(), watchlist)?;
        if let (Some(tcp), Some(port)) = (&mut set.links.tcp, port) {
            tcp.take_calls_from(port)?;
        }
        Ok(set)
    }

    #[inline(never)]
    fn start(
        wanted: &Address,
        incarnation: u64,
        choice: LinkChoice,
        watchlist: Arc<Watchlist>,
    ) -> Result<Box<Self>> {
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
            let (choice, watchlist) = (self.choice.clone(), self.watchlist.clone());
            self.replace(Self::start(wanted, new_incarnation()?, choice, watchlist)?);
        }
        Ok(())
    }

    /// Likewise for a further shard, once the first has moved.
    pub fn follow(&mut self, first: &FirstShard) -> Result<()> {
        if first.identity.incarnation != self.identity.incarnation_of(0) {
            self.replace(Self::start_shard(first, self.shard(), self.watchlist.clone())?);
        }
        Ok(())
    }

    fn replace(&mut self, mut moved: Box<Self>) {
        (moved.alarms, moved.wake_up) = (self.alarms, std::mem::take(&mut self.wake_up));
        std::mem::swap(self, &mut moved);
    }

    pub fn shard(&self) -> Shard {
        self.identity.shard()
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
