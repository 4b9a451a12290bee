//! Large writes and reads between the GPUs of local peers, in one copy.
//!
//! The initiator describes its memory in a `RMA_COPY` frame, and the target checks the access and
//! does the copy. If the target declines, the operation starts again in the usual way.

use crate::abi::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::error::Error;
use crate::hmem::Visit;
use crate::link::api::{Checked, Header, Violation};
use crate::object::buffer::{BuffersMut, Lent};
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::rndv::mover::{Moved, copy_range};
use crate::proto::tx::queue::Reply;
use crate::proto::wire::{Location, RemoteSegments, Rts, flag, kind, outcome_frame};
use crate::stats::{Protocol, Way};
use crate::sys::bytes::SharedBytes;

/// The outcome of an offer that the target does not take up.
pub const DECLINED: Error = Error::AGAIN;

/// A peer's offer of a write or a read.
pub struct Offer {
    header: Header,
    target: RemoteSegments,
    theirs: Location,
}

impl Engine {
    /// Does the copy that a peer offers, or declines: the usual way then reports any refusal.
    pub fn take_offer(&mut self, conn: ConnId, Offer { header, target, theirs }: &Offer) {
        let (core, is_read) = (&mut self.core, header.flags & flag::RESULT != 0);
        let rights = if is_read { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        let (at, lane) = (target.as_slice()[0], core.conns[conn].lane());
        let copy = |_: &_, ours: BuffersMut| {
            let ours = if is_read { Lent::ToRead(&ours) } else { Lent::ToWrite(&ours) };
            copy_range(&mut self.transport, lane, ours, theirs, 0..at.len, Protocol::RmaCma)
        };
        let visit = Visit::default();
        let via = (&core.scope, &visit);
        let moved = core.domain.regions().access(at.key, at.address, at.len, rights, via, copy);
        match moved.unwrap_or(Moved::Refused) {
            Moved::Started(awaits) => {
                core.await_offer(conn, *header, (target.clone(), visit), awaits)
            }
            moved => core.end_offer(conn, header, target, moved),
        }
    }
}

impl Core {
    pub fn end_offer(&mut self, conn: ConnId, offer: &Header, at: &RemoteSegments, moved: Moved) {
        let outcome = match moved {
            Moved::Done(protocol) if offer.flags & flag::RESULT != 0 => {
                self.note_remote_read(conn, offer.context, protocol, at.len());
                Ok(())
            }
            Moved::Done(protocol) => {
                self.conns[conn].counts.add(protocol, Way::Received, at.len());
                self.note_remote_write(conn, offer, at);
                Ok(())
            }
            Moved::Failed(error) => Err(error),
            _ => Err(DECLINED),
        };
        self.conns.reply(conn, outcome_frame(kind::RMA_COPY_DONE, 0, offer.id, outcome));
    }

    pub fn on_rma_copy(
        &mut self,
        conn: ConnId,
        header: &Header,
        payload: SharedBytes<'_>,
    ) -> Checked {
        self.rx.check_context(header)?;
        self.audit_rdma_requests(conn)?;
        let (target, rest) = RemoteSegments::decode(header, payload)?;
        let Rts { len, location: theirs } = Rts::decode(rest)?;
        if target.as_slice().len() != 1 || target.len() != len {
            return Err(Violation("a malformed offer"));
        }
        let offer = Offer { header: *header, target, theirs };
        self.conns.schedule(conn).tx.owe(Reply::RmaCopy(Box::new(offer)));
        Ok(())
    }
}
