//! Parameters, their precedence, and logging.
#![forbid(unsafe_code)]

pub mod alert;
pub mod audit;
mod file;
mod foreign;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod hooks;
pub mod launcher;
pub mod log;
pub mod parameters;
pub mod setting;
pub mod settings;
mod sources;
mod store;
pub mod value;

pub use store::Origin;

/// Reads the environment again. Only for control calls, on the program's own thread.
pub fn refresh() {
    sources::with_store(sources::reread);
    log::configure();
}
