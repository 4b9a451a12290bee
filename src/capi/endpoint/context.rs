//! What a `fid_ep` holds, and the steps that all its data calls share.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arrayvec::ArrayVec;
use parking_lot::Mutex;

use super::datagram::Unreliable;
use super::option::SIZE_OPTIONS;
use super::scalable::Scalable;
use super::{RECEIVE_CAPS, TRANSMIT_CAPS};
use crate::abi::*;
use crate::capi::handle::{Handle, array, posted};
use crate::capi::hmem_memory;
use crate::capi::object::{check_flags, invalid};
use crate::engine::buffer::{Buffers, Contiguous};
use crate::engine::endpoint::request::{
    Access, Parts, Queue, RemoteSegment, SILENT, Transmit, Wanted, Work,
};
use crate::engine::endpoint::{Endpoint, Request, SharedReceive, Side};
use crate::error::{Error, Result};
use crate::info::Info;
use crate::limits::{IOV_LIMIT, MAX_MESSAGE_SIZE};
use crate::provider::Provider;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
const TRANSMIT_FLAGS: u64 =
    FI_COMPLETION | FI_INJECT | FI_MORE | FI_FENCE | FI_REMOTE_CQ_DATA | FI_TRIGGER | LEVELS;
const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV | FI_MORE | FI_TRIGGER;
pub const SEARCH_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;
/// Programs pass these, which only restate what the call is, and other providers let them.
const RESTATING_FLAGS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | TRANSMIT_CAPS | RECEIVE_CAPS;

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

/// An endpoint, one of its contexts, or an alias of either.
pub struct Context {
    pub endpoint: Arc<Endpoint>,
    pub transmit_port: Option<u16>,
    pub receive_port: Option<u16>,
    transmit_flags: AtomicU64,
    receive_flags: AtomicU64,
    pub caps: u64,
    /// The values of `SIZE_OPTIONS`. The original shares them with its aliases, which counts those.
    pub sizes: Arc<Mutex<[usize; SIZE_OPTIONS.len()]>>,
    pub role: Role,
    is_alias: bool,
    /// Its domain has `FI_HMEM`. Descriptors are not even read without.
    has_hmem: bool,
}

/// The program's memory as a call describes it.
#[derive(Clone, Copy)]
pub enum Memory {
    Single { start: *const c_void, len: usize, desc: *mut c_void },
    Vector { iov: *const iovec, desc: *mut *mut c_void, count: usize },
}

/// Where an operation's flags come from.
#[derive(Clone, Copy)]
pub enum Flags {
    /// The context's defaults, and these.
    Default(u64),
    /// An inject call, with these.
    Inject(u64),
    /// The program's own.
    Given(u64),
}

/// The arguments that every transmit call has.
#[derive(Clone, Copy)]
pub struct Call {
    pub to: fi_addr_t,
    pub context: *mut c_void,
    pub flags: Flags,
    pub data: u64,
}

impl Call {
    #[inline(always)]
    pub fn plain(to: fi_addr_t, context: *mut c_void) -> Self {
        Self { to, context, flags: Flags::Default(0), data: 0 }
    }

    #[inline(always)]
    pub fn with_data(to: fi_addr_t, context: *mut c_void, data: u64) -> Self {
        Self { to, context, flags: Flags::Default(FI_REMOTE_CQ_DATA), data }
    }

    #[inline(always)]
    pub fn inject(to: fi_addr_t, data: Option<u64>) -> Self {
        let flags = Flags::Inject(if data.is_some() { FI_REMOTE_CQ_DATA } else { 0 });
        Self { to, context: std::ptr::null_mut(), flags, data: data.unwrap_or(0) }
    }

    #[inline(always)]
    pub fn given(to: fi_addr_t, context: *mut c_void, data: u64, flags: u64) -> Self {
        let data = if flags & FI_REMOTE_CQ_DATA != 0 { data } else { 0 };
        Self { to, context, flags: Flags::Given(flags), data }
    }
}

impl Memory {
    #[inline(always)]
    pub fn single(start: *const c_void, len: usize, desc: *mut c_void) -> Self {
        Self::Single { start, len, desc }
    }

    #[inline(always)]
    pub fn vector(iov: *const iovec, desc: *mut *mut c_void, count: usize) -> Self {
        Self::Vector { iov, desc, count }
    }

    /// # Safety
    /// The pointers are NULL or valid.
    #[inline(always)]
    unsafe fn descriptors(&self) -> &[*mut c_void] {
        match self {
            Self::Single { desc, .. } => std::slice::from_ref(desc),
            Self::Vector { desc, count, .. } => {
                // SAFETY: the caller's promise.
                unsafe { array(*desc, IOV_LIMIT.min(*count)) }.unwrap_or_default()
            }
        }
    }
}

/// Runs a data call on the context behind `ep`.
///
/// # Safety
/// `ep` is NULL or an open handle.
#[inline(always)]
pub unsafe fn on(ep: *mut fid_ep, call: impl FnOnce(&Context) -> Result<()>) -> isize {
    // SAFETY: the caller's promise.
    posted(|| call(unsafe { Handle::<Context>::get(ep).map_err(|_| refusal(ep)) }?))
}

/// A datagram endpoint has these tables for the calls that it lacks.
///
/// # Safety
/// As for `on`.
#[cold]
unsafe fn refusal(ep: *mut fid_ep) -> Error {
    // SAFETY: the caller's promise.
    unsafe { Handle::<Unreliable>::get(ep) }.map_or(Error::INVAL, |_| Error::NOSYS)
}

impl Context {
    pub fn new(
        endpoint: Arc<Endpoint>,
        info: &Info,
        transmit_port: Option<u16>,
        receive_port: Option<u16>,
    ) -> Self {
        Self {
            has_hmem: endpoint.domain().caps() & FI_HMEM != 0,
            endpoint,
            transmit_port,
            receive_port,
            transmit_flags: AtomicU64::new(info.tx.op_flags & TRANSMIT_FLAGS & !FI_REMOTE_CQ_DATA),
            receive_flags: AtomicU64::new(info.rx.op_flags & RECEIVE_FLAGS),
            caps: info.caps,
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

    pub fn provider(&self) -> Provider {
        self.endpoint.domain().provider()
    }

    /// The sides of this context that the flags of a binding name.
    pub fn sides(&self, flags: u64) -> Result<ArrayVec<Side, 2>> {
        let transmit =
            self.transmit_port.filter(|_| flags & TRANSMIT_CAPS != 0).map(Side::Transmit);
        let receive = self.receive_port.filter(|_| flags & RECEIVE_CAPS != 0).map(Side::Receive);
        let sides: ArrayVec<_, 2> = transmit.into_iter().chain(receive).collect();
        if sides.is_empty() { Err(Error::BADFLAGS) } else { Ok(sides) }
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
        check_flags(self.provider(), "setting default flags", flags, allowed | RESTATING_FLAGS)?;
        defaults.store(flags & allowed, Relaxed);
        Ok(())
    }

    /// # Safety
    /// The pointers are NULL or valid, and the program lends the memory as `Buffers` requires.
    #[inline(always)]
    pub unsafe fn buffers(&self, memory: Memory) -> Result<Buffers> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.is_on_device(memory) {
                return hmem_memory::locate(
                    Self::addresses(memory)?,
                    memory.descriptors(),
                    self.endpoint.scope(),
                );
            }
            Self::addresses(memory)
        }
    }

    /// # Safety
    /// As for `buffers`.
    #[inline(always)]
    unsafe fn is_on_device(&self, memory: Memory) -> bool {
        // SAFETY: the caller's promise.
        self.has_hmem && unsafe { hmem_memory::names_device(memory.descriptors()) }
    }

    /// # Safety
    /// As for `buffers`, and the result is used as it is only if the memory is not on a device.
    #[inline(always)]
    pub unsafe fn addresses(memory: Memory) -> Result<Buffers> {
        // SAFETY: the caller's promise.
        unsafe {
            match memory {
                Memory::Single { start, len, desc: _ } => Buffers::single(start, len),
                Memory::Vector { iov, count, desc: _ } => {
                    match array(iov, count.min(IOV_LIMIT + 1))? {
                        [only] => Buffers::single(only.iov_base, only.iov_len),
                        iovecs
                            if iovecs
                                .iter()
                                .any(|iov| iov.iov_base.is_null() && iov.iov_len > 0) =>
                        {
                            Err(Error::INVAL)
                        }
                        iovecs => match Buffers::from_iovecs(iovecs)? {
                            buffers if buffers.len() > MAX_MESSAGE_SIZE => Err(Error::MSGSIZE),
                            buffers => Ok(buffers),
                        },
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn checked(&self, flags: u64, allowed: u64) -> Result<u64> {
        if flags & !(allowed | RESTATING_FLAGS) != 0 {
            check_flags(self.provider(), "this operation", flags, allowed | RESTATING_FLAGS)?;
        }
        Ok(flags)
    }

    #[inline(always)]
    pub fn request(&self, call: Call) -> Result<Transmit> {
        let flags = match call.flags {
            Flags::Default(more) => self.transmit_flags.load(Relaxed) | more,
            Flags::Inject(more) => FI_INJECT | SILENT | more,
            Flags::Given(flags) => self.checked(flags, TRANSMIT_FLAGS)?,
        };
        let port = self.transmit_port.ok_or(Error::OPNOTSUPP)?;
        Ok(Transmit {
            port,
            to: call.to,
            context: call.context.expose_provenance(),
            flags,
            data: call.data,
        })
    }

    /// Starts a small one-sided operation, or returns false and leaves it to `transmit`.
    #[inline(always)]
    pub fn access_at_once(
        &self,
        call: Call,
        access: Access,
        remote: RemoteSegment,
        parts: Parts,
    ) -> Result<bool> {
        let request = self.request(call)?;
        Ok(self.endpoint.try_at_once(
            #[inline(always)]
            |engine| engine.access_at_once(request, access, remote, parts),
        ))
    }

    /// # Safety
    /// With `FI_TRIGGER`, the call's context is NULL or an `fi_triggered_context`.
    #[inline(always)]
    pub unsafe fn transmit(&self, call: Call, work: Work) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.post_transmit(self.request(call)?, work) }
    }

    /// # Safety
    /// As for `transmit`.
    #[inline(always)]
    unsafe fn post_transmit(&self, request: Transmit, work: Work) -> Result<()> {
        if request.flags & FI_TRIGGER != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.postpone(Request::Transmit(request, Box::new(work))) };
        }
        self.endpoint.post(
            #[inline(always)]
            move |engine| engine.transmit(&request, work),
        )
    }

    /// # Safety
    /// As for `buffers`.
    #[inline(always)]
    pub unsafe fn send(&self, call: Call, queue: Queue, tag: u64, memory: Memory) -> Result<()> {
        let request = self.request(call)?;
        // SAFETY: the caller's promise.
        if let Some(data) = unsafe { self.contiguous(memory) }
            && self.endpoint.try_at_once(
                #[inline(always)]
                |engine| engine.send_at_once(request, queue, tag, data.bytes()),
            )
        {
            return Ok(());
        }
        // Built only here, so that the fast path's values never have to exist in memory.
        // SAFETY: the caller's promise.
        unsafe { self.post_send(&Transmit { ..request }, queue, tag, &{ memory }) }
    }

    /// # Safety
    /// As for `buffers`.
    #[cold]
    #[inline(never)]
    unsafe fn post_send(
        &self,
        request: &Transmit,
        queue: Queue,
        tag: u64,
        memory: &Memory,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.post_transmit(*request, Work::Message { queue, tag, data: self.buffers(*memory)? })
        }
    }

    /// # Safety
    /// `list` is NULL or valid, where the domain has `FI_HMEM`.
    #[inline(always)]
    pub unsafe fn first_descriptor(&self, list: *mut *mut c_void) -> *mut c_void {
        // SAFETY: the caller's promise.
        if self.has_hmem && !list.is_null() { unsafe { *list } } else { std::ptr::null_mut() }
    }

    /// The memory, if it is valid, in one piece and on the host.
    ///
    /// # Safety
    /// As for `buffers`.
    #[inline(always)]
    pub unsafe fn contiguous(&self, memory: Memory) -> Option<Contiguous> {
        // SAFETY: the caller's promise.
        unsafe {
            let (start, len, desc) = match memory {
                Memory::Single { start, len, desc } => (start, len, desc),
                Memory::Vector { iov, count: 1, desc } => (
                    iov.as_ref()?.iov_base.cast_const(),
                    (*iov).iov_len,
                    self.first_descriptor(desc),
                ),
                Memory::Vector { .. } => return None,
            };
            if !desc.is_null() && self.has_hmem && hmem_memory::names_device(&[desc]) {
                return None;
            }
            Contiguous::new(start, len).ok()
        }
    }

    /// `flags` is `None` for the context's defaults.
    ///
    /// # Safety
    /// As for `buffers`.
    #[inline(always)]
    pub unsafe fn receive(
        &self,
        (queue, tag, ignore): (Queue, u64, u64),
        from: fi_addr_t,
        context: *mut c_void,
        flags: Option<u64>,
        memory: Memory,
    ) -> Result<()> {
        let is_tagged = queue == Queue::Tagged;
        let flags = match flags {
            Some(flags) => self.checked(
                flags,
                RECEIVE_FLAGS
                    | LEVELS
                    | FI_REMOTE_CQ_DATA
                    | if is_tagged { SEARCH_FLAGS } else { 0 },
            )?,
            // As a default, multi-receive is meant for the untagged buffers of a program that has both.
            None if is_tagged && self.caps & FI_TAGGED_MULTI_RECV == 0 => {
                self.receive_flags.load(Relaxed) & !FI_MULTI_RECV
            }
            None => self.receive_flags.load(Relaxed),
        };
        let directed = FI_DIRECTED_RECV
            | FI_EXACT_DIRECTED_RECV
            | if is_tagged { FI_TAGGED_DIRECTED_RECV } else { 0 };
        let from = if self.caps & directed != 0 { from } else { FI_ADDR_UNSPEC };
        let port = self.receive_port.ok_or(Error::OPNOTSUPP)?;
        let wanted =
            Wanted { port, queue, from, tag, ignore, context: context.expose_provenance(), flags };
        if flags & SEARCH_FLAGS == 0
            // SAFETY: the caller's promise.
            && let Some(memory) = unsafe { self.contiguous(memory) }
            && self.endpoint.try_at_once(#[inline(always)] |engine| engine.receive_at_once(wanted, memory))
        {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_receive(&Wanted { ..wanted }, &{ memory }) }
    }

    /// # Safety
    /// As for `buffers`.
    #[cold]
    #[inline(never)]
    unsafe fn post_receive(&self, wanted: &Wanted, memory: &Memory) -> Result<()> {
        let search = wanted.flags & SEARCH_FLAGS;
        if search == FI_DISCARD || search == SEARCH_FLAGS {
            return Err(invalid!(
                self.provider(),
                EpData,
                "FI_DISCARD goes with one of FI_PEEK and FI_CLAIM"
            ));
        }
        if wanted.flags & FI_MULTI_RECV != 0 && matches!(memory, Memory::Vector { count: 2.., .. })
        {
            return Err(invalid!(self.provider(), EpData, "FI_MULTI_RECV takes one segment"));
        }
        // A peek or a discard uses no memory, and programs leave that part of the call unset.
        // libfabric's own tests give connections a length and no buffer, for empty messages.
        let is_absent = matches!(memory, Memory::Single { start, .. } if start.is_null())
            && matches!(self.role, Role::Connected { .. } | Role::SharedReceive(_));
        let buffers = if search & (FI_PEEK | FI_DISCARD) == 0 && !is_absent {
            // SAFETY: the caller's promise.
            unsafe { self.buffers(*memory) }?
        } else {
            Buffers::default()
        };
        if wanted.flags & FI_TRIGGER != 0 {
            // SAFETY: the program passes the context that the flag needs.
            return unsafe { self.postpone(Request::Receive(*wanted, buffers)) };
        }
        let holder = match &self.role {
            Role::SharedReceive(shared) if search == 0 => return shared.receive(wanted, buffers),
            Role::SharedReceive(shared) => Some(shared.holder(wanted)?),
            _ => None,
        };
        holder.as_ref().unwrap_or(&self.endpoint).post(|engine| match search {
            0 => engine.receive(wanted, buffers),
            _ if search & FI_PEEK != 0 => engine.peek(wanted),
            _ => engine.receive_claimed(wanted, buffers),
        })
    }
}
