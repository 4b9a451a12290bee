//! What a peer says of our operations.

use super::queue::{Stream, StreamSource};
use super::{Stage, TxOp, classify};
use crate::error::{Error, Failure};
use crate::link::api::{Checked, Header, Violation};
use crate::object::buffer::BuffersMut;
use crate::proto::completion::Counted;
use crate::proto::conn::ConnId;
use crate::proto::engine::Core;
use crate::proto::request::Work;
use crate::proto::rma::copy::DECLINED;
use crate::proto::ticket::Ticket;
use crate::proto::wire::{flag, head_of, kind, outcome_of};
use crate::stats::Protocol;

impl Core {
    /// The operation that a peer's answer names.
    #[inline]
    fn awaiting(&mut self, conn: ConnId, id: u32) -> Checked<&mut TxOp> {
        self.answered(conn, id, |it| it.stage == Stage::Awaiting)
    }

    #[inline]
    fn answered(
        &mut self,
        conn: ConnId,
        id: u32,
        is_due: impl Fn(&TxOp) -> bool,
    ) -> Checked<&mut TxOp> {
        let awaiting = self.tx.ops.get_mut(id as usize).filter(|it| it.conn == conn && is_due(it));
        let operation = awaiting.ok_or(Violation("an answer to nothing that we asked"))?;
        let connection = &mut self.conns[conn];
        connection.tx.confirmed = connection.tx.confirmed.max(operation.follows);
        Ok(operation)
    }

    /// What an `ACK` with an error means.
    #[cold]
    pub(super) fn refusal(&self, conn: ConnId, error: Error) -> Failure {
        let cause = match error {
            Error::NOKEY => "it has no memory region with that key",
            Error::ACCES => {
                "the access is outside its memory region, or the region does not allow it"
            }
            Error::PERM => "its GPU settings forbid the copy",
            _ => "it could not carry out the operation",
        };
        self.blame(conn, error, cause)
    }

    pub fn on_ack(&mut self, conn: ConnId, header: &Header) -> Checked {
        let operation = self.awaiting(conn, header.id)?;
        let outcome = outcome_of(header);
        let is_read = classify(&operation.work).1 == Counted::Read;
        if outcome.is_ok() && is_read && operation.remote_buffer().is_none() {
            return Err(Violation("a read that succeeded with no bytes"));
        }
        let outcome = outcome.map_err(|error| self.refusal(conn, error));
        self.end_tx_op(header.id, outcome);
        Ok(())
    }

    /// A read's or a fetching atomic's bytes: the `len` that `land` puts at the given place.
    #[inline]
    pub fn on_result(
        &mut self,
        conn: ConnId,
        id: u32,
        most: usize,
        land: impl FnOnce(&BuffersMut, usize) -> crate::error::Result<usize>,
    ) -> Checked {
        let operation = self.awaiting(conn, id)?;
        let (Work::Read { into, .. } | Work::Atomic { result: into, .. }) = &operation.work else {
            return Err(Violation("bytes for an operation that reads none"));
        };
        if most > into.len() - operation.moved {
            return Err(Violation("more bytes than we asked for"));
        }
        // An RDMA read comes this way when the target's card cannot have its memory.
        operation.protocol = Protocol::RmaAm;
        let landed = land(into, operation.moved);
        operation.moved += landed.unwrap_or(most);
        // A failed copy is remembered in the header, which has left, until the stream has ended.
        if let Err(error) = landed {
            operation.header.data = error.code() as u64;
            operation.header.flags |= flag::RESULT;
        }
        if operation.moved == into.len() {
            let has_failed = operation.header.flags & flag::RESULT != 0;
            let copied = if has_failed { outcome_of(&operation.header) } else { Ok(()) };
            match copied.and_then(|()| into.has_landed()) {
                Ok(false) => self.await_result(id),
                landed => {
                    let outcome = landed.and(into.settle()).map_err(Failure::from);
                    self.end_tx_op(id, outcome);
                }
            }
        }
        Ok(())
    }

    pub fn on_cts(&mut self, conn: ConnId, header: &Header) -> Checked {
        let is_due = |it: &TxOp| matches!(it.stage, Stage::Awaiting | Stage::Streaming);
        let operation = self.answered(conn, header.id, is_due)?;
        let sent = if header.flags & flag::HEAD != 0 { head_of(&operation.header) } else { 0 };
        if !(operation.is_held_back() || operation.is_rdma_write())
            || !(sent as u64..=operation.work.len() as u64).contains(&header.data)
        {
            return Err(Violation("a request for bytes that we did not announce"));
        }
        let ticket = Ticket::of(header).filter(|_| operation.is_held_back());
        (operation.has_cts, operation.ticket) = (true, ticket);
        operation.protocol = match ticket {
            Some(_) => Protocol::RndvCma,
            None if operation.is_held_back() => Protocol::RndvStream,
            None => Protocol::RmaAm,
        };
        let (from, len) = (StreamSource::Message(header.id), header.data as usize);
        // The tag is for `Sink::reread`.
        let (id, tag) = (header.tag as u32, u64::from(header.id) | Ticket::encode(ticket));
        let has_company = self.conns[conn].tx.under_way > 1;
        let flags = Header::STEADY | if has_company { Header::BACKLOG } else { 0 };
        let piece = Header { kind: kind::DATA, flags, id, tag, ..Header::default() };
        let streams = &mut self.conns.schedule(conn).tx.streams;
        streams.push_back(Stream { header: piece, from, sent, len, is_new: streams.is_empty() });
        Ok(())
    }

    pub fn on_rma_copy_done(&mut self, conn: ConnId, header: &Header) -> Checked {
        let (queue, id) = (&mut self.conns.schedule(conn).tx, header.id);
        let first = queue.requests.front().filter(|&&first| first == id);
        let operation = first.map(|_| &mut self.tx.ops[id as usize]);
        let operation = operation.filter(|operation| operation.stage == Stage::Offered);
        let operation = operation.ok_or(Violation("an answer to nothing that we offered"))?;
        let outcome = outcome_of(header);
        if outcome == Err(DECLINED) {
            queue.note_end(operation);
            (operation.stage, operation.protocol) = (Stage::Queued, Protocol::RmaAm);
            return Ok(());
        }
        queue.requests.pop_front();
        let is_read = matches!(operation.work, Work::Read { .. });
        *(if is_read { &mut self.stats.reads } else { &mut self.stats.writes }) += 1;
        let outcome = outcome.map_err(|error| self.blame(conn, error, "its device copy failed"));
        self.end_tx_op(id, outcome);
        Ok(())
    }
}
