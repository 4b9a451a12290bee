//! What `weft-run` is told, so that it can say why a job did not use this library.

use std::path::PathBuf;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::pthread_mutex::PthreadMutex;
use crate::sys::socket::Socket;
use crate::sys::{cancel, environment, kernel_file};

/// How far a process has come. `tools/weft-run` looks for these names in its directory.
#[derive(Clone, Copy)]
pub enum Milestone {
    Asked,
    Answered,
    External,
    Backend,
    Opened,
    Sent,
}

const NAMES: [&str; 6] = ["asked", "answered", "external", "backend", "opened", "sent"];

static DIRECTORY: PthreadMutex<Option<PathBuf>> = PthreadMutex::new(None);

/// Only `Asked` reads the environment, as the others may come on the library's own threads.
pub fn note(milestone: Milestone) {
    static NOTED: AtomicU8 = AtomicU8::new(0);
    let bit = 1 << milestone as u8;
    if NOTED.load(Relaxed) & bit != 0 {
        return;
    }
    NOTED.fetch_or(bit, Relaxed);
    if let Milestone::Asked = milestone {
        let directory = environment::variable("WEFT_RUN_REPORT").map(PathBuf::from);
        DIRECTORY.with(|own| *own = directory);
    }
    if let Some(directory) = DIRECTORY.with(|own| own.clone()) {
        // A directory takes no descriptor. Another rank may have made it, or this host may not see it.
        let _ = std::fs::create_dir(directory.join(NAMES[milestone as usize]));
    }
}

/// Under `weft-run -v`, has the first endpoint of the job on this host say what it uses.
pub fn introduce(describe: impl FnOnce() -> String) {
    static CLAIM: PthreadMutex<Option<Socket>> = PthreadMutex::new(None);
    let Some(job) = environment::variable("WEFT_RUN_VERBOSE") else { return };
    let _shield = cancel::shield();
    let host = kernel_file::read("/proc/sys/kernel/hostname").unwrap_or_default();
    // One process can have an abstract name, and it leaves nothing behind.
    let name = format!("\0weft-run:{}:{host}", job.display());
    let address = [&(libc::AF_UNIX as u16).to_ne_bytes(), name.as_bytes()].concat();
    let socket = Socket::new(libc::AF_UNIX, libc::SOCK_DGRAM);
    if let Ok(socket) = socket.and_then(|socket| socket.bind(&address).map(|()| socket)) {
        CLAIM.with(|claim| *claim = Some(socket));
        let version = env!("CARGO_PKG_VERSION");
        let line = format!("weft-run: {}: Weft {version}, {}\n", host.trim(), describe());
        super::log::write_line(std::io::stderr(), &line);
    }
}
