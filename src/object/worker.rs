//! A thread that lives as long as one object.
#![forbid(unsafe_code)]

use std::thread::JoinHandle;

use crate::error::Result;
use crate::sys::{fork, thread};

pub struct Worker {
    thread: JoinHandle<()>,
    generation: u32,
}

impl Worker {
    pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<Self> {
        Ok(Self { thread: thread::spawn(name, body)?, generation: fork::generation() })
    }

    /// Ends its `park`, or else its next.
    pub fn unpark(&self) {
        self.thread.thread().unpark();
    }

    /// Calls `ask`, which must make the thread return, and waits for that.
    pub fn stop(self, ask: impl FnOnce()) {
        if self.generation != fork::generation() {
            // A forked child has no such thread.
            return std::mem::forget(self);
        }
        ask();
        // A panic in the thread has been reported already.
        let _ = self.thread.join();
    }
}
