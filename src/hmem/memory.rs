//! A registered range of device memory.
#![deny(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::driver::{Allocation, Driver, Mapping, Place};
use super::failure::{Failure, Outcome};
use super::policy::Setting;
use super::scope::{Pass, Scope};
use super::staging::Staging;
use crate::abi::{FI_HMEM_DEVICE_ONLY, FI_HMEM_HOST_ALLOC};
use crate::config::log::{Core, log};
use crate::error::Error;
use crate::mem::{Backing, Grant, Usage, nic_copy};
use crate::sys::span::Span;

/// What driver calls have found out and prepared.
pub(super) struct Prepared {
    pub allocation: Allocation,
    pub staging: &'static Staging,
}

pub struct DeviceMemory {
    pub(super) driver: &'static dyn Driver,
    pub(super) place: Place,
    pub(super) range: Range<usize>,
    /// Made at registration, or else with the reason why not.
    pub(super) mapping: Outcome<Box<dyn Mapping>>,
    /// An RDMA device's registrations, by dmabuf and as peer memory. Each is made when first needed.
    windows: [OnceLock<Box<dyn Mapping>>; 2],
    /// Empty if it was registered under a ban, and not used outside one since.
    prepared: OnceLock<Prepared>,
    is_ordered: AtomicBool,
    is_said_device_only: bool,
}

impl DeviceMemory {
    /// `None` if the processor can use the memory as it is.
    pub fn register(domain: &Scope, place: Place, len: usize, flags: u64) -> Outcome<Option<Self>> {
        let is_said_device_only = flags & FI_HMEM_DEVICE_ONLY != 0;
        let is_said_host = flags & FI_HMEM_HOST_ALLOC != 0;
        let driver = super::driver_of(place.iface)?;
        if is_said_host && is_said_device_only {
            let cause = "FI_HMEM_HOST_ALLOC and FI_HMEM_DEVICE_ONLY contradict each other";
            return Err(Failure::new(Error::BADFLAGS, cause));
        }
        if is_said_host || len == 0 {
            return Ok(None);
        }
        let end = place.address.checked_add(len);
        let end = end.ok_or_else(|| Failure::new(Error::INVAL, "the range wraps around"))?;
        let mut memory = Self {
            driver,
            place,
            range: place.address..end,
            mapping: Err(Failure::new(Error::OPNOTSUPP, "managed memory cannot be mapped")),
            windows: Default::default(),
            prepared: OnceLock::new(),
            is_ordered: AtomicBool::new(false),
            is_said_device_only,
        };
        if domain.own_copies().is_some() {
            return Ok(Some(memory));
        }

        let pass = domain.enter();
        if let Ok(pass) = &pass {
            let Some(allocation) = driver.inspect(pass, place.address)? else { return Ok(None) };
            let is_managed = allocation.managed;
            memory.adopt(pass, allocation)?;
            memory.order(domain, pass);
            if is_managed {
                return Ok(Some(memory));
            }
        }
        memory.mapping = match domain.permits(Setting::MappedCopy) {
            true => driver.map(memory.range.clone()),
            false => Err(domain.refusal("mapped copies", Setting::MappedCopy)),
        };
        match (pass, &memory.mapping) {
            (Err(banned), Err(unmapped)) if memory.window(domain).is_none() => {
                Err(banned.and(unmapped))
            }
            _ => Ok(Some(memory)),
        }
    }

    fn adopt(&self, pass: &Pass, allocation: Allocation) -> Outcome<&Prepared> {
        // Virtual-memory allocations may lie end to end, so only a plain one has a known end.
        if (allocation.shareable || allocation.managed) && self.range.end > allocation.range.end {
            let cause = "the range runs past the end of its allocation";
            return Err(Failure::new(Error::INVAL, cause));
        }
        let staging = Staging::of(self.driver, pass, allocation.context)?;
        Ok(self.prepared.get_or_init(|| Prepared { allocation, staging }))
    }

    /// What the driver says of the memory now.
    pub(super) fn inspect(&self, pass: &Pass) -> Outcome<Allocation> {
        let allocation = self.driver.inspect(pass, self.range.start)?;
        allocation.ok_or_else(|| Failure::new(Error::INVAL, "the memory is not on a device"))
    }

    pub(super) fn prepared(&self, scope: &Scope) -> Outcome<&Prepared> {
        if let Some(prepared) = self.prepared.get() {
            return Ok(prepared);
        }
        let pass = scope.enter()?;
        self.adopt(&pass, self.inspect(&pass)?)
    }

    fn wants_order(&self, scope: &Scope) -> bool {
        !self.is_ordered.load(Ordering::Acquire) && scope.get(Setting::SyncMemops) != 0
    }

    fn order(&self, scope: &Scope, pass: &Pass) {
        let Some(prepared) = self.prepared.get().filter(|_| self.wants_order(scope)) else {
            return;
        };
        if let Err(Failure { cause, .. }) = self.driver.order_copies(pass, &prepared.allocation) {
            let address = self.range.start;
            log!(Warn, Core, Mr, "the program must order its own copies of {address:#x}: {cause}");
        }
        self.is_ordered.store(true, Ordering::Release);
    }

    /// Sets `SYNC_MEMOPS` for an endpoint that wants it, if registration did not.
    pub(super) fn order_for(&self, scope: &Scope) {
        if self.wants_order(scope)
            && let Some(pass) = scope.pass()
            && self.prepared(scope).is_ok()
        {
            self.order(scope, &pass);
        }
    }

    /// How a network device may register this memory, under the settings now in force.
    pub fn nic_access(&self, scope: &Scope) -> NicAccess {
        let (caps, prepared) = (self.driver.caps(), self.prepared.get());
        let is_managed = prepared.is_some_and(|it| it.allocation.managed);
        if !caps.p2p || is_managed || !scope.permits(Setting::P2p) || scope.own_copies().is_some() {
            return NicAccess::Never;
        }
        if caps.dmabuf && scope.permits(Setting::Dmabuf) {
            let of_device = || self.driver.context_of(None, self.place.device as i32);
            let context = prepared.map_or_else(of_device, |it| Ok(it.allocation.context));
            match context.and_then(|context| self.driver.dmabuf(context, self.range.clone())) {
                Ok((fd, offset)) => return NicAccess::Dmabuf { fd, offset },
                Err(failure) => log!(Info, Core, Mr, "no dmabuf: {}", failure.cause),
            }
        }
        // Without a pointer query or an export, only the program's word or a mapping shows that it
        // is not managed.
        let stays_put = prepared.is_some() || self.is_said_device_only || self.mapping.is_ok();
        if stays_put { NicAccess::PeerMemory } else { NicAccess::Never }
    }

    /// The way to have an RDMA device copy this memory, if the settings now in force leave one.
    pub(super) fn window(&self, scope: &Scope) -> Option<&dyn Mapping> {
        let [by_dmabuf, by_address] = &self.windows;
        if !scope.permits(Setting::P2p) {
            return None;
        }
        let known = by_dmabuf.get().filter(|_| scope.permits(Setting::Dmabuf)).or(by_address.get());
        let window = known.or_else(|| {
            let card = Some(super::card_access()).filter(|it| it.dmabuf || it.peer_memory)?;
            let span = Span { start: self.range.start, len: self.range.len() };
            #[expect(unsafe_code, reason = "only this type knows what the range is")]
            // SAFETY: the program has registered this device memory, and the window ends with `self`.
            let memory = unsafe { Grant::new(span, Usage::PeerReadsAndWrites) };
            let open = |backing: Backing<'_>| {
                let note = |it: &Failure| log!(Info, Core, Mr, "no copy by RDMA: {}", it.cause);
                nic_copy::PROVIDER.get()?.map(memory, backing).inspect_err(note).ok()
            };
            let exported = match self.nic_access(scope) {
                NicAccess::Never => return None,
                NicAccess::Dmabuf { fd, offset } if card.dmabuf => {
                    open(Backing::Dmabuf(fd.as_fd(), offset))
                }
                _ => None,
            };
            let (place, window) = match exported {
                Some(window) => (by_dmabuf, window),
                None => (by_address, card.peer_memory.then(|| open(Backing::PeerMemory))??),
            };
            Some(place.get_or_init(|| window))
        });
        window.map(Box::as_ref)
    }
}

pub enum NicAccess {
    /// The memory starts at `offset` in the descriptor.
    Dmabuf { fd: OwnedFd, offset: usize },
    /// By its address, which works if the kernel has a peer-memory module.
    PeerMemory,
    /// It has to be copied.
    Never,
}
