//! Sending large messages with no copy: the socket borrows the program's pages.
#![forbid(unsafe_code)]

use super::channel::SCRATCH_SIZE;
use crate::error::{Error, Result};
use crate::sys::pipe::Pipe;
use crate::sys::socket::Socket;
use crate::sys::span::Local;

const PIPE_CAPACITY: usize = 512 << 10;

/// One pipe for an endpoint, made on first use and empty between calls.
#[derive(Default)]
pub struct Lender {
    pipe: Option<Pipe>,
    /// The system has refused, and copying works just as well.
    is_refused: bool,
}

impl Lender {
    /// How many bytes it has put in the pipe, which must be sent or taken back next.
    pub fn lend(&mut self, memory: &Local<'_>) -> Option<usize> {
        if self.pipe.is_none() && !self.is_refused {
            self.pipe = Pipe::new(PIPE_CAPACITY).ok();
        }
        // The receiver checks a lent piece as it reads its end, which must not come with its start.
        let lent = self
            .pipe
            .as_ref()
            .and_then(|pipe| pipe.lend(memory).ok())
            .filter(|&len| len > SCRATCH_SIZE);
        if lent.is_none() {
            self.give_up();
        }
        lent
    }

    fn give_up(&mut self) {
        *self = Self { pipe: None, is_refused: true };
    }

    /// See `Pipe::send_to`.
    pub fn send_to(&mut self, socket: &Socket, len: usize, more: bool) -> Result<usize> {
        match self.pipe.as_ref().ok_or(Error::IO)?.send_to(socket, len, more) {
            Err(Error::PERM | Error::NOSYS | Error::INVAL) => {
                self.is_refused = true;
                Ok(0)
            }
            sent => sent,
        }
    }

    /// Empties the pipe, which holds exactly as many bytes as `to`.
    pub fn take_back(&mut self, to: &mut [u8]) -> Result<()> {
        let taken =
            self.pipe.as_ref().filter(|_| !to.is_empty()).map_or(Ok(()), |pipe| pipe.take_back(to));
        if taken.is_err() || self.is_refused {
            self.give_up();
        }
        taken
    }
}
