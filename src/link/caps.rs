//! What each link says of itself. The engine chooses by this, and never by a link's name.
#![forbid(unsafe_code)]

pub use super::list::LinkKind;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct LinkFlags: u8 {
        /// The peer is on this host: no partition can come between, and it can name its memory.
        const SAME_HOST = 1;
        /// What has gone to the overflow arrives even if its writer is killed.
        const DURABLE_OVERFLOW = 1 << 1;
        /// A short frame is costly alone, and nearly free beside another.
        const COALESCES = 1 << 2;
        /// Frames leave before the peer's host has answered, and its answer may wait unread.
        const OPENS_LATE = 1 << 3;
        /// `Transport::rdma` may give a card.
        const RDMA = 1 << 4;
        /// The peer can copy this process's memory. Only `Transport::caps` knows if it still can.
        const CMA = 1 << 5;
    }
}

/// Each limit is the largest size in bytes at which the simpler protocol was the cheaper.
pub struct LinkCaps {
    pub name: &'static str,
    pub flags: LinkFlags,
    /// Above it, a message in host memory takes a rendezvous.
    pub eager_limit: usize,
    /// Above it, a write or a read is done by CMA or by the card.
    pub rma_am_limit: usize,
    /// Above it, device memory is moved by IPC or by the card, and not through the host.
    pub device_limit: usize,
}

impl LinkCaps {
    /// A link that only carries frames.
    pub const PLAIN: Self = Self {
        name: "none",
        flags: LinkFlags::empty(),
        eager_limit: 256 << 10,
        rma_am_limit: usize::MAX,
        device_limit: usize::MAX,
    };

    /// A rendezvous then saves no copy.
    pub const fn without_cma(&self) -> Self {
        let flags = self.flags.difference(LinkFlags::CMA);
        Self { flags, eager_limit: Self::PLAIN.eager_limit, ..*self }
    }
}
