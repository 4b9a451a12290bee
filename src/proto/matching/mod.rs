//! Which receive takes which message: always the oldest that fits, found in constant time.
//!
//! Most traffic matches the oldest entry, so that is tried first and nothing is hashed. Entries
//! are indexed only when a search needs them. An index is for one mask, because MPI libraries mask
//! protocol bits in every receive: a search costs one look-up for each mask in use.
#![forbid(unsafe_code)]

mod index;
mod list;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

use std::hash::{Hash, Hasher};

pub use self::list::NodeId;
pub use self::posted::Posted;
pub use self::unexpected::Unexpected;

pub const ANY_SOURCE: u32 = u32::MAX;
/// Lists this short are searched from end to end.
const SHORT_LIST: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub tag: u64,
    pub source: u32,
}

/// What a receive accepts. Two patterns that accept the same labels are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    tag: u64,
    ignore: u64,
    source: u32,
}

/// Which parts of a label a pattern looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Shape {
    ignore: u64,
    directed: bool,
}

impl Pattern {
    #[inline(always)]
    pub fn new(tag: u64, ignore: u64, source: u32) -> Self {
        Self { tag: tag & !ignore, ignore, source }
    }

    pub fn ignore(&self) -> u64 {
        self.ignore
    }

    pub fn tag(&self) -> u64 {
        self.tag
    }

    #[inline(always)]
    pub fn source(&self) -> u32 {
        self.source
    }

    #[inline(always)]
    pub fn accepts(&self, label: Label) -> bool {
        label.tag & !self.ignore == self.tag
            && (self.source == label.source || self.source == ANY_SOURCE)
    }

    fn shape(&self) -> Shape {
        Shape { ignore: self.ignore, directed: self.source != ANY_SOURCE }
    }
}

impl Hash for Pattern {
    /// One round of the hasher. Few masks are in use at a time, so theirs may share a word.
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let rest = self.ignore.rotate_left(32) ^ u64::from(self.source);
        hasher.write_u128(u128::from(self.tag) << 64 | u128::from(rest));
    }
}

impl Shape {
    /// The one pattern of this shape that accepts `label`.
    fn pattern_for(self, label: Label) -> Pattern {
        Pattern::new(label.tag, self.ignore, if self.directed { label.source } else { ANY_SOURCE })
    }
}
