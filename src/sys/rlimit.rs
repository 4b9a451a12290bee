//! Resource limits that must be looked at beforehand.
#![forbid(unsafe_code)]

use rustix::process::{Resource, getrlimit};

use crate::error::{Error, Result};

/// `EFBIG` if making a file or a `memfd` this long would raise SIGXFSZ, which kills.
pub fn check_file_size(len: usize) -> Result<()> {
    let fits = getrlimit(Resource::Fsize).current.is_none_or(|limit| len as u64 <= limit);
    if fits { Ok(()) } else { Err(Error::from_code(libc::EFBIG)) }
}

/// Whether a new descriptor shows that half of those allowed are free. The lowest is given first.
pub fn is_in_lower_half(fd: std::os::fd::RawFd) -> bool {
    getrlimit(Resource::Nofile).current.is_none_or(|limit| (fd as u64) < limit / 2)
}

/// What `ulimit -l` says, in bytes.
pub fn locked_memory() -> usize {
    getrlimit(Resource::Memlock).current.map_or(usize::MAX, |limit| limit as usize)
}
