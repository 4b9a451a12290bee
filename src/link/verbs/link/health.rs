//! The link's timer, and asking the peers' cards whether they have what was sent.

use std::time::Duration;

use super::ending::RETIREMENT;
use super::{Lane, Link};
use crate::sys::clock;

impl Link {
    /// Has `check_health` called after at most this many nanoseconds.
    pub fn look_again_in(&mut self, delay: u64) {
        let due = clock::now() + delay;
        if self.timer_due.is_none_or(|planned| due < planned) {
            self.timer_due = Some(due);
            self.timer.start(Duration::from_nanos(delay.max(1)));
        }
    }

    pub fn plan_keepalive(&mut self) {
        if let Some(period) = self.keepalive.filter(|_| !self.lanes.is_empty()) {
            self.look_again_in(self.next_keepalive.checked_sub(clock::now()).unwrap_or(period));
        }
    }

    pub fn check_health(&mut self) {
        self.timer.clear();
        self.timer_due = None;
        let now = clock::now();
        self.check_device();
        self.destroy_retired(now);
        self.retry_paused(now);
        let native = self.lanes.iter().filter(|(_, it)| it.native.is_some() && it.fault.is_none());
        for index in native.map(|(index, _)| index).collect::<Vec<_>>() {
            self.send_tally(index, false);
            self.set_to_work(index);
        }
        if let Some(period) = self.keepalive.filter(|_| now >= self.next_keepalive) {
            self.next_keepalive = now + period;
            // An idle connection would never notice that its peer's host has gone.
            self.ask_for_receipts(|_| true);
        }
        if !self.retired.is_empty() {
            self.look_again_in(RETIREMENT);
        }
        self.plan_keepalive();
    }

    /// Fails every lane if the device or the queues have broken.
    pub fn check_device(&mut self) {
        if let Some(Err(fault)) = self.queues.as_ref().map(|queues| queues.card.check_device()) {
            for index in self.lanes.iter().map(|(index, _)| index).collect::<Vec<_>>() {
                self.fail(index, fault.clone());
            }
        }
    }

    /// The live lanes whose peer's card may not have all that was sent. Asks it to say.
    pub fn count_undelivered(&mut self) -> usize {
        self.take_connection_events();
        self.reap_sends();
        let is_accessing = |(_, lane): &(usize, &Lane)| lane.has_accesses() && lane.fault.is_none();
        self.lanes.iter().filter(is_accessing).count().max(self.ask_for_receipts(|lane| {
            lane.is_open && lane.sender.as_ref().is_some_and(|it| !it.has_delivered_all_but(0))
        }))
    }

    /// Returns how many peers' cards were asked.
    fn ask_for_receipts(&mut self, is_chosen: impl Fn(&Lane) -> bool) -> usize {
        let Some(queues) = &mut self.queues else { return 0 };
        let (mut asked, mut refused) = (0, Vec::new());
        for (index, lane) in self.lanes.iter_mut().filter(|(_, it)| is_chosen(it)) {
            if let Some(sender) = lane.ready_sender() {
                sender.ask_for_receipt(queues);
                asked += 1;
                refused.extend(sender.fault.clone().map(|fault| (index, fault)));
            }
        }
        refused.into_iter().for_each(|(index, fault)| self.fail(index, fault));
        asked
    }
}
