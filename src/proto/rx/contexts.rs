//! An endpoint's receive contexts.

use std::ops::{Index, IndexMut};

use super::MatchQueues;
use crate::proto::completion::Completer;
use crate::proto::wire::Queue;

const DEFAULT_MIN_MULTI_RECV: usize = 64;

#[derive(Default)]
pub struct RxContext {
    pub(super) completer: Completer,
    pub(super) queues: [MatchQueues; Queue::COUNT],
    pub(super) min_multi_recv: usize,
}

/// The first lies in the engine itself: a receive takes as long as its chain of dependent loads.
#[derive(Default)]
pub struct RxContexts {
    first: RxContext,
    rest: Vec<RxContext>,
}

impl RxContexts {
    /// There is always one.
    pub fn resize(&mut self, count: usize) {
        self.rest.resize_with(count.saturating_sub(1), RxContext::default);
        self.iter_mut().for_each(|context| context.min_multi_recv = DEFAULT_MIN_MULTI_RECV);
    }

    pub fn len(&self) -> usize {
        1 + self.rest.len()
    }

    #[inline(always)]
    pub fn get(&self, ctx: u16) -> Option<&RxContext> {
        if ctx == 0 { Some(&self.first) } else { self.rest.get(usize::from(ctx) - 1) }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, ctx: u16) -> Option<&mut RxContext> {
        if ctx == 0 { Some(&mut self.first) } else { self.rest.get_mut(usize::from(ctx) - 1) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &RxContext> {
        [&self.first].into_iter().chain(&self.rest)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut RxContext> {
        [&mut self.first].into_iter().chain(&mut self.rest)
    }
}

impl Index<u16> for RxContexts {
    type Output = RxContext;

    #[inline(always)]
    fn index(&self, ctx: u16) -> &RxContext {
        self.get(ctx).expect("its number was checked")
    }
}

impl IndexMut<u16> for RxContexts {
    #[inline(always)]
    fn index_mut(&mut self, ctx: u16) -> &mut RxContext {
        self.get_mut(ctx).expect("its number was checked")
    }
}
