//! How channels end, and the link with them.
//!
//! A channel fails in `fail`, from anywhere, and the engine hears of it only in `remove_failed`.

use super::{Channel, Link, channel_id};
use crate::config::log::log;
use crate::error::Error;
use crate::link::api::{Fault, Header, Sink};
use crate::link::framing::GOODBYE;
use crate::link::verbs::card::Side;
use crate::link::verbs::connect::Dial;
use crate::link::verbs::sender::Sender;
use crate::provider::Provider;
use crate::sys::clock::{self, SECOND};

/// A halted pair may still hold a receive buffer, which it gives back a moment later.
pub const RETIREMENT: u64 = SECOND;
const MOST_RETIRED: usize = 32;
/// The numbers of real pairs have 24 bits.
const NO_PAIR: u32 = u32::MAX;

impl Link {
    /// Stops a channel at once. The first reason given is the one that is reported.
    #[cold]
    pub fn fail(&mut self, index: usize, fault: Fault) {
        let channel = &mut self.channels[index];
        if channel.fault.is_none() {
            channel.fault = Some(fault);
            channel.sender.as_mut().map(Sender::halt);
            self.failed.push(index);
            self.look_again_in(0);
        }
    }

    pub fn has_failed(&self, index: usize) -> bool {
        self.channels[index].fault.is_some()
    }

    /// Leaves a channel as it was before it had a connection.
    pub fn disconnect(&mut self, index: usize) {
        let channel = &mut self.channels[index];
        if let Some(mut sender) = channel.sender.take() {
            if channel.fault.is_none() {
                sender.halt();
            }
            self.by_pair.remove(&sender.pair.number());
            self.retired.push_back((sender, clock::now() + RETIREMENT));
        }
        *channel = Channel { dial: channel.dial.take(), ..Channel::default() };
        self.busy.retain(|&busy| busy != index);
        self.look_again_in(RETIREMENT);
    }

    #[cold]
    pub(super) fn remove_failed(&mut self, sink: &mut impl Sink) {
        // Only these are sure to have no frame left once the queue has been emptied.
        let failed = std::mem::take(&mut self.failed);
        self.receive(true, sink);
        for index in failed {
            let channel = &mut self.channels[index];
            let (fault, was_open) = (channel.fault.clone(), channel.is_open);
            let held = std::mem::take(&mut channel.held);
            let fault =
                fault.expect("a failed channel has its fault").lacking(channel.frames_not_taken());
            self.ended_jobs.retain(|job| job.0 != index);
            self.disconnect(index);
            let id = channel_id(index);
            if !held.is_empty() {
                sink.hung_up(id, &fault);
                let fault = Some(fault);
                self.channels[index] =
                    Channel { held, fault, is_stranded: true, ..Channel::default() };
                continue;
            }
            let dial = self.channels.remove(index).dial;
            if let Some(peer) = dial.as_ref().and_then(Dial::expected) {
                log!(
                    Warn,
                    Provider::Verbs,
                    EpCtrl,
                    "using tcp for {}: {}",
                    peer.address,
                    fault.cause
                );
            }
            match dial.as_ref().and_then(Dial::fallback) {
                Some(address) => self.fallbacks.push((id, address)),
                _ if was_open || dial.is_some() => sink.closed(id, fault),
                _ if fault.error == Error::CONNRESET => {}
                _ => log!(Warn, Provider::Verbs, EpCtrl, "refused a caller: {}", fault.cause),
            }
        }
        self.destroy_retired(0);
    }

    /// Ends a channel for the engine's own reason, and so with no other link to try.
    pub fn abort(&mut self, index: usize, fault: Fault, sink: &mut impl Sink) {
        let channel = &mut self.channels[index];
        channel.dial.as_mut().map(Dial::forget_fallback);
        if channel.is_stranded {
            self.channels.remove(index);
            return sink.closed(channel_id(index), fault);
        }
        // The engine counts on the channel's end, so nothing may be left waiting for room.
        self.receive(true, sink);
        let channel = &mut self.channels[index];
        channel.is_ignored = true;
        channel.held.clear();
        self.fail(index, fault);
        self.remove_failed(sink);
    }

    pub(super) fn destroy_retired(&mut self, now: u64) {
        // Their room in the completion queue is free only once their entries have been taken.
        self.reap_sends();
        while let Some(&(_, due)) = self.retired.front()
            && (due <= now || self.retired.len() > MOST_RETIRED)
            && let Some(((sender, _), queues)) = self.retired.pop_front().zip(self.queues.as_mut())
        {
            // Some drivers wipe a destroyed pair's entries, whose buffers would never go back.
            while queues.card.poll(Side::Receive, &mut self.received) {}
            // A new pair may get its number.
            let own = self.received.iter_mut().filter(|it| it.pair == sender.pair.number());
            own.for_each(|completion| completion.pair = NO_PAIR);
            sender.destroy(queues);
        }
        self.work_on_busy();
    }

    /// One round of closing: says goodbye on those of `silent` that have room, and drops what
    /// comes, so that a peer which is closing too can finish. Returns the channels still owed.
    pub fn part(&mut self, silent: &mut Vec<usize>) -> usize {
        self.take_frames(true, |_, _, _, _| {});
        silent.retain(|&index| {
            let goodbye = Header { kind: GOODBYE, ..Header::default() };
            self.write(index, &goodbye, 0, |_| Ok(())) != Ok(true) && !self.has_failed(index)
        });
        self.count_undelivered().max(silent.len())
    }

    /// Stops listening and posting pieces, and returns the channels that are owed a goodbye.
    pub fn begin_closing(&mut self) -> Vec<usize> {
        self.listener.stop();
        self.busy.clear();
        self.channels.iter().filter(|(_, it)| it.is_open).map(|(index, _)| index).collect()
    }

    /// Takes all memory from the card now: a lease or the exit handler may keep the link a while.
    pub fn end(&mut self) {
        let events = self.queues.as_ref().map(|queues| queues.card.event_fd());
        for fd in [self.listener.manager.fd(), self.timer.raw()].into_iter().chain(events) {
            self.watchlist.remove(fd);
        }
        self.channels.clear();
        self.by_pair.clear();
        self.retired.clear();
        self.queues = None;
    }
}
