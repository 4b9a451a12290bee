//! What an endpoint still delivers when it closes.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::abi::FI_COMPLETION;
use crate::link::api::{ChannelId, Transport};
use crate::proto::engine::{Core, Engine};

impl Core {
    /// The channels on which a peer is pulling one of our messages.
    pub fn pulled_channels(&self) -> Vec<ChannelId> {
        let is_pulled = |&id: &u32| self.outbound[id as usize].is_pulled;
        let pulled =
            self.connections.iter().filter(|(_, it)| self.operations_of(it).iter().any(is_pulled));
        pulled.map(|(channel, _)| channel).collect()
    }
}

impl<T: Transport> Engine<T> {
    pub fn deliver_owed_frames(&mut self, deadline: Instant) {
        while self.owes_frames() && Instant::now() < deadline {
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// Whether a peer waits for a reply, or a send that the program cannot follow is still queued.
    fn owes_frames(&mut self) -> bool {
        self.core.connections.channels().into_iter().any(|channel| {
            let (core, connection) = (&self.core, &self.core.connections[channel]);
            let is_unwatched =
                |&id: &u32| core.outbound[id as usize].notice.flags & FI_COMPLETION == 0;
            !connection.has_hung_up
                && (!connection.replies.is_empty()
                    || connection.requests.iter().any(is_unwatched)
                    || self.holds_inject(channel))
        })
    }
}
