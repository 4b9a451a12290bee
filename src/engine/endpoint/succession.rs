//! A peer whose channel broke calls again, while what it sent before may still be unread here.
//! Its new requests wait until the old channel has nothing left, so that none is overtaken.
#![forbid(unsafe_code)]

use super::connection::Lifetime;
use super::state::{Core, Engine};
use crate::link::transport::{ChannelId, Checked, NoRoom, Transport};

struct Follower {
    channel: ChannelId,
    older: Vec<Lifetime>,
    /// Its link is holding a frame.
    is_held: bool,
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
    pub fn put_behind(&mut self, channel: ChannelId, older: ChannelId) {
        let own = self.connections.lifetime(channel);
        if self.succession.followers.iter().any(|it| it.channel == older && it.older.contains(&own))
        {
            return;
        }
        let (older, followers) = (self.connections.lifetime(older), &mut self.succession.followers);
        match followers.iter_mut().find(|follower| follower.channel == channel) {
            Some(follower) => follower.older.push(older),
            None => followers.push(Follower { channel, older: vec![older], is_held: false }),
        }
        self.connections[channel].is_behind = true;
        (self.succession.is_due, self.needs_attention) = (true, true);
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
