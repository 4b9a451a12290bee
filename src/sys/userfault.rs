//! userfaultfd, for its events alone: they say when other pages take an address.
//!
//! Memory is registered for write protection and never protected, so no fault comes here. A thread
//! that changes it is held in the kernel until its event has been read.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use super::fd::{Fd, check};
use crate::error::{Error, Result};

// From `linux/userfaultfd.h`.
const USER_MODE_ONLY: i32 = 1;
const TYPE: u32 = 0xaa;
const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(TYPE, 0x3f);
const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(TYPE, 0);
const UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(TYPE, 1);
const WRITEPROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(TYPE, 6);
const CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(TYPE, 7);
const MODE_WP: u64 = 1 << 1;
const FEATURE_EVENTS: u64 = 1 << 2 | 1 << 3 | 1 << 6;
/// Asked for only as the mark of Linux 5.18. By then `is_changing` counts concurrent changes, and a
/// fork leaves pinned pages with the parent.
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;
const EVENT_REMAP: u8 = 0x14;

pub struct Userfault(Fd);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probed {
    /// One anonymous mapping holds the pages, some userfaultfd watches it, and ours is not changing.
    Watched,
    Unwatched,
    /// See `Userfault::is_changing`.
    Changing,
}

impl Userfault {
    /// A plain user may have one too, unless a seccomp filter forbids it.
    pub fn open() -> Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes only an integer, and returns a descriptor that nobody owns.
        let fd = Fd::open(|| unsafe {
            check(libc::syscall(libc::SYS_userfaultfd, flags))
                .map(|fd| OwnedFd::from_raw_fd(fd as RawFd))
        })?;
        let own = Self(fd);
        own.control(API, [TYPE.into(), FEATURE_EVENTS | FEATURE_EXACT_ADDRESS, 0, 0])?;
        Ok(own)
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    fn control(&self, request: libc::Ioctl, mut words: [u64; 4]) -> Result<()> {
        // SAFETY: no request here takes more words, or changes what memory holds.
        check(unsafe { libc::ioctl(self.raw(), request, words.as_mut_ptr()) }).map(drop)
    }

    /// `EBUSY` if another userfaultfd has any of them. Pages that we watch already are left alone.
    pub fn watch(&self, pages: &Range<usize>) -> Result<()> {
        self.control(REGISTER, [pages.start as u64, pages.len() as u64, MODE_WP, 0])
    }

    /// They may have been unmapped, or be another userfaultfd's by now. Older kernels would end its
    /// watch too, so they are claimed first. Returns whether they could be.
    pub fn unwatch(&self, pages: &Range<usize>) -> bool {
        let unregister =
            |()| self.control(UNREGISTER, [pages.start as u64, pages.len() as u64, 0, 0]);
        self.watch(pages).map(unregister).is_ok()
    }

    /// It touches no page: the kernel finds the mapping, and then objects that it has no file.
    pub fn probe(&self, pages: &Range<usize>) -> Probed {
        match self.control(CONTINUE, [pages.start as u64, pages.len() as u64, 0, 0]) {
            Err(Error::INVAL) => Probed::Watched,
            Err(Error::AGAIN) => Probed::Changing,
            _ => Probed::Unwatched,
        }
    }

    /// Whether an event may be unread. The kernel raises one only after it has unmapped the pages,
    /// when another thread may have the address already. It refuses this request from before that,
    /// and otherwise objects to the empty range.
    pub fn is_changing(&self) -> bool {
        self.control(WRITEPROTECT, [0; 4]) != Err(Error::INVAL)
    }

    /// The addresses of the next change, which this lets go on.
    pub fn next_change(&self) -> Result<Range<usize>> {
        let mut message = [0; 32];
        rustix::io::read(&self.0, &mut message)?;
        let [_, start, end, len]: [u64; 4] = zerocopy::transmute!(message);
        let end = if message[0] == EVENT_REMAP { start + len } else { end };
        Ok(start as usize..end as usize)
    }
}
