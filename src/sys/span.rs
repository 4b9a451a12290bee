//! Runs of memory that Rust does not own: the program's buffers, or another process's.

use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use arrayvec::ArrayVec;

use super::bytes::SharedBytes;
use super::fd::check;
use crate::error::{Error, Result};
use crate::limits::IOV_LIMIT;

/// An address and a length, laid out as an `iovec`. It promises nothing about the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    pub start: usize,
    pub len: usize,
}

/// An `iovec` that another process may empty.
#[repr(C)]
pub struct SharedSpan {
    start: AtomicUsize,
    len: AtomicUsize,
}

impl SharedSpan {
    pub fn set(&self, Span { start, len }: Span) {
        self.start.store(start, SeqCst);
        self.len.store(len, SeqCst);
    }

    pub fn clear(&self) {
        self.len.store(0, SeqCst);
    }
}

pub type Spans = ArrayVec<Span, IOV_LIMIT>;

/// The part of `spans` that is `len` bytes from `offset`, or as much of that as there is.
#[inline]
pub fn cut(spans: &[Span], mut offset: usize, mut len: usize) -> impl Iterator<Item = Span> {
    spans.iter().filter_map(move |span| {
        let skipped = offset.min(span.len);
        let taken = len.min(span.len - skipped);
        offset -= skipped;
        len -= taken;
        (taken > 0).then(|| Span { start: span.start.wrapping_add(skipped), len: taken })
    })
}

/// Memory of this process that the kernel may read for `'a`.
pub struct Local<'a>(Spans, PhantomData<&'a ()>);

impl<'a> Local<'a> {
    /// # Safety
    /// For `'a`, the spans are the program's to lend for reading.
    pub unsafe fn new(spans: Spans) -> Self {
        Self(spans, PhantomData)
    }

    pub fn of(bytes: &'a [u8]) -> Self {
        let only = Span { start: bytes.as_ptr().expose_provenance(), len: bytes.len() };
        Self([only].into_iter().collect(), PhantomData)
    }

    pub fn spans(&self) -> &[Span] {
        &self.0
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|span| span.len).sum()
    }

    pub fn first(&self, len: usize) -> Self {
        Self(cut(self.spans(), 0, len).collect(), PhantomData)
    }

    /// Copies `len` bytes from `offset`.
    pub fn append_to(&self, offset: usize, len: usize, bytes: &mut impl Extend<&'a u8>) {
        for span in cut(self.spans(), offset, len) {
            let start = std::ptr::with_exposed_provenance::<u8>(span.start);
            // SAFETY: the promise of `new`.
            bytes.extend(unsafe { std::slice::from_raw_parts(start, span.len) });
        }
    }
}

/// Memory of this process that the kernel may write for `'a`.
pub struct LocalMut<'a>(Local<'a>);

impl<'a> LocalMut<'a> {
    /// # Safety
    /// For `'a`, the memory is the program's to lend for writing.
    pub unsafe fn new(memory: Local<'a>) -> Self {
        Self(memory)
    }

    pub fn spans(&self) -> &[Span] {
        self.0.spans()
    }

    pub fn of(bytes: &'a mut [u8]) -> Self {
        let only = Span { start: bytes.as_mut_ptr().expose_provenance(), len: bytes.len() };
        Self(Local([only].into_iter().collect(), PhantomData))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

pub fn read_process(pid: i32, from: &[Span], to: &LocalMut<'_>) -> Result<()> {
    copy_across(libc::SYS_process_vm_readv, pid, to.spans(), from)
}

/// One call, into `to` from `offset`. Returns how many bytes it has moved.
pub fn read_shared(pid: i32, from: &SharedSpan, to: &LocalMut<'_>, offset: usize) -> Result<usize> {
    copy_shared(libc::SYS_process_vm_readv, pid, (to.spans(), offset), from)
}

/// # Safety
/// If `pid` is this process, `to` is memory that the program has lent for writing.
pub unsafe fn write_shared(
    pid: i32,
    from: &Local<'_>,
    offset: usize,
    to: &SharedSpan,
) -> Result<usize> {
    copy_shared(libc::SYS_process_vm_writev, pid, (from.spans(), offset), to)
}

fn copy_shared(
    call: libc::c_long,
    pid: i32,
    (local, offset): (&[Span], usize),
    remote: &SharedSpan,
) -> Result<usize> {
    let (here, there): (Spans, _) = (cut(local, offset, usize::MAX).collect(), &raw const *remote);
    // SAFETY: as in `copy_across`.
    let moved =
        unsafe { libc::syscall(call, pid, here.as_ptr(), here.len(), there, 1usize, 0usize) };
    check(moved).map(|moved| moved as usize)
}

fn copy_across(call: libc::c_long, pid: i32, local: &[Span], remote: &[Span]) -> Result<()> {
    let len: usize = local.iter().map(|span| span.len).sum();
    let mut done = 0;
    // One call moves at most 2 GiB.
    while done < len {
        let here: Spans = cut(local, done, len).collect();
        let there: Spans = cut(remote, done, len - done).collect();
        // SAFETY: `Span` is an `iovec`, the local ones come from a `Local` or a `LocalMut`, and the
        // kernel checks the remote ones.
        let moved = check(unsafe {
            libc::syscall(call, pid, here.as_ptr(), here.len(), there.as_ptr(), there.len(), 0usize)
        })?;
        if moved == 0 {
            return Err(Error::FAULT);
        }
        done += moved as usize;
    }
    Ok(())
}

/// `copy_from_slice`, without the call into libc for the sizes of a small message.
#[inline(always)]
pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
    SharedBytes::from(from).copy_to(to);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_crosses_spans_and_skips_empty_ones() {
        let span = |start, len| Span { start, len };
        let spans = [span(100, 10), span(0, 0), span(200, 10), span(300, 10)];
        let pieces = |offset, len| cut(&spans, offset, len).collect::<Vec<_>>();
        assert_eq!(pieces(8, 13), [span(108, 2), span(200, 10), span(300, 1)]);
        assert_eq!(pieces(25, 99), [span(305, 5)]);
    }

    #[test]
    fn every_small_size_is_copied_and_no_more() {
        let from: Vec<u8> = (1..=40).collect();
        for len in 0..=from.len() {
            let mut to = [0; 41];
            copy_bytes(&mut to, &from[..len]);
            assert_eq!((&to[..len], to[len]), (&from[..len], 0));
        }
    }
}
