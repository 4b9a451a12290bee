//! The steps that all data calls share: check the flags, try the fast path, else post.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use super::call::{Call, Flags};
use super::context::{CALL_FLAGS, Context, RECEIVE_FLAGS, Role, SEARCH_FLAGS};
use super::datagram::Unreliable;
use super::memory::Memory;
use crate::abi::*;
use crate::capi::handle::{Handle, posted};
use crate::capi::object::{check_flags, invalid};
use crate::error::{Error, Result};
use crate::object::buffer::BuffersMut;
use crate::proto::request::{
    Access, Parts, Queue, RecvRequest, RemoteSegment, SILENT, TxRequest, Work,
};
use crate::proto::triggered::Request;

/// Runs a data call on the context behind `ep`.
///
/// # Safety
/// `ep` is NULL or an open handle.
#[inline(always)]
pub unsafe fn on(ep: *mut fid_ep, call: impl FnOnce(&Context) -> Result<()>) -> isize {
    // SAFETY: the caller's promise.
    posted(|| call(unsafe { Handle::<Context>::get(ep).map_err(|error| refusal(ep, error)) }?))
}

/// `on`, for `Context::send` and `Context::receive`. Their fast paths ask whether the endpoint is
/// enabled in this process, so one look for a fork is enough.
///
/// # Safety
/// As for `on`.
#[inline(always)]
pub unsafe fn on_message(ep: *mut fid_ep, call: impl FnOnce(&Context) -> Result<()>) -> isize {
    // SAFETY: the caller's promise.
    let own =
        unsafe { Handle::<Context>::get_even_if_inherited(ep).map_err(|error| refusal(ep, error)) };
    posted(|| call(own?))
}

/// A datagram endpoint has these tables for the calls that it lacks.
///
/// # Safety
/// As for `on`.
#[cold]
unsafe fn refusal(ep: *mut fid_ep, otherwise: Error) -> Error {
    // SAFETY: the caller's promise.
    unsafe { Handle::<Unreliable>::get_even_if_inherited(ep) }.map_or(otherwise, |_| Error::NOSYS)
}

impl Context {
    #[inline(always)]
    fn checked(&self, flags: u64, allowed: u64) -> Result<u64> {
        if flags & !allowed != 0 {
            check_flags(self.provider(), "this operation", flags, allowed)?;
        }
        Ok(flags)
    }

    #[inline(always)]
    pub fn request(&self, call: Call) -> Result<TxRequest> {
        let flags = match call.flags {
            Flags::Default(more) => self.transmit_flags.load(Relaxed) | more,
            Flags::Inject(more) => FI_INJECT | SILENT | more,
            Flags::Given(flags) => self.checked(flags, CALL_FLAGS)?,
        };
        let ctx = self.tx_context.ok_or(Error::OPNOTSUPP)?;
        let context = call.context.expose_provenance();
        Ok(TxRequest { ctx, to: call.to, context, flags, data: call.data })
    }

    /// Starts a small one-sided operation, or returns false and leaves it to `transmit`.
    #[inline(always)]
    pub fn try_access(
        &self,
        call: Call,
        access: Access,
        remote: RemoteSegment,
        parts: Parts<'_>,
    ) -> Result<bool> {
        let request = self.request(call)?;
        Ok(self.endpoint.try_fast_path(
            #[inline(always)]
            |engine| engine.try_access(request, access, remote, parts),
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
    unsafe fn post_transmit(&self, request: TxRequest, work: Work) -> Result<()> {
        if request.flags & FI_TRIGGER != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.postpone(Request::Transmit(request, Box::new(work))) };
        }
        self.endpoint
            .post(
                #[inline(always)]
                move |engine| engine.transmit(&request, work),
            )
            .inspect_err(|_| self.serve_other_shards())
    }

    /// A program may repeat a refused call with no poll, while its peer does the same at another context.
    #[cold]
    fn serve_other_shards(&self) {
        if self.shards().len() > 1 && self.endpoint.is_enabled() {
            self.endpoint.domain().sweep();
        }
    }

    /// # Safety
    /// As for `buffers`.
    #[inline(always)]
    pub unsafe fn send(&self, call: Call, queue: Queue, tag: u64, memory: Memory) -> Result<()> {
        let request = self.request(call)?;
        // SAFETY: the caller's promise.
        if let Some(data) = unsafe { self.contiguous(memory) }
            && self.endpoint.try_unopposed(
                #[inline(always)]
                |engine| engine.try_send_inline(request, queue, tag, data.bytes()),
            )
        {
            return Ok(());
        }
        // Built only here, so that the fast path's values never have to exist in memory.
        // SAFETY: the caller's promise.
        unsafe { self.post_send(&TxRequest { ..request }, queue, tag, &{ memory }) }
    }

    /// # Safety
    /// As for `buffers`.
    #[cold]
    #[inline(never)]
    unsafe fn post_send(
        &self,
        request: &TxRequest,
        queue: Queue,
        tag: u64,
        memory: &Memory,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        if let Some(data) = unsafe { self.contiguous(*memory) }
            && self.endpoint.try_fast_path(
                #[inline(always)]
                |engine| engine.try_send(*request, queue, tag, data.bytes()),
            )
        {
            return Ok(());
        }
        self.endpoint.check_process()?;
        // SAFETY: the caller's promise.
        unsafe {
            self.post_transmit(*request, Work::Message { queue, tag, data: self.buffers(*memory)? })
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
        let rules = &self.receive_rules[usize::from(is_tagged)];
        let flags = match flags {
            Some(flags) => {
                self.checked(flags, CALL_FLAGS | if is_tagged { SEARCH_FLAGS } else { 0 })?
            }
            // The last mask changes nothing, but lets the compiler drop the tests for a search.
            None => self.receive_flags.load(Relaxed) & rules.default_flags & RECEIVE_FLAGS,
        };
        let from = from | rules.ignored_source;
        let ctx = self.rx_context.ok_or(Error::OPNOTSUPP)?;
        let context = context.expose_provenance();
        let wanted = RecvRequest { ctx, queue, from, tag, ignore, context, flags };
        if flags & SEARCH_FLAGS == 0
            // SAFETY: the caller's promise.
            && let Some(memory) = unsafe { self.contiguous(memory).map(|it| it.into_mut()) }
            && self.endpoint.try_unopposed(#[inline(always)] |engine| engine.try_receive_inline(wanted, memory))
        {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_receive(&RecvRequest { ..wanted }, &{ memory }) }
    }

    /// # Safety
    /// As for `buffers`.
    #[cold]
    #[inline(never)]
    unsafe fn post_receive(&self, wanted: &RecvRequest, memory: &Memory) -> Result<()> {
        let search = wanted.flags & SEARCH_FLAGS;
        if search == 0
            // SAFETY: the caller's promise.
            && let Some(memory) = unsafe { self.contiguous(*memory).map(|it| it.into_mut()) }
            && self.endpoint.try_fast_path(#[inline(always)] |engine| engine.try_receive(*wanted, memory))
        {
            return Ok(());
        }
        self.endpoint.check_process()?;
        if search == FI_DISCARD {
            let provider = self.provider();
            return Err(invalid!(provider, EpData, "FI_DISCARD goes with FI_PEEK or FI_CLAIM"));
        }
        if wanted.flags & FI_MULTI_RECV != 0 && matches!(memory, Memory::Vector { count: 2.., .. })
        {
            return Err(invalid!(self.provider(), EpData, "FI_MULTI_RECV takes one segment"));
        }
        // A peek or a discard uses no memory, and programs leave that part of the call unset.
        let buffers = if search & (FI_PEEK | FI_DISCARD) == 0 {
            // SAFETY: the caller's promise.
            unsafe { self.buffers(memory.as_room())?.into_mut() }
        } else {
            BuffersMut::default()
        };
        if wanted.flags & FI_TRIGGER != 0 {
            // SAFETY: the program passes the context that the flag needs.
            return unsafe { self.postpone(Request::Receive(*wanted, buffers)) };
        }
        let holder = match &self.role {
            Role::SharedReceive(shared) if search == 0 => return shared.receive(wanted, buffers),
            // `fi_connect` and `fi_accept` may be what enables it, and buffers must be there by then.
            Role::Connected { .. } if search == 0 && !self.endpoint.is_enabled() => {
                return self.endpoint.configure(|engine| engine.receive(wanted, buffers));
            }
            Role::SharedReceive(shared) => Some(shared.holder(wanted)?),
            _ => None,
        };
        holder.as_ref().unwrap_or(&self.endpoint).post(|engine| {
            let posted = match search {
                0 => engine.receive(wanted, buffers),
                _ if search & FI_PEEK != 0 => engine.peek(wanted),
                _ => engine.receive_claimed(wanted, buffers),
            };
            engine.finish_pipelines();
            posted
        })
    }
}
