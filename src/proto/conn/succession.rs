//! A peer whose channel broke goes on over another, while what it sent before may be unread here.
//! Its new requests wait until the old channel has nothing left, so that none is overtaken.
#![forbid(unsafe_code)]

use super::Lifetime;
use crate::link::api::{ChannelId, Checked, Header, NoRoom, Transport};
use crate::link::caps::LinkFlags;
use crate::proto::engine::{Core, Engine};
use crate::proto::wire::kind;

struct Follower {
    channel: ChannelId,
    older: Vec<Lifetime>,
    /// Its link is holding a frame.
    is_held: bool,
    /// The channel that its peer has left may not even have been accepted yet.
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

    pub fn note_end(&mut self, channel: ChannelId, needs_attention: &mut bool) {
        self.followers.retain(|follower| follower.channel != channel);
        self.is_due |= !self.followers.is_empty();
        *needs_attention |= self.is_due;
    }
}

impl Core {
    fn put_behind(&mut self, channel: ChannelId, older: ChannelId) {
        let own = self.connections.lifetime(channel);
        if self.succession.followers.iter().any(|it| it.channel == older && it.older.contains(&own))
        {
            return;
        }
        let older = self.connections.lifetime(older);
        let follower = self.follower(channel);
        if !follower.older.contains(&older) {
            follower.older.push(older);
        }
    }

    fn follower(&mut self, channel: ChannelId) -> &mut Follower {
        self.connections[channel].is_behind = true;
        (self.succession.is_due, self.needs_attention) = (true, true);
        let followers = &mut self.succession.followers;
        let place = followers.iter().position(|it| it.channel == channel).unwrap_or_else(|| {
            followers.push(Follower {
                channel,
                older: Vec::new(),
                is_held: false,
                awaits_callers: false,
            });
            followers.len() - 1
        });
        &mut followers[place]
    }

    #[cold]
    pub fn on_switch(&mut self, channel: ChannelId) {
        self.follower(channel).awaits_callers = true;
        self.put_behind_others(channel);
    }

    /// For a channel that has just opened.
    pub fn find_place(&mut self, channel: ChannelId) {
        let waiting = self.succession.followers.iter().filter(|it| it.awaits_callers);
        for follower in waiting.map(|it| it.channel).collect::<Vec<_>>() {
            self.put_behind_others(follower);
        }
        self.put_behind_others(channel);
    }

    /// A new channel goes behind as it opens. One that is left from a crossing must be told to.
    pub fn announce_switch(&mut self, next: ChannelId) {
        if self.connections[next].incarnation.is_some() {
            self.connections.reply(next, Header { kind: kind::SWITCH, ..Header::default() });
            // The fast path would overtake it. The answer to the ping opens that again.
            self.connections[next].is_tentative = true;
            self.ping(next, 0);
        }
    }

    fn put_behind_others(&mut self, channel: ChannelId) {
        let (peer, life) = (self.connections[channel].peer, self.connections[channel].incarnation);
        for other in self.peers[peer].channels.clone() {
            let other_life = self.connections[other].incarnation;
            // The answer to our dial may be unread, with frames and a reset behind it.
            let is_unread = other_life.is_none() && other.has(LinkFlags::OPENS_LATE);
            if other != channel && (other_life == life || is_unread) {
                self.put_behind(channel, other);
            }
        }
    }

    #[inline(always)]
    pub fn check_turn(&mut self, channel: ChannelId) -> Checked {
        if !self.succession.is_empty() && self.connections[channel].is_behind {
            self.hold_follower(channel)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn hold_follower(&mut self, channel: ChannelId) -> Checked {
        let own = self.succession.followers.iter_mut().filter(|it| it.channel == channel);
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
            if let Some(older) = self.core.connections.channel_of(older) {
                self.transport.exhaust(older, &mut self.core);
            }
        }
        // An older channel that is alive was dialled at the same moment, and has no claim to go first.
        let may_go = |core: &Core, follower: &Follower| {
            let older = follower.older.iter().filter_map(|&it| core.connections.channel_of(it));
            older.map(|it| &core.connections[it]).all(|it| !it.has_hung_up && !it.is_behind)
        };
        while let Some(place) =
            self.core.succession.followers.iter().position(|it| may_go(&self.core, it))
        {
            let Follower { channel, is_held, .. } = self.core.succession.followers.remove(place);
            self.core.connections[channel].is_behind = false;
            if is_held {
                self.transport.resume(channel, &mut self.core);
            }
        }
    }
}
