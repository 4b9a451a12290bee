//! Resuming broken lanes as their endpoint closes, since completed sends may be waiting on them.
#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use super::Tcp;
use crate::link::resuming::{self, Closing};

const PAUSE: Duration = Duration::from_micros(200);

impl Tcp {
    pub(super) fn finish_resuming(&mut self, deadline: Instant) {
        let resumable = self.lanes.iter().filter(|(_, lane)| lane.can_resume());
        for index in resumable.map(|(index, _)| index).collect::<Vec<_>>() {
            self.serve_outbound_rails(index);
            self.note_hang_up(index);
        }
        let mut sink = Closing { drops_streams: true, has_lost: false };
        while !self.broken.is_empty() && Instant::now() < deadline {
            self.tend_outages(&mut sink);
            // The peer may be doing the same, and waiting for us.
            self.accept(&mut sink);
            for index in self.callers.clone() {
                self.serve(index, false, &mut sink);
            }
            for key in self.joiners.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                self.serve_joiner(key, &mut sink);
            }
            for index in self.broken.clone() {
                let outage = self.session(index).and_then(|it| it.outage.as_ref());
                // Its peer has closed.
                if outage.is_some_and(|it| it.refused_at.is_some()) {
                    self.end_outage(index);
                }
            }
            std::thread::sleep(PAUSE);
        }
        if sink.has_lost || !self.broken.is_empty() {
            resuming::alert_loss("closed");
        }
        self.broken.clone().into_iter().for_each(|index| _ = self.end_outage(index));
        self.dismiss_joiners(|_| true);
    }
}
