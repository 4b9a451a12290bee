//! Transfers whose bytes a device is copying. Progress looks at them, and never waits.

use super::mover::Moved;
use super::{Awaits, Destination, RndvOp, RndvTable};
use crate::error::Result;
use crate::hmem::Visit;
use crate::link::api::{Checked, Header};
use crate::proto::conn::ConnId;
use crate::proto::engine::{Core, Engine};
use crate::proto::rma::device::Serving;
use crate::proto::rx::{Envelope, Following, Receive};
use crate::proto::wire::{RemoteSegments, kind};
use crate::stats::Protocol;
use crate::sys::bytes::SharedBytes;

/// What a stream's bytes are for: a `RndvOp`, or a read of ours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inflow {
    Rndv(u32),
    Read(u32),
}

impl RndvOp {
    #[inline(always)]
    fn has_landed(&self) -> Result<bool> {
        match &self.landing {
            Destination::Receive(_, receive) => receive.buffers.has_landed(),
            Destination::Regions(_, visit) => visit.has_landed(),
            _ => Ok(true),
        }
    }

    fn is_congested(&self) -> bool {
        match &self.landing {
            Destination::Receive(_, receive) => receive.buffers.is_congested(),
            Destination::Regions(_, visit) => visit.is_congested(),
            _ => false,
        }
    }

    /// Its peer's later requests must not be seen to overtake it.
    fn holds_peer(&self) -> bool {
        self.awaits == Awaits::Landing
            && (self.is_followed
                || matches!(self.landing, Destination::Regions(..) | Destination::Serving(_)))
    }
}

impl RndvTable {
    pub fn awaits_device(&self) -> bool {
        !self.on_device.is_empty()
    }

    pub fn has_congestion(&self) -> bool {
        !self.congested.is_empty()
    }

    pub fn holds_peer(&self, conn: ConnId) -> bool {
        let mut waiting = self.on_device.iter().map(|&key| &self.ops[key as usize]);
        waiting.any(|rndv| rndv.conn == conn && rndv.holds_peer())
    }
}

impl Core {
    /// For a transfer whose bytes have all come.
    #[inline(always)]
    pub(super) fn end_once_landed(&mut self, key: u32) {
        let rndv = &self.rndv.ops[key as usize];
        // Ending it finds any failure again.
        match rndv.outcome.and_then(|()| rndv.has_landed()) {
            Ok(false) => self.await_landing(key),
            _ => self.end_rndv(key, Ok(())),
        }
    }

    #[cold]
    fn await_landing(&mut self, key: u32) {
        self.await_device(key, Awaits::Landing);
        let rndv = &self.rndv.ops[key as usize];
        let (conn, is_write) = (rndv.conn, rndv.holds_peer());
        self.conns[conn].rx.stop_following(Following::RndvOp(key));
        if is_write {
            self.review_turn(conn);
        }
    }

    fn end_landing_rndv(&mut self, key: u32) {
        let rndv = &self.rndv.ops[key as usize];
        if rndv.holds_peer() {
            self.review_turn(rndv.conn);
        }
        self.end_rndv(key, Ok(()));
    }

    pub fn await_serving(&mut self, conn: ConnId, header: Header, serving: Serving) {
        let rndv = RndvOp::new(conn, header, Destination::Serving(Box::new(serving)), 0);
        let key = self.rndv.ops.insert(rndv) as u32;
        self.await_landing(key);
    }

    fn has_ended_on_device(&self, key: u32) -> Result<bool> {
        let rndv = &self.rndv.ops[key as usize];
        match &rndv.landing {
            Destination::Serving(serving) => Ok(serving.access.advance(self.domain.regions())),
            _ => rndv.has_landed(),
        }
    }

    /// After a piece of a stream.
    #[inline(always)]
    pub(super) fn watch_inflow(&mut self, inflow: Inflow) {
        if self.has_hmem() && !self.rndv.congested.contains(&inflow) && self.is_behind(inflow) {
            self.rndv.congested.push(inflow);
            self.needs_attention = true;
        }
    }

    #[cold]
    fn is_behind(&self, inflow: Inflow) -> bool {
        match inflow {
            Inflow::Rndv(key) => self.rndv.ops.get(key as usize).is_some_and(RndvOp::is_congested),
            Inflow::Read(id) => self.tx.is_congested(id),
        }
    }

    /// Whether the links are to be left unread, since none can keep a piece of a stream for later.
    pub fn is_congested(&mut self) -> bool {
        while self.rndv.congested.last().is_some_and(|&inflow| !self.is_behind(inflow)) {
            self.rndv.congested.pop();
        }
        self.rndv.has_congestion()
    }

    /// For a read, write or atomic, which must not overtake its peer's messages either.
    #[cold]
    pub fn hold_behind_landings(&mut self, conn: ConnId) {
        for key in self.rndv.on_device.clone() {
            let rndv = &mut self.rndv.ops[key as usize];
            if rndv.conn == conn && rndv.awaits == Awaits::Landing {
                rndv.is_followed = true;
                self.review_turn(conn);
            }
        }
    }

    /// Waits for the transfers that need nothing more from their peers: all, or one connection's.
    pub fn settle_landings(&mut self, only: Option<ConnId>) {
        let (ops, waiting) = (&self.rndv.ops, &mut self.rndv.on_device);
        let is_due =
            |it: &RndvOp| it.awaits == Awaits::Landing && only.is_none_or(|conn| conn == it.conn);
        let landing = waiting.extract_if(.., |key| is_due(&ops[*key as usize]));
        landing.collect::<Vec<_>>().into_iter().for_each(|key| self.end_landing_rndv(key));
    }

    /// For a message that came in one frame.
    #[cold]
    pub fn land_message_on_device(
        &mut self,
        conn: ConnId,
        (envelope, receive): (&Envelope, Receive),
        bytes: SharedBytes<'_>,
    ) {
        let mut rndv = RndvOp::message(conn, *envelope, Some(receive), bytes.len());
        rndv.land((self.domain.regions(), &self.scope), bytes);
        let key = self.rndv.ops.insert(rndv);
        self.end_once_landed(key as u32);
    }

    /// Likewise for a write, which may be to a device.
    #[cold]
    pub fn land_write_on_device(
        &mut self,
        conn: ConnId,
        (header, to): (&Header, RemoteSegments),
        allowed: Result<()>,
        bytes: SharedBytes<'_>,
    ) -> Checked {
        let landing = Destination::Regions(to, Visit::default());
        let rndv = RndvOp { outcome: allowed, ..RndvOp::new(conn, *header, landing, bytes.len()) };
        let key = self.rndv.ops.insert(rndv);
        self.advance(key as u32, bytes.len(), |rndv, regions| rndv.land(regions, bytes))
    }

    pub(super) fn await_device(&mut self, key: u32, awaits: Awaits) {
        self.rndv.ops[key as usize].awaits = awaits;
        self.rndv.on_device.push(key);
        self.needs_attention = true;
    }

    /// For a peer's write or read, whose copy between devices has started.
    pub fn await_offer(
        &mut self,
        conn: ConnId,
        header: Header,
        (target, visit): (RemoteSegments, Visit),
        awaits: Awaits,
    ) {
        let (len, landing) = (target.len(), Destination::Regions(target, visit));
        let key = self.rndv.ops.insert(RndvOp::new(conn, header, landing, len));
        self.await_device(key as u32, awaits);
    }
}

impl Engine {
    /// Ends the transfers whose copies have ended, oldest first.
    pub fn look_at_device_copies(&mut self) {
        let mut place = 0;
        while let Some(&key) = self.core.rndv.on_device.get(place) {
            match self.core.has_ended_on_device(key) {
                Ok(false) => place += 1,
                landed => {
                    self.core.rndv.on_device.remove(place);
                    self.end_device_copy(key, landed.map(drop));
                }
            }
        }
    }

    fn end_device_copy(&mut self, key: u32, landed: Result<()>) {
        let rndv = &mut self.core.rndv.ops[key as usize];
        if rndv.awaits == Awaits::Landing {
            return self.core.end_landing_rndv(key);
        }
        let (conn, header) = (rndv.conn, rndv.header);
        let (lane, is_offer) = (self.core.conns[conn].lane(), header.kind == kind::RMA_COPY);
        if std::mem::replace(&mut rndv.awaits, Awaits::Nothing) == Awaits::CopyIntoPeer {
            self.transport.hold_peer(lane, false);
        }
        let moved = match landed {
            Err(error) => Moved::Failed(error),
            // If the peer has left, its program may have reused the buffer.
            Ok(()) if self.transport.while_attached(lane, || ()).is_none() => Moved::Refused,
            Ok(()) => Moved::Done(if is_offer { Protocol::RmaIpc } else { Protocol::RndvIpc }),
        };
        if !is_offer {
            self.core.note_moved(key, moved);
        } else if let Destination::Regions(target, _) =
            self.core.rndv.ops.remove(key as usize).landing
        {
            self.core.end_offer(conn, &header, &target, moved);
        }
    }
}
