//! Telling a target how much our card has read and written there, for its statistics.
//!
//! One tally is on its way at a time, so that a target which makes no call is not filled with them.

use super::{Link, TALLY, lane_id};
use crate::link::api::{Checked, Header, Sink, Violation, copy_of};
use crate::link::rdma::Direction;
use crate::sys::clock::SECOND;

const DELAY: u64 = SECOND / 10;

#[derive(Default)]
pub struct Tally {
    /// The operations and bytes of each `Direction` that the peer has not been told of.
    counts: [[u64; 2]; 2],
    is_unanswered: bool,
    /// The peer's has been taken, and there was no room to say so.
    owes_answer: bool,
}

impl Tally {
    fn is_empty(&self) -> bool {
        self.counts == [[0; 2]; 2]
    }
}

impl Link {
    pub(super) fn count_access(&mut self, index: usize, direction: Direction, len: usize) {
        let tally = &mut self.native(index).tally;
        let (was_empty, [operations, bytes]) =
            (tally.is_empty(), &mut tally.counts[direction as usize]);
        (*operations, *bytes) = (*operations + 1, *bytes + len as u64);
        if was_empty {
            self.look_again_in(DELAY);
        }
    }

    /// With `is_last`, whether or not the one before has been answered.
    pub(super) fn send_tally(&mut self, index: usize, is_last: bool) {
        let Some(native) = &mut self.lanes[index].native else { return };
        let (mut tally, header) =
            (std::mem::take(&mut native.tally), Header { kind: TALLY, ..Header::default() });
        tally.owes_answer =
            tally.owes_answer && self.write(index, &header, 0, |_| Ok(())) != Ok(true);
        let is_due = |tally: &Tally| !tally.is_empty() && (is_last || !tally.is_unanswered);
        let bytes: [u8; 32] = zerocopy::transmute!(tally.counts.map(|it| it.map(u64::to_le_bytes)));
        if is_due(&tally) && self.write(index, &header, bytes.len(), copy_of(&bytes)) == Ok(true) {
            (tally.counts, tally.is_unanswered) = (Default::default(), true);
        }
        if tally.owes_answer || is_due(&tally) {
            self.look_again_in(DELAY);
        }
        self.native(index).tally = tally;
    }

    /// An empty one is the answer to ours.
    #[cold]
    pub(super) fn on_tally(
        &mut self,
        index: usize,
        payload: &[u8],
        sink: &mut impl Sink,
    ) -> Checked {
        let tally = &mut self.native(index).tally;
        if payload.is_empty() {
            tally.is_unanswered = false;
            if !tally.is_empty() {
                self.look_again_in(DELAY);
            }
            return Ok(());
        }
        let bytes: [u8; 32] = payload.try_into().or(Err(Violation("a malformed tally")))?;
        let words: [[[u8; 8]; 2]; 2] = zerocopy::transmute!(bytes);
        for direction in [Direction::FromPeer, Direction::ToPeer] {
            let [operations, bytes] = words[direction as usize].map(u64::from_le_bytes);
            sink.visited(lane_id(index), direction == Direction::FromPeer, operations, bytes);
        }
        tally.owes_answer = true;
        self.send_tally(index, false);
        Ok(())
    }
}
