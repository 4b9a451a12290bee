//! Reporting why device memory could not be used.
#![forbid(unsafe_code)]

use crate::config::log::{Core, log};
use crate::error::Error;
pub use crate::error::Failure;

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    /// Logs the cause of what could not be done, and gives the code.
    pub fn report(&self, what: &str) -> Error {
        log!(Warn, Core, Mr, "cannot {what}: {}", self.cause);
        self.error
    }
}
