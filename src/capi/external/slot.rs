//! Diverting one slot of another library's operation table.
//!
//! The table is changed where it lies, as providers tell their objects apart by its address. So the
//! function that takes over also gets the calls for objects that it does not know.

use std::collections::BTreeMap;
use std::mem::transmute_copy;

use crate::config::log::{Core, log};
use crate::error::{Error, Result};
use crate::sys::loader;
use crate::sys::pthread_mutex::PthreadMutex;

/// What each diverted slot held, by its address.
static ORIGINALS: PthreadMutex<BTreeMap<usize, usize>> = PthreadMutex::new(BTreeMap::new());

/// `F` is the type of the function pointer at `offset` in a table of type `T`.
pub struct Slot<T, F> {
    offset: usize,
    ours: F,
    table: std::marker::PhantomData<fn(T)>,
}

impl<T, F: Copy> Slot<T, F> {
    /// `_field` only proves the types.
    pub const fn new(offset: usize, _field: fn(T) -> Option<F>, ours: F) -> Self {
        Self { offset, ours, table: std::marker::PhantomData }
    }

    fn place(&self, table: *mut T) -> *mut usize {
        table.wrapping_byte_add(self.offset).cast()
    }

    /// An older table that ends before this slot is left alone.
    ///
    /// # Safety
    /// `table` is NULL or a table of any version, which starts with its size.
    pub unsafe fn divert(&self, table: *mut T) {
        let place = self.place(table);
        // SAFETY: the caller's promise, and `new` has shown that `F` is a function pointer.
        let outcome = ORIGINALS.with(|originals| unsafe {
            let ours: usize = transmute_copy(&self.ours);
            if table.is_null() || *table.cast::<usize>() <= self.offset || *place == ours {
                return Ok(());
            }
            originals.insert(place.addr(), *place);
            loader::redirect(place, ours)
        });
        if let Err(error) = outcome {
            log!(Warn, Core, Core, "cannot follow the calls to an external provider: {error}");
        }
    }

    /// The provider's own function. `FI_ENOSYS` if it has none.
    pub fn original(&self, table: *mut T) -> Result<F> {
        let known = ORIGINALS.with(|originals| originals.get(&self.place(table).addr()).copied());
        // SAFETY: `divert` read it from a slot of this type.
        known.filter(|&it| it != 0).map(|it| unsafe { transmute_copy(&it) }).ok_or(Error::NOSYS)
    }
}

/// `slot!(fi_ops, close, ours)`
macro_rules! slot {
    ($table:ty, $field:ident, $ours:expr) => {
        Slot::new(std::mem::offset_of!($table, $field), |table: $table| table.$field, $ours)
    };
}
pub(super) use slot;
