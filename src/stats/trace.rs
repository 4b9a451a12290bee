//! `FI_HOOK=trace`: a line for each operation and completion, or a timeline of them.

use std::fmt::{Display, Write};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;

use crate::config::alert::{alert, alert_once, trace};
use crate::config::{hooks, settings};
use crate::sys::fork::PerProcess;
use crate::sys::once::Once;
use crate::sys::{cancel, kernel_file, thread};

/// It is written over by each event, so that the file is whole whenever the process ends.
const ENDING: &str = "\n]\n";

/// Settled when the first endpoint or queue opens.
pub fn is_on() -> bool {
    static IS_ON: Once<bool> = Once::new();
    *IS_ON.get_or_init(hooks::settle_trace)
}

#[derive(Clone, Copy)]
pub enum Phase {
    /// An operation that is going to have a completion.
    Begin,
    End,
    Instant,
}

pub struct Event {
    name: &'static str,
    microseconds: u128,
    /// It pairs an operation with its completion.
    pub context: usize,
    fields: Vec<(&'static str, String)>,
}

impl Event {
    pub fn now(name: &'static str) -> Self {
        // The time of day, so that the files of several hosts line up.
        let microseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        Self { name, microseconds, context: 0, fields: Vec::new() }
    }

    /// No value may need escaping in JSON.
    pub fn add(&mut self, name: &'static str, value: impl Display) {
        self.fields.push((name, value.to_string()));
    }

    /// `kind` is the same for an operation and its completion.
    pub fn record(mut self, kind: &str, phase: Phase) {
        static TIMELINE: PerProcess<Mutex<Option<Option<Timeline>>>> = PerProcess::new();
        if self.context != 0 {
            self.add("context", format!("{:#x}", self.context));
        }
        let _shield = cancel::shield();
        let mut timeline = TIMELINE.get().lock();
        if let Some(timeline) = timeline.get_or_insert_with(Timeline::open) {
            return timeline.append(&self.json(kind, phase));
        }
        drop(timeline);
        let fields: String = self.fields.iter().map(|(name, it)| format!(" {name}={it}")).collect();
        trace(format_args!("{}{fields}", self.name));
    }

    /// In the Trace Event Format.
    fn json(&self, kind: &str, phase: Phase) -> String {
        let Self { name, microseconds, context, fields } = self;
        let phase = match phase {
            Phase::Begin if *context != 0 => 'b',
            Phase::End if *context != 0 => 'e',
            _ => 'i',
        };
        let (process, thread) = (std::process::id(), thread::id());
        let mut text = format!(
            r#"{{"name":"{kind}","cat":"weft","ph":"{phase}","ts":{microseconds},"pid":{process},"#
        );
        let _ = write!(text, r#""tid":{thread},"id2":{{"local":"{context:#x}"}},"args":{{"#);
        for (name, value) in fields {
            let _ = write!(text, r#""{name}":"{value}","#);
        }
        text + &format!(r#""{}":"{name}"}}}}"#, if phase == 'e' { "end" } else { "call" })
    }
}

struct Timeline {
    file: File,
    len: u64,
}

impl Timeline {
    fn open() -> Option<Self> {
        let host = kernel_file::read("/proc/sys/kernel/hostname").unwrap_or_default();
        let name = format!("weft-{}-{}.json", host.trim(), std::process::id());
        let path = Path::new(&settings::TRACE_DIR.get()?).join(name);
        let complain = |error: &_| alert(format_args!("cannot create {}: {error}", path.display()));
        File::create_new(&path).inspect_err(complain).ok().map(|file| Self { file, len: 0 })
    }

    fn append(&mut self, event: &str) {
        let text = format!("{}\n{event}{ENDING}", if self.len == 0 { '[' } else { ',' });
        match self.file.write_all_at(text.as_bytes(), self.len) {
            Ok(()) => self.len += (text.len() - ENDING.len()) as u64,
            Err(error) => alert_once(&format!("the timeline is missing events: {error}")),
        }
    }
}
