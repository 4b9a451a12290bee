//! A peer whose lane broke goes on over another, while what it sent before may be unread here.
//! Its new requests wait until the old lane has nothing left, so that none is overtaken.
#![forbid(unsafe_code)]

use super::Lifetime;
use crate::link::api::{Checked, Header, LaneId, NoRoom, Transport};
use crate::link::caps::LinkFlags;
use crate::proto::engine::{Core, Engine};
use crate::proto::wire::kind;

struct Follower {
    lane: LaneId,
    older: Vec<Lifetime>,
    /// Its link is holding a frame.
    is_held: bool,
    /// The lane that its peer has left may not even have been accepted yet.
    awaits_callers: bool,
}

#[derive(Default)]
pub struct Succession {
    followers: Vec<Follower>,
    pub is_due: bool,
}

impl Succession {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.followers.is_empty()
    }

    pub fn note_end(&mut self, lane: LaneId, needs_attention: &mut bool) {
        self.followers.retain(|follower| follower.lane != lane);
        self.is_due |= !self.followers.is_empty();
        *needs_attention |= self.is_due;
    }
}

impl Core {
    fn put_behind(&mut self, lane: LaneId, older: LaneId) {
        let own = self.connections.lifetime(lane);
        if self.succession.followers.iter().any(|it| it.lane == older && it.older.contains(&own)) {
            return;
        }
        let older = self.connections.lifetime(older);
        let follower = self.follower(lane);
        if !follower.older.contains(&older) {
            follower.older.push(older);
        }
    }

    fn follower(&mut self, lane: LaneId) -> &mut Follower {
        self.connections[lane].is_behind = true;
        (self.succession.is_due, self.needs_attention) = (true, true);
        let followers = &mut self.succession.followers;
        let place = followers.iter().position(|it| it.lane == lane).unwrap_or_else(|| {
            followers.push(Follower {
                lane,
                older: Vec::new(),
                is_held: false,
                awaits_callers: false,
            });
            followers.len() - 1
        });
        &mut followers[place]
    }

    #[cold]
    pub fn on_switch(&mut self, lane: LaneId) {
        self.follower(lane).awaits_callers = true;
        self.put_behind_others(lane);
    }

    /// For a lane that has just opened.
    pub fn find_place(&mut self, lane: LaneId) {
        let waiting = self.succession.followers.iter().filter(|it| it.awaits_callers);
        for follower in waiting.map(|it| it.lane).collect::<Vec<_>>() {
            self.put_behind_others(follower);
        }
        self.put_behind_others(lane);
    }

    /// A new lane goes behind as it opens. One that is left from a simultaneous connect must be told to.
    pub fn announce_switch(&mut self, next: LaneId) {
        if self.connections[next].incarnation.is_some() {
            self.connections.reply(next, Header { kind: kind::SWITCH, ..Header::default() });
            // The fast path would overtake it. The answer to the ping opens that again.
            self.connections[next].is_tentative = true;
            self.ping(next, 0);
        }
    }

    fn put_behind_others(&mut self, lane: LaneId) {
        let (peer, life) = (self.connections[lane].peer, self.connections[lane].incarnation);
        for other in self.peers[peer].lanes.clone() {
            let other_life = self.connections[other].incarnation;
            // The answer to our connect may be unread, with frames and a reset behind it.
            let is_unread = other_life.is_none() && other.has(LinkFlags::OPENS_LATE);
            if other != lane && (other_life == life || is_unread) {
                self.put_behind(lane, other);
            }
        }
    }

    #[inline(always)]
    pub fn check_turn(&mut self, lane: LaneId) -> Checked {
        if !self.succession.is_empty() && self.connections[lane].is_behind {
            self.hold_follower(lane)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn hold_follower(&mut self, lane: LaneId) -> Checked {
        let own = self.succession.followers.iter_mut().filter(|it| it.lane == lane);
        own.for_each(|follower| follower.is_held = true);
        Err(NoRoom)
    }
}

impl<T: Transport> Engine<T> {
    pub fn review_succession(&mut self) {
        if !std::mem::take(&mut self.core.succession.is_due) {
            return;
        }
        if self.core.succession.followers.iter().any(|it| it.awaits_callers) {
            self.transport.look_for_callers(&mut self.core);
            self.core.succession.followers.iter_mut().for_each(|it| it.awaits_callers = false);
        }
        let followers = self.core.succession.followers.iter();
        for older in followers.flat_map(|it| it.older.clone()).collect::<Vec<_>>() {
            if let Some(older) = self.core.connections.lane_of(older) {
                self.transport.exhaust(older, &mut self.core);
            }
        }
        // An older lane that is alive was made at the same moment, and has no claim to go first.
        let may_go = |core: &Core, follower: &Follower| {
            let older = follower.older.iter().filter_map(|&it| core.connections.lane_of(it));
            older.map(|it| &core.connections[it]).all(|it| !it.has_hung_up && !it.is_behind)
        };
        while let Some(place) =
            self.core.succession.followers.iter().position(|it| may_go(&self.core, it))
        {
            let Follower { lane, is_held, .. } = self.core.succession.followers.remove(place);
            self.core.connections[lane].is_behind = false;
            if is_held {
                self.transport.resume(lane, &mut self.core);
            }
        }
    }
}
