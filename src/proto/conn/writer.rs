//! The one way by which a connection's frames reach its lane, so that each is counted.

use std::ops::Range;

use crate::error::Result;
use crate::link::LinkSet;
use crate::link::api::{Header, LaneId, Source, copy_of};
use crate::stats::Count;

/// Each write gives false, or no bytes, when the lane is full.
pub struct Writer {
    lane: LaneId,
    traffic: Traffic,
}

impl Default for Writer {
    fn default() -> Self {
        Self { lane: LaneId::NONE, traffic: Traffic::default() }
    }
}

impl Writer {
    #[inline(always)]
    pub fn lane(&self) -> LaneId {
        self.lane
    }

    pub(super) fn set_lane(&mut self, lane: LaneId) {
        self.lane = lane;
    }

    #[inline(always)]
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    /// A send has completed with no answer.
    pub fn note_unanswered(&mut self) {
        self.traffic.unanswered = self.traffic.frames();
    }

    #[inline(always)]
    fn count(&mut self, is_written: bool, len: usize) -> bool {
        if is_written {
            self.traffic.note(len);
        }
        is_written
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        transport: &mut LinkSet,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        Ok(self.count(transport.write(self.lane, header, len, fill)?, len))
    }

    #[inline(always)]
    pub fn write_frame(
        &mut self,
        transport: &mut LinkSet,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        self.write(transport, header, payload.len(), copy_of(payload)) == Ok(true)
    }

    /// `write_frame`, or else to the lane's overflow.
    pub fn write_anyhow(
        &mut self,
        transport: &mut LinkSet,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        self.write_frame(transport, header, payload)
            || (transport.overflow_room(self.lane) > payload.len()
                && self.count(transport.write_overflow(self.lane, header, payload), payload.len()))
    }

    /// Writes the start of `range` as `DATA`, and returns how many bytes that was.
    pub fn write_data(
        &mut self,
        transport: &mut LinkSet,
        header: &Header,
        source: &impl Source,
        range: Range<usize>,
    ) -> Result<usize> {
        let sent = transport.write_stream(self.lane, header, source, range.start, range.len())?;
        self.count(sent > 0, sent);
        Ok(sent)
    }

    /// For bytes of a pipeline, which is counted whole as a direct copy.
    pub fn discount(&mut self, len: usize) {
        self.traffic.all.bytes -= len as u64;
        self.traffic.general.bytes -= len as u64;
        self.traffic.discounted += len as u64;
    }

    /// Counts the frame of `len` bytes that `send` writes and flushes.
    #[inline(always)]
    pub fn send_reply(&mut self, len: usize, send: impl FnOnce(LaneId) -> bool) -> bool {
        self.count(send(self.lane), len)
    }

    /// Likewise, for an eager message that completes as it leaves.
    #[inline(always)]
    pub fn send_eager(&mut self, len: usize, send: impl FnOnce(LaneId) -> bool) -> bool {
        let is_sent = send(self.lane);
        if is_sent {
            self.traffic.all += Count::one(len);
        }
        is_sent
    }
}

/// Stores limit the rate of small sends, so the fast path only adds to `all`. What else is known of
/// its sends is worked out from the frames that the general code has noted.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    all: Count,
    general: Count,
    discounted: u64,
    /// The count of all frames after the last general one.
    after_general: u64,
    /// See `unanswered`. It lacks the fast sends since the last general frame.
    unanswered: u64,
}

impl Traffic {
    #[inline(always)]
    fn note(&mut self, len: usize) {
        self.unanswered = self.unanswered();
        self.all += Count::one(len);
        self.general += Count::one(len);
        self.after_general = self.frames();
    }

    /// The count of frames after the last send that completed with no answer.
    #[inline(always)]
    pub fn unanswered(&self) -> u64 {
        if self.frames() == self.after_general { self.unanswered } else { self.frames() }
    }

    #[inline(always)]
    pub fn frames(&self) -> u64 {
        self.all.operations
    }

    #[inline(always)]
    pub fn all(&self) -> Count {
        self.all
    }

    /// The bytes of all payloads.
    #[inline(always)]
    pub fn written(&self) -> u64 {
        self.all.bytes + self.discounted
    }

    pub fn fast_sends(&self) -> Count {
        self.all.since(self.general)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fast_send_stays_unanswered_behind_other_frames() {
        let mut out = Writer::default();
        out.send_reply(100, |_| true);
        assert_eq!(out.traffic.unanswered(), 0);
        out.send_eager(8, |_| true);
        assert_eq!(out.traffic.unanswered(), 2);
        (0..2).for_each(|_| assert!(out.send_reply(100, |_| true)));
        let fast = out.traffic.fast_sends();
        assert_eq!((out.traffic.unanswered(), fast.operations, fast.bytes), (2, 1, 8));
        out.note_unanswered();
        assert_eq!(out.traffic.unanswered(), 4);
    }
}
