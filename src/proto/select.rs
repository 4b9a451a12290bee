//! Choosing the protocol of an operation, from its size, its memory and what its link states.
//!
//! This is the choice when nothing is in the way. Credit may turn an eager message into a
//! rendezvous, and whatever the kernel, the driver or the card refuses is streamed instead.
#![forbid(unsafe_code)]

use super::wire::SMALL;
use crate::link::caps::{LinkCaps, LinkFlags, LinkKind};
use crate::object::buffer::Buffers;
use crate::stats::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Host,
    Device,
    /// The settings do not let it cross the host.
    PeerToPeer,
}

impl Memory {
    #[inline(always)]
    pub fn of(buffers: &Buffers) -> Self {
        match buffers.device() {
            None => Self::Host,
            Some(device) if device.scope().requires_p2p() => Self::PeerToPeer,
            Some(_) => Self::Device,
        }
    }
}

#[inline(always)]
fn takes_ipc(link: &LinkCaps, memory: Memory, len: usize) -> bool {
    memory != Memory::Host
        && link.flags.contains(LinkFlags::SAME_HOST)
        && (len > link.device_limit || memory == Memory::PeerToPeer)
}

#[inline(always)]
fn takes_rdma(link: &LinkCaps, memory: Memory, len: usize, host_limit: usize) -> bool {
    link.flags.contains(LinkFlags::RDMA)
        && len > if memory == Memory::Host { host_limit } else { link.device_limit }
}

#[inline(always)]
pub fn for_message(link: &LinkCaps, memory: Memory, len: usize) -> Protocol {
    if takes_ipc(link, memory, len) {
        Protocol::RndvIpc
    } else if len <= SMALL {
        Protocol::Eager
    } else if takes_rdma(link, memory, len, link.eager_limit) {
        Protocol::RndvRead
    } else if len <= link.eager_limit {
        let is_whole = memory == Memory::Host && len <= link.whole_limit;
        if is_whole { Protocol::Eager } else { Protocol::EagerMulti }
    } else if link.flags.contains(LinkFlags::CMA) {
        Protocol::RndvCma
    } else {
        Protocol::RndvStream
    }
}

/// For a write or a read.
#[inline(always)]
pub fn for_rma(link: &LinkCaps, memory: Memory, len: usize) -> Protocol {
    if takes_ipc(link, memory, len) {
        Protocol::RmaIpc
    } else if takes_rdma(link, memory, len, link.rma_am_limit) {
        Protocol::RmaRdma
    } else {
        Protocol::RmaAm
    }
}

/// Each protocol that `choose` gives for a link, with the least size that takes it.
fn ranges(link: &LinkCaps, choose: impl Fn(usize) -> Protocol) -> Vec<(usize, Protocol)> {
    let limits = [SMALL, link.whole_limit, link.eager_limit, link.rma_am_limit, link.device_limit];
    let mut starts: Vec<_> = limits.iter().filter_map(|it| it.checked_add(1)).chain([0]).collect();
    starts.sort_unstable();
    let mut ranges: Vec<_> = starts.into_iter().map(|start| (start, choose(start))).collect();
    ranges.dedup_by_key(|range| range.1);
    ranges
}

/// The whole table, for a user to read.
pub fn table() -> String {
    let row = |cells: [&str; 5]| {
        cells.map(|cell| format!("{cell:11}")).concat().trim_end().to_owned() + "\n"
    };
    let mut text = row(["link", "operation", "memory", "from size", "protocol"]);
    for link in LinkKind::ALL.map(LinkKind::caps) {
        for (operation, choose) in [("message", for_message as fn(&_, _, _) -> _), ("rma", for_rma)]
        {
            for (name, memory) in [("host", Memory::Host), ("device", Memory::Device)] {
                for (start, protocol) in ranges(link, |len| choose(link, memory, len)) {
                    text += &row([link.name, operation, name, &start.to_string(), protocol.name()]);
                }
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::Protocol::*;
    use super::*;

    const SHM: &LinkCaps = LinkKind::Shm.caps();
    const SHM_WITHOUT_CMA: &LinkCaps = &SHM.without_cma();
    const TCP: &LinkCaps = LinkKind::Tcp.caps();
    const VERBS: &LinkCaps = LinkKind::Verbs.caps();

    const fn past(kibibytes: usize) -> usize {
        (kibibytes << 10) + 1
    }

    #[test]
    fn each_message_takes_its_protocol() {
        for (link, memory, whole, limit, rendezvous) in [
            (SHM, Memory::Host, 20, 20, RndvCma),
            (SHM, Memory::Device, 8, 16, RndvIpc),
            (SHM_WITHOUT_CMA, Memory::Host, 32, 256, RndvStream),
            (TCP, Memory::Host, 8, 256, RndvStream),
            (TCP, Memory::Device, 8, 256, RndvStream),
            (VERBS, Memory::Host, 16, 16, RndvRead),
            (VERBS, Memory::Device, 8, 16, RndvRead),
        ] {
            let mut expected = vec![(0, Eager), (past(limit), rendezvous)];
            if whole < limit {
                expected.insert(1, (past(whole), EagerMulti));
            }
            assert_eq!(ranges(link, |len| for_message(link, memory, len)), expected);
        }
        assert_eq!(for_message(SHM, Memory::PeerToPeer, 1), RndvIpc);
    }

    #[test]
    fn each_write_takes_its_protocol() {
        for (link, memory, large) in [
            (SHM, Memory::Host, None),
            (SHM, Memory::Device, Some((past(16), RmaIpc))),
            (SHM_WITHOUT_CMA, Memory::Host, None),
            (TCP, Memory::Device, None),
            (VERBS, Memory::Host, Some((past(64), RmaRdma))),
            (VERBS, Memory::Device, Some((past(16), RmaRdma))),
        ] {
            let expected: Vec<_> = [(0, RmaAm)].into_iter().chain(large).collect();
            assert_eq!(ranges(link, |len| for_rma(link, memory, len)), expected);
        }
    }
}
