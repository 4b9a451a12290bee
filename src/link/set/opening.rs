//! Opening an endpoint's links.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{LinkSet, Sleep};
use crate::address::Address;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::link::api::Identity;
use crate::link::choice::{LinkChoice, Listens};
use crate::link::deadlines::WakeUp;
use crate::link::listener;
use crate::link::pace::Pace;
use crate::link::shm::Shm;
use crate::link::tcp::{self, Tcp};
use crate::link::verbs::Verbs;
use crate::sys::watchlist::Watchlist;
use crate::sys::{interfaces, random};

impl LinkSet {
    /// Starts listening. An IP address with port 0 is given a port.
    pub fn open(wanted: &Address, choice: LinkChoice) -> Result<Box<Self>> {
        listener::keep_spare_descriptor();
        let has_many_peers =
            choice.listens == Listens::ToAnyone && (choice.shm || choice.tcp || choice.verbs);
        Self::listen(
            wanted,
            choice,
            if has_many_peers { Watchlist::long()? } else { Watchlist::short() },
        )
    }

    #[inline(never)]
    fn listen(
        wanted: &Address,
        choice: LinkChoice,
        watchlist: Arc<Watchlist>,
    ) -> Result<Box<Self>> {
        let incarnation = u64::from_ne_bytes(random::bytes()?);
        let mut identity =
            Identity { address: wanted.clone().named_by(choice.interface), incarnation };
        let mut tcp = None;
        if choice.tcp {
            let mut bound = wanted.ip().ok_or(Error::INVAL)?;
            let socket = match choice.listens {
                Listens::ToAnyone => Some(tcp::listen(&mut bound)?),
                Listens::ForAnswer => Some(tcp::reserve(&mut bound)?),
                Listens::Never => None,
            };
            identity.address = Address::Ip(bound).named_by(choice.interface);
            let mut link = Tcp::new(bound, &identity, choice.secret.clone(), &watchlist);
            match (socket, choice.listens) {
                (Some(socket), Listens::ToAnyone) => {
                    link.listen_on(socket)?;
                    let is_usual = choice.interface.is_some_and(|it| it.ip() == bound.ip());
                    link.listen_at_fallback(choice.fallback.filter(|_| is_usual));
                }
                (socket, _) => link.reserved = socket,
            }
            tcp = Some(link);
        }
        let verbs = match choice.verbs {
            true => Verbs::open(&mut identity, &choice, &watchlist)?,
            false => None,
        };
        if let Some((tcp, verbs)) = tcp.as_mut().zip(verbs.as_ref()) {
            tcp.referral = Some(Identity { address: Address::Ip(verbs.address()), ..identity });
        }
        let wants_shm = choice.shm;
        let mut links = Box::new(Self {
            shm: None,
            tcp,
            verbs,
            pace: Pace::default(),
            sleep: Sleep::Awake,
            watchlist,
            alarms: Default::default(),
            wake_up: WakeUp::default(),
            identity,
            choice,
        });
        links.choose_shm(wants_shm)?;
        Ok(links)
    }

    /// Its links and interfaces, for a user to read.
    pub fn describe(&self) -> String {
        let verbs = self.verbs.as_ref().map(|verbs| verbs.address().ip());
        let tcp = self.tcp.as_ref().and(self.address().ip()).map(|own| own.ip());
        let links = [("shm", self.choice.shm), ("verbs", verbs.is_some()), ("tcp", tcp.is_some())];
        let links: Vec<_> = links.iter().filter(|link| link.1).map(|link| link.0).collect();
        let mut used = interfaces::list().unwrap_or_default();
        used.retain(|at| [verbs, tcp].contains(&Some(at.address.ip())));
        format!("links {}, interfaces {}", links.join(" and "), interfaces::listing(used.iter()))
    }

    /// Before there is any lane: listens at another address instead.
    pub fn move_to(&mut self, wanted: &Address) -> Result<()> {
        if wanted != self.address() {
            let mut moved = Self::listen(wanted, self.choice.clone(), self.watchlist.clone())?;
            (moved.alarms, moved.wake_up) = (self.alarms, std::mem::take(&mut self.wake_up));
            std::mem::swap(self, &mut moved);
        }
        Ok(())
    }

    /// Before there is any lane: adds or removes the shm link.
    pub fn choose_shm(&mut self, wanted: bool) -> Result<()> {
        self.choice.shm = wanted;
        if !wanted {
            self.shm = None;
        }
        // A connected endpoint would hold its descriptors for nothing until it connects.
        if self.choice.listens == Listens::ToAnyone { self.open_shm() } else { Ok(()) }
    }

    pub(super) fn open_shm(&mut self) -> Result<()> {
        if !self.choice.shm || self.shm.is_some() {
            return Ok(());
        }
        match Shm::new(&self.identity, self.choice.listens != Listens::Never, &self.watchlist) {
            Err(error) if self.tcp.is_some() && !listener::is_out_of_descriptors(error) => {
                log!(Warn, Core, EpCtrl, "no shared memory, so local peers use tcp too: {error}");
                self.choice.shm = false;
            }
            shm => self.shm = Some(shm?),
        }
        Ok(())
    }
}
