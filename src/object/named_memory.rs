//! Memory that one user's processes find by name, and that ends with the last of them.
//!
//! The name is an abstract socket. Whoever connects is sent the memory and the listening socket
//! itself, and from then on answers too, so it does not matter which process leaves first.
#![forbid(unsafe_code)]

use std::ops::Deref;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::worker::Worker;
use crate::error::{Error, Result};
use crate::sys::fd::Fd;
use crate::sys::poll::{EventFd, interest, wait_or_nap, wait_readable};
use crate::sys::rlimit;
use crate::sys::shared::{Mapping, Plain};
use crate::sys::socket::Socket;

/// How long to wait for holders that do not answer, such as stopped ones.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(1);

struct Door {
    memory: Fd,
    listener: Socket,
    closing: EventFd,
}

impl Door {
    fn serve(&self) {
        loop {
            let mut fds =
                [self.listener.raw(), self.closing.raw()].map(|fd| interest(fd, libc::POLLIN));
            // Neither of the calls below blocks, so a wait that failed does no harm.
            let _ = wait_or_nap(&mut fds, None);
            if self.closing.clear() {
                return;
            }
            // Another holder may have been quicker, or descriptors may have run out.
            if self.admit().is_err() {
                sleep(RETRY_PAUSE);
            }
        }
    }

    fn admit(&self) -> Result<usize> {
        let guest = self.listener.accept()?;
        guest.own_users_peer()?;
        guest.send_with_fds(&[0], &[&self.memory, self.listener.fd()])
    }
}

pub struct NamedMemory<T: Plain> {
    mapping: Mapping<T>,
    door: Arc<Door>,
    doorman: Option<Worker>,
}

impl<T: Plain> NamedMemory<T> {
    /// Finds the memory at the socket `address`. If there is none, makes it with `prepare`, or
    /// without that fails with `FI_ENOENT`.
    pub fn open(address: &[u8], prepare: Option<fn(&T) -> Result<()>>) -> Result<Self> {
        let deadline = Instant::now() + PATIENCE;
        let (mapping, memory, listener) = loop {
            let outcome = match (Self::find(address, deadline), prepare) {
                (Err(Error::CONNREFUSED), Some(prepare)) => Self::create(address, prepare),
                (Err(Error::CONNREFUSED), None) => Err(Error::NOENT),
                (outcome, _) => outcome,
            };
            match outcome {
                // A first holder is arriving, or the last is leaving.
                Err(Error::ADDRINUSE | Error::CONNRESET | Error::AGAIN | Error::INTR) => {
                    if Instant::now() >= deadline {
                        return Err(Error::TIMEDOUT);
                    }
                    sleep(RETRY_PAUSE);
                }
                outcome => break outcome?,
            }
        };
        let door = Arc::new(Door { memory, listener, closing: EventFd::new()? });
        let served = Arc::clone(&door);
        let doorman = Worker::spawn("weft-shared-av", move || served.serve())?;
        Ok(Self { mapping, door, doorman: Some(doorman) })
    }

    fn find(address: &[u8], deadline: Instant) -> Result<(Mapping<T>, Fd, Socket)> {
        let socket = Socket::new(libc::AF_UNIX, libc::SOCK_SEQPACKET)?;
        socket.connect(address)?;
        socket.own_users_peer()?;
        wait_readable(socket.raw(), Some(deadline.saturating_duration_since(Instant::now())))?;
        let (_, fds) = socket.receive_with_fds(&mut [0])?;
        let [memory, listener] = fds.into_inner().or(Err(Error::CONNRESET))?;
        Ok((Mapping::attach(&memory)?, memory, listener.into()))
    }

    fn create(address: &[u8], prepare: fn(&T) -> Result<()>) -> Result<(Mapping<T>, Fd, Socket)> {
        rlimit::check_file_size(size_of::<T>())?;
        let (mapping, memory) = Mapping::create(c"weft-shared-av")?;
        prepare(&mapping)?;
        let listener = Socket::new(libc::AF_UNIX, libc::SOCK_SEQPACKET)?;
        listener.bind(address)?;
        listener.listen()?;
        Ok((mapping, memory, listener))
    }
}

impl<T: Plain> Deref for NamedMemory<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.mapping
    }
}

impl<T: Plain> Drop for NamedMemory<T> {
    fn drop(&mut self) {
        if let Some(doorman) = self.doorman.take() {
            doorman.stop(|| self.door.closing.signal());
        }
    }
}
