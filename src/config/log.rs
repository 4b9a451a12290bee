//! Logging, in libfabric's line format or through a program's own logger.

use std::fmt;
use std::fs::OpenOptions;
use std::io::{Write, stderr, stdout};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use super::settings::{
    LOG_INTERVAL, LOG_LEVEL, LOG_LOCATION, LOG_LOCATION_MODE, LOG_PROV, LOG_SUBSYS,
};
use super::value::NameFilter;
use crate::error::{Error, Result};
use crate::provider::Provider;
use crate::sys::cancel::{self, Shield};
use crate::sys::pthread_mutex::PthreadMutex;

/// `log!(Warn, provider, EpCtrl, "format {}", argument)`. The arguments are evaluated only if the
/// line is wanted.
macro_rules! log {
    ($level:ident, $source:expr, $subsystem:ident, $($format:tt)+) => {
        if $crate::config::log::may_want($crate::config::log::Level::$level) {
            let topic = $crate::config::log::Topic {
                source: $source.into(),
                level: $crate::config::log::Level::$level,
                subsystem: $crate::config::log::Subsystem::$subsystem,
            };
            if topic.is_wanted() {
                let module = module_path!().rsplit("::").next().unwrap_or_default();
                topic.write(module, line!(), format_args!($($format)+));
            }
        }
    };
}
pub(crate) use log;

/// In the order of `enum fi_log_level`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Warn,
    Trace,
    Info,
    Debug,
}

/// In the order of `enum fi_log_subsys`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subsystem {
    Core,
    Fabric,
    Domain,
    EpCtrl,
    EpData,
    Av,
    Cq,
    Eq,
    Mr,
    Cntr,
}

pub const LEVELS: [(Level, &str); 4] = [
    (Level::Warn, "warn"),
    (Level::Trace, "trace"),
    (Level::Info, "info"),
    (Level::Debug, "debug"),
];

pub const SUBSYSTEMS: [(Subsystem, &str); 10] = [
    (Subsystem::Core, "core"),
    (Subsystem::Fabric, "fabric"),
    (Subsystem::Domain, "domain"),
    (Subsystem::EpCtrl, "ep_ctrl"),
    (Subsystem::EpData, "ep_data"),
    (Subsystem::Av, "av"),
    (Subsystem::Cq, "cq"),
    (Subsystem::Eq, "eq"),
    (Subsystem::Mr, "mr"),
    (Subsystem::Cntr, "cntr"),
];

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// For a line that belongs to no provider.
    Core,
    BuiltIn(Provider),
    /// A caller of `fi_log`, with the address of its `struct fi_provider`.
    External(&'a str, usize),
}

pub use Source::Core;

impl Source<'_> {
    pub fn name(&self) -> &str {
        match self {
            Self::Core => "core",
            Self::BuiltIn(provider) => provider.name(),
            Self::External(name, _) => name,
        }
    }
}

impl From<Provider> for Source<'_> {
    fn from(provider: Provider) -> Self {
        Self::BuiltIn(provider)
    }
}

/// A program's own logger. It is called with no lock held.
pub trait Sink: Send + Sync {
    /// `filtered` says that `FI_LOG_PROV` leaves the source out.
    fn wants(&self, topic: &Topic, filtered: bool) -> bool;
    fn is_ready(&self, topic: &Topic, filtered: bool, show_time: &mut u64) -> bool;
    fn write(&self, topic: &Topic, function: &str, line: u32, text: &str);
}

struct Logger {
    level: Option<Level>,
    providers: NameFilter,
    subsystems: NameFilter,
    sink: Option<Arc<dyn Sink>>,
    output: Option<Box<dyn Write + Send>>,
}

static LOGGER: PthreadMutex<Logger> = PthreadMutex::new(Logger {
    level: None,
    providers: NameFilter::EVERYTHING,
    subsystems: NameFilter::EVERYTHING,
    sink: None,
    output: None,
});

/// Levels below this may be wanted. It starts wide open so that the first line configures it.
static GATE: AtomicU8 = AtomicU8::new(UNCONFIGURED);
const UNCONFIGURED: u8 = u8::MAX;

#[inline(always)]
pub fn may_want(level: Level) -> bool {
    (level as u8) < GATE.load(Ordering::Relaxed)
}

/// Follows the `FI_LOG_*` settings as they now stand.
pub(super) fn configure() {
    LOGGER.with(|logger| {
        let named = |name: &str| LEVELS.iter().find(|row| row.1.eq_ignore_ascii_case(name));
        logger.level = LOG_LEVEL.get().map(|name| named(&name).map_or(Level::Warn, |row| row.0));
        logger.providers = NameFilter::new(LOG_PROV.get().as_deref());
        logger.subsystems = NameFilter::new(LOG_SUBSYS.get().as_deref());
        // An imported logger chooses for itself, but debug lines would slow the data path.
        let widest = logger.level.max(logger.sink.as_ref().map(|_| Level::Info));
        // Race detectors take a plain store for a race with `may_want`.
        GATE.swap(widest.map_or(0, |level| level as u8 + 1), Ordering::Relaxed);
    });
}

/// Sends every later line to `sink`.
pub fn import(sink: Arc<dyn Sink>) -> Result<()> {
    LOGGER.with(|logger| match logger.sink {
        Some(_) => Err(Error::ALREADY),
        None => {
            logger.sink = Some(sink);
            Ok(())
        }
    })?;
    configure();
    Ok(())
}

pub fn is_imported() -> bool {
    LOGGER.with(|logger| logger.sink.is_some())
}

pub fn end_import() {
    LOGGER.with(|logger| logger.sink = None);
    configure();
}

#[derive(Clone, Copy)]
pub struct Topic<'a> {
    pub source: Source<'a>,
    pub level: Level,
    pub subsystem: Subsystem,
}

pub(super) const WARNING: Topic =
    Topic { source: Core, level: Level::Warn, subsystem: Subsystem::Core };

impl Topic<'_> {
    /// The imported logger, whether `FI_LOG_PROV` leaves this source out, and what to call it under.
    fn sink(&self) -> Option<(Arc<dyn Sink>, bool, Shield)> {
        let is_filtered = |logger: &Logger| !logger.providers.admits(self.source.name());
        let imported = LOGGER.with(|logger| Some((logger.sink.clone()?, is_filtered(logger))));
        imported.map(|(sink, filtered)| (sink, filtered, cancel::shield()))
    }

    #[cold]
    pub fn is_wanted(&self) -> bool {
        match self.sink() {
            Some((sink, filtered, _shield)) => sink.wants(self, filtered),
            None => self.is_wanted_by_settings(),
        }
    }

    /// Whether a paced line is wanted and due. `show_time` is the caller's record of when.
    pub fn is_ready(&self, show_time: &mut u64) -> bool {
        match self.sink() {
            Some((sink, filtered, _shield)) => sink.is_ready(self, filtered, show_time),
            None => self.is_wanted_by_settings() && is_due(show_time),
        }
    }

    #[cold]
    pub fn write(&self, function: &str, line: u32, text: fmt::Arguments) {
        let mut text = text.to_string();
        if !text.ends_with('\n') {
            text.push('\n');
        }
        match self.sink() {
            Some((sink, _, _shield)) => sink.write(self, function, line, &text),
            None => self.write_to_location(function, line, &text),
        }
    }

    pub fn is_wanted_by_settings(&self) -> bool {
        if GATE.load(Ordering::Relaxed) == UNCONFIGURED {
            configure();
        }
        LOGGER.with(|logger| {
            Some(self.level) <= logger.level
                && logger.providers.admits(self.source.name())
                && logger.subsystems.admits(SUBSYSTEMS[self.subsystem as usize].1)
        })
    }

    pub fn write_to_location(&self, function: &str, line: u32, text: &str) {
        let line = self.format(function, line, text);
        LOGGER.with(|logger| write_line(logger.output.get_or_insert_with(open_output), &line));
    }

    fn format(&self, function: &str, line: u32, text: &str) -> String {
        let (pid, seconds) = (std::process::id(), since_epoch().as_secs());
        let (source, subsystem) = (self.source.name(), SUBSYSTEMS[self.subsystem as usize].1);
        let level = LEVELS[self.level as usize].1;
        format!(
            "libfabric:{pid}:{seconds}::{source}:{subsystem}:{function}():{line}<{level}> {text}"
        )
    }
}

/// Whether `show_time` has come. If so, moves it on by `FI_LOG_INTERVAL`.
pub fn is_due(show_time: &mut u64) -> bool {
    let now = since_epoch().as_millis() as u64;
    let is_due = now >= *show_time;
    if is_due {
        *show_time = now + LOG_INTERVAL.get() as u64;
    }
    is_due
}

fn since_epoch() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

fn open_output() -> Box<dyn Write + Send> {
    let mut path = match LOG_LOCATION.settle() {
        Some(name) if name.eq_ignore_ascii_case("stdout") => return Box::new(stdout()),
        Some(name) if !name.eq_ignore_ascii_case("stderr") => PathBuf::from(name),
        _ => return Box::new(stderr()),
    };
    if path.is_dir() {
        path.push(format!("ofi_{}.log", std::process::id()));
    }
    let mode = LOG_LOCATION_MODE.settle() as u32;
    match OpenOptions::new().append(true).create_new(true).mode(mode).open(&path) {
        Ok(file) => Box::new(file),
        Err(error) => {
            let text = format!("FI_LOG_LOCATION: cannot create {}: {error}\n", path.display());
            write_line(stderr(), &WARNING.format("log", line!(), &text));
            Box::new(stderr())
        }
    }
}

/// One write for a line, so that the lines of several ranks do not mix.
pub(super) fn write_line(mut output: impl Write, line: &str) {
    // A log that cannot be written has nowhere to say so.
    let _ = output.write_all(line.as_bytes());
}
