//! Connections that the engine comes back to later: those with no lane yet, and needless ones.

use std::time::Duration;

use super::{ConnId, Conns};
use crate::link::api::Alarm;
use crate::proto::engine::{Core, Engine};
use crate::sys::clock;

#[derive(Default)]
pub struct Retries {
    planned: Vec<(u64, ConnId)>,
    /// Something may be due, or the alarm needs setting.
    pub(super) is_due: bool,
}

impl Retries {
    pub fn cancel(&mut self, conn: ConnId) {
        self.planned.retain(|&(_, planned)| planned != conn);
    }

    /// Brings forward the ends of needless connections, if there are more than `most` of them.
    pub fn hasten_leaving(&mut self, most: usize, conns: &Conns) {
        let is_leaving = |conn: ConnId| conns[conn].has_lane();
        if self.planned.iter().filter(|it| is_leaving(it.1)).count() > most {
            let now = clock::now();
            self.planned.iter_mut().filter(|it| is_leaving(it.1)).for_each(|(due, _)| *due = now);
        }
    }
}

impl Core {
    pub fn on_retry_alarm(&mut self) {
        (self.cm.retries.is_due, self.needs_attention) = (true, true);
    }

    pub(super) fn plan_retry(&mut self, conn: ConnId, delay: Duration) {
        self.cm.retries.cancel(conn);
        self.cm.retries.planned.push((clock::now() + delay.as_nanos() as u64, conn));
        self.on_retry_alarm();
    }
}

impl Engine {
    pub(super) fn run_retries(&mut self) {
        if !self.core.cm.retries.is_due {
            return;
        }
        let now = clock::now();
        // One at a time, because each may end other connections, whose ids are then reused.
        while let Some(place) = self.core.cm.retries.planned.iter().position(|&(due, _)| due < now)
        {
            match self.core.cm.retries.planned.swap_remove(place).1 {
                conn if self.core.conns[conn].has_lane() => self.go_on_leaving(conn),
                conn => self.reconnect(conn),
            }
        }
        self.core.cm.retries.is_due = false;
        if let Some(due) = self.core.cm.retries.planned.iter().map(|&(due, _)| due).min() {
            self.transport.set_alarm(Alarm::Retry, Duration::from_nanos(due.saturating_sub(now)));
        }
    }
}
