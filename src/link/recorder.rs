//! A sink for tests of the links.
#![forbid(unsafe_code)]

use super::api::{Checked, Header, Identity, LaneError, LaneId, Sink};
use crate::sys::bytes::SharedBytes;

/// Keeps the bytes of every frame.
#[derive(Default)]
pub struct Recorder(pub Vec<u8>);

impl Sink for Recorder {
    fn opened(&mut self, _: LaneId, _: &Identity) {}

    fn frame(&mut self, _: LaneId, _: &Header, payload: SharedBytes<'_>) -> Checked {
        self.0.extend(payload.to_vec());
        Ok(())
    }

    fn closed(&mut self, _: LaneId, _: LaneError) {}
}
