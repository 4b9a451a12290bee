//! What a `fid_ep` holds.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::option::SIZE_OPTIONS;
use super::scalable::Scalable;
use super::{RECEIVE_CAPS, TRANSMIT_CAPS};
use crate::abi::*;
use crate::capi::object::{check_flags, invalid};
use crate::endpoint::{Endpoint, SharedReceive};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::object::progress::Side;
use crate::provider::Provider;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const TRANSMIT_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_MORE | FI_FENCE | FI_REMOTE_CQ_DATA | FI_TRIGGER | LEVELS;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | FI_MORE | FI_TRIGGER;
pub const SEARCH_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;
/// Programs pass these, which only restate what the call or the endpoint is, and other providers
/// let them.
const RESTATING_FLAGS: u64 = FI_MSG
    | FI_TAGGED
    | FI_RMA
    | FI_ATOMIC
    | FI_SOURCE
    | FI_HMEM
    | FI_RMA_EVENT
    | TRANSMIT_CAPS
    | RECEIVE_CAPS;
/// What a call takes, and ignores on the side that it means nothing to: programs keep one set of
/// flags for both. No region is persistent, so a write is committed when it completes.
pub const CALL_FLAGS: u64 = TRANSMIT_FLAGS | RECEIVE_FLAGS | FI_COMMIT_COMPLETE | RESTATING_FLAGS;

/// What a `fid_ep` stands for.
#[derive(Clone)]
pub enum Role {
    Unconnected,
    /// With the handle of the request that it was opened to accept.
    Connected {
        request: Option<usize>,
    },
    Scalable(Arc<Scalable>),
    /// One context of a scalable endpoint.
    Part(Arc<Scalable>, Side),
    SharedReceive(Arc<SharedReceive>),
}

/// What the capabilities make of a receive's arguments, worked out once.
#[derive(Clone, Copy)]
pub(super) struct ReceiveRules {
    /// Those of the context's flags that apply.
    pub default_flags: u64,
    /// The bits that turn any source into `FI_ADDR_UNSPEC`, or none.
    pub ignored_source: fi_addr_t,
}

impl ReceiveRules {
    fn new(caps: u64, is_tagged: bool) -> Self {
        let directed = FI_DIRECTED_RECV
            | FI_EXACT_DIRECTED_RECV
            | if is_tagged { FI_TAGGED_DIRECTED_RECV } else { 0 };
        // As a default, multi-receive is meant for the untagged buffers of a program that has both.
        let is_single = is_tagged && caps & FI_TAGGED_MULTI_RECV == 0;
        Self {
            default_flags: if is_single { !FI_MULTI_RECV } else { u64::MAX },
            ignored_source: if caps & directed == 0 { FI_ADDR_UNSPEC } else { 0 },
        }
    }
}

/// An endpoint, one of its contexts, or an alias of either.
pub struct Context {
    pub endpoint: Arc<Endpoint>,
    pub tx_context: Option<u16>,
    pub rx_context: Option<u16>,
    pub(super) transmit_flags: AtomicU64,
    pub(super) receive_flags: AtomicU64,
    pub caps: u64,
    /// For untagged and for tagged receives.
    pub(super) receive_rules: [ReceiveRules; 2],
    /// The values of `SIZE_OPTIONS`. The original shares them with its aliases, which counts those.
    pub sizes: Arc<Mutex<[usize; SIZE_OPTIONS.len()]>>,
    pub role: Role,
    is_alias: bool,
    /// Its domain has `FI_HMEM`. Descriptors are not even read without.
    pub(super) has_hmem: bool,
}

impl Context {
    pub fn new(
        endpoint: Arc<Endpoint>,
        info: &Info,
        tx_context: Option<u16>,
        rx_context: Option<u16>,
    ) -> Self {
        Self {
            has_hmem: endpoint.domain().caps() & FI_HMEM != 0,
            endpoint,
            tx_context,
            rx_context,
            transmit_flags: AtomicU64::new(info.tx.op_flags & TRANSMIT_FLAGS & !FI_REMOTE_CQ_DATA),
            receive_flags: AtomicU64::new(info.rx.op_flags & RECEIVE_FLAGS),
            caps: info.caps,
            receive_rules: [false, true].map(|is_tagged| ReceiveRules::new(info.caps, is_tagged)),
            sizes: Arc::new(Mutex::new(SIZE_OPTIONS.map(|(_, most)| most))),
            role: Role::Unconnected,
            is_alias: false,
        }
    }

    pub fn in_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    pub fn alias(&self) -> Self {
        Self {
            endpoint: self.endpoint.clone(),
            transmit_flags: AtomicU64::new(self.transmit_flags.load(Relaxed)),
            receive_flags: AtomicU64::new(self.receive_flags.load(Relaxed)),
            sizes: self.sizes.clone(),
            role: self.role.clone(),
            is_alias: true,
            ..*self
        }
    }

    /// `None` for an alias itself.
    pub fn open_aliases(&self) -> Option<usize> {
        (!self.is_alias).then(|| Arc::strong_count(&self.sizes) - 1)
    }

    /// All the engines of its endpoint. `endpoint` is the one that it uses itself.
    pub fn shards(&self) -> &[Arc<Endpoint>] {
        match &self.role {
            Role::Scalable(scalable) | Role::Part(scalable, _) => &scalable.shards,
            _ => std::slice::from_ref(&self.endpoint),
        }
    }

    pub fn provider(&self) -> Provider {
        self.endpoint.domain().provider()
    }

    /// The sides of this context that the flags of a binding name.
    pub fn sides(&self, flags: u64) -> Result<ArrayVec<Side, 2>> {
        let transmit = self.tx_context.filter(|_| flags & TRANSMIT_CAPS != 0).map(Side::Transmit);
        let receive = self.rx_context.filter(|_| flags & RECEIVE_CAPS != 0).map(Side::Receive);
        let sides: ArrayVec<_, 2> = transmit.into_iter().chain(receive).collect();
        let is_named = flags & (TRANSMIT_CAPS | RECEIVE_CAPS) != 0;
        if sides.is_empty() && is_named { Err(Error::BADFLAGS) } else { Ok(sides) }
    }

    /// Runs a step that needs an event queue. An endpoint without one takes its domain's.
    pub fn with_events<R>(&self, step: impl Fn() -> Result<R>) -> Result<R> {
        match (step(), self.endpoint.domain().event_queue()) {
            (Err(Error::NOEQ), Some(queue)) => {
                self.endpoint.bind_events(queue).and_then(|()| step())
            }
            (outcome, _) => outcome,
        }
    }

    /// The defaults of the side that `flags` name: exactly one of `FI_TRANSMIT` and `FI_RECV`.
    pub fn default_flags(&self, flags: u64) -> Result<&AtomicU64> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok(&self.transmit_flags),
            FI_RECV => Ok(&self.receive_flags),
            _ => Err(invalid!(self.provider(), EpCtrl, "give one of FI_TRANSMIT and FI_RECV")),
        }
    }

    pub fn set_default_flags(&self, flags: u64) -> Result<()> {
        let defaults = self.default_flags(flags)?;
        let allowed = if flags & FI_TRANSMIT != 0 {
            TRANSMIT_FLAGS & !FI_REMOTE_CQ_DATA
        } else {
            RECEIVE_FLAGS
        };
        check_flags(self.provider(), "setting default flags", flags, CALL_FLAGS)?;
        defaults.store(flags & allowed, Relaxed);
        Ok(())
    }
}
