//! `fi_collective`: joining a group, and its operations.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::call::Call;
use super::context::Context;
use super::memory::Memory;
use super::post::on;
use crate::abi::*;
use crate::capi::av_set::{EVERY_COLLECTIVE, Set, collectives_in};
use crate::capi::handle::{Handle, input, output, status};
use crate::capi::object::{check_flags, in_out, invalid, object};
use crate::capi::unsupported::{fid_ops, takes6};
use crate::config::log::log;
use crate::error::{Error, Result};
use crate::limits::MAX_MESSAGE_SIZE;
use crate::object::Held;
use crate::object::atomic::{Datatype, Operator};
use crate::object::domain::Domain;
use crate::object::event_queue::{EventQueue, Subject};
use crate::proto::collective::{Membership, Pattern, Task};

pub static OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Some(barrier),
    broadcast: Some(broadcast),
    alltoall: Some(alltoall),
    allreduce: Some(allreduce),
    allgather: Some(allgather),
    reduce_scatter: Some(reduce_scatter),
    reduce: Some(reduce),
    scatter: Some(scatter),
    gather: Some(gather),
    // The API has no call for this slot.
    msg: Some(takes6),
    barrier2: Some(barrier2),
};

/// As many as an address vector holds.
const MOST_MEMBERS: usize = u32::MAX as usize;
const UNSUITED_FLAGS: u64 = FI_TRIGGER | FI_FENCE | FI_REMOTE_CQ_DATA;

/// An endpoint's place in a group. As an alias, it keeps the endpoint open.
struct Member(Context, Held<EventQueue>);

object!(Member, fid_mc, fid_ops(leave));

pub unsafe extern "C" fn fi_join(
    ep: *mut fid_ep,
    addr: *const c_void,
    flags: u64,
    mc: *mut *mut fid_mc,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the program passes valid pointers or NULL.
    status(|| unsafe {
        if flags & FI_COLLECTIVE == 0 {
            return Err(Error::NOSYS);
        }
        let hint =
            fi_join_hint { addr: *input(addr.cast())?, flags, collectives: &mut 0, mc, context };
        join(Handle::<Context>::get(ep)?, &hint)
    })
}

/// # Safety
/// The hint's pointers are NULL or valid.
pub unsafe fn join(own: &Context, hint: &fi_join_hint) -> Result<()> {
    // SAFETY: the caller's promise.
    let (set, collectives, result) = unsafe {
        let collectives = in_out(hint.collectives)?;
        (Handle::<Set>::get(hint.addr.set)?, collectives, output(hint.mc)?)
    };
    let (provider, endpoint) = (own.provider(), &own.endpoint);
    check_flags(provider, "a join", hint.flags, FI_COLLECTIVE | FI_SEND | FI_RECV)?;
    check_flags(provider, "a join's hint", *collectives, EVERY_COLLECTIVE)?;
    if own.caps & endpoint.domain().caps() & FI_COLLECTIVE == 0 || own.tx_context.is_none() {
        log!(Warn, provider, EpCtrl, "cannot join: the endpoint or its domain lacks FI_COLLECTIVE");
        return Err(Error::OPNOTSUPP);
    }
    let bound = endpoint.post(|engine| Ok(engine.core.vector().cloned()))?;
    if !bound.is_some_and(|bound| Arc::ptr_eq(bound.arc(), set.vector.arc())) {
        return Err(invalid!(provider, EpCtrl, "cannot join: the set is of another vector"));
    }
    let membership =
        Membership::new(set.addresses.lock().members(), &set.vector, &endpoint.address()?)
            .map_err(|gone| {
                invalid!(provider, EpCtrl, "cannot join: {gone} has left the vector")
            })?;
    let queue = own.with_events(|| endpoint.be_driven_by_events())?;
    let enabled = collectives_in(*collectives) & set.collectives;
    let fi_addr = endpoint.post(|engine| Ok(engine.add_group(membership, enabled)))?;
    let fid = Handle::<Member>::fid(FI_CLASS_MC, hint.context);
    let mc = Handle::publish(fid_mc { fid, fi_addr }, Member(own.alias(), queue.clone()));
    // Another thread may read the event before this call returns.
    result.write(mc);
    *collectives = enabled;
    let subject =
        Subject { fid: mc.expose_provenance(), context: hint.context.expose_provenance(), data: 0 };
    endpoint.post(|engine| engine.join(fi_addr, queue, subject)).inspect_err(|_| {
        // SAFETY: the handle is open, and the program will not use it after this failure.
        unsafe { leave(mc.cast()) };
    })
}

unsafe extern "C" fn leave(fid: *mut fid) -> c_int {
    // SAFETY: the program passes an open handle.
    status(|| unsafe {
        let address = Handle::<Member>::get(fid).map(|member| member.c().fi_addr);
        Handle::<Member>::close(fid, |Member(own, events)| {
            // This fails only in a forked child, which has no group to leave.
            let _ = own.endpoint.configure(|engine| {
                engine.remove_group(address?);
                // No event may name a group that has been closed.
                events.withdraw(fid.addr());
                Ok(())
            });
            Ok(())
        })
    })
}

/// The datatype and operator of a collective, if it takes these. One that does not reduce ignores
/// its operator, and a barrier its datatype too.
fn arithmetic(
    kind: fi_collective_op,
    datatype: fi_datatype,
    op: fi_op,
) -> Result<(Datatype, Operator)> {
    match kind {
        FI_BARRIER => Ok((Datatype::Uint8, Operator::Write)),
        FI_BROADCAST | FI_ALLTOALL | FI_ALLGATHER | FI_SCATTER | FI_GATHER => {
            Ok((Datatype::new(datatype)?, Operator::Write))
        }
        // These are the operators that commute.
        FI_ALLREDUCE | FI_REDUCE_SCATTER | FI_REDUCE if op <= FI_BXOR => {
            let (datatype, operator) = (Datatype::new(datatype)?, Operator::new(op)?);
            datatype.supports(operator).then_some((datatype, operator)).ok_or(Error::OPNOTSUPP)
        }
        _ => Err(Error::OPNOTSUPP),
    }
}

pub unsafe extern "C" fn fi_query_collective(
    domain: *mut fid_domain,
    kind: fi_collective_op,
    attr: *mut fi_collective_attr,
    flags: u64,
) -> c_int {
    status(|| {
        // SAFETY: the program passes valid pointers or NULL.
        let (domain, attr) = unsafe { (Handle::<Arc<Domain>>::get(domain)?, in_out(attr)?) };
        check_flags(domain.provider(), "fi_query_collective", flags, FI_SCATTER.into())?;
        // Programs ask whether a collective that only moves data exists, whatever its type.
        let reduces = matches!(kind, FI_ALLREDUCE | FI_REDUCE_SCATTER | FI_REDUCE);
        let datatype = if attr.datatype == FI_VOID && !reduces { FI_UINT8 } else { attr.datatype };
        let size = arithmetic(kind, datatype, attr.op)?.0.size();
        attr.datatype_attr = match kind {
            FI_BARRIER => fi_atomic_attr { count: 0, size: 0 },
            _ => fi_atomic_attr { count: MAX_MESSAGE_SIZE / 2 / size, size },
        };
        (attr.max_members, attr.mode) = (MOST_MEMBERS, 0);
        Ok(())
    })
}

/// The arguments of any collective call. One that a call lacks is zero.
#[derive(Default)]
struct Arguments {
    kind: fi_collective_op,
    buf: *const c_void,
    count: usize,
    desc: *mut c_void,
    result: *mut c_void,
    result_desc: *mut c_void,
    root: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
}

impl Arguments {
    /// # Safety
    /// The program lends the buffers that its role uses until the operation ends.
    unsafe fn start(&self, own: &Context, call: Call) -> Result<()> {
        let (provider, request) = (own.provider(), own.request(call)?);
        check_flags(provider, "a collective", request.flags, !UNSUITED_FLAGS)?;
        let (datatype, operator) = arithmetic(self.kind, self.datatype, self.op)?;
        let group = own.endpoint.post(|engine| engine.group(call.to))?;
        if group.enabled & FI_BARRIER_SET << self.kind == 0 {
            log!(Warn, provider, EpData, "the group was joined without this collective");
            return Err(Error::OPNOTSUPP);
        }
        let root = || {
            let rank = group.membership.rank_of(self.root);
            rank.ok_or_else(|| invalid!(provider, EpData, "the root {} is no member", self.root))
        };
        let pattern = match self.kind {
            FI_BARRIER => Pattern::Barrier,
            FI_BROADCAST => Pattern::Broadcast(root()?),
            FI_ALLTOALL => Pattern::AllToAll,
            FI_ALLREDUCE => Pattern::AllReduce,
            FI_ALLGATHER => Pattern::AllGather,
            FI_REDUCE_SCATTER => Pattern::ReduceScatter,
            FI_REDUCE => Pattern::Reduce(root()?),
            FI_SCATTER => Pattern::Scatter(root()?),
            _ => Pattern::Gather(root()?),
        };
        let task = Task { pattern, datatype, operator, count: self.count };
        let (input, output) = task.sizes(&group.membership).inspect_err(|&error| {
            if error == Error::INVAL {
                let why = "the endpoint's own address is not in the group's set";
                log!(Warn, provider, EpData, "{why}");
            }
        })?;
        // What a member's role does not use may be anything.
        let buffers = |start, len, desc| match len {
            0 => Ok(Default::default()),
            // SAFETY: the caller's promise.
            _ => unsafe { own.buffers(Memory::single(start, len, desc)) },
        };
        let input = buffers(self.buf, input, self.desc)?;
        // SAFETY: the program lends the result to be written.
        let memory = (input, unsafe { buffers(self.result, output, self.result_desc)?.into_mut() });
        own.endpoint.post(|engine| engine.start_collective(request, group, task, memory))
    }
}

/// Defines calls from their arguments before and after `coll_addr`, named as in `Arguments`.
macro_rules! calls {
    ($($name:ident = $kind:ident $(($($before:ident: $b:ty),*), ($($after:ident: $a:ty),*))?;)*) => {$(
        unsafe extern "C" fn $name(
            ep: *mut fid_ep,
            $($($before: $b,)*)?
            group: fi_addr_t,
            $($($after: $a,)*)?
            flags: u64,
            context: *mut c_void,
        ) -> ssize_t {
            let mut arguments = Arguments::default();
            (arguments.kind, $($(arguments.$before,)* $(arguments.$after,)*)?) =
                ($kind, $($($before,)* $($after,)*)?);
            // SAFETY: the program passes an open handle, and lends the memory until the end.
            unsafe { on(ep, |own| arguments.start(own, Call::given(group, context, 0, flags))) }
        }
    )*};
}

/// The calls that have both an input and a result.
macro_rules! calls_with_results {
    ($($name:ident = $kind:ident $after:tt;)*) => {
        calls! {$($name = $kind (
            buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void
        ), $after;)*}
    };
}

calls! {
    barrier2 = FI_BARRIER;
    broadcast = FI_BROADCAST (result: *mut c_void, count: usize, result_desc: *mut c_void),
        (root: fi_addr_t, datatype: fi_datatype);
}

calls_with_results! {
    alltoall = FI_ALLTOALL (datatype: fi_datatype);
    allreduce = FI_ALLREDUCE (datatype: fi_datatype, op: fi_op);
    allgather = FI_ALLGATHER (datatype: fi_datatype);
    reduce_scatter = FI_REDUCE_SCATTER (datatype: fi_datatype, op: fi_op);
    reduce = FI_REDUCE (root: fi_addr_t, datatype: fi_datatype, op: fi_op);
    scatter = FI_SCATTER (root: fi_addr_t, datatype: fi_datatype);
    gather = FI_GATHER (root: fi_addr_t, datatype: fi_datatype);
}

unsafe extern "C" fn barrier(ep: *mut fid_ep, group: fi_addr_t, context: *mut c_void) -> ssize_t {
    let arguments = Arguments { kind: FI_BARRIER, ..Default::default() };
    // SAFETY: the program passes an open handle.
    unsafe { on(ep, |own| arguments.start(own, Call::plain(group, context))) }
}
