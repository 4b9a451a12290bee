//! Hands the program's pages to a socket without copying them, by way of a pipe.

use std::mem::MaybeUninit;
use std::ptr;

use rustix::pipe::{self, PipeFlags, SpliceFlags};

use super::fd::{Fd, check};
use super::fork;
use super::socket::Socket;
use super::span::Local;
use crate::error::{Error, Result};

pub struct Pipe {
    output: Fd,
    input: Fd,
}

impl Pipe {
    pub fn new() -> Result<Self> {
        fork::with_descriptors(|descriptors| {
            let (output, input) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            let [output, input] = [output, input].map(|end| Fd::adopt(end, descriptors));
            Ok(Self { output, input })
        })
    }

    /// Growing fails where the user's pipes already hold as many pages as the system allows.
    pub fn set_capacity(&self, capacity: usize) -> Result<()> {
        Ok(pipe::fcntl_setpipe_size(&self.input, capacity).map(drop)?)
    }

    /// Puts references to as much of `memory` as fits in the pipe. Whoever reads those bytes in
    /// the end gets what the memory holds then.
    pub fn lend(&self, memory: &Local<'_>) -> Result<usize> {
        let (spans, flags) = (memory.spans(), libc::SPLICE_F_NONBLOCK);
        // SAFETY: `Span` is an `iovec`, and the kernel only reads the memory.
        let lent =
            unsafe { libc::vmsplice(self.input.raw(), spans.as_ptr().cast(), spans.len(), flags) };
        check(lent).map(|len| len as usize)
    }

    /// Moves up to `len` bytes to the socket; `more` is as in `Socket::send_more`. `splice` has no
    /// flag against SIGPIPE, so the signal is blocked meanwhile, and taken back if it was raised.
    pub fn send_to(&self, socket: &Socket, len: usize, more: bool) -> Result<usize> {
        let [mut sigpipe, mut before, mut pending] = [MaybeUninit::<libc::sigset_t>::zeroed(); 3];
        let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let flags =
            SpliceFlags::NONBLOCK | if more { SpliceFlags::MORE } else { SpliceFlags::empty() };
        // SAFETY: the sets are zeroed, and live through every call.
        unsafe {
            libc::sigaddset(sigpipe.as_mut_ptr(), libc::SIGPIPE);
            libc::pthread_sigmask(libc::SIG_BLOCK, sigpipe.as_ptr(), before.as_mut_ptr());
            if libc::sigismember(before.as_ptr(), libc::SIGPIPE) == 1 {
                libc::sigpending(pending.as_mut_ptr());
            }
            let sent = pipe::splice(&self.output, None, socket.fd(), None, len, flags);
            if sent != Ok(len) && libc::sigismember(pending.as_ptr(), libc::SIGPIPE) == 0 {
                libc::sigtimedwait(sigpipe.as_ptr(), ptr::null_mut(), &no_wait);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            Ok(sent?)
        }
    }

    /// Empties the pipe, which holds exactly as many bytes as `to`.
    pub fn take_back(&self, to: &mut [u8]) -> Result<()> {
        if rustix::io::read(&self.output, &mut *to)? == to.len() { Ok(()) } else { Err(Error::IO) }
    }
}
