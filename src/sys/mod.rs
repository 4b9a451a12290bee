//! Small safe wrappers over the operating system.

pub mod clock;
pub mod environment;
pub mod fd;
pub mod fork;
pub mod lock;
pub mod poll;
pub mod pthread_mutex;
pub mod span;
pub mod thread;
