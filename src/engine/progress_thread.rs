//! `FI_PROGRESS_AUTO`: a thread that drives a domain's endpoints, and sleeps when they are idle.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::progress::Progress;
use super::wait::{Wait, WaitKind};
use crate::error::Result;
use crate::sys::lock::Sharing;
use crate::sys::{fork, thread};

struct Work {
    wait: Wait,
    stop: AtomicBool,
}

impl Work {
    fn run(&self) {
        let stopped = || self.stop.load(Ordering::Acquire);
        while self.wait.block(None, stopped).is_err() {}
    }
}

struct Running {
    thread: JoinHandle<()>,
    generation: u32,
}

pub struct ProgressThread {
    work: Arc<Work>,
    running: Mutex<Option<Running>>,
}

impl ProgressThread {
    pub fn new() -> Self {
        let wait = Wait::new(WaitKind::Unspecified, Sharing::Shared);
        Self { work: Arc::new(Work { wait, stop: false.into() }), running: Mutex::new(None) }
    }

    /// Starts the thread on first use.
    pub fn attach(&self, source: Arc<dyn Progress>) -> Result<()> {
        let mut running = self.running.lock();
        if running.is_none() {
            // Here, unlike in the thread, a lack of descriptors can be reported.
            self.work.wait.fd()?;
            let work = Arc::clone(&self.work);
            let thread = thread::spawn("weft-progress", move || work.run())?;
            *running = Some(Running { thread, generation: fork::generation() });
        }
        self.work.wait.attach(source)
    }

    pub fn detach(&self, source: &Arc<dyn Progress>) {
        self.work.wait.detach(source);
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let Some(running) = self.running.get_mut().take() else { return };
        if running.generation != fork::generation() {
            // A forked child has no such thread.
            return mem::forget(running);
        }
        self.work.stop.store(true, Ordering::Release);
        self.work.wait.wake();
        // A panic in the thread has been reported already.
        let _ = running.thread.join();
    }
}
