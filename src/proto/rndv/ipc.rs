//! Copies from device to device between local peers: one side describes its memory, the other copies.
#![forbid(unsafe_code)]

use super::Landing;
use crate::error::Result;
use crate::hmem::{Description, Way};
use crate::link::api::{ChannelId, Transport};
use crate::link::caps::LinkFlags;
use crate::object::buffer::{Buffers, Lent};
use crate::proto::engine::Engine;
use crate::proto::wire::Location;
use crate::stats::Protocol;

fn describe(channel: ChannelId, buffers: &Buffers) -> Option<Description> {
    let (device, buffer) = buffers.on_one_device().filter(|_| channel.has(LinkFlags::SAME_HOST))?;
    device.describe(buffer)
}

/// Where a local receiver can copy a message in device memory from.
pub fn location(channel: ChannelId, data: &Buffers) -> Option<Location> {
    describe(channel, data).map(Box::new).map(Location::Device)
}

/// False if the data has to cross the host. Only a local peer may name memory, and only while it
/// is there: once it has closed, its program may use the buffer for anything.
pub fn copy_peer(
    (transport, channel): (&mut impl Transport, ChannelId),
    ours: Lent<'_>,
    theirs: &Description,
) -> Result<bool> {
    let way = match ours {
        Lent::ToRead(_) => Way::ToPeer,
        Lent::ToWrite(_) => Way::FromPeer,
    };
    let Some((device, ours)) = ours.on_one_device() else { return Ok(false) };
    transport.while_attached(channel, || device.copy_peer(ours, way, theirs)).unwrap_or(Ok(false))
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub fn fetch_from_device(&mut self, channel: ChannelId, key: u32, from: &Description) {
        let transfer = &mut self.core.transfers[key as usize];
        let Landing::Receive(_, receive) = &transfer.landing else { return self.core.pull(key) };
        let into = receive.buffers.slice(0, transfer.len);
        match copy_peer((&mut self.transport, channel), Lent::ToWrite(&into), from) {
            Ok(false) => return self.core.pull(key),
            copied => transfer.outcome = copied.map(drop),
        }
        if transfer.outcome.is_ok() {
            self.core.count_inbound(key, Protocol::RndvIpc);
        }
        self.core.stats.copied_directly += 1;
        self.core.end_transfer(key, Ok(()));
    }
}
