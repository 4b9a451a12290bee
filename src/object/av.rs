//! Address vectors, which map a program's `fi_addr_t` values to peers and back.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::address_table::AddressTable;
use super::domain::Domain;
use super::event_queue::EventQueue;
use super::held::{Held, Users, holdable};
use super::shared_table::SharedTable;
use crate::abi::{FI_ADDR_NOTAVAIL, FI_AV_USER_ID, FI_EVENT, FI_READ};
use crate::address::Address;
use crate::config::log::log;
use crate::error::{Error, Result};

pub trait RemovalWatcher: Send + Sync {
    /// `fi_addr` no longer names a peer. No lock of the vector is held.
    fn removed(&self, fi_addr: u64, address: &Address);
}

pub struct AddressVector {
    /// Stays empty if the vector is shared.
    table: Mutex<AddressTable>,
    generation: AtomicU64,
    shared: Option<SharedTable>,
    rx_ctx_bits: u32,
    /// Those of `fi_av_attr`.
    flags: u64,
    watchers: Mutex<Vec<Weak<dyn RemovalWatcher>>>,
    events: OnceLock<Held<EventQueue>>,
    domain: Held<Domain>,
    users: Users,
}

holdable!(AddressVector);

impl AddressVector {
    /// A vector with a name is shared with every process of this user and host that gives it.
    pub fn open(
        domain: &Arc<Domain>,
        name: Option<&str>,
        rx_ctx_bits: u32,
        flags: u64,
    ) -> Result<Self> {
        let shared = name.map(|name| {
            SharedTable::open(domain, name, flags & FI_READ == 0).inspect_err(|error| {
                log!(Warn, domain.provider(), Av, "cannot open the vector {name:?}: {error}");
            })
        });
        Ok(Self {
            shared: shared.transpose()?,
            table: Mutex::default(),
            generation: AtomicU64::new(0),
            rx_ctx_bits,
            flags,
            watchers: Mutex::default(),
            events: OnceLock::new(),
            domain: Held::new(domain),
            users: Users::default(),
        })
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn rx_ctx_bits(&self) -> u32 {
        self.rx_ctx_bits
    }

    /// Changes with every insertion, removal and user id, so that answers can be cached.
    #[inline(always)]
    pub fn generation(&self) -> u64 {
        match &self.shared {
            Some(shared) => shared.generation(),
            None => self.generation.load(Ordering::Acquire),
        }
    }

    /// Ignores the bits of `fi_addr` that name a receive context.
    pub fn address(&self, fi_addr: u64) -> Option<Address> {
        let index = self.index(fi_addr).ok()?;
        match &self.shared {
            Some(shared) => shared.get(index),
            None => self.table.lock().get(index).cloned(),
        }
    }

    /// Every `fi_addr_t` in use is below this.
    pub fn extent(&self) -> u64 {
        let shared = self.shared.as_ref().map(|shared| shared.fi_addrs().len());
        shared.unwrap_or_else(|| self.table.lock().extent()) as u64
    }

    /// What `FI_SOURCE` reports for a sender that is in the vector.
    pub fn source(&self, address: &Address) -> Option<u64> {
        if let Some(shared) = &self.shared {
            return shared.find(address).map(u64::from);
        }
        let table = self.table.lock();
        let index = table.find(address)?;
        let default = if self.has_user_ids() { FI_ADDR_NOTAVAIL } else { index.into() };
        Some(table.user_id(index).unwrap_or(default))
    }

    /// Whether ids come from `set_user_id` rather than with each insertion.
    pub fn has_user_ids(&self) -> bool {
        self.flags & FI_AV_USER_ID != 0
    }

    pub fn shared(&self) -> Option<&SharedTable> {
        self.shared.as_ref()
    }

    /// `FI_EACCES` if the vector was opened with `FI_READ`.
    pub fn ensure_writable(&self) -> Result<()> {
        if self.flags & FI_READ != 0 {
            log!(Warn, self.domain.provider(), Av, "the vector is open for reading only");
            return Err(Error::ACCES);
        }
        Ok(())
    }

    /// Another process's removal from a shared vector is not reported.
    pub fn watch(&self, watcher: Weak<dyn RemovalWatcher>) {
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(watcher);
    }

    /// A shared vector keeps no ids: they would mean nothing to another process.
    pub fn insert(&self, address: Address, user_id: Option<u64>) -> Result<u64> {
        if let Some(shared) = &self.shared {
            return shared.insert(&address).map(u64::from);
        }
        self.change(|table| {
            let index = table.insert(address)?;
            if let Some(Err(error)) = user_id.map(|id| table.set_user_id(index, id)) {
                table.remove(index)?;
                return Err(error);
            }
            Ok(index.into())
        })
    }

    pub fn remove(&self, fi_addr: u64) -> Result<()> {
        let index = self.index(fi_addr)?;
        let address = self.address(index.into());
        let is_freed = match &self.shared {
            Some(shared) => shared.remove(index)?,
            None => self.change(|table| table.remove(index))?,
        };
        if let Some(address) = address.filter(|_| is_freed) {
            let watchers = self.watchers.lock().clone();
            for watcher in watchers.iter().filter_map(Weak::upgrade) {
                watcher.removed(index.into(), &address);
            }
        }
        Ok(())
    }

    pub fn set_user_id(&self, fi_addr: u64, id: u64) -> Result<()> {
        self.change(|table| table.set_user_id(self.index(fi_addr)?, id))
    }

    pub fn bind(&self, queue: &Arc<EventQueue>) -> Result<()> {
        self.events.set(Held::new(queue)).map_err(|_| {
            log!(Warn, self.domain.provider(), Av, "the vector already has an event queue");
            Error::INVAL
        })
    }

    /// Where insertions are reported, if the vector was opened with `FI_EVENT`.
    pub fn insertion_queue(&self) -> Result<Option<&EventQueue>> {
        if self.flags & FI_EVENT == 0 {
            return Ok(None);
        }
        self.events.get().map(|queue| Some(&**queue)).ok_or(Error::NOEQ)
    }

    fn index(&self, fi_addr: u64) -> Result<u32> {
        u32::try_from(fi_addr & (u64::MAX >> self.rx_ctx_bits)).or(Err(Error::INVAL))
    }

    fn change<R>(&self, change: impl FnOnce(&mut AddressTable) -> Result<R>) -> Result<R> {
        let mut table = self.table.lock();
        let answer = change(&mut table)?;
        self.generation.fetch_add(1, Ordering::Release);
        Ok(answer)
    }
}
