//! Operations that end without an answer: by a cancel, with their connection, or at a close.

use std::time::{Duration, Instant};

use super::first_frame::RemoteAccess;
use super::queue::SendQueue;
use super::{Stage, TxOp, TxTable};
use crate::abi::FI_COMPLETION;
use crate::error::{Error, Failure};
use crate::link::api::{Header, LaneId};
use crate::proto::completion::{Completer, TxCompletionInfo};
use crate::proto::conn::{ConnId, Conns};
use crate::proto::engine::{Core, Engine};
use crate::proto::request::{CANCELLED, SILENT, Work};
use crate::proto::triggered::DEFERRED_CTX;
use crate::proto::wire::flag;

impl TxOp {
    /// Whether an operation that has begun may yet read or write the program's memory.
    fn uses_memory(&self) -> bool {
        let is_bounced = matches!(self.remote_access, RemoteAccess::Bounced(_));
        (self.stage != Stage::Awaiting && !is_bounced)
            || match &self.work {
                Work::Message { .. } => self.is_held_back(),
                Work::Write { .. } => self.is_rdma_write(),
                Work::Read { .. } => true,
                Work::Atomic { result, .. } => result.len() > 0,
            }
    }
}

impl TxTable {
    fn ids_where(&self, is_chosen: impl Fn(&TxOp) -> bool) -> Vec<u32> {
        self.ops.iter().filter(|(_, it)| is_chosen(it)).map(|(id, _)| id as u32).collect()
    }

    /// The count of frames that are known to have arrived, or that an operation which fails follows.
    pub fn accounted_for(&self, queue: &SendQueue) -> u64 {
        queue.newest.map_or(0, |id| self.ops[id as usize].follows).max(queue.confirmed)
    }

    /// Has the operations of a connection that has ended start over on another.
    pub fn requeue(&mut self, ended: &SendQueue, to: ConnId, conns: &mut Conns) {
        conns[to].tx.has_refused_inject |= ended.has_refused_inject;
        for id in self.operations_of(ended) {
            let (operation, connection) = (&mut self.ops[id as usize], conns.schedule(to));
            (operation.conn, operation.stage, operation.moved) = (to, Stage::Queued, 0);
            if matches!(operation.work, Work::Message { .. }) {
                connection.credit.spend(operation.eager_bytes());
                if !operation.expects_answer() {
                    operation.header.flags |= flag::ACK_ARRIVAL;
                }
            } else {
                connection.tx.one_sided += 1;
            }
            connection.tx.requests.push_back(id);
            self.enlist(id, connection);
        }
    }

    /// Has an operation that can no longer be stopped count as cancelled if it fails.
    pub fn cancel_late(&mut self, context: usize) -> bool {
        let general = self.ops.iter_mut().map(|(_, operation)| &mut operation.tx_info);
        let mut all = general.chain(self.short_rmas.iter_mut().map(|(_, it)| &mut it.tx_info));
        let found = all.find(|tx_info| tx_info.context == context && tx_info.ctx < DEFERRED_CTX);
        found.map(|tx_info| tx_info.flags |= CANCELLED).is_some()
    }

    /// Lets go of every queue and counter. Each operation keeps whether the program could follow it.
    pub fn silence(&mut self) {
        for (_, TxOp { tx_info, .. }) in &mut self.ops {
            if self.contexts.get(usize::from(tx_info.ctx)).is_some_and(|ctx| ctx.reports(0)) {
                tx_info.flags |= FI_COMPLETION;
            }
        }
        self.contexts.fill_with(Completer::default);
    }
}

impl Core {
    /// Fails all that uses a connection. `ended` is its queue, if it has left the table.
    pub fn fail_transmits(&mut self, conn: ConnId, ended: Option<&SendQueue>, detail: &Failure) {
        self.conns.get_mut(conn).into_iter().for_each(|it| it.tx.requests.clear());
        let queue = ended.unwrap_or_else(|| &self.conns[conn].tx);
        let (ids, may_have_short_rmas) = (self.tx.operations_of(queue), queue.one_sided > 0);
        for id in ids {
            let landed = self.tx.ops[id as usize].settle();
            self.end_tx_op(id, landed.unwrap_or_else(|| Err(detail.clone())));
        }
        if may_have_short_rmas {
            self.end_short_rmas(|short| short.conn == conn, Err(detail.clone()));
        }
    }

    /// An inject that has left is complete, though its answer will never be read.
    pub fn complete_sent_injects(&mut self) {
        let is_sent = |it: &TxOp| {
            it.tx_info.flags & SILENT != 0 && matches!(it.stage, Stage::Awaiting | Stage::Native)
        };
        self.tx.ids_where(is_sent).into_iter().for_each(|id| self.end_tx_op(id, Ok(())));
        self.end_short_rmas(|short| short.tx_info.flags & SILENT != 0, Ok(()));
    }

    fn cancel_queued(&mut self, id: u32) {
        let conn = self.tx.ops[id as usize].conn;
        self.conns[conn].tx.requests.retain(|&queued| queued != id);
        self.end_tx_op(id, Err(Error::CANCELED.into()));
    }

    /// Ends a transmit operation that has not begun to leave. Returns whether there was one.
    pub fn cancel_transmit(&mut self, context: usize) -> bool {
        let found = self.tx.ops.iter().find(|(_, operation)| {
            let TxCompletionInfo { ctx, context: own, flags } = operation.tx_info;
            let is_inject = flags & SILENT != 0;
            own == context && ctx < DEFERRED_CTX && operation.stage == Stage::Queued && !is_inject
        });
        found.map(|(id, _)| id as u32).map(|id| self.cancel_queued(id)).is_some()
    }

    /// Silences a context's operations and cancels those that are queued. Returns the connections
    /// on which others may yet use the program's memory.
    pub fn abandon_transmits(&mut self, ctx: u16) -> Vec<ConnId> {
        let mut busy = Vec::new();
        for (_, short) in self.tx.short_rmas.iter_mut().filter(|(_, it)| it.tx_info.ctx == ctx) {
            short.tx_info.flags |= SILENT;
            busy.extend((short.result.len() > 0).then_some(short.conn));
        }
        for id in self.tx.ids_where(|it| self.deferred.context_of(it.tx_info) == ctx) {
            let operation = &mut self.tx.ops[id as usize];
            operation.tx_info.flags |= SILENT;
            if operation.stage == Stage::Queued {
                self.cancel_queued(id);
            } else if operation.uses_memory() {
                busy.push(operation.conn);
            } else if operation.header.is_claimable() {
                // Only its frames have the bytes now.
                operation.header.flags &= !Header::CLAIMABLE;
            }
        }
        busy
    }

    /// The lanes on which a peer has sent `CTS` for one of our messages.
    pub fn lanes_with_cts(&self) -> Vec<LaneId> {
        let has_cts = |&id: &u32| self.tx.ops[id as usize].has_cts;
        let pulled =
            self.conns.iter().filter(|(_, it)| self.tx.operations_of(&it.tx).iter().any(has_cts));
        pulled.map(|(_, connection)| connection.lane()).collect()
    }
}

impl Engine {
    /// Between fruitless turns of one that is closing.
    pub const LINGER_PAUSE: Duration = Duration::from_micros(100);

    pub fn deliver_owed_frames(&mut self, deadline: Instant) {
        while self.owes_frames() && Instant::now() < deadline {
            if !self.progress() {
                std::thread::sleep(Self::LINGER_PAUSE);
            }
        }
    }

    /// Whether a peer waits for a reply, or a send that the program cannot follow is still queued.
    pub fn owes_frames(&mut self) -> bool {
        self.core.conns.ids().into_iter().any(|conn| {
            let (core, connection) = (&self.core, &self.core.conns[conn]);
            let is_unwatched =
                |&id: &u32| core.tx.ops[id as usize].tx_info.flags & FI_COMPLETION == 0;
            let may_be_repeated =
                |id: &u32| core.tx.ops[*id as usize].stage == Stage::Native && is_unwatched(id);
            !connection.has_hung_up()
                && (!connection.tx.replies.is_empty()
                    || connection.tx.requests.iter().any(is_unwatched)
                    || (connection.tx.has_native()
                        && core.tx.operations_of(&connection.tx).iter().any(may_be_repeated))
                    || self.holds_inject(conn))
        })
    }
}
