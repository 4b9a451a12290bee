//! A value made on first use, which a forked child never finds half made.

use std::sync::OnceLock;

use super::fork_gate;

pub struct Once<T>(OnceLock<T>);

impl<T> Once<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.0.get().unwrap_or_else(|| {
            let _no_fork = fork_gate::enter();
            self.0.get_or_init(make)
        })
    }
}
