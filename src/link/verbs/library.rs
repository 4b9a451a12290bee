//! rdma-core is opened at run time, so that the library loads where it is missing.

/// Declares a table of a library's functions, and `$table::get()`, which opens it once.
macro_rules! functions {
    ($table:ident in $file:literal { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            fn get() -> $crate::link::verbs::Outcome<&'static Self> {
                use $crate::link::verbs::library::{find, once};
                static TABLE: std::sync::OnceLock<$table> = std::sync::OnceLock::new();
                // SAFETY: each field has the type that rdma-core's headers give its function.
                once(&TABLE, $file, |library| unsafe {
                    Ok(Self { $($name: find(library, stringify!($name))?,)* })
                })
            }
        }
    };
}
pub(super) use functions;

use std::error::Error as _;
use std::sync::OnceLock;

use libloading::Library;

use super::Outcome;
use crate::error::Error;
use crate::link::api::LaneError;

/// # Safety
/// `T` is the type of the function.
pub unsafe fn find<T: Copy>(library: &Library, name: &str) -> Result<T, libloading::Error> {
    // SAFETY: the caller's promise.
    Ok(*unsafe { library.get(name) }?)
}

/// The library is never unloaded: its drivers leave state behind. A failure is not remembered,
/// because it may come of a passing lack of descriptors.
pub fn once<T>(
    table: &'static OnceLock<T>,
    file: &str,
    fill: impl FnOnce(&Library) -> Result<T, libloading::Error>,
) -> Outcome<&'static T> {
    let open = || {
        // SAFETY: rdma-core's libraries may be loaded at any time.
        let library = unsafe { Library::new(file) };
        library.and_then(|library| fill(Box::leak(Box::new(library)))).map_err(|error| {
            let cause = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            LaneError::new(Error::NODEV, format!("rdma-core is missing or too old: {cause}"))
        })
    };
    table.get().map_or_else(|| open().map(|filled| table.get_or_init(|| filled)), Ok)
}
