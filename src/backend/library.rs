//! Loading a stock libfabric beside this library, and starting it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use super::elf::{self, Symbols};
use super::environment;
use crate::abi::*;
use crate::config::Origin;
use crate::config::alert::alert_once;
use crate::config::parameters::{self, Parameter};
use crate::config::settings::{LOG_LOCATION, PROVIDER_PATH};
use crate::config::value::Kind;
use crate::plugin::{self, GetInfo, OpenFabric};
use crate::sys::loader::{self, Library};

const OLDEST_API: u32 = version(1, 9);
const ENTRY_POINTS: [&str; 4] = ["fi_version", "fi_getinfo", "fi_freeinfo", "fi_fabric"];
/// Its layers, and `efa`, call these to find what to stand on.
const LAYERING_CALLS: [&CStr; 2] = [c"fi_getinfo", c"fi_fabric"];

type Open = unsafe extern "C" fn(
    u32,
    *const c_char,
    *mut c_void,
    usize,
    u64,
    *mut *mut fid,
    *mut c_void,
) -> c_int;

/// What the C interface lends to a back end.
pub struct Services {
    pub logger: &'static fi_ops_log,
    /// The `N` of `FABRIC_1.N` that an API version has, as far as this library knows it.
    pub abi_of: fn(u32) -> u8,
}

pub struct Backend {
    pub path: PathBuf,
    pub api_version: u32,
    /// In the symbol version of `api_version`, or of this library if that is older.
    pub getinfo: GetInfo,
    pub fabric: OpenFabric,
    pub open: Option<Open>,
    /// The name and version of each.
    pub providers: Vec<(String, u32)>,
}

/// Refuses, without running it, a file that is no stock libfabric.
pub(super) fn inspect(path: &Path) -> Result<Symbols, String> {
    let symbols = elf::symbols(path).map_err(|error| error.to_string())?;
    let has = |name: &str| symbols.exports.iter().any(|it| it == name);
    match ENTRY_POINTS.into_iter().find(|name| !has(name)) {
        Some(missing) => Err(format!("it is no libfabric, as it has no {missing}")),
        None if has("fi_param_set") => Err("it is Weft, not a stock libfabric".into()),
        None => Ok(symbols),
    }
}

/// # Safety
/// `text` is NULL or a C string.
unsafe fn owned(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

struct Stock<'a> {
    library: Library,
    symbols: &'a Symbols,
}

impl Stock<'_> {
    /// In that version if it has one. The loader alone would also find those of Weft.
    ///
    /// # Safety
    /// `F` is a pointer of the function's type.
    unsafe fn function<F>(&self, name: &CStr, version: Option<&CStr>) -> Option<F> {
        let is_own = |&address: &*const c_void| {
            let owner = loader::file_at(address).and_then(|file| Library::loaded(&file));
            owner.is_some_and(|owner| owner.identity() == self.library.identity())
        };
        // SAFETY: the caller's promise.
        unsafe {
            let find = |version| self.library.function(name, version).filter(is_own);
            find(version).or_else(|| find(None)).map(|address| std::mem::transmute_copy(&address))
        }
    }

    /// Defines its parameters here, so that they are listed and checked. Returns their variables.
    fn share_parameters(&self) -> Option<Vec<String>> {
        let (mut list, mut count) = (null_mut(), 0);
        let mut variables = Vec::new();
        // SAFETY: libfabric's contract for these two functions.
        unsafe {
            let get: unsafe extern "C" fn(*mut *mut fi_param, *mut c_int) -> c_int =
                self.function(c"fi_getparams", None)?;
            let free: unsafe extern "C" fn(*mut fi_param) =
                self.function(c"fi_freeparams", None)?;
            if get(&mut list, &mut count) != 0 || list.is_null() {
                return None;
            }
            for entry in std::slice::from_raw_parts(list, count.try_into().ok()?) {
                let kind = Kind::of_c_type(entry.r#type).unwrap_or(Kind::Text);
                let help = owned(entry.help_string).unwrap_or_default();
                let Some(variable) = owned(entry.name) else { continue };
                variables.push(variable.clone());
                if !parameters::is_built_in(&variable) {
                    let owner = self.library.identity();
                    parameters::define(Parameter { variable, kind, help, default: None, owner });
                }
            }
            free(list);
        }
        Some(variables)
    }

    /// The first call of its `fi_getinfo` starts it.
    fn list_providers(&self, getinfo: GetInfo) -> Vec<(String, u32)> {
        let (mut list, mut providers) = (null_mut(), Vec::new());
        // SAFETY: libfabric's contract. The fields read here are in every version.
        unsafe {
            if getinfo(OLDEST_API, null(), null(), FI_PROV_ATTR_ONLY, null(), &mut list) != 0 {
                return providers;
            }
            let mut entry = list;
            while !entry.is_null() {
                if let Some(fabric) = (*entry).fabric_attr.as_ref() {
                    providers.extend(owned(fabric.prov_name).zip(Some(fabric.prov_version)));
                }
                entry = (*entry).next;
            }
            if let Some(free) = self.function::<unsafe extern "C" fn(_)>(c"fi_freeinfo", None) {
                free(list);
            }
        }
        providers
    }
}

pub(super) fn start(
    path: &Path,
    symbols: &Symbols,
    services: &Services,
) -> Result<Backend, String> {
    let was_loaded = Library::loaded(path).is_some();
    let stock = Stock { library: Library::open(path)?, symbols };
    let missing = || "the loader does not find its functions".to_owned();
    // SAFETY: libfabric's own declaration.
    let api_version = unsafe {
        stock.function::<unsafe extern "C" fn() -> u32>(c"fi_version", None).ok_or_else(missing)?()
    };
    if api_version < OLDEST_API {
        let (major, minor) = (api_version >> 16, api_version & 0xffff);
        return Err(format!(
            "it is libfabric {major}.{minor}, and the oldest that can serve is 1.9"
        ));
    }
    let abi = (services.abi_of)(api_version);
    let node = CString::new(format!("FABRIC_1.{abi}")).unwrap_or_default();
    // SAFETY: libfabric's own declarations.
    let (getinfo, fabric, open) = unsafe {
        let getinfo = stock.function(c"fi_getinfo", Some(&node)).ok_or_else(missing)?;
        let fabric = stock.function(c"fi_fabric", None).ok_or_else(missing)?;
        (getinfo, fabric, stock.function(c"fi_open", None))
    };
    let is_older = abi < (services.abi_of)(API_VERSION);
    bind(&stock, was_loaded, is_older.then_some(&node))?;
    if open.is_some_and(|open| lend_logger(open, services.logger)) {
        environment::fix(LOG_LOCATION.variable, None);
    }
    let plugins = plugin_directory(path);
    environment::fix(PROVIDER_PATH.variable, plugins.to_str());
    let mut providers = Vec::new();
    let read = environment::record(|| providers = stock.list_providers(getinfo));
    bind_plugins(&stock, &plugins)?;
    let variables = stock.share_parameters().unwrap_or_default();
    // It reads many variables as it starts, so it had started already.
    let is_deaf = read.is_empty();
    for variable in if is_deaf { variables } else { read } {
        if parameters::is_built_in(&variable) {
            continue;
        }
        parameters::refuse_changes(&variable);
        let entry = parameters::strongest(&variable).filter(|it| it.origin == Origin::Program);
        if is_deaf && entry.is_some() {
            let path = path.display();
            alert_once(&format!("{variable} cannot reach {path}, which the program has started"));
        }
    }
    Ok(Backend { path: path.into(), api_version, getinfo, fabric, open, providers })
}

/// The loader has bound its calls to its own functions to ours, if ours came first. This undoes that.
/// `older` is its symbol version, if its structures are shorter than ours.
fn bind(stock: &Stock, was_loaded: bool, older: Option<&CStr>) -> Result<(), String> {
    let base = stock.library.base().ok_or("the loader does not say where it is")?;
    let own = loader::own_path().and_then(|path| Library::loaded(&path));
    for reference in &stock.symbols.references {
        let place =
            std::ptr::with_exposed_provenance_mut::<usize>(base.wrapping_add(reference.place));
        let name = reference.name.as_str();
        // SAFETY: each function has the type of the one that it replaces, and `place` holds that.
        unsafe {
            let function = match (name, reference.definition, older) {
                ("getenv", ..) => Some(environment::getenv as *const () as usize),
                ("setenv", ..) => {
                    let real = own.and_then(|own| own.function(c"setenv", None));
                    real.map(|real| environment::SETENV.get_or_init(|| real));
                    Some(environment::setenv as *const () as usize)
                }
                // What it hands to the program, as in a connection request, must have today's sizes.
                ("fi_dupinfo", _, Some(_)) => {
                    own.and_then(|own| own.function(c"fi_dupinfo", older))
                }
                // Whichever library it has defined its parameters with has to answer for them.
                _ if was_loaded && (name.starts_with("fi_param") || name.starts_with("fi_log")) => {
                    None
                }
                (_, Some(offset), _) if name.starts_with("fi_") => Some(base.wrapping_add(offset)),
                _ => None,
            };
            let outcome = function.map_or(Ok(()), |function| loader::redirect(place, function));
            outcome.map_err(|error| format!("cannot bind its {name}: {error}"))?;
        }
    }
    Ok(())
}

/// A plugin must be started once, so the back end gets only those beside it that are not ours.
fn plugin_directory(library: &Path) -> PathBuf {
    let directory = library.canonicalize().unwrap_or_default().with_file_name("libfabric");
    let is_taken = plugin::all().iter().any(|plugin| is_inside(&plugin.path(), &directory));
    if is_taken || PROVIDER_PATH.get().is_some() { "/dev/null".into() } else { directory }
}

fn is_inside(file: &Path, directory: &Path) -> bool {
    file.parent().and_then(|parent| parent.canonicalize().ok()).is_some_and(|it| it == directory)
}

/// Its plugins are linked against `libfabric.so.1`, which is Weft.
fn bind_plugins(stock: &Stock, directory: &Path) -> Result<(), String> {
    for file in loader::objects().into_iter().filter(|it| is_inside(&it.path, directory)) {
        let base = Library::loaded(&file.path).and_then(Library::base);
        let (Some(base), Ok(symbols)) = (base, elf::symbols(&file.path)) else { continue };
        for reference in symbols.references {
            let name =
                LAYERING_CALLS.into_iter().find(|it| it.to_bytes() == reference.name.as_bytes());
            let place = std::ptr::with_exposed_provenance_mut(base.wrapping_add(reference.place));
            // SAFETY: the plugin was built with this library, and `place` holds that function.
            let outcome = name.and_then(|name| unsafe {
                Some(loader::redirect(place, stock.function::<usize>(name, None)?))
            });
            outcome.transpose().map_err(|error| format!("cannot bind its plugin: {error}"))?;
        }
    }
    Ok(())
}

/// Whether its lines now go through `logger`, as with `fi_import_log`.
fn lend_logger(open: Open, logger: &'static fi_ops_log) -> bool {
    let fid = fid { fclass: FI_CLASS_LOG as usize, context: null_mut(), ops: null_mut() };
    let mut lent = fid_logging { fid, ops: std::ptr::from_ref(logger).cast_mut() };
    let mut handle: *mut fid = null_mut();
    // SAFETY: libfabric's contract. It copies the functions, and an import outlives the handle.
    unsafe {
        let name = c"logging".as_ptr();
        if open(version(1, 13), name, null_mut(), 0, 0, &mut handle, null_mut()) != 0 {
            return false;
        }
        let fi_ops { bind, close, .. } = &*(*handle).ops;
        let is_lent = bind.is_some_and(|bind| bind(handle, &mut lent.fid, 0) == 0);
        close.map(|close| close(handle));
        is_lent
    }
}
