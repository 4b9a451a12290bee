//! The two ways in which a link is used from outside its endpoint: closing a region that the card
//! is using, and exiting without closing the endpoint.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::link::Link;
use crate::error::Error;
use crate::link::api::LaneError;
use crate::mem::Lease;
use crate::sys::exit::at_exit;
use crate::sys::fork::{self, PerProcess};

/// A piece can be stuck in an outage, or behind frames that a stopped peer has no room for.
const REVOKE_PATIENCE: Duration = Duration::from_secs(5);
pub const PAUSE: Duration = Duration::from_micros(100);

pub struct JobLease {
    link: Weak<Mutex<Link>>,
    lane: usize,
    generation: u32,
    /// The link's lock orders it.
    is_revoked: AtomicBool,
}

impl JobLease {
    pub fn new(link: Weak<Mutex<Link>>, lane: usize) -> Arc<Self> {
        let generation = fork::generation();
        Arc::new(Self { link, lane, generation, is_revoked: AtomicBool::new(false) })
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Relaxed)
    }
}

impl Lease for JobLease {
    fn revoke(&self) {
        self.is_revoked.store(true, Relaxed);
        let deadline = Instant::now() + REVOKE_PATIENCE;
        while let Some(link) = self.link.upgrade().filter(|_| self.generation == fork::generation())
        {
            let mut link = link.lock();
            // A peer that has died will never finish the piece, and its hang-up says so.
            link.take_connection_events();
            link.reap_sends();
            if link.release(self.lane, self) {
                return;
            }
            if Instant::now() >= deadline {
                let cause = "it did not finish a transfer with a region that was being closed";
                // That halts the pairs and drops their jobs, whether or not the lane goes on.
                return link.note_break(self.lane, LaneError::new(Error::CONNABORTED, cause));
            }
            drop(link);
            std::thread::sleep(PAUSE);
        }
    }
}

type Lingering = (Weak<Mutex<Link>>, Duration);

static LINKS: PerProcess<Mutex<Vec<Lingering>>> = PerProcess::new();

/// Has what the link has sent delivered, for up to `linger`, if the process exits with it open.
pub fn deliver_at_exit(link: &Arc<Mutex<Link>>, linger: Duration) {
    let mut links = LINKS.get().lock();
    links.retain(|(link, _)| link.strong_count() > 0);
    links.push((Arc::downgrade(link), linger));
}

fn linger_at_exit() {
    let Some(links) = LINKS.existing() else { return };
    let (links, start) = (links.try_lock(), Instant::now());
    for &(ref link, linger) in links.iter().flat_map(|links| links.iter()) {
        let (Some(link), deadline) = (link.upgrade(), start + linger) else { continue };
        while link.try_lock_until(deadline).is_some_and(|mut link| link.count_undelivered() > 0)
            && Instant::now() < deadline
        {
            std::thread::sleep(PAUSE);
        }
        link.try_lock().inspect(|link| link.alert_losses("exited"));
    }
}

at_exit!(last linger_at_exit);
