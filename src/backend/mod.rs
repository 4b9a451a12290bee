//! The site's own libfabric, which serves the providers that Weft lacks. See `docs/backend.md`.

pub mod cards;
mod elf;
mod environment;
mod library;
pub mod need;
mod search;

use std::cell::Cell;
use std::path::Path;
use std::sync::OnceLock;

pub use self::environment::warn_of_late_changes;
pub use self::library::{Backend, Services};
use crate::config::alert::alert_once;
use crate::config::log::{Core, log};
use crate::config::settings::{BACKEND, BACKEND_PROVIDERS, TCP_IFACE, TCP_SECRET};
use crate::config::value::NameFilter;
use crate::provider;
use crate::sys::cancel;
use crate::sys::pthread_mutex::PthreadMutex;

/// The back end, or why there is none.
static OUTCOME: OnceLock<Result<Backend, String>> = OnceLock::new();

/// What `FI_BACKEND` says.
#[derive(PartialEq, Eq)]
enum Choice {
    Auto,
    None,
    File(String),
}

impl Choice {
    fn of(text: Option<String>) -> Self {
        match text {
            Some(text) if text.eq_ignore_ascii_case("none") => Self::None,
            Some(text) if !text.eq_ignore_ascii_case("auto") => Self::File(text),
            _ => Self::Auto,
        }
    }
}

/// Loads it, the first time. Other threads wait until that is done.
pub fn load(services: &Services) -> Result<&'static Backend, &'static str> {
    static LOADING: PthreadMutex<()> = PthreadMutex::new(());
    thread_local! {
        /// Its plugins may call back into this library while they start.
        static IS_LOADING: Cell<bool> = const { Cell::new(false) };
    }
    if IS_LOADING.replace(true) {
        return Err("the back end is still starting");
    }
    let _shield = cancel::shield();
    let outcome = LOADING.with(|()| OUTCOME.get_or_init(|| find(services).inspect(announce)));
    IS_LOADING.set(false);
    outcome.as_ref().map_err(String::as_str)
}

pub fn loaded() -> Option<&'static Backend> {
    OUTCOME.get()?.as_ref().ok()
}

fn find(services: &Services) -> Result<Backend, String> {
    let outcome = match Choice::of(BACKEND.settle()) {
        Choice::None => Err("FI_BACKEND is none".into()),
        Choice::Auto => search(services),
        Choice::File(name) => {
            // The loader would search for a bare name, and find Weft.
            let path = std::path::absolute(&name).unwrap_or_else(|_| name.clone().into());
            let path = if path.is_dir() { path.join(search::FILE_NAME) } else { path };
            let started =
                library::inspect(&path).and_then(|it| library::start(&path, &it, services));
            let fault = |why| format!("FI_BACKEND={name} cannot be used: {why}");
            return started.map_err(fault).inspect_err(|fault| alert_once(fault));
        }
    };
    if let (Err(why), Some(list)) = (&outcome, BACKEND_PROVIDERS.settle()) {
        alert_once(&format!("FI_BACKEND_PROVIDERS={list} has no effect: {why}"));
    }
    outcome
}

fn search(services: &Services) -> Result<Backend, String> {
    let pass_over = |path: &Path, why: &String| {
        log!(Info, Core, Core, "{} is no back end: {why}", path.display());
    };
    for path in search::candidates() {
        let Ok(symbols) = library::inspect(&path).inspect_err(|why| pass_over(&path, why)) else {
            continue;
        };
        match library::start(&path, &symbols, services) {
            Ok(backend) => return Ok(backend),
            Err(why) => alert_once(&format!("{} cannot be the back end: {why}", path.display())),
        }
    }
    Err("no stock libfabric was found".into())
}

fn announce(backend: &Backend) {
    let path = backend.path.display();
    log!(Info, Core, Core, "the back end is {path}");
    for name in NameFilter::new(BACKEND_PROVIDERS.settle().as_deref()).names() {
        if !backend.has(name) {
            alert_once(&format!("FI_BACKEND_PROVIDERS names {name}, which {path} does not have"));
        } else if TCP_SECRET.get().is_some() && !name.eq_ignore_ascii_case("shm") {
            alert_once(&format!("FI_TCP_SECRET does not guard {name}, which {path} serves"));
        }
        let is_one_name = |text: &str| !text.contains([',', '^', '*', '?', '[', '/']);
        if name.eq_ignore_ascii_case("tcp") && !TCP_IFACE.get().as_deref().is_none_or(is_one_name) {
            alert_once(&format!(
                "the tcp of {path} takes only one interface's name in FI_TCP_IFACE"
            ));
        }
    }
}

impl Backend {
    fn has(&self, name: &str) -> bool {
        let has_part = |part: &str| self.providers.iter().any(|it| it.0.eq_ignore_ascii_case(part));
        name.split(';').all(has_part)
    }

    /// Whether a name, such as `tcp;ofi_rxm`, is the back end's to answer for.
    pub fn serves(&self, name: &str) -> bool {
        !need::is_ours(name) && (provider::named(name).is_none() || self.has(name))
    }
}
