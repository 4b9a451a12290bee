//! The link as `LinkSet` sees it.
#![forbid(unsafe_code)]

use super::input::MOST_FINAL_READS;
use super::lane::Input;
use super::{Tcp, lane_id};
use crate::error::Result;
use crate::link::api::{Header, LaneError, Sink, Source, Urgency};
use crate::link::caps::{self, LinkCaps};
use crate::link::contract::Link;

/// On an idle connection, the round trip of a rendezvous costs more than lending saves up to here.
const LONE_EAGER_LIMIT: usize = 512 << 10;

impl Link for Tcp {
    fn caps(&mut self, _index: usize) -> &'static LinkCaps {
        &caps::TCP
    }

    fn has_eager_room(&mut self, _index: usize, len: usize) -> bool {
        len <= LONE_EAGER_LIMIT
    }

    #[inline]
    fn write(
        &mut self,
        index: usize,
        header: &Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<bool> {
        self.lanes[index].wire.lock().append(header, len, fill)
    }

    fn write_stream(
        &mut self,
        index: usize,
        header: &Header,
        source: &impl Source,
        offset: usize,
        len: usize,
    ) -> Result<usize> {
        self.lanes[index].wire.lock().stream(header, source, offset, len)
    }

    #[inline(never)]
    fn flush(&mut self, index: usize, urgency: Urgency) {
        let is_left = self.lanes[index].push(urgency, self.polls);
        self.note_push(index, is_left);
    }

    fn abort(&mut self, index: usize, fault: LaneError, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if lane.open && lane.input == Input::Flowing {
            // The lane is ending for the reason given, whatever this read finds.
            let _ = lane.read(lane_id(index), &mut self.scratch, sink);
        }
        let fault = fault.lacking(lane.frames_not_taken());
        self.remove(index, fault, sink);
    }

    fn overflow_room(&mut self, index: usize) -> usize {
        self.lanes[index].wire.lock().overflow_room()
    }

    fn write_overflow(&mut self, index: usize, header: &Header, payload: &[u8]) -> bool {
        self.lanes[index].wire.lock().append_overflow(header, payload)
    }

    fn insist(&mut self, index: usize) {
        self.lanes[index].wire.lock().owes_sends = true;
    }

    fn taken(&mut self, index: usize) -> u64 {
        let wire = &self.lanes[index].wire;
        wire.lock().bytes_sent.saturating_sub(wire.socket.unacknowledged() as u64)
    }

    /// Has the watchlist report the lane when more can be written.
    fn wait_for_space(&mut self, index: usize) -> bool {
        let wire = &self.lanes[index].wire;
        let outbox = wire.lock();
        if outbox.awaited_event() == libc::POLLOUT {
            wire.watch_output(true);
        }
        true
    }

    fn exhaust(&mut self, index: usize, sink: &mut impl Sink) {
        // A live peer could keep it going, but one that has gone has left no more than this.
        for _ in 0..MOST_FINAL_READS {
            if !self.serve(index, false, sink) {
                return;
            }
        }
    }

    fn resume(&mut self, index: usize, sink: &mut impl Sink) {
        let lane = &mut self.lanes[index];
        if let Err(stop) = lane.resume(lane_id(index), sink) {
            return self.stop(index, stop, sink);
        }
        if std::mem::replace(&mut lane.input, Input::Flowing) == Input::Stranded {
            self.watch_again(index);
        }
        self.lanes[index].wire.watch_input(true);
        self.read(index, sink);
    }
}
