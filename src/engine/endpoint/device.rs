//! Messages that go from device to device between local peers.
#![forbid(unsafe_code)]

use super::protocol::Location;
use super::state::Engine;
use super::transfer::Landing;
use crate::engine::buffer::Buffers;
use crate::hmem::{Description, Way};
use crate::link::transport::{ChannelId, LinkKind, Transport};

/// Above this, a copy between devices is worth the round trip that announcing it costs.
const EAGER_LIMIT: usize = 16 << 10;

/// Whether a message from device memory should wait for its receiver to copy it.
#[inline]
pub fn prefers_announcing(channel: ChannelId, data: &Buffers) -> bool {
    data.device().is_some_and(|device| {
        channel.link() == LinkKind::Shm
            && (data.len() > EAGER_LIMIT || device.scope().requires_p2p())
    })
}

/// Where a local receiver can copy a message in device memory from.
pub fn location(channel: ChannelId, data: &Buffers) -> Option<Location> {
    let (device, buffer) = data.on_one_device().filter(|_| channel.link() == LinkKind::Shm)?;
    device.describe(buffer).map(|description| Location::Device(Box::new(description)))
}

impl<T: Transport> Engine<T> {
    #[cold]
    pub fn fetch_from_device(&mut self, channel: ChannelId, key: u32, from: &Description) {
        let transfer = &mut self.core.transfers[key as usize];
        let copied = match &transfer.landing {
            // Only a peer on this host, of this user, may name memory.
            Landing::Receive(_, receive) if channel.link() == LinkKind::Shm => {
                let into = receive.buffers.slice(0, transfer.len);
                let into = into.on_one_device();
                into.map_or(Ok(false), |(device, into)| device.copy_peer(into, Way::FromPeer, from))
            }
            _ => Ok(false),
        };
        // A sender that has closed may have reused its buffer meanwhile. The pull then fails.
        if copied == Ok(false) || self.transport.was_dropped(channel) {
            return self.core.pull(key);
        }
        transfer.outcome = copied.map(drop);
        self.core.stats.copied_directly += 1;
        self.core.end_transfer(key, Ok(()));
    }
}
