//! Choosing the link to a peer, and going on over tcp where verbs fails.
#![forbid(unsafe_code)]

use super::LinkSet;
use crate::address::Address;
use crate::error::Error;
use crate::link::api::{LaneError, Shard, Sink};
use crate::link::caps::{LinkFlags, LinkKind};
use crate::link::contract::{Connected, Link};
use crate::link::list::on_link;

impl LinkSet {
    /// The peer may yet refuse the lane, until `Sink::opened`.
    pub fn connect(&mut self, to: &Address, shard: Shard) -> Connected {
        let mut refusal = LaneError::new(Error::HOSTUNREACH, "no link reaches such an address");
        for kind in LinkKind::ALL {
            let is_local = kind.caps().flags.contains(LinkFlags::SAME_HOST);
            match self.connect_by(kind, to, shard) {
                // The peer may be on another host, unless it is here and busy.
                Some(Err(fault)) if is_local && fault.error != Error::AGAIN => refusal = fault,
                Some(outcome) => return outcome,
                None => {}
            }
        }
        Err(refusal)
    }

    fn connect_by(&mut self, kind: LinkKind, to: &Address, shard: Shard) -> Option<Connected> {
        let host = |address: &Address| address.ip().map(|it| it.ip());
        match (kind, &self.links.tcp) {
            // Over tcp, a wildcard calls another of its host's addresses from that very address.
            (LinkKind::Shm, Some(tcp)) if tcp.is_wildcard() && host(to) != host(self.address()) => {
                None
            }
            // The peer goes by its tcp address, and is asked there for its device.
            (LinkKind::Verbs, Some(tcp)) => {
                let (verbs, to) = self.links.verbs.as_mut().zip(to.ip())?;
                Some(tcp.enquire(to).and_then(|socket| verbs.attempt(to, Some((socket, shard)))))
            }
            _ => on_link!(self.as_mut(kind as u32), link => link.connect(to, shard), None),
        }
    }

    /// Has tcp take over the lanes that verbs could not open, and verbs the sockets that are for it.
    #[inline(never)]
    pub(super) fn fall_back(&mut self, sink: &mut impl Sink) {
        let (Some(verbs), Some(tcp)) = (&mut self.links.verbs, &mut self.links.tcp) else { return };
        tcp.referred.drain(..).for_each(|socket| verbs.take_socket(socket));
        for (lane, (to, shard)) in verbs.fallbacks.drain(..) {
            match tcp.attempt(to, shard) {
                Ok(other) => sink.moved(lane, other),
                Err(fault) => sink.closed(lane, fault),
            }
        }
    }
}
