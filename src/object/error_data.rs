//! The memory that `err_data` points to when the program brings none.
#![forbid(unsafe_code)]

use parking_lot::Mutex;

use crate::limits::ERROR_TEXT_SIZE;

/// Never moves or shrinks, so a pointer to it is valid until its queue is closed.
pub struct ErrorData(Mutex<Box<[u8; ERROR_TEXT_SIZE]>>);

impl ErrorData {
    pub fn new() -> Self {
        Self(Mutex::new(Box::new([0; ERROR_TEXT_SIZE])))
    }

    /// Replaces the contents with at most `ERROR_TEXT_SIZE` bytes.
    pub fn store(&self, bytes: &[u8]) -> *mut u8 {
        let mut data = self.0.lock();
        data[..bytes.len()].copy_from_slice(bytes);
        data.as_mut_ptr()
    }

    pub fn is_at(&self, pointer: *const u8) -> bool {
        self.0.lock().as_ptr() == pointer
    }
}
