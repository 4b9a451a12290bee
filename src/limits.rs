//! The limits that `fi_getinfo` reports and the engine enforces. `docs/limits.md` explains them.

pub const INJECT_SIZE: usize = 4096;
pub const MAX_MESSAGE_SIZE: usize = isize::MAX as usize;
/// Local segments in one operation, remote segments in one operation, and segments in a region.
pub const IOV_LIMIT: usize = 4;
/// Bytes of operands in one atomic operation.
pub const ATOMIC_SIZE: usize = 4096;
/// The largest read that a later write cannot overtake: the target copies its answer at once.
pub const ORDERED_READ_SIZE: usize = 4096;
/// Unfinished transmit operations, and posted receives, on one endpoint.
pub const QUEUE_SIZE: usize = 1 << 20;
/// Unmatched payload from one peer. Beyond this, payloads wait at the sender and only headers travel.
pub const UNMATCHED_BYTES: usize = 4 << 20;
/// Injects that wait for one peer to take them off its link, and for all of an endpoint's peers.
pub const PEER_OVERFLOW: usize = 32 << 20;
pub const ENDPOINT_OVERFLOW: usize = 128 << 20;
/// Copies of what a tcp peer has been sent and has not confirmed.
pub const PEER_REPLAY: usize = 32 << 20;
/// Unfinished RMA and atomic operations to one peer.
pub const ONE_SIDED_IN_FLIGHT: usize = 4096;
/// Unread entries in a completion queue before new work is refused, unless its size is larger.
pub const COMPLETION_BACKLOG: usize = 1 << 20;
/// Unread entries in an event queue before `fi_eq_write` is refused, unless its size is larger.
pub const EVENT_BACKLOG: usize = 1 << 16;
/// Transmit contexts, and receive contexts, of one scalable endpoint.
pub const CONTEXTS: usize = 256;
/// The engines among which those can be divided.
pub const SHARDS: usize = 64;
/// Addresses in a named address vector.
pub const SHARED_ADDRESSES: usize = 1 << 20;
/// Bytes of the program's own in a connection request or its answer. They fit an error entry.
pub const CONNECTION_DATA_SIZE: usize = ERROR_TEXT_SIZE;
/// Unanswered requests at a passive endpoint, unless `FI_BACKLOG` says otherwise.
pub const CONNECTION_BACKLOG: usize = 4096;
/// Bytes in an address, a string's terminator included.
pub const ADDRESS_SIZE: usize = 96;
/// Bytes of text in an error entry, its terminator included.
pub const ERROR_TEXT_SIZE: usize = 256;
/// Bytes in an `auth_key`.
pub const AUTH_KEY_SIZE: usize = 256;
/// XPU triggers that wait at once for one device, in one process.
pub const XPU_TRIGGERS: usize = 16_384;
/// Bytes in a datagram: what fits an Ethernet frame over IPv4.
pub const DATAGRAM_SIZE: usize = 1472;
/// What remote completion data takes of that.
pub const DATAGRAM_HEADER_SIZE: usize = 16;
