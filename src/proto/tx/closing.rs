//! What an endpoint still delivers when it closes.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use crate::abi::FI_COMPLETION;
use crate::link::api::{LaneId, Transport};
use crate::proto::engine::{Core, Engine};

impl Core {
    /// The lanes on which a peer has sent `CTS` for one of our messages.
    pub fn lanes_with_cts(&self) -> Vec<LaneId> {
        let has_cts = |&id: &u32| self.tx_ops[id as usize].has_cts;
        let pulled =
            self.connections.iter().filter(|(_, it)| self.operations_of(it).iter().any(has_cts));
        pulled.map(|(lane, _)| lane).collect()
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
        self.core.connections.lanes().into_iter().any(|lane| {
            let (core, connection) = (&self.core, &self.core.connections[lane]);
            let is_unwatched =
                |&id: &u32| core.tx_ops[id as usize].tx_info.flags & FI_COMPLETION == 0;
            !connection.has_hung_up
                && (!connection.replies.is_empty()
                    || connection.requests.iter().any(is_unwatched)
                    || self.holds_inject(lane))
        })
    }
}
