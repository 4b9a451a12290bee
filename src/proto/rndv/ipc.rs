//! Copies from device to device between local peers: one side describes its memory, the other copies.
#![forbid(unsafe_code)]

use super::Destination;
use crate::error::Result;
use crate::hmem::{Description, Way};
use crate::link::api::{LaneId, Transport};
use crate::link::caps::LinkFlags;
use crate::object::buffer::{Buffers, Lent};
use crate::proto::engine::Engine;
use crate::proto::wire::Location;
use crate::stats::Protocol;

fn describe(lane: LaneId, buffers: &Buffers) -> Option<Description> {
    let (device, buffer) = buffers.on_one_device().filter(|_| lane.has(LinkFlags::SAME_HOST))?;
    device.describe(buffer)
}

/// Where a local receiver can copy a message in device memory from.
pub fn location(lane: LaneId, data: &Buffers) -> Option<Location> {
    describe(lane, data).map(Box::new).map(Location::Device)
}

/// False if the data has to cross the host. Only a local peer may name memory, and only while it
/// is there: once it has closed, its program may use the buffer for anything.
pub fn copy_peer(
    (transport, lane): (&mut impl Transport, LaneId),
    ours: Lent<'_>,
    theirs: &Description,
) -> Result<bool> {
    let way = match ours {
        Lent::ToRead(_) => Way::ToPeer,
        Lent::ToWrite(_) => Way::FromPeer,
    };
    let Some((device, ours)) = ours.on_one_device() else { return Ok(false) };
    transport.while_attached(lane, || device.copy_peer(ours, way, theirs)).unwrap_or(Ok(false))
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub fn move_by_ipc(&mut self, lane: LaneId, key: u32, from: &Description) {
        let rndv = &mut self.core.rndv_ops[key as usize];
        let Destination::Receive(_, receive) = &rndv.landing else {
            return self.core.send_cts(key);
        };
        let into = receive.buffers.slice(0, rndv.len);
        match copy_peer((&mut self.transport, lane), Lent::ToWrite(&into), from) {
            Ok(false) => return self.core.send_cts(key),
            copied => rndv.outcome = copied.map(drop),
        }
        if rndv.outcome.is_ok() {
            self.core.count_inbound(key, Protocol::RndvIpc);
        }
        self.core.stats.copied_directly += 1;
        self.core.end_rndv(key, Ok(()));
    }
}
