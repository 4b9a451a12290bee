//! The fuzz target for a ring whose other side writes anything, anywhere in it.

use std::collections::VecDeque;
use std::mem::size_of;

use super::layout::{CHUNK_SIZE, Home, LONGEST_RUN};
use super::ring::{Consumer, Payload, Producer, Ring, Waiting};
use crate::link::api::{FRAME_LIMIT, Header, Run};
use crate::sys::bytes::SharedBytes;

/// A header, and the length of its payload.
type Frame = (Header, usize);

thread_local! {
    // SAFETY: any bytes are a `Home`.
    static HOME: Box<Home> = unsafe { Box::new_zeroed().assume_init() };
}

fn assert_inside<T>(bytes: SharedBytes<'_>, whole: &T) {
    let offset = bytes.as_ptr().addr().checked_sub(std::ptr::from_ref(whole).addr());
    assert!(offset.is_some_and(|offset| offset + bytes.len() <= size_of::<T>()));
}

/// Neither side leaves the shared memory, and until it is damaged every frame arrives as written.
pub fn ring(bytes: &[u8]) {
    // SAFETY: any bytes are a `Ring`.
    let memory = unsafe { Box::<Ring>::new_zeroed().assume_init() };
    let ring = &*memory;
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    let mut expected = Some(VecDeque::new());
    for &[action, low, high, value] in bytes.as_chunks().0 {
        let number = usize::from(u16::from_le_bytes([low, high]));
        let header = Header { flags: value, ..Header::default() };
        let repeats = usize::from(action >> 2) + 1;
        match action & 3 {
            0 => {
                let len = number.min(FRAME_LIMIT);
                let fill = |to: &mut [u8]| {
                    assert_inside(to[..].into(), ring);
                    to.fill(value);
                    Ok(())
                };
                for _ in 0..repeats {
                    let written = producer.write(ring, &header, len, fill) == Ok(true);
                    if let Some(expected) = &mut expected {
                        assert!(written || !expected.is_empty(), "a drained ring is full");
                        expected.extend(written.then_some((header, len)));
                    }
                }
            }
            1 if producer.has_slot(ring) => {
                let frame = producer.write_pooled(ring, &header, number + 64, value.into());
                let is_consumed = producer.is_consumed(ring, frame);
                if let Some(expected) = &mut expected {
                    assert!(!is_consumed);
                    expected.push_back((header, number + 64));
                }
            }
            2 => {
                expected = None;
                let place = std::ptr::from_ref(ring).cast::<u8>().cast_mut();
                // SAFETY: the place is inside the ring, which is all cells and padding.
                unsafe { place.add(number % size_of::<Ring>()).write(value) };
            }
            _ => {
                for _ in 0..repeats {
                    let next = expected.as_mut().map(VecDeque::pop_front);
                    if !consumer.has_frame(ring) {
                        assert!(next.flatten().is_none(), "a frame was lost");
                        break;
                    }
                    let frame = take(&mut consumer, ring, value & 1 != 0, next.is_some());
                    assert!(next.is_none_or(|next| next == frame));
                }
            }
        }
    }
}

/// The next frame, unless it is refused.
fn take(consumer: &mut Consumer, ring: &Ring, in_run: bool, is_intact: bool) -> Option<Frame> {
    let check = |header: &Header, payload: SharedBytes<'_>| {
        assert_inside(payload, ring);
        let payload = payload.to_vec();
        let ends = payload.first().into_iter().chain(payload.last());
        assert!(!is_intact || ends.copied().all(|byte| byte == header.flags));
        (*header, payload.len())
    };
    let mut taken = None;
    if in_run {
        Waiting(consumer, ring).take_while(|header, payload| {
            let frame = check(header, payload);
            taken.is_none() && taken.replace(frame).is_none()
        });
    }
    let frame = taken.or_else(|| match consumer.take(ring).ok()? {
        (header, Payload::Here(payload)) => Some(check(&header, payload)),
        (header, Payload::Pooled { chunk, len }) => HOME.with(|home| {
            if let Some(payload) = home.chunks(chunk, len) {
                assert!(payload.len() == len && len <= LONGEST_RUN * CHUNK_SIZE);
                assert_inside(payload, &**home);
            }
            Some((header, len))
        }),
    });
    if consumer.owes_space() {
        consumer.return_space(ring);
    }
    frame
}
