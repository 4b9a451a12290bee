//! `fi_stx_context` and `fi_srx_context`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::context::Role;
use super::passive::NO_DATA_OPS;
use super::{Context, engine_settings, publish};
use crate::abi::*;
use crate::capi::handle::{Handle, table};
use crate::capi::object::{close_unused, invalid, object, open};
use crate::capi::unsupported::fid_ops;
use crate::endpoint::{SharedReceive, SharedTransmit};
use crate::error::Result;
use crate::info::Info;
use crate::object::domain::Domain;
use crate::proto::engine::Engine;

object!(Arc<SharedTransmit>, fid_stx, fid_ops(close_transmit));

static TRANSMIT_OPS: fi_ops_ep = NO_DATA_OPS;

pub unsafe extern "C" fn fi_stx_context(
    domain: *mut fid_domain,
    _: *mut fi_tx_attr,
    result: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let shared = Arc::new(SharedTransmit::new(Handle::<Arc<Domain>>::get(domain)?));
            let fid = Handle::<Arc<SharedTransmit>>::fid(FI_CLASS_STX_CTX, context);
            Ok(Handle::publish(fid_stx { fid, ops: table(&TRANSMIT_OPS) }, shared))
        })
    }
}

unsafe extern "C" fn close_transmit(fid: *mut fid) -> c_int {
    let describe = |own: &SharedTransmit| (own.domain().provider(), "shared transmit context");
    // SAFETY: the program passes an open handle.
    unsafe { close_unused(fid, describe) }
}

pub unsafe extern "C" fn fi_srx_context(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL, and every ABI has the fields that are read.
    unsafe {
        open(result, || {
            let domain: &Arc<Domain> = Handle::get(domain)?;
            let mut info = Info { caps: domain.caps(), ..Info::default() };
            if !attr.is_null() {
                info.caps |= (*attr).caps;
                info.rx.op_flags = (*attr).op_flags;
            }
            info.caps &= !(FI_TRIGGER | FI_XPU_TRIGGER | FI_COLLECTIVE);
            if info.rx.op_flags & FI_PEER != 0 {
                return Err(invalid!(domain.provider(), EpCtrl, "FI_PEER is not supported"));
            }
            let shared =
                Arc::new(SharedReceive::open(domain, engine_settings(domain, &info, (0, 1)))?);
            let object = Context::new(shared.pool().clone(), &info, None, Some(0));
            Ok(publish(object.in_role(Role::SharedReceive(shared)), FI_CLASS_SRX_CTX, context))
        })
    }
}

impl Context {
    /// As `Endpoint::post`, and also where receives may be posted without enabling.
    pub fn on_receives<R>(&self, work: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        match self.role {
            Role::SharedReceive(_) => self.endpoint.configure(work),
            Role::Connected { .. } if !self.endpoint.is_enabled() => self.endpoint.configure(work),
            _ => self.endpoint.post(work),
        }
    }
}

/// Binds whichever kind of shared context `other` is.
///
/// # Safety
/// `other` is an open handle.
pub unsafe fn bind(own: &Context, other: *mut fid) -> Result<()> {
    // SAFETY: the caller's promise.
    let (transmit, receive) =
        unsafe { (Handle::<Arc<SharedTransmit>>::get(other), Handle::<Context>::get(other)) };
    match (&own.role, transmit, receive.map(|context| &context.role)) {
        (Role::Part(..), ..) => {}
        (_, Ok(shared), _) if own.tx_context.is_some() => {
            return own.endpoint.bind_shared_transmit(shared);
        }
        (_, _, Ok(Role::SharedReceive(shared))) if own.rx_context.is_some() => {
            return own.endpoint.bind_shared_receive(shared);
        }
        _ => {}
    }
    Err(invalid!(own.provider(), EpCtrl, "a scalable context cannot also be shared"))
}
