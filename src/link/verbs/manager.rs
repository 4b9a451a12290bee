//! librdmacm, which finds the device, port, GID and path for an IP address and makes connections.
//! The bindings do not cover it. The queue pairs are ours, not its.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::Outcome;
use super::card::{Counterpart, PairAttributes, Port, QueuePair};
use super::library::functions;
use crate::address::Address;
use crate::error::{Error, Result};
use crate::link::api::LaneError;
use crate::sys::fd::check;
use crate::sys::fork;

functions!(Functions in "librdmacm.so.1" {
    fn rdma_create_event_channel() -> *mut RawFd;
    fn rdma_destroy_event_channel(*mut RawFd);
    fn rdma_get_cm_event(*mut RawFd, *mut *mut RawEvent) -> c_int;
    fn rdma_ack_cm_event(*mut RawEvent) -> c_int;
    fn rdma_create_id(*mut RawFd, *mut *mut RawId, usize, c_int) -> c_int;
    fn rdma_destroy_id(*mut RawId) -> c_int;
    fn rdma_bind_addr(*mut RawId, *const Sockaddr) -> c_int;
    fn rdma_set_option(*mut RawId, c_int, c_int, *const u8, usize) -> c_int;
    fn rdma_listen(*mut RawId, c_int) -> c_int;
    fn rdma_resolve_addr(*mut RawId, *const Sockaddr, *const Sockaddr, c_int) -> c_int;
    fn rdma_resolve_route(*mut RawId, c_int) -> c_int;
    fn rdma_init_qp_attr(*mut RawId, *mut c_void, *mut c_int) -> c_int;
    fn rdma_connect(*mut RawId, *const Parameters) -> c_int;
    fn rdma_accept(*mut RawId, *const Parameters) -> c_int;
    fn rdma_reject(*mut RawId, *const u8, u8) -> c_int;
    fn rdma_establish(*mut RawId) -> c_int;
    fn ibv_get_device_name(*mut c_void) -> *const c_char;
});

const TCP_PORT_SPACE: c_int = 0x0106;
const RESOLVE_MILLISECONDS: c_int = 10_000;
/// One short of the most, which Soft-RoCE takes to mean for ever.
const RETRIES: u8 = 6;
/// For a receiver with no buffer, every card takes it so.
const FOR_EVER: u8 = 7;
/// Each try waits 4.096 µs times 2 to this power.
const SHORT_TIMEOUT: u8 = 16;

#[repr(C, align(8))]
struct Sockaddr([u8; 128]);

impl Sockaddr {
    fn new(address: SocketAddr) -> Self {
        let (mut storage, bytes) = ([0; 128], Address::Ip(address).to_bytes());
        storage[..bytes.len()].copy_from_slice(&bytes);
        Self(storage)
    }
}

/// The start of `struct rdma_cm_id`.
#[repr(C)]
struct RawId {
    /// An `ibv_context`, which starts with its `ibv_device`.
    verbs: *mut *mut c_void,
    channel: *mut RawFd,
    context: usize,
    pair: *mut c_void,
    source: Sockaddr,
    destination: Sockaddr,
    gids_and_key: [u64; 5],
    paths: *mut c_void,
    path_count: usize,
    port_space: c_int,
    port: u8,
}

/// `struct rdma_conn_param`.
#[repr(C)]
struct Parameters {
    data: *const u8,
    data_len: u8,
    responder_resources: u8,
    initiator_depth: u8,
    flow_control: u8,
    retry_count: u8,
    rnr_retry_count: u8,
    srq: u8,
    pair: u32,
}

/// The start of `struct rdma_cm_event`.
#[repr(C)]
struct RawEvent {
    id: *mut RawId,
    listener: *mut RawId,
    kind: c_int,
    status: c_int,
    parameters: Parameters,
}

/// A descriptor of rdma-core's that does not block, and that a forked child closes like our own.
pub struct LentFd(RawFd);

impl LentFd {
    pub fn new(fd: RawFd) -> Self {
        // SAFETY: the call takes only integers.
        unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) };
        fork::with_descriptors(|descriptors| descriptors.mark(fd, true));
        Self(fd)
    }

    pub fn raw(&self) -> RawFd {
        self.0
    }
}

impl Drop for LentFd {
    fn drop(&mut self) {
        fork::with_descriptors(|descriptors| descriptors.mark(self.0, false));
    }
}

struct EventChannel(NonNull<RawFd>, &'static Functions);

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every id holds the manager, and so has gone first.
        unsafe { (self.1.rdma_destroy_event_channel)(self.0.as_ptr()) };
    }
}

pub struct Manager {
    fd: LentFd,
    channel: EventChannel,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Manager {}
// SAFETY: as above.
unsafe impl Sync for Manager {}

pub enum Event {
    /// With its listener's owner, and the RDMA reads that the caller will have under way, at most.
    Request { id: Id, listener: usize, data: Vec<u8>, reads: u8 },
    /// For the id that has this owner.
    Step(usize, Step),
}

pub enum Step {
    AddressResolved,
    RouteResolved,
    Accepted,
    /// With the reason in InfiniBand's numbering, and what the peer said.
    Rejected(i32, Vec<u8>),
    /// The kernel has stopped repeating our request.
    Unanswered(LaneError),
    /// ARP or the subnet manager has not answered, as happens under load.
    Unresolved(LaneError),
    Failed(LaneError),
    HungUp,
    Other,
}

impl Manager {
    pub fn new() -> Outcome<Arc<Self>> {
        let calls = Functions::get()?;
        // SAFETY: the call has no precondition.
        let channel = NonNull::new(unsafe { (calls.rdma_create_event_channel)() })
            .ok_or_else(|| LaneError::os("cannot open rdma_cm", Error::last_os_error()))?;
        // SAFETY: a channel starts with its descriptor.
        let fd = LentFd::new(unsafe { channel.read() });
        Ok(Arc::new(Self { fd, channel: EventChannel(channel, calls) }))
    }

    pub fn fd(&self) -> RawFd {
        self.fd.raw()
    }

    pub fn new_id(self: &Arc<Self>, owner: usize) -> Result<Id> {
        let (EventChannel(channel, calls), mut id) = (&self.channel, ptr::null_mut());
        // SAFETY: the channel is alive, and the id will hold it.
        check(unsafe { (calls.rdma_create_id)(channel.as_ptr(), &mut id, owner, TCP_PORT_SPACE) })?;
        Ok(Id(id, self.clone()))
    }

    pub fn next_event(self: &Arc<Self>) -> Option<Event> {
        let (EventChannel(channel, calls), mut raw) = (&self.channel, ptr::null_mut());
        // SAFETY: an event and its data last until it is acknowledged. Its id is alive, because
        // destroying an id discards its events.
        unsafe {
            check((calls.rdma_get_cm_event)(channel.as_ptr(), &mut raw)).ok()?;
            let RawEvent { id, kind, status, ref parameters, .. } = *raw;
            let Parameters { data, data_len, .. } = *parameters;
            let data = ptr::slice_from_raw_parts(data, data_len.into()).as_ref();
            let data = data.unwrap_or_default().to_vec();
            let event = if kind == CONNECT_REQUEST {
                let reads = parameters.responder_resources.min(parameters.initiator_depth);
                Event::Request { id: Id(id, self.clone()), listener: (*id).context, data, reads }
            } else {
                Event::Step((*id).context, step(kind, status, data))
            };
            (calls.rdma_ack_cm_event)(raw);
            Some(event)
        }
    }
}

// `enum rdma_cm_event_type`.
const ADDRESS_RESOLVED: c_int = 0;
const ADDRESS_ERROR: c_int = 1;
const ROUTE_RESOLVED: c_int = 2;
const ROUTE_ERROR: c_int = 3;
const CONNECT_REQUEST: c_int = 4;
const CONNECT_RESPONSE: c_int = 5;
const CONNECT_ERROR: c_int = 6;
const UNREACHABLE: c_int = 7;
const REJECTED: c_int = 8;
const DISCONNECTED: c_int = 10;
const DEVICE_REMOVAL: c_int = 11;

fn step(kind: c_int, status: c_int, data: Vec<u8>) -> Step {
    let unreachable = |cause| {
        LaneError::new(Error::HOSTUNREACH, format!("{cause}: {}", Error::from_code(status)))
    };
    match kind {
        ADDRESS_RESOLVED => Step::AddressResolved,
        ROUTE_RESOLVED => Step::RouteResolved,
        CONNECT_RESPONSE => Step::Accepted,
        REJECTED => Step::Rejected(status, data),
        ADDRESS_ERROR | ROUTE_ERROR if status == -libc::ETIMEDOUT => {
            Step::Unresolved(unreachable("no RDMA path leads to it"))
        }
        ADDRESS_ERROR | ROUTE_ERROR => Step::Failed(unreachable("no RDMA path leads to it")),
        CONNECT_ERROR => Step::Failed(unreachable("the RDMA connection could not be made")),
        UNREACHABLE => Step::Unanswered(unreachable("it does not answer by RDMA")),
        DISCONNECTED => Step::HungUp,
        DEVICE_REMOVAL => Step::Failed(LaneError::new(Error::NODEV, "our RDMA device was removed")),
        _ => Step::Other,
    }
}

/// A step of a connection is invalid once the kernel has heard that the peer has gone, which it
/// may have since the event that called for the step.
fn as_withdrawal(error: Error) -> Error {
    if error == Error::INVAL { Error::CONNRESET } else { error }
}

/// A listener or a connection. Dropping it hangs up.
pub struct Id(*mut RawId, Arc<Manager>);

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for Id {}

impl Id {
    fn calls(&self) -> &'static Functions {
        self.1.channel.1
    }

    pub fn set_owner(&mut self, owner: usize) {
        // SAFETY: the id is alive, and this field is its user's.
        unsafe { (*self.0).context = owner };
    }

    /// Returns the device that has the address, and the address with its port chosen.
    pub fn bind(&self, address: SocketAddr) -> Result<(Port, SocketAddr)> {
        // SAFETY: the id is alive, and once it is bound to a device so is that.
        unsafe {
            check((self.calls().rdma_bind_addr)(self.0, &Sockaddr::new(address)))?;
            let RawId { verbs, port, source, .. } = &*self.0;
            let name = (self.calls().ibv_get_device_name)(*verbs.as_ref().ok_or(Error::NODEV)?);
            let port =
                Port { device: CStr::from_ptr(name).to_string_lossy().into(), number: *port };
            Ok((port, Address::from_bytes(&source.0)?.ip().ok_or(Error::INVAL)?))
        }
    }

    /// Before it resolves a route or listens. A listener's connections inherit it.
    pub fn set_traffic_class(&self, class: Option<u8>) -> Result<()> {
        const OPTION_ID_TOS: c_int = 0;
        class.map_or(Ok(()), |class| self.set_option(OPTION_ID_TOS, class))
    }

    /// Has its pairs give up on a silent peer after about 2 s, and not 20. Linux before 5.1 cannot.
    pub fn shorten_timeout(&self) {
        const OPTION_ID_ACK_TIMEOUT: c_int = 3;
        let _ = self.set_option(OPTION_ID_ACK_TIMEOUT, SHORT_TIMEOUT);
    }

    fn set_option(&self, name: c_int, value: u8) -> Result<()> {
        const OPTION_ID: c_int = 0;
        // SAFETY: the id is alive, and the option is one byte.
        check(unsafe { (self.calls().rdma_set_option)(self.0, OPTION_ID, name, &value, 1) })
            .map(drop)
    }

    pub fn listen(&self) -> Result<()> {
        // SAFETY: the id is alive. A backlog of 0 asks for the kernel's limit.
        check(unsafe { (self.calls().rdma_listen)(self.0, 0) }).map(drop)
    }

    pub fn resolve_address(&self, from: SocketAddr, to: SocketAddr) -> Result<()> {
        let (from, to) = (Sockaddr::new(from), Sockaddr::new(to));
        // SAFETY: the id is alive, and the addresses last through the call.
        check(unsafe { (self.calls().rdma_resolve_addr)(self.0, &from, &to, RESOLVE_MILLISECONDS) })
            .map(drop)
    }

    pub fn resolve_route(&self) -> Result<()> {
        // SAFETY: the id is alive.
        check(unsafe { (self.calls().rdma_resolve_route)(self.0, RESOLVE_MILLISECONDS) }).map(drop)
    }

    fn offer(
        &self,
        call: unsafe extern "C" fn(*mut RawId, *const Parameters) -> c_int,
        pair: &dyn QueuePair,
        reads: u8,
        data: &[u8],
    ) -> Result<()> {
        let parameters = Parameters {
            data: data.as_ptr(),
            data_len: data.len() as u8,
            responder_resources: reads,
            initiator_depth: reads,
            flow_control: 0,
            retry_count: RETRIES,
            rnr_retry_count: FOR_EVER,
            srq: 1,
            pair: pair.number(),
        };
        // SAFETY: the id is alive, and the parameters last through the call.
        check(unsafe { call(self.0, &parameters) }).map(drop)
    }

    /// With `other`, for a further pair on the path of a connection that is established.
    pub fn make_ready(&self, pair: &dyn QueuePair, other: Option<Counterpart>) -> Result<()> {
        let fill = |attributes: PairAttributes<'_>| {
            let (fill, mut mask) = (self.calls().rdma_init_qp_attr, 0);
            // SAFETY: the id is alive, and `attributes` borrows an `ibv_qp_attr`.
            check(unsafe { fill(self.0, attributes.as_ptr(), &mut mask) })
                .map_err(as_withdrawal)?;
            Ok(mask)
        };
        pair.make_ready(&fill, other)
    }

    pub fn connect(&self, pair: &dyn QueuePair, reads: u8, data: &[u8]) -> Result<()> {
        self.offer(self.calls().rdma_connect, pair, reads, data)
    }

    /// The pair has been made ready.
    pub fn accept(&self, pair: &dyn QueuePair, reads: u8) -> Result<()> {
        self.offer(self.calls().rdma_accept, pair, reads, &[])
    }

    /// The caller's last step, after `Step::Accepted`.
    pub fn establish(&self, pair: &dyn QueuePair) -> Result<()> {
        self.make_ready(pair, None)?;
        // SAFETY: the id is alive.
        check(unsafe { (self.calls().rdma_establish)(self.0) }).map(drop).map_err(as_withdrawal)
    }

    pub fn reject(self, data: &[u8]) {
        // SAFETY: the id is alive. A caller that has gone needs no reason.
        unsafe { (self.calls().rdma_reject)(self.0, data.as_ptr(), data.len() as u8) };
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is ours, and each of its events has been acknowledged.
        unsafe { (self.calls().rdma_destroy_id)(self.0) };
    }
}
