//! The Unix socket that stands for an endpoint's address.
#![forbid(unsafe_code)]

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::Shard;
use crate::sys::fork;
use crate::sys::socket::Socket;

const SUN_PATH_SIZE: usize = 108;

/// Abstract, and so gone with its process, unless a directory is given.
pub struct SocketName {
    sockaddr: Vec<u8>,
    file: Option<PathBuf>,
}

impl SocketName {
    pub fn of(address: &Address, shard: Shard, directory: Option<&Path>) -> Result<Self> {
        // No address has a control character.
        let address = if shard == 0 { address.to_string() } else { format!("{address}\t{shard}") };
        let mut sockaddr = (libc::AF_UNIX as u16).to_ne_bytes().to_vec();
        let file = directory.map(|directory| {
            // An address may hold slashes, and a path has little room.
            let digest = Sha256::digest(&address);
            let digits: String = digest[..10].iter().map(|byte| format!("{byte:02x}")).collect();
            directory.join(format!("weft-{digits}"))
        });
        match &file {
            Some(file) if file.as_os_str().len() >= SUN_PATH_SIZE => {
                return Err(Error::from_code(libc::ENAMETOOLONG));
            }
            Some(file) => sockaddr.extend(file.as_os_str().as_bytes()),
            None => sockaddr.extend(format!("\0weft:{address}").bytes()),
        }
        Ok(Self { sockaddr, file })
    }

    pub fn attempt(&self) -> Result<Socket> {
        let socket = new_socket()?;
        match socket.connect(&self.sockaddr) {
            Ok(()) => Ok(socket),
            Err(Error::NOENT) => Err(Error::CONNREFUSED),
            Err(Error::CONNREFUSED) => {
                self.remove_stale_file();
                Err(Error::CONNREFUSED)
            }
            Err(error) => Err(error),
        }
    }

    /// A killed process cannot remove its socket file, so whoever finds it dead does.
    fn remove_stale_file(&self) {
        let is_socket =
            |file: &&PathBuf| file.metadata().is_ok_and(|found| found.file_type().is_socket());
        if let Some(file) = self.file.as_ref().filter(is_socket) {
            let _ = std::fs::remove_file(file);
        }
    }

    /// Removes the file of a peer that has died, and leaves that of one that is alive.
    pub fn clean_up(&self) {
        if self.file.is_some() {
            let _ = self.attempt();
        }
    }

    pub fn listen(self) -> Result<Listening> {
        self.clean_up();
        let socket = new_socket()?;
        socket.bind(&self.sockaddr)?;
        let listening = Listening { socket, file: self.file, generation: fork::generation() };
        listening.socket.listen()?;
        Ok(listening)
    }
}

fn new_socket() -> Result<Socket> {
    Socket::new(libc::AF_UNIX, libc::SOCK_SEQPACKET)
}

pub struct Listening {
    pub socket: Socket,
    file: Option<PathBuf>,
    generation: u32,
}

impl Drop for Listening {
    fn drop(&mut self) {
        if let Some(file) = self.file.as_ref().filter(|_| self.generation == fork::generation()) {
            let _ = std::fs::remove_file(file);
        }
    }
}
