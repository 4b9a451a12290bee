//! A tcp connection that carries a lane's frames while no card can.
//!
//! Each record has its frame's length, and how many frames its sender has taken from this socket.
//! One with no frame is only that receipt.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::slots::WIDE_SLOT_SIZE;
use crate::error::{Error, Result};
use crate::link::api::{Fill, LaneError, Violation};
use crate::sys::poll;
use crate::sys::socket::Socket;
use crate::sys::watchlist::Watchlist;

const RECORD_START: usize = 8;
const MOST_KEPT: usize = 256;
const RECEIPT_EVERY: u32 = 32;
const READ_SIZE: usize = 64 << 10;

pub struct Detour {
    socket: Socket,
    watchlist: Arc<Watchlist>,
    token: u64,
    /// Why it can carry no more.
    pub fault: Option<LaneError>,
    pub has_connected: bool,
    is_watched: bool,
    awaits_room: bool,
    output: Vec<u8>,
    input: Vec<u8>,
    /// The frames that follow the first `confirmed`.
    kept: VecDeque<Vec<u8>>,
    confirmed: u32,
    received: u32,
    receipted: u32,
}

impl Detour {
    /// `opening` goes ahead of all records.
    pub fn new(
        socket: Socket,
        opening: &[u8],
        watchlist: &Arc<Watchlist>,
        token: u64,
    ) -> Result<Self> {
        watchlist.add(socket.raw(), token)?;
        Ok(Self {
            socket,
            watchlist: watchlist.clone(),
            token,
            fault: None,
            has_connected: false,
            is_watched: true,
            awaits_room: false,
            output: opening.into(),
            input: Vec::new(),
            kept: VecDeque::new(),
            confirmed: 0,
            received: 0,
            receipted: 0,
        })
    }

    pub fn rename(&mut self, token: u64) {
        self.token = token;
        self.watch(self.awaits_room);
    }

    fn watch(&mut self, awaits_room: bool) {
        self.awaits_room = awaits_room;
        if self.is_watched
            && let Err(error) =
                self.watchlist.watch_output(self.socket.raw(), self.token, awaits_room)
        {
            self.fault.get_or_insert(LaneError::os("cannot watch its socket", error));
        }
    }

    fn note_error(&mut self, error: Error) {
        self.fault.get_or_insert(match (self.has_connected, error.code()) {
            (false, _) => LaneError::connecting(error),
            (true, libc::ECONNRESET | libc::EPIPE) => LaneError::hang_up(false),
            (true, _) => LaneError::os("its tcp connection broke", error),
        });
    }

    /// Adds a record, whether or not there is room.
    pub fn append(&mut self, frame: Vec<u8>) {
        self.output
            .extend([frame.len() as u32, self.received].map(u32::to_le_bytes).as_flattened());
        self.output.extend(&frame);
        self.receipted = self.received;
        if !frame.is_empty() {
            self.kept.push_back(frame);
        }
    }

    /// Returns whether the kernel has it all.
    fn push(&mut self) -> bool {
        if !self.output.is_empty() && self.fault.is_none() {
            match self.socket.send(&self.output) {
                Ok(len) => (_, self.has_connected) = (self.output.drain(..len), true),
                Err(Error::AGAIN) => {}
                Err(error) => self.note_error(error),
            }
        }
        self.output.is_empty()
    }

    /// Sends what waits, and a receipt if one is due.
    pub fn flush(&mut self) {
        if self.push() && self.received.wrapping_sub(self.receipted) >= RECEIPT_EVERY {
            self.append(Vec::new());
            self.push();
        }
        if self.awaits_room == self.output.is_empty() {
            self.watch(!self.awaits_room);
        }
    }

    /// Sends `len` bytes, or returns false because there is no room.
    pub fn send(&mut self, len: usize, fill: impl Fill) -> Result<bool> {
        if self.fault.is_some() || self.kept.len() >= MOST_KEPT {
            return Ok(false);
        }
        // A writable socket takes a whole frame, which then needs no further call.
        if !self.push() || !poll::is_ready(self.socket.raw(), libc::POLLOUT) {
            if !self.awaits_room {
                self.watch(true);
            }
            return Ok(false);
        }
        let mut frame = vec![0; len];
        fill(&mut frame)?;
        self.append(frame);
        self.flush();
        Ok(true)
    }

    /// Reads once. Returns the frames that are whole, or `None` if nothing has come.
    pub fn receive(&mut self) -> Option<Vec<Vec<u8>>> {
        let had = self.input.len();
        self.input.resize(had + READ_SIZE, 0);
        let read = self.socket.receive(&mut self.input[had..]);
        self.input.truncate(had + read.unwrap_or(0));
        self.has_connected |= read.is_ok();
        match read {
            Ok(1..) => return Some(self.take_records()),
            Ok(0) => self.note_error(Error::CONNRESET),
            Err(Error::AGAIN) => {}
            Err(error) => self.note_error(error),
        }
        None
    }

    fn take_records(&mut self) -> Vec<Vec<u8>> {
        let (mut frames, mut rest) = (Vec::new(), &self.input[..]);
        while let Some((&start, after)) = rest.split_first_chunk::<RECORD_START>() {
            let words: [[u8; 4]; 2] = zerocopy::transmute!(start);
            let [len, confirmed] = words.map(u32::from_le_bytes);
            let more = confirmed.wrapping_sub(self.confirmed) as usize;
            if len as usize > WIDE_SLOT_SIZE || more > self.kept.len() {
                self.fault.get_or_insert(Violation("a malformed record").into());
                rest = &[];
                break;
            }
            let Some((frame, after)) = after.split_at_checked(len as usize) else { break };
            self.kept.drain(..more);
            (self.confirmed, rest) = (confirmed, after);
            if !frame.is_empty() {
                self.received = self.received.wrapping_add(1);
                frames.push(frame.to_vec());
            }
        }
        self.input.drain(..self.input.len() - rest.len());
        frames
    }

    /// Whether the peer's host has all that was sent.
    pub fn has_delivered_all(&mut self) -> bool {
        self.push() && self.socket.unacknowledged() == 0
    }

    /// What has come can still be read.
    pub fn halt(&mut self) {
        if std::mem::take(&mut self.is_watched) {
            self.watchlist.remove(self.socket.raw());
        }
    }

    /// The frames that the peer may lack, oldest first.
    pub fn salvage(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.kept).into()
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        self.halt();
    }
}
