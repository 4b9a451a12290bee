//! Opening a connected endpoint, and `fi_connect`, `fi_accept`, `fi_shutdown` and `fi_getpeer`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::context::Role;
use super::naming::{check_kind, copy_address_out};
use super::passive::{self, Inheritance};
use super::{Context, auth_key, enable, engine_settings, own_address, publish};
use crate::abi::*;
use crate::capi::av_input::AddressReader;
use crate::capi::handle::{Handle, array, status};
use crate::capi::object::{check_flags, invalid};
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::info::{Info, caps};
use crate::link::Listens;
use crate::object::domain::Domain;
use crate::object::event_queue::Subject;

#[inline(never)]
pub fn open(domain: &Arc<Domain>, info: &mut Info, context: *mut c_void) -> Result<*mut fid_ep> {
    info.caps &= !caps::ADDRESSING;
    let (settings, key) = (engine_settings(domain, info, (1, 1)), auth_key(domain, info)?);
    let inheritance = passive::inherit(domain.provider(), info.handle)?;
    let request = matches!(inheritance, Inheritance::Request(_)).then(|| info.handle.addr());
    domain.start_locking();
    let open =
        |address, listens| Endpoint::open_connected(domain, settings, (&address, listens), key);
    let call_from = |address| open(address, Listens::ForAnswer);
    let endpoint = match inheritance {
        Inheritance::Nothing => call_from(own_address(domain, info)?.ok_or(Error::INVAL)?),
        Inheritance::Address(at) => call_from(check_kind(domain, at)?),
        Inheritance::Request(at) => open(at, Listens::Never),
    }?;
    if let Some(handle) = request {
        passive::assign_request(handle, &endpoint);
    }
    let object = Context::new(endpoint.clone(), info, Some(0), Some(0));
    let handle = publish(object.in_role(Role::Connected { request }), FI_CLASS_EP, context);
    let (fid, context) = (handle.expose_provenance(), context.expose_provenance());
    endpoint.require_connection(Subject { fid, context, data: 0 });
    Ok(handle)
}

/// The handle of the request that a connected endpoint was opened for.
fn request_of(own: &Context) -> Result<Option<usize>> {
    match own.role {
        Role::Connected { request } => Ok(request),
        _ => Err(Error::NOSYS),
    }
}

/// For `FI_GET_FD`.
pub fn socket(own: &Context) -> Result<c_int> {
    let unanswered = request_of(own)?.and_then(|handle| passive::socket_of(handle, &own.endpoint));
    unanswered.map_or_else(|| own.endpoint.socket(), Ok)
}

pub unsafe extern "C" fn connect(
    ep: *mut fid_ep,
    address: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the program passes an open handle, an address of its domain's format and `len` bytes.
    status(|| unsafe {
        let (own, data) = (Handle::<Context>::get(ep)?, array(data.cast(), len)?);
        if request_of(own)?.is_some() || address.is_null() {
            let advice = "give an address, and an endpoint not opened for a request";
            return Err(invalid!(own.provider(), EpCtrl, "{advice}"));
        }
        let to = AddressReader::new(address).next(own.endpoint.domain())?;
        enable(own)?;
        own.endpoint.connect(to.ip().ok_or(Error::INVAL)?, data)
    })
}

pub unsafe extern "C" fn accept(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle and `len` bytes.
        let (own, data) = unsafe { (Handle::<Context>::get(ep)?, array(data.cast(), len)?) };
        let no_request =
            || invalid!(own.provider(), EpCtrl, "the endpoint has no request to accept");
        let handle = request_of(own)?.ok_or_else(no_request)?;
        enable(own)?;
        let request = passive::take_request(handle, &own.endpoint).ok_or_else(no_request)?;
        own.endpoint.accept(request, data)
    })
}

pub unsafe extern "C" fn shut_down(ep: *mut fid_ep, flags: u64) -> c_int {
    status(|| {
        // SAFETY: the program passes an open handle.
        let own = unsafe { Handle::<Context>::get(ep) }?;
        request_of(own)?;
        check_flags(own.provider(), "fi_shutdown", flags, 0)?;
        own.endpoint.shut_down()
    })
}

pub unsafe extern "C" fn get_peer(ep: *mut fid_ep, buffer: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        let own = Handle::<Context>::get(ep)?;
        request_of(own)?;
        copy_address_out(own.endpoint.domain(), &own.endpoint.peer_address()?, buffer, len)
    })
}
