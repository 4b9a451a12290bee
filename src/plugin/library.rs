//! One external provider's shared library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;

use crate::abi::*;
use crate::config::log::Source;
use crate::config::parameters;
use crate::provider::is_layer;
use crate::sys::loader::{self, Library};

pub type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;
pub type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

#[derive(Clone)]
pub struct Plugin {
    pub name: String,
    pub version: u32,
    pub api_version: u32,
    pub getinfo: GetInfo,
    pub fabric: OpenFabric,
    cleanup: Option<unsafe extern "C" fn()>,
    /// The address of its `struct fi_provider`.
    address: usize,
}

pub(super) fn start(library: Library) -> Result<Plugin, &'static str> {
    type Entry = unsafe extern "C" fn() -> *mut fi_provider;
    // SAFETY: the plugin's contract: `fi_prov_ini` has this type and gives a lasting structure.
    unsafe {
        let entry = library.function::<Entry>(c"fi_prov_ini", None);
        let provider = entry.ok_or("it has no fi_prov_ini")?();
        let provider = provider.as_mut().ok_or("its fi_prov_ini returned NULL")?;
        let plugin = Plugin::of(provider);
        if plugin.is_err() {
            stop(provider.cleanup, &raw const *provider as usize);
        }
        plugin
    }
}

impl Plugin {
    /// # Safety
    /// `provider` came from `fi_prov_ini`.
    unsafe fn of(provider: &mut fi_provider) -> Result<Self, &'static str> {
        if provider.name.is_null() {
            return Err("its provider has no name");
        }
        if provider.fi_version < version(1, 3) {
            return Err("it is older than API 1.3");
        }
        let plugin = Self {
            // SAFETY: the caller's promise.
            name: unsafe { CStr::from_ptr(provider.name) }.to_string_lossy().into(),
            version: provider.version,
            api_version: provider.fi_version,
            getinfo: provider.getinfo.ok_or("it has no getinfo, and hooks are not supported")?,
            fabric: provider.fabric.ok_or("it has no fabric entry")?,
            cleanup: provider.cleanup,
            address: &raw const *provider as usize,
        };
        // The utility code inside a plugin reads its own type here: core, utility or offload.
        let kind: u32 = if plugin.is_offload() { 3 } else { is_layer(&plugin.name).into() };
        // SAFETY: the context is the library's to use, and has room.
        unsafe { (&raw mut provider.context).cast::<u32>().write(kind) };
        Ok(plugin)
    }

    pub fn is_offload(&self) -> bool {
        self.name.to_ascii_lowercase().starts_with("off_")
    }

    pub fn path(&self) -> PathBuf {
        loader::file_at(self.getinfo as *const c_void).unwrap_or_default()
    }

    pub fn source(&self) -> Source<'_> {
        Source::External(&self.name, self.address)
    }

    pub(super) fn stop(self) {
        // SAFETY: a plugin is stopped once, and then no longer listed.
        unsafe { stop(self.cleanup, self.address) }
    }
}

/// # Safety
/// The provider at `address` is not used again.
unsafe fn stop(cleanup: Option<unsafe extern "C" fn()>, address: usize) {
    if let Some(cleanup) = cleanup {
        // SAFETY: the caller's promise.
        unsafe { cleanup() };
    }
    parameters::undefine(address);
}
