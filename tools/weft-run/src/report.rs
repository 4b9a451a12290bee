//! Finding out whether the job used Weft. The library's side is `src/config/launcher.rs`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::{env, path};

use tempfile::{Builder, TempDir};

use crate::environment::Environment;

const DIRECTORY: &str = "WEFT_RUN_REPORT";

/// A directory in which the ranks mark how far they have come.
pub struct Report(TempDir);

impl Report {
    /// `None` if an outer weft-run is watching, or nothing can be written.
    pub fn start(environment: &mut Environment) -> Option<Self> {
        if environment.get(DIRECTORY).is_some() {
            return None;
        }
        // Other hosts usually see the home directory.
        let places =
            environment.get("HOME").map(PathBuf::from).into_iter().chain([env::temp_dir()]);
        let make = |place| Builder::new().prefix(".weft-run.").tempdir_in(path::absolute(place)?);
        let directory = places.map(make).find_map(Result::ok)?;
        environment.set(DIRECTORY, directory.path());
        Some(Self(directory))
    }

    /// Says why nothing went through Weft, if so. `is_rank` means that only rank 0 was watched.
    pub fn finish(self, status: ExitStatus, is_rank: bool, is_local: bool) {
        let reached = |milestone| self.0.path().join(milestone).exists();
        // Whoever killed a job knows why it sent nothing. The back end's sends cannot be seen.
        let reason = if reached("sent") || reached("backend") || status.code().is_none() {
            return;
        } else if reached("external") {
            "the job chose an external provider; FI_PROVIDER=hybrid overrides that"
        } else if reached("opened") && !status.success() {
            "the job failed before its first message"
        } else if reached("opened") && is_local {
            "the ranks had nothing to send, or a setting of yours keeps MPI on another transport"
        } else if reached("opened") {
            "MPI uses its own shared memory within a host; weft-run --local changes that"
        } else if reached("answered") {
            "the program looked at the providers and took none; see FI_PROVIDER and the MPI's settings"
        } else if reached("asked") {
            "no provider matched what the program asked for; FI_LOG_LEVEL=warn says why"
        } else if is_local {
            "no process called libfabric; the MPI may lack it, have a copy linked in, or be set to use \
             another transport"
        } else {
            "no process called libfabric; on one host try weft-run --local, or else the MPI may lack it, \
             have a copy linked in, or be set to use another transport"
        };
        let subject = if is_rank { "rank 0 sent nothing" } else { "no rank sent anything" };
        // The command's status matters more than this line.
        let _ = writeln!(io::stderr(), "weft-run: {subject} through Weft: {reason}");
    }
}
