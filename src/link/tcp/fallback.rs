//! Reaching a peer by its second address. See `link::fallback`.
#![forbid(unsafe_code)]

use std::net::{Ipv4Addr, SocketAddr};

use super::{Tcp, listen};
use crate::config::alert::alert_once;
use crate::error::Error;
use crate::link::api::{Ending, LaneError};
use crate::link::fallback::{self, Reach};
use crate::sys::interfaces::source_for;

/// Repeats of the first packet to an address that may be out of reach: about seven seconds.
const TRIAL_RETRIES: i32 = 2;

/// Where to call for the endpoint `to`, and how many times to repeat the first packet if not as usual.
pub fn route(to: SocketAddr) -> (SocketAddr, Option<i32>) {
    let Some((spare, reach)) = fallback::of(to) else { return (to, None) };
    let spare = SocketAddr::from((spare, to.port()));
    match reach {
        Reach::Works => (to, None),
        Reach::Fails => (spare, None),
        Reach::Untried if is_pointless(to, spare) => (spare, None),
        Reach::Untried => (to, Some(TRIAL_RETRIES)),
    }
}

/// Whether the first address has no route of its own from here, or means another host here.
fn is_pointless(first: SocketAddr, spare: SocketAddr) -> bool {
    let Ok(usual) = source_for(spare) else { return false };
    let is_twin = |source| source == first.ip() && usual != spare.ip();
    source_for(first).ok().is_none_or(|source| source == usual || is_twin(source))
}

pub fn note_success(called: SocketAddr) {
    fallback::settle(called.ip(), Reach::Works);
}

/// The engine calls again, and `route` then gives the other address.
pub fn note_failure(called: SocketAddr, fault: &LaneError) {
    let is_cut_off = fault.ending == Ending::Unreached
        && ![Error::CONNREFUSED, Error::AGAIN].contains(&fault.error);
    if is_cut_off && fallback::settle(called.ip(), Reach::Fails) {
        alert_once(
            "the fastest interface does not reach every peer, so some use the default route's; \
             FI_TCP_IFACE chooses another",
        );
    }
}

impl Tcp {
    /// Listens there too, at the same port. Where that fails, the endpoint has no fallback.
    pub fn listen_at_fallback(&mut self, spare: Option<Ipv4Addr>) {
        fallback::remove(self.bound);
        let Some(spare) = spare else { return };
        if let Ok(listener) = listen(&mut (spare, self.bound.port()).into())
            && self.listen_on(listener).is_ok()
        {
            fallback::add(self.bound, spare);
        }
    }
}
