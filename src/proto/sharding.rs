//! Which engine of a scalable endpoint has which context.
#![forbid(unsafe_code)]

use std::num::NonZeroU8;

use crate::link::api::Shard;

/// A sender must know where a peer's receive context is, so a job has only one.
#[derive(Clone, Copy)]
pub struct Sharding(NonZeroU8);

impl Default for Sharding {
    fn default() -> Self {
        Self(NonZeroU8::MIN)
    }
}

impl Sharding {
    pub fn among(shards: usize) -> Self {
        u8::try_from(shards).ok().and_then(NonZeroU8::new).map(Self).unwrap_or_default()
    }

    pub fn shard_of(self, ctx: u16) -> Shard {
        (ctx % u16::from(self.0.get())) as Shard
    }

    /// The shards that so many contexts need.
    pub fn shards_for(self, contexts: usize) -> Shard {
        contexts.min(self.0.get().into()) as Shard
    }
}
