//! The program's memory. Every access that the engine makes to it goes through these types.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

use super::atomic::Operation;
use crate::error::{Error, Result};
use crate::hmem::{Piece, Segments};
use crate::limits::{IOV_LIMIT, MAX_MESSAGE_SIZE};
use crate::mem::{Grant, Mover, Usage};
use crate::sys::bytes::SharedBytes;
use crate::sys::span::{Local, LocalMut, Span, Spans, copy_bytes, cut};

/// Up to `IOV_LIMIT` segments to read, seen as one run of bytes.
#[derive(Clone, Default)]
pub struct Buffers {
    len: usize,
    segments: Spans,
    /// Present if any segment is in device memory. Slices share it.
    device: Option<Arc<Segments>>,
}

/// One piece of host memory to read: all that most operations need, and far cheaper than `Buffers`.
#[derive(Clone, Copy, Default)]
pub struct Contiguous<'a>(Span, PhantomData<&'a [u8]>);

impl Contiguous<'_> {
    /// # Safety
    /// The program lends the memory for reading, for the value's lifetime.
    #[inline(always)]
    pub unsafe fn new(start: *const libc::c_void, len: usize) -> Result<Self> {
        if start.is_null() {
            crate::sys::lock::unlikely();
            return if len == 0 { Ok(Self::default()) } else { Err(Error::INVAL) };
        }
        if len > MAX_MESSAGE_SIZE {
            return Err(Error::MSGSIZE);
        }
        Ok(Self(Span { start: start.expose_provenance(), len }, PhantomData))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        if self.0.len == 0 {
            return &[];
        }
        // SAFETY: the constructor's promise; only empty memory may be NULL.
        unsafe { std::slice::from_raw_parts(pointer(self.0), self.0.len) }
    }

    /// # Safety
    /// The program lends the memory for writing too, and for all of `'b`. No slice of it is in use
    /// while it is written.
    #[inline(always)]
    pub unsafe fn into_mut<'b>(self) -> ContiguousMut<'b> {
        ContiguousMut(self.0, PhantomData)
    }
}

/// One piece of host memory to write. It gives out no slice, so a write has none to alias.
///
/// With `'static`, it is lent until its operation ends. It is `Copy` because `Fifo` needs that.
#[derive(Clone, Copy, Default)]
pub struct ContiguousMut<'a>(Span, PhantomData<&'a ()>);

impl ContiguousMut<'_> {
    #[inline(always)]
    pub fn start(self) -> usize {
        self.0.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.len
    }

    /// Copies all of it to the start of `to`.
    #[inline(always)]
    pub fn read(self, to: &mut [u8]) {
        if self.0.len > 0 {
            // SAFETY: the constructor's promise; only empty memory may be NULL.
            unsafe { SharedBytes::new(pointer(self.0), self.0.len) }.copy_to(to);
        }
    }

    /// Applies an atomic operation to all of it. Slices that it does not use are empty.
    #[inline(always)]
    pub fn apply_atomic(
        self,
        operation: Operation,
        operand: SharedBytes<'_>,
        compare: SharedBytes<'_>,
        previous: &mut [u8],
    ) {
        // SAFETY: the constructor's promise.
        unsafe { operation.apply(pointer(self.0), self.0.len, operand, compare, previous) };
    }

    /// `from` must fit.
    #[inline(always)]
    pub fn write(self, from: SharedBytes<'_>) {
        if !from.is_empty() {
            // SAFETY: the constructor's promise.
            from.copy_to(unsafe { std::slice::from_raw_parts_mut(pointer(self.0), self.0.len) });
        }
    }
}

impl From<ContiguousMut<'static>> for BuffersMut {
    #[inline(always)]
    fn from(memory: ContiguousMut<'static>) -> Self {
        Self(Buffers::of(memory.0))
    }
}

impl Buffers {
    #[inline(always)]
    fn of(only: Span) -> Self {
        let mut segments = Spans::new();
        segments.push(only);
        Self { len: only.len, segments, device: None }
    }

    /// # Safety
    /// The program lends the memory for reading until the operation that holds this value, or
    /// anything made from it, has ended.
    #[inline(always)]
    pub unsafe fn single(start: *const libc::c_void, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Contiguous::new(start, len) }.map(|memory| Self::of(memory.0))
    }

    /// # Safety
    /// The program lends the memory for writing too.
    #[inline(always)]
    pub unsafe fn into_mut(self) -> BuffersMut {
        BuffersMut(self)
    }

    /// A segment may start at NULL, as a region that covers all memory does.
    ///
    /// # Safety
    /// As for `single`.
    #[inline]
    pub unsafe fn from_iovecs(iovecs: &[libc::iovec]) -> Result<Self> {
        if iovecs.len() > IOV_LIMIT {
            return Err(Error::INVAL);
        }
        let mut buffers = Self::default();
        for iovec in iovecs {
            buffers.len = buffers.len.checked_add(iovec.iov_len).ok_or(Error::MSGSIZE)?;
            let start = iovec.iov_base.expose_provenance();
            buffers.segments.push(Span { start, len: iovec.iov_len });
        }
        Ok(buffers)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of the first byte, as completions report it.
    #[inline(always)]
    pub fn start(&self) -> usize {
        self.segments.first().map_or(0, |segment| segment.start)
    }

    /// `len` bytes from `offset`, or as many of them as there are.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        let len = len.min(self.len.saturating_sub(offset));
        let segments = cut(&self.segments, offset, len).collect();
        Self { len, segments, device: self.device.clone() }
    }

    /// `len` bytes from `offset`, if there is one segment, on the host, and they are in it.
    #[inline(always)]
    fn host_span(&self, offset: usize, len: usize) -> Option<Span> {
        let ([only], None) = (&self.segments[..], &self.device) else { return None };
        let start = only.start.checked_add(offset).filter(|&start| start != 0)?;
        (len <= only.len.checked_sub(offset)?).then_some(Span { start, len })
    }

    /// `host_span`, to be read.
    #[inline]
    pub fn host_bytes(&self, offset: usize, len: usize) -> Option<&[u8]> {
        let span = self.host_span(offset, len)?;
        // SAFETY: the constructor's promise, and `host_span` gives nothing at NULL.
        Some(unsafe { std::slice::from_raw_parts(pointer(span), span.len) })
    }

    pub fn spans(&self) -> &[Span] {
        &self.segments
    }

    pub fn with_device(self, device: Arc<Segments>) -> Self {
        Self { device: Some(device), ..self }
    }

    #[inline(always)]
    pub fn device(&self) -> Option<&Segments> {
        self.device.as_deref()
    }

    /// The device and the only segment, if that is all there is.
    pub fn on_one_device(&self) -> Option<(&Segments, Span)> {
        let [only] = self.segments[..] else { return None };
        Some((self.device()?, only))
    }

    /// Part of the memory for a system call; `None` when the host cannot address it.
    #[inline]
    pub fn host_iovecs(&self, offset: usize, len: usize) -> Option<Local<'_>> {
        if self.device.is_some() {
            return None;
        }
        // SAFETY: the constructor's promise.
        Some(unsafe { Local::new(cut(&self.segments, offset, len).collect()) })
    }

    /// Calls `visit` with each piece of a range and the piece's place in the range.
    #[inline(always)]
    fn visit(&self, offset: usize, len: usize, mut visit: impl FnMut(usize, Span)) {
        if let [only] = self.segments[..] {
            let len = len.min(only.len.saturating_sub(offset));
            if len > 0 {
                visit(0, Span { start: only.start + offset, len });
            }
            return;
        }
        let mut place = 0;
        for piece in cut(&self.segments, offset, len) {
            visit(place, piece);
            place += piece.len;
        }
    }

    /// Fills `to` from `offset`, as far as the memory goes.
    #[inline(always)]
    pub fn read_at(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        if let Some(device) = &self.device {
            return self.copy_with_device(device, offset, Piece::Read(to));
        }
        self.visit(offset, to.len(), |place, piece| {
            // SAFETY: the constructor's promise.
            let from = unsafe { std::slice::from_raw_parts(pointer(piece), piece.len) };
            copy_bytes(&mut to[place..], from);
        });
        Ok(())
    }

    #[cold]
    fn copy_with_device(&self, device: &Segments, mut skip: usize, mut rest: Piece) -> Result<()> {
        for &whole in &self.segments {
            if let Some(part) = cut(&[whole], skip, rest.len()).next() {
                let piece;
                (piece, rest) = rest.split_at(part.len);
                // SAFETY: the constructor's promise; a piece comes back only if it is host memory.
                unsafe {
                    match device.copy(whole, part.start, piece)? {
                        Some(Piece::Read(to)) => pointer(part).copy_to(to.as_mut_ptr(), part.len),
                        Some(Piece::Write(from)) => {
                            pointer(part).copy_from(from.as_ptr(), part.len)
                        }
                        None => {}
                    }
                }
            }
            skip = skip.saturating_sub(whole.len);
        }
        Ok(())
    }

    /// Returns once everything written has landed. It comes before any completion or answer.
    #[inline(always)]
    pub fn settle(&self) -> Result<()> {
        self.device().map_or(Ok(()), Segments::settle)
    }

    /// `settle`, with no wait.
    #[inline(always)]
    pub fn has_landed(&self) -> Result<bool> {
        self.device().map_or(Ok(true), Segments::has_landed)
    }

    /// How many of the bytes in `range` can be read with no wait. Asking has a device fetch them.
    #[inline(always)]
    pub fn ready(&self, range: Range<usize>) -> Result<usize> {
        self.device().map_or(Ok(range.len()), |device| self.ready_on(device, range))
    }

    #[cold]
    fn ready_on(&self, device: &Segments, Range { mut start, end }: Range<usize>) -> Result<usize> {
        let len = end - start;
        for &whole in &self.segments {
            if start < whole.len {
                return Ok(device.ready(whole, whole.start + start)?.min(len));
            }
            start -= whole.len;
        }
        Ok(len)
    }

    /// Whether all of it, which fits in one frame, can be read with no wait. Asking has a device
    /// fetch it.
    #[inline(always)]
    pub fn is_at_hand(&self) -> Result<bool> {
        self.device().map_or(Ok(true), |device| device.are_ready(&self.segments))
    }

    /// Whether a device is so far behind that no more should be written for now.
    #[inline(always)]
    pub fn is_congested(&self) -> bool {
        self.device().is_some_and(Segments::is_congested)
    }

    /// For a slice that is used while others are, whose copies would otherwise be in its way.
    #[inline(always)]
    pub fn apart(mut self) -> Self {
        self.device = self.device.map(|shared| Arc::new(shared.apart()));
        self
    }

    /// Why a copy to or from a device failed; empty if none did.
    #[cold]
    pub fn cause(&self) -> String {
        self.device().map(Segments::cause).unwrap_or_default()
    }
}

/// `Buffers` that may be written too.
#[derive(Clone, Default)]
pub struct BuffersMut(Buffers);

impl Deref for BuffersMut {
    type Target = Buffers;

    #[inline(always)]
    fn deref(&self) -> &Buffers {
        &self.0
    }
}

impl From<BuffersMut> for Buffers {
    #[inline(always)]
    fn from(buffers: BuffersMut) -> Self {
        buffers.0
    }
}

impl BuffersMut {
    /// See `Buffers::slice`.
    #[inline]
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        Self(self.0.slice(offset, len))
    }

    pub fn with_device(self, device: Arc<Segments>) -> Self {
        Self(self.0.with_device(device))
    }

    /// See `Buffers::apart`.
    #[inline(always)]
    pub fn apart(self) -> Self {
        Self(self.0.apart())
    }

    /// Each segment of a region that has bytes, for a card that keeps it.
    pub fn lasting_grants(&self) -> impl Iterator<Item = Grant> {
        // SAFETY: a region is lent until it closes. The card starts, and a peer is given a key for,
        // only what a transfer's own grant or the region's rights allow.
        let grant = |&span| unsafe { Grant::new(span, Usage::PeerReadsAndWrites) };
        self.segments.iter().filter(|span| span.len > 0).map(grant)
    }

    /// See `Buffers::host_span`.
    #[inline(always)]
    pub fn contiguous(&self, offset: usize, len: usize) -> Option<ContiguousMut<'_>> {
        Some(ContiguousMut(self.host_span(offset, len)?, PhantomData))
    }

    /// See `Buffers::host_iovecs`.
    #[inline]
    pub fn host_iovecs_mut(&self, offset: usize, len: usize) -> Option<LocalMut<'_>> {
        // SAFETY: the promise of `into_mut`.
        self.host_iovecs(offset, len).map(|memory| unsafe { LocalMut::new(memory) })
    }

    /// Stores `from` at `offset`. What does not fit is dropped: that is truncation.
    #[inline(always)]
    pub fn write_at(&self, offset: usize, from: SharedBytes<'_>) -> Result<()> {
        if let Some(device) = &self.device {
            return self.copy_with_device(device, offset, Piece::Write(from));
        }
        self.visit(offset, from.len(), |place, piece| {
            // SAFETY: the constructor's promise.
            let to = unsafe { std::slice::from_raw_parts_mut(pointer(piece), piece.len) };
            from.split_at(place).1.split_at(piece.len).0.copy_to(to);
        });
        Ok(())
    }

    /// Applies an atomic operation to all of the memory. Slices that it does not use are empty.
    /// On a device it is atomic only within a `RemoteAccess`, and has yet to land.
    #[inline]
    pub fn apply_atomic(
        &self,
        operation: Operation,
        operand: SharedBytes<'_>,
        compare: SharedBytes<'_>,
        previous: &mut [u8],
    ) -> Result<()> {
        // An element that lies in two places cannot be changed in one step.
        if self.segments.len() > 1
            && self.segments.iter().any(|piece| piece.len % operation.element_size() != 0)
        {
            return Err(Error::INVAL);
        }
        if self.device.is_some() {
            return self.apply_to_copy(operation, [operand, compare], previous);
        }
        self.visit(0, self.len, |place, piece| {
            let range = place..place + piece.len;
            let [operand, compare] =
                [operand, compare].map(|values| values.get(range.clone()).unwrap_or_default());
            let previous = previous.get_mut(range).unwrap_or_default();
            ContiguousMut(piece, PhantomData).apply_atomic(operation, operand, compare, previous);
        });
        Ok(())
    }

    #[cold]
    fn apply_to_copy(
        &self,
        operation: Operation,
        [operand, compare]: [SharedBytes<'_>; 2],
        previous: &mut [u8],
    ) -> Result<()> {
        let mut copy = vec![0; self.len];
        self.read_at(0, &mut copy)?;
        // SAFETY: the copy is ours alone.
        unsafe { operation.apply(copy.as_mut_ptr(), self.len, operand, compare, previous) };
        if operation.has_operand() { self.write_at(0, copy[..].into()) } else { Ok(()) }
    }
}

/// Memory, with what a transfer does to it.
#[derive(Clone, Copy)]
pub enum Lent<'a> {
    ToRead(&'a Buffers),
    ToWrite(&'a BuffersMut),
}

impl Lent<'_> {
    /// Each segment that has bytes, for a card. The registrations end with the operation.
    pub fn grants(&self, mover: Mover) -> impl Iterator<Item = Grant> {
        let usage = match (self, mover) {
            (Self::ToRead(_), Mover::We) => Usage::WeRead,
            (Self::ToRead(_), Mover::Peer) => Usage::PeerReads,
            (Self::ToWrite(_), Mover::We) => Usage::WeWrite,
            (Self::ToWrite(_), Mover::Peer) => Usage::PeerWrites,
        };
        // SAFETY: the constructor's promise, and that of `into_mut` for a usage that writes.
        let grant = move |&span| unsafe { Grant::new(span, usage) };
        self.segments.iter().filter(|span| span.len > 0).map(grant)
    }
}

impl Deref for Lent<'_> {
    type Target = Buffers;

    #[inline]
    fn deref(&self) -> &Buffers {
        match self {
            Self::ToRead(memory) => memory,
            Self::ToWrite(memory) => memory,
        }
    }
}

#[inline(always)]
fn pointer(span: Span) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(span.start)
}
