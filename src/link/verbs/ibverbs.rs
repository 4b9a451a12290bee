//! `Card` and `QueuePair` on libibverbs. Only the types come from the bindings: calling their functions
//! would make the library need libibverbs in order to load.

mod events;
mod fork_safety;
mod protection;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};

use ibverbs_sys::*;
use parking_lot::Mutex;

use self::events::Events;
use self::protection::ProtectionDomain;
use super::Outcome;
use super::card::{
    Attributes, Card, Completion, Counterpart, NUMBER_MASK, Operation, Port, Purpose, QueuePair,
    Side, Sizes,
};
use super::library::functions;
use super::manager::LentFd;
use crate::error::{Error, Result};
use crate::link::api::LaneError;
use crate::mem::{Backing, Grant, Protection, Registration, Serial, Sge, cache, kept};
use crate::sys::fd::Fd;
use crate::sys::fork::PerProcess;
use crate::sys::poll::Timer;

functions!(Functions in "libibverbs.so.1" {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
    fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(*mut ibv_async_event);
    fn ibv_event_type_str(ibv_event_type) -> *const c_char;
});

// Since rdma-core 28. It leaves out an optional flag that the kernel does not know.
functions!(OptionalFlagFunctions in "libibverbs.so.1" {
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
});

// Since rdma-core 34.
functions!(DmabufFunctions in "libibverbs.so.1" {
    fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
});

const POLL_BATCH: usize = 16;
/// No call tells how much a device takes inline, so these are tried in turn.
const INLINE_SIZES: [u32; 4] = [220, 92, 44, 0];
/// 0.64 ms between tries while a receiver has no buffer. rdma_cm's own choice is 655 ms.
const RECEIVER_NOT_READY_TIMER: u8 = 12;
const REFUSALS: [ibv_wc_status::Type; 3] = [
    ibv_wc_status::IBV_WC_REM_ACCESS_ERR,
    ibv_wc_status::IBV_WC_REM_INV_REQ_ERR,
    ibv_wc_status::IBV_WC_REM_OP_ERR,
];

/// An object of libibverbs, with the function that destroys it.
struct Owned<T>(NonNull<T>, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    fn new(made: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> Result<Self> {
        NonNull::new(made).map(|made| Self(made, destroy)).ok_or_else(Error::last_os_error)
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the object holds its owner, and so has gone first.
        unsafe { self.1(self.raw()) };
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::from_code(status)) }
}

struct Device {
    events: Events,
    context: Owned<ibv_context>,
}

impl Device {
    #[inline]
    fn raw(&self) -> *mut ibv_context {
        self.context.raw()
    }
}

type OpenDevices = Vec<(String, Weak<Device>)>;

/// librdmacm opens each device too, but a forked child would inherit that copy and share it.
fn open_device(calls: &Functions, name: &str) -> Result<Arc<Device>> {
    static OPEN: PerProcess<Mutex<OpenDevices>> = PerProcess::new();
    let mut open = OPEN.get().lock();
    open.retain(|(_, device)| device.strong_count() > 0);
    if let Some(device) = open.iter().filter(|it| it.0 == name).find_map(|it| it.1.upgrade()) {
        return Ok(device);
    }
    // SAFETY: the list holds `count` devices until it is freed.
    let device = unsafe {
        let mut count = 0;
        let list = NonNull::new((calls.ibv_get_device_list)(&mut count)).ok_or(Error::NODEV)?;
        let is_it = |device: &&*mut ibv_device| {
            CStr::from_ptr((calls.ibv_get_device_name)(**device)).to_bytes() == name.as_bytes()
        };
        let found = std::slice::from_raw_parts(list.as_ptr(), count as usize).iter().find(is_it);
        let device = found
            .ok_or(Error::NODEV)
            .and_then(|&found| Owned::new((calls.ibv_open_device)(found), calls.ibv_close_device));
        (calls.ibv_free_device_list)(list.as_ptr());
        let context = device?;
        Arc::new(Device { events: Events::new(name, (*context.raw()).async_fd), context })
    };
    open.push((name.into(), Arc::downgrade(&device)));
    Ok(device)
}

/// The fields are in the order in which they must be destroyed.
struct Objects {
    receive_queue: Option<Owned<ibv_srq>>,
    /// By `Side`.
    completions: [Owned<ibv_cq>; 2],
    event_fd: LentFd,
    events: Owned<ibv_comp_channel>,
    protection: Arc<ProtectionDomain>,
    device: Arc<Device>,
    calls: &'static Functions,
    sizes: Sizes,
    /// Each of the endpoint's own registrations holds it.
    registrations: Arc<()>,
}

/// Cached registrations would keep the device open, and their keys would outlive the endpoint.
impl Drop for Objects {
    fn drop(&mut self) {
        cache::forget(self.protection.id());
    }
}

pub fn open(port: &Port, domain: Serial, wanted: Sizes) -> Outcome<Box<dyn Card>> {
    let calls = Functions::get()?;
    let objects = kept::make_room(|| Objects::new(calls, port, domain, wanted));
    let doing = format!("cannot make queues on {}", port.device);
    Ok(Box::new(Arc::new(objects.map_err(|error| super::shortage(&doing, error))?)))
}

fn fit(wanted: Sizes, device: &ibv_device_attr, port: &ibv_port_attr) -> Sizes {
    let least = |wanted: usize, limits: &[c_int]| {
        limits.iter().fold(wanted, |least, &limit| least.min(limit.max(0) as usize))
    };
    let reads = [device.max_qp_rd_atom, device.max_qp_init_rd_atom];
    let has_shared_queue = device.max_srq > 0 && device.max_srq_wr > 0;
    let (shared, own) =
        if has_shared_queue { (wanted.receives, 0) } else { (0, wanted.receives_per_pair) };
    let receives_per_pair = least(own, &[device.max_qp_wr]);
    let in_all = least(receives_per_pair * wanted.receiving_pairs, &[device.max_cqe]);
    Sizes {
        receives: least(shared, &[device.max_srq_wr, device.max_cqe]),
        receives_per_pair,
        receiving_pairs: in_all.checked_div(receives_per_pair).unwrap_or(0),
        work_per_pair: least(wanted.work_per_pair, &[device.max_qp_wr]),
        work: least(wanted.work, &[device.max_cqe]),
        reads: least(wanted.reads.into(), &reads) as u8,
        piece: wanted.piece.min(port.max_msg_sz as usize),
        registrations: least(wanted.registrations, &[device.max_mr]),
    }
}

impl Objects {
    fn new(calls: &'static Functions, port: &Port, domain: Serial, wanted: Sizes) -> Result<Self> {
        let device = open_device(calls, &port.device)?;
        let (mut limits, mut port_limits) = Default::default();
        // SAFETY: each call gets live objects, and structures that last through it.
        unsafe {
            let context = device.raw();
            check((calls.ibv_query_device)(context, &mut limits))?;
            check((calls.ibv_query_port)(context, port.number, &mut port_limits))?;
            let sizes = fit(wanted, &limits, &port_limits);
            let protection = ProtectionDomain::of(domain, &device, calls)?;
            let events = (calls.ibv_create_comp_channel)(context);
            let events = Owned::new(events, calls.ibv_destroy_comp_channel)?;
            let queue = |len: usize| {
                let queue =
                    (calls.ibv_create_cq)(context, len as c_int, ptr::null_mut(), events.raw(), 0);
                Owned::new(queue, calls.ibv_destroy_cq)
            };
            let receives = sizes.receives + sizes.receives_per_pair * sizes.receiving_pairs;
            let completions = [queue(sizes.work)?, queue(receives)?];
            let attr = ibv_srq_attr { max_wr: sizes.receives as u32, max_sge: 1, srq_limit: 0 };
            let mut attr = ibv_srq_init_attr { attr, ..Default::default() };
            let receive_queue = (sizes.receives > 0).then(|| {
                Owned::new(
                    (calls.ibv_create_srq)(protection.raw(), &mut attr),
                    calls.ibv_destroy_srq,
                )
            });
            Ok(Self {
                receive_queue: receive_queue.transpose()?,
                completions,
                event_fd: LentFd::new((*events.raw()).fd),
                events,
                protection,
                device,
                calls,
                sizes,
                registrations: Arc::default(),
            })
        }
    }

    fn shared_queue(&self) -> *mut ibv_srq {
        self.receive_queue.as_ref().map_or(ptr::null_mut(), Owned::raw)
    }

    /// The data path is inline in C, and so has no exported functions.
    #[inline]
    fn driver(&self) -> &ibv_context_ops {
        // SAFETY: the table does not change while the device is open.
        unsafe { &(*self.device.raw()).ops }
    }
}

const EVERY_DRIVER_HAS_IT: &str = "a driver has the whole data path";

fn segment(piece: Sge) -> ibv_sge {
    ibv_sge { addr: piece.address, length: piece.len as u32, lkey: piece.key }
}

type PostReceive<T> =
    unsafe extern "C" fn(*mut T, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

impl<T> Owned<T> {
    #[inline]
    fn post_receive(&self, post: PostReceive<T>, id: u64, buffer: Sge) -> Result<()> {
        let sg_list = &mut segment(buffer);
        let mut request = ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list, num_sge: 1 };
        // SAFETY: the queue is alive, the request lasts through the call, and the card checks the key.
        check(unsafe { post(self.raw(), &mut request, &mut ptr::null_mut()) })
    }
}

#[cold]
fn explain(status: ibv_wc_status::Type, vendor_code: u32) -> Box<LaneError> {
    Box::new(match status {
        ibv_wc_status::IBV_WC_RETRY_EXC_ERR => {
            LaneError::new(Error::TIMEDOUT, "its RDMA device has stopped answering")
        }
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => {
            LaneError::new(Error::CONNRESET, "it withdrew its memory in the middle of a transfer")
        }
        ibv_wc_status::IBV_WC_WR_FLUSH_ERR => {
            LaneError::new(Error::CONNRESET, "the RDMA connection has broken")
        }
        _ => {
            let codes = format_args!("ibv_wc_status {status}, vendor code {vendor_code:#x}");
            LaneError::new(Error::IO, format!("the RDMA device reported {codes}"))
        }
    })
}

impl Card for Arc<Objects> {
    fn sizes(&self) -> Sizes {
        self.sizes
    }

    fn register(&self, memory: Grant, backing: Backing<'_>) -> Result<Box<dyn Registration>> {
        if Arc::strong_count(&self.registrations) > self.sizes.registrations {
            return Err(Error::AGAIN);
        }
        self.protection.register(memory, backing, Some(self.registrations.clone()))
    }

    fn protection(&self) -> Arc<dyn Protection> {
        Arc::new(self.protection.clone())
    }

    fn takes_dmabuf(&self) -> bool {
        DmabufFunctions::get().is_ok_and(|calls| {
            // SAFETY: the domain is alive, and with no descriptor nothing is registered.
            let region =
                unsafe { (calls.ibv_reg_dmabuf_mr)(self.protection.raw(), 0, 1, 0, -1, 0) };
            // Only a driver that has the feature gets as far as the descriptor.
            region.is_null() && Error::last_os_error().code() == libc::EBADF
        })
    }

    fn create_pair(&self, purpose: Purpose) -> Result<Box<dyn QueuePair>> {
        let has_frames = purpose == Purpose::Frames;
        let sends = if purpose == Purpose::Target { 1 } else { self.sizes.work_per_pair };
        // Some drivers refuse an empty queue.
        let receives = if has_frames { self.sizes.receives_per_pair } else { 1 };
        let create = |max_inline_data| {
            let mut attr = ibv_qp_init_attr {
                send_cq: self.completions[Side::Send as usize].raw(),
                recv_cq: self.completions[Side::Receive as usize].raw(),
                srq: if has_frames { self.shared_queue() } else { ptr::null_mut() },
                cap: ibv_qp_cap {
                    max_send_wr: sends as u32,
                    max_send_sge: 1,
                    max_inline_data,
                    max_recv_wr: receives as u32,
                    max_recv_sge: (receives > 0).into(),
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the objects are alive, and the pair will hold them.
            let pair = unsafe { (self.calls.ibv_create_qp)(self.protection.raw(), &mut attr) };
            let pair = Owned::new(pair, self.calls.ibv_destroy_qp)?;
            let inline_limit = max_inline_data as usize;
            Ok(IbvQueuePair { pair, purpose, inline_limit, objects: self.clone() })
        };
        let first = |made: Result<_>, size| made.or_else(|_| create(size));
        let sizes = INLINE_SIZES.into_iter().filter(|&size| has_frames || size == 0);
        Ok(Box::new(sizes.fold(Err(Error::INVAL), first)?))
    }

    fn post_receive(&self, id: u64, buffer: Sge) -> Result<()> {
        let queue = self.receive_queue.as_ref().ok_or(Error::OPNOTSUPP)?;
        queue.post_receive(self.driver().post_srq_recv.expect(EVERY_DRIVER_HAS_IT), id, buffer)
    }

    fn poll(&self, side: Side, completions: &mut Vec<Completion>) -> bool {
        let mut batch = [MaybeUninit::<ibv_wc>::uninit(); POLL_BATCH];
        let poll = self.driver().poll_cq.expect(EVERY_DRIVER_HAS_IT);
        let (queue, batch) = (self.completions[side as usize].raw(), batch.as_mut_ptr().cast());
        // SAFETY: the driver fills as many entries as it returns.
        let found: &[ibv_wc] = unsafe {
            let count = poll(queue, POLL_BATCH as c_int, batch).max(0);
            std::slice::from_raw_parts(batch, count as usize)
        };
        completions.extend(found.iter().map(|entry| Completion {
            id: entry.wr_id(),
            pair: entry.qp_num,
            len: entry.len(),
            fault: entry.error().map(|(status, vendor_code)| explain(status, vendor_code)),
            is_refusal: entry.error().is_some_and(|(status, _)| REFUSALS.contains(&status)),
        }));
        found.len() == POLL_BATCH
    }

    fn arm(&self) {
        let arm = self.driver().req_notify_cq.expect(EVERY_DRIVER_HAS_IT);
        for queue in &self.completions {
            // SAFETY: the queue is alive.
            unsafe { arm(queue.raw(), 0) };
        }
    }

    fn take_events(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and does not block, and it names one of our queues.
        unsafe {
            while (self.calls.ibv_get_cq_event)(self.events.raw(), &mut queue, &mut context) == 0 {
                (self.calls.ibv_ack_cq_events)(queue, 1);
            }
        }
    }

    fn event_fd(&self) -> RawFd {
        self.event_fd.raw()
    }

    fn watch_device(&self, alarm: Arc<Timer>) -> Result<Fd> {
        self.device.events.watch(self, alarm)
    }

    fn check_device(&self) -> Result<(), LaneError> {
        self.device.events.check(self)
    }
}

struct IbvQueuePair {
    pair: Owned<ibv_qp>,
    purpose: Purpose,
    inline_limit: usize,
    objects: Arc<Objects>,
}

impl IbvQueuePair {
    fn modify(&self, mut attr: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the pair is alive, and the attributes last through the call.
        check(unsafe { (self.objects.calls.ibv_modify_qp)(self.pair.raw(), &mut attr, mask) })
    }
}

impl QueuePair for IbvQueuePair {
    fn number(&self) -> u32 {
        // SAFETY: the pair is alive.
        unsafe { (*self.pair.raw()).qp_num }
    }

    fn inline_limit(&self) -> usize {
        self.inline_limit
    }

    fn make_ready(&self, attributes: Attributes<'_>, other: Option<Counterpart>) -> Result<()> {
        use ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
        let reads = self.objects.sizes.reads;
        [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS].into_iter().try_for_each(|qp_state| {
            let mut attr = ibv_qp_attr { qp_state, ..Default::default() };
            let mask = attributes((&mut attr).into())?;
            attr.max_rd_atomic = attr.max_rd_atomic.min(reads);
            attr.max_dest_rd_atomic = attr.max_dest_rd_atomic.min(reads);
            attr.min_rnr_timer = RECEIVER_NOT_READY_TIMER;
            if let Some(Counterpart { number, first_packet }) = other {
                attr.dest_qp_num = number & NUMBER_MASK;
                (attr.rq_psn, attr.sq_psn) =
                    (first_packet & NUMBER_MASK, first_packet & NUMBER_MASK);
            }
            if self.purpose == Purpose::Initiator {
                attr.qp_access_flags = 0;
            }
            self.modify(attr, mask)
        })
    }

    fn post(&self, id: u64, operation: Operation<'_>, signalled: bool) -> Result<()> {
        use ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND};
        let mut request = ibv_send_wr { wr_id: id, ..Default::default() };
        let (opcode, local, remote) = match operation {
            Operation::Inline(bytes) => {
                request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
                let address = bytes.as_ptr().expose_provenance() as u64;
                (IBV_WR_SEND, Sge { address, len: bytes.len(), key: 0 }, Sge::default())
            }
            Operation::Send(local) => (IBV_WR_SEND, local, Sge::default()),
            Operation::Read { local, remote } => (IBV_WR_RDMA_READ, local, remote),
            Operation::Write { local, remote } => (IBV_WR_RDMA_WRITE, local, remote),
        };
        if signalled {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        let mut segment = segment(local);
        // To some cards, a segment of no bytes is one of 2 GiB.
        (request.sg_list, request.num_sge) = (&mut segment, (local.len > 0).into());
        request.opcode = opcode;
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (remote.address, remote.key);
        let post = self.objects.driver().post_send.expect(EVERY_DRIVER_HAS_IT);
        // SAFETY: the request and any inline bytes last through the call; the card checks keys.
        check(unsafe { post(self.pair.raw(), &mut request, &mut ptr::null_mut()) })
    }

    fn post_receive(&self, id: u64, buffer: Sge) -> Result<()> {
        let post = self.objects.driver().post_recv.expect(EVERY_DRIVER_HAS_IT);
        self.pair.post_receive(post, id, buffer)
    }

    fn refuse_access(&self) {
        // Halting refuses too, but in silence, and the peer would take that for a broken path.
        if self
            .modify(Default::default(), ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS.0 as c_int)
            .is_err()
        {
            self.halt();
        }
    }

    fn next_packet(&self) -> Option<(u32, usize)> {
        let (mut attr, mut made) = Default::default();
        let mask = (ibv_qp_attr_mask::IBV_QP_RQ_PSN | ibv_qp_attr_mask::IBV_QP_PATH_MTU).0 as c_int;
        let query = self.objects.calls.ibv_query_qp;
        // SAFETY: the pair is alive, and the structures last through the call.
        check(unsafe { query(self.pair.raw(), &mut attr, mask, &mut made) }).ok()?;
        (IBV_MTU_256..=IBV_MTU_4096)
            .contains(&attr.path_mtu)
            .then(|| (attr.rq_psn & NUMBER_MASK, 128 << attr.path_mtu))
    }

    fn halt(&self) {
        let attr = ibv_qp_attr { qp_state: ibv_qp_state::IBV_QPS_ERR, ..Default::default() };
        // It fails only on a device that has stopped altogether.
        let _ = self.modify(attr, ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int);
    }
}

/// How the Makefile and the tests tell that a library has this link. The optimiser may break up
/// any other text.
#[used]
static MARK: [u8; 15] = *b"weft-with-verbs";
