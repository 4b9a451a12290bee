//! A range of device memory: one that is registered, or one that a bare pointer leads to.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::card::{CardState, Dmabuf};
use super::driver::{Allocation, Driver, Found, Mapping, Place};
use super::failure::{Failure, Outcome};
use super::mappings::{self, PART};
use super::policy::Setting;
use super::registry::Listing;
use super::scope::{Pass, Scope};
use super::staging::Staging;
use super::vendor::Vendor;
use crate::abi::{FI_HMEM_DEVICE_ONLY, FI_HMEM_HOST_ALLOC};
use crate::config::audit::warn_once;
use crate::error::Error;
use crate::sys::{host_memory, memory};

/// What driver calls have found out and prepared.
pub(super) struct Prepared {
    pub allocation: Allocation,
    pub staging: &'static Staging,
}

pub struct DeviceMemory {
    pub(super) driver: &'static dyn Driver,
    pub(super) place: Place,
    pub(super) range: Range<usize>,
    /// Only for memory registered under a ban, whose allocation the cache of mappings cannot know.
    whole_mapping: Option<Outcome<Arc<dyn Mapping>>>,
    pub(super) for_cards: CardState,
    /// Empty if it was registered under a ban, and not used outside one since.
    prepared: OnceLock<Prepared>,
    /// Empty behind a bare pointer.
    listing: OnceLock<Listing>,
    is_ordered: AtomicBool,
    is_said_device_only: bool,
}

fn unmappable(what: &str) -> Failure {
    Failure::new(Error::OPNOTSUPP, format!("{what} cannot be mapped"))
}

impl DeviceMemory {
    fn new(driver: &'static dyn Driver, device: u64, range: Range<usize>) -> Self {
        Self {
            driver,
            place: Place { iface: driver.vendor().iface(), device, address: range.start },
            range,
            whole_mapping: None,
            for_cards: CardState::default(),
            prepared: OnceLock::new(),
            listing: OnceLock::new(),
            is_ordered: AtomicBool::new(false),
            is_said_device_only: false,
        }
    }

    /// `None` if the processor can use the memory as it is.
    pub fn register(
        domain: &Scope,
        place: Place,
        len: usize,
        (flags, dmabuf): (u64, Option<Dmabuf>),
    ) -> Outcome<Option<Arc<Self>>> {
        let is_said_device_only = flags & FI_HMEM_DEVICE_ONLY != 0;
        let is_said_host = flags & FI_HMEM_HOST_ALLOC != 0;
        let vendor = super::check_interface(place.iface)?;
        let driver = super::driver_of(vendor).map_err(Failure::clone)?;
        if is_said_host && is_said_device_only {
            let cause = "FI_HMEM_HOST_ALLOC and FI_HMEM_DEVICE_ONLY contradict each other";
            return Err(Failure::new(Error::BADFLAGS, cause));
        }
        if is_said_host || len == 0 {
            return Ok(None);
        }
        let end = place.address.checked_add(len);
        let end = end.ok_or_else(|| Failure::new(Error::INVAL, "the range wraps around"))?;
        let mut memory = Self::new(driver, place.device, place.address..end);
        memory.is_said_device_only = is_said_device_only;
        dmabuf.into_iter().for_each(|dmabuf| _ = memory.for_cards.dmabuf.set(dmabuf));

        match domain.enter(vendor) {
            _ if domain.own_copies().is_some() => {}
            Ok(pass) => {
                let Some(allocation) = memory.look_up(&pass)? else { return Ok(None) };
                memory.check_end(&pass, &allocation)?;
                memory.adopt(&pass, allocation)?;
                memory.order(domain, &pass);
            }
            Err(banned) => {
                let map = || driver.map(memory.range.clone()).map(Arc::from);
                let mapping = memory.check_mapping(domain).and_then(|()| map());
                memory.whole_mapping = Some(mapping.clone());
                memory.export_ahead(domain);
                if let Err(unmapped) = mapping
                    && memory.window(domain).is_none()
                {
                    return Err(banned.and(&unmapped));
                }
            }
        }
        let (memory, registry) = (Arc::new(memory), domain.registry());
        _ = memory.listing.set(registry.add(&memory));
        if registry.has_met_ban() || !domain.permits(vendor.api()) {
            memory.export_ahead(domain);
        }
        Ok(Some(memory))
    }

    /// The device memory behind a pointer that nothing describes, or `None` for the host's.
    pub fn find(scope: &Scope, range: Range<usize>) -> Outcome<Option<Arc<Self>>> {
        if range.is_empty() || host_memory::is_heap_or_stack(range.start) {
            return Ok(None);
        }
        let mut could_not_ask = false;
        for driver in super::drivers() {
            let Some(pass) = scope.pass(driver.vendor()) else {
                could_not_ask = true;
                continue;
            };
            // A driver that has shut down, or is a forked child's, has no memory to tell of.
            if let Ok(Found::Device(allocation)) = driver.inspect(&pass, range.start) {
                let memory = Self::new(driver, allocation.device as u64, range);
                memory.adopt(&pass, allocation)?;
                return Ok(Some(Arc::new(memory)));
            }
        }
        match could_not_ask.then(|| scope.registry().find(&range)).flatten() {
            Some(memory) if memory.range.end < range.end => {
                Err(Failure::new(Error::INVAL, "the buffer runs past the end of its region"))
            }
            found => Ok(found),
        }
    }

    fn look_up(&self, pass: &Pass) -> Outcome<Option<Allocation>> {
        let (address, vendor) = (self.range.start, self.driver.vendor());
        match self.driver.inspect(pass, address)? {
            Found::Device(allocation) => Ok(Some(allocation)),
            Found::Pinned => Ok(None),
            // HSA may not know HIP's managed memory, which the processor can use.
            Found::Nothing if vendor == Vendor::Rocr && memory::is_readable(address) => Ok(None),
            Found::Nothing => {
                let name = vendor.name();
                Err(Failure::new(Error::INVAL, format!("{address:#x} is not {name} memory")))
            }
        }
    }

    /// NCCL's plugin rounds a buffer out to whole pages, which small allocations share.
    fn ends_with_device_page(&self, pass: &Pass) -> bool {
        let page = rustix::param::page_size();
        let last = self.range.end.saturating_sub(page).max(self.range.start);
        self.range.end.is_multiple_of(page)
            && matches!(self.driver.inspect(pass, last), Ok(Found::Device(_)))
    }

    fn check_end(&self, pass: &Pass, allocation: &Allocation) -> Outcome<()> {
        // Virtual-memory allocations may lie end to end, so only a plain one has a known end.
        if (allocation.shareable || allocation.managed)
            && self.range.end > allocation.range.end
            && !self.ends_with_device_page(pass)
        {
            let cause = "the range runs past the end of its allocation";
            return Err(Failure::new(Error::INVAL, cause));
        }
        Ok(())
    }

    fn adopt(&self, pass: &Pass, allocation: Allocation) -> Outcome<&Prepared> {
        let staging = Staging::of(self.driver, pass, allocation.context)?;
        self.is_ordered.fetch_or(allocation.is_ordered, Ordering::Release);
        Ok(self.prepared.get_or_init(|| Prepared { allocation, staging }))
    }

    /// What the driver says of the memory now.
    pub(super) fn inspect(&self, pass: &Pass) -> Outcome<Allocation> {
        let allocation = self.look_up(pass)?;
        allocation.ok_or_else(|| Failure::new(Error::INVAL, "the memory is not on a device"))
    }

    /// What it said when it was first asked.
    pub(super) fn allocation(&self) -> Option<&Allocation> {
        self.prepared.get().map(|prepared| &prepared.allocation)
    }

    pub(super) fn prepared(&self, scope: &Scope) -> Outcome<&Prepared> {
        if let Some(prepared) = self.prepared.get() {
            return Ok(prepared);
        }
        let pass = scope.enter(self.driver.vendor())?;
        let allocation = self.inspect(&pass)?;
        self.check_end(&pass, &allocation)?;
        self.adopt(&pass, allocation)
    }

    /// Without a pointer query, only the program's word or a mapping shows that it is not managed.
    pub(super) fn stays_put(&self) -> bool {
        let is_shown = self.is_said_device_only || matches!(self.whole_mapping, Some(Ok(_)));
        self.allocation().map_or(is_shown, |allocation| !allocation.managed)
    }

    fn wants_order(&self, scope: &Scope) -> bool {
        !self.is_ordered.load(Ordering::Acquire) && scope.get(Setting::SyncMemops) != 0
    }

    fn order(&self, scope: &Scope, pass: &Pass) {
        let Some(allocation) = self.allocation().filter(|_| self.wants_order(scope)) else {
            return;
        };
        if let Err(Failure { cause, .. }) = self.driver.order_copies(pass, allocation) {
            warn_once(vec![format!("the program must order its own device copies: {cause}")]);
        }
        self.is_ordered.store(true, Ordering::Release);
    }

    /// Sets `SYNC_MEMOPS` for an endpoint that wants it, if registration did not.
    pub(super) fn order_for(&self, scope: &Scope) {
        if self.wants_order(scope)
            && let Some(pass) = scope.pass(self.driver.vendor())
            && self.prepared(scope).is_ok()
        {
            self.order(scope, &pass);
        }
    }

    fn check_mapping(&self, scope: &Scope) -> Outcome<()> {
        match self.driver.caps().mapped_copy && !scope.permits(Setting::MappedCopy) {
            true => Err(scope.refusal("mapped copies", Setting::MappedCopy)),
            false => Ok(()),
        }
    }

    /// The processor's way to the memory at an address, and where that way ends. Unless it
    /// `is_needed`, it is given only within the budget.
    pub(super) fn mapping(
        &self,
        scope: &Scope,
        address: usize,
        is_needed: bool,
    ) -> Outcome<(Arc<dyn Mapping>, usize)> {
        self.check_mapping(scope)?;
        let allocation = match (&self.whole_mapping, self.allocation()) {
            (Some(Ok(mapping)), _) => return Ok((mapping.clone(), self.range.end)),
            (_, Some(allocation)) => allocation,
            (Some(Err(unmapped)), None) => return Err(unmapped.clone()),
            (None, None) => return Err(unmappable("memory of an unknown kind")),
        };
        let bounds = match allocation {
            Allocation { managed: true, .. } => return Err(unmappable("managed memory")),
            Allocation { shareable: true, range, .. } if range.contains(&address) => range,
            // Other pages may be put at its addresses with no change that we could see.
            _ if self.listing.get().is_none() => return Err(unmappable("unregistered memory")),
            _ => &self.range,
        };
        let start = address - address % PART;
        let part = start.max(bounds.start)..start.saturating_add(PART).min(bounds.end);
        if !part.contains(&address) {
            return Err(unmappable("memory past its allocation"));
        }
        let mapping = mappings::get(self.driver, allocation.id, part.clone(), is_needed);
        Ok((mapping.ok_or_else(|| unmappable("so much memory"))??, part.end))
    }
}

impl Drop for DeviceMemory {
    /// A program closes a region before it frees the memory, which a mapping could keep.
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation().filter(|_| self.listing.get().is_some()) {
            mappings::forget(|id, part| {
                id == allocation.id && mappings::overlap(part, &self.range)
            });
        }
    }
}
