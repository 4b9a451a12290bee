//! The `udp` provider's `fid_ep`, and its shared contexts.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::call::{Call, Flags};
use super::context::Context;
use super::memory::Memory;
use super::message::{self, Messaging};
use super::{atomic, collective, naming, option, own_address, rma, tagged};
use crate::abi::*;
use crate::address::Address;
use crate::capi::handle::{Handle, array, counted, input, posted, status, table};
use crate::capi::object::{check_flags, ensure_unused, in_out, invalid, object, open};
use crate::capi::unsupported::{Longer, fid_ops, takes5};
use crate::endpoint::SharedTransmit;
use crate::endpoint::datagram::{Datagram, Receive, ReceiveQueue};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::limits::QUEUE_SIZE;
use crate::object::av::AddressVector;
use crate::object::counter::Counter;
use crate::object::cq::CompletionQueue;
use crate::object::domain::Domain;
use crate::object::event_queue::EventQueue;
use crate::object::{Held, Holdable};
use crate::proto::request::{SILENT, TxRequest};
use crate::provider::Provider::Udp;

/// A datagram is in the kernel when its call returns, and nothing more can be known of it.
const TRANSMIT_FLAGS: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE;
/// These change nothing.
const IDLE_FLAGS: u64 = FI_MORE | FI_MSG | FI_SEND | FI_RECV;

enum Role {
    Endpoint(Arc<Datagram>),
    SharedReceives(Arc<ReceiveQueue>),
}

pub struct Unreliable {
    role: Role,
    transmit_flags: AtomicU64,
    receive_flags: AtomicU64,
    /// Bound objects that the endpoint has no use for, but keeps open.
    events: OnceLock<Held<EventQueue>>,
    transmits: OnceLock<Held<SharedTransmit>>,
}

object!(Unreliable, fid_ep, fi_ops { bind: Some(bind), control: Some(control), ..fid_ops(close) });

static OPS: Longer<fi_ops_ep> = Longer::new(fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(get_option),
    setopt: Some(set_option),
    tx_ctx: Some(takes5),
    rx_ctx: Some(takes5),
    rx_size_left: Some(receives_left),
    tx_size_left: Some(transmits_left),
});

static NAMING_OPS: fi_ops_cm =
    fi_ops_cm { setname: Some(set_name), getname: Some(get_name), ..naming::NO_OPS };
pub(super) static MESSAGE_OPS: fi_ops_msg = message::ops::<Unreliable>();

impl Unreliable {
    fn publish(
        role: Role,
        (transmit, receive): (u64, u64),
        class: u32,
        context: *mut c_void,
    ) -> *mut fid_ep {
        let mut c = fid_ep {
            fid: Handle::<Self>::fid(class, context),
            ops: OPS.table(),
            cm: table(&NAMING_OPS),
            msg: table(&MESSAGE_OPS),
            // These answer `FI_ENOSYS` for a handle of this kind.
            rma: table(&rma::OPS),
            tagged: table(&tagged::OPS),
            atomic: table(&atomic::OPS),
            collective: table(&collective::OPS),
        };
        let object = Self {
            role,
            transmit_flags: (transmit & TRANSMIT_FLAGS).into(),
            receive_flags: (receive & FI_COMPLETION).into(),
            events: OnceLock::new(),
            transmits: OnceLock::new(),
        };
        super::traced::apply(&mut c);
        Handle::publish(c, object)
    }

    fn endpoint(&self) -> Result<&Arc<Datagram>> {
        match &self.role {
            Role::Endpoint(endpoint) => Ok(endpoint),
            Role::SharedReceives(_) => Err(Error::OPNOTSUPP),
        }
    }

    fn receives(&self) -> Result<Arc<ReceiveQueue>> {
        match &self.role {
            Role::Endpoint(endpoint) => endpoint.receives(),
            Role::SharedReceives(receives) => Ok(receives.clone()),
        }
    }

    /// The defaults of the one side that `flags` name, and the flags that it takes.
    fn defaults(&self, flags: u64) -> Result<(&AtomicU64, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&self.transmit_flags, TRANSMIT_FLAGS)),
            FI_RECV => Ok((&self.receive_flags, FI_COMPLETION)),
            _ => Err(invalid!(Udp, EpCtrl, "give one of FI_TRANSMIT and FI_RECV")),
        }
    }
}

impl Messaging for Unreliable {
    unsafe fn send_message(&self, call: Call, memory: Memory) -> Result<()> {
        let flags = match call.flags {
            Flags::Default(more) => self.transmit_flags.load(Relaxed) | more,
            Flags::Inject(more) => SILENT | more,
            Flags::Given(flags) => {
                let allowed = TRANSMIT_FLAGS | FI_REMOTE_CQ_DATA | IDLE_FLAGS;
                check_flags(Udp, "a send", flags, allowed).map(|()| flags)?
            }
        };
        let context = call.context.expose_provenance();
        let request = TxRequest { ctx: 0, to: call.to, context, flags, data: call.data };
        // SAFETY: the caller's promise.
        self.endpoint()?.send(&request, &unsafe { Context::addresses(memory) }?)
    }

    unsafe fn receive_message(
        &self,
        _: fi_addr_t,
        context: *mut c_void,
        flags: Option<u64>,
        memory: Memory,
    ) -> Result<()> {
        let flags = flags.unwrap_or_else(|| self.receive_flags.load(Relaxed));
        check_flags(Udp, "a receive", flags, FI_COMPLETION | FI_REMOTE_CQ_DATA | IDLE_FLAGS)?;
        // SAFETY: the caller's promise.
        let buffers = unsafe { Context::addresses(memory)?.into_mut() };
        self.receives()?.post(Receive { context: context.expose_provenance(), flags, buffers })
    }
}

fn is_wildcard(address: &Address) -> bool {
    address.ip().is_some_and(|socket| socket.ip().is_unspecified())
}

/// A socket at a wildcard goes by the address of its domain, as peers cannot send to a wildcard.
fn name_of(endpoint: &Datagram) -> Address {
    let address = endpoint.address();
    let is_same_family =
        |it: &SocketAddr| address.ip().is_some_and(|own| own.is_ipv4() == it.is_ipv4());
    let interface = endpoint.domain().source().and_then(Address::ip).filter(is_same_family);
    address.named_by(interface)
}

#[inline(never)]
pub fn open_endpoint(
    domain: &Arc<Domain>,
    info: &Info,
    context: *mut c_void,
) -> Result<*mut fid_ep> {
    if info.ep.r#type != FI_EP_DGRAM {
        return Err(invalid!(Udp, EpCtrl, "only datagram endpoints are offered"));
    }
    let address = match info.source() {
        Ok(Some(address)) if is_wildcard(&address) => address,
        _ => own_address(domain, info)?.ok_or(Error::INVAL)?,
    };
    let endpoint = Datagram::open(domain, &address, info.caps, info.domain.cq_data_size > 0)?;
    let defaults = (info.tx.op_flags, info.rx.op_flags);
    Ok(Unreliable::publish(Role::Endpoint(endpoint), defaults, FI_CLASS_EP, context))
}

pub unsafe extern "C" fn fi_srx_context(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let role = Role::SharedReceives(ReceiveQueue::new(Handle::<Arc<Domain>>::get(domain)?));
            let defaults = (0, attr.as_ref().map_or(0, |attr| attr.op_flags));
            Ok(Unreliable::publish(role, defaults, FI_CLASS_SRX_CTX, context))
        })
    }
}

unsafe extern "C" fn bind(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the program passes open handles or NULL.
    status(|| unsafe {
        let own = Handle::<Unreliable>::get(fid)?;
        let (endpoint, class) = (own.endpoint()?, input(other)?.fclass as u32);
        let allowed = match class {
            FI_CLASS_CQ => FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION,
            FI_CLASS_CNTR => super::TRANSMIT_CAPS | super::RECEIVE_CAPS,
            _ => 0,
        };
        check_flags(Udp, "this binding", flags, allowed)?;
        match class {
            FI_CLASS_AV => endpoint.bind_vector(Handle::<Arc<AddressVector>>::get(other)?),
            FI_CLASS_CQ => endpoint.bind_queue(Handle::<Arc<CompletionQueue>>::get(other)?, flags),
            FI_CLASS_CNTR => endpoint.bind_counter(Handle::<Arc<Counter>>::get(other)?, flags),
            FI_CLASS_EQ => {
                let queue = Held::new(Handle::<Arc<EventQueue>>::get(other)?);
                own.events.set(queue).or(Err(Error::INVAL))
            }
            FI_CLASS_STX_CTX => {
                let shared = Held::new(Handle::<Arc<SharedTransmit>>::get(other)?);
                own.transmits.set(shared).or(Err(Error::INVAL))
            }
            _ => match &Handle::<Unreliable>::get(other)?.role {
                Role::SharedReceives(receives) => endpoint.bind_receives(receives),
                Role::Endpoint(_) => Err(Error::INVAL),
            },
        }
    })
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let own = Handle::<Unreliable>::get(fid)?;
        let flags = || in_out(argument.cast::<u64>());
        match command {
            FI_ENABLE => own.endpoint().map_or(Ok(()), Datagram::enable),
            FI_GETOPSFLAG => {
                *flags()? = own.defaults(*flags()?)?.0.load(Relaxed);
                Ok(())
            }
            FI_SETOPSFLAG => {
                let (wanted, (defaults, allowed)) = (*flags()?, own.defaults(*flags()?)?);
                check_flags(Udp, "setting default flags", wanted, allowed | IDLE_FLAGS)?;
                defaults.store(wanted & allowed, Relaxed);
                Ok(())
            }
            _ => Err(Error::NOSYS),
        }
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |own: &Unreliable| match &own.role {
        Role::Endpoint(endpoint) => {
            endpoint.close();
            Ok(())
        }
        Role::SharedReceives(queue) => ensure_unused(Udp, "shared context", queue.users().count()),
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}

unsafe extern "C" fn get_name(fid: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        let endpoint = Handle::<Unreliable>::get(fid)?.endpoint()?;
        naming::copy_address_out(endpoint.domain(), &name_of(endpoint), buffer, len)
    })
}

unsafe extern "C" fn set_name(fid: *mut fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the program passes an open handle and `len` bytes.
    status(|| unsafe {
        let endpoint = Handle::<Unreliable>::get(fid)?.endpoint()?;
        let address = Address::from_bytes(array(name.cast(), len)?)?;
        address.ip().ok_or_else(|| invalid!(Udp, EpCtrl, "{address} is no IP address"))?;
        endpoint.set_address(&address)
    })
}

unsafe extern "C" fn cancel(fid: *mut fid, context: *mut c_void) -> ssize_t {
    posted(|| {
        // SAFETY: the program passes an open handle.
        unsafe { Handle::<Unreliable>::get(fid) }?.receives().map(|it| it.cancel(context.addr()))
    })
}

/// The one size that its options state.
///
/// # Safety
/// `fid` is NULL or an open handle.
unsafe fn size_option(fid: *mut fid, level: c_int, name: c_int) -> Result<usize> {
    // SAFETY: the caller's promise.
    match (level, name, unsafe { Handle::<Unreliable>::get(fid) }?.endpoint()) {
        (FI_OPT_ENDPOINT, FI_OPT_MAX_MSG_SIZE | FI_OPT_INJECT_MSG_SIZE, Ok(endpoint)) => {
            Ok(endpoint.largest_message())
        }
        _ => Err(Error::NOPROTOOPT),
    }
}

unsafe extern "C" fn get_option(
    fid: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        let size = size_option(fid, level, name)?.to_ne_bytes();
        option::copy_value_out(&size, value, in_out(len)?)
    })
}

unsafe extern "C" fn set_option(
    fid: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle and `len` bytes.
        let (most, value) =
            unsafe { (size_option(fid, level, name)?, array(value.cast::<u8>(), len)?) };
        let wanted = value.try_into().map(usize::from_ne_bytes);
        if wanted.is_ok_and(|wanted| wanted <= most) { Ok(()) } else { Err(Error::INVAL) }
    })
}

unsafe extern "C" fn transmits_left(ep: *mut fid_ep) -> ssize_t {
    // SAFETY: the program passes an open handle.
    counted(|| unsafe { Handle::<Unreliable>::get(ep) }?.receives().map(|_| QUEUE_SIZE))
}

unsafe extern "C" fn receives_left(ep: *mut fid_ep) -> ssize_t {
    // SAFETY: the program passes an open handle.
    counted(|| Ok(QUEUE_SIZE - unsafe { Handle::<Unreliable>::get(ep) }?.receives()?.len()))
}
