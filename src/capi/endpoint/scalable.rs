//! Scalable endpoints: a few engines at one address, and a handle for each of their contexts.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::Role;
use super::{Context, engine_settings, open_engine, publish};
use crate::abi::*;
use crate::capi::getinfo::read_info;
use crate::capi::handle::Handle;
use crate::capi::object::{invalid, open};
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};
use crate::info::Info;
use crate::limits::CONTEXTS;
use crate::object::domain::Domain;
use crate::object::progress::Side;
use crate::proto::sharding::Sharding;

/// What a scalable endpoint and its contexts share.
pub struct Scalable {
    pub shards: Vec<Arc<Endpoint>>,
    tx: fi_tx_attr,
    rx: fi_rx_attr,
    /// The contexts that can be opened. One that is shared is used through the endpoint itself.
    counts: (usize, usize),
    opened: Mutex<Vec<Side>>,
}

impl Scalable {
    pub fn open_contexts(&self) -> usize {
        self.opened.lock().len()
    }

    pub fn close_context(&self, own: &Context, side: Side) {
        // It fails only in a forked child, which has nothing to end.
        let _ = own.endpoint.close_side(side, &self.shards);
        self.opened.lock().retain(|&other| other != side);
    }
}

fn open_shards(
    domain: &Arc<Domain>,
    info: &Info,
    contexts: (usize, usize),
) -> Result<Vec<Arc<Endpoint>>> {
    let mut shards = vec![open_engine(domain, info, contexts)?];
    let settings = engine_settings(domain, info, contexts);
    for shard in 1..settings.sharding.shards_for(contexts.0.max(contexts.1)) {
        shards.push(shards[0].open_shard(shard, settings)?);
    }
    Ok(shards)
}

pub unsafe extern "C" fn fi_scalable_ep(
    domain: *mut fid_domain,
    info: *mut fi_info,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let domain: &Arc<Domain> = Handle::get(domain)?;
            let (provider, info) = (domain.provider(), read_info(info, domain.api_version())?);
            let count = |asked: usize| if asked == FI_SHARED_CONTEXT { 0 } else { asked.max(1) };
            let counts = (count(info.ep.tx_ctx_cnt), count(info.ep.rx_ctx_cnt));
            if info.ep.r#type != FI_EP_RDM || counts.0.max(counts.1) > CONTEXTS {
                return Err(invalid!(
                    provider,
                    EpCtrl,
                    "a scalable endpoint is FI_EP_RDM, with at most {CONTEXTS} contexts of each kind"
                ));
            }
            let shards = open_shards(domain, &info, (counts.0.max(1), counts.1.max(1)))?;
            let own_port = |count| (count == 0).then_some(0);
            let object =
                Context::new(shards[0].clone(), &info, own_port(counts.0), own_port(counts.1));
            let scalable =
                Scalable { shards, tx: info.tx, rx: info.rx, counts, opened: Mutex::default() };
            Ok(publish(object.in_role(Role::Scalable(Arc::new(scalable))), FI_CLASS_SEP, context))
        })
    }
}

/// Takes a context for the program, and gives its engine and the endpoint's attributes.
fn reserve(
    own: &Context,
    index: c_int,
    side: fn(u16) -> Side,
) -> Result<(Arc<Endpoint>, Role, Info)> {
    let Role::Scalable(scalable) = &own.role else { return Err(Error::NOSYS) };
    let side = side(index as u16);
    let count =
        if matches!(side, Side::Transmit(_)) { scalable.counts.0 } else { scalable.counts.1 };
    if index as usize >= count {
        return Err(invalid!(own.provider(), EpCtrl, "there is no context {index} among {count}"));
    }
    let mut opened = scalable.opened.lock();
    if opened.contains(&side) {
        return Err(invalid!(own.provider(), EpCtrl, "context {index} is open already"));
    }
    opened.push(side);
    let info = Info { caps: own.caps, tx: scalable.tx, rx: scalable.rx, ..Info::default() };
    // A collective's messages go to a peer's first context, and so must be awaited in the first shard.
    let has_collectives = matches!(side, Side::Transmit(_)) && own.caps & FI_COLLECTIVE != 0;
    let sharding = Sharding::among(scalable.shards.len());
    let shard = if has_collectives { 0 } else { sharding.shard_of(index as u16) };
    Ok((scalable.shards[usize::from(shard)].clone(), Role::Part(scalable.clone(), side), info))
}

/// Takes a context's default flags from the program's attributes, and tells it the rest. Only
/// fields that every ABI has are touched.
macro_rules! exchange {
    ($attr:expr, $actual:expr, $($field:ident)+) => {
        if !$attr.is_null() {
            $actual.op_flags = (*$attr).op_flags;
            $((*$attr).$field = $actual.$field;)+
        }
    };
}

pub unsafe extern "C" fn transmit_context(
    sep: *mut fid_ep,
    index: c_int,
    attr: *mut fi_tx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let own = Handle::<Context>::get(sep)?;
            let (shard, role, mut info) = reserve(own, index, Side::Transmit)?;
            exchange!(attr, info.tx, caps mode msg_order inject_size size iov_limit rma_iov_limit);
            let part = Context::new(shard, &info, Some(index as u16), None);
            Ok(publish(part.in_role(role), FI_CLASS_TX_CTX, context))
        })
    }
}

pub unsafe extern "C" fn receive_context(
    sep: *mut fid_ep,
    index: c_int,
    attr: *mut fi_rx_attr,
    result: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    unsafe {
        open(result, || {
            let own = Handle::<Context>::get(sep)?;
            let (shard, role, mut info) = reserve(own, index, Side::Receive)?;
            exchange!(attr, info.rx, caps mode msg_order size iov_limit);
            let part = Context::new(shard, &info, None, Some(index as u16));
            Ok(publish(part.in_role(role), FI_CLASS_RX_CTX, context))
        })
    }
}
