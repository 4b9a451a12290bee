//! `FI_PROGRESS_AUTO`: a thread that drives a domain's endpoints, and sleeps when they are idle.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::progress::Progress;
use super::wait::{Wait, WaitKind};
use super::waiting::Waiting;
use super::worker::Worker;
use crate::error::Result;
use crate::sys::lock::Sharing;

struct Work {
    wait: Wait,
    stop: AtomicBool,
}

pub struct ProgressThread {
    work: Arc<Work>,
    running: Mutex<Option<Worker>>,
}

impl ProgressThread {
    pub fn new() -> Self {
        let wait = Wait::new(WaitKind::Unspecified, Sharing::Shared, None);
        Self { work: Arc::new(Work { wait, stop: false.into() }), running: Mutex::new(None) }
    }

    /// Starts the thread on first use.
    pub fn attach(&self, source: Arc<dyn Progress>) -> Result<()> {
        let mut running = self.running.lock();
        if running.is_none() {
            // Here, unlike in the thread, a lack of descriptors can be reported.
            self.work.wait.prepare()?;
            let work = Arc::clone(&self.work);
            *running = Some(Worker::spawn("weft-progress", move || {
                let stopped = || work.stop.load(Ordering::Acquire);
                while Waiting::run(|waiting| work.wait.block(waiting, stopped)).is_err() {}
            })?);
        }
        self.work.wait.attach(source)
    }

    pub fn detach(&self, source: &Arc<dyn Progress>) {
        self.work.wait.detach(source);
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if let Some(worker) = self.running.get_mut().take() {
            worker.stop(|| {
                self.work.stop.store(true, Ordering::Release);
                self.work.wait.wake();
            });
        }
    }
}
