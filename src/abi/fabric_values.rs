//! `rdma/fabric.h`: flags and enumerations.

use super::*;

// The API version.
pub const FI_MAJOR_VERSION: u32 = 2;
pub const FI_MINOR_VERSION: u32 = 6;
pub const FI_REVISION_VERSION: u32 = 0;

// Capabilities and operation flags.
pub const FI_MSG: u64 = 1u64 << 1;
pub const FI_RMA: u64 = 1u64 << 2;
pub const FI_TAGGED: u64 = 1u64 << 3;
pub const FI_ATOMIC: u64 = 1u64 << 4;
pub const FI_ATOMICS: u64 = 1u64 << 4;
pub const FI_MULTICAST: u64 = 1u64 << 5;
pub const FI_COLLECTIVE: u64 = 1u64 << 6;
pub const FI_READ: u64 = 1u64 << 8;
pub const FI_WRITE: u64 = 1u64 << 9;
pub const FI_RECV: u64 = 1u64 << 10;
pub const FI_SEND: u64 = 1u64 << 11;
pub const FI_TRANSMIT: u64 = 1u64 << 11;
pub const FI_REMOTE_READ: u64 = 1u64 << 12;
pub const FI_REMOTE_WRITE: u64 = 1u64 << 13;
pub const FI_MULTI_RECV: u64 = 1u64 << 16;
pub const FI_REMOTE_CQ_DATA: u64 = 1u64 << 17;
pub const FI_MORE: u64 = 1u64 << 18;
pub const FI_PEEK: u64 = 1u64 << 19;
pub const FI_TRIGGER: u64 = 1u64 << 20;
pub const FI_FENCE: u64 = 1u64 << 21;
pub const FI_COMPLETION: u64 = 1u64 << 24;
pub const FI_EVENT: u64 = 1u64 << 24;
pub const FI_INJECT: u64 = 1u64 << 25;
pub const FI_INJECT_COMPLETE: u64 = 1u64 << 26;
pub const FI_TRANSMIT_COMPLETE: u64 = 1u64 << 27;
pub const FI_DELIVERY_COMPLETE: u64 = 1u64 << 28;
pub const FI_AFFINITY: u64 = 1u64 << 29;
pub const FI_COMMIT_COMPLETE: u64 = 1u64 << 30;
pub const FI_MATCH_COMPLETE: u64 = 1u64 << 31;
pub const FI_RESCAN: u64 = 1u64 << 35;
pub const FI_PEER_TRANSFER: u64 = 1u64 << 36;
pub const FI_AV_USER_ID: u64 = 1u64 << 41;
pub const FI_FIREWALL_ADDR: u64 = 1u64 << 42;
pub const FI_PEER: u64 = 1u64 << 43;
/// An extension, for API versions up to 2.6 only: later versions give this bit another meaning.
pub const FI_XPU_TRIGGER: u64 = 1u64 << 44;
pub const FI_TAGGED_DIRECTED_RECV: u64 = 1u64 << 45;
pub const FI_TAGGED_MULTI_RECV: u64 = 1u64 << 46;
pub const FI_HMEM: u64 = 1u64 << 47;
pub const FI_EXACT_DIRECTED_RECV: u64 = 1u64 << 48;
pub const FI_RMA_PMEM: u64 = 1u64 << 49;
pub const FI_SOURCE_ERR: u64 = 1u64 << 50;
pub const FI_LOCAL_COMM: u64 = 1u64 << 51;
pub const FI_REMOTE_COMM: u64 = 1u64 << 52;
pub const FI_SHARED_AV: u64 = 1u64 << 53;
pub const FI_PROV_ATTR_ONLY: u64 = 1u64 << 54;
pub const FI_NUMERICHOST: u64 = 1u64 << 55;
pub const FI_RMA_EVENT: u64 = 1u64 << 56;
pub const FI_SOURCE: u64 = 1u64 << 57;
pub const FI_NAMED_RX_CTX: u64 = 1u64 << 58;
pub const FI_DIRECTED_RECV: u64 = 1u64 << 59;

// Flags of particular calls, which reuse the capability bits.
pub const FI_CLAIM: u64 = 1u64 << 59;
pub const FI_DISCARD: u64 = 1u64 << 58;
pub const FI_AUTH_KEY: u64 = 1u64 << 57;

// Values with a special meaning.
pub const FI_ADDR_UNSPEC: fi_addr_t = u64::MAX;
pub const FI_ADDR_NOTAVAIL: fi_addr_t = u64::MAX;
pub const FI_KEY_NOTAVAIL: u64 = u64::MAX;
pub const FI_SHARED_CONTEXT: usize = u64::MAX as usize;
pub const FI_AV_AUTH_KEY: usize = u64::MAX as usize;

// Memory registration modes.
pub const FI_MR_UNSPEC: i32 = 0;
pub const FI_MR_BASIC: i32 = 1 << 0;
pub const FI_MR_SCALABLE: i32 = 1 << 1;
pub const FI_MR_LOCAL: i32 = 1 << 2;
pub const FI_MR_RAW: i32 = 1 << 3;
pub const FI_MR_VIRT_ADDR: i32 = 1 << 4;
pub const FI_MR_ALLOCATED: i32 = 1 << 5;
pub const FI_MR_PROV_KEY: i32 = 1 << 6;
pub const FI_MR_MMU_NOTIFY: i32 = 1 << 7;
pub const FI_MR_RMA_EVENT: i32 = 1 << 8;
pub const FI_MR_ENDPOINT: i32 = 1 << 9;
pub const FI_MR_HMEM: i32 = 1 << 10;
pub const FI_MR_COLLECTIVE: i32 = 1 << 11;

// Ordering guarantees.
pub const FI_ORDER_NONE: u64 = 0u64;
pub const FI_ORDER_RAR: u64 = 1u64 << 0;
pub const FI_ORDER_RAW: u64 = 1u64 << 1;
pub const FI_ORDER_RAS: u64 = 1u64 << 2;
pub const FI_ORDER_WAR: u64 = 1u64 << 3;
pub const FI_ORDER_WAW: u64 = 1u64 << 4;
pub const FI_ORDER_WAS: u64 = 1u64 << 5;
pub const FI_ORDER_SAR: u64 = 1u64 << 6;
pub const FI_ORDER_SAW: u64 = 1u64 << 7;
pub const FI_ORDER_SAS: u64 = 1u64 << 8;
pub const FI_ORDER_STRICT: u64 = 0x1ff_u64;
pub const FI_ORDER_RMA_RAR: u64 = 1u64 << 32;
pub const FI_ORDER_RMA_RAW: u64 = 1u64 << 33;
pub const FI_ORDER_RMA_WAR: u64 = 1u64 << 34;
pub const FI_ORDER_RMA_WAW: u64 = 1u64 << 35;
pub const FI_ORDER_ATOMIC_RAR: u64 = 1u64 << 36;
pub const FI_ORDER_ATOMIC_RAW: u64 = 1u64 << 37;
pub const FI_ORDER_ATOMIC_WAR: u64 = 1u64 << 38;
pub const FI_ORDER_ATOMIC_WAW: u64 = 1u64 << 39;
pub const FI_ORDER_DATA: u64 = 1u64 << 16;

// Mode bits.
pub const FI_CONTEXT: u64 = 1u64 << 59;
pub const FI_MSG_PREFIX: u64 = 1u64 << 58;
pub const FI_ASYNC_IOV: u64 = 1u64 << 57;
pub const FI_RX_CQ_DATA: u64 = 1u64 << 56;
pub const FI_LOCAL_MR: u64 = 1u64 << 55;
pub const FI_CONTEXT2: u64 = 1u64 << 52;

// A flag of `fi_ep_bind`.
pub const FI_SELECTIVE_COMPLETION: u64 = 1u64 << 59;

// Withdrawn features that programs still name.
pub const FI_VARIABLE_MSG: u64 = 0u64;
pub const FI_NOTIFY_FLAGS_ONLY: u64 = 0u64;
pub const FI_RESTRICTED_COMP: u64 = 0u64;
pub const FI_EP_SOCK_STREAM: u32 = 0;

type Limit = u32;
pub const FI_NAME_MAX: Limit = 64;
pub const FI_ATOMIC_OP_LAST: Limit = 19;
pub const FI_DATATYPE_LAST: Limit = 14;

type AddressFormat = u32;
pub const FI_FORMAT_UNSPEC: AddressFormat = 0;
pub const FI_SOCKADDR: AddressFormat = 1;
pub const FI_SOCKADDR_IN: AddressFormat = 2;
pub const FI_SOCKADDR_IN6: AddressFormat = 3;
pub const FI_SOCKADDR_IB: AddressFormat = 4;
pub const FI_ADDR_PSMX: AddressFormat = 5;
pub const FI_ADDR_GNI: AddressFormat = 6;
pub const FI_ADDR_BGQ: AddressFormat = 7;
pub const FI_ADDR_MLX: AddressFormat = 8;
pub const FI_ADDR_STR: AddressFormat = 9;
pub const FI_ADDR_PSMX2: AddressFormat = 10;
pub const FI_ADDR_IB_UD: AddressFormat = 11;
pub const FI_ADDR_EFA: AddressFormat = 12;
pub const FI_ADDR_PSMX3: AddressFormat = 13;
pub const FI_ADDR_OPX: AddressFormat = 14;
pub const FI_ADDR_CXI: AddressFormat = 15;
pub const FI_ADDR_UCX: AddressFormat = 16;
pub const FI_SOCKADDR_IP: AddressFormat = 17;

pub type fi_av_type = u32;
pub const FI_AV_UNSPEC: fi_av_type = 0;
pub const FI_AV_MAP: fi_av_type = 1;
pub const FI_AV_TABLE: fi_av_type = 2;

pub type fi_progress = u32;
pub const FI_PROGRESS_UNSPEC: fi_progress = 0;
pub const FI_PROGRESS_AUTO: fi_progress = 1;
pub const FI_PROGRESS_MANUAL: fi_progress = 2;
pub const FI_PROGRESS_CONTROL_UNIFIED: fi_progress = 3;

pub type fi_threading = u32;
pub const FI_THREAD_UNSPEC: fi_threading = 0;
pub const FI_THREAD_SAFE: fi_threading = 1;
pub const FI_THREAD_FID: fi_threading = 2;
pub const FI_THREAD_DOMAIN: fi_threading = 3;
pub const FI_THREAD_COMPLETION: fi_threading = 4;
pub const FI_THREAD_ENDPOINT: fi_threading = 5;

pub type fi_resource_mgmt = u32;
pub const FI_RM_UNSPEC: fi_resource_mgmt = 0;
pub const FI_RM_DISABLED: fi_resource_mgmt = 1;
pub const FI_RM_ENABLED: fi_resource_mgmt = 2;

pub type fi_ep_type = u32;
pub const FI_EP_UNSPEC: fi_ep_type = 0;
pub const FI_EP_MSG: fi_ep_type = 1;
pub const FI_EP_DGRAM: fi_ep_type = 2;
pub const FI_EP_RDM: fi_ep_type = 3;

type Protocol = u32;
pub const FI_PROTO_UNSPEC: Protocol = 0;
pub const FI_PROTO_RDMA_CM_IB_RC: Protocol = 1;
pub const FI_PROTO_IWARP: Protocol = 2;
pub const FI_PROTO_IB_UD: Protocol = 3;
pub const FI_PROTO_PSMX: Protocol = 4;
pub const FI_PROTO_UDP: Protocol = 5;
pub const FI_PROTO_SOCK_TCP: Protocol = 6;
pub const FI_PROTO_MXM: Protocol = 7;
pub const FI_PROTO_IWARP_RDM: Protocol = 8;
pub const FI_PROTO_IB_RDM: Protocol = 9;
pub const FI_PROTO_GNI: Protocol = 10;
pub const FI_PROTO_RXM: Protocol = 11;
pub const FI_PROTO_RXD: Protocol = 12;
pub const FI_PROTO_MLX: Protocol = 13;
pub const FI_PROTO_NETWORKDIRECT: Protocol = 14;
pub const FI_PROTO_PSMX2: Protocol = 15;
pub const FI_PROTO_SHM: Protocol = 16;
pub const FI_PROTO_MRAIL: Protocol = 17;
pub const FI_PROTO_RSTREAM: Protocol = 18;
pub const FI_PROTO_RDMA_CM_IB_XRC: Protocol = 19;
pub const FI_PROTO_EFA: Protocol = 20;
pub const FI_PROTO_PSMX3: Protocol = 21;
pub const FI_PROTO_RXM_TCP: Protocol = 22;
pub const FI_PROTO_OPX: Protocol = 23;
pub const FI_PROTO_CXI: Protocol = 24;
pub const FI_PROTO_XNET: Protocol = 25;
pub const FI_PROTO_COLL: Protocol = 26;
pub const FI_PROTO_UCX: Protocol = 27;
pub const FI_PROTO_SM2: Protocol = 28;
pub const FI_PROTO_CXI_RNR: Protocol = 29;
pub const FI_PROTO_LPP: Protocol = 30;
pub const FI_PROTO_LNX: Protocol = 31;

type TagFormat = u64;
pub const FI_TAG_BITS: TagFormat = 0;
pub const FI_TAG_MPI: TagFormat = 1;
pub const FI_TAG_CCL: TagFormat = 2;
pub const FI_TAG_MAX_FORMAT: TagFormat = 65536;

type TrafficClass = u32;
pub const FI_TC_UNSPEC: TrafficClass = 0;
pub const FI_TC_DSCP: TrafficClass = 256;
pub const FI_TC_LABEL: TrafficClass = 512;
pub const FI_TC_BEST_EFFORT: TrafficClass = 512;
pub const FI_TC_LOW_LATENCY: TrafficClass = 513;
pub const FI_TC_DEDICATED_ACCESS: TrafficClass = 514;
pub const FI_TC_BULK_DATA: TrafficClass = 515;
pub const FI_TC_SCAVENGER: TrafficClass = 516;
pub const FI_TC_NETWORK_CTRL: TrafficClass = 517;

pub type fi_bus_type = u32;
pub const FI_BUS_UNSPEC: fi_bus_type = 0;
pub const FI_BUS_UNKNOWN: fi_bus_type = 0;
pub const FI_BUS_PCI: fi_bus_type = 1;

pub type fi_link_state = u32;
pub const FI_LINK_UNKNOWN: fi_link_state = 0;
pub const FI_LINK_DOWN: fi_link_state = 1;
pub const FI_LINK_UP: fi_link_state = 2;

type Class = u32;
pub const FI_CLASS_UNSPEC: Class = 0;
pub const FI_CLASS_FABRIC: Class = 1;
pub const FI_CLASS_DOMAIN: Class = 2;
pub const FI_CLASS_EP: Class = 3;
pub const FI_CLASS_SEP: Class = 4;
pub const FI_CLASS_RX_CTX: Class = 5;
pub const FI_CLASS_SRX_CTX: Class = 6;
pub const FI_CLASS_TX_CTX: Class = 7;
pub const FI_CLASS_STX_CTX: Class = 8;
pub const FI_CLASS_PEP: Class = 9;
pub const FI_CLASS_INTERFACE: Class = 10;
pub const FI_CLASS_AV: Class = 11;
pub const FI_CLASS_MR: Class = 12;
pub const FI_CLASS_EQ: Class = 13;
pub const FI_CLASS_CQ: Class = 14;
pub const FI_CLASS_CNTR: Class = 15;
pub const FI_CLASS_WAIT: Class = 16;
pub const FI_CLASS_POLL: Class = 17;
pub const FI_CLASS_CONNREQ: Class = 18;
pub const FI_CLASS_MC: Class = 19;
pub const FI_CLASS_NIC: Class = 20;
pub const FI_CLASS_AV_SET: Class = 21;
pub const FI_CLASS_MR_CACHE: Class = 22;
pub const FI_CLASS_MEM_MONITOR: Class = 23;
pub const FI_CLASS_PEER_CQ: Class = 24;
pub const FI_CLASS_PEER_SRX: Class = 25;
pub const FI_CLASS_LOG: Class = 26;
pub const FI_CLASS_PEER_AV: Class = 27;
pub const FI_CLASS_PEER_AV_SET: Class = 28;
pub const FI_CLASS_PEER_CNTR: Class = 29;
pub const FI_CLASS_PROFILE: Class = 30;

type Command = i32;
pub const FI_GETFIDFLAG: Command = 0;
pub const FI_SETFIDFLAG: Command = 1;
pub const FI_GETOPSFLAG: Command = 2;
pub const FI_SETOPSFLAG: Command = 3;
pub const FI_ALIAS: Command = 4;
pub const FI_GETWAIT: Command = 5;
pub const FI_ENABLE: Command = 6;
pub const FI_BACKLOG: Command = 7;
pub const FI_GET_RAW_MR: Command = 8;
pub const FI_MAP_RAW_MR: Command = 9;
pub const FI_UNMAP_KEY: Command = 10;
pub const FI_QUEUE_WORK: Command = 11;
pub const FI_CANCEL_WORK: Command = 12;
pub const FI_FLUSH_WORK: Command = 13;
pub const FI_REFRESH: Command = 14;
pub const FI_DUP: Command = 15;
pub const FI_GETWAITOBJ: Command = 16;
pub const FI_GET_VAL: Command = 17;
pub const FI_SET_VAL: Command = 18;
pub const FI_EXPORT_FID: Command = 19;
pub const FI_GET_FD: Command = 20;

pub type fi_type = u32;
pub const FI_TYPE_INFO: fi_type = 0;
pub const FI_TYPE_EP_TYPE: fi_type = 1;
pub const FI_TYPE_CAPS: fi_type = 2;
pub const FI_TYPE_OP_FLAGS: fi_type = 3;
pub const FI_TYPE_ADDR_FORMAT: fi_type = 4;
pub const FI_TYPE_TX_ATTR: fi_type = 5;
pub const FI_TYPE_RX_ATTR: fi_type = 6;
pub const FI_TYPE_EP_ATTR: fi_type = 7;
pub const FI_TYPE_DOMAIN_ATTR: fi_type = 8;
pub const FI_TYPE_FABRIC_ATTR: fi_type = 9;
pub const FI_TYPE_THREADING: fi_type = 10;
pub const FI_TYPE_PROGRESS: fi_type = 11;
pub const FI_TYPE_PROTOCOL: fi_type = 12;
pub const FI_TYPE_MSG_ORDER: fi_type = 13;
pub const FI_TYPE_MODE: fi_type = 14;
pub const FI_TYPE_AV_TYPE: fi_type = 15;
pub const FI_TYPE_ATOMIC_TYPE: fi_type = 16;
pub const FI_TYPE_ATOMIC_OP: fi_type = 17;
pub const FI_TYPE_VERSION: fi_type = 18;
pub const FI_TYPE_EQ_EVENT: fi_type = 19;
pub const FI_TYPE_CQ_EVENT_FLAGS: fi_type = 20;
pub const FI_TYPE_MR_MODE: fi_type = 21;
pub const FI_TYPE_OP_TYPE: fi_type = 22;
pub const FI_TYPE_FID: fi_type = 23;
pub const FI_TYPE_COLLECTIVE_OP: fi_type = 24;
pub const FI_TYPE_HMEM_IFACE: fi_type = 25;
pub const FI_TYPE_CQ_FORMAT: fi_type = 26;
pub const FI_TYPE_LOG_LEVEL: fi_type = 27;
pub const FI_TYPE_LOG_SUBSYS: fi_type = 28;
pub const FI_TYPE_AV_ATTR: fi_type = 29;
pub const FI_TYPE_CQ_ATTR: fi_type = 30;
pub const FI_TYPE_MR_ATTR: fi_type = 31;
pub const FI_TYPE_CNTR_ATTR: fi_type = 32;
pub const FI_TYPE_CQ_ERR_ENTRY: fi_type = 33;
pub const FI_TYPE_CQ_WAIT_COND: fi_type = 34;
pub const FI_TYPE_WAIT_OBJ: fi_type = 35;

pub type fi_param_type = u32;
pub const FI_PARAM_STRING: fi_param_type = 0;
pub const FI_PARAM_INT: fi_param_type = 1;
pub const FI_PARAM_BOOL: fi_param_type = 2;
pub const FI_PARAM_SIZE_T: fi_param_type = 3;
