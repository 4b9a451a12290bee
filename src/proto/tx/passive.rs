//! Finishing reads and writes alone, when their target is on this host and makes no progress.
//!
//! Frames are quicker than the kernel's copy, so they go first. If the target leaves them unread,
//! the initiator claims them in order and does what they say. Whatever it cannot do, or would have
//! to refuse, stays for the target, and so does all that follows.

use std::time::Duration;

use super::short::SHORT_RMA;
use super::{Stage, TxOp};
use crate::abi::{FI_ORDER_RAS, FI_ORDER_WAS, FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::link::api::{Alarm, Header};
use crate::link::caps::LinkFlags;
use crate::link::passive::{PassiveTarget, RegionAt, Unread};
use crate::object::buffer::{BuffersMut, Lent};
use crate::proto::conn::{ConnId, Connection};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::Work;
use crate::proto::ticket::Ticket;
use crate::proto::wire::{RemoteSegments, flag, kind};
use crate::stats::Protocol;
use crate::sys::clock::{self, MICROSECOND};
use crate::sys::span::Local;

/// A target that is polling has answered by then.
const ABSENCE: u64 = 5 * MICROSECOND;
/// When an initiator that sleeps looks again.
const NEXT_LOOK: Duration = Duration::from_micros(200);
/// The target may take a message that is in the way, and leave again with no word.
const NEXT_LOOK_WHILE_NEEDED: Duration = Duration::from_millis(50);

/// The frames that a target has taken, and the pieces of reads that it has sent.
type Activity = (u32, u32);

/// What is known of a connection's target.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Presence {
    #[default]
    Unknown,
    /// It has done nothing since that time.
    Still(Activity, u64),
    /// Only it can do the next operation, while we have so many and have written so many frames.
    Needed(Activity, (usize, u64)),
    /// Operations need no frames until it takes one.
    Away(u32),
}

/// The local end of an access.
#[derive(Clone, Copy)]
enum Bytes<'a> {
    Framed(&'a [u8]),
    Lent(Lent<'a>),
}

/// Does an access from byte `done` on. One that is refused touches nothing.
fn access(
    target: &mut dyn PassiveTarget,
    remote: &RemoteSegments,
    ours: Bytes<'_>,
    mut done: usize,
) -> Option<()> {
    let is_read = matches!(ours, Bytes::Lent(Lent::ToWrite(_)));
    let rights = if is_read { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
    for segment in remote.as_slice() {
        let at = RegionAt { key: segment.key, address: segment.address };
        target.allows(at, segment.len, rights).then_some(())?;
    }
    while let Some(segment) = remote.at(done) {
        let (at, len) = (RegionAt { key: segment.key, address: segment.address }, segment.len);
        let copied = match ours {
            Bytes::Framed(from) => target.write_region(&Local::of(from.get(done..done + len)?), at),
            Bytes::Lent(Lent::ToRead(from)) => {
                target.write_region(&from.host_iovecs(done, len)?, at)
            }
            Bytes::Lent(Lent::ToWrite(to)) => {
                target.read_region(at, &to.host_iovecs_mut(done, len)?)
            }
        };
        copied.ok()?;
        done += len;
    }
    target.tally(is_read, remote.len());
    Some(())
}

fn write_frame(target: &mut dyn PassiveTarget, header: &Header, payload: &[u8]) -> Option<()> {
    let (remote, bytes) = RemoteSegments::decode(header, payload.into()).ok()?;
    access(target, &remote, Bytes::Framed(&payload[payload.len() - bytes.len()..]), 0)
}

impl TxOp {
    fn access_alone(&self, target: &mut dyn PassiveTarget, done: usize) -> Option<()> {
        match (&self.work, &self.copy) {
            _ if !self.header.is_claimable() => None,
            (Work::Write { .. }, Some(copy)) => write_frame(target, &self.header, copy),
            (Work::Write { data, remote }, None) => {
                access(target, remote, Bytes::Lent(Lent::ToRead(data)), done)
            }
            (Work::Read { into, remote }, _) => {
                access(target, remote, Bytes::Lent(Lent::ToWrite(into)), done)
            }
            _ => None,
        }
    }
}

fn is_one_sided(frame: &Unread) -> bool {
    matches!(frame.header.kind, kind::WRITE | kind::READ | kind::ATOMIC | kind::RMA_COPY)
}

impl Core {
    /// The endpoint has found nothing to do for a while, or the clock has moved on.
    #[inline(never)]
    pub fn wonder_about_targets(&mut self) {
        self.tx.looks_for_targets = self.tx.may_have_rma();
        self.needs_attention |= self.tx.looks_for_targets;
    }

    /// Whether later reads and writes must not overtake a frame.
    fn is_in_the_way(&self, frame: &Unread) -> bool {
        let is_piece = frame.header.kind == kind::DATA;
        is_one_sided(frame)
            || (is_piece && frame.header.flags & flag::MULTI_FRAGMENT != 0)
            || (kind::starts_request(frame.header.kind)
                && self.settings.order & (FI_ORDER_RAS | FI_ORDER_WAS) != 0)
    }

    /// Does the operation that a frame belongs to.
    fn access_for(&self, target: &mut dyn PassiveTarget, frame: &Unread) -> Option<()> {
        let Unread { header, payload, .. } = frame;
        if header.kind == kind::WRITE && header.flags & flag::MULTI_FRAGMENT == 0 {
            return write_frame(target, header, payload);
        }
        if header.id & SHORT_RMA != 0 {
            let short = self.tx.short_rmas.get((header.id & !SHORT_RMA) as usize)?;
            let (remote, _) = RemoteSegments::decode(header, payload[..].into()).ok()?;
            let into = BuffersMut::from(short.result);
            return access(target, &remote, Bytes::Lent(Lent::ToWrite(&into)), 0);
        }
        let operation = self.tx.ops.get(header.id as usize)?;
        // From its start, as the target may have refused the pieces that it has taken.
        operation.access_alone(target, 0)
    }

    fn is_under_way(&self, conn: ConnId, id: u32) -> bool {
        match id & SHORT_RMA {
            0 => self.tx.ops.get(id as usize).is_some_and(|it| {
                it.conn == conn && matches!(it.stage, Stage::Streaming | Stage::Awaiting)
            }),
            _ => (self.tx.short_rmas.get((id & !SHORT_RMA) as usize))
                .is_some_and(|it| it.conn == conn),
        }
    }

    fn end_alone(&mut self, conn: ConnId, id: u32) {
        if id & SHORT_RMA != 0 {
            return self.end_short_rma((id & !SHORT_RMA) as usize, Protocol::RmaCma, Ok(()));
        }
        self.conns[conn].tx.requests.pop_front_if(|first| *first == id);
        self.tx.ops[id as usize].protocol = Protocol::RmaCma;
        self.end_tx_op(id, Ok(()));
    }

    /// The one-sided operations that have begun to leave and have not ended.
    fn one_sided_under_way(&self, conn: ConnId) -> usize {
        let queue = &self.conns[conn].tx;
        let is_queued = |&&id: &&u32| {
            let TxOp { stage, work, .. } = &self.tx.ops[id as usize];
            *stage == Stage::Queued && !matches!(work, Work::Message { .. })
        };
        queue.one_sided - queue.requests.iter().filter(is_queued).count()
    }

    /// Ends the reads that the target has left in mid-stream.
    fn finish_reads(&mut self, conn: ConnId, target: &mut dyn PassiveTarget, unread: &[Unread]) {
        for id in self.tx.operations_of(&self.conns[conn].tx) {
            let operation = &self.tx.ops[id as usize];
            if operation.work.is_streamed_read()
                && operation.header.kind == kind::READ
                && operation.stage == Stage::Awaiting
                && !unread.iter().any(|it| it.header.kind == kind::READ && it.header.id == id)
                && operation.access_alone(target, operation.moved).is_some()
            {
                let tag = Ticket::encode(operation.ticket);
                self.conns.reply(conn, Header { kind: kind::CANCEL, tag, ..Header::default() });
                self.end_alone(conn, id);
            }
        }
    }

    /// `None` if it has left an operation in the way.
    fn stand_in(&mut self, conn: ConnId, target: &mut dyn PassiveTarget) -> Option<()> {
        let unread = target.unread()?;
        if self.conns[conn].tx.streamed_reads > 0 {
            self.finish_reads(conn, target, &unread);
        }
        let frames: Vec<_> = unread.iter().filter(|it| self.is_in_the_way(it)).collect();
        let is_mid_write = frames.first().is_some_and(|it| it.header.kind == kind::DATA);
        let unread_operations =
            frames.iter().filter(|it| is_one_sided(it)).count() + usize::from(is_mid_write);
        // One that the target has begun could be overtaken.
        (unread_operations == self.one_sided_under_way(conn)).then_some(())?;
        for own in
            frames.chunk_by(|_, next| next.header.kind == kind::DATA && next.header.is_claimable())
        {
            let (first, last) = (own[0], own[own.len() - 1]);
            let is_ours = first.header.is_claimable() && self.is_under_way(conn, first.header.id);
            (is_ours && target.claim(first.number..=last.number)).then_some(())?;
            let outcome = self.access_for(target, first);
            target.end_claim(outcome.is_some());
            outcome?;
            self.end_alone(conn, first.header.id);
        }
        Some(())
    }
}

impl Engine {
    /// A thread that is asleep already would otherwise wait for the target's answer alone.
    pub(super) fn note_local_rma(&mut self) {
        self.core.tx.has_local_rma = true;
        if self.transport.is_asleep() {
            self.transport.set_alarm(Alarm::Retry, NEXT_LOOK);
        }
    }

    #[cold]
    pub fn look_for_absent_targets(&mut self) {
        self.core.tx.looks_for_targets = false;
        let waiting = self.core.conns.iter().filter(|(_, connection)| {
            connection.tx.one_sided > 0 && connection.lane().has(LinkFlags::CMA)
        });
        let waiting: Vec<_> = waiting.map(|(conn, _)| conn).collect();
        self.core.tx.has_local_rma = !waiting.is_empty();
        waiting.into_iter().for_each(|conn| self.look_at_target(conn, ABSENCE));
    }

    /// Stands in for a target that has done nothing for that long.
    pub(super) fn look_at_target(&mut self, conn: ConnId, patience: u64) {
        let connection = &mut self.core.conns[conn];
        let Some(target) = self.transport.passive_target(connection.lane()) else { return };
        let (activity, now) = ((target.taken(), connection.tx.result_pieces), clock::now());
        let own = |it: &Connection| (it.tx.one_sided, it.out.traffic().frames());
        let since = match connection.tx.presence {
            needed if needed == Presence::Needed(activity, own(connection)) => {
                return self.transport.set_alarm(Alarm::Retry, NEXT_LOOK_WHILE_NEEDED);
            }
            Presence::Still(before, since) if before == activity => since,
            _ => now,
        };
        if now - since < patience || connection.is_tentative() {
            connection.tx.presence = Presence::Still(activity, since);
            return self.transport.set_alarm(Alarm::Retry, NEXT_LOOK);
        }
        self.core.conns[conn].tx.presence = match self.core.stand_in(conn, target) {
            Some(()) if target.has_frames_to_take() => Presence::Away(activity.0),
            // Nothing would show its return.
            Some(()) => Presence::Unknown,
            None => {
                self.transport.set_alarm(Alarm::Retry, NEXT_LOOK_WHILE_NEEDED);
                Presence::Needed(activity, own(&self.core.conns[conn]))
            }
        };
    }

    /// Ends the read or write that is next to leave, if its target is still away.
    #[cold]
    pub(super) fn finish_alone(&mut self, conn: ConnId, id: u32) -> bool {
        let (operation, connection) = (&self.core.tx.ops[id as usize], &self.core.conns[conn]);
        if matches!(operation.work, Work::Message { .. })
            || connection.tx.must_wait(self.core.settings.order, operation.tx_info, &operation.work)
        {
            return false;
        }
        let core = &self.core;
        let is_done = self.transport.passive_target(connection.lane()).is_some_and(|target| {
            connection.tx.presence == Presence::Away(target.taken())
                && target.unread().is_some_and(|all| !all.iter().any(|it| core.is_in_the_way(it)))
                && operation.access_alone(target, 0).is_some()
        });
        if is_done {
            let is_read = matches!(operation.work, Work::Read { .. });
            *(if is_read { &mut self.core.stats.reads } else { &mut self.core.stats.writes }) += 1;
            self.core.conns[conn].note_heard();
            self.core.end_alone(conn, id);
        } else {
            self.core.conns[conn].tx.presence = Presence::Unknown;
        }
        is_done
    }
}
