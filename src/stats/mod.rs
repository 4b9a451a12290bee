//! The summary that `FI_STATS` prints when an endpoint closes.
#![forbid(unsafe_code)]

mod protocol;

use std::fmt::Write;

pub use self::protocol::Protocol;
use crate::link::caps::LinkKind;

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub frames_sent: u64,
    pub bytes_sent: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn note(&mut self, len: usize) {
        self.frames_sent += 1;
        self.bytes_sent += len as u64;
    }
}

#[derive(Clone, Copy, Default)]
struct LinkStats {
    connections: u64,
    traffic: Traffic,
}

#[derive(Default)]
pub struct Stats {
    pub small_sends: u64,
    pub streamed_sends: u64,
    pub announced_sends: u64,
    pub writes: u64,
    pub reads: u64,
    pub atomics: u64,
    /// Announced messages, by how the receiver got them.
    pub copied_directly: u64,
    pub copies_shared: u64,
    pub pulled: u64,
    /// Messages, reads and writes that this side's card moved with no copy.
    pub rdma_transfers: u64,
    pub rdma_bytes: u64,
    pub retries: u64,
    pub reconnects: u64,
    pub peers_lost: u64,
    /// The whole process's, where the endpoint has `FI_HMEM`.
    pub driver_calls: Option<u64>,
    unexpected: usize,
    unexpected_bytes: usize,
    peak_unexpected_bytes: usize,
    peak_unexpected: usize,
    links: [LinkStats; LinkKind::ALL.len()],
}

impl Stats {
    #[inline]
    pub fn add_unexpected(&mut self, bytes: usize) {
        self.unexpected += 1;
        self.unexpected_bytes += bytes;
        self.peak_unexpected_bytes = self.peak_unexpected_bytes.max(self.unexpected_bytes);
        self.peak_unexpected = self.peak_unexpected.max(self.unexpected);
    }

    #[inline]
    pub fn remove_unexpected(&mut self, bytes: usize) {
        self.unexpected -= 1;
        self.unexpected_bytes -= bytes;
    }

    pub fn unexpected(&self) -> usize {
        self.unexpected
    }

    /// Called once for each connection, when it ends.
    pub fn add_connection(&mut self, link: LinkKind, traffic: Traffic) {
        let Some(total) = self.links.get_mut(link as usize) else { return };
        total.connections += 1;
        total.traffic.frames_sent += traffic.frames_sent;
        total.traffic.bytes_sent += traffic.bytes_sent;
    }

    /// Every line starts with `prefix`, because many processes share one terminal.
    pub fn summary(&self, prefix: &str) -> String {
        let used =
            LinkKind::ALL.into_iter().zip(self.links).filter(|(_, link)| link.connections > 0);
        let links = used.map(|(kind, LinkStats { connections, traffic })| {
            let (name, Traffic { frames_sent, bytes_sent }) = (kind.name(), traffic);
            format!("link {name}: connections {connections}, frames sent {frames_sent}, bytes sent {bytes_sent}")
        });
        let rest = [
            format!(
                "sends: small {}, streamed {}, announced {}; writes {}, reads {}, atomics {}",
                self.small_sends,
                self.streamed_sends,
                self.announced_sends,
                self.writes,
                self.reads,
                self.atomics
            ),
            format!(
                "announced receives: copied directly {} (with the sender's help {}), pulled {}",
                self.copied_directly, self.copies_shared, self.pulled
            ),
            format!(
                "unexpected peak: messages {}, bytes {}; retries {}, reconnects {}, peers lost {}",
                self.peak_unexpected,
                self.peak_unexpected_bytes,
                self.retries,
                self.reconnects,
                self.peers_lost
            ),
        ];
        let device = self.driver_calls.map(|calls| format!("CUDA calls in this process: {calls}"));
        let rdma = (self.links[LinkKind::Verbs as usize].connections > 0).then(|| {
            format!(
                "moved by RDMA with no copy: transfers {}, bytes {}",
                self.rdma_transfers, self.rdma_bytes
            )
        });
        links.chain(rdma).chain(rest).chain(device).fold(String::new(), |mut text, line| {
            let _ = writeln!(text, "{prefix} {line}");
            text
        })
    }
}
