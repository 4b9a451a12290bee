//! Non-blocking sockets. No call raises SIGPIPE or is a cancellation point.

use std::mem::{MaybeUninit, size_of};
use std::os::fd::RawFd;
use std::ptr;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::fd::{Fd, check};
use super::span::{Local, LocalMut, Span};
use super::{fork, poll};
use crate::error::{Error, Result};
use crate::limits::IOV_LIMIT;

const CREATE_FLAGS: i32 = libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT;
const MOST_PASSED: usize = 2;

pub type PassedFds = ArrayVec<Fd, MOST_PASSED>;

#[derive(Debug)]
pub struct Socket(Fd);

#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fds: [RawFd; MOST_PASSED],
}

impl Socket {
    pub fn new(family: i32, kind: i32) -> Result<Self> {
        // SAFETY: the call takes only integers, and the descriptor is new.
        unsafe { Fd::open(|| libc::socket(family, kind | CREATE_FLAGS, 0)) }.map(Self)
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    pub fn fd(&self) -> &Fd {
        &self.0
    }

    /// `address` holds the bytes of a `sockaddr`.
    pub fn bind(&self, address: &[u8]) -> Result<()> {
        // SAFETY: the kernel reads only the given bytes.
        check(unsafe { libc::bind(self.raw(), address.as_ptr().cast(), address.len() as _) })
            .map(drop)
    }

    /// Succeeds as soon as the connection is under way.
    pub fn connect(&self, address: &[u8]) -> Result<()> {
        // SAFETY: the kernel reads only the given bytes.
        match check(unsafe {
            libc::connect(self.raw(), address.as_ptr().cast(), address.len() as _)
        }) {
            Err(error) if error.code() != libc::EINPROGRESS => Err(error),
            _ => Ok(()),
        }
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: the call takes only integers. The kernel caps the backlog at its own limit.
        check(unsafe { libc::listen(self.raw(), i32::MAX) }).map(drop)
    }

    pub fn accept(&self) -> Result<Self> {
        // SAFETY: the peer's address is not asked for, and the descriptor is new.
        unsafe {
            Fd::open(|| libc::accept4(self.raw(), ptr::null_mut(), ptr::null_mut(), CREATE_FLAGS))
        }
        .map(Self)
    }

    /// The bytes of the `sockaddr` that `call` (`getsockname` or `getpeername`) gives.
    fn name(&self, call: libc::c_long) -> Result<[u8; 128]> {
        let mut name = [0u8; 128];
        let mut len = name.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `len` bytes.
        check(unsafe { libc::syscall(call, self.raw(), name.as_mut_ptr(), &raw mut len) })?;
        Ok(name)
    }

    pub fn own_name(&self) -> Result<[u8; 128]> {
        self.name(libc::SYS_getsockname)
    }

    pub fn peer_name(&self) -> Result<[u8; 128]> {
        self.name(libc::SYS_getpeername)
    }

    pub fn set_option(&self, level: i32, name: i32, value: i32) -> Result<()> {
        let (value, len) = (ptr::from_ref(&value).cast(), size_of::<i32>() as _);
        // SAFETY: `value` lives through the call.
        check(unsafe { libc::setsockopt(self.raw(), level, name, value, len) }).map(drop)
    }

    /// # Safety
    /// Any bytes are a valid `T`.
    unsafe fn option<T>(&self, level: i32, name: i32) -> Result<T> {
        let (mut value, mut len) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
        // SAFETY: the kernel writes at most `len` bytes, and the caller vouches for them.
        unsafe {
            check(libc::getsockopt(self.raw(), level, name, value.as_mut_ptr().cast(), &mut len))?;
            Ok(value.assume_init())
        }
    }

    /// The peer's pid in our namespace, if it has one; `FI_EACCES` if it is another user's.
    pub fn own_users_peer(&self) -> Result<Option<i32>> {
        // SAFETY: `ucred` is three integers, and `geteuid` has no precondition.
        let (peer, user) = unsafe {
            (self.option::<libc::ucred>(libc::SOL_SOCKET, libc::SO_PEERCRED)?, libc::geteuid())
        };
        if peer.uid == user { Ok((peer.pid > 0).then_some(peer.pid)) } else { Err(Error::ACCES) }
    }

    /// Whether the kernel is repeating itself and the other host has said nothing for a second.
    pub fn is_unanswered(&self) -> bool {
        // SAFETY: `tcp_info` is all integers.
        let info = unsafe { self.option::<libc::tcp_info>(libc::IPPROTO_TCP, libc::TCP_INFO) };
        info.is_ok_and(|info| {
            // One probe of a closed window may be lost or ignored, and the next be minutes away.
            (info.tcpi_retransmits > 0 || info.tcpi_probes > 1) && info.tcpi_last_ack_recv >= 1000
        })
    }

    /// Whether the peer has closed or reset the connection, although input may be left.
    pub fn has_hung_up(&self) -> bool {
        const TCP_ESTABLISHED: u8 = 1;
        const TCP_SYN_SENT: u8 = 2;
        // `poll` refuses to work under a descriptor limit of zero.
        poll::probe(self.raw(), libc::POLLRDHUP).unwrap_or_else(|_| {
            // SAFETY: `tcp_info` is all integers.
            match unsafe { self.option::<libc::tcp_info>(libc::IPPROTO_TCP, libc::TCP_INFO) } {
                Ok(info) => !matches!(info.tcpi_state, TCP_ESTABLISHED | TCP_SYN_SENT),
                Err(_) => self.receive_with(&mut [0], libc::MSG_PEEK) == Ok(0),
            }
        })
    }

    /// Zero if it is not known.
    pub fn round_trip(&self) -> Duration {
        // SAFETY: `tcp_info` is all integers.
        let info = unsafe { self.option::<libc::tcp_info>(libc::IPPROTO_TCP, libc::TCP_INFO) };
        Duration::from_micros(info.map_or(0, |info| info.tcpi_rtt.into()))
    }

    /// Takes the error with which a connection has failed, if it has.
    pub fn take_error(&self) -> Result<()> {
        // SAFETY: any bytes are an integer.
        match unsafe { self.option::<i32>(libc::SOL_SOCKET, libc::SO_ERROR) }? {
            0 => Ok(()),
            code => Err(Error::from_code(code)),
        }
    }

    /// The size of the send buffer, and how much of it is in use, with the kernel's overheads.
    pub fn send_buffer(&self) -> Result<(usize, usize)> {
        const SNDBUF: usize = 3;
        const WMEM_QUEUED: usize = 5;
        // SAFETY: any bytes are integers.
        let words = unsafe { self.option::<[u32; 6]>(libc::SOL_SOCKET, libc::SO_MEMINFO) }?;
        Ok((words[SNDBUF] as usize, words[WMEM_QUEUED] as usize))
    }

    /// Bytes written that the other host has not acknowledged.
    pub fn unacknowledged(&self) -> usize {
        let mut bytes: i32 = 0;
        // SAFETY: the request writes one int.
        unsafe { libc::ioctl(self.raw(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes as usize
    }

    /// Drops the input that has come on a tcp connection.
    pub fn discard_input(&self) {
        // SAFETY: with this flag, tcp writes to no buffer.
        unsafe {
            let (nowhere, most) = (ptr::null_mut::<u8>(), i32::MAX as usize);
            libc::syscall(
                libc::SYS_recvfrom,
                self.raw(),
                nowhere,
                most,
                libc::MSG_TRUNC,
                0usize,
                0usize,
            )
        };
    }

    /// Ends a tcp connection now, dropping whatever is still queued in either direction.
    pub fn reset(&self) {
        // It fails only if there is no connection.
        let _ = self.connect(&[0; size_of::<libc::sockaddr>()]);
    }

    pub fn shutdown(&self, directions: i32) {
        // SAFETY: the call takes only integers. It fails only if there is nothing to shut down.
        unsafe { libc::shutdown(self.raw(), directions) };
    }

    #[inline]
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        self.send_with(bytes, SEND_FLAGS)
    }

    /// Lets a short last segment wait for the next send.
    pub fn send_more(&self, bytes: &[u8]) -> Result<usize> {
        self.send_with(bytes, SEND_FLAGS | libc::MSG_MORE)
    }

    #[inline]
    fn send_with(&self, bytes: &[u8], flags: i32) -> Result<usize> {
        // SAFETY: the kernel reads only the given bytes.
        transferred(unsafe {
            libc::syscall(
                libc::SYS_sendto,
                self.raw(),
                bytes.as_ptr(),
                bytes.len(),
                flags,
                0usize,
                0usize,
            )
        })
    }

    /// Zero means that the peer has closed.
    #[inline]
    pub fn receive(&self, bytes: &mut [u8]) -> Result<usize> {
        self.receive_with(bytes, 0)
    }

    #[inline]
    fn receive_with(&self, bytes: &mut [u8], flags: i32) -> Result<usize> {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the kernel writes only the given bytes.
        transferred(unsafe {
            libc::syscall(libc::SYS_recvfrom, self.raw(), start, len, flags, 0usize, 0usize)
        })
    }

    pub fn send_gathered(&self, first: &[u8], rest: &Local<'_>) -> Result<usize> {
        self.send_to(&[], first, rest)
    }

    /// `address` holds the bytes of a `sockaddr`, or none for a connected socket.
    pub fn send_to(&self, address: &[u8], first: &[u8], rest: &Local<'_>) -> Result<usize> {
        let spans = joined(first, rest.spans());
        let mut message = message(&spans);
        if !address.is_empty() {
            message.msg_name = address.as_ptr().cast_mut().cast();
            message.msg_namelen = address.len() as _;
        }
        // SAFETY: the kernel only reads the two slices and the `Local`.
        unsafe { self.exchange(libc::SYS_sendmsg, &mut message, SEND_FLAGS) }
    }

    /// Takes one datagram. Gives its whole length, even if it was cut, and its sender's `sockaddr`.
    pub fn receive_from(
        &self,
        first: &mut [u8],
        rest: &LocalMut<'_>,
    ) -> Result<(usize, [u8; 128])> {
        let (spans, mut sender) = (joined(first, rest.spans()), [0; 128]);
        let mut message = message(&spans);
        (message.msg_name, message.msg_namelen) = (sender.as_mut_ptr().cast(), sender.len() as _);
        // SAFETY: the kernel writes only `sender`, the slice and the `LocalMut`.
        let len = unsafe { self.exchange(libc::SYS_recvmsg, &mut message, libc::MSG_TRUNC) }?;
        Ok((len, sender))
    }

    pub fn receive_scattered(&self, into: &LocalMut<'_>) -> Result<usize> {
        // SAFETY: the spans are a `LocalMut`.
        unsafe { self.exchange(libc::SYS_recvmsg, &mut message(into.spans()), 0) }
    }

    /// Sends one packet with one or two descriptors.
    pub fn send_with_fds(&self, bytes: &[u8], fds: &[&Fd]) -> Result<usize> {
        let spans = [Span { start: bytes.as_ptr().expose_provenance(), len: bytes.len() }];
        let mut rights = Rights::empty();
        rights.header.cmsg_len = (size_of::<libc::cmsghdr>() + fds.len() * size_of::<RawFd>()) as _;
        rights.header.cmsg_level = libc::SOL_SOCKET;
        rights.header.cmsg_type = libc::SCM_RIGHTS;
        rights.fds.iter_mut().zip(fds).for_each(|(slot, fd)| *slot = fd.raw());
        // SAFETY: the span and the control data live through the call.
        unsafe { self.exchange(libc::SYS_sendmsg, &mut rights.attach(message(&spans)), SEND_FLAGS) }
    }

    /// Receives one packet. `FI_EMFILE` when there was no room for its descriptors.
    pub fn receive_with_fds(&self, bytes: &mut [u8]) -> Result<(usize, PassedFds)> {
        let spans = [Span { start: bytes.as_mut_ptr().expose_provenance(), len: bytes.len() }];
        let mut rights = Rights::empty();
        let mut message = rights.attach(message(&spans));
        let (len, fds) = fork::with_descriptors(|descriptors| {
            // SAFETY: the span and the control data live through the call.
            let len =
                unsafe { self.exchange(libc::SYS_recvmsg, &mut message, libc::MSG_CMSG_CLOEXEC) };
            let passed = rights.header.cmsg_len.saturating_sub(size_of::<libc::cmsghdr>() as _);
            let fds = rights.fds.iter().take(passed / size_of::<RawFd>());
            // SAFETY: the kernel has just made these descriptors.
            (len, fds.map(|&fd| unsafe { Fd::adopt(fd, descriptors) }).collect::<PassedFds>())
        });
        if message.msg_flags & libc::MSG_CTRUNC != 0 { Err(Error::MFILE) } else { Ok((len?, fds)) }
    }

    /// # Safety
    /// Everything that `message` points to is valid for what `call` does with it.
    unsafe fn exchange(
        &self,
        call: libc::c_long,
        message: &mut libc::msghdr,
        flags: i32,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        transferred(unsafe { libc::syscall(call, self.raw(), ptr::from_mut(message), flags) })
    }
}

impl From<Fd> for Socket {
    fn from(fd: Fd) -> Self {
        Self(fd)
    }
}

impl Rights {
    fn empty() -> Self {
        // SAFETY: the structure is all integers.
        unsafe { std::mem::zeroed() }
    }

    fn attach(&mut self, mut message: libc::msghdr) -> libc::msghdr {
        message.msg_control = ptr::from_mut(self).cast();
        message.msg_controllen = size_of::<Self>() as _;
        message
    }
}

fn joined(first: *const [u8], rest: &[Span]) -> ArrayVec<Span, { IOV_LIMIT + 1 }> {
    let first = Span { start: first.expose_provenance(), len: first.len() };
    [first].into_iter().chain(rest.iter().copied()).collect()
}

fn message(spans: &[Span]) -> libc::msghdr {
    // SAFETY: zero is a valid value of every field.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

#[inline]
fn transferred(result: libc::c_long) -> Result<usize> {
    check(result).map(|len| len as usize)
}
