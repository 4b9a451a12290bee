//! What the user must hear whatever the log level: data that is lost, or a limit that stalls a job.
#![forbid(unsafe_code)]

use std::fmt::Arguments;
use std::io::Write;

use super::log::{Level, Source, Subsystem, Topic};

/// A warning in the log if that is on, or else a line on standard error.
#[cold]
pub fn alert(text: Arguments<'_>) {
    let topic = Topic { source: Source::Core, level: Level::Warn, subsystem: Subsystem::EpData };
    if topic.is_wanted() {
        return topic.write("alert", line!(), text);
    }
    // The simulation loses connections by the thousand.
    if cfg!(any(test, fuzzing)) {
        return;
    }
    // One write, because many processes share one terminal.
    let line = format!("weft: {}: {text}\n", std::process::id());
    let _ = std::io::stderr().write_all(line.as_bytes());
}
