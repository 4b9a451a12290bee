//! An endpoint's connections, by their own ids and by their lanes.

use std::ops::{Index, IndexMut};

use super::Connection;
use crate::link::api::{Header, LaneId};
use crate::proto::tx::queue::Reply;

const ENDED: &str = "no id outlives its connection";

/// It stays the same when the connection changes its lane, and is reused once that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnId(u32);

impl ConnId {
    /// No connection has this id.
    pub const NONE: Self = Self(u32::MAX);
}

/// Names a connection for good.
#[derive(Clone, Copy, PartialEq)]
pub struct Lifetime {
    conn: ConnId,
    life: u32,
}

#[derive(Default)]
pub struct Conns {
    /// Not a `Slab`, whose lookup takes twice the instructions.
    table: Vec<Option<Box<Connection>>>,
    free: Vec<ConnId>,
    by_lane: Vec<ConnId>,
    /// Those that may have something to send.
    scheduled: Vec<ConnId>,
    lives: u32,
}

impl Conns {
    pub(super) fn insert(&mut self, mut connection: Box<Connection>) -> ConnId {
        self.lives = self.lives.wrapping_add(1);
        connection.life = self.lives;
        let conn = self.free.pop().unwrap_or(ConnId(self.table.len() as u32));
        self.table.resize_with(self.table.len().max(conn.0 as usize + 1), || None);
        self.table[conn.0 as usize] = Some(connection);
        conn
    }

    /// Has `lane` carry the connection from now on.
    pub(super) fn set_lane(&mut self, conn: ConnId, lane: LaneId) {
        self.forget_lane(conn);
        if lane.slot() >= self.by_lane.len() {
            self.by_lane.resize(lane.slot() + 1, ConnId::NONE);
        }
        self.by_lane[lane.slot()] = conn;
        self[conn].out.set_lane(lane);
    }

    fn forget_lane(&mut self, conn: ConnId) {
        let slot = self[conn].lane().slot();
        self.by_lane.get_mut(slot).into_iter().for_each(|own| *own = ConnId::NONE);
    }

    pub(super) fn remove(&mut self, conn: ConnId) -> Box<Connection> {
        self.scheduled.retain(|&scheduled| scheduled != conn);
        self.forget_lane(conn);
        self.free.push(conn);
        self.table[conn.0 as usize].take().expect(ENDED)
    }

    /// `ConnId::NONE` for a lane that the engine has not been told of.
    #[inline(always)]
    pub fn on(&self, lane: LaneId) -> ConnId {
        self.by_lane.get(lane.slot()).copied().unwrap_or(ConnId::NONE)
    }

    pub fn len(&self) -> usize {
        self.table.len() - self.free.len()
    }

    #[inline(always)]
    pub fn lifetime(&self, conn: ConnId) -> Lifetime {
        Lifetime { conn, life: self[conn].life }
    }

    /// Its id, while it lasts.
    #[inline(always)]
    pub fn live(&self, Lifetime { conn, life }: Lifetime) -> Option<ConnId> {
        (self.table[conn.0 as usize].as_ref()?.life == life).then_some(conn)
    }

    #[inline(always)]
    pub fn during(&mut self, Lifetime { conn, life }: Lifetime) -> Option<&mut Connection> {
        self.get_mut(conn).filter(|connection| connection.life == life)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, conn: ConnId) -> Option<&mut Connection> {
        self.table.get_mut(conn.0 as usize)?.as_deref_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ConnId, &Connection)> {
        (0..).zip(&self.table).filter_map(|(key, it)| Some((ConnId(key), it.as_deref()?)))
    }

    /// A copy, for a loop that changes the connections.
    pub fn ids(&self) -> Vec<ConnId> {
        self.iter().map(|(conn, _)| conn).collect()
    }

    #[inline(always)]
    pub fn scheduled(&self) -> &[ConnId] {
        &self.scheduled
    }

    /// Has the connection's queues looked at before the present call returns.
    #[inline(always)]
    pub fn schedule(&mut self, conn: ConnId) -> &mut Connection {
        let connection = self.table[conn.0 as usize].as_deref_mut().expect(ENDED);
        if !std::mem::replace(&mut connection.is_scheduled, true) {
            self.scheduled.push(conn);
        }
        connection
    }

    /// The last of `scheduled` takes that place.
    #[inline(always)]
    pub fn unschedule(&mut self, place: usize) {
        let conn = self.scheduled.swap_remove(place);
        self[conn].is_scheduled = false;
    }

    #[inline(never)]
    pub fn reply(&mut self, conn: ConnId, header: Header) {
        self.schedule(conn).tx.owe(Reply::Frame(header));
    }
}

impl Index<ConnId> for Conns {
    type Output = Connection;

    #[inline(always)]
    fn index(&self, conn: ConnId) -> &Connection {
        self.table[conn.0 as usize].as_ref().expect(ENDED)
    }
}

impl IndexMut<ConnId> for Conns {
    #[inline(always)]
    fn index_mut(&mut self, conn: ConnId) -> &mut Connection {
        self.get_mut(conn).expect(ENDED)
    }
}
