//! `fi_trigger`: calls with `FI_TRIGGER`, and the domain's deferred work queue.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;

use super::{Context, atomic, message, rma, tagged};
use crate::abi::*;
use crate::capi::handle::{Handle, input};
use crate::capi::object::{check_flags, in_out, invalid, need_room, outcome};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::object::Held;
use crate::object::counter::Counter;
use crate::object::domain::Domain;
use crate::object::trigger::{Action, Condition, Deed, Origin, Pool};
use crate::proto::triggered::{Deferral, Request, TriggeredOp};

/// Our own kind of event, by which deferred work passes through the checks of an ordinary call.
/// `trigger.internal` holds the `fi_deferred_work` and the operation's own context.
const DEFERRED_WORK: fi_trigger_event = u32::from_be_bytes(*b"work");
/// An inject's data would have to be read at once, and the rest end other than once.
const UNTRIGGERABLE: u64 = FI_INJECT | FI_MULTI_RECV | FI_PEEK | FI_CLAIM | FI_DISCARD;

/// # Safety
/// `counter` is NULL or an open handle.
unsafe fn counter_of(domain: &Domain, counter: *mut fid_cntr) -> Result<Held<Counter>> {
    // SAFETY: the caller's promise.
    let counter = unsafe { Handle::<Arc<Counter>>::get(counter) }
        .map_err(|_| invalid!(domain.provider(), Cntr, "a trigger names no counter"))?;
    if std::ptr::eq(counter.domain(), domain) { Ok(Held::new(counter)) } else { Err(Error::DOMAIN) }
}

impl Context {
    /// Takes a request that has `FI_TRIGGER`.
    ///
    /// # Safety
    /// Its context is NULL or an `fi_triggered_context`.
    #[cold]
    pub(super) unsafe fn postpone(&self, mut request: Request) -> Result<()> {
        let (domain, provider) = (self.endpoint.domain(), self.provider());
        self.endpoint.post(|engine| engine.core.check_triggered(&request))?;
        let (flags, context) = match &mut request {
            Request::Transmit(request, _) => (&mut request.flags, &mut request.context),
            Request::Receive(wanted, _) => (&mut wanted.flags, &mut wanted.context),
        };
        let lacking = if self.caps & FI_TRIGGER == 0 { FI_TRIGGER } else { 0 };
        let allowed = !(UNTRIGGERABLE | lacking);
        check_flags(provider, "a triggered call on this endpoint", *flags, allowed)?;
        // No call follows it, and none would send what `FI_MORE` holds back.
        *flags &= !(FI_TRIGGER | FI_MORE);
        // SAFETY: the caller's promise.
        let event =
            unsafe { with_exposed_provenance_mut::<fi_triggered_context>(*context).as_mut() }
                .ok_or_else(|| invalid!(provider, EpData, "FI_TRIGGER needs a context"))?;
        let transfer = |request, deferral| self.endpoint.deed(TriggeredOp { request, deferral });
        // SAFETY: `event_type` says which member of the union is set.
        unsafe {
            match event.event_type {
                FI_TRIGGER_THRESHOLD => {
                    let fi_trigger_threshold { cntr, threshold } = event.trigger.threshold;
                    let (counter, threshold) = (counter_of(domain, cntr)?, threshold as u64);
                    let action = Action { deed: transfer(request, None), origin: None };
                    domain.triggers().defer(Condition { counter, threshold }, action)
                }
                FI_TRIGGER_XPU => {
                    self.await_signal(&mut event.trigger.xpu, transfer(request, None))
                }
                DEFERRED_WORK => {
                    let [work, own_context, _] = event.trigger.internal;
                    *context = own_context.expose_provenance();
                    let work = input(work.cast::<fi_deferred_work>())?;
                    let completion_counter = self.completion_counter(work)?;
                    queue(domain, work, transfer(request, Some(Deferral { completion_counter })))
                }
                other => Err(invalid!(provider, EpData, "there is no trigger event {other}")),
            }
        }
    }

    /// # Safety
    /// The work's counters are NULL or open handles.
    unsafe fn completion_counter(&self, work: &fi_deferred_work) -> Result<Option<Held<Counter>>> {
        if work.completion_cntr.is_null() {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let counter = unsafe { counter_of(self.endpoint.domain(), work.completion_cntr) }?;
        self.endpoint.domain().be_driven_by(counter.arc())?;
        Ok(Some(counter))
    }

    fn pool(&self, xpu: &fi_trigger_xpu) -> Result<&'static Pool> {
        let domain = self.endpoint.domain();
        if self.caps & domain.caps() & FI_XPU_TRIGGER == 0 {
            let cause = "XPU triggers need FI_XPU_TRIGGER on both the domain and the endpoint";
            log!(Warn, self.provider(), EpData, "{cause}");
            return Err(Error::OPNOTSUPP);
        }
        // SAFETY: every device is numbered by an `int` that starts the union.
        let device = unsafe { xpu.device.cuda };
        Pool::of(self.endpoint.scope(), xpu.iface, device).map_err(|failure| {
            match failure.report("make trigger variables") {
                Error::PERM => Error::PERM,
                _ => Error::OPNOTSUPP,
            }
        })
    }

    /// # Safety
    /// `xpu.var` is NULL or has `xpu.count` entries.
    unsafe fn await_signal(&self, xpu: &mut fi_trigger_xpu, deed: Deed) -> Result<()> {
        let pool = self.pool(xpu)?;
        // SAFETY: the caller's promise.
        let variable = unsafe { first_variable(xpu) }?.ok_or(Error::TOOSMALL)?;
        let action = Action { deed, origin: None };
        let (address, val64) = self.endpoint.domain().triggers().await_signal(pool, action)?;
        variable.addr = with_exposed_provenance_mut(address);
        variable.value = fi_trigger_var_value { val64 };
        xpu.count = 1;
        Ok(())
    }

    /// `FI_OPT_XPU_TRIGGER`. It makes the device's variables, so that a later ban on driver calls
    /// does not stop triggers.
    ///
    /// # Safety
    /// `xpu` is NULL or valid for `*len` bytes, and its `var` is NULL or has `count` entries.
    pub(super) unsafe fn describe_variables(
        &self,
        xpu: *mut c_void,
        len: &mut usize,
    ) -> Result<()> {
        need_room(len, size_of::<fi_trigger_xpu>())?;
        // SAFETY: the caller's promise.
        unsafe {
            let xpu = in_out(xpu.cast::<fi_trigger_xpu>())?;
            self.pool(xpu)?;
            first_variable(xpu)?;
            xpu.count = 1;
        }
        Ok(())
    }
}

/// Gives the first entry, if there is one, the type of our one variable.
///
/// # Safety
/// `xpu.var` is NULL or has `xpu.count` entries, which stay valid for `'a`.
unsafe fn first_variable<'a>(xpu: &fi_trigger_xpu) -> Result<Option<&'a mut fi_trigger_var>> {
    if xpu.count < 1 {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let variable = unsafe { in_out(xpu.var) }?;
    (variable.datatype, variable.count) = (FI_UINT64, 1);
    Ok(Some(variable))
}

/// # Safety
/// The work's triggering counter is NULL or an open handle.
unsafe fn queue(domain: &Domain, work: &fi_deferred_work, deed: Deed) -> Result<()> {
    // SAFETY: the caller's promise.
    let counter = unsafe { counter_of(domain, work.triggering_cntr) }?;
    let origin = Origin {
        work: std::ptr::from_ref(work).addr(),
        triggering_counter: work.triggering_cntr.addr(),
    };
    let condition = Condition { counter, threshold: work.threshold };
    domain.triggers().defer(condition, Action { deed, origin: Some(origin) })
}

/// Everything that the work describes is copied, so the program may reuse it at once.
///
/// # Safety
/// Every pointer that the work's type uses is NULL or valid.
unsafe fn queue_work(domain: &Domain, work: &fi_deferred_work) -> Result<()> {
    // Makes the `*msg` call of `op.$member` with `FI_TRIGGER`. `$list`s come before its flags.
    macro_rules! call {
        ($function:expr, $member:ident $(, $list:ident)*) => {{
            let mut op = *input(work.op.$member)?;
            if !std::ptr::eq(Handle::<Context>::get(op.ep)?.endpoint.domain(), domain) {
                return Err(Error::DOMAIN);
            }
            let internal = [std::ptr::from_ref(work).cast_mut().cast(), op.msg.context, null_mut()];
            let trigger = fi_triggered_context_trigger { internal };
            let mut event = fi_triggered_context { event_type: DEFERRED_WORK, trigger };
            op.msg.context = (&raw mut event).cast();
            let code = $function.ok_or(Error::NOSYS)?(op.ep, &op.msg,
                $(op.$list.msg_iov, op.$list.desc, op.$list.iov_count,)* op.flags | FI_TRIGGER);
            outcome(code as c_int)
        }};
    }
    // SAFETY: the caller's promise, and `op_type` says which member of the union is set.
    unsafe {
        match work.op_type {
            FI_OP_RECV => call!(message::OPS.recvmsg, msg),
            FI_OP_SEND => call!(message::OPS.sendmsg, msg),
            FI_OP_TRECV => call!(tagged::OPS.recvmsg, tagged),
            FI_OP_TSEND => call!(tagged::OPS.sendmsg, tagged),
            FI_OP_READ => call!(rma::OPS.readmsg, rma),
            FI_OP_WRITE => call!(rma::OPS.writemsg, rma),
            FI_OP_ATOMIC => call!(atomic::OPS.writemsg, atomic),
            FI_OP_FETCH_ATOMIC => call!(atomic::OPS.readwritemsg, fetch_atomic, fetch),
            FI_OP_COMPARE_ATOMIC => call!(atomic::OPS.compwritemsg, compare_atomic, compare, fetch),
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD if !work.completion_cntr.is_null() => {
                Err(invalid!(domain.provider(), Cntr, "counter work has no completion counter"))
            }
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD => {
                let op = input(work.op.cntr)?;
                let deed = if work.op_type == FI_OP_CNTR_SET { Deed::Set } else { Deed::Add };
                let counter = counter_of(domain, op.cntr)?;
                domain.be_driven_by(counter.arc())?;
                queue(domain, work, deed(counter, op.value))
            }
            _ => Err(Error::NOSYS),
        }
    }
}

/// A domain's `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.
///
/// # Safety
/// `argument` is NULL or an `fi_deferred_work`; for a flush it may be a counter too.
pub unsafe fn control_work(domain: &Domain, command: c_int, argument: *mut c_void) -> Result<()> {
    let (triggers, work) = (domain.triggers(), argument.cast::<fi_deferred_work>());
    // SAFETY: the caller's promise. A `fid` is no larger than the context that starts the work.
    unsafe {
        match command {
            FI_QUEUE_WORK => queue_work(domain, input(work)?)?,
            FI_CANCEL_WORK if triggers.cancel_work(|it| it.work == work.addr()) == 0 => {
                return Err(Error::NOENT);
            }
            FI_CANCEL_WORK => {}
            _ if argument.is_null() => _ = triggers.cancel_work(|_| true),
            _ => {
                let is_counter = Handle::<Arc<Counter>>::get(argument).is_ok();
                let counter = if is_counter { argument.cast() } else { (*work).triggering_cntr };
                triggers
                    .cancel_work(|it| counter.is_null() || it.triggering_counter == counter.addr());
            }
        }
    }
    Ok(())
}
