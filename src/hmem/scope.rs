//! The settings of the process, a domain or an endpoint, and the gate that driver calls pass.
#![forbid(unsafe_code)]

use std::iter::successors;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard, RwLock};

use super::driver::OwnCopies;
use super::failure::{Failure, Outcome};
use super::policy::{self, Level, Means, Setting};
use super::process;
use crate::abi::FI_HMEM_P2P_REQUIRED;
use crate::config::log::{Core, log};
use crate::error::{Error, Result};

/// How long the setter of a ban waits for calls under way.
const PATIENCE: Duration = Duration::from_millis(500);
const UNSET: i32 = -1;

pub struct Scope {
    level: Level,
    /// An endpoint's domain. Above a domain is `PROCESS`.
    domain: Option<Arc<Scope>>,
    own: [AtomicI32; Setting::ALL.len()],
    calls_under_way: AtomicUsize,
    own_copies: RwLock<Option<Arc<dyn OwnCopies>>>,
    updates: Mutex<()>,
}

pub(super) static PROCESS: Scope = Scope::new(Level::Process, None);

/// Leave to make driver calls that a ban forbids. The setter of a ban waits while one exists.
pub struct Pass<'a>(&'a Scope);

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.upwards().for_each(|scope| _ = scope.calls_under_way.fetch_sub(1, SeqCst));
    }
}

impl Scope {
    const fn new(level: Level, domain: Option<Arc<Scope>>) -> Self {
        Self {
            level,
            domain,
            own: [const { AtomicI32::new(UNSET) }; _],
            calls_under_way: AtomicUsize::new(0),
            own_copies: RwLock::new(None),
            updates: Mutex::new(()),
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

    fn upwards(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |scope| scope.above())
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

    /// Sets an option of a domain or an endpoint. `means` is `None` if it lacks `FI_HMEM`.
    pub fn set(&self, setting: Setting, value: i32, means: Option<Means>) -> Result<()> {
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

        let value_of = |other| if other == setting { value } else { self.get(other) };
        let means = means.map(|means| Means { own_copies: self.own_copies().is_some(), ..means });
        let is_stuck = |means| !policy::has_way(value_of, means, super::card_access);
        if setting.restricts(value) && means.is_some_and(is_stuck) {
            let cause = "that would leave no way to move device memory";
            return Err(refuse(Error::OPNOTSUPP, cause.into()));
        }
        self.store(setting, value);
        self.await_calls(setting)
    }

    /// After a ban on driver calls: waits, for a bounded time, for those that had started.
    pub(super) fn await_calls(&self, setting: Setting) -> Result<()> {
        let since = Instant::now();
        let is_banned = || setting == Setting::ApiPermitted && !self.permits(setting);
        while is_banned() && self.calls_under_way.load(SeqCst) != 0 {
            if since.elapsed() > PATIENCE {
                log!(Warn, Core, Core, "CUDA calls are now banned, but one has yet to return");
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

    pub(super) fn pass(&self) -> Option<Pass<'_>> {
        // Counting before looking, as a setter stores before it counts: one of them sees the other.
        self.upwards().for_each(|scope| _ = scope.calls_under_way.fetch_add(1, SeqCst));
        Some(Pass(self)).filter(|_| self.permits(Setting::ApiPermitted))
    }

    pub(super) fn enter(&self) -> Outcome<Pass<'_>> {
        self.pass().ok_or_else(|| self.refusal("CUDA calls", Setting::ApiPermitted))
    }

    pub fn set_own_copies(&self, copies: Arc<dyn OwnCopies>) {
        *self.domain().own_copies.write() = Some(copies);
    }

    pub(super) fn own_copies(&self) -> Option<Arc<dyn OwnCopies>> {
        self.domain().own_copies.read().clone()
    }

    /// Makes a read, a change and a write of device memory one step for the whole domain.
    pub fn lock_updates(&self) -> MutexGuard<'_, ()> {
        self.domain().updates.lock()
    }
}

fn option_name(setting: Setting) -> &'static str {
    match setting {
        Setting::ApiPermitted => "FI_OPT_CUDA_API_PERMITTED",
        Setting::P2p => "FI_OPT_FI_HMEM_P2P",
        Setting::MappedCopy => "FI_OPT_HMEM_DEV_REG_COPY",
        Setting::Dmabuf => "FI_OPT_HMEM_DMABUF",
        Setting::SyncMemops => "FI_OPT_CUDA_SYNC_MEMOPS",
    }
}
