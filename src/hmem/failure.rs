//! An error that still has its explanation, on its way to the one place that reports it.
#![forbid(unsafe_code)]

use crate::config::log::{Core, log};
use crate::error::Error;

pub type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub error: Error,
    pub cause: String,
}

impl Failure {
    pub fn new(error: Error, cause: impl Into<String>) -> Self {
        Self { error, cause: cause.into() }
    }

    /// Adds why the next way failed too.
    pub fn and(self, next: &Self) -> Self {
        Self { cause: format!("{}, and {}", self.cause, next.cause), ..self }
    }

    /// Logs the cause of what could not be done, and gives the code.
    pub fn report(&self, what: &str) -> Error {
        log!(Warn, Core, Mr, "cannot {what}: {}", self.cause);
        self.error
    }
}
