//! The registration cache on this kernel, with a card that notes what the pages held.

use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::monitor::Monitor;
use super::{Backing, Grant, Protection, Registration, Serial, Sge, Usage, cache};
use crate::error::{Error, Result};
use crate::sys::memory;
use crate::sys::span::Span;

const LEN: usize = 256 << 10;

#[derive(Default)]
struct Card {
    id: Serial,
    registrations: AtomicU32,
}

/// Its key is the first word of the pages that it was made for.
struct Stamped(Sge);

impl Registration for Stamped {
    fn local(&self) -> Sge {
        self.0
    }

    fn remote(&self) -> Sge {
        self.0
    }
}

impl Protection for Card {
    fn id(&self) -> Serial {
        self.id
    }

    fn domain(&self) -> Serial {
        self.id
    }

    fn cache_limits(&self) -> cache::Limits {
        cache::Limits::from_settings()
    }

    fn keep(&self, memory: Grant, _: Backing<'_>) -> Result<Box<dyn Registration>> {
        self.registrations.fetch_add(1, Relaxed);
        // SAFETY: `stamp_and_find` has written it.
        let key = unsafe { *ptr::with_exposed_provenance(memory.span().start) };
        Ok(Box::new(Stamped(Sge { key, ..Sge::default() })))
    }

    fn open_window(&self, _: Grant) -> Result<Box<dyn Registration>> {
        Err(Error::OPNOTSUPP)
    }
}

/// Gives the stamp of the registration that a send from there would use.
///
/// # Safety
/// `LEN` bytes there are the caller's.
unsafe fn stamp_and_find(card: &Card, pages: *mut u8, stamp: u32) -> Option<u32> {
    let span = Span { start: pages.expose_provenance(), len: LEN };
    // SAFETY: the caller's word.
    let grant = unsafe {
        pages.cast::<u32>().write(stamp);
        Grant::new(span, Usage::PeerReads)
    };
    cache::find(card, grant).map(|it| it.remote().key)
}

/// The cache is the process's, so these take turns.
#[test]
fn buffers_are_cached_where_they_can_be_watched() {
    a_buffer_is_registered_once_and_its_mapping_can_still_grow();
    a_thread_never_gets_the_pages_that_another_is_unmapping();
}

fn a_buffer_is_registered_once_and_its_mapping_can_still_grow() {
    let (card, pages) = (Card::default(), memory::map(3 * LEN, None).unwrap().as_ptr());
    // SAFETY: the mapping is this test's.
    unsafe {
        // Nothing is lent while another test changes a mapping.
        let found = (0..1_000_000).filter_map(|_| stamp_and_find(&card, pages.add(LEN), 1));
        let expected = if Monitor::get().is_ok() { (100, 1) } else { (0, 0) };
        assert_eq!((found.take(100).count(), card.registrations.load(Relaxed)), expected);
        let grown = libc::mremap(pages.cast(), 3 * LEN, 30 * LEN, libc::MREMAP_MAYMOVE);
        assert_eq!(libc::munmap(grown, 30 * LEN), 0);
    }
}

fn a_thread_never_gets_the_pages_that_another_is_unmapping() {
    let card = Card::default();
    let churn = |first: u32| {
        for stamp in first..first + 300 {
            let pages = memory::map(LEN, None).unwrap().as_ptr();
            // SAFETY: the mapping is this thread's.
            unsafe {
                assert!(stamp_and_find(&card, pages, stamp).is_none_or(|it| it == stamp));
                libc::munmap(pages.cast(), LEN);
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|it| drop(scope.spawn(move || churn(it << 16)))));
}
