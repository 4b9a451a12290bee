//! What the user must hear whatever the log level: data that is lost, or a limit that stalls a job.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt::Arguments;

use super::log::{Level, Subsystem, Topic, WARNING, write_line};
use crate::sys::pthread_mutex::PthreadMutex;

const TOPIC: Topic = Topic { subsystem: Subsystem::EpData, ..WARNING };

/// A warning in the log if that is on, or else a line on standard error.
#[cold]
pub fn alert(text: Arguments<'_>) {
    if TOPIC.is_wanted() { TOPIC.write("alert", line!(), text) } else { echo(text) }
}

/// For a fault in the settings, which every call of `fi_getinfo` finds again.
pub fn alert_once(text: &str) {
    static TOLD: PthreadMutex<BTreeSet<String>> = PthreadMutex::new(BTreeSet::new());
    if TOLD.with(|told| told.insert(text.into())) {
        alert(format_args!("{text}"));
    }
}

/// A line on standard error, for what the log has been told already, unless the log is on.
#[cold]
pub fn echo(text: Arguments<'_>) {
    // The simulation loses connections by the thousand.
    if !TOPIC.is_wanted() && !cfg!(any(test, fuzzing)) {
        print(text);
    }
}

/// A line that the user has asked for: in the log if that takes traces, or else on standard error.
pub fn trace(text: Arguments<'_>) {
    let topic = Topic { level: Level::Trace, ..TOPIC };
    if topic.is_wanted() { topic.write("trace", line!(), text) } else { print(text) }
}

fn print(text: Arguments<'_>) {
    write_line(std::io::stderr(), &format!("weft: {}: {text}\n", std::process::id()));
}
