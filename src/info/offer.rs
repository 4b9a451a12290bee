//! The table of what the built-in providers offer.

use super::{Info, Refusal, Request, caps};
use crate::abi::*;
use crate::hmem;
use crate::limits::*;
use crate::provider::Provider;

/// Where an offer's domains come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Domains {
    /// One for each address of each network interface.
    EveryInterface,
    /// Only the best of those, since MPI and NCCL spread their ranks over what they are given. It
    /// comes once for each of the fastest RDMA devices.
    BestInterface,
    /// One for each address of each RDMA device.
    EveryDevice,
    /// One, for this host.
    Host,
}

/// One kind of endpoint on one provider.
#[derive(Clone)]
pub struct Offer {
    /// The provider's own, or an alias.
    pub name: &'static str,
    pub provider: Provider,
    pub domains: Domains,
    /// The most that a program may ask for; `mode` and `mr_mode` are what it must allow. The
    /// capabilities of the contexts and the domain follow from `caps`.
    pub best: Info,
}

impl Offer {
    /// `best`, with `FI_HMEM` for a request that asks for it, or a survey by a program that has
    /// a GPU: only then is a GPU library loaded.
    pub(super) fn best_for(&self, request: &Request) -> Result<Info, Refusal> {
        let (hints, mut best) = (&request.hints, self.best.clone());
        if request.knows_xpu {
            best.caps &= !FI_XPU_TRIGGER;
        }
        let is_asked = (hints.caps | hints.tx.caps | hints.rx.caps) & FI_HMEM != 0;
        // MPICH asks only for what a survey without hints has shown it.
        let is_wanted = is_asked || (!request.has_hints && hmem::is_in_use());
        if best.ep.r#type == FI_EP_DGRAM && hints.domain.cq_data_size > 0 {
            return Ok(with_remote_data(best));
        }
        if !is_wanted || best.ep.r#type == FI_EP_DGRAM {
            return Ok(best);
        }
        match hmem::check_offer(crate::link::offers_shm(self.provider)) {
            Ok(()) => {
                best.caps |= FI_HMEM;
                // Neither is needed. Descriptors save a query, and NVSHMEM skips an answer that
                // leaves the keys to it.
                best.domain.mr_mode |= hints.domain.mr_mode & (FI_MR_HMEM | FI_MR_PROV_KEY);
                if request.insists_on_rx_cq_data() {
                    (best.mode, best.rx.mode) = (FI_RX_CQ_DATA, FI_RX_CQ_DATA);
                }
            }
            Err(why) if is_asked => return Err(Refusal(format!("caps: FI_HMEM: {}", why.cause))),
            Err(_) => {}
        }
        Ok(best)
    }
}

/// In the order of `fi_getinfo`'s answers.
pub fn offers() -> Vec<Offer> {
    use {Domains::*, Provider::*};
    let row = |provider: Provider, domains, best| Offer {
        name: provider.name(),
        provider,
        domains,
        best,
    };
    vec![
        row(Hybrid, BestInterface, reliable(FI_PROTO_XNET, FI_REMOTE_COMM)),
        row(Hybrid, BestInterface, connected(FI_PROTO_XNET)),
        row(Verbs, EveryDevice, reliable(FI_PROTO_RDMA_CM_IB_RC, FI_REMOTE_COMM)),
        row(Verbs, EveryDevice, connected(FI_PROTO_RDMA_CM_IB_RC)),
        row(Tcp, EveryInterface, reliable(FI_PROTO_XNET, FI_REMOTE_COMM)),
        row(Tcp, EveryInterface, connected(FI_PROTO_XNET)),
        row(Shm, Host, reliable(FI_PROTO_SHM, 0)),
        row(Udp, EveryInterface, datagram()),
    ]
}

const MULTI_RECEIVES: u64 = FI_MULTI_RECV | FI_TAGGED_MULTI_RECV;
const SEQUENCING: u64 = FI_FENCE | FI_TRIGGER | FI_XPU_TRIGGER;
const RELIABLE_CAPS: u64 =
    caps::TRANSFERS | caps::ADDRESSING | MULTI_RECEIVES | SEQUENCING | FI_RMA_EVENT | FI_LOCAL_COMM;

const RMA_ORDERS: u64 = FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW;
const ATOMIC_ORDERS: u64 =
    FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
const EVERY_ORDER: u64 = FI_ORDER_STRICT | RMA_ORDERS | ATOMIC_ORDERS;

const COMPLETION_LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// Only memory and descriptors limit these, and the API calls them advice.
const ADVISED_OBJECTS: usize = 1024;
const ADVISED_REGIONS: usize = 1 << 20;

/// The same engine with one peer.
fn connected(protocol: u32) -> Info {
    let mut best = reliable(protocol, FI_REMOTE_COMM);
    best.caps &= !caps::ADDRESSING;
    best.ep.r#type = FI_EP_MSG;
    (best.domain.max_ep_tx_ctx, best.domain.max_ep_rx_ctx) = (1, 1);
    best
}

/// The engine's reliable unconnected endpoint.
fn reliable(protocol: u32, more_caps: u64) -> Info {
    Info {
        caps: RELIABLE_CAPS | more_caps,
        tx: fi_tx_attr {
            op_flags: FI_COMPLETION | FI_INJECT | FI_COMMIT_COMPLETE | COMPLETION_LEVELS,
            msg_order: EVERY_ORDER,
            inject_size: INJECT_SIZE,
            size: QUEUE_SIZE,
            iov_limit: IOV_LIMIT,
            rma_iov_limit: IOV_LIMIT,
            ..Default::default()
        },
        rx: fi_rx_attr {
            op_flags: FI_COMPLETION | FI_MULTI_RECV,
            msg_order: EVERY_ORDER,
            size: QUEUE_SIZE,
            iov_limit: IOV_LIMIT,
            ..Default::default()
        },
        ep: fi_ep_attr {
            r#type: FI_EP_RDM,
            protocol,
            protocol_version: 1,
            max_msg_size: MAX_MESSAGE_SIZE,
            max_order_raw_size: usize::MAX,
            max_order_war_size: ORDERED_READ_SIZE,
            max_order_waw_size: usize::MAX,
            // Sixty-four fields of one bit: any mask works.
            mem_tag_format: 0xaaaa_aaaa_aaaa_aaaa,
            auth_key_size: AUTH_KEY_SIZE,
            ..Default::default()
        },
        domain: fi_domain_attr {
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u64>(),
            cq_cnt: ADVISED_OBJECTS,
            ep_cnt: ADVISED_OBJECTS,
            tx_ctx_cnt: ADVISED_OBJECTS,
            rx_ctx_cnt: ADVISED_OBJECTS,
            cntr_cnt: ADVISED_OBJECTS,
            mr_cnt: ADVISED_REGIONS,
            max_ep_tx_ctx: CONTEXTS,
            max_ep_rx_ctx: CONTEXTS,
            max_ep_stx_ctx: ADVISED_OBJECTS,
            max_ep_srx_ctx: ADVISED_OBJECTS,
            mr_iov_limit: IOV_LIMIT,
            auth_key_size: AUTH_KEY_SIZE,
            max_ep_auth_key: 1,
            max_err_data: ERROR_TEXT_SIZE,
            max_cntr_value: u64::MAX,
            max_err_cntr_value: u64::MAX,
            ..Default::default()
        },
        ..Default::default()
    }
}

/// Plain UDP, which any socket understands.
fn datagram() -> Info {
    let common = reliable(FI_PROTO_UDP, 0);
    let messages = FI_MSG | FI_SEND | FI_RECV | FI_SOURCE | FI_SOURCE_ERR;
    Info {
        caps: messages | FI_LOCAL_COMM | FI_REMOTE_COMM | FI_SHARED_AV | FI_AV_USER_ID,
        tx: fi_tx_attr {
            op_flags: FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE,
            msg_order: 0,
            inject_size: DATAGRAM_SIZE,
            rma_iov_limit: 0,
            ..common.tx
        },
        rx: fi_rx_attr { op_flags: FI_COMPLETION, msg_order: 0, ..common.rx },
        ep: fi_ep_attr {
            r#type: FI_EP_DGRAM,
            protocol: FI_PROTO_UDP,
            protocol_version: 1,
            max_msg_size: DATAGRAM_SIZE,
            ..Default::default()
        },
        domain: fi_domain_attr {
            cq_data_size: 0,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            auth_key_size: 0,
            max_ep_auth_key: 0,
            ..common.domain
        },
        ..Default::default()
    }
}

/// The API leaves protocols with the top bit to providers.
const PROVIDER_PROTOCOL: u32 = 1 << 31;

/// Remote completion data needs a header, which makes it a protocol of our own.
fn with_remote_data(mut datagram: Info) -> Info {
    datagram.domain.cq_data_size = size_of::<u64>();
    datagram.ep.protocol = PROVIDER_PROTOCOL | FI_PROTO_UDP;
    datagram.ep.max_msg_size -= DATAGRAM_HEADER_SIZE;
    datagram.tx.inject_size -= DATAGRAM_HEADER_SIZE;
    datagram
}
