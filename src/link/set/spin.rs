//! Waiting a moment for a reply on shm, at no other link's expense.
#![forbid(unsafe_code)]

use super::LinkSet;
use crate::link::api::{Sink, Spun};
use crate::link::caps::LinkFlags;
use crate::link::contract::Link;
use crate::link::list::each_link;
use crate::link::shm::Shm;
use crate::sys::lock::unlikely;

impl LinkSet {
    /// Whether the program is likely to be waiting for a local peer's reply that is about to come.
    #[inline(always)]
    pub fn expects_reply(&self) -> bool {
        self.links.shm.as_ref().is_some_and(Shm::expects_reply)
    }

    /// After `expects_reply`: waits a moment for it, unless that would keep another link waiting.
    #[inline(always)]
    pub fn spin_for_reply(&mut self, sink: &mut impl Sink) -> Spun {
        each_link!(self.as_ref(), link => if is_remote_and_warm(link) {
            unlikely();
            return Spun::Nothing;
        });
        let is_asleep = self.is_asleep();
        let shm = self.links.shm.as_mut().filter(|_| !is_asleep);
        let spun = shm.map_or(Spun::Nothing, |it| it.spin_for_reply(sink));
        if spun != Spun::Nothing {
            self.pace.note_work();
        }
        spun
    }
}

#[inline(always)]
fn is_remote_and_warm<L: Link>(link: &L) -> bool {
    !L::CAPS.flags.contains(LinkFlags::SAME_HOST) && link.is_warm()
}
