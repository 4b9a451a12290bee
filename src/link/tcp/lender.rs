//! Sending large messages with no copy: the socket borrows the program's pages.
//!
//! All of a user's pipes share one allowance of pages, and past it every new pipe is tiny. So the
//! process's endpoints share their pipes, and a pipe is large only while it is in use.
#![forbid(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::lane::SCRATCH_SIZE;
use crate::error::{Error, Result};
use crate::sys::fork::PerProcess;
use crate::sys::pipe::Pipe;
use crate::sys::socket::Socket;
use crate::sys::span::Local;

const PIPE_CAPACITY: usize = 512 << 10;

#[derive(Default)]
struct Pipes {
    /// Empty ones: as many as threads have needed at once.
    idle: Mutex<Vec<Pipe>>,
    /// The system has refused, and copying works just as well.
    is_refused: AtomicBool,
}

static PIPES: PerProcess<Pipes> = PerProcess::new();

/// Pages in a pipe, which must be sent or taken back.
pub struct Loan {
    pipe: Pipe,
    pub len: usize,
}

pub fn close_idle_pipes() {
    PIPES.existing().inspect(|pipes| pipes.idle.lock().clear());
}

fn note_failure(error: Error) {
    if matches!(error, Error::PERM | Error::NOSYS | Error::INVAL) {
        PIPES.get().is_refused.store(true, Relaxed);
    }
}

impl Loan {
    pub fn of(memory: &Local<'_>) -> Option<Self> {
        let pipes = Some(PIPES.get()).filter(|pipes| !pipes.is_refused.load(Relaxed))?;
        let idle = pipes.idle.lock().pop();
        let pipe = idle.or_else(|| Pipe::new().ok())?;
        if pipe.set_capacity(PIPE_CAPACITY).is_err() {
            pipes.idle.lock().push(pipe);
            return None;
        }
        let len = pipe.lend(memory).map_err(note_failure).ok()?;
        // The receiver checks a lent piece as it reads its end, which must not come with its start.
        (len > SCRATCH_SIZE).then_some(Self { pipe, len })
    }

    /// See `Pipe::send_to`.
    pub fn send_to(&self, socket: &Socket, more: bool) -> Result<usize> {
        match self.pipe.send_to(socket, self.len, more) {
            // A pending signal stops `splice`, even one that would not wait.
            Err(error @ (Error::INTR | Error::PERM | Error::NOSYS | Error::INVAL)) => {
                note_failure(error);
                Ok(0)
            }
            // A `splice` that has sent something swallows the error that stopped it.
            Ok(sent) if sent < self.len && socket.is_closed() => {
                socket.take_error().and(Err(Error::CONNRESET))
            }
            sent => sent,
        }
    }

    /// Empties the pipe, which holds exactly as many bytes as `unsent`.
    pub fn end(self, unsent: &mut [u8]) -> Result<()> {
        if !unsent.is_empty() {
            self.pipe.take_back(unsent)?;
        }
        if self.pipe.set_capacity(1).is_ok() {
            PIPES.get().idle.lock().push(self.pipe);
        }
        Ok(())
    }
}
