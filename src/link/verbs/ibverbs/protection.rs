//! Protection domains, and registering memory in them.

use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use ibverbs_sys::*;
use parking_lot::Mutex;

use super::{Device, DmabufFunctions, Functions, OptionalFlagFunctions, Owned, fork_safety};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::mem::monitor::OpenCard;
use crate::mem::{Backing, Grant, Protection, Registration, Serial, Sge, Usage, cache};
use crate::sys::fork::{self, PerProcess};
use crate::sys::span::Span;
use crate::sys::{cancel, random};

const LOCAL_WRITE: ibv_access_flags = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
const LARGEST_PAGE: u64 = 1 << 30;

/// The fields are in the order in which they must be destroyed.
pub struct ProtectionDomain {
    raw: Owned<ibv_pd>,
    device: Arc<Device>,
    calls: &'static Functions,
    id: Serial,
    domain: Serial,
    /// Cards use a key again, so each window gets addresses that no other memory has ever had.
    next_window: AtomicU64,
    /// How to register with relaxed ordering, if that is wanted.
    relaxed: Option<&'static OptionalFlagFunctions>,
    cache_limits: cache::Limits,
    hides_from_children: bool,
    _open: OpenCard,
}

fn access_for(usage: Usage) -> ibv_access_flags {
    let peer_reads = ibv_access_flags::IBV_ACCESS_REMOTE_READ;
    let peer_writes = LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
    match usage {
        Usage::WeRead => ibv_access_flags(0),
        Usage::WeWrite => LOCAL_WRITE,
        Usage::PeerReads => peer_reads,
        Usage::PeerWrites => peer_writes,
        Usage::PeerReadsAndWrites => peer_reads | peer_writes,
    }
}

impl ProtectionDomain {
    /// It lasts for as long as an endpoint or a registration has it.
    pub(super) fn of(
        domain: Serial,
        device: &Arc<Device>,
        calls: &'static Functions,
    ) -> Result<Arc<Self>> {
        static OPEN: PerProcess<Mutex<Vec<Weak<ProtectionDomain>>>> = PerProcess::new();
        let mut open = OPEN.get().lock();
        open.retain(|known| known.strong_count() > 0);
        let is_it = |it: &Arc<Self>| it.domain == domain && Arc::ptr_eq(&it.device, device);
        if let Some(known) = open.iter().filter_map(Weak::upgrade).find(is_it) {
            return Ok(known);
        }
        // SAFETY: the device is open, and the new value will hold it.
        let raw = Owned::new(unsafe { (calls.ibv_alloc_pd)(device.raw()) }, calls.ibv_dealloc_pd)?;
        let relaxed = settings::VERBS_RELAXED_ORDERING.get().then(OptionalFlagFunctions::get);
        let (device, id, relaxed) =
            (device.clone(), Serial::default(), relaxed.and_then(Result::ok));
        // Above the process's own addresses, and not to be guessed.
        let first = 1 << 62 | (u64::from_ne_bytes(random::bytes()?) >> 3 & !(LARGEST_PAGE - 1));
        let (next_window, cache_limits) = (first.into(), cache::Limits::from_settings());
        let hides_from_children = fork_safety::is_on(&raw, calls);
        let made = Arc::new(Self {
            raw,
            device,
            calls,
            id,
            domain,
            next_window,
            relaxed,
            cache_limits,
            hides_from_children,
            _open: OpenCard::new(),
        });
        open.push(Arc::downgrade(&made));
        Ok(made)
    }

    pub fn raw(&self) -> *mut ibv_pd {
        self.raw.raw()
    }

    /// One for an endpoint holds its `count`. One with none is kept, and our card may write to it.
    pub fn register(
        self: &Arc<Self>,
        memory: Grant,
        backing: Backing<'_>,
        count: Option<Arc<()>>,
    ) -> Result<Box<dyn Registration>> {
        cache::make_room(|| self.try_to_register(memory, backing, count.clone()))
    }

    fn try_to_register(
        self: &Arc<Self>,
        memory: Grant,
        backing: Backing<'_>,
        count: Option<Arc<()>>,
    ) -> Result<Box<dyn Registration>> {
        // Before Linux 6.2, a registration only to read gets even pages that the process cannot
        // reach. With no peer-memory module those would be blank ones, in place of the GPU's.
        let writes = count.is_none() || matches!(backing, Backing::PeerMemory);
        let access = access_for(memory.usage()).0 | if writes { LOCAL_WRITE.0 } else { 0 };
        let (domain, Span { start, len }) = (self.raw(), memory.span());
        let (pages, address) = (ptr::with_exposed_provenance_mut(start), start as u64);
        // SAFETY: the grant allows this access, and the kernel checks the range.
        let region = unsafe {
            match (backing, self.relaxed) {
                // A completion still covers all the bytes, and what must follow a transfer waits for that.
                (Backing::Host, Some(calls)) => {
                    let access: c_uint = access | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
                    (calls.ibv_reg_mr_iova2)(domain, pages, len, address, access)
                }
                (Backing::Host | Backing::PeerMemory, _) => {
                    (self.calls.ibv_reg_mr)(domain, pages, len, access as c_int)
                }
                (Backing::Dmabuf(fd, offset), _) => {
                    let calls = DmabufFunctions::get().or(Err(Error::OPNOTSUPP))?;
                    let (fd, access) = (fd.as_raw_fd(), access as c_int);
                    (calls.ibv_reg_dmabuf_mr)(domain, offset as u64, len, address, fd, access)
                }
            }
        };
        self.adopt(region, address, len, count)
    }

    fn adopt(
        self: &Arc<Self>,
        region: *mut ibv_mr,
        address: u64,
        len: usize,
        count: Option<Arc<()>>,
    ) -> Result<Box<dyn Registration>> {
        let region = Owned::new(region, self.calls.ibv_dereg_mr)?;
        // SAFETY: the region is alive.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.raw() };
        Ok(Box::new(Region {
            objects: ManuallyDrop::new((region, self.clone())),
            local: Sge { address, len, key: lkey },
            remote_key: rkey,
            made_in: fork::generation(),
            _count: count,
        }))
    }
}

impl Protection for Arc<ProtectionDomain> {
    fn id(&self) -> Serial {
        self.id
    }

    fn domain(&self) -> Serial {
        self.domain
    }

    fn cache_limits(&self) -> cache::Limits {
        // Each registration holds the domain.
        self.cache_limits.beside(Arc::strong_count(self))
    }

    fn hides_from_children(&self) -> bool {
        self.hides_from_children
    }

    fn keep(&self, memory: Grant, backing: Backing<'_>) -> Result<Box<dyn Registration>> {
        self.register(memory, backing, None)
    }

    fn open_window(&self, memory: Grant) -> Result<Box<dyn Registration>> {
        let calls = OptionalFlagFunctions::get().or(Err(Error::OPNOTSUPP))?;
        let Span { start, len } = memory.span();
        // It keeps its place in a page of any size.
        let stride = (start as u64 % LARGEST_PAGE + len as u64).next_multiple_of(LARGEST_PAGE);
        let address = self.next_window.fetch_add(stride, Relaxed) + start as u64 % LARGEST_PAGE;
        // Not relaxed: one write must not overtake another.
        let access = access_for(memory.usage()) | LOCAL_WRITE;
        let pages = ptr::with_exposed_provenance_mut(start);
        cache::make_room(|| {
            // SAFETY: the grant allows this access, and the kernel checks the range.
            let region =
                unsafe { (calls.ibv_reg_mr_iova2)(self.raw(), pages, len, address, access.0) };
            self.adopt(region, address, len, None)
        })
    }
}

struct Region {
    objects: ManuallyDrop<(Owned<ibv_mr>, Arc<ProtectionDomain>)>,
    local: Sge,
    remote_key: u32,
    made_in: u32,
    _count: Option<Arc<()>>,
}

impl Registration for Region {
    fn local(&self) -> Sge {
        self.local
    }

    fn remote(&self) -> Sge {
        Sge { key: self.remote_key, ..self.local }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // A forked child shares the open device, and would end its parent's registration.
        if self.made_in == fork::generation() {
            let _shield = cancel::shield();
            // SAFETY: nothing uses them after this.
            unsafe { ManuallyDrop::drop(&mut self.objects) };
        }
    }
}
