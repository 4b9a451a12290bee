//! `fi_domain` and the operations of a domain.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::domain_option::{self, with_getopt, with_setopt};
use super::getinfo::{opened, read_info};
use super::handle::{Handle, input, status, table};
use super::object::{check_flags, ensure_unused, invalid, object, open};
use super::unsupported::{Longer, fid_ops, takes4, takes5};
use super::{av, counter, endpoint, poll_set, region};
use crate::abi::*;
use crate::config;
use crate::error::{Error, Result};
use crate::info::names::has_part;
use crate::info::{Info, domain_address, domain_rails};
use crate::limits::AUTH_KEY_SIZE;
use crate::link::fallback;
use crate::object::Holdable;
use crate::object::domain::{Domain, DomainSettings};
use crate::object::event_queue::EventQueue;
use crate::object::fabric::Fabric;
use crate::provider::{self, Provider};
use crate::sys::lock::OneAtATime;

object!(Arc<Domain>, fid_domain, FID_OPS);

const FID_OPS: fi_ops = fi_ops {
    bind: Some(bind),
    control: Some(control),
    ops_set: Some(super::hmem_options::set_domain_ops),
    ..fid_ops(close)
};

static OPS: Longer<fi_ops_domain> = Longer::new(COMMON_OPS);

const COMMON_OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::fi_av_open),
    cq_open: Some(with_getopt::<Domain>()),
    endpoint: Some(with_setopt::<Domain>()),
    scalable_ep: Some(endpoint::fi_scalable_ep),
    cntr_open: Some(counter::fi_cntr_open),
    poll_open: Some(poll_set::fi_poll_open),
    stx_ctx: Some(endpoint::fi_stx_context),
    srx_ctx: Some(endpoint::fi_srx_context),
    query_atomic: Some(endpoint::atomic::fi_query_atomic),
    query_collective: Some(endpoint::collective::fi_query_collective),
    endpoint2: Some(fi_endpoint2),
};

static DATAGRAM_OPS: Longer<fi_ops_domain> = Longer::new(fi_ops_domain {
    scalable_ep: Some(takes4),
    srx_ctx: Some(endpoint::datagram::fi_srx_context),
    query_atomic: Some(takes5),
    query_collective: Some(takes4),
    ..COMMON_OPS
});

pub unsafe extern "C" fn fi_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { fi_domain2(fabric, info, domain, 0, context) }
}

pub unsafe extern "C" fn fi_domain2(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(domain, || {
            let (parent, fabric) = (fabric.cast(), Handle::<Arc<Fabric>>::get(fabric)?);
            config::refresh();
            check_flags(fabric.provider(), "fi_domain2", flags, 0)?;
            let info = read_info(info, fabric.api_version())?;
            let domain = Domain::new(fabric, settings(fabric.provider(), info.clone())?);
            let fid = Handle::<Arc<Domain>>::fid(FI_CLASS_DOMAIN, context);
            let ops = if fabric.provider() == Provider::Udp { &DATAGRAM_OPS } else { &OPS };
            let c = fid_domain { fid, ops: ops.table(), mr: table(&region::OPS) };
            let handle = Handle::publish(c, Arc::new(domain));
            opened::add_domain(handle.cast(), parent, &info);
            Ok(handle)
        })
    }
}

fn settings(provider: Provider, info: Info) -> Result<DomainSettings> {
    let attr = &info.domain;
    let is_ours = |name| provider::named(name).is_some_and(|(_, named)| named == provider);
    if !info.prov_name.as_deref().is_none_or(is_ours) {
        return Err(invalid!(provider, Domain, "the fi_info is another provider's"));
    }
    if attr.threading > FI_THREAD_ENDPOINT || attr.data_progress > FI_PROGRESS_CONTROL_UNIFIED {
        return Err(invalid!(provider, Domain, "unknown threading or progress model"));
    }
    if info.domain_auth_key.len() > AUTH_KEY_SIZE {
        return Err(invalid!(provider, Domain, "an auth_key has at most {AUTH_KEY_SIZE} bytes"));
    }
    // Making a connection is the only control operation that outlasts its call.
    let connects_alone = attr.control_progress == FI_PROGRESS_AUTO && info.ep.r#type == FI_EP_MSG;
    // libfabric has no reliable unconnected endpoint over verbs but through that layer.
    let is_rxm = info.prov_name.as_deref().is_some_and(|name| has_part(name, "ofi_rxm"))
        || provider == Provider::Verbs && info.ep.r#type == FI_EP_RDM;
    let is_forced = is_rxm && config::settings::OFI_RXM_DATA_AUTO_PROGRESS.get();
    let is_unified =
        [attr.control_progress, attr.data_progress].contains(&FI_PROGRESS_CONTROL_UNIFIED);
    // An event queue drives connected endpoints, and is no part of the domain's promise.
    let is_serial = attr.threading == FI_THREAD_DOMAIN && is_unified && info.ep.r#type != FI_EP_MSG;
    Ok(DomainSettings {
        caps: info.caps | attr.caps,
        addr_format: address_format(provider, info.addr_format)?,
        source: domain_address(&info)
            .ok()
            .filter(|source| provider == Provider::Shm || source.iter().all(|at| at.ip().is_some()))
            .ok_or_else(|| invalid!(provider, Domain, "src_addr is no address"))?,
        fallback: fallback::claim(&info.src_addr),
        rails: matches!(provider, Provider::Hybrid | Provider::Tcp)
            .then(|| domain_rails(&info))
            .flatten()
            .unwrap_or_default(),
        dscp: [info.tx.tclass, attr.tclass]
            .into_iter()
            .find(|class| class & FI_TC_DSCP != 0)
            .map(|class| class as u8),
        // SAFETY: the program has asked for the model in which it serialises every call.
        promise: is_serial.then(|| unsafe { OneAtATime::promised() }),
        has_automatic_progress: attr.data_progress == FI_PROGRESS_AUTO
            || connects_alone
            || is_forced,
        mr_mode: attr.mr_mode,
        auth_key: info.domain_auth_key,
        name: info.domain_name.unwrap_or_default(),
    })
}

fn address_format(provider: Provider, format: u32) -> Result<u32> {
    let is_ip = provider != Provider::Shm;
    match format {
        FI_FORMAT_UNSPEC if is_ip => Ok(FI_SOCKADDR),
        FI_FORMAT_UNSPEC | FI_ADDR_STR => Ok(FI_ADDR_STR),
        FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IP if is_ip => Ok(format),
        _ => Err(invalid!(provider, Domain, "address format {format} is not supported")),
    }
}

pub unsafe extern "C" fn fi_endpoint2(
    domain: *mut fid_domain,
    info: *mut fi_info,
    endpoint: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(endpoint, || {
            let domain: &Arc<Domain> = Handle::get(domain)?;
            check_flags(domain.provider(), "fi_endpoint2", flags, 0)?;
            endpoint::open(domain, info, context)
        })
    }
}

unsafe extern "C" fn bind(fid: *mut fid, queue: *mut fid, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the program passes open handles or NULL.
        let (domain, queue) =
            unsafe { (Handle::<Arc<Domain>>::get(fid)?, Handle::<Arc<EventQueue>>::get(queue)?) };
        check_flags(domain.provider(), "fi_domain_bind", flags, FI_REG_MR)?;
        domain.bind(queue, flags & FI_REG_MR != 0)
    })
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the program passes an open handle, and the argument that the command takes.
    status(|| unsafe {
        let domain: &Arc<Domain> = Handle::get(fid)?;
        match command {
            FI_MAP_RAW_MR => region::map_raw_key(domain, input(argument.cast())?),
            FI_UNMAP_KEY => input(argument.cast::<u64>()).map(drop),
            // Nothing that drives a datagram endpoint starts triggers.
            FI_QUEUE_WORK if domain.provider() == Provider::Udp => Err(Error::NOSYS),
            FI_QUEUE_WORK | FI_CANCEL_WORK | FI_FLUSH_WORK => {
                endpoint::trigger::control_work(domain, command, argument)
            }
            _ => domain_option::control::<Domain>(fid.cast(), command, argument),
        }
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    let release = |own: &Arc<Domain>| {
        ensure_unused(own.provider(), "domain", own.users().count())?;
        opened::remove(fid);
        Ok(())
    };
    // SAFETY: the program passes an open handle.
    status(|| unsafe { Handle::close(fid, release) })
}
