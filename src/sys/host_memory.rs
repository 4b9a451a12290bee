//! Addresses that cannot be a device's. Nothing else may be remembered as the host's: what is
//! unmapped can come back as device memory, with no word to us.

use std::cell::OnceCell;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::null_mut;

use super::once::Once;
use super::{cancel, kernel_file};

/// Under `ulimit -s unlimited`, the main thread is told of far more than its stack.
const MOST_STACK: usize = 8 << 20;
/// Places among the fields of `/proc/self/stat` that follow the command's name.
const END_DATA: usize = 43;
const START_BRK: usize = 44;

/// Whether it is on the heap that `brk` bounds, or on this thread's stack.
pub fn is_heap_or_stack(address: usize) -> bool {
    static HEAP_START: Once<Option<usize>> = Once::new();
    thread_local! {
        static STACK: OnceCell<Range<usize>> = const { OnceCell::new() };
    }
    // SAFETY: with no increment it only reads the break.
    let heap_end = unsafe { libc::sbrk(0) }.addr();
    HEAP_START.get_or_init(heap_start).is_some_and(|start| (start..heap_end).contains(&address))
        || STACK.with(|stack| stack.get_or_init(own_stack).contains(&address))
}

/// Where the program's initialised variables end.
pub fn end_of_data() -> Option<usize> {
    static END: Once<Option<usize>> = Once::new();
    *END.get_or_init(|| status_field(END_DATA))
}

fn status_field(place: usize) -> Option<usize> {
    let _shield = cancel::shield();
    let stat = kernel_file::read("/proc/self/stat")?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(place)?.parse().ok()
}

fn heap_start() -> Option<usize> {
    let start = status_field(START_BRK)?;
    // SAFETY: as above.
    (start != 0 && unsafe { libc::sbrk(0) }.addr() != usize::MAX).then_some(start)
}

fn own_stack() -> Range<usize> {
    let (mut attributes, mut start, mut len) = (MaybeUninit::uninit(), null_mut(), 0);
    // SAFETY: the attributes are read only once they have been filled, and the outputs are valid.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut len);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    let end = start.addr() + len;
    end - len.min(MOST_STACK)..end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_is_never_taken_for_the_hosts() {
        let (local, mapped) = (0, crate::sys::memory::map(4096, None).unwrap());
        assert!(is_heap_or_stack((&raw const local).addr()));
        // SAFETY: as above.
        assert!(is_heap_or_stack(unsafe { libc::sbrk(0) }.addr() - 1));
        assert!(!is_heap_or_stack(mapped.addr().get()));
    }
}
