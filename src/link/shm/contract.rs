//! The link as `LinkSet` sees it.
#![forbid(unsafe_code)]

use super::{Shm, lane_id};
use crate::error::Result;
use crate::link::api::{Header, LaneError, Sink, Source, Urgency};
use crate::link::caps::{self, LinkCaps};
use crate::link::contract::Link;

impl Link for Shm {
    fn caps(&mut self, index: usize) -> &'static LinkCaps {
        if self.lane(index).can_copy_directly() { &caps::SHM } else { &caps::SHM_WITHOUT_CMA }
    }

    #[inline(always)]
    fn write(
        &mut self,
        index: usize,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        self.lane(index).write(header, len, fill)
    }

    #[inline(always)]
    fn flush(&mut self, index: usize, _urgency: Urgency) {
        self.lane(index).notify();
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.pool.stream(&self.home, (&mut self.lanes, index), header, source, offset, len)
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let (id, lane) = (lane_id(index), &mut self.lanes[index]);
        if lane.introduce(id, sink) && !lane.is_held {
            // The lane is ending for the reason given, whatever this finds.
            let _ = lane.drain_both(id, sink);
        }
        let fault = fault.lacking(lane.frames_not_taken());
        self.remove(index, fault, sink);
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        lane.is_held = false;
        match lane.fault.take() {
            Some(fault) => self.finish(index, fault, sink),
            None => self.serve_ring(index, sink),
        }
    }

    fn has_eager_room(&mut self, index: usize, len: usize) -> bool {
        self.pool.has_room(&mut self.lanes, index, len)
    }

    fn write_overflow(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        let is_written = self.lanes[index].spill(header, payload);
        if is_written && !self.spilling.contains(&index) {
            self.spilling.push(index);
        }
        is_written
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        self.serve_socket(index, sink);
    }

    fn wait_for_space(&mut self, index: usize) -> bool {
        self.lane(index).wait_for_space()
    }

    fn overflow_room(&mut self, index: usize) -> usize {
        self.lane(index).spill_room()
    }

    fn taken(&mut self, index: usize) -> u64 {
        self.lane(index).taken_by_peer()
    }
}
