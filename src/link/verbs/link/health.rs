//! The link's timer, and asking the peers' cards whether they have what was sent.

use std::time::Duration;

use super::ending::RETIREMENT;
use super::{Lane, Link};
use crate::config::alert::alert;
use crate::link::resuming;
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
        self.tend_sessions(now);
        self.has_detours = self.lanes.iter().any(|(_, lane)| lane.detour.is_some());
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

    /// Takes every lane off a card whose device or queues have broken.
    pub fn check_device(&mut self) {
        for place in 0..self.rails.len() {
            let rail = &mut self.rails[place];
            let queues = rail.queues.as_ref().filter(|_| rail.fault.is_none());
            let Some(Err(fault)) = queues.map(|it| it.card.check_device()) else { continue };
            rail.fault = Some(fault.clone());
            rail.unwatch(&self.watchlist);
            let own = self.lanes.iter().filter(|(_, it)| it.rail == place && it.detour.is_none());
            for index in own.map(|(index, _)| index).collect::<Vec<_>>() {
                self.note_break(index, fault.clone());
            }
        }
    }

    /// The live lanes whose peer's host may not have all that was sent. Asks it to say.
    pub fn count_undelivered(&mut self) -> usize {
        self.take_connection_events();
        self.reap_sends();
        let is_waiting = |lane: &mut Lane| {
            let has_output = lane.detour.as_mut().is_some_and(|it| !it.has_delivered_all());
            lane.is_open && !lane.is_paused && (lane.has_accesses() || has_output)
        };
        let waiting = self.lanes.iter_mut().map(|(_, lane)| usize::from(is_waiting(lane)));
        waiting.sum::<usize>().max(self.ask_for_receipts(|lane| {
            lane.is_open && lane.sender.as_ref().is_some_and(|it| !it.has_delivered_all_but(0))
        }))
    }

    /// Says what is lost if the link makes no more progress.
    pub fn alert_losses(&self, doing: &str) {
        let is_cut_off = |lane: &Lane| {
            let is_alive = lane.session.as_ref().is_some_and(|it| !it.has_hung_up());
            let is_owed = lane.frames_not_taken() > 0 || lane.has_accesses();
            lane.is_paused && lane.fault.is_none() && is_alive && is_owed
        };
        if self.lanes.iter().any(|(_, lane)| is_cut_off(lane)) {
            resuming::alert_loss(doing);
        } else if self.owes_writes {
            alert(format_args!(
                "{doing} before writes that a peer's card refused could be repeated"
            ));
        }
    }

    /// Returns how many peers' cards were asked.
    fn ask_for_receipts(&mut self, is_chosen: impl Fn(&Lane) -> bool) -> usize {
        let mut asked = Vec::new();
        for (index, lane) in self.lanes.iter_mut().filter(|(_, it)| is_chosen(it)) {
            let queues = self.rails[lane.rail].queues.as_mut();
            if let Some((sender, queues)) = lane.ready_sender().zip(queues) {
                sender.ask_for_receipt(queues);
                asked.push(index);
            }
        }
        asked.iter().for_each(|&index| self.check_carrier(index));
        asked.len()
    }
}
