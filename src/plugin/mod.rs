//! External providers: finding, starting and stopping them.

mod library;
mod search_path;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::replace;
use std::path::Path;

pub use self::library::{GetInfo, OpenFabric, Plugin};
use self::search_path::{SearchPath, Standing};
use crate::config::log::{Core, log};
use crate::config::settings::PROVIDER_PATH;
use crate::provider::{self, PROVIDER_VERSION, Provider};
use crate::sys::exit::at_exit;
use crate::sys::loader::{self, Library};
use crate::sys::pthread_mutex::PthreadMutex;
use crate::sys::{cancel, fork_gate};

/// With the process that started each.
static PLUGINS: PthreadMutex<Vec<(Plugin, u32)>> = PthreadMutex::new(Vec::new());

/// Starts the external providers, the first time. Other threads wait until that is done.
pub fn load() {
    static IS_LOADED: PthreadMutex<bool> = PthreadMutex::new(false);
    thread_local! {
        /// A plugin may call back into the library while it starts.
        static IS_LOADING: Cell<bool> = const { Cell::new(false) };
    }
    if IS_LOADING.replace(true) {
        return;
    }
    let _shield = cancel::shield();
    IS_LOADED.with(|is_loaded| {
        if !replace(is_loaded, true) {
            let started = start_all().into_iter().map(|plugin| (plugin, std::process::id()));
            PLUGINS.with(|plugins| plugins.extend(started));
        }
    });
    IS_LOADING.set(false);
}

pub fn all() -> Vec<Plugin> {
    PLUGINS.with(|plugins| plugins.iter().map(|(plugin, _)| plugin.clone()).collect())
}

/// Whether a plugin has taken a built-in name, or the provider beneath its layers.
pub fn replaces(name: &str) -> bool {
    let is_it = |plugin: &Plugin| plugin.name.eq_ignore_ascii_case(provider::core_of(name));
    PLUGINS.with(|plugins| plugins.iter().any(|(plugin, _)| is_it(plugin)))
}

fn start_all() -> Vec<Plugin> {
    let search = match PROVIDER_PATH.settle() {
        Some(list) => SearchPath::parse(&list),
        None => SearchPath::usual(loader::own_path().as_deref()),
    };
    let mut seen = BTreeSet::new();
    let mut chosen: Vec<(Plugin, bool)> = Vec::new();
    // Preferred files go first, so that one which a directory also holds keeps its mark.
    let (preferred, others): (Vec<_>, Vec<_>) =
        search.candidates.into_iter().partition(|&(_, standing)| standing == Standing::Preferred);
    for (file, standing) in preferred.into_iter().chain(others) {
        let Some(plugin) = start(&file, standing, &mut seen) else { continue };
        let is_fixed = standing == Standing::Preferred || search.ranks_by_discovery;
        let is_namesake = |name: &str| name.eq_ignore_ascii_case(&plugin.name);
        let is_built_in = Provider::ALL.iter().any(|it| it.is_built() && is_namesake(it.name()));
        let loser = match chosen.iter_mut().find(|(it, _)| is_namesake(&it.name)) {
            Some((rival, false)) if plugin.version > rival.version => replace(rival, plugin),
            Some(_) => plugin,
            None if is_built_in && !is_fixed && plugin.version < PROVIDER_VERSION => plugin,
            None => {
                chosen.push((plugin, is_fixed));
                continue;
            }
        };
        log!(Info, Core, Core, "one provider named {} gives way to another", loser.name);
        loser.stop();
    }
    chosen.into_iter().map(|(plugin, _)| plugin).collect()
}

fn start(file: &Path, standing: Standing, seen: &mut BTreeSet<usize>) -> Option<Plugin> {
    let path = file.display();
    let library = Library::open(file).inspect_err(|error| {
        // The loader's text starts with the name of the file that it could not find.
        if !(standing == Standing::Guessed && error.starts_with(&format!("{path}: cannot open"))) {
            log!(Warn, Core, Core, "cannot load the provider in {path}: {error}");
        }
    });
    let library = library.ok().filter(|library| seen.insert(library.identity()))?;
    let plugin = library::start(library)
        .inspect_err(|why| log!(Warn, Core, Core, "{path} is not used: {why}"));
    plugin.ok().inspect(|plugin| log!(Info, Core, Core, "loaded {} from {path}", plugin.name))
}

// The program's own exit handlers come first, and may still close a plugin's objects.
at_exit!(stop_all);

fn stop_all() {
    // `exit` came from a signal handler, and a plugin may want the lock that this thread holds.
    if fork_gate::is_inside() {
        return;
    }
    // A forked child must leave its parent's plugins alone.
    let plugins = PLUGINS.try_with(std::mem::take).unwrap_or_default();
    let own = plugins.into_iter().filter(|&(_, starter)| starter == std::process::id());
    let _shield = cancel::shield();
    own.for_each(|(plugin, _)| plugin.stop());
}
