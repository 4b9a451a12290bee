//! What the links that outlive a break have in common.
#![forbid(unsafe_code)]

use std::net::SocketAddr;

use sha2::{Digest, Sha256};

use super::api::{Checked, Header, Identity, LaneError, LaneId, NoRoom, Sink};
use crate::config::alert::alert;
use crate::error::{Error, Result};
use crate::sys::bytes::SharedBytes;
use crate::sys::clock::{MICROSECOND, SECOND};
use crate::sys::socket::Socket;

/// As long as the kernel keeps a tcp connection that is not answered.
pub const PATIENCE: u64 = 900 * SECOND;
/// After a hang-up, whose way here worked. A peer that then cannot be called has most likely died.
pub const BRIEF_PATIENCE: u64 = 4 * SECOND;
const FIRST_PAUSE: u64 = 1000 * MICROSECOND;
const LONGEST_PAUSE: u64 = SECOND / 2;

/// What a lane is called by whoever wants to join it.
pub type Name = [u8; 16];

/// Starts a tcp connection.
pub type Dial = Box<dyn Fn(SocketAddr) -> Result<Socket, LaneError> + Send>;

pub fn name_of(key: &[u8]) -> Name {
    *Sha256::digest(key).first_chunk().expect("a digest is longer")
}

/// Before the next call, after this many have failed.
pub fn pause_after(failures: u32) -> u64 {
    LONGEST_PAUSE.min(FIRST_PAUSE << failures.min(16))
}

pub fn no_longer_kept() -> LaneError {
    let cause = "the connection broke, and what the peer lacks is no longer kept";
    LaneError::new(Error::CONNRESET, cause)
}

pub fn alert_loss(doing: &str) {
    alert(format_args!("{doing} while a connection was broken, so its last sends may be lost"));
}

/// Stands in for the engine of an endpoint that has closed.
#[derive(Default)]
pub struct Closing {
    /// A link cannot always leave a piece of a stream unread.
    pub drops_streams: bool,
    pub has_lost: bool,
}

impl Sink for Closing {
    fn opened(&mut self, _: LaneId, _: &Identity) {}

    fn frame(&mut self, _: LaneId, header: &Header, _: SharedBytes<'_>) -> Checked {
        if self.drops_streams && header.kind == Header::DATA { Ok(()) } else { Err(NoRoom) }
    }

    fn reread(&mut self, _: LaneId, _: &Header, _: usize, _: &mut [u8]) -> bool {
        self.has_lost = true;
        false
    }

    fn closed(&mut self, _: LaneId, _: LaneError) {}
}
