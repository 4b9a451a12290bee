//! Messages that outlive their channel. Credit bounds each channel's, and this bounds their sum.
//!
//! Past the bound the oldest are dropped. Refusing new peers instead would let messages that nobody
//! is ever going to receive shut a server for good.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::Instant;

use super::inbox::{ArrivalId, Contents};
use super::peers::PeerId;
use super::port::Problem;
use super::state::Core;
use crate::config::log::log;
use crate::link::transport::ChannelId;

/// An arrival and its entries in the lists, rounded up.
const RECORD_SIZE: usize = 256;

impl Core {
    /// Nothing for one that a peek has claimed, which is the program's.
    fn cost_as_orphan(&self, key: ArrivalId) -> usize {
        let arrival = self.arrival(key);
        match (&arrival.contents, arrival.channel, self.is_claimed(key)) {
            (Contents::Whole, None, false) => RECORD_SIZE + arrival.payload.next_power_of_two(),
            _ => 0,
        }
    }

    /// Keeps the whole messages of a channel that has closed, and gives up the others.
    pub fn orphan_arrivals(&mut self, channel: ChannelId, sender: PeerId, problem: &Problem) {
        let own = self.arrivals().filter(|(_, arrival)| arrival.channel == Some(channel));
        for key in own.map(|(key, _)| key).collect::<Vec<_>>() {
            let arrival = self.arrival_mut(key);
            arrival.channel = None;
            if !matches!(arrival.contents, Contents::Whole) {
                self.lose_arrival(key, problem);
            }
        }
        let cost = self.arrivals().map(|(key, _)| self.cost_as_orphan(key)).sum();
        self.peers[sender].left_at = Some(Instant::now());
        if cost > self.settings.orphan_limit {
            self.drop_oldest_orphans(cost);
        }
    }

    /// A sender's messages go together, so that no receive takes a later one in place of the next.
    #[cold]
    fn drop_oldest_orphans(&mut self, mut cost: usize) {
        let mut by_sender = BTreeMap::<_, Vec<ArrivalId>>::new();
        for (key, arrival) in self.arrivals().filter(|&(key, _)| self.cost_as_orphan(key) > 0) {
            let sender = arrival.envelope.peer;
            by_sender.entry((self.peers[sender].left_at, sender)).or_default().push(key);
        }
        // The margin spares the next departures this search.
        while cost > self.settings.orphan_limit / 4 * 3
            && let Some(((_, sender), keys)) = by_sender.pop_first()
        {
            for &key in &keys {
                cost -= self.cost_as_orphan(key);
                self.remove_arrival(key);
            }
            let peer = &mut self.peers[sender];
            // A receive that names it must fail, not wait for what is gone.
            peer.is_lost |= peer.channels.is_empty();
            log!(
                Warn,
                self.domain.provider(),
                EpData,
                "{}: dropped {} unreceived messages that it left behind (FI_ORPHAN_LIMIT)",
                peer.address,
                keys.len()
            );
        }
    }
}
