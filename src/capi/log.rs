//! `fi_log` and its companions, and a program's own logger through `fi_open("logging")`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use super::handle::{Handle, input, or_else, status, table};
use super::object::{close_freely, object};
use super::text::{c_string, text};
use super::unsupported::fid_ops;
use crate::abi::*;
use crate::config::log::{self, LEVELS, SUBSYSTEMS, Sink, Source, Topic};
use crate::error::{Error, Result};
use crate::provider::PROVIDER_VERSION;

/// Runs `body` on the topic that C names. An unknown level or subsystem is never wanted.
///
/// # Safety
/// `provider` is NULL or a `struct fi_provider`, which need not be registered.
unsafe fn with_topic(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    body: impl FnOnce(Topic) -> bool,
) -> c_int {
    or_else(0, || {
        // SAFETY: the caller's promise.
        let name = unsafe { provider.as_ref().and_then(|provider| text(provider.name)) };
        let source =
            name.as_ref().map_or(Source::Core, |name| Source::External(name, provider as usize));
        let level = LEVELS.get(level as usize).ok_or(Error::INVAL)?.0;
        let subsystem = SUBSYSTEMS.get(subsystem as usize).ok_or(Error::INVAL)?.0;
        Ok(body(Topic { source, level, subsystem }).into())
    })
}

pub unsafe extern "C" fn fi_log_enabled(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
) -> c_int {
    // Providers ask on their data paths.
    if !LEVELS.get(level as usize).is_some_and(|row| log::may_want(row.0)) {
        return 0;
    }
    // SAFETY: the C contract.
    unsafe { with_topic(provider, level, subsystem, |topic| topic.is_wanted()) }
}

pub unsafe extern "C" fn fi_log_ready(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    show_time: *mut u64,
) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        let is_ready = |topic: Topic| show_time.as_mut().is_some_and(|time| topic.is_ready(time));
        with_topic(provider, level, subsystem, is_ready)
    }
}

/// `fi_log`, after the shim has formatted the message. Callers ask `fi_log_enabled` themselves.
/// With `OWN`, the line bypasses an imported logger.
pub unsafe extern "C" fn log_text<const OWN: bool>(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    function: *const c_char,
    line: c_int,
    message: *const c_char,
) {
    // SAFETY: the C contract.
    unsafe {
        with_topic(provider, level, subsystem, |topic| {
            let function = text(function).unwrap_or_default();
            let Some(message) = text(message) else { return false };
            if OWN {
                topic.write_to_location(&function, line as u32, &message);
            } else {
                topic.write(&function, line as u32, format_args!("{message}"));
            }
            true
        });
    }
}

/// The library's own logger, which an imported one may fall back on.
static OWN_LOGGER: fi_ops_log = fi_ops_log {
    size: size_of::<fi_ops_log>(),
    enabled: Some(own_enabled),
    ready: Some(own_ready),
    log: Some(log_text::<true>),
};

unsafe extern "C" fn own_enabled(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    _flags: u64,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { with_topic(provider, level, subsystem, |topic| topic.is_wanted_by_settings()) }
}

unsafe extern "C" fn own_ready(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    _flags: u64,
    show_time: *mut u64,
) -> c_int {
    // SAFETY: the C contract.
    unsafe {
        let is_ready =
            |topic: Topic| topic.is_wanted() && show_time.as_mut().is_some_and(log::is_due);
        with_topic(provider, level, subsystem, is_ready)
    }
}

/// What the back end logs through.
pub static LENT_LOGGER: fi_ops_log = fi_ops_log {
    size: size_of::<fi_ops_log>(),
    enabled: Some(lent_enabled),
    ready: Some(lent_ready),
    log: Some(log_text::<false>),
};

unsafe extern "C" fn lent_enabled(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    _flags: u64,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { fi_log_enabled(provider, level, subsystem) }
}

unsafe extern "C" fn lent_ready(
    provider: *const fi_provider,
    level: fi_log_level,
    subsystem: fi_log_subsys,
    _flags: u64,
    show_time: *mut u64,
) -> c_int {
    // SAFETY: the C contract.
    unsafe { fi_log_ready(provider, level, subsystem, show_time) }
}

/// A copy of the program's table. A slot that it left empty is served by `OWN_LOGGER`.
struct Imported(fi_ops_log);

/// Calls `body` with a `struct fi_provider` for the topic's source.
fn with_provider<R>(topic: &Topic, body: impl FnOnce(*const fi_provider) -> R) -> R {
    if let Source::External(_, address) = topic.source {
        return body(address as *const fi_provider);
    }
    let name = c_string(topic.source.name());
    body(&fi_provider {
        version: PROVIDER_VERSION,
        fi_version: API_VERSION,
        context: fi_context::default(),
        name: CStr::as_ptr(&name),
        getinfo: None,
        fabric: None,
        cleanup: None,
    })
}

/// The level, subsystem and flags that C is given.
fn arguments(topic: &Topic, filtered: bool) -> (fi_log_level, fi_log_subsys, u64) {
    (topic.level as u32, topic.subsystem as u32, if filtered { FI_LOG_PROV_FILTERED } else { 0 })
}

impl Sink for Imported {
    fn wants(&self, topic: &Topic, filtered: bool) -> bool {
        let (level, subsystem, flags) = arguments(topic, filtered);
        let enabled = self.0.enabled.unwrap_or(own_enabled);
        // SAFETY: the program keeps its logger valid until it closes the import.
        with_provider(topic, |it| unsafe { enabled(it, level, subsystem, flags) != 0 })
    }

    fn is_ready(&self, topic: &Topic, filtered: bool, show_time: &mut u64) -> bool {
        let (level, subsystem, flags) = arguments(topic, filtered);
        let ready = self.0.ready.unwrap_or(own_ready);
        // SAFETY: as in `wants`.
        with_provider(topic, |it| unsafe { ready(it, level, subsystem, flags, show_time) != 0 })
    }

    fn write(&self, topic: &Topic, function: &str, line: u32, text: &str) {
        let (level, subsystem) = (topic.level as u32, topic.subsystem as u32);
        let (function, text) = (c_string(function), c_string(text));
        let log = self.0.log.unwrap_or(log_text::<true>);
        // SAFETY: as in `wants`.
        with_provider(topic, |provider| unsafe {
            log(provider, level, subsystem, function.as_ptr(), line as c_int, text.as_ptr());
        });
    }
}

/// The handle that `fi_open("logging")` gives. An import outlives it.
struct Logging;

const HANDLE_OPS: fi_ops = fi_ops { bind: Some(import), ..fid_ops(close_freely::<Logging>) };

object!(Logging, fid_logging, HANDLE_OPS, const SURVIVES_FORKS: bool = true;);

pub fn open(context: *mut c_void) -> Result<*mut fid> {
    if log::is_imported() {
        return Err(Error::ALREADY);
    }
    let fid = Handle::<Logging>::fid(FI_CLASS_LOG, context);
    Ok(Handle::publish(fid_logging { fid, ops: table(&OWN_LOGGER) }, Logging).cast())
}

unsafe extern "C" fn import(handle: *mut fid, logger: *mut fid, flags: u64) -> c_int {
    static IMPORTED_OPS: fi_ops = fid_ops(end_import);
    // SAFETY: the C contract; a `fid` of this class starts a `fid_logging`.
    status(|| unsafe {
        Handle::<Logging>::get(handle)?;
        if input(logger)?.fclass != FI_CLASS_LOG as usize || Handle::<Logging>::get(logger).is_ok()
        {
            return Err(Error::INVAL);
        }
        if flags != 0 {
            return Err(Error::BADFLAGS);
        }
        log::import(Arc::new(Imported(*input((*logger.cast::<fid_logging>()).ops)?)))?;
        (*logger).ops = table(&IMPORTED_OPS);
        Ok(())
    })
}

unsafe extern "C" fn end_import(_logger: *mut fid) -> c_int {
    status(|| {
        log::end_import();
        Ok(())
    })
}
