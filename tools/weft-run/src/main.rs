//! Runs an existing program on Weft, without changing the system. See weft-run(1).

#[path = "../../../src/backend/cards.rs"]
mod cards;
mod environment;
mod mpich;
mod open_mpi;
mod report;
mod supervise;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};
use std::{env, time};

use environment::Environment;
use report::Report;

const USAGE: &str = "\
Usage: weft-run [OPTION]... COMMAND [ARGUMENT]...

Runs COMMAND, and everything that it starts, with Weft in place of libfabric.so.1,
and has MPI use it between hosts.

      --local     use Weft within a host too
  -v, --verbose   print what each host uses
      --version   print Weft's version
  -h, --help      print this

  weft-run mpiexec -n 4 ./program";

const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
/// A package keeps them off `PATH`.
const OWN_TOOLS: [&str; 3] = ["fi_info", "fi_pingpong", "fi_strerror"];

#[derive(Default)]
struct Options {
    is_local: bool,
    is_verbose: bool,
    /// Open MPI is starting one rank through us.
    is_agent: bool,
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("weft-run: {error}");
        OWN_FAILURE.into()
    })
}

fn run() -> Result<ExitCode, String> {
    let (mut words, mut options) = (env::args_os().skip(1).peekable(), Options::default());
    while let Some(option) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
        match &*option.to_string_lossy() {
            "--" => break,
            "--local" => options.is_local = true,
            "-v" | "--verbose" => options.is_verbose = true,
            open_mpi::AGENT_OPTION => options.is_agent = true,
            "--version" => return print(concat!("weft-run (Weft) ", env!("CARGO_PKG_VERSION"))),
            "-h" | "--help" => return print(USAGE),
            unknown => return Err(format!("unknown option {unknown}; see weft-run --help")),
        }
    }
    let Some(program) = words.next() else {
        eprintln!("{USAGE}");
        return Ok(OWN_FAILURE.into());
    };
    launch(&options, program.into(), &words.collect::<Vec<_>>())
}

fn print(text: &str) -> Result<ExitCode, String> {
    io::Write::write_fmt(&mut io::stdout(), format_args!("{text}\n"))
        .map(|()| ExitCode::SUCCESS)
        .map_err(|error| format!("cannot write: {error}"))
}

fn launch(options: &Options, program: PathBuf, arguments: &[OsString]) -> Result<ExitCode, String> {
    let own_path = env::current_exe().map_err(|error| format!("cannot find itself: {error}"))?;
    let mut environment = Environment::inherited();
    let rank = environment.rank();
    if options.is_agent {
        open_mpi::prepare_rank(&mut environment);
    } else if rank.is_none() {
        environment.withdraw(|_| true);
    }
    preload(&mut environment, own_path.ancestors().nth(2).unwrap_or(Path::new("/")))?;
    if options.is_verbose {
        // Where each rank has a weft-run of its own, a host's ranks share only their parent.
        let now = time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let job = rank.map_or(format!("{}.{now}", process::id()), |_| parent_id().to_string());
        environment.set("WEFT_RUN_VERBOSE", job);
    }
    let is_own_tool = OWN_TOOLS.iter().any(|tool| program.as_os_str() == *tool);
    let is_watched = !is_own_tool && !options.is_agent && rank.is_none_or(|rank| rank == 0);
    let report = is_watched.then(|| Report::start(&mut environment)).flatten();
    if !options.is_agent {
        mpich::choose_weft(&mut environment, &program, options.is_local);
        open_mpi::choose_weft(&mut environment, arguments, options.is_local);
        open_mpi::forward(&mut environment, &own_path);
    }
    let mut command =
        Command::new(if is_own_tool { own_path.with_file_name(&program) } else { program.clone() });
    environment.apply(command.args(arguments));
    let error = match report {
        None => command.exec(),
        Some(report) => match supervise::run(command) {
            Err(error) => error,
            Ok(status) => {
                report.finish(status, rank.is_some(), options.is_local);
                return Ok(supervise::end_alike(status));
            }
        },
    };
    eprintln!("weft-run: {}: {error}", program.display());
    Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }.into())
}

/// Only preloading outranks a program's run path.
fn preload(environment: &mut Environment, prefix: &Path) -> Result<(), String> {
    let directory = prefix.join("lib");
    let library = directory.join("libfabric.so.1");
    if !library.is_file() {
        return Err(format!("{} is missing", library.display()));
    }
    // The loader splits LD_PRELOAD at colons and spaces, but LD_LIBRARY_PATH at colons and semicolons.
    let has = |byte| directory.as_os_str().as_encoded_bytes().contains(&byte);
    if has(b':') || has(b' ') && has(b';') {
        let path = directory.display();
        return Err(format!("the loader cannot use the path {path}; move the installation"));
    }
    if has(b' ') {
        environment.prepend("LD_PRELOAD", "libfabric-weft.so");
        environment.prepend("LD_LIBRARY_PATH", &directory);
    } else {
        environment.prepend("LD_PRELOAD", &library);
    }
    // oneCCL opens a file of its own by its path, unless it is given another.
    environment.suggest(&["CCL_OFI_LIBRARY_PATH", "I_MPI_OFI_LIBRARY"], &library);
    Ok(())
}
