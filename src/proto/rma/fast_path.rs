//! Serving a small read, write or atomic on one piece of host memory. `target` takes any other.

use crate::abi::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::limits::ORDERED_READ_SIZE;
use crate::link::api::Header;
use crate::object::atomic::{Kind, Operation};
use crate::proto::completion::Counted;
use crate::proto::conn::ConnId;
use crate::proto::engine::Core;
use crate::proto::tx::queue::Reply;
use crate::proto::wire::{RemoteSegment, flag, kind, outcome_frame};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

impl Core {
    /// Serves a `READ`, `WRITE` or `ATOMIC` frame. `None` if it has done nothing.
    #[inline(always)]
    pub fn try_serve(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Option<()> {
        let (RemoteSegment { address, len, key }, values) = RemoteSegment::decode(payload)?;
        let ctx = self.rx.try_completer(header.context)?;
        if header.tag as u32 != 1
            || len > ORDERED_READ_SIZE
            || header.flags & (flag::HAS_DATA | flag::MULTI_FRAGMENT) != 0
        {
            return None;
        }
        let (regions, bounces) = (self.domain.regions(), &mut self.bounces);
        let (counted, result) = match header.kind {
            kind::READ => {
                let conns = &mut self.conns;
                regions.access_contiguous(
                    key,
                    address,
                    len,
                    FI_REMOTE_READ,
                    #[inline(always)]
                    |memory| {
                        // Filled in its place: moving bytes that were just copied stalls.
                        let connection = conns.schedule(conn);
                        connection.counts.add(Protocol::RmaAm, Way::Sent, len);
                        let reply = Reply::Result { id: header.id, bytes: bounces.take(len) };
                        if let Reply::Result { bytes, .. } = connection.tx.owe(reply) {
                            memory.read(bytes);
                        }
                    },
                )?;
                ctx.count(Counted::Read, len);
                return Some(());
            }
            kind::WRITE if values.len() == len => {
                regions.access_contiguous(key, address, len, FI_REMOTE_WRITE, |memory| {
                    memory.write(values)
                })?;
                (Counted::Write, None)
            }
            kind::ATOMIC => {
                let operation = Operation::decode((header.tag >> 32) as u16).ok()?;
                let (operand, compare) = split_values(operation, len, values)?;
                let fetches = operation.kind() != Kind::Write;
                let previous = regions.access_contiguous(
                    key,
                    address,
                    len,
                    atomic_rights(operation),
                    |memory| {
                        let mut previous = bounces.take(if fetches { len } else { 0 });
                        memory.apply_atomic(operation, operand, compare, &mut previous);
                        previous
                    },
                )?;
                (
                    if operation.has_operand() { Counted::Write } else { Counted::Read },
                    fetches.then_some(previous),
                )
            }
            _ => return None,
        };
        ctx.count(counted, len);
        let connection = self.conns.schedule(conn);
        connection.counts.add(Protocol::RmaAm, Way::Received, len);
        connection.tx.owe(match result {
            Some(bytes) => Reply::Result { id: header.id, bytes },
            None => Reply::Frame(outcome_frame(kind::ACK, 0, header.id, Ok(()))),
        });
        Some(())
    }
}

/// The operands and the values to compare, if `values` is right for `len` bytes of target.
#[inline(always)]
pub fn split_values(
    operation: Operation,
    len: usize,
    values: SharedBytes<'_>,
) -> Option<(SharedBytes<'_>, SharedBytes<'_>)> {
    let (operand, compare) =
        values.split_at_checked(if operation.has_operand() { len } else { 0 })?;
    let is_whole = compare.len() == if operation.kind() == Kind::Compare { len } else { 0 };
    // Every element size is a power of two.
    (is_whole && len & (operation.element_size() - 1) == 0).then_some((operand, compare))
}

#[inline(always)]
pub fn atomic_rights(operation: Operation) -> u64 {
    let read = if operation.kind() == Kind::Write { 0 } else { FI_REMOTE_READ };
    read | if operation.has_operand() { FI_REMOTE_WRITE } else { 0 }
}
