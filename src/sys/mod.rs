//! Small safe wrappers over the operating system.

pub mod environment;
pub mod pthread_mutex;
