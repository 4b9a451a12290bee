//! Standing in for the other end of a local cable. A claimed frame is marked in the pipe.

use std::ops::RangeInclusive;

use super::lane::{Lane, copy};
use super::network::Copies;
use crate::abi::{FI_REMOTE_READ, FI_REMOTE_WRITE};
use crate::error::{Error, Result};
use crate::link::api::{Checked, Header, LaneId, Sink};
use crate::link::framing::{self, PREFIX_SIZE};
use crate::link::passive::{PassiveTarget, RegionAt, Unread};
use crate::mem::directory;
use crate::sys::span::{Local, LocalMut, Span};

/// The kind of a frame that its writer has done. Its own kind is in `tag`.
const FORGONE: u8 = Header::RESERVED - 1;

pub fn deliver(sink: &mut impl Sink, lane: LaneId, header: &Header, payload: &[u8]) -> Checked {
    if header.kind != FORGONE {
        return sink.frame(lane, header, payload.into());
    }
    sink.forgo(lane, &Header { kind: header.tag as u8, ..*header });
    Ok(())
}

impl Lane {
    fn locate(&self, at: RegionAt, len: usize, rights: u64) -> Result<Span> {
        let is_open = self.network.weather().copies == Copies::Made && !self.is_cut();
        let directory = self.network.directories.lock().get(&self.peer().incarnation).cloned();
        let read = |start, to: &mut [u8]| {
            // SAFETY: nothing changes the directory meanwhile.
            unsafe { copy(&[Span { start, len: to.len() }], LocalMut::of(to).spans()) };
            Some(())
        };
        let entry = directory.and_then(|it| directory::look_up(it.address(), at.key, read));
        let start = entry.filter(|_| is_open).and_then(|it| it.admit(at.address, len, rights));
        start.map(|start| Span { start, len }).ok_or(Error::ACCES)
    }
}

impl PassiveTarget for Lane {
    fn taken(&self) -> u32 {
        self.outgoing().read as u32
    }

    fn has_frames_to_take(&self) -> bool {
        let pipe = self.outgoing();
        pipe.read < pipe.bytes.len()
    }

    /// A frame's number is its place in the pipe.
    fn unread(&self) -> Option<Vec<Unread>> {
        let (pipe, mut frames) = (self.outgoing(), Vec::new());
        let mut at = pipe.starts.contains(&pipe.read).then_some(pipe.read);
        at = at.or((pipe.read == pipe.bytes.len()).then_some(pipe.read));
        let mut at = at.filter(|_| !pipe.is_held)?;
        while let Some((prefix, rest)) = pipe.bytes[at..].split_first_chunk() {
            let (header, len) = framing::decode(prefix);
            if header.kind != FORGONE {
                frames.push(Unread { number: at as u32, header, payload: rest[..len].into() });
            }
            at += PREFIX_SIZE + len;
        }
        Some(frames)
    }

    fn claim(&mut self, frames: RangeInclusive<u32>) -> bool {
        self.claimed = frames;
        true
    }

    fn end_claim(&mut self, is_done: bool) {
        let is_ours = |it: &Unread| self.claimed.contains(&it.number) && it.header.is_claimable();
        for frame in self.unread().into_iter().flatten().filter(|it| is_done && is_ours(it)) {
            let (mut pipe, mut at) = (self.outgoing(), frame.number as usize);
            let (mut left, tag) = (PREFIX_SIZE + frame.payload.len(), frame.header.kind.into());
            // Only a stream's frame may be long, so a long one becomes several.
            while left > 0 {
                let size = if left > 8 << 10 { 4 << 10 } else { left };
                let header = Header { kind: FORGONE, tag, ..frame.header };
                pipe.bytes[at..at + PREFIX_SIZE]
                    .copy_from_slice(&framing::encode(&header, size - PREFIX_SIZE));
                (at, left) = (at + size, left - size);
            }
        }
    }

    fn allows(&mut self, at: RegionAt, len: usize, rights: u64) -> bool {
        self.locate(at, len, rights).is_ok()
    }

    fn read_region(&mut self, from: RegionAt, to: &LocalMut<'_>) -> Result<()> {
        // SAFETY: a region's memory is valid while it is listed.
        unsafe { copy(&[self.locate(from, to.len(), FI_REMOTE_READ)?], to.spans()) };
        Ok(())
    }

    fn write_region(&mut self, from: &Local<'_>, to: RegionAt) -> Result<()> {
        // SAFETY: likewise.
        unsafe { copy(from.spans(), &[self.locate(to, from.len(), FI_REMOTE_WRITE)?]) };
        Ok(())
    }
}
