//! The settings for MPICH and Intel MPI. Their launchers pass the environment to other hosts.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::environment::Environment;

pub fn choose_weft(environment: &mut Environment, program: &Path, is_local: bool) {
    if !lacks_ofi(environment, program) {
        suggest(environment, &["CH4_NETMOD"], "ofi");
    }
    if is_local {
        suggest(environment, &["NOLOCAL", "NO_LOCAL"], "1");
        environment.suggest(&["I_MPI_FABRICS"], "ofi");
    }
}

/// MPICH reads each setting under three prefixes.
fn suggest(environment: &mut Environment, spellings: &[&str], value: &str) {
    let prefixed = |prefix| spellings.iter().map(move |name| format!("{prefix}{name}"));
    let names: Vec<_> =
        ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_"].into_iter().flat_map(prefixed).collect();
    environment.suggest(&names.iter().map(String::as_str).collect::<Vec<_>>(), value);
}

/// An MPICH that was built only for UCX would not start if it were told to use ofi. This asks the
/// one beside the command, or else the one on `PATH`.
fn lacks_ofi(environment: &Environment, program: &Path) -> bool {
    let path: Vec<_> = env::split_paths(environment.get("PATH").unwrap_or_default()).collect();
    let has_directory = program.components().count() > 1;
    let on_path = || path.iter().map(|it| it.join(program)).find(|it| it.is_file());
    let found = if has_directory { Some(program.into()) } else { on_path() };
    let beside = found.and_then(|it| Some(fs::canonicalize(it).ok()?.parent()?.to_owned()));
    let tool = beside.iter().chain(&path).map(|it| it.join("mpichversion")).find(|it| it.is_file());
    let answer = tool.and_then(|tool| Command::new(tool).arg("--device").output().ok());
    answer.is_some_and(|answer| {
        let device = String::from_utf8_lossy(&answer.stdout);
        device.contains("ch4:") && !device.contains("ofi")
    })
}
