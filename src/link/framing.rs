//! Frames on a byte stream: a fixed prefix with the payload's length, then the payload.
#![forbid(unsafe_code)]

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::api::{Checked, FRAME_LIMIT, Header, NoRoom, Violation};

pub const PREFIX_SIZE: usize = size_of::<Prefix>();
/// The kind of the last frame of an endpoint that closes. On tcp, `data` is the bytes that it took.
pub const GOODBYE: u8 = Header::RESERVED;
/// `data` is how many bytes its sender has taken, which need not be kept for it any more.
pub const RECEIPT: u8 = Header::RESERVED + 1;
/// The payload lists the addresses at which its sender listens.
pub const ROUTES: u8 = Header::RESERVED + 2;
/// The top byte of a stream frame's length names the rail that has its payload, if it does not follow.
const RAIL_SHIFT: u32 = 24;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Prefix {
    len: U32,
    kind: u8,
    flags: u8,
    context: U16,
    id: U32,
    tag: U64,
    data: U64,
}

#[inline]
pub fn encode(header: &Header, len: usize) -> [u8; PREFIX_SIZE] {
    let Header { kind, flags, context, id, tag, data } = *header;
    let (context, id, tag, data) = (context.into(), id.into(), tag.into(), data.into());
    transmute!(Prefix { len: U32::new(len as u32), kind, flags, context, id, tag, data })
}

pub fn encode_for_rail(header: &Header, len: usize, rail: u8) -> [u8; PREFIX_SIZE] {
    encode(header, len | usize::from(rail) << RAIL_SHIFT)
}

#[inline]
pub fn decode(bytes: &[u8; PREFIX_SIZE]) -> (Header, usize) {
    let Prefix { len, kind, flags, context, id, tag, data } = transmute!(*bytes);
    let (context, id, tag, data) = (context.get(), id.get(), tag.get(), data.get());
    (Header { kind, flags, context, id, tag, data }, len.get() as usize)
}

/// What one connection remembers between reads. It owns no buffer while it is between frames.
#[derive(Default)]
pub struct Parser {
    partial: Vec<u8>,
    /// The stream frame that is arriving, and how many of its bytes are still to come.
    stream: Option<(Header, usize)>,
    /// Where those bytes come from, if not 0. What followed the prefix is kept meanwhile.
    rail: u8,
    goodbye: Option<Header>,
    pub receipt: Option<u64>,
    pub routes: Option<Vec<u8>>,
}

impl Parser {
    pub fn stream(&self) -> Option<(Header, usize)> {
        self.stream
    }

    pub fn rail(&self) -> u8 {
        self.rail
    }

    pub fn goodbye(&self) -> Option<Header> {
        self.goodbye
    }

    /// The bytes that it has been given and has not delivered.
    pub fn kept(&self) -> usize {
        self.partial.len()
    }

    /// Notes that bytes of the current stream frame were read past this parser.
    pub fn skip_stream(&mut self, len: usize) {
        self.stream =
            self.stream.map(|(header, left)| (header, left - len)).filter(|stream| stream.1 > 0);
        if self.stream.is_none() {
            self.rail = 0;
        }
    }

    /// Leaves bytes for `parse_kept`.
    pub fn keep(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
    }

    /// Drops what it has kept, which is going to come again, behind the rest of `stream`.
    pub fn rewind(&mut self, stream: Option<(Header, usize)>) {
        (self.partial, self.stream, self.rail) = (Vec::new(), stream, 0);
    }

    /// Copies the start of an unfinished frame to `buffer`, where the next read must continue it.
    #[inline]
    pub fn restore(&self, buffer: &mut [u8]) -> usize {
        if !self.partial.is_empty() {
            buffer[..self.partial.len()].copy_from_slice(&self.partial);
        }
        self.partial.len()
    }

    /// Delivers the frames in `bytes`, which start with what `restore` gave. It keeps a frame that
    /// meets `NoRoom`, and all that follows it.
    #[inline]
    pub fn parse(
        &mut self,
        mut bytes: &[u8],
        mut deliver: impl FnMut(&Header, &[u8]) -> Checked,
    ) -> Checked {
        while !bytes.is_empty() {
            let (header, payload);
            let start = bytes;
            if let Some((stream, left)) = self.stream {
                header = stream;
                (payload, bytes) = bytes.split_at(left.min(bytes.len()));
                self.skip_stream(payload.len());
            } else {
                let Some((prefix, rest)) = bytes.split_first_chunk() else { break };
                let len;
                (header, len) = decode(prefix);
                if header.kind == Header::DATA {
                    let (rail, len) = ((len >> RAIL_SHIFT) as u8, len % (1 << RAIL_SHIFT));
                    self.stream = (len > 0).then_some((header, len));
                    bytes = rest;
                    if rail == 0 || len == 0 {
                        continue;
                    }
                    self.rail = rail;
                    break;
                }
                if len > FRAME_LIMIT {
                    return Err(Violation("an oversized frame"));
                }
                let Some(split) = rest.split_at_checked(len) else { break };
                (payload, bytes) = split;
            }
            match header.kind {
                GOODBYE => self.goodbye = Some(header),
                RECEIPT => self.receipt = Some(header.data),
                ROUTES => self.routes = Some(payload.to_vec()),
                _ => match deliver(&header, payload) {
                    Err(NoRoom) => {
                        self.partial = start.to_vec();
                        return Err(NoRoom);
                    }
                    delivered => delivered?,
                },
            }
        }
        self.partial.clear();
        if !bytes.is_empty() {
            self.keep(bytes);
        }
        Ok(())
    }

    /// What the last `RECEIPT` says among the bytes that `parse` is going to get, or 0.
    pub fn last_receipt(&self, bytes: &[u8]) -> u64 {
        let (mut at, mut receipt) = (self.stream.map_or(0, |(_, left)| left), 0);
        while let Some((header, len)) = bytes.get(at..).and_then(<[u8]>::first_chunk).map(decode) {
            at += PREFIX_SIZE + if len >> RAIL_SHIFT == 0 { len } else { 0 };
            receipt = if header.kind == RECEIPT { header.data } else { receipt };
        }
        receipt
    }

    /// Delivers what was kept behind a stream frame that has now ended.
    pub fn parse_kept(&mut self, deliver: impl FnMut(&Header, &[u8]) -> Checked) -> Checked {
        let kept = std::mem::take(&mut self.partial);
        self.parse(&kept, deliver)
    }

    /// Delivers what was kept after `NoRoom`.
    pub fn resume(&mut self, mut deliver: impl FnMut(&Header, &[u8]) -> Checked) -> Checked {
        let Some((prefix, rest)) = self.partial.split_first_chunk() else { return Ok(()) };
        let (header, len) = decode(prefix);
        // Most tries end here, with nothing copied.
        deliver(&header, &rest[..len])?;
        let kept = std::mem::take(&mut self.partial);
        self.parse(&kept[PREFIX_SIZE + len..], deliver)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_reads_of_any_size() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut sent, mut wire) = (Vec::new(), Vec::new());
        for id in 0..200 {
            let header =
                Header { kind: random.u8(1..4), id, tag: random.u64(..), ..Header::default() };
            let limit = if header.kind == Header::DATA { 3 * FRAME_LIMIT } else { FRAME_LIMIT };
            let payload = vec![id as u8; random.usize(1..=limit)];
            wire.extend(encode(&header, payload.len()));
            wire.extend(&payload);
            sent.push((header, payload));
        }
        let mut received: Vec<(Header, Vec<u8>)> = Vec::new();
        let (mut parser, mut buffer, mut wire) =
            (Parser::default(), [0; 2 * FRAME_LIMIT], &wire[..]);
        while !wire.is_empty() {
            let kept = parser.restore(&mut buffer);
            let most = if random.bool() { 40 } else { buffer.len() - kept };
            let read = wire.split_off(..random.usize(1..=most).min(wire.len())).unwrap();
            buffer[kept..kept + read.len()].copy_from_slice(read);
            let collect = |header: &Header, payload: &[u8]| {
                match received.last_mut().filter(|last| last.0 == *header) {
                    Some(last) => last.1.extend(payload),
                    None => received.push((*header, payload.to_vec())),
                }
                Ok(())
            };
            parser.parse(&buffer[..kept + read.len()], collect).unwrap();
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn an_oversized_frame_is_refused_before_it_is_buffered() {
        let prefix = encode(&Header { kind: 2, ..Header::default() }, FRAME_LIMIT + 1);
        assert!(Parser::default().parse(&prefix, |_, _| Ok(())).is_err());
    }

    #[test]
    fn the_bytes_on_the_wire_are_fixed() {
        let header = Header { kind: 1, flags: 2, context: 3, id: 4, tag: 5, data: 6 };
        let bytes = b"\x07\0\0\0\x01\x02\x03\0\x04\0\0\0\x05\0\0\0\0\0\0\0\x06\0\0\0\0\0\0\0";
        assert_eq!(&encode(&header, 7), bytes);
        assert_eq!(decode(bytes), (header, 7));
    }
}
