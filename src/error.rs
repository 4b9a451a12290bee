//! The one error type. It becomes a negative number only at the C edge.

use std::num::NonZeroI32;
use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A positive `FI_E*` code. Whoever detects a failure logs the details; the code travels alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error(NonZeroI32);

macro_rules! errors {
    ($($name:ident = $code:expr,)*) => {
        impl Error {
            $(pub const $name: Self = Self::from_code($code);)*

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(concat!("FI_E", stringify!($name))),)*
                    _ => None,
                }
            }
        }
    };
}

errors! {
    PERM = libc::EPERM,
    NOENT = libc::ENOENT,
    INTR = libc::EINTR,
    IO = libc::EIO,
    AGAIN = libc::EAGAIN,
    NOMEM = libc::ENOMEM,
    ACCES = libc::EACCES,
    FAULT = libc::EFAULT,
    BUSY = libc::EBUSY,
    NODEV = libc::ENODEV,
    INVAL = libc::EINVAL,
    MFILE = libc::EMFILE,
    NOSPC = libc::ENOSPC,
    NOSYS = libc::ENOSYS,
    NOMSG = libc::ENOMSG,
    NODATA = libc::ENODATA,
    PROTO = libc::EPROTO,
    OVERFLOW = libc::EOVERFLOW,
    MSGSIZE = libc::EMSGSIZE,
    NOPROTOOPT = libc::ENOPROTOOPT,
    OPNOTSUPP = libc::EOPNOTSUPP,
    ADDRINUSE = libc::EADDRINUSE,
    ADDRNOTAVAIL = libc::EADDRNOTAVAIL,
    CONNABORTED = libc::ECONNABORTED,
    CONNRESET = libc::ECONNRESET,
    ISCONN = libc::EISCONN,
    NOTCONN = libc::ENOTCONN,
    SHUTDOWN = libc::ESHUTDOWN,
    TIMEDOUT = libc::ETIMEDOUT,
    CONNREFUSED = libc::ECONNREFUSED,
    HOSTUNREACH = libc::EHOSTUNREACH,
    ALREADY = libc::EALREADY,
    REMOTEIO = libc::EREMOTEIO,
    CANCELED = libc::ECANCELED,
    KEYREJECTED = libc::EKEYREJECTED,
    OTHER = 256,
    TOOSMALL = 257,
    OPBADSTATE = 258,
    AVAIL = 259,
    BADFLAGS = 260,
    NOEQ = 261,
    DOMAIN = 262,
    NOCQ = 263,
    TRUNC = 265,
    NOKEY = 266,
    NOAV = 267,
}

impl Error {
    /// Takes a code of either sign. Zero, which is no error, becomes `FI_EOTHER`.
    pub const fn from_code(code: i32) -> Self {
        match NonZeroI32::new(code.saturating_abs()) {
            Some(code) => Self(code),
            None => Self::from_code(256),
        }
    }

    pub const fn code(self) -> i32 {
        self.0.get()
    }

    pub fn last_os_error() -> Self {
        io::Error::last_os_error().into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Self::IO, Self::from_code)
    }
}

impl From<rustix::io::Errno> for Error {
    #[inline]
    fn from(error: rustix::io::Errno) -> Self {
        Self::from_code(error.raw_os_error())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "errno {}", self.code()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.code() < Self::OTHER.code() {
            io::Error::from_raw_os_error(self.code()).fmt(f)
        } else {
            fmt::Debug::fmt(self, f)
        }
    }
}

/// An error that still has its explanation, on its way to the one place that reports it.
#[derive(Clone, Debug)]
pub struct Failure {
    pub error: Error,
    pub cause: String,
}

impl Failure {
    pub fn new(error: Error, cause: impl Into<String>) -> Self {
        Self { error, cause: cause.into() }
    }

    /// Adds why the next way failed too.
    pub fn and(self, next: &Self) -> Self {
        Self { cause: format!("{}, and {}", self.cause, next.cause), ..self }
    }
}
