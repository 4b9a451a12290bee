//! The link as `Links` sees it.
#![forbid(unsafe_code)]

use super::{Shm, channel_id};
use crate::error::Result;
use crate::link::api::{Fault, Header, Sink, Source, Urgency};
use crate::link::caps::{self, LinkCaps};
use crate::link::lanes::Link;

impl Link for Shm {
    fn caps(&mut self, index: usize) -> &'static LinkCaps {
        if self.channel(index).can_copy_directly() { &caps::SHM } else { &caps::SHM_WITHOUT_CMA }
    }

    #[inline(always)]
    fn write(
        &mut self,
        index: usize,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        self.channel(index).write(header, len, fill)
    }

    #[inline(always)]
    fn push(&mut self, index: usize, _urgency: Urgency) {
        self.channel(index).notify();
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.pool.stream(&self.home, (&mut self.channels, index), header, source, offset, len)
    }

    fn abort(&mut self, index: usize, fault: Fault, sink: &mut impl Sink) {
        let (id, channel) = (channel_id(index), &mut self.channels[index]);
        if channel.introduce(id, sink) && !channel.is_held {
            // The channel is ending for the reason given, whatever this finds.
            let _ = channel.drain_both(id, sink);
        }
        let fault = fault.lacking(channel.frames_not_taken());
        self.remove(index, fault, sink);
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let channel = &mut self.channels[index];
        channel.is_held = false;
        match channel.fault.take() {
            Some(fault) => self.finish(index, fault, sink),
            None => self.serve_ring(index, sink),
        }
    }

    fn has_eager_room(&mut self, index: usize, len: usize) -> bool {
        self.pool.has_room(&mut self.channels, index, len)
    }

    fn write_overflow(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        let is_written = self.channels[index].spill(header, payload);
        if is_written && !self.spilling.contains(&index) {
            self.spilling.push(index);
        }
        is_written
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        self.serve_socket(index, sink);
    }

    fn wait_for_space(&mut self, index: usize) -> bool {
        self.channel(index).wait_for_space()
    }

    fn overflow_room(&mut self, index: usize) -> usize {
        self.channel(index).spill_room()
    }

    fn taken(&mut self, index: usize) -> u64 {
        self.channel(index).taken_by_peer()
    }
}
