//! Device memory as an RDMA device reaches it: for a peer's transfer, or to copy it for us.
#![deny(unsafe_code)]

use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::driver::{Driver, Mapping};
use super::failure::{Failure, Outcome};
use super::memory::DeviceMemory;
use super::policy::Setting;
use super::scope::Scope;
use crate::config::log::{Core, log};
use crate::mem::nic_copy::{self, GpuAccess};
use crate::mem::{Backing, Grant, Lasting, Protection, Registration, Usage};
use crate::sys::span::Span;

/// Memory that starts at `offset` in a descriptor.
#[derive(Clone)]
pub struct Dmabuf {
    pub fd: Arc<OwnedFd>,
    pub offset: usize,
}

pub enum NicAccess {
    Dmabuf(Dmabuf),
    /// By its address, which works if the kernel has a peer-memory module.
    PeerMemory,
    /// It has to be copied.
    Never,
}

/// The ways to register device memory that both its driver and an RDMA device have.
pub fn access(driver: &dyn Driver, card: Option<IpAddr>) -> GpuAccess {
    let caps = driver.caps();
    let provider = nic_copy::PROVIDER.get().filter(|_| caps.p2p);
    let card = provider.map(|provider| provider.gpu_access(card)).unwrap_or_default();
    GpuAccess {
        dmabuf: card.dmabuf && caps.dmabuf,
        peer_memory: card.peer_memory && caps.peer_memory,
    }
}

/// An RDMA device's registration, through which it copies.
struct Window {
    card: Option<IpAddr>,
    is_dmabuf: bool,
    mapping: Arc<dyn Mapping>,
}

/// What one range of device memory keeps for cards.
#[derive(Default)]
pub struct CardState {
    /// The program's own, or one made ahead of a ban. Others are not kept: a descriptor keeps its
    /// memory from being freed, and MPICH closes no region.
    pub dmabuf: OnceLock<Dmabuf>,
    windows: Mutex<Vec<Window>>,
    /// Each with whether it is by dmabuf.
    kept: Mutex<Vec<(Lasting, bool)>>,
    may_keep_more: AtomicBool,
}

impl DeviceMemory {
    fn may_reach_card(&self, scope: &Scope) -> bool {
        self.driver.caps().p2p
            && !self.allocation().is_some_and(|it| it.managed)
            && scope.permits(Setting::P2p)
            && scope.own_copies().is_none()
    }

    fn export(&self) -> Option<Dmabuf> {
        let export = || -> Outcome<_> {
            let of_device = || self.driver.context_of(None, self.place.device as i32);
            let context = self.allocation().map_or_else(of_device, |it| Ok(it.context))?;
            self.driver.dmabuf(context, self.range.clone())
        };
        let note = |why: &Failure| log!(Info, Core, Mr, "no dmabuf: {}", why.cause);
        let (fd, offset) = export().inspect_err(note).ok()?;
        Some(Dmabuf { fd: Arc::new(fd), offset })
    }

    /// Exports now what a transfer under a ban could not.
    pub(super) fn export_ahead(&self, domain: &Scope) {
        if self.for_cards.dmabuf.get().is_none()
            && self.may_reach_card(domain)
            && domain.permits(self.driver.vendor().dmabuf())
            && access(self.driver, None).dmabuf
            && let Some(dmabuf) = self.export()
        {
            _ = self.for_cards.dmabuf.set(dmabuf);
        }
    }

    /// How a network device may register this memory, under the settings now in force.
    pub(super) fn nic_access(&self, scope: &Scope) -> NicAccess {
        let (vendor, caps) = (self.driver.vendor(), self.driver.caps());
        if !self.may_reach_card(scope) {
            return NicAccess::Never;
        }
        let export = || scope.pass(vendor).filter(|_| caps.dmabuf).and_then(|_pass| self.export());
        if scope.permits(vendor.dmabuf())
            && let Some(dmabuf) = self.for_cards.dmabuf.get().cloned().or_else(export)
        {
            return NicAccess::Dmabuf(dmabuf);
        }
        if caps.peer_memory && self.stays_put() { NicAccess::PeerMemory } else { NicAccess::Never }
    }

    #[expect(unsafe_code, reason = "only this type knows what the range is")]
    fn grant(&self) -> Grant {
        let span = Span { start: self.range.start, len: self.range.len() };
        // SAFETY: the program has lent this device memory until its region and its transfers have
        // ended, and so its registrations.
        unsafe { Grant::new(span, Usage::PeerReadsAndWrites) }
    }

    pub(super) fn let_cards_keep(&self) {
        self.for_cards.may_keep_more.store(true, Relaxed);
    }

    /// Registers all of it on first need, if the settings now in force allow that.
    pub(super) fn kept(
        &self,
        scope: &Scope,
        card: &dyn Protection,
        part: Grant,
    ) -> Option<Box<dyn Registration>> {
        let CardState { kept, may_keep_more, .. } = &self.for_cards;
        let mut kept = self.may_reach_card(scope).then(|| kept.lock())?;
        let may_use_dmabuf = scope.permits(self.driver.vendor().dmabuf());
        let mut allowed = kept.iter().filter(|(_, is_dmabuf)| may_use_dmabuf || !is_dmabuf);
        let known = allowed.find_map(|(lasting, _)| lasting.part(card, part));
        if known.is_some() || !may_keep_more.load(Relaxed) {
            return known;
        }
        let keep = |backing: Backing<'_>| Lasting::new(card, self.grant(), part, backing).ok();
        let exported = match self.nic_access(scope) {
            NicAccess::Never => return None,
            NicAccess::Dmabuf(Dmabuf { fd, offset }) => keep(Backing::Dmabuf(fd.as_fd(), offset)),
            NicAccess::PeerMemory => None,
        };
        let is_dmabuf = exported.is_some();
        let made = exported.or_else(|| keep(Backing::PeerMemory));
        // The card may yet have room for one transfer's part.
        may_keep_more.store(made.is_some(), Relaxed);
        kept.push((made?, is_dmabuf));
        kept.last()?.0.part(card, part)
    }

    /// The way to have an RDMA device copy this memory, if the settings now in force leave one.
    pub(super) fn window(&self, scope: &Scope) -> Option<Arc<dyn Mapping>> {
        if !scope.permits(Setting::P2p) {
            return None;
        }
        let (card, may_use_dmabuf) = (scope.card(), scope.permits(self.driver.vendor().dmabuf()));
        let serves = |it: &&Window| it.card == card && (may_use_dmabuf || !it.is_dmabuf);
        if let Some(known) = self.for_cards.windows.lock().iter().find(serves) {
            return Some(known.mapping.clone());
        }
        let takes = Some(access(self.driver, card)).filter(|it| it.dmabuf || it.peer_memory)?;
        let open = |backing: Backing<'_>| {
            let note = |it: &Failure| log!(Info, Core, Mr, "no copy by RDMA: {}", it.cause);
            nic_copy::PROVIDER.get()?.map(card, self.grant(), backing).inspect_err(note).ok()
        };
        let exported = match self.nic_access(scope) {
            NicAccess::Never => return None,
            NicAccess::Dmabuf(Dmabuf { fd, offset }) if takes.dmabuf => {
                open(Backing::Dmabuf(fd.as_fd(), offset))
            }
            _ => None,
        };
        let is_dmabuf = exported.is_some();
        let mapping =
            exported.or_else(|| takes.peer_memory.then(|| open(Backing::PeerMemory))?)?;
        let mapping = Arc::<dyn Mapping>::from(mapping);
        self.for_cards.windows.lock().push(Window { card, is_dmabuf, mapping: mapping.clone() });
        Some(mapping)
    }
}
