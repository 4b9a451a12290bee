//! What outlasts a lane's carriers: its key, the routes to its peer, and when to call or give up.
#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;

use crate::address::Address;
use crate::error::Error;
use crate::link::api::{Identity, LaneError, Shard};
use crate::link::resuming::{self, BRIEF_PATIENCE, Name};
use crate::sys::clock::SECOND;

/// In the list that follows a hello.
const ADDRESS_SIZE: usize = size_of::<libc::sockaddr_in6>();
const MOST_CARDS: usize = 8;
/// For which the cards have a start on tcp.
const HEAD_START: u64 = SECOND / 4;
/// After a refusal, for which the other routes may still show that it did not come from the peer.
const GRACE: u64 = SECOND;
/// For which the peer is given to take up the carrier that we have chosen.
const ANSWER_TIME: u64 = SECOND;
const LONGEST_RETURN_PAUSE: u64 = 4 * SECOND;
/// Resumptions in a row that delivered nothing: before the route is avoided, and the lane given up.
const SHUN_AFTER: u32 = 3;
const MOST_FRUITLESS: u32 = 64;
/// Choices in a row that the peer has not taken up. The lane keeps the carrier of each.
const MOST_UNANSWERED: u32 = 32;
const FIRST_SHUNNING: u64 = 8 * SECOND;
const LONGEST_STRIPE_PAUSE: u64 = 32 * SECOND;
/// While a lane is broken, it is looked at this often.
const LOOK: u64 = SECOND / 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From this rail of ours.
    Card(usize, SocketAddr),
    Tcp(SocketAddr),
}

pub struct Route {
    pub way: Way,
    due: u64,
    failures: u32,
    /// It has refused us while the peer lived, so its refusals prove nothing.
    is_doubted: bool,
    shunnings: u32,
    shunned_until: u64,
}

/// Its times count only while we make progress, so that our own absence is never held against the peer.
struct Outage {
    fault: LaneError,
    waited: u64,
    looked_at: u64,
    hung_up_at: Option<u64>,
    refused_at: Option<u64>,
}

pub struct Session {
    pub name: Name,
    pub key: Arc<[u8]>,
    /// The peer's.
    incarnation: u64,
    pub shard: Shard,
    /// The side that made the lane. It chooses each carrier.
    pub leads: bool,
    /// How many it has chosen.
    pub epoch: u32,
    /// When it chose the latest, until the peer has answered.
    pub chosen_at: Option<u64>,
    unanswered: u32,
    /// Best first. Both sides have the same.
    pub routes: Vec<Route>,
    pub route: usize,
    outage: Option<Outage>,
    fruitless: u32,
    /// The frames that the peer had at the last resumption.
    delivered: u64,
    /// When a stripe may be called for again, and how often that has been done lately.
    stripe_due: u64,
    stripe_calls: u32,
    /// Ours has broken, and the leader, which otherwise calls for it, may not know.
    pub has_lost_stripe: bool,
}

/// What an endpoint that can resume says after its hello.
pub fn offer(cards: impl Iterator<Item = SocketAddr>, has_tcp: bool) -> Vec<u8> {
    let mut list = vec![has_tcp.into()];
    for card in cards {
        let end = list.len() + ADDRESS_SIZE;
        list.extend_from_slice(&Address::Ip(card).to_bytes());
        list.resize(end, 0);
    }
    list
}

/// Each card of either side is on some route. `tcp` is the peer's address, if we have tcp.
pub fn ways(own: &[SocketAddr], offer: &[u8], tcp: Option<SocketAddr>) -> Option<Vec<Way>> {
    let (&has_tcp, theirs) = offer.split_first()?;
    let theirs: Vec<_> = theirs.chunks_exact(ADDRESS_SIZE).take(MOST_CARDS).collect();
    let by_card = |place: usize| {
        let rail = place.min(own.len() - 1);
        let to = Address::from_bytes(theirs.get(place).or(theirs.last())?).ok()?;
        Some(Way::Card(rail, to.in_scope_of(own[rail]).ip()?))
    };
    let by_tcp = tcp.filter(|_| has_tcp != 0).map(|to| Some(Way::Tcp(to)));
    (0..own.len().max(theirs.len())).map(by_card).chain(by_tcp).collect()
}

impl Session {
    pub fn new(key: Arc<[u8]>, peer: &Identity, leads: bool, ways: Vec<Way>) -> Self {
        let (due, failures, is_doubted, shunnings, shunned_until) = Default::default();
        let route = |way| Route { way, due, failures, is_doubted, shunnings, shunned_until };
        Self {
            name: resuming::name_of(&key),
            key,
            incarnation: peer.incarnation,
            shard: peer.shard(),
            leads,
            epoch: 0,
            chosen_at: None,
            unanswered: 0,
            routes: ways.into_iter().map(route).collect(),
            route: 0,
            outage: None,
            fruitless: 0,
            delivered: 0,
            stripe_due: 0,
            stripe_calls: 0,
            has_lost_stripe: false,
        }
    }

    /// An endpoint's connection to itself has two lanes of one name.
    pub fn is_called_by(&self, name: &Name, caller_leads: bool) -> bool {
        self.name == *name && self.leads != caller_leads
    }

    /// We know the key too, so a joiner's proof may be our own, relayed from another joiner.
    pub fn check_joiner(&self, proven: &Identity) -> Result<(), LaneError> {
        let cause = "it is not the peer of the connection that it would join";
        let is_peer = proven.incarnation == self.incarnation;
        if is_peer { Ok(()) } else { Err(LaneError::new(Error::KEYREJECTED, cause)) }
    }

    pub fn is_broken(&self) -> bool {
        self.outage.is_some()
    }

    pub fn has_hung_up(&self) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.hung_up_at.is_some())
    }

    /// Whether it has anything to call for.
    pub fn is_restless(&self) -> bool {
        self.is_broken() || (self.leads && self.route > 0)
    }

    fn outage(&mut self, fault: LaneError, now: u64) -> &mut Outage {
        let (waited, hung_up_at, refused_at) = Default::default();
        self.outage.get_or_insert(Outage { fault, waited, looked_at: now, hung_up_at, refused_at })
    }

    /// Its carrier has stopped.
    pub fn note_break(&mut self, fault: LaneError, now: u64) {
        if self.chosen_at.take().is_none() && self.is_broken() {
            return;
        }
        self.outage(fault, now);
        // A network that takes every call and then delivers nothing is losing its large packets.
        if self.fruitless >= SHUN_AFTER {
            let route = &mut self.routes[self.route];
            route.shunned_until = now + (FIRST_SHUNNING << route.shunnings.min(8));
            route.shunnings += 1;
        }
        for route in &mut self.routes {
            let delay = match route.way {
                _ if route.shunned_until > now => ANSWER_TIME,
                Way::Tcp(_) => HEAD_START,
                Way::Card(..) => 0,
            };
            (route.due, route.failures) = (now + delay, 0);
        }
    }

    /// Follows `note_break`, if the peer's host has ended the carrier.
    pub fn note_hang_up(&mut self) {
        self.outage.iter_mut().for_each(|it| _ = it.hung_up_at.get_or_insert(it.waited));
    }

    /// The peer has shown that it lives.
    pub fn note_life(&mut self) {
        self.outage.iter_mut().for_each(|outage| outage.refused_at = None);
        self.note_listener();
    }

    /// Something has taken our call, and may be computing. It may also be the peer's successor.
    pub fn note_listener(&mut self) {
        if let Some(outage) = self.outage.as_mut().filter(|it| it.refused_at.is_none()) {
            (outage.waited, outage.hung_up_at) = (0, None);
        }
    }

    pub fn note_failed_call(&mut self, route: usize, is_refusal: bool, now: u64) {
        let failed = &mut self.routes[route];
        failed.failures = failed.failures.saturating_add(1);
        let Some(outage) = &mut self.outage else {
            failed.due = now + LONGEST_RETURN_PAUSE.min(LOOK << failed.failures.min(8));
            return failed.is_doubted |= is_refusal;
        };
        failed.due = now + resuming::pause_after(failed.failures);
        if is_refusal && !failed.is_doubted {
            outage.refused_at.get_or_insert(outage.waited);
        }
    }

    /// Whether the leader takes another carrier now. Several calls may get through at once.
    pub fn may_choose(&self, now: u64) -> bool {
        self.chosen_at.is_none_or(|at| now >= at + ANSWER_TIME)
    }

    pub fn note_choice(&mut self, now: u64) -> Result<(), LaneError> {
        if self.unanswered == MOST_UNANSWERED {
            let cause = "it takes each new connection, and never resumes on one";
            return Err(LaneError::new(Error::TIMEDOUT, cause));
        }
        self.unanswered += 1;
        (self.epoch, self.chosen_at) = (self.epoch.wrapping_add(1), Some(now));
        self.outage(LaneError::hang_up(false), now);
        self.routes.iter_mut().for_each(|route| route.due = now + ANSWER_TIME);
        Ok(())
    }

    /// The peer has `delivered` frames and lacks `lacking`. False if resuming is getting nowhere.
    pub fn note_resumption(&mut self, delivered: u64, lacking: usize, now: u64) -> bool {
        let is_fruitless = lacking > 0 && delivered == self.delivered;
        (self.fruitless, self.delivered) =
            (if is_fruitless { self.fruitless + 1 } else { 0 }, delivered);
        (self.outage, self.chosen_at, self.routes[self.route].is_doubted) = (None, None, false);
        self.unanswered = 0;
        for route in &mut self.routes {
            (route.due, route.failures) = (route.shunned_until.max(now + LOOK), 0);
        }
        self.fruitless < MOST_FRUITLESS
    }

    /// When a route that has no call under way is to be called.
    pub fn due(&self, route: usize) -> Option<u64> {
        let Route { due, failures, .. } = self.routes[route];
        match &self.outage {
            // Each has its say once more, and then the refusal stands.
            Some(Outage { refused_at: Some(_), .. }) => (failures == 0).then_some(0),
            Some(_) => Some(due),
            None => (self.leads && route < self.route).then_some(due),
        }
    }

    /// The way for a stripe, if we are to call for one now. It takes a second card at each end.
    pub fn call_for_stripe(&mut self, now: u64) -> Option<Way> {
        let [first, second] = self.routes.first_chunk()?.each_ref().map(|route| route.way);
        let is_apart =
            matches!((first, second), (Way::Card(_, one), Way::Card(1, other)) if one != other);
        let is_ours_to_call = self.leads || self.has_lost_stripe;
        let waited = now.checked_sub(self.stripe_due).filter(|_| is_ours_to_call && is_apart)?;
        self.stripe_calls = if waited > LONGEST_STRIPE_PAUSE { 0 } else { self.stripe_calls + 1 };
        self.stripe_due = now + LONGEST_STRIPE_PAUSE.min(LOOK << self.stripe_calls.min(16));
        Some(second)
    }

    /// Gives the lane up, or says how soon to look again.
    pub fn judge(
        &mut self,
        is_calling: bool,
        patience: u64,
        now: u64,
    ) -> Result<Option<u64>, LaneError> {
        let Some(outage) = &mut self.outage else { return Ok(None) };
        outage.waited +=
            now.saturating_sub(std::mem::replace(&mut outage.looked_at, now)).min(2 * LOOK);
        let is_past = |since: Option<u64>, time| since.is_some_and(|it| outage.waited - it >= time);
        if is_past(outage.refused_at, if is_calling { GRACE } else { 0 })
            || is_past(outage.hung_up_at, BRIEF_PATIENCE)
        {
            return Err(LaneError::hang_up(false));
        }
        if outage.waited >= patience { Err(outage.fault.clone()) } else { Ok(Some(LOOK)) }
    }
}
