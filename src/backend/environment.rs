//! The environment that the back end sees: its `getenv` and `setenv` are bound to these.
//!
//! So it gets the settings of the program and of the file too, and parses them in its own way.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::panic::catch_unwind;
use std::ptr::null;
use std::sync::OnceLock;

use crate::config::alert::alert_once;
use crate::config::value::{Kind, Value, unquoted};
use crate::config::{self, Origin, parameters};
use crate::hmem::{self, Setting, process};
use crate::sys::lasting;
use crate::sys::pthread_mutex::PthreadMutex;

/// A variable of libfabric's, the GPU setting that it stands for, and whether 1 is the ban there.
const GPU_SWITCHES: [(&str, Setting, bool); 5] = [
    ("FI_HMEM_DISABLE_P2P", Setting::P2p, true),
    ("FI_HMEM_CUDA_USE_GDRCOPY", Setting::MappedCopy, false),
    ("FI_HMEM_CUDA_USE_DMABUF", Setting::Dmabuf, false),
    ("FI_HMEM_ROCR_USE_DMABUF", Setting::RocrDmabuf, false),
    ("FI_CXI_DISABLE_CUDA_SYNC_MEMOPS", Setting::SyncMemops, true),
];

struct State {
    /// What it sees whoever has set the variable. `None` hides one.
    fixed: BTreeMap<String, Option<String>>,
    /// What it has asked to see if nobody sets the variable.
    defaults: BTreeMap<String, String>,
    is_starting: bool,
    /// What it read as it started, and so acts on for good.
    read: BTreeMap<String, Option<String>>,
}

/// What the back end's `setenv` was bound to. This library does not link against it.
pub(super) static SETENV: OnceLock<
    unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int,
> = OnceLock::new();

static STATE: PthreadMutex<State> = PthreadMutex::new(State {
    fixed: BTreeMap::new(),
    defaults: BTreeMap::new(),
    is_starting: false,
    read: BTreeMap::new(),
});

pub(super) fn fix(variable: &str, text: Option<&str>) {
    STATE.with(|state| state.fixed.insert(variable.into(), text.map(String::from)));
}

/// Runs the back end's start-up, and returns the variables that it read.
pub(super) fn record(start: impl FnOnce()) -> Vec<String> {
    STATE.with(|state| state.is_starting = true);
    start();
    STATE.with(|state| {
        state.is_starting = false;
        state.read.keys().cloned().collect()
    })
}

/// Tells of each GPU setting that has changed since the back end read it.
pub fn warn_of_late_changes() {
    for (variable, ..) in GPU_SWITCHES {
        let Some(then) = STATE.with(|state| state.read.get(variable).cloned()) else { continue };
        if let Some(now) = gpu_switch(variable).filter(|now| Some(now) != then.as_ref()) {
            alert_once(&format!(
                "{variable}={now} comes too late for the back end, which has started"
            ));
        }
    }
}

fn gpu_switch(variable: &str) -> Option<String> {
    let &(_, setting, is_inverted) = GPU_SWITCHES.iter().find(|row| row.0 == variable)?;
    let (value, origin) = process::get(setting);
    let is_off = if setting == Setting::P2p { setting.is_ban(value) } else { value == 0 };
    // A provider's own variable is the more specific.
    let is_ours = parameters::is_built_in(variable) || parameters::strongest(variable).is_none();
    (origin != hmem::Origin::Default && is_ours)
        .then(|| u8::from(is_off == is_inverted).to_string())
}

fn setting(variable: &str) -> Option<String> {
    let entry = parameters::strongest(variable)?;
    if entry.origin == Origin::Environment {
        return Some(entry.text);
    }
    let text = unquoted(&entry.text);
    // It would read 4k as 4.
    let has_unit = text.contains(|it: char| "kmgtKMGT".contains(it));
    match Kind::Size.parse(text) {
        Some(Value::Number(size)) if has_unit => Some(size.to_string()),
        _ => Some(text.into()),
    }
}

fn value(variable: &str) -> Option<String> {
    if let Some(fixed) = STATE.with(|state| state.fixed.get(variable).cloned()) {
        return fixed;
    }
    config::refresh();
    let text = gpu_switch(variable).or_else(|| setting(variable));
    STATE.with(|state| {
        let text = text.or_else(|| state.defaults.get(variable).cloned());
        if state.is_starting {
            state.read.insert(variable.into(), text.clone());
        }
        text
    })
}

/// # Safety
/// `name` is NULL or a C string that lasts for `'a`.
unsafe fn fabric_variable<'a>(name: *const c_char) -> Option<&'a str> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    name.to_str().ok().filter(|name| name.starts_with("FI_"))
}

pub(super) unsafe extern "C" fn getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the contract of `getenv`.
    let Some(variable) = (unsafe { fabric_variable(name) }) else {
        // SAFETY: as above.
        return unsafe { libc::getenv(name) };
    };
    let text = catch_unwind(|| value(variable).map(|text| lasting::c_str(&text)));
    text.ok().flatten().map_or(null(), CStr::as_ptr)
}

/// `cxi` exports defaults for itself, which would pass for the administrator's and beat the program.
pub(super) unsafe extern "C" fn setenv(
    name: *const c_char,
    text: *const c_char,
    overwrites: c_int,
) -> c_int {
    // SAFETY: the contract of `setenv`.
    unsafe {
        let is_gpu_switch = |name: &&str| GPU_SWITCHES.iter().any(|row| row.0 == *name);
        let ours = fabric_variable(name).filter(is_gpu_switch).filter(|_| !text.is_null());
        let Some(variable) = ours else {
            return SETENV.get().map_or(-1, |setenv| setenv(name, text, overwrites));
        };
        let text = CStr::from_ptr(text).to_string_lossy().into_owned();
        let keep = || STATE.with(|state| state.defaults.insert(variable.into(), text));
        catch_unwind(keep).map_or(-1, |_| 0)
    }
}
