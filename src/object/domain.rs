//! A domain: the settings, memory regions and progress thread that its objects share.
#![forbid(unsafe_code)]

use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use super::counter::Counter;
use super::event_queue::EventQueue;
use super::fabric::Fabric;
use super::held::{Held, Users, holdable};
use super::lockless::Lockless;
use super::progress::Progress;
use super::progress_thread::ProgressThread;
use super::region::Regions;
use super::roaming_counters::RoamingCounters;
use super::roster::Roster;
use super::trigger::Triggers;
use super::wait::{Wait, WaitKind};
use crate::abi::{
    FI_ADDR_STR, FI_COLLECTIVE, FI_HMEM, FI_MR_ALLOCATED, FI_MR_BASIC, FI_XPU_TRIGGER,
};
use crate::address::{Address, AddressBytes};
use crate::config::audit::warn_once;
use crate::config::log::log;
use crate::config::settings::VERBS_KEEP_REGIONS;
use crate::error::{Error, Result};
use crate::hmem::{self, Scope};
use crate::link::fallback;
use crate::mem::Serial;
use crate::mem::kept::Keeping;
use crate::provider::Provider;
use crate::sys::interfaces::Interface;
use crate::sys::lock::{OneAtATime, Sharing};
use crate::sys::{barrier, clock, nic};

/// What a domain keeps of the `fi_info` that opened it.
#[derive(Default)]
pub struct DomainSettings {
    pub name: String,
    pub caps: u64,
    pub addr_format: u32,
    pub source: Option<Address>,
    /// See `link::fallback`.
    pub fallback: Option<Ipv4Addr>,
    /// See `LinkChoice::rails`.
    pub rails: Vec<Interface>,
    pub dscp: Option<u8>,
    /// It covers control calls as well as data calls.
    pub promise: Option<OneAtATime>,
    pub has_automatic_progress: bool,
    pub mr_mode: i32,
    pub auth_key: Vec<u8>,
}

struct BoundQueue {
    queue: Held<EventQueue>,
    reports_registrations: bool,
}

pub struct Domain {
    fabric: Held<Fabric>,
    settings: DomainSettings,
    regions: Regions,
    id: Serial,
    keeping: Keeping,
    roaming_counters: Mutex<RoamingCounters>,
    /// Needless beside a thread, which serves every endpoint.
    roster: Option<Arc<Roster>>,
    scope: Arc<Scope>,
    thread: Option<ProgressThread>,
    /// Present for as long as the program's promise makes locks needless.
    lockless: Mutex<Option<Vec<Weak<dyn Lockless>>>>,
    events: OnceLock<BoundQueue>,
    triggers: Triggers,
    users: Users,
}

holdable!(Domain);

fn keeping(provider: Provider, mr_mode: i32) -> Keeping {
    let may_have_card = cfg!(feature = "verbs")
        && matches!(provider, Provider::Hybrid | Provider::Verbs)
        && nic::has_rdma_device();
    let choices = [Keeping::Never, Keeping::Watched, Keeping::Always];
    match choices[if may_have_card { VERBS_KEEP_REGIONS.get() } else { 0 }] {
        Keeping::Watched if mr_mode & (FI_MR_ALLOCATED | FI_MR_BASIC) != 0 => Keeping::Promised,
        chosen => chosen,
    }
}

impl Domain {
    pub fn new(fabric: &Arc<Fabric>, settings: DomainSettings) -> Self {
        let scope = Scope::of_domain();
        if settings.caps & FI_HMEM != 0 {
            hmem::prepare(&scope);
        }
        Self {
            fabric: Held::new(fabric),
            regions: Regions::new(settings.mr_mode),
            id: Serial::default(),
            keeping: keeping(fabric.provider(), settings.mr_mode),
            roaming_counters: Mutex::default(),
            roster: (!settings.has_automatic_progress).then(Arc::default),
            thread: settings.has_automatic_progress.then(ProgressThread::new),
            lockless: Mutex::new(settings.promise.map(|_| Default::default())),
            scope,
            settings,
            events: OnceLock::new(),
            triggers: Triggers::default(),
            users: Users::default(),
        }
    }

    pub fn provider(&self) -> Provider {
        self.fabric.provider()
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn api_version(&self) -> u32 {
        self.fabric.api_version()
    }

    /// How the locks of this domain's objects are used.
    pub fn sharing(&self) -> Sharing {
        match *self.lockless.lock() {
            _ if self.thread.is_some() => Sharing::Shared,
            // The watcher thread starts transfers.
            _ if self.caps() & FI_XPU_TRIGGER != 0 => Sharing::Shared,
            // Event queues drive joins, and belong to the fabric: any thread may read one.
            _ if self.caps() & FI_COLLECTIVE != 0 => Sharing::Biased,
            Some(_) => self.settings.promise.map_or(Sharing::Biased, Sharing::Serial),
            None => Sharing::Biased,
        }
    }

    /// For a new queue or counter.
    pub fn new_wait(&self, kind: WaitKind) -> Wait {
        Wait::new(kind, self.sharing(), self.roster.clone())
    }

    /// For every new object whose locks follow `sharing`.
    pub fn enrol<T: Lockless + 'static>(&self, object: Arc<T>) -> Arc<T> {
        if let Some(objects) = &mut *self.lockless.lock() {
            if objects.len() == objects.capacity() {
                objects.retain(|known| known.strong_count() > 0);
            }
            objects.push(Arc::<T>::downgrade(&object));
        }
        object
    }

    /// From now on a thread that made no promise may reach any of the domain's objects.
    pub fn start_locking(&self) {
        if let Some(objects) = self.lockless.lock().take() {
            objects.iter().filter_map(Weak::upgrade).for_each(|object| object.start_locking());
        }
    }

    /// Its GPU settings.
    pub fn scope(&self) -> &Arc<Scope> {
        &self.scope
    }

    #[inline(always)]
    pub fn triggers(&self) -> &Triggers {
        &self.triggers
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    pub fn id(&self) -> Serial {
        self.id
    }

    pub fn keeping(&self) -> Keeping {
        self.keeping
    }

    pub fn auth_key(&self) -> &[u8] {
        &self.settings.auth_key
    }

    pub fn source(&self) -> Option<&Address> {
        self.settings.source.as_ref()
    }

    pub fn fallback(&self) -> Option<Ipv4Addr> {
        self.settings.fallback
    }

    pub fn rails(&self) -> &[Interface] {
        &self.settings.rails
    }

    pub fn dscp(&self) -> Option<u8> {
        self.settings.dscp
    }

    pub fn addr_format(&self) -> u32 {
        self.settings.addr_format
    }

    pub fn caps(&self) -> u64 {
        self.settings.caps
    }

    /// An address in this domain's format, which may be text even for an IP address.
    pub fn address_bytes(&self, address: &Address) -> AddressBytes {
        if self.addr_format() == FI_ADDR_STR {
            return address.to_string().bytes().chain([0]).collect();
        }
        let mut bytes = address.to_bytes();
        if let Some((spare, _)) = address.ip().and_then(fallback::of) {
            fallback::write(&mut bytes, spare);
        }
        bytes
    }

    /// Has a counter drive the domain's endpoints for as long as it is open.
    pub fn be_driven_by(&self, counter: &Arc<Counter>) -> Result<()> {
        self.roaming_counters.lock().add_counter(counter)
    }

    /// Has those counters drive `source`, and the thread of automatic progress or else any idle
    /// queue. See `Wait::attach`.
    pub fn attach(&self, source: Arc<dyn Progress>) -> Result<()> {
        if let Some(thread) = &self.thread {
            thread.attach(Arc::clone(&source)).inspect_err(|error| {
                log!(Warn, self.provider(), Domain, "cannot start automatic progress: {error}");
            })?;
        }
        self.roaming_counters.lock().add_endpoint(&source)?;
        self.roster.iter().for_each(|roster| roster.add(&source));
        Ok(())
    }

    /// Drives the endpoints that nobody does, at most once for each tick. No lock may be held.
    pub fn sweep(&self) {
        self.roster.iter().for_each(|roster| roster.sweep(clock::coarse()));
    }

    pub fn detach(&self, source: &Arc<dyn Progress>) {
        self.roaming_counters.lock().remove_endpoint(source);
        self.roster.iter().for_each(|roster| roster.remove(source));
        if let Some(thread) = &self.thread {
            thread.detach(source);
        }
    }

    pub fn bind(&self, queue: &Arc<EventQueue>, reports_registrations: bool) -> Result<()> {
        let bound = BoundQueue { queue: Held::new(queue), reports_registrations };
        self.events.set(bound).map_err(|_| {
            log!(Warn, self.provider(), Domain, "the domain already has an event queue");
            Error::INVAL
        })
    }

    /// Where an endpoint without an event queue of its own reports.
    pub fn event_queue(&self) -> Option<&Arc<EventQueue>> {
        self.events.get().map(|bound| bound.queue.arc())
    }

    /// The queue that hears of each registration, for programs that bound it with `FI_REG_MR`.
    pub fn registration_queue(&self) -> Option<&EventQueue> {
        self.events.get().filter(|bound| bound.reports_registrations).map(|bound| &*bound.queue)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // The lock that found it out was in no position to log.
        if barrier::was_withdrawn() {
            let effect = "a thread waited 50 ms for each lock that another had been using alone";
            warn_once(vec![format!("the kernel began to refuse membarrier, so {effect}")]);
        }
    }
}
