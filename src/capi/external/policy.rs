//! Bringing the GPU settings to an external provider, through `fi_setopt` on each endpoint.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::{Owner, calls};
use crate::abi::*;
use crate::capi::getinfo::OwnedInfo;
use crate::config::log::{Core, log};
use crate::endpoint::registry::ExternalListing;
use crate::error::{Error, Result};
use crate::hmem::{Scope, Setting};

/// The settings for which libfabric has an endpoint option.
const OPTIONS: [(Setting, c_int); 2] =
    [(Setting::ApiPermitted, FI_OPT_CUDA_API_PERMITTED), (Setting::P2p, FI_OPT_FI_HMEM_P2P)];

pub struct Domain {
    pub owner: Owner,
    pub name: String,
    pub scope: Arc<Scope>,
    /// What it was opened with, if that has `FI_HMEM`.
    hmem_info: Option<Mutex<OwnedInfo>>,
    /// Locked while one is told, so that it cannot close meanwhile.
    endpoints: Mutex<BTreeMap<usize, Endpoint>>,
    is_warned_of: AtomicBool,
}

struct Endpoint {
    /// For each of `OPTIONS`, what the program has set on the endpoint itself.
    own: [Option<i32>; 2],
    /// And what the provider has accepted.
    accepted: [i32; 2],
    _listing: ExternalListing,
}

pub fn position(option: c_int) -> Option<usize> {
    OPTIONS.iter().position(|row| row.1 == option)
}

/// Only `FI_EBUSY` promises that a close did nothing. `efa` frees an endpoint and then reports what
/// went wrong on the way.
pub fn stays_open(closed: Result<()>) -> bool {
    closed == Err(Error::BUSY)
}

impl Domain {
    pub fn new(owner: Owner, name: String, hmem_info: Option<OwnedInfo>) -> Self {
        Self {
            owner,
            name,
            scope: Scope::of_domain(),
            hmem_info: hmem_info.map(Mutex::new),
            endpoints: Mutex::default(),
            is_warned_of: AtomicBool::new(false),
        }
    }

    fn describe(&self) -> String {
        format!("domain {} of the external provider {}", self.name, self.owner.provider)
    }

    fn is_banned(&self) -> bool {
        self.scope.get(Setting::ApiPermitted) == 0
    }

    /// Returns whether the endpoint keeps the ban on CUDA calls, if there is one.
    fn tell(&self, address: usize, endpoint: &mut Endpoint) -> bool {
        for (at, (setting, option)) in OPTIONS.into_iter().enumerate() {
            let above = self.scope.get(setting);
            let value = endpoint.own[at].filter(|_| !setting.is_ban(above)).unwrap_or(above);
            if value == endpoint.accepted[at] {
                continue;
            }
            // SAFETY: a listed endpoint is open.
            match unsafe { calls::set_option(with_exposed_provenance_mut(address), option, value) }
            {
                Ok(()) => endpoint.accepted[at] = value,
                Err(error) if self.hmem_info.is_some() && setting == Setting::P2p => {
                    let domain = self.describe();
                    log!(
                        Warn,
                        Core,
                        EpCtrl,
                        "{domain} refuses FI_OPT_FI_HMEM_P2P={value}: {error:?}"
                    );
                }
                Err(_) => {}
            }
        }
        !self.is_banned() || endpoint.accepted[0] == 0
    }

    /// Refuses one that has device memory and could call CUDA under a ban.
    pub fn add_endpoint(&self, address: usize, has_hmem: bool) -> Result<()> {
        let Owner { provider, library, is_backend } = &self.owner;
        let kind = if *is_backend { "back_end" } else { "plugin" };
        let facts =
            format!("provider={provider}\tdomain={}\t{kind}={}", self.name, library.display());
        let accepted = OPTIONS.map(|(setting, _)| setting.default_value());
        let mut endpoint =
            Endpoint { own: [None; 2], accepted, _listing: ExternalListing::of(facts) };
        let mut endpoints = self.endpoints.lock();
        if !self.tell(address, &mut endpoint) && has_hmem {
            let domain = self.describe();
            log!(
                Warn,
                Core,
                EpCtrl,
                "no endpoint with FI_HMEM: {domain} refuses the ban on CUDA calls"
            );
            return Err(Error::OPNOTSUPP);
        }
        endpoints.insert(address, endpoint);
        Ok(())
    }

    /// Forgets the endpoint, unless it stays open.
    pub fn close_endpoint(&self, address: usize, close: impl FnOnce() -> Result<()>) -> Result<()> {
        let endpoint = self.endpoints.lock().remove(&address);
        let closed = close();
        if stays_open(closed) {
            self.endpoints.lock().extend(Some(address).zip(endpoint));
            // A setting may have changed meanwhile.
            self.apply_settings();
        }
        closed
    }

    /// The program's own `fi_setopt` on an endpoint, which `forward` passes to the provider.
    pub fn set_on_endpoint(
        &self,
        address: usize,
        (at, value): (usize, i32),
        forward: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut endpoints = self.endpoints.lock();
        let (setting, option) = OPTIONS[at];
        let above = self.scope.get(setting);
        if setting.is_ban(above) && value != above {
            log!(Warn, Core, EpCtrl, "option {option} cannot lift the ban on {}", self.describe());
            return Err(Error::OPNOTSUPP);
        }
        forward()?;
        if let Some(endpoint) = endpoints.get_mut(&address) {
            (endpoint.own[at], endpoint.accepted[at]) = (Some(value), value);
        }
        Ok(())
    }

    /// Tells every endpoint, and names the domain once if a ban may not hold there.
    pub fn apply_settings(&self) {
        let mut endpoints = self.endpoints.lock();
        let kept = endpoints.iter_mut().map(|(&address, endpoint)| self.tell(address, endpoint));
        let refusals = kept.filter(|is_kept| !is_kept).count();
        let is_doubtful =
            || endpoints.is_empty() && !calls::is_known_to_accept(&self.owner.provider);
        let is_unreached =
            self.hmem_info.is_some() && self.is_banned() && (refusals > 0 || is_doubtful());
        if is_unreached && !self.is_warned_of.swap(true, Ordering::Relaxed) {
            let verb = if refusals > 0 { "does" } else { "may" };
            log!(Warn, Core, Domain, "the ban on CUDA calls {verb} not reach {}", self.describe());
        }
    }

    /// An option of the domain. One that the provider cannot honour keeps its old value.
    ///
    /// # Safety
    /// `handle` is this domain's.
    pub unsafe fn set(&self, handle: *mut fid_domain, setting: Setting, value: i32) -> Result<()> {
        let before = self.scope.get(setting);
        let is_change = value != before && setting.text(value).is_some();
        if let Some(info) = self.hmem_info.as_ref().filter(|_| is_change && !setting.is_ban(before))
        {
            let outcome = match OPTIONS.into_iter().find(|row| row.0 == setting) {
                // SAFETY: the caller's promise.
                Some((_, option)) => unsafe {
                    calls::try_option(handle, &info.lock(), option, value)
                },
                None => Ok(false),
            };
            if !outcome? {
                let domain = self.describe();
                log!(Warn, Core, Domain, "{domain} has no way to set {setting:?} to {value}");
                return Err(Error::OPNOTSUPP);
            }
        }
        self.scope.set(setting, value, None)?;
        self.apply_settings();
        Ok(())
    }
}
