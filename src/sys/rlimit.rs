//! Resource limits that must be looked at beforehand.

use crate::error::{Error, Result};

/// `EFBIG` if making a file or a `memfd` this long would raise SIGXFSZ, which kills.
pub fn check_file_size(len: usize) -> Result<()> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` is a valid output.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    if len as libc::rlim_t <= limit.rlim_cur { Ok(()) } else { Err(Error::from_code(libc::EFBIG)) }
}
