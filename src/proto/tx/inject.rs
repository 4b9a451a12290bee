//! Injects that cannot leave at once. MPI sends its small messages this way, and must not wait for a
//! receiver that is computing. So once the peer is seen to take nothing, the frame goes to the link's
//! overflow, or waits as a copy behind the requests that are ahead of it.
//!
//! On shm, where the overflow outlives its writer, other sends of that size go there too.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::progress::first_frame;
use super::{Outbound, Stage};
use crate::config::alert::alert;
use crate::error::{Error, Result};
use crate::limits::INJECT_SIZE;
use crate::link::api::{Alarm, ChannelId, Header, Transport, Urgency, copy_of};
use crate::link::caps::LinkFlags;
use crate::proto::engine::Engine;
use crate::proto::request::{Transmit, Work};
use crate::proto::wire::{flag, kind, outcome_frame};
use crate::sys::clock;

/// A peer that is polling makes room well within this time, and its sender is only told to retry.
const STALL: Duration = Duration::from_micros(100);

/// The memory of an endpoint's queued injects, which an exiting thread reads without the lock.
#[derive(Default)]
pub struct Copies {
    size: Arc<AtomicUsize>,
    /// Is given that count when there first are any.
    pub register: Option<Box<dyn FnOnce(Arc<AtomicUsize>) + Send>>,
}

impl Copies {
    pub fn size(&self) -> usize {
        self.size.load(Relaxed)
    }

    #[cold]
    pub fn add(&mut self, size: usize) {
        self.size.store(self.size() + size, Relaxed);
        if let Some(register) = self.register.take() {
            register(self.size.clone());
        }
    }

    #[cold]
    pub fn remove(&mut self, size: usize) {
        self.size.store(self.size() - size, Relaxed);
    }
}

/// The payload of an inject's only frame.
pub fn copy_payload(work: &Work) -> Result<Box<[u8]>> {
    let (len, fill) = first_frame(work);
    let mut copy = vec![0; len].into_boxed_slice();
    fill(&mut copy).map(|()| copy)
}

/// The memory that a queued copy stands for.
pub fn cost_of_copy(copy: &[u8]) -> usize {
    size_of::<Outbound>() + copy.len()
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub fn inject_late(
        &mut self,
        channel: ChannelId,
        request: &Transmit,
        work: Work,
    ) -> Result<()> {
        self.core.connections[channel].has_refused_inject = true;
        if self.core.connections[channel].is_parked
            || !self.await_stall(channel)
            || !self.has_room_for_copy(channel, first_frame(&work).0)
        {
            return Err(self.try_later());
        }
        self.accept(request, work, true)
    }

    /// Whether the peer of a full channel has taken nothing for long. `None` if it has just moved.
    fn is_stalled(&mut self, channel: ChannelId) -> Option<bool> {
        let (taken, now) = (self.transport.taken(channel), clock::now());
        let stall = &mut self.core.connections[channel].stall;
        let since = stall.filter(|&(before, _)| before == taken).map(|(_, since)| since);
        *stall = Some((taken, since.unwrap_or(now)));
        since.map(|since| now - since >= STALL.as_nanos() as u64)
    }

    /// `is_stalled`, for a caller that cannot wait. Until it is, an alarm brings the next look.
    fn check_stall(&mut self, channel: ChannelId) -> bool {
        let is_stalled = self.is_stalled(channel) == Some(true);
        if !is_stalled {
            self.transport.set_alarm(Alarm::Retry, STALL);
        }
        is_stalled
    }

    fn has_room_for_copy(&mut self, channel: ChannelId, len: usize) -> bool {
        self.transport.overflow_room(channel)
            >= self.core.copies.size() + size_of::<Outbound>() + len
    }

    /// False as soon as the peer moves.
    fn await_stall(&mut self, channel: ChannelId) -> bool {
        let own = self.core.connections.lifetime(channel);
        let mut is_stalled = self.is_stalled(channel).or(Some(false));
        while is_stalled == Some(false) {
            // The peer may be waiting for room too.
            self.progress();
            is_stalled = self.core.connections.channel_of(own).and_then(|it| self.is_stalled(it));
        }
        is_stalled.is_some()
    }

    /// Gives a small send that has found its channel full a copy, if that is to go to the overflow.
    #[cold]
    pub fn divert_to_overflow(&mut self, channel: ChannelId, id: u32) -> bool {
        let Outbound { header, work, copy, .. } = &self.core.outbound[id as usize];
        let len = work.len();
        if !channel.has(LinkFlags::DURABLE_OVERFLOW)
            || header.kind != kind::MESSAGE
            || len > INJECT_SIZE
            || copy.is_some()
            || !self.check_stall(channel)
            || !self.has_room_for_copy(channel, len)
        {
            return false;
        }
        let operation = &mut self.core.outbound[id as usize];
        operation.copy = copy_payload(&operation.work).ok();
        operation.copy.iter().for_each(|copy| self.core.copies.add(cost_of_copy(copy)));
        operation.copy.is_some()
    }

    /// Puts a reply that has found its channel full in the overflow, if small sends wait behind it.
    #[cold]
    pub fn overflow_reply(&mut self, channel: ChannelId, header: &Header, payload: &[u8]) -> bool {
        if self.core.connections[channel].requests.is_empty()
            || (!channel.has(LinkFlags::DURABLE_OVERFLOW) && self.core.copies.size() == 0)
            || !self.check_stall(channel)
        {
            return false;
        }
        let is_written = Self::write_anyhow(&mut self.transport, channel, header, payload);
        if is_written {
            self.core.connections[channel].traffic.note(payload.len());
        }
        is_written
    }

    /// False if neither the channel nor its overflow has room.
    pub fn write_anyhow(
        transport: &mut T,
        channel: ChannelId,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        transport.write(channel, header, payload.len(), copy_of(payload)) == Ok(true)
            || (transport.overflow_room(channel) > payload.len()
                && transport.write_overflow(channel, header, payload))
    }

    /// Whether an inject depends on this endpoint's being called again.
    pub fn holds_inject(&mut self, channel: ChannelId) -> bool {
        if self.core.copies.size() == 0 {
            return false;
        }
        let connection = &self.core.connections[channel];
        // Until the peer's host has answered, it may refuse the connection.
        let is_connecting = connection.incarnation.is_none()
            && channel.has(LinkFlags::OPENS_LATE)
            && self.transport.taken(channel) == 0;
        self.core.operations_of(connection).iter().any(|&id| {
            let operation = &self.core.outbound[id as usize];
            operation.copy.is_some() && (is_connecting || operation.stage == Stage::Queued)
        })
    }

    /// At a close or an exit, gives up the requests that injects are waiting behind.
    pub fn flush_injects(&mut self) {
        for channel in self.core.connections.channels() {
            if !self.holds_inject(channel) {
                continue;
            }
            let mut has_left = !self.core.connections[channel].is_parked;
            for id in std::mem::take(&mut self.core.connections[channel].requests) {
                let abort = outcome_frame(kind::ABORT, flag::FOLLOWS, 0, Err(Error::CONNRESET));
                let (header, payload) = match &self.core.outbound[id as usize] {
                    Outbound { stage: Stage::Streaming, .. } => (&abort, &[][..]),
                    Outbound { copy: Some(copy), header, .. } => (header, &copy[..]),
                    _ => continue,
                };
                has_left =
                    has_left && Self::write_anyhow(&mut self.transport, channel, header, payload);
            }
            self.transport.push(channel, Urgency::Now);
            if !has_left {
                let peer = &self.core.peers[self.core.connections[channel].peer].address;
                alert(format_args!(
                    "injects for {peer} are lost: it had not taken them at the end"
                ));
            }
        }
    }
}
