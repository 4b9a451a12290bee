//! Permission to give memory to a network card.

use super::Usage;
use crate::sys::span::Span;

/// Whose card starts the transfers.
#[derive(Clone, Copy)]
pub enum Mover {
    We,
    Peer,
}

/// Memory that a card may use in one way.
#[derive(Clone, Copy)]
pub struct Grant {
    span: Span,
    usage: Usage,
}

impl Grant {
    /// # Safety
    /// The memory is lent for `usage` until every registration that was returned for it has been
    /// dropped, and no Rust reference covers bytes while the card writes them.
    pub unsafe fn new(span: Span, usage: Usage) -> Self {
        Self { span, usage }
    }

    pub fn span(self) -> Span {
        self.span
    }

    /// For one of the usages that a grant for `PeerReadsAndWrites` includes.
    pub(super) fn only(self, usage: Usage) -> Self {
        assert_eq!(self.usage, Usage::PeerReadsAndWrites);
        Self { usage, ..self }
    }

    /// For a registration that outlasts the loan. Only our own requests can write through it.
    pub(super) fn for_cache(self) -> Self {
        Self { usage: Usage::PeerReads, ..self }
    }

    pub fn usage(self) -> Usage {
        self.usage
    }
}
