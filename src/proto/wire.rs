//! The frames that endpoints exchange. `docs/architecture.md` shows how they combine.
#![forbid(unsafe_code)]

use arrayvec::ArrayVec;
use zerocopy::little_endian::U64;
use zerocopy::transmute_mut;

use crate::error::{Error, Result};
use crate::hmem::Description;
use crate::limits::{IOV_LIMIT, MAX_MESSAGE_SIZE};
use crate::link::api::{Checked, Header, Violation};
pub use crate::object::region::RemoteSegment;
use crate::sys::bytes::SharedBytes;
use crate::sys::span::{Span, Spans};

/// Values of `Header::kind`. `id` is the asking side's operation unless it says otherwise.
pub mod kind {
    /// Bytes of a transfer: the `MULTI_FRAGMENT` one, the `RESULT` of a read, or else inbound transfer `id`.
    pub const DATA: u8 = super::Header::DATA;
    /// A whole message.
    pub const EAGER: u8 = super::Header::EAGER;
    /// A message's `Rts`. Its bytes follow, or wait for `CTS` or a copy.
    pub const RTS: u8 = 3;
    /// Asks for a rendezvous up to byte `data`, as inbound transfer `tag`, which may have a `Ticket`.
    pub const CTS: u8 = 4;
    /// No more is needed of the read with this `Ticket`.
    pub const CANCEL: u8 = 5;
    /// The stream that `DATA` would name ends early, with outcome `data`.
    pub const ABORT: u8 = 7;
    /// The operation has ended, with outcome `data`.
    pub const ACK: u8 = 8;
    /// `tag` remote segments, then the bytes unless they follow.
    pub const WRITE: u8 = 9;
    /// `tag` remote segments. One that is answered by a stream has a `Ticket`.
    pub const READ: u8 = 10;
    /// As `WRITE`, with the operation in the upper half of `tag`, then any values to compare.
    pub const ATOMIC: u8 = 11;
    /// All that a small read or a fetching atomic returns.
    pub const RESULT: u8 = 12;
    /// The receiver has matched `data` more bytes.
    pub const CREDIT: u8 = 13;
    pub const PING: u8 = 14;
    /// Repeats the `PING`, with the incarnation of its sender in `data`.
    pub const PONG: u8 = 15;
    /// Offers a write, or with `RESULT` a read: one remote segment, then the asking side's device memory.
    pub const RMA_COPY: u8 = 16;
    /// The answer to `RMA_COPY`, with outcome `data`.
    pub const RMA_COPY_DONE: u8 = 17;
    /// With `tag` 1, the receiver is short of memory and wants no payloads unasked. With 0, no longer.
    pub const RATION: u8 = 18;
    /// Step `tag` of ending a lane that is not needed.
    pub const LEAVE: u8 = 19;
    /// The sender's requests come this way from now on, because their lane has ended.
    pub const SWITCH: u8 = 20;
    /// `tag` remote segments, then the registered buffer that the target's card is to read.
    pub const RDMA_WRITE: u8 = 32;
    /// Likewise, with the buffer that it is to write.
    pub const RDMA_READ: u8 = 33;
    /// Asks how a card can reach the region that has key `tag` and address `data`. The link answers.
    pub const KEY: u8 = 34;

    pub fn starts_request(kind: u8) -> bool {
        matches!(
            kind,
            EAGER | RTS | WRITE | READ | ATOMIC | RMA_COPY | RDMA_WRITE | RDMA_READ | KEY
        )
    }
}

/// Bits of `Header::flags`.
pub mod flag {
    /// The `Queue` of a message.
    pub const QUEUE: u8 = 3;
    pub const HAS_DATA: u8 = 1 << 2;
    /// The sender waits for an `ACK` once the bytes have arrived, matched or not.
    pub const ACK_ARRIVAL: u8 = 1 << 3;
    /// The sender waits for an `ACK` once a receive has the bytes.
    pub const ACK_MATCH: u8 = 1 << 4;
    /// The bytes come next, as a stream, ahead of the sender's next request.
    pub const MULTI_FRAGMENT: u8 = 1 << 5;
    pub const RESULT: u8 = 1 << 6;
    /// On the `RTS` of a rendezvous: its first `HEAD_SIZE` bytes come as with `MULTI_FRAGMENT`.
    /// On its `CTS`: they were kept.
    pub const HEAD: u8 = 1 << 6;
    /// Beside that flag on the `RTS`: it is `LONG_HEAD_SIZE` bytes.
    pub const LONG_HEAD: u8 = 1 << 7;
}

/// What a fast network carries in the round trip of `RTS` and `CTS`.
pub const HEAD_SIZE: usize = 512 << 10;
/// The same between distant hosts. It fits in half the credit while a batch is still to be returned.
pub const LONG_HEAD_SIZE: usize = 3 * HEAD_SIZE;

/// The bytes of a rendezvous that do not wait for `CTS`.
#[inline(always)]
pub fn head_of(request: &Header) -> usize {
    if request.kind != kind::RTS || request.flags & flag::HEAD == 0 {
        return 0;
    }
    if request.flags & flag::LONG_HEAD != 0 { LONG_HEAD_SIZE } else { HEAD_SIZE }
}

/// The most bytes that share a frame with their header, outside the fast path.
pub const SMALL: usize = 8 << 10;

/// Messages of one queue never meet receives of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Queue {
    Untagged,
    Tagged,
    /// The library's own tagged messages.
    Internal,
}

impl Queue {
    pub const COUNT: usize = 3;

    #[inline(always)]
    pub fn of(flags: u8) -> Self {
        match flags & flag::QUEUE {
            0 => Self::Untagged,
            1 => Self::Tagged,
            _ => Self::Internal,
        }
    }
}

/// A frame that carries an outcome for `id`.
pub fn outcome_frame(kind: u8, flags: u8, id: u32, outcome: Result<()>) -> Header {
    let data = outcome.err().map_or(0, |error| error.code() as u64);
    Header { kind, flags, id, data, ..Header::default() }
}

pub fn outcome_of(header: &Header) -> Result<()> {
    if header.data == 0 { Ok(()) } else { Err(Error::from_code(header.data as i32)) }
}

/// The part of a payload that describes the rest, as little-endian words.
pub type Preface = ArrayVec<u8, { 2 * SEGMENT_SIZE * IOV_LIMIT }>;

fn put(preface: &mut Preface, words: &[u64]) {
    for word in words {
        preface.try_extend_from_slice(&word.to_le_bytes()).expect("every preface fits");
    }
}

fn take(bytes: &mut SharedBytes<'_>) -> Checked<u64> {
    let ([word], rest) = bytes.split_words().ok_or(Violation("a frame that is cut short"))?;
    *bytes = rest;
    Ok(word)
}

fn take_size(bytes: &mut SharedBytes<'_>) -> Checked<usize> {
    isize::try_from(take(bytes)?).map(|size| size as usize).or(Err(Violation("an impossible size")))
}

fn put_spans(preface: &mut Preface, spans: &[Span]) {
    spans.iter().for_each(|span| put(preface, &[span.start as u64, span.len as u64]));
}

/// The spans that fill `bytes`, and their total length.
fn take_spans(mut bytes: SharedBytes<'_>) -> Checked<(Spans, usize)> {
    let (mut spans, mut total) = (Spans::new(), 0usize);
    while !bytes.is_empty() {
        let span = Span { start: take(&mut bytes)? as usize, len: take_size(&mut bytes)? };
        total = total.checked_add(span.len).ok_or(Violation("an impossible size"))?;
        spans.try_push(span).or(Err(Violation("too many segments")))?;
    }
    Ok((spans, total))
}

/// Where a rendezvous lies, for a receiver that can copy it from there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Unsaid,
    Host(Spans),
    Device(Box<Description>),
    /// With the keys by which a network card reaches it.
    Registered(Box<RemoteSegments>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rts {
    pub len: usize,
    pub location: Location,
}

impl Rts {
    pub fn encode(&self) -> Preface {
        let mut preface = Preface::new();
        match &self.location {
            Location::Unsaid => put(&mut preface, &[self.len as u64, 0]),
            Location::Host(spans) => {
                put(&mut preface, &[self.len as u64, 1]);
                put_spans(&mut preface, spans);
            }
            Location::Registered(window) => {
                put(&mut preface, &[self.len as u64, 3]);
                preface.extend(window.encode());
            }
            Location::Device(description) => {
                put(&mut preface, &[self.len as u64, 2]);
                preface.try_extend_from_slice(&description.encode()).expect("every preface fits");
            }
        }
        preface
    }

    pub fn decode(mut bytes: SharedBytes<'_>) -> Checked<Self> {
        let len = take_size(&mut bytes)?;
        let location = match take(&mut bytes)? {
            0 => Some(Location::Unsaid),
            1 => {
                let (spans, total) = take_spans(bytes)?;
                (total == len).then_some(Location::Host(spans))
            }
            2 => Description::decode(&bytes.to_vec()).map(Box::new).map(Location::Device),
            3 => {
                let window = RemoteSegments::decode_all(bytes)?;
                (window.len() == len).then(|| Location::Registered(Box::new(window)))
            }
            _ => None,
        };
        Ok(Self { len, location: location.ok_or(Violation("a malformed announcement"))? })
    }
}

pub const SEGMENT_SIZE: usize = 24;

impl RemoteSegment {
    #[inline(always)]
    pub fn encode(self) -> [u8; SEGMENT_SIZE] {
        let mut bytes = [0; SEGMENT_SIZE];
        self.encode_into(&mut bytes);
        bytes
    }

    /// Word by word: copying words that were just written in wider pieces stalls.
    #[inline(always)]
    pub fn encode_into(self, to: &mut [u8]) {
        let to = to.first_chunk_mut::<SEGMENT_SIZE>().expect("a segment fits");
        let [address, len, key]: &mut [U64; 3] = transmute_mut!(to);
        (*address, *len, *key) = (self.address.into(), U64::new(self.len as u64), self.key.into());
    }

    /// The segment at the start of `bytes`, and the rest.
    #[inline(always)]
    pub fn decode(bytes: SharedBytes<'_>) -> Option<(Self, SharedBytes<'_>)> {
        let ([address, len, key], rest) = bytes.split_words()?;
        Some((Self { address, len: len as usize, key }, rest))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RemoteSegments {
    segments: ArrayVec<RemoteSegment, IOV_LIMIT>,
    len: usize,
}

impl RemoteSegments {
    #[inline]
    pub fn push(&mut self, segment: RemoteSegment) -> Result<()> {
        let len = self.len.checked_add(segment.len);
        self.len = len.filter(|&len| len <= MAX_MESSAGE_SIZE).ok_or(Error::MSGSIZE)?;
        self.segments.try_push(segment).or(Err(Error::INVAL))
    }

    /// Their total length.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_slice(&self) -> &[RemoteSegment] {
        &self.segments
    }

    /// The rest of the segment that holds byte `offset` of them all.
    pub fn at(&self, mut offset: usize) -> Option<RemoteSegment> {
        self.segments.iter().find_map(|segment| {
            if offset >= segment.len {
                offset -= segment.len;
                return None;
            }
            let address = segment.address.wrapping_add(offset as u64);
            Some(RemoteSegment { address, len: segment.len - offset, key: segment.key })
        })
    }

    #[inline]
    pub fn encode(&self) -> Preface {
        let mut preface = Preface::new();
        for segment in &self.segments {
            preface.try_extend_from_slice(&segment.encode()).expect("every preface fits");
        }
        preface
    }

    /// The segments that fill `bytes`.
    pub fn decode_all(bytes: SharedBytes<'_>) -> Checked<Self> {
        let count = Header { tag: (bytes.len() / SEGMENT_SIZE) as u64, ..Header::default() };
        Ok(Self::decode(&count, bytes)?.0)
    }

    /// The segments at the start of a frame's payload, and the rest of it.
    #[inline]
    pub fn decode<'a>(
        header: &Header,
        mut bytes: SharedBytes<'a>,
    ) -> Checked<(Self, SharedBytes<'a>)> {
        let mut segments = Self::default();
        for _ in 0..header.tag as u32 {
            let segment;
            (segment, bytes) =
                RemoteSegment::decode(bytes).ok_or(Violation("a frame that is cut short"))?;
            segments.push(segment).or(Err(Violation("too many segments")))?;
        }
        Ok((segments, bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_on_the_wire_are_fixed() {
        let segment = RemoteSegment { address: 1, len: 2, key: 3 };
        let bytes = b"\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0";
        assert_eq!(&segment.encode(), bytes);
        assert_eq!(RemoteSegment::decode(bytes[..].into()).unwrap().0, segment);
    }
}
