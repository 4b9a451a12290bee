//! A vendor's library, opened at run time by the name of its binary interface. The name without a
//! version may be a toolkit's stub, which is only for linking.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};

use libloading::os::unix::{Library as Loaded, RTLD_LAZY};

use super::failure::{Failure, Outcome};
use super::vendor::Vendor;
use crate::error::Error;
use crate::sys::cancel::{self, Shield};
use crate::sys::once::Once;

pub struct Library {
    vendor: Vendor,
    file: &'static str,
    loaded: Once<Option<Loaded>>,
    /// Every call that this process has made through it.
    pub calls: AtomicU64,
}

pub fn of(vendor: Vendor) -> &'static Library {
    static LIBRARIES: [Library; Vendor::ALL.len()] = [
        Library::new(Vendor::Cuda, "libcuda.so.1"),
        Library::new(Vendor::Rocr, "libhsa-runtime64.so.1"),
    ];
    &LIBRARIES[vendor as usize]
}

impl Library {
    const fn new(vendor: Vendor, file: &'static str) -> Self {
        Self { vendor, file, loaded: Once::new(), calls: AtomicU64::new(0) }
    }

    /// Whether anybody has loaded it. This does not.
    pub fn is_in_process(&self) -> bool {
        // SAFETY: with this flag no code of the library runs.
        unsafe { Loaded::open(Some(self.file), RTLD_LAZY | libc::RTLD_NOLOAD) }.is_ok()
    }

    pub fn load(&self) -> Outcome<&Loaded> {
        // SAFETY: a driver's library may be loaded at any time, and this one stays.
        let loaded = self.loaded.get_or_init(|| unsafe { Loaded::new(self.file) }.ok());
        let missing = || Failure::new(Error::NODEV, format!("{} cannot be loaded", self.file));
        loaded.as_ref().ok_or_else(missing)
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        // SAFETY: the symbol is only looked up.
        let symbol = unsafe { self.load().ok()?.get::<*const c_void>(name.as_bytes()) };
        symbol.ok().map(|it| it.expose_provenance())
    }

    /// Starts a call of a function, whose address is kept in `found`.
    pub fn begin(&self, name: &str, found: &Once<Option<usize>>) -> Outcome<(usize, Shield)> {
        let Some(address) = *found.get_or_init(|| self.find(name)) else {
            let cause = format!("the {} driver has no {name}", self.vendor.name());
            return Err(Failure::new(Error::NOSYS, cause));
        };
        self.calls.fetch_add(1, Ordering::Relaxed);
        Ok((address, cancel::shield()))
    }
}
