//! What every link does with its own lanes. `LinkSet` passes `Transport`'s calls on to this.
#![forbid(unsafe_code)]

use super::api::{Header, LaneError, Sink, Source, Urgency};
use super::caps::LinkCaps;
use crate::error::Result;

/// Each method is that of `Transport`, for the lane at `index`.
pub trait Link {
    fn caps(&mut self, index: usize) -> &'static LinkCaps;

    fn write(
        &mut self,
        index: usize,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool>;

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize>;

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink);

    fn resume(&mut self, index: usize, sink: &mut impl Sink);

    /// Needless for a link that sends each frame as it is written.
    fn flush(&mut self, _index: usize, _urgency: Urgency) {}

    /// Needless for one whose lanes share a queue, which keeps the order of arrival.
    fn exhaust(&mut self, _index: usize, _sink: &mut impl Sink) {}

    /// Has room on a full lane end a sleep. False if there is some already.
    fn wait_for_space(&mut self, _index: usize) -> bool {
        true
    }

    fn has_eager_room(&mut self, _index: usize, _len: usize) -> bool {
        false
    }

    fn overflow_room(&mut self, _index: usize) -> usize {
        0
    }

    fn write_overflow(&mut self, _index: usize, _header: &Header, _payload: &[u8]) -> bool {
        false
    }

    fn insist(&mut self, _index: usize) {}

    fn taken(&mut self, _index: usize) -> u64 {
        0
    }
}
