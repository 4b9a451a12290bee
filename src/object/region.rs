//! Memory regions, and the check of a peer's access to them.
#![forbid(unsafe_code)]

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};

use super::buffer::{BuffersMut, ContiguousMut};
use super::counter::Counter;
use super::domain::Domain;
use super::held::{Held, Users, holdable};
use super::remote_access::Turns;
use crate::abi::{
    FI_KEY_NOTAVAIL, FI_MR_BASIC, FI_MR_HMEM, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR, FI_REMOTE_READ,
    FI_REMOTE_WRITE,
};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::hmem::{Registered, Scope, Visit};
use crate::link::native::Window;
use crate::mem::bounds::offset_in;
use crate::mem::directory::{Directory, Entry};
use crate::mem::kept::{Keeping, Kept};
use crate::mem::{Lease, Protection, Usage};
use crate::sys::thread;

/// Bytes of a region, as a peer names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteSegment {
    pub address: u64,
    pub len: usize,
    pub key: u64,
}

/// What the program asks to register.
pub struct Registration {
    /// To be written only in an access that `rights` admits for writing.
    pub memory: BuffersMut,
    /// The part of it that the host cannot address.
    pub device: Option<Registered>,
    pub rights: u64,
    pub requested_key: u64,
    /// The region that this one is a part of.
    pub parent: Option<Held<Region>>,
}

impl Registration {
    /// One that `is_for_descriptor` is never closed, and would keep its memory from being freed.
    fn list_for_cards(&self, domain: &Domain, is_for_descriptor: bool) -> Vec<Kept> {
        let Some(device) = &self.device else {
            let list = |segment| Kept::list(domain.id(), segment, domain.keeping());
            return self.memory.lasting_grants().filter_map(list).collect();
        };
        if domain.keeping() != Keeping::Never && !is_for_descriptor {
            device.let_cards_keep();
        }
        Vec::new()
    }
}

pub struct Region {
    registration: Registration,
    key: u64,
    /// What a peer calls the first byte.
    base: u64,
    counter: OnceLock<Held<Counter>>,
    /// A network card's transfers, which go on between two accesses.
    leases: Mutex<Vec<Weak<dyn Lease>>>,
    /// Its segments of host memory that a card may keep registered.
    kept: Vec<Kept>,
    domain: Held<Domain>,
    users: Users,
}

holdable!(Region);

impl Region {
    /// The offset of a remote access, if it is within the region's bounds and rights.
    #[inline(always)]
    fn admit(&self, address: u64, len: usize, rights: u64) -> Result<usize> {
        let Registration { memory, rights: granted, .. } = &self.registration;
        let offset = offset_in(self.base, memory.len(), address, len);
        offset.filter(|_| granted & rights == rights).ok_or(Error::ACCES)
    }

    pub fn open(domain: &Arc<Domain>, registration: Registration) -> Result<Arc<Self>> {
        let regions = domain.regions();
        if registration.parent.as_ref().is_some_and(|parent| !parent.contains(&registration)) {
            log!(Warn, domain.provider(), Mr, "the region is not inside its base_mr");
            return Err(Error::INVAL);
        }
        let mut by_key = regions.change();
        by_key.try_reserve(1).or(Err(Error::NOMEM))?;
        let is_for_descriptor = regions.is_for_descriptor(&registration);
        let key = match &regions.keys {
            Some(keys) => keys.next(|key| !by_key.contains_key(&key)),
            None if is_for_descriptor && by_key.contains_key(&0) => FI_KEY_NOTAVAIL,
            None => registration.requested_key,
        };
        let start = registration.memory.start() as u64;
        let region = Arc::new(Self {
            base: if regions.has_virtual_addresses { start } else { 0 },
            kept: registration.list_for_cards(domain, is_for_descriptor),
            registration,
            key,
            counter: OnceLock::new(),
            leases: Mutex::default(),
            domain: Held::new(domain),
            users: Users::default(),
        });
        if key == FI_KEY_NOTAVAIL && is_for_descriptor {
            return Ok(region);
        }
        let gives_way = |holder: &Arc<Self>| regions.is_for_descriptor(&holder.registration);
        if region.is_remote() && by_key.get(&key).is_some_and(gives_way) {
            log!(Info, domain.provider(), Mr, "key 0 passes to a region with other rights");
            by_key.remove(&key);
        }
        if region.is_remote() && by_key.try_insert(key, Arc::clone(&region)).is_err() {
            log!(Info, domain.provider(), Mr, "another region has the key {key:#x}");
            return Err(Error::NOKEY);
        }
        // The directory may be waiting for a peer, which must not hold up every access.
        drop(by_key);
        region.entry().into_iter().for_each(|entry| regions.directory.insert(entry));
        Ok(region)
    }

    /// How peers find it, if it is one piece of host memory that they may reach.
    fn entry(&self) -> Option<Entry> {
        let Registration { memory, device: None, rights, .. } = &self.registration else {
            return None;
        };
        let [only] = memory.spans() else { return None };
        let (start, len) = (only.start as u64, only.len as u64);
        self.is_remote().then_some(Entry {
            key: self.key,
            base: self.base,
            start,
            len,
            rights: *rights,
        })
    }

    fn leave_directory(&self) {
        self.entry()
            .into_iter()
            .for_each(|entry| self.domain.regions().directory.remove(entry.key));
    }

    /// Returns once no peer is accessing the memory, nor ever will.
    pub fn close(&self) {
        self.kept.iter().for_each(Kept::close);
        if self.is_remote() {
            // While the key is still ours.
            self.leave_directory();
            let mut by_key = self.domain.regions().change();
            if by_key.get(&self.key).is_some_and(|holder| std::ptr::eq(&**holder, self)) {
                by_key.remove(&self.key);
            }
            drop(by_key);
            let leases = std::mem::take(&mut *self.leases.lock());
            leases.iter().filter_map(Weak::upgrade).for_each(|lease| lease.revoke());
            if let Some(device) = self.device() {
                device.close();
            }
        }
    }

    /// How peers' cards reach it, unless its accesses need the processor. Only during an access.
    pub fn window(&self, card: &dyn Protection) -> Option<Window> {
        let Registration { memory, rights, .. } = &self.registration;
        let [may_read, may_write] = [FI_REMOTE_READ, FI_REMOTE_WRITE].map(|it| rights & it != 0);
        let usage = match (may_read, may_write) {
            (true, true) => Usage::PeerReadsAndWrites,
            (true, false) => Usage::PeerReads,
            (false, _) => Usage::PeerWrites,
        };
        let only = self.kept.first().filter(|_| memory.spans().len() == 1)?;
        Some(Window { base: self.base, memory: only.window(card, usage)?, may_read, may_write })
    }

    /// Has closing revoke a lease. Only during an access.
    pub fn lend(&self, lease: &Arc<dyn Lease>) {
        let mut leases = self.leases.lock();
        leases.retain(|lease| lease.strong_count() > 0);
        leases.push(Arc::downgrade(lease));
    }

    #[inline(always)]
    pub fn device(&self) -> Option<&Registered> {
        self.registration.device.as_ref()
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn key(&self) -> u64 {
        self.key
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    /// The counter of remote writes and atomics to this region.
    #[inline]
    pub fn counter(&self) -> Option<Arc<Counter>> {
        self.counter.get().map(|counter| Arc::clone(counter.arc()))
    }

    pub fn bind(&self, counter: &Arc<Counter>) -> Result<()> {
        self.counter.set(Held::new(counter)).map_err(|_| {
            log!(Warn, self.domain.provider(), Mr, "the region already has a counter");
            Error::INVAL
        })?;
        self.leave_directory();
        // A card would not count.
        self.kept.iter().for_each(Kept::close);
        self.domain.be_driven_by(counter)
    }

    fn is_remote(&self) -> bool {
        self.registration.rights & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0
    }

    fn contains(&self, part: &Registration) -> bool {
        let (whole, part) = (&self.registration.memory, &part.memory);
        offset_in(whole.start() as u64, whole.len(), part.start() as u64, part.len()).is_some()
    }
}

/// Keys that a peer cannot guess from those it has seen: a count under a secretly keyed hash.
#[derive(Default)]
struct RandomKeys {
    secret: RandomState,
    count: AtomicU64,
}

impl RandomKeys {
    fn next(&self, is_free: impl Fn(u64) -> bool) -> u64 {
        loop {
            let key = self.secret.hash_one(self.count.fetch_add(1, Ordering::Relaxed));
            if key != FI_KEY_NOTAVAIL && is_free(key) {
                return key;
            }
        }
    }
}

/// The regions of a domain that peers may reach.
pub struct Regions {
    by_key: RwLock<HashMap<u64, Arc<Region>>>,
    /// The latest thread to begin an access, until any access ends.
    reader: AtomicUsize,
    has_virtual_addresses: bool,
    needs_descriptors: bool,
    /// `None` where the program chooses the keys.
    keys: Option<RandomKeys>,
    directory: Arc<Directory>,
    turns: Turns,
}

struct Reading<'a>(&'a AtomicUsize);

impl Drop for Reading<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

impl Regions {
    pub fn new(mr_mode: i32) -> Self {
        Self {
            by_key: RwLock::default(),
            reader: AtomicUsize::new(0),
            has_virtual_addresses: mr_mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC) != 0,
            needs_descriptors: mr_mode & FI_MR_HMEM != 0,
            keys: (mr_mode & (FI_MR_PROV_KEY | FI_MR_BASIC) != 0).then(RandomKeys::default),
            directory: Arc::default(),
            turns: Turns::default(),
        }
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    pub(super) fn turns(&self) -> &Turns {
        &self.turns
    }

    /// MPICH registers each GPU buffer like this, only for its descriptor, and closes none. Its
    /// other regions need key 0 too. So such a region has the key only while no other wants it.
    fn is_for_descriptor(&self, registration: &Registration) -> bool {
        self.needs_descriptors
            && registration.device.is_some()
            && self.keys.is_none()
            && registration.requested_key == 0
            && registration.rights == FI_REMOTE_READ | FI_REMOTE_WRITE
    }

    fn change(&self) -> RwLockWriteGuard<'_, HashMap<u64, Arc<Region>>> {
        if self.reader.load(Ordering::Relaxed) == thread::identity() {
            thread::refuse_reentry();
        }
        self.by_key.write()
    }

    #[inline(always)]
    fn begin_access(&self) -> Reading<'_> {
        self.reader.store(thread::identity(), Ordering::Relaxed);
        Reading(&self.reader)
    }

    /// Runs `use_it` on the memory that a peer names, which stays registered meanwhile. Calls may
    /// nest. Fails with `FI_ENOKEY` for an unknown key, and `FI_EACCES` for rights or bounds.
    /// Device memory is reached under the endpoint's `scope`, and settles when `visit` does.
    #[inline]
    pub fn access<R>(
        &self,
        key: u64,
        address: u64,
        len: usize,
        rights: u64,
        (scope, visit): (&Arc<Scope>, &Visit),
        use_it: impl FnOnce(&Region, BuffersMut) -> R,
    ) -> Result<R> {
        let (_reading, by_key) = (self.begin_access(), self.by_key.read_recursive());
        let region = by_key.get(&key).ok_or(Error::NOKEY)?;
        let mut memory = region.registration.memory.slice(region.admit(address, len, rights)?, len);
        if let Some(device) = region.device()
            && let Some(segments) = device.visit(memory.spans(), scope, visit)?
        {
            memory = memory.with_device(segments);
        }
        Ok(use_it(region, memory))
    }

    /// What a key gives access to, for the log.
    pub fn describe(&self, key: u64) -> String {
        let (_reading, by_key) = (self.begin_access(), self.by_key.read_recursive());
        let Some(region) = by_key.get(&key) else { return "no region has that key".into() };
        let (base, len) = (region.base, region.registration.memory.len());
        let end = base.wrapping_add(len as u64);
        let rights = name_rights(region.registration.rights);
        format!("the region runs from {base:#x} to {end:#x} ({len} bytes), and allows {rights}")
    }

    /// `access` for one piece of host memory with no counter. `None` for any other, and for every refusal.
    #[inline(always)]
    pub fn access_contiguous<R>(
        &self,
        key: u64,
        address: u64,
        len: usize,
        rights: u64,
        use_it: impl FnOnce(ContiguousMut<'_>) -> R,
    ) -> Option<R> {
        let (_reading, by_key) = (self.begin_access(), self.by_key.read_recursive());
        let region = by_key
            .get(&key)
            .filter(|region| region.device().is_none() && region.counter.get().is_none())?;
        Some(use_it(
            region.registration.memory.contiguous(region.admit(address, len, rights).ok()?, len)?,
        ))
    }
}

pub fn name_rights(rights: u64) -> &'static str {
    match (rights & FI_REMOTE_READ != 0, rights & FI_REMOTE_WRITE != 0) {
        (true, true) => "reading and writing",
        (true, false) => "reading",
        (false, true) => "writing",
        (false, false) => "no remote access",
    }
}
