//! The descriptors that one endpoint waits for.
//!
//! An epoll set is a descriptor too, which a program with hundreds of connected endpoints cannot
//! spare for each. So a short list is kept here, and its members join the sets of whoever sleeps.
#![forbid(unsafe_code)]

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::poll::{self, Epoll, EventFd, Ready, Wakers};
use crate::error::{Error, Result};

const SHORT: usize = 16;

#[derive(Clone, Copy)]
struct Member {
    fd: RawFd,
    token: u64,
    events: i32,
}

#[derive(Default)]
pub struct Short {
    members: ArrayVec<Member, SHORT>,
    /// The sets that have every member.
    sets: Vec<Arc<Epoll>>,
    wakers: Wakers,
}

impl Short {
    fn remove(&mut self, fd: RawFd) {
        if let Some(place) = self.members.iter().position(|member| member.fd == fd) {
            self.members.remove(place);
            self.sets.iter().for_each(|set| set.remove(fd));
            self.wakers.wake_all();
        }
    }
}

/// A member must be removed before it is closed.
pub enum Watchlist {
    Long(Epoll),
    Short(Box<Mutex<Short>>),
}

impl Watchlist {
    pub fn long() -> Result<Arc<Self>> {
        Epoll::new().map(Self::Long).map(Arc::new)
    }

    pub fn short() -> Arc<Self> {
        Arc::new(Self::Short(Box::default()))
    }

    /// The same for as long as it lives.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// See `Epoll::add`.
    pub fn add(&self, fd: RawFd, token: u64) -> Result<()> {
        let mut list = match self {
            Self::Long(epoll) => return epoll.add(fd, token),
            Self::Short(list) => list.lock(),
        };
        list.members.try_push(Member { fd, token, events: libc::EPOLLIN }).or(Err(Error::NOSPC))?;
        list.wakers.wake_all();
        list.sets.iter().try_for_each(|set| set.add(fd, 0)).inspect_err(|_| list.remove(fd))
    }

    /// Whether a member is also reported while it is writable.
    pub fn watch_output(&self, fd: RawFd, token: u64, wanted: bool) -> Result<()> {
        self.watch(fd, token, libc::EPOLLIN | if wanted { libc::EPOLLOUT } else { 0 })
    }

    /// See `Epoll::watch`.
    pub fn watch(&self, fd: RawFd, token: u64, events: i32) -> Result<()> {
        let mut list = match self {
            Self::Long(epoll) => return epoll.watch(fd, token, events),
            Self::Short(list) => list.lock(),
        };
        let member = list.members.iter_mut().find(|it| it.fd == fd).ok_or(Error::NOENT)?;
        if std::mem::replace(member, Member { fd, token, events }).events == events {
            return Ok(());
        }
        list.wakers.wake_all();
        list.sets.iter().try_for_each(|set| set.watch(fd, 0, events))
    }

    pub fn remove(&self, fd: RawFd) {
        match self {
            Self::Long(epoll) => epoll.remove(fd),
            Self::Short(list) => list.lock().remove(fd),
        }
    }

    /// Removes the members of a short list. Those of a long one leave it as they are closed.
    pub fn clear(&self) {
        if let Self::Short(list) = self {
            let mut list = list.lock();
            list.members.clone().iter().for_each(|member| list.remove(member.fd));
        }
    }

    /// See `Epoll::ready`.
    #[inline]
    pub fn ready(&self) -> Ready {
        let members = match self {
            Self::Long(epoll) => return epoll.ready(),
            Self::Short(list) => list.lock().members.clone(),
        };
        let mut fds: ArrayVec<_, SHORT> = members.iter().map(Member::interest).collect();
        // `poll` refuses more descriptors than the limit allows. A needless look is harmless.
        if poll::wait_any(&mut fds, Some(Duration::ZERO)) == Err(Error::INVAL) {
            fds.iter_mut().for_each(|fd| fd.revents = fd.events);
        }
        let ready = members.iter().zip(fds).filter(|(_, fd)| fd.revents != 0);
        ready.map(|(member, fd)| (member.token, fd.revents & libc::POLLOUT != 0)).collect()
    }

    /// Adds what a thread must sleep on. `waker` is signalled if that changes.
    pub fn add_interests(&self, awaited: &mut Vec<libc::pollfd>, waker: &Arc<EventFd>) {
        let mut list = match self {
            Self::Long(epoll) => return awaited.push(poll::interest(epoll.raw(), libc::POLLIN)),
            Self::Short(list) => list.lock(),
        };
        awaited.extend(list.members.iter().map(Member::interest));
        list.wakers.add(waker);
    }

    /// Has `set` be readable while a member is ready, until `leave`.
    pub fn join(&self, set: &Arc<Epoll>) -> Result<()> {
        let mut list = match self {
            Self::Long(epoll) => return set.add(epoll.raw(), 0),
            Self::Short(list) => list.lock(),
        };
        list.sets.push(set.clone());
        let add = |it: &Member| set.add(it.fd, 0).and_then(|()| set.watch(it.fd, 0, it.events));
        let joined = list.members.iter().try_for_each(add);
        drop(list);
        joined.inspect_err(|_| self.leave(set))
    }

    pub fn leave(&self, set: &Arc<Epoll>) {
        let mut list = match self {
            Self::Long(epoll) => return set.remove(epoll.raw()),
            Self::Short(list) => list.lock(),
        };
        list.sets.retain(|known| !Arc::ptr_eq(known, set));
        list.members.iter().for_each(|member| set.remove(member.fd));
    }
}

impl Member {
    /// The bits of `poll` are those of epoll.
    fn interest(&self) -> libc::pollfd {
        poll::interest(self.fd, self.events as i16)
    }
}
