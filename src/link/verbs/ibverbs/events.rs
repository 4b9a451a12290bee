//! A device's asynchronous events, which are the only news of a fault in the device or a queue.

use std::ffi::CStr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use ibverbs_sys::*;
use parking_lot::Mutex;

use super::Objects;
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::link::api::LaneError;
use crate::link::verbs::manager::LentFd;
use crate::provider::Provider;
use crate::sys::fd::Fd;
use crate::sys::poll::Timer;

struct Watcher {
    objects: Weak<Objects>,
    /// The addresses of its receive queue and completion queues.
    queues: [usize; 3],
    alarm: Weak<Timer>,
    fault: Option<LaneError>,
}

pub struct Events {
    device: String,
    fd: LentFd,
    watchers: Mutex<Vec<Watcher>>,
}

impl Events {
    pub fn new(device: &str, fd: RawFd) -> Self {
        Self { device: device.into(), fd: LentFd::new(fd), watchers: Mutex::default() }
    }

    /// Each gets a descriptor of its own, since several endpoints may be in one epoll set.
    pub fn watch(&self, objects: &Arc<Objects>, alarm: Arc<Timer>) -> Result<Fd> {
        // SAFETY: the device, which owns the descriptor, outlives the call.
        let fd =
            Fd::open(|| unsafe { BorrowedFd::borrow_raw(self.fd.raw()) }.try_clone_to_owned())?;
        let [sends, receives] = objects.completions.each_ref().map(|queue| queue.raw().addr());
        let queues = [objects.shared_queue().addr(), sends, receives];
        let (objects, alarm) = (Arc::downgrade(objects), Arc::downgrade(&alarm));
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| watcher.objects.strong_count() > 0);
        watchers.push(Watcher { objects, queues, alarm, fault: None });
        Ok(fd)
    }

    pub fn check(&self, objects: &Arc<Objects>) -> Result<(), LaneError> {
        let (mut watchers, calls) = (self.watchers.lock(), objects.calls);
        let mut event = ibv_async_event::default();
        // SAFETY: the device is open, and its descriptor does not block.
        while unsafe { (calls.ibv_get_async_event)(objects.device.raw(), &mut event) } == 0 {
            let kind = event.event_type;
            // SAFETY: the name is a constant string, and the event is acknowledged once. The union's
            // bytes are all set, and only compared.
            let (name, element) = unsafe {
                (calls.ibv_ack_async_event)(&mut event);
                (CStr::from_ptr((calls.ibv_event_type_str)(kind)), event.element.cq.addr())
            };
            let text =
                format!("our RDMA device {} reported: {}", self.device, name.to_string_lossy());
            if [IBV_EVENT_COMM_EST, IBV_EVENT_QP_LAST_WQE_REACHED].contains(&kind) {
                log!(Debug, Provider::Verbs, EpCtrl, "{text}");
            } else {
                log!(Warn, Provider::Verbs, EpCtrl, "{text}");
            }
            // A broken queue pair says so in its completions, and a port may come back.
            let is_hit = |watcher: &&mut Watcher| match kind {
                IBV_EVENT_DEVICE_FATAL => true,
                IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => watcher.queues.contains(&element),
                _ => false,
            };
            for watcher in watchers.iter_mut().filter(is_hit) {
                watcher.fault.get_or_insert(LaneError::new(Error::IO, text.clone()));
                watcher.alarm.upgrade().inspect(|alarm| alarm.start(Duration::from_nanos(1)));
            }
        }
        let own = watchers.iter().find(|watcher| watcher.objects.as_ptr() == Arc::as_ptr(objects));
        own.and_then(|watcher| watcher.fault.clone()).map_or(Ok(()), Err)
    }
}
