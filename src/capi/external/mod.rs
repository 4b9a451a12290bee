//! The objects of plugins and of the back end, which the program calls directly.
//!
//! Only opening, closing and options come through here, to apply the GPU settings.

mod calls;
mod policy;
mod slot;

use std::path::PathBuf;

pub use self::calls::{keeps_device_memory, watch};
use crate::backend;

/// Whose a fabric is.
#[derive(Clone)]
pub struct Owner {
    pub provider: String,
    pub library: PathBuf,
    pub is_backend: bool,
}

/// After the program has changed a setting of the process.
pub fn apply_settings() {
    backend::warn_of_late_changes();
    calls::domains().iter().for_each(|domain| domain.apply_settings());
}
