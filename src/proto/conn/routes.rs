//! Where the addresses in recent use lead, so that the fast path finds that in one step.

use super::ConnId;
use super::peers::PeerId;

const PLACES: usize = 64;

#[derive(Clone, Copy)]
pub struct Route {
    /// The first shard, whichever the connection leads to.
    pub peer: PeerId,
    /// `ConnId::NONE` until the peer has one.
    pub conn: ConnId,
    pub context: u16,
}

/// Each address has one place, which it shares with others.
pub struct RecentRoutes([(u64, Route); PLACES]);

impl Default for RecentRoutes {
    fn default() -> Self {
        let unused = Route { peer: 0, conn: ConnId::NONE, context: 0 };
        // An empty place holds an address that belongs in another.
        Self(std::array::from_fn(|place| (place as u64 + 1, unused)))
    }
}

impl RecentRoutes {
    #[inline(always)]
    pub fn get(&self, fi_addr: u64) -> Option<Route> {
        let (own, route) = &self.0[fi_addr as usize % PLACES];
        (*own == fi_addr).then_some(*route)
    }

    #[inline(always)]
    pub fn insert(&mut self, fi_addr: u64, route: Route) {
        self.0[fi_addr as usize % PLACES] = (fi_addr, route);
    }

    pub fn clear(&mut self) {
        for (place, (own, _)) in self.0.iter_mut().enumerate() {
            *own = place as u64 + 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_address_of_a_place_is_found() {
        let mut routes = RecentRoutes::default();
        assert!((0..200).chain([u64::MAX]).all(|fi_addr| routes.get(fi_addr).is_none()));
        let shares_its_place = 5 + PLACES as u64;
        for (fi_addr, peer) in [(5, 1), (shares_its_place, 2)] {
            routes.insert(fi_addr, Route { peer, conn: ConnId::NONE, context: 0 });
        }
        let peer_at = |fi_addr| routes.get(fi_addr).map(|route| route.peer);
        assert_eq!((peer_at(5), peer_at(shares_its_place)), (None, Some(2)));
    }
}
