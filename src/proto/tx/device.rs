//! Our operations whose bytes a device is fetching or landing. Progress looks, and never waits.

use std::ops::Range;

use super::{Stage, TxOp, TxTable};
use crate::abi::FI_INJECT;
use crate::error::{Failure, Result};
use crate::object::buffer::Buffers;
use crate::proto::engine::Core;
use crate::proto::request::Work;
use crate::proto::wire::flag;
use crate::stats::Protocol;

#[derive(Default)]
pub struct OnDevice {
    /// Something has had to wait since this was last cleared. No link would wake a sleeper for it.
    is_fetching: bool,
    /// Reads and atomics, oldest first. Some may have ended in another way.
    landing: Vec<u32>,
}

impl OnDevice {
    /// The start of `range` that can leave now, unless the device has yet to fetch it.
    #[inline(always)]
    pub fn at_hand(&mut self, data: &Buffers, range: Range<usize>) -> Result<Option<Range<usize>>> {
        let len = data.ready(range.clone())?;
        if len == 0 && !range.is_empty() {
            self.is_fetching = true;
            return Ok(None);
        }
        Ok(Some(range.start..range.start + len))
    }

    /// Whether the device has fetched all that an operation's only frame carries.
    #[cold]
    pub fn has_fetched(&mut self, work: &Work) -> Result<bool> {
        let has_fetched = match work {
            Work::Message { data, .. } | Work::Write { data, .. } => data.is_at_hand()?,
            Work::Atomic { operand, compare, .. } => {
                operand.is_at_hand()? & compare.is_at_hand()?
            }
            Work::Read { .. } => true,
        };
        self.is_fetching |= !has_fetched;
        Ok(has_fetched)
    }
}

impl TxOp {
    /// Whether its only frame is to carry device memory that the program does not need back at once.
    #[inline(always)]
    pub(super) fn must_fetch(&self) -> bool {
        let has_device = match &self.work {
            Work::Message { data, .. } | Work::Write { data, .. } => data.device().is_some(),
            Work::Atomic { operand, compare, .. } => {
                operand.device().or(compare.device()).is_some()
            }
            Work::Read { .. } => false,
        };
        has_device
            && matches!(self.protocol, Protocol::Eager | Protocol::RmaAm)
            && self.header.flags & flag::MULTI_FRAGMENT == 0
            && self.tx_info.flags & FI_INJECT == 0
    }

    /// Where a result goes, once all of it has come.
    fn landing(&self) -> Option<&Buffers> {
        let (Work::Read { into, .. } | Work::Atomic { result: into, .. }) = &self.work else {
            return None;
        };
        (self.stage == Stage::Landing).then_some(into)
    }

    /// The outcome of an operation that needs nothing more from its peer. This waits for it.
    pub(super) fn settle(&self) -> Option<Result<(), Failure>> {
        Some(self.landing()?.settle().map_err(Failure::from))
    }
}

impl TxTable {
    pub fn awaits_device(&self) -> bool {
        !self.on_device.landing.is_empty()
    }

    /// Whether a read has brought more than its device can take.
    pub fn is_congested(&self, id: u32) -> bool {
        let work = self.ops.get(id as usize).map(|operation| &operation.work);
        matches!(work, Some(Work::Read { into, .. }) if into.is_congested())
    }

    /// Keeps threads from sleeping, for a copy that is not one of its operations'.
    pub fn note_fetching(&mut self) {
        self.on_device.is_fetching = true;
    }

    pub fn take_is_fetching(&mut self) -> bool {
        std::mem::take(&mut self.on_device.is_fetching)
    }
}

impl Core {
    #[cold]
    pub(super) fn await_result(&mut self, id: u32) {
        self.tx.ops[id as usize].stage = Stage::Landing;
        self.tx.on_device.landing.push(id);
        self.needs_attention = true;
    }

    /// Ends the operations whose results have landed.
    pub fn look_at_own_device_copies(&mut self) {
        let mut landing = std::mem::take(&mut self.tx.on_device.landing);
        landing.retain(|&id| {
            let into = self.tx.ops.get(id as usize).and_then(TxOp::landing);
            match into.map(Buffers::has_landed) {
                Some(Ok(false)) => return true,
                Some(landed) => self.end_tx_op(id, landed.map(drop).map_err(Failure::from)),
                None => {}
            }
            false
        });
        self.tx.on_device.landing = landing;
    }
}
