//! Operations and their bytes, by protocol and direction.

use std::ops::AddAssign;

use super::Protocol;

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub operations: u64,
    pub bytes: u64,
}

impl Count {
    #[inline(always)]
    pub fn one(bytes: usize) -> Self {
        Self { operations: 1, bytes: bytes as u64 }
    }

    pub fn since(self, earlier: Self) -> Self {
        let operations = self.operations.saturating_sub(earlier.operations);
        Self { operations, bytes: self.bytes.saturating_sub(earlier.bytes) }
    }
}

/// Which way the program's bytes go: a read is received by the side that asks for it.
#[derive(Clone, Copy)]
pub enum Way {
    Sent,
    Received,
}

impl Way {
    pub const ALL: [(Self, &str); 2] = [(Self::Sent, "sent"), (Self::Received, "received")];
}

#[derive(Clone, Copy, Default)]
pub struct Counts([[Count; 2]; Protocol::ALL.len()]);

impl Counts {
    #[inline(always)]
    pub fn add(&mut self, protocol: Protocol, way: Way, bytes: usize) {
        self.add_many(protocol, way, Count::one(bytes));
    }

    #[inline(always)]
    pub fn add_many(&mut self, protocol: Protocol, way: Way, count: Count) {
        self.0[protocol as usize][way as usize] += count;
    }

    pub fn get(&self, protocol: Protocol, way: Way) -> Count {
        self.0[protocol as usize][way as usize]
    }

    pub fn bytes(&self, way: Way) -> u64 {
        self.0.iter().map(|both| both[way as usize].bytes).fold(0, u64::wrapping_add)
    }

    /// Each protocol that was used, with what it sent and received.
    pub fn used(&self) -> impl Iterator<Item = (&'static str, [Count; 2])> {
        let all = Protocol::ALL.into_iter().map(|(_, name)| name).zip(self.0);
        all.filter(|(_, both)| both.iter().any(|count| count.operations > 0))
    }
}

/// They wrap, as a peer may claim any number.
impl AddAssign for Count {
    #[inline(always)]
    fn add_assign(&mut self, more: Self) {
        self.operations = self.operations.wrapping_add(more.operations);
        self.bytes = self.bytes.wrapping_add(more.bytes);
    }
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, more: &Self) {
        let pairs = self.0.as_flattened_mut().iter_mut().zip(more.0.as_flattened());
        pairs.for_each(|(own, more)| *own += *more);
    }
}
