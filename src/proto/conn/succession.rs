//! A peer whose lane broke goes on over another, while what it sent before may be unread here.
//! Its new requests wait until the old lane has nothing left, so that none is overtaken.

use super::{ConnId, Lifetime};
use crate::link::api::{Checked, Header, NoRoom};
use crate::link::caps::LinkFlags;
use crate::proto::engine::{Core, Engine};
use crate::proto::wire::kind;

struct Follower {
    conn: ConnId,
    older: Vec<Lifetime>,
    /// Its link is holding a frame.
    is_held: bool,
    /// The lane that its peer has left may not even have been accepted yet.
    awaits_callers: bool,
}

#[derive(Default)]
pub struct Succession {
    followers: Vec<Follower>,
    pub(super) is_due: bool,
}

impl Succession {
    pub fn note_end(&mut self, conn: ConnId, needs_attention: &mut bool) {
        self.followers.retain(|follower| follower.conn != conn);
        self.is_due |= !self.followers.is_empty();
        *needs_attention |= self.is_due;
    }
}

impl Core {
    fn put_behind(&mut self, conn: ConnId, older: ConnId) {
        let own = self.conns.lifetime(conn);
        let followers = &self.cm.succession.followers;
        if followers.iter().any(|it| it.conn == older && it.older.contains(&own)) {
            return;
        }
        let older = self.conns.lifetime(older);
        let follower = self.follower(conn);
        if !follower.older.contains(&older) {
            follower.older.push(older);
        }
    }

    fn follower(&mut self, conn: ConnId) -> &mut Follower {
        self.conns[conn].is_behind = true;
        (self.cm.succession.is_due, self.needs_attention) = (true, true);
        let followers = &mut self.cm.succession.followers;
        let place = followers.iter().position(|it| it.conn == conn).unwrap_or_else(|| {
            let older = Vec::new();
            followers.push(Follower { conn, older, is_held: false, awaits_callers: false });
            followers.len() - 1
        });
        &mut followers[place]
    }

    /// Has the connection's requests wait while a device lands its bytes, and is called again then.
    pub fn review_turn(&mut self, conn: ConnId) {
        self.follower(conn);
    }

    #[cold]
    pub fn on_switch(&mut self, conn: ConnId) {
        self.follower(conn).awaits_callers = true;
        self.put_behind_others(conn);
    }

    /// For a connection that has just opened.
    pub(super) fn find_place(&mut self, conn: ConnId) {
        let waiting = self.cm.succession.followers.iter().filter(|it| it.awaits_callers);
        for follower in waiting.map(|it| it.conn).collect::<Vec<_>>() {
            self.put_behind_others(follower);
        }
        self.put_behind_others(conn);
    }

    /// A new connection goes behind as it opens. One left by a simultaneous connect must be told.
    pub(super) fn announce_switch(&mut self, next: ConnId) {
        if self.conns[next].is_open() {
            self.conns.reply(next, Header { kind: kind::SWITCH, ..Header::default() });
            // The fast path would overtake it. The answer to the ping opens that again.
            self.conns[next].is_tentative = true;
            self.ping(next, 0);
        }
    }

    fn put_behind_others(&mut self, conn: ConnId) {
        let (peer, life) = (self.conns[conn].peer, self.conns[conn].incarnation);
        for other in self.peers[peer].conns.clone() {
            let other_life = self.conns[other].incarnation;
            // The answer to our connect may be unread, with frames and a reset behind it.
            let is_unread =
                other_life.is_none() && self.conns[other].lane().has(LinkFlags::OPENS_LATE);
            if other != conn && (other_life == life || is_unread) {
                self.put_behind(conn, other);
            }
        }
    }

    /// Whether the connection's requests must wait for those of an older one.
    #[inline(always)]
    pub fn must_hold(&self, conn: ConnId) -> bool {
        !self.cm.succession.followers.is_empty() && self.conns[conn].is_behind
    }

    #[inline(always)]
    pub fn check_turn(&mut self, conn: ConnId) -> Checked {
        if self.must_hold(conn) { self.hold_follower(conn) } else { Ok(()) }
    }

    #[cold]
    fn hold_follower(&mut self, conn: ConnId) -> Checked {
        let own = self.cm.succession.followers.iter_mut().filter(|it| it.conn == conn);
        own.for_each(|follower| follower.is_held = true);
        Err(NoRoom)
    }
}

impl Engine {
    pub fn review_succession(&mut self) {
        if !std::mem::take(&mut self.core.cm.succession.is_due) {
            return;
        }
        if self.core.cm.succession.followers.iter().any(|it| it.awaits_callers) {
            self.transport.look_for_callers(&mut self.core);
            self.core.cm.succession.followers.iter_mut().for_each(|it| it.awaits_callers = false);
        }
        let followers = self.core.cm.succession.followers.iter();
        for older in followers.flat_map(|it| it.older.clone()).collect::<Vec<_>>() {
            if let Some(older) = self.core.conns.live(older) {
                self.transport.exhaust(self.core.conns[older].lane(), &mut self.core);
            }
        }
        // An older connection that is alive was made at the same moment, and need not go first.
        let may_go = |core: &Core, follower: &Follower| {
            let older = follower.older.iter().filter_map(|&it| core.conns.live(it));
            older.map(|it| &core.conns[it]).all(|it| !it.has_hung_up && !it.is_behind)
                && !core.rndv.holds_peer(follower.conn)
        };
        while let Some(place) =
            self.core.cm.succession.followers.iter().position(|it| may_go(&self.core, it))
        {
            let Follower { conn, is_held, .. } = self.core.cm.succession.followers.remove(place);
            self.core.conns[conn].is_behind = false;
            if is_held {
                self.transport.resume(self.core.conns[conn].lane(), &mut self.core);
            }
        }
    }
}
