//! A sink for tests of the links.
#![forbid(unsafe_code)]

use super::api::{Alarm, Checked, Header, Identity, LaneError, LaneId, Sink};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

/// Keeps the bytes of every frame.
#[derive(Default)]
pub struct Recorder(pub Vec<u8>);

impl Sink for Recorder {
    fn opened(&mut self, _: LaneId, _: &Identity) {}

    fn moved(&mut self, _: LaneId, _: LaneId) {}

    fn rdma_ended(&mut self, _: LaneId, _: u32, _: crate::error::Result<()>) {}

    fn frame(&mut self, _: LaneId, _: &Header, payload: SharedBytes<'_>) -> Checked {
        self.0.extend(payload.to_vec());
        Ok(())
    }

    fn stream_in_place(
        &mut self,
        _: LaneId,
        _: &Header,
        _: usize,
        _: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        Ok(false)
    }

    fn closed(&mut self, _: LaneId, _: LaneError) {}

    fn alarm(&mut self, _: Alarm) {}
}
