//! Registrations that outlast a transfer, and serve any that lies within them.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Backing, Grant, Registration, Sge, Usage, cache};
use crate::error::Result;
use crate::sys::span::Span;

/// A number that nothing else in the process has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(u64);

impl Serial {
    pub const FIRST: Self = Self(0);
}

impl Default for Serial {
    fn default() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

/// A protection domain: what the endpoints of one domain share on one card.
pub trait Protection: Send + Sync {
    fn id(&self) -> Serial;
    fn domain(&self) -> Serial;
    fn cache_limits(&self) -> cache::Limits;
    /// Whether registering marks pages `MADV_DONTFORK`.
    fn hides_from_children(&self) -> bool {
        false
    }
    /// Our own card may read and write the memory, whatever the grant's usage.
    fn keep(&self, memory: Grant, backing: Backing<'_>) -> Result<Box<dyn Registration>>;
    /// For peers' native accesses to host memory.
    fn open_window(&self, memory: Grant) -> Result<Box<dyn Registration>>;
}

/// A whole region or buffer on one card. Its transfers hold it too, so dropping it breaks none of them.
pub struct Lasting {
    card: Serial,
    usage: Usage,
    whole: Arc<dyn Registration>,
}

/// Sends and receives share a registration. Its key goes to peers, and must not let those write.
fn kept_as(usage: Usage) -> Usage {
    if usage == Usage::PeerWrites { usage } else { Usage::PeerReads }
}

impl Lasting {
    /// Registers `region` for transfers like that of `part`.
    pub fn new(
        card: &dyn Protection,
        region: Grant,
        part: Grant,
        backing: Backing<'_>,
    ) -> Result<Self> {
        let usage = kept_as(part.usage());
        Ok(Self { card: card.id(), usage, whole: card.keep(region.only(usage), backing)?.into() })
    }

    /// Registers a buffer for any transfer but a peer's write.
    pub(super) fn of_buffer(card: &dyn Protection, buffer: Grant) -> Result<Self> {
        let whole = card.keep(buffer.for_cache(), Backing::Host)?.into();
        Ok(Self { card: card.id(), usage: Usage::PeerReads, whole })
    }

    pub(super) fn card(&self) -> Serial {
        self.card
    }

    /// `None` unless it serves that card and usage. `part` lies in the region.
    pub fn part(&self, card: &dyn Protection, part: Grant) -> Option<Box<dyn Registration>> {
        (self.card == card.id() && self.usage == kept_as(part.usage()))
            .then(|| Box::new(Part(self.whole.clone(), part.span())) as _)
    }
}

struct Part(Arc<dyn Registration>, Span);

impl Part {
    fn of(&self, whole: Sge) -> Sge {
        Sge { address: self.1.start as u64, len: self.1.len, ..whole }
    }
}

impl Registration for Part {
    fn local(&self) -> Sge {
        self.of(self.0.local())
    }

    fn remote(&self) -> Sge {
        self.of(self.0.remote())
    }
}
