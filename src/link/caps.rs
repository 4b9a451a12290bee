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
        /// `LinkSet::rdma` may give a card.
        const RDMA = 1 << 4;
        /// The peer can copy this process's memory. Only `LinkSet::caps` knows if it still can.
        const CMA = 1 << 5;
    }
}

/// The time that a protocol takes to deliver a transfer.
#[derive(Clone, Copy)]
pub struct Cost {
    pub fixed_ns: usize,
    pub ps_per_byte: usize,
}

/// "Direct" is by CMA, by IPC or by the card. A protocol that has no rival needs no cost.
#[derive(Clone, Copy)]
pub struct Costs {
    pub eager: Option<Cost>,
    pub rndv_stream: Option<Cost>,
    pub rndv_direct: Option<Cost>,
    pub rma_am: Option<Cost>,
    pub rma_direct: Option<Cost>,
    pub device_staged: Option<Cost>,
    pub device_direct: Option<Cost>,
}

impl Costs {
    pub const NONE: Self = Self {
        eager: None,
        rndv_stream: None,
        rndv_direct: None,
        rma_am: None,
        rma_direct: None,
        device_staged: None,
        device_direct: None,
    };

    /// Estimates, not measured. Staging takes a driver call at each end and copies through the
    /// host; a direct move first opens a handle or registers, and then runs at the bus's speed.
    pub const DEVICE: Self = Self {
        device_staged: Some(Cost { fixed_ns: 10_000, ps_per_byte: 500 }),
        device_direct: Some(Cost { fixed_ns: 20_000, ps_per_byte: 50 }),
        ..Self::NONE
    };
}

/// Sizes past which the simpler protocol is not used, however cheap it is.
#[derive(Clone, Copy)]
pub struct Bounds {
    /// See `LinkCaps::whole_limit`.
    pub whole: usize,
    pub eager: usize,
    pub rma_am: usize,
}

impl Bounds {
    /// An unexpected eager message takes the receiver's memory, and a second copy.
    pub const RECEIVER_MEMORY: Self = Self { whole: 0, eager: 256 << 10, rma_am: usize::MAX };
}

/// The size up to which `simple` is the cheaper. Costs are rough, so it is a power of two.
const fn crossover(simple: Option<Cost>, other: Option<Cost>, bound: usize) -> usize {
    let (Some(simple), Some(other)) = (simple, other) else { return bound };
    let head_start = other.fixed_ns.saturating_sub(simple.fixed_ns) * 1000;
    match head_start.checked_div(simple.ps_per_byte.saturating_sub(other.ps_per_byte)) {
        Some(0) => 0,
        Some(size) if 1 << size.ilog2() < bound => 1 << size.ilog2(),
        _ => bound,
    }
}

/// Its limits are worked out at compile time, so that a send only compares sizes.
pub struct LinkCaps {
    pub name: &'static str,
    pub flags: LinkFlags,
    costs: Costs,
    /// Up to it, a message in one piece of host memory may be one frame, however long.
    pub whole_limit: usize,
    /// Above it, a message in host memory takes a rendezvous.
    pub eager_limit: usize,
    /// Above it, a write or a read is done by the card.
    pub rma_am_limit: usize,
    /// Above it, device memory is moved by IPC or by the card, and not through the host.
    pub device_limit: usize,
}

impl LinkCaps {
    /// A link that only carries frames.
    pub const PLAIN: Self =
        Self::new("none", LinkFlags::empty(), Costs::NONE, Bounds::RECEIVER_MEMORY);

    pub const fn new(name: &'static str, flags: LinkFlags, costs: Costs, bounds: Bounds) -> Self {
        let rndv = if costs.rndv_direct.is_some() { costs.rndv_direct } else { costs.rndv_stream };
        Self {
            name,
            flags,
            costs,
            whole_limit: bounds.whole,
            eager_limit: crossover(costs.eager, rndv, bounds.eager),
            rma_am_limit: crossover(costs.rma_am, costs.rma_direct, bounds.rma_am),
            device_limit: crossover(costs.device_staged, costs.device_direct, usize::MAX),
        }
    }

    /// A rendezvous then needs its sender too, so only the receiver's memory bounds eager sends.
    pub const fn without_cma(&self) -> Self {
        let costs = Costs { rndv_direct: None, rma_direct: None, ..self.costs };
        let bounds = Bounds { whole: self.whole_limit, ..Bounds::RECEIVER_MEMORY };
        Self::new(self.name, self.flags.difference(LinkFlags::CMA), costs, bounds)
    }
}
