//! Waiting for the command, so that whoever started us cannot tell us from it.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use nix::libc::SI_KERNEL;
use nix::sys::prctl;
use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, kill, raise, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getsid};

const PASSED_ON: [Signal; 9] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGXCPU];

pub fn run(mut command: Command) -> io::Result<ExitStatus> {
    let awaited = SigSet::from_iter(PASSED_ON) | SIGCHLD;
    let usual_mask = awaited.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC)?;
    // SAFETY: the default is no handler. Were it ignored, the command's status would be lost.
    unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
    // SAFETY: this process has one thread, and the closure makes only two system calls.
    unsafe {
        command.pre_exec(move || {
            prctl::set_pdeathsig(SIGKILL)?;
            Ok(usual_mask.thread_set_mask()?)
        })
    };
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        if let Ok(Some(received)) = signals.read_signal()
            && let Some(signal) = PASSED_ON.into_iter().find(|&it| it as u32 == received.ssi_signo)
            && !(received.ssi_code == SI_KERNEL && terminal_sends_to_all(signal))
        {
            kill(Pid::from_raw(child.id() as i32), signal)?;
        }
    }
}

/// Whether the command has had the signal too. A hang-up goes only to a session's leader.
fn terminal_sends_to_all(signal: Signal) -> bool {
    matches!(signal, SIGINT | SIGQUIT) || (signal == SIGHUP && getsid(None) != Ok(Pid::this()))
}

/// Dies of the command's signal, or gives its exit status.
pub fn end_alike(status: ExitStatus) -> ExitCode {
    let number = status.signal().unwrap_or_default();
    if let Ok(fatal) = Signal::try_from(number) {
        // A core of ours would replace the command's. If a step fails, the status still tells.
        let _ = prctl::set_dumpable(false);
        // SAFETY: the default is no handler.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = raise(fatal).and(SigSet::from(fatal).thread_unblock());
    }
    ExitCode::from(status.code().unwrap_or(128 + number) as u8)
}
