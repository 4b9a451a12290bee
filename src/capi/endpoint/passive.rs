//! `fid_pep`, and the handles that a `fi_info` may carry.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::Arc;

use parking_lot::Mutex;

use super::naming::{self, copy_name_out};
use super::option::copy_value_out;
use crate::abi::*;
use crate::address::Address;
use crate::capi::getinfo::{Abi, OwnedInfo, read_info};
use crate::capi::handle::{Handle, array, input, status, table};
use crate::capi::object::{check_flags, in_out, invalid, object, open};
use crate::capi::unsupported::{Longer, fid_ops, takes1, takes2, takes5};
use crate::endpoint::{ConnectionRequest, Endpoint, Passive};
use crate::error::{Error, Result};
use crate::info::{Info, domain_address};
use crate::limits::CONNECTION_DATA_SIZE;
use crate::object::event_queue::{Event, EventQueue};
use crate::object::fabric::Fabric;
use crate::provider::Provider;
use crate::sys::fork::PerProcess;

struct Listener {
    passive: Arc<Passive>,
    info: Pattern,
}

/// What the `fi_info` of each request starts from.
#[derive(Clone)]
struct Pattern(Info);

// SAFETY: an `Info` owns its parts, and the pointers in it are never followed.
unsafe impl Send for Pattern {}

object!(Listener, fid_pep, fi_ops { bind: Some(bind), control: Some(control), ..fid_ops(close) });

static OPS: Longer<fi_ops_ep> = Longer::new(fi_ops_ep { getopt: Some(get_option), ..NO_DATA_OPS });

/// The table of an object that has no operations to cancel and no options.
pub const NO_DATA_OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(takes2),
    getopt: Some(no_option),
    setopt: Some(no_option),
    tx_ctx: Some(takes5),
    rx_ctx: Some(takes5),
    rx_size_left: Some(takes1),
    tx_size_left: Some(takes1),
};

static CM_OPS: fi_ops_cm = fi_ops_cm {
    setname: Some(set_name),
    getname: Some(get_name),
    listen: Some(listen),
    reject: Some(reject),
    ..naming::NO_OPS
};

/// The `fid` that stands for a request.
struct RequestFid(fid);

// SAFETY: nothing writes to it, and its one pointer is to a static.
unsafe impl Send for RequestFid {}

struct Pending {
    _fid: Box<RequestFid>,
    request: ConnectionRequest,
    /// The address of the passive endpoint's handle, or of the `Endpoint` opened to accept it.
    owner: usize,
}

/// By address. Programs keep a `fi_info` after its handle has gone, so none is ever followed.
#[derive(Default)]
struct Handles {
    passive: HashMap<usize, Arc<Passive>>,
    requests: HashMap<usize, Pending>,
}

static HANDLES: PerProcess<Mutex<Handles>> = PerProcess::new();
static REQUEST_OPS: fi_ops = fid_ops(close_request);

/// What the handle in the `fi_info` of a new connected endpoint gives it.
pub enum Inheritance {
    Nothing,
    /// That of a passive endpoint.
    Address(Address),
    /// A request, which came to this address.
    Request(Address),
}

pub fn inherit(provider: Provider, handle: *mut fid) -> Result<Inheritance> {
    let handles = HANDLES.get().lock();
    if let Some(pending) = handles.requests.get(&handle.addr()) {
        return Ok(Inheritance::Request(pending.request.own_address.clone()));
    }
    let passive = handles.passive.get(&handle.addr()).cloned();
    drop(handles);
    match passive {
        Some(passive) => {
            Ok(passive.give_up_address()?.map_or(Inheritance::Nothing, Inheritance::Address))
        }
        None if handle.is_null() => Ok(Inheritance::Nothing),
        None => Err(invalid!(provider, EpCtrl, "the fi_info's handle has been answered or closed")),
    }
}

/// From now on the request lasts as long as the endpoint, not the passive endpoint.
pub fn assign_request(handle: usize, endpoint: &Arc<Endpoint>) {
    if let Some(pending) = HANDLES.get().lock().requests.get_mut(&handle) {
        pending.owner = Arc::as_ptr(endpoint).addr();
    }
}

/// The socket of the request that `take_request` would give.
pub fn socket_of(handle: usize, endpoint: &Arc<Endpoint>) -> Option<c_int> {
    let requests = &HANDLES.get().lock().requests;
    let pending = requests.get(&handle).filter(|it| it.owner == Arc::as_ptr(endpoint).addr())?;
    Some(pending.request.socket())
}

/// The request that an endpoint was opened for, unless it has been answered.
pub fn take_request(handle: usize, endpoint: &Arc<Endpoint>) -> Option<ConnectionRequest> {
    let requests = &mut HANDLES.get().lock().requests;
    requests.get(&handle).filter(|pending| pending.owner == Arc::as_ptr(endpoint).addr())?;
    requests.remove(&handle).map(|pending| pending.request)
}

pub unsafe extern "C" fn fi_passive_ep(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    result: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let fabric: &Arc<Fabric> = Handle::get(fabric)?;
            let (provider, info) = (fabric.provider(), read_info(info, fabric.api_version())?);
            super::check_type(provider, FI_EP_MSG).or(Err(Error::NOSYS))?;
            if info.ep.r#type != FI_EP_MSG {
                return Err(invalid!(provider, EpCtrl, "a passive endpoint is of type FI_EP_MSG"));
            }
            let key =
                if info.ep_auth_key.is_empty() { &info.domain_auth_key } else { &info.ep_auth_key };
            let interface = domain_address(&info).ok().flatten().and_then(|it| it.ip());
            let passive = Arc::new(Passive::new(fabric, key, interface)?);
            let source =
                info.source().map_err(|_| invalid!(provider, EpCtrl, "src_addr is no address"))?;
            source.map_or(Ok(()), |address| passive.set_address(&address))?;
            let fid = Handle::<Listener>::fid(FI_CLASS_PEP, context);
            let c = fid_pep { fid, ops: OPS.table(), cm: table(&CM_OPS) };
            let handle =
                Handle::publish(c, Listener { passive: passive.clone(), info: Pattern(info) });
            HANDLES.get().lock().passive.insert(handle.addr(), passive);
            Ok(handle)
        })
    }
}

impl Pattern {
    fn announce(
        &self,
        (pep, abi): (usize, Abi),
        request: ConnectionRequest,
        data: &[u8],
    ) -> Result<Event> {
        let fid =
            fid { fclass: FI_CLASS_CONNREQ as usize, ops: table(&REQUEST_OPS), ..fid::default() };
        let mut fid = Box::new(RequestFid(fid));
        let info = Info {
            handle: &raw mut fid.0,
            src_addr: request.own_address.to_bytes().to_vec(),
            dest_addr: request.peer_address.to_bytes().to_vec(),
            ..self.0.clone()
        };
        let entry = OwnedInfo::new(&info, abi)?.into_raw().expose_provenance();
        let pending = Pending { _fid: fid, request, owner: pep };
        HANDLES.get().lock().requests.insert(info.handle.addr(), pending);
        Ok(Event::connection(FI_CONNREQ, pep, entry, data))
    }
}

unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle.
        let own = unsafe { Handle::<Listener>::get(pep) }?;
        let abi = Abi::of_api(own.passive.fabric().api_version());
        let (pattern, origin) = (own.info.clone(), (pep.expose_provenance(), abi));
        own.passive.listen(Box::new(move |request, data| pattern.announce(origin, request, data)))
    })
}

fn reject_request(handle: *mut fid, data: &[u8]) -> Result<()> {
    let pending = HANDLES.get().lock().requests.remove(&handle.addr()).ok_or(Error::INVAL)?;
    pending.request.reject(data);
    Ok(())
}

unsafe extern "C" fn reject(
    pep: *mut fid_pep,
    handle: *mut fid,
    data: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle and `len` bytes.
        let (own, data) = unsafe { (Handle::<Listener>::get(pep)?, array(data.cast(), len)?) };
        reject_request(handle, data).map_err(|_| {
            invalid!(own.passive.fabric().provider(), EpCtrl, "that is no unanswered request")
        })
    })
}

unsafe extern "C" fn close_request(handle: *mut fid) -> c_int {
    status(|| reject_request(handle, &[]))
}

unsafe extern "C" fn get_name(fid: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        copy_name_out(&Handle::<Listener>::get(fid)?.passive.address()?.to_bytes(), buffer, len)
    })
}

unsafe extern "C" fn set_name(fid: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the program passes an open handle and `len` bytes.
    status(|| unsafe {
        let address = Address::from_bytes(array(name.cast::<u8>(), len)?)?;
        Handle::<Listener>::get(fid)?.passive.set_address(&address)
    })
}

unsafe extern "C" fn no_option<V, L>(_: *mut fid, _: c_int, _: c_int, _: V, _: L) -> c_int {
    status(|| Err(Error::NOPROTOOPT))
}

unsafe extern "C" fn get_option(
    _: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| match (level, name) {
        // SAFETY: the program passes valid pointers or NULL.
        (FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE) => unsafe {
            copy_value_out(&CONNECTION_DATA_SIZE.to_ne_bytes(), value, in_out(len)?)
        },
        _ => Err(Error::NOPROTOOPT),
    })
}

unsafe extern "C" fn bind(fid: *mut fid, queue: *mut fid, flags: u64) -> c_int {
    // SAFETY: the program passes open handles or NULL.
    status(|| unsafe {
        let passive = &Handle::<Listener>::get(fid)?.passive;
        check_flags(passive.fabric().provider(), "fi_pep_bind", flags, 0)?;
        passive.bind(Handle::<Arc<EventQueue>>::get(queue)?)
    })
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let passive = &Handle::<Listener>::get(fid)?.passive;
        match command {
            FI_BACKLOG => {
                let backlog = usize::try_from(*input(argument.cast::<c_int>())?);
                // As with sockets, a backlog of zero still lets one caller in.
                passive.set_backlog(backlog.or(Err(Error::INVAL))?.max(1))
            }
            _ => Err(Error::NOSYS),
        }
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |own: &Listener| {
        for unread in own.passive.close(fid.addr()) {
            // SAFETY: `announce` made the entry and its `fi_info`, and nobody else has seen either.
            unsafe {
                let info = unread.bytes.as_ptr().add(offset_of!(fi_eq_cm_entry, info));
                drop(OwnedInfo::from_raw(info.cast::<*mut fi_info>().read_unaligned()));
            }
        }
        let mut handles = HANDLES.get().lock();
        handles.passive.remove(&fid.addr());
        let unanswered = handles.requests.extract_if(|_, pending| pending.owner == fid.addr());
        unanswered.for_each(|(_, pending)| pending.request.reject(&[]));
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
