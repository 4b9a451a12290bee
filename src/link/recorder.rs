//! A sink for tests of the links.
#![forbid(unsafe_code)]

use super::api::{Alarm, ChannelId, Checked, Fault, Header, Identity, Sink};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::LocalMut;

/// Keeps the bytes of every frame.
#[derive(Default)]
pub struct Recorder(pub Vec<u8>);

impl Sink for Recorder {
    fn opened(&mut self, _: ChannelId, _: &Identity) {}

    fn moved(&mut self, _: ChannelId, _: ChannelId) {}

    fn rdma_ended(&mut self, _: ChannelId, _: u32, _: crate::error::Result<()>) {}

    fn frame(&mut self, _: ChannelId, _: &Header, payload: SharedBytes<'_>) -> Checked {
        self.0.extend(payload.to_vec());
        Ok(())
    }

    fn stream_in_place(
        &mut self,
        _: ChannelId,
        _: &Header,
        _: usize,
        _: impl FnOnce(&LocalMut<'_>) -> usize,
    ) -> Checked<bool> {
        Ok(false)
    }

    fn closed(&mut self, _: ChannelId, _: Fault) {}

    fn alarm(&mut self, _: Alarm) {}
}
