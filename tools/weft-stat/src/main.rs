//! Shows what a running program's endpoints are doing. See weft-stat(1).

mod mirror;
mod sample;
mod show;
mod waits;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use serde_json::json;

use sample::Sample;

const USAGE: &str = "\
Usage: weft-stat [OPTION]... PID...

Shows each process's endpoints, peers, traffic and waiting operations.
Given several ranks of a job, it also says which of them waits for which.

      --watch     refresh every second
      --json      print one line of JSON for each refresh
      --version   print Weft's version
  -h, --help      print this
";

/// Between the two samples that a rate comes from.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const WATCH_PAUSE: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("weft-stat: {error}");
        ExitCode::FAILURE
    })
}

fn print(text: &str) -> Result<ExitCode, String> {
    let written = io::stdout().write_all(text.as_bytes());
    written.map(|()| ExitCode::SUCCESS).map_err(|error| format!("cannot write: {error}"))
}

fn run() -> Result<ExitCode, String> {
    let (mut watches, mut is_json, mut is_child, mut pids) = (false, false, false, Vec::new());
    for word in env::args_os().skip(1) {
        match &*word.to_string_lossy() {
            "--watch" => watches = true,
            "--json" => is_json = true,
            mirror::OPTION => is_child = true,
            "--version" => {
                return print(concat!("weft-stat (Weft) ", env!("CARGO_PKG_VERSION"), "\n"));
            }
            "-h" | "--help" => return print(USAGE),
            pid => pids.push(
                pid.parse::<u32>().map_err(|_| format!("{pid} is no option and no process id"))?,
            ),
        }
    }
    match pids[..] {
        [] => Err(format!("no process is named\n{USAGE}")),
        [pid] if is_child => print(&mirror::describe(pid)?),
        _ => report(&pids, watches, is_json),
    }
}

/// A process that cannot be read is named, and left out from then on.
fn report(pids: &[u32], watches: bool, is_json: bool) -> Result<ExitCode, String> {
    let take = |pid| Sample::take(pid).inspect_err(|why| eprint!("{why}")).ok();
    let mut samples: Vec<_> = pids.iter().copied().filter_map(take).collect();
    let mut pause = FIRST_PAUSE;
    while !samples.is_empty() {
        thread::sleep(std::mem::replace(&mut pause, WATCH_PAUSE));
        samples =
            samples.iter().filter_map(|it| Some(take(it.pid)?.with_rates_since(it))).collect();
        let processes: Vec<_> = samples.iter().map(Sample::to_json).collect();
        let waits = waits::find(&processes);
        if is_json {
            print(&format!("{}\n", json!({ "processes": processes, "waits": waits })))?;
        } else {
            let clear = if watches && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
            print(&format!("{clear}{}", show::text(&processes, &waits)))?;
        }
        if !watches {
            break;
        }
    }
    Ok(if samples.len() == pids.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
