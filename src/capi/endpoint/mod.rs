//! `fid_ep`: opening, binding, enabling and closing. The data calls are in the modules below.

pub mod atomic;
mod atomic_operands;
mod call;
pub mod collective;
mod connected;
mod context;
pub mod datagram;
mod entry;
mod memory;
mod message;
mod naming;
mod option;
mod passive;
mod post;
mod profile;
mod rma;
mod scalable;
mod shared;
mod tagged;
mod traced;
pub mod trigger;

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use self::context::Context;
use self::context::Role;
pub use self::passive::fi_passive_ep;
pub use self::scalable::fi_scalable_ep;
pub use self::shared::{fi_srx_context, fi_stx_context};
pub use self::traced::kind_of;
use super::getinfo::read_info;
use super::handle::{Handle, input, output, status, table};
use super::object::{check_flags, ensure_unused, in_out, invalid, object};
use super::unsupported::fid_ops;
use crate::abi::*;
use crate::address::Address;
use crate::config::log::log;
use crate::config::settings;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::info::{Info, offer, shm_site};
use crate::limits::AUTH_KEY_SIZE;
use crate::object::Holdable;
use crate::object::av::AddressVector;
use crate::object::counter::Counter;
use crate::object::cq::CompletionQueue;
use crate::object::domain::Domain;
use crate::object::event_queue::EventQueue;
use crate::object::progress::Side;
use crate::proto::engine::Settings;
use crate::proto::sharding::Sharding;
use crate::provider::Provider;

object!(Context, fid_ep, FID_OPS);

const FID_OPS: fi_ops = fi_ops {
    bind: Some(bind),
    control: Some(control),
    ops_open: Some(profile::open),
    ..fid_ops(close)
};

const TRANSMIT_CAPS: u64 = FI_SEND | FI_READ | FI_WRITE;
const RECEIVE_CAPS: u64 = FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;

/// # Safety
/// `info` is NULL or a valid `fi_info`.
pub unsafe fn open(
    domain: &Arc<Domain>,
    info: *mut fi_info,
    context: *mut c_void,
) -> Result<*mut fid_ep> {
    // SAFETY: the caller's promise.
    let mut info = unsafe { read_info(info, domain.api_version()) }?;
    if domain.provider() == Provider::Udp {
        return datagram::open_endpoint(domain, &info, context);
    }
    check_type(domain.provider(), info.ep.r#type)?;
    if info.ep.r#type == FI_EP_MSG {
        return connected::open(domain, &mut info, context);
    }
    let endpoint = open_engine(domain, &info, (1, 1))?;
    Ok(publish(Context::new(endpoint, &info, Some(0), Some(0)), FI_CLASS_EP, context))
}

fn check_type(provider: Provider, kind: fi_ep_type) -> Result<()> {
    if offer::offers().iter().any(|it| it.provider == provider && it.best.ep.r#type == kind) {
        return Ok(());
    }
    Err(invalid!(provider, EpCtrl, "endpoint type {} is not offered", names::EP_TYPES.value(kind)))
}

#[inline(never)]
fn open_engine(domain: &Arc<Domain>, info: &Info, ports: (usize, usize)) -> Result<Arc<Endpoint>> {
    let (address, key) = (own_address(domain, info)?, auth_key(domain, info)?);
    let open = |address| Endpoint::open(domain, engine_settings(domain, info, ports), address, key);
    match open(address) {
        Err(Error::ADDRINUSE) if shm_site::is_preference(&info.src_addr) => open(None),
        opened => opened,
    }
}

fn auth_key<'a>(domain: &'a Domain, info: &'a Info) -> Result<&'a [u8]> {
    let provider = domain.provider();
    let auth_key = if info.ep_auth_key.is_empty() { domain.auth_key() } else { &info.ep_auth_key };
    if auth_key.len() > AUTH_KEY_SIZE {
        return Err(invalid!(provider, EpCtrl, "an auth_key has at most {AUTH_KEY_SIZE} bytes"));
    }
    Ok(auth_key)
}

/// Only tcp can hand a caller on to another shard, and `verbs` has none.
fn sharding(provider: Provider) -> Sharding {
    Sharding::among(if provider == Provider::Verbs { 1 } else { settings::SEP_SHARDS.get() })
}

fn engine_settings(
    domain: &Domain,
    info: &Info,
    (tx_contexts, rx_contexts): (usize, usize),
) -> Settings {
    let timeout = settings::PEER_TIMEOUT.get() as u64;
    Settings {
        caps: info.caps,
        order: info.tx.msg_order,
        has_rx_cq_data: info.has_rx_cq_data(),
        tx_contexts,
        rx_contexts,
        sharding: sharding(domain.provider()),
        peer_timeout: (timeout > 0).then(|| Duration::from_secs(timeout)),
        connect_timeout: Duration::from_secs(settings::CONNECT_TIMEOUT.get() as u64),
        unexpected_limit: settings::UNEXPECTED_LIMIT.get(),
        orphan_limit: settings::ORPHAN_LIMIT.get(),
    }
}

/// The address in the `fi_info`, or else any port at the domain's.
fn own_address(domain: &Domain, info: &Info) -> Result<Option<Address>> {
    let provider = domain.provider();
    let given = info.source().map_err(|_| invalid!(provider, EpCtrl, "src_addr is no address"))?;
    match given {
        Some(address) => naming::check_kind(domain, address).map(Some),
        None if provider == Provider::Shm => Ok(None),
        None => {
            let socket = domain.source().and_then(Address::ip);
            let mut any_port =
                socket.ok_or_else(|| invalid!(provider, EpCtrl, "the fi_info has no src_addr"))?;
            any_port.set_port(0);
            Ok(Some(Address::Ip(any_port)))
        }
    }
}

fn publish(object: Context, class: u32, context: *mut c_void) -> *mut fid_ep {
    let mut c = fid_ep {
        fid: Handle::<Context>::fid(class, context),
        ops: option::OPS.table(),
        cm: table(&naming::OPS),
        msg: table(&message::OPS),
        rma: table(&rma::OPS),
        tagged: table(&tagged::OPS),
        atomic: table(&atomic::OPS),
        collective: table(&collective::OPS),
    };
    traced::apply(&mut c);
    Handle::publish(c, object)
}

unsafe extern "C" fn bind(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the program passes open handles or NULL.
    status(|| unsafe {
        let own = Handle::<Context>::get(fid)?;
        let (endpoint, provider) = (&own.endpoint, own.provider());
        match own.role {
            // Programs written for libfabric's tcp give it the queue of its endpoints.
            Role::SharedReceive(_) if Handle::<Arc<CompletionQueue>>::get(other).is_ok() => {
                return check_flags(provider, "binding a completion queue", flags, FI_RECV);
            }
            Role::SharedReceive(_) => {
                let why = "a shared context uses its endpoints' objects";
                return Err(invalid!(provider, EpCtrl, "{why}"));
            }
            // The contexts of a scalable endpoint are set up one by one.
            Role::Part(..) => {}
            // Nothing that enabling did depends on these.
            _ if matches!(input(other)?.fclass as u32, FI_CLASS_CNTR | FI_CLASS_EQ) => {}
            _ if endpoint.is_enabled() => return Err(Error::OPBADSTATE),
            _ => {}
        }
        match input(other)?.fclass as u32 {
            FI_CLASS_AV if matches!(own.role, Role::Connected { .. }) => {
                // It has no use for one, but programs set up every kind of endpoint alike.
                Handle::<Arc<AddressVector>>::get(other).map(drop)
            }
            FI_CLASS_STX_CTX | FI_CLASS_SRX_CTX => {
                check_flags(provider, "binding a shared context", flags, FI_TRANSMIT | FI_RECV)?;
                shared::bind(own, other)
            }
            FI_CLASS_AV => {
                check_flags(provider, "binding an address vector", flags, 0)?;
                let vector = Handle::<Arc<AddressVector>>::get(other)?;
                own.shards().iter().try_for_each(|shard| shard.bind_vector(vector))
            }
            FI_CLASS_CQ => {
                let allowed = FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION;
                check_flags(provider, "binding a completion queue", flags, allowed)?;
                let queue = Handle::<Arc<CompletionQueue>>::get(other)?;
                endpoint.bind_queue(&own.sides(flags)?, queue, flags & FI_SELECTIVE_COMPLETION != 0)
            }
            FI_CLASS_CNTR => {
                check_flags(provider, "binding a counter", flags, TRANSMIT_CAPS | RECEIVE_CAPS)?;
                let sides = own.sides(flags)?;
                endpoint.bind_counter(&sides, Handle::<Arc<Counter>>::get(other)?, flags)
            }
            FI_CLASS_EQ => own.shards()[0].bind_events(Handle::<Arc<EventQueue>>::get(other)?),
            class => Err(invalid!(provider, EpCtrl, "an object of class {class} cannot be bound")),
        }
    })
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let own = Handle::<Context>::get(fid)?;
        match command {
            FI_ENABLE => enable(own),
            FI_GETOPSFLAG => {
                let flags = in_out(argument.cast::<u64>())?;
                *flags = own.default_flags(*flags)?.load(Relaxed);
                Ok(())
            }
            FI_SETOPSFLAG => own.set_default_flags(*input(argument.cast::<u64>())?),
            FI_GET_FD => {
                output(argument.cast::<c_int>())?.write(connected::socket(own)?);
                Ok(())
            }
            FI_GET_VAL | FI_SET_VAL => option::control(own, command, input(argument.cast())?),
            FI_JOIN_HINTED => collective::join(own, input(argument.cast())?),
            FI_ALIAS => {
                let wanted = input(argument.cast::<fi_alias>())?;
                let (result, alias) = (output(wanted.fid)?, own.alias());
                alias.set_default_flags(wanted.flags)?;
                result.write(publish(alias, own.c().fid.fclass as u32, own.c().fid.context).cast());
                Ok(())
            }
            _ => Err(Error::NOSYS),
        }
    })
}

fn enable(own: &Context) -> Result<()> {
    if matches!(own.role, Role::SharedReceive(_)) {
        return Ok(());
    }
    // With no modifier, a capability goes both ways.
    let is_used = |side: u64, of: u64| own.caps & side != 0 || own.caps & of == 0;
    let transmits = is_used(TRANSMIT_CAPS, TRANSMIT_CAPS | RECEIVE_CAPS);
    let receives = own.caps & (FI_MSG | FI_TAGGED) != 0 && is_used(FI_RECV, FI_SEND | FI_RECV);
    let needed = [
        own.tx_context.filter(|_| transmits).map(Side::Transmit),
        own.rx_context.filter(|_| receives).map(Side::Receive),
    ];
    for side in needed.into_iter().flatten() {
        if !own.endpoint.is_observed(side)? {
            log!(
                Warn,
                own.provider(),
                EpCtrl,
                "cannot enable: no completion queue is bound for {side:?}"
            );
            return Err(Error::NOCQ);
        }
    }
    own.with_events(|| own.shards().iter().try_for_each(Endpoint::enable))
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |own: &Context| {
        let Some(aliases) = own.open_aliases() else { return Ok(()) };
        let dependants = match &own.role {
            Role::Scalable(scalable) => scalable.open_contexts(),
            Role::SharedReceive(shared) => shared.users().count(),
            _ => 0,
        };
        ensure_unused(own.provider(), "endpoint", aliases + dependants)?;
        if let Role::Connected { request: Some(handle) } = own.role
            && let Some(request) = passive::take_request(handle, &own.endpoint)
        {
            request.reject(&[]);
        }
        match &own.role {
            Role::Part(scalable, side) => scalable.close_context(own, *side),
            _ => Endpoint::close(own.shards()),
        }
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
