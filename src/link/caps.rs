//! What each link says of itself. The engine chooses by this, and never by a link's name.
#![forbid(unsafe_code)]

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Shm,
    Tcp,
    Verbs,
    /// No link: see `LaneId::placeholder`.
    Unconnected,
}

impl LinkKind {
    /// The real ones.
    pub const ALL: [Self; 3] = [Self::Shm, Self::Tcp, Self::Verbs];

    pub fn name(self) -> &'static str {
        self.caps().name
    }

    #[inline(always)]
    pub const fn flags(self) -> LinkFlags {
        self.caps().flags
    }

    #[inline(always)]
    pub const fn caps(self) -> &'static LinkCaps {
        match self {
            Self::Shm => &SHM,
            Self::Tcp => &TCP,
            Self::Verbs => &VERBS,
            Self::Unconnected => &PLAIN,
        }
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

const PLAIN: LinkCaps = LinkCaps {
    name: "none",
    flags: LinkFlags::empty(),
    eager_limit: 256 << 10,
    rma_am_limit: usize::MAX,
    device_limit: usize::MAX,
};

/// A stream uses both cores and is quicker than CMA, but past 4 MiB it takes several calls at each
/// end, and CMA takes one at the target.
pub const SHM: LinkCaps = LinkCaps {
    name: "shm",
    flags: LinkFlags::SAME_HOST.union(LinkFlags::DURABLE_OVERFLOW).union(LinkFlags::CMA),
    eager_limit: 20 << 10,
    rma_am_limit: 4 << 20,
    device_limit: 16 << 10,
};

/// A rendezvous then saves no copy.
pub const SHM_WITHOUT_CMA: LinkCaps =
    LinkCaps { flags: SHM.flags.difference(LinkFlags::CMA), eager_limit: PLAIN.eager_limit, ..SHM };

pub const TCP: LinkCaps =
    LinkCaps { name: "tcp", flags: LinkFlags::COALESCES.union(LinkFlags::OPENS_LATE), ..PLAIN };

/// Registering memory costs more than copying 64 KiB of it.
pub const VERBS: LinkCaps = LinkCaps {
    name: "verbs",
    flags: LinkFlags::RDMA,
    eager_limit: 64 << 10,
    rma_am_limit: 64 << 10,
    device_limit: 16 << 10,
};
