//! Non-blocking sockets. No call raises SIGPIPE or is a cancellation point.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use arrayvec::ArrayVec;
pub use rustix::net::Shutdown;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketFlags,
};

use super::fd::{Fd, check};
use super::span::{Local, LocalMut, Span};
use super::{fork, poll};
use crate::address::Address;
use crate::error::{Error, Result};
use crate::limits::IOV_LIMIT;

const CREATE_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);
const MOST_PASSED: usize = 2;
const RIGHTS_SIZE: usize = rustix::cmsg_space!(ScmRights(MOST_PASSED));

pub type PassedFds = ArrayVec<Fd, MOST_PASSED>;

#[derive(Debug)]
pub struct Socket(Fd);

impl Socket {
    /// This, `bind` and `connect` are libc's, so that a preloaded library can redirect them.
    pub fn new(family: i32, kind: i32) -> Result<Self> {
        let kind = kind | CREATE_FLAGS.bits() as i32;
        // SAFETY: the call takes only integers, and the descriptor is new.
        Fd::open(|| unsafe {
            check(libc::socket(family, kind, 0)).map(|fd| OwnedFd::from_raw_fd(fd))
        })
        .map(Self)
    }

    #[inline]
    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }

    pub fn duplicate(&self) -> Result<Self> {
        Fd::open(|| self.0.as_fd().try_clone_to_owned()).map(Self)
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
        let (address, len) = (address.as_ptr().cast(), address.len() as _);
        // SAFETY: the kernel reads only the given bytes.
        match check(unsafe { libc::connect(self.raw(), address, len) }) {
            Err(error) if error.code() != libc::EINPROGRESS => Err(error),
            _ => Ok(()),
        }
    }

    pub fn listen(&self) -> Result<()> {
        // The kernel caps the backlog at its own limit.
        Ok(net::listen(&self.0, i32::MAX)?)
    }

    pub fn accept(&self) -> Result<Self> {
        Fd::open(|| net::accept_with(&self.0, CREATE_FLAGS)).map(Self)
    }

    pub fn own_address(&self) -> Result<SocketAddr> {
        ip_address(net::getsockname(&self.0)?)
    }

    pub fn peer_address(&self) -> Result<SocketAddr> {
        ip_address(net::getpeername(&self.0)?.ok_or(Error::INVAL)?)
    }

    /// Options are on libc: `rustix` lacks several of them, and cannot hold a peer's pid of zero.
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

    fn tcp_info(&self) -> Result<libc::tcp_info> {
        // SAFETY: `tcp_info` is all integers.
        unsafe { self.option(libc::IPPROTO_TCP, libc::TCP_INFO) }
    }

    /// Whether the kernel is repeating itself and the other host has said nothing for a second.
    pub fn is_unanswered(&self) -> bool {
        self.tcp_info().is_ok_and(|info| {
            // One probe of a closed window may be lost or ignored, and the next be minutes away.
            (info.tcpi_retransmits > 0 || info.tcpi_probes > 1) && info.tcpi_last_ack_recv >= 1000
        })
    }

    /// Whether the peer has closed or reset the connection, although input may be left.
    pub fn has_hung_up(&self) -> bool {
        const TCP_ESTABLISHED: u8 = 1;
        const TCP_SYN_SENT: u8 = 2;
        // `poll` refuses to work under a descriptor limit of zero.
        poll::probe(self.raw(), libc::POLLRDHUP).unwrap_or_else(|_| match self.tcp_info() {
            Ok(info) => !matches!(info.tcpi_state, TCP_ESTABLISHED | TCP_SYN_SENT),
            Err(_) => matches!(net::recv(&self.0, &mut [0], RecvFlags::PEEK), Ok((0, _))),
        })
    }

    /// Whether the connection has ended both ways, as a reset does and the peer's close does not.
    pub fn is_closed(&self) -> bool {
        const TCP_CLOSE: u8 = 7;
        self.tcp_info().is_ok_and(|info| info.tcpi_state == TCP_CLOSE)
    }

    /// Zero if it is not known.
    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.tcp_info().map_or(0, |info| info.tcpi_rtt.into()))
    }

    /// Likewise, without the time in queues.
    pub fn least_round_trip(&self) -> Duration {
        let least = self.tcp_info().map_or(0, |info| info.tcpi_min_rtt);
        Duration::from_micros(if least == u32::MAX { 0 } else { least.into() })
    }

    /// The most bytes that the kernel passes to the card as one packet, for it to cut into segments.
    pub fn packet_size(&self) -> usize {
        // 64 KiB, less what Linux keeps for headers.
        const OFFLOADED: usize = 65_215;
        let segment = self.tcp_info().map_or(1, |info| info.tcpi_snd_mss.max(1)) as usize;
        segment * (OFFLOADED / segment).max(1)
    }

    pub fn congestion_control(&self) -> Result<String> {
        Ok(net::sockopt::tcp_congestion(&self.0)?)
    }

    pub fn set_congestion_control(&self, name: &str) -> Result<()> {
        Ok(net::sockopt::set_tcp_congestion(&self.0, name)?)
    }

    /// Takes the error with which a connection has failed, if it has.
    pub fn take_error(&self) -> Result<()> {
        Ok(net::sockopt::socket_error(&self.0)??)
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
        let (call, nowhere, most) = (libc::SYS_recvfrom, ptr::null_mut::<u8>(), i32::MAX as usize);
        // SAFETY: with this flag, tcp writes to no buffer.
        unsafe { libc::syscall(call, self.raw(), nowhere, most, libc::MSG_TRUNC, 0usize, 0usize) };
    }

    /// Ends a tcp connection now, dropping whatever is still queued in either direction.
    pub fn reset(&self) {
        // It fails only if there is no connection.
        let _ = self.connect(&[0; size_of::<libc::sockaddr>()]);
    }

    pub fn shutdown(&self, directions: Shutdown) {
        // It fails only if there is nothing to shut down.
        let _ = net::shutdown(&self.0, directions);
    }

    pub fn peek(&self, bytes: &mut [u8]) -> Result<usize> {
        Ok(net::recv(&self.0, bytes, RecvFlags::PEEK)?.0)
    }

    #[inline]
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        Ok(net::send(&self.0, bytes, SEND_FLAGS)?)
    }

    /// Lets a short last segment wait for the next send.
    pub fn send_more(&self, bytes: &[u8]) -> Result<usize> {
        Ok(net::send(&self.0, bytes, SEND_FLAGS | SendFlags::MORE)?)
    }

    /// Zero means that the peer has closed.
    #[inline]
    pub fn receive(&self, bytes: &mut [u8]) -> Result<usize> {
        Ok(net::recv(&self.0, bytes, RecvFlags::empty())?.0)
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
        unsafe { self.exchange(libc::SYS_sendmsg, &mut message, SEND_FLAGS.bits() as i32) }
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
        let fds: ArrayVec<_, MOST_PASSED> = fds.iter().map(|fd| fd.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); RIGHTS_SIZE];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&fds));
        Ok(net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut rights, SEND_FLAGS)?)
    }

    /// Receives one packet. `FI_EMFILE` when there was no room for its descriptors.
    pub fn receive_with_fds(&self, bytes: &mut [u8]) -> Result<(usize, PassedFds)> {
        let mut space = [MaybeUninit::uninit(); RIGHTS_SIZE];
        let (mut rights, bytes) = (RecvAncillaryBuffer::new(&mut space), IoSliceMut::new(bytes));
        fork::with_descriptors(|descriptors| {
            let packet = net::recvmsg(&self.0, &mut [bytes], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
            let passed = match rights.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(passed)) => Some(passed),
                _ => None,
            };
            // The buffer's slack for alignment may let in more than were asked for.
            let is_too_many = passed.as_ref().is_some_and(|passed| passed.len() > MOST_PASSED);
            if is_too_many || packet.flags.contains(ReturnFlags::CTRUNC) {
                return Err(Error::MFILE);
            }
            let fds = passed.into_iter().flatten().map(|fd| Fd::adopt(fd, descriptors));
            Ok((packet.bytes, fds.collect()))
        })
    }

    /// `rustix` takes slices, which the program's memory must not become: it may be unmapped.
    ///
    /// # Safety
    /// Everything that `message` points to is valid for what `call` does with it.
    unsafe fn exchange(
        &self,
        call: libc::c_long,
        message: &mut libc::msghdr,
        flags: i32,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        Ok(check(unsafe { libc::syscall(call, self.raw(), ptr::from_mut(message), flags) })?
            as usize)
    }
}

impl From<Fd> for Socket {
    fn from(fd: Fd) -> Self {
        Self(fd)
    }
}

fn ip_address(name: SocketAddrAny) -> Result<SocketAddr> {
    // Reading it back drops a flow label and a needless scope, as for any other address.
    Address::from_bytes(&Address::Ip(name.try_into()?).to_bytes())?.ip().ok_or(Error::INVAL)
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

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_packet_with_too_many_descriptors_is_refused_and_they_are_closed() {
        let pair =
            |kind| net::socketpair(net::AddressFamily::UNIX, kind, CREATE_FLAGS, None).unwrap();
        let (sender, receiver) = pair(net::SocketType::SEQPACKET);
        let receiver = Socket(Fd::open(|| Ok::<_, Error>(receiver)).unwrap());
        for count in 0..8 {
            let (passed, witness) = pair(net::SocketType::STREAM);
            let (fds, mut space) = (vec![passed.as_fd(); count], [MaybeUninit::uninit(); 64]);
            let mut rights = SendAncillaryBuffer::new(&mut space);
            assert!(rights.push(SendAncillaryMessage::ScmRights(&fds)));
            net::sendmsg(&sender, &[IoSlice::new(b"x")], &mut rights, SEND_FLAGS).unwrap();
            drop(passed);
            let received = receiver.receive_with_fds(&mut [0]).map(|(_, fds)| fds.len());
            assert_eq!(received, if count <= MOST_PASSED { Ok(count) } else { Err(Error::MFILE) });
            let hung_up = poll::wait_readable(witness.as_raw_fd(), Some(Duration::from_secs(30)));
            assert_eq!(hung_up, Ok(true));
        }
    }
}
