//! Keeps `pthread_cancel` from acting inside other people's code that the library has called.
//! `capi/cancellation.c` does the same for the library's own calls to libc.

use std::marker::PhantomData;

const PTHREAD_CANCEL_DISABLE: i32 = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: i32, before: *mut i32) -> i32;
}

/// A request to cancel this thread stays pending while this lives.
pub struct Shield(i32, PhantomData<*mut ()>);

pub fn shield() -> Shield {
    let mut before = 0;
    // SAFETY: `before` is a valid output.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut before) };
    Shield(before, PhantomData)
}

impl Drop for Shield {
    fn drop(&mut self) {
        // SAFETY: as above. With deferred cancellation, the call is no cancellation point.
        unsafe { pthread_setcancelstate(self.0, &mut self.0) };
    }
}
