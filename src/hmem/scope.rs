//! The settings of the process, a domain or an endpoint, and the gate that driver calls pass.
#![forbid(unsafe_code)]

use std::iter::successors;
use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::driver::OwnCopies;
use super::failure::{Failure, Outcome};
use super::policy::{self, Level, Means, Setting};
use super::registry::Registry;
use super::vendor::Vendor;
use super::{card, process};
use crate::abi::FI_HMEM_P2P_REQUIRED;
use crate::config::log::{Core, log};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::sys::fork::PerProcess;

/// How long the setter of a ban waits for calls under way.
const PATIENCE: Duration = Duration::from_millis(500);
const UNSET: i32 = -1;

pub struct Scope {
    level: Level,
    /// An endpoint's domain. Above a domain is `PROCESS`.
    domain: Option<Arc<Scope>>,
    own: [AtomicI32; Setting::ALL.len()],
    calls_under_way: [AtomicUsize; Vendor::ALL.len()],
    /// An endpoint's own ban has been accepted on the word that its card writes in order.
    keeps_order: [AtomicBool; Vendor::ALL.len()],
    /// The address of an endpoint's RDMA device.
    card: Mutex<Option<IpAddr>>,
    has_lent_to_card: AtomicBool,
    /// A domain's.
    registry: OnceLock<Arc<Registry>>,
    own_copies: RwLock<Option<Arc<dyn OwnCopies>>>,
}

pub(super) static PROCESS: Scope = Scope::new(Level::Process, None);

/// Those with `FI_HMEM`.
static DOMAINS: PerProcess<Mutex<Vec<Weak<Scope>>>> = PerProcess::new();

/// Before a process-wide ban on driver calls.
pub(super) fn export_ahead_in_all_domains() {
    let domains: Vec<_> = DOMAINS.get().lock().iter().filter_map(Weak::upgrade).collect();
    domains.iter().for_each(|domain| domain.export_ahead());
}

/// Leave to make driver calls that a ban forbids. The setter of a ban waits while one exists.
pub struct Pass<'a>(&'a Scope, Vendor);

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.counts(self.1).for_each(|count| _ = count.fetch_sub(1, SeqCst));
    }
}

impl Scope {
    const fn new(level: Level, domain: Option<Arc<Scope>>) -> Self {
        Self {
            level,
            domain,
            own: [const { AtomicI32::new(UNSET) }; _],
            calls_under_way: [const { AtomicUsize::new(0) }; _],
            keeps_order: [const { AtomicBool::new(false) }; _],
            card: Mutex::new(None),
            has_lent_to_card: AtomicBool::new(false),
            registry: OnceLock::new(),
            own_copies: RwLock::new(None),
        }
    }

    pub fn of_domain() -> Arc<Self> {
        process::fix();
        Arc::new(Self::new(Level::Domain, None))
    }

    pub fn of_endpoint(domain: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self::new(Level::Endpoint, Some(domain.clone())))
    }

    fn above(&self) -> Option<&Self> {
        self.domain.as_deref().or((self.level == Level::Domain).then_some(&PROCESS))
    }

    /// The counts of calls under way, from this level up.
    fn counts(&self, vendor: Vendor) -> impl Iterator<Item = &AtomicUsize> {
        let upwards = successors(Some(self), |scope| scope.above());
        upwards.map(move |scope| &scope.calls_under_way[vendor as usize])
    }

    fn domain(&self) -> &Self {
        self.domain.as_deref().unwrap_or(self)
    }

    /// The value in force, and the level that chose it.
    fn decide(&self, setting: Setting) -> (i32, Level) {
        let default = (setting.default_value(), Level::Process);
        let above = self.above().map_or(default, |above| above.decide(setting));
        match self.own[setting as usize].load(SeqCst) {
            own if own != UNSET && policy::may_differ(setting, above.0) => (own, self.level),
            _ => above,
        }
    }

    pub fn get(&self, setting: Setting) -> i32 {
        self.decide(setting).0
    }

    pub(super) fn store(&self, setting: Setting, value: i32) {
        // Race detectors take a plain store for a race with the loads.
        self.own[setting as usize].swap(value, SeqCst);
    }

    /// Sets an option of a domain or an endpoint. `has_local_link` is `None` if it lacks `FI_HMEM`.
    pub fn set(&self, setting: Setting, value: i32, has_local_link: Option<bool>) -> Result<()> {
        let option = option_name(setting);
        let refuse = |error, cause: String| {
            Failure::new(error, cause).report(&format!("set {option} to {value}"))
        };
        if setting.text(value).is_none() {
            return Err(refuse(Error::INVAL, "there is no such value".into()));
        }
        let above = self.above().unwrap_or(&PROCESS);
        policy::check_object_change(self.level, setting, above.get(setting), value).map_err(
            |error| refuse(error, format!("it is banned by {}", above.explain(setting))),
        )?;

        if let Some(has_local_link) = has_local_link.filter(|_| setting.restricts(value)) {
            let ordered = self.check_restriction(setting, value, has_local_link);
            let ordered = ordered.map_err(|cause| refuse(Error::OPNOTSUPP, cause.into()))?;
            ordered.into_iter().for_each(|it| self.keeps_order[it as usize].store(true, SeqCst));
            if setting.bans_calls(value) {
                self.domain().export_ahead();
            }
        }
        self.store(setting, value);
        self.await_calls(setting)
    }

    /// Refuses what would leave no way to move device memory. Gives the vendors whose memory the
    /// endpoint's card has to write from now on.
    fn check_restriction(
        &self,
        setting: Setting,
        value: i32,
        has_local_link: bool,
    ) -> Result<Vec<Vendor>, &'static str> {
        let value_of = |other| if other == setting { value } else { self.get(other) };
        let (own_copies, mut ordered) = (self.own_copies().is_some(), Vec::new());
        for driver in super::drivers().filter(|driver| setting.concerns(driver.vendor())) {
            let (vendor, card) = (driver.vendor(), || card::access(driver, self.card()));
            let means = Means { own_copies, ..super::means(driver, has_local_link) };
            if !policy::has_way(value_of, means, card) {
                return Err("that would leave no way to move device memory");
            }
            // NCCL's plugin takes an endpoint's ban to mean GPUDirect RDMA, with its order of writes.
            let is_own_ban = setting == vendor.api() || self.has_own_ban(vendor);
            if self.level != Level::Endpoint || !is_own_ban || own_copies {
                continue;
            }
            if self.card().is_some() && policy::card_serves(value_of, vendor, card) {
                ordered.push(vendor);
            } else if self.keeps_order(vendor) || !settings::HMEM_BAN_WITHOUT_RDMA.get() {
                return Err("an endpoint's ban needs its RDMA device to reach device memory \
                            (FI_HMEM_BAN_WITHOUT_RDMA)");
            }
        }
        Ok(ordered)
    }

    fn has_own_ban(&self, vendor: Vendor) -> bool {
        self.own[vendor.api() as usize].load(SeqCst) == 0
    }

    /// Whether device memory may be written only by the endpoint's card, in whole lines.
    pub(super) fn keeps_order(&self, vendor: Vendor) -> bool {
        self.has_own_ban(vendor) && self.keeps_order[vendor as usize].load(SeqCst)
    }

    /// For a domain. An export is a driver call, so what a card will need is made before a ban.
    fn export_ahead(&self) {
        self.registry().meet_ban().iter().for_each(|memory| memory.export_ahead(self));
    }

    pub(super) fn registry(&self) -> &Arc<Registry> {
        self.domain().registry.get_or_init(Arc::default)
    }

    /// Has a process-wide ban reach the regions of this domain.
    pub(super) fn enlist(self: &Arc<Self>) {
        let mut domains = DOMAINS.get().lock();
        domains.retain(|domain| domain.strong_count() > 0);
        domains.push(Arc::downgrade(self));
    }

    pub fn set_card(&self, card: Option<IpAddr>) {
        *self.card.lock() = card;
    }

    pub(super) fn card(&self) -> Option<IpAddr> {
        *self.card.lock()
    }

    pub(super) fn note_lent_to_card(&self) {
        self.has_lent_to_card.store(true, SeqCst);
    }

    /// Whether the endpoint's card may have written device memory.
    pub(super) fn has_lent_to_card(&self) -> bool {
        self.has_lent_to_card.load(SeqCst)
    }

    /// After a ban on driver calls: waits, for a bounded time, for those that had started.
    pub(super) fn await_calls(&self, setting: Setting) -> Result<()> {
        let since = Instant::now();
        let Some(vendor) = Vendor::ALL.into_iter().find(|it| it.api() == setting) else {
            return Ok(());
        };
        while !self.permits(setting) && self.calls_under_way[vendor as usize].load(SeqCst) != 0 {
            if since.elapsed() > PATIENCE {
                let name = vendor.name();
                log!(Warn, Core, Core, "{name} calls are now banned, but one has yet to return");
                return Err(Error::AGAIN);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    /// Names the setting and who set it.
    fn explain(&self, setting: Setting) -> String {
        let (value, level) = self.decide(setting);
        let (option, text) = (option_name(setting), setting.text(value).unwrap_or_default());
        match level {
            Level::Process => process::explain(setting),
            Level::Domain => format!("{option}={text}, set on the domain"),
            Level::Endpoint => format!("{option}={text}, set on the endpoint"),
        }
    }

    pub(super) fn permits(&self, setting: Setting) -> bool {
        !setting.is_ban(self.get(setting))
    }

    pub fn requires_p2p(&self) -> bool {
        self.get(Setting::P2p) == FI_HMEM_P2P_REQUIRED
    }

    /// The failure of `what`, which the value of a setting rules out.
    #[cold]
    pub(super) fn refusal(&self, what: &str, setting: Setting) -> Failure {
        Failure::new(Error::PERM, format!("{what} are forbidden by {}", self.explain(setting)))
    }

    pub(super) fn pass(&self, vendor: Vendor) -> Option<Pass<'_>> {
        // Counting before looking, as a setter stores before it counts: one of them sees the other.
        self.counts(vendor).for_each(|count| _ = count.fetch_add(1, SeqCst));
        Some(Pass(self, vendor)).filter(|_| self.permits(vendor.api()))
    }

    pub(super) fn enter(&self, vendor: Vendor) -> Outcome<Pass<'_>> {
        let refusal = || self.refusal(&format!("{} calls", vendor.name()), vendor.api());
        self.pass(vendor).ok_or_else(refusal)
    }

    pub fn set_own_copies(&self, copies: Arc<dyn OwnCopies>) {
        *self.domain().own_copies.write() = Some(copies);
    }

    pub(super) fn own_copies(&self) -> Option<Arc<dyn OwnCopies>> {
        self.domain().own_copies.read().clone()
    }
}

fn option_name(setting: Setting) -> &'static str {
    match setting {
        Setting::ApiPermitted => "FI_OPT_CUDA_API_PERMITTED",
        Setting::P2p => "FI_OPT_FI_HMEM_P2P",
        Setting::MappedCopy => "FI_OPT_HMEM_DEV_REG_COPY",
        Setting::Dmabuf => "FI_OPT_HMEM_DMABUF",
        Setting::SyncMemops => "FI_OPT_CUDA_SYNC_MEMOPS",
        Setting::RocrApiPermitted => "FI_OPT_ROCR_API_PERMITTED",
        Setting::RocrDmabuf => "FI_OPT_ROCR_DMABUF",
    }
}
