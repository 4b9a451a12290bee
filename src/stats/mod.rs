//! What an endpoint counts, for `FI_STATS`, `fi_profile` and `weft-stat`; and the trace.
#![forbid(unsafe_code)]

mod age;
mod counts;
mod protocol;
pub mod trace;

use std::fmt::Write;

pub use self::age::{Clock, Stamp};
pub use self::counts::{Count, Counts, Way};
pub use self::protocol::Protocol;
use crate::link::caps::{LinkFlags, LinkKind};

#[derive(Clone, Copy, Default)]
pub struct LinkStats {
    connections: u64,
    frames: Count,
    pub counts: Counts,
}

/// By `LinkKind`.
pub type ByLink = [LinkStats; LinkKind::ALL.len()];

pub fn add_all(links: &mut ByLink, more: &ByLink) {
    for (total, more) in links.iter_mut().zip(more) {
        total.connections += more.connections;
        total.frames += more.frames;
        total.counts += &more.counts;
    }
}

pub fn add_connection(links: &mut [LinkStats], link: LinkKind, frames: Count, counts: &Counts) {
    let Some(total) = links.get_mut(link as usize) else { return };
    total.connections += 1;
    total.frames += frames;
    total.counts += counts;
}

#[derive(Default)]
pub struct Stats {
    pub rndv_sends: u64,
    pub writes: u64,
    pub reads: u64,
    pub atomics: u64,
    /// Rendezvous, by how the receiver got them.
    pub copied_directly: u64,
    pub copies_split: u64,
    pub pulled: u64,
    /// Messages, reads and writes that this side's card moved with no copy.
    pub rdma_transfers: u64,
    pub rdma_bytes: u64,
    pub retries: u64,
    pub reconnects: u64,
    pub peers_lost: u64,
    unexpected: usize,
    unexpected_bytes: usize,
    peak_unexpected_bytes: usize,
    peak_unexpected: usize,
    /// Of the connections that have ended. Boxed, as an engine is built on a small stack.
    pub ended: Box<ByLink>,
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

    /// Every line starts with `prefix`, because many processes share one terminal.
    pub fn summary(&self, links: &ByLink, prefix: &str) -> String {
        let sent = |protocol| -> u64 {
            links.iter().map(|link| link.counts.get(protocol, Way::Sent).operations).sum()
        };
        let used = LinkKind::ALL.into_iter().zip(links).filter(|(_, link)| link.connections > 0);
        let has_rdma = used.clone().any(|(kind, _)| kind.caps().flags.contains(LinkFlags::RDMA));
        let by_link = used.flat_map(|(kind, LinkStats { connections, frames, counts })| {
            let (name, Count { operations: frames, bytes: framed }) = (kind.name(), frames);
            let copies = [Protocol::RndvCma, Protocol::RndvIpc, Protocol::RmaCma, Protocol::RmaIpc];
            let copied = copies.iter().map(|&it| counts.get(it, Way::Sent).bytes);
            let bytes = copied.fold(*framed, u64::wrapping_add);
            let total = format!(
                "link {name}: connections {connections}, frames sent {frames}, bytes sent {bytes}"
            );
            [total].into_iter().chain(counts.used().map(move |(protocol, [sent, received])| {
                format!(
                    "{protocol} on {name}: sent {} ({} bytes), received {} ({} bytes)",
                    sent.operations, sent.bytes, received.operations, received.bytes
                )
            }))
        });
        let rest = [
            format!(
                "sends: small {}, streamed {}, announced {}; writes {}, reads {}, atomics {}",
                sent(Protocol::Eager),
                sent(Protocol::EagerMulti),
                self.rndv_sends,
                self.writes,
                self.reads,
                self.atomics
            ),
            format!(
                "announced receives: copied directly {} (with the sender's help {}), pulled {}",
                self.copied_directly, self.copies_split, self.pulled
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

        let rdma = has_rdma.then(|| {
            format!(
                "moved by RDMA with no copy: transfers {}, bytes {}",
                self.rdma_transfers, self.rdma_bytes
            )
        });
        by_link.chain(rdma).chain(rest).fold(String::new(), |mut text, line| {
            let _ = writeln!(text, "{prefix} {line}");
            text
        })
    }
}
