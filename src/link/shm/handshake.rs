//! The hellos of the shm link, and the memory that comes with them.
//!
//! Memory is passed as descriptors. Those in flight count against one limit for all of a user's
//! processes, and peers that are computing can use it up. A hello then only names the files, for
//! the peer to open in `/proc`. In case it cannot, the descriptors follow when there is room.
#![forbid(unsafe_code)]

use zerocopy::transmute;

use super::layout::{Home, Pair};
use super::spill::{Reader, Writer};
use crate::error::{Error, Result};
use crate::limits::PEER_OVERFLOW;
use crate::link::api::{Identity, LaneError, Violation};
use crate::link::hello::{HELLO_SIZE, Hello, Whereabouts};
use crate::sys::fd::Fd;
use crate::sys::shared::{self, FileName, Mapping};
use crate::sys::socket::{PassedFds, Socket};
use crate::sys::window::{GRAIN, Window};

const SPILLS_AT: usize = size_of::<Pair>().next_multiple_of(GRAIN);
const WITH_SPILLS: usize = SPILLS_AT + 2 * PEER_OVERFLOW;

/// A lane's file, mapped: its rings and, unless `ulimit -f` forbids them, its spills.
pub struct Memory {
    pub pair: Mapping<Pair>,
    pub spills: Option<(Writer, Reader)>,
}

impl Memory {
    pub fn create() -> Result<(Self, Fd)> {
        let create = |len| shared::create_file(c"weft-channel", len);
        let fd = create(WITH_SPILLS).or_else(|_| create(size_of::<Pair>()))?;
        Ok((Self::attach(&fd, true)?, fd))
    }

    pub fn attach(fd: &Fd, attempt: bool) -> Result<Self> {
        if shared::sealed_size(fd)? != WITH_SPILLS {
            return Ok(Self { pair: Mapping::attach(fd)?, spills: None });
        }
        let window = |back: bool| {
            Window::new(fd, SPILLS_AT + usize::from(back) * PEER_OVERFLOW, PEER_OVERFLOW)
        };
        let spills = (Writer::new(window(!attempt)?), Reader::new(window(attempt)?));
        Ok(Self { pair: Mapping::attach_start(fd)?, spills: Some(spills) })
    }
}

pub fn is_over_allowance(error: Error) -> bool {
    error.code() == libc::ETOOMANYREFS
}

/// Returns whether the descriptors went with the hello.
pub fn greet(socket: &Socket, hello: Hello, fds: &[&Fd]) -> Result<bool> {
    match socket.send_with_fds(&hello.encode(), fds) {
        Err(error) if is_over_allowance(error) => {}
        sent => return sent.map(|_| true),
    }
    socket.send(&Hello { whereabouts: name_files(fds)?, ..hello }.encode()).map(|_| false)
}

fn name_files(fds: &[&Fd]) -> Result<Whereabouts> {
    let mut names = [FileName::default(); 2];
    for (name, fd) in names.iter_mut().zip(fds) {
        *name = FileName::of(fd)?;
    }
    Ok(transmute!(names))
}

/// Opens the files that a hello names.
fn fetch(socket: &Socket, whereabouts: &Whereabouts) -> Result<PassedFds> {
    let pid = socket.own_users_peer()?.ok_or(Error::NOENT)?;
    let names: [FileName; 2] = transmute!(*whereabouts);
    let given = names.into_iter().filter(|&name| name != FileName::default());
    given.map(|name| name.open_in(pid)).collect()
}

/// The peer, once it has greeted us.
pub struct Remote {
    pub identity: Identity,
    pub home: Mapping<Home>,
    pub bell_bit: usize,
}

impl Remote {
    /// Reads a hello, if one has come. Any descriptors after the home segment's are returned.
    pub fn read(socket: &Socket) -> Result<Option<(Self, PassedFds)>, LaneError> {
        let cannot_take = |error| LaneError::os("cannot take its shared memory", error);
        let mut bytes = [0; HELLO_SIZE];
        loop {
            let received = match socket.receive_with_fds(&mut bytes) {
                // A reset is reported ahead of what the peer sent before it.
                Err(Error::CONNRESET) => socket.receive_with_fds(&mut bytes),
                received => received,
            };
            let (len, mut fds) = match received {
                Err(Error::AGAIN) => return Ok(None),
                Ok((0, _)) => {
                    return Err(LaneError::new(Error::CONNRESET, "it left before the handshake"));
                }
                // It has our memory, and is waking us before we have its own.
                Ok((1, _)) if bytes[0] == 0 => continue,
                received => received.map_err(cannot_take)?,
            };
            let hello = Hello::decode(&bytes[..len])?.ok_or(Violation("a short greeting"))?;
            if fds.is_empty() && hello.whereabouts != Whereabouts::default() {
                fds = match fetch(socket, &hello.whereabouts) {
                    Err(Error::MFILE) => return Err(cannot_take(Error::MFILE)),
                    Err(_) => continue,
                    Ok(fds) => fds,
                };
            }
            let home = fds.pop_at(0).ok_or(Violation("a greeting with no memory"))?;
            let home = Mapping::attach(&home)
                .map_err(|error| LaneError::os("cannot map its memory", error))?;
            let (identity, bell_bit) = (hello.identity, hello.detail.into());
            return Ok(Some((Self { identity, home, bell_bit }, fds)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_on_the_wire_are_fixed() {
        use std::os::unix::fs::MetadataExt;
        let fd = shared::create_file(c"named", 1).unwrap();
        let inode = std::fs::metadata(format!("/proc/self/fd/{}", fd.raw())).unwrap().ino();
        let words = [fd.raw() as u64, inode, 0, 0].map(u64::to_le_bytes);
        assert_eq!(name_files(&[&fd]).unwrap(), words.as_flattened());
    }
}
