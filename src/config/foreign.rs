//! libfabric's variables that this library does not read.

use super::alert::alert_once;
use super::sources::with_store;
use super::value::{Kind, Value};

/// They tune, concern absent providers, or ask for what is done anyway. A name that ends in an
/// underscore stands for a whole family.
const HARMLESS: &str = "
    AV_REMOVE_CLEANUP FORK_UNSAFE PERF_CNTR POLL_FAIRNESS UNIVERSE_SIZE XPMEM_MEMCPY_CHUNKSIZE
    CXI_ EFA_ GNI_ LNX_ LPP_ MLX_ MR_ NET_ OFI_ OPX_ PSM2_ PSM3_ ROCR_ SM2_ SOCKETS_ UCX_ USNIC_
    HMEM_CUDA_ENABLE_ HMEM_NEURON_ HMEM_SYNAPSEAI_ HMEM_ZE_
    SHM_BUFFER_THRESHOLD SHM_MAX_GDRCOPY_SIZE SHM_RX_SIZE SHM_SAR_THRESHOLD SHM_TX_SIZE
    SHM_USE_DSA_SAR SHM_USE_XPMEM
    TCP_IO_URING TCP_MAX_RX_SIZE TCP_MAX_SAVED TCP_MAX_SAVED_SIZE TCP_NODELAY TCP_PREFETCH_RBUF_SIZE
    TCP_RX_SIZE TCP_STAGING_SBUF_SIZE TCP_TX_SIZE TCP_ZEROCOPY_SIZE
    VERBS_CQREAD_BUNCH_SIZE VERBS_DGRAM_ VERBS_INLINE_SIZE VERBS_MIN_RNR_TIMER
    VERBS_NAME_SERVER_PORT VERBS_NIC_AFFINITY_CONFIG VERBS_RX_IOV_LIMIT VERBS_RX_SIZE
    VERBS_TX_IOV_LIMIT VERBS_TX_SIZE VERBS_XRCD_FILENAME";

/// They would change behaviour. With each, the value that changes nothing, and what holds instead.
const MISSED: &[(&str, Option<bool>, &str)] = &[
    ("OFFLOAD_COLL_PROVIDER", None, "collectives are built in"),
    ("TCP_DISABLE_AUTO_PROGRESS", OFF, "a thread runs wherever the program asks for progress"),
    ("TCP_FIREWALL_ADDR", OFF, "a peer with no connection to this one calls it"),
    ("TCP_MAX_INJECT", None, "inject_size is 4096"),
    ("TCP_PROV_NAME", None, "providers keep their names"),
    ("TCP_TRACE_MSG", OFF, "use FI_HOOK=trace"),
    ("NET_PORT_LOW_RANGE", None, "use FI_TCP_PORT_LOW_RANGE"),
    ("NET_PORT_HIGH_RANGE", None, "use FI_TCP_PORT_HIGH_RANGE"),
    ("OFI_RXD_RETRY", ON, "udp;ofi_rxd runs over TCP, which always retries"),
    ("SOCKETS_CONN_TIMEOUT", None, "use FI_CONNECT_TIMEOUT"),
    ("SOCKETS_MAX_CONN_RETRY", None, "use FI_CONNECT_TIMEOUT"),
    ("SOCKETS_DGRAM_DROP_RATE", None, "nothing is dropped on purpose"),
    ("SOCKETS_KEEPALIVE_ENABLE", OFF, "use FI_TCP_KEEPALIVE"),
    ("SOCKETS_PE_AFFINITY", None, "the progress thread has its creator's affinity"),
    ("VERBS_AFFINITY_DEVICE", None, "use FI_VERBS_DEVICE_NAME"),
    ("VERBS_NIC_AFFINITY_POLICY", None, "use FI_VERBS_DEVICE_NAME"),
    ("VERBS_GID_IDX", None, "the interface's IP address chooses the GID; use FI_VERBS_IFACE"),
    ("VERBS_PREFER_XRC", OFF, "connections are always RC"),
    ("VERBS_USE_DMABUF", ON, "use FI_HMEM_CUDA_USE_DMABUF"),
    ("VERBS_USE_ODP", OFF, "registered memory is always pinned"),
];
const OFF: Option<bool> = Some(false);
const ON: Option<bool> = Some(true);

/// `name` is without its `FI_`.
pub(super) fn is_known(name: &str) -> bool {
    let covers = |known: &str| known == name || known.ends_with('_') && name.starts_with(known);
    HARMLESS.split_whitespace().chain(MISSED.iter().map(|row| row.0)).any(covers)
}

/// Tells of each variable that is set in vain. `is_read` knows those of external providers.
pub(super) fn report(is_read: impl Fn(&str) -> bool) {
    for &(name, idle, instead) in MISSED {
        let (variable, kind) = (format!("FI_{name}"), idle.map_or(Kind::Text, |_| Kind::Bool));
        let value = with_store(|store| store.in_force(&variable, kind)).map(|(value, _)| value);
        if value.is_some()
            && value != idle.map(|it| Value::Number(it.into()))
            && !is_read(&variable)
        {
            alert_once(&format!("{variable} has no effect: {instead}"));
        }
    }
}
